//! From no link to a link, by the daemon's rules: both ends dial, and the dialler's JOIN goes first.

use core::time::Duration;

use mesh_core::secure::RECORD_OVERHEAD;
use mesh_core::{Instant, Join, MemberId, MemberSet, Refusal};

use super::Endpoint;
use crate::dialler::Dialler;
use crate::pipe::Pipe;
use crate::{Connection, MIN_ROOM, Output, Problem};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Free,
    Dial(MemberId),
    Caller,
    Link {
        peer: MemberId,
        dialled: bool,
    },
    /// A caller that has yet to be told why it is turned away.
    Unwelcome,
    /// The host has yet to be told to close it.
    Over,
}

impl Role {
    fn peer(self) -> Option<MemberId> {
        match self {
            Self::Dial(peer) | Self::Link { peer, .. } => Some(peer),
            _ => None,
        }
    }

    fn is_opening(self) -> bool {
        matches!(self, Self::Dial(_) | Self::Caller | Self::Unwelcome)
    }
}

pub(super) struct Slot {
    role: Role,
    /// When it began, or became a link.
    since: Instant,
    pipe: Pipe,
    /// Whom our JOIN is for, until it has gone.
    join_due: Option<(MemberId, Option<Refusal>)>,
}

impl Slot {
    pub(super) fn free() -> Self {
        Self { role: Role::Free, since: Instant(0), pipe: Pipe::Dialled, join_due: None }
    }
}

impl<M: AsRef<[u8]> + AsMut<[u8]>, const MEMBERS: usize, const GROUPS: usize>
    Endpoint<M, MEMBERS, GROUPS>
{
    /// Takes a connection to this member's address. With `None` there is no room just now: the host
    /// closes it, and the caller tries again.
    ///
    /// A host that cannot listen still links, with every peer that can.
    pub fn accept(&mut self, now: Instant) -> Option<Connection> {
        // Callers have proved nothing, so they get no slot that a dial may need.
        let index = self.free_slots().nth(self.unreached().len()).filter(|_| !self.leaving)?;
        let slot = &mut self.slots[index];
        (slot.role, slot.since, slot.join_due) = (Role::Caller, now, None);
        slot.pipe = Pipe::accepted();
        Some(Connection(index))
    }

    /// Takes the next bytes from a connection, however they are cut.
    pub fn receive(&mut self, now: Instant, Connection(index): Connection, mut bytes: &[u8]) {
        self.stirred = true;
        while !bytes.is_empty() {
            if let Err(problem) = self.receive_one(now, index, &mut bytes) {
                self.fail(now, index, problem);
            }
        }
    }

    /// Writes the next bytes for a connection to `out`, and returns how many. They count as sent.
    /// The host calls it until it gives 0, whenever the connection is made and can take that much.
    ///
    /// # Panics
    ///
    /// If `out` is shorter than [`MIN_ROOM`].
    pub fn transmit(&mut self, now: Instant, connection: Connection, out: &mut [u8]) -> usize {
        assert!(out.len() >= MIN_ROOM, "transmit needs MIN_ROOM bytes");
        let Slot { role, pipe, join_due, .. } = &mut self.slots[connection.0];
        if matches!(role, Role::Free | Role::Over) {
            return 0;
        }
        let mut len = pipe.transmit_handshake(&mut self.secrets, out);
        if let Some(session) = pipe.session() {
            if let Some((to, refusal)) = join_due.take() {
                let mut join = self.core.greeting(to);
                join.refusal = refusal;
                len += session.seal(join.frame().head(), &[], &mut out[len..]);
            }
            while let Role::Link { peer, .. } = *role
                && let Some(room) = out.len().checked_sub(len + RECORD_OVERHEAD)
                && let Some(frame) = self.core.poll_transmit(now, peer, room)
            {
                len += session.seal(frame.head(), frame.payload(), &mut out[len..]);
            }
        }
        if *role == Role::Unwelcome {
            (*role, self.stirred) = (Role::Over, true);
        }
        len
    }

    /// A connection broke, was closed by the other end, or could not be made. [`Output::Close`]
    /// follows. If the link is back within the dead time, nothing is lost.
    pub fn ended(&mut self, now: Instant, Connection(index): Connection) {
        self.stirred = true;
        match self.slots[index].role {
            Role::Free => return,
            Role::Dial(peer) => {
                self.diallers[peer.index()].missed(now, self.core.config().dead_time)
            }
            Role::Link { peer, .. } => self.core.link_down(peer),
            Role::Caller | Role::Unwelcome | Role::Over => {}
        }
        self.slots[index].role = Role::Over;
    }

    /// As [`ended`](Self::ended), for a dial that found the port closed. The peer is then given up
    /// at once, and not at the dead time.
    pub fn refused(&mut self, now: Instant, connection: Connection) {
        if let Role::Dial(peer) = self.slots[connection.0].role {
            self.core.link_refused(now, peer);
        }
        self.ended(now, connection);
    }

    fn receive_one(
        &mut self,
        now: Instant,
        index: usize,
        bytes: &mut &[u8],
    ) -> Result<(), Problem> {
        let Self { core, secrets, slots, .. } = self;
        let Slot { role, pipe, .. } = &mut slots[index];
        match *role {
            Role::Link { peer, .. } => {
                let handle = |frame: &[u8]| core.handle_frame(now, peer, frame);
                pipe.receive(secrets, bytes, handle)?.transpose()?;
            }
            Role::Dial(_) | Role::Caller => {
                if let Some(join) = pipe.receive(secrets, bytes, Join::parse)? {
                    self.greeted(now, index, &join?)?;
                }
            }
            Role::Free | Role::Unwelcome | Role::Over => *bytes = &[],
        }
        Ok(())
    }

    fn fail(&mut self, now: Instant, index: usize, problem: Problem) {
        let role = self.slots[index].role;
        self.ended(now, Connection(index));
        if let Some(peer) = role.peer() {
            self.diallers[peer.index()].found(now, problem);
        } else if matches!(problem, Problem::KeysDiffer | Problem::Refused(_)) {
            self.slots[index].role = Role::Unwelcome;
        }
    }

    /// Where both ends dial at once, both keep the connection of the higher id: the lower end drops
    /// its own dial, and the higher end turns that away.
    fn greeted(&mut self, now: Instant, index: usize, join: &Join) -> Result<(), Refusal> {
        let (me, Slot { role, since: began, .. }) = (self.core.config().id, &self.slots[index]);
        let (dialled, began, vetted) = (role.peer(), *began, self.core.vet(join));
        if dialled.is_none() {
            self.slots[index].join_due = Some((join.config.id, vetted.err()));
        }
        let peer = vetted?;
        if dialled.is_some_and(|dialled| dialled != peer) {
            return Err(Refusal::WrongMember);
        }
        let crosses =
            |ours: &Slot| ours.role == Role::Link { peer, dialled: true } && began <= ours.since;
        if self.leaving || dialled.is_none() && peer < me && self.slots.iter().any(crosses) {
            self.slots[index].role = Role::Over;
            return Ok(());
        }
        for slot in self.slots.iter_mut().filter(|slot| slot.role.peer() == Some(peer)) {
            if peer > me || slot.role != Role::Dial(peer) {
                slot.role = Role::Over;
            }
        }
        let slot = &mut self.slots[index];
        (slot.role, slot.since) = (Role::Link { peer, dialled: dialled.is_some() }, now);
        self.diallers[peer.index()] = Dialler::default();
        self.core.link_up(now, join).map(drop)
    }

    /// Ends the openings that take too long, and the links that the core has given up.
    pub(super) fn end_stale_connections(&mut self, now: Instant) {
        for index in 0..MEMBERS {
            let is_stale = match self.slots[index].role {
                Role::Link { peer, .. } => !self.core.linked().contains(peer),
                _ => self.deadline(&self.slots[index]).is_some_and(|deadline| deadline <= now),
            };
            if is_stale {
                self.ended(now, Connection(index));
            }
        }
    }

    pub(super) fn next_close(&mut self) -> Option<Output> {
        let index = self.slots.iter().position(|slot| slot.role == Role::Over)?;
        self.slots[index].role = Role::Free;
        Some(Output::Close(Connection(index)))
    }

    pub(super) fn next_problem(&mut self) -> Option<Output> {
        let mut members = MemberSet::first(MEMBERS).iter();
        members
            .find_map(|peer| Some(Output::Problem(peer, self.diallers[peer.index()].take_news()?)))
    }

    pub(super) fn next_dial(&mut self, now: Instant) -> Option<Output> {
        let peer =
            self.unreached().iter().find(|peer| self.diallers[peer.index()].dial_at <= now)?;
        let index = self.free_slots().next()?;
        let slot = &mut self.slots[index];
        (slot.role, slot.since, slot.join_due) = (Role::Dial(peer), now, Some((peer, None)));
        slot.pipe = Pipe::Dialled;
        Some(Output::Dial(Connection(index), peer))
    }

    pub(super) fn connection_timers(&self) -> impl Iterator<Item = Instant> {
        let dials = self.unreached().iter().map(|peer| self.diallers[peer.index()].dial_at);
        dials.chain(self.slots.iter().filter_map(|slot| self.deadline(slot)))
    }

    fn deadline(&self, slot: &Slot) -> Option<Instant> {
        let dead_time = self.core.config().dead_time;
        let patience = dead_time.clamp(Duration::from_secs(1), Duration::from_secs(10));
        slot.role.is_opening().then(|| slot.since + patience)
    }

    /// The peers that want a dial, as they have neither one nor a link.
    fn unreached(&self) -> MemberSet {
        let config = self.core.config();
        let wanted = MemberSet::first(if self.leaving { 0 } else { config.roster_size });
        wanted.without(config.id) - self.slots.iter().filter_map(|slot| slot.role.peer()).collect()
    }

    fn free_slots(&self) -> impl Iterator<Item = usize> {
        (0..self.core.config().roster_size).filter(|&index| self.slots[index].role == Role::Free)
    }
}
