// As much of CUDA's runtime as the example uses, so that it compiles as C. A kernel runs on the
// calling thread, with the host's memory ordering, which is stronger than a GPU's.

#define _GNU_SOURCE
#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define __global__ static

typedef enum { cudaSuccess, cudaErrorInvalidValue } cudaError_t;
enum { cudaHostRegisterMapped = 2, cudaMemcpyDeviceToHost = 2 };

// The device sees registered memory at an address of its own.
static struct {
    void *host, *device;
    size_t len;
} registered;

static cudaError_t fails_unless(int condition) {
    return condition ? cudaSuccess : cudaErrorInvalidValue;
}

static const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaSuccess ? "no error" : "invalid argument";
}

static cudaError_t cudaMalloc(void **memory, size_t len) {
    return fails_unless((*memory = malloc(len)) != NULL);
}

static cudaError_t cudaFree(void *memory) {
    free(memory);
    return cudaSuccess;
}

static cudaError_t cudaMemcpy(void *to, const void *from, size_t len, int kind) {
    memcpy(to, from, len);
    return fails_unless(kind == cudaMemcpyDeviceToHost);
}

static cudaError_t cudaHostRegister(void *host, size_t len, unsigned flags) {
    if (registered.host || flags != cudaHostRegisterMapped) return cudaErrorInvalidValue;
    registered.host = host;
    registered.device = mremap(host, 0, registered.len = len, MREMAP_MAYMOVE);
    return fails_unless(registered.device != MAP_FAILED);
}

static cudaError_t cudaHostGetDevicePointer(void **device, void *host, unsigned flags) {
    *device = registered.device;
    return fails_unless(host == registered.host && flags == 0);
}

static cudaError_t cudaHostUnregister(void *host) {
    if (host != registered.host) return cudaErrorInvalidValue;
    registered.host = NULL;
    return fails_unless(munmap(registered.device, registered.len) == 0);
}

// For one thread of a kernel whose parameters are two pointers.
static cudaError_t cudaLaunchKernel(void *kernel, int blocks, int threads, void **arguments,
                                    size_t shared, void *stream) {
    assert(blocks == 1 && threads == 1 && shared == 0 && stream == NULL);
    ((void (*)(void *, void *))kernel)(*(void **)arguments[0], *(void **)arguments[1]);
    return cudaSuccess;
}
