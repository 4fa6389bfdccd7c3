// The driver's start, its devices and their contexts.

#include "stand_in.h"

#include <fcntl.h>
#include <stdarg.h>

static const char *const KINDS[] = {
    [SOUND] = "sound",         // three SMs
    [WIDE] = "wide",           // eight
    [OLD] = "old",             // sm_61
    [SMALL] = "small",         // it has no room for a large buffer
    [CROWDED] = "crowded",     // something takes an SM between the census and the program
    [FAULTY] = "faulty",       // a program faults, with a code that is not known yet
    [STUCK] = "stuck",         // a program never starts
    [WATCHDOG] = "watchdog",   // it says that it drives a display
    [EXCLUSIVE] = "exclusive", // one process at a time may use it
    [TAKEN] = "taken",         // the same, and another does
};

_Thread_local context *current;
bool launches_block, has_one_queue;

static context contexts[MOST_DEVICES];
static int devices;
static _Atomic int started = NOT_INITIALIZED;

#define NEED_DEVICE(device)                                                                        \
    REQUIRE(started == SUCCESS, NOT_INITIALIZED);                                                  \
    REQUIRE(device >= 0 && device < devices, INVALID_DEVICE)

static const char *setting(const char *name, const char *usual) { return getenv(name) ?: usual; }

int driver_version(void) { return atoi(setting("STAND_IN_VERSION", "12000")); }

u32 count_sms(const context *context) { return context->kind == WIDE ? MOST_SMS : 3; }

int capability(const context *context) { return context->kind == OLD ? 61 : 86; }

void trace(const char *format, ...) {
    const char *path = getenv("STAND_IN_TRACE");
    if (!path) return;
    char line[256];
    va_list values;
    va_start(values, format);
    vsnprintf(line, sizeof line - 1, format, values);
    va_end(values);
    // Not by dprintf, whose buffer another thread's fflush(NULL) would write too.
    ssize_t len = (ssize_t)strlen(strcat(line, "\n"));
    int file = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0 || write(file, line, (size_t)len) != len) abort();
    close(file);
}

static void start(void) {
    launches_block = strcmp(setting("CUDA_LAUNCH_BLOCKING", "0"), "1") == 0;
    has_one_queue = atoi(setting("CUDA_DEVICE_MAX_CONNECTIONS", "8")) == 1;
    char *list = strdup(setting("STAND_IN_GPUS", "sound")), *rest = list;
    for (const char *name; (name = strsep(&rest, ",")); devices++) {
        const char *const *found = KINDS;
        while (IS_AMONG(found, KINDS) && strcmp(*found, name) != 0) found++;
        if (!IS_AMONG(found, KINDS) || devices == MOST_DEVICES) abort();
        contexts[devices].kind = found - KINDS;
    }
    free(list);
    bool is_ready = access(setting("STAND_IN_NOT_READY", ""), F_OK) != 0;
    started = !is_ready ? SYSTEM_NOT_READY : *setting("CUDA_VISIBLE_DEVICES", "all") ? SUCCESS : NO_DEVICE;
}

// A process that has failed to start CUDA fails for good.
int cuInit(unsigned flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    REQUIRE(flags == 0, INVALID_VALUE);
    pthread_once(&once, start);
    return started;
}

int cuDriverGetVersion(int *version) {
    *version = driver_version();
    return SUCCESS;
}

int cuDeviceGetCount(int *count) {
    NEED_DEVICE(0);
    *count = devices;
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
    enum { SMS = 16, KERNEL_EXEC_TIMEOUT = 17, COMPUTE_MODE = 20, CC_MAJOR = 75, CC_MINOR = 76 };
    enum { EXCLUSIVE_PROCESS = 3 };
    NEED_DEVICE(device);
    const context *it = &contexts[device];
    switch (attribute) {
    case SMS: *value = count_sms(it); break;
    case KERNEL_EXEC_TIMEOUT: *value = it->kind == WATCHDOG; break;
    case COMPUTE_MODE: *value = it->kind == EXCLUSIVE || it->kind == TAKEN ? EXCLUSIVE_PROCESS : 0; break;
    case CC_MAJOR: *value = capability(it) / 10; break;
    case CC_MINOR: *value = capability(it) % 10; break;
    default: return INVALID_VALUE;
    }
    return SUCCESS;
}

int cuDevicePrimaryCtxRetain(context **handle, int device) {
    NEED_DEVICE(device);
    REQUIRE(contexts[device].kind != TAKEN, DEVICE_UNAVAILABLE);
    trace("context %d", device);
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
    for (int i = 0; i < MOST_MODULES; i++) leaked |= released->modules[i] != NULL;
    for (int i = 0; i < MOST_STREAMS; i++) leaked |= released->streams[i].exists;
    for (int i = 0; i < MOST_RANGES; i++) leaked |= released->ranges[i].base != NULL;
    if (leaked && !released->fault) abort();
    while (released->running_grids > 0) usleep(100);
    *released = (context){released->kind};
    return SUCCESS;
}

int cuCtxSetCurrent(context *handle) {
    REQUIRE(started == SUCCESS, NOT_INITIALIZED);
    current = handle;
    return SUCCESS;
}
