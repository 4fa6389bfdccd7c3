//! A slot. The server writes it while it is empty, and its holder while it is reserved.

use static_assertions::const_assert_eq;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The longest input or output that a slot holds. The server keeps longer ones.
pub const INLINE: usize = 168;

/// A slot's state word. Reserving is one compare-and-swap of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It has no task.
    Empty,
    /// It has one for anybody to take.
    Present {
        /// Not 0, and new at each filling, so that a taker gets the task that it looked at.
        serial: u32,
    },
    /// A process has taken it.
    Reserved {
        /// Not 0.
        pid: u32,
        /// The server gives each taker its own, so a reused pid fools nobody.
        ticket: u32,
    },
}

impl State {
    /// From the word.
    pub const fn from_bits(bits: u64) -> Self {
        let [a, b, c, d, e, f, g, h] = bits.to_le_bytes();
        match (u32::from_le_bytes([e, f, g, h]), u32::from_le_bytes([a, b, c, d])) {
            (0, 0) => Self::Empty,
            (0, serial) => Self::Present { serial },
            (pid, ticket) => Self::Reserved { pid, ticket },
        }
    }

    /// The word.
    pub const fn bits(self) -> u64 {
        match self {
            Self::Empty => 0,
            Self::Present { serial } => serial as u64,
            Self::Reserved { pid, ticket } => (pid as u64) << 32 | ticket as u64,
        }
    }
}

/// What the server says of a task.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Work {
    /// Its batch's number in the queue.
    pub batch: u32,
    /// Its position in that, from 0.
    pub index: u32,
    /// What its user calls it.
    pub number: u64,
    /// How long an attempt may take, or 0.
    pub deadline_ns: u64,
    /// How long it is expected to take, or 0.
    pub estimate_ns: u64,
    /// When it was put here, on the monotonic clock.
    pub added_ns: u64,
    /// Higher goes first.
    pub priority: i32,
    /// Of its input, which is in the slot if it fits.
    pub input_len: u32,
    /// From 1.
    pub attempt: u32,
    /// Its [`App`](super::App)'s index.
    pub app: u16,
    /// [`NEEDS_RELIABLE`](Self::NEEDS_RELIABLE) and [`HAS_COMMAND`](Self::HAS_COMMAND).
    pub flags: u8,
    /// One more than the id of the member that had the last attempt, or 0.
    pub avoids: u8,
}

impl Work {
    /// It needs a member with a good recent record.
    pub const NEEDS_RELIABLE: u8 = 1;
    /// Its batch has words of a command, so it is not for workers.
    pub const HAS_COMMAND: u8 = 2;
}

/// What takers say of a task.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Progress {
    /// When it was reserved, or 0 just after that.
    pub began_ns: u64,
    /// Where it runs.
    pub member: u32,
    /// How many members found that they cannot run it. The coordinator writes it at any time.
    pub infeasible: u32,
    /// How long it took.
    pub duration_us: u64,
    /// 0 for success.
    pub exit_code: u8,
    /// Of the output that has replaced the input.
    pub output_len: u8,
    /// Zero.
    pub reserved: u16,
    /// A [`Verdict`], written last, or 0. The slot is then the server's again.
    pub verdict: u32,
}

/// How an attempt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Verdict {
    /// With an exit code.
    Exited = 1,
    /// It ran past its deadline.
    Overdue,
    /// Its member or its worker is gone.
    Lost,
    /// It never began, and does not count.
    Returned,
    /// No member can start it.
    Hopeless,
}

impl Verdict {
    /// From the word.
    pub fn from_bits(bits: u32) -> Option<Self> {
        let all = [Self::Exited, Self::Overdue, Self::Lost, Self::Returned, Self::Hopeless];
        all.into_iter().find(|&verdict| verdict as u32 == bits)
    }
}

/// A task that runs or is ready to.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Slot {
    /// The server's.
    pub work: Work,
    /// The takers'.
    pub progress: Progress,
    /// The input, and then the output.
    pub bytes: [u8; INLINE],
}

const_assert_eq!(size_of::<Slot>(), 256);
