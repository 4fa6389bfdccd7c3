//! Busy waiting that gives way when the core is shared, perhaps with the very thread it waits for.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mesh_core::Instant;
use nix::sys::resource::{UsageWho, getrusage};

use crate::clock;

/// A sleep ends this long before what must be on time, since timers are late.
pub const WAKE_EARLY: Duration = Duration::from_micros(150);
/// With a core to ourselves, how long to spin before checking that it is still ours.
const YIELD_PERIOD: Duration = Duration::from_micros(30);
/// Each time that another thread got the core buys this many yields, up to a bound.
const YIELDS_PER_SWITCH: u64 = 4;
const MOST_YIELDS: u64 = 256;

/// One thread uses it at a time.
#[derive(Default)]
pub struct Spinner {
    yielded_at: AtomicU64,
    /// How many more pauses yield, because another thread wanted the core.
    yields_left: AtomicU64,
    switches: AtomicU64,
}

impl Spinner {
    /// A wait begins.
    #[inline]
    pub fn restart(&self, now: Instant) {
        self.yielded_at.store(now.0, Relaxed);
    }

    /// One pass of a wait. Returns how long it was off the core.
    #[inline]
    pub fn pause(&self, now: Instant) -> Duration {
        let yields_left = self.yields_left.load(Relaxed);
        if yields_left == 0 && now - Instant(self.yielded_at.load(Relaxed)) < YIELD_PERIOD {
            std::hint::spin_loop();
            return Duration::ZERO;
        }
        // Not through libc, whose pages would be two more misses after each switch.
        rustix::thread::sched_yield();
        let back = clock::now();
        self.restart(back);
        let yields_left = if yields_left > 1 { yields_left - 1 } else { self.yields_earned() };
        self.yields_left.store(yields_left, Relaxed);
        back - now
    }

    /// The kernel's count decides. A yield's duration does not tell: on a busy virtual machine
    /// one that lets nobody run can take as long as one that does.
    fn yields_earned(&self) -> u64 {
        let switches = involuntary_switches();
        let since = switches.saturating_sub(self.switches.swap(switches, Relaxed));
        (since * YIELDS_PER_SWITCH).min(MOST_YIELDS)
    }
}

/// How often this thread has lost its core to another, in a yield or otherwise.
pub fn involuntary_switches() -> u64 {
    let usage = getrusage(UsageWho::RUSAGE_THREAD);
    usage.map_or(0, |usage| usage.involuntary_context_switches().unsigned_abs())
}
