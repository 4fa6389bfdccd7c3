// A program's end of its ports. mesh-core/src/port.rs has the layout and the protocol.

#define MESH_PORT_FIELD(ring, type, offset) (*(type *)((ring).memory + (offset)))

// An index that is not constant would move the whole job out of a GPU's parameter memory.
MESH_FN mesh_ring mesh_ring_of(const mesh_job *job, uint32_t port) {
    mesh_ring ring = job->rings[0];
    MESH_UNROLL for (uint32_t other = 1; other < MESH_MAX_PORTS; other++) {
        if (other == port) ring = job->rings[other];
    }
    return ring;
}

MESH_FN mesh_record *mesh_record_at(mesh_records records, uint64_t index) {
    uint64_t slot = (records.first + index) & (records.ring.slots - 1);
    return (mesh_record *)(records.ring.memory + MESH_PORT_SLOTS + slot * records.ring.stride);
}

MESH_FN void *mesh_bytes(mesh_record *record) { return record + 1; }

MESH_FN void mesh_record_look(mesh_context *m, uint32_t port, mesh_records records);

MESH_FN mesh_records mesh_look(mesh_context *m, uint32_t port, uint32_t least, uint64_t patience_ns) {
    mesh_ring ring = mesh_ring_of(m->job, port);
    mesh_board *board = m->job->board;
    // The others may still be reading what the last call left on the board.
    mesh_sync(m);
    mesh_before_look(m, port);
    for (uint64_t began = 0; m->thread == 0;) {
        // Only the other end's cursor needs ordering, so a GPU reads both at once.
        uint32_t our_place = ring.is_out ? MESH_PROGRESS_WRITTEN : MESH_PORT_READ;
        uint32_t their_place = ring.is_out ? MESH_PORT_READ : MESH_PROGRESS_WRITTEN;
        uint32_t ours = MESH_PORT_FIELD(ring, volatile uint32_t, our_place);
        uint32_t theirs = mesh_acquire(&MESH_PORT_FIELD(ring, uint32_t, their_place));
        uint32_t written = ring.is_out ? ours : theirs, read = ring.is_out ? theirs : ours;
        uint32_t unread = written - read < ring.slots ? written - read : ring.slots;
        board->first_record = ring.is_out ? written : read;
        board->records = ring.is_out ? ring.slots - unread : unread;
        if (board->records >= least || mesh_acquire(&m->job->control->park)) break;
        uint64_t now = mesh_nanoseconds();
        if (began == 0) began = now;
        if (now - began >= patience_ns) break;
        mesh_idle(now - began);
    }
    mesh_sync(m);
    mesh_records records = {board->records, board->first_record, ring};
    mesh_record_look(m, port, records);
    return records;
}

MESH_FN void mesh_take(mesh_context *m, mesh_records records, uint32_t count) {
    if (count > records.count) count = records.count;
    mesh_sync(m);
    if (m->thread != 0 || count == 0 || records.ring.is_out) return;
    mesh_release(&MESH_PORT_FIELD(records.ring, uint32_t, MESH_PORT_READ), records.first + count);
}

MESH_FN void mesh_put(mesh_context *m, mesh_records records, uint32_t count) {
    uint32_t kept = count < records.count ? count : records.count;
    mesh_sync(m);
    if (m->thread != 0 || count == 0 || !records.ring.is_out) return;
    uint64_t offered = MESH_PORT_FIELD(records.ring, volatile uint64_t, MESH_PROGRESS_OFFERED);
    for (uint32_t index = 0; index < kept; index++) {
        mesh_record stamp = {offered + index, m->round, false, {0, 0, 0}};
        *mesh_record_at(records, index) = stamp;
    }
    MESH_PORT_FIELD(records.ring, volatile uint64_t, MESH_PROGRESS_OFFERED) = offered + count;
    if (kept < count) {
        volatile uint64_t *overruns = &MESH_PORT_FIELD(records.ring, uint64_t, MESH_PROGRESS_OVERRUNS);
        *overruns = *overruns + (count - kept);
    }
    uint32_t *written = &MESH_PORT_FIELD(records.ring, uint32_t, MESH_PROGRESS_WRITTEN);
    mesh_release(written, records.first + kept);
}

// Thread 0 calls it at each reply. A round that has completed makes all that came before it stable,
// and any other news makes that void.
MESH_FN void mesh_settle_ports(const mesh_job *job, bool is_stable) {
    for (uint32_t port = 0; port < job->ports; port++) {
        mesh_ring ring = mesh_ring_of(job, port);
        if (!ring.is_out) continue;
        uint32_t *settled = &MESH_PORT_FIELD(ring, uint32_t, MESH_PROGRESS_SETTLED);
        uint32_t written = MESH_PORT_FIELD(ring, volatile uint32_t, MESH_PROGRESS_WRITTEN);
        if (!is_stable) {
            mesh_records open = {written - *settled, *settled, ring};
            for (uint32_t index = 0; index < open.count && index < ring.slots; index++) {
                mesh_record_at(open, index)->is_void = true;
            }
            MESH_PORT_FIELD(ring, uint64_t, MESH_PROGRESS_VOIDED) += open.count;
        }
        mesh_release(settled, written);
    }
}
