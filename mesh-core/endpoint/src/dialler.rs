//! When to dial one peer, and what the host has been told of why that fails.

use core::time::Duration;

use mesh_core::Instant;

use crate::Problem;

const FIRST_BACKOFF: Duration = Duration::from_millis(1);
/// A problem takes a person to mend, and each attempt costs both ends a handshake.
const AFTER_A_PROBLEM: Duration = Duration::from_secs(1);

/// The default dials at once.
#[derive(Clone, Copy, Default)]
pub(crate) struct Dialler {
    pub dial_at: Instant,
    misses: u8,
    problem: Option<Problem>,
    untold: bool,
}

impl Dialler {
    pub(crate) fn missed(&mut self, now: Instant, dead_time: Duration) {
        let backoff = FIRST_BACKOFF * 2_u32.saturating_pow(self.misses.into());
        self.dial_at = now + backoff.min(dead_time / 4).max(FIRST_BACKOFF);
        self.misses = self.misses.saturating_add(1);
    }

    pub(crate) fn found(&mut self, now: Instant, problem: Problem) {
        self.untold |= self.problem.replace(problem) != Some(problem);
        self.dial_at = now + AFTER_A_PROBLEM;
    }

    pub(crate) fn take_news(&mut self) -> Option<Problem> {
        self.problem.filter(|_| core::mem::take(&mut self.untold))
    }
}
