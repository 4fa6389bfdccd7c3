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
#[expect(clippy::large_enum_variant, reason = "a short round visits each, so they lie together")]
pub(super) enum Transport {
    Negotiating(Negotiation),
    /// Frames that come this way bring no completion, so the loop has to look for them.
    Shared(SharedMemory),
    Plain(Plain),
    Sealed,
    SealedTrailers(SealedTrailers),
}

impl Transport {
    /// Of a new round link. Both ends must come to the same.
    pub(super) fn choose(context: &mut Context<'_>, may_share: bool) -> Self {
        if may_share {
            Self::Negotiating(Negotiation::begin(context))
        } else {
            Self::over_tcp(context.link)
        }
    }

    fn over_tcp(link: &Link) -> Self {
        match (link.terms.plain_rounds, &link.aegis) {
            (true, _) => Self::Plain(Plain::default()),
            (false, Some(_)) => Self::SealedTrailers(SealedTrailers::default()),
            (false, None) => Self::Sealed,
        }
    }

    /// Sends a bounded amount of what the core has for the peer. Says whether all of that has left,
    /// so that more could follow at once.
    #[inline]
    pub(super) fn transmit(&mut self, context: Context<'_>) -> bool {
        match self {
            Self::Negotiating(_) => false,
            Self::Shared(shared) => shared.transmit(context),
            Self::Plain(plain) => plain.transmit(context),
            Self::Sealed => sealed::transmit(context),
            Self::SealedTrailers(sealed) => sealed.transmit(context),
        }
    }

    /// Gives the core all that has come over the connection, and asks for more.
    pub(super) fn receive(&mut self, mut context: Context<'_>) -> Result<(), Fault> {
        match self {
            Self::Negotiating(negotiation) => {
                let Some(agreed) = negotiation.receive(&mut context)? else { return Ok(()) };
                *self = agreed;
                self.receive(context)
            }
            Self::Plain(plain) => plain.receive(context),
            Self::Shared(_) | Self::Sealed => sealed::receive(context),
            Self::SealedTrailers(sealed) => sealed.receive(context),
        }
    }
}
