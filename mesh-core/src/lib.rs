//! Membership and lockstep rounds as state machines: no `std`, no allocation, no I/O, no clock.
//!
//! A host owns one [`Core`] and an ordered, authenticated byte stream to each peer. It hands the
//! core the frames that arrive and the time, and asks what to send and when to call again.

#![cfg_attr(not(test), no_std)]

mod capabilities;
mod clocks;
mod config;
#[doc(hidden)]
pub mod connect;
mod event;
mod figures;
mod groups;
mod ids;
pub mod job;
#[doc(hidden)]
pub mod lateness;
pub mod limits;
mod links;
pub mod mailbox;
mod member;
mod membership;
mod operation;
pub mod port;
pub mod queue;
#[doc(hidden)]
pub mod secure;
pub mod status;
mod wire;

pub use capabilities::Capabilities;
pub use config::{Config, Profile, Quorum};
pub use event::{Event, Loss};
#[doc(hidden)]
pub use groups::combine::halves::{Bf16, F16};
pub use groups::{
    Arrival, Completion, Entry, GroupId, GroupSpec, JoinError, Notice, OnLate, PublishError,
    RoundError,
};
pub use ids::{Epoch, Incarnation, Instant, MemberId, MemberSet, Round, ViewId};
pub use member::{Core, Trailer};
pub use operation::{ElementType, Operation, Reduction};
pub use wire::{Join, Malformed, Refusal, Transmit};

/// Without an operating system flash is short, so steady groups, large states and resumed hand-overs
/// are left out. Such a member sends its reports and hand-overs as the first release does.
const IS_HOSTED: bool = !cfg!(target_os = "none");
