// Two pinned processes, with a loopback TCP connection between them.

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include "workload.h"

static int peer;
static pid_t other_pid;

// To the first of the allowed cores for rank 0, and to the second half's first for rank 1.
static void pin(int rank) {
    cpu_set_t allowed, chosen;
    sched_getaffinity(0, sizeof allowed, &allowed);
    int skip = rank * CPU_COUNT(&allowed) / 2, core = 0;
    while (!CPU_ISSET(core, &allowed) || skip-- > 0) core++;
    CPU_ZERO(&chosen);
    CPU_SET(core, &chosen);
    if (sched_setaffinity(0, sizeof chosen, &chosen) != 0) fail("cannot pin");
}

// Returns in both processes, with the rank.
static int fork_pair(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t len = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), dialled = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&address, len) || listen(listener, 1) ||
        getsockname(listener, (struct sockaddr *)&address, &len) ||
        connect(dialled, (struct sockaddr *)&address, len))
        fail("cannot connect over loopback");
    int ends[2] = {accept(listener, NULL, NULL), dialled}, on = 1;
    other_pid = fork();
    int rank = other_pid == 0;
    peer = ends[rank];
    close(ends[1 - rank]);
    setsockopt(peer, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    pin(rank);
    return rank;
}

// For rank 0. Says whether the other has failed.
static bool await_peer(void) {
    int status;
    return waitpid(other_pid, &status, 0) < 0 || status != 0;
}
