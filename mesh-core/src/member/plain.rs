//! Links on which a round's bytes trail their frame, outside its record. A host then knows their place
//! in the group's memory before it reads or opens them, which saves a copy.

use super::Core;
use crate::groups::copy_at_once;
use crate::wire::{Frame, Piece};
use crate::{Instant, Malformed, MemberId, Transmit};

/// Fits the least room for a frame.
const SHORT_PIECE: usize = 512;

/// The bytes that follow a frame on its link, before the next frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Trailer {
    from: MemberId,
    piece: Piece,
}

impl Trailer {
    /// How many have yet to come.
    pub fn remaining(&self) -> usize {
        self.piece.len
    }
}

impl<M: AsRef<[u8]> + AsMut<[u8]>, const MEMBERS: usize, const GROUPS: usize>
    Core<M, MEMBERS, GROUPS>
{
    /// As [`poll_transmit`](Self::poll_transmit), but a round's bytes
    /// [trail](Transmit::payload_trails) their frame, and only `room` bounds them.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn poll_transmit_plain(
        &mut self,
        now: Instant,
        to: MemberId,
        room: usize,
    ) -> Option<Transmit<'_>> {
        Some(self.next_frame(now, to, room, true, copy_at_once)?.encode_trailing())
    }

    /// As [`poll_transmit_plain`](Self::poll_transmit_plain), but short pieces stay in their frames.
    /// That suits a link on which each trailer has a cost.
    ///
    /// If a place comes with the frame, its payload is a [borrowed](Self::publish_borrowed) piece that has yet
    /// to be copied there. The host does that, and sends the bytes of the copy.
    #[doc(hidden)]
    pub fn poll_transmit_long_trailing<'a>(
        &'a mut self,
        now: Instant,
        to: MemberId,
        room: usize,
    ) -> Option<(Transmit<'a>, Option<&'a mut [u8]>)> {
        let mut unfilled = None;
        let leave_long = |piece: &'a [u8], place: &'a mut [u8]| {
            if piece.len() <= SHORT_PIECE {
                return copy_at_once(piece, place);
            }
            unfilled = Some(place);
            piece
        };
        let frame = match self.next_frame(now, to, room, true, leave_long)? {
            long @ Frame::Part(_, _, bytes) if bytes.len() > SHORT_PIECE => long.encode_trailing(),
            frame => frame.encode(),
        };
        Some((frame, unfilled))
    }

    /// As [`handle_frame`](Self::handle_frame), for a link whose frames may have trailers.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn handle_frame_plain(
        &mut self,
        now: Instant,
        from: MemberId,
        frame: &[u8],
    ) -> Result<Option<Trailer>, Malformed> {
        match Frame::parse(frame, self.config().roster())? {
            Some(Frame::Part(stage, part, [])) if part.trailing > 0 => {
                let piece = Piece { stage, part, len: part.trailing };
                self.groups.check(&piece)?;
                Ok(Some(Trailer { from, piece }))
            }
            frame => self.handle(now, from, frame).map(|()| None),
        }
    }

    /// Whether the trailer's place has bytes that came before, as after a broken link. Those are in use,
    /// so nothing unverified may be written over them.
    pub fn is_repeat(&self, trailer: &Trailer) -> bool {
        self.groups.has_some_of(trailer.from, &trailer.piece)
    }

    /// Takes the next of a trailer's bytes. `read` gets their place, or `None` if they are to be
    /// thrown away, and returns how many it took.
    ///
    /// # Panics
    ///
    /// If `read` took more than remain.
    pub fn handle_trailer(
        &mut self,
        now: Instant,
        trailer: &mut Trailer,
        read: impl FnOnce(Option<&mut [u8]>) -> usize,
    ) {
        let Trailer { from, piece } = trailer;
        let len = if self.linked().contains(*from) {
            self.groups.handle_piece(now, *from, piece, read)
        } else {
            read(None)
        };
        piece.len = piece.len.checked_sub(len).expect("read past the trailer");
        piece.part.offset = piece.part.offset.saturating_add(len);
        if len > 0 {
            self.links.hear(now, *from);
        }
    }
}
