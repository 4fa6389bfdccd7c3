//! A member of a fleet on Linux: its sockets, its links and its loop.
//!
//! This crate is no part of the interface. Users get its public items from `meshd-uring`.

#![allow(missing_docs, reason = "most of what is `pub` here is for our other crates")]

pub mod fifos;
pub mod links;
pub mod memory;
pub mod node;
pub mod ring;
mod roster;
pub mod secure;
pub mod streams;
pub mod timeline;

pub use node::{Config, Group, Node, Outcome, Poll, Transport};
pub use ring::Io;
pub use roster::Roster;
pub use secure::Key;
