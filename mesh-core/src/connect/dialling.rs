//! Whom to dial. Both ends do, so that either can find the other gone or moved.

use super::{ConnectionId, Connector};
use crate::secure::Lane;
use crate::status::MemberState;
use crate::{Core, Instant, MemberId, MemberSet};

/// A connection for the host to make.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dial {
    /// Its number.
    pub id: ConnectionId,
    /// Whom it is to.
    pub peer: MemberId,
    /// What the handshake asks for.
    pub lane: Lane,
    /// Which of the peer's addresses to try, from 0.
    pub address: usize,
}

impl<const MEMBERS: usize, const CAPACITY: usize> Connector<MEMBERS, CAPACITY> {
    /// The next dial that is due. The host reports how it went with
    /// [`handle_connected`](Self::handle_connected) or [`handle_end`](Self::handle_end).
    pub fn poll_dial(&mut self, now: Instant) -> Option<Dial> {
        let peer = self.to_dial().iter().find(|peer| self.backoffs[peer.index()].dial_at <= now)?;
        let is_well_linked = Self::MAY_HAVE_SPARE_ROOM
            && self.round_link(peer).is_some()
            && !self.suspects.contains(peer);
        let lane = if is_well_linked { Lane::Bulk } else { Lane::Round };
        let id = self.open(now, Some(peer), lane)?;
        Some(Dial { id, peer, lane, address: self.backoffs[peer.index()].address })
    }

    /// At first a peer has one address. It is gone only once it has refused at all that are in reach.
    pub fn set_addresses(&mut self, peer: MemberId, count: usize) {
        self.backoffs[peer.index()].addresses = count;
    }

    /// The peers that want a dial, once their back-off is over. Each has one at a time.
    pub(super) fn to_dial(&self) -> MemberSet {
        // The last spare number is kept for a caller.
        if !Self::MAY_HAVE_SPARE_ROOM || self.spare_room() <= 1 {
            return self.unreached();
        }
        let lack_bulk = self.bulk_peers - self.peers_with(|it| it.is_link(Lane::Bulk));
        // A suspect is dialled beside its link: after an outage TCP backs off for longer than a new
        // connection takes.
        let wanted = (self.unreached() | lack_bulk | self.suspects) & self.peers;
        wanted - self.peers_with(|it| it.is_dial())
    }

    /// Whether it is our dial to a suspect that has spoken since. A new link would cost a resend.
    pub(super) fn is_needless<M: AsRef<[u8]> + AsMut<[u8]>, const GROUPS: usize>(
        &self,
        core: &Core<M, MEMBERS, GROUPS>,
        now: Instant,
        id: ConnectionId,
    ) -> bool {
        let dial = &self.connections[id.0];
        let Some(peer) = dial.peer.filter(|_| Self::MAY_HAVE_SPARE_ROOM) else { return false };
        dial.lane == Lane::Round
            && self.round_link(peer).is_some_and(|link| link.since < dial.since)
            && core.member_state(now, peer) == MemberState::Up
    }
}
