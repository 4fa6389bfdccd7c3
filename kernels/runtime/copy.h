// Copies that threads share.

// What a GPU's block moves with one instruction.
#define MESH_SMALL_BYTES 4096

// The most that a thread moves with one.
typedef struct __attribute__((aligned(16), may_alias)) {
    uint64_t low, high;
} mesh_chunk;

typedef uint64_t __attribute__((may_alias)) mesh_word;

// Both places are aligned to a chunk, and have room for a whole last one.
MESH_FN void mesh_copy(mesh_context *m, void *to, const void *from, uint64_t bytes) {
    MESH_FOR(m, i, (bytes + 15) / 16) ((mesh_chunk *)to)[i] = ((const mesh_chunk *)from)[i];
}

// For block 0 alone, and at most MESH_SMALL_BYTES.
MESH_FN void mesh_copy_small(mesh_context *m, void *to, const void *from, uint64_t bytes) {
    MESH_NO_UNROLL for (uint32_t i = m->thread; 16 * i < (uint32_t)bytes; i += MESH_BLOCK_THREADS) {
        ((mesh_chunk *)to)[i] = ((const mesh_chunk *)from)[i];
    }
}

// For any places, and not a byte more.
MESH_FN void mesh_copy_exactly(mesh_context *m, void *to, const void *from, uint64_t bytes) {
#if MESH_CPU
    uint64_t first = bytes * m->thread / m->threads, end = bytes * (m->thread + 1) / m->threads;
    if (end > first) __builtin_memcpy((uint8_t *)to + first, (const uint8_t *)from + first, end - first);
#else
    if (((uint64_t)to | (uint64_t)from | bytes) % 8 == 0) {
        MESH_NO_UNROLL MESH_FOR(m, i, bytes / 8) ((mesh_word *)to)[i] = ((const mesh_word *)from)[i];
    } else {
        MESH_NO_UNROLL MESH_FOR(m, i, bytes) ((uint8_t *)to)[i] = ((const uint8_t *)from)[i];
    }
#endif
}
