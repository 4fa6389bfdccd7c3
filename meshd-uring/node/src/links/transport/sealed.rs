//! Each frame is a record, payload and all.

use super::{Context, Fault};
use crate::ring::BATCH;
use crate::secure::RECORD_OVERHEAD;

pub(super) fn transmit(Context { link, ring, core, peer, now, .. }: Context<'_>) -> bool {
    let mut room = link.room(ring).min(BATCH);
    while let Some(frame) = core.poll_transmit(now, peer, room) {
        let (head, payload) = (frame.head(), frame.payload());
        link.put(ring, head, payload);
        room = room.saturating_sub(RECORD_OVERHEAD + head.len() + payload.len());
    }
    link.flush(ring);
    ring.is_flushed(&link.socket)
}

pub(super) fn receive(context: Context<'_>) -> Result<(), Fault> {
    let Context { link, ring, core, peer, now, .. } = context;
    link.receive(ring, |frame| core.handle_frame(now, peer, frame))?;
    ring.receive(&link.socket);
    Ok(())
}
