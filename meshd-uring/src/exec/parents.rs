//! An agent's [parents of tasks](super::parent). Starting one costs more than a short task, so each is
//! used again unless its task has left something behind.

use std::collections::HashMap;
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result};
use mesh_core::job::Exit;
use meshd_client::control::frame;
use nix::libc::{SIGCONT, SIGKILL};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;
use rustix::event::{Timespec, epoll};

use super::parent::{DECLINE, Report};
use super::spawn::Spawner;
use super::{Environment, Invocation, Start, process_tree};
use crate::process;
use crate::supervise::channel::{is_readable, is_writable};

/// The reports that are read in one turn.
const TURN: usize = 64;
/// Any more end as we hang up on them.
const MAX_IDLE: usize = TURN;

/// The longest invocation that a socket takes with nobody reading.
const MAX_QUEUED: usize = 64 << 10;

/// How a task has ended. Unless it has left orphans, the one that is queued behind it starts.
pub(crate) enum TaskEnd {
    /// A shortage may pass once another task has ended.
    NotStarted { cause: String, is_shortage: bool },
    /// What it left running stays until its parent is [discarded](Parents::discard).
    Exited { exit: Exit, has_orphans: bool },
    /// Its parent ended so, which has killed it.
    ParentEnded(Exit),
    /// It runs on, and the one that was queued behind it will not start.
    NextDeclined,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Idle,
    Busy {
        has_next: bool,
    },
    /// By us. Whatever it still reports, it gets no other task.
    Killed,
    /// It holds its last task's orphans.
    Spent,
}

pub(super) struct Parents {
    /// It has the socket of each parent that may yet report.
    epoll: OwnedFd,
    all: HashMap<Pid, (UnixStream, State)>,
    idle: Vec<Pid>,
}

impl Parents {
    pub(super) fn new() -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Self { epoll, all: HashMap::new(), idle: Vec::new() })
    }

    pub(super) fn contains(&self, pid: Pid) -> bool {
        self.all.contains_key(&pid)
    }

    /// Returns the parent, whose pid stands for the task.
    pub(super) fn start_task(
        &mut self,
        spawner: &mut Spawner,
        invocation: &Invocation,
        pipes: [BorrowedFd<'_>; 2],
    ) -> Result<Pid> {
        loop {
            let is_new = self.idle.is_empty();
            let pid = self.idle.pop().map_or_else(|| self.start_parent(spawner), Ok)?;
            let (socket, state) = self.all.get_mut(&pid).expect("an idle parent is listed");
            let Err(error) = frame::send_block(socket, &invocation.0, pipes) else {
                *state = State::Busy { has_next: false };
                return Ok(pid);
            };
            // An idle one may have been killed. Any other ends as we hang up.
            self.remove(pid);
            if is_new {
                return Err(error)
                    .context("cannot pass it its pipes; raise the daemon's `ulimit -n`");
            }
        }
    }

    /// Has it start as soon as `task` ends, under the same parent. Says whether it could be queued.
    pub(super) fn queue_task(
        &mut self,
        task: Pid,
        invocation: &Invocation,
        pipes: [BorrowedFd<'_>; 2],
    ) -> bool {
        let Some((socket, State::Busy { has_next: has_next @ false })) = self.all.get_mut(&task)
        else {
            return false;
        };
        *has_next = invocation.0.len() <= MAX_QUEUED
            && is_writable(socket)
            && frame::send_block(socket, &invocation.0, pipes).is_ok();
        *has_next
    }

    pub(super) fn withdraw_next(&self, task: Pid) {
        if self.contains(task) {
            let _ = nix::sys::signal::kill(task, DECLINE);
        }
    }

    fn start_parent(&mut self, spawner: &mut Spawner) -> Result<Pid> {
        let files = UnixStream::pair().and_then(|pair| Ok((pair, File::open("/dev/null")?)));
        let ((ours, theirs), nothing) = files.context("raise the daemon's hard `ulimit -n`")?;
        let (name, environment) = (process::TASK_PARENT, Environment::of_this_process());
        let pid = spawner.spawn(Start {
            invocation: &Invocation::new(c"/proc/self/exe", &[name], &environment, Path::new("/"))?,
            standard: [theirs.as_fd(), nothing.as_fd(), std::io::stderr().as_fd()],
            extra: None,
            core: None,
            oom_score: None,
        })?;
        let data = epoll::EventData::new_u64(pid.as_raw().cast_unsigned().into());
        epoll::add(&self.epoll, &ours, data, epoll::EventFlags::IN)?;
        self.all.insert(pid, (ours, State::Idle));
        Ok(pid)
    }

    /// The task dies with its parent.
    pub(super) fn kill(&mut self, pid: Pid) {
        if let Some((_, state @ State::Busy { .. })) = self.all.get_mut(&pid) {
            *state = State::Killed;
            process_tree::send(pid, SIGKILL);
        }
    }

    /// One that its task has stopped would never report.
    pub(super) fn continue_stopped(&self) {
        while !self.all.is_empty()
            && let Ok(WaitStatus::Stopped(pid, _)) =
                waitid(Id::All, WaitPidFlag::WSTOPPED | WaitPidFlag::WNOHANG)
        {
            if self.contains(pid) {
                process_tree::send(pid, SIGCONT);
            }
        }
    }

    /// The tasks whose parents have reported. It never waits.
    pub(super) fn take_reports(&mut self) -> Result<Vec<(Pid, TaskEnd)>> {
        let mut events = [MaybeUninit::uninit(); TURN];
        let (ready, _) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))?;
        let pids =
            ready.iter().filter_map(|event| event.data.u64().try_into().ok()).map(Pid::from_raw);
        Ok(pids.filter_map(|pid| Some((pid, self.take_report(pid)?))).collect())
    }

    /// For a parent that has reported, or is ending.
    fn take_report(&mut self, pid: Pid) -> Option<TaskEnd> {
        let (socket, state) = self.all.get_mut(&pid)?;
        let (Ok(report), State::Busy { has_next }) = (frame::read(&*socket), *state) else {
            // Its death will tell the rest.
            let _ = epoll::delete(&self.epoll, socket);
            return None;
        };
        if matches!(report, Report::Ended { has_orphans: true, .. }) {
            *state = State::Spent;
        } else if has_next {
            *state = State::Busy { has_next: false };
        } else if self.idle.len() >= MAX_IDLE {
            self.remove(pid);
        } else {
            *state = State::Idle;
            self.idle.push(pid);
        }
        Some(match report {
            Report::Declined => TaskEnd::NextDeclined,
            Report::NotStarted { cause, is_shortage } => TaskEnd::NotStarted { cause, is_shortage },
            Report::Ended { code_or_signal, has_orphans } => TaskEnd::Exited {
                exit: code_or_signal.map_or_else(Exit::Signal, Exit::Code),
                has_orphans,
            },
        })
    }

    /// For a parent that has been reaped: what it had reported, and the end of the task that it had.
    pub(super) fn bury(&mut self, pid: Pid, exit: Exit) -> Vec<TaskEnd> {
        let mut ends = Vec::new();
        while self.all.get(&pid).is_some_and(|(socket, _)| is_readable(socket))
            && let Some(end) = self.take_report(pid)
        {
            ends.push(end);
        }
        match self.remove(pid) {
            None | Some(State::Idle | State::Spent) => {}
            Some(State::Busy { .. }) => ends.push(TaskEnd::ParentEnded(exit)),
            Some(State::Killed) => ends.push(TaskEnd::Exited { exit, has_orphans: true }),
        }
        ends
    }

    /// Leaves a parent that holds orphans, and so those, to the next sweep.
    pub(super) fn discard(&mut self, pid: Pid) {
        if matches!(self.all.get(&pid), Some((_, State::Spent))) {
            self.remove(pid);
        }
    }

    fn remove(&mut self, pid: Pid) -> Option<State> {
        let (socket, state) = self.all.remove(&pid)?;
        // A child that has not yet closed its copy would keep it in the set.
        let _ = epoll::delete(&self.epoll, socket);
        self.idle.retain(|&other| other != pid);
        Some(state)
    }
}

impl AsFd for Parents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
