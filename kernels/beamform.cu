// A delay-and-sum beam over sensors that are spread among the members. A row of the input is a
// sensor. A record of `samples` is a block of frames, and its round is the block's number.
//
// A part is a member's share of its next few blocks, and the all-gather lets each member merge them
// by number. Delays reach back into records that are left in the port for that, so no history has
// to survive a repeated step or an upgrade.

#include "mesh.h"

#define MOST_MEMBERS 64
// How long a step waits for samples before it lets a round pass, which a change or a stop may need.
#define PATIENCE_NS 50000000
// In place of a count, from a member that has no sensors.
#define ABSTAINS 0xffffffffu
// The frames that a thread sums at once.
#define TILE (MESH_CPU ? 256 : 1)

// A delay between two frames is a blend of them.
typedef struct {
    uint32_t channel, delay;
    float near, far;
} sensor;

typedef struct {
    uint64_t records, sensing; // sensing: bit k is set if member k has sensors
    uint32_t samples, beam;    // the ports
    uint32_t frames, channels, history, batch, lossless;
    uint32_t first_sensor[MOST_MEMBERS + 1];
    sensor sensors[1];
} beam_plan;

typedef struct {
    uint64_t next_block, blocks, partial_blocks, discarded;
} beam_state;

// A part is this, and then each block's number and frames.
typedef struct {
    uint32_t blocks, room;
    uint64_t discarded;
} part_head;

// Thread 0 writes it. On a GPU a copy of the port's slots follows, at STAGE.
typedef struct {
    uint32_t has_staged, staged; // the cursor past the last record in that copy
    // The account of the records that were too old when they came.
    uint64_t is_open, seen; // seen: the sequence number past the last that was used or counted
    uint64_t discarded;     // since the last result that had our part
} beam_scratch;

#define STAGE 64

MESH_FN uint64_t block_bytes(const beam_plan *plan) { return 8 + (plan->frames + 1) / 2 * 8; }

#if MESH_CPU
static bool is_whole(double value, double below) {
    return value >= 0 && value < below && value == floor(value);
}

// Lists the sensors by member. Returns why it cannot, if so.
static const char *list_sensors(const mesh_planner *planner, beam_plan *plan) {
    uint32_t listed = 0;
    for (uint32_t member = 0; member < MOST_MEMBERS; member++) {
        for (const double *row = planner->input; row < planner->input + 4 * planner->rows; row += 4) {
            if (!is_whole(row[0], MOST_MEMBERS)) return "a sensor's member is an id from 0 to 63";
            if (row[0] != member) continue;
            if (!is_whole(row[1], plan->channels)) {
                return "a sensor's channel is from 0 to one less than the size of samples over that of beam";
            }
            if (row[2] < 0 || row[2] > 1e9) return "a delay is 0 to 1e9 frames; add the same to all";
            double whole = floor(row[2]), rest = row[2] - whole;
            plan->sensors[listed++] = (sensor){(uint32_t)row[1], (uint32_t)whole,
                                               (float)(row[3] * (1 - rest)), (float)(row[3] * rest)};
            uint32_t history = (uint32_t)ceil(row[2] / plan->frames);
            if (history > plan->history) plan->history = history;
            plan->sensing |= (uint64_t)1 << member;
        }
        plan->first_sensor[member + 1] = listed;
    }
    return 0;
}

static void mesh_plan(mesh_planner *planner) {
    if (planner->rows == 0 || planner->columns != 4) {
        planner->refuse(planner, "it needs an --input whose columns are member, channel, delay, weight");
        return;
    }
    mesh_port samples = planner->port(planner, "samples", MESH_IN);
    mesh_port beam = planner->port(planner, "beam", MESH_OUT);
    if (beam.bytes % 4 != 0 || samples.bytes % beam.bytes != 0) {
        planner->refuse(planner, "beam needs 4 bytes for each frame, and samples that much for each channel");
        return;
    }
    beam_plan *plan = planner->constants(planner, sizeof *plan + planner->rows * sizeof(sensor));
    plan->samples = samples.index, plan->beam = beam.index;
    plan->frames = beam.bytes / 4, plan->channels = samples.bytes / beam.bytes;
    plan->records = planner->setting(planner, "records", "how many, or 0 for no end", 0, 0, INT64_MAX);
    plan->batch = planner->setting(planner, "batch", "the most records in a round", 8, 1, 4096);
    plan->lossless = planner->setting(planner, "lossless", "whether to wait for readers", 0, 0, 1);
    const char *fault = list_sensors(planner, plan);
    if (!fault && plan->history >= samples.slots) {
        fault = "the longest delay does not fit the port; give more records, as in:samples:SIZE:RECORDS";
    }
    if (fault) planner->refuse(planner, fault);

    planner->live = true;
    planner->operation = MESH_ALL_GATHER;
    planner->part_bytes = sizeof(part_head) + plan->batch * block_bytes(plan);
    planner->result_bytes =
        mesh_count_members(plan->sensing) * planner->part_bytes + MOST_MEMBERS * sizeof(part_head);
    planner->scratch_bytes = STAGE + samples.slots * ((sizeof(mesh_record) + samples.bytes + 63) / 64 * 64);
    planner->state_bytes = sizeof(beam_state);
    planner->output_rows = 1;
    planner->output_columns = 4;
}
#endif

MESH_FN const beam_plan *plan_of(const mesh_context *m) { return (const beam_plan *)m->constants; }

MESH_FN void mesh_init(mesh_context *m, void *state) {}

MESH_FN void mesh_share(mesh_context *m) {}

// The same records, where they are quick to read. A GPU fetches each from the host once, in order,
// rather than a sample at a time.
MESH_FN mesh_records stage(mesh_context *m, mesh_records in) {
    if (MESH_CPU) return in;
    beam_scratch *own = (beam_scratch *)m->scratch;
    mesh_records copy = in;
    copy.ring.memory = (uint8_t *)m->scratch + STAGE - MESH_PORT_SLOTS;
    uint32_t have = own->has_staged ? own->staged - in.first : 0;
    if (have == in.count) return copy;
    uint32_t chunks = in.ring.stride / sizeof(mesh_chunk);
    MESH_FOR(m, i, (in.count - have) * chunks) {
        uint32_t index = have + (uint32_t)i / chunks, chunk = (uint32_t)i % chunks;
        ((mesh_chunk *)mesh_record_at(copy, index))[chunk] = ((mesh_chunk *)mesh_record_at(in, index))[chunk];
    }
    mesh_sync(m);
    if (m->thread == 0) own->has_staged = true, own->staged = in.first + in.count;
    return copy;
}

// A channel's sample `frame` frames into a record, or before it. A block that is missing is silence.
MESH_FN float sample(const beam_plan *plan, mesh_records in, uint32_t index, int64_t frame,
                     uint32_t channel) {
    mesh_record *record = mesh_record_at(in, index);
    if (frame < 0) {
        uint32_t back = (uint32_t)((plan->frames - 1 - frame) / plan->frames);
        uint64_t wanted = record->round - back;
        uint32_t earlier = back < index ? index - back : 0;
        while (earlier < index && mesh_record_at(in, earlier)->round != wanted) earlier++;
        if (earlier == index) return 0;
        record = mesh_record_at(in, earlier);
        frame += (int64_t)back * plan->frames;
    }
    return ((const float *)mesh_bytes(record))[frame * plan->channels + channel];
}

MESH_FN void count_discarded(mesh_context *m, mesh_records in, uint32_t old) {
    beam_scratch *own = (beam_scratch *)m->scratch;
    if (m->thread != 0) return;
    // Those that an earlier edition kept for its delays were used.
    uint32_t index = own->is_open ? 0 : plan_of(m)->history;
    for (own->is_open = true; index < old; index++) {
        own->discarded += mesh_record_at(in, index)->sequence >= own->seen;
    }
    if (old > 0 && mesh_record_at(in, old - 1)->sequence >= own->seen) {
        own->seen = mesh_record_at(in, old - 1)->sequence + 1;
    }
}

// Frees the records that no delay reaches any more, and waits for a new one. Sets *first to it.
MESH_FN mesh_records await_samples(mesh_context *m, uint64_t next_block, uint32_t *first) {
    const beam_plan *plan = plan_of(m);
    mesh_records port = mesh_look(m, plan->samples, 0, 0), in = stage(m, port);
    uint32_t old = 0;
    while (old < in.count && mesh_record_at(in, old)->round < next_block) old++;
    count_discarded(m, in, old);
    *first = old < plan->history ? old : plan->history;
    mesh_take(m, port, old - *first);
    in = stage(m, mesh_look(m, plan->samples, *first + 1, PATIENCE_NS));
    while (*first < in.count && mesh_record_at(in, *first)->round < next_block) ++*first;
    count_discarded(m, in, *first);
    return in;
}

MESH_FN uint64_t mesh_contribute(mesh_context *m, const void *state, void *part) {
    const beam_plan *plan = plan_of(m);
    part_head head = {ABSTAINS, plan->batch, 0};
    beam_scratch *own = (beam_scratch *)m->scratch;
    if (plan->lossless) head.room = mesh_look(m, plan->beam, 1, PATIENCE_NS).count;
    uint32_t first = 0, blocks = 0;
    if (plan->sensing >> m->member & 1) {
        mesh_records in = await_samples(m, ((const beam_state *)state)->next_block, &first);
        // One whose number does not ascend ends the batch, and is old by the next.
        while (blocks < plan->batch && first + blocks < in.count &&
               (blocks == 0 || mesh_record_at(in, first + blocks)->round >
                                   mesh_record_at(in, first + blocks - 1)->round)) {
            blocks++;
        }
        head.blocks = blocks;
        if (m->thread == 0 && blocks > 0) own->seen = mesh_record_at(in, first + blocks - 1)->sequence + 1;
        MESH_FOR(m, i, blocks * plan->frames) {
            uint32_t block = (uint32_t)i / plan->frames, frame = (uint32_t)i % plan->frames;
            float sum = 0;
            for (uint32_t s = plan->first_sensor[m->member]; s < plan->first_sensor[m->member + 1]; s++) {
                sensor one = plan->sensors[s];
                int64_t at = (int64_t)frame - one.delay;
                sum += one.near * sample(plan, in, first + block, at, one.channel);
                if (one.far != 0) sum += one.far * sample(plan, in, first + block, at - 1, one.channel);
            }
            uint64_t *number = (uint64_t *)((char *)part + sizeof head + block * block_bytes(plan));
            if (frame == 0) *number = mesh_record_at(in, first + block)->round;
            ((float *)(number + 1))[frame] = sum;
        }
    }
    if (m->thread == 0) head.discarded = own->discarded, *(part_head *)part = head;
    return sizeof head + blocks * block_bytes(plan);
}

// Sums the frames from `first` on, TILE of them or the rest, of the parts' next blocks that have this
// number. `beam` is in host memory, and is written once.
MESH_FN void sum_tile(const beam_plan *plan, const char *bytes, const uint32_t *next, uint32_t parts,
                      uint64_t number, uint32_t first, float *beam) {
    uint32_t count = plan->frames - first < TILE ? plan->frames - first : TILE;
    float sums[TILE];
    // Adding a term to it gives just that term, even if that is a zero of either sign.
    for (uint32_t i = 0; i < TILE; i++) sums[i] = -0.0f;
    for (uint32_t part = 0; part < parts; part++) {
        const uint64_t *block = (const uint64_t *)(bytes + next[part]);
        if (*block != number) continue;
        for (uint32_t i = 0; i < TILE && i < count; i++) sums[i] += ((const float *)(block + 1))[first + i];
    }
    for (uint32_t i = 0; i < TILE && i < count; i++) beam[first + i] = sums[i];
}

MESH_FN bool mesh_apply(mesh_context *m, void *state, const void *result, uint64_t len) {
    const beam_plan *plan = plan_of(m);
    beam_state beam = *(beam_state *)state;
    const char *bytes = (const char *)result;
    // Each sensing member's next block in the result, and the end of its part.
    uint32_t next[MOST_MEMBERS], end[MOST_MEMBERS], parts = 0, most = plan->batch;
    for (uint32_t at = 0; at < len;) {
        part_head head = *(const part_head *)(bytes + at);
        at += sizeof head;
        beam.discarded += head.discarded;
        if (head.room < most) most = head.room;
        if (head.blocks == ABSTAINS) continue;
        next[parts] = at;
        end[parts++] = at += (uint32_t)(head.blocks * block_bytes(plan));
    }
    if (plan->records != 0) {
        uint64_t left = plan->records > beam.blocks ? plan->records - beam.blocks : 0;
        if (left < most) most = (uint32_t)left;
    }

    mesh_records out = mesh_look(m, plan->beam, 0, 0);
    uint32_t made = 0;
    for (; made < most && parts > 0; made++) {
        // A member that has run out may yet have the lowest number.
        uint64_t number = ~(uint64_t)0;
        uint32_t ready = 0, summed = 0;
        for (; ready < parts && next[ready] < end[ready]; ready++) {
            uint64_t theirs = *(const uint64_t *)(bytes + next[ready]);
            if (theirs < number) number = theirs;
        }
        if (ready < parts) break;
        float *sums = (float *)mesh_bytes(mesh_record_at(out, made));
        MESH_FOR(m, tile, made < out.count ? (plan->frames + TILE - 1) / TILE : 0) {
            sum_tile(plan, bytes, next, parts, number, (uint32_t)tile * TILE, sums);
        }
        for (uint32_t part = 0; part < parts; part++) {
            if (*(const uint64_t *)(bytes + next[part]) != number) continue;
            next[part] += (uint32_t)block_bytes(plan);
            summed++;
        }
        beam.next_block = number + 1;
        beam.partial_blocks += summed < mesh_count_members(plan->sensing);
    }
    beam.blocks += made;
    mesh_put(m, out, made);
    if (m->thread == 0) *(beam_state *)state = beam;
    if (m->thread == 0 && m->sharers >> m->member & 1) ((beam_scratch *)m->scratch)->discarded = 0;
    return plan->records == 0 || beam.blocks < plan->records;
}

MESH_FN void mesh_output(mesh_context *m, const void *state, double *output) {
    const beam_state *beam = (const beam_state *)state;
    if (m->thread != 0) return;
    output[0] = (double)beam->blocks, output[1] = (double)beam->partial_blocks;
    output[2] = (double)beam->discarded, output[3] = (double)beam->next_block;
}
