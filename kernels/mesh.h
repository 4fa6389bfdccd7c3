// What a resident program is written against. A program includes this header and defines the six
// steps declared below; the header brings the loop that calls them. The same file compiles as CUDA
// and as C, so keep to what the two share. docs/writing-programs.md is the guide.
//
// A program that defines MESH_CUDA_ONLY first keeps all but its plan within `#if !MESH_CPU`, and
// may use CUDA C++ there.
//
// A program that defines MESH_WITH_FIELD first has a field, and no mesh_output. docs/fields.md has the rest.

#ifndef MESH_H
#define MESH_H

#include "runtime/platform.h"

#include "mesh_abi.h"
#include "runtime/records.h"

// Planning, which runs once on the host.

enum { MESH_IN, MESH_OUT };

// One of the program's --port flags.
typedef struct {
    uint32_t index;        // for mesh_look
    uint32_t bytes, slots; // it holds `slots` records of `bytes` each
} mesh_port;

// The types of elements, beside those that an all-reduce takes: MESH_I32, I64, F16, BF16, F32, F64.
enum {
    MESH_BOOL = 0x100000,
    MESH_I8, MESH_I16, MESH_U8, MESH_U16, MESH_U32, MESH_U64,
    MESH_F8_E4M3, MESH_F8_E5M2, MESH_C64, MESH_C128,
    MESH_ANY_TYPE = 0x1fffff,
};

// Whether a member has all of an input, or only its share of the rows.
enum { MESH_WHOLE, MESH_SHARED };

// A named input, in C order. To use it in the other steps, keep this in the constants.
typedef struct {
    const void *data; // all of it, for the plan. The other steps call mesh_data
    uint64_t rows, columns, row_bytes; // a row has the elements of every dimension but the first
    uint32_t type, dimensions;
    uint64_t shape[MESH_MAX_DIMENSIONS];
    // The runtime's own.
    uint32_t index, sharing;
} mesh_array;

typedef struct mesh_planner mesh_planner;
struct mesh_planner {
    const double *input;
    uint64_t rows, columns; // 0 with no input

    // The plan fills in the rest. Each starts as zero.
    uint64_t operation;     // of every round: MESH_ALL_GATHER, MESH_ALL_REDUCE(..), ... or MESH_ANY_OPERATION
    uint64_t part_bytes;    // the longest part
    uint64_t result_bytes;  // the longest result
    uint64_t state_bytes;   // replicated: a newcomer receives it
    uint64_t scratch_bytes; // this member's own
    uint64_t bank_bytes;    // see mesh_bank
    uint64_t output_rows, output_columns;
    // True if each member has data of its own, so that a result which lacks one is applied as it is.
    // Otherwise the input is shared out again, and the step is repeated.
    uint64_t live;

    // The value of a setting, or `usual` if it is not given. One that is outside `least..=most`
    // fails the plan, which meanwhile goes on with `least`. `meaning` is for the message.
    int64_t (*setting)(mesh_planner *, const char *name, const char *meaning, int64_t usual,
                       int64_t least, int64_t most);
    double (*real_setting)(mesh_planner *, const char *name, const char *meaning, double usual,
                           double least, double most);
    // Fails the plan, with a reason that says what to do.
    void (*refuse)(mesh_planner *, const char *reason);
    // Zeroed memory that the other steps see as `constants`. Call it at most once.
    void *(*constants)(mesh_planner *, uint64_t bytes);
    // The port of that name, which goes MESH_IN or MESH_OUT. One that was not given fails the plan,
    // which meanwhile goes on with a port of 8 bytes.
    mesh_port (*port)(mesh_planner *, const char *name, uint32_t direction);

    // The runtime's own.
    uint64_t signature;
    const struct mesh_plan_calls *calls;
};

#if MESH_CPU
// Every member must reach the same plan from the same input and settings.
static void mesh_plan(mesh_planner *plan);

// The input of that name. One that was not given, or has another type, fails the plan, which meanwhile
// goes on with an array of no rows. `sharing` is MESH_WHOLE or MESH_SHARED.
MESH_FN mesh_array mesh_input(mesh_planner *plan, const char *name, uint32_t type, uint32_t sharing);
MESH_FN bool mesh_has_input(mesh_planner *plan, const char *name);

// With MESH_WITH_FIELD, the plan calls one of these. A share has `halo` more rows on either side.
MESH_FN mesh_array mesh_field_from_input(mesh_planner *plan, const char *name, uint32_t type, uint32_t halo);
MESH_FN mesh_array mesh_field_of_zeros(mesh_planner *plan, uint64_t rows, uint64_t columns, uint32_t type,
                                       uint32_t halo);
#endif

#if !(MESH_CPU && defined(MESH_CUDA_ONLY))

#include "runtime/job.h"

// The other steps. Every thread runs each of them, and all finish one before any starts the next.

// This member's share of the field. mesh_contribute reads `now`, halos too, and writes all of `next`.
// No other step may use either.
typedef struct {
    const void *now; // its first row. Halo rows beyond the field's ends are zeros
    void *next;
    uint64_t rows, columns; // of the whole field
    uint64_t first_row, share_rows;

    // The runtime's own.
    uint64_t halo, row_bytes;
    uint8_t *even, *odd, *above, *below;
} mesh_field;

typedef struct {
    const double *input; // the whole table, row after row
    uint64_t rows, columns;
    uint64_t first_row, share_rows; // this member's share, which may be empty
    const void *constants;
    void *scratch;  // starts as zeros, aligned to 64 bytes
    uint64_t steps; // results applied so far
    uint64_t round; // the one that is contributed to, or whose result is applied
    uint64_t sharers; // bit k is set if member k has a share, and so is in a result that is applied
    uint32_t member;  // this member's id
    // With MESH_ANY_OPERATION in the plan, mesh_contribute sets this in every thread. In mesh_apply it
    // is that of the result.
    uint32_t operation;
    uint32_t thread, threads;
    uint32_t block, blocks; // on the CPU a block is one thread
    uint32_t bank, banks;
    mesh_field field;

    // The runtime's own.
    const struct mesh_job *job;
    uint32_t *barrier, arrivals;
    bool is_recorded, has_gap;
    uint32_t part_len;
} mesh_context;

// Makes the first state out of zeros.
MESH_FN void mesh_init(mesh_context *m, void *state);
// This member has a new share: rebuilds whatever scratch and banks hold about the old one.
MESH_FN void mesh_share(mesh_context *m);
// Writes this member's part and returns its length, the same in every thread. The result may be
// dropped and the step repeated, and a hand-over may replace the state between any two calls.
MESH_FN uint64_t mesh_contribute(mesh_context *m, const void *state, void *part);
// Folds in a result that has every share. The program goes on if any thread returns true.
MESH_FN bool mesh_apply(mesh_context *m, void *state, const void *result, uint64_t len);
// Writes the output table, row after row, and nothing that another step reads.
MESH_FN void mesh_output(mesh_context *m, const void *state, double *output);

// What the steps may call.

// An input's elements. Those of a shared one start with this member's first row, and only mesh_share
// and mesh_contribute may read them.
MESH_FN const void *mesh_data(const mesh_context *m, const mesh_array *input);

// This member's share of anything with so many rows. It may be empty.
typedef struct {
    uint64_t first, count;
} mesh_rows;
MESH_FN mesh_rows mesh_share_of(const mesh_context *m, uint64_t rows);

// How many are in a set such as `sharers`.
MESH_FN uint32_t mesh_count_members(uint64_t set);

// In mesh_apply after an all-gather: the length of a member's part, which is 0 if it has none.
MESH_FN uint64_t mesh_part_length(const mesh_context *m, uint32_t member);

// Waits for every thread of this member, and makes their writes visible. All must call it.
MESH_FN void mesh_sync(mesh_context *m);

// A loop over 0..count, spread over the threads in the pattern that suits the backend.
#if MESH_CPU
#define MESH_FOR(m, i, count)                                                                      \
    for (uint64_t i = (uint64_t)(count) * (m)->thread / (m)->threads,                              \
                  i##_end = (uint64_t)(count) * ((m)->thread + 1) / (m)->threads;                  \
         i < i##_end; i++)
#else
#define MESH_FOR(m, i, count)                                                                      \
    for (uint64_t i = (m)->thread, i##_end = (count); i < i##_end; i += (m)->threads)
#endif

// Banks are for sums that many threads add to. A thread adds to bank `m->bank` with mesh_add, and
// after a mesh_sync the total is the sum over all `m->banks`. Each CPU thread has a bank of its
// own, while a GPU's threads share one. Banks start as zeros.
MESH_FN int64_t *mesh_bank(const mesh_context *m, uint32_t bank);
MESH_FN void mesh_add(int64_t *sum, int64_t term);

// The hardware's number for the SM or core that this thread is on.
MESH_FN uint32_t mesh_sm(void);
// This member's own clock, so nothing that the state may depend on.
MESH_FN uint64_t mesh_nanoseconds(void);

// In place of the C library's, these give the same bits on every backend. For any argument the error
// is under one unit in the last place.
MESH_FN double mesh_exp(double x);
MESH_FN double mesh_log(double x);
MESH_FN double mesh_sin(double x);
MESH_FN double mesh_cos(double x);
MESH_FN double mesh_tanh(double x);

// Ports. Records are in host memory, so on a GPU read each once, and use no atomics on them.

// The records of an in port that have yet to be taken, or the free places of an out port.
typedef struct {
    uint32_t count;
    // The runtime's own.
    uint32_t first;
    mesh_ring ring;
} mesh_records;

typedef struct {
    uint64_t sequence; // how many the port was offered before it
    uint64_t round;    // as its writer gave it
    // The runtime's own.
    uint32_t is_void, reserved[3];
} mesh_record;

// Record `index`, which is below the count, and its bytes, which are aligned to 32.
MESH_FN mesh_record *mesh_record_at(mesh_records records, uint64_t index);
MESH_FN void *mesh_bytes(mesh_record *record);

// All threads must make each of the next three calls, with the same arguments.

// What a port has, once the count is `least` or the patience has run out. It may return sooner.
MESH_FN mesh_records mesh_look(mesh_context *m, uint32_t port, uint32_t least, uint64_t patience_ns);
// Frees the first `count` records of an in port. Look again before using any other.
MESH_FN void mesh_take(mesh_context *m, mesh_records records, uint32_t count);
// Adds `count` records to an out port, stamped with m->round. Those past the count of its free
// places, which cannot have been written, are counted as overruns.
MESH_FN void mesh_put(mesh_context *m, mesh_records records, uint32_t count);

#include "runtime/lanes.h"
#include "runtime/maths.h"

#include "runtime/loop.h"
#if MESH_CPU
#include "runtime/cpu.h"
#else
#include "runtime/gpu.h"
#endif

#endif

#if MESH_CPU
#include "runtime/plan.h"
#include "runtime/export.h"
#endif

#endif
