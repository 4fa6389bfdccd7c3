//! The daemon's Unix socket, as its clients use it.

mod attachment;
pub(crate) mod call;
mod client;
mod daemons;
pub(crate) mod frame;
pub(crate) mod protocol;
mod status;
mod stock;

pub(crate) use attachment::{Attachment, Timing};
pub(crate) use client::{Daemon, has_hung_up};
pub(crate) use daemons::{Daemons, NO_RUNNERS, each};
pub(crate) use protocol::Presence;
pub(crate) use status::{GroupStatus, IoInUse, MemberStatus, PortStatus, Status, TailStatus};
pub(crate) use stock::{Backend, Demand, Gpu, Grant, Holder, LeastGpu, Placement, Stock};
