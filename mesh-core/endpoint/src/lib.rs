//! A whole member of a fleet that speaks in bytes: no `std`, no allocation, no I/O, no clock.
//!
//! An [`Endpoint`] is a [`Core`](mesh_core::Core) with the handshake, the records and the dialling
//! around it. Its host gives it storage, entropy, bytes and the time, and gets bytes and the next
//! deadline. It links with daemons and with other endpoints, and has no bulk link.
//!
//! ```
//! use mesh_core::{Config, GroupSpec, Instant, MemberId, MemberSet, Notice, Operation};
//! use mesh_endpoint::{Endpoint, Output};
//!
//! // A fleet of one, which has no connections. A real host's key and entropy are random.
//! let (key, entropy, now) = ([1; 32], [2; 32], Instant(0));
//! let config = Config::new(MemberId::FIRST, 1);
//! let mut endpoint = Endpoint::<&mut [u8], 1, 1>::new(config, &key, &entropy, now);
//!
//! let mut memory = [0; 256];
//! let spec = GroupSpec::new("greetings", MemberSet::first(1), 8);
//! endpoint.join(now, &spec, &mut memory, &mut [])?;
//! let group = loop {
//!     match endpoint.poll(now) {
//!         Some(Output::Notice(group, Notice::Entered(_))) => {
//!             endpoint.publish(now, group, Operation::AllGather, b"hello")?;
//!         }
//!         Some(Output::Notice(group, Notice::Completed(_))) => break group,
//!         _ => {}
//!     }
//! };
//! assert_eq!(endpoint.core().result(group), b"hello");
//! # Ok::<(), Box<dyn core::error::Error>>(())
//! ```

#![no_std]

#[doc(hidden)]
pub mod crypto;
mod endpoint;
mod output;
mod pipe;
mod problems;

pub use endpoint::Endpoint;
pub use output::{Connection, Output, Problem};

/// The least room that [`Endpoint::transmit`] takes. It is also the longest record that peers send.
pub const MIN_ROOM: usize = mesh_core::limits::MIN_FRAME + mesh_core::secure::RECORD_OVERHEAD;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/firmware.md")]
struct TheManualsExample;
