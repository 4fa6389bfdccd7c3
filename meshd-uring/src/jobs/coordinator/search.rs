//! Finding room for a lost node's ranks. It runs in a thread, so that the other ranks are served meanwhile.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, bail};
use mesh_core::{MemberId, MemberSet};
use meshd_base::hosts::Host;
use meshd_client::control::{Daemons, Holder, MemberStatus, Status};

use super::Requirements;
use super::agent_handle::AgentHandle;
use super::files::{SharedFiles, lock};
use super::fit::Candidate;
use crate::jobs::protocol::{Order, Report};
use crate::supervise::channel;
use crate::supervise::lease::Mandate;
use crate::supervise::line::Doubt;

/// Between two looks at the members, doubling.
const PAUSES: std::ops::Range<Duration> = Duration::from_millis(20)..Duration::from_secs(1);

/// The members that have nodes of a job. Its coordinator and its searches share it.
#[derive(Clone)]
pub(super) struct InUse(Arc<AtomicU64>);

impl InUse {
    pub(super) fn new(members: MemberSet) -> Self {
        Self(Arc::new(members.bits().into()))
    }

    fn members(&self) -> MemberSet {
        MemberSet::from_bits(self.0.load(Relaxed))
    }

    /// Says whether it was free.
    fn claim(&self, member: MemberId) -> bool {
        let before = self.0.fetch_or(MemberSet::EMPTY.with(member).bits(), Relaxed);
        !MemberSet::from_bits(before).contains(member)
    }

    pub(super) fn release(&self, member: MemberId) {
        self.0.fetch_and(!MemberSet::EMPTY.with(member).bits(), Relaxed);
    }
}

pub(super) struct Search {
    pub daemons: Daemons,
    pub mandate: Option<Mandate>,
    pub requirements: Requirements,
    /// The agent's name, which no other node of the job has.
    pub work: String,
    pub grace: Duration,
    pub ranks: u32,
    pub in_use: InUse,
    /// The address of another of the job's nodes.
    pub peer: Option<String>,
    pub files: Option<SharedFiles>,
    /// The members that have just been given their files, with their trees.
    pub ready: BTreeMap<MemberId, Option<OsString>>,
    pub doubt: Option<Doubt>,
}

/// An agent with its reservation, and its member's tree.
pub(super) type Found = (AgentHandle, Option<OsString>);

impl Search {
    /// Gives nothing once the fleet is stopped, or the room is no longer wanted.
    pub(super) fn run(mut self, is_wanted: impl Fn() -> bool) -> Option<Found> {
        let mut pause = PAUSES.start;
        while is_wanted() && !self.daemons.were_stopped() {
            self.doubt.take_if(|doubt| doubt.is_over());
            if self.doubt.is_none()
                && let Ok(status) = self.daemons.status()
                && let Some(found) = self.look(&status)
                && (self.in_use.claim(found.0.member) || self.requirements.per_node.is_none())
            {
                return Some(found);
            }
            std::thread::sleep(pause);
            pause = PAUSES.end.min(2 * pause);
        }
        None
    }

    /// A member that fails us is passed over, and asked again at the next look.
    fn look(&mut self, status: &Status) -> Option<Found> {
        let mut chosen = self.requirements.chosen(status).ok()?;
        let in_use = self.in_use.members();
        let barred = if self.requirements.per_node.is_some() { in_use } else { MemberSet::EMPTY };
        chosen.retain(|(member, _)| (status.present() - barred).contains(member.member()));
        // Ranks on separate members do not die together.
        chosen.sort_by_key(|(member, _)| in_use.contains(member.member()));
        chosen.into_iter().find_map(|(member, listed)| self.ask(status, member, listed).ok()?)
    }

    fn ask(
        &mut self,
        status: &Status,
        member: &MemberStatus,
        listed: Option<Host>,
    ) -> Result<Option<Found>> {
        let under = (&self.daemons, status, self.mandate.as_ref());
        let mut agent = AgentHandle::start(under, (member, listed), &self.work, self.grace)?;
        let Report::Offer(offer) = exchange(&mut agent, &Order::Offer)? else { return Ok(None) };
        let slots = agent.listed.as_ref().and_then(|host| host.slots);
        let room = self
            .requirements
            .room(&Candidate { label: &agent.label, offer: &offer, slots }, Holder::Nobody);
        let fits = room.is_some_and(|room| room >= self.ranks || self.requirements.oversubscribes);
        if !fits || !offer.restarts_ranks {
            return Ok(None);
        }
        let root = self.ready.remove(&agent.member);
        if let Some(files) = self.files.as_ref().filter(|_| root.is_none()) {
            // The agent would give us up during a long copy, so the next look starts another.
            drop(agent);
            self.ready.insert(member.member(), lock(files).add(member.member())?);
            return Ok(None);
        }
        let demand = self.requirements.demand(&offer, self.ranks);
        let reserve = Order::Reserve { demand, peer: self.peer.clone() };
        let Report::Reserved(reservation @ Some(_)) = exchange(&mut agent, &reserve)? else {
            return Ok(None);
        };
        (agent.offer, agent.reservation) = (*offer, reservation);
        Ok(Some((agent, root.flatten())))
    }
}

fn exchange(agent: &mut AgentHandle, order: &Order) -> Result<Report> {
    agent.send(order, &[]);
    loop {
        if let Some(heard) = agent.next() {
            return Ok(heard?.0);
        }
        let Some(line) = agent.channel_mut() else { bail!("the agent has gone") };
        line.flush();
        channel::wait(&mut [line.interest()], line.due_at())?;
        line.receive();
    }
}
