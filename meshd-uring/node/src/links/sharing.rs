//! The loop's part in links through shared memory: looking for their frames, and sleeping beside them.

use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use mesh_core::{Instant, MemberId, MemberSet};

use super::transport::{Context, SharedMemory};
use super::{Links, RoundLink};

impl Links {
    /// The peers whose rounds go through shared memory.
    pub fn sharing(&self) -> MemberSet {
        self.sharing
    }

    fn each_shared(&mut self, mut work: impl FnMut(&mut SharedMemory)) {
        for peer in self.sharing.iter() {
            let round = self.peers[peer.index()].round.as_mut();
            if let Some(shared) = round.and_then(|round| round.transport.shared_memory()) {
                work(shared);
            }
        }
    }

    /// Submits, and waits up to `patience` for a completion or for news in shared memory.
    pub(crate) fn wait(&mut self, patience: Duration) {
        if patience.is_zero() || self.sharing.is_empty() {
            return self.ring.enter(patience);
        }
        self.each_shared(|shared| shared.set_asleep(true));
        // Pairs with the fence in `SharedMemory::wake_peer`.
        fence(Ordering::SeqCst);
        let mut has_news = false;
        self.each_shared(|shared| has_news |= shared.has_news());
        self.ring.enter(if has_news { Duration::ZERO } else { patience });
        self.each_shared(|shared| shared.set_asleep(false));
    }

    /// Gives the core what has come through shared memory, and says whether there was anything.
    pub(crate) fn poll_shared(&mut self, now: Instant) -> bool {
        self.sharing.iter().filter(|&peer| self.poll_peer(now, peer)).count() > 0
    }

    pub(super) fn poll_peer(&mut self, now: Instant, peer: MemberId) -> bool {
        let Self { ring, core, peers, .. } = self;
        let Some(RoundLink { link, transport }) = &mut peers[peer.index()].round else {
            return false;
        };
        let Some(shared) = transport.shared_memory() else { return false };
        let (id, polled) = (link.id, shared.poll(Context { link, ring, core, peer, now }));
        polled.unwrap_or_else(|fault| {
            self.fail(now, peer, id, fault);
            true
        })
    }
}
