//! Local connections: those of the control socket, and those to helpers that peers asked for.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use anyhow::{Result, anyhow};
use meshd_base::{remedy, slab};
use meshd_client::control::call;
use meshd_node::links::Tag;
use meshd_node::ring::{Done, Socket};
use meshd_node::streams::Stream;
use rustix::net::{Shutdown, shutdown};

use super::Daemon;
use super::attached::Attached;
use super::ports::PortEnd;
use super::relay::Relay;
use super::requests::next_request;
use super::subscribers::Subscriber;

/// Local connections that stay open.
pub(super) const MAX_CLIENTS: usize = 512;
/// Beyond those, for requests that end with their reply. So a full daemon can be seen and stopped.
const BRIEF_CLIENTS: usize = 64;

pub(super) struct Client {
    pub socket: Socket,
    pub purpose: Purpose,
}

pub(super) enum Purpose {
    /// Its request has yet to arrive whole.
    Asking,
    /// It is closed once the answer has gone.
    Answered,
    /// It stays open for as long as the daemon lives.
    AwaitingExit,
    Relay(Relay),
    /// The allocator knows what it holds. It may go on making requests.
    Holding,
    Attached(Box<Attached>),
    /// With its id.
    Rank(u64),
    /// It is sent the visitors to this name.
    Named(String),
    Port(PortEnd),
    Subscriber(Subscriber),
}

impl Daemon {
    pub(super) fn accept_clients(&mut self) {
        if let Some(socket) = self.control.accept(&mut self.engine) {
            let _ = self.add_client(socket, Purpose::Asking);
        }
    }

    /// Gives each stream that a peer has opened a helper.
    pub(super) fn accept_streams(&mut self) {
        while let Some(stream) = self.engine.links.streams.accept() {
            let started = UnixStream::pair().map_err(Into::into).and_then(|(ours, theirs)| {
                self.add_client(ours.into(), Purpose::Relay(Relay::new(stream, None)))?;
                self.helpers.start_for_peer(theirs);
                anyhow::Ok(())
            });
            if let Err(error) = started {
                tracing::warn!("cannot serve a peer's request: {error:#}");
                self.engine.links.streams.with(stream, Stream::close);
            }
        }
    }

    fn add_client(&mut self, socket: OwnedFd, purpose: Purpose) -> Result<()> {
        let number = slab::vacancy(&mut self.clients);
        let is_asking = matches!(purpose, Purpose::Asking);
        if let Err(refusal) = self.make_room(number, is_asking) {
            if is_asking {
                // Nothing has been sent on the socket, so it has room.
                let _ = call::refuse(UnixStream::from(socket), &refusal);
            }
            return Err(refusal);
        }
        let ring = &mut self.engine.links.ring;
        let socket = ring.add(socket, Tag::Guest(number))?;
        ring.receive(&socket);
        self.clients[number] = Some(Client { socket, purpose });
        Ok(())
    }

    fn make_room(&mut self, number: usize, is_asking: bool) -> Result<()> {
        if number >= MAX_CLIENTS + if is_asking { BRIEF_CLIENTS } else { 0 } {
            return Err(self.turn_away());
        }
        let links = &mut self.engine.links;
        links.ring.reserve().map_err(|error| {
            let problem = remedy::corrected(&format!("cannot take a client: {error}"));
            links.problems.report(self.engine.now, None, &problem);
            anyhow!("the daemon {problem}")
        })
    }

    pub(super) fn turn_away(&mut self) -> anyhow::Error {
        let problem = format!("turned a client away: {MAX_CLIENTS} are connected (MAX_CLIENTS)");
        self.engine.links.problems.report(self.engine.now, None, &problem);
        anyhow!("the daemon {problem}; run less at once")
    }

    fn drop_client(&mut self, number: usize) {
        let Some(Client { socket, purpose }) = self.clients[number].take() else { return };
        // A helper that is still starting has a copy, so closing alone would tell the client nothing.
        // One that was answered may have been passed on, and is not ours to end.
        if !matches!(purpose, Purpose::Answered | Purpose::AwaitingExit) {
            let _ = shutdown(self.engine.links.ring.fd(&socket), Shutdown::Both);
        }
        self.engine.links.ring.close(socket);
        self.allocator.release_all(number);
        match purpose {
            Purpose::Attached(attached) => attached.leave(&mut self.engine),
            Purpose::Rank(id) => self.ranks.remove(&mut self.engine, id),
            _ => {}
        }
        // The loop walks this list at every turn.
        while self.clients.pop_if(|last| last.is_none()).is_some() {}
    }

    /// Does what needs no completion: mailboxes have none, and streams move with the links.
    pub(super) fn serve_clients(&mut self) {
        for number in (0..self.clients.len()).rev() {
            let Some(Some(Client { socket, purpose })) = self.clients.get_mut(number) else {
                continue;
            };
            let engine = &mut self.engine;
            let keep = match purpose {
                Purpose::Attached(attached) => {
                    if attached.serve(engine) {
                        engine.pace.worked(engine.now);
                    }
                    true
                }
                Purpose::Relay(relay) => relay.pump(&mut engine.links, socket),
                Purpose::Answered => !engine.links.ring.is_flushed(socket),
                Purpose::Subscriber(_) => {
                    self.update_subscriber(number, false);
                    true
                }
                _ => true,
            };
            if !keep {
                self.drop_client(number);
            }
        }
    }

    pub(super) fn handle_client(&mut self, number: usize, done: Done) {
        let Some(Some(Client { socket, purpose })) = self.clients.get_mut(number) else { return };
        let ring = &mut self.engine.links.ring;
        match (purpose, done) {
            (Purpose::Relay(relay), Done::Ended(_)) => relay.hung_up = true,
            (Purpose::Relay(_), _) => {}
            (_, Done::Ended(_)) => self.drop_client(number),
            (Purpose::Asking | Purpose::Holding, Done::Received) => self.take_requests(number),
            (&mut Purpose::Rank(id), Done::Received) => {
                while let Some(request) = next_request(&mut self.engine.links.ring, socket) {
                    let Ok(request) = request else { return self.drop_client(number) };
                    self.ranks.take_request(&mut self.engine, id, request);
                }
                self.engine.links.ring.receive(socket);
            }
            // A doorbell has done its work by waking us.
            (_, Done::Received) => {
                let rings = ring.inbox(socket).len();
                ring.consume(socket, rings);
                ring.receive(socket);
            }
            _ => {}
        }
    }
}
