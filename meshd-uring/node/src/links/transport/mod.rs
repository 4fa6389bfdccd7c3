//! The ways in which the core's frames travel between two members.
//!
//! Every round link is a TCP connection that has proved the key. Its transport decides which bytes
//! go over that connection, and in what form.

mod plain;
mod sealed;
mod sealed_trailers;
mod shared;

use mesh_core::{Instant, MemberId};

use super::link::{Fault, Link};
use super::{Core, Ring};
use plain::Plain;
use sealed::Sealed;
use sealed_trailers::SealedTrailers;
pub(crate) use shared::Lendable;
use shared::Negotiation;
pub(super) use shared::{Lender, SharedMemory, ring_len};

/// What a transport works on during one call.
pub(super) struct Context<'a> {
    pub link: &'a mut Link,
    pub ring: &'a mut Ring,
    pub core: &'a mut Core,
    pub lender: &'a mut Lender,
    pub peer: MemberId,
    pub now: Instant,
}

/// No call may wait.
pub(super) trait Transport {
    /// Sends a bounded amount of what the core has for the peer. Says whether all of that has left,
    /// so that more could follow at once.
    fn transmit(&mut self, context: Context<'_>) -> bool;

    /// Gives the core all that has come from the peer, and asks for more.
    fn receive(&mut self, context: Context<'_>) -> Result<(), Fault>;

    /// The transport that takes its place, once it has been agreed on.
    fn take_successor(&mut self) -> Option<Box<dyn Transport>> {
        None
    }

    /// Frames that come this way bring no completion, so the loop has to look for them.
    fn shared_memory(&mut self) -> Option<&mut SharedMemory> {
        None
    }
}

/// The transport of a new round link. Both ends must come to the same.
pub(super) fn choose(context: Context<'_>, may_share: bool) -> Box<dyn Transport> {
    if may_share { Box::new(Negotiation::begin(context)) } else { over_tcp(context.link) }
}

fn over_tcp(link: &Link) -> Box<dyn Transport> {
    match (link.terms.plain_rounds, &link.aegis) {
        (true, _) => Box::new(Plain::default()),
        (false, Some(_)) => Box::new(SealedTrailers::default()),
        (false, None) => Box::new(Sealed),
    }
}
