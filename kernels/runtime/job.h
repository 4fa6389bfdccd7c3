// What the worker process hands to the loop. meshd-uring/src/resident/ mirrors it.
//
// A built program holds the loop of its day, so these records grow only at the end.

enum {
    MESH_RUNNING,
    MESH_FINISHED,
    MESH_PARKED,
    MESH_FAILED,
    MESH_OVERRAN,
    MESH_UNSEATED,
    MESH_SUPERSEDED, // the group runs another edition
    MESH_ORPHANED,   // it came to join a group of which nothing is left
    MESH_RESUMING,   // it has come back from an eviction to find nobody with a better state
};

// In host memory. Each word has one writer. An edition is a program's code with its settings.
typedef struct {
    // The worker's.
    uint32_t park;      // leave at the next mailbox wait
    uint32_t may_found; // start from mesh_init if nobody hands over a state
    uint32_t ballots_wanted, outputs_wanted;
    uint32_t may_resume, unused; // the request whose reply may resume the group from our state
    uint64_t offer; // the edition that this member could go over to, or 0

    // The loop's.
    uint32_t ending;  // why it left
    uint32_t closing; // the last output is about to overwrite any earlier one
    uint32_t ballots_held, outputs_made;
    uint64_t edition; // the group's
    uint64_t steps, output_steps;
    uint64_t round, participants; // of the latest reply
} mesh_control;

// The runtime's part of the replicated state. The program's follows at MESH_PROGRAM_STATE.
typedef struct {
    uint64_t edition; // 0 until there is a state
    uint64_t state_bytes;
    uint64_t sharers; // the members that the input is shared out over
    uint64_t steps;
    uint64_t done;
    uint64_t ballot;  // if the next round is one: the participants when it was called
    uint64_t discord; // nobody had called the last ballot, so the parts really differed
} mesh_progress;

#define MESH_PROGRAM_STATE 128

// How one member's threads tell each other things. It starts as zeros, outlasts a park, and fits
// in 256 bytes.
typedef struct {
    uint64_t kind, participants, len, round; // of the latest reply
    uint32_t operation, behind, is_early;
    mesh_progress progress;           // where the state has to be read from the mailbox
    uint64_t has_share, shared_over;
    uint32_t wants_ballot, wants_output;
    uint32_t unfinished; // a thread wants another step
    uint32_t first_record, records; // of the latest look at a port
} mesh_board;

#define MESH_MAX_PORTS 8

typedef struct {
    uint8_t *memory;
    uint32_t stride, slots;
    uint64_t is_out;
} mesh_ring;

// Every pointer is one that the threads can follow, and every length is a multiple of 8.
typedef struct mesh_job {
    const double *input;
    uint64_t rows, columns;
    const void *constants;
    uint64_t operation, live;
    uint64_t edition;

    // Programs work on these copies of the mailbox's regions: a GPU reaches host memory slowly,
    // and without atomics.
    void *state, *part, *result;
    uint64_t state_bytes, part_bytes, result_bytes;

    void *scratch;
    uint8_t *banks;
    uint64_t bank_bytes;
    mesh_board *board;

    // In host memory.
    double *output;
    mesh_control *control;
    uint8_t *mailbox;
    uint64_t ports;
    mesh_ring rings[MESH_MAX_PORTS];
} mesh_job;
