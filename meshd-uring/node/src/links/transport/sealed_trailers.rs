//! A round's bytes trail their frame's record, under a tag of their own. They are sealed from where
//! they lie, and opened into the group's memory, so the cipher is their only copy.

use mesh_core::Trailer;

use super::{Context, Fault};
use crate::secure::{Forged, RECORD_OVERHEAD, TAG_LEN};

/// Half an inbox holds a piece of this length, with its frame.
const LONGEST_PIECE: usize = 256 << 10;
const PIECES_IN_A_SEND: usize = 4;

/// The room for a frame and its trailer. Long pieces take fewer calls and packets. But a peer is heard only
/// by whole pieces, so they are shorter where more peers share the network.
fn piece_room(roster_size: usize) -> usize {
    LONGEST_PIECE / (roster_size - 1).min(4).next_power_of_two() + 64
}

#[derive(Default)]
pub(in crate::links) struct SealedTrailers {
    /// The one that is arriving.
    trailer: Option<Trailer>,
}

impl SealedTrailers {
    pub(super) fn transmit(
        &mut self,
        Context { link, ring, core, peer, now, .. }: Context<'_>,
    ) -> bool {
        let piece_room = piece_room(core.config().roster_size);
        let batch = PIECES_IN_A_SEND * (RECORD_OVERHEAD + piece_room + TAG_LEN);
        let mut room = link.room(ring).saturating_sub(TAG_LEN).min(batch);
        while let Some((frame, place)) =
            core.poll_transmit_long_trailing(now, peer, room.min(piece_room))
        {
            let (head, payload) = (frame.head(), frame.payload());
            if frame.payload_trails() {
                link.put_with_trailer(ring, head, payload, place);
            } else {
                link.put(ring, head, payload);
            }
            room = room.saturating_sub(RECORD_OVERHEAD + head.len() + payload.len() + TAG_LEN);
        }
        link.flush(ring);
        ring.is_flushed(&link.socket)
    }

    pub(super) fn receive(&mut self, mut context: Context<'_>) -> Result<(), Fault> {
        while self.finish_trailer(&mut context)? {
            let Context { link, ring, core, peer, now, .. } = &mut context;
            match link.next_frame(ring, |frame| core.handle_frame_plain(*now, *peer, frame))? {
                Some(Some(long)) if long.remaining() > LONGEST_PIECE => {
                    return Err(Fault::Malformed);
                }
                Some(trailer) => self.trailer = trailer,
                None => break,
            }
        }
        context.ring.receive(&context.link.socket);
        Ok(())
    }

    /// Says whether a frame comes next.
    fn finish_trailer(&mut self, context: &mut Context<'_>) -> Result<bool, Fault> {
        let Context { link, ring, core, now, .. } = context;
        let Some(trailer) = &mut self.trailer else { return Ok(true) };
        let (len, aegis) =
            (trailer.remaining(), link.aegis.as_mut().expect("it was chosen for that"));
        let Some(sealed) = ring.inbox(&link.socket).get_mut(..len + TAG_LEN) else {
            return Ok(false);
        };
        let (is_repeat, mut opened) = (core.is_repeat(trailer), Err(Forged));
        core.handle_trailer(*now, trailer, |place| {
            opened = match place {
                Some(place) if is_repeat => {
                    aegis.open_trailer(sealed, None).map(|()| place.copy_from_slice(&sealed[..len]))
                }
                place => aegis.open_trailer(sealed, place),
            };
            if opened.is_ok() { len } else { 0 }
        });
        opened.map_err(|Forged| Fault::Forged)?;
        ring.consume(&link.socket, len + TAG_LEN);
        self.trailer = None;
        Ok(true)
    }
}
