//! A coordinator's right to keep its agents going.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use meshd_base::clock;
use meshd_base::memory::Shared;

/// How long a majority's confirmation holds. A successor waits for this much longer.
pub(super) const LEASE: Duration = Duration::from_secs(2);

/// When it ends, in memory that the leader's server shares with its coordinators.
#[derive(Clone)]
pub(crate) struct Lease(Arc<(Shared, OwnedFd)>);

impl Lease {
    pub(crate) fn create() -> io::Result<Self> {
        Ok(Self(Shared::create("mesh-lease", size_of::<u64>())?.into()))
    }

    pub(crate) fn map(file: OwnedFd) -> io::Result<Self> {
        Ok(Self((Shared::map(&file, size_of::<u64>())?, file).into()))
    }

    pub(crate) fn file(&self) -> &OwnedFd {
        &self.0.1
    }

    fn end(&self) -> &AtomicU64 {
        &self.0.0.long_words(0, 1)[0]
    }

    /// No successor had been elected by `confirmed_at`.
    pub(crate) fn renew(&self, confirmed_at: mesh_core::Instant) {
        self.end().store((confirmed_at + LEASE).0, Relaxed);
    }

    fn holds(&self) -> bool {
        clock::now().0 < self.end().load(Relaxed)
    }
}

/// What a coordinator has whose agents outlive it.
#[derive(Clone, Default)]
pub(crate) struct Mandate {
    /// An agent goes over only to a coordinator whose term is at least its own.
    pub term: u64,
    /// `None` where any successor would be on the same member, and so comes only after our end.
    pub lease: Option<Lease>,
}

impl Mandate {
    pub(crate) fn holds(&self) -> bool {
        self.lease.as_ref().is_none_or(Lease::holds)
    }
}
