// What kmeans learns from its settings and from one pass over the input.

// Clusters that the screen scores at once, each in a register of its own.
#define GROUP 8
// Rows whose single-precision copies are interleaved, so that lanes load them together.
#define TILE MESH_MOST_LANES

typedef struct {
    sum_format format;
    uint64_t first_limb; // within a cluster's tally
} column_plan;

typedef struct {
    uint64_t k, iterations;
    // A cluster's tally is its count of rows, then a sum for each column.
    uint64_t tally_limbs;
    // Powers of two: see scaled_difference and screen_coordinate.
    double shrink, grow, screen_unit;
    // The screen's error bound: see screen_rows.
    float relative_error, absolute_error;
    // Where the arrays of `workspace` start in scratch, in words of 4 bytes.
    uint64_t row_margins, labels, centres, biases, centre_margins;
    // A column_plan for each column follows.
} kmeans_plan;

MESH_FN uint64_t round_up(uint64_t count, uint64_t unit) {
    return (count + unit - 1) / unit * unit;
}

#if MESH_CPU

#include <float.h>
#include <math.h>

// Squares of differences below 2^480 cannot overflow, even summed over 2^30 columns, and those of
// far smaller ones still do not vanish. Likewise 2^40 in single precision.
#define DISTANCE_EXPONENT 480
#define SCREEN_EXPONENT 40
// Past this many columns the screen's error bound does not hold.
#define SCREEN_COLUMNS (1 << 18)

// Columns surveyed at once: a few cache lines of each row.
#define SURVEY_WIDTH 64

typedef struct {
    double least, most;
    int32_t low_bit, high_bit;
} column_survey;

static void survey_value(column_survey *survey, double value) {
    survey->least = value < survey->least ? value : survey->least;
    survey->most = value > survey->most ? value : survey->most;
    unpacked parts = unpack(value);
    if (parts.mantissa == 0) return;
    int32_t low_bit = parts.low_bit + __builtin_ctzll(parts.mantissa);
    int32_t high_bit = parts.low_bit + 63 - __builtin_clzll(parts.mantissa);
    survey->low_bit = low_bit < survey->low_bit ? low_bit : survey->low_bit;
    survey->high_bit = high_bit > survey->high_bit ? high_bit : survey->high_bit;
}

// Lays out the tally, and returns half the range of the widest column: all of it could overflow.
static double plan_columns(const mesh_planner *planner, kmeans_plan *plan) {
    column_plan *columns = (column_plan *)(plan + 1);
    double half_range = DBL_TRUE_MIN;
    plan->tally_limbs = 1;
    for (uint64_t first = 0; first < planner->columns; first += SURVEY_WIDTH) {
        uint64_t left = planner->columns - first, width = left < SURVEY_WIDTH ? left : SURVEY_WIDTH;
        column_survey surveys[SURVEY_WIDTH];
        for (uint64_t j = 0; j < width; j++) {
            surveys[j] = (column_survey){INFINITY, -INFINITY, 32 * MOST_LIMBS, -1};
        }
        for (uint64_t row = 0; row < planner->rows; row++) {
            const double *values = planner->input + row * planner->columns + first;
            for (uint64_t j = 0; j < width; j++) survey_value(&surveys[j], values[j]);
        }
        for (uint64_t j = 0; j < width; j++) {
            column_survey survey = surveys[j];
            int32_t limbs = survey.high_bit < 0 ? 0 : (survey.high_bit - survey.low_bit) / 32 + 1;
            columns[first + j] = (column_plan){{survey.low_bit, limbs}, plan->tally_limbs};
            plan->tally_limbs += limbs;
            half_range = fmax(half_range, survey.most / 2 - survey.least / 2);
        }
    }
    return half_range;
}

static void plan_scales(kmeans_plan *plan, double half_range, uint64_t columns) {
    int32_t range = ilogb(half_range) + 2;
    int32_t scale = DISTANCE_EXPONENT - range < 1023 ? DISTANCE_EXPONENT - range : 1023;
    plan->shrink = power_of_two(scale < 0 ? scale : 0);
    plan->grow = power_of_two(scale > 0 ? scale : 0);
    plan->screen_unit = power_of_two(SCREEN_EXPONENT - range - scale);
    plan->relative_error = 3 * (float)(columns + 8) * 0x1p-24f;
    plan->absolute_error = columns <= SCREEN_COLUMNS ? 0x1p-80f : INFINITY;
}

// Any member may come to hold every row. Returns the size in bytes.
static uint64_t plan_scratch(kmeans_plan *plan, uint64_t rows, uint64_t columns) {
    rows = round_up(rows, TILE);
    uint64_t clusters = round_up(plan->k, GROUP);
    plan->row_margins = rows * columns;
    plan->labels = plan->row_margins + rows;
    plan->centres = plan->labels + rows;
    plan->biases = plan->centres + clusters * columns;
    plan->centre_margins = plan->biases + clusters;
    return 4 * (plan->centre_margins + clusters);
}

static void mesh_plan(mesh_planner *planner) {
    uint64_t rows = planner->rows, columns = planner->columns;
    if (rows == 0) {
        planner->refuse(planner, "it needs a table of points: give one with --input");
        return;
    }
    kmeans_plan *plan = planner->constants(planner, sizeof *plan + columns * sizeof(column_plan));
    // The screen keeps labels in floats, which are whole up to 2^24.
    int64_t most_k = rows < 1 << 24 ? rows : 1 << 24;
    plan->k = planner->setting(planner, "k", "the clusters, at most one a row", 8, 1, most_k);
    plan->iterations =
        planner->setting(planner, "iterations", "the most steps to take", 300, 1, 1000000000);
    plan_scales(plan, plan_columns(planner, plan), columns);

    planner->operation = MESH_ALL_REDUCE(MESH_SUM, MESH_I64);
    planner->part_bytes = planner->result_bytes = 8 * plan->k * plan->tally_limbs;
    planner->bank_bytes = planner->part_bytes + 8 * SPARE_LIMBS;
    planner->state_bytes = 8 * plan->k * columns;
    planner->scratch_bytes = plan_scratch(plan, rows, columns);
    planner->output_rows = plan->k;
    planner->output_columns = columns;
}

#endif
