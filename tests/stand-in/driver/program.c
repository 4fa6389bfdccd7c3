// Compiles the GPU's side of one program as C. The build defines SOURCE, PTX and EXPORT.

#include "stand_in.h"

#include <sched.h>
#include <time.h>

#define MESH_CPU 0
#define MESH_KERNEL static void

#define threadIdx here.thread
#define blockIdx here.block
#define blockDim here.block_size
#define gridDim here.grid_size
#define __syncthreads() pthread_barrier_wait(here.barrier)
#define __threadfence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define atomicAdd(word, term) __atomic_fetch_add(word, term, __ATOMIC_RELAXED)
#define atomicCAS(word, expected, value) __sync_val_compare_and_swap(word, expected, value)

// Every wait loop comes through here, and there are more threads than cores.
static uint32_t mesh_acquire(const uint32_t *word) {
    sched_yield();
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}
#define mesh_acquire_on_device mesh_acquire

static void mesh_release(uint32_t *word, uint32_t value) {
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

static uint32_t mesh_sm(void) { return here.sm; }

// Slow, so that a busy machine does not use up a block's patience, unless a test wants just that.
static uint64_t mesh_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    uint64_t nanoseconds = now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
    return here.is_crowded ? nanoseconds * 20 : nanoseconds / 20;
}

#include SOURCE

static void call_resident(void **parameters) {
    mesh_resident(*(mesh_job *)parameters[0], *(mesh_seating *)parameters[1]);
}

static bool is_sound_resident(void **parameters) {
    const mesh_job *job = parameters[0];
    const mesh_seating *seating = parameters[1];
    if (seating->seats == 0) return true;
    for (const mesh_ring *ring = job->rings; ring < job->rings + job->ports; ring++) {
        if (!is_reachable(ring->memory, MESH_PORT_SLOTS + ring->slots * ring->stride)) return false;
    }
    return is_reachable(job->input, 8 * job->rows * job->columns) &&
           is_reachable(job->constants, 1) && is_reachable(job->state, job->state_bytes) &&
           is_reachable(job->part, job->part_bytes) &&
           is_reachable(job->result, job->result_bytes) && is_reachable(job->scratch, 1) &&
           is_reachable(job->banks, job->bank_bytes) && is_reachable(job->output, 8) &&
           is_reachable(job->board, sizeof *job->board) &&
           is_reachable(job->control, sizeof *job->control) && is_reachable(job->mailbox, 64) &&
           is_reachable(mesh_region(job, MESH_HEADER_STATE_OFFSET),
                        MESH_PROGRAM_STATE + job->state_bytes) &&
           is_reachable(seating->first_seat, 4 * seating->sm_ids) &&
           is_reachable(seating->claims, 4 * seating->sm_ids) &&
           is_reachable(seating->seat_of_block, 4 * SMS * BLOCKS_PER_SM) &&
           is_reachable(seating->taken, 4) && is_reachable(seating->verdict, 4) &&
           is_reachable(seating->barrier, 4);
}

static void call_census(void **parameters) {
    mesh_census(*(uint32_t **)parameters[0], *(uint32_t **)parameters[1]);
}

static bool is_sound_census(void **parameters) {
    return is_reachable(*(void **)parameters[0], 4 * SMS * BLOCKS_PER_SM) &&
           is_reachable(*(void **)parameters[1], 4);
}

static void call_nothing(void **parameters) {}

static bool is_sound_nothing(void **parameters) { return true; }

// A kernel can be found only if the PTX has it too.
const program EXPORT = {
    PTX,
    {
        {"mesh_resident", call_resident, is_sound_resident,
         {sizeof(mesh_job), sizeof(mesh_seating)}},
        {"mesh_census", call_census, is_sound_census, {8, 8}},
        {"do_nothing", call_nothing, is_sound_nothing, {0}},
    },
};
