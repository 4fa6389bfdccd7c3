//! The decisions in one run of a program. It does no I/O, and time is an argument.
//!
//! The group itself survives losses and takes newcomers in, so there is little to decide: the first
//! agents start together, and later ones whenever they are ready.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use mesh_core::{MemberId, MemberSet};
use meshd_client::control::NO_RUNNERS;

use super::Goal;
use crate::programs::protocol::{Failure, Lasting, Shape, Start};

/// A member that stays up while this many of its agents in a row end without a step is faulty.
const FRUITLESS_AGENTS: u32 = 3;
/// For no less than this, since a member's death shows in its agent before it does in the view.
const FRUITLESS_TIME: Duration = Duration::from_secs(3);
/// For the first step without a founder that has failed. The others wait for one that never entered.
const FIRST_STEP_TIMEOUT: Duration = Duration::from_secs(3);

/// What a run needs to know of the fleet's view.
#[derive(Clone, Copy)]
pub(super) struct View {
    pub number: u64,
    pub has_quorum: bool,
    /// Its members that run programs.
    pub runners: MemberSet,
}

/// What becomes of an agent.
pub(super) enum Event {
    /// It holds this many SMs.
    Leased(u32),
    Ready,
    Progress {
        steps: u64,
        busy: Duration,
    },
    Done,
    Released,
    Stopped,
    Failed(Failure),
    Lost(anyhow::Error),
}

#[derive(Debug, PartialEq)]
pub(super) enum Action {
    StartAgent(MemberId),
    Start(MemberId, Start),
    Release(MemberId, Lasting),
    /// Hang up on its agent.
    Dismiss(MemberId),
    Say(String),
}

pub(super) struct Run {
    name: String,
    input: Shape,
    goal: Goal,
    view: View,
    pub actions: Vec<Action>,
    /// Until a first agent holds its SMs we start no other, so two runs never hold some each.
    leases: BTreeMap<usize, u32>,
    /// The members with an agent, those that have loaded the program, and those past the start.
    pub with_agent: MemberSet,
    ready: MemberSet,
    running: MemberSet,
    /// Of those, the ones that have taken a step, and the ones that can do without this command.
    stepped: MemberSet,
    released: MemberSet,
    is_releasing: bool,
    /// How long each has been in its step.
    pub busy: BTreeMap<MemberId, Duration>,
    /// The members that cannot take part, for as long as they stay up.
    unable: MemberSet,
    start: Option<Start>,
    steps: u64,
    /// A founder's failure before the first step, and when that ends the run.
    false_start: Option<(anyhow::Error, Instant)>,
    /// For each member, since when and how many of its agents have ended without a step.
    fruitless: BTreeMap<MemberId, (Instant, u32)>,
}

impl Run {
    pub(super) fn new(name: &str, input: Shape, goal: Goal, view: View) -> Self {
        let mut run = Self {
            name: name.into(),
            input,
            goal,
            view,
            actions: Vec::new(),
            leases: BTreeMap::new(),
            with_agent: MemberSet::EMPTY,
            ready: MemberSet::EMPTY,
            running: MemberSet::EMPTY,
            stepped: MemberSet::EMPTY,
            released: MemberSet::EMPTY,
            is_releasing: false,
            busy: BTreeMap::new(),
            unable: MemberSet::EMPTY,
            start: None,
            steps: 0,
            false_start: None,
            fruitless: BTreeMap::new(),
        };
        run.start_agents();
        run
    }

    /// `None` while the program is loading.
    pub(super) fn steps(&self) -> Option<u64> {
        self.start.map(|_| self.steps)
    }

    pub(super) fn running_in_view(&self) -> MemberSet {
        self.running & self.view.runners
    }

    /// The view need not be new. A lost agent is replaced only here, which paces the attempts.
    pub(super) fn handle_view(&mut self, view: View) -> Result<()> {
        let (before, now) = (self.view.runners, view.runners);
        for (members, what) in [(before - now, "left"), (now - before, "joined")] {
            members.iter().for_each(|id| self.say(format!("member {id} {what}")));
        }
        self.view = view;
        self.fruitless.retain(|&member, _| now.contains(member));
        self.unable = self.unable & now;
        ensure!(!view.has_quorum || !self.able().is_empty(), NO_RUNNERS);
        self.start_agents();
        Ok(())
    }

    pub(super) fn handle(&mut self, now: Instant, member: MemberId, event: Event) -> Result<()> {
        match event {
            Event::Leased(sms) => {
                self.leases.insert(member.index(), sms);
                self.start_agents();
            }
            Event::Ready => self.ready.insert(member),
            Event::Progress { steps, busy } => {
                self.steps = self.steps.max(steps);
                self.busy.insert(member, busy);
                if steps > 0 {
                    self.stepped.insert(member);
                    self.fruitless.remove(&member);
                }
            }
            Event::Done => self.stepped.insert(member),
            Event::Released => self.released.insert(member),
            Event::Stopped => bail!("{} was ended with `mesh program stop`", self.name),
            Event::Failed(failure) => self.go_on_without(now, member, failure)?,
            Event::Lost(cause) => {
                if self.running.contains(member) {
                    self.say(format!("lost the program on member {member}"));
                }
                self.dismiss(member);
                let (since, count) = self.fruitless.entry(member).or_insert((now, 0));
                *count += 1;
                ensure!(
                    *count < FRUITLESS_AGENTS || now - *since < FRUITLESS_TIME,
                    "{} keeps ending on member {member} ({cause:#}); see its log and its memory",
                    self.name
                );
            }
        }
        Ok(())
    }

    /// After any of those. Says whether the program has been left to the members.
    pub(super) fn advance(&mut self, now: Instant) -> Result<bool> {
        if self.goal == Goal::Start && self.release()? {
            return Ok(true);
        }
        match self.false_start.take().filter(|_| self.steps == 0 && self.stepped.is_empty()) {
            Some((error, deadline)) if deadline < now => return Err(error),
            pending => self.false_start = pending,
        }
        self.start_the_ready();
        Ok(false)
    }

    fn say(&mut self, line: String) {
        self.actions.push(Action::Say(line));
    }

    fn able(&self) -> MemberSet {
        self.view.runners - self.unable
    }

    fn go_on_without(&mut self, now: Instant, member: MemberId, failure: Failure) -> Result<()> {
        let name = &self.name;
        let is_latecomer =
            self.start.is_some_and(|start| !MemberSet::from_bits(start.members).contains(member));
        match failure {
            Failure::Refused(_) => bail!(failure),
            Failure::Diverged(_) => bail!("{name}: {failure}"),
            Failure::Unfit => ensure!(
                !self.able().without(member).is_empty(),
                "{name} is CUDA-only, and no member that is up has a GPU"
            ),
            _ if is_latecomer => {}
            _ => {
                let error = anyhow!("{name} on member {member}: {failure}");
                if self.running.without(member).is_empty() {
                    return Err(error);
                }
                self.false_start.get_or_insert((error, now + FIRST_STEP_TIMEOUT));
            }
        }
        self.say(format!("going on without member {member}: {failure}"));
        self.unable.insert(member);
        self.dismiss(member);
        self.start_agents();
        Ok(())
    }

    /// Tells the agents to stay, once all have taken a step. Says whether all have agreed.
    fn release(&mut self) -> Result<bool> {
        if !self.is_releasing && !self.running.is_empty() && self.stepped.covers(self.running) {
            self.is_releasing = true;
            for member in self.running.iter() {
                self.actions.push(Action::Release(member, Lasting { sms: self.leases.clone() }));
            }
        }
        if !self.is_releasing || !self.released.covers(self.running) {
            return Ok(false);
        }
        ensure!(!self.running.is_empty(), "every member left as it started; start it again");
        self.say("started; see `mesh program list`".into());
        Ok(true)
    }

    fn dismiss(&mut self, member: MemberId) {
        self.actions.push(Action::Dismiss(member));
        self.with_agent.take(member);
        self.ready.take(member);
        self.stepped.take(member);
        self.busy.remove(&member);
        if self.running.take(member) && self.running.is_empty() {
            self.start = None;
        }
    }

    fn start_agents(&mut self) {
        let mut wanted = self.able();
        if self.leases.is_empty() {
            wanted = wanted.lowest().into_iter().collect();
        }
        for member in (wanted - self.with_agent).iter() {
            self.with_agent.insert(member);
            self.actions.push(Action::StartAgent(member));
        }
    }

    fn start_the_ready(&mut self) {
        let members = self.able();
        let are_all_ready = !members.is_empty() && self.ready.covers(members);
        if self.start.is_none() && self.view.has_quorum && are_all_ready {
            if std::mem::take(&mut self.steps) > 0 {
                self.say("no copy of the state is left, so the run starts again".into());
            }
            let Shape { rows, columns } = self.input;
            let input =
                if rows == 0 { "running".into() } else { format!("{rows} rows of {columns}") };
            self.say(format!("{input} on members {members}"));
            self.start = Some(Start { members: members.bits(), view: self.view.number });
        }
        // The members bring in whoever comes after the release.
        let Some(start) = self.start.filter(|_| !self.is_releasing) else { return };
        for member in (self.ready - self.running).iter() {
            self.running.insert(member);
            self.actions.push(Action::Start(member, start));
        }
    }
}
