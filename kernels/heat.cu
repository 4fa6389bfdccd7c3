// Heat spreading through a grid whose edge stays as it is. docs/built-in-programs.md has the settings.

#define MESH_WITH_FIELD
#include "mesh.h"

typedef struct {
    uint64_t steps;
    double alpha;
} heat_plan;

#if MESH_CPU
static void mesh_plan(mesh_planner *planner) {
    heat_plan *plan = planner->constants(planner, sizeof *plan);
    mesh_array grid = mesh_field_from_input(planner, "grid", MESH_F64, 1);
    if (grid.dimensions != 2) planner->refuse(planner, "its grid must have two dimensions: reshape it");
    plan->steps = planner->setting(planner, "steps", "or 0 for no end", 100, 0, INT64_MAX);
    plan->alpha = planner->real_setting(planner, "alpha", "the rate of diffusion", 0.2, 0, 1);
    planner->operation = MESH_BARRIER;
}
#endif

MESH_FN void mesh_init(mesh_context *m, void *state) {}

MESH_FN void mesh_share(mesh_context *m) {}

MESH_FN double diffused(const double *u, int64_t columns, double alpha) {
    return u[0] + alpha * (u[-columns] + u[columns] + u[-1] + u[1] - 4 * u[0]);
}

MESH_FN bool is_edge(uint64_t index, uint64_t count) { return index == 0 || index == count - 1; }

MESH_FN uint64_t mesh_contribute(mesh_context *m, const void *state, void *part) {
    const mesh_field grid = m->field;
    const double alpha = ((const heat_plan *)m->constants)->alpha;
#if MESH_CPU
    // By rows, so that the compiler can use vector instructions along each.
    MESH_FOR(m, row, grid.share_rows) {
        const double *restrict now = (const double *)grid.now + row * grid.columns;
        double *restrict next = (double *)grid.next + row * grid.columns;
        if (is_edge(grid.first_row + row, grid.rows)) {
            for (uint64_t column = 0; column < grid.columns; column++) next[column] = now[column];
            continue;
        }
        // The edge is computed too and then put back, which keeps the loop aligned.
        for (uint64_t column = 0; column < grid.columns; column++) {
            next[column] = diffused(now + column, grid.columns, alpha);
        }
        next[0] = now[0], next[grid.columns - 1] = now[grid.columns - 1];
    }
#else
    MESH_FOR(m, cell, grid.share_rows * grid.columns) {
        const double *now = (const double *)grid.now + cell;
        bool stays = is_edge(grid.first_row + cell / grid.columns, grid.rows) ||
                     is_edge(cell % grid.columns, grid.columns);
        ((double *)grid.next)[cell] = stays ? *now : diffused(now, grid.columns, alpha);
    }
#endif
    return 0;
}

MESH_FN bool mesh_apply(mesh_context *m, void *state, const void *result, uint64_t len) {
    uint64_t steps = ((const heat_plan *)m->constants)->steps;
    return steps == 0 || m->steps + 1 < steps;
}
