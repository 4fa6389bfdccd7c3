//! The daemon's helper processes. Each gets its task from the stream that is its standard input.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::{Child, Stdio};

use anyhow::{Context, Result};

use crate::process;

pub(super) struct Helpers {
    dir: PathBuf,
    cores: Vec<u32>,
    children: Vec<Child>,
    kept: Vec<Kept>,
}

/// A helper that is started again whenever it ends.
struct Kept {
    part: &'static str,
    input: Option<OwnedFd>,
    /// While it lives.
    pid: Option<u32>,
}

impl Helpers {
    pub(super) fn new(dir: PathBuf, cores: Vec<u32>) -> Self {
        Self { dir, cores, children: Vec::new(), kept: Vec::new() }
    }

    pub(super) fn spawn(&mut self, stream: OwnedFd) -> Result<()> {
        self.start(process::HELPER, stream.into()).map(drop)
    }

    fn start(&mut self, part: &str, input: Stdio) -> Result<u32> {
        let mut helper = process::command(part);
        helper.arg(&self.dir).arg(serde_json::to_string(&self.cores)?);
        let child = helper.stdin(input).stdout(Stdio::null()).spawn();
        Ok(self.children.push_mut(child.context("cannot start a helper; raise `ulimit -u`")?).id())
    }

    /// Starts it unless it runs. From then on, [`keep_up`](Self::keep_up) starts it again.
    pub(super) fn keep(&mut self, part: &'static str, input: Option<OwnedFd>) -> Result<()> {
        if self.kept.iter().all(|kept| kept.part != part) {
            self.kept.push(Kept { part, input, pid: None });
        }
        self.keep_up()
    }

    pub(super) fn keep_up(&mut self) -> Result<()> {
        while let Some(index) = self.kept.iter().position(|kept| kept.pid.is_none()) {
            let Kept { part, input, .. } = &self.kept[index];
            let input = input.as_ref().map(OwnedFd::try_clone).transpose()?;
            self.kept[index].pid =
                Some(self.start(part, input.map_or_else(Stdio::null, Stdio::from))?);
        }
        Ok(())
    }

    pub(super) fn reap(&mut self) {
        self.children.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
        for kept in &mut self.kept {
            kept.pid.take_if(|pid| self.children.iter().all(|child| child.id() != *pid));
        }
    }
}

impl Drop for Helpers {
    fn drop(&mut self) {
        for child in &mut self.children {
            let _ = child.kill();
        }
        for child in &mut self.children {
            let _ = child.wait();
        }
    }
}
