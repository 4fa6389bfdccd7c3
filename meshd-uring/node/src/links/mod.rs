//! The two connections to each peer: making them, replacing them, and moving frames over them.

mod addresses;
mod bulk;
mod connect;
mod handshake;
mod last_word;
mod link;
mod problems;
mod sharing;
mod sockets;
#[cfg(test)]
mod tests;
mod transport;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use mesh_core::connect::{ConnectionId, End, full_capacity};
use mesh_core::limits::{MAX_GROUPS, MAX_MEMBERS};
use mesh_core::{Capabilities, Instant, Join, MemberId, MemberSet};

use crate::Roster;
use crate::fifos::Fifos;
use crate::memory::Memory;
use crate::ring::{Done, Io, Socket};
use crate::secure::{Key, Lane, aegis};
use crate::streams::Streams;
use addresses::Addresses;
use bulk::Bulk;
use connect::Connection;
use handshake::Credentials;
pub use last_word::LastWord;
use link::{Fault, Link};
use problems::Problems;
pub use sockets::bind;
pub(crate) use transport::Lendable;
use transport::{Context, Lender, Transport};

pub type Core = mesh_core::Core<Memory, MAX_MEMBERS, MAX_GROUPS>;
pub type Ring = crate::ring::Ring<Tag>;
type Connector = mesh_core::connect::Connector<MAX_MEMBERS, { full_capacity(MAX_MEMBERS) }>;

/// What a socket in the ring is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    Listener,
    /// A connection that is not yet a link.
    Opening(ConnectionId),
    Link(MemberId, Lane),
    /// One of the daemon's own, by a number that it chose.
    Guest(usize),
}

struct Peer {
    round: Option<RoundLink>,
    /// There is one only while there is a round link.
    bulk: Option<Box<Link>>,
    addresses: Addresses,
}

struct RoundLink {
    link: Box<Link>,
    transport: Transport,
}

impl Peer {
    fn link(&self, lane: Lane) -> Option<&Link> {
        match lane {
            Lane::Round => self.round.as_ref().map(|round| &*round.link),
            Lane::Bulk => self.bulk.as_deref(),
        }
    }
}

pub struct Links {
    pub ring: Ring,
    pub core: Box<Core>,
    pub streams: Streams,
    pub fifos: Fifos,
    pub problems: Problems,
    /// Those that have come since the daemon last took them.
    pub last_words: Vec<LastWord>,
    credentials: Credentials,
    listener: Option<Socket>,
    peers: Vec<Peer>,
    /// The peers whose round links use shared memory.
    sharing: MemberSet,
    /// The latest frame from any of them.
    shared_frame: Vec<u8>,
    lender: Lender,
    core_cache_len: usize,
    connector: Box<Connector>,
    /// By the connector's numbers.
    connections: Vec<Connection>,
    /// When the ring last returned.
    listened_at: Instant,
    /// When [`maintain`](Self::maintain) is next needed.
    pub maintain_at: Instant,
}

impl Links {
    pub fn new(core: Box<Core>, roster: &Roster, key: Key, plain: bool, io: Io) -> Result<Self> {
        let mesh_core::Config { id, roster_size, .. } = *core.config();
        let mut ring = Ring::new(io)?;
        let listener = (roster_size > 1).then(|| sockets::listen(roster.host(id))).transpose()?;
        let listener = listener.map(|socket| ring.add(socket, Tag::Listener)).transpose()?;
        listener.iter().try_for_each(|listener| ring.loosen(listener))?;
        let peer = |member| Peer {
            round: None,
            bulk: None,
            addresses: Addresses::new(roster.host(member)),
        };
        let capacity = full_capacity(roster_size);
        let connector = Box::new(Connector::new(core.config(), capacity));
        Ok(Self {
            listener,
            ring,
            core,
            streams: Streams::new(roster_size),
            fifos: Fifos::new(roster_size),
            problems: Problems::default(),
            last_words: Vec::new(),
            credentials: Credentials { key, plain_rounds: plain },
            peers: roster.members().iter().map(peer).collect(),
            sharing: MemberSet::EMPTY,
            shared_frame: Vec::new(),
            lender: Lender::default(),
            core_cache_len: sharing::core_cache_len().unwrap_or(usize::MAX),
            connector,
            connections: (0..capacity).map(|_| Connection::None).collect(),
            listened_at: Instant::default(),
            maintain_at: Instant::default(),
        })
    }

    pub fn plain_rounds(&self) -> bool {
        self.credentials.plain_rounds
    }

    /// Of the round link, if there is one.
    pub fn cipher(&self, peer: MemberId) -> Option<&'static str> {
        self.peers[peer.index()].link(Lane::Round).map(Link::cipher)
    }

    /// Our address on the round link to each peer.
    pub fn sources(&mut self) -> Vec<(usize, IpAddr)> {
        let source = |(index, peer): (usize, &Peer)| {
            let socket = self.ring.fd(&peer.link(Lane::Round)?.socket);
            let address = SocketAddr::try_from(rustix::net::getsockname(socket).ok()?).ok()?;
            Some((index, address.ip().to_canonical()))
        };
        self.peers.iter().enumerate().filter_map(source).collect()
    }

    /// Takes a completion that is not a guest's.
    pub(crate) fn handle(&mut self, now: Instant, tag: Tag, done: Done) {
        match (tag, done) {
            (Tag::Listener, _) => self.accept(now),
            (Tag::Opening(id), _) => self.advance_opening(now, id, done),
            (Tag::Link(peer, lane), Done::Received | Done::Readable) => {
                self.receive(now, peer, lane)
            }
            // The round link is to end too, but it may hold a goodbye, so we first read what has come.
            (Tag::Link(peer, Lane::Bulk), Done::Ended(_)) => {
                if let Some(link) = self.peers[peer.index()].link(Lane::Round) {
                    self.ring.shut_down(&link.socket);
                }
            }
            (Tag::Link(peer, Lane::Round), Done::Ended(_)) => {
                // Its goodbye may be in shared memory.
                self.poll_peer(now, peer);
                if let Some(link) = self.peers[peer.index()].link(Lane::Round) {
                    self.end(now, link.id, End::Broken);
                }
            }
            (Tag::Link(..) | Tag::Guest(_), _) => {}
        }
    }

    fn receive(&mut self, now: Instant, peer: MemberId, lane: Lane) {
        let Self { ring, core, streams, fifos, lender, .. } = self;
        let (id, received) = match (lane, &mut self.peers[peer.index()]) {
            (Lane::Round, Peer { round: Some(RoundLink { link, transport }), .. }) => {
                let received = transport.receive(Context { link, ring, core, lender, peer, now });
                if let Transport::Shared(_) = transport {
                    self.sharing.insert(peer);
                }
                (link.id, received)
            }
            (Lane::Bulk, Peer { bulk: Some(link), .. }) => {
                (link.id, Bulk { link, ring, streams, fifos, peer }.receive())
            }
            _ => return,
        };
        if let Err(fault) = received {
            self.fail(now, peer, id, fault);
        }
    }

    fn fail(&mut self, now: Instant, peer: MemberId, id: ConnectionId, fault: Fault) {
        // After a malformed frame, the peer would only send the same again.
        let end = if fault == Fault::Malformed { End::Disagreed } else { End::Broken };
        self.end(now, id, end);
        self.problems.report(now, Some(peer), fault);
    }

    /// Puts a connection that the connector has made a link to use.
    fn install(&mut self, now: Instant, mut link: Box<Link>, join: &Join) {
        let (peer, lane) = (join.config.id, link.terms.lane);
        let ends = [self.core.config().capabilities, join.config.capabilities];
        let both_have = |wanted| ends.iter().all(|end| end.covers(wanted));
        if let Some(widest) = aegis::Version::agreed(ends) {
            link.change_to_aegis(widest);
        }
        self.ring.retag(&link.socket, Tag::Link(peer, lane));
        match lane {
            Lane::Round => {
                self.ring.register(&link.socket);
                self.streams.meet(now, peer, join.incarnation);
                self.fifos.meet(peer, join.incarnation);
                if join.config.rounds_only {
                    self.streams.forgo(peer);
                }
                self.problems.clear(peer);
                let Self { ring, core, lender, .. } = self;
                let mut context = Context { link: &mut link, ring, core, lender, peer, now };
                let transport =
                    Transport::choose(&mut context, both_have(Capabilities::SHARED_MEMORY));
                self.peers[peer.index()].round = Some(RoundLink { link, transport });
            }
            Lane::Bulk => {
                // Without it, a kill is only noticed a little later.
                let _ = self.ring.loosen(&link.socket);
                self.streams.link_up(peer);
                self.fifos.link_up(peer);
                self.peers[peer.index()].bulk = Some(link);
            }
        }
        // Frames may have come right behind the JOIN.
        self.receive(now, peer, lane);
    }

    fn close_link(&mut self, now: Instant, peer: MemberId, lane: Lane) {
        let link = match lane {
            Lane::Round => {
                self.stop_sharing(peer);
                self.peers[peer.index()].round.take().map(|round| round.link)
            }
            Lane::Bulk => self.peers[peer.index()].bulk.take(),
        };
        if let Some(link) = link {
            self.ring.close(link.socket);
        }
        self.streams.link_down(now, peer);
    }

    /// Moves what the core, the streams and the fifos have to send into the ring, as far as there is room.
    /// Says whether more could go at once.
    pub(crate) fn transmit(&mut self, now: Instant) -> bool {
        let (due, mut more) = (self.core.due(), false);
        self.prefetch_shared(due);
        let Self { ring, core, streams, fifos, lender, peers, .. } = self;
        for peer in due.iter() {
            let Some(RoundLink { link, transport }) = &mut peers[peer.index()].round else {
                continue;
            };
            let has_left = transport.transmit(Context { link, ring, core, lender, peer, now });
            more |= has_left && core.due().contains(peer);
        }
        for peer in (streams.due() | fifos.due()).iter() {
            if let Some(link) = &mut peers[peer.index()].bulk {
                Bulk { link, ring, streams, fifos, peer }.transmit();
            }
        }
        self.wake_shared(due);
        more
    }

    /// Whether the kernel has all that the core had to send.
    pub fn is_flushed(&mut self) -> bool {
        let mut links = self.peers.iter().filter_map(|peer| peer.link(Lane::Round));
        self.core.due().is_empty()
            && (!self.ring.is_sending() || links.all(|link| self.ring.is_flushed(&link.socket)))
    }

    /// Tells the peers that we are leaving, and with `halt` that they should too. It takes `patience` at
    /// most, and returns the peers that have yet to close their links.
    pub(crate) fn say_goodbye(&mut self, halt: bool, patience: Duration) -> MemberSet {
        if let Some(listener) = self.listener.take() {
            self.ring.close(listener);
        }
        let mut now = meshd_base::clock::now();
        self.connector.handle_leaving();
        self.close_ended(now);
        self.core.say_goodbye(halt);
        // TCP sends nothing again once a closed socket is reset. A closed port stands in for a plain
        // goodbye, but a request to stop must arrive, and a peer that has it closes its links.
        let is_said = |links: &mut Self| {
            if halt { links.core.linked().is_empty() } else { links.is_flushed() }
        };
        let deadline = now + patience;
        while now < deadline && !is_said(self) {
            self.transmit(now);
            let longest = if is_said(self) { Duration::ZERO } else { deadline - now };
            self.wait(longest);
            now = meshd_base::clock::now();
            self.poll_shared(now);
            while let Some((tag, done)) = self.ring.next() {
                self.handle(now, tag, done);
            }
        }
        self.core.linked()
    }
}
