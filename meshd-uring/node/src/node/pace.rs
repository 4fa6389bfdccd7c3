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
const PROMPT_ANSWER: Duration = Duration::from_micros(10);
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
            Stage::Spinning(since) if now - since >= PROMPT_ANSWER => {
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
    /// A part of ours awaits the others'.
    is_in_round: bool,
    peer_wait: PeerWait,
    defers_until: Option<Instant>,
    hogged_until: Instant,
}

impl Pace {
    pub(super) fn new(poll: Poll) -> Self {
        let long_ago = Instant::default();
        Self {
            poll,
            worked_at: long_ago,
            spinner: Spinner::default(),
            is_in_round: false,
            peer_wait: PeerWait::default(),
            defers_until: None,
            hogged_until: long_ago,
        }
    }

    /// A round moved.
    #[inline]
    pub fn worked(&mut self, now: Instant) {
        self.worked_at = now;
        self.spinner.restart(now);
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

    /// A participant or a rank has a result, so its next part may follow at once.
    #[inline]
    pub fn expect_part(&mut self, now: Instant) {
        // Not later than was set before, since rounds with no peer bring no send.
        self.defers_until.get_or_insert(now + NEXT_PART);
    }

    /// Whether this turn's new receives may wait for that part's send, which saves a system call.
    #[inline]
    pub(super) fn defers_receives(&mut self, now: Instant) -> bool {
        self.defers_until.take_if(|until| now >= *until);
        self.defers_until.is_some()
    }

    /// The receives have gone to the kernel. Those that follow the next result get their own time.
    #[inline]
    pub(super) fn end_deferral(&mut self) {
        self.defers_until = None;
    }

    /// After each turn's input.
    #[inline]
    pub(super) fn set_in_round(&mut self, is_in_round: bool) {
        self.is_in_round = is_in_round;
        if !is_in_round {
            self.peer_wait.end();
        }
    }

    /// A turn that did not sleep found nothing to do. Each of our `neighbours` on this host may have a
    /// turn during a yield, so with many of them a long one shows no hog.
    pub(super) fn idle(&mut self, now: Instant, neighbours: usize) {
        if self.poll != Poll::Adaptive || self.is_in_round && self.peer_wait.keeps_core(now) {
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
    let mut wait = PeerWait::default();
    // Says whether the wait began without a yield.
    let mut lasting = |span| {
        let began = wait.keeps_core(Instant(0));
        assert_eq!(wait.keeps_core(Instant(0) + span), began && span < PROMPT_ANSWER);
        wait.end();
        began
    };
    assert!((0..1000).all(|_| lasting(PROMPT_ANSWER / 2)));
    let tries: Vec<_> = (0..1000).filter(|_| lasting(PROMPT_ANSWER)).collect();
    assert_eq!(tries, [0, 1, 3, 7, 15, 31, 63, 127, 255, 511, 767]);
    assert!((1000..2000).all(|turn| lasting(PROMPT_ANSWER / 2) == (turn >= 1023)));
}

#[test]
fn receives_wait_only_briefly_however_busy_the_rounds_are() {
    let mut pace = Pace::new(Poll::Adaptive);
    let mut defers = |micros: u64| {
        pace.expect_part(Instant(1000 * micros));
        pace.defers_receives(Instant(1000 * micros))
    };
    assert_eq!([100, 104, 105, 106].map(&mut defers), [true, true, false, true]);
}
