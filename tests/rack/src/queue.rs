//! A rack's work queue, and its record.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{Process, Rack, children, eventually, shell};

impl Rack {
    /// Starts the `worker` example, which answers each task of the app `echo` with its input.
    pub fn start_worker(&self, id: usize) -> Result<Process> {
        let mut worker = Command::new(self.program("examples/worker"));
        Process::start(worker.arg("echo").env("MESH_DIR", self.path(id)))
    }

    /// The pid of that member's server.
    pub fn queue_server(&self, id: usize) -> Result<u32> {
        let is_it = |pid: &u32| {
            fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"mesh-feeder\n")
        };
        children(self.daemon(id)?.0.id()).into_iter().find(is_it).context("no queue server runs")
    }

    /// What `mesh` prints there with those arguments and `--json`.
    pub fn json(&self, id: usize, arguments: &str) -> Result<Value> {
        Ok(serde_json::from_str(&shell::read(self.mesh(id, arguments).arg("--json"))?)?)
    }

    /// Waits until every member has a copy of the record and votes, and gives the leader.
    pub fn await_voters(&self) -> Result<usize> {
        eventually("all voters", || {
            let look = || {
                let leader = self.json(0, "record").ok()?["leader"].as_u64()?.try_into().ok()?;
                let record = self.json(leader, "record").ok()?;
                let is_whole = record["voters"].as_array()?.len() == self.daemons.len();
                (is_whole && record["missing_voters"] == 0 && record["leader"] == leader)
                    .then_some(leader)
            };
            Ok(look())
        })
        .with_context(|| {
            let told =
                |id| format!("member {id}: {:?}", self.json(id, "record").map(|it| it.to_string()));
            Vec::from_iter((0..self.daemons.len()).map(told)).join("\n")
        })
    }

    /// The last entry of `mesh queue list --json`.
    pub fn latest_batch(&self) -> Result<Value> {
        let list = shell::read(&mut self.mesh(0, "queue list --json"))?;
        serde_json::from_str::<Vec<Value>>(&list)?.pop().context("there is no batch")
    }
}
