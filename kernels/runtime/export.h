// What a host build exports. meshd-uring/src/programs/backend/program.rs mirrors it.

struct mesh_cpu_job;

typedef struct {
    void (*plan)(mesh_planner *plan);
    void (*run)(const struct mesh_cpu_job *job, uint32_t thread, uint32_t threads);
} mesh_cpu_program;

// A build of the first release lacks this one.
typedef struct {
    uint64_t has_guards, has_field;
    uint64_t (*replay)(const struct mesh_cpu_job *job, const mesh_event *event);
} mesh_cpu_extension;

// A build may name it, so that many can share a binary.
#ifndef MESH_EXPORT
#define MESH_EXPORT mesh_program
#endif

#ifdef MESH_CUDA_ONLY
const mesh_cpu_program MESH_EXPORT = {mesh_make_plan, 0};
#define MESH_REPLAY 0
#else
const mesh_cpu_program MESH_EXPORT = {mesh_make_plan, mesh_run};
#define MESH_REPLAY mesh_replay
#endif

#ifdef MESH_GUARDS
#define MESH_HAS_GUARDS true
#else
#define MESH_HAS_GUARDS false
#endif

#define MESH_JOIN(first, second) first##second
#define MESH_EXTENSION(name) MESH_JOIN(name, _extension)
const mesh_cpu_extension MESH_EXTENSION(MESH_EXPORT) = {MESH_HAS_GUARDS, MESH_HAS_FIELD, MESH_REPLAY};
