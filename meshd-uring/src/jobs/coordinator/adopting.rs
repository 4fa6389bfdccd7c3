//! Taking over an attempt that an earlier coordinator has launched.

use std::time::Instant;

use anyhow::Result;
use mesh_core::MemberSet;
use mesh_core::job::{Exit, JobState, NodeId, NodeState, Rank, RankState};
use meshd_base::hosts::Host;
use meshd_client::control::MemberStatus;

use super::Coordinator;
use super::agent_handle::AgentHandle;
use super::attempt::Attempt;
use super::custody::{Placed, PlacedNode};
use super::deployment::Deployment;
use super::ending::{Ending, Kind};
use super::files::lock;
use super::records::UPKEEP_PERIOD;
use crate::jobs::protocol::Account;
use crate::jobs::record::Record;
use crate::supervise::channel::Gone;
use crate::supervise::line::{Doubt, Line, Loss};

impl Coordinator {
    pub(super) fn adopt(&mut self, placed: Placed, record: &Record) -> Result<Option<Ending>> {
        let (status, mandate) =
            (self.daemons.status()?, self.mandate().cloned().unwrap_or_default());
        let roster: Vec<_> = status.members.iter().map(|it| it.address.clone()).collect();
        for PlacedNode { agent, root, setup, .. } in &placed.nodes {
            let member = agent.find(&roster);
            let line =
                member.and_then(|it| Line::adopt(self.daemons.nearest(it), &mandate, it, agent));
            let gone = || MemberStatus {
                id: agent.member,
                address: agent.host.clone(),
                ..MemberStatus::default()
            };
            let status = member.map_or_else(gone, |it| status.members[it.index()].clone());
            let mut handle = AgentHandle::new(
                line,
                &status,
                Some(Host { setup: setup.clone(), ..Host::default() }),
            );
            handle.whereabouts = Some(agent.clone());
            self.roots.extend(root.clone().map(|root| (handle.member, root)));
            self.agents.push(handle);
        }
        self.files.iter().for_each(|files| lock(files).adopted_roots = self.roots.clone());
        let (hosts, grants) =
            placed.nodes.iter().map(|it| (it.host.clone(), it.grant.clone())).unzip();
        self.deployment = Some(Deployment::of(placed.launch, hosts, grants)?);
        self.advance(JobState::Launching);

        let mut attempt = Attempt::new(self);
        attempt.unadopted = Some((0..placed.nodes.len()).collect());
        for (node, placed) in placed.nodes.into_iter().enumerate() {
            attempt.starting_with.extend(placed.restarts.map(|restarts| (node, restarts)));
        }
        attempt.recall(record, placed.ending);
        attempt.run()
    }
}

impl Attempt<'_> {
    fn ranks_of(&mut self, node: usize) -> Vec<Rank> {
        self.deployment()
            .namespace
            .on(NodeId(node.to_le_bytes()[0]))
            .map(|it| it.name.rank)
            .collect()
    }

    /// What the last checkpoint knew stands until an agent says otherwise.
    fn recall(&mut self, record: &Record, ending: Option<Ending>) {
        for (node, stored) in record.nodes.iter().enumerate() {
            // One that was lost with no failure of the job is still to be replaced.
            let is_over = stored.state == NodeState::Done.name()
                || stored.state == NodeState::Lost.name() && ending.is_some();
            for rank in self.ranks_of(node) {
                let (stored, deployment) = (&record.ranks[rank.index()], self.deployment());
                let finals = [RankState::Exited, RankState::Failed, RankState::Killed];
                let state = finals.into_iter().find(|it| it.name() == stored.state);
                let standing = &mut deployment.ranks[rank.index()];
                standing.state = state.unwrap_or(if stored.pid.is_some() {
                    RankState::Running
                } else {
                    RankState::Pending
                });
                (standing.exit, deployment.pids[rank.index()]) =
                    (stored.exit_code.map(Exit::Code), stored.pid);
                self.unstarted[node].retain(|it| *it != rank || stored.pid.is_none());
            }
            if stored.state == NodeState::Lost.name() && !is_over {
                // They are counted again when it is found lost.
                let ranks = self.ranks_of(node);
                let open = ranks
                    .iter()
                    .map(|it| u32::from(!self.deployment().ranks[it.index()].state.is_final()))
                    .sum();
                let used = &mut self.coordinator.summary.rank_restarts;
                *used = used.saturating_sub(open);
            }
            if is_over {
                let state = if stored.state == NodeState::Done.name() {
                    NodeState::Done
                } else {
                    NodeState::Lost
                };
                self.close(node, state, RankState::Lost);
            } else if self.coordinator.agents[node].line.is_none() {
                self.coordinator.agents[node].doubt =
                    Some(Doubt::inherited(self.coordinator.spec.grace()));
            }
        }
        self.note_if_running();
        if let Some((ending, signal)) = self.coordinator.interruption.take() {
            self.interrupt(ending, signal);
        }
        ending.into_iter().for_each(|ending| self.fail(ending));
        for node in 0..record.nodes.len() {
            if self.coordinator.agents[node].line.is_none() {
                self.lose(node, &Loss::Gone(Gone::Closed));
            }
        }
    }

    pub(super) fn take_account(&mut self, node: usize, account: Option<Account>) {
        self.unadopted.iter_mut().for_each(|nodes| _ = nodes.remove(&node));
        self.adopted.insert(self.coordinator.agents[node].member);
        let Some(Account { lives, unstarted, is_stopping }) = account else {
            return self.coordinator.launch(node, self.starting_with.get(&node).cloned());
        };
        if self.deployment().nodes[node].is_final() {
            return;
        }
        for (rank, life) in lives {
            self.refused.extend(life.is_final.then_some(Rank(rank)));
            let (at, deployment) = (rank as usize, self.deployment());
            deployment.ranks[at].state =
                if life.pid.is_some() { RankState::Running } else { RankState::Pending };
            (deployment.ranks[at].exit, deployment.pids[at], deployment.restarts[at]) =
                (None, life.pid, life.restarts);
        }
        let restarts = self.deployment().restarts.iter().sum::<u32>();
        self.coordinator.summary.rank_restarts =
            self.coordinator.summary.rank_restarts.max(restarts);
        self.unstarted[node] = unstarted.into_iter().rev().map(Rank).collect();
        self.deployment().nodes[node].advance(NodeState::Running);
        self.note_if_running();
        if is_stopping {
            // Any true cause that is told again takes its place.
            self.fail(Ending::new(
                Kind::Aborted,
                1,
                "it was being ended when its coordinator was lost",
            ));
        }
    }

    /// Cuts go on once it is known of each member whether it has kept its files.
    pub(super) fn resume_cuts(&mut self) {
        let nodes = &self.coordinator.deployment.as_ref().expect("it is gathered").nodes;
        let is_awaited = |node: &usize| {
            !nodes[*node].is_final() || self.coordinator.agents[*node].line.is_some()
        };
        if self.unadopted.take_if(|unadopted| !unadopted.iter().any(is_awaited)).is_some()
            && let Some(files) = self.coordinator.files.clone()
        {
            let all: MemberSet = self.coordinator.agents.iter().map(|it| it.member).collect();
            // A job that goes on without a member has cuts without it.
            let members =
                if self.coordinator.state == JobState::Stopping { all } else { self.adopted };
            let lost = all - self.adopted;
            self.cuts_resumed =
                self.coordinator.with_files(&files, move |files| files.adopt(members, lost)).ok();
        }
        let resumed = self.cuts_resumed.as_ref().and_then(|it| self.coordinator.take_outcome(it));
        match resumed.inspect(|_| self.cuts_resumed = None) {
            Some(Ok(cutting)) => self.coordinator.cutting = cutting,
            Some(Err(error)) => {
                self.fail(Ending::new(Kind::LostNode, 1, format!("--keep: {error:#}")))
            }
            None => {}
        }
    }

    pub(super) fn checkpoint_before_launch(&mut self) -> Result<(), Ending> {
        let Some(custody) = &mut self.coordinator.custody else { return Ok(()) };
        custody.stored_nodes =
            self.coordinator.deployment.as_ref().expect("it is gathered").nodes.clone();
        self.checkpoint_at = Instant::now() + UPKEEP_PERIOD;
        self.coordinator.flush();
        let placed = self.coordinator.placed(self.ending.as_ref(), &self.starting_with);
        self.coordinator
            .checkpoint(placed)
            .map_err(|error| Ending::new(Kind::Unstored, 1, format!("{error:#}")))
    }

    /// So that a node which has done its part is not missed if it dies together with us.
    pub(super) fn checkpoint_news(&mut self, now: Instant) {
        let (Some(custody), Some(deployment)) =
            (&self.coordinator.custody, &self.coordinator.deployment)
        else {
            return;
        };
        if now >= self.checkpoint_at && custody.stored_nodes != deployment.nodes {
            let _ = self.checkpoint_before_launch();
        }
    }
}
