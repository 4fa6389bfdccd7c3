// The driver API, as far as mesh calls it. A device has one context, and only one thread at a time
// uses it. The grids of different streams run at once, each as if it had the device to itself.

#include "stand_in.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_PTX = 218,
    UNSUPPORTED_PTX_VERSION = 222,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713,
    FROM_THE_FUTURE = 4242,
};

// The first 64 devices are sound, and each one after them has a flaw.
enum { TOO_OLD = 64, SMALL, CROWDED, FAULTY, DEVICES };
enum { MOST_RANGES = 64, MOST_MODULES = 8, MOST_STREAMS = 8, PTX_MAJOR = 8, PTX_MINOR = 0 };

typedef struct {
    char *base;
    size_t bytes;
    bool is_host;
} range;

typedef struct {
    const program *program;
    char *ptx;
} module;

typedef struct {
    bool exists;
    grid *running;
} stream;

typedef struct {
    int retained, fault;
    range ranges[MOST_RANGES];
    module modules[MOST_MODULES];
    stream streams[MOST_STREAMS];
} context;

extern const program beamform, kmeans, nbody, roll_call;

static _Atomic bool initialized;
static context contexts[DEVICES];
static _Thread_local context *current;

#define REQUIRE(condition, error) if (!(condition)) return error
#define NEED_DEVICE(device)                                                                        \
    REQUIRE(initialized, NOT_INITIALIZED);                                                         \
    REQUIRE(device >= 0 && device < DEVICES, INVALID_DEVICE)
// A fault spoils the context for good.
#define NEED_CONTEXT()                                                                             \
    REQUIRE(initialized, NOT_INITIALIZED);                                                         \
    REQUIRE(current && current->retained, INVALID_CONTEXT);                                        \
    REQUIRE(!current->fault, current->fault)
#define IS_AMONG(item, array) (item >= array && item < array + sizeof array / sizeof *array)
#define NEED_STREAM(stream)                                                                        \
    NEED_CONTEXT();                                                                                \
    REQUIRE(IS_AMONG(stream, current->streams) && stream->exists, INVALID_HANDLE)
#define NEED_MODULE(module)                                                                        \
    NEED_CONTEXT();                                                                                \
    REQUIRE(IS_AMONG(module, current->modules) && module->program, INVALID_HANDLE)

static void await_stream(stream *stream) {
    if (stream->running) grid_await(stream->running);
    stream->running = NULL;
}

// Loading, allocating, freeing and copying can all wait for running kernels, so here they do.
static void await_kernel(void) {
    for (int i = 0; i < MOST_STREAMS; i++) await_stream(&current->streams[i]);
}

int cuInit(unsigned flags) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    REQUIRE(flags == 0, INVALID_VALUE);
    REQUIRE(!visible || *visible, NO_DEVICE);
    initialized = true;
    return SUCCESS;
}

int cuDeviceGetCount(int *count) {
    NEED_DEVICE(0);
    *count = DEVICES;
    return SUCCESS;
}

int cuDeviceGet(int *device, int ordinal) {
    NEED_DEVICE(ordinal);
    *device = ordinal;
    return SUCCESS;
}

int cuDeviceGetName(char *name, int len, int device) {
    NEED_DEVICE(device);
    snprintf(name, len, "Stand-in %d (not a GPU)", device);
    return SUCCESS;
}

int cuDeviceTotalMem_v2(size_t *bytes, int device) {
    NEED_DEVICE(device);
    *bytes = (size_t)(device + 1) << 30;
    return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    enum { MULTIPROCESSOR_COUNT = 16, CC_MAJOR = 75, CC_MINOR = 76 };
    NEED_DEVICE(device);
    switch (attribute) {
    case MULTIPROCESSOR_COUNT: *value = SMS; return SUCCESS;
    case CC_MAJOR: *value = device == TOO_OLD ? 6 : 8; return SUCCESS;
    case CC_MINOR: *value = device == TOO_OLD ? 1 : 6; return SUCCESS;
    default: return INVALID_VALUE;
    }
}

int cuDevicePrimaryCtxRetain(context **handle, int device) {
    NEED_DEVICE(device);
    *handle = &contexts[device];
    contexts[device].retained++;
    return SUCCESS;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    NEED_DEVICE(device);
    context *released = &contexts[device];
    REQUIRE(released->retained, INVALID_CONTEXT);
    if (--released->retained) return SUCCESS;
    // Stricter than the driver, which would clean up: leftovers mean a wrong order of dropping.
    bool leaked = false;
    for (int i = 0; i < MOST_MODULES; i++) leaked |= released->modules[i].program != NULL;
    for (int i = 0; i < MOST_STREAMS; i++) leaked |= released->streams[i].exists;
    for (int i = 0; i < MOST_RANGES; i++) leaked |= released->ranges[i].base != NULL;
    if (leaked && !released->fault) abort();
    *released = (context){0};
    return SUCCESS;
}

int cuCtxSetCurrent(context *handle) {
    REQUIRE(initialized, NOT_INITIALIZED);
    current = handle;
    return SUCCESS;
}

static bool file_holds(const char *path, const char *text) {
    FILE *file = fopen(path, "r");
    if (!file) return false;
    int byte;
    while ((byte = getc(file)) == (unsigned char)*text) text++;
    fclose(file);
    return byte == EOF && *text == 0;
}

int cuModuleLoadDataEx(module **loaded, const char *ptx, unsigned options, int *names,
                       void **values) {
    NEED_CONTEXT();
    await_kernel();
    const char *version = strstr(ptx, "\n.version ");
    int major, minor, target;
    REQUIRE(version, INVALID_PTX);
    int fields = sscanf(version, " .version %d.%d .target sm_%d", &major, &minor, &target);
    REQUIRE(fields == 3, INVALID_PTX);
    REQUIRE(major * 10 + minor <= PTX_MAJOR * 10 + PTX_MINOR, UNSUPPORTED_PTX_VERSION);
    REQUIRE(target <= (current == &contexts[TOO_OLD] ? 61 : 86), INVALID_PTX);
    const program *known[] = {&beamform, &kmeans, &nbody, &roll_call, NULL}, **found = known;
    while (*found && !file_holds((*found)->ptx_path, ptx)) found++;
    REQUIRE(*found, INVALID_PTX);
    for (*loaded = current->modules; IS_AMONG(*loaded, current->modules); ++*loaded) {
        if ((*loaded)->program) continue;
        **loaded = (module){*found, strdup(ptx)};
        return SUCCESS;
    }
    return OUT_OF_MEMORY;
}

int cuModuleUnload(module *module) {
    NEED_MODULE(module);
    await_kernel();
    free(module->ptx);
    module->program = NULL;
    return SUCCESS;
}

// Whether the PTX declares the kernel, with parameters as long as its source has them.
static bool is_declared(const kernel *kernel, const char *ptx) {
    char text[128];
    snprintf(text, sizeof text, ".entry %s(", kernel->name);
    bool declared = strstr(ptx, text);
    for (int i = 0; kernel->parameter_bytes[i] != 0; i++) {
        size_t bytes = kernel->parameter_bytes[i];
        if (bytes == 8) snprintf(text, sizeof text, ".u64 %s_param_%d", kernel->name, i);
        else snprintf(text, sizeof text, ".b8 %s_param_%d[%zu]", kernel->name, i, bytes);
        declared = declared && strstr(ptx, text);
    }
    return declared;
}

int cuModuleGetFunction(const kernel **function, const module *module, const char *name) {
    NEED_MODULE(module);
    for (*function = module->program->kernels; (*function)->name; ++*function) {
        bool is_named = strcmp((*function)->name, name) == 0;
        if (is_named && is_declared(*function, module->ptx)) return SUCCESS;
    }
    return NOT_FOUND;
}

int cuFuncGetAttribute(int *value, int attribute, const kernel *function) {
    enum { MAX_THREADS_PER_BLOCK = 0 };
    NEED_CONTEXT();
    REQUIRE(attribute == MAX_THREADS_PER_BLOCK, INVALID_VALUE);
    *value = BLOCK_THREADS;
    return SUCCESS;
}

int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const kernel *function, int threads,
                                                size_t shared_bytes) {
    NEED_CONTEXT();
    REQUIRE(threads > 0, INVALID_VALUE);
    *blocks = threads <= BLOCK_THREADS ? BLOCKS_PER_SM : 0;
    return SUCCESS;
}

static range *range_holding(const void *address, size_t bytes) {
    for (range *range = current->ranges; range < current->ranges + MOST_RANGES; range++) {
        size_t offset = (uintptr_t)address - (uintptr_t)range->base;
        if (offset < range->bytes && bytes <= range->bytes - offset) return range;
    }
    return NULL;
}

bool is_reachable(const void *address, size_t bytes) { return range_holding(address, bytes); }

static bool is_on_device(const void *address, size_t bytes) {
    range *range = range_holding(address, bytes);
    return range && !range->is_host;
}

static int add_range(range added) {
    await_kernel();
    for (range *range = current->ranges; range < current->ranges + MOST_RANGES; range++) {
        if (range->base) continue;
        *range = added;
        return SUCCESS;
    }
    return OUT_OF_MEMORY;
}

static bool remove_range(void *base, bool is_host) {
    await_kernel();
    range *found = range_holding(base, 1);
    if (!found || found->base != base || found->is_host != is_host) return false;
    *found = (range){0};
    return true;
}

int cuMemAlloc_v2(void **address, size_t bytes) {
    NEED_CONTEXT();
    REQUIRE(bytes > 0, INVALID_VALUE);
    REQUIRE(current != &contexts[SMALL] || bytes <= 4096, OUT_OF_MEMORY);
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
    await_kernel();
    memset(address, value, bytes);
    return SUCCESS;
}

static int copy(void *to, const void *from, size_t bytes, const void *device_end) {
    NEED_CONTEXT();
    REQUIRE(is_on_device(device_end, bytes), INVALID_VALUE);
    await_kernel();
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
    REQUIRE(!range_holding(base, 1), ALREADY_REGISTERED);
    return add_range((range){base, bytes, true});
}

int cuMemHostUnregister(void *base) {
    NEED_CONTEXT();
    return remove_range(base, true) ? SUCCESS : NOT_REGISTERED;
}

int cuMemHostGetDevicePointer_v2(void **address, void *base, unsigned flags) {
    NEED_CONTEXT();
    REQUIRE(flags == 0 && is_reachable(base, 1) && !is_on_device(base, 1), INVALID_VALUE);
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
    return !stream->running || grid_has_ended(stream->running) ? SUCCESS : NOT_READY;
}

int cuStreamSynchronize(stream *stream) {
    NEED_STREAM(stream);
    await_stream(stream);
    return SUCCESS;
}

int cuLaunchKernel(const kernel *function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                   unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   stream *stream, void **parameters, void **extra) {
    NEED_STREAM(stream);
    REQUIRE(function, INVALID_HANDLE);
    REQUIRE(blocks > 0 && threads > 0 && threads <= BLOCK_THREADS, INVALID_VALUE);
    REQUIRE(grid_y * grid_z * block_y * block_z == 1 && !extra, INVALID_VALUE);
    await_stream(stream);

    // As on a GPU, the launch succeeds and a later call reports the fault.
    bool resident = strcmp(function->name, "mesh_resident") == 0 && blocks > 1;
    if (!function->is_sound(parameters)) current->fault = ILLEGAL_ADDRESS;
    if (resident && current == &contexts[FAULTY]) current->fault = FROM_THE_FUTURE;
    if (current->fault) return SUCCESS;
    // Something else takes an SM between the census and the program.
    uint32_t sms = resident && current == &contexts[CROWDED] ? SMS - 1 : SMS;
    stream->running = grid_launch(function, parameters, blocks, threads, sms);
    return SUCCESS;
}
