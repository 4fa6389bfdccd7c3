//! One group at one member: its rounds, and its participant's place in them.

use core::ops::Range;
use core::time::Duration;

use super::inbox::Inbox;
use super::scatter::Scatter;
use super::schedule::Schedule;
use super::store::Layout;
use super::{Arrival, Completion, GroupSpec, Notice};
use crate::clocks::Clocks;
use crate::limits::MAX_GROUP_NAME;
use crate::status::pad;
use crate::wire::{Outcome, Part, PartialState, Position, Report, Shape, Standing, Ticket};
use crate::{Instant, MemberId, MemberSet, Round};

mod borrowing;
mod pair;
mod recovery;
mod result;
mod traffic;

pub(crate) use borrowing::{Copier, copy_at_once};
use recovery::Recovery;
pub(super) use result::Step;

/// A round that is owed for this long has stalled.
pub(super) const STALL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Phase {
    /// A roll call is open. Our report must stay true, so no round completes.
    Frozen,
    /// The verdict left us out until these members arrive, or leave.
    Waiting(MemberSet),
    /// The verdict let us in, and the donor sends what we lack.
    CatchingUp,
    Running,
}

/// Whom a group waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Debt {
    pub members: MemberSet,
    pub round: Round,
    pub since: Instant,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Group<M, const MEMBERS: usize> {
    pub name: [u8; MAX_GROUP_NAME],
    me: MemberId,
    pub shape: Shape,
    declared: MemberSet,
    declared_in_view: Option<u64>,
    joined_at: Instant,
    /// The latest round before which anyone entered, and who did.
    entries: (Round, MemberSet),
    layout: Layout,
    pub(super) memory: M,
    /// Our part in the round in flight, if that is read where the host has it.
    borrowed: Option<M>,
    /// If that is an all-gather's: what is published of it, and has yet to be copied to its place.
    uncopied: Option<Range<usize>>,

    pub(super) ticket: Ticket,
    standing: Standing,
    phase: Phase,
    pub position: Position,
    pub participants: MemberSet,
    /// Of the round that `position` names.
    outcome: Outcome,
    /// Where that round's result lies: in its own place, or among the parts.
    result_at: usize,
    /// How much of the next result has been copied together.
    gathered: usize,
    closing: bool,
    /// Our latest part was skipped.
    behind: bool,
    /// Of the next round, and of the one that `position` names.
    pub start: Instant,
    last_start: Instant,
    pub schedule: Schedule,
    inbox: Inbox<MEMBERS>,
    scatter: Scatter<MEMBERS>,
    recovery: Recovery<MEMBERS>,
    /// What has been handed over to it, while it waits to enter.
    pub(super) partial: PartialState,

    /// The position of the participant's own state, which moves as it takes its notices.
    told: Option<Position>,
    /// Whether the last it was told is that it is in.
    inside: bool,
    eviction_untold: bool,
    notice: Option<Notice>,
    /// The stall that the host was told of.
    pub(super) stall: Option<Debt>,
}

impl<M: AsRef<[u8]> + AsMut<[u8]>, const MEMBERS: usize> Group<M, MEMBERS> {
    pub(super) fn new(
        now: Instant,
        (me, ticket): (MemberId, Ticket),
        spec: &GroupSpec<'_>,
        layout: Layout,
        memory: M,
    ) -> Self {
        Self {
            name: pad(spec.name),
            me,
            shape: spec.shape(),
            declared: spec.participants,
            declared_in_view: spec.declared_in_view,
            joined_at: now,
            entries: (Round(0), MemberSet::EMPTY),
            layout,
            memory,
            borrowed: None,
            uncopied: None,
            ticket,
            standing: Standing::Newcomer,
            phase: Phase::Frozen,
            position: Position::default(),
            participants: MemberSet::EMPTY,
            outcome: Outcome::default(),
            result_at: layout.result,
            gathered: 0,
            closing: false,
            behind: false,
            start: now,
            last_start: now,
            schedule: Schedule::default(),
            inbox: Inbox::new(),
            scatter: Scatter::new(),
            recovery: Recovery::new(),
            partial: PartialState::default(),
            told: None,
            inside: false,
            eviction_untold: false,
            notice: None,
            stall: None,
        }
    }

    fn round(&self) -> Round {
        self.position.completed.next()
    }

    pub(crate) fn has_published(&self) -> bool {
        self.standing == Standing::Holder && self.inbox.whole(self.me, self.round()).is_some()
    }

    pub(super) fn mark_closing(&mut self) {
        self.closing = true;
    }

    /// A part that shows what `round` does. Ours does not if it was skipped.
    fn model(&self, round: Round) -> Option<&Part> {
        let parts = self.participants.iter().filter_map(|member| self.inbox.begun(member, round));
        parts.map(|slot| &slot.head).find(|part| part.operation.is_some())
    }

    fn complete(
        &mut self,
        now: Instant,
        clocks: &Clocks<MEMBERS>,
        outcome: Outcome,
        result_at: usize,
    ) {
        debug_assert!(self.notice.is_none(), "it published, so it had taken its notice");
        // A peer that still lacks some of a scattered part has no use for it: the round was a mismatch.
        self.drop_borrowed();
        self.position.completed = self.round();
        (self.outcome, self.result_at, self.gathered) = (outcome, result_at, 0);
        self.recovery.stop_giving();
        self.last_start = self.start;
        self.start = match self.shape.period {
            Duration::ZERO => now,
            period => self.schedule.start(now, (self.round(), period), clocks),
        };
        let Position { epoch, completed: round, .. } = self.position;
        let Outcome { participants, error, operation, .. } = outcome;
        self.notice =
            Some(Notice::Completed(Completion { round, epoch, participants, error, operation }));
    }

    pub(super) fn notice(&self) -> Option<Notice> {
        if self.eviction_untold { Some(Notice::Evicted) } else { self.notice }
    }

    pub(super) fn take_notice(&mut self) -> Option<Notice> {
        if core::mem::take(&mut self.eviction_untold) {
            return Some(Notice::Evicted);
        }
        let notice = self.notice.take()?;
        if !matches!(notice, Notice::Refused(_)) {
            (self.told, self.inside) = (Some(self.position), true);
        }
        Some(notice)
    }

    pub(crate) fn result(&self) -> &[u8] {
        &self.memory.as_ref()[self.result_at..][..self.outcome.len]
    }

    pub(crate) fn part_len(&self, member: MemberId) -> usize {
        let lengths = self.memory.as_ref()[self.layout.lengths..].as_chunks().0;
        let in_result = self.outcome.participants.contains(member);
        if in_result { u32::from_le_bytes(lengths[member.index()]) as usize } else { 0 }
    }

    pub(crate) fn state(&self) -> &[u8] {
        &self.memory.as_ref()[self.layout.state()]
    }

    pub(crate) fn arrivals(&self) -> (Instant, impl Iterator<Item = Arrival> + Clone) {
        let arrival = |member| {
            let slot = self.inbox.begun(member, self.position.completed)?;
            let (computed, skipped) = (slot.head.computed.into(), slot.head.operation.is_none());
            Some(Arrival { member, at: slot.arrived, computed, skipped })
        };
        (self.last_start, self.participants.iter().filter_map(arrival))
    }

    pub(crate) fn owed_since(&self) -> Option<Instant> {
        let round = self.round();
        if self.phase != Phase::Running || self.inbox.begun(self.me, round).is_some() {
            return None;
        }
        self.first_arrival(round)
    }

    fn first_arrival(&self, round: Round) -> Option<Instant> {
        let arrivals = self.participants.iter().filter_map(|id| self.inbox.whole(id, round));
        arrivals.map(|slot| slot.arrived.max(self.start)).min()
    }

    /// Who holds the group up, once at least one participant is waiting.
    pub(crate) fn debt(&self) -> Option<Debt> {
        let round = self.round();
        if let Phase::Waiting(members) = self.phase {
            return Some(Debt { members, round, since: self.joined_at });
        } else if let Some(debt) = self.donors_debt() {
            return Some(debt);
        }
        // An entrant's round is still the one at which it left, and nobody owes that.
        let since = self.first_arrival(round).filter(|_| self.standing == Standing::Holder)?;
        let mut members = self.participants.filter(|id| self.inbox.whole(id, round).is_none());
        members = self.charge_donor(members);
        if members.is_empty()
            && let Some(model) = self.model(round).filter(|model| self.layout.scatters(model))
        {
            members = self.owing_shards(model.len);
        }
        members = members - self.awaiting_verdict();
        (!members.is_empty()).then_some(Debt { members, round, since })
    }

    pub(super) fn stalled(&self, now: Instant) -> Option<Debt> {
        self.debt().filter(|debt| now - debt.since >= STALL)
    }

    pub(super) fn link_up(&mut self, peer: MemberId, is_new: bool) {
        self.inbox.rewind(peer);
        self.scatter.mark_sent(peer, 0);
        self.recovery.rewind(peer);
        self.schedule.rewind(peer);
        if is_new {
            self.inbox.forget(peer);
        }
    }

    fn report(&self, seated_since: impl Fn(u64) -> MemberSet) -> Report {
        let Self { ticket, standing, position, shape, declared, closing, behind, .. } = *self;
        let awaited = self.declared_in_view.map_or(declared, |view| declared & seated_since(view));
        Report { ticket, standing, position, shape, awaited, closing, behind }
    }
}
