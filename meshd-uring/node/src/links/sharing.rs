//! The loop's part in links through shared memory: looking for their frames, and sleeping beside them.

use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use mesh_core::limits::MAX_GROUPS;
use mesh_core::{GroupId, Instant, Malformed, MemberId, MemberSet, Operation, PublishError};
use meshd_base::adaptive_copy::AdaptiveCopy;
use meshd_base::copy::copy_slice;

use super::transport::{Context, SharedMemory, Transport, ring_len};
use super::{Fault, Lendable, Link, Links, Peer, RoundLink};

/// Of a core's second-level cache, if Linux says.
pub(super) fn core_cache_len() -> Option<usize> {
    let size = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index2/size").ok()?;
    Some(size.trim_end().strip_suffix('K')?.parse::<usize>().ok()? << 10)
}

impl Peer {
    #[inline]
    fn shared(&mut self) -> Option<(&mut Link, &mut SharedMemory)> {
        match &mut self.round {
            Some(RoundLink { link, transport: Transport::Shared(shared) }) => Some((link, shared)),
            _ => None,
        }
    }
}

/// The copier of the link to the peer in `sharing`, if there is just one.
#[inline]
fn sole_copier(peers: &mut [Peer], sharing: MemberSet) -> Option<&mut AdaptiveCopy> {
    let peer = sharing.lowest().filter(|_| sharing.len() == 1)?;
    Some(peers[peer.index()].shared()?.1.copier())
}

impl Links {
    /// The peers whose rounds go through shared memory.
    pub fn sharing(&self) -> MemberSet {
        self.sharing
    }

    fn each_shared(&mut self, peers: MemberSet, mut work: impl FnMut(MemberId, &mut SharedMemory)) {
        for peer in peers.iter() {
            if let Some((_, shared)) = self.peers[peer.index()].shared() {
                work(peer, shared);
            }
        }
    }

    /// Submits, and waits up to `patience` for a completion or for news in shared memory.
    #[inline]
    pub(crate) fn wait(&mut self, patience: Duration) {
        if patience.is_zero() || self.sharing.is_empty() {
            return self.ring.enter(patience);
        }
        self.each_shared(self.sharing, |_, shared| shared.set_asleep(true));
        // Pairs with the fence in `wake_shared`.
        fence(Ordering::SeqCst);
        let mut has_news = false;
        self.each_shared(self.sharing, |_, shared| has_news |= shared.has_news());
        self.ring.enter(if has_news { Duration::ZERO } else { patience });
        self.each_shared(self.sharing, |_, shared| shared.set_asleep(false));
    }

    /// Before frames are sent to `peers`, so that the cache misses overlap.
    #[inline]
    pub(super) fn prefetch_shared(&mut self, peers: MemberSet) {
        self.each_shared(peers & self.sharing, |_, shared| shared.prefetch());
    }

    /// Wakes those of `peers` that sleep, and have new frames or new room.
    #[inline]
    pub(super) fn wake_shared(&mut self, peers: MemberSet) {
        let peers = peers & self.sharing;
        if peers.is_empty() {
            return;
        }
        // Pairs with the fence in `wait`: one of us sees the other's store. One serves for all peers.
        fence(Ordering::SeqCst);
        for peer in peers.iter() {
            if let Some((link, shared)) = self.peers[peer.index()].shared() {
                shared.wake_peer(link, &mut self.ring);
            }
        }
    }

    /// Gives the core what has come through shared memory, and says whether there was anything.
    #[inline]
    pub(crate) fn poll_shared(&mut self, now: Instant) -> bool {
        if self.sharing.is_empty() {
            return false;
        }
        // In a pass of its own, so that the cache misses overlap.
        let mut senders = MemberSet::EMPTY;
        self.each_shared(self.sharing, |peer, shared| {
            if shared.has_frames() {
                senders.insert(peer);
            }
        });
        senders.iter().for_each(|peer| self.poll_peer(now, peer));
        self.wake_shared(senders);
        !senders.is_empty()
    }

    pub(super) fn poll_peer(&mut self, now: Instant, peer: MemberId) {
        let Self { ring, core, lender, peers, shared_frame, .. } = self;
        let Some((link, shared)) = peers[peer.index()].shared() else { return };
        let context = Context { link, ring, core, lender, peer, now };
        if let Err(Malformed) = shared.poll(context, shared_frame) {
            let id = link.id;
            self.fail(now, peer, id, Fault::Malformed);
        }
    }

    /// Before its link is closed. The peer may read its ring long afterwards, when we can no longer void anything.
    pub(super) fn stop_sharing(&mut self, peer: MemberId) {
        self.each_shared(MemberSet::EMPTY.with(peer), |_, shared| {
            (0..2 * MAX_GROUPS).for_each(|place| shared.void(place))
        });
        self.sharing.take(peer);
    }

    /// Lets peers on this host read our long parts in the group's memory.
    pub(crate) fn lend(&mut self, group: GroupId, memory: Lendable) {
        self.lender.lend(group, memory);
    }

    /// Before the group leaves that memory.
    pub(crate) fn stop_lending(&mut self, group: GroupId) {
        self.lender.end(group);
    }

    /// As [`Core::next_part`](super::Core::next_part). Call it before writing a part of `len` bytes there,
    /// since it voids the peers' references to that place.
    #[inline]
    pub(crate) fn reclaim_part(&mut self, group: GroupId, len: usize) -> Option<&mut [u8]> {
        let is_lent = self.would_lend(len);
        let next = self.core.next_part(group)?;
        if let Some((place, readers)) = self.lender.reclaim(group, next, is_lent) {
            self.each_shared(readers, |_, shared| shared.void(place));
        }
        self.core.next_part(group)
    }

    /// As [`Core::publish_step`](super::Core::publish_step), for a part that `bytes` begin with.
    #[inline]
    pub(crate) fn publish_step(
        &mut self,
        now: Instant,
        group: GroupId,
        operation: Operation,
        len: usize,
        bytes: &[u8],
    ) -> Result<bool, PublishError> {
        self.reclaim_part(group, len);
        let Self { core, lender, peers, sharing, .. } = self;
        core.publish_step(now, group, operation, len, |from, place| {
            let step = &bytes[from..][..place.len()];
            // A lent part is not copied into the ring, so the link's copier must have its trials here.
            if lender.is_read_in_place(place)
                && let Some(copier) = sole_copier(peers, *sharing)
            {
                copier.copy_slice(place, step);
            } else {
                copy_slice(place, step);
            }
        })
    }

    /// Whether a long part is best copied to its place while it is sent. Between near cores that is slower.
    #[inline]
    pub(crate) fn prefers_late_copy(&mut self, len: usize) -> bool {
        self.sharing.is_empty() || self.is_far_pair() && !self.would_lend(len)
    }

    /// Whether just one peer shares memory with us, and its core is far from ours.
    #[inline]
    fn is_far_pair(&mut self) -> bool {
        sole_copier(&mut self.peers, self.sharing).is_some_and(|it| it.is_non_temporal())
    }

    /// A write to a place that the peer still has in its cache can cost more than a copy into one ring. A part
    /// that is longer than a core's own cache has left it by then, but a far core keeps it in its last level.
    #[inline]
    fn would_lend(&mut self, len: usize) -> bool {
        self.sharing.len() > 1
            || len > ring_len(self.core.config().roster_size)
            || len > self.core_cache_len && !self.is_far_pair()
    }
}

#[cfg(test)]
impl Links {
    /// Makes up the outcome of a trial, if just one peer shares memory with us.
    pub(super) fn vote(&mut self, is_far: bool) {
        if let Some(copier) = sole_copier(&mut self.peers, self.sharing) {
            copier.vote(is_far);
        }
    }
}
