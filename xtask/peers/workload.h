// What the peers of `mesh bench rounds` share with it: the same parts, a check of every result
// outside the timed call, a tenth as many rounds to warm up, and the same figures as JSON.

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

typedef struct {
    bool reduces;
    int rank, ranks;
    size_t floats, result_floats;
    double period_us; // or 0
    float *part, *result, *expected;
} workload;

static void fail(const char *why) {
    fprintf(stderr, "%s\n", why);
    exit(1);
}

static float element(int rank, size_t index) { return (float)(rank + 1 + index % 1021); }

static float *floats(size_t count) {
    float *values = aligned_alloc(4096, (count * sizeof(float) / 4096 + 1) * 4096);
    if (!values) fail("out of memory");
    return memset(values, 0, count * sizeof(float));
}

// Sets one position of every part to the elements numbered `index`.
static void set_position(workload *work, size_t position, size_t index) {
    work->part[position] = element(work->rank, index);
    if (work->reduces) work->expected[position] = 0;
    for (int rank = 0; rank < work->ranks; rank++) {
        if (work->reduces) work->expected[position] += element(rank, index);
        else work->expected[rank * work->floats + position] = element(rank, index);
    }
}

static workload make_workload(bool reduces, int rank, int ranks, size_t bytes) {
    workload work = {.reduces = reduces, .rank = rank, .ranks = ranks};
    work.floats = bytes / sizeof(float);
    work.result_floats = work.floats * (reduces ? 1 : ranks);
    work.part = floats(work.floats);
    work.result = floats(work.result_floats);
    work.expected = floats(work.result_floats);
    for (size_t position = 0; position < work.floats; position++)
        set_position(&work, position, position);
    return work;
}

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static int by_value(const void *first, const void *second) {
    double a = *(const double *)first, b = *(const double *)second;
    return a < b ? -1 : a > b;
}

static void time_rounds(workload *work, size_t rounds, void (*round)(workload *)) {
    size_t warm_up = rounds / 10 + 1;
    double *samples = (double *)floats(2 * (warm_up + rounds));
    double origin = 0;
    for (size_t index = 0; index < warm_up + rounds; index++) {
        set_position(work, 0, index);
        double began;
        do began = microseconds();
        while (began < origin + index * work->period_us);
        round(work);
        samples[index] = microseconds() - began;
        // As in mesh, the schedule counts from the first round's end, which is one for all.
        if (index == 0) origin = microseconds();
        if (memcmp(work->result, work->expected, work->result_floats * sizeof(float)) != 0)
            fail("a round's result was wrong");
    }
    if (work->rank != 0) return;
    samples += warm_up;
    qsort(samples, rounds, sizeof *samples, by_value);
#define AT(per_myriad) samples[(rounds * (per_myriad) + 9999) / 10000 - 1]
    printf("{\"members\": %d, \"p50_us\": %.3f, \"p99_us\": %.3f, \"p999_us\": %.3f, "
           "\"p9999_us\": %.3f, \"max_us\": %.3f}\n",
           work->ranks, AT(5000), AT(9900), AT(9990), AT(9999), AT(10000));
}
