// The one symbol that a host build exports. meshd-uring/src/programs/backend/program.rs mirrors it.

struct mesh_cpu_job;

typedef struct {
    void (*plan)(mesh_planner *plan);
    void (*run)(const struct mesh_cpu_job *job, uint32_t thread, uint32_t threads);
} mesh_cpu_program;

// A build may name it, so that many can share a binary.
#ifndef MESH_EXPORT
#define MESH_EXPORT mesh_program
#endif

#ifdef MESH_CUDA_ONLY
const mesh_cpu_program MESH_EXPORT = {mesh_make_plan, 0};
#else
const mesh_cpu_program MESH_EXPORT = {mesh_make_plan, mesh_run};
#endif
