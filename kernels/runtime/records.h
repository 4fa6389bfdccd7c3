// Generated from xtask/src/records.rs by `cargo xtask ptx`. Do not edit.

#define MESH_MAX_PORTS 8u // Of one program.
#define MESH_PROGRAM_STATE 128u // Where a program's state begins, behind the loop's own.
#define MESH_VOTE_BYTES 24u // The part in a ballot.
#define MESH_BOARD_BYTES 512u // Room for the board. The first release gives it half.
#define MESH_NO_SEAT 4294967295u // In place of a seat, on an SM that is not wanted or is full.
#define MESH_MAX_DIMENSIONS 32u // Of an input.
#define MESH_ANY_OPERATION 254u // In place of a plan's operation.
#define MESH_GUARD_BYTES 16777216u // On either side of a buffer, in a build with guards.
#define MESH_RECORDING_UNIT 64u // Of a ring of events. A head takes one, and each span whole ones.
#define MESH_RECORDING_WRITTEN 0u // In that ring, the loop's cursor: a 32-bit count of units.
#define MESH_RECORDING_LOST 8u // The loop's 64-bit count of the steps that did not fit.
#define MESH_RECORDING_READ 128u // The agent's cursor.
#define MESH_RECORDING_EVENTS 256u // The first unit.

// Why the loop left.
enum {
    MESH_RUNNING,
    MESH_FINISHED,
    MESH_PARKED,
    MESH_FAILED, // A round failed.
    MESH_OVERRAN, // A part or a result was longer than planned.
    MESH_UNSEATED, // Its blocks did not all reach their SMs.
    MESH_SUPERSEDED, // The group runs another edition.
    MESH_ORPHANED, // It came to join a group of which nothing is left.
    MESH_RESUMING, // It has come back from an eviction to find nobody with a better state.
    MESH_RESHARING, // A pause, for the runner to bring a new share of the inputs.
    MESH_DIVERGED, // The members' states differ. The last result has the digest of each.
    MESH_SAVING, // A pause, for the runner to copy the state.
    MESH_COPYING, // A pause, for the runner to copy the field or share it out.
};

// What a recording holds.
enum {
    MESH_NO_EVENT,
    MESH_EVENT_GAP, // Its span fills the ring's end.
    MESH_EVENT_STATE, // The state, and any share of a field with its halos. The detail is the edition.
    MESH_EVENT_INIT, // mesh_init is called, on zeros. The detail is the edition.
    MESH_EVENT_CONTRIBUTE, // mesh_share is called if that is due, and then mesh_contribute.
    MESH_EVENT_LOOK, // A port's new records. The detail has its count and first, and the operation its index.
    MESH_EVENT_PART, // The detail is the digest of the latest mesh_contribute's part.
    MESH_EVENT_HALOS, // The rows above and below the next step's share.
    MESH_EVENT_APPLY, // mesh_apply is called, with the result and any lengths of an all-gather.
    MESH_EVENT_DIGEST, // The detail is the state's digest.
    MESH_EVENT_FIELD, // The detail is the digest of the next step's share.
};

// In host memory. Each word has one writer. An edition is a program's code with its settings.
typedef struct mesh_control {
    uint32_t park; // The runner's, from here on. Leave at the next mailbox wait.
    uint32_t may_found; // Start from mesh_init if nobody hands over a state.
    uint32_t ballots_wanted;
    uint32_t outputs_wanted;
    uint32_t may_resume; // The request whose reply may resume the group from our state.
    uint32_t _unused;
    uint64_t offer; // The edition that this member could go over to, or 0.
    uint32_t ending; // The loop's, from here on. Why it left.
    uint32_t closing; // The last output is about to overwrite any earlier one.
    uint32_t ballots_held;
    uint32_t outputs_made;
    uint64_t edition; // The group's.
    uint64_t steps;
    uint64_t output_steps;
    uint64_t round; // Of the latest reply.
    uint64_t participants; // Of the latest reply.
    uint64_t _reserved; // The first release's runner keeps a flag of its own here.
    uint32_t seated; // On a GPU: every seat is taken.
    uint32_t others_left; // On a GPU: the blocks that found no seat have gone.
    uint64_t taken; // After a pause: 1 more than the request whose reply has been acted on.
    const void *const *inputs; // The runner's, from here on. On a GPU: by index.
    uint64_t placed_over; // The sharers for which the shared inputs are in place.
    uint64_t shares_inputs;
    uint32_t checks; // Compare the states after every step.
    uint32_t saves; // The output that is wanted with its state.
    uint64_t saved; // What `taken` was when that state was copied.
    uint64_t output_after; // The fewest steps for the output that is wanted.
    uint64_t output_digest; // The loop's. Of the state behind the output.
    uint64_t shares_given_up; // It grows whenever the loop's share of the field becomes useless.
    uint8_t *even_field; // The runner's. The share's first row after an even count of steps.
    uint8_t *odd_field;
    uint64_t field_rows;
    uint64_t field_columns;
    uint64_t field_row_bytes;
    uint64_t field_halo; // In rows.
    uint64_t copy_after_ns; // From a launch until the next copy of the field.
    uint8_t *recording; // The ring for its events, if it is recorded.
    uint32_t recording_units; // A power of two.
    uint32_t replays;
    uint64_t field_sharers; // Those over which the field is shared out.
    uint8_t *above; // The mailboxes of the groups with its two neighbours, where it has them.
    uint8_t *below;
} mesh_control;
MESH_ASSERT(sizeof(mesh_control) == 272);

// A port.
typedef struct mesh_ring {
    uint8_t *memory;
    uint32_t stride;
    uint32_t slots;
    uint64_t is_out;
} mesh_ring;
MESH_ASSERT(sizeof(mesh_ring) == 24);

// Every length is a multiple of 8, and every buffer has room for a multiple of 16.
typedef struct mesh_job {
    const double *input;
    uint64_t rows;
    uint64_t columns;
    const void *constants;
    uint64_t operation;
    uint64_t live;
    uint64_t edition;
    void *state; // Copies of the mailbox's, which a GPU reaches slowly.
    void *part;
    void *result;
    uint64_t state_bytes;
    uint64_t part_bytes;
    uint64_t result_bytes;
    void *scratch;
    uint8_t *banks;
    uint64_t bank_bytes;
    struct mesh_board *board;
    double *output; // In host memory, from here on.
    mesh_control *control;
    uint8_t *mailbox;
    uint64_t ports;
    mesh_ring rings[MESH_MAX_PORTS];
} mesh_job;
MESH_ASSERT(sizeof(mesh_job) == 360);

// How a GPU's blocks find their SMs. The counters start as zeros.
typedef struct mesh_seating {
    const uint32_t *first_seat; // By SM id.
    uint32_t *claims; // By SM id.
    uint32_t *seat_of_block;
    uint32_t *taken; // Counts the seats taken, and then the blocks that left.
    uint32_t *verdict;
    uint32_t *barrier;
    uint32_t sm_ids;
    uint32_t seats_per_sm;
    uint32_t seats;
} mesh_seating;
MESH_ASSERT(sizeof(mesh_seating) == 64);

// The head of an event in a recording. Two spans of bytes follow it.
typedef struct mesh_event {
    uint32_t kind;
    uint32_t operation;
    uint64_t first_len;
    uint64_t second_len;
    uint64_t steps;
    uint64_t round;
    uint64_t sharers;
    uint64_t detail;
    uint64_t member;
} mesh_event;
MESH_ASSERT(sizeof(mesh_event) == 64);

// NVRTC has no offsetof.
#ifndef __CUDACC_RTC__
MESH_ASSERT(offsetof(mesh_control, park) == 0);
MESH_ASSERT(offsetof(mesh_control, may_found) == 4);
MESH_ASSERT(offsetof(mesh_control, ballots_wanted) == 8);
MESH_ASSERT(offsetof(mesh_control, outputs_wanted) == 12);
MESH_ASSERT(offsetof(mesh_control, may_resume) == 16);
MESH_ASSERT(offsetof(mesh_control, _unused) == 20);
MESH_ASSERT(offsetof(mesh_control, offer) == 24);
MESH_ASSERT(offsetof(mesh_control, ending) == 32);
MESH_ASSERT(offsetof(mesh_control, closing) == 36);
MESH_ASSERT(offsetof(mesh_control, ballots_held) == 40);
MESH_ASSERT(offsetof(mesh_control, outputs_made) == 44);
MESH_ASSERT(offsetof(mesh_control, edition) == 48);
MESH_ASSERT(offsetof(mesh_control, steps) == 56);
MESH_ASSERT(offsetof(mesh_control, output_steps) == 64);
MESH_ASSERT(offsetof(mesh_control, round) == 72);
MESH_ASSERT(offsetof(mesh_control, participants) == 80);
MESH_ASSERT(offsetof(mesh_control, _reserved) == 88);
MESH_ASSERT(offsetof(mesh_control, seated) == 96);
MESH_ASSERT(offsetof(mesh_control, others_left) == 100);
MESH_ASSERT(offsetof(mesh_control, taken) == 104);
MESH_ASSERT(offsetof(mesh_control, inputs) == 112);
MESH_ASSERT(offsetof(mesh_control, placed_over) == 120);
MESH_ASSERT(offsetof(mesh_control, shares_inputs) == 128);
MESH_ASSERT(offsetof(mesh_control, checks) == 136);
MESH_ASSERT(offsetof(mesh_control, saves) == 140);
MESH_ASSERT(offsetof(mesh_control, saved) == 144);
MESH_ASSERT(offsetof(mesh_control, output_after) == 152);
MESH_ASSERT(offsetof(mesh_control, output_digest) == 160);
MESH_ASSERT(offsetof(mesh_control, shares_given_up) == 168);
MESH_ASSERT(offsetof(mesh_control, even_field) == 176);
MESH_ASSERT(offsetof(mesh_control, odd_field) == 184);
MESH_ASSERT(offsetof(mesh_control, field_rows) == 192);
MESH_ASSERT(offsetof(mesh_control, field_columns) == 200);
MESH_ASSERT(offsetof(mesh_control, field_row_bytes) == 208);
MESH_ASSERT(offsetof(mesh_control, field_halo) == 216);
MESH_ASSERT(offsetof(mesh_control, copy_after_ns) == 224);
MESH_ASSERT(offsetof(mesh_control, recording) == 232);
MESH_ASSERT(offsetof(mesh_control, recording_units) == 240);
MESH_ASSERT(offsetof(mesh_control, replays) == 244);
MESH_ASSERT(offsetof(mesh_control, field_sharers) == 248);
MESH_ASSERT(offsetof(mesh_control, above) == 256);
MESH_ASSERT(offsetof(mesh_control, below) == 264);
MESH_ASSERT(offsetof(mesh_ring, memory) == 0);
MESH_ASSERT(offsetof(mesh_ring, stride) == 8);
MESH_ASSERT(offsetof(mesh_ring, slots) == 12);
MESH_ASSERT(offsetof(mesh_ring, is_out) == 16);
MESH_ASSERT(offsetof(mesh_job, input) == 0);
MESH_ASSERT(offsetof(mesh_job, rows) == 8);
MESH_ASSERT(offsetof(mesh_job, columns) == 16);
MESH_ASSERT(offsetof(mesh_job, constants) == 24);
MESH_ASSERT(offsetof(mesh_job, operation) == 32);
MESH_ASSERT(offsetof(mesh_job, live) == 40);
MESH_ASSERT(offsetof(mesh_job, edition) == 48);
MESH_ASSERT(offsetof(mesh_job, state) == 56);
MESH_ASSERT(offsetof(mesh_job, part) == 64);
MESH_ASSERT(offsetof(mesh_job, result) == 72);
MESH_ASSERT(offsetof(mesh_job, state_bytes) == 80);
MESH_ASSERT(offsetof(mesh_job, part_bytes) == 88);
MESH_ASSERT(offsetof(mesh_job, result_bytes) == 96);
MESH_ASSERT(offsetof(mesh_job, scratch) == 104);
MESH_ASSERT(offsetof(mesh_job, banks) == 112);
MESH_ASSERT(offsetof(mesh_job, bank_bytes) == 120);
MESH_ASSERT(offsetof(mesh_job, board) == 128);
MESH_ASSERT(offsetof(mesh_job, output) == 136);
MESH_ASSERT(offsetof(mesh_job, control) == 144);
MESH_ASSERT(offsetof(mesh_job, mailbox) == 152);
MESH_ASSERT(offsetof(mesh_job, ports) == 160);
MESH_ASSERT(offsetof(mesh_job, rings) == 168);
MESH_ASSERT(offsetof(mesh_seating, first_seat) == 0);
MESH_ASSERT(offsetof(mesh_seating, claims) == 8);
MESH_ASSERT(offsetof(mesh_seating, seat_of_block) == 16);
MESH_ASSERT(offsetof(mesh_seating, taken) == 24);
MESH_ASSERT(offsetof(mesh_seating, verdict) == 32);
MESH_ASSERT(offsetof(mesh_seating, barrier) == 40);
MESH_ASSERT(offsetof(mesh_seating, sm_ids) == 48);
MESH_ASSERT(offsetof(mesh_seating, seats_per_sm) == 52);
MESH_ASSERT(offsetof(mesh_seating, seats) == 56);
MESH_ASSERT(offsetof(mesh_event, kind) == 0);
MESH_ASSERT(offsetof(mesh_event, operation) == 4);
MESH_ASSERT(offsetof(mesh_event, first_len) == 8);
MESH_ASSERT(offsetof(mesh_event, second_len) == 16);
MESH_ASSERT(offsetof(mesh_event, steps) == 24);
MESH_ASSERT(offsetof(mesh_event, round) == 32);
MESH_ASSERT(offsetof(mesh_event, sharers) == 40);
MESH_ASSERT(offsetof(mesh_event, detail) == 48);
MESH_ASSERT(offsetof(mesh_event, member) == 56);
#endif
