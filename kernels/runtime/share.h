// Which rows are this member's. meshd-uring/src/programs/backend/share.rs mirrors the rule.

MESH_FN uint32_t mesh_count_members(uint64_t set) {
    uint32_t count = 0;
    for (; set != 0; set &= set - 1) count++;
    return count;
}

// A member's place among the sharers, which is in the order of their ids.
MESH_FN uint32_t mesh_rank(const mesh_context *m) {
    return mesh_count_members(m->sharers & (((uint64_t)1 << m->member) - 1));
}

// Only the first so many take rows, since a share of a field is at least as long as a halo.
MESH_FN uint32_t mesh_count_owners(const mesh_context *m) {
    uint32_t count = mesh_count_members(m->sharers);
    if (!MESH_HAS_FIELD || count * m->field.halo <= m->field.rows) return count;
    return m->field.rows < m->field.halo ? 1 : (uint32_t)(m->field.rows / m->field.halo);
}

// They take equal runs of rows. Anyone else takes none.
MESH_FN mesh_rows mesh_share_of(const mesh_context *m, uint64_t rows) {
    mesh_rows share = {0, 0};
    uint32_t rank = mesh_rank(m), count = mesh_count_owners(m);
    if (m->sharers >> m->member & 1 && rank < count) {
        share.first = rows * rank / count;
        share.count = rows * (rank + 1) / count - share.first;
    }
    return share;
}

MESH_FN void mesh_place_share(mesh_context *m, uint64_t sharers) {
    m->sharers = sharers;
    mesh_rows share = mesh_share_of(m, m->rows);
    m->first_row = share.first;
    m->share_rows = share.count;
}

MESH_FN bool mesh_has_share(const mesh_context *m, uint64_t sharers) {
    return m->job->board->has_share && m->job->board->shared_over == sharers;
}

MESH_FN bool mesh_lacks_inputs(const mesh_context *m, uint64_t sharers) {
    return !mesh_has_share(m, sharers) && MESH_WORD(m->job, shares_inputs) &&
           MESH_WORD(m->job, placed_over) != sharers;
}

// Once it has been placed.
MESH_FN void mesh_take_share(mesh_context *m) {
    mesh_board *board = m->job->board;
    if (mesh_has_share(m, m->sharers)) return;
    mesh_share(m);
    mesh_sync(m);
    if (m->thread == 0) board->has_share = true, board->shared_over = m->sharers;
}

MESH_FN const void *mesh_data(const mesh_context *m, const mesh_array *input) {
#if MESH_CPU
    uint64_t first = input->sharing == MESH_SHARED ? mesh_share_of(m, input->rows).first : 0;
    return (const uint8_t *)input->data + first * input->row_bytes;
#else
    return m->job->board->inputs[input->index];
#endif
}
