//! Tasks that may still run under an agent that we no longer hear. None starts again meanwhile.

use std::collections::HashMap;
use std::fs;
use std::time::{Duration, Instant};

use mesh_core::queue::Verdict;
use mesh_core::{MemberId, MemberSet};
use meshd_base::run_dir::QUEUE_AGENTS;
use meshd_client::control::{Daemon, Status};

use super::{Coordinator, OpenBatch, Running};
use crate::supervise::line::Doubt;

/// What a member may take beyond its grace to end a task.
const MARGIN: Duration = Duration::from_secs(3);

/// An agent that is gone, with the tasks that it had.
pub(super) struct LostAgent {
    pub member: MemberId,
    pub grace: Duration,
    pub cause: String,
    pub doubt: Option<Doubt>,
    /// By slot.
    pub running: HashMap<usize, Running>,
}

/// The agents of the server before this one. The database does not say which tasks they had last.
pub(super) struct Predecessors {
    /// Where they may still be.
    members: MemberSet,
    since: Instant,
    /// What the next server would read.
    noted: Option<MemberSet>,
}

impl Predecessors {
    pub(super) fn read(daemon: &Daemon) -> Self {
        let text = fs::read_to_string(daemon.dir.join(QUEUE_AGENTS)).unwrap_or_default();
        let members = MemberSet::from_bits(u64::from_str_radix(&text, 16).unwrap_or(u64::MAX));
        Self { members, since: Instant::now(), noted: None }
    }
}

impl Coordinator<'_> {
    /// A member's agent has spoken only once the last of the same grace has gone.
    pub(super) fn settle_doubts(&mut self) {
        let has_successor = |lost: &LostAgent| {
            self.agents
                .iter()
                .any(|it| (it.member, it.grace) == (lost.member, lost.grace) && it.stock.is_some())
        };
        let is_over = |lost: &mut LostAgent| {
            has_successor(lost) || lost.doubt.as_ref().is_none_or(Doubt::is_over)
        };
        for lost in self.lost.extract_if(.., is_over).collect::<Vec<_>>() {
            for (slot, running) in &lost.running {
                self.finish(*slot, running, Verdict::Lost, 0, Some(lost.cause.clone()));
            }
        }
    }

    /// Call it with an agent started for each grace on each member that is present.
    pub(super) fn clear_predecessors(&mut self, status: &Status) {
        let may_have_one = |&member: &MemberId| {
            let Some(status) = status.members.get(member.index()) else { return false };
            let is_witness = status.backend.is_some() && status.sms == 0;
            let mut agents = self.agents.iter().filter(|it| it.member == member).peekable();
            !is_witness && (agents.peek().is_none() || agents.any(|it| it.stock.is_none()))
        };
        self.predecessors.members = self.predecessors.members.iter().filter(may_have_one).collect();
    }

    /// The members on which an earlier server's agent may still run tasks of this batch.
    pub(super) fn predecessors_of(&self, open: &OpenBatch, now: Instant) -> MemberSet {
        let (batch, Predecessors { members, since, .. }) = (&open.batch, &self.predecessors);
        if members.is_empty() || !batch.is_resumed || now >= *since + batch.recipe.grace + MARGIN {
            return MemberSet::EMPTY;
        }
        *members & self.catalog.tables().members_for(batch.id)
    }

    /// Before any new agent is sent a task. The file is in memory, and without it all are in doubt.
    pub(super) fn note_agents(&mut self, now: Instant) {
        let ours =
            self.agents.iter().map(|it| it.member).chain(self.lost.iter().map(|it| it.member));
        let earlier = self.batches.values().map(|open| self.predecessors_of(open, now));
        let members = earlier.fold(ours.collect(), |all: MemberSet, some| all | some);
        if self.predecessors.noted.replace(members) != Some(members) {
            let path = self.shared.daemon.dir.join(QUEUE_AGENTS);
            if fs::write(&path, format!("{:x}", members.bits())).is_err() {
                let _ = fs::remove_file(path);
            }
        }
    }
}
