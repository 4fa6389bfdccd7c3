//! The host's participants. The endpoint keeps their state, so a hand-over asks nothing of the host.

use mesh_core::{GroupId, GroupSpec, Instant, JoinError, Notice, Operation, PublishError};

use super::Endpoint;
use crate::Output;

pub(super) struct Participant<M> {
    state: M,
    /// It has had a notice since `poll` last gave `None`, so the next must wait. A group of one
    /// could otherwise keep its host from the connections for ever.
    had_notice: bool,
}

impl<M: AsRef<[u8]> + AsMut<[u8]>, const MEMBERS: usize, const GROUPS: usize>
    Endpoint<M, MEMBERS, GROUPS>
{
    /// Joins a group. [`Notice::Entered`] follows once the participant is in.
    ///
    /// `memory` is at least [`GroupSpec::memory_len`] long, and holds anything. `state` is at least
    /// [`GroupSpec::state_len`] long, and holds the state to found the group with. Entering a group
    /// that is under way replaces it.
    pub fn join(
        &mut self,
        now: Instant,
        spec: &GroupSpec<'_>,
        memory: M,
        state: M,
    ) -> Result<GroupId, JoinError> {
        if state.as_ref().len() < spec.state_len {
            return Err(JoinError::Memory);
        }
        let group = self.core.join(now, spec, memory)?;
        self.participants[group.index()] = Some(Participant { state, had_notice: false });
        self.stirred = true;
        Ok(group)
    }

    /// What newcomers are handed. It must follow from the results alone, and change only between a
    /// notice and the next [`publish`](Self::publish).
    pub fn state_mut(&mut self, group: GroupId) -> &mut [u8] {
        self.participants[group.index()].as_mut().expect("the group was left").state.as_mut()
    }

    /// Publishes our part in the next round, which ends in [`Notice::Completed`] or
    /// [`Notice::Evicted`]. A barrier, and a broadcast from another, ignore `part`. In a group with
    /// a period, wait for the core's [`round_start`](mesh_core::Core::round_start) first.
    pub fn publish(
        &mut self,
        now: Instant,
        group: GroupId,
        operation: Operation,
        part: &[u8],
    ) -> Result<(), PublishError> {
        self.stirred = true;
        self.core.publish(now, group, operation, part)
    }

    /// Publishes a last barrier, which makes the round before it stable. [`leave`](Self::leave)
    /// follows its completion.
    pub fn close(&mut self, now: Instant, group: GroupId) -> Result<(), PublishError> {
        self.stirred = true;
        self.core.close(now, group)
    }

    /// Leaves a group at once, as if lost, and returns its memory and its state.
    pub fn leave(&mut self, group: GroupId) -> (M, M) {
        self.stirred = true;
        let participant = self.participants[group.index()].take().expect("the group was left");
        (self.core.leave(group), participant.state)
    }

    pub(super) fn next_notice(&mut self) -> Option<Output> {
        self.core.groups().find_map(|group| {
            let Participant { state, had_notice } = self.participants[group.index()].as_mut()?;
            if let Some(place) = self.core.state_wanted(group) {
                place.copy_from_slice(&state.as_ref()[..place.len()]);
            }
            let notice = if *had_notice { None } else { self.core.poll_notice(group) }?;
            *had_notice = true;
            if matches!(notice, Notice::Entered(entry) if entry.handed_over) {
                let handed = self.core.state(group);
                state.as_mut()[..handed.len()].copy_from_slice(handed);
            }
            Some(Output::Notice(group, notice))
        })
    }

    /// Says whether a notice was held back.
    pub(super) fn release_notices(&mut self) -> bool {
        self.participants.iter_mut().flatten().for_each(|it| it.had_notice = false);
        self.core.groups().any(|group| self.core.peek_notice(group).is_some())
    }
}
