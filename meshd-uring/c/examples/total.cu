// total.c's count, with every round inside one launch of a kernel.

#include <cuda_runtime.h>
#include <inttypes.h>
#include <meshd_kernel.h>
#include <stdio.h>
#include <stdlib.h>

__global__ void add_up(void *mailbox, meshd_code *code) {
    int64_t *total = (int64_t *)meshd_kernel_state(mailbox);
    *code = MESHD_OK;
    while (*code == MESHD_OK && *total < 10000) {
        meshd_outcome sum;
        *(int64_t *)meshd_kernel_part(mailbox) = 1;
        *code = meshd_kernel_round(mailbox, MESHD_ALL_REDUCE(MESHD_SUM, MESHD_I64), 8, &sum);
        if (*code == MESHD_OK) *total += *(const int64_t *)sum.bytes;
    }
}

static void check(cudaError_t error) {
    if (error == cudaSuccess) return;
    fprintf(stderr, "total: %s\n", cudaGetErrorString(error));
    exit(1);
}

// `ending` is on the device.
static meshd_code count(meshd_group *group, meshd_code *ending) {
    void *mailbox, *on_device;
    size_t len;
    meshd_code code = meshd_enter(group, NULL);
    if (code == MESHD_OK) code = meshd_lend(group, &mailbox, &len);
    if (code != MESHD_OK) return code;

    check(cudaHostRegister(mailbox, len, cudaHostRegisterMapped));
    check(cudaHostGetDevicePointer(&on_device, mailbox, 0));
    void *arguments[] = {&on_device, &ending};
    check(cudaLaunchKernel((void *)add_up, 1, 1, arguments, 0, 0));
    check(cudaMemcpy(&code, ending, sizeof code, cudaMemcpyDeviceToHost));
    check(cudaHostUnregister(mailbox));

    meshd_code reclaimed = meshd_reclaim(group);
    if (reclaimed != MESHD_OK) return reclaimed;
    return code == MESHD_OK ? meshd_close(group) : code;
}

int main(void) {
    // CUDA is slow to start, and the others wait for us once we have joined.
    meshd_code *ending;
    check(cudaMalloc((void **)&ending, sizeof *ending));

    meshd_spec spec = {.size = sizeof spec, .name = "total", .part_capacity = 8, .state_len = 8};
    meshd_group *group;
    meshd_code code = meshd_join(&spec, &group);
    if (code == MESHD_OK) {
        while ((code = count(group, ending)) == MESHD_EVICTED) {}
    }
    if (code == MESHD_OK) {
        printf("%" PRId64 "\n", *(int64_t *)meshd_state(group));
    } else {
        // A kernel's failure has a code and no text.
        fprintf(stderr, "total: code %d. %s\n", code, meshd_last_error());
    }
    meshd_leave(group);
    check(cudaFree(ending));
    return code != MESHD_OK;
}
