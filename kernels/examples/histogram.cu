// Counts the input's values into bins of width 1, from 0 up. The output has a row for each bin.

#include "mesh.h"

#if MESH_CPU
static void mesh_plan(mesh_planner *plan) {
    if (plan->rows == 0) plan->refuse(plan, "it needs an --input");
    uint64_t *bins = plan->constants(plan, sizeof *bins);
    *bins = plan->setting(plan, "bins", "how many", 10, 1, 1000000);
    plan->operation = MESH_ALL_REDUCE(MESH_SUM, MESH_I64);
    plan->part_bytes = plan->result_bytes = *bins * sizeof(int64_t);
    plan->state_bytes = plan->bank_bytes = *bins * sizeof(int64_t);
    plan->output_rows = *bins;
    plan->output_columns = 1;
}
#endif

MESH_FN uint64_t bins(const mesh_context *m) { return *(const uint64_t *)m->constants; }

MESH_FN void mesh_init(mesh_context *m, void *state) {}

// Counts this member's rows afresh, whenever they change.
MESH_FN void mesh_share(mesh_context *m) {
    MESH_FOR(m, i, m->banks * bins(m)) mesh_bank(m, i / bins(m))[i % bins(m)] = 0;
    mesh_sync(m);
    MESH_FOR(m, i, m->share_rows * m->columns) {
        double value = m->input[m->first_row * m->columns + i];
        if (value >= 0 && value < bins(m)) mesh_add(&mesh_bank(m, m->bank)[(uint64_t)value], 1);
    }
}

MESH_FN uint64_t mesh_contribute(mesh_context *m, const void *state, void *part) {
    MESH_FOR(m, bin, bins(m)) {
        int64_t count = 0;
        for (uint32_t bank = 0; bank < m->banks; bank++) count += mesh_bank(m, bank)[bin];
        ((int64_t *)part)[bin] = count;
    }
    return bins(m) * sizeof(int64_t);
}

MESH_FN bool mesh_apply(mesh_context *m, void *state, const void *result, uint64_t len) {
    MESH_FOR(m, bin, bins(m)) ((int64_t *)state)[bin] = ((const int64_t *)result)[bin];
    return false; // one step is all it takes
}

MESH_FN void mesh_output(mesh_context *m, const void *state, double *output) {
    MESH_FOR(m, bin, bins(m)) output[bin] = (double)((const int64_t *)state)[bin];
}
