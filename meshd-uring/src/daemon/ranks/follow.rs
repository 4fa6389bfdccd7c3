//! Moves a daemon that shares its core with a stranger to the core of a rank that waits for it.
//!
//! Where cores are few, a short call is quickest if a rank and its daemon take turns on one. Linux does not
//! know that they belong together, and is slow to move threads that never sleep.

use std::time::Duration;

use mesh_core::Instant;
use meshd_base::spinner::involuntary_switches;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

/// Between two looks, each of which is a system call.
const PERIOD: Duration = Duration::from_millis(4);
/// A daemon that loses its core this often is taking turns with a thread that spins.
const TURN: Duration = Duration::from_micros(200);

#[derive(Default)]
pub(super) struct Follower {
    looked_at: Instant,
    switches: u64,
}

impl Follower {
    /// The rank on the core `wanted` has just sent something. `all` has the cores of all ranks on this member.
    pub(super) fn follow(
        &mut self,
        now: Instant,
        wanted: usize,
        mut all: impl Iterator<Item = usize>,
    ) {
        if now - self.looked_at < PERIOD {
            return;
        }
        let switches = involuntary_switches();
        let here = sched_getcpu();
        if self.takes_turns(now, switches) && all.all(|core| core != here) {
            // Without the move, calls are only slower.
            let _ = move_to(wanted);
        }
    }

    /// Since the last look.
    fn takes_turns(&mut self, now: Instant, switches: u64) -> bool {
        let span = now - std::mem::replace(&mut self.looked_at, now);
        let count = switches.saturating_sub(std::mem::replace(&mut self.switches, switches));
        u128::from(count) * TURN.as_nanos() >= span.as_nanos()
    }
}

/// Only if this thread may run there. Linux is free to move it on afterwards.
fn move_to(core: usize) -> rustix::io::Result<()> {
    let allowed = sched_getaffinity(None)?;
    if core < CpuSet::MAX_CPU && allowed.is_set(core) {
        let mut only = CpuSet::new();
        only.set(core);
        sched_setaffinity(None, &only)?;
        sched_setaffinity(None, &allowed)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_frequent_switches_are_turns() {
        let mut follower = Follower::default();
        let looks = [(4, 2), (8, 100), (12, 101), (1000, 1000), (1004, 1020)];
        let found =
            looks.map(|(ms, switches)| follower.takes_turns(Instant(ms * 1_000_000), switches));
        assert_eq!(found, [false, true, false, false, true]);
    }

    #[test]
    fn a_move_neither_narrows_nor_widens_the_allowed_cores() {
        let before = sched_getaffinity(None).unwrap();
        let here = sched_getcpu();
        move_to(here).unwrap();
        assert_eq!(sched_getaffinity(None).unwrap(), before);

        let mut pinned = CpuSet::new();
        pinned.set(here);
        sched_setaffinity(None, &pinned).unwrap();
        for core in [here ^ 1, usize::MAX] {
            move_to(core).unwrap();
            assert_eq!((sched_getcpu(), sched_getaffinity(None).unwrap()), (here, pinned));
        }
    }
}
