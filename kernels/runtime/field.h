// A field's share on this member, and its halos. meshd-uring/src/programs/backend/field has the rest.
//
// Each two neighbours are a group of their own. Its all-gather carries the next step's halos, at the same
// time as the round of this step. A member that calls for a ballot in that round still publishes there,
// with no rows, so these groups never fall out of step.

#ifdef MESH_WITH_FIELD
MESH_FN void mesh_output(mesh_context *m, const void *state, double *output) {}
#endif

// Once for each launch, since the runner changes these only in a pause.
MESH_FN void mesh_find_field(mesh_context *m, const mesh_control *control) {
    m->field.rows = control->field_rows, m->field.columns = control->field_columns;
    m->field.halo = control->field_halo, m->field.row_bytes = control->field_row_bytes;
    m->field.even = control->even_field, m->field.odd = control->odd_field;
    m->field.above = control->above, m->field.below = control->below;
    // So that a mesh_init which writes to it crashes.
    m->field.now = m->field.next = 0, m->field.first_row = 0, m->field.share_rows = m->field.rows;
}

MESH_FN void mesh_place_field(mesh_context *m) {
    mesh_rows share = mesh_share_of(m, m->field.rows);
    m->field.first_row = share.first, m->field.share_rows = share.count;
    m->field.now = m->steps % 2 ? m->field.odd : m->field.even;
    m->field.next = m->steps % 2 ? m->field.even : m->field.odd;
}

MESH_FN uint64_t mesh_halo_bytes(const mesh_context *m) { return m->field.halo * m->field.row_bytes; }

MESH_FN uint8_t *mesh_end_of_share(const mesh_context *m) {
    return (uint8_t *)m->field.next + m->field.share_rows * m->field.row_bytes;
}

MESH_FN void mesh_offer_halos(mesh_context *m) {
    uint64_t bytes = mesh_halo_bytes(m);
    uint8_t *above = m->field.above, *below = m->field.below;
    mesh_sync(m);
    if (above) mesh_copy_exactly(m, mesh_region(above, MESH_HEADER_PART_OFFSET), m->field.next, bytes);
    if (below) mesh_copy_exactly(m, mesh_region(below, MESH_HEADER_PART_OFFSET), mesh_end_of_share(m) - bytes, bytes);
}

// Each result has the upper neighbour's rows first.
MESH_FN void mesh_take_halos(mesh_context *m) {
    uint64_t bytes = mesh_halo_bytes(m);
    uint8_t *above = m->field.above, *below = m->field.below;
    if (above) mesh_copy_exactly(m, (uint8_t *)m->field.next - bytes, mesh_region(above, MESH_HEADER_RESULT_OFFSET), bytes);
    if (below) mesh_copy_exactly(m, mesh_end_of_share(m), mesh_region(below, MESH_HEADER_RESULT_OFFSET) + bytes, bytes);
}

// The rest is thread 0's.

MESH_FN void mesh_ask_neighbours(const mesh_context *m, uint32_t len) {
    for (uint32_t side = 0; side < 2 && m->job->board->has_neighbours; side++) {
        uint8_t *mailbox = side ? m->field.below : m->field.above;
        if (!mailbox) continue;
        uint32_t *sequence = (uint32_t *)(mailbox + MESH_REQUEST_SEQUENCE);
        *(uint32_t *)(mailbox + MESH_REQUEST_OPERATION) = MESH_ALL_GATHER;
        *(uint32_t *)(mailbox + MESH_REQUEST_LEN) = len;
        mesh_release(sequence, *(volatile uint32_t *)sequence + 1);
    }
}

// Returns false if the loop is parked first.
MESH_FN bool mesh_await_neighbours(const mesh_context *m) {
    mesh_board *board = m->job->board;
    uint64_t began = mesh_nanoseconds();
    board->has_halos = true;
    for (uint32_t side = 0; side < 2; side++) {
        const uint8_t *mailbox = side ? m->field.below : m->field.above;
        if (!mailbox) continue;
        uint32_t sequence = *(const volatile uint32_t *)(mailbox + MESH_REQUEST_SEQUENCE);
        while (mesh_acquire((const uint32_t *)(mailbox + MESH_REPLY_SEQUENCE)) != sequence) {
            if (MESH_PEEK(m->job, park)) return false;
            mesh_idle(mesh_nanoseconds() - began);
        }
        board->has_halos &= *(const uint32_t *)(mailbox + MESH_REPLY_KIND) == MESH_KIND_RESULT &&
                            *(const uint64_t *)(mailbox + MESH_REPLY_LEN) == 2 * mesh_halo_bytes(m);
    }
    return true;
}

MESH_FN void mesh_give_up_share(const mesh_job *job) {
    job->board->has_field = false;
    MESH_WORD(job, shares_given_up) = MESH_WORD(job, shares_given_up) + 1;
}

// After each reply. The runner has put a share in place in any pause, and an entry makes it useless.
MESH_FN void mesh_watch_field(const mesh_context *m) {
    const mesh_job *job = m->job;
    mesh_board *board = job->board;
    if (board->kind == MESH_NO_REPLY || board->kind == MESH_GIVE_STATE) return;
    uint64_t now = mesh_nanoseconds();
    if (board->is_taken) {
        board->has_field = board->has_neighbours = true;
        board->copy_at_ns = now + MESH_WORD(job, copy_after_ns);
    } else if (mesh_is_entry(board->kind) || board->kind == MESH_KIND_EVICTED) {
        board->has_neighbours = false;
        mesh_give_up_share(job);
    }
    board->wants_copy = now >= board->copy_at_ns;
    // A neighbour that is in this round has published to its group with us before.
    bool are_all_in = board->participants == MESH_WORD(job, field_sharers);
    if (board->has_neighbours && are_all_in && !mesh_await_neighbours(m)) board->kind = MESH_NO_REPLY;
}
