//! What a process does through the daemon on its machine: calls, rounds, ports and tasks.
//!
//! This crate is no part of the interface. Users get its public items from `meshd-uring`.

#![allow(missing_docs, reason = "most of what is `pub` here is for our other crates")]

pub mod attached;
pub mod control;
pub mod mailbox;
pub mod port;
pub mod queue;
pub mod ranks;

pub use mesh_core::{ElementType, GroupSpec, JoinError, MemberId, MemberSet, OnLate, Operation};
pub use mesh_core::{PublishError, Reduction};
pub use meshd_base::{Error, RankError, RankErrorKind, default_dir, status};
