//! The work queue of a rack's member 0.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{Process, Rack, children, shell};

impl Rack {
    /// Starts the `worker` example, which answers each task of the app `echo` with its input.
    pub fn start_worker(&self) -> Result<Process> {
        let mut worker = Command::new(self.program("examples/worker"));
        Process::start(worker.arg("echo").env("MESH_DIR", self.path(0)))
    }

    /// The queue server's pid.
    pub fn queue_server(&self) -> Result<u32> {
        let is_it = |pid: &u32| {
            fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"mesh-feeder\n")
        };
        children(self.daemon(0)?.0.id()).into_iter().find(is_it).context("no queue server runs")
    }

    /// The last entry of `mesh queue list --json`.
    pub fn latest_batch(&self) -> Result<Value> {
        let list = shell::read(&mut self.mesh(0, "queue list --json"))?;
        serde_json::from_str::<Vec<Value>>(&list)?.pop().context("there is no batch")
    }
}
