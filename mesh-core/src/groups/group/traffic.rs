//! A round's bytes on their way in and out.

use core::ops::Range;

use super::{Copier, Group, Phase};
use crate::groups::scatter::{Scatter, shard};
use crate::groups::store::parity;
use crate::wire::{Frame, Part, Piece, Stage, Tempo};
use crate::{Instant, MemberId, Operation, PublishError};

/// What a peer is to be sent next.
pub(crate) enum Unsent {
    Tempo(Tempo),
    Handover,
    /// With how far the part is ready.
    Piece(Stage, Part, usize),
}

impl<M: AsRef<[u8]> + AsMut<[u8]>, const MEMBERS: usize> Group<M, MEMBERS> {
    /// Where our next part goes, while the participant is between two rounds.
    pub(crate) fn next_part(&mut self) -> Option<&mut [u8]> {
        let round = self.round();
        let is_free =
            self.inside && self.notice.is_none() && self.inbox.begun(self.me, round).is_none();
        // Our part in the round before last lay there. Everyone has published since, so has it.
        let place = self.layout.part(self.me, round);
        is_free.then(|| &mut self.memory.as_mut()[place..][..self.shape.part_capacity])
    }

    /// Takes the next step's worth of our part from `read`, and says whether that was the last.
    pub(crate) fn publish(
        &mut self,
        now: Instant,
        operation: Option<Operation>,
        len: usize,
        read: impl FnOnce(usize, &mut [u8]),
    ) -> Result<bool, PublishError> {
        let len = match operation {
            None | Some(Operation::Barrier) => 0,
            Some(Operation::Broadcast(root)) if root != self.me => 0,
            Some(Operation::AllReduce(_, element)) if !len.is_multiple_of(element.size()) => {
                return Err(PublishError::Ragged);
            }
            _ => len,
        };
        if len > self.shape.part_capacity {
            return Err(PublishError::TooLong);
        }
        let (ticket, round) = (self.ticket, self.round());
        let offset = self.inbox.begun(self.me, round).map_or(0, |slot| slot.head.offset);
        let computed = (now - self.start).into();
        let part = Part { offset, computed, ..Part::whole(ticket, round, operation, len) };
        let end = len.min(offset + self.layout.step);
        if !self.inside || self.notice.is_some() || !self.inbox.wants(self.me, &part, end) {
            return Err(PublishError::OutOfTurn);
        }
        self.behind = operation.is_none();
        self.finish_copying();
        read(offset, &mut self.memory.as_mut()[self.layout.part(self.me, round)..][offset..end]);
        Ok(self.inbox.receive(now, self.me, &part, end))
    }

    /// Whether a peer's piece could belong to this group at all.
    pub(crate) fn fits(&self, Piece { part, len, .. }: &Piece) -> bool {
        let bounds =
            [part.start, part.offset, part.offset.saturating_add(*len), part.end, part.len];
        let all_of_it = self.layout.scatters(part) || (part.start, part.end) == (0, part.len);
        let capacity = if part.operation.is_some() { self.shape.part_capacity } else { 0 };
        bounds.is_sorted() && part.len <= capacity && all_of_it
    }

    /// Where a piece that fits goes, if it is wanted. `is_in_step` says whether its sender has our
    /// verdict, and so cuts parts as we do.
    pub(crate) fn place(
        &self,
        from: MemberId,
        is_in_step: bool,
        piece: &Piece,
    ) -> Option<Range<usize>> {
        let (part, end) = (&piece.part, piece.part.offset + piece.len);
        let base = match piece.stage {
            Stage::Part => {
                // Until we publish, the last result may be in use where its parts lie.
                let over_result = self.result_at > self.layout.result
                    && parity(part.round) == parity(self.position.completed)
                    && self.inbox.begun(self.me, self.round()).is_none();
                let in_time = !over_result && (is_in_step || !self.layout.scatters(part));
                (in_time && self.inbox.wants(from, part, end))
                    .then(|| self.layout.part(from, part.round))?
            }
            Stage::Reduced => {
                let own = self.inbox.begun(self.me, self.round())?.head;
                let reached = part.start + self.scatter.reduced(part.round, from);
                let is_its_shard = match self.phase {
                    Phase::Running => {
                        self.inbox.ticket(from) == Some(part.from)
                            && shard(self.participants, from, part.len) == (part.start..part.end)
                    }
                    // A skipped part outlasts a roll call, so the sender needs nothing more of us
                    // and may have the verdict first. It does not send the shard again.
                    Phase::Frozen => is_in_step && own.operation.is_none(),
                    Phase::Waiting(_) | Phase::CatchingUp => false,
                };
                let expected = is_its_shard
                    && part.round == own.round
                    && (part.len == own.len || own.operation.is_none());
                (expected && (part.offset..end).contains(&reached)).then_some(self.layout.result)?
            }
        };
        Some(base + part.offset..base + end)
    }

    pub(crate) fn has_some_of(&self, from: MemberId, Piece { stage, part, .. }: &Piece) -> bool {
        let reached = match stage {
            Stage::Part => self.inbox.held(from, part).map_or(0, |slot| slot.head.offset),
            Stage::Reduced => part.start + self.scatter.reduced(part.round, from),
        };
        reached > part.offset
    }

    /// The first `len` bytes of a wanted piece are in place. Says whether the round can advance.
    pub(crate) fn placed(
        &mut self,
        now: Instant,
        from: MemberId,
        piece: &Piece,
        len: usize,
    ) -> bool {
        let (part, end) = (&piece.part, piece.part.offset + len);
        match piece.stage {
            Stage::Part => self.inbox.receive(now, from, part, end) || self.layout.scatters(part),
            Stage::Reduced => {
                self.scatter.mark_reduced(part.round, from, end - part.start);
                end == part.end
            }
        }
    }

    /// Drops what was scattered under the last verdict, and what no peer can need of ours.
    pub(super) fn unscatter(&mut self) {
        let (layout, round) = (self.layout, self.round());
        self.scatter = Scatter::new();
        for member in crate::MemberSet::first(MEMBERS).iter() {
            let is_needed = |part: &Part| member == self.me && part.round == round;
            self.inbox.discard(member, |part| layout.scatters(part) && !is_needed(part));
        }
        if self.inbox.begun(self.me, round).is_some_and(|own| layout.scatters(&own.head)) {
            self.inbox.send_again(round);
        }
    }

    fn unsent_shard(&self, to: MemberId) -> Option<(Part, usize)> {
        let (round, unsent) = self.scatter.unsent(self.me, to)?;
        let (model, from, to) = (*self.model(round)?, self.ticket, self.inbox.ticket(to)?);
        let Range { start, end } = shard(self.participants, self.me, model.len);
        let part = Part { to, from, offset: start + unsent.start, start, end, ..model };
        Some((part, start + unsent.end))
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn unsent_part(&self, to: MemberId) -> Option<(Part, usize)> {
        self.inbox.unsent((self.me, to), |part| match self.layout.scatters(part) {
            false => Some(0..part.len),
            true => (self.phase == Phase::Running).then(|| shard(self.participants, to, part.len)),
        })
    }

    fn unsent_tempo(&self, to: MemberId) -> Option<Tempo> {
        Some(Tempo { origin: self.schedule.news_for(to)?, to: self.inbox.ticket(to)? })
    }

    /// The oldest news goes first.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn unsent(&self, to: MemberId) -> Option<Unsent> {
        if let Some(tempo) = self.unsent_tempo(to) {
            Some(Unsent::Tempo(tempo))
        } else if self.recovery.has_frame(to, &self.layout) {
            Some(Unsent::Handover)
        } else if let Some((part, ready)) = self.unsent_shard(to) {
            Some(Unsent::Piece(Stage::Reduced, part, ready))
        } else {
            self.unsent_part(to).map(|(part, ready)| Unsent::Piece(Stage::Part, part, ready))
        }
    }

    /// Whether one frame takes it, and nothing can follow until there is news.
    pub(crate) fn is_last(&self, unsent: &Unsent, part_room: usize) -> bool {
        matches!(unsent, Unsent::Piece(Stage::Part, part, ready)
            if ready - part.offset <= part_room && self.inbox.begun(self.me, part.round.next()).is_none())
    }

    /// `room` is for a hand-over's payload, and `part_room` a round's.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn next_frame<'a>(
        &'a mut self,
        (to, unsent): (MemberId, Unsent),
        room: usize,
        part_room: usize,
        copy: impl Copier<'a>,
    ) -> Frame<'a> {
        let (stage, part, ready) = match unsent {
            Unsent::Tempo(tempo) => {
                self.schedule.mark_told(to);
                return Frame::Tempo(tempo);
            }
            Unsent::Handover => return self.next_handover(to, room),
            Unsent::Piece(stage, part, ready) => (stage, part, ready),
        };
        let end = ready.min(part.offset + part_room);
        let bytes = if stage == Stage::Reduced {
            self.scatter.mark_sent(to, end - part.start);
            &self.memory.as_ref()[self.layout.result..][part.offset..end]
        } else {
            self.inbox.mark_sent(to, &part, end);
            self.own_piece(&part, part.offset..end, copy)
        };
        Frame::Part(stage, part, bytes)
    }
}
