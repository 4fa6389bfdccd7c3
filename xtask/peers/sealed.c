// sealed direct|keeping|relayed|guarded allgather|allreduce BYTES ROUNDS
//
// The least that an encrypted round of two takes: the kernel, the cipher, and one pass that makes the
// result. Nothing is framed, or sent again.
//
// When `keeping`, each result stays whole through the next round, as it must for a member that has missed
// it. When `relayed`, a second process on each core owns the socket, as a daemon does. The two meet in
// shared memory, and yield to each other. When `guarded`, that process does what a daemon must in an
// all-gather. It copies each piece before it seals it, so that every peer gets the same bytes whatever the
// first process does meanwhile. And it keeps both parts through the next round, if they are at most RING.

#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include "pair.h"

// Of libaegis: the version that mesh uses for long pieces on this processor.
#if defined(__VAES__) && defined(__AVX512F__)
#define AEGIS(name) aegis128x4_##name
#elif defined(__VAES__)
#define AEGIS(name) aegis128x2_##name
#else
#define AEGIS(name) aegis128l_##name
#endif
#define encrypt AEGIS(encrypt_detached)
#define decrypt AEGIS(decrypt_detached)
int aegis_init(void);
void AEGIS(state_init)(void *state, const void *more, size_t more_len, const void *nonce, const void *key);
int AEGIS(state_encrypt_update)(void *state, void *text, const void *message, size_t len);
int AEGIS(state_encrypt_final)(void *state, void *tag, size_t tag_len);
int encrypt(void *text, void *tag, size_t tag_len, const void *message, size_t len, const void *more,
            size_t more_len, const void *nonce, const void *key);
int decrypt(void *message, const void *text, size_t len, const void *tag, size_t tag_len, const void *more,
            size_t more_len, const void *nonce, const void *key);

// No other sizes were faster.
enum { PIECE = 256 << 10, RECORD = PIECE + 64, BATCH = 4 * RECORD, RING = 4 * PIECE, CHUNK = 512 };

static const char zeros[16];
static _Alignas(64) char outbox[BATCH], inbox[BATCH], opened[PIECE], copies[2 * RING];
static size_t out_start, out_end, in_start, in_end;
// How much of `copies` and of `incoming` is in use.
static size_t kept = RING;

// The counts are of bytes.
static struct {
    _Alignas(128) _Atomic size_t written, consumed;
    _Alignas(128) _Atomic size_t sealed, flushed, opened;
    _Alignas(128) char outgoing[RING], incoming[2 * RING];
} *shared;

static bool can_seal(void) { return out_start == 0 && out_end < BATCH; }

static void seal(const char *piece) {
    char *text = outbox + out_end;
    encrypt(text, text + PIECE, 16, piece, PIECE, NULL, 0, zeros, zeros);
    out_end += RECORD;
}

// The cipher works while the copy waits for memory, if the two alternate in short chunks.
static void copy_and_seal(char *copy, const char *piece) {
    typedef char vector __attribute__((vector_size(32), aligned(1)));
    _Alignas(64) char state[1024];
    char *text = outbox + out_end;
    AEGIS(state_init)(state, NULL, 0, zeros, zeros);
    for (size_t chunk = 0; chunk < PIECE; chunk += CHUNK) {
        // It is volatile, or the compiler would call memcpy.
        for (size_t at = chunk; at < chunk + CHUNK; at += sizeof(vector))
            *(volatile vector *)(copy + at) = *(const vector *)(piece + at);
        AEGIS(state_encrypt_update)(state, text + chunk, copy + chunk, CHUNK);
    }
    AEGIS(state_encrypt_final)(state, text + PIECE, 16);
    out_end += RECORD;
}

static bool can_open(void) { return in_end - in_start >= RECORD; }

static void open_into(char *piece) {
    const char *text = inbox + in_start;
    if (decrypt(piece, text, PIECE, text + PIECE, 16, NULL, 0, zeros, zeros) != 0)
        fail("a record did not open");
    in_start += RECORD;
}

// Says whether anything moved.
static bool exchange(void) {
    long sent = out_end ? send(peer, outbox + out_start, out_end - out_start, MSG_DONTWAIT) : 0;
    if (sent < 0 && errno != EAGAIN) fail("the connection broke");
    if (sent > 0) out_start += sent;
    if (out_start == out_end) out_start = out_end = 0;
    if (in_start == BATCH) in_start = in_end = 0;
    long received = recv(peer, inbox + in_end, BATCH - in_end, MSG_DONTWAIT);
    if (received > 0) in_end += received;
    return sent > 0 || received > 0;
}

static char *place_of(workload *work, int rank, size_t at) {
    return (char *)(work->result + rank * work->floats) + at;
}

static void keep_own(workload *work, size_t at) {
    if (!work->reduces) memcpy(place_of(work, work->rank, at), (char *)work->part + at, PIECE);
}

static void add(workload *work, size_t at, const char *piece) {
    float *restrict sums = (float *)place_of(work, 0, at);
    const float *own = work->part + at / sizeof(float), *other = (const float *)piece;
    for (size_t index = 0; index < PIECE / sizeof(float); index++) sums[index] = own[index] + other[index];
}

static void direct(workload *work) {
    size_t len = work->floats * sizeof(float), sent = 0, received = 0;
    while (sent < len || received < len || out_end > 0) {
        for (; sent < len && can_seal(); sent += PIECE) {
            const char *piece = (char *)work->part + sent;
            if (work->reduces) seal(piece);
            else copy_and_seal(place_of(work, work->rank, sent), piece);
        }
        exchange();
        for (; received < len && can_open(); received += PIECE) {
            open_into(work->reduces ? opened : place_of(work, 1 - work->rank, received));
            if (work->reduces) add(work, received, opened);
        }
    }
}

// Two results take turns, in huge pages as mesh's do.
static void keeping(workload *work) {
    enum { HUGE_PAGE = 2 << 20 };
    static float *results;
    if (!results) {
        size_t len = (2 * work->result_floats * sizeof(float) / HUGE_PAGE + 1) * HUGE_PAGE;
        if (!(results = aligned_alloc(HUGE_PAGE, len))) fail("out of memory");
        madvise(results, len, MADV_HUGEPAGE);
    }
    work->result = work->result == results ? results + work->result_floats : results;
    direct(work);
}

static void relay(bool is_guarded) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (;;) {
        for (; shared->sealed < shared->written && can_seal(); shared->sealed += PIECE) {
            const char *piece = shared->outgoing + shared->sealed % RING;
            if (is_guarded) copy_and_seal(copies + shared->sealed % kept, piece);
            else seal(piece);
        }
        bool has_moved = exchange();
        if (out_end == 0) shared->flushed = shared->sealed;
        for (; shared->opened - shared->consumed < RING && can_open(); shared->opened += PIECE)
            open_into(shared->incoming + shared->opened % kept);
        if (!has_moved) sched_yield();
    }
}

static void relayed(workload *work) {
    size_t len = work->floats * sizeof(float), sent = 0, received = 0;
    for (;; sched_yield()) {
        for (; received < sent && shared->consumed < shared->opened; received += PIECE) {
            const char *piece = shared->incoming + shared->consumed % kept;
            if (work->reduces) add(work, received, piece);
            else memcpy(place_of(work, 1 - work->rank, received), piece, PIECE);
            shared->consumed += PIECE;
        }
        if (received == len) return;
        for (; sent < len && shared->written - shared->sealed < RING; sent += PIECE) {
            keep_own(work, sent);
            memcpy(shared->outgoing + shared->written % RING, (char *)work->part + sent, PIECE);
            shared->written += PIECE;
        }
    }
}

int main(int argc, char **argv) {
    if (argc != 5 || atol(argv[3]) % PIECE != 0)
        fail("usage: sealed direct|keeping|relayed|guarded allgather|allreduce BYTES ROUNDS, in multiples of 256 KiB");
    aegis_init();
    int rank = fork_pair();
    bool keeps = strcmp(argv[1], "keeping") == 0, is_relayed = !keeps && strcmp(argv[1], "direct") != 0;
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED) fail("out of memory");
    bool is_guarded = strcmp(argv[1], "guarded") == 0;
    if (is_guarded) kept = 2 * RING;
    if (is_relayed && fork() == 0) relay(is_guarded);
    workload work = make_workload(strcmp(argv[2], "allreduce") == 0, rank, 2, atol(argv[3]));
    time_rounds(&work, atol(argv[4]), is_relayed ? relayed : keeps ? keeping : direct);
    // A relay ends with its parent, so it must have nothing left to send by then.
    while (shared->flushed < shared->written) sched_yield();
    return rank == 0 && await_peer();
}
