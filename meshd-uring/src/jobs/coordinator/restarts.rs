//! `--restart-ranks`: a failed rank starts again under its agent, and a lost node's ranks under a new one.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use mesh_core::job::{Exit, JobState, NodeId, NodeState, Rank, RankState};

use super::News;
use super::attempt::Attempt;
use super::ending::{Ending, Kind};
use super::search::{Found, Search};
use crate::exec::ErrorTail;
use crate::jobs::list_ranks;
use crate::jobs::protocol::{Order, Restart};

/// A lost node whose ranks wait for room. Dropping it ends the search.
pub(super) struct Vacancy {
    node: usize,
    ranks: Vec<Rank>,
    loss: Ending,
    /// Set when the search has ended, with or without success.
    searched: Arc<Mutex<Option<Option<Found>>>>,
}

impl Attempt<'_> {
    /// Takes so many of the job's restarts, if it has them. MPI takes no rank back.
    fn take_restarts(&mut self, ranks: &[Rank]) -> Option<String> {
        let has_begun_mpi = ranks.iter().any(|rank| self.deployment().has_connected[rank.index()]);
        let coordinator = &mut *self.coordinator;
        let used = coordinator.summary.rank_restarts.checked_add(ranks.len().try_into().ok()?)?;
        let most = coordinator.spec.restart_ranks;
        if has_begun_mpi || used > most || coordinator.state == JobState::Stopping {
            return None;
        }
        coordinator.summary.rank_restarts = used;
        Some(format!("restarting {} ({used} of {most})", list_ranks(ranks.iter().copied())))
    }

    fn make_pending(&mut self, node: usize, rank: Rank) -> Restart {
        self.unstarted[node].insert(0, rank);
        let (at, deployment) = (rank.index(), self.deployment());
        (deployment.ranks[at].state, deployment.ranks[at].exit) = (RankState::Pending, None);
        (deployment.pids[at], deployment.error_tail[at]) = (None, ErrorTail::default());
        deployment.restarts[at] += 1;
        let finished =
            deployment.ranks.iter().map(|it| u32::from(it.state == RankState::Exited)).sum();
        Restart { rank: rank.0, count: deployment.restarts[at], finished }
    }

    /// Answers an agent's news of a rank's end. Says whether the rank starts again.
    pub(super) fn restart_rank(
        &mut self,
        node: usize,
        rank: Rank,
        exit: Exit,
        failure: &Ending,
    ) -> bool {
        // An abort is news of a rank that still runs.
        if self.coordinator.spec.restart_ranks == 0
            || matches!(exit, Exit::Code(0) | Exit::Abort(_))
        {
            return false;
        }
        if self.refused.remove(&rank) {
            return false;
        }
        let Some(what) = self.take_restarts(&[rank]) else {
            self.coordinator.agents[node].send(&Order::NoRestart, &[]);
            return false;
        };
        self.coordinator.console.note(&format!("mesh: {what}: {}", failure.cause));
        let restart = self.make_pending(node, rank);
        self.coordinator.agents[node].send(&Order::Restart(restart), &[]);
        true
    }

    /// Says whether the ranks of a node that is lost will start again.
    pub(super) fn replace_node(&mut self, node: usize, loss: &Ending) -> bool {
        let deployment = self.deployment();
        let all: Vec<_> =
            deployment.namespace.on(NodeId(node.to_le_bytes()[0])).map(|it| it.name.rank).collect();
        let ranks: Vec<_> = all
            .iter()
            .copied()
            .filter(|it| deployment.ranks[it.index()].state == RankState::Lost)
            .collect();
        if self.coordinator.spec.restart_ranks == 0 || loss.kind != Kind::LostNode {
            return false;
        } else if ranks.is_empty() {
            self.cut_without(node);
            return true;
        }
        let Some(what) = self.take_restarts(&ranks) else { return false };
        self.cut_without(node);
        let nodes = self.deployment().nodes.clone();
        let coordinator = &mut *self.coordinator;
        let living = coordinator.agents.iter().zip(&nodes).find(|(_, state)| !state.is_final());
        let spec = &coordinator.spec;
        let search = Search {
            daemons: coordinator.daemons.clone(),
            mandate: coordinator.mandate().cloned(),
            requirements: spec.requirements.clone(),
            work: format!("node {node} of job {}", spec.id),
            grace: spec.grace(),
            ranks: all.len().try_into().expect("it is within MAX_RANKS"),
            in_use: self.in_use.clone(),
            peer: living.map(|(agent, _)| agent.status.address.clone()),
            files: coordinator.files.clone(),
            ready: BTreeMap::new(),
            doubt: coordinator.agents[node].doubt.clone(),
        };
        let searched = Arc::default();
        let (answer, post) = (Arc::downgrade(&searched), coordinator.inbox.post());
        let started = meshd_base::threads::spawn(move || {
            let found = search.run(|| answer.strong_count() > 0);
            if let Some(answer) = answer.upgrade() {
                *Mutex::lock(&answer).expect("nobody panics") = Some(found);
                post.send(News::Done);
            }
        });
        if started.is_ok() {
            coordinator
                .console
                .note(&format!("mesh: {what} once a member has room: {}", loss.cause));
            self.vacancies.push(Vacancy { node, ranks, loss: loss.clone(), searched });
        }
        started.is_ok()
    }

    pub(super) fn fill_vacancies(&mut self) {
        for vacancy in std::mem::take(&mut self.vacancies) {
            let searched = vacancy.searched.lock().expect("nobody panics").take();
            match searched {
                _ if self.coordinator.state == JobState::Stopping => {}
                None => self.vacancies.push(vacancy),
                Some(None) => self.fail(vacancy.loss),
                Some(Some(found)) => self.fill(&vacancy, found),
            }
        }
    }

    fn fill(&mut self, &Vacancy { node, ref ranks, .. }: &Vacancy, (agent, root): Found) {
        let restarts: Vec<_> = ranks.iter().map(|&rank| self.make_pending(node, rank)).collect();
        let deployment = self.deployment();
        (deployment.nodes[node], deployment.hosts[node]) = (NodeState::Reserved, agent.node());
        deployment.grants[node] =
            agent.reservation.as_ref().map(|it| it.grant.clone()).unwrap_or_default();
        let coordinator = &mut *self.coordinator;
        coordinator.console.note(&format!(
            "mesh: starting {} on {}",
            list_ranks(ranks.iter().copied()),
            agent.label
        ));
        coordinator.roots.extend(root.map(|root| (agent.member, root)));
        coordinator.agents[node] = agent;
        coordinator.prepare_launch(node);
        self.starting_with.insert(node, restarts.clone());
        if let Err(failure) = self.checkpoint_before_launch() {
            return self.fail(Ending { kind: Kind::LostNode, ..failure });
        }
        self.coordinator.launch(node, Some(restarts));
    }
}
