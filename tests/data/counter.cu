// A program for tests. Every member publishes its mark, 1000 * VERSION + the setting `add`.
// The output is one row: the steps that the state has seen, the rounds in which marks differed, the
// latest mark, and the nanoseconds between the two steps at which it last changed.

#include "mesh.h"

#ifndef VERSION
#define VERSION 1
#endif

typedef struct {
    int64_t mark, steps, crash_on, hang_on, hang_step, late_on, late_step, late_us, fault, fault_step, chatty;
} counter_plan;

typedef struct {
    int64_t steps, mixed, mark, clock, pause;
} counter;

#if MESH_CPU
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void mesh_plan(mesh_planner *planner) {
#ifdef FUSSY
    if (getenv("COUNTER_DISLIKES_THIS_MEMBER")) abort();
#endif
    counter_plan *plan = planner->constants(planner, sizeof *plan);
    plan->mark = 1000 * VERSION + planner->setting(planner, "add", "to the mark", 0, 0, 999);
    plan->steps = planner->setting(planner, "steps", "or 0 for no end", 0, 0, INT64_MAX);
    plan->crash_on = planner->setting(planner, "crash_on", "a member", -1, -1, 63);
    plan->hang_on = planner->setting(planner, "hang_on", "a member", -1, -1, 63);
    plan->hang_step = planner->setting(planner, "hang_step", "from when on", 0, 0, INT64_MAX);
    plan->late_on = planner->setting(planner, "late_on", "a member", -1, -1, 63);
    plan->late_step = planner->setting(planner, "late_step", "when it is late", 0, 0, INT64_MAX);
    plan->late_us = planner->setting(planner, "late_us", "by how much", 0, 0, 1000000);
    plan->fault = planner->setting(planner, "fault", "of a kind, on all", 0, 0, 4);
    plan->fault_step = planner->setting(planner, "fault_step", "from when on", 0, 0, INT64_MAX);
    plan->chatty = planner->setting(planner, "chatty", "steps that it prints", 0, 0, INT64_MAX);
#ifdef WITH_PORT
    planner->port(planner, "silence", MESH_OUT);
#endif
    planner->operation = MESH_ALL_REDUCE(MESH_MAX, MESH_I64);
    planner->part_bytes = planner->result_bytes = 3 * sizeof(int64_t);
    planner->state_bytes = sizeof(counter) + planner->setting(planner, "ballast", "bytes", 0, 0, 1 << 30);
    planner->output_rows = 1;
    planner->output_columns = 4;
}
#endif

MESH_FN void mesh_init(mesh_context *m, void *state) {}

MESH_FN void mesh_share(mesh_context *m) {}

MESH_FN uint64_t mesh_contribute(mesh_context *m, const void *state, void *part) {
    const volatile counter_plan *plan = (const counter_plan *)m->constants;
    if (plan->crash_on == m->member) *(volatile int *)(uint64_t)m->thread = 0;
    while (plan->hang_on == m->member && (int64_t)m->steps >= plan->hang_step) {}
#if MESH_CPU
    if (plan->late_on == m->member && plan->late_step == (int64_t)m->steps) usleep(plan->late_us);
    if (m->thread == 0 && (int64_t)m->steps < plan->chatty) printf("step %d\n", (int)m->steps);
    if (m->thread == 0 && (int64_t)m->steps >= plan->fault_step) {
        if (plan->fault == 1) *(volatile int *)(uint64_t)m->thread = 0;
        assert(plan->fault != 2);
        if (plan->fault == 3) exit(9);
        if (plan->fault == 4) __builtin_trap();
    }
#endif
    if (m->thread == 0) {
        int64_t *terms = (int64_t *)part;
        terms[0] = plan->mark, terms[1] = -plan->mark, terms[2] = (int64_t)mesh_nanoseconds();
    }
    return 3 * sizeof(int64_t);
}

MESH_FN bool mesh_apply(mesh_context *m, void *state, const void *result, uint64_t len) {
    const counter_plan *plan = (const counter_plan *)m->constants;
    if (m->thread == 0) {
        counter *seen = (counter *)state;
        const int64_t *most = (const int64_t *)result;
        seen->mixed += most[0] != plan->mark || most[1] != -plan->mark;
        if (seen->steps > 0 && seen->mark != most[0]) seen->pause = most[2] - seen->clock;
        seen->steps++, seen->mark = most[0], seen->clock = most[2];
    }
    return plan->steps == 0 || (int64_t)m->steps + 1 < plan->steps;
}

MESH_FN void mesh_output(mesh_context *m, const void *state, double *output) {
    const counter *seen = (const counter *)state;
    if (m->thread != 0) return;
    output[0] = seen->steps, output[1] = seen->mixed, output[2] = seen->mark, output[3] = seen->pause;
}
