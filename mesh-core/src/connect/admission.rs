//! Which callers are heard, and which connections become links.

use super::{Connection, ConnectionId, Connector, End, MAX_CALLERS, Stage};
use crate::secure::Lane;
use crate::{Core, Instant, Join, MemberId, Refusal};

impl<const MEMBERS: usize, const CAPACITY: usize> Connector<MEMBERS, CAPACITY> {
    /// Takes a connection to this member's address. With `None` there is no room, and the host
    /// closes it: a caller has proved nothing, so it gets no number that a dial may need.
    pub fn handle_caller(&mut self, now: Instant) -> Option<ConnectionId> {
        if self.spare_room() == 0 {
            return None;
        }
        if CAPACITY > MAX_CALLERS {
            self.limit_callers();
        }
        self.open(now, None, Lane::Round)
    }

    /// The caller that has been mute the longest makes way, so idlers cannot keep a member out.
    fn limit_callers(&mut self) {
        let is_caller = |connection: &Connection| !connection.dialled && connection.is_opening();
        if self.connections.iter().filter(|it| is_caller(it)).count() < MAX_CALLERS {
            return;
        }
        let callers = self.connections.iter_mut().filter(|it| is_caller(it));
        if let Some(first) = callers.min_by_key(|it| (it.stage != Stage::Handshake, it.since)) {
            first.stage = Stage::Closing;
        }
    }

    /// Takes the other end's JOIN, and returns the lane if the connection is now a link with its
    /// sender. The host then closes the links that it replaces before it uses this one.
    ///
    /// An error is for the host to show. A refused caller is first sent its reason.
    pub fn handle_join<M: AsRef<[u8]> + AsMut<[u8]>, const GROUPS: usize>(
        &mut self,
        core: &mut Core<M, MEMBERS, GROUPS>,
        now: Instant,
        id: ConnectionId,
        join: &Join,
    ) -> Result<Option<Lane>, Refusal> {
        if self.stage(id) != Stage::AwaitingJoin {
            return Ok(None);
        }
        let (me, peer) = (core.config().id, join.config.id);
        let connection = self.connections[id.0];
        let Connection { dialled, lane, .. } = connection;
        let is_another = dialled && connection.peer != Some(peer);
        if let Some(refusal) = core.vet(join).err().or(is_another.then_some(Refusal::WrongMember)) {
            if dialled {
                self.handle_end(core, now, id, End::Disagreed);
            } else {
                self.answer(id, peer, Stage::Refusing(refusal));
            }
            return Err(refusal);
        }
        let link = self.round_link(peer).filter(|_| core.linked().contains(peer));
        if !fits(&connection, link, me > peer) {
            self.handle_end(core, now, id, End::Broken);
            return Ok(None);
        }

        // A bulk link lasts no longer than its round link. The lower id also drops its own dial.
        self.close_where(peer, |other| match lane {
            Lane::Round => other.stage == Stage::Linked || other.is_dial() && me < peer,
            Lane::Bulk => other.is_link(Lane::Bulk),
        });
        self.answer(id, peer, Stage::Linked);
        self.connections[id.0].since = now;
        self.backoffs[peer.index()].start_over(now);
        if lane == Lane::Round {
            self.suspects.take(peer);
            self.bulk_peers.take(peer);
            if dialled && !join.config.rounds_only && !core.config().rounds_only {
                self.bulk_peers.insert(peer);
            }
            core.link_up(now, join)?;
        }
        Ok(Some(lane))
    }

    /// Moves on after `peer`'s JOIN, which a caller gets an answer to.
    fn answer(&mut self, id: ConnectionId, peer: MemberId, stage: Stage) {
        let connection = &mut self.connections[id.0];
        (connection.stage, connection.peer) = (stage, Some(peer));
        connection.join_due |= !connection.dialled;
    }

    /// Our JOIN, if it is due on this connection. It counts as sent.
    pub fn poll_join<M: AsRef<[u8]> + AsMut<[u8]>, const GROUPS: usize>(
        &mut self,
        core: &Core<M, MEMBERS, GROUPS>,
        id: ConnectionId,
    ) -> Option<Join> {
        let connection = self.connections.get_mut(id.0)?;
        let peer = connection.peer.filter(|_| core::mem::take(&mut connection.join_due))?;
        let mut join = core.greeting(peer);
        match connection.stage {
            Stage::Refusing(refusal) => {
                (join.refusal, connection.stage) = (Some(refusal), Stage::Closing);
            }
            Stage::Closing | Stage::Closed => return None,
            _ => {}
        }
        Some(join)
    }
}

/// Whether a vetted connection should become a link, given the round link that its peer has.
///
/// Where both ends dial at once, both keep the connection of the higher id: the lower end drops its
/// own dial, and the higher end turns that away here.
fn fits(connection: &Connection, link: Option<&Connection>, we_are_higher: bool) -> bool {
    match connection.lane {
        // The end that dialled the round link dials the bulk link.
        Lane::Bulk => link.is_some_and(|link| link.dialled == connection.dialled),
        Lane::Round => {
            let crosses = |link: &Connection| link.dialled && connection.since <= link.since;
            connection.dialled || !(we_are_higher && link.is_some_and(crosses))
        }
    }
}
