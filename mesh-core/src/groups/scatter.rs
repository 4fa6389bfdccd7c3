//! A large all-reduce, shared out.
//!
//! Each participant owns a shard. The others send it that shard of their parts, and it sends them
//! the reduced shard as it grows. So a member sends under twice its part, however many there are.
//!
//! The cut depends on the participants, so a roll call throws all progress away. Reduced shards go
//! straight over the last result: one exists only once everyone has published, and so is done with
//! that result.

use core::ops::Range;

use super::store::CACHE_LINE;
use crate::{IS_HOSTED, MemberId, MemberSet, Round};

/// The bytes of a part of `len` that `owner` reduces.
pub(super) fn shard(participants: MemberSet, owner: MemberId, len: usize) -> Range<usize> {
    let size = len.div_ceil(participants.len().max(1)).next_multiple_of(CACHE_LINE);
    let rank = (participants & MemberSet::first(owner.index())).len();
    len.min(rank * size)..len.min((rank + 1) * size)
}

/// The progress of the latest such round. It outlasts the round, whose shard peers may still need.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Scatter<const MEMBERS: usize> {
    round: Round,
    /// For each owner, how many bytes of its shard are in the result.
    reduced: [usize; MEMBERS],
    /// For each peer, how many bytes of our shard it was sent.
    sent: [usize; MEMBERS],
    /// Of a pair's sum: the bytes of the result that have the peer's part, to which ours is yet to be added.
    unsummed: Range<usize>,
}

impl<const MEMBERS: usize> Scatter<MEMBERS> {
    pub(super) fn new() -> Self {
        Self { round: Round(0), reduced: [0; MEMBERS], sent: [0; MEMBERS], unsummed: 0..0 }
    }

    pub(super) fn reduced(&self, round: Round, owner: MemberId) -> usize {
        if round == self.round { self.reduced[owner.index()] } else { 0 }
    }

    fn begin(&mut self, round: Round) {
        if round != self.round {
            *self = Self { round, ..Self::new() };
        }
    }

    pub(super) fn mark_reduced(&mut self, round: Round, owner: MemberId, len: usize) {
        self.begin(round);
        let reduced = &mut self.reduced[owner.index()];
        *reduced = len.max(*reduced);
    }

    /// Whether the unsummed bytes would stay one range with more from `offset` on.
    pub(super) fn can_add_unsummed(&self, round: Round, offset: usize) -> bool {
        round != self.round || self.unsummed.is_empty() || self.unsummed.end == offset
    }

    pub(super) fn add_unsummed(&mut self, round: Round, more: Range<usize>) {
        self.begin(round);
        let start = if self.unsummed.is_empty() { more.start } else { self.unsummed.start };
        self.unsummed = start..more.end;
    }

    /// Cuts `next`, which is to be reduced now, where the unsummed bytes begin or end. Returns its new end, and
    /// whether it is of those.
    pub(super) fn take_run(&mut self, round: Round, next: Range<usize>) -> (usize, bool) {
        if !IS_HOSTED || round != self.round || self.unsummed.is_empty() {
            (next.end, false)
        } else if next.start < self.unsummed.start {
            (next.end.min(self.unsummed.start), false)
        } else {
            self.unsummed.start = next.end.min(self.unsummed.end);
            (self.unsummed.start, true)
        }
    }

    /// The round, and the bytes of our shard that `to` has yet to be sent.
    pub(super) fn unsent(&self, me: MemberId, to: MemberId) -> Option<(Round, Range<usize>)> {
        let unsent = self.sent[to.index()]..self.reduced[me.index()];
        (!unsent.is_empty()).then_some((self.round, unsent))
    }

    pub(super) fn mark_sent(&mut self, to: MemberId, len: usize) {
        self.sent[to.index()] = len;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_cover_a_part_in_member_order() {
        let participants = MemberSet::from_bits(0b101_1010);
        let cut =
            |len| participants.iter().map(|id| shard(participants, id, len)).collect::<Vec<_>>();
        assert_eq!(cut(1000), [0..256, 256..512, 512..768, 768..1000]);
        assert_eq!(cut(72), [0..64, 64..72, 72..72, 72..72]);
    }
}
