//! The daemon's Unix socket. A connection carries one request and its answer, and then is whatever
//! was asked for: a stream to a worker, a lease, a mailbox's doorbell, or a service's door.

mod client;
mod events;
pub(crate) mod message;
mod status;

use serde::{Deserialize, Serialize};

pub(crate) use client::Daemon;
pub(crate) use events::Event;
pub(crate) use status::{MemberStatus, Status};

/// The answer to each is a `Result` whose error is a line of text.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// Answered with a [`Status`].
    Status,
    /// Answered with a list of [`Event`], the oldest first.
    Events,
    /// Stops the fleet. The connection closes as the daemon ends.
    Down,
    /// Starts a worker on a member, at the other end of this connection.
    Open { member: usize },
    /// Answered with a `Placement` on that many SMs, or on all that are free. They are the
    /// client's until it hangs up.
    Lease { sms: Option<u32> },
    /// Joins a group until the client hangs up. The mailbox's descriptor comes with the answer.
    Attach(Attachment),
    /// Takes a name until the client hangs up. It is then sent each visitor's socket.
    Serve(String),
    /// Answered with a [`Presence`]. A service that is here takes over the other end.
    Visit(String),
    /// Answered with the names that are served.
    Services,
    /// Gives a name up for good.
    Retire(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Presence {
    Here,
    Absent,
    Retired,
}

/// A [`mesh_core::GroupSpec`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Attachment {
    pub group: String,
    pub participants: u64,
    pub declared_in_view: Option<u64>,
    pub part_capacity: usize,
    pub state_len: usize,
}
