//! From no link to a link: dialling, the stages of a handshake, crossed dials and back-off.
//!
//! A [`Connector`] makes every decision about a member's connections, and tells the [`Core`] which
//! links it has. The host keeps the sockets and the cryptography under the connector's numbers:
//!
//! 1. It reports what happens on them with the `handle_*` calls.
//! 2. It sends what [`poll_join`](Connector::poll_join) has for a connection, before any other frame.
//! 3. It calls [`handle_timeout`](Connector::handle_timeout) at [`poll_at`](Connector::poll_at), and
//!    whenever [`Core::poll`] returns true.
//! 4. After any of that, it acts on [`poll_close`](Connector::poll_close) and
//!    [`poll_dial`](Connector::poll_dial).
//!
//! Only the daemon, `mesh-endpoint` and the simulator use this module. It is no part of the interface.

mod admission;
mod backoff;
mod dialling;
#[cfg(test)]
mod tests;
mod timeouts;

use heapless::Vec;

use crate::secure::Lane;
use crate::{Config, Core, Instant, MemberId, MemberSet, Refusal};
use backoff::Backoff;
pub use dialling::Dial;
use timeouts::Timeouts;

/// Callers that have yet to become links. A whole fleet can call at once.
const MAX_CALLERS: usize = 128;

/// The capacity at which a connector never lacks room: the callers, and two links and a dial for
/// each member.
pub const fn full_capacity(roster_size: usize) -> usize {
    MAX_CALLERS + 3 * roster_size
}

/// A connection's number, which is below the connector's capacity. It is free for another once
/// [`poll_close`](Connector::poll_close) has given it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectionId(pub usize);

/// How far a connection has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Our dial has yet to be taken.
    Connecting,
    /// The other end has yet to send its message of the handshake.
    Handshake,
    /// The other end has yet to send its JOIN. If we dialled, it may already count this as its link.
    AwaitingJoin,
    /// The caller has yet to be told why it is refused.
    Refusing(Refusal),
    /// It is a link.
    Linked,
    /// The host has yet to be told to close it.
    Closing,
    /// There is no connection with this number.
    Closed,
}

/// Why a connection ended. Of the ends at a peer's several addresses, the greatest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum End {
    /// This machine has no way to the address, which says nothing about the peer.
    NoRoute,
    /// Nothing listens at the address.
    Refused,
    /// It was closed, damaged or never answered. Another may do better.
    Broken,
    /// The other end is set up differently or speaks another protocol, which takes a person to mend.
    Disagreed,
}

#[derive(Clone, Copy, Debug)]
struct Connection {
    stage: Stage,
    /// A caller has none before its JOIN.
    peer: Option<MemberId>,
    /// Whether we dialled it.
    dialled: bool,
    /// A caller's is known once the handshake is over.
    lane: Lane,
    /// Whether our JOIN is the next frame to send.
    join_due: bool,
    /// When it began, or became a link.
    since: Instant,
    /// What its timeout counts from: its beginning, plus the time for which we were held up.
    timed_from: Instant,
}

impl Connection {
    fn is_opening(&self) -> bool {
        !matches!(self.stage, Stage::Linked | Stage::Closing | Stage::Closed)
    }

    fn is_dial(&self) -> bool {
        self.dialled && self.is_opening()
    }

    fn is_link(&self, lane: Lane) -> bool {
        self.stage == Stage::Linked && self.lane == lane
    }
}

/// The connections of a member in a roster of up to `MEMBERS`, of which it has up to `CAPACITY`.
#[derive(Debug)]
pub struct Connector<const MEMBERS: usize, const CAPACITY: usize> {
    /// By number. It grows only as far as is needed, which keeps searches short.
    connections: Vec<Connection, CAPACITY>,
    capacity: usize,
    backoffs: [Backoff; MEMBERS],
    timeouts: Timeouts,
    /// The members to keep a link with: all the others, until we leave.
    peers: MemberSet,
    /// The peers whose round link we dialled, and with which we are to have a bulk link too.
    bulk_peers: MemberSet,
    /// As of the last timeout.
    suspects: MemberSet,
}

impl<const MEMBERS: usize, const CAPACITY: usize> Connector<MEMBERS, CAPACITY> {
    /// Known when compiling, so that firmware has no code for what it has no room to do.
    const MAY_HAVE_SPARE_ROOM: bool = CAPACITY > MEMBERS;

    /// For a host that can keep `capacity` connections. The least is the roster's size: one for
    /// each peer, and one for a caller. Such a host dials no bulk link, and nothing beside a link.
    ///
    /// # Panics
    ///
    /// If `capacity` is less than that, or more than `CAPACITY`.
    pub fn new(config: &Config, capacity: usize) -> Self {
        assert!(config.roster_size <= capacity && capacity <= CAPACITY);
        Self {
            connections: Vec::new(),
            capacity,
            backoffs: [Backoff::new(); MEMBERS],
            timeouts: Timeouts::new(config),
            peers: config.roster().without(config.id),
            bulk_peers: MemberSet::EMPTY,
            suspects: MemberSet::EMPTY,
        }
    }

    /// How far a connection has come.
    pub fn stage(&self, id: ConnectionId) -> Stage {
        self.connections.get(id.0).map_or(Stage::Closed, |connection| connection.stage)
    }

    /// The member that a connection is a dial to, or a link with.
    pub fn peer(&self, id: ConnectionId) -> Option<MemberId> {
        let connection = self.connections.get(id.0)?;
        connection.peer.filter(|_| connection.is_dial() || connection.stage == Stage::Linked)
    }

    /// Our dial was taken, so the host sends its hello unless the stage is now `Closing`.
    pub fn handle_connected<M: AsRef<[u8]> + AsMut<[u8]>, const GROUPS: usize>(
        &mut self,
        core: &Core<M, MEMBERS, GROUPS>,
        now: Instant,
        id: ConnectionId,
    ) {
        if self.stage(id) == Stage::Connecting {
            let is_needless = self.is_needless(core, now, id);
            self.connections[id.0].stage =
                if is_needless { Stage::Closing } else { Stage::Handshake };
        }
    }

    /// The handshake is over, and was for `lane`. The end that dialled sends its JOIN first.
    pub fn handle_secured<M: AsRef<[u8]> + AsMut<[u8]>, const GROUPS: usize>(
        &mut self,
        core: &Core<M, MEMBERS, GROUPS>,
        now: Instant,
        id: ConnectionId,
        lane: Lane,
    ) {
        if self.stage(id) == Stage::Handshake {
            let is_needless = self.is_needless(core, now, id);
            let connection = &mut self.connections[id.0];
            connection.stage = if is_needless { Stage::Closing } else { Stage::AwaitingJoin };
            (connection.lane, connection.join_due) = (lane, connection.dialled && !is_needless);
        }
    }

    /// A connection is of no more use. [`poll_close`](Self::poll_close) gives it next.
    pub fn handle_end<M: AsRef<[u8]> + AsMut<[u8]>, const GROUPS: usize>(
        &mut self,
        core: &mut Core<M, MEMBERS, GROUPS>,
        now: Instant,
        id: ConnectionId,
        end: End,
    ) {
        match (self.stage(id), self.peer(id)) {
            (Stage::Closed, _) => return,
            // Either link's end breaks both. A killed peer's bulk link ends well before its round
            // link, and the redial shows why.
            (Stage::Linked, Some(peer)) => {
                self.close_where(peer, |connection| connection.stage == Stage::Linked);
                self.backoffs[peer.index()].link_ended(now, end);
                core.link_down(peer);
            }
            (_, Some(peer)) => {
                let backoff = &mut self.backoffs[peer.index()];
                if backoff.dial_ended(now, end, &self.timeouts) == Some(End::Refused) {
                    core.link_refused(now, peer);
                }
            }
            (_, None) => {}
        }
        self.connections[id.0].stage = Stage::Closing;
    }

    /// This member is leaving. Its links stay for its goodbye, and it makes no more.
    pub fn handle_leaving(&mut self) {
        (self.peers, self.capacity) = (MemberSet::EMPTY, 0);
        for connection in self.connections.iter_mut().filter(|it| it.is_opening()) {
            connection.stage = Stage::Closing;
        }
    }

    /// The next connection for the host to close, once what it has taken for it is sent.
    pub fn poll_close(&mut self) -> Option<ConnectionId> {
        let index = self.connections.iter().position(|it| it.stage == Stage::Closing)?;
        self.connections[index].stage = Stage::Closed;
        Some(ConnectionId(index))
    }

    /// Begins a dial to `peer`, or a caller's connection, under the lowest free number.
    fn open(&mut self, now: Instant, peer: Option<MemberId>, lane: Lane) -> Option<ConnectionId> {
        let dialled = peer.is_some();
        let stage = if dialled { Stage::Connecting } else { Stage::Handshake };
        let connection =
            Connection { stage, peer, dialled, lane, join_due: false, since: now, timed_from: now };
        let len = self.connections.len();
        let index = self.connections.iter().position(|it| it.stage == Stage::Closed).unwrap_or(len);
        match self.connections.get_mut(index) {
            Some(place) => *place = connection,
            None if len < self.capacity => self.connections.push(connection).ok()?,
            None => return None,
        }
        Some(ConnectionId(index))
    }

    fn close_where(&mut self, peer: MemberId, is_over: impl Fn(&Connection) -> bool) {
        for connection in &mut self.connections {
            if connection.peer == Some(peer) && is_over(connection) {
                connection.stage = Stage::Closing;
            }
        }
    }

    fn round_link(&self, peer: MemberId) -> Option<&Connection> {
        self.connections.iter().find(|it| it.peer == Some(peer) && it.is_link(Lane::Round))
    }

    fn peers_with(&self, has: impl Fn(&Connection) -> bool) -> MemberSet {
        self.connections.iter().filter(|it| has(it)).filter_map(|it| it.peer).collect()
    }

    /// The peers that have neither a link nor a dial.
    fn unreached(&self) -> MemberSet {
        self.peers - self.peers_with(|it| it.is_dial() || it.stage == Stage::Linked)
    }

    /// The free numbers, less one for the dial to each unreached peer.
    fn spare_room(&self) -> usize {
        let in_use = self.connections.iter().filter(|it| it.stage != Stage::Closed).count();
        self.capacity.saturating_sub(in_use + self.unreached().len())
    }
}
