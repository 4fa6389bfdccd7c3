//! When a paced group's rounds start.
//!
//! Round n starts at `origin + n * period` on the clock of one participant, the timekeeper. The
//! others translate that to their own clocks. So the schedule neither drifts nor comes apart, and
//! it outlives the timekeeper. Times here wrap, since round 0 may lie before a clock's zero.

use core::time::Duration;

use crate::clocks::Clocks;
use crate::ids::nanos;
use crate::{Instant, MemberId, MemberSet, Round};

/// A group that has fallen further behind than this gives those starts up.
const MAX_ARREARS: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Schedule {
    /// On our clock.
    origin: Option<u64>,
    /// The timekeeper, if that is another, and the origin on its clock.
    heard: Option<(MemberId, u64)>,
    /// As the timekeeper: the others, and those of them that have yet to be told.
    followers: Option<MemberSet>,
    untold: MemberSet,
    /// Any start that a later one has overtaken is given up.
    pub skips_overruns: bool,
}

impl Schedule {
    /// Each roll call chooses the timekeeper anew.
    pub(super) fn freeze(&mut self) {
        *self =
            Self { origin: self.origin, skips_overruns: self.skips_overruns, ..Self::default() };
    }

    pub(super) fn keep_time_for(&mut self, followers: MemberSet) {
        (self.followers, self.untold) = (Some(followers), followers);
    }

    pub(super) fn hear(&mut self, timekeeper: MemberId, origin: u64) {
        self.heard = Some((timekeeper, origin));
    }

    pub(super) fn rewind(&mut self, peer: MemberId) {
        self.untold = self.untold.with(peer) & self.followers.unwrap_or_default();
    }

    /// The origin, if `peer` has yet to be told it.
    pub(super) fn news_for(&self, peer: MemberId) -> Option<u64> {
        self.origin.filter(|_| self.untold.contains(peer))
    }

    pub(super) fn mark_told(&mut self, peer: MemberId) {
        self.untold.take(peer);
    }

    /// The start of `round`, when the one before has just ended.
    pub(super) fn start<const MEMBERS: usize>(
        &mut self,
        now: Instant,
        (round, period): (Round, Duration),
        clocks: &Clocks<MEMBERS>,
    ) -> Instant {
        let period = nanos(period);
        let elapsed = round.0.wrapping_mul(period);
        let theirs = self.heard.and_then(|(keeper, origin)| clocks.translate(keeper, origin));
        let first = || now.0.wrapping_add(period).wrapping_sub(elapsed);
        let origin = self.origin.insert(theirs.or(self.origin).unwrap_or_else(first));

        let ahead = origin.wrapping_add(elapsed).wrapping_sub(now.0).cast_signed();
        if ahead >= 0 {
            // The last round had started, so more than a period is an error of translation.
            return now + Duration::from_nanos(period.min(ahead.unsigned_abs()));
        }
        let arrears = ahead.unsigned_abs();
        let most = if self.skips_overruns { period } else { nanos(MAX_ARREARS) };
        if let Some(followers) = self.followers.filter(|_| arrears > most) {
            *origin = origin.wrapping_add(arrears - arrears % period);
            self.untold = followers;
        }
        now
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_arrears_are_made_up_and_long_ones_given_up_in_phase() {
        let (mut schedule, clocks) = (Schedule::default(), Clocks::<1>::new());
        schedule.keep_time_for(MemberSet::EMPTY);
        let mut start = |now_us: u64, round| {
            let paced = (Round(round), Duration::from_millis(1));
            schedule.start(Instant(now_us * 1000), paced, &clocks).0 / 1000
        };
        assert_eq!([start(300, 2), start(1350, 3)], [1300, 2300]);
        assert_eq!([start(4900, 4), start(4950, 5), start(5000, 6)], [4900, 4950, 5300]);
        assert_eq!([start(9_000_000, 7), start(9_000_010, 8)], [9_000_000, 9_000_300]);
    }

    #[test]
    fn a_schedule_that_skips_overruns_makes_none_up() {
        let mut schedule = Schedule { skips_overruns: true, ..Schedule::default() };
        schedule.freeze();
        schedule.keep_time_for(MemberSet::EMPTY);
        let mut start = |now_us: u64, round| {
            let paced = (Round(round), Duration::from_millis(1));
            schedule.start(Instant(now_us * 1000), paced, &Clocks::<1>::new()).0 / 1000
        };
        assert_eq!([start(300, 2), start(1350, 3)], [1300, 2300]);
        assert_eq!([start(9900, 4), start(9950, 5), start(10_350, 6)], [9900, 10_300, 11_300]);
    }
}
