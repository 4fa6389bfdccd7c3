//! The one clock that counts.

use mesh_core::Instant;
use rustix::time::{ClockId, clock_gettime};

/// `CLOCK_MONOTONIC`, which readers of the status block compare with their own.
#[inline]
pub fn now() -> Instant {
    let time = clock_gettime(ClockId::Monotonic);
    Instant((time.tv_sec * 1_000_000_000 + time.tv_nsec).cast_unsigned())
}

pub const NEVER: Instant = Instant(u64::MAX);
