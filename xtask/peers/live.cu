// A live loop, for the cost of recording it. Each step sums a record of 4 KiB from every member. The
// output has member 0's microseconds from the start of each mesh_contribute to the end of its mesh_apply.

#include "mesh.h"

enum { FLOATS = 1024 };

typedef struct {
    uint64_t began;
    float last, laps[];
} stopwatch;

#if MESH_CPU
static void mesh_plan(mesh_planner *plan) {
    uint64_t *steps = plan->constants(plan, sizeof *steps);
    plan->output_rows = *steps = plan->setting(plan, "steps", "to take", 1, 1, 1000000);
    plan->output_columns = 1;
    plan->port(plan, "samples", MESH_IN);
    plan->operation = MESH_ALL_REDUCE(MESH_SUM, MESH_F32);
    plan->part_bytes = plan->result_bytes = plan->state_bytes = FLOATS * sizeof(float);
    plan->scratch_bytes = sizeof(stopwatch) + *steps * sizeof(float);
}
#endif

MESH_FN void mesh_init(mesh_context *m, void *state) {}

MESH_FN void mesh_share(mesh_context *m) {}

MESH_FN uint64_t mesh_contribute(mesh_context *m, const void *state, void *part) {
    stopwatch *watch = (stopwatch *)m->scratch;
    watch->began = mesh_nanoseconds();
    mesh_records samples = mesh_look(m, 0, 1, 5000000000);
    MESH_FOR(m, i, FLOATS) ((float *)part)[i] = ((const float *)mesh_bytes(mesh_record_at(samples, 0)))[i];
    mesh_take(m, samples, 1);
    *(float *)part = m->member == 0 ? watch->last : 0;
    return FLOATS * sizeof(float);
}

MESH_FN bool mesh_apply(mesh_context *m, void *state, const void *result, uint64_t len) {
    stopwatch *watch = (stopwatch *)m->scratch;
    MESH_FOR(m, i, FLOATS) ((float *)state)[i] += ((const float *)result)[i];
    watch->laps[m->steps] = *(const float *)result;
    watch->last = (float)(mesh_nanoseconds() - watch->began) / 1000;
    return m->steps + 1 < *(const uint64_t *)m->constants;
}

MESH_FN void mesh_output(mesh_context *m, const void *state, double *output) {
    MESH_FOR(m, i, *(const uint64_t *)m->constants) output[i] = ((const stopwatch *)m->scratch)->laps[i];
}
