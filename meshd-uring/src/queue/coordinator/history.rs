//! What the coordinator has learnt of a member. No I/O.

use std::time::{Duration, Instant};

/// Failures in a row after which a member is on probation, if another does better.
const STREAK: u32 = 3;
const FIRST_REST: Duration = Duration::from_millis(100);
/// Also how long a failure is held against it.
const LONGEST_REST: Duration = Duration::from_secs(600);
/// The weight of the latest task in a mean.
const RECENT: f64 = 0.3;

#[derive(Clone, Copy, Debug)]
pub(super) struct History {
    failure_rate: f64,
    streak: u32,
    failed_at: Option<Instant>,
    rest: Duration,
    /// How much faster than the fleet's mean it does the same work.
    pub speed: f64,
}

impl Default for History {
    fn default() -> Self {
        Self { failure_rate: 0.0, streak: 0, failed_at: None, rest: Duration::ZERO, speed: 1.0 }
    }
}

impl History {
    /// `pace` is the batch's mean duration over this task's, where other members have a part in that.
    pub(super) fn succeed(&mut self, pace: Option<f64>) {
        (self.failure_rate, self.streak, self.rest) =
            (self.failure_rate * (1.0 - RECENT), 0, Duration::ZERO);
        self.speed += pace.map_or(0.0, |pace| RECENT * (pace.clamp(0.1, 10.0) - self.speed));
    }

    /// Where all fail, the fault is the tasks', and nobody rests.
    pub(super) fn fail(&mut self, now: Instant, another_is_sound: bool) {
        self.failure_rate += RECENT * (1.0 - self.failure_rate);
        (self.streak, self.failed_at) = (self.streak.saturating_add(1), Some(now));
        if self.is_failing() && another_is_sound {
            self.rest = (2 * self.rest).clamp(FIRST_REST, LONGEST_REST);
        }
    }

    pub(super) fn is_reliable(&self, now: Instant) -> bool {
        self.failure_rate < 0.5 || self.failed_at.is_none_or(|at| now - at >= LONGEST_REST)
    }

    pub(super) fn is_failing(&self) -> bool {
        self.streak >= STREAK
    }

    pub(super) fn rests(&self, now: Instant) -> bool {
        self.failed_at.is_some_and(|at| now < at + self.rest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_that_keeps_failing_rests_ever_longer_until_it_succeeds() {
        let (mut history, now) = (History::default(), Instant::now());
        history.fail(now, true);
        assert!(history.is_reliable(now) && !history.rests(now));
        (0..5).for_each(|_| history.fail(now, true));
        assert!(!history.is_reliable(now) && history.is_reliable(now + LONGEST_REST));
        assert!(history.rests(now + 7 * FIRST_REST) && !history.rests(now + 8 * FIRST_REST));
        (0..2).for_each(|_| history.succeed(None));
        assert!(history.is_reliable(now) && !history.rests(now) && !history.is_failing());
        (0..50).for_each(|_| history.fail(now, false));
        assert!(!history.rests(now));
    }
}
