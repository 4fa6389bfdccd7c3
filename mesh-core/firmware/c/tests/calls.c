// Every call of the library, on two members whose connections and clock are made up here.

#include <err.h>
#include <stdlib.h>
#include <string.h>

#include "mesh_core.h"

#define EXPECT(condition) \
    if (!(condition)) errx(1, "line %d: %s", __LINE__, #condition)
#define UNTIL(condition) \
    for (uint64_t give_up = now + 5000 * MS; !(condition); turn()) EXPECT(now < give_up)

#define MS UINT64_C(1000000)
#define NONE (-1)

typedef struct {
    mesh_core *core;
    int32_t group, far_end[2];
    uint64_t state;
    // The last output of each kind, and a copy of the last result.
    mesh_core_output last[MESH_CORE_KIND_REFUSED + 1];
    unsigned char result[16];
    int32_t part_lens[2];
} Host;

static Host hosts[2];
static uint64_t now;

static mesh_core_config config_of(uint32_t id) {
    return (mesh_core_config){.id = id, .roster_size = 2, .key = {7}, .entropy = {1, id}};
}

// The storage is at an odd address, which the library must put up with.
static int32_t start(Host *host, mesh_core_config config) {
    size_t len = mesh_core_storage_len();
    *host = (Host){.far_end = {NONE, NONE}};
    return mesh_core_start(&host->core, now, &config, (char *)malloc(len + 1) + 1, len);
}

static mesh_core_group group_of(Host *host) {
    return (mesh_core_group){.name = "g", .participants = 1, .part_capacity = 8,
                             .state = &host->state, .state_len = sizeof host->state};
}

static int32_t join(Host *host, mesh_core_group group) {
    size_t len = mesh_core_group_len(&group, 2);
    return host->group = mesh_core_join(host->core, now, &group, malloc(len), len);
}

static int32_t publish(int id, uint32_t operation, const void *part, size_t len) {
    return mesh_core_publish(hosts[id].core, now, hosts[id].group, operation, part, len);
}

static void obey(Host *near, Host *far, mesh_core_output out) {
    int32_t *far_end = &near->far_end[out.connection];
    near->last[out.kind] = out;
    if (out.kind == MESH_CORE_KIND_DIAL) {
        *far_end = mesh_core_accept(far->core, now);
        if (*far_end >= 0) far->far_end[*far_end] = out.connection;
        else mesh_core_ended(near->core, now, out.connection, false);
    } else if (out.kind == MESH_CORE_KIND_CLOSE && *far_end >= 0) {
        mesh_core_ended(far->core, now, *far_end, false);
        far->far_end[*far_end] = NONE;
        *far_end = NONE;
    } else if (out.kind == MESH_CORE_KIND_COMPLETED) {
        memcpy(near->result, out.result, out.result_len);
        for (int id = 0; id < 2; id++)
            near->part_lens[id] = mesh_core_part_len(near->core, out.group, id);
    }
}

static void turn(void) {
    char bytes[MESH_CORE_MIN_ROOM];
    now += MS;
    for (int id = 0; id < 2; id++) {
        Host *near = &hosts[id], *far = &hosts[1 - id];
        if (mesh_core_deadline(near->core) > now) continue;
        for (mesh_core_output out; mesh_core_poll(near->core, now, &out) > 0;) obey(near, far, out);
        for (int i = 0, n; i < 2; i++)
            while ((n = mesh_core_transmit(near->core, now, i, bytes, sizeof bytes)) > 0)
                mesh_core_receive(far->core, now, near->far_end[i], bytes, n);
    }
}

static bool was_told(int id, mesh_core_kind kind) { return hosts[id].last[kind].kind == kind; }

static bool both_told(mesh_core_kind kind) { return was_told(0, kind) && was_told(1, kind); }

static void forget_outputs(void) {
    for (int id = 0; id < 2; id++) memset(hosts[id].last, 0, sizeof hosts[id].last);
}

// Returns member 1's completion, once both have the same result.
static mesh_core_output run(uint32_t operation, const void *first, size_t first_len,
                            const void *second, size_t second_len) {
    forget_outputs();
    EXPECT(publish(0, operation, first, first_len) == 0);
    EXPECT(publish(1, operation, second, second_len) == 0);
    UNTIL(both_told(MESH_CORE_KIND_COMPLETED));
    mesh_core_output out = hosts[1].last[MESH_CORE_KIND_COMPLETED];
    EXPECT(out.members == 3 && !memcmp(hosts[0].result, hosts[1].result, out.result_len));
    return out;
}

#define EXPECT_REDUCED(how, type, first, second, expected) do { \
        mesh_core_output out = run(MESH_CORE_ALL_REDUCE | (how), &(type){first}, sizeof(type), \
                                   &(type){second}, sizeof(type)); \
        EXPECT(out.result_len == sizeof(type)); \
        EXPECT(!memcmp(hosts[1].result, &(type){expected}, sizeof(type))); \
    } while (0)

static void a_newcomer_is_handed_the_state(void) {
    for (int id = 0; id < 2; id++) EXPECT(start(&hosts[id], config_of(id)) == 0);
    hosts[0].state = 42;
    EXPECT(join(&hosts[0], group_of(&hosts[0])) == 0);
    UNTIL(both_told(MESH_CORE_KIND_QUORUM) && was_told(0, MESH_CORE_KIND_ENTERED));
    EXPECT(hosts[1].last[MESH_CORE_KIND_VIEW].members == 3);

    mesh_core_group wider = group_of(&hosts[1]);
    wider.part_capacity = 16;
    EXPECT(join(&hosts[1], wider) == 0);
    UNTIL(hosts[1].last[MESH_CORE_KIND_REFUSED].culprits == 1);
    EXPECT(mesh_core_leave(hosts[1].core, hosts[1].group) == 0);

    EXPECT(join(&hosts[1], group_of(&hosts[1])) == 0);
    for (int i = 0; i < 10; i++) turn();
    EXPECT(publish(0, MESH_CORE_BARRIER, NULL, 0) == 0);
    UNTIL(was_told(1, MESH_CORE_KIND_ENTERED));
    mesh_core_output entry = hosts[1].last[MESH_CORE_KIND_ENTERED];
    EXPECT(hosts[1].state == 42 && entry.round == 1 && entry.members == 3);
    EXPECT(publish(1, MESH_CORE_BARRIER, NULL, 0) == 0);
    UNTIL(both_told(MESH_CORE_KIND_COMPLETED));
    EXPECT(hosts[0].last[MESH_CORE_KIND_COMPLETED].epoch == entry.epoch);
}

static void the_constants_name_their_operations(void) {
    EXPECT(run(MESH_CORE_ALL_GATHER, "ab", 2, "cde", 3).result_len == 5);
    EXPECT(!memcmp(hosts[1].result, "abcde", 5));
    EXPECT(hosts[0].part_lens[0] == 2 && hosts[0].part_lens[1] == 3);
    EXPECT(run(MESH_CORE_BROADCAST | 1 << 8, "ab", 2, "cde", 3).result_len == 3);
    EXPECT(run(MESH_CORE_BARRIER, "ab", 2, NULL, 0).result_len == 0);
    EXPECT_REDUCED(MESH_CORE_MIN | MESH_CORE_I32, int32_t, -1, -2, -2);
    EXPECT_REDUCED(MESH_CORE_MAX | MESH_CORE_I32, int32_t, -1, -2, -1);
    EXPECT_REDUCED(MESH_CORE_SUM | MESH_CORE_I64, int64_t, UINT32_MAX, 1, INT64_C(1) << 32);
    EXPECT_REDUCED(MESH_CORE_SUM | MESH_CORE_F32, float, 1, 2, 3);
    EXPECT_REDUCED(MESH_CORE_SUM | MESH_CORE_F64, double, 1, 2, 3);
    EXPECT_REDUCED(MESH_CORE_SUM | MESH_CORE_F16, uint16_t, 0x3c00, 0x4000, 0x4200);
    EXPECT_REDUCED(MESH_CORE_SUM | MESH_CORE_BF16, uint16_t, 0x3f80, 0x4000, 0x4040);

    mesh_core_output uneven = run(MESH_CORE_ALL_REDUCE, "1234", 4, "12345678", 8);
    EXPECT(uneven.error == MESH_CORE_ERROR_MISMATCH && uneven.culprits == 2);
}

static void a_wrong_call_is_an_error(void) {
    mesh_core *core = hosts[0].core;
    char bytes[MESH_CORE_MIN_ROOM] = {0};
    EXPECT(mesh_core_poll(core, now, NULL) == MESH_CORE_ERROR_NULL);
    EXPECT(mesh_core_accept(NULL, now) == MESH_CORE_ERROR_NULL);
    EXPECT(mesh_core_receive(core, now, 0, NULL, 1) == MESH_CORE_ERROR_NULL);
    EXPECT(mesh_core_receive(core, now, 2, "", 1) == MESH_CORE_ERROR_CONNECTION);
    EXPECT(mesh_core_ended(core, now, -1, true) == MESH_CORE_ERROR_CONNECTION);
    EXPECT(mesh_core_transmit(core, now, 0, bytes, sizeof bytes - 1) == MESH_CORE_ERROR_ROOM);
    EXPECT(mesh_core_leave(core, 1) == MESH_CORE_ERROR_GROUP);
    EXPECT(mesh_core_part_len(core, 0, 64) == MESH_CORE_ERROR_NOT_IN_ROSTER);
    EXPECT(publish(0, 0, NULL, 0) == MESH_CORE_ERROR_OPERATION);
    EXPECT(publish(0, MESH_CORE_BROADCAST | 2 << 8, NULL, 0) == MESH_CORE_ERROR_NOT_IN_ROSTER);
    EXPECT(publish(0, MESH_CORE_ALL_GATHER, bytes, 9) == MESH_CORE_ERROR_TOO_LONG);
    EXPECT(publish(0, MESH_CORE_ALL_REDUCE, bytes, 3) == MESH_CORE_ERROR_RAGGED);

    mesh_core_group group = group_of(&hosts[0]);
    EXPECT(mesh_core_join(core, now, &group, bytes, 1) == MESH_CORE_ERROR_MEMORY);
    EXPECT(join(&(Host){.core = core}, group) == MESH_CORE_ERROR_ALREADY_JOINED);
    group.name = "";
    EXPECT(join(&(Host){.core = core}, group) == MESH_CORE_ERROR_NAME);
    group.name = "another";
    EXPECT(join(&(Host){.core = core}, group) == MESH_CORE_ERROR_FULL);
    group.reserved[7] = 1;
    EXPECT(join(&(Host){.core = core}, group) == MESH_CORE_ERROR_RESERVED);
}

static void a_wrong_start_is_an_error(void) {
    Host host;
    mesh_core_config config = config_of(0);
    EXPECT(mesh_core_start(&host.core, now, &config, &host, sizeof host) == MESH_CORE_ERROR_STORAGE);
    EXPECT(start(&host, config_of(2)) == MESH_CORE_ERROR_NOT_IN_ROSTER);
    config.entropy[0] = 0;
    EXPECT(start(&host, config) == MESH_CORE_ERROR_SECRET);
    config.roster_size = 65;
    EXPECT(start(&host, config) == MESH_CORE_ERROR_CAPACITY);

    EXPECT(strstr(mesh_core_describe(MESH_CORE_ERROR_CAPACITY), "MESH_CORE_MEMBERS"));
    EXPECT(strstr(mesh_core_describe(MESH_CORE_ERROR_KEYS_DIFFER), "keys differ"));
    EXPECT(!strcmp(mesh_core_describe(INT32_MIN), mesh_core_describe(MESH_CORE_ERROR_OTHER)));
    EXPECT(!strcmp(mesh_core_describe(0), "no error"));
}

static void a_goodbye_needs_no_dead_time(void) {
    forget_outputs();
    for (int id = 0; id < 2; id++) EXPECT(mesh_core_close(hosts[id].core, now, hosts[id].group) == 0);
    EXPECT(mesh_core_close(hosts[0].core, now, hosts[0].group) == MESH_CORE_ERROR_OUT_OF_TURN);
    UNTIL(both_told(MESH_CORE_KIND_COMPLETED));

    uint64_t said = now;
    EXPECT(mesh_core_goodbye(hosts[0].core) == 0);
    UNTIL(was_told(1, MESH_CORE_KIND_NO_QUORUM));
    EXPECT(now - said < 500 * MS);
}

static void both_ends_learn_why_they_do_not_link(mesh_core_config odd, mesh_core_error why) {
    EXPECT(start(&hosts[0], config_of(0)) == 0 && start(&hosts[1], odd) == 0);
    UNTIL(both_told(MESH_CORE_KIND_PROBLEM));
    for (uint32_t id = 0; id < 2; id++) {
        mesh_core_output problem = hosts[id].last[MESH_CORE_KIND_PROBLEM];
        EXPECT(problem.error == why && problem.member == 1 - id);
    }
}

int main(void) {
    a_wrong_start_is_an_error();
    a_newcomer_is_handed_the_state();
    the_constants_name_their_operations();
    a_wrong_call_is_an_error();
    a_goodbye_needs_no_dead_time();

    mesh_core_config other_key = config_of(1), other_quorum = config_of(1);
    other_key.key[31] = other_quorum.any_quorum = 1;
    both_ends_learn_why_they_do_not_link(other_key, MESH_CORE_ERROR_KEYS_DIFFER);
    both_ends_learn_why_they_do_not_link(other_quorum, MESH_CORE_ERROR_RULES);
    return 0;
}
