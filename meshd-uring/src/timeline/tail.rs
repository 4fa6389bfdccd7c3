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

fn bucket(wait_ns: u64) -> usize {
    (wait_ns / 1000).checked_ilog2().map_or(0, |log| log as usize + 1).min(WAIT_BUCKETS - 1)
}

/// A bound on the waits of so many in 10,000: the end of a bucket, or else the worst.
pub(crate) fn percentile_us(tail: &TailRecord, per_myriad: u64) -> f64 {
    let (rank, mut seen) = (tail.rounds.saturating_mul(per_myriad).div_ceil(10_000), 0);
    let bounded = &tail.histogram[..WAIT_BUCKETS - 1];
    let bucket = bounded.iter().position(|count| {
        seen += count;
        seen >= rank
    });
    bucket.map_or(f64::MAX, |bucket| f64::from(1 << bucket)).min(tail.worst_ns as f64 / 1e3)
}

#[test]
fn a_percentile_is_the_end_of_its_bucket_and_no_more_than_the_worst() {
    let mut tail = TailRecord { rounds: 1000, worst_ns: 5_000_000, ..blank([0; _], 0) };
    for (wait_ns, count) in [(999, 500), (1000, 490), (63_999, 9), (5_000_000, 1)] {
        tail.histogram[bucket(wait_ns)] += count;
    }
    let bounds = [5000, 5001, 9990, 9999].map(|share| percentile_us(&tail, share));
    assert_eq!(bounds, [1.0, 2.0, 64.0, 5000.0]);
    assert_eq!(bucket(u64::MAX), WAIT_BUCKETS - 1);
}
