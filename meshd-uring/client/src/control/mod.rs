//! The daemon's Unix socket, as its clients use it.

mod attachment;
pub mod call;
mod client;
mod daemons;
mod fork;
pub mod frame;
pub mod protocol;
mod status;
mod stock;

pub use attachment::{Attachment, Extensions, Timing};
pub use client::{Daemon, has_hung_up};
pub use daemons::{Daemons, NO_RUNNERS};
pub use fork::Uninherited;
pub use meshd_base::threads::each;
pub use protocol::Presence;
pub use status::{
    GroupStatus, IoInUse, MemberStatus, PortStatus, RankGroupStatus, RankStatus, Status,
    TailStatus, TransportInUse,
};
pub use stock::{Backend, Demand, Gpu, Grant, Holder, LeastGpu, Placement, Stock, Tuning};
