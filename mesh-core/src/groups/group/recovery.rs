//! A group's side of a roll call: its report, the verdict, and the hand-over that follows.

use core::ops::Range;

use super::{Debt, Group, Phase};
use crate::figures::Figures;
use crate::groups::store::Layout;
use crate::groups::verdict::{self, Course, Verdict};
use crate::wire::{
    Frame, Handover, Outcome, PartialState, Position, Report, Standing, StateId, Ticket,
};
use crate::{Entry, Epoch, IS_HOSTED, Instant, Malformed, MemberId, MemberSet, Notice, Round};

fn state_id(donor: MemberId, Position { epoch, completed, .. }: Position) -> StateId {
    StateId { epoch, completed, donor: u32::from(donor).to_le_bytes()[0] }
}

/// All that belongs to the last roll call that froze the group.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Recovery<const MEMBERS: usize> {
    reports: [Report; MEMBERS],
    present: MemberSet,
    /// Who has answered, with a report or without.
    answered: MemberSet,
    /// Who has the group steady in the latest roll call.
    steady: MemberSet,
    /// Where the verdict puts the group.
    goal: Position,

    /// As the donor: who lacks something, who has yet to be sent it all, and how far each has come.
    needy: MemberSet,
    unserved: MemberSet,
    sent: [usize; MEMBERS],
    /// Every entrant has this much of the state already.
    resumed_at: usize,
    /// How far the participant has copied its state for them, once it has begun.
    offered: Option<usize>,

    /// As a laggard or an entrant: the offset reached, and the outcome once it is the end.
    received: usize,
    handed: Option<Outcome>,
    /// As an entrant: whether the hand-over has begun.
    has_piece: bool,

    /// Those that lack the state.
    entrants: MemberSet,
    /// If there are any: their donor, and since when it owes the first piece.
    donor: Option<(MemberId, Instant)>,
}

impl<const MEMBERS: usize> Recovery<MEMBERS> {
    pub(super) fn new() -> Self {
        Self {
            reports: [Report::default(); MEMBERS],
            present: MemberSet::EMPTY,
            answered: MemberSet::EMPTY,
            steady: MemberSet::EMPTY,
            goal: Position::default(),
            resumed_at: 0,
            needy: MemberSet::EMPTY,
            unserved: MemberSet::EMPTY,
            sent: [0; MEMBERS],
            offered: None,
            received: 0,
            handed: None,
            has_piece: false,
            entrants: MemberSet::EMPTY,
            donor: None,
        }
    }

    fn has_state(&self, member: MemberId) -> bool {
        self.reports[member.index()].standing == Standing::Holder
    }

    /// As the donor: where the bytes that `member` lacks begin.
    fn start(&self, member: MemberId, layout: &Layout) -> usize {
        if self.has_state(member) { layout.lengths } else { self.resumed_at }
    }

    /// The offsets that can go to `to` now. The result follows the state, whatever its length.
    fn unsent(&self, to: MemberId, layout: &Layout) -> Range<usize> {
        let ready = match self.offered {
            _ if self.has_state(to) => usize::MAX,
            Some(offered) if !IS_HOSTED || offered == layout.state().end => usize::MAX,
            offered => offered.unwrap_or(0),
        };
        self.sent[to.index()].max(self.start(to, layout))..ready
    }

    pub(super) fn rewind(&mut self, peer: MemberId) {
        self.sent[peer.index()] = 0;
        self.unserved = self.unserved.with(peer) & self.needy;
    }

    /// Once a later round is complete, everyone had what it lacked.
    pub(super) fn stop_giving(&mut self) {
        (self.needy, self.unserved) = (MemberSet::EMPTY, MemberSet::EMPTY);
    }

    pub(super) fn has_frame(&self, to: MemberId, layout: &Layout) -> bool {
        self.unserved.contains(to) && !self.unsent(to, layout).is_empty()
    }
}

impl<M: AsRef<[u8]> + AsMut<[u8]>, const MEMBERS: usize> Group<M, MEMBERS> {
    /// The next piece of what `to` lacks. Offsets count as if the result lay in its own place.
    pub(super) fn next_handover(&mut self, to: MemberId, room: usize) -> Frame<'_> {
        let (recovery, result) = (&mut self.recovery, self.layout.result);
        let Range { start: offset, end: ready } = recovery.unsent(to, &self.layout);
        let last = result + self.outcome.len;
        let (source, limit) = if offset < result {
            (offset, result)
        } else {
            (self.result_at + offset - result, last)
        };
        let end = limit.min(ready).min(offset + room);
        recovery.sent[to.index()] = end;
        if end == last {
            recovery.unserved.take(to);
        }
        let (to, of) = (recovery.reports[to.index()].ticket, state_id(self.me, recovery.goal));
        let handover = Handover { to, offset, outcome: self.outcome, of };
        Frame::Handover(handover, &self.memory.as_ref()[source..][..end - offset])
    }

    /// Has the next roll call freeze it. That must open at once.
    pub(crate) fn unsettle(&mut self) {
        self.phase = Phase::Frozen;
    }

    /// Goes on through a new roll call, unless it awaits a verdict.
    pub(crate) fn stay_steady(&mut self) -> bool {
        self.recovery.steady = MemberSet::EMPTY;
        self.phase != Phase::Frozen
    }

    pub(crate) fn handle_steady(&mut self, from: MemberId) {
        self.recovery.steady.insert(from);
    }

    pub(crate) fn handle_answer(&mut self, from: MemberId) {
        if IS_HOSTED && self.phase == Phase::Frozen {
            self.recovery.answered.insert(from);
        }
    }

    /// For a steady group, once `member` has answered: whether it had the group, and has it no more.
    pub(crate) fn misses(&self, member: MemberId) -> bool {
        (self.recovery.present - self.recovery.steady).contains(member)
    }

    /// Whether `member` froze it too, in the roll call that last froze it here.
    pub(crate) fn is_frozen_at(&self, member: MemberId) -> bool {
        self.recovery.present.contains(member)
    }

    /// Stops completing rounds, and fixes the report for a new roll call.
    pub(crate) fn freeze(&mut self, seated_since: impl Fn(u64) -> MemberSet) {
        (self.phase, self.gathered) = (Phase::Frozen, 0);
        self.unscatter();
        self.schedule.freeze();
        self.recovery = Recovery::new();
        self.handle_report(self.me, self.report(seated_since));
        self.recovery.received =
            if self.standing == Standing::Holder { self.layout.lengths } else { self.partial.len };
    }

    pub(crate) fn own_report(&self) -> Report {
        self.recovery.reports[self.me.index()]
    }

    pub(crate) fn handle_report(&mut self, from: MemberId, report: Report) {
        self.recovery.reports[from.index()] = report;
        self.recovery.present.insert(from);
    }

    /// If a holder is the donor, the state that it gives is the one that it has now.
    pub(crate) fn handle_partial(
        &mut self,
        from: MemberId,
        PartialState { of, len }: PartialState,
    ) {
        if IS_HOSTED && self.standing == Standing::Holder && of == state_id(self.me, self.position)
        {
            self.recovery.sent[from.index()] = len.min(self.layout.state().end);
        }
    }

    /// Takes the verdict of a full roll call. False if it finds our state unfit to go on with.
    pub(crate) fn decide(&mut self, now: Instant, view: u64, fresh: Epoch) -> bool {
        let Recovery { reports, present, steady, .. } = &self.recovery;
        // Whoever was steady has our report too, and opens the next.
        if IS_HOSTED && !steady.is_empty() {
            return true;
        }
        let report = |member: MemberId| reports[member.index()];
        let misfits = present.filter(|member| report(member).shape != self.shape);
        match verdict::decide(*present, report, fresh) {
            Verdict::Await(missing) => self.phase = Phase::Waiting(missing),
            Verdict::Discord => self.refuse(misfits),
            Verdict::Proceed(course) => {
                let keeps_state = (course.participants - course.entrants).contains(self.me);
                if self.standing == Standing::Holder && !keeps_state {
                    return false;
                } else if course.participants.contains(self.me) {
                    self.follow(now, view, &course);
                } else if misfits.contains(course.donor) {
                    self.refuse(misfits);
                } else {
                    self.phase = Phase::Waiting(course.participants);
                }
            }
        }
        true
    }

    fn refuse(&mut self, misfits: MemberSet) {
        self.phase = Phase::Waiting(misfits);
        self.notice = Some(Notice::Refused(misfits));
    }

    fn follow(&mut self, now: Instant, view: u64, course: &Course) {
        self.seat(course.participants);
        self.recovery.goal = Position { epoch: course.epoch, view, completed: course.completed };
        let needy = course.laggards | course.entrants;
        if course.donor == self.me {
            if IS_HOSTED {
                let claims =
                    course.entrants.iter().map(|member| self.recovery.sent[member.index()]);
                self.recovery.resumed_at = claims.min().unwrap_or(0);
            }
            // A founder that missed the first verdict is an entrant. With no state to copy, it need
            // not wait for our first part, which may itself be waiting for it in another group.
            if IS_HOSTED && self.has_nothing_to_copy() {
                self.recovery.offered = Some(0);
            }
            (self.recovery.needy, self.recovery.unserved) = (needy, needy);
            self.schedule.keep_time_for(course.participants.without(self.me));
        }
        self.phase = if needy.contains(self.me) { Phase::CatchingUp } else { Phase::Running };
        if IS_HOSTED && !course.entrants.is_empty() {
            let round = Round(course.completed.0 + 1);
            self.entries = (round, self.new_in(round) | course.entrants);
            self.recovery.entrants = course.entrants;
            // It gives the state with its next part, which is not due for up to a period.
            self.recovery.donor = Some((course.donor, now + self.shape.period));
        }
        if self.standing == Standing::Holder {
            self.position.view = view;
        } else if self.phase == Phase::Running {
            self.enter(now, false);
        }
    }

    fn seat(&mut self, participants: MemberSet) {
        for member in (self.participants | participants).iter() {
            let ticket = self.recovery.reports[member.index()].ticket;
            self.inbox.seat(member, participants.contains(member).then_some(ticket));
        }
        self.participants = participants;
    }

    fn enter(&mut self, now: Instant, handed_over: bool) {
        (self.start, self.behind) = (now, false);
        (self.standing, self.partial) = (Standing::Holder, PartialState::default());
        self.position = self.recovery.goal;
        let (round, epoch, participants) = (self.round(), self.position.epoch, self.participants);
        self.notice = Some(Notice::Entered(Entry { round, epoch, participants, handed_over }));
    }

    /// The donor may have had the verdict before we do, so this can come while we are frozen.
    pub(crate) fn handle_handover(
        &mut self,
        Handover { offset, outcome, of, .. }: Handover,
        piece: &[u8],
    ) -> Result<(), Malformed> {
        let (end, last) = (offset.saturating_add(piece.len()), self.layout.result + outcome.len);
        if outcome.len > self.layout.result_capacity || end > last {
            return Err(Malformed);
        }
        let recovery = &mut self.recovery;
        let expected = matches!(self.phase, Phase::Frozen | Phase::CatchingUp);
        let may_resume = IS_HOSTED && self.standing != Standing::Holder;
        if expected && may_resume && self.partial.of != of {
            (self.partial, recovery.received) = (PartialState { of, len: 0 }, 0);
        }
        if expected && (offset..end).contains(&recovery.received) {
            // The result that was here is spoilt. Nobody can lack it: we published the next round.
            (self.outcome, self.result_at) = (Outcome::default(), self.layout.result);
            let news = &piece[recovery.received - offset..];
            self.memory.as_mut()[recovery.received..end].copy_from_slice(news);
            recovery.received = end;
            if may_resume && of != StateId::default() {
                self.partial.len = end.min(self.layout.state().end);
            }
            (recovery.handed, recovery.has_piece) = ((end == last).then_some(outcome), true);
        }
        Ok(())
    }

    pub(super) fn finish_catching_up(&mut self, now: Instant, figures: &mut Figures<MEMBERS>) {
        let Some(outcome) = self.recovery.handed else { return };
        let gained = self.recovery.goal.completed.0.saturating_sub(self.position.completed.0);
        figures.total_rounds = figures.total_rounds.wrapping_add(gained);
        self.phase = Phase::Running;
        if self.standing == Standing::Holder {
            self.complete(now, &figures.clocks, outcome, self.layout.result);
            // Whoever lacks that round is handed it too, so nobody needs our part in it.
            self.inbox.discard(self.me, |_| true);
        } else {
            self.outcome = outcome;
            self.enter(now, true);
        }
    }

    /// What the donor owes us, while its hand-over has yet to begin.
    pub(super) fn donors_debt(&self) -> Option<Debt> {
        let is_waiting = self.is_entering() && !self.recovery.has_piece;
        let (donor, since) = self.recovery.donor.filter(|_| is_waiting)?;
        let round = Round(self.recovery.goal.completed.0 + 1);
        Some(Debt { members: MemberSet::EMPTY.with(donor), round, since })
    }

    fn is_entering(&self) -> bool {
        IS_HOSTED && self.phase == Phase::CatchingUp && self.recovery.entrants.contains(self.me)
    }

    /// Where the group is. An entrant's own position is still the one at which it left.
    pub(crate) fn known_position(&self) -> Position {
        if self.is_entering() { self.recovery.goal } else { self.position }
    }

    /// Those whose first round that is, if it is the latest entry's. Their parts are late by the hand-over.
    pub(crate) fn new_in(&self, round: Round) -> MemberSet {
        if IS_HOSTED && self.entries.0 == round { self.entries.1 } else { MemberSet::EMPTY }
    }

    /// Those that owe the next round, with the donor in place of the entrants that it holds up. They get the
    /// state only with its part. Only the donor knows if that part has come without the state.
    pub(super) fn charge_donor(&self, owing: MemberSet) -> MemberSet {
        let Recovery { entrants, donor, offered, .. } = self.recovery;
        let Some((donor, _)) = donor.filter(|_| IS_HOSTED && !self.has_nothing_to_copy()) else {
            return owing;
        };
        let holds_up = owing.contains(donor) || offered.is_none() && self.has_entrant();
        if holds_up { (owing - (entrants & self.new_in(self.round()))).with(donor) } else { owing }
    }

    /// The peers that have answered, and whose parts cannot come before the verdict: those that enter or
    /// leave, or all of them if the round may be scattered.
    pub(super) fn awaiting_verdict(&self) -> MemberSet {
        if !IS_HOSTED || self.phase != Phase::Frozen {
            return MemberSet::EMPTY;
        }
        let model = self.model(self.round());
        let scatters = model.map_or(self.layout.can_scatter(), |model| self.layout.scatters(model));
        // Whoever was steady has yet to open the next roll call.
        let answered = self.recovery.answered - self.recovery.steady;
        answered.filter(|member| scatters || !self.recovery.has_state(member))
    }

    /// Whether the verdict's entrants are founders of a group with no state.
    fn has_nothing_to_copy(&self) -> bool {
        self.recovery.goal.completed == Round(0) && self.layout.state().is_empty()
    }

    /// Whether an entrant lacks the state that this member is to give it.
    pub(crate) fn has_entrant(&self) -> bool {
        self.recovery.needy.iter().any(|member| !self.recovery.has_state(member))
    }

    /// Whether an entrant needs more of the participant's state, and the participant is at a boundary.
    pub(crate) fn wants_state(&self) -> bool {
        let offered = self.recovery.offered;
        self.has_entrant() && offered != Some(self.layout.state().end) && self.has_published()
    }

    /// The place for the participant's state or for its next step's worth, and the offset of that.
    pub(crate) fn offer_state(&mut self, in_steps: bool) -> Option<(usize, &mut [u8])> {
        if !self.wants_state() {
            return None;
        }
        let (recovery, len) = (&self.recovery, self.layout.state().end);
        let (mut from, mut to) = (0, len);
        if IS_HOSTED && in_steps {
            from = recovery.offered.unwrap_or(recovery.resumed_at);
            to = len.min(from + self.layout.step);
        }
        self.recovery.offered = Some(to);
        Some((from, &mut self.memory.as_mut()[from..to]))
    }

    /// Ends this stay. What the participant was not yet told never happened.
    pub(crate) fn evict(&mut self, ticket: Ticket) {
        self.eviction_untold |= core::mem::take(&mut self.inside);
        (self.phase, self.notice) = (Phase::Frozen, None);
        self.drop_borrowed();
        self.standing = if self.told.is_some() { Standing::Doubted } else { Standing::Newcomer };
        self.position = self.told.unwrap_or_default();
        (self.ticket, self.outcome, self.closing) = (ticket, Outcome::default(), false);
        (self.result_at, self.partial) = (self.layout.result, PartialState::default());
        self.seat(MemberSet::EMPTY);
    }
}
