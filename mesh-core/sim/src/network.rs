//! Connections as TCP gives them: ordered, with a window, and held up rather than lossy.

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use mesh_core::secure::Lane;
use mesh_core::{Incarnation, MemberId, MemberSet};

use crate::skewed;

/// One end of a connection. Side 0 dialled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Socket {
    connection: usize,
    side: usize,
}

impl Socket {
    pub(crate) fn far(self) -> Self {
        Self { side: 1 - self.side, ..self }
    }
}

pub(crate) enum Packet {
    /// A connection, for the listener to accept.
    Call,
    /// What the far machine answers to a dial.
    Connected,
    Refused,
    /// The two messages of the handshake.
    Hello(Lane),
    Answer,
    Join(Vec<u8>),
    Frame(Vec<u8>),
    /// Some of the bytes that trail a frame.
    Trailing(Vec<u8>),
    Close,
}

/// What a dial to a member's address finds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Port {
    Listening(Incarnation),
    Closed,
    /// The machine is off.
    Silent,
}

struct End {
    owner: (MemberId, Incarnation),
    incoming: VecDeque<(Duration, Packet)>,
    /// Nothing more will be added to `incoming`.
    cut: bool,
}

pub(crate) struct Network {
    connections: Vec<[End; 2]>,
    pub ports: Vec<Port>,
    /// For each member, those that its packets do not reach.
    pub blocked: Vec<MemberSet>,
    pub delay: Duration,
    /// Packets that one direction of a connection holds.
    window: usize,
    /// Sockets at which a packet will arrive, and when. The world takes them.
    pub arrivals: Vec<(Duration, Socket)>,
    pub frames_sent: u64,
}

impl Network {
    pub(crate) fn new(members: usize, delay: Duration, window: usize) -> Self {
        Self {
            connections: vec![],
            ports: vec![Port::Closed; members],
            blocked: vec![MemberSet::EMPTY; members],
            delay,
            window,
            arrivals: vec![],
            frames_sent: 0,
        }
    }

    fn end(&mut self, socket: Socket) -> &mut End {
        &mut self.connections[socket.connection][socket.side]
    }

    pub(crate) fn owner(&self, socket: Socket) -> (MemberId, Incarnation) {
        self.connections[socket.connection][socket.side].owner
    }

    pub(crate) fn reaches(&self, from: MemberId, to: MemberId) -> bool {
        !self.blocked[from.index()].contains(to)
    }

    /// `None` if no answer will ever come. The far machine answers even for a paused process.
    pub(crate) fn dial(
        &mut self,
        time: Duration,
        from: (MemberId, Incarnation),
        to: MemberId,
        rng: &mut Rng,
    ) -> Option<Socket> {
        let listener = match self.ports[to.index()] {
            _ if !self.reaches(from.0, to) || !self.reaches(to, from.0) => return None,
            Port::Silent => return None,
            Port::Closed => None,
            Port::Listening(incarnation) => Some(incarnation),
        };
        let owners = [from, (to, listener.unwrap_or_default())];
        self.connections.push(owners.map(|owner| End { owner, incoming: [].into(), cut: false }));
        let socket = Socket { connection: self.connections.len() - 1, side: 0 };
        let answered_at = time + skewed(rng, self.delay);
        if listener.is_some() {
            self.send(answered_at, socket.far(), Packet::Connected, rng);
            self.send(answered_at, socket, Packet::Call, rng);
        } else {
            self.send(answered_at, socket.far(), Packet::Refused, rng);
        }
        Some(socket)
    }

    pub(crate) fn has_room(&mut self, socket: Socket) -> bool {
        self.end(socket.far()).incoming.len() < self.window
    }

    pub(crate) fn send(&mut self, time: Duration, socket: Socket, packet: Packet, rng: &mut Rng) {
        let earliest = time + Duration::from_micros(5) + skewed(rng, self.delay);
        self.frames_sent += 1;
        let far = self.end(socket.far());
        if !far.cut {
            far.cut = matches!(packet, Packet::Close);
            let at = far.incoming.back().map_or(earliest, |(last, _)| earliest.max(*last));
            far.incoming.push_back((at, packet));
            self.arrivals.push((at, socket.far()));
        }
    }

    /// Loses the tail of what `socket` has sent, and all that it sends later but its close.
    pub(crate) fn lose_tail(&mut self, socket: Socket, rng: &mut Rng) {
        let far = self.end(socket.far());
        if !far.cut {
            far.incoming.truncate(rng.usize(..=far.incoming.len()));
        }
    }

    /// The next packet, if it has arrived.
    pub(crate) fn receive(&mut self, time: Duration, socket: Socket) -> Option<Packet> {
        let open = self.reaches(self.owner(socket.far()).0, self.owner(socket).0);
        let arrived = self.end(socket).incoming.pop_front_if(|(at, _)| open && *at <= time);
        arrived.map(|(_, packet)| packet)
    }

    /// Sockets with packets held up in them.
    pub(crate) fn backlog(&self) -> Vec<Socket> {
        let sockets = (0..self.connections.len())
            .flat_map(|connection| [0, 1].map(|side| Socket { connection, side }));
        sockets.filter(|at| !self.connections[at.connection][at.side].incoming.is_empty()).collect()
    }
}
