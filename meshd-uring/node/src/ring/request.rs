//! What the ring asks of io_uring or epoll, and what it hears back.

use rustix::io::Errno;
use rustix::net::SocketAddrAny;

/// A socket has at most one of each in flight. Two sends could interleave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    Connect,
    Watch,
    Send,
    Receive,
}

impl Operation {
    /// In the order of their numbers.
    pub(super) const ALL: [Self; 4] = [Self::Connect, Self::Watch, Self::Send, Self::Receive];

    pub(super) fn bit(self) -> u8 {
        1 << self as u8
    }
}

/// An operation with its memory, which the caller gives up until it has taken the completion.
#[derive(Clone, Copy)]
pub(super) enum Request {
    Connect(*const SocketAddrAny),
    Watch,
    Send(*const u8, u32),
    Receive(*mut u8, u32),
    /// It fails with `AGAIN` where io_uring would wait. To epoll, whose waits hold nothing, it is a receive.
    TryReceive(*mut u8, u32),
}

impl Request {
    pub(super) fn operation(self) -> Operation {
        match self {
            Self::Connect(_) => Operation::Connect,
            Self::Watch => Operation::Watch,
            Self::Send(..) => Operation::Send,
            Self::Receive(..) | Self::TryReceive(..) => Operation::Receive,
        }
    }
}

/// Every request gets exactly one, also when it is cancelled.
pub(super) struct Completion {
    pub slot: usize,
    pub operation: Operation,
    /// The bytes that were moved.
    pub result: Result<usize, Errno>,
}
