//! A connection that carries frames.

use mesh_core::Malformed;
use mesh_core::connect::ConnectionId;

use super::Ring;
use crate::ring::Socket;
use crate::secure::{Forged, RECORD_OVERHEAD, Session, Terms};

pub(super) struct Link {
    pub id: ConnectionId,
    pub socket: Socket,
    session: Session,
    /// What the handshake agreed on.
    pub terms: Terms,
}

/// Why a link must close.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Fault {
    #[error("{}", Forged)]
    Forged,
    #[error("it sent a malformed frame; run one release of mesh on both")]
    Malformed,
}

impl Link {
    pub(super) fn new(id: ConnectionId, socket: Socket, session: Session, terms: Terms) -> Self {
        Self { id, socket, session, terms }
    }

    /// The longest frame that fits, with its trailer.
    pub(super) fn room(&self, ring: &mut Ring) -> usize {
        ring.outbox(&self.socket).len().saturating_sub(RECORD_OVERHEAD)
    }

    /// Adds a frame to what the next [`flush`](Self::flush) sends.
    pub(super) fn put(&mut self, ring: &mut Ring, head: &[u8], payload: &[u8]) {
        let len = self.session.seal(head, payload, ring.outbox(&self.socket));
        ring.stage(&self.socket, len);
    }

    pub(super) fn flush(&self, ring: &mut Ring) {
        ring.flush(&self.socket);
    }

    /// Gives the next whole frame to `take`, if there is one.
    pub(super) fn next_frame<T>(
        &mut self,
        ring: &mut Ring,
        take: impl FnOnce(&[u8]) -> Result<T, Malformed>,
    ) -> Result<Option<T>, Fault> {
        let opened = self.session.open(ring.inbox(&self.socket));
        let Some(frame) = opened.map_err(|Forged| Fault::Forged)? else { return Ok(None) };
        let (len, taken) = (frame.len(), take(frame));
        ring.consume(&self.socket, RECORD_OVERHEAD + len);
        taken.map(Some).map_err(|Malformed| Fault::Malformed)
    }

    /// Gives every whole frame to `take`.
    pub(super) fn receive(
        &mut self,
        ring: &mut Ring,
        mut take: impl FnMut(&[u8]) -> Result<(), Malformed>,
    ) -> Result<(), Fault> {
        while self.next_frame(ring, &mut take)?.is_some() {}
        Ok(())
    }
}
