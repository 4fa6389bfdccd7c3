// What a thread's instructions do beyond arithmetic, and the count of what they would cost.
//
// Each thread has a time, in which a read of host memory takes 1. Reads overlap until something
// needs their values: an instruction, an acquire, a fence or a barrier. Barriers and fences carry
// times between threads. A loop that polls costs as much as its last pass.

#include "grid.h"

#include <time.h>

static _Noreturn void fault(coroutine *self, int code) {
    self->block->grid->context->fault = code;
    for (;;) yield(self);
}

void trap(thread *self) { fault((coroutine *)self, LAUNCH_FAILED); }

static bool holds(const char *base, size_t len, u64 address, u32 bytes) {
    u64 offset = address - (u64)base;
    return offset < len && bytes <= len - offset;
}

// The range if it is host memory, and NULL if it is the device's.
static const range *reach(coroutine *self, u64 address, u32 bytes) {
    grid *grid = self->block->grid;
    if (address & (bytes - 1)) fault(self, MISALIGNED_ADDRESS);
    if (holds(self->stack, STACK_BYTES, address, bytes)) return NULL;
    range **hint = &grid->hints[(address >> 8) % HINTS];
    if (!*hint || !holds((*hint)->base, (*hint)->bytes, address, bytes)) {
        *hint = range_holding(grid->context, address, bytes);
    }
    if (*hint) return (*hint)->is_host ? *hint : NULL;
    for (int i = 0; i < MOST_MODULES; i++) {
        const image *module = grid->context->modules[i];
        if (module && holds(module->globals, module->globals_end - module->globals, address, bytes)) {
            return NULL;
        }
    }
    fault(self, ILLEGAL_ADDRESS);
}

static void advance(u32 *time, u32 to) {
    if (to > *time) *time = to;
}

static void note_progress(coroutine *self) {
    self->poll_count = 0;
    self->block->grid->has_moved = true;
}

// A load that comes round again with nothing written meanwhile was a poll that failed.
static void poll(coroutine *self, const void *instruction, u64 address) {
    u32 at = 0;
    while (at < self->poll_count &&
           (self->polls[at].instruction != instruction || self->polls[at].address != address)) {
        at++;
    }
    if (at < self->poll_count) {
        self->public.now = self->polls[at].now, self->reads_end = self->polls[at].reads_end;
        self->poll_count = at + 1;
    } else if (at < MOST_POLLS) {
        self->polls[at] = (typeof(*self->polls)){instruction, address, self->public.now, self->reads_end};
        self->poll_count++;
    }
    yield(self);
}

u32 before_load(thread *public, u64 address, u32 bytes, ordering order) {
    coroutine *self = (coroutine *)public;
    const range *on_host = reach(self, address, bytes);
    // A GPU may keep what it reads that way, and the host changes it.
    if (on_host && order == READ_ONLY) fault(self, INVALID_ADDRESS_SPACE);
    if (order >= RELAXED) poll(self, __builtin_return_address(0), address);
    if (!on_host) {
        if (order == ORDERED) advance(&public->now, self->block->grid->published);
        return 0;
    }
    u32 ready = public->now + 1;
    advance(&self->reads_end, ready);
    if (order == ORDERED) public->now = ready;
    return ready;
}

void before_store(thread *public, u64 address, u32 bytes, ordering order) {
    coroutine *self = (coroutine *)public;
    const range *on_host = reach(self, address, bytes);
    note_progress(self);
    if (order != ORDERED) return;
    advance(&public->now, self->reads_end);
    advance(&self->block->grid->published, public->now);
    if (on_host) {
        trace("release %zu %u %u", (char *)address - on_host->base, public->now, self->grid_barriers);
    }
}

void *before_atomic(thread *public, u64 address, u32 bytes) {
    coroutine *self = (coroutine *)public;
    // It would not be atomic against the CPU.
    if (reach(self, address, bytes)) fault(self, INVALID_ADDRESS_SPACE);
    note_progress(self);
    advance(&self->block->grid->published, public->now);
    self->grid_barriers += self->has_fenced;
    self->has_fenced = false;
    return (void *)address;
}

void fence(thread *public) {
    coroutine *self = (coroutine *)public;
    atomic_thread_fence(memory_order_seq_cst);
    advance(&public->now, self->reads_end);
    advance(&public->now, self->block->grid->published);
    self->has_fenced = true;
}

void block_barrier(thread *public) {
    coroutine *self = (coroutine *)public;
    note_progress(self);
    advance(&public->now, self->reads_end);
    self->has_fenced = false;
    self->state = AT_BARRIER;
    self->block->waiting++;
    open_barrier(self->block);
    yield(self);
}

// Slow, so that a busy machine does not use up a block's patience, unless a test wants just that.
u64 global_timer(thread *public) {
    const grid *grid = ((coroutine *)public)->block->grid;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    u64 nanoseconds = now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
    return grid->sms < count_sms(grid->context) ? nanoseconds * 20 : nanoseconds / 20;
}

// As in the driver, what kernels print waits here for a launch or a synchronisation.
static pthread_mutex_t printing = PTHREAD_MUTEX_INITIALIZER;
static char printed[1 << 16];

// The values are packed, each at its own alignment. It knows no `*` among the widths.
u32 print(const char *format, const char *values) {
    pthread_mutex_lock(&printing);
    while (*format) {
        size_t len = *format == '%' ? strcspn(format + 1, "%cdiuxXfegs") + 2 : strcspn(format, "%");
        char *piece = strndup(format, len), last = piece[strlen(piece) - 1];
        char *end = strchr(printed, 0);
        size_t room = printed + sizeof printed - end;
        if (*format != '%' || last == '%') {
            snprintf(end, room, "%s", *format == '%' ? "%" : piece);
        } else {
            size_t bytes = strchr("fegs", last) || strchr(piece, 'l') ? 8 : 4;
            values += -(u64)values & (bytes - 1);
            if (strchr("feg", last)) snprintf(end, room, piece, *(const f64 *)values);
            else if (bytes == 8) snprintf(end, room, piece, *(const u64 *)values);
            else snprintf(end, room, piece, *(const u32 *)values);
            values += bytes;
        }
        format += strlen(piece);
        free(piece);
    }
    pthread_mutex_unlock(&printing);
    return 0;
}

void flush_prints(void) {
    pthread_mutex_lock(&printing);
    fputs(printed, stdout);
    *printed = 0;
    pthread_mutex_unlock(&printing);
}
