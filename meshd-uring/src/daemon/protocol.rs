//! Every request that the daemon serves. Those that the library has no use for are defined here.

use mesh_core::MemberId;
use meshd_client::control::protocol::{Attach, Claim, Lease, Open, OpenPort, Reserve, Retire};
use meshd_client::control::protocol::{GetLastWord, NoteFailure, Release, Serve, Visit, Wait};
use meshd_client::impl_call;
use meshd_client::ranks::protocol::TakeSeat;
use meshd_node::timeline::Label;
use serde::{Deserialize, Serialize};

use super::events::Event;

/// The oldest comes first.
#[derive(Serialize)]
pub(crate) struct ListEvents;
impl_call!(ListEvents as "Events" => Vec<Event>);

/// The events of programs and ranks. They come apart, since the first release's `mesh` knows no such kind.
#[derive(Serialize)]
pub(crate) struct ListFailures;
impl_call!(ListFailures as "Failures" => Vec<Event>);

/// The flight recorder with the next higher number. Its descriptor comes with the reply.
#[derive(Serialize, Deserialize)]
pub(crate) struct NextRecorder {
    pub after: u64,
}
impl_call!(NextRecorder as "Recorder" => Option<Label>);

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Status,
    Subscribe,
    Events,
    ResetTails,
    Recorder(NextRecorder),
    Port(OpenPort),
    Down,
    Open(Open),
    Stock,
    Reserve(Reserve),
    Release(Release),
    Claim(Claim),
    Wait(Wait),
    Lease(Lease),
    Attach(Attach),
    Serve(Serve),
    Visit(Visit),
    Services,
    Retire(Retire),
    LastWord(GetLastWord),
    NoteFailure(NoteFailure),
    Failures,
    TakeSeat(TakeSeat),
}

impl Request {
    /// Whether the daemon of member `me` keeps the connection after its reply.
    pub(super) fn stays_open(&self, me: MemberId) -> bool {
        match self {
            Self::Open(Open { member, .. }) => *member != me.index(),
            Self::Reserve(_) | Self::Release(_) | Self::Claim(_) | Self::Lease(_) => true,
            Self::Wait(_) | Self::TakeSeat(_) => true,
            Self::Subscribe | Self::Port(_) | Self::Attach(_) | Self::Serve(_) => true,
            Self::Status | Self::Events | Self::ResetTails | Self::Recorder(_) => false,
            Self::Down | Self::Stock | Self::Visit(_) | Self::Services | Self::Retire(_) => false,
            Self::LastWord(_) | Self::NoteFailure(_) | Self::Failures => false,
        }
    }
}

#[test]
fn the_messages_are_as_released() {
    use meshd_client::control::protocol::{JoinRefusal, PortRefusal};
    use meshd_client::control::{Grant, Placement, Presence, Status, Stock};

    golden::check(
        "control.txt",
        &[
            ("request", golden::message::<Request>),
            ("status", golden::message::<Status>),
            ("counts, within a status", golden::message::<meshd_client::port::Counts>),
            ("events", golden::message::<Vec<Event>>),
            ("recorder", golden::message::<Label>),
            ("stock", golden::message::<Stock>),
            ("grant", golden::message::<Option<Grant>>),
            ("lease", golden::message::<Placement>),
            ("presence", golden::message::<Presence>),
            ("kind of a refusal to attach", golden::message::<JoinRefusal>),
            ("kind of a refusal of a port", golden::message::<PortRefusal>),
        ],
    );
}
