//! The fleet's record: work outlives the member that took it, and the record its own troubles.

mod after;
mod jobs;
mod line;
mod queue;
mod upkeep;

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::fleet::Fleet;
use crate::process::{Ended, children, eventually, is_running, run, signal};

const FLAGS: &[&str] = &["--slots=1"];

impl Fleet {
    /// `mesh` with these words at that member.
    fn at(&self, id: usize, words: &str) -> Ended {
        run(self.mesh(id).current_dir(self.work()).args(words.split_whitespace()))
    }

    #[track_caller]
    fn json_at(&self, id: usize, words: &str) -> Value {
        serde_json::from_str(&self.at(id, &format!("{words} --json")).success()).unwrap()
    }

    /// Waits until exactly these members vote, and gives the leader.
    #[track_caller]
    fn await_voters(&self, voters: &[usize]) -> usize {
        eventually(&format!("the voters {voters:?}"), || {
            // For a moment, a member still names a leader that has just died or stepped down.
            let named = &self.json_at(voters[0], "record")["leader"];
            let leader = voters.iter().copied().find(|&voter| *named == voter)?;
            let record = self.json_at(leader, "record");
            let is_settled = record["leader"] == leader && record["missing_voters"] == 0;
            (is_settled && record["voters"] == json!(voters)).then_some(leader)
        })
    }

    /// It is killed, and its disk is lost.
    fn wipe(&mut self, id: usize) {
        let helpers = children(self.process(id).pid());
        self.signal(id, Signal::KILL);
        eventually("its end", || helpers.iter().all(|&pid| !is_running(pid)).then_some(()));
        eventually("the removal", || fs::remove_dir_all(self.state_dir(id)).ok());
    }

    fn kill_server(&mut self, id: usize) {
        let server = self.server_of(id);
        signal(server, Signal::KILL);
        eventually("its end", || (!is_running(server)).then_some(()));
    }

    fn stop_all(&mut self, size: usize) {
        self.at(0, "down").success();
        (0..size).for_each(|id| _ = self.process(id).wait());
    }

    fn start_all(&mut self, size: usize, flags: &[&str]) {
        (0..size).for_each(|id| self.start(id, flags));
        (0..size).for_each(|id| drop(self.await_states(id, &vec!["up"; size])));
    }
}
