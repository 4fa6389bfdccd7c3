//! What a host does for a participant that misses its deadline.
//!
//! Under [`OnLate::Skip`] the host takes part in the participant's place, and keeps the results in
//! a backlog. It answers the participant's next rounds from those at once, until that has caught up.
//! The host stores the [`Backlog`], and [`Lateness`] makes every decision.
//!
//! Only the daemon and the simulator use this module. It is no part of the interface.

use core::time::Duration;

use crate::{Completion, Core, GroupId, Instant, Notice, OnLate};

/// The host's store of the results that a participant has yet to take.
pub trait Backlog {
    /// Whether the participant has taken them all.
    fn is_empty(&self) -> bool;
    /// Whether it can hold another round, with this result.
    fn has_room_for(&self, result: &[u8]) -> bool;
}

/// How one participant stands with its deadline.
#[derive(Clone, Debug)]
pub struct Lateness<B> {
    group: GroupId,
    /// As in [`GroupSpec::deadline`](crate::GroupSpec::deadline).
    pub deadline: Option<(Duration, OnLate)>,
    /// Nothing was published for it in the round in flight.
    skipped: bool,
    /// Until then it could not have published.
    excused_until: Instant,
    /// While it is not empty, the host answers the participant's requests from it.
    pub backlog: B,
}

impl<B: Backlog> Lateness<B> {
    /// For a participant that has just joined `group`.
    ///
    /// No deadline runs for one that has yet to ask for entry, so it waits outside until the host
    /// calls [`Core::readmit`]. The host does that whenever the participant asks to enter.
    pub fn new<M: AsRef<[u8]> + AsMut<[u8]>, const MEMBERS: usize, const GROUPS: usize>(
        core: &mut Core<M, MEMBERS, GROUPS>,
        group: GroupId,
        deadline: Option<(Duration, OnLate)>,
        backlog: B,
    ) -> Self {
        if deadline.is_some() {
            core.withdraw(group);
        }
        Self { group, deadline, skipped: false, excused_until: Instant::default(), backlog }
    }

    /// The host has only now finished giving it the state, so its deadline counts from here.
    pub fn excuse_until(&mut self, now: Instant) {
        self.excused_until = now;
    }

    /// Whether the round in flight goes on without the participant. The host then publishes nothing
    /// for it, and leaves the group's notice to [`poll_missed`](Self::poll_missed).
    #[inline]
    pub fn is_skipped(&self) -> bool {
        self.skipped
    }

    /// Whether the participant's next part will not be read.
    #[inline]
    pub fn is_behind(&self) -> bool {
        self.skipped || !self.backlog.is_empty()
    }

    /// When the participant is late, if it does not publish before. One that has a backlog is not
    /// waited for.
    #[inline]
    pub fn poll_at<M: AsRef<[u8]> + AsMut<[u8]>, const MEMBERS: usize, const GROUPS: usize>(
        &self,
        core: &Core<M, MEMBERS, GROUPS>,
    ) -> Option<Instant> {
        let (deadline, _) = self.deadline?;
        let grace = if self.backlog.is_empty() { deadline } else { Duration::ZERO };
        Some(core.owed_since(self.group)?.max(self.excused_until) + grace)
    }

    /// Skips or drops the participant if it is late, and says which.
    #[inline]
    pub fn handle_timeout<
        M: AsRef<[u8]> + AsMut<[u8]>,
        const MEMBERS: usize,
        const GROUPS: usize,
    >(
        &mut self,
        core: &mut Core<M, MEMBERS, GROUPS>,
        now: Instant,
    ) -> Option<OnLate> {
        if self.poll_at(core)? > now {
            return None;
        }
        // One that has yet to be told of an eviction cannot be skipped, and waits outside instead.
        let may_skip = matches!(self.deadline, Some((_, OnLate::Skip)));
        self.skipped = may_skip && core.skip(now, self.group).is_ok();
        if self.skipped {
            return Some(OnLate::Skip);
        }
        core.withdraw(self.group);
        Some(OnLate::Drop)
    }

    /// The round that was skipped, once it has completed. The host adds its result to the backlog,
    /// and then takes the notice. If the backlog is full, the participant is dropped instead.
    #[inline]
    pub fn poll_missed<M: AsRef<[u8]> + AsMut<[u8]>, const MEMBERS: usize, const GROUPS: usize>(
        &mut self,
        core: &mut Core<M, MEMBERS, GROUPS>,
    ) -> Option<Completion> {
        if !self.skipped {
            return None;
        }
        let notice = core.peek_notice(self.group)?;
        self.skipped = false;
        // An eviction stays where it is, for the participant to find after its backlog.
        let Notice::Completed(completion) = notice else { return None };
        if !self.backlog.has_room_for(core.result(self.group)) {
            core.withdraw(self.group);
            return None;
        }
        Some(completion)
    }
}
