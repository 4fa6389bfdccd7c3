//! The Linux host of mesh. A [`Node`] makes a Rust program a member of a fleet, and an
//! [`attached::Participant`] takes part in rounds through the daemon on its machine.
//!
//! ```
//! use meshd_uring::{Config, ElementType, GroupSpec, Node, Operation, Reduction};
//!
//! // A fleet of one. `Config::new(roster, id, key)` makes a member of a larger one.
//! let config = Config::default();
//! let mut node = Node::start(&config)?;
//! let mut group = node.join(&GroupSpec::new("sums", config.roster.members(), 8))?;
//! node.enter(&mut group)?;
//!
//! let sum = Operation::AllReduce(Reduction::Sum, ElementType::F64);
//! let outcome = node.round(&mut group, sum, &1.5f64.to_le_bytes())?;
//! assert_eq!(outcome.bytes, 1.5f64.to_le_bytes());
//!
//! node.close(&mut group)?;
//! node.leave(group);
//! # Ok::<(), meshd_uring::Error>(())
//! ```

// The daemon's halves of the modules that it shares with the library.
#![cfg_attr(not(feature = "commands"), allow(dead_code, unused_imports))]

pub mod attached;
#[cfg(feature = "commands")]
mod channel;
#[cfg(feature = "commands")]
mod cli;
mod clock;
mod control;
#[cfg(feature = "commands")]
mod daemon;
#[cfg(any(feature = "fuzzing", all(feature = "commands", test)))]
pub mod decoders;
mod error;
#[cfg(feature = "commands")]
mod feeder;
#[cfg(all(feature = "commands", test))]
mod golden;
#[doc(hidden)]
pub mod harness;
mod hosts;
#[cfg(feature = "commands")]
mod inbox;
#[cfg(feature = "commands")]
mod job;
mod links;
mod mailbox;
mod memory;
#[cfg(feature = "commands")]
mod metrics;
mod node;
pub mod port;
mod predecessor;
#[cfg(feature = "commands")]
mod probe;
#[cfg(feature = "commands")]
mod process;
pub mod queue;
mod random;
#[cfg(feature = "commands")]
mod resident;
mod ring;
mod roster;
mod run_dir;
mod secure;
#[cfg(feature = "commands")]
mod site;
mod slab;
mod spinner;
pub mod status;
mod streams;
#[cfg(feature = "commands")]
mod table;
mod timeline;
mod user_text;
#[cfg(feature = "commands")]
mod worker;

pub use error::Error;
pub use mesh_core::{ElementType, Entry, Epoch, GroupSpec, JoinError, MemberId, MemberSet};
pub use mesh_core::{
    OnLate, Operation, PublishError, Quorum, Reduction, Round, RoundError, ViewId,
};
pub use node::{Config, Group, Node, Outcome, Poll};
pub use ring::Io;
pub use roster::Roster;
pub use secure::Key;

#[cfg(feature = "commands")]
#[doc(hidden)]
pub use cli::{commands, daemon_main, mesh_main};
#[cfg(feature = "cuda")]
#[doc(hidden)]
pub use resident::{gpu_check, gpu_check_main};

/// Where the `mesh` command looks for its daemon: `MESH_DIR`, or else `/dev/shm/mesh-UID`.
pub fn default_dir() -> std::path::PathBuf {
    run_dir::default_path()
}

#[cfg(doctest)]
#[doc = include_str!("../../docs/rounds.md")]
struct TheManualsExample;
