//! The daemon's Unix socket. A connection carries one request and its answer, and then is whatever
//! was asked for: a stream to a worker, a lease, a mailbox's doorbell, a port's end, or a service's door.

mod attachment;
mod client;
mod daemons;
mod events;
pub(crate) mod frame;
mod status;
mod stock;

use serde::{Deserialize, Serialize};

use crate::port::Shape;
pub(crate) use attachment::{Attachment, Timing};
pub(crate) use client::{Daemon, has_hung_up};
pub(crate) use daemons::{Daemons, NO_RUNNERS, each};
pub(crate) use events::Event;
pub(crate) use status::{IoInUse, MemberStatus, PortStatus, Status, TailStatus};
pub(crate) use stock::{Demand, Gpu, Grant, Holder, LeastGpu, Stock};

/// How the answer begins if there is none of that name.
pub(crate) const NO_SUCH_PORT: &str = "no port is called";

/// The answer to each is a `Result` whose error is a line of text.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// Answered with a [`Status`].
    Status,
    /// Answered with a list of [`Event`], the oldest first.
    Events,
    /// Starts the tails afresh.
    ResetTails,
    /// Answered with the label of the recorder that has the next higher number, and its descriptor.
    Recorder { after: u64 },
    /// Takes an end of a port until the client hangs up, and with a `shape` makes the port. Its
    /// descriptor comes with the answer.
    Port { name: String, writes: bool, shape: Option<Shape> },
    /// Stops the fleet. The connection closes as the daemon ends.
    Down,
    /// Starts a worker on a member, at the other end of this connection. A patient one
    /// outlasts any silence, since its ends keep time themselves.
    Open {
        member: usize,
        #[serde(default)]
        is_patient: bool,
    },
    /// Answered with a [`Stock`].
    Stock,
    /// Answered with a [`Grant`] if all of it is free. That is the client's until it hangs up.
    Reserve(Demand),
    /// Until the client hangs up, tasks are granted nothing: no task for a job's claim, and for
    /// a task's only those that have one too.
    Claim(Holder),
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

#[cfg(feature = "commands")]
#[test]
fn the_messages_are_as_released() {
    use crate::golden;

    golden::check(
        "control.txt",
        &[
            ("request", golden::message::<Request>),
            ("status", golden::message::<Status>),
            ("counts, within a status", golden::message::<crate::port::Counts>),
            ("events", golden::message::<Vec<Event>>),
            ("recorder", golden::message::<crate::timeline::Label>),
            ("stock", golden::message::<Stock>),
            ("grant", golden::message::<Option<Grant>>),
            ("lease", golden::message::<crate::resident::Placement>),
            ("presence", golden::message::<Presence>),
        ],
    );
}
