//! Groups and their rounds.
//!
//! In a round each participant sends its part to every other. Any change of participants, whatever
//! its cause, opens a roll call: every member of the view freezes its groups and reports on them to
//! all. With everyone's reports each reaches the same verdict, and the rounds go on. A change during
//! a roll call just opens the next.
//!
//! Within one view, a member reports a group for which nothing has changed as *steady*, and does not
//! freeze it. If it then finds that the group is frozen or gone at another member, it freezes it too,
//! and opens the next roll call. A roll call in which anyone was steady gives that group no verdict.

pub(crate) mod combine;
mod group;
mod inbox;
mod scatter;
mod schedule;
mod store;
mod types;
mod verdict;

pub(crate) use group::{Copier, copy_at_once};
use group::{Group, STALL, Step};
use store::Layout;
pub use types::*;

use crate::event::Events;
use crate::figures::Figures;
use crate::ids::digest;
use crate::membership::Membership;
use crate::status::pad;
use crate::wire::{Frame, NamedReport, Piece, Roll, Tempo, Ticket};
use crate::{Config, Epoch, Event, IS_HOSTED, Instant, Malformed, MemberId, MemberSet, Operation};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Groups<M, const MEMBERS: usize, const GROUPS: usize> {
    me: MemberId,
    slots: [Option<Group<M, MEMBERS>>; GROUPS],
    /// Bit k is set where slot k is in use.
    occupied: u32,
    /// Bit k is set where slot k has more work to do at once.
    busy: u32,
    /// Bit k is set where slot k's participant is withdrawn, and so in no roll call.
    away: u32,
    /// Bit k is set where slot k is steady in this roll call.
    steady: u32,
    /// The members that know of steady groups.
    pub know_steady: MemberSet,
    /// As of the latest call that can complete a round.
    pub now: Instant,
    tickets_issued: u32,
    pub figures: Figures<MEMBERS>,
    /// Rounds complete only with a quorum.
    quorum: bool,

    pub roll: Roll,
    /// The view's members, and those of them whose reports are all here.
    called: MemberSet,
    answered: MemberSet,
    /// Peers that have yet to be sent the end of our reports, and the reports that each lacks.
    answers_due: MemberSet,
    reports_due: [u32; MEMBERS],
    /// Peers that may have a part or a hand-over coming.
    data_due: MemberSet,
    /// For each peer, the slot whose data goes next, so that no large round starves a small one.
    turns: [u8; MEMBERS],
}

/// The slots whose bits are set, from `first` on and around.
fn slots_in(mask: u32, first: u8) -> impl Iterator<Item = GroupId> {
    let mut rest = mask.rotate_right(first.into());
    core::iter::from_fn(move || {
        let step = u8::try_from(rest.trailing_zeros()).ok().filter(|_| rest != 0)?;
        rest &= rest - 1;
        Some(GroupId((first + step) % 32))
    })
}

impl<M: AsRef<[u8]> + AsMut<[u8]>, const MEMBERS: usize, const GROUPS: usize>
    Groups<M, MEMBERS, GROUPS>
{
    pub(crate) fn new(me: MemberId, now: Instant) -> Self {
        Self {
            me,
            // The constant costs a group's size in flash, and `from_fn` much stack when unoptimised.
            slots: if cfg!(target_os = "none") {
                core::array::from_fn(|_| None)
            } else {
                [const { None }; GROUPS]
            },
            occupied: 0,
            busy: 0,
            away: 0,
            steady: 0,
            know_steady: MemberSet::EMPTY,
            now,
            tickets_issued: 0,
            figures: Figures::new(now),
            quorum: false,
            roll: Roll::default(),
            called: MemberSet::EMPTY,
            answered: MemberSet::EMPTY,
            answers_due: MemberSet::EMPTY,
            reports_due: [0; MEMBERS],
            data_due: MemberSet::EMPTY,
            turns: [0; MEMBERS],
        }
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = GroupId> + use<M, MEMBERS, GROUPS> {
        slots_in(self.occupied, 0)
    }

    pub(crate) fn get(&self, id: GroupId) -> &Group<M, MEMBERS> {
        self.slots[id.index()].as_ref().expect("the group was left")
    }

    pub(crate) fn get_mut(&mut self, id: GroupId) -> &mut Group<M, MEMBERS> {
        self.slots[id.index()].as_mut().expect("the group was left")
    }

    fn named(&self, name: &[u8]) -> Option<GroupId> {
        self.ids().find(|&id| self.get(id).name == name)
    }

    fn holding(&self, ticket: Ticket) -> Option<GroupId> {
        let id = GroupId(ticket.0.to_le_bytes()[0]);
        (self.slots.get(id.index())?.as_ref()?.ticket == ticket).then_some(id)
    }

    fn issue_ticket(&mut self, id: GroupId) -> Ticket {
        self.tickets_issued = self.tickets_issued.wrapping_add(1);
        Ticket(self.tickets_issued << 8 | u32::from(id.0))
    }

    /// A roll call must follow this, and also `leave` and `evict`.
    pub(crate) fn join(
        &mut self,
        now: Instant,
        config: &Config,
        spec: &GroupSpec<'_>,
        memory: M,
    ) -> Result<GroupId, JoinError> {
        if memory.as_ref().len() < spec.memory_len(config.roster_size)? {
            return Err(JoinError::Memory);
        }
        if self.named(&pad::<{ crate::limits::MAX_GROUP_NAME }>(spec.name)).is_some() {
            return Err(JoinError::AlreadyJoined);
        }
        let free = slots_in(!self.occupied, 0).next().filter(|id| id.index() < GROUPS);
        let id = free.ok_or(JoinError::Full(GROUPS))?;
        let layout = Layout::new(spec.shape(), config.roster_size).ok_or(JoinError::Memory)?;
        let ticket = self.issue_ticket(id);
        self.slots[id.index()] = Some(Group::new(now, (self.me, ticket), spec, layout, memory));
        self.occupied |= 1 << id.0;
        self.away &= !(1 << id.0);
        self.now = now;
        Ok(id)
    }

    pub(crate) fn leave(&mut self, id: GroupId) -> M {
        self.occupied &= !(1 << id.0);
        self.steady &= !(1 << id.0);
        self.slots[id.index()].take().expect("the group was left").memory
    }

    pub(crate) fn evict(&mut self, id: GroupId) {
        let ticket = self.issue_ticket(id);
        self.get_mut(id).evict(ticket);
    }

    /// Says whether that is a change, which a roll call must then follow.
    pub(crate) fn set_away(&mut self, id: GroupId, away: bool) -> bool {
        let changed = self.away & !(1 << id.0) | u32::from(away) << id.0;
        core::mem::replace(&mut self.away, changed) != changed
    }

    fn present(&self) -> u32 {
        self.occupied & !self.away
    }

    /// Opens a roll call in which no group of ours is steady.
    pub(crate) fn call_roll_of_all(&mut self, membership: &Membership<MEMBERS>) {
        if IS_HOSTED {
            self.ids().for_each(|id| self.get_mut(id).unsettle());
        }
        self.call_roll(membership);
    }

    /// Opens the next roll call in the installed view. Without one, the groups stay frozen.
    pub(crate) fn call_roll(&mut self, membership: &Membership<MEMBERS>) {
        let view = membership.installed().map(|view| view.id).unwrap_or_default();
        let count = if view == self.roll.view { self.roll.count.saturating_add(1) } else { 0 };
        self.open(Roll { view, count }, membership);
    }

    fn open(&mut self, roll: Roll, membership: &Membership<MEMBERS>) {
        self.roll = roll;
        self.called = membership.installed().map(|view| view.members).unwrap_or_default();
        self.answered = MemberSet::EMPTY;
        self.answers_due = self.called.without(self.me);
        let present = self.present();
        self.reports_due.fill(present);
        let allows_steady = IS_HOSTED && self.know_steady.covers(self.called);
        self.steady = 0;
        for id in self.ids() {
            if allows_steady && self.get_mut(id).stay_steady() {
                self.steady |= 1 << id.0;
            } else {
                self.get_mut(id).freeze(|view| membership.seated_since(view));
            }
        }
        self.count_answer(self.me, membership);
    }

    fn is_steady(&self, id: GroupId) -> bool {
        IS_HOSTED && self.steady & 1 << id.0 != 0
    }

    /// Whether what `member` sends about a group is for the verdict that we have, or will have.
    fn is_in_step(&self, id: GroupId, member: MemberId) -> bool {
        // What follows a member's answer on its link belongs to that roll call.
        let is_frozen_there = || !IS_HOSTED || self.get(id).is_frozen_at(member);
        self.is_steady(id) || self.answered.contains(member) && is_frozen_there()
    }

    fn handle_report(
        &mut self,
        from: MemberId,
        NamedReport { roll, name, report, is_steady, partial }: &NamedReport,
        membership: &Membership<MEMBERS>,
    ) {
        let named = self.named(name);
        // A roll call that we have yet to enter can still find it frozen.
        if let Some(id) =
            named.filter(|_| IS_HOSTED && !is_steady && self.is_later(*roll, membership))
        {
            self.get_mut(id).unsettle();
        }
        if self.catch_up(*roll, membership)
            && let Some(id) = named
        {
            if !is_steady && self.is_steady(id) {
                self.get_mut(id).unsettle();
                self.call_roll(membership);
            } else if IS_HOSTED && *is_steady {
                self.get_mut(id).handle_steady(from);
            } else {
                self.get_mut(id).handle_report(from, *report);
                self.get_mut(id).handle_partial(from, *partial);
            }
        }
    }

    fn handle_answer(&mut self, from: MemberId, membership: &Membership<MEMBERS>) {
        let mut has_left = false;
        for id in self.ids() {
            self.get_mut(id).handle_answer(from);
            if self.is_steady(id) && self.get(id).misses(from) {
                self.get_mut(id).unsettle();
                has_left = true;
            }
        }
        if has_left { self.call_roll(membership) } else { self.count_answer(from, membership) }
    }

    fn count_answer(&mut self, member: MemberId, membership: &Membership<MEMBERS>) {
        let Some(view) = membership.installed() else { return };
        if self.answered.contains(member) {
            return;
        }
        self.answered.insert(member);
        if self.answered != self.called {
            return;
        }
        let place = |id: GroupId, groups: &Self| {
            let name = groups.get(id).name;
            let words = [view.lineage, view.id.number, groups.roll.count];
            digest(words.into_iter().chain(name.into_iter().map(u64::from)))
        };
        let mut all_fit = true;
        let now = self.now;
        for id in slots_in(self.present() & !self.steady, 0) {
            let fresh = Epoch(place(id, self));
            if !self.get_mut(id).decide(now, view.id.number, fresh) {
                self.evict(id);
                all_fit = false;
            }
        }
        if all_fit {
            self.data_due = self.called.without(self.me);
            self.advance_all();
        } else {
            self.call_roll(membership);
        }
    }

    pub(crate) fn set_quorum(&mut self, quorum: bool, events: &mut Events) {
        if core::mem::replace(&mut self.quorum, quorum) != quorum {
            events.push(Event::Quorum(quorum));
            self.advance_all();
        }
    }

    pub(crate) fn has_quorum(&self) -> bool {
        self.quorum
    }

    fn advance_all(&mut self) {
        self.ids().for_each(|id| self.advance(id));
    }

    fn advance(&mut self, id: GroupId) {
        self.busy &= !(1 << id.0);
        if let (true, Some(group)) = (self.quorum, &mut self.slots[id.index()])
            && group.advance(self.now, &mut self.figures) == Step::Worked
        {
            self.busy |= 1 << id.0;
            self.data_due = self.data_due | group.participants.without(self.me);
        }
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.busy != 0
    }

    pub(crate) fn work_on(&mut self) {
        slots_in(self.busy, 0).for_each(|id| self.advance(id));
    }

    pub(crate) fn publish(
        &mut self,
        now: Instant,
        id: GroupId,
        operation: Option<Operation>,
        len: usize,
        read: impl FnOnce(usize, &mut [u8]),
    ) -> Result<bool, PublishError> {
        let is_whole = self.get_mut(id).publish(now, operation, len, read)?;
        self.note_published(now, id);
        self.advance(id);
        Ok(is_whole)
    }

    pub(crate) fn publish_borrowed(
        &mut self,
        now: Instant,
        id: GroupId,
        operation: Operation,
        part: M,
    ) -> Result<bool, PublishError> {
        let is_whole = self.get_mut(id).publish_borrowed(now, operation, part)?;
        self.note_published(now, id);
        if operation == Operation::AllGather {
            // To complete the round now would copy the part before the host could send it.
            self.busy |= 1 << id.0;
        } else {
            self.advance(id);
        }
        Ok(is_whole)
    }

    fn note_published(&mut self, now: Instant, id: GroupId) {
        self.now = now;
        self.data_due = self.data_due | self.get(id).participants.without(self.me);
    }

    pub(crate) fn next_part(&mut self, id: GroupId) -> Option<&mut [u8]> {
        self.get_mut(id).next_part()
    }

    pub(crate) fn close(&mut self, now: Instant, id: GroupId) -> Result<(), PublishError> {
        self.publish(now, id, Some(Operation::Barrier), 0, |_, _| ())?;
        self.get_mut(id).mark_closing();
        Ok(())
    }

    pub(crate) fn notice(&self, id: GroupId) -> Option<Notice> {
        self.get(id).notice()
    }

    pub(crate) fn take_notice(&mut self, id: GroupId) -> Option<Notice> {
        self.get_mut(id).take_notice()
    }

    pub(crate) fn memory(&mut self, id: GroupId) -> &mut M {
        &mut self.get_mut(id).memory
    }

    pub(crate) fn offer_state(
        &mut self,
        id: GroupId,
        in_steps: bool,
    ) -> Option<(usize, &mut [u8])> {
        let group = self.slots[id.index()].as_mut().expect("the group was left");
        let others = group.participants.without(self.me);
        group.offer_state(in_steps).inspect(|_| self.data_due = self.data_due | others)
    }

    /// Takes a frame about groups. `seated` says whether its sender is in our latest view.
    pub(crate) fn handle_frame(
        &mut self,
        now: Instant,
        (from, seated): (MemberId, bool),
        frame: Frame<'_>,
        membership: &Membership<MEMBERS>,
    ) -> Result<(), Malformed> {
        match frame {
            Frame::Report(report) if seated => self.handle_report(from, &report, membership),
            Frame::Roll(roll) if seated && self.catch_up(roll, membership) => {
                self.handle_answer(from, membership);
            }
            Frame::Part(_, part, _) if part.trailing > 0 => return Err(Malformed),
            Frame::Part(stage, part, bytes) => {
                let piece = Piece { stage, part, len: bytes.len() };
                self.check(&piece)?;
                self.handle_piece(now, from, &piece, |place| {
                    place.into_iter().for_each(|place| place.copy_from_slice(bytes));
                    bytes.len()
                });
            }
            Frame::Handover(handover, piece) => {
                if let Some(id) = self.holding(handover.to).filter(|&id| self.is_in_step(id, from))
                {
                    self.get_mut(id).handle_handover(handover, piece)?;
                    self.advance(id);
                }
            }
            Frame::Tempo(Tempo { to, origin }) => {
                if let Some(id) = self.holding(to).filter(|&id| self.is_in_step(id, from)) {
                    self.get_mut(id).schedule.hear(from, origin);
                }
            }
            _ => {}
        }
        Ok(())
    }

    pub(crate) fn check(&self, piece: &Piece) -> Result<(), Malformed> {
        let fits = self.holding(piece.part.to).is_none_or(|id| self.get(id).fits(piece));
        fits.then_some(()).ok_or(Malformed)
    }

    pub(crate) fn has_some_of(&self, from: MemberId, piece: &Piece) -> bool {
        self.holding(piece.part.to).is_some_and(|id| self.get(id).has_some_of(from, piece))
    }

    /// Has `read` put the start of a piece in its place, and returns how much that was.
    pub(crate) fn handle_piece(
        &mut self,
        now: Instant,
        from: MemberId,
        piece: &Piece,
        read: impl FnOnce(Option<&mut [u8]>) -> usize,
    ) -> usize {
        self.now = now;
        let id = self.holding(piece.part.to).filter(|&id| self.get(id).fits(piece));
        let Some((id, place)) = id
            .and_then(|id| Some((id, self.get(id).place(from, self.is_in_step(id, from), piece)?)))
        else {
            return read(None);
        };
        let group = self.get_mut(id);
        let len = if IS_HOSTED && let Some(element) = group.element_for_result(from, piece) {
            group.receive_into_result((from, piece), element, |place| read(Some(place)))
        } else {
            read(Some(&mut group.memory.as_mut()[place]))
        };
        if group.placed(now, from, piece, len.min(piece.len)) {
            self.advance(id);
        }
        len
    }

    fn is_later(&self, roll: Roll, membership: &Membership<MEMBERS>) -> bool {
        membership.installed().is_some_and(|view| view.id == roll.view)
            && roll.count > self.roll.count
    }

    /// Moves on to a peer's roll call if it is a later one, and says whether it is now ours.
    fn catch_up(&mut self, roll: Roll, membership: &Membership<MEMBERS>) -> bool {
        if self.is_later(roll, membership) {
            self.open(roll, membership);
        }
        membership.installed().is_some() && roll == self.roll
    }

    /// Whatever was on its way over the old connection is sent again.
    pub(crate) fn link_up(&mut self, peer: MemberId, is_new: bool) {
        self.ids().for_each(|id| self.get_mut(id).link_up(peer, is_new));
        if is_new {
            self.figures.shared_rounds[peer.index()] = 0;
            self.figures.clocks.forget(peer);
        }
        self.answers_due = self.answers_due.with(peer) & self.called;
        self.reports_due[peer.index()] = self.present();
        self.data_due.insert(peer);
    }

    pub(crate) fn watch_stalls(&mut self, now: Instant, events: &mut Events) {
        for id in self.ids() {
            let group = self.get_mut(id);
            let stall = group.stalled(now);
            let round = stall.map(|debt| debt.round);
            if let Some(over) = group.stall.take_if(|told| Some(told.round) != round) {
                let (members, round, waited) = (over.members, over.round, now - over.since);
                events.push(Event::Resumed { group: id, members, round, waited });
            }
            if let (None, Some(debt)) = (core::mem::replace(&mut group.stall, stall), stall) {
                events.push(Event::Stalled { group: id, members: debt.members, round: debt.round });
            }
        }
    }

    /// When the next wait becomes a stall, if it is not over by then.
    pub(crate) fn next_stall(&self, now: Instant) -> Option<Instant> {
        let debts = self.ids().filter_map(|id| self.get(id).debt());
        debts.map(|debt| debt.since + STALL).filter(|&at| at > now).min()
    }

    /// Whether a stall that the host was told of has ended, or is owed by others now.
    pub(crate) fn has_stall_changed(&self) -> bool {
        let has_changed = |group: &Group<M, MEMBERS>| {
            group.stall.is_some() && group.stall != group.stalled(self.now)
        };
        self.ids().any(|id| has_changed(self.get(id)))
    }

    /// Who has stalled a group the longest.
    pub(crate) fn longest_stalled(&self, now: Instant) -> Option<MemberId> {
        let stalls = self.ids().filter_map(|id| self.get(id).stalled(now));
        stalls.min_by_key(|debt| debt.since)?.members.lowest()
    }

    pub(crate) fn due(&self) -> MemberSet {
        self.answers_due | self.data_due
    }

    /// The next frame for `to`, with at most `room` bytes of payload, or `part_room` of a round's.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn next_frame<'a>(
        &'a mut self,
        to: MemberId,
        room: usize,
        part_room: usize,
        copy: impl Copier<'a>,
    ) -> Option<Frame<'a>> {
        if self.answers_due.contains(to) {
            let due = &mut self.reports_due[to.index()];
            // The frozen go first, so that the peer enters the roll call with them frozen too.
            let frozen = if IS_HOSTED { *due & !self.steady } else { 0 };
            let Some(id) = slots_in(if frozen == 0 { *due } else { frozen }, 0).next() else {
                self.answers_due.take(to);
                return Some(Frame::Roll(self.roll));
            };
            *due &= !(1 << id.0);
            let (name, report) = (self.get(id).name, self.get(id).own_report());
            let (is_steady, partial) = (self.is_steady(id), self.get(id).partial);
            return Some(Frame::Report(NamedReport {
                roll: self.roll,
                name,
                report,
                is_steady,
                partial,
            }));
        }
        let mut turn = slots_in(self.occupied, self.turns[to.index()]);
        let Some((id, unsent)) = turn.find_map(|id| Some((id, self.get(id).unsent(to)?))) else {
            self.data_due.take(to);
            return None;
        };
        self.turns[to.index()] = (id.0 + 1) % 32;
        // This spares a short round a second search for each peer.
        if IS_HOSTED && self.occupied.is_power_of_two() && self.get(id).is_last(&unsent, part_room)
        {
            self.data_due.take(to);
        }
        Some(self.get_mut(id).next_frame((to, unsent), room, part_room, copy))
    }
}
