// For `--check` on the CPU. The compiler calls a function before every store, which ends the program if
// that falls beside its state, scratch or part. The runner leaves those places unused.

int dprintf(int file, const char *format, ...);

#ifdef __clang__
#error "clang's checks are inline, and need a shadow memory"
#endif

// With the sizes as the plan gave them, before they were rounded up.
static mesh_planner mesh_planned;
static _Thread_local const mesh_job *mesh_guarded __attribute__((tls_model("initial-exec")));

MESH_UNGUARDED static void mesh_guard_one(const char *name, const void *start, uint64_t bytes,
                                          const void *at, uint64_t len) {
    int64_t offset = (int64_t)((uintptr_t)at - (uintptr_t)start);
    if (offset < -(int64_t)MESH_GUARD_BYTES || offset >= (int64_t)(bytes + MESH_GUARD_BYTES)) return;
    if (len == 0 || (offset >= 0 && offset + len <= bytes)) return;
    dprintf(2, "\nmesh: it wrote %s its %s of %llu bytes: %llu bytes from offset %lld\n",
            offset < 0 ? "before" : "past", name, (unsigned long long)bytes, (unsigned long long)len,
            (long long)offset);
    __builtin_abort();
}

MESH_UNGUARDED static void mesh_guard(const void *at, uint64_t len) {
    const mesh_job *job = mesh_guarded;
    if (!job) return;
    mesh_guard_one("state", job->state, mesh_planned.state_bytes, at, len);
    mesh_guard_one("part", job->part, mesh_planned.part_bytes, at, len);
    mesh_guard_one("scratch", job->scratch, mesh_planned.scratch_bytes, at, len);
}

#define MESH_HOOK MESH_UNGUARDED __attribute__((visibility("hidden")))
#define MESH_STORE_HOOK(bytes)                                                                     \
    MESH_HOOK void __asan_store##bytes##_noabort(void *at) { mesh_guard(at, bytes); }
MESH_STORE_HOOK(1) MESH_STORE_HOOK(2) MESH_STORE_HOOK(4) MESH_STORE_HOOK(8) MESH_STORE_HOOK(16)
MESH_HOOK void __asan_storeN_noabort(void *at, long bytes) { mesh_guard(at, bytes); }
MESH_HOOK void __asan_handle_no_return(void) {}

// The linker puts these in front of the C library's.
#define MESH_COPY_HOOK(name, source)                                                               \
    void *__real_##name(void *to, source from, size_t bytes);                                      \
    MESH_HOOK void *__wrap_##name(void *to, source from, size_t bytes) {                           \
        mesh_guard(to, bytes);                                                                     \
        return __real_##name(to, from, bytes);                                                     \
    }
MESH_COPY_HOOK(memcpy, const void *) MESH_COPY_HOOK(memmove, const void *) MESH_COPY_HOOK(memset, int)
