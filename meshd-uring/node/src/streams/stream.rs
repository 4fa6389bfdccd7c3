//! One end of one stream.

use std::collections::VecDeque;

use mesh_core::Malformed;

/// The most bytes that are written and not yet consumed at the other end.
pub(super) const WINDOW: usize = 1 << 20;

pub struct Stream {
    /// The bytes from `acknowledged` on, of which `sent` have gone over this link.
    outgoing: VecDeque<u8>,
    acknowledged: u64,
    sent: usize,
    /// The bytes from `consumed` on.
    incoming: VecDeque<u8>,
    consumed: u64,
    /// The other end has yet to hear of this stream, or of what we consumed.
    news: bool,
    closed: bool,
    /// While it is open, it waits for a link however long that takes.
    pub(super) is_patient: bool,
    /// It outlasts a refused connection too, since its other end would say that it has gone.
    pub awaits_last_word: bool,
}

impl Stream {
    pub(super) fn new(is_patient: bool) -> Self {
        let (outgoing, incoming) = Default::default();
        Self {
            outgoing,
            acknowledged: 0,
            sent: 0,
            incoming,
            consumed: 0,
            news: true,
            closed: false,
            is_patient,
            awaits_last_word: false,
        }
    }

    /// Takes as much of `bytes` as the window allows, and says how much.
    pub fn write(&mut self, bytes: &[u8]) -> usize {
        let len = bytes.len().min(WINDOW - self.outgoing.len());
        self.outgoing.extend(&bytes[..len]);
        len
    }

    /// Offers what has arrived to `take`, which says how much it took.
    pub fn read(&mut self, mut take: impl FnMut(&[u8]) -> usize) {
        while !self.incoming.is_empty()
            && let len @ 1.. = take(self.incoming.as_slices().0)
        {
            self.incoming.drain(..len);
            self.consumed += len as u64;
            self.news = true;
        }
    }

    /// Ends the stream both ways, once the other end has consumed what was written.
    pub fn close(&mut self) {
        self.closed = true;
        self.read(<[u8]>::len);
    }

    pub(super) fn outlasts_silence(&self) -> bool {
        self.is_patient && !self.closed
    }

    pub(super) fn is_done(&self) -> bool {
        self.closed && self.outgoing.is_empty()
    }

    pub(super) fn has_news(&self) -> bool {
        self.news
    }

    pub(super) fn has_unsent(&self) -> bool {
        self.sent < self.outgoing.len()
    }

    pub(super) fn rewind(&mut self) {
        (self.sent, self.news) = (0, true);
    }

    /// The next frame's offset, our count of consumed bytes, and its payload.
    pub(super) fn transmit(&mut self, room: usize) -> (u64, u64, &[u8]) {
        let (front, back) = self.outgoing.as_slices();
        let unsent = if self.sent < front.len() {
            &front[self.sent..]
        } else {
            &back[self.sent - front.len()..]
        };
        let payload = &unsent[..unsent.len().min(room)];
        let offset = self.acknowledged + self.sent as u64;
        (self.sent, self.news) = (self.sent + payload.len(), false);
        (offset, self.consumed, payload)
    }

    pub(super) fn receive(
        &mut self,
        offset: u64,
        payload: &[u8],
        consumed: u64,
    ) -> Result<(), Malformed> {
        let distance = |from: u64, to: u64| usize::try_from(to.checked_sub(from)?).ok();
        let freed = distance(self.acknowledged, consumed).filter(|&len| len <= self.outgoing.len());
        let known = distance(offset, self.consumed + self.incoming.len() as u64);
        let (freed, known) = freed.zip(known).ok_or(Malformed)?;
        let fresh = payload.get(known..).unwrap_or_default();
        if self.incoming.len() + fresh.len() > WINDOW {
            return Err(Malformed);
        }
        self.outgoing.drain(..freed);
        (self.acknowledged, self.sent) = (consumed, self.sent.saturating_sub(freed));
        self.incoming.extend(fresh);
        if self.closed {
            self.read(<[u8]>::len);
        }
        Ok(())
    }
}
