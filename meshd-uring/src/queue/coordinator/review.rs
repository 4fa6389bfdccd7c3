//! Looking over the members and the batches: who needs an agent, and what nobody can run.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use anyhow::Result;
use mesh_core::queue::{State, Verdict};
use mesh_core::{Capabilities, MemberId, MemberSet};
use meshd_base::clock;
use meshd_client::control::{Holder, Status};
use meshd_client::queue::segment::Urgency;

use super::choice::{self, Need, Obstacle};
use super::{AgentHandle, Briefing, Coordinator, News, OpenBatch, REVIEW_PERIOD};
use crate::queue::protocol::StartAgent;
use crate::queue::recipe::Batch;
use crate::queue::shared::lock;
use crate::supervise::line::Line;
use crate::supervise::views::Views;

/// The coordinator, in a slot's state.
pub(in crate::queue) fn holder() -> State {
    State::Reserved { pid: std::process::id(), ticket: 0 }
}

/// How a member stands toward a batch.
enum Standing<'a> {
    /// It may turn out able.
    Unknown,
    Able {
        has_room: bool,
    },
    Drained,
    Troubled(&'a str),
    Unfit(Obstacle),
    /// It has tried.
    Unable(&'a str),
}

impl Coordinator<'_> {
    pub(super) fn review(&mut self, now: Instant) {
        self.shared.segment.refresh(&mut self.catalog);
        let status = self.views.is_some().then(|| self.follow_view()).flatten();
        self.settle_doubts(status.as_ref());
        self.tell_of_recorded();
        let wanted = self.batches.values().filter(|it| self.is_runnable(&it.batch));
        let graces: BTreeSet<_> = wanted.map(|it| it.batch.recipe.grace).collect();
        self.agents.retain(|it| {
            graces.contains(&it.whereabouts.grace) || it.is_inherited || !it.running.is_empty()
        });
        if graces.is_empty() {
            self.members.iter_mut().for_each(|member| member.trouble = None);
            lock(&self.shared.whys).clear();
            self.views = None;
            let has_work = !self.agents.is_empty() || !self.lost.is_empty();
            self.review_at = has_work.then(|| now + REVIEW_PERIOD);
            return self.note_agents();
        }
        self.review_at = Some(now + REVIEW_PERIOD);
        let Some(status) = status.or_else(|| self.follow_view()) else { return };
        for (member, &grace) in
            self.present().iter().flat_map(|member| graces.iter().map(move |it| (member, it)))
        {
            let may_try =
                self.members[member.index()].trouble.as_ref().is_none_or(|(_, at)| now >= *at);
            if may_try
                && self.agent(member, grace).is_none()
                && let Err(error) = self.start_agent(&status, member, grace)
            {
                self.members[member.index()].trouble =
                    Some((format!("{error:#}"), now + 10 * REVIEW_PERIOD));
            }
        }
        self.note_agents();
        self.look_at_slots();
        let ids: Vec<_> = self
            .batches
            .iter()
            .filter(|(_, it)| self.is_runnable(&it.batch))
            .map(|(&id, _)| id)
            .collect();
        let whys: HashMap<_, _> =
            ids.into_iter().filter_map(|id| Some((id, self.review_batch(id, now)?))).collect();
        *lock(&self.shared.whys) = whys;
    }

    fn follow_view(&mut self) -> Option<Status> {
        if self.views.is_none() {
            let shared = self.shared.clone();
            let wake = move || shared.coordinator.send(News::View);
            self.views = Views::subscribe(&self.shared.daemon.clone().into(), wake).ok();
        }
        let status = self.views.as_ref()?.latest().ok()?;
        let present = status.present();
        for it in &status.members {
            self.members[it.id].status = present.contains(it.member()).then(|| it.clone());
            self.members[it.id].is_absent = !status.is_present(it);
        }
        Some(status)
    }

    /// Otherwise it is for workers alone.
    pub(super) fn is_runnable(&self, batch: &Batch) -> bool {
        batch.has_command || self.catalog.tables().versions_of(batch.app).next().is_some()
    }

    pub(super) fn present(&self) -> MemberSet {
        self.members.iter().filter_map(|member| Some(member.status.as_ref()?.member())).collect()
    }

    pub(super) fn agent(&self, member: MemberId, grace: Duration) -> Option<usize> {
        self.agents
            .iter()
            .position(|agent| agent.member == member && agent.whereabouts.grace == grace)
    }

    fn start_agent(&mut self, status: &Status, member: MemberId, grace: Duration) -> Result<()> {
        let (under, work) =
            ((&self.shared.daemon, status, &self.shared.mandate), format!("tasks with {grace:?}"));
        let (line, whereabouts) =
            Line::open_under(under, &status.members[member.index()], &work, grace, StartAgent)?;
        self.agents.push(AgentHandle::new(member, line, whereabouts));
        Ok(())
    }

    /// `None` until the agent has made an offer.
    pub(super) fn need(
        &self,
        batch: &Batch,
        agent: &AgentHandle,
    ) -> Option<Result<Need, Obstacle>> {
        let member = &self.members[agent.member.index()];
        if batch.recipe.ranks.is_some() && !member.status.as_ref()?.has(Capabilities::ADOPTION) {
            return Some(Err(Obstacle::TooOld));
        }
        Some(choice::need(
            self.catalog.tables(),
            batch,
            agent.member,
            &member.status.as_ref()?.arch,
            agent.stock.as_ref()?,
        ))
    }

    fn standing(&self, open: &OpenBatch, id: MemberId, now: Instant) -> Standing<'_> {
        let (batch, member) = (&open.batch, &self.members[id.index()]);
        let agent = self.agent(id, batch.recipe.grace).map(|at| &self.agents[at]);
        let briefing = agent.and_then(|agent| agent.briefings.get(&batch.id));
        let need = agent.and_then(|agent| self.need(batch, agent));
        match (need, agent.and_then(|agent| agent.stock.as_ref()), briefing) {
            _ if !self.catalog.tables().members_for(batch.id).contains(id) => {
                Standing::Unfit(Obstacle::NotAssigned)
            }
            (Some(Err(obstacle)), ..) => Standing::Unfit(obstacle),
            (_, _, Some(Briefing::Unable(cause, until))) if now < *until => Standing::Unable(cause),
            (Some(Ok(_)), ..) if member.is_drained => Standing::Drained,
            (Some(Ok(Need { demand, .. })), Some(stock), _) => Standing::Able {
                has_room: stock.free_slots(Holder::Task) > 0
                    && stock.free_gpus(Holder::Task, demand.least_gpu) >= demand.gpus,
            },
            _ => member
                .trouble
                .as_ref()
                .map_or(Standing::Unknown, |(cause, _)| Standing::Troubled(cause)),
        }
    }

    /// Says why its tasks cannot run, if so. Those that every fit member has failed to start fail.
    pub(super) fn review_batch(&mut self, id: u32, now: Instant) -> Option<String> {
        let (open, segment) = (&self.batches[&id], &self.shared.segment);
        let (mut candidates, mut reasons, mut hopeless, mut infeasible, mut may_pass) =
            (MemberSet::EMPTY, vec![], None, 0, false);
        let mut able = MemberSet::EMPTY;
        let mut may_gain_members = self
            .catalog
            .tables()
            .members_for(id)
            .iter()
            .any(|it| self.members[it.index()].is_absent);
        for member in self.present().iter() {
            let standing = self.standing(open, member, now);
            match standing {
                Standing::Able { .. } => able.insert(member),
                Standing::Unknown | Standing::Drained | Standing::Troubled(_) => {
                    may_gain_members = true
                }
                Standing::Unfit(_) | Standing::Unable(_) => {}
            }
            let label = || {
                self.members[member.index()]
                    .status
                    .as_ref()
                    .map(|it| it.label())
                    .unwrap_or_default()
            };
            infeasible += u32::from(matches!(standing, Standing::Unfit(_) | Standing::Unable(_)));
            may_pass |= !matches!(standing, Standing::Unfit(_) | Standing::Unable(_));
            reasons.push(match standing {
                Standing::Unknown | Standing::Able { has_room: true } => {
                    candidates.insert(member);
                    continue;
                }
                Standing::Unfit(Obstacle::NotAssigned) => continue,
                _ if !candidates.is_empty() => continue,
                Standing::Able { .. } => format!("{} is taken up by jobs or programs", label()),
                Standing::Drained => format!("{} is drained", label()),
                Standing::Troubled(cause) => format!("on {}, {cause}", label()),
                Standing::Unfit(obstacle) => format!("{} {obstacle}", label()),
                Standing::Unable(cause) => {
                    hopeless.insert((member, format!("on {}, {cause}", label()))).1.clone()
                }
            });
        }
        open.offers.iter().for_each(|offer| segment.set_infeasible(offer.slot, infeasible));
        let open = self.batches.get_mut(&id)?;
        (open.candidates, open.able, open.may_gain_members) = (candidates, able, may_gain_members);
        if let Some((member, cause)) = hopeless.filter(|_| !may_pass && !open.is_startable) {
            for offer in open
                .offers
                .drain(..)
                .filter(|offer| segment.reserve(offer, holder(), member, clock::now()))
            {
                lock(&self.shared.overflows).entry(offer.slot).or_default().cause =
                    Some(cause.clone());
                segment.finish(offer.slot, Verdict::Hopeless, 127, Duration::ZERO, &[]);
                segment.ring(Urgency::Idle);
            }
        }
        let more = (reasons.len() > 2).then(|| format!("and {} more cannot", reasons.len() - 2));
        let reasons: Vec<_> = reasons.into_iter().take(2).chain(more).collect();
        let reasons =
            if reasons.is_empty() { "those of --on are absent".into() } else { reasons.join("; ") };
        let unserved = candidates.is_empty().then(|| format!("no member can run it: {reasons}"));
        unserved.or_else(|| self.lack_of_slots(&self.batches[&id]))
    }
}
