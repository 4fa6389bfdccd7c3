// Schedules blocks as unhelpfully as a GPU may. Each SM has room for a few, and takes the next
// block as soon as one ends. The SMs start one after another, so blocks that do not wait for each
// other all land on the first.

#include "stand_in.h"

#include <assert.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// In the order in which they start: neither dense nor ascending.
static const uint32_t SM_IDS[SMS] = {9, 2, 5};

_Thread_local place here;

// Room for one block on an SM.
typedef struct {
    uint32_t sm, block;
    pthread_barrier_t barrier;
} slot;

typedef struct {
    grid *grid;
    slot *slot;
    uint32_t index;
    pthread_t handle;
} lane;

struct grid {
    const kernel *kernel;
    _Alignas(8) char arguments[2][512];
    void *parameters[2];
    uint32_t blocks, threads, sms, lane_count;
    atomic_uint next_block, lanes_ended;
    slot slots[SMS * BLOCKS_PER_SM];
    lane lanes[SMS * BLOCKS_PER_SM * BLOCK_THREADS];
};

static void *run_lane(void *argument) {
    lane *lane = argument;
    grid *grid = lane->grid;
    slot *slot = lane->slot;
    if (grid->blocks > 1) usleep(500 * (slot - grid->slots));
    for (;;) {
        if (lane->index == 0) slot->block = grid->next_block++;
        pthread_barrier_wait(&slot->barrier);
        if (slot->block >= grid->blocks) break;
        here = (place){{lane->index}, {slot->block}, {grid->threads}, {grid->blocks},
                       slot->sm, grid->sms < SMS, &slot->barrier};
        grid->kernel->call(grid->parameters);
        pthread_barrier_wait(&slot->barrier);
    }
    grid->lanes_ended++;
    return NULL;
}

grid *grid_launch(const kernel *kernel, void **parameters, uint32_t blocks, uint32_t threads,
                  uint32_t sms) {
    grid *grid = calloc(1, sizeof *grid);
    grid->kernel = kernel;
    grid->blocks = blocks;
    grid->threads = threads;
    grid->sms = sms;
    for (int i = 0; kernel->parameter_bytes[i] != 0; i++) {
        assert(kernel->parameter_bytes[i] <= sizeof grid->arguments[i]);
        grid->parameters[i] = memcpy(grid->arguments[i], parameters[i], kernel->parameter_bytes[i]);
    }
    for (uint32_t i = 0; i < sms * BLOCKS_PER_SM && i < blocks; i++) {
        slot *slot = &grid->slots[i];
        slot->sm = SM_IDS[i / BLOCKS_PER_SM];
        pthread_barrier_init(&slot->barrier, NULL, threads);
        for (uint32_t index = 0; index < threads; index++) {
            lane *next = &grid->lanes[grid->lane_count++];
            *next = (lane){grid, slot, index, 0};
            if (pthread_create(&next->handle, NULL, run_lane, next) != 0) abort();
        }
    }
    return grid;
}

bool grid_has_ended(const grid *grid) { return grid->lanes_ended == grid->lane_count; }

void grid_await(grid *grid) {
    for (uint32_t i = 0; i < grid->lane_count; i++) pthread_join(grid->lanes[i].handle, NULL);
    free(grid);
}
