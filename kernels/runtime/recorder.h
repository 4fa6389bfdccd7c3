// Records what the steps see, as events in a ring that the agent empties into a file. It never waits. An
// event that finds no room is dropped, and so is each one after it, until there is room for a state.

#define MESH_NO_ROOM 0xffffffffu
#define MESH_UNITS_AHEAD 256

// It lies in the half of the board that only a runner which records provides.
typedef struct {
    uint32_t written, read; // the ring's cursors, as last seen
    uint32_t units;
    uint32_t place;       // of the latest event. Once it is MESH_NO_ROOM, only a state ends that
    uint32_t ports_begun; // a bit for each port whose records up to `records_kept` are in the recording
    uint32_t records_kept[MESH_MAX_PORTS];
} mesh_recorder;
MESH_ASSERT(sizeof(mesh_recorder) <= MESH_BOARD_BYTES / 2);

typedef struct {
    const void *bytes;
    uint64_t len;
} mesh_span;

#define MESH_RING_WORD(board, type, offset) (*(type *)((board)->recording + (offset)))

MESH_FN mesh_recorder *mesh_recorder_of(const mesh_context *m) {
    return (mesh_recorder *)((uint8_t *)m->job->board + MESH_BOARD_BYTES / 2);
}

MESH_FN mesh_span mesh_span_of(const void *bytes, uint64_t len) {
    mesh_span span = {bytes, len};
    return span;
}

MESH_FN uint64_t mesh_units(uint64_t bytes) { return (bytes + MESH_RECORDING_UNIT - 1) / MESH_RECORDING_UNIT; }

MESH_FN uint8_t *mesh_unit(const mesh_context *m, uint32_t cursor) {
    uint64_t unit = cursor & (mesh_recorder_of(m)->units - 1);
    return m->job->board->recording + MESH_RECORDING_EVENTS + unit * MESH_RECORDING_UNIT;
}

// Thread 0 finds a place in one piece, and writes the head there.
MESH_FN void mesh_begin_event(const mesh_context *m, uint32_t kind, uint32_t operation, uint64_t detail,
                              uint64_t first_len, uint64_t second_len) {
    const mesh_board *board = m->job->board;
    mesh_recorder *recorder = mesh_recorder_of(m);
    uint64_t units = 1 + mesh_units(first_len) + mesh_units(second_len);
    uint32_t at = recorder->written & (recorder->units - 1);
    uint32_t gap = at + units > recorder->units ? recorder->units - at : 0;
    if (recorder->written - recorder->read + gap + units > recorder->units) {
        recorder->read = mesh_acquire(&MESH_RING_WORD(board, uint32_t, MESH_RECORDING_READ));
    }
    if (recorder->written - recorder->read + gap + units > recorder->units) recorder->place = MESH_NO_ROOM;
    if (recorder->place == MESH_NO_ROOM) return;
    mesh_event *heads = &MESH_RING_WORD(board, mesh_event, MESH_RECORDING_EVENTS);
    if (gap > 0) {
        heads[at].kind = MESH_EVENT_GAP;
        heads[at].first_len = (uint64_t)(gap - 1) * MESH_RECORDING_UNIT, heads[at].second_len = 0;
        at = 0;
    }
    mesh_event head = {kind, operation, first_len, second_len, m->steps, m->round, m->sharers, detail, m->member};
    heads[at] = head;
    recorder->place = at;
    recorder->written += gap + (uint32_t)units;
}

MESH_FN void mesh_end_event(const mesh_context *m) {
    mesh_release(&MESH_RING_WORD(m->job->board, uint32_t, MESH_RECORDING_WRITTEN), mesh_recorder_of(m)->written);
}

// All threads call it, and learn whether the recording still has all.
MESH_FN void mesh_record_event(mesh_context *m, uint32_t kind, uint32_t operation, uint64_t detail,
                               mesh_span first, mesh_span second) {
    if (m->thread == 0) mesh_begin_event(m, kind, operation, detail, first.len, second.len);
    mesh_sync(m);
    uint32_t place = mesh_recorder_of(m)->place;
    m->is_recorded = place != MESH_NO_ROOM;
    uint8_t *to = mesh_unit(m, place + 1);
    MESH_NO_UNROLL for (uint32_t span = 0; span < 2 && m->is_recorded; span++, first = second) {
        mesh_copy_exactly(m, to, first.bytes, first.len);
        to += mesh_units(first.len) * MESH_RECORDING_UNIT;
    }
    mesh_sync(m);
    m->has_gap |= !m->is_recorded;
    if (m->thread == 0) mesh_end_event(m);
}

// An event with no bytes takes only thread 0.
MESH_FN void mesh_record_call(mesh_context *m, uint32_t kind, uint64_t detail) {
    if (!m->is_recorded || m->thread != 0) return;
    mesh_begin_event(m, kind, 0, detail, 0, 0);
    mesh_end_event(m);
}

MESH_FN void mesh_record_digest(mesh_context *m, uint32_t kind, const void *words, uint64_t bytes) {
    if (m->is_recorded) mesh_record_call(m, kind, mesh_digest(m, words, bytes));
}

// For thread 0, before an event that begins the recording anew.
MESH_FN void mesh_open_recording(const mesh_context *m) {
    mesh_recorder *recorder = mesh_recorder_of(m);
    recorder->written = MESH_RING_WORD(m->job->board, volatile uint32_t, MESH_RECORDING_WRITTEN);
    recorder->read = mesh_acquire(&MESH_RING_WORD(m->job->board, uint32_t, MESH_RECORDING_READ));
    recorder->units = m->job->control->recording_units;
    recorder->ports_begun = recorder->place = 0;
}

// Before mesh_init, when the state is zeros.
MESH_FN void mesh_record_start(mesh_context *m) {
    m->is_recorded = m->job->board->recording;
    if (m->is_recorded && m->thread == 0) mesh_open_recording(m);
    mesh_record_call(m, MESH_EVENT_INIT, m->job->edition);
}

// Before a step, where a replay could not know the state: at a launch, an entry, and after a gap.
MESH_FN void mesh_record_state(mesh_context *m) {
    const mesh_job *job = m->job;
    if (m->is_recorded || !job->board->recording) return;
    if (m->thread == 0) mesh_open_recording(m);
    m->part_len = 0;
    mesh_span field = mesh_span_of(0, 0);
    if (MESH_HAS_FIELD && m->field.share_rows > 0) {
        field.bytes = (const uint8_t *)m->field.now - m->field.halo * m->field.row_bytes;
        field.len = (m->field.share_rows + 2 * m->field.halo) * m->field.row_bytes;
    }
    mesh_record_event(m, MESH_EVENT_STATE, 0, job->edition, mesh_span_of(job->state, job->state_bytes), field);
}

MESH_FN void mesh_record_look(mesh_context *m, uint32_t port, mesh_records records) {
    if (!m->is_recorded) return;
    mesh_recorder *recorder = mesh_recorder_of(m);
    uint32_t kept = recorder->records_kept[port] - records.first;
    if (!(recorder->ports_begun >> port & 1) || kept > records.count) kept = 0;
    uint64_t fresh = records.ring.is_out ? 0 : records.count - kept;
    uint64_t before_end = records.ring.slots - ((records.first + kept) & (records.ring.slots - 1));
    if (before_end > fresh) before_end = fresh;
    mesh_record_event(m, MESH_EVENT_LOOK, port, (uint64_t)records.count << 32 | records.first,
                      mesh_span_of(mesh_record_at(records, kept), before_end * records.ring.stride),
                      mesh_span_of(records.ring.memory + MESH_PORT_SLOTS, (fresh - before_end) * records.ring.stride));
    if (m->thread != 0) return;
    recorder->records_kept[port] = records.first + records.count;
    recorder->ports_begun |= 1u << port;
}

MESH_FN void mesh_record_halos(mesh_context *m) {
    if (!m->is_recorded || m->field.share_rows == 0) return;
    uint64_t bytes = m->field.halo * m->field.row_bytes;
    const uint8_t *first = (const uint8_t *)m->field.next;
    mesh_record_event(m, MESH_EVENT_HALOS, 0, 0, mesh_span_of(first - bytes, bytes),
                      mesh_span_of(first + m->field.share_rows * m->field.row_bytes, bytes));
}

MESH_FN void mesh_record_result(mesh_context *m, uint64_t len) {
    // A field's next share comes from mesh_contribute, so it cannot begin here.
    if (!MESH_HAS_FIELD) mesh_record_state(m);
    if (!m->is_recorded) return;
    uint64_t lengths = m->operation == MESH_ALL_GATHER ? 64 * sizeof(uint32_t) : 0;
    mesh_record_event(m, MESH_EVENT_APPLY, m->operation, 0, mesh_span_of(m->job->result, len),
                      mesh_span_of(m->job->mailbox + MESH_LENGTHS, lengths));
}

// It does all that can wait until now, when a paced program is idle.
MESH_FN void mesh_record_end_of_step(mesh_context *m) {
    if (m->part_len > 0) mesh_record_digest(m, MESH_EVENT_PART, m->job->part, m->part_len);
    m->part_len = 0;
    mesh_record_digest(m, MESH_EVENT_DIGEST, m->job->state, m->job->state_bytes);
    if (m->thread == 0 && m->job->board->recording && (m->has_gap || !m->is_recorded)) {
        volatile uint64_t *lost = &MESH_RING_WORD(m->job->board, uint64_t, MESH_RECORDING_LOST);
        *lost = *lost + 1;
    }
    m->has_gap = false;
#if MESH_CPU
    // The ring is too long to stay in a cache.
    for (uint32_t unit = 0; m->is_recorded && m->thread == 0 && unit < MESH_UNITS_AHEAD; unit++) {
        __builtin_prefetch(mesh_unit(m, mesh_recorder_of(m)->written + unit), 1);
    }
#endif
}
