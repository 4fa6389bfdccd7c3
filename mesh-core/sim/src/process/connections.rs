//! A process's sockets, under the connector's orders. A handshake is its two messages, with no keys.

use mesh_core::connect::{ConnectionId, Dial, End, Stage};
use mesh_core::secure::Lane;
use mesh_core::{Instant, Join, MemberId};

use super::{Process, Surroundings, bytes};
use crate::Case;
use crate::network::{Packet, Socket};

/// What the process keeps under a connection's number.
#[derive(Clone, Copy, Default)]
pub(super) struct Connection {
    /// A dial that was lost on its way has none.
    pub socket: Option<Socket>,
    dialled: bool,
    /// A caller's is known from its hello.
    lane: Option<Lane>,
    link: Option<(MemberId, Lane)>,
}

impl Process {
    pub(crate) fn sockets(&self) -> impl Iterator<Item = Socket> {
        self.connections.iter().filter_map(|connection| connection.socket)
    }

    pub(crate) fn link(&self, peer: MemberId, lane: Lane) -> Option<Socket> {
        self.links[peer.index()][lane as usize]
    }

    fn connection_of(&self, socket: Socket) -> Option<ConnectionId> {
        self.connections.iter().position(|it| it.socket == Some(socket)).map(ConnectionId)
    }

    fn keep(&mut self, ConnectionId(index): ConnectionId, connection: Connection) {
        self.connections.resize(self.connections.len().max(index + 1), Connection::default());
        assert!(self.connections[index].socket.is_none(), "one number for two connections");
        self.connections[index] = connection;
    }

    /// Acts on the time, and dials where a link is wanted.
    pub(super) fn maintain(&mut self, now: Instant, around: &mut Surroundings) {
        self.connector.handle_timeout(&mut self.core, now);
        for ended in self.close_ended(around) {
            if ended.link.is_none() {
                around.count(Case::TimedOut);
            }
        }
        while let Some(Dial { id, peer, lane, .. }) = self.connector.poll_dial(now) {
            let me = (self.core.config().id, self.incarnation);
            let socket = around.network.dial(around.time, me, peer, &mut around.rng);
            self.keep(id, Connection { socket, dialled: true, lane: Some(lane), link: None });
            around.count(Case::Dial);
            if lane == Lane::Round && self.link(peer, lane).is_some() {
                around.count(Case::DialToSuspect);
            }
            self.round_dials[peer.index()] += usize::from(lane == Lane::Round);
            if self.core.config().rounds_only {
                // An endpoint is not told when a dial is taken.
                self.connector.handle_connected(&self.core, now, id);
            }
        }
        self.maintain_at = self.connector.poll_at();
        assert!(self.maintain_at > now, "the connector would keep its host spinning");
    }

    /// Returns the connections that it closed.
    fn close_ended(&mut self, around: &mut Surroundings) -> Vec<Connection> {
        let mut closed = Vec::new();
        while let Some(id) = self.connector.poll_close() {
            let connection = std::mem::take(&mut self.connections[id.0]);
            if let Some((peer, lane)) = connection.link {
                self.links[peer.index()][lane as usize] = None;
            }
            if let Some(socket) = connection.socket {
                around.send(socket, Packet::Close);
            }
            closed.push(connection);
        }
        closed
    }

    /// The connection breaks, with whatever was on its way.
    pub(crate) fn reset(&mut self, socket: Socket, around: &mut Surroundings) {
        around.network.lose_tail(socket, &mut around.rng);
        self.receive(socket, Packet::Close, around);
    }

    /// Takes a packet that is no part of a link's traffic.
    pub(super) fn advance(&mut self, socket: Socket, packet: Packet, around: &mut Surroundings) {
        let now = self.clock(around.time);
        self.maintain_at = now;
        if let Packet::Call = packet {
            return self.accept(now, socket, around);
        }
        let Some(id) = self.connection_of(socket) else { return };
        let Self { core, connector, connections, .. } = self;
        let Connection { dialled, lane, .. } = connections[id.0];
        match (packet, dialled, lane) {
            (Packet::Connected, true, Some(lane)) => {
                connector.handle_connected(core, now, id);
                if connector.stage(id) == Stage::Handshake {
                    around.send(socket, Packet::Hello(lane));
                }
            }
            (Packet::Hello(lane), false, None) => {
                assert!(lane == Lane::Round || !core.config().rounds_only, "an unwanted bulk link");
                connections[id.0].lane = Some(lane);
                around.send(socket, Packet::Answer);
                connector.handle_secured(core, now, id, lane);
            }
            (Packet::Answer, true, Some(lane)) => connector.handle_secured(core, now, id, lane),
            (Packet::Join(frame), _, Some(_)) => {
                return self.receive_join(now, id, &Join::parse(&frame).unwrap(), around);
            }
            (Packet::Refused, true, _) => {
                around.count(Case::PortClosed);
                connector.handle_end(core, now, id, End::Refused);
            }
            (Packet::Close, ..) => connector.handle_end(core, now, id, End::Broken),
            _ => panic!("a packet came out of turn"),
        }
        self.send_join(id, around);
        self.close_ended(around);
    }

    fn accept(&mut self, now: Instant, socket: Socket, around: &mut Surroundings) {
        if let Some(id) = self.connector.handle_caller(now) {
            self.keep(id, Connection { socket: Some(socket), ..Connection::default() });
            self.close_ended(around);
        } else {
            around.count(Case::NoRoom);
            around.send(socket, Packet::Close);
        }
    }

    fn send_join(&mut self, id: ConnectionId, around: &mut Surroundings) {
        if let Some(join) = self.connector.poll_join(&self.core, id) {
            let socket = self.connections[id.0].socket.expect("it has had a handshake");
            around.send(socket, Packet::Join(bytes(&join.frame())));
        }
    }

    fn receive_join(
        &mut self,
        now: Instant,
        id: ConnectionId,
        join: &Join,
        around: &mut Surroundings,
    ) {
        let (peer, connection) = (join.config.id, self.connections[id.0]);
        let admitted = self.connector.handle_join(&mut self.core, now, id, join);
        self.send_join(id, around);
        let closed = self.close_ended(around);
        let lane = match admitted {
            Ok(Some(lane)) => lane,
            Ok(None) if connection.lane == Some(Lane::Round) => {
                return around.count(Case::CrossedDialTurnedAway);
            }
            Ok(None) => return,
            Err(_) => return around.count(Case::JoinRefused),
        };
        for other in closed.iter().filter(|it| it.lane == Some(Lane::Round)) {
            let was_link = other.link.is_some();
            around.count(if was_link { Case::LinkReplaced } else { Case::CrossedDialGivenUp });
        }
        self.connections[id.0].link = Some((peer, lane));
        let place = &mut self.links[peer.index()][lane as usize];
        assert!(place.is_none(), "two links on one lane");
        *place = connection.socket;
        assert!(self.link(peer, Lane::Round).is_some(), "a bulk link without a round link");
    }
}
