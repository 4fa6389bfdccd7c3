//! Our part in the round in flight, while it is read where the host has it.

use core::ops::Range;

use super::Group;
use crate::wire::Part;
use crate::{IS_HOSTED, Instant, Operation, PublishError};

/// Gets a piece of a borrowed part and its place in the group's memory, and returns the bytes to send.
/// The place must hold the bytes that are sent before the core is called again.
pub(crate) trait Copier<'a>: FnOnce(&'a [u8], &'a mut [u8]) -> &'a [u8] {}

impl<'a, F: FnOnce(&'a [u8], &'a mut [u8]) -> &'a [u8]> Copier<'a> for F {}

pub(crate) fn copy_at_once<'a>(piece: &'a [u8], place: &'a mut [u8]) -> &'a [u8] {
    place.copy_from_slice(piece);
    // Or the compiler might send from `piece`, which another process can change.
    core::hint::black_box(place)
}

impl<M: AsRef<[u8]> + AsMut<[u8]>, const MEMBERS: usize> Group<M, MEMBERS> {
    pub(crate) fn can_borrow(&self, operation: Operation, len: usize) -> bool {
        let part = Part::whole(self.ticket, self.round(), Some(operation), len);
        IS_HOSTED && (operation == Operation::AllGather || self.layout.scatters(&part))
    }

    /// As [`publish`](Self::publish), for a part that is read where it is.
    pub(crate) fn publish_borrowed(
        &mut self,
        now: Instant,
        operation: Operation,
        part: M,
    ) -> Result<bool, PublishError> {
        let (len, mut step) = (part.as_ref().len(), 0..0);
        assert!(self.can_borrow(operation, len), "the round would read the part's own place");
        let note_step = |at: usize, place: &mut [u8]| step = at..at + place.len();
        let is_whole = self.publish(now, Some(operation), len, note_step)?;
        self.uncopied = (operation == Operation::AllGather).then_some(step);
        self.borrowed = Some(part);
        Ok(is_whole)
    }

    /// Copies a borrowed part to its own place.
    pub(crate) fn stop_borrowing(&mut self) {
        if let Some(part) = self.borrowed.take() {
            let (place, part) = (self.layout.part(self.me, self.round()), part.as_ref());
            let range = self.uncopied.take().unwrap_or(0..part.len());
            copy_at_once(&part[range.clone()], &mut self.memory.as_mut()[place..][range]);
        }
    }

    /// Copies what no peer has yet been sent of an all-gather's borrowed step. Says whether there was any.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) fn finish_copying(&mut self) -> bool {
        let Some(uncopied) = self.uncopied.clone().filter(|_| IS_HOSTED) else { return false };
        self.stop_borrowing();
        !uncopied.is_empty()
    }

    /// At the round's end. However that came, an all-gather leaves its part in its place, as if it had been copied.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) fn drop_borrowed(&mut self) {
        self.finish_copying();
        self.borrowed = None;
    }

    /// The bytes to send for a range of our `part`.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) fn own_piece<'a>(
        &'a mut self,
        part: &Part,
        piece: Range<usize>,
        copy: impl Copier<'a>,
    ) -> &'a [u8] {
        let is_in_flight = IS_HOSTED && part.round == self.round();
        let place = &mut self.memory.as_mut()[self.layout.part(self.me, part.round)..];
        let Some(borrowed) = self.borrowed.as_ref().filter(|_| is_in_flight).map(M::as_ref) else {
            return &place[piece];
        };
        let Some(uncopied) = &mut self.uncopied else { return &borrowed[piece] };
        let fresh = uncopied.start..piece.end.max(uncopied.start);
        uncopied.start = fresh.end;
        if fresh == piece {
            return copy(&borrowed[fresh], &mut place[piece]);
        }
        // Another peer has had some of these bytes.
        copy_at_once(&borrowed[fresh.clone()], &mut place[fresh]);
        &place[piece]
    }
}
