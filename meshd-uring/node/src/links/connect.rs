//! The sockets of connections that are not yet links. The core's connector makes every decision:
//! this file reports to it, and carries out what it says.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;
use std::{io, mem};

use mesh_core::connect::{ConnectionId, Dial, End, Stage};
use mesh_core::{Instant, Join, MemberId};
use meshd_base::remedy;
use rustix::io::Errno;
use rustix::net::{self, SocketFlags};

use super::handshake::Handshake;
use super::link::Link;
use super::{LastWord, Links, Tag, sockets};
use crate::ring::{Done, Socket};
use crate::secure::{Lane, Rejection};

/// So that a flood of callers delays no heartbeat.
const ACCEPTS_PER_TURN: usize = 16;
/// An embedded node takes none.
const MAX_LAST_WORDS: usize = 256;
/// This much of any turn counts, so that an opening ends even on a member that is never idle.
const LONGEST_TURN: Duration = Duration::from_millis(10);

/// What is kept under one of the connector's numbers. `from` is a caller's address.
#[derive(Default)]
pub(super) enum Connection {
    #[default]
    None,
    Handshake {
        socket: Socket,
        handshake: Handshake,
        from: Option<IpAddr>,
    },
    AwaitingJoin {
        link: Box<Link>,
        from: Option<IpAddr>,
    },
    /// Its [`Link`] has moved to the peer's entry.
    Linked(MemberId, Lane),
}

impl Links {
    /// Closes what has timed out or the core has given up, and dials where a link is wanted.
    pub(crate) fn maintain(&mut self, now: Instant) {
        if let Some(listener) = &self.listener {
            self.ring.watch(listener);
        }
        self.connector.handle_timeout(&mut self.core, now);
        self.close_ended(now);
        while let Some(dial) = self.connector.poll_dial(now) {
            if let Err(end) = self.dial(now, dial) {
                self.end(now, dial.id, end);
            }
        }
        self.maintain_at = self.connector.poll_at();
    }

    /// Tells the connector how long this member was busy or off its core since the ring last returned.
    pub(crate) fn excuse_delay(&mut self, now: Instant, patience: Duration) {
        let delay = now - (mem::replace(&mut self.listened_at, now) + patience + LONGEST_TURN);
        if !delay.is_zero() {
            self.connector.handle_delay(delay);
        }
    }

    pub(super) fn end(&mut self, now: Instant, id: ConnectionId, end: End) {
        self.connector.handle_end(&mut self.core, now, id, end);
        self.close_ended(now);
        self.maintain_at = now;
    }

    pub(super) fn close_ended(&mut self, now: Instant) {
        while let Some(id) = self.connector.poll_close() {
            match mem::take(&mut self.connections[id.0]) {
                Connection::None => {}
                Connection::Handshake { socket, .. } => self.ring.close(socket),
                Connection::AwaitingJoin { link, .. } => self.ring.close(link.socket),
                Connection::Linked(peer, lane) => self.close_link(now, peer, lane),
            }
        }
    }

    fn dial(&mut self, now: Instant, Dial { id, peer, lane, address }: Dial) -> Result<(), End> {
        let addresses = &mut self.peers[peer.index()].addresses;
        // They change only between two passes over them.
        if address == 0 {
            if let Err(error) = addresses.refresh(now) {
                let problem =
                    format!("its name does not resolve ({error}); check the roster and DNS");
                self.problems.report(now, Some(peer), problem);
            }
            self.connector.set_addresses(peer, addresses.known().len());
        }
        let address = *addresses.known().get(address).ok_or(End::Broken)?;
        let socket = sockets::tcp(address, SocketFlags::empty());
        let socket = socket.and_then(|socket| self.ring.add(socket, Tag::Opening(id)));
        let socket = socket.map_err(|error| {
            if Errno::from_io_error(&error) != Some(Errno::AFNOSUPPORT) {
                self.report_socket_error(now, "cannot make a socket", &error);
            }
            End::NoRoute
        })?;
        self.ring.connect(&socket, address);
        let handshake = Handshake::Unsent(lane);
        self.connections[id.0] = Connection::Handshake { socket, handshake, from: None };
        Ok(())
    }

    pub(super) fn accept(&mut self, now: Instant) {
        for _ in 0..ACCEPTS_PER_TURN {
            let Some(listener) = &self.listener else { return };
            match net::acceptfrom_with(self.ring.fd(listener), SocketFlags::CLOEXEC) {
                Ok((socket, from)) => {
                    let Some(id) = self.connector.handle_caller(now) else { continue };
                    self.close_ended(now);
                    let socket = match self.ring.add(socket, Tag::Opening(id)) {
                        Ok(socket) => socket,
                        Err(error) => {
                            self.report_socket_error(now, "cannot take a connection", &error);
                            return self.end(now, id, End::Broken);
                        }
                    };
                    self.ring.receive(&socket);
                    let from = from.and_then(|from| SocketAddr::try_from(from).ok());
                    let from = from.map(|from| from.ip().to_canonical());
                    let handshake = Handshake::Responder;
                    self.connections[id.0] = Connection::Handshake { socket, handshake, from };
                }
                Err(Errno::AGAIN | Errno::CONNABORTED) => break,
                // The listener stays readable, so it is watched again only at the next beat.
                Err(errno) => {
                    let problem = format!("cannot accept a connection: {errno}; raise `ulimit -n`");
                    return self.problems.report(now, None, problem);
                }
            }
        }
        self.maintain_at = now;
    }

    fn report_socket_error(&mut self, now: Instant, what: &str, error: &io::Error) {
        self.problems.report(now, None, remedy::corrected(&format!("{what}: {error}")));
    }

    pub(super) fn advance_opening(&mut self, now: Instant, id: ConnectionId, done: Done) {
        let advanced = match (done, self.connector.stage(id)) {
            (Done::Sent | Done::Readable, _) => return,
            (Done::Connected, _) => return self.connected(now, id),
            (Done::Received, Stage::Handshake) => self.receive_handshake(now, id),
            (Done::Received, _) => self.receive_join(now, id),
            (Done::Ended(Some(errno)), Stage::Connecting) => Err(match errno {
                Errno::CONNREFUSED => End::Refused,
                Errno::NETUNREACH | Errno::ADDRNOTAVAIL => End::NoRoute,
                _ => End::Broken,
            }),
            (Done::Ended(_), _) => Err(End::Broken),
        };
        match advanced {
            Ok(()) => self.close_ended(now),
            Err(end) => self.end(now, id, end),
        }
    }

    fn connected(&mut self, now: Instant, id: ConnectionId) {
        self.connector.handle_connected(&self.core, now, id);
        self.close_ended(now);
        if let Connection::Handshake { socket, handshake, .. } = &mut self.connections[id.0] {
            handshake.send_hello(&mut self.ring, socket, &self.credentials);
        }
    }

    fn receive_handshake(&mut self, now: Instant, id: ConnectionId) -> Result<(), End> {
        let connection = &mut self.connections[id.0];
        let Connection::Handshake { socket, handshake, from } = connection else { return Ok(()) };
        if let Some(word) = LastWord::parse(self.ring.inbox(socket)).filter(|_| from.is_some()) {
            self.last_words.truncate(MAX_LAST_WORDS - 1);
            self.last_words.push(word);
            return Err(End::Broken);
        }
        let agreed = handshake.receive(&mut self.ring, socket, &self.credentials);
        let agreed = agreed.map_err(|why| {
            if let Some(peer) = self.connector.peer(id) {
                self.problems.report(now, Some(peer), why);
            } else if let (Some(from), Rejection::KeysDiffer) = (from, why) {
                self.problems.report(now, None, format!("refused a caller from {from}: {why}"));
            }
            End::Disagreed
        })?;
        if let Some((session, terms)) = agreed
            && let Connection::Handshake { socket, from, .. } = mem::take(connection)
        {
            let link = Box::new(Link::new(id, socket, session, terms));
            *connection = Connection::AwaitingJoin { link, from };
            self.connector.handle_secured(&self.core, now, id, terms.lane);
            self.send_join(id);
        }
        Ok(())
    }

    /// Sends our JOIN, if it is due.
    fn send_join(&mut self, id: ConnectionId) {
        if let Connection::AwaitingJoin { link, .. } = &mut self.connections[id.0]
            && let Some(join) = self.connector.poll_join(&self.core, id)
        {
            link.put(&mut self.ring, join.frame().head(), &[]);
            link.flush(&mut self.ring);
        }
    }

    fn receive_join(&mut self, now: Instant, id: ConnectionId) -> Result<(), End> {
        let Connection::AwaitingJoin { link, from } = &mut self.connections[id.0] else {
            return Ok(());
        };
        let join = link.next_frame(&mut self.ring, Join::parse).map_err(|_| End::Broken)?;
        let Some(join) = join else {
            self.ring.receive(&link.socket);
            return Ok(());
        };
        let (from, dialled) = (*from, self.connector.peer(id));
        let admitted = self.connector.handle_join(&mut self.core, now, id, &join);
        self.send_join(id);
        self.close_ended(now);
        self.maintain_at = now;
        match (admitted, dialled) {
            (Ok(Some(lane)), _) => {
                let linked = Connection::Linked(join.config.id, lane);
                let opening = mem::replace(&mut self.connections[id.0], linked);
                let Connection::AwaitingJoin { link, .. } = opening else { unreachable!() };
                self.install(now, link, &join);
            }
            (Ok(None), _) => {}
            (Err(why), Some(peer)) => self.problems.report(now, Some(peer), why),
            (Err(why), None) => {
                let from = from.map(|ip| format!(" from {ip}")).unwrap_or_default();
                let problem = format!("refused a caller with id {}{from}: {why}", join.config.id);
                self.problems.report(now, None, problem);
            }
        }
        Ok(())
    }
}
