//! An agent's hold on a runner: starting it, hearing it, and saying how it ended.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mesh_core::MemberId;
use meshd_client::control::call::Call;
use meshd_client::control::protocol::ListNames;
use meshd_client::control::{Daemon, Presence, frame};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::crash;
use super::log::Log;
use crate::process;
use crate::programs::backend::{Backend, Remains};
use crate::programs::protocol::Failure;
use crate::programs::recipe::Recipe;
use crate::programs::runner::{GPU_RUNNER, Order, Planned, RunnerBrief, RunnerReport, ServeGpu};
use crate::supervise::retry_briefly;

/// The longest that [`RunnerHandle::hear`] waits.
const TICK: Duration = Duration::from_millis(100);
/// For the last lines of a runner that has ended. A process that it started may hold its pipe.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
/// Of a runner's last line, in its cause.
const MAX_QUOTE: usize = 300;
/// For a plan, and the driver's compiling of PTX.
pub(super) const LOAD_LIMIT: Duration = Duration::from_secs(120);

/// Dropping it ends the program. A runner of our own also ends with the thread that started it.
pub(super) struct RunnerHandle {
    pub socket: UnixStream,
    child: Option<Child>,
    drained: mpsc::Receiver<()>,
    /// With the number of this runner's first piece.
    log: (Arc<Log>, usize),
    pulse_file: Option<OwnedFd>,
    /// What came with the last report.
    pub file: Option<OwnedFd>,
}

impl RunnerHandle {
    pub(super) fn start<'a>(
        brief: &RunnerBrief,
        me: MemberId,
        input: &OwnedFd,
        ports: impl Iterator<Item = &'a OwnedFd>,
        log: &Arc<Log>,
    ) -> Result<Self> {
        let (first_piece, (pipe, drained)) = (log.end(), log.open()?);
        let (socket, child) = if brief.placement.backend == Backend::Cuda && !brief.is_trial {
            (reach_gpu_runner(&Daemon { dir: brief.dir.clone() }, me)?, None)
        } else {
            let (socket, theirs) = UnixStream::pair()?;
            let mut command = process::command(process::RUNNER);
            command
                .stdin(OwnedFd::from(theirs))
                .stdout(pipe.try_clone()?)
                .stderr(pipe.try_clone()?);
            (socket, Some(command.spawn().context("cannot start a runner; raise `ulimit -u`")?))
        };
        let runner = Self {
            socket,
            child,
            drained,
            log: (log.clone(), first_piece),
            pulse_file: None,
            file: None,
        };
        // If it has gone already, hearing it says so.
        let _ = frame::send(&runner.socket, brief, Some(input));
        let send = |file: &OwnedFd| _ = frame::send(&runner.socket, &(), Some(file));
        ports.for_each(send);
        send(&pipe.into());
        Ok(runner)
    }

    /// The next word, if one comes within a tick, and the time that this took. A pause of the whole
    /// machine does not count as time. `find_line` is for a crash.
    pub(super) fn hear(
        &mut self,
        find_line: impl Fn(&Remains) -> Option<String>,
    ) -> Result<(Option<RunnerReport>, Duration), Failure> {
        let (start, tick) = (Instant::now(), Timespec::try_from(TICK).expect("it is short"));
        let (word, file) = match poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&tick))
        {
            Ok(1) => frame::receive(&self.socket)
                .map(|(word, file)| (Some(word), file))
                .map_err(|_| self.cause_of_end(find_line))?,
            _ => (None, None),
        };
        match word {
            Some(RunnerReport::Failed(failure)) => return Err(failure),
            Some(RunnerReport::Began) => self.pulse_file = file,
            _ => self.file = file,
        }
        Ok((word, start.elapsed().min(2 * TICK)))
    }

    /// For a runner that has not entered, and so has nothing else to say.
    pub(super) fn load(&mut self, recipe: &Recipe) -> Result<Planned, Failure> {
        order_load(&self.socket, recipe);

        let mut waited = Duration::ZERO;
        while waited < LOAD_LIMIT {
            match self.hear(|_| None)? {
                (Some(RunnerReport::Loaded(_, planned)), _) => return planned,
                (_, took) => waited += took,
            }
        }
        Err(Failure::Fatal(format!(
            "it did not load in {LOAD_LIMIT:?}; look for a loop in its mesh_plan"
        )))
    }

    fn cause_of_end(&mut self, find_line: impl Fn(&Remains) -> Option<String>) -> Failure {
        let Some(Ok(status)) = self.child.as_mut().map(Child::wait) else {
            return Failure::Lost(
                "the GPU's runner ended, as it does when any program on it faults".into(),
            );
        };
        let _ = self.drained.recv_timeout(DRAIN_TIMEOUT);
        let (log, first_piece) = &mut self.log;
        let last_piece = log.read(first_piece, Duration::ZERO).pop().unwrap_or_default();
        let last_line = last_piece.lines().last().unwrap_or_default();
        let remains = self.pulse_file.take().and_then(Remains::read);
        let line = remains.as_ref().and_then(find_line);
        let pulse = remains.map(|remains| remains.pulse);
        crash::explain(status, pulse, line, &last_line[..last_line.floor_char_boundary(MAX_QUOTE)])
    }
}

impl Drop for RunnerHandle {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        if let Some(child) = &mut self.child {
            let _ = child.kill();
            let _ = child.wait();
        }
        let _ = self.drained.recv_timeout(DRAIN_TIMEOUT);
    }
}

/// A runner that cannot take an order has ended, which whoever hears it finds out.
pub(super) fn order(runner: &UnixStream, order: &Order) {
    let _ = frame::write(runner, order);
}

pub(super) fn order_load(runner: &UnixStream, recipe: &Recipe) {
    let (edition, settings) = (recipe.edition, recipe.version().settings.clone());
    order(runner, &Order::Load { edition, settings, room: recipe.room });
    let _ = recipe.package().write(runner);
}

/// It is the daemon's child, so that it outlives the agent who first needed it.
fn reach_gpu_runner(daemon: &Daemon, me: MemberId) -> Result<UnixStream> {
    retry_briefly(|| {
        if !daemon.call(&ListNames)?.iter().any(|name| name == GPU_RUNNER) {
            ServeGpu.call(&daemon.open(me)?)?;
        }
        let (presence, socket) = daemon.visit(GPU_RUNNER)?;
        ensure!(presence == Presence::Here, "{GPU_RUNNER} keeps ending; see the daemon's log");
        Ok(socket)
    })
}
