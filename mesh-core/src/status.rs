//! The layout of the status block: a file that any process maps and reads with no system call.
//!
//! The header and each record have a sequence counter that is odd during an update. A reader
//! copies the fields, and tries again unless the counter was even and the same before and after.

use core::mem::offset_of;

use static_assertions::{const_assert, const_assert_eq};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::limits::{MAX_GROUP_NAME, MAX_GROUPS, MAX_MEMBERS};

/// The block's first eight bytes.
pub const MAGIC: [u8; 8] = *b"MESHSTAT";
/// The version of this layout. Added tables and header fields leave it as it is.
pub const VERSION: u32 = 1;
/// Where member 0's record is.
pub const MEMBERS_OFFSET: usize = 0x240;
/// Where the first group's record is.
pub const GROUPS_OFFSET: usize = MEMBERS_OFFSET + MAX_MEMBERS * size_of::<MemberRecord>();
/// Where the first record of a tail is. That table's size follows the roster's.
pub const TAILS_OFFSET: usize = GROUPS_OFFSET + MAX_GROUPS * size_of::<GroupRecord>();
/// The member table's index in [`Header::tables`].
pub const MEMBER_TABLE: usize = 0;
/// The group table's index in [`Header::tables`].
pub const GROUP_TABLE: usize = 1;
/// The tail table's index in [`Header::tables`].
pub const TAIL_TABLE: usize = 2;
/// The length of [`TailRecord::histogram`].
pub const WAIT_BUCKETS: usize = 28;
/// In a field that names a member: none.
pub const NOBODY: u32 = u32::MAX;

/// At offset 0.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    /// [`MAGIC`]
    pub magic: [u8; 8],
    /// [`VERSION`]
    pub version: u32,
    /// 1 once all else is written, and 0 again after a clean exit.
    pub ready: u32,
    /// The size of the block.
    pub size: u32,
    /// The header's sequence counter.
    pub sequence: u32,
    /// This member's id.
    pub id: u32,
    /// The daemon's process id.
    pub pid: u32,
    /// `CLOCK_MONOTONIC` at the last update, in nanoseconds.
    pub heartbeat_ns: u64,
    /// A block whose heartbeat is older than this belongs to a dead or stopped daemon.
    pub dead_time_ns: u64,
    /// The number of the installed view, or 0.
    pub view: u64,
    /// Its members. Bit k stands for member k.
    pub view_members: u64,
    /// Its proposer.
    pub view_proposer: u32,
    /// 1 while this member is in the view and hears a quorum of it.
    pub quorum: u32,
    /// The member holding up the rounds, or [`NOBODY`].
    pub waiting_for: u32,
    /// How many of `tables` are in use.
    pub table_count: u32,
    /// Where the tables are.
    pub tables: [Table; 16],
    /// The longest that the member's loop was kept from its sockets.
    pub worst_stall_ns: u64,
    /// `CLOCK_MONOTONIC` when that ended.
    pub worst_stall_at_ns: u64,
}

/// The place and shape of one table.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Table {
    /// Of its first record, from the start of the block.
    pub offset: u32,
    /// Bytes from one record to the next.
    pub record_size: u32,
    /// Records it has room for.
    pub capacity: u32,
    /// Records in use.
    pub count: u32,
}

/// What this member knows of one member, itself included.
#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct MemberRecord {
    /// A [`MemberState`].
    pub state: u32,
    /// Compute capability, major * 10 + minor; 0 on the CPU backend.
    pub cc: u32,
    /// SMs its daemon runs programs on (cores, on the CPU backend).
    pub sms: u32,
    /// SMs it has.
    pub sms_total: u32,
    /// Blocks of a program on each SM.
    pub blocks_per_sm: u32,
    /// Mean round trip to it over the last second.
    pub rtt_us: f32,
    /// Mean over the last second of how long after this member's part its part arrived.
    pub wait_us: f32,
    /// Its rounds received in the last second.
    pub rounds: u32,
    /// Its round counter as last mirrored here, summed over its groups.
    pub round: u64,
    /// Device name, NUL padded.
    pub gpu: [u8; 32],
    /// Host architecture, NUL padded.
    pub arch: [u8; 16],
    /// Hostname, NUL padded.
    pub host: [u8; 32],
    /// Low byte: [`BACKEND_CUDA`] or [`BACKEND_CPU`].
    pub backend: u32,
    /// The record's sequence counter.
    pub sequence: u32,
}

/// In [`MemberRecord::backend`].
pub const BACKEND_CUDA: u32 = 0;
/// In [`MemberRecord::backend`]. 1 and 2 are reserved.
pub const BACKEND_CPU: u32 = 3;

/// A group that this member takes part in.
#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct GroupRecord {
    /// NUL padded.
    pub name: [u8; MAX_GROUP_NAME],
    /// 0 until this member has entered.
    pub epoch: u64,
    /// The last round completed here.
    pub round: u64,
    /// Bit k stands for member k.
    pub participants: u64,
    /// Who owes the next round, or has yet to arrive.
    pub owing: u64,
    /// How long they have been waited for.
    pub waited_ns: u64,
    /// 0 for none.
    pub period_ns: u64,
    /// Zero.
    pub reserved: [u32; 3],
    /// The record's sequence counter.
    pub sequence: u32,
}

/// How one member has kept time in one group. A wait is from a round's first part to this member's.
#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct TailRecord {
    /// The group's name, NUL padded.
    pub group: [u8; MAX_GROUP_NAME],
    /// The member's id.
    pub member: u32,
    /// 1 once the block's own member has left the group.
    pub ended: u32,
    /// The rounds counted.
    pub rounds: u64,
    /// The deadlines that it missed.
    pub missed: u64,
    /// The longest wait for it.
    pub worst_ns: u64,
    /// The round of that wait.
    pub worst_round: u64,
    /// How long it computed in that round.
    pub worst_computing_ns: u64,
    /// The sum, over the rounds, of the time from the start until it published.
    pub computing_ns: u64,
    /// The sum of the rest of the time until its part was here.
    pub transit_ns: u64,
    /// Bucket k counts the other waits that were under 2^k microseconds, and the last all the rest.
    pub histogram: [u64; WAIT_BUCKETS],
    /// Zero.
    pub reserved: [u32; 7],
    /// The record's sequence counter.
    pub sequence: u32,
}

/// How a member stands, as seen from here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemberState {
    /// None of the others, which includes silent for the dead time.
    Absent = 0,
    /// The link is up and JOIN has been exchanged.
    Linked = 1,
    /// Linked, beating, and in the fleet's view.
    Up = 2,
    /// Up, but silent for over a third of the dead time.
    Suspect = 3,
}

/// The name of each [`MemberState`], by its code.
pub const STATE_NAMES: [&str; 4] = ["absent", "linked", "up", "suspect"];

/// The type of a field of [`MemberRecord`]. Numbers are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FieldType {
    /// `u32`
    U32,
    /// `u64`
    U64,
    /// `f32`
    F32,
    /// This many bytes of NUL padded text.
    Text(usize),
}

impl FieldType {
    /// Bytes in a field of this type.
    pub const fn size(self) -> usize {
        match self {
            Self::U32 | Self::F32 => 4,
            Self::U64 => 8,
            Self::Text(len) => len,
        }
    }
}

/// One field of [`MemberRecord`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    /// As in the record, the C header and `mesh status --json`.
    pub name: &'static str,
    /// From the start of the record.
    pub offset: usize,
    /// What is there.
    pub kind: FieldType,
}

/// Lists the fields, and holds the record to each one's offset and size at compile time.
macro_rules! member_fields {
    ($($offset:literal $name:ident $kind:expr,)*) => {
        /// The fields of [`MemberRecord`] in order, without its sequence counter.
        pub const MEMBER_FIELDS: [Field; 13] =
            [$(Field { name: stringify!($name), offset: $offset, kind: $kind }),*];
        $(
            const_assert_eq!(offset_of!(MemberRecord, $name), $offset);
            const_assert_eq!(field_size(|record| &record.$name), $kind.size());
        )*
    };
}

const fn field_size<T>(_: fn(&MemberRecord) -> &T) -> usize {
    size_of::<T>()
}

member_fields! {
    0x00 state FieldType::U32,
    0x04 cc FieldType::U32,
    0x08 sms FieldType::U32,
    0x0c sms_total FieldType::U32,
    0x10 blocks_per_sm FieldType::U32,
    0x14 rtt_us FieldType::F32,
    0x18 wait_us FieldType::F32,
    0x1c rounds FieldType::U32,
    0x20 round FieldType::U64,
    0x28 gpu FieldType::Text(32),
    0x48 arch FieldType::Text(16),
    0x58 host FieldType::Text(32),
    0x78 backend FieldType::U32,
}

const_assert!(cfg!(target_endian = "little"));
const_assert_eq!(offset_of!(MemberRecord, sequence), 0x7c);
const_assert_eq!(size_of::<MemberRecord>(), 0x80);
const_assert_eq!(offset_of!(GroupRecord, sequence), 0x7c);
const_assert_eq!(size_of::<GroupRecord>(), 0x80);
const_assert_eq!(offset_of!(TailRecord, histogram), 0x80);
const_assert_eq!(offset_of!(TailRecord, sequence), 0x17c);
const_assert_eq!(offset_of!(Header, worst_stall_ns), 0x150);
const_assert_eq!(offset_of!(Header, ready), 0x0c);
const_assert_eq!(offset_of!(Header, heartbeat_ns), 0x20);
const_assert_eq!(offset_of!(Header, tables), 0x50);
const_assert!(size_of::<Header>() <= MEMBERS_OFFSET);

/// `text` in a NUL padded field, cut at a character boundary if it is too long.
pub fn pad<const N: usize>(text: &str) -> [u8; N] {
    let kept = text.floor_char_boundary(N);
    let mut field = [0; N];
    field[..kept].copy_from_slice(&text.as_bytes()[..kept]);
    field
}

/// The text in a NUL padded field, as far as it is UTF-8.
pub fn unpad(field: &[u8]) -> &str {
    let text = field.split(|&byte| byte == 0).next().unwrap_or_default();
    text.utf8_chunks().next().map_or("", |chunk| chunk.valid())
}
