//! A run's progress on standard error: a live line on a terminal, and a line a second elsewhere.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::ProgressBar;
use mesh_core::MemberId;
use meshd_client::control::Status;

use crate::cli::note;
use crate::cli::status::{NO_QUORUM, waiting_for};
use crate::programs::coordinator::Observer;

/// Says so of a step that has taken long enough to be worth a mention.
pub(super) fn stuck_for(busy: Duration) -> Option<String> {
    (busy.as_secs() >= 2).then(|| format!("in one step for {} s", busy.as_secs()))
}

/// What a program has printed, with its member before each line.
pub(super) fn tagged(member: MemberId, lines: &str) -> String {
    lines.split_inclusive('\n').map(|line| format!("[{member}] {line}")).collect()
}

pub(super) struct Progress {
    program: String,
    line: ProgressBar,
    began: Instant,
    logged_at: Instant,
    logged: String,
}

impl Progress {
    pub(super) fn new(program: &str) -> Self {
        let (line, now) = (ProgressBar::new_spinner(), Instant::now());
        Self { program: program.into(), line, began: now, logged_at: now, logged: String::new() }
    }
}

impl Observer for Progress {
    fn say(&self, news: &str) {
        self.line.suspend(|| note(&format!("{}: {news}", self.program)));
    }

    fn relay(&self, member: MemberId, lines: &str) {
        self.line.suspend(|| _ = io::stderr().write_all(tagged(member, lines).as_bytes()));
    }

    fn show(
        &mut self,
        steps: Option<u64>,
        busy: &BTreeMap<MemberId, Duration>,
        status: &Result<Status>,
    ) {
        let stage = steps.map_or("loading".into(), |steps| format!("step {steps}"));
        let stuck = |(member, &busy)| Some(format!("member {member} is {}", stuck_for(busy)?));
        let hitch = match status {
            Ok(status) if status.quorum => {
                busy.iter().find_map(stuck).or_else(|| waiting_for(status))
            }
            Ok(_) => Some(NO_QUORUM.into()),
            Err(error) => Some(error.to_string()),
        };
        let state = hitch.map_or(stage.clone(), |hitch| format!("{stage}; {hitch}"));
        self.line.set_message(format!("{}: {state}", self.program));
        let due = self.logged_at.elapsed() >= Duration::from_secs(1) && state != self.logged;
        if self.line.is_hidden() && due {
            self.say(&state);
            (self.logged_at, self.logged) = (Instant::now(), state);
        }
    }

    fn finish(&self, steps: u64) {
        self.say(&format!(
            "done after {steps} steps, in {:.3} s",
            self.began.elapsed().as_secs_f64()
        ));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.line.finish_and_clear();
    }
}
