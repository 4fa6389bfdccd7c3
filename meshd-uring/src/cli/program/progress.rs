//! A run's progress on standard error: a live line on a terminal, and a line a second elsewhere.

use std::time::{Duration, Instant};

use indicatif::ProgressBar;

use crate::cli::note;

/// Says so of a step that has taken long enough to be worth a mention.
pub(crate) fn stuck_for(busy: Duration) -> Option<String> {
    (busy.as_secs() >= 2).then(|| format!("in one step for {} s", busy.as_secs()))
}

pub(crate) struct Progress {
    program: String,
    line: ProgressBar,
    began: Instant,
    logged_at: Instant,
    logged: String,
}

impl Progress {
    pub(crate) fn new(program: &str) -> Self {
        let (line, now) = (ProgressBar::new_spinner(), Instant::now());
        Self { program: program.into(), line, began: now, logged_at: now, logged: String::new() }
    }

    pub(crate) fn say(&self, news: &str) {
        self.line.suspend(|| note(&format!("{}: {news}", self.program)));
    }

    pub(crate) fn show(&mut self, state: String) {
        self.line.set_message(format!("{}: {state}", self.program));
        let due = self.logged_at.elapsed() >= Duration::from_secs(1) && state != self.logged;
        if self.line.is_hidden() && due {
            self.say(&state);
            (self.logged_at, self.logged) = (Instant::now(), state);
        }
    }

    pub(crate) fn finish(&self, steps: u64) {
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
