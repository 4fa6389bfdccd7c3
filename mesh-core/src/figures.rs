//! Round trips, waits and round counts over the last second.

use core::time::Duration;

use crate::clocks::Clocks;
use crate::ids::nanos;
use crate::{Instant, MemberId};

const SLICE: Duration = Duration::from_millis(100);
/// Ten whole slices, and the one being filled.
const SLICES: usize = 11;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Tally {
    wait_ns: u64,
    rtt_ns: u64,
    rounds: u32,
    echoes: u32,
}

impl Tally {
    const ZERO: Self = Self { wait_ns: 0, rtt_ns: 0, rounds: 0, echoes: 0 };
}

/// One member's last second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Summary {
    pub rtt_us: f32,
    pub wait_us: f32,
    pub rounds: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Figures<const MEMBERS: usize> {
    slices: [[Tally; MEMBERS]; SLICES],
    current: usize,
    current_ends: Instant,
    /// This member's round counter, summed over every group it has been in.
    pub total_rounds: u64,
    /// The rounds completed with each member. Its own counter is at least that.
    pub shared_rounds: [u64; MEMBERS],
    pub clocks: Clocks<MEMBERS>,
}

impl<const MEMBERS: usize> Figures<MEMBERS> {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            // A constant is written straight to its place. A loop would fill a copy on the stack.
            slices: const { [[Tally::ZERO; MEMBERS]; SLICES] },
            current: 0,
            current_ends: now.next_multiple_of(SLICE),
            total_rounds: 0,
            shared_rounds: [0; MEMBERS],
            clocks: Clocks::new(),
        }
    }

    pub(crate) fn poll_at(&self) -> Instant {
        self.current_ends
    }

    pub(crate) fn poll(&mut self, now: Instant) {
        for _ in 0..SLICES {
            if now >= self.current_ends {
                self.current = (self.current + 1) % SLICES;
                self.slices[self.current].fill(Tally::ZERO);
                self.current_ends = self.current_ends + SLICE;
            }
        }
        self.current_ends = now.next_multiple_of(SLICE);
    }

    pub(crate) fn record_round(&mut self, member: MemberId, wait: Duration) {
        let tally = &mut self.slices[self.current][member.index()];
        tally.wait_ns = tally.wait_ns.saturating_add(nanos(wait));
        tally.rounds = tally.rounds.saturating_add(1);
        self.shared_rounds[member.index()] += 1;
    }

    pub(crate) fn record_echo(&mut self, member: MemberId, rtt: Duration) {
        let tally = &mut self.slices[self.current][member.index()];
        tally.rtt_ns = tally.rtt_ns.saturating_add(nanos(rtt));
        tally.echoes = tally.echoes.saturating_add(1);
    }

    pub(crate) fn summary(&self, now: Instant, member: MemberId) -> Summary {
        let sum = |field: fn(&Tally) -> u64| {
            let values = self.slices.iter().map(|slice| field(&slice[member.index()]));
            values.fold(0, u64::saturating_add)
        };
        let mean_us = |ns: u64, count: u64| ns as f32 / count.max(1) as f32 / 1e3;
        let rounds = sum(|tally| tally.rounds.into());
        // As much of the oldest slice has left the last second as the current one has filled.
        let oldest = self.slices[(self.current + 1) % SLICES][member.index()].rounds;
        let filled = SLICE.saturating_sub(self.current_ends - now);
        let expired = u64::from(oldest) * nanos(filled) / nanos(SLICE);
        Summary {
            rtt_us: mean_us(sum(|tally| tally.rtt_ns), sum(|tally| tally.echoes.into())),
            wait_us: mean_us(sum(|tally| tally.wait_ns), rounds),
            rounds: u32::try_from(rounds - expired).unwrap_or(u32::MAX),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PEER: MemberId = MemberId::FIRST;

    fn at(ms: u64) -> Instant {
        Instant(ms * 1_000_000)
    }

    #[test]
    fn a_steady_rate_reads_the_same_at_any_moment_and_fades_in_a_second() {
        let mut figures = Figures::<1>::new(at(0));
        for ms in 0..3000 {
            figures.poll(at(ms));
            if ms >= 1000 {
                assert_eq!(figures.summary(at(ms), PEER).rounds, 1000, "at {ms} ms");
            }
            figures.record_round(PEER, Duration::from_micros(if ms % 2 == 0 { 0 } else { 40 }));
            figures.record_echo(PEER, Duration::from_micros(7));
        }
        figures.poll(at(3500));
        let fading = Summary { rtt_us: 7.0, wait_us: 20.0, rounds: 500 };
        assert_eq!(figures.summary(at(3500), PEER), fading);
        figures.poll(at(60_000));
        let idle = Summary { rtt_us: 0.0, wait_us: 0.0, rounds: 0 };
        assert_eq!(figures.summary(at(60_000), PEER), idle);
    }
}
