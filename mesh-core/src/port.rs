//! The layout of a port: a ring of records in shared memory, with one writer and one reader.
//!
//! The cursors count records and wrap. Each side fills or reads slots, and then moves its cursor
//! with release order. Every word has one writer, as in a [mailbox](crate::mailbox). The writer never
//! overwrites: a record that finds the ring full is an overrun, and leaves a gap in the sequence.

use core::mem::offset_of;

use static_assertions::const_assert_eq;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// "PORT", as a little-endian word.
pub const MAGIC: u32 = u32::from_le_bytes(*b"PORT");
/// The version of this layout.
pub const VERSION: u32 = 1;

/// A `u32` that is set once the port's maker is done with it.
pub const CLOSED_OFFSET: usize = 0x20;
/// Where the [`Progress`] is.
pub const PROGRESS_OFFSET: usize = 0x40;
/// The reader's cursor, a `u32`.
pub const READ_OFFSET: usize = 0xc0;
/// Where the first slot is. Each is a [`Stamp`] and then the record's bytes.
pub const SLOTS_OFFSET: usize = 0x100;

/// At offset 0, written once.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Header {
    /// [`MAGIC`]
    pub magic: u32,
    /// [`VERSION`]
    pub version: u32,
    /// Bytes in a record.
    pub record_len: u32,
    /// Bytes from one slot to the next, a multiple of 64.
    pub stride: u32,
    /// A power of two.
    pub slots: u32,
}

/// The writer's.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Progress {
    /// The cursor past the last record.
    pub written: u32,
    /// The cursor past the last that is stable or void.
    pub settled: u32,
    /// All the records so far, overruns included.
    pub offered: u64,
    /// Those that found the ring full.
    pub overruns: u64,
    /// Those that were made void.
    pub voided: u64,
}

/// What comes before a record's bytes.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Stamp {
    /// How many were offered before it.
    pub sequence: u64,
    /// The round that it is from.
    pub round: u64,
    /// 1 if its writer was evicted before it was stable.
    pub is_void: u32,
    /// Zero.
    pub reserved: [u32; 3],
}

const_assert_eq!(offset_of!(Progress, offered), 8);
const_assert_eq!(size_of::<Stamp>(), 32);
