// The GPU's side of the runtime: seats, a barrier across blocks, and the kernels.
//
// Nothing places a block on an SM. So the runner launches as many blocks as the device can hold,
// and none leaves before the seats are taken: that forces some onto every SM. Each claims a seat
// on the SM where it finds itself, and those left standing go.

// How long blocks wait for each other before they conclude that the rest cannot start.
#define MESH_PATIENCE_NS 2000000000u
// Once in so many polls, a wait reads the park flag and whether the state is wanted.
#define MESH_POLLS_PER_PARK 64

enum { MESH_SEATING_OPEN, MESH_SEATING_FULL, MESH_SEATING_ABANDONED };

// The barrier counts arrivals and never resets, so a fast block cannot lap a slow one.
MESH_FN void mesh_sync(mesh_context *m) {
    __syncthreads();
    m->arrivals += m->blocks;
    if (threadIdx.x == 0 && m->blocks > 1) {
        mesh_fence_on_device();
        atomicAdd(m->barrier, 1u);
        while ((int32_t)(mesh_poll_on_device(m->barrier) - m->arrivals) < 0) {}
        mesh_fence_on_device();
    }
    __syncthreads();
}

MESH_FN void mesh_sync_block(void) { __syncthreads(); }

MESH_FN void mesh_add(int64_t *sum, int64_t term) {
    if (term != 0) atomicAdd((unsigned long long *)sum, (unsigned long long)term);
}

MESH_FN void mesh_add_atomically(uint64_t *sum, uint64_t term) { mesh_add((int64_t *)sum, (int64_t)term); }

MESH_FN bool mesh_watch(const mesh_job *job, uint32_t offset, uint32_t sequence) {
    for (uint32_t polls = 0;; polls++) {
        uint32_t park = 0, wanted = ~sequence;
        if (polls % MESH_POLLS_PER_PARK == 0) {
            park = MESH_PEEK(job, park);
            if (offset == MESH_REPLY_SEQUENCE) wanted = mesh_peek_wanted(job);
        }
        uint32_t seen = mesh_acquire(&MESH_FIELD(job, uint32_t, offset));
        if (park != 0 || seen == sequence) return park == 0;
        if (wanted == sequence && job->board->state_lags) return false;
    }
}

MESH_FN bool mesh_await(mesh_context *m, uint32_t sequence) {
    return mesh_watch(m->job, MESH_REPLY_SEQUENCE, sequence);
}

MESH_FN void mesh_await_start(mesh_context *m, uint32_t sequence) {
    mesh_watch(m->job, MESH_STARTED, sequence);
}

MESH_FN void mesh_idle(uint64_t waited_ns) {}

MESH_FN void mesh_before_look(mesh_context *m, uint32_t port) {}

// One thread of each block calls it. Either every seat is returned to some block, or none is.
MESH_FN uint32_t mesh_claim_seat(const mesh_seating *seating, mesh_control *control) {
    uint32_t sm = mesh_sm();
    uint32_t seat = MESH_NO_SEAT;
    if (sm < seating->sm_ids && seating->first_seat[sm] != MESH_NO_SEAT) {
        uint32_t place = atomicAdd(&seating->claims[sm], 1u);
        if (place < seating->seats_per_sm) seat = seating->first_seat[sm] + place;
    }
    if (seat != MESH_NO_SEAT && atomicAdd(seating->taken, 1u) + 1 == seating->seats) {
        uint32_t before = atomicCAS(seating->verdict, MESH_SEATING_OPEN, MESH_SEATING_FULL);
        if (before == MESH_SEATING_OPEN) mesh_release(&control->seated, true);
    }

    uint64_t start = mesh_nanoseconds();
    uint32_t verdict;
    while ((verdict = mesh_poll_on_device(seating->verdict)) == MESH_SEATING_OPEN) {
        if (mesh_nanoseconds() - start < MESH_PATIENCE_NS) continue;
        verdict = atomicCAS(seating->verdict, MESH_SEATING_OPEN, MESH_SEATING_ABANDONED);
        if (verdict == MESH_SEATING_OPEN) mesh_release(&control->ending, MESH_UNSEATED);
    }
    if (verdict != MESH_SEATING_FULL) return MESH_NO_SEAT;
    if (seat == MESH_NO_SEAT && atomicAdd(seating->taken, 1u) + 1 == gridDim.x) {
        mesh_release(&control->others_left, true);
    }
    return seat;
}

// A launch with no seats is a rehearsal, at which the driver sets up what this kernel needs. It
// also shows the runner that this loop says when it is seated, as the first release's does not.
MESH_KERNEL mesh_resident(mesh_job job, mesh_seating seating) {
    if (seating.seats == 0) {
        if (job.control && threadIdx.x == 0) mesh_release(&job.control->seated, true);
        return;
    }
    uint32_t *seat = &seating.seat_of_block[blockIdx.x];
    if (threadIdx.x == 0) *seat = mesh_claim_seat(&seating, job.control);
    __syncthreads();
    if (*seat == MESH_NO_SEAT) return;

    mesh_context m;
    m.block = *seat;
    m.blocks = seating.seats;
    m.thread = m.block * blockDim.x + threadIdx.x;
    m.threads = m.blocks * blockDim.x;
    m.bank = 0;
    m.banks = 1;
    m.barrier = seating.barrier;
    m.arrivals = 0;
    mesh_fill_context(&m, &job);
    mesh_reside(&m);
}

// Finds the SMs' ids, which can have gaps, by filling the device in the same way.
MESH_KERNEL mesh_census(uint32_t *sm_of_block, uint32_t *arrivals) {
    if (threadIdx.x == 0) {
        sm_of_block[blockIdx.x] = mesh_sm();
        atomicAdd(arrivals, 1u);
        uint64_t start = mesh_nanoseconds();
        while (mesh_poll_on_device(arrivals) < gridDim.x &&
               mesh_nanoseconds() - start < MESH_PATIENCE_NS) {}
    }
    __syncthreads();
}
