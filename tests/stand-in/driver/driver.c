// The driver's memory, streams and launches. The grids of different streams run at once.

#include "stand_in.h"

#define NEED_STREAM(stream)                                                                        \
    NEED_CONTEXT();                                                                                \
    REQUIRE(IS_AMONG(stream, current->streams) && stream->exists, INVALID_HANDLE)

static void await_stream(stream *stream) {
    if (stream->running) grid_await(stream->running);
    stream->running = NULL;
}

void await_kernels(void) {
    for (int i = 0; i < MOST_STREAMS; i++) await_stream(&current->streams[i]);
}

range *range_holding(context *context, u64 address, size_t bytes) {
    for (range *range = context->ranges; IS_AMONG(range, context->ranges); range++) {
        size_t offset = address - (u64)range->base;
        if (offset < range->bytes && bytes <= range->bytes - offset) return range;
    }
    return NULL;
}

static bool is_on_device(const void *address, size_t bytes) {
    range *range = range_holding(current, (u64)address, bytes);
    return range && !range->is_host;
}

static int add_range(range added) {
    await_kernels();
    for (range *range = current->ranges; range < current->ranges + MOST_RANGES; range++) {
        if (range->base) continue;
        *range = added;
        return SUCCESS;
    }
    return OUT_OF_MEMORY;
}

static bool remove_range(void *base, bool is_host) {
    await_kernels();
    range *found = range_holding(current, (u64)base, 1);
    if (!found || found->base != base || found->is_host != is_host) return false;
    *found = (range){0};
    return true;
}

int cuMemAlloc_v2(void **address, size_t bytes) {
    NEED_CONTEXT();
    REQUIRE(bytes > 0, INVALID_VALUE);
    REQUIRE(current->kind != SMALL || bytes <= 4096, OUT_OF_MEMORY);
    REQUIRE(posix_memalign(address, 256, bytes) == 0, OUT_OF_MEMORY);
    memset(*address, 0xa5, bytes);
    return add_range((range){*address, bytes, false});
}

int cuMemFree_v2(void *address) {
    NEED_CONTEXT();
    REQUIRE(remove_range(address, false), INVALID_VALUE);
    free(address);
    return SUCCESS;
}

int cuMemsetD8_v2(void *address, unsigned char value, size_t bytes) {
    NEED_CONTEXT();
    REQUIRE(is_on_device(address, bytes), INVALID_VALUE);
    await_kernels();
    memset(address, value, bytes);
    return SUCCESS;
}

static int copy(void *to, const void *from, size_t bytes, const void *device_end) {
    NEED_CONTEXT();
    REQUIRE(is_on_device(device_end, bytes), INVALID_VALUE);
    await_kernels();
    memcpy(to, from, bytes);
    return SUCCESS;
}

int cuMemcpyHtoD_v2(void *to, const void *from, size_t bytes) { return copy(to, from, bytes, to); }

int cuMemcpyDtoH_v2(void *to, const void *from, size_t bytes) {
    return copy(to, from, bytes, from);
}

int cuMemHostRegister_v2(void *base, size_t bytes, unsigned flags) {
    enum { DEVICEMAP = 2 };
    NEED_CONTEXT();
    REQUIRE(base && bytes > 0 && flags == DEVICEMAP, INVALID_VALUE);
    REQUIRE(((uintptr_t)base | bytes) % sysconf(_SC_PAGESIZE) == 0, INVALID_VALUE);
    REQUIRE(!range_holding(current, (u64)base, 1), ALREADY_REGISTERED);
    return add_range((range){base, bytes, true});
}

int cuMemHostUnregister(void *base) {
    NEED_CONTEXT();
    return remove_range(base, true) ? SUCCESS : NOT_REGISTERED;
}

int cuMemHostGetDevicePointer_v2(void **address, void *base, unsigned flags) {
    NEED_CONTEXT();
    REQUIRE(flags == 0 && range_holding(current, (u64)base, 1) && !is_on_device(base, 1), INVALID_VALUE);
    *address = base;
    return SUCCESS;
}

int cuStreamCreateWithPriority(stream **created, unsigned flags, int priority) {
    NEED_CONTEXT();
    REQUIRE(flags <= 1, INVALID_VALUE);
    for (*created = current->streams; IS_AMONG(*created, current->streams); ++*created) {
        if ((*created)->exists) continue;
        (*created)->exists = true;
        return SUCCESS;
    }
    return OUT_OF_MEMORY;
}

int cuStreamDestroy_v2(stream *stream) {
    NEED_STREAM(stream);
    await_stream(stream);
    stream->exists = false;
    return SUCCESS;
}

int cuStreamQuery(stream *stream) {
    NEED_STREAM(stream);
    return !stream->running || grid_has_ended(stream->running) ? current->fault : NOT_READY;
}

int cuStreamSynchronize(stream *stream) {
    NEED_STREAM(stream);
    await_stream(stream);
    flush_prints();
    return current->fault;
}

int cuLaunchKernel(const kernel *function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                   unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   stream *stream, void **parameters, void **extra) {
    NEED_STREAM(stream);
    REQUIRE(function, INVALID_HANDLE);
    REQUIRE(blocks > 0 && threads > 0 && threads <= BLOCK_THREADS, INVALID_VALUE);
    REQUIRE(grid_y * grid_z * block_y * block_z == 1 && !extra, INVALID_VALUE);
    await_stream(stream);
    if (has_one_queue) await_kernels();
    flush_prints();
    trace("launch %s %u", function->name, blocks);

    // As on a GPU, the launch succeeds and a later call reports the fault.
    bool is_program = strcmp(function->name, "mesh_resident") == 0 && blocks > 1;
    kind flaw = is_program ? current->kind : SOUND;
    if (flaw == FAULTY) current->fault = FROM_THE_FUTURE;
    u32 sms = flaw == STUCK ? 0 : count_sms(current) - (flaw == CROWDED);
    stream->running = grid_launch(current, function, parameters, blocks, threads, sms);
    if (launches_block) await_stream(stream);
    return SUCCESS;
}
