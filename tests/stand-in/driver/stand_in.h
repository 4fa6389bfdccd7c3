// What the parts of the stand-in share. ../src/lib.rs says what it is, and how tests steer it.

#define _GNU_SOURCE
#include "kernel.h"

#include <pthread.h>
#include <setjmp.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    DEVICE_UNAVAILABLE = 46,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    NO_BINARY_FOR_GPU = 209,
    INVALID_PTX = 218,
    UNSUPPORTED_PTX_VERSION = 222,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713,
    MISALIGNED_ADDRESS = 716,
    INVALID_ADDRESS_SPACE = 717,
    LAUNCH_FAILED = 719,
    SYSTEM_NOT_READY = 802,
    FROM_THE_FUTURE = 4242,
};

enum { MOST_SMS = 8, BLOCKS_PER_SM = 2, BLOCK_THREADS = 256 };
enum { MOST_DEVICES = 16, MOST_RANGES = 128, MOST_MODULES = 16, MOST_STREAMS = 16 };

typedef enum { SOUND, WIDE, OLD, SMALL, CROWDED, FAULTY, STUCK, WATCHDOG, EXCLUSIVE, TAKEN } kind;

typedef struct {
    char *base;
    size_t bytes;
    bool is_host;
} range;

typedef struct grid grid;

typedef struct {
    bool exists;
    grid *running;
} stream;

// A device has one, and only one thread at a time changes it.
typedef struct {
    kind kind;
    int retained;
    atomic_int fault, running_grids;
    // Whether a block has each place on each SM. All grids compete for them.
    atomic_bool is_occupied[MOST_SMS * BLOCKS_PER_SM];
    range ranges[MOST_RANGES];
    const image *modules[MOST_MODULES];
    stream streams[MOST_STREAMS];
} context;

#define REQUIRE(condition, error) if (!(condition)) return error
// A fault spoils the context for good.
#define NEED_CONTEXT()                                                                             \
    REQUIRE(current && current->retained, INVALID_CONTEXT);                                        \
    REQUIRE(!current->fault, current->fault)
#define IS_AMONG(item, array) (item >= array && item < array + sizeof array / sizeof *array)

// device.c
extern _Thread_local context *current;
// As the environment said at cuInit.
extern bool launches_block, has_one_queue;
int driver_version(void);
u32 count_sms(const context *context);
int capability(const context *context);
void trace(const char *format, ...);

// driver.c
range *range_holding(context *context, u64 address, size_t bytes);
// Loading, allocating, freeing and copying can all wait for running kernels, so here they do.
void await_kernels(void);

// grid.c
// The first `sms` SMs take blocks. The parameters are copied.
grid *grid_launch(context *context, const kernel *kernel, void **parameters, u32 blocks, u32 threads,
                  u32 sms);
bool grid_has_ended(const grid *grid);
void grid_await(grid *grid);

// thread.c
void flush_prints(void);
