// Solves A x = b, where A is sparse, symmetric and positive definite. The output is x.
//
//     scipy.sparse.save_npz("A.npz", A.tocsr())
//     mesh program run conjugate_gradients.cu --input A=A.npz --input b=b.npy --output x.npy
//
// An iteration takes two steps, each with an operation of its own. An all-gather joins the members'
// rows of q = A p, and an all-reduce sums their terms of the dot products.

#include "mesh.h"

typedef struct {
    mesh_array starts, columns, values, b;
    double tolerance;
    uint64_t iterations;
} problem;

// A state is this, and then the vectors x, r, p and q.
typedef struct {
    double b_b;
} solver;

// The products of r and q with each other, and of p with q.
enum { R_R, R_Q, Q_Q, P_Q, PRODUCTS };

#if MESH_CPU
static void mesh_plan(mesh_planner *plan) {
    problem *given = plan->constants(plan, sizeof *given);
    given->starts = mesh_input(plan, "A.indptr", MESH_I32, MESH_WHOLE);
    given->columns = mesh_input(plan, "A.indices", MESH_I32, MESH_WHOLE);
    given->values = mesh_input(plan, "A.data", MESH_F64, MESH_WHOLE);
    given->b = mesh_input(plan, "b", MESH_F64, MESH_WHOLE);
    uint64_t n = given->b.rows;
    if (given->b.columns != 1 || given->starts.rows != n + 1) {
        plan->refuse(plan, "b must be a vector, with a value for each row of A");
    }
    given->tolerance = plan->real_setting(plan, "tolerance", "of the residual, beside b", 1e-10, 0, 1);
    given->iterations = plan->setting(plan, "iterations", "the most to take", 100000, 1, INT32_MAX);
    plan->operation = MESH_ANY_OPERATION;
    plan->part_bytes = plan->result_bytes = (n + PRODUCTS) * sizeof(double);
    plan->state_bytes = sizeof(solver) + 4 * n * sizeof(double);
    plan->output_rows = n;
    plan->output_columns = 1;
}
#endif

MESH_FN const problem *problem_of(const mesh_context *m) { return (const problem *)m->constants; }

MESH_FN double *vector(const mesh_context *m, const void *state, uint32_t which) {
    return (double *)((solver *)state + 1) + which * problem_of(m)->b.rows;
}

MESH_FN void mesh_init(mesh_context *m, void *state) {
    const double *b = (const double *)mesh_data(m, &problem_of(m)->b);
    MESH_FOR(m, i, problem_of(m)->b.rows) vector(m, state, 1)[i] = vector(m, state, 2)[i] = b[i];
}

MESH_FN void mesh_share(mesh_context *m) {}

MESH_FN uint64_t mesh_contribute(mesh_context *m, const void *state, void *part) {
    const problem *given = problem_of(m);
    const double *r = vector(m, state, 1), *p = vector(m, state, 2), *q = vector(m, state, 3);
    mesh_rows own = mesh_share_of(m, given->b.rows);
    if (m->steps % 2 == 0) {
        const int32_t *starts = (const int32_t *)mesh_data(m, &given->starts) + own.first;
        const int32_t *columns = (const int32_t *)mesh_data(m, &given->columns);
        const double *values = (const double *)mesh_data(m, &given->values);
        MESH_FOR(m, row, own.count) {
            double sum = 0;
            for (int32_t at = starts[row]; at < starts[row + 1]; at++) sum += values[at] * p[columns[at]];
            ((double *)part)[row] = sum;
        }
        m->operation = MESH_ALL_GATHER;
        return own.count * sizeof(double);
    }
    MESH_FOR(m, product, PRODUCTS) {
        const double *left = product == P_Q ? p : product == Q_Q ? q : r, *right = product == R_R ? r : q;
        double sum = 0;
        for (uint64_t i = own.first; i < own.first + own.count; i++) sum += left[i] * right[i];
        ((double *)part)[product] = sum;
    }
    m->operation = MESH_ALL_REDUCE(MESH_SUM, MESH_F64);
    return PRODUCTS * sizeof(double);
}

MESH_FN bool mesh_apply(mesh_context *m, void *state, const void *result, uint64_t len) {
    const problem *given = problem_of(m);
    double *x = vector(m, state, 0), *r = vector(m, state, 1), *p = vector(m, state, 2), *q = vector(m, state, 3);
    const double *sums = (const double *)result;
    if (m->operation == MESH_ALL_GATHER) {
        MESH_FOR(m, i, given->b.rows) q[i] = sums[i];
        return true;
    }
    double b_b = m->steps == 1 ? sums[R_R] : ((solver *)state)->b_b;
    if (m->thread == 0 && m->steps == 1) ((solver *)state)->b_b = b_b;
    if (sums[R_R] <= given->tolerance * given->tolerance * b_b) return false;

    // The next residual's square follows from these sums, which saves a third round.
    double alpha = sums[R_R] / sums[P_Q];
    double beta = (sums[R_R] - 2 * alpha * sums[R_Q] + alpha * alpha * sums[Q_Q]) / sums[R_R];
    MESH_FOR(m, i, given->b.rows) {
        x[i] += alpha * p[i];
        r[i] -= alpha * q[i];
        p[i] = r[i] + beta * p[i];
    }
    return (m->steps + 1) / 2 < given->iterations;
}

MESH_FN void mesh_output(mesh_context *m, const void *state, double *output) {
    MESH_FOR(m, i, problem_of(m)->b.rows) output[i] = vector(m, state, 0)[i];
}
