// What the loop works on. records.h has all that it shares with its runner.

// What the next round is for, unless it is a ballot.
enum {
    MESH_FOR_STEP,
    MESH_FOR_COMPARISON,
    MESH_FOR_DIGESTS,
    MESH_FOR_COPY, // of the field. The runners take part themselves
};

// The runtime's part of the replicated state. The program's follows at MESH_PROGRAM_STATE.
typedef struct {
    uint64_t edition; // 0 until there is a state
    uint64_t state_bytes;
    uint64_t sharers; // the members that the input is shared out over
    uint64_t steps;
    uint64_t done;
    uint64_t ballot;  // if the next round is one: the participants when it was called
    uint64_t discord; // nobody had called the last ballot, so the parts really differed
    uint64_t purpose; // the first release has no such word, and only steps
} mesh_progress;
MESH_ASSERT(sizeof(mesh_progress) <= MESH_PROGRAM_STATE);

// How one member's threads tell each other things. It starts as zeros, and outlasts a park.
typedef struct mesh_board {
    uint64_t participants, len, round; // of the latest reply
    uint32_t kind, operation, behind, is_early;
    mesh_progress progress;           // where the state has to be read from the mailbox
    uint64_t has_share, shared_over;
    uint32_t wants_ballot, wants_output;
    uint32_t unfinished; // a thread wants another step
    uint32_t first_record, records; // of the latest look at a port
    uint32_t state_lags; // the mailbox has an older state than the job
    uint32_t is_taken;   // the reply was acted on before a pause
    const void *const *inputs;
    uint8_t *recording;
    uint32_t checks, wants_save;
    uint64_t output_after;
    uint64_t digest;
    uint32_t has_field, has_neighbours, has_halos, wants_copy;
    uint32_t has_called; // for a ballot, in its latest request
    uint64_t copy_at_ns;
} mesh_board;
MESH_ASSERT(sizeof(mesh_board) <= MESH_BOARD_BYTES / 2);
