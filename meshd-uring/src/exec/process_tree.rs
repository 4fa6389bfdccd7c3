//! Making sure that no descendant outlives its job, whoever is killed.
//!
//! Two processes stand above the user's. Orphans come to the nearer, or once that is gone to the
//! other, so even one that called `setsid` is found. Each clears up if the other dies.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mesh_core::job::Exit;
use nix::libc;
use nix::sys::prctl;
use nix::sys::signal::{self, SigEvent, SigHandler, SigevNotify, Signal};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid};
use nix::time::ClockId;
use nix::unistd::{self, Pid};
use rustix::process::WaitOptions;

use crate::process::{self, Stop};
use crate::supervise::agent::Signals;
use crate::supervise::channel::{self, readable};

/// In the flags of `/proc/PID/stat`.
const PF_EXITING: u64 = 4;

/// Which session the tree runs in. With autogroups, Linux shares a core evenly between sessions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Session {
    /// However many processes the tree has, the daemon keeps its share.
    Own,
    /// The daemon's. A rank and its daemon yield a core to each other, which often fails between sessions.
    Shared,
}

impl Session {
    pub(crate) fn for_ranks(count: usize) -> Result<Self> {
        let cores = rustix::thread::sched_getaffinity(None)?.count() as usize;
        Ok(if count <= cores { Self::Shared } else { Self::Own })
    }

    /// Either way, the tree gets a process group of its own, and has no terminal.
    fn enter(self) -> nix::Result<()> {
        if self == Self::Shared && give_up_terminal() {
            unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0))
        } else {
            unistd::setsid().map(drop)
        }
    }
}

/// Says whether this process now has no controlling terminal.
fn give_up_terminal() -> bool {
    match File::open("/dev/tty") {
        // SAFETY: it takes no argument.
        Ok(terminal) => unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCNOTTY) == 0 },
        Err(error) => error.raw_os_error() == Some(libc::ENXIO),
    }
}

/// The nearer of the two. Dropping it ends every descendant.
pub(super) struct ProcessTree {
    /// It sends us SIGKILL, and when.
    kill_timer: (Timer, Option<Instant>),
}

impl ProcessTree {
    /// Forks. The outer process gets `None` or why it was stopped, once the inner and all its
    /// descendants have ended.
    pub(super) fn new(signals: &Signals, session: Session) -> Result<Option<Self>> {
        // Nothing that is sent to the daemon's terminal or group may reach both at once.
        session.enter()?;
        prctl::set_child_subreaper(true)?;
        // Under `nohup` or `&` some are ignored, and users' processes would inherit that.
        for ignored in
            Signal::iterator().filter(|it| ![Signal::SIGPIPE, Signal::SIGXFSZ].contains(it))
        {
            // SAFETY: no handler is installed.
            let _ = unsafe { signal::signal(ignored, SigHandler::SigDfl) };
        }
        let outer = unistd::getpid();
        if let Some(child) = process::fork()? {
            return guard(child, signals).map(|()| None);
        }
        prctl::set_child_subreaper(true)?;
        prctl::set_pdeathsig(Stop::Killed.signal())?;
        ensure!(unistd::getppid() == outer, Stop::Killed);
        let kill = SigEvent::new(SigevNotify::SigevSignal { signal: Signal::SIGKILL, si_value: 0 });
        let kill_timer = (Timer::new(ClockId::CLOCK_MONOTONIC, kill)?, None);
        Ok(Some(Self { kill_timer }))
    }

    /// Has the kernel end this process then, and so the tree, even if it is stopped or blocked.
    pub(super) fn end_at(&mut self, at: Option<Instant>) -> Result<()> {
        if std::mem::replace(&mut self.kill_timer.1, at) != at {
            // No time at all would disarm the timer.
            let left = at.map(|at| {
                at.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1))
            });
            self.kill_timer.0.set(
                Expiration::OneShot(left.unwrap_or_default().into()),
                TimerSetTimeFlags::empty(),
            )?;
        }
        Ok(())
    }

    /// The next child that has ended, which may be an adopted one.
    pub(super) fn reap(&self) -> Option<(Pid, Exit)> {
        wait(WaitOptions::NOHANG).ok()?
    }
}

impl Drop for ProcessTree {
    fn drop(&mut self) {
        sweep(|_| false);
    }
}

/// The outer process's life. It passes each stop on to the inner.
fn guard(child: Pid, signals: &Signals) -> Result<()> {
    let mut stop = None;
    let status = loop {
        let _ = channel::wait(&mut [readable(signals)], None);
        if let Err(cause) = signals.take() {
            stop.get_or_insert(cause);
            for signal in [cause.signal(), Signal::SIGCONT] {
                let _ = signal::kill(child, signal);
            }
        }
        match waitpid(child, Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::StillAlive) => {}
            status => break status,
        }
    };
    sweep(|_| false);
    let was_killed = !matches!(status, Ok(WaitStatus::Exited(..)));
    stop.or(was_killed.then_some(Stop::Killed)).map_or(Ok(()), |stop| Err(stop.into()))
}

/// Reaps any one child. It fails if there is none.
pub(super) fn wait(options: WaitOptions) -> rustix::io::Result<Option<(Pid, Exit)>> {
    let reaped = rustix::io::retry_on_intr(|| rustix::process::wait(options))?;
    Ok(reaped.and_then(|(pid, status)| {
        let low = |number: i32| number.to_le_bytes()[0];
        let exit = match status.terminating_signal() {
            Some(signal) => Exit::Signal(low(signal)),
            None => Exit::Code(low(status.exit_status()?)),
        };
        Some((Pid::from_raw(pid.as_raw_pid()), exit))
    }))
}

/// Kills and reaps all children but those to `spare`, and then their orphans in turn.
pub(super) fn sweep(spare: impl Fn(Pid) -> bool) {
    let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    while waitid(Id::All, peek) != Err(nix::Error::ECHILD) {
        let mut doomed = children();
        doomed.retain(|&child| !spare(child) && send(child, libc::SIGKILL));
        if doomed.is_empty() {
            return;
        }
        for child in doomed {
            let _ = waitpid(child, None);
        }
    }
}

/// Signals a child that is not reaped, and its group. Says whether we may.
pub(crate) fn send(child: Pid, signal: i32) -> bool {
    // SAFETY: it touches no memory.
    let kill = |pid: i32| unsafe { libc::kill(pid, signal) } == 0;
    let reached = kill(-child.as_raw());
    // It may have left the group, and must not get the signal twice.
    reached && unistd::getpgid(Some(child)) == Ok(child) || kill(child.as_raw())
}

/// Whether any process is left in the group that `leader` led.
pub(crate) fn has_group(leader: Pid) -> bool {
    signal::killpg(leader, None).is_ok()
}

/// Whether a child was dying anyway. Its sockets close, and others fail, before it can be reaped.
pub(crate) fn is_exiting(child: Pid) -> bool {
    process::stat_field(child, 9).is_some_and(|flags| flags & PF_EXITING != 0)
}

/// Not every kernel has `/proc/PID/task/TID/children`.
fn children() -> Vec<Pid> {
    let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    let is_ours = |pid: &Pid| waitid(Id::Pid(*pid), peek) != Err(nix::Error::ECHILD);
    process::all_pids().map(|pid| Pid::from_raw(pid.cast_signed())).filter(is_ours).collect()
}
