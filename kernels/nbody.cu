// Gravity among point masses, by direct sums and a drift-kick-drift leapfrog. A row of the input
// and of the output is a body. The state is every body, a part is the accelerations of this
// member's share, and the all-gather puts them back in the order of the rows.

#include "mesh.h"

typedef struct {
    double mass, position[3], velocity[3];
} body;

typedef struct {
    uint64_t steps;
    double dt, g, softening;
} nbody_plan;

// Where a body is halfway through the step. Scratch holds one for each.
typedef struct {
    double mass, position[3];
} source;

// The bodies that a thread pulls on at once. Each one's sum keeps its order, vectorised or not.
#define TILE (MESH_CPU ? 8 : 1)

#if MESH_CPU
static void mesh_plan(mesh_planner *planner) {
    if (planner->rows == 0 || planner->columns != 7) {
        planner->refuse(planner, "it needs an --input whose columns are mass, x, y, z, vx, vy, vz");
    }
    nbody_plan *plan = planner->constants(planner, sizeof *plan);
    plan->steps = planner->setting(planner, "steps", "how many, or 0 for no end", 100, 0, INT64_MAX);
    plan->dt = planner->real_setting(planner, "dt", "the time step", 0.01, -1e300, 1e300);
    plan->g = planner->real_setting(planner, "g", "the constant of gravity", 1, -1e300, 1e300);
    plan->softening =
        planner->real_setting(planner, "softening", "a length that tames close passes", 0.01, 0, 1e150);

    planner->operation = MESH_ALL_GATHER;
    planner->part_bytes = planner->result_bytes = planner->rows * 3 * sizeof(double);
    planner->state_bytes = planner->rows * sizeof(body);
    planner->scratch_bytes = (planner->rows + TILE) * sizeof(source);
    planner->output_rows = planner->rows;
    planner->output_columns = 7;
}
#endif

MESH_FN const nbody_plan *plan_of(const mesh_context *m) { return (const nbody_plan *)m->constants; }

MESH_FN double drifted(const mesh_context *m, const body *moving, int axis) {
    return moving->position[axis] + moving->velocity[axis] * (plan_of(m)->dt / 2);
}

// Writes the accelerations of the bodies of the share from `first` on, TILE of them or the rest.
MESH_FN void pull_on_tile(const mesh_context *m, uint64_t first, double *accelerations) {
    const source *sources = (const source *)m->scratch;
    double softening = plan_of(m)->softening * plan_of(m)->softening;
    double at[3][TILE], pull[3][TILE];
    for (int axis = 0; axis < 3; axis++) {
        for (int i = 0; i < TILE; i++) {
            at[axis][i] = sources[m->first_row + first + i].position[axis];
            pull[axis][i] = 0;
        }
    }
    for (uint64_t j = 0, count = m->rows; j < count; j++) {
        source from = sources[j];
        for (int i = 0; i < TILE; i++) {
            double dx = from.position[0] - at[0][i], dy = from.position[1] - at[1][i];
            double dz = from.position[2] - at[2][i];
            double squared = dx * dx + dy * dy + dz * dz;
            // A body is at no distance from itself, and any divisor but 0 leaves that no pull.
            squared += squared == 0 ? 1 : softening;
            double strength = from.mass / (squared * sqrt(squared));
            pull[0][i] += dx * strength;
            pull[1][i] += dy * strength;
            pull[2][i] += dz * strength;
        }
    }
    for (int i = 0; i < TILE && first + i < m->share_rows; i++) {
        for (int axis = 0; axis < 3; axis++) {
            accelerations[3 * (first + i) + axis] = plan_of(m)->g * pull[axis][i];
        }
    }
}

MESH_FN void mesh_init(mesh_context *m, void *state) {
    MESH_FOR(m, i, m->rows * m->columns) ((double *)state)[i] = m->input[i];
}

MESH_FN void mesh_share(mesh_context *m) {}

MESH_FN uint64_t mesh_contribute(mesh_context *m, const void *state, void *part) {
    MESH_FOR(m, i, m->rows) {
        const body *moving = (const body *)state + i;
        source *halfway = (source *)m->scratch + i;
        halfway->mass = moving->mass;
        for (int axis = 0; axis < 3; axis++) halfway->position[axis] = drifted(m, moving, axis);
    }
    mesh_sync(m);
    MESH_FOR(m, tile, (m->share_rows + TILE - 1) / TILE) pull_on_tile(m, tile * TILE, (double *)part);
    return m->share_rows * 3 * sizeof(double);
}

MESH_FN bool mesh_apply(mesh_context *m, void *state, const void *result, uint64_t len) {
    MESH_FOR(m, i, m->rows) {
        body *moving = (body *)state + i;
        for (int axis = 0; axis < 3; axis++) {
            moving->position[axis] = drifted(m, moving, axis);
            moving->velocity[axis] += ((const double *)result)[3 * i + axis] * plan_of(m)->dt;
            moving->position[axis] = drifted(m, moving, axis);
        }
    }
    return plan_of(m)->steps == 0 || m->steps + 1 < plan_of(m)->steps;
}

MESH_FN void mesh_output(mesh_context *m, const void *state, double *output) {
    MESH_FOR(m, i, m->rows * m->columns) output[i] = ((const double *)state)[i];
}
