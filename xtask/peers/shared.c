// shared BYTES ROUNDS
//
// An all-gather in shared memory with the fewest copies, if each member keeps its part for a peer that
// may have missed it. Two pinned processes each copy their part into their own result, and the other's
// out of the other's result, all with ordinary stores. Rounds take two such results by turns.

#define _GNU_SOURCE
#include <stdatomic.h>
#include <sys/mman.h>

#include "pair.h"

// The other copies one piece out while we copy the next in.
#define PIECE ((size_t)32 << 10)

typedef struct {
    _Alignas(128) _Atomic size_t pieces; // written in all rounds
    _Alignas(128) char results[];
} member;

static member *members[2];

static size_t piece_len(size_t at, size_t bytes) { return bytes - at < PIECE ? bytes - at : PIECE; }

static void all_gather(workload *work) {
    static size_t rounds, pieces_read;
    member *own = members[work->rank], *other = members[1 - work->rank];
    size_t bytes = work->floats * sizeof(float), result = rounds++ % 2 * 2 * bytes;
    size_t ours = result + work->rank * bytes, theirs = result + (1 - work->rank) * bytes;
    for (size_t at = 0; at < bytes; at += PIECE) {
        memcpy(own->results + ours + at, (char *)work->part + at, piece_len(at, bytes));
        own->pieces++;
    }
    for (size_t at = 0; at < bytes; at += PIECE, pieces_read++) {
        while (other->pieces == pieces_read) {}
        memcpy(own->results + theirs + at, other->results + theirs + at, piece_len(at, bytes));
    }
    work->result = (float *)(own->results + result);
}

int main(int argc, char **argv) {
    if (argc != 3) fail("usage: shared BYTES ROUNDS");
    size_t bytes = atol(argv[1]), len = sizeof(member) + 4 * bytes;
    for (int rank = 0; rank < 2; rank++) {
        members[rank] = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        if (members[rank] == MAP_FAILED) fail("out of memory");
    }
    int rank = fork_pair();
    workload work = make_workload(false, rank, 2, bytes);
    time_rounds(&work, atol(argv[2]), all_gather);
    return rank == 0 && await_peer();
}
