//! When a task of several ranks may start.
//!
//! Such a task takes one slot, and its job then waits for the others. So those that run must fit their
//! members together, or each could hold a slot that another waits for.

use mesh_core::MemberSet;

use super::{Coordinator, OpenBatch};

impl Coordinator<'_> {
    fn slots_of(&self, members: MemberSet) -> u32 {
        members.iter().filter_map(|it| Some(self.stock(it)?.slots)).sum()
    }

    /// Why one of its tasks is too large for now. One that is too large for good starts, and fails with
    /// its job's cause.
    pub(super) fn lack_of_slots(&self, open: &OpenBatch) -> Option<String> {
        let (ranks, slots) = (open.batch.recipe.ranks?, self.slots_of(open.able));
        (open.may_gain_members && ranks > slots).then(|| {
            format!(
                "a task has {ranks} ranks, and the members that are up and not drained have {slots} slots; \
                 see `mesh status`"
            )
        })
    }

    pub(super) fn has_room_for_ranks(&self, open: &OpenBatch) -> bool {
        let Some(ranks) = open.batch.recipe.ranks else { return true };
        let is_rival =
            |it: &&OpenBatch| it.batch.recipe.ranks.is_some() && !(it.able & open.able).is_empty();
        // Slots that come free are left to it, or it would never have enough.
        let goes_first = |it: &OpenBatch| {
            it.batch.recipe.priority > open.batch.recipe.priority
                && !it.offers.is_empty()
                && self.lack_of_slots(it).is_none()
        };
        let running = self.agents.iter().flat_map(|agent| agent.running.values());
        let taken: u32 = running
            .filter_map(|it| self.batches.get(&it.batch).filter(is_rival)?.batch.recipe.ranks)
            .sum();
        self.lack_of_slots(open).is_none()
            && !self.batches.values().filter(is_rival).any(goes_first)
            && (taken == 0 || taken + ranks <= self.slots_of(open.able))
    }
}
