//! The host's side of a participant, as in a daemon: the core's policy for lateness, and a backlog.

use std::collections::VecDeque;
use std::time::Duration;

use mesh_core::lateness::{self, Lateness};
use mesh_core::{Completion, GroupId, Instant, Notice, OnLate};

use crate::{Case, Core, Coverage};

/// Of a strict participant.
const DEADLINE: Duration = Duration::from_millis(1);

/// A completed round, as its participant is told of it.
pub(crate) struct Outcome {
    pub completion: Completion,
    pub result: Vec<u8>,
    /// Of each part in the result.
    pub lengths: Vec<usize>,
}

impl Outcome {
    pub(crate) fn read(core: &Core, group: GroupId, completion: Completion) -> Self {
        let lengths = completion.participants.iter().map(|member| core.part_len(group, member));
        Self { completion, result: core.result(group).into(), lengths: lengths.collect() }
    }
}

pub(crate) struct Backlog {
    rounds: VecDeque<Outcome>,
    capacity: usize,
}

impl lateness::Backlog for Backlog {
    fn is_empty(&self) -> bool {
        self.rounds.is_empty()
    }

    fn has_room_for(&self, _: &[u8]) -> bool {
        self.rounds.len() < self.capacity
    }
}

pub(crate) struct Attachment {
    group: GroupId,
    pub lateness: Lateness<Backlog>,
}

impl Attachment {
    pub(crate) fn new(
        core: &mut Core,
        group: GroupId,
        on_late: Option<OnLate>,
        max_backlog: usize,
    ) -> Self {
        let deadline = on_late.map(|on_late| (DEADLINE, on_late));
        let backlog = Backlog { rounds: VecDeque::new(), capacity: max_backlog };
        Self { group, lateness: Lateness::new(core, group, deadline, backlog) }
    }

    pub(crate) fn set_on_late(&mut self, on_late: Option<OnLate>) {
        self.lateness.deadline = on_late.map(|on_late| (DEADLINE, on_late));
    }

    pub(crate) fn keep_missed(&mut self, core: &mut Core, coverage: &mut Coverage) {
        let has_result = |core: &Core| {
            let notice = core.peek_notice(self.group);
            matches!(notice, Some(Notice::Completed(_)))
        };
        let is_due = self.lateness.is_skipped() && has_result(core);
        if let Some(completion) = self.lateness.poll_missed(core) {
            let Backlog { rounds, capacity } = &mut self.lateness.backlog;
            rounds.push_back(Outcome::read(core, self.group, completion));
            assert!(rounds.len() <= *capacity, "the backlog has no bound");
            core.poll_notice(self.group);
        } else if is_due {
            assert!(!has_result(core), "a result is neither kept nor given up");
            coverage.count(Case::BacklogFull);
        }
    }

    pub(crate) fn replay(&mut self) -> Option<Outcome> {
        self.lateness.backlog.rounds.pop_front()
    }

    /// Has the policy act on the time, and holds it to what the manual says of deadlines.
    pub(crate) fn enforce_deadline(
        &mut self,
        core: &mut Core,
        now: Instant,
        coverage: &mut Coverage,
    ) {
        let waited = core.owed_since(self.group).filter(|&since| since <= now).map(|at| now - at);
        let has_backlog = !self.lateness.backlog.rounds.is_empty();
        let is_late = self.lateness.deadline.is_some()
            && waited.is_some_and(|waited| waited >= DEADLINE || has_backlog);
        let action = self.lateness.handle_timeout(core, now);
        assert!(is_late || action.is_none(), "a participant was not given its time");
        assert!(!is_late || core.owed_since(self.group).is_none(), "a late one is waited for");
        if let Some(action) = action {
            coverage.count(if action == OnLate::Skip { Case::Skipped } else { Case::Dropped });
        }
        self.keep_missed(core, coverage);
    }
}
