//! The layout of a mailbox: the shared memory through which a process, or a kernel on a GPU, takes
//! part in a group that its daemon serves.
//!
//! The participant makes a request and the daemon answers it, one at a time. Each side writes its
//! fields, then its sequence word with release order. Every word has one writer, because a GPU's
//! read-modify-write on host memory is not atomic against the CPU.

use core::mem::offset_of;

use static_assertions::const_assert_eq;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::limits::MAX_MEMBERS;
use crate::{Completion, Entry, Epoch, MemberSet, Notice, Operation, Round, RoundError};

/// "MBOX", as a little-endian word.
pub const MAGIC: u32 = u32::from_le_bytes(*b"MBOX");
/// The version of this layout.
pub const VERSION: u32 = 1;

/// Where the [`Request`] is.
pub const REQUEST_OFFSET: usize = 0x40;
/// Where the [`Reply`] is.
pub const REPLY_OFFSET: usize = 0x80;
/// A `u32` that the daemon sets while it sleeps. A request then needs a byte on the socket too.
pub const DAEMON_ASLEEP_OFFSET: usize = 0xc0;
/// A `u32` that takes on a reply's sequence at its [`start_ns`](Reply::start_ns), for a kernel on a
/// GPU, which cannot read that clock.
pub const STARTED_OFFSET: usize = 0xc4;
/// A `u32` that takes on the open request's sequence when the daemon needs a state that
/// [lags](STATE_LAGS_OFFSET).
pub const STATE_WANTED_OFFSET: usize = 0xc8;
/// A `u32` that is set from the start if the daemon asks for a state that lags. The first release's
/// does not, so its participants put their state in the mailbox before every request.
pub const ASKS_FOR_STATE_OFFSET: usize = 0xcc;
/// A `u32` that is set from the start if the daemon heeds [`PART_MISSING_OFFSET`].
pub const AWAITS_PART_OFFSET: usize = 0xd0;
/// A `u32` that is set from the start if the daemon lends the group's own memory, for reading only.
pub const LENDS_OFFSET: usize = 0xd4;
/// A `u64`: where the latest result lies in that memory, or 0 if it is in the mailbox.
pub const LENT_AT_OFFSET: usize = 0xd8;
/// A `u64`: a request's sequence, and above it a bit for each 32nd of its result that is in the lent memory.
#[doc(hidden)]
pub const BLOCKS_OFFSET: usize = 0xe0;
/// A `u64`: where those blocks lie in that memory.
#[doc(hidden)]
pub const BLOCKS_AT_OFFSET: usize = 0xe8;
/// A `u32` that the participant sets while it sleeps on a futex at [`Reply::sequence`].
pub const PARTICIPANT_ASLEEP_OFFSET: usize = 0x100;
/// A `u32` that the participant's process sets once the daemon has died, for a kernel on a GPU,
/// which cannot watch the socket.
pub const DAEMON_LOST_OFFSET: usize = 0x104;
/// A `u32` that the participant sets while its state is elsewhere, and the mailbox has an older one.
/// It wakes the daemon after clearing this, as after a request.
pub const STATE_LAGS_OFFSET: usize = 0x108;
/// A `u32`: how many bytes at the end of the open request's part the participant has yet to write. It
/// wakes the daemon after lowering this.
pub const PART_MISSING_OFFSET: usize = 0x10c;
/// A `u32` that the participant sets while it reads results in the memory that it was lent.
pub const BORROWS_OFFSET: usize = 0x110;
/// A `u32`: the sequence of a request for which the participant wants to hear of [blocks](BLOCKS_OFFSET).
#[doc(hidden)]
pub const WANTS_BLOCKS_OFFSET: usize = 0x114;
/// A `u32` per member id: the length of its part in the latest all-gather.
pub const LENGTHS_OFFSET: usize = 0x140;
/// The first byte past the fixed fields.
pub const FIXED_SIZE: usize = LENGTHS_OFFSET + 4 * MAX_MEMBERS;

/// In [`Request::operation`]: wait to enter the group. It is the first request, and the one that
/// follows [`ReplyKind::Evicted`].
pub const ENTER: u32 = 0;
/// In [`Request::operation`]: a last barrier, during which nobody enters the group.
pub const CLOSE: u32 = 0xff;

/// At offset 0, written once by the daemon. The three regions are aligned to 64 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Header {
    /// [`MAGIC`]
    pub magic: u32,
    /// [`VERSION`]
    pub version: u32,
    /// The id of the member that serves this mailbox.
    pub member: u32,
    /// Members in the roster.
    pub roster_size: u32,
    /// Where the participant writes its part.
    pub part_offset: u64,
    /// The longest part.
    pub part_capacity: u64,
    /// Where the daemon writes the result.
    pub result_offset: u64,
    /// The longest result.
    pub result_capacity: u64,
    /// Where the replicated state is. It is the daemon's while a request is open, to hand to a
    /// newcomer or to fill on entry, and the participant's otherwise.
    pub state_offset: u64,
    /// The length of the state.
    pub state_len: u64,
}

/// Written by the participant.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Request {
    /// One more than the last request's, wrapping. Starts at 0.
    pub sequence: u32,
    /// [`ENTER`], [`CLOSE`] or an [`Operation::code`](crate::Operation::code).
    pub operation: u32,
    /// The length of the part.
    pub len: u32,
}

/// Written by the daemon.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Reply {
    /// That of the request it answers.
    pub sequence: u32,
    /// A [`ReplyKind`].
    pub kind: u32,
    /// The round that ended or, on entry, the round to publish next.
    pub round: u64,
    /// The group's epoch.
    pub epoch: u64,
    /// Who is in the result or, on entry, in the group. Bit k stands for member k.
    pub participants: u64,
    /// The members that an error names. Beside a result it is this one, whose part was skipped and
    /// would not have matched.
    pub culprits: u64,
    /// The length of the result.
    pub len: u64,
    /// When the next round starts on `CLOCK_MONOTONIC`, or 0 if it has. An earlier request waits.
    pub start_ns: u64,
    /// The [`Operation::code`] of the result.
    pub operation: u32,
    /// 1 if the next round has been skipped already, so that its part will not be read.
    pub behind: u32,
}

impl Reply {
    /// The news that it carries. An invalid request has none.
    pub fn notice(&self) -> Option<Notice> {
        let (round, epoch) = (Round(self.round), Epoch(self.epoch));
        let [participants, culprits] = [self.participants, self.culprits].map(MemberSet::from_bits);
        let entered =
            |handed_over| Notice::Entered(Entry { round, epoch, participants, handed_over });
        let operation = Operation::from_code(self.operation);
        let completed =
            |error| Notice::Completed(Completion { round, epoch, participants, error, operation });
        Some(match ReplyKind::ALL.get(self.kind as usize)? {
            ReplyKind::Result if culprits.is_empty() => completed(None),
            ReplyKind::Entered => entered(false),
            ReplyKind::HandedOver => entered(true),
            ReplyKind::Evicted => Notice::Evicted,
            ReplyKind::Result | ReplyKind::Mismatch => {
                completed(Some(RoundError::Mismatch(culprits)))
            }
            ReplyKind::RootLost => completed(Some(RoundError::RootLost)),
            ReplyKind::TooLarge => completed(Some(RoundError::TooLarge)),
            ReplyKind::Empty => completed(Some(RoundError::Empty)),
            ReplyKind::Refused => Notice::Refused(culprits),
            ReplyKind::Invalid => return None,
        })
    }
}

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReplyKind {
    /// The round completed, and its result is in place.
    Result = 0,
    /// The participant is in, and its state is untouched: it founds or resumes the group.
    Entered = 1,
    /// The participant is in, and the state region holds the group's state.
    HandedOver = 2,
    /// The group may have gone on without this participant, whose last result is void unless it
    /// was stable. It asks to [`ENTER`] again.
    Evicted = 3,
    /// The round failed for everyone: the culprits differ in operation, type or length.
    Mismatch = 4,
    /// The round failed for everyone: the broadcast's root is not a participant.
    RootLost = 5,
    /// The round failed for everyone: its result would pass the limit.
    TooLarge = 6,
    /// No entry: the culprits joined with another part capacity, state length or period.
    Refused = 7,
    /// The request makes no sense, and nothing was published.
    Invalid = 8,
    /// The round failed for everyone: every part was late or lost.
    Empty = 9,
}

impl ReplyKind {
    /// Every kind, in the order of their codes.
    pub const ALL: &[Self] = &[
        Self::Result,
        Self::Entered,
        Self::HandedOver,
        Self::Evicted,
        Self::Mismatch,
        Self::RootLost,
        Self::TooLarge,
        Self::Refused,
        Self::Invalid,
        Self::Empty,
    ];
}

const_assert_eq!(size_of::<Header>(), REQUEST_OFFSET);
const_assert_eq!(size_of::<Request>(), 12);
const_assert_eq!(size_of::<Reply>(), 64);
const_assert_eq!(offset_of!(Request, sequence), 0);
const_assert_eq!(offset_of!(Reply, sequence), 0);
const_assert_eq!(FIXED_SIZE % 64, 0);
