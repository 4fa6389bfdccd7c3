//! What a client may ask of its daemon.
//!
//! A connection carries one request and its reply, and then is whatever was asked for: a stream to a
//! helper, a lease, a mailbox's doorbell, a port's end, or a named helper's line for its visitors.

use std::io::Read;

use mesh_core::JoinError;
use mesh_core::limits::MAX_GROUPS;
use serde::{Deserialize, Serialize};

use super::call::RefusalKind;
use super::{Attachment, Demand, Grant, Holder, Placement, Status, Stock, frame};
use crate::impl_call;
use crate::port::Shape;

#[derive(Serialize)]
pub struct GetStatus;
impl_call!(GetStatus as "Status" => Status);

/// The first reply is the status. Another comes whenever the view, the quorum or a link has changed,
/// and at least each second, with `None` if there is no news.
#[derive(Serialize)]
pub struct Subscribe;
impl_call!(Subscribe as "Subscribe" => Option<Status>);

/// Starts the tails afresh.
#[derive(Serialize)]
pub struct ResetTails;
impl_call!(ResetTails as "ResetTails" => ());

/// Takes an end of a port until the client hangs up. The port's descriptor comes with the reply.
#[derive(Serialize, Deserialize)]
pub struct OpenPort {
    pub name: String,
    pub writes: bool,
    /// With this, it makes the port.
    pub shape: Option<Shape>,
}
impl_call!(OpenPort as "Port" => (), PortRefusal);

/// Stops the fleet. The connection closes as the daemon ends.
/// After the reply, the bits of any members that did not confirm it follow in one more message.
#[derive(Serialize)]
pub struct Down;
impl_call!(Down as "Down" => ());

/// Starts a helper on a member, at the other end of this connection.
#[derive(Serialize, Deserialize)]
pub struct Open {
    pub member: usize,
    /// No silence ends the stream, since its ends keep time themselves.
    #[serde(default)]
    pub is_patient: bool,
    /// A last word with this token ends the stream. A refused connection then does not.
    #[serde(default)]
    pub token: Option<Token>,
}
impl_call!(Open as "Open" => ());

pub type Token = [u8; 16];

/// The cause that an agent's last word gave, if one with this token has come.
#[derive(Serialize, Deserialize)]
pub struct GetLastWord(pub Token);
impl_call!(GetLastWord as "LastWord" => Option<u8>);

#[derive(Serialize)]
pub struct GetStock;
impl_call!(GetStock as "Stock" => Stock);

/// It is granted if all of it is free, and is then the client's until it hangs up. More of these,
/// and [`Release`], may follow on the same connection.
#[derive(Serialize, Deserialize)]
pub struct Reserve(pub Demand);
impl_call!(Reserve as "Reserve" => Option<Grant>);

/// Gives back grants of this connection, each named by its first node rank. It has no reply.
#[derive(Serialize, Deserialize)]
pub struct Release(pub Vec<u32>);
impl_call!(Release as "Release" => ());

/// Until the client hangs up, tasks give way. All of them do for a job's claim, and for a task's
/// claim those that have none.
#[derive(Serialize, Deserialize)]
pub struct Claim(pub Holder);
impl_call!(Claim as "Claim" => ());

/// Takes that many SMs, or all that are free, until the client hangs up.
#[derive(Serialize, Deserialize)]
pub struct Lease {
    pub sms: Option<u32>,
}
impl_call!(Lease as "Lease" => Placement);

/// Joins a group until the client hangs up. The mailbox's descriptor comes with the reply. That of
/// the group's memory follows in a message of its own, if the mailbox says that it is lent.
#[derive(Serialize, Deserialize)]
pub struct Attach(pub Attachment);
impl_call!(Attach as "Attach" => (), JoinRefusal);

/// Takes a name until the client hangs up. It is then sent each visitor's socket.
#[derive(Serialize, Deserialize)]
pub struct Serve(pub String);
impl_call!(Serve as "Serve" => ());

/// If the helper of that name is here, it takes over the other end of this connection.
#[derive(Serialize, Deserialize)]
pub struct Visit(pub String);
impl_call!(Visit as "Visit" => Presence);

#[derive(Serialize)]
pub struct ListNames;
impl_call!(ListNames as "Services" => Vec<String>);

/// Gives a name up for good.
#[derive(Serialize, Deserialize)]
pub struct Retire(pub String);
impl_call!(Retire as "Retire" => ());

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Presence {
    Here,
    Absent,
    Retired,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PortRefusal {
    NoSuchPort,
}

/// Each [`JoinError`] that only the daemon can find.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JoinRefusal {
    AlreadyJoined,
    Full,
    Memory,
    NotInRoster,
}

impl JoinRefusal {
    const ALL: [Self; 4] = [Self::AlreadyJoined, Self::Full, Self::Memory, Self::NotInRoster];

    pub fn of(error: JoinError) -> Option<Self> {
        Self::ALL.into_iter().find(|&kind| JoinError::from(kind) == error)
    }
}

impl From<JoinRefusal> for JoinError {
    fn from(kind: JoinRefusal) -> Self {
        match kind {
            JoinRefusal::AlreadyJoined => Self::AlreadyJoined,
            JoinRefusal::Full => Self::Full(MAX_GROUPS),
            JoinRefusal::Memory => Self::Memory,
            JoinRefusal::NotInRoster => Self::NotInRoster,
        }
    }
}

// A daemon of the first release sends no kinds. Its texts can no longer change, so they stand in.

impl RefusalKind for PortRefusal {
    fn read(from: impl Read, text: &str) -> Option<Self> {
        let released = || text.starts_with("no port is called").then_some(Self::NoSuchPort);
        frame::read(from).ok().or_else(released)
    }
}

impl RefusalKind for JoinRefusal {
    fn read(from: impl Read, text: &str) -> Option<Self> {
        frame::read(from).ok().or(match text {
            "this member is in a group of that name already; choose another name" => {
                Some(Self::AlreadyJoined)
            }
            "this member is in 32 groups (MAX_GROUPS); leave one first" => Some(Self::Full),
            "the group needs more memory than it was given" => Some(Self::Memory),
            "a declared participant is not in the roster" => Some(Self::NotInRoster),
            _ => None,
        })
    }
}

/// For the events: a program has failed on this member.
#[derive(Serialize, Deserialize)]
pub struct NoteFailure {
    pub group: String,
    pub cause: String,
}
impl_call!(NoteFailure as "NoteFailure" => ());

/// For as long as the connection is open, a task or a job waits for a job that it has started here.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wait {
    pub work: String,
    /// What it holds meanwhile, in the whole fleet.
    pub slots: u32,
}
impl_call!(Wait as "Wait" => ());
