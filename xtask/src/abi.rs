//! Generates kernels/mesh_abi.h: mesh-core's layouts and codes, for C.

use std::mem::offset_of;

use mesh_core::mailbox::{self, Header, Reply, ReplyKind, Request};
use mesh_core::port::{self, Progress};
use mesh_core::{ElementType, MemberId, Operation, Reduction};

pub(crate) const PATH: &str = "kernels/mesh_abi.h";

/// A name and an offset for each listed field of a record that starts at `$base`.
macro_rules! fields {
    ($record:ident at $base:expr; $($field:ident)*) => {
        [$((
            format!("{}_{}", stringify!($record), stringify!($field)).to_uppercase(),
            format!("{:#x}", $base + offset_of!($record, $field)),
        )),*]
    };
}

/// A title, and the names and values under it.
pub(crate) type Section = (&'static str, Vec<(String, String)>);

pub(crate) fn header() -> String {
    let sections = [
        ("Offsets in a mailbox. mesh-core/src/mailbox.rs has the protocol.", offsets()),
        ("Those for a state that is kept elsewhere until it is wanted.", state_offsets()),
        ("Offsets in a port. mesh-core/src/port.rs has the protocol.", port_offsets()),
        ("How a request ended.", reply_kinds()),
        (
            "What a request asks for.",
            [vec![("ENTER".into(), mailbox::ENTER.to_string())], operations()].concat(),
        ),
    ];
    format!(
        "// Generated from mesh-core by `cargo xtask ptx`. Do not edit.\n\n\
         #ifndef MESH_ABI_H\n#define MESH_ABI_H\n{}\n#endif\n",
        defines("MESH", sections)
    )
}

pub(crate) fn defines(prefix: &str, sections: impl IntoIterator<Item = Section>) -> String {
    let mut text = String::new();
    for (title, definitions) in sections {
        text += &format!("\n// {title}\n");
        for (name, value) in definitions {
            text += &format!("#define {prefix}_{name} {value}\n");
        }
    }
    text
}

pub(crate) fn offsets() -> Vec<(String, String)> {
    let mut offsets = Vec::from(fields!(Header at 0; magic version member roster_size
        part_offset part_capacity result_offset result_capacity state_offset state_len));
    offsets.extend(fields!(Request at mailbox::REQUEST_OFFSET; sequence operation len));
    offsets.extend(fields!(Reply at mailbox::REPLY_OFFSET;
        sequence kind round epoch participants culprits len start_ns operation behind));
    let words = [
        ("DAEMON_ASLEEP", mailbox::DAEMON_ASLEEP_OFFSET),
        ("STARTED", mailbox::STARTED_OFFSET),
        ("PARTICIPANT_ASLEEP", mailbox::PARTICIPANT_ASLEEP_OFFSET),
        ("LENGTHS", mailbox::LENGTHS_OFFSET),
    ];
    offsets.extend(named(words));
    offsets
}

fn state_offsets() -> Vec<(String, String)> {
    named([
        ("STATE_WANTED", mailbox::STATE_WANTED_OFFSET),
        ("ASKS_FOR_STATE", mailbox::ASKS_FOR_STATE_OFFSET),
        ("STATE_LAGS", mailbox::STATE_LAGS_OFFSET),
    ])
}

fn named<const N: usize>(words: [(&str, usize); N]) -> Vec<(String, String)> {
    words.map(|(name, offset)| (name.into(), format!("{offset:#x}"))).into()
}

fn port_offsets() -> Vec<(String, String)> {
    let mut offsets = Vec::from(fields!(Progress at port::PROGRESS_OFFSET;
        written settled offered overruns voided));
    let words = [("PORT_READ", port::READ_OFFSET), ("PORT_SLOTS", port::SLOTS_OFFSET)];
    offsets.extend(named(words));
    offsets
}

pub(crate) fn reply_kinds() -> Vec<(String, String)> {
    let define = |&kind| (format!("KIND_{}", c_name(kind)), (kind as u32).to_string());
    ReplyKind::ALL.iter().map(define).collect()
}

/// An operation's code is the sum of a kind and its arguments, each at a place of its own.
pub(crate) fn operations() -> Vec<(String, String)> {
    let reduce = |reduction, element| Operation::AllReduce(reduction, element).code();
    let broadcast = |root| Operation::Broadcast(MemberId::new(root).expect("a small id")).code();
    let base = reduce(Reduction::Sum, ElementType::I32);
    let per_root = broadcast(1) - broadcast(0);
    let mut codes = vec![
        ("BARRIER".into(), Operation::Barrier.code().to_string()),
        ("ALL_GATHER".into(), Operation::AllGather.code().to_string()),
        ("ALL_REDUCE(reduction, type)".into(), format!("({base} + (reduction) + (type))")),
        ("BROADCAST(root)".into(), format!("({} + (root) * {per_root:#x})", broadcast(0))),
    ];
    let argument = |name, code: u32| (name, format!("{:#x}", code - base));
    for &reduction in Reduction::ALL {
        codes.push(argument(c_name(reduction), reduce(reduction, ElementType::I32)));
    }
    for &element in ElementType::ALL {
        codes.push(argument(c_name(element), reduce(Reduction::Sum, element)));
    }
    codes
}

/// `HandedOver` becomes `HANDED_OVER`.
fn c_name(variant: impl std::fmt::Debug) -> String {
    let mut name = String::new();
    for letter in format!("{variant:?}").chars() {
        if letter.is_uppercase() && !name.is_empty() {
            name.push('_');
        }
        name.push(letter.to_ascii_uppercase());
    }
    name
}

#[test]
fn the_committed_header_is_current() {
    let committed = std::fs::read_to_string(crate::root().join(PATH)).unwrap();
    assert!(committed == header(), "{PATH} is stale: run `cargo xtask ptx`");
}
