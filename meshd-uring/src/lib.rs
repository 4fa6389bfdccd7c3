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

#[cfg(feature = "commands")]
mod after;
#[cfg(feature = "commands")]
mod cli;
#[cfg(feature = "commands")]
mod daemon;
#[cfg(feature = "commands")]
mod exec;
#[cfg(feature = "commands")]
mod files;
#[cfg(feature = "commands")]
mod helper;
#[cfg(feature = "commands")]
mod jobs;
#[cfg(feature = "commands")]
mod process;
#[cfg(feature = "commands")]
mod programs;
pub mod queue;
#[cfg(feature = "commands")]
mod record;
#[cfg(feature = "commands")]
mod supervise;
mod testing;

/// Taking part in a group through the daemon on this machine.
///
/// ```no_run
/// use meshd_uring::attached::Participant;
/// use meshd_uring::{GroupSpec, MemberSet, Operation};
///
/// let spec = GroupSpec::new("greetings", MemberSet::first(3), 64);
/// let mut participant = Participant::join(meshd_uring::default_dir(), &spec)?;
/// participant.enter()?;
/// let outcome = participant.round(Operation::AllGather, b"hello")?;
/// for member in outcome.participants.iter() {
///     println!("member {member} said {:?}", outcome.part(member));
/// }
/// participant.close()?;
/// # Ok::<(), meshd_uring::Error>(())
/// ```
pub mod attached {
    #[doc(hidden)]
    pub use meshd_client::attached::foreign;
    pub use meshd_client::attached::{Outcome, Participant};
}

/// Ports: rings in shared memory that carry records between two processes on one machine, with no
/// system call for each.
///
/// ```no_run
/// use meshd_uring::port::{End, Port};
///
/// let mut beam = Port::open(meshd_uring::default_dir(), "beam", End::Reader)?;
/// let mut bytes = vec![0; beam.shape().record_len];
/// while beam.wait(None).is_ok() {
///     while let Some(record) = beam.read(&mut bytes)? {
///         println!("round {}: {bytes:?}", record.round);
///     }
/// }
/// # Ok::<(), meshd_uring::Error>(())
/// ```
pub mod port {
    pub use meshd_client::port::{Counts, End, Port, Record, Shape};
}

/// Groups with several ranks on a member, and calls of any length.
///
/// ```no_run
/// use meshd_uring::ranks::{Call, Element, FixedGroup, RankSpec, Reduction};
///
/// // Under `mesh run`.
/// let group = FixedGroup::join(&RankSpec::of_job("sums")?)?;
/// let mut number = i64::from(group.rank()).to_le_bytes();
/// group.run(Call::all_reduce(&mut number, Reduction::Sum, Element::I64))?;
/// println!("the ranks add up to {}", i64::from_le_bytes(number));
/// # Ok::<(), meshd_uring::Error>(())
/// ```
pub mod ranks {
    pub use meshd_base::{RankError, RankErrorKind};
    pub use meshd_client::ranks::{
        Call, Completed, ElasticGroup, Element, FixedGroup, Pending, RankSpec, Reduction,
    };
}

/// Reading a member's status block, with no help from its daemon.
///
/// ```no_run
/// use meshd_uring::status::{Block, unpad};
///
/// let status = Block::open(meshd_uring::default_dir())?.read()?;
/// if let Some(late) = status.waiting_for {
///     println!("waiting for {}", unpad(&status.members[late.index()].host));
/// }
/// # Ok::<(), meshd_uring::Error>(())
/// ```
pub mod status {
    pub use meshd_base::status::{BACKEND_CPU, BACKEND_CUDA, Block, GroupRecord, MemberRecord};
    pub use meshd_base::status::{MemberState, STATE_NAMES, Status, TailRecord, unpad};
}

pub use mesh_core::{ElementType, Entry, Epoch, GroupSpec, JoinError, MemberId, MemberSet};
pub use mesh_core::{
    OnLate, Operation, PublishError, Quorum, Reduction, Round, RoundError, ViewId,
};
pub use meshd_base::{Error, default_dir};
pub use meshd_node::{Config, Group, Io, Key, Node, Outcome, Poll, Roster, Transport};

#[cfg(feature = "commands")]
#[doc(hidden)]
pub use cli::{Allocator, commands, daemon_main, mesh_main};
#[cfg(feature = "cuda")]
#[doc(hidden)]
pub use programs::backend::{gpu_check, gpu_check_main};
#[cfg(feature = "fuzzing")]
pub use testing::decoders;
#[doc(hidden)]
pub use testing::harness;

#[cfg(doctest)]
#[doc = include_str!("../../docs/rounds.md")]
struct TheManualsExample;
