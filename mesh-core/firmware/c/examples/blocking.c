// A member of a fleet on plain blocking sockets. In each round of the group `tally` every
// participant adds its id plus one to a running total. docs/firmware.md says how to run it.

#include <err.h>
#include <errno.h>
#include <inttypes.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "mesh_core.h"

#define MS UINT64_C(1000000)

static uint64_t clock_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 * MS + now.tv_nsec;
}

static int32_t check(int32_t result) {
    if (result < 0) errx(1, "%s", mesh_core_describe(result));
    return result;
}

static struct addrinfo *resolve(char *host) {
    struct addrinfo *found, tcp = {.ai_socktype = SOCK_STREAM};
    char *colon = strrchr(host, ':');
    if (colon) *colon = 0;
    int error = getaddrinfo(host, colon ? colon + 1 : "7701", &tcp, &found);
    if (error) errx(1, "%s: %s", host, gai_strerror(error));
    return found;
}

// The timeout bounds connect and send, so that a dead peer does not make this member look dead.
static int tcp_socket(const struct addrinfo *address) {
    int fd = socket(address->ai_family, SOCK_STREAM, 0), on = 1;
    struct timeval timeout = {.tv_usec = 100000};
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    return fd;
}

int main(int argc, char **argv) {
    if (argc < 5) errx(2, "usage: blocking KEY_FILE ID NONVOTERS_IN_HEX HOST:PORT...");
    const int size = argc - 4;
    mesh_core_config config = {.id = atoi(argv[2]), .nonvoters = strtoull(argv[3], NULL, 16),
                               .roster_size = size, .dead_time_ns = 10000 * MS, .host = "blocking"};
    FILE *key = fopen(argv[1], "r");
    for (int i = 0; i < 32; i++)
        if (!key || fscanf(key, "%2hhx", &config.key[i]) != 1)
            errx(1, "%s is no key file; make one with `mesh keygen FILE`", argv[1]);
    if (getentropy(config.entropy, 32)) err(1, "no entropy");

    mesh_core *core;
    size_t len = mesh_core_storage_len();
    check(mesh_core_start(&core, clock_ns(), &config, malloc(len), len));

    // Waiting for nobody, it founds the group or enters it under way.
    int64_t total = 0, sum, part = config.id + 1;
    mesh_core_group tally = {.name = "tally", .participants = 0, .part_capacity = sizeof part,
                             .state = &total, .state_len = sizeof total};
    len = mesh_core_group_len(&tally, size);
    int32_t group = check(mesh_core_join(core, clock_ns(), &tally, malloc(len), len));

    // A socket for each connection, by its number, and then the listener.
    struct addrinfo *roster[size];
    struct pollfd sockets[size + 1];
    for (int i = 0; i < size; i++) {
        roster[i] = resolve(argv[4 + i]);
        sockets[i] = (struct pollfd){.fd = -1, .events = POLLIN};
    }
    int listener = tcp_socket(roster[config.id]);
    if (bind(listener, roster[config.id]->ai_addr, roster[config.id]->ai_addrlen) || listen(listener, 64))
        err(1, "cannot listen on %s", argv[4 + config.id]);
    sockets[size] = (struct pollfd){.fd = listener, .events = POLLIN};

    for (uint64_t publish_at = UINT64_MAX;;) {
        // 1. Do what the member asks, and publish when it is time.
        uint64_t now = clock_ns();
        for (mesh_core_output out; check(mesh_core_poll(core, now, &out));) {
            int *fd = &sockets[out.connection].fd;
            switch (out.kind) {
            case MESH_CORE_KIND_DIAL:
                *fd = tcp_socket(roster[out.member]);
                if (connect(*fd, roster[out.member]->ai_addr, roster[out.member]->ai_addrlen))
                    mesh_core_ended(core, now, out.connection, errno == ECONNREFUSED);
                break;
            case MESH_CORE_KIND_CLOSE:
                close(*fd);
                *fd = -1;
                break;
            case MESH_CORE_KIND_ENTERED:
                publish_at = now;
                break;
            case MESH_CORE_KIND_COMPLETED:
                check(out.error);
                memcpy(&sum, out.result, sizeof sum);
                total += sum;
                dprintf(1, "round %" PRIu64 " members %" PRIx64 " total %" PRId64 "\n",
                        out.round, out.members, total);
                publish_at = now + 100 * MS;
                break;
            case MESH_CORE_KIND_EVICTED:
                publish_at = UINT64_MAX;
                break;
            case MESH_CORE_KIND_REFUSED:
                errx(1, "others joined `tally` with another part capacity or state length");
            case MESH_CORE_KIND_PROBLEM:
                warnx("no link with member %u: %s", out.member, mesh_core_describe(out.error));
                break;
            case MESH_CORE_KIND_HALT:
                return 0;
            }
        }
        if (now >= publish_at) {
            uint32_t operation = MESH_CORE_ALL_REDUCE | MESH_CORE_SUM | MESH_CORE_I64;
            check(mesh_core_publish(core, now, group, operation, &part, sizeof part));
            publish_at = UINT64_MAX;
        }

        // 2. Send what it has.
        char bytes[16 * MESH_CORE_MIN_ROOM];
        for (int i = 0, n; i < size; i++)
            while ((n = check(mesh_core_transmit(core, now, i, bytes, sizeof bytes))))
                if (send(sockets[i].fd, bytes, n, MSG_NOSIGNAL) != n)
                    mesh_core_ended(core, now, i, false);

        // 3. Wait for input, until the deadline at most.
        uint64_t until = mesh_core_deadline(core) < publish_at ? mesh_core_deadline(core) : publish_at;
        if (poll(sockets, size + 1, until > now ? (until - now + MS - 1) / MS : 0) <= 0) continue;

        // 4. Give it what came.
        now = clock_ns();
        for (int i = 0; i < size; i++) {
            if (!sockets[i].revents) continue;
            ssize_t n = read(sockets[i].fd, bytes, sizeof bytes);
            check(n > 0 ? mesh_core_receive(core, now, i, bytes, n) : mesh_core_ended(core, now, i, false));
        }
        int caller = sockets[size].revents ? accept(listener, NULL, NULL) : -1;
        if (caller >= 0) {
            int32_t connection = mesh_core_accept(core, now);
            if (connection < 0) close(caller);
            else sockets[connection].fd = caller;
        }
    }
}
