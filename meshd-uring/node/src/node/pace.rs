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
/// About what it takes to yield the core to a participant that only waits, and to get it back.
const SHORT_WAIT: Duration = Duration::from_micros(10);
/// In a run of short rounds, the next part comes this soon after a result.
const NEXT_PART: Duration = Duration::from_micros(5);
/// The most waits between two tries at keeping the core.
const MOST_SKIPS: u32 = 255;

/// A peer's answer to what we have just sent is often only microseconds away, so that wait begins without
/// a yield. But the peer may need this very core, so each wait that lasts longer makes tries rarer.
#[derive(Default)]
struct PeerWait {
    stage: Stage,
    /// How many waits yield at once after the next failure, and how many still do after the last.
    skips: u32,
    skips_left: u32,
}

#[derive(Clone, Copy, Default)]
enum Stage {
    #[default]
    None,
    Spinning(Instant),
    Yielding,
}

impl PeerWait {
    fn keeps_core(&mut self, now: Instant) -> bool {
        self.stage = match self.stage {
            Stage::None if self.skips_left == 0 => Stage::Spinning(now),
            Stage::None => {
                self.skips_left -= 1;
                Stage::Yielding
            }
            Stage::Spinning(since) if now - since >= SHORT_WAIT => {
                self.skips_left = self.skips;
                self.skips = MOST_SKIPS.min(2 * self.skips + 1);
                Stage::Yielding
            }
            stage => stage,
        };
        matches!(self.stage, Stage::Spinning(_))
    }

    fn end(&mut self) {
        if let Stage::Spinning(_) = std::mem::take(&mut self.stage) {
            self.skips /= 4;
        }
    }
}

pub struct Pace {
    poll: Poll,
    worked_at: Instant,
    spinner: Spinner,
    peer_wait: PeerWait,
    deferring_since: Option<Instant>,
    hogged_until: Instant,
}

impl Pace {
    pub(super) fn new(poll: Poll) -> Self {
        let long_ago = Instant::default();
        Self {
            poll,
            worked_at: long_ago,
            spinner: Spinner::default(),
            peer_wait: PeerWait::default(),
            deferring_since: None,
            hogged_until: long_ago,
        }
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

    /// Whether this turn's new receives may wait for the next round's send, which saves a system call. The
    /// wait has a bound of its own, since rounds with no peer bring no send.
    #[inline]
    pub(super) fn defers_receives(&mut self, now: Instant, is_between_rounds: bool) -> bool {
        let since = self.deferring_since.unwrap_or(now).min(self.worked_at);
        let defers = is_between_rounds && now - since < NEXT_PART;
        self.deferring_since = defers.then_some(since);
        defers
    }

    /// No peer owes us an answer.
    #[inline]
    pub(super) fn answered(&mut self) {
        self.peer_wait.end();
    }

    /// A turn that did not sleep found nothing to do. Each of our `neighbours` on this host may have a
    /// turn during a yield, so with many of them a long one shows no hog.
    pub(super) fn idle(&mut self, now: Instant, neighbours: usize, awaits_peer: bool) {
        if self.poll != Poll::Adaptive || awaits_peer && self.peer_wait.keeps_core(now) {
            return std::hint::spin_loop();
        }
        let away = self.spinner.pause(now);
        if away >= HOGGED * u32::try_from(neighbours / 2).unwrap_or(1).max(1) {
            self.hogged_until = now + away + SLEEP_WHEN_HOGGED;
        }
    }
}

#[test]
fn a_wait_keeps_the_core_only_while_that_pays() {
    // Says whether the wait began without a yield.
    let mut wait = PeerWait::default();
    let mut lasting = |span| {
        let began = wait.keeps_core(Instant(0));
        assert_eq!(wait.keeps_core(Instant(0) + span), began && span < SHORT_WAIT);
        wait.end();
        began
    };
    assert!((0..1000).all(|_| lasting(SHORT_WAIT / 2)));
    assert_eq!((0..1000).filter(|_| lasting(SHORT_WAIT)).count(), 11);
    assert_eq!((0..1000).filter(|_| !lasting(SHORT_WAIT / 2)).count(), 23);
}

#[test]
fn receives_wait_only_briefly_however_busy_the_rounds_are() {
    let mut pace = Pace::new(Poll::Adaptive);
    let mut defers = |micros: u64| {
        pace.worked(Instant(1000 * micros));
        pace.defers_receives(Instant(1000 * micros), true)
    };
    assert_eq!([100, 104, 105, 106].map(&mut defers), [true, true, false, true]);
}
