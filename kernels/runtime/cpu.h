// The CPU's side of the runtime. Waiting takes system calls, so the runner process does it.

#include <time.h>

int sched_getcpu(void);
int sched_yield(void);

#ifdef MESH_GUARDS
#include "guards.h"
#endif

// meshd-uring/src/programs/backend/cpu/ mirrors it.
typedef struct mesh_cpu_job {
    const void *team;
    void (*sync)(const void *team);
    bool (*await_reply)(const void *team, uint32_t sequence);
    void (*await_start)(const void *team);
    mesh_job job;
    // Only in a replay.
    void (*look)(const void *team, uint32_t port);
} mesh_cpu_job;

MESH_FN const mesh_cpu_job *mesh_cpu_job_of(const mesh_context *m) {
    return (const mesh_cpu_job *)((const char *)m->job - offsetof(mesh_cpu_job, job));
}

MESH_FN void mesh_sync(mesh_context *m) {
    const mesh_cpu_job *cpu = mesh_cpu_job_of(m);
    cpu->sync(cpu->team);
}

MESH_FN void mesh_sync_block(void) {}

MESH_FN void mesh_add(int64_t *sum, int64_t term) { *sum += term; }

MESH_FN void mesh_add_atomically(uint64_t *sum, uint64_t term) {
    __atomic_fetch_add(sum, term, __ATOMIC_RELAXED);
}

MESH_FN uint32_t mesh_sm(void) { return (uint32_t)sched_getcpu(); }

MESH_FN uint64_t mesh_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

MESH_FN uint32_t mesh_acquire(const uint32_t *word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }

MESH_FN void mesh_release(uint32_t *word, uint32_t value) {
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

MESH_FN bool mesh_await(mesh_context *m, uint32_t sequence) {
    const mesh_cpu_job *cpu = mesh_cpu_job_of(m);
    return cpu->await_reply(cpu->team, sequence);
}

MESH_FN void mesh_await_start(mesh_context *m, uint32_t sequence) {
    const mesh_cpu_job *cpu = mesh_cpu_job_of(m);
    cpu->await_start(cpu->team);
}

// It watches for 100 us, and then naps for a sixteenth of the wait so far, up to 1 ms.
MESH_FN void mesh_idle(uint64_t waited_ns) {
    struct timespec nap = {0, waited_ns < 16000000 ? (long)(waited_ns / 16) : 1000000};
    waited_ns < 100000 ? sched_yield() : nanosleep(&nap, NULL);
}

MESH_FN void mesh_before_look(mesh_context *m, uint32_t port) {
    const mesh_cpu_job *cpu = mesh_cpu_job_of(m);
    if (m->job->control->replays) cpu->look(cpu->team, port);
}

MESH_FN mesh_context mesh_cpu_context(const mesh_cpu_job *cpu, uint32_t thread, uint32_t threads) {
    mesh_context m;
    m.thread = m.block = m.bank = thread;
    m.threads = m.blocks = m.banks = threads;
#ifdef MESH_GUARDS
    mesh_guarded = &cpu->job;
#endif
    mesh_fill_context(&m, &cpu->job);
    return m;
}

static void mesh_run(const mesh_cpu_job *cpu, uint32_t thread, uint32_t threads) {
    mesh_context m = mesh_cpu_context(cpu, thread, threads);
    mesh_reside(&m);
}

// Does on one thread what an event stands for, and returns the digest that the next one should have.
// With no event it writes the output. The runner has put the event's bytes in their places.
static uint64_t mesh_replay(const mesh_cpu_job *cpu, const mesh_event *event) {
    mesh_context context = mesh_cpu_context(cpu, 0, 1), *m = &context;
    const mesh_job *job = m->job;
    m->steps = event->steps, m->round = event->round, m->operation = event->operation;
    mesh_place_share(m, event->sharers);
    if (MESH_HAS_FIELD) mesh_place_field(m);
    job->control->steps = m->steps;
    if (event->kind == MESH_EVENT_CONTRIBUTE) {
        mesh_take_share(m);
        m->operation = job->operation == MESH_ANY_OPERATION ? MESH_BARRIER : (uint32_t)job->operation;
        uint64_t len = mesh_contribute(m, job->state, job->part);
        return mesh_digest(m, job->part, len <= job->part_bytes ? len : 0);
    }
    if (event->kind == MESH_EVENT_FIELD) return mesh_digest(m, m->field.next, m->field.share_rows * m->field.row_bytes);
    if (event->kind == MESH_EVENT_INIT) mesh_init(m, job->state);
    if (event->kind == MESH_EVENT_APPLY) mesh_apply(m, job->state, job->result, event->first_len);
    if (event->kind == MESH_NO_EVENT) mesh_output(m, job->state, job->output);
    return mesh_digest(m, job->state, job->state_bytes);
}
