// bare sockets|uring BYTES ROUNDS [PERIOD_US]
//
// Two pinned processes swap their parts over loopback TCP, spinning, with no framing and no copy.
// Each part lies in its place in the result from the start.

#define _GNU_SOURCE
#include <errno.h>
#include <liburing.h>

#include "pair.h"

static struct io_uring ring;

// What is left to move in one direction.
typedef struct {
    char *next;
    size_t left;
    bool sends, queued;
} transfer;

static void begin(workload *work, transfer both[2]) {
    size_t bytes = work->floats * sizeof(float);
    both[0] = (transfer){(char *)work->part, bytes, true, false};
    both[1] = (transfer){(char *)work->result + (1 - work->rank) * bytes, bytes, false, false};
}

static void advance(transfer *way, long moved) {
    if (moved <= 0) fail("the connection broke");
    way->next += moved;
    way->left -= moved;
}

static void swap_by_sockets(workload *work) {
    transfer both[2];
    for (begin(work, both); both[0].left + both[1].left > 0;) {
        for (transfer *way = both; way < both + 2; way++) {
            if (way->left == 0) continue;
            long moved = way->sends ? send(peer, way->next, way->left, MSG_DONTWAIT)
                                    : recv(peer, way->next, way->left, MSG_DONTWAIT);
            if (moved >= 0 || errno != EAGAIN) advance(way, moved);
        }
    }
}

static void swap_by_uring(workload *work) {
    transfer both[2];
    for (begin(work, both); both[0].left + both[1].left > 0;) {
        for (transfer *way = both; way < both + 2; way++) {
            if (way->left == 0 || way->queued) continue;
            struct io_uring_sqe *entry = io_uring_get_sqe(&ring);
            if (way->sends) io_uring_prep_send(entry, 0, way->next, way->left, 0);
            else io_uring_prep_recv(entry, 0, way->next, way->left, 0);
            io_uring_sqe_set_flags(entry, IOSQE_FIXED_FILE);
            io_uring_sqe_set_data(entry, way);
            way->queued = true;
        }
        if (io_uring_sq_ready(&ring) > 0) io_uring_submit(&ring);
        else io_uring_get_events(&ring);
        for (struct io_uring_cqe *done; io_uring_peek_cqe(&ring, &done) == 0;) {
            transfer *way = io_uring_cqe_get_data(done);
            advance(way, done->res);
            way->queued = false;
            io_uring_cqe_seen(&ring, done);
        }
    }
}

int main(int argc, char **argv) {
    if (argc < 4) fail("usage: bare sockets|uring BYTES ROUNDS [PERIOD_US]");
    int rank = fork_pair();

    bool uses_uring = strcmp(argv[1], "uring") == 0;
    unsigned flags = IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN | IORING_SETUP_TASKRUN_FLAG;
    if (uses_uring && (io_uring_queue_init(4, &ring, flags) || io_uring_register_files(&ring, &peer, 1)))
        fail("cannot use io_uring");
    workload work = make_workload(false, rank, 2, atol(argv[2]));
    work.period_us = argc > 4 ? atof(argv[4]) : 0;
    work.part = memcpy(work.result + rank * work.floats, work.part, work.floats * sizeof(float));
    time_rounds(&work, atol(argv[3]), uses_uring ? swap_by_uring : swap_by_sockets);
    return rank == 0 && await_peer();
}
