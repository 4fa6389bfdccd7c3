//! When to dial one peer, and at which of its addresses.

use super::End;
use super::timeouts::{MILLISECOND, SECOND, Timeouts};
use crate::Instant;

/// Short, because a refusal right after a break is how a killed member is found out.
pub(super) const FIRST_BACKOFF: u64 = MILLISECOND / 4;
/// Each attempt costs both ends a handshake, and none succeeds until a person has acted.
const AFTER_DISAGREEMENT: u64 = SECOND;

/// A pass tries each address at once after the one before. The waits lie between passes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Backoff {
    pub dial_at: Instant,
    /// The wait after this pass.
    wait: u64,
    pub addresses: usize,
    /// The address that this pass has come to, and the greatest end at those before it.
    pub address: usize,
    end: End,
}

impl Backoff {
    pub(super) const fn new() -> Self {
        Self {
            dial_at: Instant(0),
            wait: FIRST_BACKOFF,
            addresses: 1,
            address: 0,
            end: End::NoRoute,
        }
    }

    /// Past dials no longer count.
    pub(super) fn start_over(&mut self, dial_at: Instant) {
        *self = Self { dial_at, addresses: self.addresses, ..Self::new() };
    }

    pub(super) fn link_ended(&mut self, now: Instant, end: End) {
        self.start_over(now.plus_nanos(if end == End::Disagreed { AFTER_DISAGREEMENT } else { 0 }));
    }

    /// Plans the next dial. If that was the last of a pass, returns how the pass ended.
    pub(super) fn dial_ended(
        &mut self,
        now: Instant,
        end: End,
        timeouts: &Timeouts,
    ) -> Option<End> {
        let end = end.max(self.end);
        if self.address + 1 < self.addresses {
            (self.dial_at, self.address, self.end) = (now, self.address + 1, end);
            return None;
        }
        let longest = timeouts.longest_backoff;
        // A peer that is not running dials us when it starts, and our dial would only cross its.
        let wait = if end == End::Refused && timeouts.surely_listens {
            self.wait.max(4 * longest).min(8 * longest)
        } else {
            self.wait.min(longest)
        };
        self.start_over(now.plus_nanos(if end == End::Disagreed {
            AFTER_DISAGREEMENT
        } else {
            wait
        }));
        self.wait = 2 * wait;
        Some(end)
    }
}
