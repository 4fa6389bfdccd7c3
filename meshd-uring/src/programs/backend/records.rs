//! Generated from xtask/src/records.rs by `cargo xtask ptx`. Do not edit.

#![cfg_attr(not(feature = "cuda"), allow(dead_code))]

use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use zerocopy::FromBytes;

pub(crate) const MAX_PORTS: usize = 8; // Of one program.
pub(crate) const PROGRAM_STATE: usize = 128; // Where a program's state begins, behind the loop's own.
pub(crate) const VOTE_BYTES: usize = 24; // The part in a ballot.
pub(crate) const BOARD_BYTES: usize = 512; // Room for the board. The first release gives it half.
pub(crate) const NO_SEAT: u32 = 4294967295; // In place of a seat, on an SM that is not wanted or is full.
pub(crate) const MAX_DIMENSIONS: usize = 32; // Of an input.
pub(crate) const ANY_OPERATION: usize = 254; // In place of a plan's operation.
pub(crate) const GUARD_BYTES: usize = 16777216; // On either side of a buffer, in a build with guards.
pub(crate) const RECORDING_UNIT: usize = 64; // Of a ring of events. A head takes one, and each span whole ones.
pub(crate) const RECORDING_WRITTEN: usize = 0; // In that ring, the loop's cursor: a 32-bit count of units.
pub(crate) const RECORDING_LOST: usize = 8; // The loop's 64-bit count of the steps that did not fit.
pub(crate) const RECORDING_READ: usize = 128; // The agent's cursor.
pub(crate) const RECORDING_EVENTS: usize = 256; // The first unit.

/// Why the loop left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Finished = 1,
    Parked = 2,
    Failed = 3, // A round failed.
    Overran = 4, // A part or a result was longer than planned.
    Unseated = 5, // Its blocks did not all reach their SMs.
    Superseded = 6, // The group runs another edition.
    Orphaned = 7, // It came to join a group of which nothing is left.
    Resuming = 8, // It has come back from an eviction to find nobody with a better state.
    Resharing = 9, // A pause, for the runner to bring a new share of the inputs.
    Diverged = 10, // The members' states differ. The last result has the digest of each.
    Saving = 11, // A pause, for the runner to copy the state.
    Copying = 12, // A pause, for the runner to copy the field or share it out.
}

impl Ending {
    pub(super) const ALL: &[Self] = &[
        Self::Finished,
        Self::Parked,
        Self::Failed,
        Self::Overran,
        Self::Unseated,
        Self::Superseded,
        Self::Orphaned,
        Self::Resuming,
        Self::Resharing,
        Self::Diverged,
        Self::Saving,
        Self::Copying,
    ];
}

/// What a recording holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum EventKind {
    Gap = 1, // Its span fills the ring's end.
    State = 2, // The state, and any share of a field with its halos. The detail is the edition.
    Init = 3, // mesh_init is called, on zeros. The detail is the edition.
    Contribute = 4, // mesh_share is called if that is due, and then mesh_contribute.
    Look = 5, // A port's new records. The detail has its count and first, and the operation its index.
    Part = 6, // The detail is the digest of the latest mesh_contribute's part.
    Halos = 7, // The rows above and below the next step's share.
    Apply = 8, // mesh_apply is called, with the result and any lengths of an all-gather.
    Digest = 9, // The detail is the state's digest.
    Field = 10, // The detail is the digest of the next step's share.
}

impl EventKind {
    pub(super) const ALL: &[Self] = &[
        Self::Gap,
        Self::State,
        Self::Init,
        Self::Contribute,
        Self::Look,
        Self::Part,
        Self::Halos,
        Self::Apply,
        Self::Digest,
        Self::Field,
    ];
}

/// `mesh_control`. In host memory. Each word has one writer. An edition is a program's code with its settings.
#[repr(C)]
pub(super) struct ControlWords {
    pub park: AtomicU32, // The runner's, from here on. Leave at the next mailbox wait.
    pub may_found: AtomicU32, // Start from mesh_init if nobody hands over a state.
    pub ballots_wanted: AtomicU32,
    pub outputs_wanted: AtomicU32,
    pub may_resume: AtomicU32, // The request whose reply may resume the group from our state.
    pub _unused: AtomicU32,
    pub offer: AtomicU64, // The edition that this member could go over to, or 0.
    pub ending: AtomicU32, // The loop's, from here on. Why it left.
    pub closing: AtomicU32, // The last output is about to overwrite any earlier one.
    pub ballots_held: AtomicU32,
    pub outputs_made: AtomicU32,
    pub edition: AtomicU64, // The group's.
    pub steps: AtomicU64,
    pub output_steps: AtomicU64,
    pub round: AtomicU64, // Of the latest reply.
    pub participants: AtomicU64, // Of the latest reply.
    pub _reserved: AtomicU64, // The first release's runner keeps a flag of its own here.
    pub seated: AtomicU32, // On a GPU: every seat is taken.
    pub others_left: AtomicU32, // On a GPU: the blocks that found no seat have gone.
    pub taken: AtomicU64, // After a pause: 1 more than the request whose reply has been acted on.
    pub inputs: AtomicUsize, // The runner's, from here on. On a GPU: by index.
    pub placed_over: AtomicU64, // The sharers for which the shared inputs are in place.
    pub shares_inputs: AtomicU64,
    pub checks: AtomicU32, // Compare the states after every step.
    pub saves: AtomicU32, // The output that is wanted with its state.
    pub saved: AtomicU64, // What `taken` was when that state was copied.
    pub output_after: AtomicU64, // The fewest steps for the output that is wanted.
    pub output_digest: AtomicU64, // The loop's. Of the state behind the output.
    pub shares_given_up: AtomicU64, // It grows whenever the loop's share of the field becomes useless.
    pub even_field: AtomicUsize, // The runner's. The share's first row after an even count of steps.
    pub odd_field: AtomicUsize,
    pub field_rows: AtomicUsize,
    pub field_columns: AtomicUsize,
    pub field_row_bytes: AtomicUsize,
    pub field_halo: AtomicUsize, // In rows.
    pub copy_after_ns: AtomicU64, // From a launch until the next copy of the field.
    pub recording: AtomicUsize, // The ring for its events, if it is recorded.
    pub recording_units: AtomicU32, // A power of two.
    pub replays: AtomicU32,
    pub field_sharers: AtomicU64, // Those over which the field is shared out.
    pub above: AtomicUsize, // The mailboxes of the groups with its two neighbours, where it has them.
    pub below: AtomicUsize,
}

/// `mesh_ring`. A port.
#[derive(Clone, Copy, Default, FromBytes)]
#[repr(C)]
pub(super) struct PortRing {
    pub memory: usize,
    pub stride: u32,
    pub slots: u32,
    pub is_out: usize,
}

/// `mesh_job`. Every length is a multiple of 8, and every buffer has room for a multiple of 16.
#[derive(Clone, Copy, Default, FromBytes)]
#[repr(C)]
pub(super) struct Job {
    pub input: usize,
    pub rows: usize,
    pub columns: usize,
    pub constants: usize,
    pub operation: usize,
    pub live: usize,
    pub edition: u64,
    pub state: usize, // Copies of the mailbox's, which a GPU reaches slowly.
    pub part: usize,
    pub result: usize,
    pub state_bytes: usize,
    pub part_bytes: usize,
    pub result_bytes: usize,
    pub scratch: usize,
    pub banks: usize,
    pub bank_bytes: usize,
    pub board: usize,
    pub output: usize, // In host memory, from here on.
    pub control: usize,
    pub mailbox: usize,
    pub ports: usize,
    pub rings: [PortRing; MAX_PORTS],
}

/// `mesh_seating`. How a GPU's blocks find their SMs. The counters start as zeros.
#[derive(Clone, Copy, Default, FromBytes)]
#[repr(C)]
pub(super) struct Chart {
    pub first_seat: usize, // By SM id.
    pub claims: usize, // By SM id.
    pub seat_of_block: usize,
    pub taken: usize, // Counts the seats taken, and then the blocks that left.
    pub verdict: usize,
    pub barrier: usize,
    pub sm_ids: u32,
    pub seats_per_sm: u32,
    pub seats: u32,
}

/// `mesh_event`. The head of an event in a recording. Two spans of bytes follow it.
#[derive(Clone, Copy, Default, FromBytes)]
#[repr(C)]
pub(super) struct Event {
    pub kind: u32,
    pub operation: u32,
    pub first_len: usize,
    pub second_len: usize,
    pub steps: u64,
    pub round: u64,
    pub sharers: u64,
    pub detail: u64,
    pub member: u64,
}

const _: () = {
    assert!(offset_of!(ControlWords, park) == 0);
    assert!(offset_of!(ControlWords, may_found) == 4);
    assert!(offset_of!(ControlWords, ballots_wanted) == 8);
    assert!(offset_of!(ControlWords, outputs_wanted) == 12);
    assert!(offset_of!(ControlWords, may_resume) == 16);
    assert!(offset_of!(ControlWords, _unused) == 20);
    assert!(offset_of!(ControlWords, offer) == 24);
    assert!(offset_of!(ControlWords, ending) == 32);
    assert!(offset_of!(ControlWords, closing) == 36);
    assert!(offset_of!(ControlWords, ballots_held) == 40);
    assert!(offset_of!(ControlWords, outputs_made) == 44);
    assert!(offset_of!(ControlWords, edition) == 48);
    assert!(offset_of!(ControlWords, steps) == 56);
    assert!(offset_of!(ControlWords, output_steps) == 64);
    assert!(offset_of!(ControlWords, round) == 72);
    assert!(offset_of!(ControlWords, participants) == 80);
    assert!(offset_of!(ControlWords, _reserved) == 88);
    assert!(offset_of!(ControlWords, seated) == 96);
    assert!(offset_of!(ControlWords, others_left) == 100);
    assert!(offset_of!(ControlWords, taken) == 104);
    assert!(offset_of!(ControlWords, inputs) == 112);
    assert!(offset_of!(ControlWords, placed_over) == 120);
    assert!(offset_of!(ControlWords, shares_inputs) == 128);
    assert!(offset_of!(ControlWords, checks) == 136);
    assert!(offset_of!(ControlWords, saves) == 140);
    assert!(offset_of!(ControlWords, saved) == 144);
    assert!(offset_of!(ControlWords, output_after) == 152);
    assert!(offset_of!(ControlWords, output_digest) == 160);
    assert!(offset_of!(ControlWords, shares_given_up) == 168);
    assert!(offset_of!(ControlWords, even_field) == 176);
    assert!(offset_of!(ControlWords, odd_field) == 184);
    assert!(offset_of!(ControlWords, field_rows) == 192);
    assert!(offset_of!(ControlWords, field_columns) == 200);
    assert!(offset_of!(ControlWords, field_row_bytes) == 208);
    assert!(offset_of!(ControlWords, field_halo) == 216);
    assert!(offset_of!(ControlWords, copy_after_ns) == 224);
    assert!(offset_of!(ControlWords, recording) == 232);
    assert!(offset_of!(ControlWords, recording_units) == 240);
    assert!(offset_of!(ControlWords, replays) == 244);
    assert!(offset_of!(ControlWords, field_sharers) == 248);
    assert!(offset_of!(ControlWords, above) == 256);
    assert!(offset_of!(ControlWords, below) == 264);
    assert!(size_of::<ControlWords>() == 272);
    assert!(offset_of!(PortRing, memory) == 0);
    assert!(offset_of!(PortRing, stride) == 8);
    assert!(offset_of!(PortRing, slots) == 12);
    assert!(offset_of!(PortRing, is_out) == 16);
    assert!(size_of::<PortRing>() == 24);
    assert!(offset_of!(Job, input) == 0);
    assert!(offset_of!(Job, rows) == 8);
    assert!(offset_of!(Job, columns) == 16);
    assert!(offset_of!(Job, constants) == 24);
    assert!(offset_of!(Job, operation) == 32);
    assert!(offset_of!(Job, live) == 40);
    assert!(offset_of!(Job, edition) == 48);
    assert!(offset_of!(Job, state) == 56);
    assert!(offset_of!(Job, part) == 64);
    assert!(offset_of!(Job, result) == 72);
    assert!(offset_of!(Job, state_bytes) == 80);
    assert!(offset_of!(Job, part_bytes) == 88);
    assert!(offset_of!(Job, result_bytes) == 96);
    assert!(offset_of!(Job, scratch) == 104);
    assert!(offset_of!(Job, banks) == 112);
    assert!(offset_of!(Job, bank_bytes) == 120);
    assert!(offset_of!(Job, board) == 128);
    assert!(offset_of!(Job, output) == 136);
    assert!(offset_of!(Job, control) == 144);
    assert!(offset_of!(Job, mailbox) == 152);
    assert!(offset_of!(Job, ports) == 160);
    assert!(offset_of!(Job, rings) == 168);
    assert!(size_of::<Job>() == 360);
    assert!(offset_of!(Chart, first_seat) == 0);
    assert!(offset_of!(Chart, claims) == 8);
    assert!(offset_of!(Chart, seat_of_block) == 16);
    assert!(offset_of!(Chart, taken) == 24);
    assert!(offset_of!(Chart, verdict) == 32);
    assert!(offset_of!(Chart, barrier) == 40);
    assert!(offset_of!(Chart, sm_ids) == 48);
    assert!(offset_of!(Chart, seats_per_sm) == 52);
    assert!(offset_of!(Chart, seats) == 56);
    assert!(size_of::<Chart>() == 64);
    assert!(offset_of!(Event, kind) == 0);
    assert!(offset_of!(Event, operation) == 4);
    assert!(offset_of!(Event, first_len) == 8);
    assert!(offset_of!(Event, second_len) == 16);
    assert!(offset_of!(Event, steps) == 24);
    assert!(offset_of!(Event, round) == 32);
    assert!(offset_of!(Event, sharers) == 40);
    assert!(offset_of!(Event, detail) == 48);
    assert!(offset_of!(Event, member) == 56);
    assert!(size_of::<Event>() == 64);
};
