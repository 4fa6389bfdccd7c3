// Compiling and loading. The "machine code" that PTX compiles to here is the path of a shared library.

#include "stand_in.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>

#define MARK "stand-in:"
#define MODULES HOME "/modules/"

#define NEED_MODULE(module)                                                                        \
    NEED_CONTEXT();                                                                                \
    REQUIRE(IS_AMONG(module, current->modules) && *module, INVALID_HANDLE)

enum { INPUT_PTX = 1 };

typedef struct {
    char *log;
    size_t log_bytes;
    char *code;
} link_state;

int cuLinkCreate_v2(unsigned count, int *options, void **values, link_state **state) {
    enum { ERROR_LOG_BUFFER = 5, ERROR_LOG_BUFFER_SIZE_BYTES = 6 };
    NEED_CONTEXT();
    *state = calloc(1, sizeof **state);
    for (unsigned i = 0; i < count; i++) {
        if (options[i] == ERROR_LOG_BUFFER) (*state)->log = values[i];
        else if (options[i] == ERROR_LOG_BUFFER_SIZE_BYTES) (*state)->log_bytes = (size_t)values[i];
        else return INVALID_VALUE;
    }
    return SUCCESS;
}

// Each text is translated once for all tests, in a file named by its hash.
static int translate(link_state *state, const char *ptx) {
    u64 hash = 0xcbf29ce484222325;
    for (const char *at = ptx; *at; at++) hash = (hash ^ (u8)*at) * 0x100000001b3;
    char name[17], path[sizeof MODULES + 32], command[2 * sizeof MODULES + 512];
    sprintf(name, "%016lx", hash);
    sprintf(path, MODULES "%s.ptx", name);
    FILE *source = fopen(path, "ae");
    if (!source || flock(fileno(source), LOCK_EX) != 0) abort();
    sprintf(path, MODULES "%s.so", name);
    int status = 0;
    if (access(path, F_OK) != 0) {
        if (ftruncate(fileno(source), 0) != 0 || fputs(ptx, source) < 0 || fflush(source) != 0) abort();
        sprintf(command,
                "exec 2>&1; cd '" MODULES "' && n=%s && ../ptx-to-c <$n.ptx >$n.c && "
                "timeout 600 cc -O0 -w -fwrapv -fno-strict-aliasing -ffp-contract=off -fno-math-errno "
                "-shared -fPIC $n.c ../libcuda.so.1 -Wl,-z,defs -lm -o $n.part && "
                "mv $n.part $n.so", name);
        FILE *output = popen(command, "re");
        char *said = NULL;
        if (getdelim(&said, &(size_t){0}, 0, output) > 0) snprintf(state->log, state->log_bytes, "%s", said);
        free(said);
        status = pclose(output);
    }
    fclose(source);
    REQUIRE(status == 0, INVALID_PTX);
    return asprintf(&state->code, MARK "%s", path) < 0 ? OUT_OF_MEMORY : SUCCESS;
}

int cuLinkAddData_v2(link_state *state, int type, const char *ptx, size_t bytes, const char *name,
                     unsigned options, int *names, void **values) {
    NEED_CONTEXT();
    REQUIRE(type == INPUT_PTX && !state->code && bytes > 0 && ptx[bytes - 1] == 0, INVALID_VALUE);
    trace("compile %d", current->running_grids);
    const char *header = strstr(ptx, "\n.version ");
    int major, minor, target;
    REQUIRE(header, INVALID_PTX);
    REQUIRE(sscanf(header, " .version %d.%d .target sm_%d", &major, &minor, &target) == 3, INVALID_PTX);
    // CUDA 12.0 brought PTX 8.0, and 13.0 brought 9.0.
    if ((major + 4) * 1000 + minor * 10 > driver_version()) {
        snprintf(state->log, state->log_bytes, "Unsupported .version %d.%d", major, minor);
        return UNSUPPORTED_PTX_VERSION;
    }
    REQUIRE(target <= capability(current), INVALID_PTX);
    return translate(state, ptx);
}

int cuLinkComplete(link_state *state, char **code, size_t *bytes) {
    REQUIRE(state->code, INVALID_VALUE);
    *code = state->code, *bytes = strlen(state->code);
    return SUCCESS;
}

int cuLinkDestroy(link_state *state) {
    free(state->code);
    free(state);
    return SUCCESS;
}

// Real machine code cannot run here.
int cuModuleLoadDataEx(const image ***loaded, const char *code, unsigned options, int *names,
                       void **values) {
    NEED_CONTEXT();
    await_kernels();
    REQUIRE(strncmp(code, "\177ELF", 4) != 0, NO_BINARY_FOR_GPU);
    link_state state = {0};
    if (strncmp(code, MARK, strlen(MARK)) != 0) {
        int status = cuLinkAddData_v2(&state, INPUT_PTX, code, strlen(code) + 1, "", 0, NULL, NULL);
        REQUIRE(status == SUCCESS, status);
        code = state.code;
    }
    void *library = dlopen(code + strlen(MARK), RTLD_NOW);
    free(state.code);
    REQUIRE(library, INVALID_IMAGE);
    for (*loaded = current->modules; IS_AMONG(*loaded, current->modules); ++*loaded) {
        if (**loaded) continue;
        **loaded = dlsym(library, "translated");
        return SUCCESS;
    }
    return OUT_OF_MEMORY;
}

int cuModuleUnload(const image **module) {
    NEED_MODULE(module);
    await_kernels();
    *module = NULL;
    return SUCCESS;
}

int cuModuleGetFunction(const kernel **function, const image **module, const char *name) {
    NEED_MODULE(module);
    for (*function = (*module)->kernels; (*function)->name; ++*function) {
        if (strcmp((*function)->name, name) == 0) return SUCCESS;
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
