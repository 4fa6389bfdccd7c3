//! Whether an idle loop spins, yields or sleeps.

use std::time::Duration;

use mesh_core::Instant;
use meshd_base::spinner::{Spinner, WAKE_EARLY};

/// How a member waits for its peers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Poll {
    /// Spins while rounds follow each other closely, and sleeps otherwise.
    #[default]
    Adaptive,
    /// Never sleeps. It wants a core of its own.
    Spin,
    /// Always sleeps in the kernel.
    Sleep,
}

/// How long after work more is expected. Waking from a sleep costs a few rounds' time.
const ALERT: Duration = Duration::from_micros(300);
/// A yield that takes this long met a thread that does not yield back. A sleeper preempts such a
/// thread when its packet comes, and a spinner must wait for its turn.
const HOGGED: Duration = Duration::from_millis(1);
const SLEEP_WHEN_HOGGED: Duration = Duration::from_millis(20);

pub struct Pace {
    poll: Poll,
    worked_at: Instant,
    spinner: Spinner,
    hogged_until: Instant,
}

impl Pace {
    pub(super) fn new(poll: Poll) -> Self {
        let long_ago = Instant::default();
        Self { poll, worked_at: long_ago, spinner: Spinner::default(), hogged_until: long_ago }
    }

    /// A round moved.
    #[inline]
    pub fn worked(&mut self, now: Instant) {
        self.worked_at = now;
        self.spinner.restart(now);
    }

    /// What moves now is long, so a sleep costs it nothing, and other processes may need the core.
    pub fn rest(&mut self) {
        self.worked_at = Instant::default();
    }

    #[inline]
    pub fn may_sleep(&self, now: Instant) -> bool {
        match self.poll {
            Poll::Adaptive => now - self.worked_at >= ALERT || now < self.hogged_until,
            Poll::Spin => false,
            Poll::Sleep => true,
        }
    }

    /// Until when a turn may sleep, for what must be done at `due`.
    #[inline]
    pub fn wake_for(&self, due: Instant) -> Instant {
        if self.poll == Poll::Sleep || due < self.hogged_until { due } else { due - WAKE_EARLY }
    }

    /// A turn that did not sleep found nothing to do. Each of our `neighbours` on this host may have a
    /// turn during a yield, so with many of them a long one shows no hog.
    pub(super) fn idle(&mut self, now: Instant, neighbours: usize) {
        if self.poll != Poll::Adaptive {
            return std::hint::spin_loop();
        }
        let away = self.spinner.pause(now);
        if away >= HOGGED * u32::try_from(neighbours / 2).unwrap_or(1).max(1) {
            self.hogged_until = now + away + SLEEP_WHEN_HOGGED;
        }
    }
}
