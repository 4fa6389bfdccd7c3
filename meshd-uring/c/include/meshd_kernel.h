// Rounds from inside a CUDA kernel, through a mailbox that the host has lent with meshd_lend and
// mapped with cudaHostRegister. `mailbox` is its address on the device. This has not run on a GPU.
//
// One thread at a time starts a round and waits for it. Others may write the part and read the
// result, with a barrier such as __syncthreads() between that and the calls. Use ordinary loads
// and stores: no atomics, and no __ldg or `const __restrict__`, which may give an old result.
//
// It also compiles as C, where a thread can stand in for the kernel.

#ifndef MESHD_KERNEL_H
#define MESHD_KERNEL_H

#include "meshd.h"
#include "meshd_mailbox.h"

#ifdef __CUDACC__
#define MESHD_DEVICE_ static __device__ __forceinline__
#define MESHD_PAUSE_() ((void)0)
#else
#include <sched.h>
#define MESHD_DEVICE_ static inline
#define MESHD_PAUSE_() sched_yield()
#endif

// Names that end in an underscore are this file's own.
#define MESHD_FIELD_(mailbox, type, offset) (*(type *)((char *)(mailbox) + (offset)))
#define MESHD_REGION_(mailbox, field) ((char *)(mailbox) + MESHD_FIELD_(mailbox, uint64_t, field))

// At system scope, these two order memory against the daemon too.
MESHD_DEVICE_ uint32_t meshd_acquire_(void *mailbox, size_t offset) {
    uint32_t *word = &MESHD_FIELD_(mailbox, uint32_t, offset), value;
#ifdef __CUDACC__
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
#else
    value = __atomic_load_n(word, __ATOMIC_ACQUIRE);
#endif
    return value;
}

MESHD_DEVICE_ void meshd_release_(void *mailbox, size_t offset, uint32_t value) {
    uint32_t *word = &MESHD_FIELD_(mailbox, uint32_t, offset);
#ifdef __CUDACC__
    asm volatile("st.release.sys.u32 [%0], %1;" : : "l"(word), "r"(value) : "memory");
#else
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
#endif
}

// What the reply that is there says. All reads come before any use, so a GPU waits for them once.
MESHD_DEVICE_ meshd_code meshd_read_reply_(void *mailbox, meshd_outcome *outcome) {
    uint32_t kind = MESHD_FIELD_(mailbox, volatile uint32_t, MESHD_REPLY_KIND);
    uint64_t culprits = MESHD_FIELD_(mailbox, volatile uint64_t, MESHD_REPLY_CULPRITS);
    uint32_t operation = 0;
    uint64_t round = 0, epoch = 0, participants = 0, result = 0, len = 0;
    if (outcome) {
        operation = MESHD_FIELD_(mailbox, volatile uint32_t, MESHD_REQUEST_OPERATION);
        round = MESHD_FIELD_(mailbox, volatile uint64_t, MESHD_REPLY_ROUND);
        epoch = MESHD_FIELD_(mailbox, volatile uint64_t, MESHD_REPLY_EPOCH);
        participants = MESHD_FIELD_(mailbox, volatile uint64_t, MESHD_REPLY_PARTICIPANTS);
        result = MESHD_FIELD_(mailbox, volatile uint64_t, MESHD_HEADER_RESULT_OFFSET);
        len = MESHD_FIELD_(mailbox, volatile uint64_t, MESHD_REPLY_LEN);
    }
    switch (kind) {
    case MESHD_KIND_RESULT:
        // A part that was skipped would not have matched.
        if (culprits) return MESHD_ROUND_FAILED;
        break;
    case MESHD_KIND_EVICTED: return MESHD_EVICTED;
    case MESHD_KIND_MISMATCH:
    case MESHD_KIND_EMPTY:
    case MESHD_KIND_ROOT_LOST:
    case MESHD_KIND_TOO_LARGE: return MESHD_ROUND_FAILED;
    default: return MESHD_INVALID;
    }
    if (outcome) {
        const uint32_t *lengths = &MESHD_FIELD_(mailbox, uint32_t, MESHD_LENGTHS);
        outcome->round = round;
        outcome->epoch = epoch;
        outcome->participants = participants;
        outcome->bytes = (char *)mailbox + result;
        outcome->len = len;
        outcome->lengths = operation == MESHD_ALL_GATHER ? lengths : NULL;
    }
    return MESHD_OK;
}

// MESHD_TIMED_OUT while request number `requested` is in flight.
MESHD_DEVICE_ meshd_code meshd_poll_(void *mailbox, uint32_t requested, bool checks_daemon,
                                     meshd_outcome *outcome) {
    if (meshd_acquire_(mailbox, MESHD_REPLY_SEQUENCE) == requested) {
        return meshd_read_reply_(mailbox, outcome);
    }
    return checks_daemon && meshd_acquire_(mailbox, MESHD_DAEMON_LOST) ? MESHD_NO_DAEMON : MESHD_TIMED_OUT;
}

// As meshd_id.
MESHD_DEVICE_ uint32_t meshd_kernel_id(void *mailbox) {
    return MESHD_FIELD_(mailbox, uint32_t, MESHD_HEADER_MEMBER);
}

// As meshd_part. A kernel makes every part here.
MESHD_DEVICE_ void *meshd_kernel_part(void *mailbox) {
    return MESHD_REGION_(mailbox, MESHD_HEADER_PART_OFFSET);
}

// As meshd_state.
MESHD_DEVICE_ void *meshd_kernel_state(void *mailbox) {
    return MESHD_REGION_(mailbox, MESHD_HEADER_STATE_OFFSET);
}

// How the latest round stands, with no wait: MESHD_TIMED_OUT while it is in flight, and otherwise
// as meshd_kernel_wait. A kernel that must be able to give up polls this.
MESHD_DEVICE_ meshd_code meshd_kernel_poll(void *mailbox, meshd_outcome *outcome) {
    return meshd_poll_(mailbox, MESHD_FIELD_(mailbox, uint32_t, MESHD_REQUEST_SEQUENCE), true, outcome);
}

// As meshd_await_start, with no wait: whether the next round has started.
MESHD_DEVICE_ bool meshd_kernel_has_started(void *mailbox) {
    uint32_t answered = MESHD_FIELD_(mailbox, uint32_t, MESHD_REPLY_SEQUENCE);
    return MESHD_FIELD_(mailbox, uint64_t, MESHD_REPLY_START_NS) == 0 ||
           meshd_acquire_(mailbox, MESHD_STARTED) == answered || meshd_acquire_(mailbox, MESHD_DAEMON_LOST);
}

// Publishes the first len bytes of meshd_kernel_part. It is MESHD_INVALID while a round is in
// flight. A wrong operation or length shows as MESHD_INVALID in the wait, and publishes nothing.
MESHD_DEVICE_ meshd_code meshd_kernel_start(void *mailbox, uint32_t operation, uint32_t len) {
    uint32_t requested = MESHD_FIELD_(mailbox, uint32_t, MESHD_REQUEST_SEQUENCE);
    meshd_code last = meshd_poll_(mailbox, requested, true, NULL);
    if (last == MESHD_TIMED_OUT) return MESHD_INVALID;
    // Only the host can enter again, and it learns of the eviction from the reply that is there.
    if (last == MESHD_EVICTED || last == MESHD_NO_DAEMON) return last;
    MESHD_FIELD_(mailbox, uint32_t, MESHD_REQUEST_OPERATION) = operation;
    MESHD_FIELD_(mailbox, uint32_t, MESHD_REQUEST_LEN) = len;
    meshd_release_(mailbox, MESHD_REQUEST_SEQUENCE, requested + 1);
    return MESHD_OK;
}

// Waits for the latest round, and fills *outcome unless that is NULL. After MESHD_EVICTED or
// MESHD_NO_DAEMON the kernel must end, so that the host can reclaim the mailbox.
MESHD_DEVICE_ meshd_code meshd_kernel_wait(void *mailbox, meshd_outcome *outcome) {
    uint32_t requested = MESHD_FIELD_(mailbox, uint32_t, MESHD_REQUEST_SEQUENCE);
    // A second read in every poll would make the reply seem later.
    for (uint32_t polls = 1;; polls++) {
        meshd_code code = meshd_poll_(mailbox, requested, polls % 64 == 0, outcome);
        if (code != MESHD_TIMED_OUT) return code;
        MESHD_PAUSE_();
    }
}

// meshd_kernel_start, and then meshd_kernel_wait.
MESHD_DEVICE_ meshd_code meshd_kernel_round(void *mailbox, uint32_t operation, uint32_t len,
                                           meshd_outcome *outcome) {
    meshd_code code = meshd_kernel_start(mailbox, operation, len);
    return code == MESHD_OK ? meshd_kernel_wait(mailbox, outcome) : code;
}

#endif
