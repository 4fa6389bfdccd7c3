// What a plan can ask of its runner beyond the first release. That release's planner ends before
// `signature`, where it has data of its own. meshd-uring/src/programs/backend/planner.rs mirrors it.

#define MESH_PLANNER_SIGNATURE 0x6d65736820706c6e

struct mesh_plan_calls {
    void (*input)(mesh_planner *, const char *name, uint32_t type, uint32_t sharing, mesh_array *found);
    bool (*has_input)(mesh_planner *, const char *name);
    // With no name, `field` brings the rows and the columns.
    void (*field)(mesh_planner *, const char *name, uint32_t type, uint32_t halo, mesh_array *field);
};

// Fails the plan unless its runner has those calls.
MESH_FN bool mesh_needs_calls(mesh_planner *plan) {
    if (plan->signature == MESH_PLANNER_SIGNATURE) return true;
    plan->refuse(plan, "a member's mesh is too old for it; upgrade all members, or choose some with --hosts");
    return false;
}

MESH_FN mesh_array mesh_input(mesh_planner *plan, const char *name, uint32_t type, uint32_t sharing) {
    mesh_array found = {0};
    if (mesh_needs_calls(plan)) plan->calls->input(plan, name, type, sharing, &found);
    return found;
}

MESH_FN bool mesh_has_input(mesh_planner *plan, const char *name) {
    return plan->signature == MESH_PLANNER_SIGNATURE && plan->calls->has_input(plan, name);
}

MESH_FN mesh_array mesh_field_from_input(mesh_planner *plan, const char *name, uint32_t type, uint32_t halo) {
    mesh_array field = {0};
    if (mesh_needs_calls(plan)) plan->calls->field(plan, name, type, halo, &field);
    return field;
}

MESH_FN mesh_array mesh_field_of_zeros(mesh_planner *plan, uint64_t rows, uint64_t columns, uint32_t type,
                                       uint32_t halo) {
    mesh_array field = {.rows = rows, .columns = columns};
    if (mesh_needs_calls(plan)) plan->calls->field(plan, NULL, type, halo, &field);
    return field;
}

static void mesh_make_plan(mesh_planner *plan) {
    mesh_plan(plan);
#if defined(MESH_GUARDS) && !defined(MESH_CUDA_ONLY)
    mesh_planned = *plan;
#endif
    if (MESH_HAS_FIELD || plan->operation == MESH_ANY_OPERATION) mesh_needs_calls(plan);
}
