//! Putting two members' recordings on one clock, with nothing but the recordings.
//!
//! No part arrives before it was published. So every round bounds the difference of two clocks
//! from both sides, and the quickest parts bound it best. Clocks drift, so a bound slackens with
//! its distance in time.

use std::collections::BTreeMap;

use super::recorder::Row;

/// Clocks drift apart by less than a nanosecond in this many.
const DRIFT: i64 = 10_000;

/// One member's rows of one group, by epoch and round.
pub(super) type Rows<'a> = BTreeMap<(u64, u64), Row<'a>>;

/// How far a member's clock is ahead of the reference, at moments on that clock in their order.
pub(super) struct Offsets(Vec<(i64, i64)>);

impl Offsets {
    pub(super) fn constant(ahead: i64) -> Self {
        Self(vec![(0, ahead)])
    }

    /// `None` if they have no round in common.
    pub(super) fn between(reference: (usize, &Rows), other: (usize, &Rows)) -> Option<Self> {
        let bounds = |(key, theirs): (_, &Row)| {
            let ours = reference.1.get(key)?;
            let difference = |member| Some(theirs.arrival(member)? - ours.arrival(member)?);
            Some((theirs.end, difference(other.0)?, difference(reference.0)?))
        };
        let mut bounds: Vec<_> = other.1.iter().filter_map(bounds).collect();
        bounds.sort_unstable();
        for _both_ways in 0..2 {
            for index in 1..bounds.len() {
                let ((then, least, most), bound) = (bounds[index - 1], &mut bounds[index]);
                let slack = (bound.0 - then).abs() / DRIFT;
                (bound.1, bound.2) = (bound.1.max(least - slack), bound.2.min(most + slack));
            }
            bounds.reverse();
        }
        let offsets = bounds.into_iter().map(|(at, least, most)| (at, least.midpoint(most)));
        Some(Self(offsets.collect())).filter(|offsets| !offsets.0.is_empty())
    }

    /// At the nearest moment that is known.
    pub(super) fn at(&self, time: i64) -> i64 {
        let after = self.0.partition_point(|&(at, _)| at < time);
        let around = self.0.iter().skip(after.saturating_sub(1)).take(2);
        around.min_by_key(|(at, _)| at.abs_diff(time)).map_or(0, |&(_, ahead)| ahead)
    }
}
