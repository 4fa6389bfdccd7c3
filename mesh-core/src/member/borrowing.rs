//! The part of a long all-reduce is read where the host has it, with no copy into the group's memory.
//!
//! Each of its bytes is used by one member only, the owner of its shard, and all take that member's result. So
//! they agree even if the part changes meanwhile.
//!
//! An all-gather's part may be borrowed too. It is still copied, since every peer must get the same bytes,
//! but only as it is first sent. So a host can copy each piece while it seals that.

use core::ops::Range;

use super::Core;
use crate::{GroupId, Instant, Operation, PublishError, ViewId};

#[doc(hidden)]
impl<M: AsRef<[u8]> + AsMut<[u8]>, const MEMBERS: usize, const GROUPS: usize>
    Core<M, MEMBERS, GROUPS>
{
    /// Whether a part of `len` bytes may be [borrowed](Self::publish_borrowed).
    pub fn can_borrow(&self, group: GroupId, operation: Operation, len: usize) -> bool {
        self.groups.get(group).can_borrow(operation, len)
    }

    /// In place of each [`publish_step`](Self::publish_step) of a part. The core only reads `part`, as far as
    /// those steps have come, and drops it when the round completes or the participant is evicted.
    ///
    /// # Panics
    ///
    /// Unless it [can borrow](Self::can_borrow) such a part.
    pub fn publish_borrowed(
        &mut self,
        now: Instant,
        group: GroupId,
        operation: Operation,
        part: M,
    ) -> Result<bool, PublishError> {
        self.groups.publish_borrowed(now, group, operation, part)
    }

    /// If the core still has a borrowed part, it copies that and drops it. The round goes on.
    pub fn stop_borrowing(&mut self, group: GroupId) {
        self.groups.get_mut(group).stop_borrowing();
    }

    /// While such a round is in flight: where its result will lie in the group's memory, and the ranges of
    /// the result that are there, in order. They hold for as long as [`roll_call`](Self::roll_call) does.
    pub fn partial_result(&self, group: GroupId) -> (usize, impl Iterator<Item = Range<usize>>) {
        self.groups.get(group).partial_result()
    }

    /// It changes with each roll call.
    pub fn roll_call(&self) -> (ViewId, u64) {
        (self.groups.roll.view, self.groups.roll.count)
    }
}
