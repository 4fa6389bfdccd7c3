//! The parent of one task at a time. So a task that signals its parent harms no other task, and what a
//! task leaves running is known to be its own.

use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use mesh_core::job::Exit;
use meshd_client::control::frame;
use rustix::process::WaitOptions;
use serde::{Deserialize, Serialize};

use super::spawn::{SpawnError, Spawner};
use super::{Invocation, Start, process_tree};

/// The reply to an invocation, which comes with the pipes for its output. Both ends are one build.
#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    NotStarted { cause: String, is_shortage: bool },
    Ended { code_or_signal: Result<u8, u8>, has_orphans: bool },
}

pub(crate) fn main() -> Result<()> {
    nix::sys::prctl::set_child_subreaper(true)?;
    let agent = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let (mut spawner, nothing) = (Spawner::new()?, File::open("/dev/null")?);
    loop {
        let (invocation, pipes) = match frame::receive_block(&agent) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
            received => received?,
        };
        let report = run(&mut spawner, &Invocation(invocation), &nothing, pipes);
        let report = report.unwrap_or_else(|error| Report::NotStarted {
            cause: format!("{error:#}"),
            is_shortage: error.downcast_ref().is_some_and(SpawnError::is_shortage),
        });
        frame::write(&agent, &report)?;
    }
}

fn run(
    spawner: &mut Spawner,
    invocation: &Invocation,
    input: &File,
    pipes: Vec<OwnedFd>,
) -> Result<Report> {
    let pipes = <[_; 2]>::try_from(pipes).ok();
    let [output, errors] =
        pipes.context("its pipes did not arrive; raise the daemon's `ulimit -n`")?;
    let standard = [input.as_fd(), output.as_fd(), errors.as_fd()];
    let task = spawner.spawn(Start { invocation, standard, extra: None, core: None })?;
    let code_or_signal = loop {
        match process_tree::wait(WaitOptions::empty())? {
            Some((pid, Exit::Signal(signal))) if pid == task => break Err(signal),
            Some((pid, exit)) if pid == task => break Ok(exit.code()),
            _ => {}
        }
    };
    let has_orphans = loop {
        match process_tree::wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            none_has_ended => break none_has_ended.is_ok(),
        }
    };
    // Only now, so that the agent wakes once for their end and our report.
    drop((output, errors));
    Ok(Report::Ended { code_or_signal, has_orphans })
}
