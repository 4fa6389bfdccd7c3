//! The records that a runner shares with the resident loop. Both sides are generated from this table.
//!
//! A built program holds the loop of its day, and meets runners of other releases. So no field ever
//! moves. The control page may grow, but not a kernel's parameters, which an older runner would cut short.
//! Such a runner leaves the rest of that page as zeros.

use Kind::{Address, Rings, Size, U32, U64};

pub(crate) const C_PATH: &str = "kernels/runtime/records.h";
pub(crate) const RUST_PATH: &str = "meshd-uring/src/programs/backend/records.rs";
const NOTICE: &str = "Generated from xtask/src/records.rs by `cargo xtask ptx`. Do not edit.";

#[derive(Clone, Copy)]
enum Kind {
    U32,
    U64,
    /// 64 bits, and a `usize` in Rust.
    Size,
    /// Of that C type, as the loop's threads see memory.
    Address(&'static str),
    Rings,
}

struct Record {
    c_name: &'static str,
    rust_name: &'static str,
    about: &'static str,
    /// Both sides use it while the loop runs.
    is_atomic: bool,
    bytes: usize,
    /// Each with its offset, which both compilers check.
    fields: &'static [(usize, &'static str, Kind, &'static str)],
}

const CONSTANTS: &[(&str, &str, u32, &str)] = &[
    ("MAX_PORTS", "usize", 8, "Of one program."),
    ("PROGRAM_STATE", "usize", 128, "Where a program's state begins, behind the loop's own."),
    ("VOTE_BYTES", "usize", 24, "The part in a ballot."),
    ("BOARD_BYTES", "usize", 512, "Room for the board. The first release gives it half."),
    ("NO_SEAT", "u32", u32::MAX, "In place of a seat, on an SM that is not wanted or is full."),
    ("MAX_DIMENSIONS", "usize", 32, "Of an input."),
    ("ANY_OPERATION", "usize", 0xfe, "In place of a plan's operation."),
    ("GUARD_BYTES", "usize", 16 << 20, "On either side of a buffer, in a build with guards."),
    (
        "RECORDING_UNIT",
        "usize",
        64,
        "Of a ring of events. A head takes one, and each span whole ones.",
    ),
    ("RECORDING_WRITTEN", "usize", 0, "In that ring, the loop's cursor: a 32-bit count of units."),
    ("RECORDING_LOST", "usize", 8, "The loop's 64-bit count of the steps that did not fit."),
    ("RECORDING_READ", "usize", 128, "The agent's cursor."),
    ("RECORDING_EVENTS", "usize", 256, "The first unit."),
];

/// Numbered from 1.
const ENDINGS: &[(&str, &str)] = &[
    ("Finished", ""),
    ("Parked", ""),
    ("Failed", "A round failed."),
    ("Overran", "A part or a result was longer than planned."),
    ("Unseated", "Its blocks did not all reach their SMs."),
    ("Superseded", "The group runs another edition."),
    ("Orphaned", "It came to join a group of which nothing is left."),
    ("Resuming", "It has come back from an eviction to find nobody with a better state."),
    ("Resharing", "A pause, for the runner to bring a new share of the inputs."),
    ("Diverged", "The members' states differ. The last result has the digest of each."),
    ("Saving", "A pause, for the runner to copy the state."),
    ("Copying", "A pause, for the runner to copy the field or share it out."),
];

/// What a recording holds, numbered from 1. A recording is stored, so none ever changes.
const EVENTS: &[(&str, &str)] = &[
    ("Gap", "Its span fills the ring's end."),
    ("State", "The state, and any share of a field with its halos. The detail is the edition."),
    ("Init", "mesh_init is called, on zeros. The detail is the edition."),
    ("Contribute", "mesh_share is called if that is due, and then mesh_contribute."),
    (
        "Look",
        "A port's new records. The detail has its count and first, and the operation its index.",
    ),
    ("Part", "The detail is the digest of the latest mesh_contribute's part."),
    ("Halos", "The rows above and below the next step's share."),
    ("Apply", "mesh_apply is called, with the result and any lengths of an all-gather."),
    ("Digest", "The detail is the state's digest."),
    ("Field", "The detail is the digest of the next step's share."),
];

const RECORDS: &[Record] = &[
    Record {
        c_name: "mesh_control",
        rust_name: "ControlWords",
        about: "In host memory. Each word has one writer. An edition is a program's code with its settings.",
        is_atomic: true,
        bytes: 272,
        fields: &[
            (0, "park", U32, "The runner's, from here on. Leave at the next mailbox wait."),
            (4, "may_found", U32, "Start from mesh_init if nobody hands over a state."),
            (8, "ballots_wanted", U32, ""),
            (12, "outputs_wanted", U32, ""),
            (16, "may_resume", U32, "The request whose reply may resume the group from our state."),
            (20, "_unused", U32, ""),
            (24, "offer", U64, "The edition that this member could go over to, or 0."),
            (32, "ending", U32, "The loop's, from here on. Why it left."),
            (36, "closing", U32, "The last output is about to overwrite any earlier one."),
            (40, "ballots_held", U32, ""),
            (44, "outputs_made", U32, ""),
            (48, "edition", U64, "The group's."),
            (56, "steps", U64, ""),
            (64, "output_steps", U64, ""),
            (72, "round", U64, "Of the latest reply."),
            (80, "participants", U64, "Of the latest reply."),
            (88, "_reserved", U64, "The first release's runner keeps a flag of its own here."),
            (96, "seated", U32, "On a GPU: every seat is taken."),
            (100, "others_left", U32, "On a GPU: the blocks that found no seat have gone."),
            (
                104,
                "taken",
                U64,
                "After a pause: 1 more than the request whose reply has been acted on.",
            ),
            (
                112,
                "inputs",
                Address("const void *const"),
                "The runner's, from here on. On a GPU: by index.",
            ),
            (120, "placed_over", U64, "The sharers for which the shared inputs are in place."),
            (128, "shares_inputs", U64, ""),
            (136, "checks", U32, "Compare the states after every step."),
            (140, "saves", U32, "The output that is wanted with its state."),
            (144, "saved", U64, "What `taken` was when that state was copied."),
            (152, "output_after", U64, "The fewest steps for the output that is wanted."),
            (160, "output_digest", U64, "The loop's. Of the state behind the output."),
            (
                168,
                "shares_given_up",
                U64,
                "It grows whenever the loop's share of the field becomes useless.",
            ),
            (
                176,
                "even_field",
                Address("uint8_t"),
                "The runner's. The share's first row after an even count of steps.",
            ),
            (184, "odd_field", Address("uint8_t"), ""),
            (192, "field_rows", Size, ""),
            (200, "field_columns", Size, ""),
            (208, "field_row_bytes", Size, ""),
            (216, "field_halo", Size, "In rows."),
            (224, "copy_after_ns", U64, "From a launch until the next copy of the field."),
            (232, "recording", Address("uint8_t"), "The ring for its events, if it is recorded."),
            (240, "recording_units", U32, "A power of two."),
            (244, "replays", U32, ""),
            (248, "field_sharers", U64, "Those over which the field is shared out."),
            (
                256,
                "above",
                Address("uint8_t"),
                "The mailboxes of the groups with its two neighbours, where it has them.",
            ),
            (264, "below", Address("uint8_t"), ""),
        ],
    },
    Record {
        c_name: "mesh_ring",
        rust_name: "PortRing",
        about: "A port.",
        is_atomic: false,
        bytes: 24,
        fields: &[
            (0, "memory", Address("uint8_t"), ""),
            (8, "stride", U32, ""),
            (12, "slots", U32, ""),
            (16, "is_out", Size, ""),
        ],
    },
    Record {
        c_name: "mesh_job",
        rust_name: "Job",
        about: "Every length is a multiple of 8, and every buffer has room for a multiple of 16.",
        is_atomic: false,
        bytes: 360,
        fields: &[
            (0, "input", Address("const double"), ""),
            (8, "rows", Size, ""),
            (16, "columns", Size, ""),
            (24, "constants", Address("const void"), ""),
            (32, "operation", Size, ""),
            (40, "live", Size, ""),
            (48, "edition", U64, ""),
            (56, "state", Address("void"), "Copies of the mailbox's, which a GPU reaches slowly."),
            (64, "part", Address("void"), ""),
            (72, "result", Address("void"), ""),
            (80, "state_bytes", Size, ""),
            (88, "part_bytes", Size, ""),
            (96, "result_bytes", Size, ""),
            (104, "scratch", Address("void"), ""),
            (112, "banks", Address("uint8_t"), ""),
            (120, "bank_bytes", Size, ""),
            (128, "board", Address("struct mesh_board"), ""),
            (136, "output", Address("double"), "In host memory, from here on."),
            (144, "control", Address("mesh_control"), ""),
            (152, "mailbox", Address("uint8_t"), ""),
            (160, "ports", Size, ""),
            (168, "rings", Rings, ""),
        ],
    },
    Record {
        c_name: "mesh_seating",
        rust_name: "Chart",
        about: "How a GPU's blocks find their SMs. The counters start as zeros.",
        is_atomic: false,
        bytes: 64,
        fields: &[
            (0, "first_seat", Address("const uint32_t"), "By SM id."),
            (8, "claims", Address("uint32_t"), "By SM id."),
            (16, "seat_of_block", Address("uint32_t"), ""),
            (
                24,
                "taken",
                Address("uint32_t"),
                "Counts the seats taken, and then the blocks that left.",
            ),
            (32, "verdict", Address("uint32_t"), ""),
            (40, "barrier", Address("uint32_t"), ""),
            (48, "sm_ids", U32, ""),
            (52, "seats_per_sm", U32, ""),
            (56, "seats", U32, ""),
        ],
    },
    Record {
        c_name: "mesh_event",
        rust_name: "Event",
        about: "The head of an event in a recording. Two spans of bytes follow it.",
        is_atomic: false,
        bytes: 64,
        fields: &[
            (0, "kind", U32, ""),
            (4, "operation", U32, ""),
            (8, "first_len", Size, ""),
            (16, "second_len", Size, ""),
            (24, "steps", U64, ""),
            (32, "round", U64, ""),
            (40, "sharers", U64, ""),
            (48, "detail", U64, ""),
            (56, "member", U64, ""),
        ],
    },
];

/// A line, with its comment behind it.
fn line(code: &str, about: &str) -> String {
    if about.is_empty() { format!("{code}\n") } else { format!("{code} // {about}\n") }
}

pub(crate) fn c() -> String {
    let mut text = format!("// {NOTICE}\n\n");
    for (name, _, value, about) in CONSTANTS {
        text += &line(&format!("#define MESH_{name} {value}u"), about);
    }
    text += "\n// Why the loop left.\nenum {\n    MESH_RUNNING,\n";
    for (name, about) in ENDINGS {
        text += &line(&format!("    MESH_{},", name.to_uppercase()), about);
    }
    text += "};\n\n// What a recording holds.\nenum {\n    MESH_NO_EVENT,\n";
    for (name, about) in EVENTS {
        text += &line(&format!("    MESH_EVENT_{},", name.to_uppercase()), about);
    }
    text += "};\n";
    let mut checks = String::new();
    for Record { c_name, about, bytes, fields, .. } in RECORDS {
        text += &format!("\n// {about}\ntypedef struct {c_name} {{\n");
        for &(offset, name, kind, about) in *fields {
            let declaration = match kind {
                U32 => format!("uint32_t {name}"),
                U64 | Size => format!("uint64_t {name}"),
                Address(of) => format!("{of} *{name}"),
                Rings => format!("mesh_ring {name}[MESH_MAX_PORTS]"),
            };
            text += &line(&format!("    {declaration};"), about);
            checks += &format!("MESH_ASSERT(offsetof({c_name}, {name}) == {offset});\n");
        }
        text += &format!("}} {c_name};\nMESH_ASSERT(sizeof({c_name}) == {bytes});\n");
    }
    text + &format!("\n// NVRTC has no offsetof.\n#ifndef __CUDACC_RTC__\n{checks}#endif\n")
}

fn rust_enum(about: &str, name: &str, variants: &[(&str, &str)]) -> String {
    let mut text = format!(
        "\n/// {about}\n#[derive(Clone, Copy, Debug, PartialEq, Eq)]\npub(super) enum {name} {{\n"
    );
    for (number, (variant, about)) in (1..).zip(variants) {
        text += &line(&format!("    {variant} = {number},"), about);
    }
    let all: String =
        variants.iter().map(|(variant, _)| format!("        Self::{variant},\n")).collect();
    text + &format!(
        "}}\n\nimpl {name} {{\n    pub(super) const ALL: &[Self] = &[\n{all}    ];\n}}\n"
    )
}

pub(crate) fn rust() -> String {
    let mut text =
        format!("//! {NOTICE}\n\n#![cfg_attr(not(feature = \"cuda\"), allow(dead_code))]\n\n");
    text += "use std::mem::offset_of;\nuse std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};\n\nuse zerocopy::FromBytes;\n\n";
    for (name, ty, value, about) in CONSTANTS {
        text += &line(&format!("pub(crate) const {name}: {ty} = {value};"), about);
    }
    text += &rust_enum("Why the loop left.", "Ending", ENDINGS);
    text += &rust_enum("What a recording holds.", "EventKind", EVENTS);
    let mut checks = String::new();
    for Record { c_name, rust_name, about, is_atomic, bytes, fields } in RECORDS {
        text += &format!("\n/// `{c_name}`. {about}\n");
        text += if *is_atomic { "" } else { "#[derive(Clone, Copy, Default, FromBytes)]\n" };
        text += &format!("#[repr(C)]\npub(super) struct {rust_name} {{\n");
        for &(offset, name, kind, about) in *fields {
            let ty = match (kind, *is_atomic) {
                (U32, true) => "AtomicU32",
                (U64, true) => "AtomicU64",
                (U32, false) => "u32",
                (U64, false) => "u64",
                (Size | Address(_), true) => "AtomicUsize",
                (Size | Address(_), false) => "usize",
                (Rings, _) => "[PortRing; MAX_PORTS]",
            };
            text += &line(&format!("    pub {name}: {ty},"), about);
            checks += &format!("    assert!(offset_of!({rust_name}, {name}) == {offset});\n");
        }
        text += "}\n";
        checks += &format!("    assert!(size_of::<{rust_name}>() == {bytes});\n");
    }
    text + &format!("\nconst _: () = {{\n{checks}}};\n")
}

#[test]
fn the_committed_files_are_current() {
    for (path, text) in [(C_PATH, c()), (RUST_PATH, rust())] {
        let committed = std::fs::read_to_string(crate::root().join(path)).unwrap();
        assert!(committed == text, "{path} is stale: run `cargo xtask ptx`");
    }
}
