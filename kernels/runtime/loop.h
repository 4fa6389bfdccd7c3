// The resident loop, the same on both backends. Every thread runs it and takes the same branches.
//
// It is launched with a request open, and all that it needs to go on is in the mailbox or the job's
// memory. So a parked loop can be launched again.
//
// For what only its runner can do, it pauses: it exits between a reply and the next request, with its
// state in the mailbox, and is launched again.
//
// A small state goes into the mailbox with every request. A large one goes only when the daemon asks
// for it, or another edition's loop is to take this one's place.
//
// A member that wants a ballot publishes the wrong operation. Everyone gets that round's error
// alike, and votes in the next, so the other rounds carry nothing for it.
//
// The states are compared after the last step, and with `--check` after each. The minimum of a digest
// and of its complement shows whether all have the same. If not, they gather the digests, and end.
//
// A step has three barriers: after the reply, after mesh_apply and after mesh_contribute. Block 0
// copies what is small on its way to or from one. What is large takes all threads, and another.

#include "copy.h"
#include "desk.h"
#include "digest.h"
#include "share.h"

#include "field.h"
#include "recorder.h"

// The maximum of the votes shows whether all make the same offer.
typedef struct {
    int64_t offer, negated_offer, called;
} mesh_vote;
MESH_ASSERT(sizeof(mesh_vote) == MESH_VOTE_BYTES);

// In `called`. Beside a loop of the first release, which has no field, any call is for a change.
enum { MESH_CALLED_FOR_COPY = 1, MESH_CALLED_FOR_CHANGE };

MESH_FN int64_t *mesh_bank(const mesh_context *m, uint32_t bank) {
    return (int64_t *)(m->job->banks + bank * m->job->bank_bytes);
}

// What a shorter state of an earlier edition lacks reads as zeros.
MESH_UNGUARDED MESH_FN void mesh_load_state(mesh_context *m, const uint8_t *from, uint64_t bytes) {
    MESH_FOR(m, word, m->job->state_bytes / 8) {
        ((mesh_word *)m->job->state)[word] = word < bytes / 8 ? ((const mesh_word *)from)[word] : 0;
    }
    mesh_sync(m);
}

MESH_FN void mesh_count_votes(mesh_context *m, mesh_progress *progress, const mesh_request *request,
                              const mesh_vote *votes) {
    const mesh_job *job = m->job;
    // A copy may be called at any time, also while an agent has yet to accept what its runner offers.
    bool may_change = !MESH_HAS_FIELD || votes->called == MESH_CALLED_FOR_CHANGE;
    if (may_change && votes->offer != 0 && votes->offer == -votes->negated_offer) progress->edition = votes->offer;
    progress->discord = !votes->called && job->board->participants == progress->ballot;
    progress->ballot = 0;
    if (MESH_HAS_FIELD && votes->called == MESH_CALLED_FOR_COPY) progress->purpose = MESH_FOR_COPY;
    if (m->thread == 0 && request->has_ballot) {
        MESH_WORD(job, edition) = progress->edition;
        mesh_release(&job->control->ballots_held, request->ballot);
    }
}

// The operation with which a member calls for a ballot. Where any other may be a step's, it is one
// that says nothing: the minimum of no elements.
MESH_FN uint32_t mesh_call(const mesh_job *job) {
    if (MESH_HAS_FIELD || job->operation == MESH_ANY_OPERATION) return MESH_ALL_REDUCE(MESH_MIN, MESH_BF16);
    return job->operation == MESH_BARRIER ? MESH_ALL_GATHER : MESH_BARRIER;
}

MESH_FN uint64_t mesh_part_length(const mesh_context *m, uint32_t member) {
    return m->sharers >> member & 1 ? MESH_FIELD(m->job, volatile uint32_t, MESH_LENGTHS + 4 * member) : 0;
}

// A built-in loop of the first release ends with a barrier instead. That shows as a mismatch for which
// nobody has called, after which the others use a barrier too. They must not where a step could be one.
MESH_FN bool mesh_compares(const mesh_job *job, const mesh_progress *progress) {
    bool yields = progress->discord && job->operation != MESH_BARRIER && job->operation != MESH_ANY_OPERATION;
    return progress->purpose == MESH_FOR_COMPARISON || (progress->done && !yields);
}

MESH_FN void mesh_offer_digest(mesh_context *m, const mesh_progress *progress, mesh_request *request,
                               mesh_word *part) {
    uint64_t digest = mesh_digest(m, m->job->state, m->job->state_bytes) + progress->done;
    if (m->thread == 0) part[0] = digest, part[1] = ~digest;
    bool gathers = progress->purpose == MESH_FOR_DIGESTS;
    request->operation = gathers ? MESH_ALL_GATHER : MESH_ALL_REDUCE(MESH_MIN, MESH_I64);
    request->len = gathers ? 8 : 16;
}

// Acts on a result that has every share. Returns MESH_RUNNING, or why the loop must end.
MESH_FN uint32_t mesh_take_result(mesh_context *m, mesh_progress *progress, const uint8_t *result) {
    const mesh_job *job = m->job;
    mesh_board *board = job->board;
    uint64_t len = board->len;
    m->operation = board->operation;
    progress->sharers = board->participants;
    if (m->sharers != progress->sharers) mesh_place_share(m, progress->sharers);
    if (MESH_HAS_FIELD && board->has_halos) {
        mesh_place_field(m);
        mesh_take_halos(m);
        mesh_record_halos(m);
    } else if (MESH_HAS_FIELD && m->thread == 0) {
        // A neighbour has died since it published its part. The state goes on with the others'.
        mesh_give_up_share(job);
    }
    if (len > job->result_bytes) return MESH_OVERRAN;
    if (len > MESH_SMALL_BYTES) {
        mesh_copy(m, job->result, result, len);
        mesh_sync(m);
    }
    mesh_record_result(m, len);
    if (mesh_apply(m, job->state, job->result, len)) *(volatile uint32_t *)&board->unfinished = true;
    mesh_sync(m);
    mesh_record_end_of_step(m);
    progress->steps++;
    progress->done = !board->unfinished;
    progress->discord = false;
    progress->purpose = board->checks ? MESH_FOR_COMPARISON : MESH_FOR_STEP;
    if (MESH_HAS_FIELD && progress->done) progress->purpose = MESH_FOR_COPY;
    return MESH_RUNNING;
}

// Acts on a round that has ended. Returns MESH_RUNNING, or why the loop must end.
MESH_FN uint32_t mesh_take_round(mesh_context *m, mesh_progress *progress,
                                 const mesh_request *request, const uint8_t *result) {
    const mesh_job *job = m->job;
    mesh_board *board = job->board;
    const mesh_word *least = (const mesh_word *)result;
    uint32_t kind = board->kind;
    bool has_run = kind == MESH_KIND_RESULT || kind == MESH_KIND_MISMATCH || kind == MESH_KIND_ROOT_LOST ||
                   kind == MESH_KIND_EMPTY;
    // The last round may lack members that have finished and left. Their agents still hold the last copy.
    bool is_last = progress->done && !progress->ballot && kind == MESH_KIND_RESULT && board->len == 16;
    if (progress->purpose == MESH_FOR_DIGESTS) {
        return MESH_DIVERGED;
    } else if (MESH_HAS_FIELD && has_run && !is_last && board->participants != progress->sharers) {
        progress->purpose = MESH_FOR_COPY;
    } else if (kind == MESH_KIND_MISMATCH && !progress->discord && !progress->ballot) {
        progress->ballot = board->participants;
    } else if (kind == MESH_KIND_EMPTY || (kind == MESH_KIND_ROOT_LOST && job->live)) {
        // Lateness has left nothing to apply.
    } else if (kind != MESH_KIND_RESULT) {
        return MESH_FAILED;
    } else if (progress->ballot) {
        mesh_count_votes(m, progress, request, (const mesh_vote *)result);
    } else if ((MESH_HAS_FIELD || !progress->done) && board->operation == mesh_call(job) && board->len == 0) {
        // All who were in time have called at once.
        progress->ballot = board->participants;
    } else if (mesh_compares(job, progress) && board->len == 16 && least[0] != ~least[1]) {
        progress->purpose = MESH_FOR_DIGESTS;
    } else if (progress->done) {
        mesh_output(m, job->state, job->output);
        mesh_sync(m);
        if (m->thread == 0) mesh_settle_ports(job, true);
        return MESH_FINISHED;
    } else if (progress->purpose == MESH_FOR_COMPARISON) {
        progress->purpose = MESH_FOR_STEP;
    } else if (board->participants != progress->sharers && !job->live) {
        // A share is missing, or a newcomer has none: share out again, and repeat the step.
        progress->sharers = board->participants;
    } else {
        return mesh_take_result(m, progress, result);
    }
    return MESH_RUNNING;
}

MESH_FN void mesh_offer_vote(mesh_context *m, mesh_request *request, mesh_vote *vote, bool wants_copy) {
    mesh_control *control = m->job->control;
    request->operation = MESH_ALL_REDUCE(MESH_MAX, MESH_I64);
    request->len = sizeof(mesh_vote);
    if (m->thread != 0) return;
    request->ballot = mesh_acquire(&control->ballots_wanted);
    request->has_ballot = true;
    int64_t offer = MESH_WORD(m->job, offer);
    vote->offer = offer;
    vote->negated_offer = -offer;
    vote->called = request->ballot != control->ballots_held ? MESH_CALLED_FOR_CHANGE : wants_copy;
}

// The round that follows makes it stable.
MESH_FN void mesh_make_output(mesh_context *m, mesh_request *request) {
    const mesh_job *job = m->job;
    uint64_t digest = mesh_digest(m, job->state, job->state_bytes);
    if (m->thread == 0) {
        request->output = mesh_acquire(&job->control->outputs_wanted);
        request->has_output = true;
        MESH_WORD(job, output_steps) = m->steps;
        MESH_WORD(job, output_digest) = digest | 1;
    }
    mesh_output(m, job->state, job->output);
    mesh_sync(m);
}

// Returns MESH_RUNNING, or why the loop must end.
MESH_FN uint32_t mesh_offer_step(mesh_context *m, mesh_request *request) {
    const mesh_job *job = m->job;
    m->operation = request->operation;
    request->len = mesh_contribute(m, job->state, job->part);
    if (request->len > job->part_bytes) return MESH_OVERRAN;
    m->part_len = m->is_recorded ? (uint32_t)request->len : 0;
    if (job->operation == MESH_ANY_OPERATION) request->operation = m->operation;
    request->is_in_place = false;
    if (MESH_HAS_FIELD) {
        mesh_record_digest(m, MESH_EVENT_FIELD, m->field.next, m->field.share_rows * m->field.row_bytes);
        mesh_offer_halos(m);
    }
    return MESH_RUNNING;
}

// Chooses the next round's operation, and makes the part. Returns MESH_RUNNING, or why the loop must
// end or pause.
MESH_FN uint32_t mesh_prepare(mesh_context *m, const mesh_progress *progress, mesh_request *request,
                              uint8_t *part) {
    const mesh_job *job = m->job;
    const mesh_board *board = job->board;
    request->operation = job->operation == MESH_ANY_OPERATION ? MESH_BARRIER : (uint32_t)job->operation;
    // If the round has gone on without us, the request only fetches its result.
    if (board->behind && !progress->done) return MESH_RUNNING;
    if (MESH_HAS_FIELD && progress->purpose == MESH_FOR_COPY) return MESH_COPYING;
    if (board->is_early) {
        if (m->thread == 0) mesh_await_start(m, request->sequence - 1);
        mesh_sync(m);
    }
    bool owes_output = board->wants_output && progress->steps >= board->output_after;
    bool lacks_field = MESH_HAS_FIELD && !board->has_field;
    request->may_be_step = !progress->ballot && !progress->done && progress->purpose == MESH_FOR_STEP;
    if (progress->ballot) {
        mesh_offer_vote(m, request, (mesh_vote *)part, lacks_field || (MESH_HAS_FIELD && board->has_called));
    } else if (lacks_field && progress->purpose != MESH_FOR_DIGESTS) {
        request->operation = mesh_call(job);
    } else if (progress->done || progress->purpose != MESH_FOR_STEP) {
        // After the last step, this round makes it stable, and so the state fit for output.
        if (m->thread == 0 && progress->done) mesh_release(&job->control->closing, true);
        request->operation = MESH_BARRIER;
        if (mesh_compares(job, progress) || progress->purpose == MESH_FOR_DIGESTS) {
            mesh_offer_digest(m, progress, request, (mesh_word *)part);
        }
    } else if (board->wants_ballot || (MESH_HAS_FIELD && (board->wants_copy || owes_output))) {
        request->operation = mesh_call(job);
    } else if (mesh_lacks_inputs(m, progress->sharers)) {
        return MESH_RESHARING;
    } else if (owes_output && board->wants_save) {
        return MESH_SAVING;
    } else {
        if (m->sharers != progress->sharers) mesh_place_share(m, progress->sharers);
        if (MESH_HAS_FIELD) mesh_place_field(m);
        mesh_record_state(m);
        mesh_record_call(m, MESH_EVENT_CONTRIBUTE, 0);
        mesh_take_share(m);
        if (!MESH_HAS_FIELD && owes_output) mesh_make_output(m, request);
        return mesh_offer_step(m, request);
    }
    return MESH_RUNNING;
}

// Copies `len` bytes of the part into the mailbox, and `state_bytes` of the state. Thread 0 may then
// make the request.
MESH_FN void mesh_send(mesh_context *m, uint8_t *part, uint64_t len, uint8_t *state,
                       uint64_t state_bytes) {
    const mesh_job *job = m->job;
    mesh_sync(m);
    if (len > MESH_SMALL_BYTES || state_bytes > MESH_SMALL_BYTES) {
        mesh_copy(m, part, job->part, len);
        mesh_copy(m, state, job->state, state_bytes);
        mesh_sync(m);
    } else if (m->block == 0) {
        mesh_copy_small(m, part, job->part, len);
        mesh_copy_small(m, state, job->state, state_bytes);
        mesh_sync_block();
    }
}

// Brings a state that lags in the mailbox up to date.
MESH_FN void mesh_give_state(mesh_context *m, uint8_t *state) {
    mesh_copy(m, state, m->job->state, m->job->state_bytes);
    mesh_sync(m);
    if (m->thread == 0) mesh_set_state_lags(m->job, false);
}

// Leaves all that the runner and the next launch need, after the reply to request `sequence`.
MESH_FN void mesh_pause(mesh_context *m, const mesh_progress *progress, uint8_t *replica,
                        uint32_t sequence) {
    mesh_give_state(m, replica + MESH_PROGRAM_STATE);
    if (m->thread != 0) return;
    *(mesh_progress *)replica = *progress;
    MESH_WORD(m->job, taken) = (uint64_t)sequence + 1;
}

// Copies a small result out of the mailbox, once thread 0 has heard of it.
MESH_FN void mesh_receive(mesh_context *m, const uint8_t *result) {
    const mesh_job *job = m->job;
    if (m->block == 0) {
        mesh_sync_block();
        uint32_t kind = job->board->kind;
        uint64_t len = job->board->len;
        if (kind == MESH_KIND_RESULT && len <= MESH_SMALL_BYTES && len <= job->result_bytes) {
            mesh_copy_small(m, job->result, result, len);
        }
    }
    mesh_sync(m);
}

// Returns why it ended.
MESH_FN uint32_t mesh_take_part(mesh_context *m) {
    const mesh_job *job = m->job;
    mesh_board *board = job->board;
    uint8_t *part = mesh_region(job->mailbox, MESH_HEADER_PART_OFFSET);
    uint8_t *result = mesh_region(job->mailbox, MESH_HEADER_RESULT_OFFSET);
    uint8_t *replica = mesh_region(job->mailbox, MESH_HEADER_STATE_OFFSET);
    mesh_request request = {0};
    request.sequence = MESH_FIELD(job, uint32_t, MESH_REQUEST_SEQUENCE);
    mesh_progress progress = {0};
    bool keeps_state =
        job->state_bytes > MESH_SMALL_BYTES && MESH_FIELD(job, uint32_t, MESH_ASKS_FOR_STATE);
    mesh_place_share(m, board->shared_over);

    for (bool is_relaunch = true;; is_relaunch = false) {
        uint32_t kind;
        do {
            if (m->thread == 0) mesh_hear(m, &request, (const mesh_progress *)replica, is_relaunch);
            if (MESH_HAS_FIELD && m->thread == 0) mesh_watch_field(m);
            mesh_receive(m, result);
            kind = board->kind;
            if (kind == MESH_GIVE_STATE) mesh_give_state(m, replica + MESH_PROGRAM_STATE);
        } while (kind == MESH_GIVE_STATE);
        if (kind == MESH_NO_REPLY) return MESH_PARKED;
        if (is_relaunch || kind == MESH_KIND_HANDED_OVER) {
            progress = board->progress;
            if (!board->state_lags) mesh_load_state(m, replica + MESH_PROGRAM_STATE, progress.state_bytes);
        }
        m->steps = progress.steps;
        m->round = board->round;

        bool is_entry = mesh_is_entry(kind);
        if (is_entry) m->is_recorded = false;
        // A field that has gone back to its start needs the first state too.
        bool begins = MESH_HAS_FIELD && board->is_taken && progress.steps == 0;
        if (board->is_taken) {
            // It goes on after a pause.
        } else if (!is_entry && kind != MESH_KIND_EVICTED) {
            uint32_t ending = mesh_take_round(m, &progress, &request, result);
            if (ending != MESH_RUNNING) return ending;
        } else if (is_entry && progress.edition == 0) {
            if (!job->control->may_found) return MESH_ORPHANED;
            // Nobody shares the input until a first result has told everyone alike who is there.
            progress.edition = job->edition;
            begins = !MESH_HAS_FIELD;
        } else if (kind == MESH_KIND_ENTERED && job->control->may_resume != request.sequence) {
            return MESH_RESUMING;
        }
        if (begins) {
            if (MESH_HAS_FIELD) mesh_load_state(m, replica, 0);
            if (!MESH_HAS_FIELD) mesh_record_start(m);
            mesh_init(m, job->state);
            mesh_sync(m);
            mesh_record_digest(m, MESH_EVENT_DIGEST, job->state, job->state_bytes);
            // Not for a field, which comes here after pauses that the others do not make.
            if (board->checks && !MESH_HAS_FIELD) progress.purpose = MESH_FOR_COMPARISON;
        }
#if MESH_CPU
        // Any thread may crash in the next step before thread 0 has come here.
        if (MESH_WORD(job, steps) != progress.steps) MESH_WORD(job, steps) = progress.steps;
#endif
        if (m->thread == 0) {
            MESH_WORD(job, steps) = progress.steps;
            if (progress.edition != 0) MESH_WORD(job, edition) = progress.edition;
        }
        if (progress.edition != 0 && progress.edition != job->edition) {
            if (board->state_lags) mesh_give_state(m, replica + MESH_PROGRAM_STATE);
            return MESH_SUPERSEDED;
        }

        m->steps = progress.steps;
        m->round += !is_entry;
        progress.state_bytes = job->state_bytes;
        request.sequence++;
        request.operation = MESH_ENTER;
        request.has_ballot = request.has_output = request.may_be_step = false;
        request.is_in_place = true;
        request.len = 0;
        uint32_t ending = kind == MESH_KIND_EVICTED ? MESH_RUNNING : mesh_prepare(m, &progress, &request, part);
        if (ending != MESH_RUNNING) {
            mesh_pause(m, &progress, replica, request.sequence - 1);
            if (m->thread == 0 && ending == MESH_RESHARING) board->has_share = false;
            return ending;
        }
        mesh_send(m, part, request.is_in_place ? 0 : request.len, replica + MESH_PROGRAM_STATE,
                  keeps_state ? 0 : job->state_bytes);
        if (m->thread == 0) {
            if (keeps_state && !board->state_lags) mesh_set_state_lags(job, true);
            *(mesh_progress *)replica = progress;
            if (MESH_HAS_FIELD) board->has_called = request.operation == mesh_call(job) && request.len == 0;
            if (MESH_HAS_FIELD && request.may_be_step) mesh_ask_neighbours(m, board->has_called ? 0 : mesh_halo_bytes(m));
            mesh_ask(job, &request);
        }
    }
}

// All but the thread's place, which is the backend's to fill in.
MESH_FN void mesh_fill_context(mesh_context *m, const mesh_job *job) {
    m->job = job;
    m->is_recorded = m->has_gap = false;
    m->part_len = 0;
    m->input = job->input;
    m->rows = job->rows;
    m->columns = job->columns;
    m->constants = job->constants;
    m->scratch = job->scratch;
    m->member = MESH_FIELD(job, uint32_t, MESH_HEADER_MEMBER);
    if (MESH_HAS_FIELD) mesh_find_field(m, job->control);
}

MESH_FN void mesh_reside(mesh_context *m) {
    uint32_t ending = mesh_take_part(m);
    if (m->thread == 0) mesh_release(&m->job->control->ending, ending);
}
