//! How far each peer's clock is from ours, by the echoes of heartbeats.

use crate::ids::nanos;
use crate::{Instant, MemberId};

/// A reading's doubt grows by a nanosecond in this many, so that a later one soon replaces it.
const AGEING: u64 = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Reading {
    /// Its clock less ours, wrapping.
    ahead: u64,
    /// Half the round trip: the echo was sent at some moment within it.
    doubt: u64,
    taken: Instant,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Clocks<const MEMBERS: usize>([Option<Reading>; MEMBERS]);

impl<const MEMBERS: usize> Clocks<MEMBERS> {
    pub(crate) const fn new() -> Self {
        Self([None; MEMBERS])
    }

    /// `peer` answered our `ping` when its clock read `theirs`.
    pub(crate) fn record(&mut self, now: Instant, peer: MemberId, ping: Instant, theirs: Instant) {
        let (best, doubt) = (&mut self.0[peer.index()], nanos(now - ping) / 2);
        if best.is_none_or(|best| doubt <= best.doubt + nanos(now - best.taken) / AGEING) {
            *best =
                Some(Reading { ahead: theirs.0.wrapping_sub(now.0 - doubt), doubt, taken: now });
        }
    }

    pub(crate) fn forget(&mut self, peer: MemberId) {
        self.0[peer.index()] = None;
    }

    /// What our clock reads when `peer`'s reads `theirs`.
    pub(crate) fn translate(&self, peer: MemberId, theirs: u64) -> Option<u64> {
        self.0[peer.index()].map(|reading| theirs.wrapping_sub(reading.ahead))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_echo_counts_only_once_the_quick_one_is_old() {
        let (mut clocks, peer) = (Clocks::<1>::new(), MemberId::FIRST);
        let mut echo = |ping: u64, there: u64, back: u64| {
            clocks.record(
                Instant(ping + there + back),
                peer,
                Instant(ping),
                Instant(ping + there - 500),
            );
            clocks.translate(peer, 0)
        };
        assert_eq!(echo(1000, 10, 10), Some(500));
        assert_eq!(echo(2000, 90, 10), Some(500));
        assert_eq!(echo(5_000_000, 90, 10), Some(460));
    }
}
