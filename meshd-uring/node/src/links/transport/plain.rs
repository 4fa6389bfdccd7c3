//! A round's bytes trail their frame's record in the clear, so long ones need no copy.

use mesh_core::{Instant, Trailer};
use rustix::io::Errno;

use super::{Context, Core, Fault, Ring};
use crate::ring::Socket;
use crate::secure::RECORD_OVERHEAD;

/// From this many trailing bytes on, another system call costs less than a copy.
const WORTH_A_CALL: usize = 96 << 10;
/// The record of a frame with a trailer.
const TRAILED_RECORD: usize = 64;

#[derive(Default)]
pub(in crate::links) struct Plain {
    /// The one that is arriving.
    trailer: Option<Trailer>,
    /// The last trailer was long, so the next likely is too.
    expects_long: bool,
}

impl Plain {
    pub(super) fn transmit(
        &mut self,
        Context { link, ring, core, peer, now, .. }: Context<'_>,
    ) -> bool {
        let mut room = link.room(ring);
        while let Some(frame) = core.poll_transmit_plain(now, peer, room) {
            let (head, payload) = (frame.head(), frame.payload());
            if frame.payload_trails() {
                link.put(ring, head, &[]);
                ring.stage_or_send(&link.socket, payload);
            } else {
                link.put(ring, head, payload);
            }
            room = room.saturating_sub(RECORD_OVERHEAD + head.len() + payload.len());
        }
        link.flush(ring);
        ring.is_flushed(&link.socket)
    }

    pub(super) fn receive(&mut self, context: Context<'_>) -> Result<(), Fault> {
        let Context { link, ring, core, peer, now, .. } = context;
        while self.finish_trailer(&link.socket, ring, core, now) {
            let handled =
                link.next_frame(ring, |frame| core.handle_frame_plain(now, peer, frame))?;
            let Some(trailer) = handled else {
                // Reading no further than the next frame keeps its trailer out of the inbox.
                let stops_short = self.expects_long && ring.inbox(&link.socket).is_empty();
                ring.receive_up_to(
                    &link.socket,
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
    fn finish_trailer(
        &mut self,
        socket: &Socket,
        ring: &mut Ring,
        core: &mut Core,
        now: Instant,
    ) -> bool {
        let Some(trailer) = &mut self.trailer else { return true };
        let inbox = ring.inbox(socket);
        let len = inbox.len().min(trailer.remaining());
        if len > 0 {
            core.handle_trailer(now, trailer, |place| {
                if let Some(place) = place {
                    place[..len].copy_from_slice(&inbox[..len]);
                }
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
