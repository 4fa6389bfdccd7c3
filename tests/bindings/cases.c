// The C library's cases: `cases NAME DIR0 DIR1`, on a fleet of two. One thread plays both
// participants, so it starts each round on both before it waits on either.

#define _DEFAULT_SOURCE
#include <assert.h>
#include <meshd_kernel.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

#define SUM MESHD_ALL_REDUCE(MESHD_SUM, MESHD_I32)
#define OK(call) EXPECT(call, MESHD_OK, "")
#define EXPECT(call, code, words) expect(call, code, words, __LINE__)

static char **dirs;
static meshd_group *group[2];
static const meshd_outcome *outcome;
static const int32_t one = 1;

static void expect(meshd_code found, meshd_code wanted, const char *words, int line) {
    if (found == wanted && strstr(meshd_last_error(), words)) return;
    fprintf(stderr, "line %d: code %d, not %d: %s\n", line, found, wanted, meshd_last_error());
    exit(1);
}

static meshd_spec spec_for(int id) {
    return (meshd_spec){sizeof(meshd_spec), "cases", 0, 64, 8, dirs[id], 0, 0, MESHD_SKIP};
}

static void join(int id) {
    meshd_spec spec = spec_for(id);
    OK(meshd_join(&spec, &group[id]));
}

static void found_group(void) {
    join(0), join(1);
    for (uint32_t id = 0; id < 2; id++) {
        const meshd_entry *entry;
        OK(meshd_enter(group[id], &entry));
        assert(entry->round == 1 && entry->participants == 3 && !entry->handed_over);
        assert(meshd_id(group[id]) == id);
    }
}

// Both take part, and `outcome` is member 0's.
static void round_of(uint32_t operation, const void *first, size_t first_len, const void *second,
                     size_t second_len) {
    const meshd_outcome *other;
    OK(meshd_start(group[1], operation, second, second_len));
    OK(meshd_round(group[0], operation, first, first_len, &outcome));
    OK(meshd_wait(group[1], &other));
    assert(other->round == outcome->round && other->epoch == outcome->epoch);
    assert(other->len == outcome->len && memcmp(other->bytes, outcome->bytes, other->len) == 0);
}

static bool result_is(const void *bytes, size_t len) {
    return outcome->len == len && memcmp(outcome->bytes, bytes, len) == 0;
}

static const meshd_status *status_of(int id) {
    static meshd_status_block *block;
    const meshd_status *status;
    meshd_status_close(block);
    OK(meshd_status_open(dirs[id], &block));
    OK(meshd_status_read(block, &status));
    return status;
}

static void operations(void) {
    found_group();
    round_of(MESHD_ALL_GATHER, "ab", 2, "cde", 3);
    assert(result_is("abcde", 5) && outcome->lengths[0] == 2 && outcome->lengths[1] == 3);
    round_of(MESHD_BROADCAST(1), NULL, 0, "root", 4);
    assert(result_is("root", 4) && outcome->lengths == NULL);
    double *in_place = meshd_part(group[0]), other[] = {2, 3};
    in_place[0] = 1, in_place[1] = 4;
    round_of(MESHD_ALL_REDUCE(MESHD_MAX, MESHD_F64), in_place, 16, other, 16);
    assert(result_is((double[]){2, 4}, 16));
    round_of(MESHD_BARRIER, NULL, 0, NULL, 0);
    assert(outcome->round == 4 && outcome->participants == 3 && outcome->len == 0);

    OK(meshd_start(group[1], SUM, &one, 4));
    EXPECT(meshd_round(group[0], MESHD_BARRIER, NULL, 0, NULL), MESHD_ROUND_FAILED, "differs");
    EXPECT(meshd_wait(group[1], NULL), MESHD_ROUND_FAILED, "differs");
    meshd_set_timeout(group[0], 0);
    EXPECT(meshd_close(group[0]), MESHD_TIMED_OUT, "timed out");
    OK(meshd_close(group[1]));
    meshd_set_timeout(group[0], -1);
    OK(meshd_close(group[0]));
    EXPECT(meshd_start(group[0], MESHD_BARRIER, NULL, 0), MESHD_INVALID, "closed");
}

static void hand_over(void) {
    found_group();
    meshd_leave(group[1]);
    OK(meshd_round(group[0], SUM, &one, 4, &outcome));
    assert(outcome->participants == 1);
    strcpy(meshd_state(group[0]), "handed");

    join(1);
    while (status_of(0)->group_count == 0 || status_of(0)->groups[0].round < 1 ||
           status_of(0)->groups[0].participants != 3) {
        usleep(1000);
    }
    const meshd_entry *entry;
    OK(meshd_start(group[0], SUM, &one, 4));
    OK(meshd_enter(group[1], &entry));
    assert(entry->handed_over && entry->round == 2);
    assert(strcmp(meshd_state(group[1]), "handed") == 0);
}

static void bad_calls(void) {
    meshd_spec spec = spec_for(0);
    meshd_group *none = (meshd_group *)&spec;
    spec.size = 0;
    EXPECT(meshd_join(&spec, &none), MESHD_INVALID, "sizeof(meshd_spec)");
    assert(none == NULL);
    EXPECT(meshd_enter(none, NULL), MESHD_INVALID, "NULL");
    EXPECT(meshd_join(NULL, &none), MESHD_INVALID, "NULL");
    spec = spec_for(0), spec.name = NULL;
    EXPECT(meshd_join(&spec, &none), MESHD_INVALID, "name the group");
    spec = spec_for(0), spec.participants = 4;
    EXPECT(meshd_join(&spec, &none), MESHD_SETUP, "not in the roster");
    char nowhere[4096];
    snprintf(nowhere, sizeof nowhere, "%s/nowhere", dirs[0]);
    spec = spec_for(0), spec.dir = nowhere;
    EXPECT(meshd_join(&spec, &none), MESHD_NO_DAEMON, "mesh up");

    found_group();
    EXPECT(meshd_wait(group[0], NULL), MESHD_INVALID, "start one first");
    EXPECT(meshd_start(group[0], 0, NULL, 0), MESHD_INVALID, "no such operation");
    EXPECT(meshd_start(group[0], MESHD_BROADCAST(64), NULL, 0), MESHD_INVALID, "below 64");
    EXPECT(meshd_start(group[0], SUM, NULL, 4), MESHD_INVALID, "NULL");
    EXPECT(meshd_start(group[0], SUM, &one, 3), MESHD_INVALID, "whole number");
    EXPECT(meshd_start(group[0], MESHD_ALL_GATHER, &one, SIZE_MAX), MESHD_INVALID, "capacity");
    EXPECT(meshd_reclaim(group[0]), MESHD_INVALID, "not lent");
    round_of(SUM, &one, 4, &one, 4);
    assert(outcome->round == 1);
}

static void newer_spec(void) {
    struct {
        meshd_spec spec;
        uint64_t added;
    } newer = {spec_for(0), 1};
    newer.spec.size = sizeof newer;
    EXPECT(meshd_join(&newer.spec, &group[0]), MESHD_INVALID, "newer than libmeshd");
    newer.added = 0;
    OK(meshd_join(&newer.spec, &group[0]));
}

static void status(void) {
    static_assert(sizeof(meshd_member_record) == 0x80, "as in the block");
    static_assert(offsetof(meshd_member_record, backend) == 0x78, "as in the block");
    assert(status_of(1)->waiting_for == MESHD_NOBODY && status_of(1)->group_count == 0);
    join(1);
    const meshd_status *status;
    while ((status = status_of(1))->waiting_for != 0) usleep(1000);
    assert(status->id == 1 && status->quorum && status->view > 0 && status->view_members == 3);
    assert(status->member_count == 2 && status->members[0].state == MESHD_STATE_UP);
    assert(status->members[1].backend == MESHD_BACKEND_CPU && status->group_count == 1);
    assert(strcmp((const char *)status->groups[0].name, "cases") == 0);

    meshd_status_block *block;
    OK(meshd_status_open(dirs[1], &block));
    kill(status->pid, SIGKILL);
    while (meshd_status_read(block, &status) == MESHD_OK) usleep(1000);
    EXPECT(meshd_status_read(block, &status), MESHD_NO_DAEMON, "no daemon");
}

static void ignore(int signal) { (void)signal; }

// Its signals come more often than any timeout of the library passes.
static void start_profiler(void) {
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore, .sa_flags = SA_RESTART}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
}

static void stop_daemon(int id) {
    kill(status_of(id)->pid, SIGSTOP);
    // Otherwise the daemon's loop might have one more turn.
    char path[32], state = 0;
    snprintf(path, sizeof path, "/proc/%u/stat", status_of(id)->pid);
    while (state != 'T') {
        FILE *file = fopen(path, "r");
        assert(fscanf(file, "%*d %*s %c", &state) == 1);
        fclose(file);
    }
}

static void join_under_signals(void) {
    stop_daemon(0);
    start_profiler();
    meshd_spec spec = spec_for(0);
    EXPECT(meshd_join(&spec, &group[0]), MESHD_SETUP, "see whether it is stopped");
}

static void leave_under_signals(void) {
    join(0);
    stop_daemon(0);
    start_profiler();
    meshd_leave(group[0]);
    group[0] = NULL;
}

static void death_under_signals(void) {
    found_group();
    OK(meshd_start(group[0], SUM, &one, 4));
    start_profiler();
    kill(status_of(0)->pid, SIGKILL);
    EXPECT(meshd_wait(group[0], NULL), MESHD_NO_DAEMON, "join anew");
}

static void *lend(void) {
    void *mailbox;
    size_t len;
    OK(meshd_lend(group[0], &mailbox, &len));
    char *state = meshd_kernel_state(mailbox);
    assert(state == meshd_state(group[0]) && state + 8 <= (char *)mailbox + len);
    return mailbox;
}

static void kernel_and_host_take_turns(void) {
    found_group();
    void *mailbox = lend();
    EXPECT(meshd_start(group[0], SUM, &one, 4), MESHD_INVALID, "reclaim");
    assert(meshd_kernel_id(mailbox) == 0);
    assert(meshd_kernel_round(mailbox, SUM, 68, NULL) == MESHD_INVALID);

    meshd_outcome gathered;
    memcpy(meshd_kernel_part(mailbox), "ab", 2);
    assert(meshd_kernel_start(mailbox, MESHD_ALL_GATHER, 2) == MESHD_OK);
    assert(meshd_kernel_poll(mailbox, &gathered) == MESHD_TIMED_OUT);
    assert(meshd_kernel_start(mailbox, MESHD_BARRIER, 0) == MESHD_INVALID);
    OK(meshd_round(group[1], MESHD_ALL_GATHER, "c", 1, &outcome));
    assert(meshd_kernel_wait(mailbox, &gathered) == MESHD_OK);
    assert(gathered.round == 1 && gathered.epoch == outcome->epoch && gathered.participants == 3);
    assert(result_is(gathered.bytes, gathered.len) && gathered.lengths[1] == 1);

    OK(meshd_start(group[1], SUM, &one, 4));
    assert(meshd_kernel_round(mailbox, MESHD_BARRIER, 0, NULL) == MESHD_ROUND_FAILED);
    EXPECT(meshd_wait(group[1], NULL), MESHD_ROUND_FAILED, "differs");

    // The host ends the round that the kernel began.
    assert(meshd_kernel_start(mailbox, MESHD_ALL_GATHER, 2) == MESHD_OK);
    OK(meshd_reclaim(group[0]));
    OK(meshd_start(group[1], MESHD_ALL_GATHER, "d", 1));
    OK(meshd_wait(group[0], &outcome));
    assert(result_is("abd", 3) && outcome->round == 3 && outcome->lengths[0] == 2);
}

static void kernel_outlives_its_daemon(void) {
    found_group();
    void *mailbox = lend();
    kill(status_of(0)->pid, SIGKILL);
    assert(meshd_kernel_round(mailbox, MESHD_BARRIER, 0, NULL) == MESHD_NO_DAEMON);
    assert(meshd_kernel_start(mailbox, MESHD_BARRIER, 0) == MESHD_NO_DAEMON);
    EXPECT(meshd_reclaim(group[0]), MESHD_NO_DAEMON, "join anew");
}

// It is what ends a kernel's wait for the next start.
static void kernel_hears_of_a_death_between_rounds(void) {
    found_group();
    void *mailbox = lend();
    kill(status_of(0)->pid, SIGKILL);
    while (!meshd_acquire_(mailbox, MESHD_DAEMON_LOST)) sched_yield();
    assert(meshd_kernel_round(mailbox, MESHD_BARRIER, 0, NULL) == MESHD_NO_DAEMON);
}

static void ports(void) {
    meshd_port *writer, *reader;
    const meshd_record *record;
    int32_t value = 0;
    bool kept;
    EXPECT(meshd_port_open(dirs[0], "p", MESHD_READER, &reader), MESHD_SETUP, "no port");
    EXPECT(meshd_port_create(dirs[0], "p", 9, 4, 2, &writer), MESHD_INVALID, "MESHD_WRITER");
    OK(meshd_port_create(dirs[0], "p", MESHD_WRITER, sizeof one, 2, &writer));
    OK(meshd_port_open(dirs[0], "p", MESHD_READER, &reader));
    assert(meshd_port_record_len(reader) == sizeof one);
    EXPECT(meshd_port_wait(reader, 0), MESHD_TIMED_OUT, "");
    for (uint64_t round = 7; round < 10; round++) {
        OK(meshd_port_write(writer, round, &one, sizeof one, &kept));
        assert(kept == (round < 9));
    }
    meshd_port_close(writer);
    for (uint64_t sequence = 0; sequence < 2; sequence++) {
        OK(meshd_port_wait(reader, -1));
        OK(meshd_port_read(reader, &value, sizeof value, &record));
        assert(value == 1 && record->sequence == sequence && record->round == 7 + sequence);
    }
    OK(meshd_port_read(reader, &value, sizeof value, &record));
    assert(!record && meshd_port_counts(reader)->overruns == 1);
    EXPECT(meshd_port_wait(reader, -1), MESHD_CLOSED, "closed");
    meshd_port_close(reader);
}

static void lateness(void) {
    for (int id = 0; id < 2; id++) {
        meshd_spec spec = spec_for(id);
        spec.period_ns = 2000000, spec.deadline_ns = id * 1000000;
        OK(meshd_join(&spec, &group[id]));
    }
    OK(meshd_enter(group[1], NULL));
    OK(meshd_enter(group[0], NULL));
    for (int round = 0; round < 3; round++) {
        OK(meshd_await_start(group[0]));
        OK(meshd_round(group[0], SUM, &one, sizeof one, &outcome));
    }
    OK(meshd_round(group[1], SUM, &one, sizeof one, &outcome));
    assert(outcome->participants == 1 && result_is(&one, sizeof one) && meshd_is_behind(group[1]));
    while (status_of(0)->tail_count < 2 || status_of(0)->tails[1].missed < 2) sched_yield();

    void *mailbox = lend();
    while (!meshd_kernel_has_started(mailbox)) sched_yield();
    assert(meshd_kernel_round(mailbox, MESHD_BARRIER, 0, NULL) == MESHD_OK);
}

int main(int count, char **arguments) {
    assert(count == 4);
    dirs = arguments + 2;
#define CASE(name) if (strcmp(arguments[1], #name) == 0) name(), puts("passed")
    CASE(operations);
    CASE(hand_over);
    CASE(bad_calls);
    CASE(newer_spec);
    CASE(status);
    CASE(ports);
    CASE(lateness);
    CASE(join_under_signals);
    CASE(leave_under_signals);
    CASE(death_under_signals);
    CASE(kernel_and_host_take_turns);
    CASE(kernel_outlives_its_daemon);
    CASE(kernel_hears_of_a_death_between_rounds);
    meshd_leave(group[0]), meshd_leave(group[1]);
}
