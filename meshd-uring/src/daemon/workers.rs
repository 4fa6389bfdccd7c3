//! The daemon's helper processes. Each gets its task from the stream that is its standard input.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::{Child, Stdio};

use anyhow::{Context, Result};

use crate::process;

pub(super) struct Workers {
    dir: PathBuf,
    cores: Vec<u32>,
    children: Vec<Child>,
    /// Once the member has a queue: the feeder's process id, while it lives.
    feeder: Option<Option<u32>>,
}

impl Workers {
    pub(super) fn new(dir: PathBuf, cores: Vec<u32>) -> Self {
        Self { dir, cores, children: Vec::new(), feeder: None }
    }

    pub(super) fn spawn(&mut self, stream: OwnedFd) -> Result<()> {
        self.start(process::WORKER, stream.into()).map(drop)
    }

    fn start(&mut self, part: &str, input: Stdio) -> Result<u32> {
        let mut helper = process::command(part);
        helper.arg(&self.dir).arg(serde_json::to_string(&self.cores)?);
        let child = helper.stdin(input).stdout(Stdio::null()).spawn();
        Ok(self.children.push_mut(child.context("cannot start a worker; raise `ulimit -u`")?).id())
    }

    /// Starts one unless it runs. From then on, [`keep_up`](Self::keep_up) starts it again.
    pub(super) fn keep_feeder(&mut self) -> Result<()> {
        if self.feeder.get_or_insert_default().is_none() {
            self.feeder = Some(Some(self.start(process::FEEDER, Stdio::null())?));
        }
        Ok(())
    }

    pub(super) fn keep_up(&mut self) {
        if self.feeder == Some(None)
            && let Err(error) = self.keep_feeder()
        {
            tracing::warn!("the queue has no feeder: {error:#}");
        }
    }

    pub(super) fn reap(&mut self) {
        self.children.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
        if let Some(feeder) = &mut self.feeder {
            feeder.take_if(|pid| self.children.iter().all(|child| child.id() != *pid));
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        for child in &mut self.children {
            let _ = child.kill();
        }
        for child in &mut self.children {
            let _ = child.wait();
        }
    }
}
