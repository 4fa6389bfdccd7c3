//! One attempt at a job, from the launch until nothing of it is left.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use mesh_core::job::{Attribute, Exit, JobState, NodeId, NodeState, Rank, RankState};
use mesh_core::{Capabilities, MemberId, MemberSet};
use nix::sys::signal::Signal;

use super::deployment::Deployment;
use super::ending::{Ending, Kind};
use super::exchange::{Exchange, Expired};
use super::files::Outcome;
use super::input::Input;
use super::restarts::Vacancy;
use super::search::InUse;
use super::{Coordinator, LAST_WAIT, console};
use crate::exec::Stream;
use crate::files::kept::Cutting;
use crate::jobs::agent::{ERR_NOT_FOUND, ERR_TIMEOUT};
use crate::jobs::list_ranks;
use crate::jobs::protocol::{Asker, Launch, Order, Report, Restart};
use crate::supervise::line::Loss;

/// How long the killing waits for every node to have frozen its ranks.
const FREEZE: Duration = Duration::from_millis(30);
/// After this, the user is told which ranks the others wait for.
const SLOW_INIT: Duration = Duration::from_secs(10);
const KILL: Order = Order::Stop { signal: Signal::SIGKILL as i32, within: Duration::ZERO };

pub(super) struct Attempt<'a> {
    pub coordinator: &'a mut Coordinator,
    exchange: Exchange,
    input: Input,
    /// By node, the ranks that have yet to start, with the next last.
    pub unstarted: Vec<Vec<Rank>>,
    pub vacancies: Vec<Vacancy>,
    pub in_use: InUse,
    /// When the first rank began PMI or PMIx, until all have.
    init_began: Option<Instant>,
    has_told_of_init: bool,
    pub ending: Option<Ending>,
    /// Ranks are frozen everywhere before any is killed, so none fails of another's killing and
    /// passes for the cause.
    unfrozen: Option<(MemberSet, Instant)>,
    abandon_at: Option<Instant>,
    /// By node that has taken a lost one's place, what it was launched with.
    pub starting_with: BTreeMap<usize, Vec<Restart>>,
    pub checkpoint_at: Instant,
    /// After an earlier coordinator: the nodes that have yet to answer, the members that have, and the
    /// failed ranks that it has refused a restart.
    pub unadopted: Option<BTreeSet<usize>>,
    pub adopted: MemberSet,
    pub refused: HashSet<Rank>,
    pub cuts_resumed: Option<Outcome<Option<Cutting>>>,
}

impl Coordinator {
    /// Before the checkpoint that names the node's agent.
    pub(super) fn prepare_launch(&mut self, node: usize) {
        let agent = &mut self.agents[node];
        if agent.status.has(Capabilities::ADOPTION) {
            self.spoolers.iter_mut().for_each(|all| _ = all.insert((&agent.status).into()));
            self.custody.iter().for_each(|_| agent.send(&Order::Linger, &[]));
        }
    }

    /// With `restarts` for an agent in the place of a lost one.
    pub(super) fn launch(&mut self, node: usize, restarts: Option<Vec<Restart>>) {
        let (deployment, agent) =
            (self.deployment.as_ref().expect("it is gathered"), &mut self.agents[node]);
        let launch = Launch {
            setup: agent.listed.as_ref().and_then(|host| host.setup.clone()),
            terminal_size: console::terminal_size(),
            root: self.roots.get(&agent.member).cloned(),
            replaces: restarts.map(|restarts| (node.to_le_bytes()[0], restarts)),
            spools: self.spoolers.is_some(),
            ..deployment.launch.clone()
        };
        agent.send(&Order::Launch(launch.into()), &self.spec.attributes.sent());
    }

    /// Gives nothing if all went well.
    pub(super) fn attempt(&mut self) -> Result<Option<Ending>> {
        let nodes = 0..self.agents.len();
        nodes.clone().for_each(|node| self.prepare_launch(node));
        let mut attempt = Attempt::new(self);
        if let Err(failure) = attempt.checkpoint_before_launch() {
            self.advance(JobState::Stopping);
            return Ok(Some(failure));
        }
        nodes.for_each(|node| attempt.coordinator.launch(node, None));
        attempt.run()
    }
}

impl<'a> Attempt<'a> {
    pub(super) fn new(coordinator: &'a mut Coordinator) -> Self {
        let job = &coordinator.deployment.as_ref().expect("it is gathered").namespace;
        let unstarted = job.nodes().iter().map(|node| {
            let mut ranks: Vec<_> = job.on(node.id).map(|it| it.name.rank).collect();
            ranks.reverse();
            ranks
        });
        Self {
            exchange: Exchange::default(),
            input: Input {
                readers: job.members_of([coordinator.spec.reader()]),
                busy: MemberSet::EMPTY,
            },
            unstarted: unstarted.collect(),
            vacancies: Vec::new(),
            in_use: InUse::new(coordinator.agents.iter().map(|agent| agent.member).collect()),
            init_began: None,
            has_told_of_init: false,
            ending: None,
            unfrozen: None,
            abandon_at: None,
            starting_with: BTreeMap::new(),
            checkpoint_at: Instant::now(),
            unadopted: None,
            adopted: MemberSet::EMPTY,
            refused: HashSet::new(),
            cuts_resumed: None,
            coordinator,
        }
    }

    pub(super) fn deployment(&mut self) -> &mut Deployment {
        self.coordinator.deployment.as_mut().expect("it is gathered")
    }

    pub(super) fn run(mut self) -> Result<Option<Ending>> {
        // Credit for output belongs to this attempt's agents.
        while !self.deployment().nodes.iter().all(|node| node.is_final())
            || self.coordinator.console.unwritten > 0
            || !self.vacancies.is_empty()
            || self.unadopted.is_some()
            || self.cuts_resumed.is_some()
        {
            let is_running = self.coordinator.state == JobState::Running;
            let input = self.input.file().filter(|_| is_running);
            self.coordinator.wait(self.due_at(), input)?;
            for node in 0..self.coordinator.agents.len() {
                self.hear(node);
            }
            if let Some((ending, signal)) = self.coordinator.interruption.take() {
                self.interrupt(ending, signal);
            }
            self.fill_vacancies();
            self.resume_cuts();
            if is_running {
                self.pass_input();
            }
            let now = Instant::now();
            self.keep_time(now);
            self.checkpoint_news(now);
            // Its output may take as long as its reader likes.
            if self.ending.is_none()
                && self.coordinator.deadline.is_some()
                && self.vacancies.is_empty()
                && self.deployment().ranks.iter().all(|it| it.state.is_final())
            {
                self.coordinator.deadline = None;
            }
            if self.abandon_at.is_some_and(|at| now >= at) {
                (0..self.coordinator.agents.len()).for_each(|node| _ = self.write_off(node));
                break;
            }
        }
        self.coordinator.advance(JobState::Stopping);
        Ok(self.ending)
    }

    fn due_at(&self) -> Option<Instant> {
        let init_timeout = self.coordinator.spec.init_timeout;
        let timeout =
            if self.has_told_of_init { init_timeout } else { init_timeout.min(SLOW_INIT) };
        let times = [
            self.init_began.map(|began| began + timeout),
            self.unfrozen.map(|(_, until)| until),
            self.abandon_at,
            self.exchange.due_at(),
            self.input.due_at(),
        ];
        times.into_iter().flatten().min()
    }

    fn hear(&mut self, node: usize) {
        while let Some(heard) = self.coordinator.agents[node].next() {
            match heard {
                Ok((report, bytes)) => self.take_report(node, report, bytes),
                Err(loss) => self.lose(node, &loss),
            }
        }
        let is_quiet = self.coordinator.agents[node].channel().is_some_and(|it| it.is_quiet());
        let state = &mut self.deployment().nodes[node];
        if *state != NodeState::Reserved {
            state.advance(if is_quiet { NodeState::Silent } else { NodeState::Running });
        }
    }

    /// Sets of nodes go by this, also after a node has moved.
    fn first_member(&mut self, node: usize) -> MemberId {
        self.deployment().namespace.nodes()[node].member
    }

    fn take_report(&mut self, node: usize, report: Report, bytes: Vec<u8>) {
        let member = self.first_member(node);
        match report {
            Report::Started { pids } => self.started(node, pids),
            Report::Output { rank, stream } => {
                if stream == Stream::Err {
                    self.deployment().error_tail[rank as usize].add(&bytes);
                }
                self.coordinator.console.output(node, Rank(rank), stream, bytes);
            }
            Report::InputTaken { wants_more } => self.input.taken(member, wants_more),
            Report::Connected(rank) => {
                self.deployment().ranks[rank as usize].state.advance(RankState::Connected);
                self.deployment().has_connected[rank as usize] = true;
                self.init_began.get_or_insert_with(Instant::now);
            }
            Report::Finalized(rank) => {
                _ = self.deployment().ranks[rank as usize].state.advance(RankState::Finalized)
            }
            Report::Ended { rank, exit, by_coordinator, lacked_memory } => {
                let host = &self.coordinator.agents[node].label;
                let failure = Ending::of_rank(rank as usize, host, exit, lacked_memory);
                self.ended(node, Rank(rank), exit, by_coordinator, failure)
            }
            Report::Fence { token, ranks, timeout, number } => {
                let job = &self.coordinator.deployment.as_ref().expect("it is gathered").namespace;
                if let Some((askers, data)) = self.exchange.arrive(
                    job,
                    Asker { node, token },
                    (ranks, number, timeout),
                    &bytes,
                ) {
                    askers.into_iter().for_each(|asker| self.answer(asker, 0, &data));
                }
            }
            Report::Fetch { token, rank, timeout } => {
                let asker = Asker { node, token };
                let Some(owner) = self.deployment().namespace.node_of(Rank(rank)).map(|it| it.id)
                else {
                    return self.answer(asker, ERR_NOT_FOUND, &[]);
                };
                self.exchange.fetch(asker, Rank(rank), timeout);
                self.coordinator.agents[owner.index()].send(&Order::Fetch { asker, rank }, &[]);
            }
            Report::Fetched { asker, status } if self.exchange.fetched(asker) => {
                self.answer(asker, status, &bytes)
            }
            Report::Frozen => {
                self.unfrozen.iter_mut().for_each(|(members, _)| _ = members.take(member))
            }
            Report::ErrorTail(rank) => self.deployment().error_tail[rank as usize].add(&bytes),
            Report::Missing(line) => self.coordinator.summary.missing_output = Some(line),
            Report::Adopted(account) => self.take_account(node, account),
            Report::Done => self.close(node, NodeState::Done, RankState::Killed),
            Report::Fetched { .. } | Report::Offer(_) | Report::Reserved(_) | Report::Failed(_) => {
            }
        }
    }

    fn answer(&mut self, Asker { node, token }: Asker, status: i32, data: &[u8]) {
        self.coordinator.agents[node].send(&Order::Answer { token, status }, data);
    }

    fn started(&mut self, node: usize, pids: Vec<i32>) {
        for pid in pids {
            let Some(rank) = self.unstarted[node].pop() else { break };
            self.deployment().pids[rank.index()] = Some(pid);
            self.deployment().ranks[rank.index()].state.advance(RankState::Running);
        }
        self.deployment().nodes[node].advance(NodeState::Running);
        self.note_if_running();
    }

    pub(super) fn note_if_running(&mut self) {
        if self.unstarted.iter().all(Vec::is_empty) {
            self.coordinator.advance(JobState::Running);
        }
    }

    fn ended(
        &mut self,
        node: usize,
        rank: Rank,
        exit: Exit,
        by_coordinator: bool,
        failure: Ending,
    ) {
        let standing = &mut self.deployment().ranks[rank.index()];
        let was_final = standing.state.is_final();
        standing.end(exit, by_coordinator);
        let has_failed = !was_final && standing.state == RankState::Failed;
        if !self.restart_rank(node, rank, exit, &failure) && has_failed {
            self.fail(failure);
        }
    }

    pub(super) fn close(&mut self, node: usize, state: NodeState, ranks_state: RankState) {
        if !self.deployment().nodes[node].is_final() {
            self.in_use.release(self.coordinator.agents[node].member);
        }
        let (member, deployment) = (self.first_member(node), self.deployment());
        deployment.nodes[node].advance(state);
        for process in deployment.namespace.on(NodeId(node.to_le_bytes()[0])) {
            deployment.ranks[process.name.rank.index()].state.advance(ranks_state);
        }
        self.input.taken(member, false);
        self.unfrozen.iter_mut().for_each(|(members, _)| _ = members.take(member));
        self.unstarted[node].clear();
    }

    /// Says whether the node had work left.
    fn write_off(&mut self, node: usize) -> bool {
        let had_work = !self.deployment().nodes[node].is_final();
        self.close(node, NodeState::Lost, RankState::Lost);
        had_work
    }

    pub(super) fn lose(&mut self, node: usize, loss: &Loss) {
        let was_starting = !self.unstarted[node].is_empty();
        if !self.write_off(node) {
            return;
        }
        let agent = &mut self.coordinator.agents[node];
        let label = agent.label.clone();
        self.coordinator
            .doubts
            .extend(agent.doubt.clone().map(|doubt| (agent.status.clone(), doubt)));
        let ranks =
            self.deployment().namespace.on(NodeId(node.to_le_bytes()[0])).map(|it| it.name.rank);
        let lost = format!("{label} with {}", list_ranks(ranks));
        let failure = match loss {
            Loss::Failed(cause) if was_starting => {
                Ending::new(Kind::Unstartable, 1, format!("on {label}, {cause}"))
            }
            Loss::Failed(cause) => Ending::new(Kind::Struck, 1, format!("on {label}, {cause}")),
            _ => Ending::of_loss(loss, &lost, self.coordinator.summary.member),
        };
        // Without our own daemon there is no way to the others.
        if matches!(loss, Loss::OwnDaemon { .. }) || !self.replace_node(node, &failure) {
            self.fail(failure);
            self.cut_without(node);
        }
        self.note_if_running();
    }

    /// If the job goes on without a node, so do its cuts.
    pub(super) fn cut_without(&mut self, node: usize) {
        let Coordinator { agents, cutting, state, .. } = &*self.coordinator;
        let member = agents[node].member;
        let has_other_node = agents.iter().any(|it| it.member == member && it.line.is_some());
        if let Some(cutting) =
            cutting.as_ref().filter(|_| *state != JobState::Stopping && !has_other_node)
        {
            cutting.forget(member);
        }
    }

    pub(super) fn fail(&mut self, failure: Ending) {
        let is_stopping = self.coordinator.state == JobState::Stopping;
        let goes_on = self.coordinator.spec.attributes.has(Attribute::KeepGoing)
            && failure.may_pass()
            && failure.kind != Kind::Aborted;
        if goes_on && !is_stopping {
            self.coordinator.console.note(&format!("mesh: {}; the others go on", failure.cause));
        } else if !is_stopping {
            self.coordinator.advance(JobState::Stopping);
            self.coordinator.tell_all(&Order::Freeze);
            let deployment = self.deployment();
            let busy = deployment
                .namespace
                .nodes()
                .iter()
                .filter(|it| !deployment.nodes[it.id.index()].is_final());
            self.unfrozen = Some((busy.map(|it| it.member).collect(), Instant::now() + FREEZE));
        }
        // What follows a stop that was asked for is no cause of it.
        let may_replace = !goes_on && self.abandon_at.is_none();
        if self.ending.as_ref().is_none_or(|first| may_replace && failure.kind < first.kind) {
            self.ending = Some(failure);
        }
    }

    pub(super) fn interrupt(&mut self, ending: Ending, signal: Signal) {
        let is_first = self.coordinator.state != JobState::Stopping;
        let is_gentle = is_first && signal != Signal::SIGKILL;
        let within = if is_gentle { self.coordinator.spec.kill_after } else { Duration::ZERO };
        self.coordinator.tell_all(&if is_gentle {
            Order::Stop { signal: signal as i32, within }
        } else {
            KILL
        });
        self.coordinator.advance(JobState::Stopping);
        self.abandon_at = Some(Instant::now() + within + LAST_WAIT);
        if is_first {
            self.ending = Some(ending);
        }
    }

    fn pass_input(&mut self) {
        // What an earlier attempt read is gone, and the rest alone would mislead.
        let next = if self.coordinator.summary.restarts > 0 {
            Some((std::mem::take(&mut self.input.readers), vec![]))
        } else {
            self.input.read().map(|(readers, piece)| {
                let note = |error| {
                    self.coordinator
                        .console
                        .note(&format!("mesh: standard input ends early: {error}"))
                };
                (readers, piece.map_err(note).unwrap_or_default())
            })
        };
        if let Some((readers, piece)) = next {
            let agents =
                self.coordinator.agents.iter_mut().filter(|it| readers.contains(it.member));
            agents.for_each(|agent| agent.send(&Order::Input, &piece));
        }
    }

    fn keep_time(&mut self, now: Instant) {
        if self.unfrozen.take_if(|(members, until)| members.is_empty() || now >= *until).is_some() {
            self.coordinator.tell_all(&KILL);
        }
        let deployment = self.coordinator.deployment.as_ref().expect("it is gathered");
        for Expired { askers, mut absent } in self.exchange.expire(&deployment.namespace, now) {
            // A node speaks only for all its ranks, but one that never connected is surely absent.
            let deployment = self.deployment();
            if absent.iter().any(|rank| !deployment.has_connected[rank.index()]) {
                absent.retain(|rank| !deployment.has_connected[rank.index()]);
            }
            let line =
                format!("mesh: a PMIx call timed out waiting for {}", deployment.locate(&absent));
            self.coordinator.console.note(&line);
            askers.into_iter().for_each(|asker| self.answer(asker, ERR_TIMEOUT, &[]));
        }
        if let Some(began) = self.init_began {
            self.watch_init(now - began);
        }
    }

    fn watch_init(&mut self, waited: Duration) {
        let (timeout, deployment) = (self.coordinator.spec.init_timeout, self.deployment());
        let late: Vec<_> = deployment.unconnected().collect();
        let gone = late.iter().find(|rank| deployment.ranks[rank.index()].state.is_final());
        let failure = if let Some(&rank) = gone {
            let cause = format!(
                "{} ended without calling MPI_Init, where the others wait",
                deployment.locate(&[rank])
            );
            Some(Ending { rank: Some(rank.index()), ..Ending::new(Kind::Aborted, 1, cause) })
        } else if waited >= timeout && !late.is_empty() {
            let (who, timeout) = (deployment.locate(&late), humantime::format_duration(timeout));
            let cause = format!(
                "{who} never called MPI_Init in {timeout}; see why, or raise --init-timeout"
            );
            Some(Ending::new(Kind::Aborted, 1, cause))
        } else {
            None
        };
        if waited >= SLOW_INIT && !self.has_told_of_init {
            self.has_told_of_init = true;
            let stragglers = self.deployment().stragglers();
            stragglers.iter().for_each(|it| self.coordinator.console.note(&format!("mesh: {it}")));
        }
        if late.is_empty() || failure.is_some() {
            self.init_began = None;
        }
        failure.into_iter().for_each(|failure| self.fail(failure));
    }
}
