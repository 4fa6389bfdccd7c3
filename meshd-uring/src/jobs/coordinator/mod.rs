//! Leads a job from `mesh run`: finds it members, sees each attempt through, and keeps its record.

mod adopting;
mod agent_handle;
mod attempt;
mod caller;
mod console;
pub(crate) mod custody;
mod deployment;
mod ending;
mod exchange;
mod files;
mod fit;
mod gather;
mod input;
mod records;
mod restarts;
mod search;
mod spec;
#[cfg(test)]
mod tests;
mod waiting;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use mesh_core::MemberId;
use mesh_core::job::{Attribute, Exit, JobState};
use meshd_base::remedy;
use meshd_base::user_text::{printable, timestamp};
use meshd_client::control::{Daemons, MemberStatus};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use super::ENDINGS;
use super::folder::{Folder, Sockets};
use super::protocol::{Order, output_cost};
use super::record::{Record, SUSPENDED, Spooler, Summary};
use super::steward::Turn;
use crate::exec::Stream;
use crate::files::kept::Cutting;
use crate::process::Stop;
use crate::supervise::channel::{self, readable};
use crate::supervise::inbox::Inbox;
use crate::supervise::line::Doubt;
use crate::supervise::views::Views;
pub(super) use agent_handle::AgentHandle;
pub(crate) use caller::Caller;
use console::Console;
use custody::Custody;
use deployment::Deployment;
use ending::{Ending, Kind, TIMED_OUT};
use files::{Files, SharedFiles};
pub(super) use fit::{Candidate, Fit};
use records::{Gaps, UPKEEP_PERIOD};
pub(crate) use spec::{Portable, Requirements, Spec};
use waiting::Place;

const PASSED_ON: [Signal; 2] = [Signal::SIGUSR1, Signal::SIGUSR2];
/// How long an interrupted coordinator waits for a silent member, or for a reader of its output.
const LAST_WAIT: Duration = Duration::from_secs(1);

/// Before the second restart in a row and later ones, doubling.
const PAUSES: std::ops::Range<Duration> = Duration::from_millis(250)..Duration::from_secs(30);
/// After an attempt this long, the next restart is at once again.
const SOUND_RUN: Duration = Duration::from_secs(60);

/// From the coordinator's other threads.
enum News {
    /// The view has changed.
    View,
    /// A search for room, or some work on the files, has ended.
    Done,
    /// When the newest cut was made.
    Cut(SystemTime),
    Warning(String),
    /// How much output could not be spooled.
    Missing(String),
    /// `None` once the line has hung up.
    Line(Option<Turn>),
    Verdict(crate::after::Verdict),
    /// A rank's output has its node, its stream and its length.
    Written {
        output: Option<(usize, Stream, usize)>,
        outcome: io::Result<()>,
    },
}

pub(crate) struct Coordinator {
    spec: Spec,
    daemons: Daemons,
    /// A dry run has none.
    folder: Option<Folder>,
    /// In the folder. A foreground job makes both with its first record, while its agents start.
    sockets: Option<Sockets>,
    /// Its first record is written.
    is_registered: bool,
    custody: Option<Custody>,
    place: Place,
    spoolers: Option<BTreeSet<Spooler>>,
    /// A `mesh run --detach` waits until this is closed.
    starter: Option<File>,
    signals: SignalFd,
    inbox: Inbox<News>,
    /// Once the job has had to wait for its members, and until it has them.
    views: Option<Views>,
    console: Console,
    gaps: Gaps,
    upkeep_at: Instant,
    summary: Summary,
    state: JobState,
    /// By node, once there is a `deployment`.
    agents: Vec<AgentHandle>,
    deployment: Option<Deployment>,
    /// The members on which the last attempt's ranks may still run.
    doubts: Vec<(MemberStatus, Doubt)>,
    files: Option<SharedFiles>,
    /// The trees of this attempt's members.
    roots: BTreeMap<MemberId, OsString>,
    /// During an attempt with kept directories.
    cutting: Option<Cutting>,
    has_run: bool,
    deadline: Option<Instant>,
    /// Not yet acted on. It ends the job for good, and gives the ranks this signal.
    interruption: Option<(Ending, Signal)>,
    is_interrupted: bool,
}

impl Coordinator {
    /// It takes this thread's signals, and there may be no other yet.
    pub(crate) fn new(
        spec: Spec,
        daemons: Daemons,
        folder: Option<Folder>,
        starter: Option<File>,
    ) -> Result<Self> {
        // The kernel leaves SIGKILL out.
        let caught = SigSet::from_iter(ENDINGS.into_iter().chain(PASSED_ON))
            | Signal::SIGTSTP
            | Signal::SIGWINCH;
        caught.thread_block()?;
        let inbox = Inbox::new()?;
        let summary = Summary { detached: starter.is_some(), ..spec.summary() };
        Ok(Self {
            sockets: folder
                .as_ref()
                .filter(|it| !it.is_attached())
                .map(Folder::listen)
                .transpose()?,
            folder,
            signals: SignalFd::with_flags(&caught, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?,
            console: Console::new(spec.attributes.has(Attribute::WholeLines), inbox.post()),
            deadline: spec.timeout().map(|timeout| Instant::now() + timeout),
            gaps: Gaps::default(),
            upkeep_at: Instant::now() + UPKEEP_PERIOD,
            state: JobState::default(),
            agents: Vec::new(),
            deployment: None,
            doubts: Vec::new(),
            views: None,
            files: Files::of(&spec, false, &daemons, inbox.post()),
            roots: BTreeMap::new(),
            cutting: None,
            has_run: false,
            interruption: None,
            is_interrupted: false,
            is_registered: false,
            custody: None,
            place: Place::new(),
            spoolers: None,
            spec,
            daemons,
            starter,
            inbox,
            summary,
        })
    }

    /// Where the ranks would go.
    pub(crate) fn rehearse(mut self) -> Result<Record> {
        self.gather().map_err(|ending| anyhow::anyhow!(ending.cause))?;
        Ok(self.record())
    }

    /// Returns how `mesh run` should end.
    pub(crate) fn run(mut self) -> Result<Exit> {
        let mut pause = Duration::ZERO;
        let mut next_pause = Duration::ZERO;
        let mut ending = loop {
            let inherited = self.custody.as_mut().and_then(|it| it.inherited.take());
            let gathered = if inherited.is_some() {
                Ok(())
            } else {
                self.rest(pause)
                    .and_then(|()| self.await_prerequisites())
                    .and_then(|()| self.gather())
            };
            let began = Instant::now();
            self.views = None;
            self.leave_line();
            let ending = match (gathered, inherited) {
                (Ok(()), Some((placed, record))) => self.adopt(placed, &record)?,
                (Ok(()), None) => self.attempt()?,
                (Err(ending), _) => {
                    self.agents.clear();
                    Some(ending)
                }
            };
            self.cutting = None;
            if let Some(refusal) = ending.as_ref().filter(|it| it.kind == Kind::Unstored) {
                self.advance(JobState::Waiting);
                self.agents.clear();
                self.tell_why(format!("waiting to store its start: {}", refusal.cause));
                pause = custody::RETRY_PERIOD;
                continue;
            }
            let may_restart = self.summary.restarts < self.spec.restarts() && !self.is_interrupted;
            let Some(failure) = ending.as_ref().filter(|it| may_restart && it.may_pass()) else {
                break ending;
            };
            self.summary.restarts += 1;
            let (id, count, most) = (self.spec.id, self.summary.restarts, self.spec.restarts());
            // A lost member is no sign that the next attempt will fail too.
            if failure.kind == Kind::LostNode || began.elapsed() >= SOUND_RUN {
                next_pause = Duration::ZERO;
            }
            pause = next_pause;
            next_pause = (2 * pause).clamp(PAUSES.start, PAUSES.end);
            let when = if pause.is_zero() {
                String::new()
            } else {
                format!(" in {}", humantime::format_duration(pause))
            };
            self.tell(failure, &format!("restarting job {id} ({count} of {most}){when}"));
            self.advance(JobState::Waiting);
            // Should it fail, so will the one before the next launch.
            let _ = self.checkpoint(None);
            self.agents.clear();
        };
        if self.custody.is_none() {
            self.agents.clear();
        }
        // It would cut short the writing of the cause.
        self.deadline = None;
        if let Err(error) = self.conclude_files() {
            let failure = Ending::new(Kind::Struck, 1, format!("--keep: {error:#}"));
            if ending.is_some() {
                self.console.note(&format!("mesh: {}", failure.cause));
            }
            ending.get_or_insert(failure);
        }
        let code = ending.as_ref().map_or(0, |ending| ending.code);
        // A script goes on after a command that merely exits on Ctrl-C.
        let by_ctrl_c = Ending::by_signal(Signal::SIGINT);
        let is_ctrl_c = ending
            .as_ref()
            .is_some_and(|it| (it.kind, it.code) == (by_ctrl_c.kind, by_ctrl_c.code));
        let is_lost =
            self.is_requeued() && ending.as_ref().is_some_and(|it| it.kind == Kind::LostNode);
        self.advance(ending.as_ref().map_or(JobState::Succeeded, Ending::state));
        (self.summary.exit_code, self.summary.ended) = (Some(code), Some(timestamp()));
        self.summary.cause = ending.as_ref().map(|it| it.cause.clone()).filter(|it| !it.is_empty());
        if let Some(ending) = ending.filter(|it| !it.cause.is_empty()) {
            self.tell(&ending, &format!("job {} ended", self.spec.id));
        }
        let mut give_up_at = self.is_interrupted.then(|| Instant::now() + LAST_WAIT);
        // Whoever reads that it has ended then finds all its output.
        while self.spoolers.is_some() && self.console.unwritten > 0 {
            self.inbox.wait().into_iter().for_each(|news| self.take_news(news));
        }
        self.store_end()?;
        // The fleet's directory may have gone with the fleet.
        if let (Err(error), Some(starter)) = (self.save(), &mut self.starter) {
            let cause =
                self.summary.cause.clone().unwrap_or(remedy::corrected(&format!("{error:#}")));
            let _ = writeln!(starter, "mesh: {}", printable(&cause));
        }
        while self.console.unwritten > 0 && give_up_at.is_none_or(|at| Instant::now() < at) {
            self.wait(give_up_at, None)?;
            give_up_at = self.interruption.take().map(|_| Instant::now()).or(give_up_at);
        }
        Ok(if is_lost {
            Exit::Signal(crate::exec::MEMBER_LOST as u8)
        } else if is_ctrl_c {
            Exit::Signal(code & 127)
        } else {
            Exit::Code(code)
        })
    }

    fn is_requeued(&self) -> bool {
        self.spec.caller.as_ref().is_some_and(|it| it.is_requeued)
    }

    fn rest(&mut self, pause: Duration) -> Result<(), Ending> {
        let until = Instant::now() + pause;
        while Instant::now() < until && self.interruption.is_none() {
            self.wait(Some(until), None)?;
        }
        self.interruption.take().map_or(Ok(()), |(ending, _)| Err(ending))
    }

    fn tell(&mut self, ending: &Ending, what: &str) {
        self.console.note(&format!("mesh: {what}: {}", ending.cause));
        let error_tail = self
            .deployment
            .as_ref()
            .zip(ending.rank)
            .map(|(deployment, rank)| deployment.error_tail[rank].lines());
        error_tail.iter().flatten().for_each(|line| self.console.note(&format!("  | {line}")));
    }

    /// A `mesh run --detach` that still waits prints it too.
    fn warn(&mut self, line: &str) {
        self.console.note(line);
        if let Some(starter) = &mut self.starter {
            let _ = writeln!(starter, "{}", printable(line));
        }
    }

    fn advance(&mut self, next: JobState) {
        self.state.advance(next);
        if next == JobState::Running {
            self.starter = None;
        }
    }

    fn tell_all(&mut self, order: &Order) {
        self.agents.iter_mut().for_each(|agent| agent.send(order, &[]));
    }

    fn flush(&mut self) {
        self.agents
            .iter_mut()
            .flat_map(AgentHandle::channel_mut)
            .for_each(|channel| channel.flush());
    }

    /// Sends what is due, waits for anything to happen, and deals with what needs no agent's word.
    fn wait(&mut self, until: Option<Instant>, input: Option<BorrowedFd<'_>>) -> Result<()> {
        self.flush();
        let channels = || self.agents.iter().flat_map(AgentHandle::channel);
        let mut files: Vec<_> = channels().map(|channel| channel.interest()).collect();
        files.extend([readable(&self.signals), readable(&self.inbox)]);
        files.extend(
            self.sockets
                .iter()
                .flat_map(|it| [readable(&it.visitors), readable(&it.signals)])
                .chain(input.iter().map(readable)),
        );
        let until = channels().filter_map(|it| it.due_at()).chain(until).chain(self.deadline);
        channel::wait(&mut files, Some(until.fold(self.upkeep_at, Ord::min)))?;

        let mut ready =
            files.iter().map(|file| !file.revents().is_empty()).collect::<Vec<_>>().into_iter();
        for channel in self.agents.iter_mut().flat_map(AgentHandle::channel_mut) {
            if ready.next() == Some(true) {
                channel.receive();
            }
        }
        let mut is_ready = || ready.next() == Some(true);
        if is_ready() {
            self.take_signals()?;
        }
        if is_ready() {
            self.inbox.take().into_iter().for_each(|news| self.take_news(news));
        }
        if is_ready() {
            self.show_visitor();
        }
        if is_ready() {
            self.take_sent_signal();
        }
        if Instant::now() >= self.upkeep_at {
            let _ = self.keep_up();
        }
        if self.deadline.take_if(|at| Instant::now() >= *at).is_some() {
            let timeout = humantime::format_duration(self.spec.timeout().unwrap_or_default());
            let waits =
                self.summary.cause.clone().or_else(|| self.deployment.as_ref()?.stragglers());
            let cause = format!(
                "its --timeout of {timeout} ran out{}",
                waits.map(|it| format!(", {it}")).unwrap_or_default()
            );
            self.interrupt(Ending::new(Kind::Overdue, TIMED_OUT, cause), Signal::SIGTERM);
        }
        Ok(())
    }

    fn interrupt(&mut self, ending: Ending, signal: Signal) {
        (self.interruption, self.is_interrupted) = (Some((ending, signal)), true);
    }

    fn take_signals(&mut self) -> Result<()> {
        while let Some(caught) = self.signals.read_signal()? {
            match Signal::try_from(caught.ssi_signo.cast_signed())? {
                Signal::SIGHUP if crate::process::ignores(Signal::SIGHUP) => {}
                Signal::SIGTSTP => self.suspend()?,
                Signal::SIGWINCH => self.resize(),
                signal => self.pass_on(signal),
            }
        }
        Ok(())
    }

    /// From `mesh kill --signal`, or with no signal's number from `mesh down`.
    fn take_sent_signal(&mut self) {
        let mut number = [0];
        if let Some(sockets) = &self.sockets
            && sockets.signals.recv(&mut number).is_ok()
        {
            match Signal::try_from(i32::from(number[0])) {
                Ok(signal) => self.pass_on(signal),
                Err(_) => {
                    self.interrupt(Ending::new(Kind::Halted, 1, Stop::Fleet), Signal::SIGKILL)
                }
            }
        }
    }

    fn pass_on(&mut self, signal: Signal) {
        if ENDINGS.contains(&signal) {
            self.interrupt(Ending::by_signal(signal), signal);
        } else if self.state == JobState::Running {
            self.tell_all(&Order::Signal(signal as i32));
        }
    }

    fn resize(&mut self) {
        let (rows, columns) = console::terminal_size();
        if self.state != JobState::Waiting && self.spec.attributes.has(Attribute::Terminal) {
            for agent in self.agents.iter_mut().filter(|agent| agent.offer.resizes) {
                agent.send(&Order::Resize(rows, columns), &[]);
            }
        }
    }

    /// Returns once we are continued.
    fn suspend(&mut self) -> Result<()> {
        self.tell_all(&Order::Suspend(true));
        self.flush();
        let mut record = self.record();
        record.summary.state = SUSPENDED.into();
        self.folder.iter().for_each(|folder| _ = folder.write(&record));
        nix::sys::signal::raise(Signal::SIGSTOP)?;
        let _ = self.save();
        self.tell_all(&Order::Suspend(false));
        self.agents
            .iter_mut()
            .flat_map(AgentHandle::channel_mut)
            .for_each(|channel| channel.excuse(false));
        Ok(())
    }

    fn take_news(&mut self, news: News) {
        match news {
            News::View | News::Done => {}
            News::Cut(at) => {
                self.summary.newest_cut = Some(humantime::format_rfc3339_millis(at).to_string())
            }
            News::Warning(line) => self.warn(&line),
            News::Missing(line) => self.summary.missing_output = Some(line),
            News::Verdict(verdict) => self.place.verdict = Some(verdict),
            News::Line(turn) => self.place.heard = Some(turn),
            News::Written { output, outcome } => {
                self.console.unwritten -= 1;
                let Some((node, stream, len)) = output else { return };
                if let Some(agent) = self.agents.get_mut(node) {
                    agent.credit(output_cost(len));
                }
                if self.summary.detached {
                    self.note_logged(stream, len, outcome);
                } else if let Some(error) = outcome.err().filter(|_| !self.is_interrupted) {
                    // As in `mesh run ... | head`: the reader has what it wanted.
                    let cause = match error.kind() {
                        io::ErrorKind::BrokenPipe => String::new(),
                        _ => format!("cannot write its output: {error}; send it elsewhere"),
                    };
                    self.interrupt(Ending::new(Kind::Interrupted, 1, cause), Signal::SIGKILL);
                }
            }
        }
    }
}
