//! `mesh run`, with shell scripts for ranks. tests/acceptance has the real MPIs and PyTorch.

mod endings;
pub mod gpus;
mod keeping;
mod lasting;
mod placement;
mod pmi;
mod restarts;
mod streams;
mod surroundings;
mod syncing;
mod usage;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::fleet::Fleet;
use crate::process::{Process, after, eventually, is_running, run};

/// A rank that says who it is in a file, leaves a grandchild in a session of its own, and waits.
const LINGER: &str = r#"setsid sh -c 'sleep 600 & echo $! >> pids; wait' &
echo $$ >> pids; echo $PPID > agent$MESH_MEMBER; echo $$ > rank$MESH_RANK; echo $TMPDIR >> places
exec sleep 600"#;

pub fn fleet(size: usize) -> Fleet {
    Fleet::up(size, &["--slots=2"])
}

/// One member, whose daemon has that `ulimit`.
pub fn under_limit(limit: &str, flags: &[&str]) -> Fleet {
    let mut fleet = Fleet::new(1);
    fleet.start_as(0, &mut after(&format!("ulimit {limit}"), &fleet.daemon(0, flags)));
    fleet.await_states(0, &["up"]);
    fleet
}

impl Fleet {
    /// Where the ranks run.
    pub fn work(&self) -> PathBuf {
        let work = self.root.path().join("work");
        fs::create_dir_all(&work).unwrap();
        work
    }

    /// `mesh` with these words at member 0, in that directory.
    pub fn call(&self, words: &str) -> Command {
        let mut command = self.mesh(0);
        command.current_dir(self.work()).args(words.split_whitespace());
        command
    }

    pub fn script(&self, flags: &str, script: &str) -> Command {
        let mut command = self.call(&format!("run {flags}"));
        command.args(["sh", "-c", script]);
        command
    }

    /// What the ranks print, sorted.
    #[track_caller]
    pub fn lines(&self, flags: &str, script: &str) -> Vec<String> {
        sorted(&run(&mut self.script(flags, script)).success())
    }

    #[track_caller]
    pub fn json(&self, words: &str) -> Value {
        serde_json::from_str(&run(self.call(words).arg("--json")).success()).unwrap()
    }

    #[track_caller]
    pub fn await_lines(&self, file: &str, count: usize) -> Vec<String> {
        eventually(&format!("{count} lines in {file}"), || {
            let text = fs::read_to_string(self.work().join(file)).ok()?;
            (text.matches('\n').count() >= count).then(|| text.lines().map(String::from).collect())
        })
    }

    #[track_caller]
    pub fn pid_in(&self, file: &str) -> u64 {
        self.await_lines(file, 1)[0].parse().unwrap()
    }

    /// The files in a member's store.
    pub fn large_contents(&self, id: usize) -> Vec<PathBuf> {
        let files = fs::read_dir(self.state_dir(id).join("store/large")).into_iter().flatten();
        files.map(|it| it.unwrap().path()).collect()
    }

    /// Returns once all of its processes are there.
    fn linger(&self, ranks: usize, flags: &str) -> Process {
        let job = Process::start(&mut self.script(&format!("-n {ranks} {flags}"), LINGER));
        self.await_lines("pids", 2 * ranks);
        self.await_lines("places", ranks);
        job
    }

    /// Of what [`linger`](Self::linger) started.
    fn is_clear(&self) -> bool {
        self.await_lines("pids", 0).iter().all(|pid| !is_running(pid.parse().unwrap()))
            && self.await_lines("places", 0).iter().all(|place| !fs::exists(place).unwrap())
    }
}

pub fn sorted(text: &str) -> Vec<String> {
    let mut lines: Vec<_> = text.lines().map(String::from).collect();
    lines.sort();
    lines
}

/// The folder that a line of `stderr` names.
#[track_caller]
pub fn set_aside(stderr: &str) -> PathBuf {
    let (_, rest) = stderr.split_once("the other version is in \"").expect(stderr);
    rest.split('"').next().unwrap().into()
}
