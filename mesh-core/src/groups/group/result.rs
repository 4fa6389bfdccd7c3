//! From the parts that have arrived to the round's result, a bounded step at a time.

use core::ops::Range;

use super::{Group, Phase};
use crate::figures::Figures;
use crate::groups::combine::{agreed_operation, reduce};
use crate::groups::scatter::shard;
use crate::wire::{Outcome, Part};
use crate::{
    ElementType, IS_HOSTED, Instant, MemberId, MemberSet, Operation, Reduction, RoundError,
};

type Fold = (Reduction, ElementType);

/// What a step came to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// Nothing can be done until more arrives.
    Idle,
    /// There may be more to do, and more to send.
    Worked,
    /// Where the result lies.
    Done(Result<Range<usize>, RoundError>),
}

impl<M: AsRef<[u8]> + AsMut<[u8]>, const MEMBERS: usize> Group<M, MEMBERS> {
    /// Works on the round in flight, and completes it if nothing is missing.
    pub(crate) fn advance(&mut self, now: Instant, figures: &mut Figures<MEMBERS>) -> Step {
        if self.phase == Phase::CatchingUp {
            self.finish_catching_up(now, figures);
        }
        let (round, participants) = (self.round(), self.participants);
        // This runs for each part. Parts in shared memory are read in ascending order, so there the gaps are at the top.
        let begun = participants.descending().all(|id| self.inbox.begun(id, round).is_some());
        if self.phase != Phase::Running || !begun {
            return Step::Idle;
        }
        let givers = participants.filter(|member| self.head(member).operation.is_some());
        let request = |member| (self.head(member).operation, self.head(member).len);
        let agreed = agreed_operation(givers, request);
        let step = self.step(givers, agreed);
        let Step::Done(result) = &step else { return step };
        let published = self.inbox.begun(self.me, round).expect("all have begun").arrived;
        let newcomers = self.new_in(round);
        for member in participants.iter() {
            let slot = self.inbox.begun(member, round).expect("all have begun");
            let len = u32::try_from(slot.head.len).expect("a part is within MAX_RESULT");
            self.memory.as_mut()[self.layout.lengths..].as_chunks_mut().0[member.index()] =
                len.to_le_bytes();
            let arrived = if newcomers.contains(member) { published } else { slot.arrived };
            figures.record_round(member, arrived - published);
        }
        figures.total_rounds += 1;
        let place = result.clone().unwrap_or(self.layout.result..self.layout.result);
        let (error, operation) = (result.clone().err(), agreed.ok());
        let outcome = Outcome { participants: givers, error, len: place.len(), operation };
        self.complete(now, &figures.clocks, outcome, place.start);
        step
    }

    fn head(&self, member: MemberId) -> &Part {
        &self.inbox.begun(member, self.round()).expect("all have begun").head
    }

    /// `givers` are the participants whose parts were not skipped.
    fn step(&mut self, givers: MemberSet, agreed: Result<Operation, RoundError>) -> Step {
        let model = *self.head(givers.lowest().unwrap_or(self.me));
        let whole = |member| self.inbox.whole(member, model.round).is_some();
        let result = self.layout.result;
        match agreed {
            Ok(Operation::AllReduce(reduction, element)) if self.layout.scatters(&model) => {
                self.reduce_shard(givers, (reduction, element), model.len)
            }
            _ if !self.participants.iter().all(whole) => Step::Idle,
            Err(mismatch) => Step::Done(Err(mismatch)),
            Ok(Operation::Barrier) => Step::Done(Ok(result..result)),
            Ok(Operation::Broadcast(root)) if givers.contains(root) => {
                Step::Done(Ok(self.span(root)))
            }
            Ok(Operation::Broadcast(_)) => Step::Done(Err(RoundError::RootLost)),
            Ok(Operation::AllGather) => self.gather(),
            Ok(Operation::AllReduce(reduction, element)) => {
                self.reduce(givers, (reduction, element), 0..model.len);
                Step::Done(Ok(result..result + model.len))
            }
        }
    }

    /// Where a member's part lies.
    fn span(&self, member: MemberId) -> Range<usize> {
        let start = self.layout.part(member, self.round());
        start..start + self.head(member).len
    }

    fn gather(&mut self) -> Step {
        if self.finish_copying() {
            return Step::Worked;
        }
        let spans = self.participants.iter().map(|member| self.span(member));
        let total = spans.clone().fold(0_usize, |total, span| total.saturating_add(span.len()));
        if total > self.layout.result_capacity {
            return Step::Done(Err(RoundError::TooLarge));
        }
        let mut filled = spans.filter(|span| !span.is_empty());
        let first = filled.next().unwrap_or_default();
        let join = |all: Range<usize>, next: Range<usize>| {
            (all.end == next.start).then_some(all.start..next.end)
        };
        if let Some(adjacent) = filled.try_fold(first, join).filter(|_| total > 0) {
            return Step::Done(Ok(adjacent));
        }

        let (result, goal) = (self.layout.result, total.min(self.gathered + self.layout.step));
        let mut at = 0;
        for member in self.participants.iter() {
            let span = self.span(member);
            let [from, to] =
                [self.gathered, goal].map(|bound| bound.clamp(at, at + span.len()) - at);
            self.memory
                .as_mut()
                .copy_within(span.start + from..span.start + to, result + at + from);
            at += span.len();
        }
        self.gathered = goal;
        if goal == total { Step::Done(Ok(result..result + total)) } else { Step::Worked }
    }

    fn reduce(&mut self, givers: MemberSet, (reduction, element): Fold, range: Range<usize>) {
        let (round, layout) = (self.round(), self.layout);
        let (result, part) = layout.split(self.memory.as_mut(), round);
        let borrowed = self.borrowed.as_ref().filter(|_| IS_HOSTED).map(M::as_ref);
        let part = |member| borrowed.filter(|_| member == self.me).unwrap_or_else(|| part(member));
        let parts = givers.iter().map(|member| &part(member)[range.clone()]);
        reduce(reduction, element, parts, &mut result[range.clone()]);
    }

    /// Reduces what all have sent of our shard, which we have even if we were skipped.
    fn reduce_shard(&mut self, givers: MemberSet, fold @ (_, element): Fold, len: usize) -> Step {
        let (round, own) = (self.round(), shard(self.participants, self.me, len));
        let from = own.start + self.scatter.reduced(round, self.me);
        let arrived = givers.iter().map(|member| self.head(member).offset);
        let to = arrived.fold(own.end.min(from + self.layout.step), usize::min);
        let to = to - to % element.size();
        if to > from {
            let (to, is_in_result) = self.scatter.take_run(round, from..to);
            if is_in_result {
                self.add_own(element, from..to);
            } else {
                self.reduce(givers, fold, from..to);
            }
            self.scatter.mark_reduced(round, self.me, to - own.start);
            Step::Worked
        } else if self.has_published() && self.owing_shards(len).is_empty() {
            Step::Done(Ok(self.layout.result..self.layout.result + len))
        } else {
            Step::Idle
        }
    }

    /// What there is of the result of an all-reduce that is shared out: its offset, and the ranges in it.
    pub(crate) fn partial_result(&self) -> (usize, impl Iterator<Item = Range<usize>>) {
        let (round, participants) = (self.round(), self.participants);
        let len = self.inbox.begun(self.me, round).map_or(0, |own| own.head.len);
        let reduced = move |owner| {
            let start = shard(participants, owner, len).start;
            start..start + self.scatter.reduced(round, owner)
        };
        let owners = if self.phase == Phase::Running { participants } else { MemberSet::EMPTY };
        (self.layout.result, owners.iter().map(reduced))
    }

    /// Whose reduced shards of a part of `len` are not all here.
    pub(super) fn owing_shards(&self, len: usize) -> MemberSet {
        let reduced = |owner| self.scatter.reduced(self.round(), owner);
        self.participants
            .filter(|owner| reduced(owner) < shard(self.participants, owner, len).len())
    }
}
