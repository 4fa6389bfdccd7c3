// The instructions that the GPU's side of the runtime needs and CUDA C has no header-free name for.

// System scope: these order memory against the host too.
MESH_FN uint32_t mesh_acquire(const uint32_t *word) {
    uint32_t value;
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
}

MESH_FN void mesh_release(uint32_t *word, uint32_t value) {
    asm volatile("st.release.sys.u32 [%0], %1;" : : "l"(word), "r"(value) : "memory");
}

// Device scope, for words that only blocks touch. An acquiring load would empty the SM's L1 cache at
// every poll, so a wait polls with this and then has one fence.
MESH_FN uint32_t mesh_poll_on_device(const uint32_t *word) {
    uint32_t value;
    asm volatile("ld.relaxed.gpu.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
}

MESH_FN void mesh_fence_on_device(void) { asm volatile("fence.acq_rel.gpu;" : : : "memory"); }

MESH_FN uint32_t mesh_sm(void) {
    uint32_t id;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(id));
    return id;
}

MESH_FN uint64_t mesh_nanoseconds(void) {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}
