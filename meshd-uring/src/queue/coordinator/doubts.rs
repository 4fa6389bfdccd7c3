//! Tasks that may still run under an agent that we do not hear. None starts again meanwhile.
//!
//! That is an agent which we have lost, or one of an earlier server. The second kind is adopted if it
//! can be, and then says which tasks it has.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use mesh_core::MemberId;
use mesh_core::queue::Verdict;
use meshd_client::control::Status;
use meshd_client::queue::segment::Urgency;

use super::{AgentHandle, Briefing, Coordinator, Running};
use crate::queue::protocol::{Adoptee, Order, Resumed};
use crate::queue::shared::lock;
use crate::supervise::line::{Doubt, Line, Whereabouts};

/// An agent that is gone, with the tasks that it had.
pub(super) struct LostAgent {
    pub member: Option<MemberId>,
    pub whereabouts: Whereabouts,
    pub cause: String,
    pub doubt: Option<Doubt>,
    /// By slot.
    pub running: HashMap<usize, Running>,
    /// It may have others.
    pub is_inherited: bool,
}

/// How many of an agent's ends we have heard and not yet called recorded.
#[derive(Default)]
pub(super) struct Unrecorded {
    pub fresh: usize,
    /// With the ledger's collection that has them.
    collected: Option<(usize, u64)>,
}

impl Coordinator<'_> {
    pub(super) fn inherit(&mut self, agents: Vec<Whereabouts>) {
        let shared = self.shared;
        for whereabouts in agents {
            let member = whereabouts.find(&shared.roster);
            let adopt = |member| {
                Some((member, Line::adopt(&shared.daemon, &shared.mandate, member, &whereabouts)?))
            };
            match member.and_then(adopt) {
                Some((member, line)) => self.agents.push(AgentHandle {
                    is_inherited: true,
                    ..AgentHandle::new(member, line, whereabouts)
                }),
                None => self.lost.push(LostAgent {
                    member,
                    cause: String::new(),
                    doubt: Some(Doubt::inherited(whereabouts.grace)),
                    whereabouts,
                    running: HashMap::new(),
                    is_inherited: true,
                }),
            }
        }
        self.review_soon();
    }

    pub(super) fn ask_for_slots(&self, index: usize, tasks: Vec<Adoptee>) {
        lock(&self.shared.agents)
            .adoptions
            .push((self.agents[index].whereabouts.name.clone(), tasks));
        self.shared.segment.ring(Urgency::Idle);
    }

    /// The ledger has put these tasks of that agent into slots.
    pub(super) fn resume(&mut self, name: &str, tasks: Vec<(Resumed, Adoptee)>) {
        let mut running = HashMap::new();
        for (Resumed { slot, batch, .. }, Adoptee { gpus, age, .. }) in &tasks {
            let share =
                self.batches.get(batch).map(|open| (&*open.batch).into()).unwrap_or_default();
            let began = Instant::now().checked_sub(*age).unwrap_or_else(Instant::now);
            running.insert(
                *slot,
                Running {
                    batch: *batch,
                    share,
                    gpus: *gpus,
                    began,
                    is_ahead: false,
                    expected: 0.0,
                },
            );
        }
        if let Some(agent) =
            self.agents.iter_mut().find(|it| it.is_inherited && it.whereabouts.name == name)
        {
            agent.briefings.extend(tasks.iter().map(|(it, _)| (it.batch, Briefing::Stale)));
            agent.line.channel.send(&Order::Resume(tasks.into_iter().map(|it| it.0).collect()));
            agent.running = running;
        } else if let Some(lost) = self.lost.iter_mut().find(|it| it.whereabouts.name == name) {
            lost.running.extend(running);
        } else {
            running.iter().for_each(|(slot, it)| self.finish(*slot, it, Verdict::Lost, 0, None));
        }
    }

    /// All its tasks are known now, or dead.
    pub(super) fn settle_inheritance(&mut self, whereabouts: &Whereabouts) {
        let mut agents = lock(&self.shared.agents);
        agents.inherited.retain(|it| it != whereabouts);
        agents.own = self.own_agents();
        agents.version += 1;
        self.shared.segment.ring(Urgency::Idle);
    }

    /// A member's agent has spoken only once the last of the same name has gone. One of the first
    /// release has no name, and ends its tasks as soon as its coordinator is gone.
    pub(super) fn settle_doubts(&mut self, status: Option<&Status>) {
        let is_over = |lost: &mut LostAgent| {
            let Whereabouts { name, grace, token, .. } = &lost.whereabouts;
            let succeeds = |it: &AgentHandle| {
                it.whereabouts.name == *name
                    || token.is_none()
                        && (Some(it.member), it.whereabouts.grace) == (lost.member, *grace)
            };
            let member =
                status.zip(lost.member).map(|(status, member)| &status.members[member.index()]);
            self.agents.iter().any(|it| it.stock.is_some() && !it.is_inherited && succeeds(it))
                || member.is_some_and(|it| it.backend.is_some() && it.sms == 0)
                || lost.doubt.as_ref().is_none_or(Doubt::is_over)
        };
        for lost in self.lost.extract_if(.., is_over).collect::<Vec<_>>() {
            for (slot, running) in &lost.running {
                self.finish(*slot, running, Verdict::Lost, 0, Some(lost.cause.clone()));
            }
            if lost.is_inherited {
                self.settle_inheritance(&lost.whereabouts);
            }
        }
    }

    fn own_agents(&self) -> Vec<Whereabouts> {
        let living = self.agents.iter().filter(|it| !it.is_inherited).map(|it| &it.whereabouts);
        let lost = self.lost.iter().filter(|it| !it.is_inherited).map(|it| &it.whereabouts);
        living.chain(lost).cloned().collect()
    }

    /// Has the ledger store where the agents are.
    pub(super) fn note_agents(&mut self) {
        let (own, mut agents) = (self.own_agents(), lock(&self.shared.agents));
        if agents.own != own {
            (agents.own, agents.version) = (own, agents.version + 1);
            self.shared.segment.ring(Urgency::Idle);
        }
        self.agents.iter_mut().for_each(|agent| _ = agent.noted_in.get_or_insert(agents.version));
    }

    /// A successor would find it.
    pub(super) fn may_use(&self, agent: &AgentHandle) -> bool {
        !agent.is_inherited
            && agent.noted_in.is_some_and(|it| it <= self.shared.stored_agents.load(SeqCst))
    }

    /// So that the agents can forget their tasks.
    pub(super) fn tell_of_recorded(&mut self) {
        let recorded = self.shared.recorded.load(SeqCst);
        for agent in self.agents.iter_mut().filter(|it| it.whereabouts.token.is_some()) {
            let Unrecorded { fresh, collected } = &mut agent.unrecorded;
            if let Some((count, _)) = collected.take_if(|(_, collection)| *collection <= recorded) {
                agent.line.channel.send(&Order::Recorded(count));
            }
            if collected.is_none() && *fresh > 0 {
                *collected =
                    Some((std::mem::take(fresh), self.shared.collections.load(SeqCst) + 1));
                self.shared.segment.ring(Urgency::News);
            }
        }
    }
}
