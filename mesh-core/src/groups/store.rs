//! A group's memory: the state, the latest result, and two rounds of everyone's parts.
//!
//! Two are enough. Nobody publishes round n + 2 before all have published n + 1, and they do that
//! only when they are done with n.

use core::ops::Range;

use crate::limits::MAX_RESULT;
use crate::wire::{Part, Shape};
use crate::{MemberId, Operation, Round};

pub(super) const CACHE_LINE: usize = 64;

/// State, lengths and result are adjacent, so that whatever a participant lacks is one range. So
/// are a round's parts: where they fill their places, they are an all-gather's result as they lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Layout {
    state_len: usize,
    /// A `u32` per member: the length of its part in the result.
    pub lengths: usize,
    pub result: usize,
    pub result_capacity: usize,
    /// For even rounds and for odd ones.
    parts: [usize; 2],
    part_capacity: usize,
    pub len: usize,
    /// The most that one call copies or reduces.
    pub step: usize,
    scatter_from: usize,
}

impl Layout {
    pub(super) fn new(shape: Shape, roster_size: usize) -> Option<Self> {
        let Shape { part_capacity, state_len, step_len, .. } = shape;
        let lengths = state_len.next_multiple_of(CACHE_LINE);
        let result = lengths + (4 * roster_size).next_multiple_of(CACHE_LINE);
        let all_parts = part_capacity.checked_mul(roster_size)?;
        let result_capacity = all_parts.min(MAX_RESULT);
        let all_parts = all_parts.checked_next_multiple_of(CACHE_LINE)?;
        let even = result + result_capacity.next_multiple_of(CACHE_LINE);
        let odd = even.checked_add(all_parts)?;
        let step = step_len.clamp(1, MAX_RESULT).next_multiple_of(CACHE_LINE);
        Some(Self {
            state_len,
            lengths,
            result,
            result_capacity,
            parts: [even, odd],
            part_capacity,
            len: odd.checked_add(all_parts)?,
            step,
            // A second hop must be worth it even to a small group in a large roster.
            scatter_from: step / roster_size.clamp(1, 16),
        })
    }

    pub(super) fn state(&self) -> Range<usize> {
        0..self.state_len
    }

    /// Where a member's part in a round begins.
    pub(super) fn part(&self, member: MemberId, round: Round) -> usize {
        self.parts[parity(round)] + member.index() * self.part_capacity
    }

    /// Whether each peer gets only its shard of the part.
    pub(super) fn scatters(&self, part: &Part) -> bool {
        matches!(part.operation, Some(Operation::AllReduce(..))) && part.len >= self.scatter_from
    }

    /// Whether any part is long enough for that.
    pub(super) fn can_scatter(&self) -> bool {
        self.part_capacity >= self.scatter_from
    }

    /// The result to write, beside a reader of the parts that go into it.
    pub(super) fn split<'a>(
        &self,
        memory: &'a mut [u8],
        round: Round,
    ) -> (&'a mut [u8], impl Fn(MemberId) -> &'a [u8]) {
        let (front, parts) = memory.split_at_mut(self.parts[0]);
        let parts = &*parts;
        let part = move |member| &parts[self.part(member, round) - self.parts[0]..];
        (&mut front[self.result..], part)
    }
}

pub(super) fn parity(round: Round) -> usize {
    (round.0 % 2 == 1).into()
}
