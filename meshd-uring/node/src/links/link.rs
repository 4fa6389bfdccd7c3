//! A connection that carries frames.

use mesh_core::Malformed;
use mesh_core::connect::ConnectionId;

use super::Ring;
use crate::ring::Socket;
use crate::secure::{Forged, RECORD_OVERHEAD, Session, Terms, aegis};

pub(super) struct Link {
    pub id: ConnectionId,
    pub socket: Socket,
    /// For the JOINs, and for all that follows unless there is `aegis`.
    session: Session,
    pub aegis: Option<aegis::Session>,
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
        Self { id, socket, session, aegis: None, terms }
    }

    /// Both ends do this once they have sent their JOIN and read the other's.
    pub(super) fn change_to_aegis(&mut self, widest: aegis::Version) {
        self.aegis = Some(aegis::Session::after(&self.session, widest));
    }

    pub(super) fn cipher(&self) -> &'static str {
        if self.aegis.is_some() { aegis::NAME } else { "aes-256-gcm" }
    }

    /// The longest frame that fits, with its trailer.
    pub(super) fn room(&self, ring: &mut Ring) -> usize {
        ring.outbox(&self.socket).len().saturating_sub(RECORD_OVERHEAD)
    }

    /// Adds a frame to what the next [`flush`](Self::flush) sends.
    pub(super) fn put(&mut self, ring: &mut Ring, head: &[u8], payload: &[u8]) {
        let out = ring.outbox(&self.socket);
        let len = match &mut self.aegis {
            Some(aegis) => aegis.seal(head, payload, out),
            None => self.session.seal(head, payload, out),
        };
        ring.stage(&self.socket, len);
    }

    /// Likewise, with the payload sealed apart behind the frame. It needs AEGIS. With a place, the
    /// payload is copied there, and the copy is sealed.
    pub(super) fn put_with_trailer(
        &mut self,
        ring: &mut Ring,
        head: &[u8],
        payload: &[u8],
        place: Option<&mut [u8]>,
    ) {
        self.put(ring, head, &[]);
        let aegis = self.aegis.as_mut().expect("only it has trailers");
        let out = ring.outbox(&self.socket);
        let len = match place {
            Some(place) => aegis.copy_and_seal_trailer(payload, place, out),
            None => aegis.seal_trailer(payload, out),
        };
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
        let input = ring.inbox(&self.socket);
        let opened = match &mut self.aegis {
            Some(aegis) => aegis.open(input),
            None => self.session.open(input),
        };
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
