//! Keeps an agent on every member in the view, until one has the program's output, or until the
//! program runs and they can be left to it.
//!
//! The group itself survives losses and takes newcomers in, so there is little to coordinate: the
//! first agents start together, and later ones whenever they are ready.

pub(crate) mod change;
pub(crate) mod survey;

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use mesh_core::{MemberId, MemberSet};
use meshd_client::control::{Daemons, NO_RUNNERS, Status, frame};

use super::table::Table;
use super::{Brief, Failure, Lasting, Recipe, Report, Start, write_values};
use crate::cli::program::progress::{Progress, stuck_for};
use crate::cli::status::{NO_QUORUM, waiting_for};
use crate::cli::wrong_call;
use crate::helper;

const STATUS_PERIOD: Duration = Duration::from_millis(100);
/// A member that stays up while this many of its agents in a row end without a step is faulty.
const FRUITLESS_AGENTS: u32 = 3;
/// For no less than this, since a member's death shows in its agent before it does in the view.
const FRUITLESS_TIME: Duration = Duration::from_secs(3);
/// For the first step without a founder that has failed. The others wait for one that never entered.
const FIRST_STEP_TIMEOUT: Duration = Duration::from_secs(3);
/// For the cause from a member that dropped out just before the end.
const LAST_WORD_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Goal {
    Finish,
    Start,
}

pub(crate) struct Job {
    pub brief: Brief,
    pub recipe: Recipe,
    pub input: Table,
}

enum News {
    Status(Result<Status>),
    Leased(MemberId, u32),
    Ready(MemberId, UnixStream),
    Progress(MemberId, u64, Duration),
    Done(MemberId, Finish),
    Released(MemberId),
    Stopped,
    Failed(MemberId, Failure),
    Lost(MemberId, anyhow::Error),
}

struct Finish {
    steps: u64,
    output: Table,
    finishers: MemberSet,
    losses: Vec<String>,
}

struct Coordinator<'a> {
    daemons: &'a Daemons,
    job: Arc<Job>,
    goal: Goal,
    news: Sender<News>,
    progress: Progress,
    status: Status,
    /// Why the last request for it failed.
    no_status: Option<anyhow::Error>,
    /// Until a first agent holds its SMs we start no other, so two runs never hold some each.
    leases: BTreeMap<usize, u32>,
    /// The members with an agent, the streams of those that are loaded, and those past the start.
    staffed: MemberSet,
    ready: BTreeMap<MemberId, UnixStream>,
    running: MemberSet,
    /// Of those, the ones that have taken a step, and the ones that can do without this command.
    stepped: MemberSet,
    released: MemberSet,
    is_releasing: bool,
    /// How long each has been in its step.
    busy: BTreeMap<MemberId, Duration>,
    /// The members that cannot take part, for as long as they stay up.
    unable: MemberSet,
    start: Option<Start>,
    steps: u64,
    /// A founder's failure before the first step, and when that ends the run.
    false_start: Option<(anyhow::Error, Instant)>,
    /// For each member, since when and how many of its agents have ended without a step.
    fruitless: BTreeMap<MemberId, (Instant, u32)>,
}

/// Returns the output, if the goal is to finish.
pub(crate) fn run(daemons: &Daemons, goal: Goal, job: Job) -> Result<Option<Table>> {
    let (news, inbox) = mpsc::channel();
    let mut coordinator = Coordinator {
        daemons,
        status: daemons.working_status()?,
        progress: Progress::new(&job.brief.name),
        job: job.into(),
        goal,
        news: news.clone(),
        no_status: None,
        leases: BTreeMap::new(),
        staffed: MemberSet::EMPTY,
        running: MemberSet::EMPTY,
        unable: MemberSet::EMPTY,
        stepped: MemberSet::EMPTY,
        released: MemberSet::EMPTY,
        is_releasing: false,
        ready: BTreeMap::new(),
        busy: BTreeMap::new(),
        start: None,
        steps: 0,
        false_start: None,
        fruitless: BTreeMap::new(),
    };
    coordinator.staff();
    let daemons = daemons.clone();
    std::thread::spawn(move || {
        while news.send(News::Status(daemons.status())).is_ok() {
            std::thread::sleep(STATUS_PERIOD);
        }
    });
    loop {
        if let Some(first) = coordinator.take(inbox.recv()?)? {
            return Ok(Some(coordinator.finish(first, &inbox)));
        }
        if goal == Goal::Start && coordinator.release()? {
            return Ok(None);
        }
        coordinator.check_first_step()?;
        coordinator.start_the_ready();
        coordinator.show();
    }
}

impl Coordinator<'_> {
    fn take(&mut self, news: News) -> Result<Option<(MemberId, Finish)>> {
        match news {
            News::Status(Ok(status)) => self.follow(status)?,
            News::Status(Err(error)) if self.staffed.is_empty() => {
                return Err(error.context("the daemon was stopped or lost during the run"));
            }
            News::Status(Err(error)) => self.no_status = Some(error),
            News::Leased(member, sms) => {
                self.leases.insert(member.index(), sms);
                self.staff();
            }
            News::Ready(member, stream) => drop(self.ready.insert(member, stream)),
            News::Progress(member, steps, busy) => {
                self.steps = self.steps.max(steps);
                self.busy.insert(member, busy);
                if steps > 0 {
                    self.stepped.insert(member);
                    self.fruitless.remove(&member);
                }
            }
            News::Done(member, _) if self.goal == Goal::Start => self.stepped.insert(member),
            News::Done(member, finish) => return Ok(Some((member, finish))),
            News::Released(member) => self.released.insert(member),
            News::Stopped => bail!("{} was ended with `mesh program stop`", self.job.brief.name),
            News::Failed(member, failure) => self.go_on_without(member, &failure)?,
            News::Lost(member, cause) => {
                if self.running.contains(member) {
                    self.progress.say(&format!("lost the agent on member {member}"));
                }
                self.dismiss(member);
                let (since, count) = self.fruitless.entry(member).or_insert((Instant::now(), 0));
                *count += 1;
                ensure!(
                    *count < FRUITLESS_AGENTS || since.elapsed() < FRUITLESS_TIME,
                    "agents on member {member} keep ending ({cause:#}); see its log and its memory"
                );
            }
        }
        Ok(None)
    }

    fn go_on_without(&mut self, member: MemberId, failure: &Failure) -> Result<()> {
        let (name, others) =
            (&self.job.brief.name, self.status.runners().without(member) - self.unable);
        match failure {
            Failure::Refused(cause) => return Err(wrong_call(cause)),
            Failure::Unfit => ensure!(
                !others.is_empty(),
                "{name} is CUDA-only, and no member that is up has a GPU"
            ),
            _ if self.is_latecomer(member) => {}
            _ => {
                let error = anyhow!("{name} on member {member}: {failure}");
                if self.running.without(member).is_empty() {
                    return Err(error);
                }
                self.false_start.get_or_insert((error, Instant::now() + FIRST_STEP_TIMEOUT));
            }
        }
        self.progress.say(&format!("going on without member {member}: {failure}"));
        self.unable.insert(member);
        self.dismiss(member);
        self.staff();
        Ok(())
    }

    fn check_first_step(&mut self) -> Result<()> {
        match self.false_start.take().filter(|_| self.steps == 0 && self.stepped.is_empty()) {
            Some((error, deadline)) if deadline < Instant::now() => return Err(error),
            pending => self.false_start = pending,
        }
        Ok(())
    }

    /// The output can overtake the news of a crash, since the others go on at once.
    fn finish(&mut self, (first, finish): (MemberId, Finish), inbox: &Receiver<News>) -> Table {
        // The end of this command would cut short a member that has yet to fill its ports.
        let has_ports = !self.job.brief.ports.is_empty();
        let heard = if has_ports { MemberSet::EMPTY.with(first) } else { finish.finishers };
        let mut unheard = (self.running & self.status.runners()) - heard;
        self.tell_losses(first, &finish);
        let deadline = Instant::now() + LAST_WORD_TIMEOUT;
        while !unheard.is_empty()
            && let Ok(news) = inbox.recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            if let News::Failed(member, failure) = &news {
                self.progress.say(&format!("went on without member {member}: {failure}"));
            } else if let News::Done(member, finish) = &news {
                self.tell_losses(*member, finish);
            }
            if let News::Failed(member, _) | News::Lost(member, _) | News::Done(member, _) = news {
                unheard.take(member);
            }
        }
        self.progress.finish(finish.steps);
        finish.output
    }

    fn tell_losses(&self, member: MemberId, finish: &Finish) {
        for loss in &finish.losses {
            self.progress.say(&format!("on member {member}, {loss}"));
        }
    }

    /// Tells the agents to stay, once all have taken a step. Says whether all have agreed.
    fn release(&mut self) -> Result<bool> {
        if !self.is_releasing && !self.running.is_empty() && self.stepped.covers(self.running) {
            self.is_releasing = true;
            let lasting = Lasting { sms: self.leases.clone() };
            for member in self.running.iter() {
                let _ = frame::write(&self.ready[&member], &lasting);
            }
        }
        if !self.is_releasing || !self.released.covers(self.running) {
            return Ok(false);
        }
        ensure!(!self.running.is_empty(), "every member left as it started; start it again");
        self.progress.say("started; see `mesh program list`");
        Ok(true)
    }

    fn is_latecomer(&self, member: MemberId) -> bool {
        self.start.is_some_and(|start| !MemberSet::from_bits(start.members).contains(member))
    }

    fn follow(&mut self, status: Status) -> Result<()> {
        let (before, now) = (self.status.runners(), status.runners());
        for (members, what) in [(before - now, "left"), (now - before, "joined")] {
            members.iter().for_each(|id| self.progress.say(&format!("member {id} {what}")));
        }
        self.fruitless.retain(|&member, _| now.contains(member));
        self.unable = self.unable & now;
        ensure!(
            status.quorum || !self.daemons.is_doomed(),
            "too many members of the private fleet have died for a quorum; run it again"
        );
        ensure!(!status.quorum || !(now - self.unable).is_empty(), NO_RUNNERS);
        (self.status, self.no_status) = (status, None);
        self.staff();
        Ok(())
    }

    fn dismiss(&mut self, member: MemberId) {
        self.staffed.take(member);
        self.stepped.take(member);
        self.ready.remove(&member);
        self.busy.remove(&member);
        if self.running.take(member) && self.running.is_empty() {
            self.start = None;
        }
    }

    fn staff(&mut self) {
        let wanted = self.status.runners() - self.unable;
        let wanted =
            if !self.leases.is_empty() { wanted } else { wanted.lowest().into_iter().collect() };
        for member in (wanted - self.staffed).iter() {
            self.staffed.insert(member);
            let (daemons, job, news) = (self.daemons.clone(), self.job.clone(), self.news.clone());
            std::thread::spawn(move || {
                let last = attend(&daemons, member, &job, &news);
                let _ = news.send(last.unwrap_or_else(|cause| News::Lost(member, cause)));
            });
        }
    }

    fn start_the_ready(&mut self) {
        let ready: MemberSet = self.ready.keys().copied().collect();
        let members = self.status.runners() - self.unable;
        if self.start.is_none()
            && self.status.quorum
            && !members.is_empty()
            && ready.covers(members)
        {
            if std::mem::take(&mut self.steps) > 0 {
                self.progress.say("no copy of the state is left, so the run starts again");
            }
            let Table { rows, columns, .. } = self.job.input;
            let input =
                if rows == 0 { "running".into() } else { format!("{rows} rows of {columns}") };
            self.progress.say(&format!("{input} on members {members}"));
            self.start = Some(Start { members: members.bits(), view: self.status.view });
        }
        // The members bring in whoever comes after the release.
        let Some(start) = self.start.filter(|_| !self.is_releasing) else { return };
        for member in (ready - self.running).iter() {
            self.running.insert(member);
            // If the agent has gone, its thread says so.
            let _ = frame::write(&self.ready[&member], &start);
        }
    }

    fn show(&mut self) {
        let stage = self.start.map_or("loading".into(), |_| format!("step {}", self.steps));
        let stuck = |(member, &busy)| Some(format!("member {member} is {}", stuck_for(busy)?));
        let hitch = match &self.no_status {
            Some(error) => Some(error.to_string()),
            None if self.status.quorum => {
                self.busy.iter().find_map(stuck).or_else(|| waiting_for(&self.status))
            }
            None => Some(NO_QUORUM.into()),
        };
        self.progress.show(hitch.map_or(stage.clone(), |hitch| format!("{stage}; {hitch}")));
    }
}

/// Starts an agent and passes on its reports. Returns the last.
fn attend(daemons: &Daemons, member: MemberId, job: &Job, news: &Sender<News>) -> Result<News> {
    let stream = daemons.open(member)?;
    frame::write(&stream, &helper::Task::Program(job.brief.clone()))?;
    loop {
        let next = match frame::read(&stream)? {
            Ok(Report::Accepted { sms }) => {
                let _ = news.send(News::Leased(member, sms));
                job.recipe.write(&stream)?;
                write_values(&stream, &job.input)?;
                continue;
            }
            Ok(Report::Ready) => News::Ready(member, stream.try_clone()?),
            Ok(Report::Progress { steps, busy }) => News::Progress(member, steps, busy),
            Ok(Report::Done { steps, output, finishers, losses }) => {
                let (output, finishers) =
                    (output.read_table(&stream)?, MemberSet::from_bits(finishers));
                News::Done(member, Finish { steps, output, finishers, losses })
            }
            Ok(Report::Released) => return Ok(News::Released(member)),
            Ok(Report::Stopped) => return Ok(News::Stopped),
            Ok(Report::Failed(failure)) => return Ok(News::Failed(member, failure)),
            Err(cause) => return Ok(News::Failed(member, Failure::Fatal(cause))),
        };
        ensure!(news.send(next).is_ok(), "the run is over");
    }
}
