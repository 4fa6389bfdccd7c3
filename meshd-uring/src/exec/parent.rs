//! The parent of one task at a time. So a task that signals its parent harms no other task, and what a
//! task leaves running is known to be its own.
//!
//! Its agent sends it invocations, each with the pipes for its output, and gets one report on each. The
//! next may be sent while a task runs. Only the parent decides whether that starts or is declined, so it
//! cannot be both.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use mesh_core::job::Exit;
use meshd_client::control::frame;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;
use rustix::process::WaitOptions;
use serde::{Deserialize, Serialize};

use super::oom::OomScore;
use super::spawn::{SpawnError, Spawner};
use super::{Invocation, Start, process_tree};
use crate::supervise::channel::is_readable;

/// Asks a parent to decline the invocation that waits. One that is still starting ignores it.
pub(super) const DECLINE: Signal = Signal::SIGURG;

/// Both ends are one build.
#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    NotStarted {
        cause: String,
        is_shortage: bool,
    },
    /// A parent that has orphans starts nothing more.
    Ended {
        code_or_signal: Result<u8, u8>,
        has_orphans: bool,
    },
    Declined,
}

struct Parent {
    agent: UnixStream,
    spawner: Spawner,
    nothing: File,
    signals: SigSet,
}

pub(crate) fn main() -> Result<()> {
    nix::sys::prctl::set_child_subreaper(true)?;
    crate::process::ask_for_short_slices();
    // Once for all its tasks, which inherit it.
    OomScore::above_ours().apply();
    let mut parent = Parent {
        agent: io::stdin().as_fd().try_clone_to_owned()?.into(),
        spawner: Spawner::new()?,
        nothing: File::open("/dev/null")?,
        signals: Signal::SIGCHLD | DECLINE,
    };
    parent.signals.thread_block()?;
    loop {
        let (invocation, pipes) = match frame::receive_block(&parent.agent) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
            received => received?,
        };
        let report = match parent.start(&Invocation(invocation), &pipes) {
            Ok(task) => parent.await_end(task)?,
            Err(error) => Report::NotStarted {
                cause: format!("{error:#}"),
                is_shortage: error.downcast_ref().is_some_and(SpawnError::is_shortage),
            },
        };
        frame::write(&parent.agent, &report)?;
        // Only now, or their end would wake the agent before the report does.
        drop(pipes);
        if let Report::Ended { has_orphans: true, .. } = report {
            io::copy(&mut parent.agent, &mut io::sink())?;
            return Ok(());
        }
    }
}

impl Parent {
    fn start(&mut self, invocation: &Invocation, pipes: &[OwnedFd]) -> Result<Pid> {
        let pipes = pipes.as_array();
        let [output, errors] =
            pipes.context("its pipes did not arrive; raise the daemon's `ulimit -n`")?;
        let standard = [self.nothing.as_fd(), output.as_fd(), errors.as_fd()];
        self.spawner.spawn(Start { invocation, standard, extra: None, core: None, oom_score: None })
    }

    fn await_end(&self, task: Pid) -> Result<Report> {
        let mut end = None;
        loop {
            if self.signals.wait()? == DECLINE && is_readable(&self.agent) {
                frame::receive_block(&self.agent)?;
                frame::write(&self.agent, &Report::Declined)?;
            }
            let has_children = loop {
                match process_tree::wait(WaitOptions::NOHANG) {
                    Ok(Some((pid, Exit::Signal(signal)))) if pid == task => end = Some(Err(signal)),
                    Ok(Some((pid, exit))) if pid == task => end = Some(Ok(exit.code())),
                    Ok(Some(_)) => {}
                    none_has_ended => break none_has_ended.is_ok(),
                }
            };
            if let Some(code_or_signal) = end {
                return Ok(Report::Ended { code_or_signal, has_orphans: has_children });
            }
        }
    }
}
