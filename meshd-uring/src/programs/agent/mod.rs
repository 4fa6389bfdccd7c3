//! A program's agent: what its threads share, and its life from the brief to the end.

pub(super) mod crash;
mod fallback;
mod log;
mod output;
mod ports;
mod recorder;
mod recruit;
mod runner_handle;
pub(super) mod source_line;
mod visits;
mod watch;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mesh_core::MemberId;
use meshd_client::control::protocol::{Lease, NoteFailure, Retire};
use meshd_client::control::{Daemon, frame};
use rustix::fs::{MemfdFlags, memfd_create};

use super::arrays::Layout;
use super::backend::field::{Piece, Snapshot};
use super::backend::{Outcome, Placement};
use super::protocol::{Brief, Failure, Lasting, Report, Shape, Start, write_values};
use super::recipe::Recipe;
use super::requests::{Phase, registered_name};
use super::runner::{Planned, RunnerBrief};
use crate::process;
use crate::supervise::retry_briefly;
use fallback::Fallback;
use log::Log;
use meshd_base::user_text::note;
use meshd_client::control::call::Call;
use ports::HeldPort;
use recorder::Recorder;
use runner_handle::RunnerHandle;
use watch::{Meter, RunEnd};

/// How often a member that joins a lasting program asks again for SMs that are taken.
const LEASE_RETRY: Duration = Duration::from_millis(500);
/// How long ports stay open after a change has failed, for the old edition to come back.
const FALLBACK_TIMEOUT: Duration = Duration::from_secs(5);

struct Agent {
    pub daemon: Daemon,
    pub me: MemberId,
    pub brief: Brief,
    /// The arrays and the table, in memory that runners map.
    pub input: OwnedFd,
    ports: Vec<HeldPort>,
    state: Mutex<State>,
    news: Condvar,
    /// The command that the program ends with, if there still is one.
    command: Arc<Mutex<Option<UnixStream>>>,
    log: Arc<Log>,
    recorder: Option<Recorder>,
}

struct State {
    pub phase: Phase,
    pub recipe: Recipe,
    /// What a change in hand would make of it, and how loading that went.
    pub staged: Option<Recipe>,
    pub loaded: Option<(u64, Result<Planned, Failure>)>,
    pub is_changing: bool,
    pub fallback: Option<Fallback>,
    /// The state that the next runner is to resume from.
    pub saved: Option<OwnedFd>,
    /// The steps at the last change. The pieces of that step stay, to go back to.
    pub steps_at_change: Option<u64>,
    pub placement: Option<Placement>,
    /// While the program runs: where its orders go, one writer at a time.
    pub runner: Option<Arc<Mutex<UnixStream>>>,
    /// The size of the state in force.
    pub state_len: usize,
    pub meter: Meter,
    /// The number of the latest ballot or output that was asked for.
    pub wishes: u32,
    /// The latest stable output, and the wish that it answers.
    pub output: Option<(u32, Arc<Outcome>)>,
    /// The state behind it, if that was wanted too.
    pub output_state: Option<OwnedFd>,
    /// The field and the halo in force, which no change may alter, and the pieces of it that are here.
    pub field: Option<(Layout, usize)>,
    pub pieces: BTreeMap<Piece, Arc<OwnedFd>>,
    pub lasting: Option<Lasting>,
    /// What each member that stays out said to our last invitation.
    pub refusals: BTreeMap<MemberId, String>,
    /// A thread listens to the command, and ends the process with it.
    is_started: bool,
}

pub(crate) fn serve(daemon: &Daemon, stream: &UnixStream, brief: Brief) -> Result<()> {
    let me = MemberId::new(daemon.status()?.id).context("no such id")?;
    let visitors = retry_briefly(|| daemon.serve(&registered_name(&brief.group)))?;
    // A founder that cannot have its SMs says so before the input is sent.
    let lease = || retry_briefly(|| Ok(daemon.hold(&Lease { sms: brief.sms })?));
    let lease = brief.lasting.is_none().then(lease).transpose()?;
    let ports = brief.ports.iter().map(|spec| HeldPort::create(daemon, spec));
    let ports = ports.collect::<Result<_>>()?;
    let sms = lease.as_ref().map_or(0, |(placement, _)| placement.sms.len());
    Brief::reply(stream, &Report::Accepted { sms: sms.try_into()? })?;

    let state = State {
        phase: Phase::Starting,
        recipe: Recipe::read(stream)?,
        staged: None,
        loaded: None,
        is_changing: false,
        fallback: None,
        saved: None,
        steps_at_change: None,
        placement: None,
        runner: None,
        state_len: 0,
        meter: Meter::default(),
        wishes: 0,
        output: None,
        output_state: None,
        field: None,
        pieces: BTreeMap::new(),
        lasting: brief.lasting.clone(),
        refusals: BTreeMap::new(),
        is_started: false,
    };
    let command =
        Arc::new(Mutex::new(brief.lasting.is_none().then(|| stream.try_clone()).transpose()?));
    let reader = brief.shows_log.then(|| command.clone());
    let log = Log::new(move |lines| {
        if let Some(reader) = &reader
            && let Some(command) = &*reader.lock().expect("nobody panics")
        {
            let _ = Brief::reply(command, &Report::Printed(lines.into()));
        }
    });
    let recording = brief.options.record.as_ref().filter(|(member, _)| *member == me.index());
    let recorder = recording.and_then(|(_, path)| {
        let gone = |error| log.add(&format!("mesh: it goes on with no recording: {error:#}\n"));
        Recorder::open(path, &brief.group).map_err(gone).ok()
    });
    let agent = Arc::new(Agent {
        daemon: daemon.clone(),
        me,
        input: store_input(stream, &brief).context("cannot hold the input")?,
        ports,
        state: state.into(),
        news: Condvar::new(),
        command,
        log,
        recorder,
        brief,
    });
    agent.spawn(move |agent| {
        for visitor in visitors {
            let _ = agent.spawn(move |agent| agent.receive(&visitor));
        }
    })?;
    agent.spawn(|agent| agent.recruit())?;
    if agent.recorder.is_some() {
        agent.spawn(|agent| agent.keep_recording())?;
    }
    agent.live(lease, stream)
}

fn store_input(from: &UnixStream, brief: &Brief) -> Result<OwnedFd> {
    let mut file = File::from(memfd_create("mesh-input", MemfdFlags::CLOEXEC)?);
    let bytes = (brief.options.array_bytes + brief.input.values()? * size_of::<f64>()) as u64;
    let mut from = io::BufReader::with_capacity(1 << 20, from.take(bytes));
    ensure!(io::copy(&mut from, &mut file)? == bytes, "the input was cut short");
    Ok(file.into())
}

impl State {
    /// The field as it was at the last change, if a piece of it is here.
    fn field_at_change(&self) -> Option<Snapshot> {
        self.pieces
            .keys()
            .map(|piece| piece.snapshot)
            .rfind(|it| Some(it.steps) == self.steps_at_change)
    }
}

impl Agent {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nobody panics")
    }

    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state());
        self.news.notify_all();
        result
    }

    /// Waits until `find` finds something, for `timeout` at most.
    fn wait_for<T>(
        &self,
        timeout: Duration,
        mut find: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let mut found = None;
        let _ = self.news.wait_timeout_while(self.state(), timeout, |state| {
            found = find(state);
            found.is_none()
        });
        found
    }

    fn spawn(self: &Arc<Self>, work: impl FnOnce(&Arc<Self>) + Send + 'static) -> Result<()> {
        let agent = self.clone();
        meshd_base::threads::spawn(move || work(&agent)).map(drop)
    }

    /// If the command has gone, the thread that listens to it ends the process.
    fn tell_command(&self, report: &Report, outcome: Option<&Outcome>) {
        if let Some(command) = &*self.command.lock().expect("nobody panics") {
            let _ = Brief::reply(command, report);
            let _ = outcome.map(|outcome| write_values(command, &outcome.output));
        }
    }

    fn start_runner(&self, placement: Placement, is_trial: bool) -> Result<RunnerHandle> {
        let (dir, ports) = (self.daemon.dir.clone(), self.brief.ports.clone());
        let Brief { input, step_limit, .. } = self.brief;
        let options = self.brief.options.clone();
        let brief = RunnerBrief {
            dir,
            input,
            ports,
            placement,
            is_trial,
            step_limit,
            options,
            group: self.brief.group.clone(),
            records: self.recorder.is_some(),
        };
        let files = self.ports.iter().map(|port| &port.file);
        RunnerHandle::start(&brief, self.me, &self.input, files, &self.log)
    }

    /// Reports that the program is loaded, and then listens to the command for good.
    fn await_start(self: &Arc<Self>, command: &UnixStream) -> Result<Start> {
        self.tell_command(&Report::Ready, None);
        let (start, command) = (frame::read(command)?, command.try_clone()?);
        self.spawn(move |agent| {
            let Ok(lasting) = frame::read(&command) else { process::vanish() };
            agent.update(|state| state.lasting = Some(lasting));
            agent.tell_command(&Report::Released, None);
            *agent.command.lock().expect("nobody panics") = None;
        })?;
        self.state().is_started = true;
        Ok(start)
    }

    /// A lasting program's agent stays after the end, with the output or the cause.
    fn live(
        self: &Arc<Self>,
        mut lease: Option<(Placement, UnixStream)>,
        command: &UnixStream,
    ) -> Result<()> {
        let mut command = lease.is_some().then_some(command);
        loop {
            let (placement, lease) = lease.take().unwrap_or_else(|| self.await_lease());
            self.update(|state| {
                (state.phase, state.placement) = (Phase::Starting, Some(placement.clone()))
            });
            let end = self.watch(&placement, command.take());
            drop(lease);
            self.record(Recorder::drain);
            let phase = match end {
                RunEnd::Finished(outcome) => {
                    let outcome = Arc::new(outcome);
                    self.update(|state| state.output = Some((u32::MAX, outcome.clone())));
                    let (steps, output) = (outcome.steps, Shape::of(&outcome.output));
                    let finishers = self.state().meter.pulse.participants;
                    let unrecorded =
                        self.recorder.as_ref().map(Recorder::lost).filter(|&steps| steps > 0);
                    let unrecorded = unrecorded.map(|steps| {
                        format!(
                            "the recording lacks {steps} steps; use a faster disk, or a --period"
                        )
                    });
                    let losses =
                        self.ports.iter().filter_map(HeldPort::close).chain(unrecorded).collect();
                    self.tell_command(
                        &Report::Done {
                            steps,
                            output,
                            finishers,
                            losses,
                            field: outcome.field.clone(),
                        },
                        Some(&outcome),
                    );
                    Phase::Done
                }
                // The command starts the run again.
                RunEnd::Orphaned(_) if self.state().lasting.is_none() => return Ok(()),
                RunEnd::Orphaned(cause) => {
                    let cause = format!("no copy of its state is left{cause}");
                    self.announce_failure(&Failure::Lost(cause.clone()));
                    Phase::Lost(cause)
                }
                // The loss of a member is no failure of the program: the others go on.
                RunEnd::Failed(_) if self.daemon.status().is_err() => return Ok(()),
                RunEnd::Failed(failure) => {
                    self.announce_failure(&failure);
                    let told = match &failure {
                        Failure::Diverged(cause) if !self.brief.shows_log => {
                            Failure::Fatal(cause.clone())
                        }
                        failure => failure.clone(),
                    };
                    self.tell_command(&Report::Failed(told), None);
                    if matches!(failure, Failure::Unfit) {
                        Phase::Unfit
                    } else {
                        Phase::Failed(failure.to_string())
                    }
                }
            };
            self.update(|state| (state.phase, state.placement) = (phase, None));
            if self.update(|state| state.lasting.is_none() && !state.is_started) {
                return Ok(());
            }
            self.await_another_start();
        }
    }

    fn announce_failure(&self, failure: &Failure) {
        note(&format!("program {}: {failure}", self.brief.name));
        if !matches!(failure, Failure::Unfit) {
            let (group, cause) = (self.brief.group.clone(), failure.to_string());
            let _ = self.daemon.call(&NoteFailure { group, cause });
        }
        // Unless the command of a change is about to bring the old edition back.
        if self.state().fallback.as_ref().is_none_or(Fallback::is_proved) {
            self.ports.iter().for_each(|port| port.set_failed(true));
        }
    }

    /// Members that do have a state may yet return, and ask us to join them.
    fn await_another_start(&self) {
        let starts = |state: &mut State| (state.phase == Phase::Starting).then_some(());
        let mut patience = FALLBACK_TIMEOUT;
        while self.wait_for(patience, starts).is_none() {
            if self.state().phase != Phase::Done {
                self.ports.iter().for_each(|port| port.set_failed(true));
            }
            patience = Duration::from_secs(3600);
        }
        self.ports.iter().for_each(|port| port.set_failed(false));
    }

    fn await_lease(&self) -> (Placement, UnixStream) {
        let before = self
            .state()
            .lasting
            .as_ref()
            .and_then(|lasting| lasting.sms.get(&self.me.index()).copied());
        loop {
            match self.daemon.hold(&Lease { sms: before.or(self.brief.sms) }) {
                Ok(lease) => return lease,
                Err(error) => {
                    self.update(|state| state.phase = Phase::Waiting(format!("{error:#}")))
                }
            }
            thread::sleep(LEASE_RETRY);
        }
    }

    /// Ends the program on this member for good.
    fn retire(&self) {
        self.record(Recorder::drain);
        let _ = self.daemon.call(&Retire(registered_name(&self.brief.group)));
        self.tell_command(&Report::Stopped, None);
    }
}
