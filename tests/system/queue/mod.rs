//! `mesh queue`, and the library's workers.

mod batches;
mod failures;
mod placement;
mod storage;
mod tasks;
mod workers;

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::fleet::Fleet;
use crate::process::{children, eventually, run};

/// A task that says that it runs, and waits to be let go.
pub const GATED: &str = "echo $$ >> started; until [ -e go ]; do sleep 0.01; done";

impl Fleet {
    pub fn submission(&self, flags: &str, script: &str) -> Command {
        let mut command = self.call(&format!("queue submit {flags} --"));
        command.args(["sh", "-c", script]);
        command
    }

    /// Returns the batch's id.
    #[track_caller]
    pub fn submit(&self, flags: &str, script: &str) -> String {
        run(&mut self.submission(flags, script)).success().trim().into()
    }

    /// The standard output of `mesh queue WORDS`.
    #[track_caller]
    pub fn queue(&self, words: &str) -> String {
        run(&mut self.call(&format!("queue {words}"))).success()
    }

    /// One field of each of its tasks.
    #[track_caller]
    pub fn column(&self, batch: &str, key: &str) -> Vec<Value> {
        let tasks = self.json(&format!("queue list {batch}"));
        tasks.as_array().unwrap().iter().map(|task| task[key].clone()).collect()
    }

    #[track_caller]
    pub fn await_batch(&self, batch: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(&format!("a state of batch {batch}"), || {
            let all: Vec<Value> =
                serde_json::from_str(&run(&mut self.call("queue list --json")).stdout).ok()?;
            all.into_iter().find(|it| it["id"] == batch).filter(&holds)
        })
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.work().join(name), bytes).unwrap();
    }

    pub fn server_of(&mut self, id: usize) -> u64 {
        let daemon = self.process(id).pid();
        let is_it = |pid: &u64| {
            fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"mesh-feeder\n")
        };
        eventually("a queue server", || children(daemon).into_iter().find(is_it))
    }
}
