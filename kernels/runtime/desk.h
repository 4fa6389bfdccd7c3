// Thread 0's dealings with host memory: the mailbox, and the runner's control words.

// What these need of a backend. mesh_await waits for the reply to a request, and returns false if
// the park flag is raised first, or the state is wanted. mesh_await_start waits for that reply's
// start, or for the flag.
MESH_FN bool mesh_await(mesh_context *m, uint32_t sequence);
MESH_FN void mesh_await_start(mesh_context *m, uint32_t sequence);
// One pause in a wait that has lasted so long.
MESH_FN void mesh_idle(uint64_t waited_ns);
// In a replay, it makes the port as it was at this look.
MESH_FN void mesh_before_look(mesh_context *m, uint32_t port);
// A barrier among the MESH_BLOCK_THREADS threads of this block.
MESH_FN void mesh_sync_block(void);
MESH_FN uint32_t mesh_acquire(const uint32_t *word);
MESH_FN void mesh_release(uint32_t *word, uint32_t value);
// Unlike mesh_add, on a sum that all threads share.
MESH_FN void mesh_add_atomically(uint64_t *sum, uint64_t term);

#define MESH_FIELD(job, type, offset) (*(type *)((job)->mailbox + (offset)))
#define MESH_WORD(job, name) (*(volatile uint64_t *)&(job)->control->name)
// It orders nothing, so a GPU has several of these under way at once.
#define MESH_PEEK(job, name) (*(volatile uint32_t *)&(job)->control->name)

#include "port.h"

// In place of a reply's kind.
#define MESH_NO_REPLY 0xffffffffu
#define MESH_GIVE_STATE 0xfffffffeu

MESH_FN bool mesh_is_entry(uint32_t kind) {
    return kind == MESH_KIND_ENTERED || kind == MESH_KIND_HANDED_OVER;
}

// The region of a mailbox whose offset is in the given field of its header.
MESH_FN uint8_t *mesh_region(uint8_t *mailbox, uint64_t field) { return mailbox + *(uint64_t *)(mailbox + field); }

MESH_FN void mesh_set_state_lags(const mesh_job *job, bool lags) {
    job->board->state_lags = lags;
    mesh_release(&MESH_FIELD(job, uint32_t, MESH_STATE_LAGS), lags);
}

// The latest request during which the daemon has asked for the state.
MESH_FN uint32_t mesh_peek_wanted(const mesh_job *job) {
    return MESH_FIELD(job, volatile uint32_t, MESH_STATE_WANTED);
}

// The request that is open.
typedef struct {
    uint32_t sequence, operation;
    // The wishes that its round fulfils, where it does: a ballot, and an output that it makes stable.
    bool has_ballot, has_output;
    uint32_t ballot, output;
    // Its part is the runtime's, and is made straight in the mailbox.
    bool is_in_place;
    uint64_t len;
    bool may_be_step;
} mesh_request;

// Makes a request whose part is in the mailbox already.
MESH_FN void mesh_ask(const mesh_job *job, const mesh_request *request) {
    MESH_FIELD(job, uint32_t, MESH_REQUEST_OPERATION) = request->operation;
    MESH_FIELD(job, uint32_t, MESH_REQUEST_LEN) = (uint32_t)request->len;
    // On a GPU this covers the other threads' writes too, because a barrier came between.
    mesh_release(&MESH_FIELD(job, uint32_t, MESH_REQUEST_SEQUENCE), request->sequence);
}

// Waits for the reply, and posts it on the board with the runner's wishes.
MESH_FN void mesh_hear(mesh_context *m, const mesh_request *request, const mesh_progress *replica,
                       bool is_relaunch) {
    const mesh_job *job = m->job;
    mesh_board *board = job->board;
    mesh_control *control = job->control;
    if (!mesh_await(m, request->sequence)) {
        bool is_wanted = board->state_lags && mesh_peek_wanted(job) == request->sequence;
        board->kind = is_wanted ? MESH_GIVE_STATE : MESH_NO_REPLY;
        return;
    }
    // All reads come before any write, so that a GPU waits for host memory once.
    uint32_t ballots_wanted = MESH_PEEK(job, ballots_wanted), ballots_held = MESH_PEEK(job, ballots_held);
    uint32_t outputs_wanted = MESH_PEEK(job, outputs_wanted), outputs_made = MESH_PEEK(job, outputs_made);
    uint32_t kind = MESH_FIELD(job, uint32_t, MESH_REPLY_KIND);
    uint64_t round = MESH_FIELD(job, uint64_t, MESH_REPLY_ROUND);
    uint64_t participants = MESH_FIELD(job, uint64_t, MESH_REPLY_PARTICIPANTS);
    uint64_t len = MESH_FIELD(job, uint64_t, MESH_REPLY_LEN);
    uint64_t start_ns = MESH_FIELD(job, uint64_t, MESH_REPLY_START_NS);
    uint32_t operation = MESH_FIELD(job, uint32_t, MESH_REPLY_OPERATION);
    uint32_t behind = MESH_FIELD(job, uint32_t, MESH_REPLY_BEHIND);

    board->kind = kind;
    board->participants = participants;
    board->len = len;
    board->round = round;
    board->operation = operation;
    board->behind = behind;
    board->is_early = start_ns != 0;
    board->wants_ballot = ballots_wanted != ballots_held;
    board->wants_output = outputs_wanted != outputs_made;
    board->unfinished = false;
    board->is_taken = is_relaunch && MESH_WORD(job, taken) == (uint64_t)request->sequence + 1;
    if (is_relaunch) {
        board->inputs = control->inputs, board->checks = control->checks;
        board->recording = control->recording;
    }
    if (board->wants_output) {
        board->wants_save = mesh_acquire(&control->outputs_wanted) == MESH_PEEK(job, saves) &&
                            MESH_WORD(job, saved) != (uint64_t)request->sequence + 1;
        board->output_after = MESH_WORD(job, output_after);
    }
    if (is_relaunch || kind == MESH_KIND_HANDED_OVER) board->progress = *replica;
    if (kind == MESH_KIND_HANDED_OVER) mesh_set_state_lags(job, false);
    if (!board->is_taken) mesh_settle_ports(job, !mesh_is_entry(kind) && kind != MESH_KIND_EVICTED);
    if (kind == MESH_KIND_EVICTED) return;

    MESH_WORD(job, round) = round;
    MESH_WORD(job, participants) = participants;
    if (request->has_output) {
        mesh_release(&control->outputs_made, request->output);
        board->wants_output = false;
    }
    if (request->has_ballot) board->wants_ballot = false;
}
