// The program behind `mesh bench rounds --mode resident`. The output has a row for each round: the
// nanoseconds from the end of thread 0's mesh_contribute to the start of its mesh_apply, or -1 if
// the result was wrong. Every member publishes the same small whole numbers, which change with each
// round. It has no barrier of its own, so it costs what the loop costs.

#include "mesh.h"

typedef struct {
    uint64_t reduces, floats, members, rounds;
} stopwatch_plan;

typedef struct {
    uint64_t began;
    struct {
        uint64_t nanoseconds, is_wrong;
    } laps[1];
} stopwatch;

#if MESH_CPU
static void mesh_plan(mesh_planner *planner) {
    stopwatch_plan *plan = planner->constants(planner, sizeof *plan);
    plan->reduces = planner->setting(planner, "reduces", "whether to sum", 0, 0, 1);
    plan->floats = planner->setting(planner, "floats", "the length of a part", 16, 0, 1 << 26);
    plan->members = planner->setting(planner, "members", "the participants", 1, 1, 64);
    plan->rounds = planner->setting(planner, "rounds", "the steps to take", 1, 1, 100000000);
    planner->operation = plan->reduces ? MESH_ALL_REDUCE(MESH_SUM, MESH_F32) : MESH_ALL_GATHER;
    planner->part_bytes = plan->floats * sizeof(float);
    planner->result_bytes = planner->part_bytes * (plan->reduces ? 1 : plan->members);
    planner->scratch_bytes = sizeof(stopwatch) + plan->rounds * 2 * sizeof(uint64_t);
    planner->output_rows = plan->rounds;
    planner->output_columns = 1;
}
#endif

MESH_FN float element(const mesh_context *m, uint32_t index) {
    return (float)(1 + (index + (uint32_t)m->steps) % 1024);
}

MESH_FN void mesh_init(mesh_context *m, void *state) {}

MESH_FN void mesh_share(mesh_context *m) {}

MESH_FN uint64_t mesh_contribute(mesh_context *m, const void *state, void *part) {
    const stopwatch_plan *plan = (const stopwatch_plan *)m->constants;
    stopwatch *watch = (stopwatch *)m->scratch;
    MESH_FOR(m, i, plan->floats) ((float *)part)[i] = element(m, (uint32_t)i);
    if (m->thread == 0) watch->began = mesh_nanoseconds();
    return plan->floats * sizeof(float);
}

MESH_FN bool mesh_apply(mesh_context *m, void *state, const void *result, uint64_t len) {
    const stopwatch_plan *plan = (const stopwatch_plan *)m->constants;
    stopwatch *watch = (stopwatch *)m->scratch;
    if (m->thread == 0) watch->laps[m->steps].nanoseconds = mesh_nanoseconds() - watch->began;

    uint64_t parts = plan->reduces ? 1 : plan->members;
    float scale = plan->reduces ? (float)plan->members : 1.0f;
    bool wrong = len != parts * plan->floats * sizeof(float);
    for (uint64_t part = 0; part < parts; part++) {
        const float *values = (const float *)result + part * plan->floats;
        MESH_FOR(m, i, plan->floats) wrong |= values[i] != scale * element(m, (uint32_t)i);
    }
    if (wrong) *(volatile uint64_t *)&watch->laps[m->steps].is_wrong = true;
    return m->steps + 1 < plan->rounds;
}

MESH_FN void mesh_output(mesh_context *m, const void *state, double *output) {
    const stopwatch_plan *plan = (const stopwatch_plan *)m->constants;
    const stopwatch *watch = (const stopwatch *)m->scratch;
    MESH_FOR(m, i, plan->rounds) {
        output[i] = watch->laps[i].is_wrong ? -1 : (double)watch->laps[i].nanoseconds;
    }
}
