//! Keeps an agent on every member in the view, until one has the program's output, or until the
//! program runs and they can be left to it. A thread listens to each agent, and [`Run`] decides.

pub(crate) mod change;
mod output;
mod run;
pub(crate) mod survey;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mesh_core::{MemberId, MemberSet};
use meshd_client::control::call::{Call, CallError, Cause};
use meshd_client::control::{Daemons, Status, frame};

use super::backend::field::FieldOutput;
use super::input::Input;
use super::output::Output;
use super::protocol::{Brief, Failure, Report};
use super::recipe::Recipe;
use super::table::Table;
use crate::supervise::views::Views;
use run::{Action, Event, Run, View};

/// How soon a lost agent is replaced.
const RETRY_PERIOD: Duration = Duration::from_millis(100);
/// For the cause from a member that dropped out just before the end.
const LAST_REPORT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Goal {
    Finish,
    Start,
}

/// All that an agent is sent.
pub(crate) struct Launch {
    pub brief: Brief,
    pub recipe: Recipe,
    pub input: Input,
}

/// Shows a run to the user.
pub(crate) trait Observer {
    fn say(&self, line: &str);
    /// Whole lines that the program has printed.
    fn relay(&self, member: MemberId, lines: &str);
    /// It has no steps while the program is loading. `busy` is how long each has been in its step.
    fn show(
        &mut self,
        steps: Option<u64>,
        busy: &BTreeMap<MemberId, Duration>,
        status: &Result<Status>,
    );
    fn finish(&self, steps: u64);
}

enum News {
    View,
    Agent(MemberId, Event),
    /// With the stream on which it takes its start.
    Ready(MemberId, UnixStream),
    Done(MemberId, Finish),
    /// Its thread waits until the sender is dropped, so a slow reader holds the program up.
    Printed(MemberId, String, Sender<()>),
}

struct Finish {
    steps: u64,
    output: Table,
    field: Option<FieldOutput>,
    finishers: MemberSet,
    losses: Vec<String>,
}

struct Coordinator<'a, O> {
    daemons: &'a Daemons,
    launch: Arc<Launch>,
    observer: &'a mut O,
    run: Run,
    status: Result<Status>,
    sender: Sender<News>,
    streams: BTreeMap<MemberId, UnixStream>,
}

/// Returns the output, if the goal is to finish.
pub(crate) fn run(
    daemons: &Daemons,
    goal: Goal,
    launch: Launch,
    observer: &mut impl Observer,
) -> Result<Option<Output>> {
    let (sender, inbox) = mpsc::channel();
    let status = daemons.working_status()?;
    let mut this = Coordinator {
        daemons,
        run: Run::new(
            &launch.brief.name,
            launch.brief.input,
            goal,
            view_of(&status, &launch.brief),
        ),
        launch: launch.into(),
        observer,
        status: Ok(status),
        sender,
        streams: BTreeMap::new(),
    };
    this.act();
    let waker = this.sender.clone();
    let views = Views::subscribe(daemons, move || _ = waker.send(News::View))?;
    let mut retry_at = Instant::now() + RETRY_PERIOD;
    loop {
        let left = retry_at.saturating_duration_since(Instant::now());
        let news = if left.is_zero() { None } else { inbox.recv_timeout(left).ok() };
        let now = Instant::now();
        let handled = match news.unwrap_or(News::View) {
            News::View => {
                retry_at = now + RETRY_PERIOD;
                this.follow(views.latest())
            }
            News::Agent(member, event) => this.run.handle(now, member, event),
            News::Ready(member, stream) => {
                this.streams.insert(member, stream);
                this.run.handle(now, member, Event::Ready)
            }
            News::Printed(member, lines, _unshown) => {
                this.observer.relay(member, &lines);
                Ok(())
            }
            News::Done(member, _) if goal == Goal::Start => {
                this.run.handle(now, member, Event::Done)
            }
            News::Done(member, finish) => return this.finish(member, finish, &inbox).map(Some),
        };
        let is_released = handled.and_then(|()| this.run.advance(now));
        // Also before an error, which what it has to say may explain.
        this.act();
        if is_released? {
            return Ok(None);
        }
        this.observer.show(this.run.steps(), &this.run.busy, &this.status);
    }
}

fn view_of(status: &Status, brief: &Brief) -> View {
    View { number: status.view, has_quorum: status.quorum, runners: brief.takers(status) }
}

impl<O: Observer> Coordinator<'_, O> {
    fn follow(&mut self, status: Result<Status>) -> Result<()> {
        match status {
            Ok(ref status) => {
                self.run.handle_view(view_of(status, &self.launch.brief))?;
                ensure!(
                    status.quorum || !self.daemons.is_doomed(),
                    "too many members of the private fleet have died for a quorum; run it again"
                );
            }
            Err(error) if self.run.with_agent.is_empty() => {
                return Err(error.context("the daemon was stopped or lost during the run"));
            }
            Err(_) => {}
        }
        self.status = status;
        Ok(())
    }

    /// If an agent has gone, a write to it fails, and its thread says so.
    fn act(&mut self) {
        for action in std::mem::take(&mut self.run.actions) {
            match action {
                Action::StartAgent(member) => self.start_agent(member),
                Action::Start(member, start) => self.send(member, &start),
                Action::Release(member, lasting) => self.send(member, &lasting),
                Action::Dismiss(member) => _ = self.streams.remove(&member),
                Action::Say(line) => self.observer.say(&line),
            }
        }
    }

    fn send(&self, member: MemberId, message: &impl serde::Serialize) {
        let _ = frame::write(&self.streams[&member], message);
    }

    fn start_agent(&self, member: MemberId) {
        let (daemons, launch) = (self.daemons.clone(), self.launch.clone());
        let sender = self.sender.clone();
        let started = meshd_base::threads::spawn(move || {
            let last = match daemons.open(member) {
                Ok(agent) => listen(&agent, member, &launch, &sender).unwrap_or_else(end_of_agent),
                Err(error) => Event::Lost(error),
            };
            let _ = sender.send(News::Agent(member, last));
        });
        if let Err(error) = started {
            let _ = self.sender.send(News::Agent(member, Event::Failed(error.into())));
        }
    }

    /// The output can overtake the news of a crash, since the others go on at once.
    fn finish(&self, first: MemberId, finish: Finish, inbox: &Receiver<News>) -> Result<Output> {
        // The end of this command would cut short a member that has yet to fill its ports, to print or to record.
        let needs_all = !self.launch.brief.ports.is_empty()
            || self.launch.brief.options.record.is_some()
            || !self.launch.recipe.package().is_built_in();
        let heard = if needs_all { MemberSet::EMPTY.with(first) } else { finish.finishers };
        let mut unheard = self.run.running_in_view() - heard;
        self.tell_losses(first, &finish);
        let mut deadline = Instant::now() + LAST_REPORT_TIMEOUT;
        while !unheard.is_empty()
            && let Ok(news) = inbox.recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            let member = match news {
                News::Agent(member, Event::Failed(failure)) => {
                    self.observer.say(&format!("went on without member {member}: {failure}"));
                    member
                }
                News::Agent(member, Event::Lost(_)) => member,
                News::Done(member, finish) => {
                    self.tell_losses(member, &finish);
                    member
                }
                News::Printed(member, lines, _unshown) => {
                    self.observer.relay(member, &lines);
                    deadline = Instant::now() + LAST_REPORT_TIMEOUT;
                    continue;
                }
                _ => continue,
            };
            unheard.take(member);
        }
        let output =
            Output::new(finish.output, finish.field, self.daemons, &self.launch.brief.group)?;
        self.observer.finish(finish.steps);
        Ok(output)
    }

    fn tell_losses(&self, member: MemberId, finish: &Finish) {
        for loss in &finish.losses {
            self.observer.say(&format!("on member {member}, {loss}"));
        }
    }
}

/// An agent that has refused would do so again. One that is lost is replaced.
fn end_of_agent(error: anyhow::Error) -> Event {
    match error.downcast_ref::<CallError>() {
        Some(CallError { cause: Cause::Refused(_), text }) => {
            Event::Failed(Failure::Fatal(text.clone()))
        }
        _ => Event::Lost(error),
    }
}

/// Makes a helper an agent, and passes on its reports. Returns the last.
fn listen(
    stream: &UnixStream,
    member: MemberId,
    launch: &Launch,
    to: &Sender<News>,
) -> Result<Event> {
    launch.brief.send(stream).map_err(|error| Brief::why_unsent(error, stream))?;
    loop {
        let news = match Brief::read_reply(stream)? {
            Report::Accepted { sms } => {
                let _ = to.send(News::Agent(member, Event::Leased(sms)));
                let sent = launch.recipe.write(stream).and_then(|()| launch.input.write(stream));
                sent.map_err(|error| Brief::why_unsent(error, stream))?;
                continue;
            }
            Report::Printed(lines) => {
                let (unshown, shown) = mpsc::channel();
                let _ = to.send(News::Printed(member, lines, unshown));
                let _ = shown.recv();
                continue;
            }
            Report::Ready => News::Ready(member, stream.try_clone()?),
            Report::Progress { steps, busy } => {
                News::Agent(member, Event::Progress { steps, busy })
            }
            Report::Done { steps, output, finishers, losses, field } => {
                let output = output.read_table(stream)?;
                let finishers = MemberSet::from_bits(finishers);
                News::Done(member, Finish { steps, output, field, finishers, losses })
            }
            Report::Released => return Ok(Event::Released),
            Report::Stopped => return Ok(Event::Stopped),
            Report::Failed(failure) => return Ok(Event::Failed(failure)),
        };
        ensure!(to.send(news).is_ok(), "the run is over");
    }
}
