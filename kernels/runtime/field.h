// A field's two copies on this member, and its halos. Those of the next step travel in an all-gather.
// Each part is a share's first rows and then its last, less those at the field's ends.
// meshd-uring/src/programs/backend/field has the rest.

#ifdef MESH_WITH_FIELD
MESH_FN void mesh_output(mesh_context *m, const void *state, double *output) {}
#endif

// Once for each launch, since the runner changes these only in a pause.
MESH_FN void mesh_find_field(mesh_context *m, const mesh_control *control) {
    m->field.rows = control->field_rows, m->field.columns = control->field_columns;
    m->field.halo = control->field_halo, m->field.row_bytes = control->field_row_bytes;
    m->field.even = control->even_field, m->field.odd = control->odd_field;
}

MESH_FN void mesh_place_field(mesh_context *m) {
    mesh_rows share = mesh_share_of(m, m->field.rows);
    m->field.first_row = share.first, m->field.share_rows = share.count;
    m->field.now = m->steps % 2 ? m->field.odd : m->field.even;
    m->field.next = m->steps % 2 ? m->field.even : m->field.odd;
}

// Returns the part's length.
MESH_FN uint64_t mesh_offer_halos(mesh_context *m, uint8_t *part) {
    uint64_t rank = mesh_rank(m), owners = mesh_count_owners(m), bytes = m->field.halo * m->field.row_bytes;
    uint64_t upwards = rank > 0 && rank < owners ? bytes : 0, downwards = rank + 1 < owners ? bytes : 0;
    const uint8_t *first = (const uint8_t *)m->field.next;
    mesh_sync(m);
    mesh_copy_exactly(m, part, first, upwards);
    mesh_copy_exactly(m, part + upwards, first + m->field.share_rows * m->field.row_bytes - downwards, downwards);
    return upwards + downwards;
}

MESH_FN void mesh_take_halos(mesh_context *m, const uint8_t *result) {
    mesh_place_field(m);
    uint64_t rank = mesh_rank(m), owners = mesh_count_owners(m), bytes = m->field.halo * m->field.row_bytes;
    uint8_t *first = (uint8_t *)m->field.next, *end = first + m->field.share_rows * m->field.row_bytes;
    if (rank > 0 && rank < owners) mesh_copy_exactly(m, first - bytes, result + (2 * rank - 2) * bytes, bytes);
    if (rank + 1 < owners) mesh_copy_exactly(m, end, result + (2 * rank + 1) * bytes, bytes);
}
