//! A pair's long sum, in which the peer's pieces are received straight into the result.
//!
//! That spares a pass over memory that has left the cache. The last result is no longer needed once both
//! have begun to publish. Nor is a copy of the pieces, since a roll call has every shard sent again.

use core::ops::Range;

use super::{Group, Phase};
use crate::groups::combine::add;
use crate::groups::scatter::shard;
use crate::wire::{Part, Piece, Stage};
use crate::{ElementType, MemberId, MemberSet, Operation, Reduction};

impl<M: AsRef<[u8]> + AsMut<[u8]>, const MEMBERS: usize> Group<M, MEMBERS> {
    /// The type of a wanted piece's elements, if it can go into the result.
    pub(crate) fn element_for_result(&self, from: MemberId, piece: &Piece) -> Option<ElementType> {
        let (round, part) = (self.round(), &piece.part);
        let Some(Operation::AllReduce(Reduction::Sum, element)) = part.operation else {
            return None;
        };
        let is_long_of_pair = piece.stage == Stage::Part
            && self.layout.scatters(part)
            && self.participants.without(self.me) == MemberSet::EMPTY.with(from);
        if !is_long_of_pair || self.phase != Phase::Running {
            return None;
        }
        let own = self.inbox.begun(self.me, round)?.head;
        let is_its_match = (part.round, part.operation, part.len)
            == (round, own.operation, own.len)
            && self.inbox.ticket(from) == Some(part.from)
            && shard(self.participants, self.me, own.len) == (part.start..part.end);
        let is_next = part.offset.is_multiple_of(element.size())
            && !self.has_some_of(from, piece)
            && self.scatter.can_add_unsummed(round, part.offset);
        (is_its_match && is_next).then_some(element)
    }

    /// Has `read` put the start of such a piece in the result, and returns how much that was.
    pub(crate) fn receive_into_result(
        &mut self,
        (from, piece): (MemberId, &Piece),
        element: ElementType,
        read: impl FnOnce(&mut [u8]) -> usize,
    ) -> usize {
        let (Part { round, offset, .. }, layout) = (piece.part, self.layout);
        let len = read(&mut self.memory.as_mut()[layout.result + offset..][..piece.len]);
        let end = offset + len.min(piece.len);
        let whole = end - end % element.size();
        self.scatter.add_unsummed(round, offset..whole);
        // The start of an element waits for its end in the usual place.
        let split = layout.result + whole..layout.result + end;
        self.memory.as_mut().copy_within(split, layout.part(from, round) + whole);
        len
    }

    /// To a range of the result that has the peer's part.
    pub(super) fn add_own(&mut self, element: ElementType, range: Range<usize>) {
        let (round, layout) = (self.round(), self.layout);
        let (result, part) = layout.split(self.memory.as_mut(), round);
        let own = self.borrowed.as_ref().map_or_else(|| part(self.me), M::as_ref);
        add(element, &mut result[range.clone()], &own[range]);
    }
}
