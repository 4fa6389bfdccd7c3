// Answers each request x with tanh(up x) times down, from a network whose hidden units are shared out
// over the members. A reply comes out where its request went in, once, whichever other member dies.
//
//     mesh program start serve.cu --input net.safetensors --port in:requests:64 --port out:replies:16
//
// `up` has a row of floats for each hidden unit, as long as a request. `down` has one as long as a reply.
// One step gathers a request from each member that has one, and the next sums the units' terms.

#include "mesh.h"

typedef struct {
    mesh_array up, down;
    uint32_t requests, replies;
} network;

// The state is this, and then the requests in hand.
typedef struct {
    uint64_t askers; // the members that they came from
} batch;

#if MESH_CPU
static void mesh_plan(mesh_planner *plan) {
    network *net = plan->constants(plan, sizeof *net);
    net->up = mesh_input(plan, "up", MESH_F32, MESH_SHARED);
    net->down = mesh_input(plan, "down", MESH_F32, MESH_SHARED);
    mesh_port in = plan->port(plan, "requests", MESH_IN), out = plan->port(plan, "replies", MESH_OUT);
    if (net->up.rows != net->down.rows) plan->refuse(plan, "up and down need a row for each hidden unit");
    if (in.bytes != net->up.row_bytes) plan->refuse(plan, "a request must be as long as a row of up");
    if (out.bytes != net->down.row_bytes) plan->refuse(plan, "a reply must be as long as a row of down");
    net->requests = in.index, net->replies = out.index;
    plan->operation = MESH_ANY_OPERATION;
    plan->part_bytes = plan->result_bytes = 64 * (uint64_t)(in.bytes + out.bytes);
    plan->state_bytes = sizeof(batch) + 64 * (uint64_t)in.bytes;
    // The hidden units' values. Before those, whether this runner has a request in hand.
    plan->scratch_bytes = sizeof(float) * (1 + 64 * net->up.rows);
}
#endif

MESH_FN void mesh_init(mesh_context *m, void *state) {}
MESH_FN void mesh_share(mesh_context *m) {}
MESH_FN void mesh_output(mesh_context *m, const void *state, double *output) {}

MESH_FN uint64_t mesh_contribute(mesh_context *m, const void *state, void *part) {
    const network *net = (const network *)m->constants;
    uint64_t count = mesh_count_members(((const batch *)state)->askers);
    uint64_t inputs = net->up.columns, outputs = net->down.columns, units = mesh_share_of(m, net->up.rows).count;
    if (count == 0) {
        // A request stays in its port until it has been answered, and waits for room for its reply.
        bool has_room = mesh_look(m, net->replies, 0, 0).count > 0;
        mesh_records waiting = mesh_look(m, net->requests, 1, 200000);
        uint64_t floats = has_room && waiting.count > 0 ? inputs : 0;
        MESH_FOR(m, i, floats) ((float *)part)[i] = ((const float *)mesh_bytes(mesh_record_at(waiting, 0)))[i];
        if (m->thread == 0) *(uint32_t *)m->scratch = floats > 0;
        m->operation = MESH_ALL_GATHER;
        return floats * sizeof(float);
    }
    const float *x = (const float *)((const batch *)state + 1);
    const float *up = (const float *)mesh_data(m, &net->up), *down = (const float *)mesh_data(m, &net->down);
    float *hidden = (float *)m->scratch + 1;
    MESH_FOR(m, i, count * units) {
        float sum = 0;
        for (uint64_t j = 0; j < inputs; j++) sum += up[i % units * inputs + j] * x[i / units * inputs + j];
        hidden[i] = (float)mesh_tanh(sum);
    }
    mesh_sync(m);
    MESH_FOR(m, i, count * outputs) {
        float sum = 0;
        for (uint64_t j = 0; j < units; j++) sum += hidden[i / outputs * units + j] * down[j * outputs + i % outputs];
        ((float *)part)[i] = sum;
    }
    m->operation = MESH_ALL_REDUCE(MESH_SUM, MESH_F32);
    return count * outputs * sizeof(float);
}

MESH_FN bool mesh_apply(mesh_context *m, void *state, const void *result, uint64_t len) {
    const network *net = (const network *)m->constants;
    uint64_t askers = 0, me = (uint64_t)1 << m->member, outputs = net->down.columns;
    if (m->operation == MESH_ALL_GATHER) {
        for (uint32_t member = 0; member < 64; member++) askers |= (uint64_t)(mesh_part_length(m, member) > 0) << member;
        MESH_FOR(m, i, len / sizeof(float)) ((float *)((batch *)state + 1))[i] = ((const float *)result)[i];
    } else if (((batch *)state)->askers & me && *(uint32_t *)m->scratch) {
        const float *y = (const float *)result + mesh_count_members(((batch *)state)->askers & (me - 1)) * outputs;
        mesh_records room = mesh_look(m, net->replies, 0, 0);
        MESH_FOR(m, i, outputs) ((float *)mesh_bytes(mesh_record_at(room, 0)))[i] = y[i];
        mesh_put(m, room, 1);
        mesh_take(m, mesh_look(m, net->requests, 0, 0), 1);
    }
    mesh_sync(m);
    if (m->thread == 0) ((batch *)state)->askers = askers;
    return true;
}
