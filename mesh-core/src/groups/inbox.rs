//! Parts on their way: how much of each has arrived here, and how much of ours each peer was sent.
//!
//! A part never changes, and is known by its sender's ticket and its round. So nothing is
//! acknowledged: after a broken connection our last two are sent again, and repeats fall away.

use core::ops::Range;

use super::store::parity;
use crate::wire::{Part, Ticket};
use crate::{Instant, MemberId, Round};

/// The place for one member's part in every other round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Slot {
    /// Its `offset` is how far the part has come.
    pub head: Part,
    /// When the last piece came.
    pub arrived: Instant,
}

impl Slot {
    fn is_whole(&self) -> bool {
        self.head.offset == self.head.end
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Cursor {
    round: Round,
    offset: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Partner {
    /// Set while it is a participant.
    ticket: Option<Ticket>,
    slots: [Option<Slot>; 2],
    sent: Cursor,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Inbox<const MEMBERS: usize>([Partner; MEMBERS]);

impl<const MEMBERS: usize> Inbox<MEMBERS> {
    pub(super) fn new() -> Self {
        Self([Partner::default(); MEMBERS])
    }

    /// Says under which ticket `member` takes part from now on, if it does.
    pub(super) fn seat(&mut self, member: MemberId, ticket: Option<Ticket>) {
        let partner = &mut self.0[member.index()];
        if partner.ticket != ticket {
            (partner.ticket, partner.sent) = (ticket, Cursor::default());
        }
    }

    pub(super) fn ticket(&self, member: MemberId) -> Option<Ticket> {
        self.0[member.index()].ticket
    }

    /// A new incarnation counts its tickets from the start again.
    pub(super) fn forget(&mut self, member: MemberId) {
        self.0[member.index()] = Partner::default();
    }

    pub(super) fn rewind(&mut self, member: MemberId) {
        self.0[member.index()].sent = Cursor::default();
    }

    /// Forgets the parts of `member` that `stale` picks.
    pub(super) fn discard(&mut self, member: MemberId, stale: impl Fn(&Part) -> bool) {
        for slot in &mut self.0[member.index()].slots {
            slot.take_if(|slot| stale(&slot.head));
        }
    }

    /// Sends everyone our part in `round` from its start.
    pub(super) fn send_again(&mut self, round: Round) {
        for partner in &mut self.0 {
            partner.sent = partner.sent.min(Cursor { round, offset: 0 });
        }
    }

    /// A participant's part in `round`, once some of it is here.
    pub(super) fn begun(&self, member: MemberId, round: Round) -> Option<&Slot> {
        let partner = &self.0[member.index()];
        let slot = partner.slots[parity(round)].as_ref();
        slot.filter(|slot| slot.head.round == round && Some(slot.head.from) == partner.ticket)
    }

    /// A participant's part in `round`, once all that we are to get of it is here.
    pub(super) fn whole(&self, member: MemberId, round: Round) -> Option<&Slot> {
        self.begun(member, round).filter(|slot| slot.is_whole())
    }

    pub(super) fn held(&self, member: MemberId, part: &Part) -> Option<&Slot> {
        let slot = self.0[member.index()].slots[parity(part.round)].as_ref();
        slot.filter(|slot| (slot.head.from, slot.head.round) == (part.from, part.round))
    }

    /// Whether a piece that ends at `end` brings anything new, and leaves no gap.
    pub(super) fn wants(&self, member: MemberId, part: &Part, end: usize) -> bool {
        let Some(Slot { head, .. }) = self.held(member, part) else {
            return part.offset == part.start;
        };
        let shape = |part: &Part| (part.operation, part.len, part.start, part.end);
        shape(head) == shape(part) && (part.offset..end).contains(&head.offset)
    }

    /// A piece that it wants is in place up to `end`. Says whether that made its part whole.
    pub(super) fn receive(
        &mut self,
        now: Instant,
        member: MemberId,
        part: &Part,
        end: usize,
    ) -> bool {
        let offset = self.held(member, part).map_or(end, |slot| slot.head.offset.max(end));
        let slot = Slot { head: Part { offset, trailing: 0, ..*part }, arrived: now };
        self.0[member.index()].slots[parity(part.round)].insert(slot).is_whole()
    }

    /// What `to` has yet to be sent of the oldest of our parts, and how far that can go now. `span`
    /// says what it gets of a part, if it is time for that.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) fn unsent(
        &self,
        (me, to): (MemberId, MemberId),
        span: impl Fn(&Part) -> Option<Range<usize>>,
    ) -> Option<(Part, usize)> {
        let (own, Partner { ticket, sent, .. }) = (&self.0[me.index()], &self.0[to.index()]);
        let parts = own.slots.iter().flatten().map(|slot| &slot.head);
        let parts = parts.filter(|part| Some(part.from) == own.ticket && part.round >= sent.round);
        let oldest = parts.min_by_key(|part| part.round)?;
        let Range { start, end } = span(oldest)?;
        let offset = if oldest.round == sent.round { sent.offset.max(start) } else { start };
        let ready = oldest.offset.clamp(start, end);
        let part = Part { to: (*ticket)?, offset, start, end, ..*oldest };
        (ready > offset || start == end).then_some((part, ready))
    }

    pub(super) fn mark_sent(&mut self, to: MemberId, part: &Part, end: usize) {
        self.0[to.index()].sent = if end == part.end {
            Cursor { round: part.round.next(), offset: 0 }
        } else {
            Cursor { round: part.round, offset: end }
        };
    }
}
