//! The sums behind one record of the tail table.

use std::time::Duration;

use mesh_core::limits::MAX_GROUP_NAME;
use mesh_core::status::{TailRecord, WAIT_BUCKETS};
use mesh_core::{Arrival, Instant, Round};
use zerocopy::FromZeros;

pub(super) fn blank(group: [u8; MAX_GROUP_NAME], member: u32) -> TailRecord {
    TailRecord { group, member, ..TailRecord::new_zeroed() }
}

/// `first` is when the round's first part came. Says whether the wait is the worst so far.
pub(super) fn record(
    tail: &mut TailRecord,
    round: Round,
    (start, first): (Instant, Instant),
    arrival: &Arrival,
) -> bool {
    // Nobody waits for a part before the round has started here.
    let wait = arrival.at.0.saturating_sub(first.max(start).0);
    let computing = u64::try_from(Duration::as_nanos(&arrival.computed)).unwrap_or(u64::MAX);
    tail.rounds += 1;
    tail.missed += u64::from(arrival.skipped);
    tail.histogram[bucket(wait)] += 1;
    tail.computing_ns = tail.computing_ns.wrapping_add(computing);
    tail.transit_ns += arrival.at.0.saturating_sub(start.0).saturating_sub(computing);
    let is_worst = wait > tail.worst_ns;
    if is_worst {
        (tail.worst_ns, tail.worst_round, tail.worst_computing_ns) = (wait, round.0, computing);
    }
    is_worst
}

/// A member that missed the deadline of `round` was still not back after `span`.
pub(super) fn record_absence(tail: &mut TailRecord, round: Round, span: Duration) {
    let span = u64::try_from(span.as_nanos()).unwrap_or(u64::MAX);
    if span > tail.worst_ns {
        (tail.worst_ns, tail.worst_round, tail.worst_computing_ns) = (span, round.0, span);
    }
}

fn bucket(wait_ns: u64) -> usize {
    (wait_ns / 1000).checked_ilog2().map_or(0, |log| log as usize + 1).min(WAIT_BUCKETS - 1)
}

#[test]
fn a_bucket_holds_the_waits_below_a_power_of_two_of_microseconds() {
    assert_eq!([999, 1000, 63_999, 64_000].map(bucket), [0, 1, 6, 7]);
    assert_eq!(bucket(u64::MAX), WAIT_BUCKETS - 1);
}
