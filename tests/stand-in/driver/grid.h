// A running kernel. Its threads are coroutines, which take turns on one thread of the host.

#include "stand_in.h"

enum { STACK_BYTES = 256 << 10, MOST_POLLS = 16, HINTS = 256 };

typedef struct block block;

typedef struct {
    thread public; // first, so that a kernel's pointer is one to this
    block *block;
    enum { NEW, RUNNABLE, AT_BARRIER, ENDED } state;
    char *stack;
    jmp_buf resume;

    // When its last read of host memory will be there.
    u32 reads_end;
    u32 grid_barriers;
    bool has_fenced;
    // Its loads of words that others write, since it last wrote anything or met a barrier.
    struct {
        const void *instruction;
        u64 address;
        u32 now, reads_end;
    } polls[MOST_POLLS];
    u32 poll_count;
} coroutine;

// A place for a block on an SM.
struct block {
    grid *grid;
    u32 live, waiting; // threads
    coroutine *threads;
};

struct grid {
    context *context;
    const kernel *kernel;
    char *parameters[MOST_PARAMETERS];
    u32 blocks, threads, sms, next_block;
    block places[MOST_SMS * BLOCKS_PER_SM];
    pthread_t host_thread;
    jmp_buf scheduler;
    atomic_bool has_ended;

    // Whether any thread did more than poll in this pass.
    bool has_moved;
    // The latest time of a thread at a fence or an atomic. A later fence may have learnt of it.
    u32 published;
    // Where to look first for an address.
    range *hints[HINTS];
};

// Lets the other threads run.
void yield(coroutine *self);
// Lets the block go on if all its live threads are at the barrier.
void open_barrier(block *block);
