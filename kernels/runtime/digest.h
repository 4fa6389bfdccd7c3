// A hash that shows whether two members have the same bytes. It is a sum over the words, so it does not
// depend on how threads divide them. One changed word always changes it.

MESH_FN uint64_t mesh_scramble(uint64_t word, uint64_t place) {
    word = (word ^ (place + 1) * 0x9e3779b97f4a7c15) * 0xd1342543de82ef95;
    word = (word ^ word >> 32) * 0xd1342543de82ef95;
    return word ^ word >> 29;
}

// Of the whole words in `bytes`. All threads call it, and only thread 0 gets the digest.
MESH_FN uint64_t mesh_digest(mesh_context *m, const void *words, uint64_t bytes) {
    uint64_t sum = 0, *total = &m->job->board->digest;
    mesh_sync(m);
    MESH_NO_UNROLL MESH_FOR(m, i, bytes / 8) sum += mesh_scramble(((const mesh_word *)words)[i], i);
    mesh_add_atomically(total, sum);
    mesh_sync(m);
    if (m->thread == 0) sum = *(volatile uint64_t *)total, *total = 0;
    return sum;
}
