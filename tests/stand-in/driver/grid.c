// Schedules blocks and threads as unhelpfully as a GPU may. Blocks start one at a time in the first
// free place, so those that do not wait for each other all land on one SM, and two grids that start
// together take places from each other. A thread runs on alone until it polls or meets a barrier,
// and the order of threads and blocks is reversed at every pass.

#include "grid.h"

#include <sys/mman.h>
#include <ucontext.h>

// In the order in which they fill: neither dense nor ascending.
static const u32 SM_IDS[MOST_SMS] = {9, 2, 5, 14, 11, 20, 12, 17};

static _Thread_local coroutine *starting;

void yield(coroutine *self) {
    if (!_setjmp(self->resume)) _longjmp(self->block->grid->scheduler, 1);
}

void open_barrier(block *block) {
    if (block->waiting < block->live) return;
    coroutine *end = block->threads + block->grid->threads;
    u32 latest = 0;
    for (coroutine *each = block->threads; each < end; each++) {
        if (each->public.now > latest) latest = each->public.now;
    }
    for (coroutine *each = block->threads; each < end; each++) {
        if (each->state == AT_BARRIER) each->state = RUNNABLE, each->public.now = latest;
    }
    block->waiting = 0;
}

static void run_thread(void) {
    coroutine *self = starting;
    grid *grid = self->block->grid;
    grid->kernel->run(&self->public, grid->parameters);
    self->state = ENDED;
    self->block->live--;
    open_barrier(self->block);
    grid->has_moved = true;
    yield(self);
}

// ucontext makes a system call at each switch, so it only starts a thread.
static void switch_to(grid *grid, coroutine *thread) {
    if (_setjmp(grid->scheduler)) return;
    if (thread->state == RUNNABLE) _longjmp(thread->resume, 1);
    ucontext_t start;
    getcontext(&start);
    start.uc_stack = (stack_t){.ss_sp = thread->stack, .ss_size = STACK_BYTES};
    makecontext(&start, run_thread, 0);
    thread->state = RUNNABLE;
    starting = thread;
    setcontext(&start);
}

static bool start_block(grid *grid) {
    for (u32 place = 0; place < grid->sms * BLOCKS_PER_SM; place++) {
        if (atomic_exchange(&grid->context->is_occupied[place], true)) continue;
        block *block = &grid->places[place];
        if (!block->threads) {
            char *stacks = mmap(NULL, (size_t)grid->threads * STACK_BYTES, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
            if (stacks == MAP_FAILED) abort();
            *block = (struct block){grid, 0, 0, calloc(grid->threads, sizeof(coroutine))};
            for (u32 i = 0; i < grid->threads; i++) block->threads[i].stack = stacks + i * STACK_BYTES;
        }
        for (u32 i = 0; i < grid->threads; i++) {
            thread public = {i, grid->threads, grid->next_block, grid->blocks, SM_IDS[place / BLOCKS_PER_SM]};
            block->threads[i] = (coroutine){public, block, NEW, block->threads[i].stack};
        }
        block->live = grid->threads;
        grid->next_block++;
        return true;
    }
    return false;
}

// Gives each thread a turn. Returns whether any block is left.
static bool pass(grid *grid, bool backwards) {
    u32 places = grid->sms * BLOCKS_PER_SM;
    bool is_live = false;
    for (u32 i = 0; i < places; i++) {
        u32 place = backwards ? places - 1 - i : i;
        block *block = &grid->places[place];
        if (block->live == 0) continue;
        for (u32 j = 0; j < grid->threads && !grid->context->fault; j++) {
            coroutine *thread = &block->threads[backwards ? grid->threads - 1 - j : j];
            if (thread->state == NEW || thread->state == RUNNABLE) switch_to(grid, thread);
        }
        if (block->live == 0) grid->context->is_occupied[place] = false;
        is_live |= block->live > 0;
    }
    return is_live;
}

static void *run_grid(void *argument) {
    grid *grid = argument;
    bool is_live = true;
    for (u32 count = 0, idle = 0; is_live && !grid->context->fault; count++) {
        grid->has_moved = grid->next_block < grid->blocks && start_block(grid);
        if (grid->has_moved && grid->blocks > 1) usleep(200);
        is_live = pass(grid, count % 2) || grid->next_block < grid->blocks;
        idle = grid->has_moved ? 0 : idle + 1;
        if (idle > 2) usleep(idle < 100 ? 20 : 1000);
    }
    grid->context->running_grids--;
    grid->has_ended = true;
    return NULL;
}

grid *grid_launch(context *context, const kernel *kernel, void **parameters, u32 blocks, u32 threads,
                  u32 sms) {
    grid *grid = malloc(sizeof *grid);
    *grid = (struct grid){context, kernel, {0}, blocks, threads, sms};
    for (int i = 0; kernel->parameter_bytes[i] != 0; i++) {
        size_t bytes = kernel->parameter_bytes[i];
        grid->parameters[i] = memcpy(malloc(bytes), parameters[i], bytes);
    }
    context->running_grids++;
    if (pthread_create(&grid->host_thread, NULL, run_grid, grid) != 0) abort();
    return grid;
}

bool grid_has_ended(const grid *grid) { return grid->has_ended; }

void grid_await(grid *grid) {
    pthread_join(grid->host_thread, NULL);
    for (block *block = grid->places; IS_AMONG(block, grid->places); block++) {
        if (block->threads) munmap(block->threads->stack, (size_t)grid->threads * STACK_BYTES);
        free(block->threads);
    }
    for (int i = 0; i < MOST_PARAMETERS; i++) free(grid->parameters[i]);
    free(grid);
}
