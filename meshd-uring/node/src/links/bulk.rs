//! The frames of streams and fifos, on a bulk link.

use mesh_core::{Malformed, MemberId};

use super::Ring;
use super::link::{Fault, Link};
use crate::fifos::{self, Fifos};
use crate::ring::BATCH;
use crate::secure::{Forged, TAG_LEN};
use crate::streams::Streams;

/// Room for a rank's whole piece, so that it goes in one send. Each send wakes the receiving rank, which may
/// take its daemon's core and evict its cache.
const FIFO_BATCH: usize = 2 * BATCH;

pub(super) struct Bulk<'a> {
    pub link: &'a mut Link,
    pub ring: &'a mut Ring,
    pub streams: &'a mut Streams,
    pub fifos: &'a mut Fifos,
    pub peer: MemberId,
}

impl Bulk<'_> {
    pub(super) fn transmit(self) {
        let Self { link, ring, streams, fifos, peer } = self;
        let spare = link.room(ring).saturating_sub(BATCH);
        while let Some((head, payload)) =
            streams.poll_transmit(peer, link.room(ring).saturating_sub(spare))
        {
            link.put(ring, &head, payload);
        }
        // A batch of their own, so that a busy stream does not starve them.
        let (spare, may_trail) = (link.room(ring).saturating_sub(FIFO_BATCH), link.aegis.is_some());
        while let Some(frame) =
            fifos.poll_transmit(peer, link.room(ring).saturating_sub(spare + TAG_LEN), may_trail)
        {
            if frame.payload_trails {
                link.put_with_trailer(ring, &frame.head, frame.payload, None);
            } else {
                link.put(ring, &frame.head, frame.payload);
            }
        }
        link.flush(ring);
    }

    /// Takes all that is whole in the inbox.
    pub(super) fn receive(mut self) -> Result<(), Fault> {
        while self.finish_trailer()? {
            let Self { link, ring, streams, fifos, peer } = &mut self;
            let take = |frame: &[u8]| {
                if fifos::claims(frame) {
                    fifos.handle_frame(*peer, frame)
                } else {
                    streams.handle_frame(*peer, frame)
                }
            };
            if link.next_frame(ring, take)?.is_none() {
                break;
            }
        }
        self.ring.receive(&self.link.socket);
        Ok(())
    }

    /// Says whether a frame comes next.
    fn finish_trailer(&mut self) -> Result<bool, Fault> {
        let Self { link, ring, fifos, peer, .. } = self;
        let Some(len) = fifos.awaited_trailer(*peer) else { return Ok(true) };
        let aegis = link.aegis.as_mut().ok_or(Fault::Malformed)?;
        let Some(sealed) = ring.inbox(&link.socket).get_mut(..len + TAG_LEN) else {
            return Ok(false);
        };
        let place = fifos.place(*peer);
        let is_placed = place.is_some();
        aegis.open_trailer(sealed, place).map_err(|Forged| Fault::Forged)?;
        if is_placed {
            fifos.placed(*peer);
        } else {
            fifos.handle_trailer(*peer, &sealed[..len]).map_err(|Malformed| Fault::Malformed)?;
        }
        ring.consume(&link.socket, len + TAG_LEN);
        Ok(true)
    }
}
