//! What a rank and its daemon say to each other.

use serde::{Deserialize, Serialize};

use crate::impl_call;

/// Takes a rank's seat in a group until the client hangs up. The reply is the rank's id, with its page.
/// [`Request`]s and [`Notice`]s follow.
#[derive(Serialize, Deserialize)]
pub struct TakeSeat {
    pub group: String,
    pub rank: u32,
    pub size: u32,
    /// How recent its state is, as its last [`Decision`] said.
    pub progress: u64,
}
impl_call!(TakeSeat as "TakeSeat" => u64);

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// There is news in its page.
    Wake,
    /// Asks for a fifo to the rank with this id.
    Open(u64),
    /// Ends its share of a generation.
    Vote { generation: u64, is_done: bool, admits: bool },
    /// Whom it has long waited for.
    Wait(Option<Awaited>),
    /// Without this, its hanging up is a loss.
    Leave,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Awaited {
    Rank(u32),
    /// Whoever has yet to join, vote or send.
    Others,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Notice {
    /// With a fifo to the rank with this id, and that rank's page if it is on this member.
    Outgoing(u64),
    /// The same from that rank.
    Incoming(u64),
    /// Some of the ranks of the next decision. Without any, they are those of the last.
    Ranks(Vec<Seated>),
    Decided(Decision),
    /// If it was not lost, all that it sent has arrived.
    Departed {
        id: u64,
        is_lost: bool,
    },
    /// Who holds up the rank's wait.
    Blame(Blame),
    Evicted,
    Refused(String),
    /// By a group of another size or kind, which may be about to end.
    NameInUse(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seated {
    pub rank: u32,
    /// Of the process. One that takes the rank's place has another.
    pub id: u64,
    pub member: u8,
    pub has_state: bool,
}

/// It begins a generation: a set of ranks, which lasts until each has voted or gone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decision {
    pub generation: u64,
    /// Whether every vote on the last generation said that it was done.
    pub is_committed: bool,
    /// Of those that have the state. It grows with each commit.
    pub progress: u64,
    /// How many ranks were lost, and are not back.
    pub missing: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Blame {
    /// These keep it waiting, and wait for nobody themselves.
    Late(Vec<u32>),
    /// The group has not started, for want of these.
    Absent(Vec<u32>),
    /// The ranks wait for each other.
    Cycle,
}
