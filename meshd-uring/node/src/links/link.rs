//! A connection that carries frames.

use mesh_core::connect::ConnectionId;
use mesh_core::{Instant, Malformed, MemberId, Trailer};
use rustix::io::Errno;

use super::{Core, Ring};
use crate::ring::{BATCH, Socket};
use crate::secure::{Forged, RECORD_OVERHEAD, Session, Terms};

/// From this many trailing bytes on, another system call costs less than a copy.
const WORTH_A_CALL: usize = 96 << 10;
/// The record of a frame with a trailer.
const TRAILED_RECORD: usize = 64;

pub(super) struct Link {
    pub id: ConnectionId,
    pub socket: Socket,
    session: Session,
    /// Both ends let a round's bytes trail their frames.
    pub plain: bool,
    trailer: Option<Trailer>,
    /// The last trailer was long, so the next likely is too.
    expects_long: bool,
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
        Self { id, socket, session, plain: terms.plain_rounds, trailer: None, expects_long: false }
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

    /// Sends up to an outbox's worth of what the core has for `peer`.
    pub(super) fn send_rounds(
        &mut self,
        ring: &mut Ring,
        core: &mut Core,
        now: Instant,
        peer: MemberId,
    ) {
        let poll = if self.plain { Core::poll_transmit_plain } else { Core::poll_transmit };
        let mut room = self.room(ring).min(if self.plain { usize::MAX } else { BATCH });
        while let Some(frame) = poll(core, now, peer, room) {
            let (head, payload) = (frame.head(), frame.payload());
            if frame.payload_trails() {
                self.put(ring, head, &[]);
                ring.stage_or_send(&self.socket, payload);
            } else {
                self.put(ring, head, payload);
            }
            room = room.saturating_sub(RECORD_OVERHEAD + head.len() + payload.len());
        }
        self.flush(ring);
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

    /// Gives the core all that has come from `peer`, and asks for more.
    pub(super) fn receive_rounds(
        &mut self,
        ring: &mut Ring,
        core: &mut Core,
        now: Instant,
        peer: MemberId,
    ) -> Result<(), Fault> {
        if !self.plain {
            self.receive(ring, |frame| core.handle_frame(now, peer, frame))?;
            ring.receive(&self.socket);
            return Ok(());
        }
        while self.finish_trailer(ring, core, now) {
            let handled =
                self.next_frame(ring, |frame| core.handle_frame_plain(now, peer, frame))?;
            let Some(trailer) = handled else {
                // Reading no further than the next frame keeps its trailer out of the inbox.
                let stops_short = self.expects_long && ring.inbox(&self.socket).is_empty();
                ring.receive_up_to(
                    &self.socket,
                    if stops_short { TRAILED_RECORD } else { usize::MAX },
                );
                break;
            };
            self.trailer = trailer;
            self.expects_long =
                trailer.map_or(self.expects_long, |it| it.remaining() >= WORTH_A_CALL);
        }
        Ok(())
    }

    /// Says whether a frame comes next. If not, it has asked for the rest of the trailer.
    fn finish_trailer(&mut self, ring: &mut Ring, core: &mut Core, now: Instant) -> bool {
        let (Some(trailer), socket) = (&mut self.trailer, &self.socket) else { return true };
        let inbox = ring.inbox(socket);
        let len = inbox.len().min(trailer.remaining());
        if len > 0 {
            core.handle_trailer(now, trailer, |place| {
                place.into_iter().for_each(|place| place[..len].copy_from_slice(&inbox[..len]));
                len
            });
            ring.consume(socket, len);
        }
        let mut direct = None;
        if trailer.remaining() > 0 && self.expects_long {
            core.handle_trailer(now, trailer, |place| {
                direct = place.map(|place| ring.receive_into(socket, place));
                direct.and_then(Result::ok).unwrap_or(0)
            });
        }
        match direct {
            _ if trailer.remaining() == 0 => self.trailer = None,
            Some(Ok(1..) | Err(Errno::AGAIN)) => ring.watch(socket),
            // Unwanted bytes pass through the inbox, and so does the news of the end.
            _ => ring.receive(socket),
        }
        self.trailer.is_none()
    }
}
