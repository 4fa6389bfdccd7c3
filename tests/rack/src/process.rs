//! Child processes that cannot outlive their owner.

use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};

/// Killed when dropped.
pub struct Process(pub Child);

impl Process {
    /// With no standard input.
    pub fn start(command: &mut Command) -> Result<Self> {
        command
            .stdin(Stdio::null())
            .spawn()
            .map(Self)
            .with_context(|| format!("cannot start {command:?}"))
    }

    /// Returns the moment that it ends. Five minutes are a hang.
    pub fn finish(&mut self) -> Result<ExitStatus> {
        if let Some(status) = self.0.try_wait()? {
            return Ok(status);
        }
        let end = pidfd_open(Pid::from_child(&self.0), PidfdFlags::empty())?;
        poll(&mut [PollFd::new(&end, PollFlags::IN)], Some(&Timespec { tv_sec: 300, tv_nsec: 0 }))?;
        self.0.try_wait()?.context("a program hangs")
    }

    /// Its [`memory`](crate::memory).
    pub fn memory(&self, key: &str) -> Result<u64> {
        memory(self.0.id(), key)
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.0), signal)?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A figure of `/proc/PID/status`, in KiB.
pub fn memory(pid: u32, key: &str) -> Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let figure = status.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().nth(1));
    Ok(figure.with_context(|| format!("a process has no {key}"))?.parse()?)
}

/// The children of all of a process's threads. One that has ended has none.
pub fn children(pid: u32) -> Vec<u32> {
    let mut children = Vec::new();
    for thread in std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten() {
        let list = std::fs::read_to_string(thread.path().join("children")).unwrap_or_default();
        children.extend(list.split_whitespace().filter_map(|pid| pid.parse::<u32>().ok()));
    }
    children
}
