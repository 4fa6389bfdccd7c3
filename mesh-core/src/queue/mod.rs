//! The layout of a queue's shared segment: a cache of work that a server fills and others take from.
//!
//! A [`Header`], five words that change, the [`Tables`], a [`State`] for each slot, and the slots.

mod slot;
mod tables;

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use slot::{INLINE, Progress, Slot, State, Verdict, Work};
pub use tables::{App, Assignment, PlanClass, Platform, Processors, Tables, Version};

/// "WORK", as a little-endian word.
pub const MAGIC: u32 = u32::from_le_bytes(*b"WORK");
/// The version of this layout.
pub const VERSION: u32 = 1;

/// A `u32` that becomes 1 once all else is written.
pub const READY_OFFSET: usize = 0x80;
/// A `u32` that is odd while the tables change.
pub const TABLES_SEQUENCE_OFFSET: usize = 0x84;
/// The bits of the [`Processors`] for which there is work.
pub const PROCESSORS_OFFSET: usize = 0x88;
/// A `u32` from which on all slots are empty.
pub const USED_OFFSET: usize = 0x8c;
/// A `u32` that changes, with a futex wake, whenever slots have been filled.
pub const FILLS_OFFSET: usize = 0x90;
/// A `u32` on which the server sleeps. Takers raise it to 1 with news, and to 2 for want of work.
pub const BELL_OFFSET: usize = 0xc0;
/// Four `u32`: how many records the platforms, the apps, the versions and the assignments have.
pub const COUNTS_OFFSET: usize = 0x100;

/// Apps in a queue, and versions of them.
pub const MAX_QUEUE_APPS: u32 = 1024;
/// Batches of a queue that have work left.
pub const MAX_BATCHES: u32 = 4096;
/// Tasks that run, and that are ready to.
pub const MAX_SLOTS: u32 = 32_768;

/// An array of records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Section {
    /// Of the first.
    pub offset: u32,
    /// Of each.
    pub record_len: u32,
    /// How many there is room for.
    pub capacity: u32,
}

impl Section {
    const fn of<Record>(offset: u32, capacity: u32) -> Self {
        let [low, high, ..] = size_of::<Record>().to_le_bytes();
        Self { offset, record_len: u32::from_le_bytes([low, high, 0, 0]), capacity }
    }

    const fn end(self) -> u32 {
        (self.offset + self.record_len * self.capacity).next_multiple_of(64)
    }

    /// The offset of a record.
    pub const fn at(self, index: usize) -> usize {
        assert!(index < self.capacity as usize);
        self.offset as usize + index * self.record_len as usize
    }
}

/// At offset 0, written once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    /// [`MAGIC`]
    pub magic: u32,
    /// [`VERSION`]
    pub version: u32,
    /// Of the whole segment.
    pub len: u32,
    /// Of [`Platform`].
    pub platforms: Section,
    /// Of [`App`].
    pub apps: Section,
    /// Of [`Version`].
    pub versions: Section,
    /// Of [`Assignment`].
    pub assignments: Section,
    /// Of [`State`], apart from the slots so that a scan stays in the cache.
    pub states: Section,
    /// Of [`Slot`].
    pub slots: Section,
}

/// Why a reader must not use a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unusable {
    /// The ready flag is not set.
    #[error("the queue's segment is not ready")]
    NotReady,
    /// A size or a capacity is not what this reader was built with.
    #[error("the queue's segment has another layout; use a daemon and a library of one release")]
    Layout,
}

impl Header {
    /// That of this release.
    pub const OURS: Self = {
        let platforms = Section::of::<Platform>(0x140, 16);
        let apps = Section::of::<App>(platforms.end(), MAX_QUEUE_APPS);
        let versions = Section::of::<Version>(apps.end(), MAX_QUEUE_APPS);
        let assignments = Section::of::<Assignment>(versions.end(), MAX_BATCHES);
        let states = Section::of::<u64>(assignments.end(), MAX_SLOTS);
        let slots = Section::of::<Slot>(states.end(), MAX_SLOTS);
        let (magic, version, len) = (MAGIC, VERSION, slots.end());
        Self { magic, version, len, platforms, apps, versions, assignments, states, slots }
    };

    /// Given the ready word, and how many bytes are mapped.
    pub fn verify(&self, ready: u32, mapped: usize) -> Result<(), Unusable> {
        match ready {
            1 if *self == Self::OURS && mapped >= self.len as usize => Ok(()),
            1 => Err(Unusable::Layout),
            _ => Err(Unusable::NotReady),
        }
    }
}

static_assertions::const_assert!(size_of::<Header>() <= READY_OFFSET);

#[cfg(test)]
mod tests;
