//! From no link to a link. Both ends dial, so that either can find the other gone or moved.

use std::mem;
use std::net::SocketAddr;
use std::time::Duration;

use mesh_core::status::MemberState;
use mesh_core::{Instant, Join, MemberId, MemberSet, Refusal};
use meshd_base::clock::NEVER;
use meshd_base::slab;
use rustix::io::Errno;
use rustix::net::{self, SocketFlags};

use super::dialler::Miss;
use super::link::Link;
use super::opening::{Failure, Opening, Origin, Progress, send_join};
use super::{Links, Tag, sockets};
use crate::ring::Done;
use crate::secure::{Lane, Rejection};

/// Connections that have yet to prove the key. A whole fleet can call at once.
const MAX_CALLERS: usize = 128;
/// So that a flood of callers delays no heartbeat.
const ACCEPTS_PER_TURN: usize = 16;
/// This much of any turn counts, so that an opening ends even on a member that is never idle.
const LONGEST_TURN: Duration = Duration::from_millis(10);

impl Links {
    /// Ends the openings that take too long, and dials where a link is wanted.
    pub(crate) fn maintain(&mut self, now: Instant) {
        if let Some(listener) = &self.listener {
            self.ring.watch(listener);
        }
        for index in 0..self.openings.len() {
            if self.openings[index].as_ref().is_some_and(|opening| self.deadline(opening) <= now) {
                self.advance_opening(now, index, Done::Ended(None));
            }
        }
        let config = *self.core.config();
        let others = MemberSet::first(config.roster_size).without(config.id);
        let mut next = NEVER;
        for peer in others.iter() {
            if let Some(lane) = self.lane_to_dial(now, peer) {
                if self.peers[peer.index()].dialler.dial_at <= now {
                    self.dial(now, peer, lane);
                }
                if self.lane_to_dial(now, peer).is_some() {
                    next = next.min(self.peers[peer.index()].dialler.dial_at);
                }
            }
        }
        let deadlines = self.openings.iter().flatten().map(|opening| self.deadline(opening));
        self.maintain_at = deadlines.fold(next, Instant::min);
    }

    /// Time that this member spent busy or off its core counts against no opening. Otherwise a
    /// starved fleet cuts its own handshakes short, and stays starved by making them again.
    pub(crate) fn excuse_delay(&mut self, now: Instant, patience: Duration) {
        let delay = now - (mem::replace(&mut self.listened_at, now) + patience + LONGEST_TURN);
        if !delay.is_zero() {
            self.openings.iter_mut().flatten().for_each(|opening| opening.excused += delay);
        }
    }

    /// A lost SYN is not sent again for a second, so a connect is cut short and tried anew.
    fn deadline(&self, opening: &Opening) -> Instant {
        let dead_time = self.core.config().dead_time;
        let connect = (dead_time / 8).max(Duration::from_millis(25));
        let whole = dead_time.clamp(Duration::from_secs(1), Duration::from_secs(10));
        opening.began + opening.excused + if opening.is_connecting() { connect } else { whole }
    }

    fn lane_to_dial(&self, now: Instant, member: MemberId) -> Option<Lane> {
        let peer = &self.peers[member.index()];
        // After an outage TCP backs off for longer than a new connection takes.
        let suspect = self.core.member_state(now, member) == MemberState::Suspect;
        let lane = match peer.links {
            [None, _] => Lane::Round,
            _ if suspect => Lane::Round,
            [_, None] if peer.dialled && !peer.rounds_only => Lane::Bulk,
            _ => return None,
        };
        self.dial_under_way(member).is_none().then_some(lane)
    }

    fn dial_under_way(&self, peer: MemberId) -> Option<usize> {
        let is_ours = |opening: &Opening| opening.origin == Origin::Dialled(peer);
        self.openings.iter().position(|opening| opening.as_ref().is_some_and(is_ours))
    }

    fn dial(&mut self, now: Instant, peer: MemberId, lane: Lane) {
        let address = self.peers[peer.index()].dialler.address(now).unwrap_or_else(|error| {
            let problem = format!("its name does not resolve ({error}); check the roster and DNS");
            self.problems.report(now, Some(peer), problem);
            None
        });
        let Some(address) = address else { return self.missed(now, peer, Miss::NoAnswer) };
        let index = slab::vacancy(&mut self.openings);
        let socket = sockets::tcp(address, SocketFlags::empty());
        match socket.and_then(|socket| self.ring.add(socket, Tag::Opening(index))) {
            Ok(socket) => {
                self.ring.connect(&socket, address);
                self.openings[index] = Some(Opening::dialled(now, socket, peer, lane));
            }
            Err(error) => {
                if Errno::from_io_error(&error) != Some(Errno::AFNOSUPPORT) {
                    self.problems.report(now, None, format!("cannot make a socket: {error}"));
                }
                self.missed(now, peer, Miss::NoRoute);
            }
        }
    }

    fn missed(&mut self, now: Instant, peer: MemberId, miss: Miss) {
        if self.peers[peer.index()].dialler.missed(now, miss) {
            self.core.link_refused(now, peer);
        }
        self.maintain_at = now;
    }

    pub(super) fn accept(&mut self, now: Instant) {
        for _ in 0..ACCEPTS_PER_TURN {
            let Some(listener) = &self.listener else { return };
            match net::acceptfrom_with(self.ring.fd(listener), SocketFlags::CLOEXEC) {
                Ok((socket, from)) => {
                    self.limit_callers();
                    let from = from.and_then(|from| SocketAddr::try_from(from).ok());
                    let index = slab::vacancy(&mut self.openings);
                    let Ok(socket) = self.ring.add(socket, Tag::Opening(index)) else { break };
                    self.ring.receive(&socket);
                    let from = from.map(|from| from.ip().to_canonical());
                    self.openings[index] = Some(Opening::accepted(now, socket, from));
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

    /// The caller that has been mute the longest makes way, so idlers cannot keep a member out.
    fn limit_callers(&mut self) {
        let callers = self.openings.iter().enumerate().filter_map(|(index, opening)| {
            let opening = opening.as_ref()?;
            let rank = (!opening.is_mute(), opening.began, index);
            matches!(opening.origin, Origin::Accepted(_)).then_some(rank)
        });
        if callers.clone().count() >= MAX_CALLERS {
            let first = callers.min().map(|(.., index)| index);
            self.abandon(first);
        }
    }

    fn abandon(&mut self, index: Option<usize>) {
        if let Some(opening) = index.and_then(|index| self.openings[index].take()) {
            opening.close(&mut self.ring);
        }
    }

    pub(super) fn advance_opening(&mut self, now: Instant, index: usize, done: Done) {
        let Some(opening) = self.openings[index].take() else { return };
        let (origin, began) = (opening.origin, opening.began);
        if self.is_needless(now, &opening) {
            return opening.close(&mut self.ring);
        }
        let greeting = |peer| self.core.greeting(peer);
        match opening.advance(&mut self.ring, done, &self.credentials, greeting) {
            Progress::Pending(opening) => self.openings[index] = Some(opening),
            Progress::Failed(failure) => self.failed(now, origin, failure),
            Progress::Greeted(link, lane, join) => match self.core.vet(&join) {
                Ok(peer) if self.fits(peer, lane, &join, origin, began) => {
                    self.install(now, link, lane, &join, origin);
                }
                Ok(_) => {
                    self.ring.close(link.socket);
                    self.failed(now, origin, Failure::Broke);
                }
                Err(refusal) => self.refuse(now, link, &join, origin, refusal),
            },
        }
    }

    /// Whether it is our dial to a suspect that has spoken since. A new link would cost a resend.
    fn is_needless(&self, now: Instant, opening: &Opening) -> bool {
        let Origin::Dialled(peer) = opening.origin else { return false };
        let beside_a_link =
            self.linked.contains(peer) && self.peers[peer.index()].linked_at < opening.began;
        let has_spoken = self.core.member_state(now, peer) == MemberState::Up;
        opening.lane == Lane::Round && !opening.is_binding() && beside_a_link && has_spoken
    }

    fn failed(&mut self, now: Instant, origin: Origin, failure: Failure) {
        match (origin, failure) {
            (Origin::Dialled(peer), Failure::Rejected(rejection)) => {
                self.problems.report(now, Some(peer), rejection);
                self.missed(now, peer, Miss::Disagreement);
            }
            (Origin::Dialled(peer), Failure::Connect(Errno::CONNREFUSED)) => {
                self.missed(now, peer, Miss::Refused);
            }
            (Origin::Dialled(peer), Failure::Connect(Errno::NETUNREACH | Errno::ADDRNOTAVAIL)) => {
                self.missed(now, peer, Miss::NoRoute);
            }
            (Origin::Dialled(peer), _) => self.missed(now, peer, Miss::NoAnswer),
            (Origin::Accepted(Some(from)), Failure::Rejected(why @ Rejection::KeysDiffer)) => {
                self.problems.report(now, None, format!("refused a caller from {from}: {why}"));
            }
            (Origin::Accepted(_), _) => {}
        }
    }

    fn refuse(
        &mut self,
        now: Instant,
        mut link: Box<Link>,
        join: &Join,
        origin: Origin,
        why: Refusal,
    ) {
        match origin {
            Origin::Dialled(peer) => {
                self.problems.report(now, Some(peer), why);
                self.missed(now, peer, Miss::Disagreement);
            }
            Origin::Accepted(from) => {
                let mut answer = self.core.greeting(join.config.id);
                answer.refusal = Some(why);
                send_join(&mut link, &mut self.ring, &answer);
                let (id, from) = (join.config.id, from.map(|ip| format!(" from {ip}")));
                let caller = format!("a caller with id {id}{}", from.unwrap_or_default());
                self.problems.report(now, None, format!("refused {caller}: {why}"));
            }
        }
        self.ring.close(link.socket);
    }

    /// Whether a vetted connection should become a link.
    ///
    /// Where both ends dial at once, both keep the connection of the higher id: the lower end drops
    /// its own dial in `install`, and the higher end turns it away here.
    fn fits(&self, id: MemberId, lane: Lane, join: &Join, origin: Origin, began: Instant) -> bool {
        let peer = &self.peers[id.index()];
        let (linked, dialled) = (self.core.linked().contains(id), origin == Origin::Dialled(id));
        match lane {
            _ if !dialled && matches!(origin, Origin::Dialled(_)) => false,
            Lane::Bulk => {
                linked && dialled == peer.dialled && join.incarnation == self.core.incarnation(id)
            }
            Lane::Round => {
                let crossed = !dialled && linked && peer.dialled && began <= peer.linked_at;
                !crossed || id > self.core.config().id
            }
        }
    }

    fn install(
        &mut self,
        now: Instant,
        mut link: Box<Link>,
        lane: Lane,
        join: &Join,
        origin: Origin,
    ) {
        let id = join.config.id;
        let dialled = origin == Origin::Dialled(id);
        if !dialled {
            send_join(&mut link, &mut self.ring, &self.core.greeting(id));
        }
        self.close_from(now, id, lane);
        self.ring.retag(&link.socket, Tag::Link(id, lane));
        if lane == Lane::Bulk {
            // Without it, a kill is only noticed a little later.
            let _ = self.ring.loosen(&link.socket);
        }
        let peer = &mut self.peers[id.index()];
        peer.links[lane as usize] = Some(link);
        peer.dialler.start_over(now);
        if lane == Lane::Bulk {
            self.streams.link_up(id);
        } else {
            (peer.dialled, peer.linked_at) = (dialled, now);
            peer.rounds_only = join.config.rounds_only;
            self.core.link_up(now, join).expect("it was vetted");
            self.linked.insert(id);
            self.streams.meet(now, id, join.incarnation);
            if join.config.rounds_only {
                self.streams.forgo(id);
            }
            self.problems.clear(id);
            if id > self.core.config().id {
                self.abandon(self.dial_under_way(id));
            }
        }
        self.maintain_at = now;
        // Frames may have come right behind the JOIN.
        self.receive(now, id, lane);
    }
}
