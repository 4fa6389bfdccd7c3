// A stand-in for libcuda.so.1, for tests only. It refuses what NVIDIA's driver API documents as
// errors, and runs a kernel's C source on threads of the CPU, one for each CUDA thread.
//
// It does not run the PTX, and has the host's memory ordering, which is stronger than a GPU's.

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { SMS = 3, BLOCKS_PER_SM = 2, BLOCK_THREADS = 2 };

typedef struct {
    const char *name;
    void (*call)(void **parameters);
    // Whether every pointer among the parameters is one that the device could follow.
    bool (*is_sound)(void **parameters);
    size_t parameter_bytes[3]; // ends with 0
} kernel;

typedef struct {
    const char *ptx_path;
    kernel kernels[4]; // ends with no name
} program;

// What a CUDA thread knows of its place.
typedef struct {
    struct {
        uint32_t x;
    } thread, block, block_size, grid_size;
    uint32_t sm;
    bool is_crowded; // not every SM takes blocks
    pthread_barrier_t *barrier;
} place;

extern _Thread_local place here;

// Whether the current context has allocated or registered these bytes.
bool is_reachable(const void *address, size_t bytes);

// grid.c
typedef struct grid grid;
// The first `sms` SMs take blocks. The parameters are copied.
grid *grid_launch(const kernel *kernel, void **parameters, uint32_t blocks, uint32_t threads,
                  uint32_t sms);
bool grid_has_ended(const grid *grid);
void grid_await(grid *grid);
