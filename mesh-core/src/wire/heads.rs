//! The head of every frame but JOIN.

use core::time::Duration;

use super::Head;
use super::codec::{Codec, Long, Reader, fields, travels_as};
use crate::ids::nanos;
use crate::limits::MAX_GROUP_NAME;
use crate::{Epoch, IS_HOSTED, Instant, MemberId, MemberSet, Operation, Round, RoundError, ViewId};

/// A sign of life, with what the others show of the sender.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Beat {
    pub rounds: u64,
    /// Whom the sender's own groups wait for.
    pub waiting_for: Option<MemberId>,
    /// The sender's clock if it wants an echo, or zero.
    pub ping: Instant,
}
fields!(Beat: rounds, waiting_for, ping);

/// The answer to a beat's ping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Echo {
    pub ping: Instant,
    /// The sender's.
    pub clock: Instant,
}
fields!(Echo: ping, clock);

/// All that a member thinks about membership. It is sent whenever it changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Stance {
    /// The sender, and the peers that it counts on.
    pub hears: MemberSet,
    /// The best view that it can think of for itself.
    pub wants: MemberSet,
    /// The best of those that it has heard of, and the only one that it would promise.
    pub backs: MemberSet,
    pub proposal: Proposal,
    /// It installs no view below this one.
    pub promised: ViewId,
    /// The newest view that it knows of, and that view's lineage.
    pub latest: ViewId,
    pub lineage: u64,
    /// Whether it installed `latest`.
    pub installed: bool,
    /// Whether it has been in a view of this lineage.
    pub remembers: bool,
}
fields!(Stance: hears, wants, backs, proposal, promised, latest, lineage, installed, remembers);

/// A view that awaits its members' promises. Number 0 stands for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Proposal {
    pub number: u64,
    pub members: MemberSet,
    /// A digest of their incarnations.
    pub digest: u64,
}
fields!(Proposal: number, members, digest);

/// A view that all its members promised. The payload is an incarnation for each id in the roster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ViewHead {
    pub id: ViewId,
    pub members: MemberSet,
    /// Names an unbroken chain of views, each formed with a quorum that remembered the last.
    pub lineage: u64,
}
fields!(ViewHead: id, members, lineage);

/// Names one roll call. As a frame it ends the sender's reports for that roll call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Roll {
    pub view: ViewId,
    pub count: u64,
}
fields!(Roll: view, count);

/// One unbroken stay of a participant in a group. The low byte is the group's slot at its member.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Ticket(pub u32);
travels_as!(Ticket as u32, |ticket| ticket.0, |word| Some(Ticket(word)));

/// What a participant's state is worth.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Standing {
    /// It has none.
    #[default]
    Newcomer = 0,
    /// It is the group's: no round has been completed without this participant.
    Holder = 1,
    /// The group may have gone on without it.
    Doubted = 2,
}
travels_as!(Standing as u8, |standing| standing as u8, |code| {
    [Standing::Newcomer, Standing::Holder, Standing::Doubted].get(usize::from(code)).copied()
});

/// What every participant of a group must agree on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    pub part_capacity: usize,
    pub state_len: usize,
    pub step_len: usize,
    /// Zero for none.
    pub period: Duration,
}
fields!(Shape: part_capacity, state_len, step_len, period);

/// How far a participant has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Position {
    pub epoch: Epoch,
    /// The number of the view in which it last was a holder.
    pub view: u64,
    pub completed: Round,
}
fields!(Position: epoch, view, completed);

/// Names a state. Two donors' may differ in their bits, as floating-point sums on two GPUs do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct StateId {
    /// Zero from a donor of the first release.
    pub epoch: Epoch,
    pub completed: Round,
    pub donor: u8,
}
fields!(StateId: epoch, completed, donor);

/// The start of a state, from a hand-over that a roll call has cut short.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct PartialState {
    pub of: StateId,
    pub len: usize,
}

/// A participant as it stood when a roll call began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Report {
    pub ticket: Ticket,
    pub standing: Standing,
    pub position: Position,
    pub shape: Shape,
    /// Who must have arrived before the group is founded.
    pub awaited: MemberSet,
    pub closing: bool,
    /// Its latest part was skipped, so it may be slow to hand its state over.
    pub behind: bool,
}

/// A report, with the roll call and the group that it is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NamedReport {
    pub roll: Roll,
    pub name: [u8; MAX_GROUP_NAME],
    pub report: Report,
    /// Nothing has changed for the group at the sender, where it goes on. `report` means nothing then.
    pub is_steady: bool,
    pub partial: PartialState,
}
fields!(Report: ticket, standing, position, shape, awaited, closing, behind);

impl Codec for NamedReport {
    fn put(&self, head: &mut Head) {
        self.roll.put(head);
        self.name.put(head);
        self.report.put(head);
        if IS_HOSTED {
            self.is_steady.put(head);
            Long(self.report.shape.state_len).put(head);
            self.partial.of.put(head);
            Long(self.partial.len).put(head);
        }
    }

    fn take(reader: &mut Reader<'_>) -> Option<Self> {
        let (roll, name, report) = (reader.take()?, reader.take()?, reader.take()?);
        let mut this =
            Self { roll, name, report, is_steady: false, partial: PartialState::default() };
        if IS_HOSTED {
            this.is_steady = reader.take()?;
            this.report.shape.state_len = report.shape.state_len.max(reader.take::<Long>()?.0);
            this.partial = PartialState { of: reader.take()?, len: reader.take::<Long>()?.0 };
        }
        Some(this)
    }
}

/// Nanoseconds in 16 bits, rounded down: the low 11 shifted left by the high 5.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Lapse(u16);
travels_as!(Lapse as u16, |lapse| lapse.0, |bits| Some(Lapse(bits)));

impl From<Duration> for Lapse {
    fn from(span: Duration) -> Self {
        let shift = u64::from((nanos(span) >> 10).max(1).ilog2());
        Self(u16::try_from(shift << 11 | nanos(span) >> shift).unwrap_or(u16::MAX))
    }
}

impl From<Lapse> for Duration {
    fn from(Lapse(bits): Lapse) -> Self {
        Self::from_nanos(u64::from(bits & 0x7ff) << (bits >> 11))
    }
}

/// The payload is a piece of the sender's part in a round, or of its reduced shard.
///
/// With a record's overhead its frame is 64 bytes long, so payloads lie on cache lines. Some
/// processors copy twenty times slower between addresses that differ by a few bytes in a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Part {
    pub to: Ticket,
    pub from: Ticket,
    pub round: Round,
    /// `None` in place of a part that was late.
    pub operation: Option<Operation>,
    /// From the round's start at its sender until it was published.
    pub computed: Lapse,
    /// Of the whole part.
    pub len: usize,
    pub offset: usize,
    /// What the receiver gets of the part: all of it, or a shard.
    pub start: usize,
    pub end: usize,
    /// The length of the piece, if it follows the frame instead of being its payload.
    pub trailing: usize,
}
fields!(Part: to, from, round, operation, computed, len, offset, start, end, trailing);

impl Part {
    pub(crate) fn whole(
        own: Ticket,
        round: Round,
        operation: Option<Operation>,
        len: usize,
    ) -> Self {
        Self {
            to: own,
            from: own,
            round,
            operation,
            computed: Lapse::default(),
            len,
            offset: 0,
            start: 0,
            end: len,
            trailing: 0,
        }
    }
}

/// What a [`Part`] frame carries a piece of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Stage {
    Part,
    Reduced,
}

/// A piece's head and length, apart from its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Piece {
    pub stage: Stage,
    pub part: Part,
    pub len: usize,
}

/// How a round ended, apart from the bytes of its result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Outcome {
    pub participants: MemberSet,
    pub error: Option<RoundError>,
    pub len: usize,
    pub operation: Option<Operation>,
}
fields!(Outcome: participants, error, len, operation);

impl Codec for Option<RoundError> {
    fn put(&self, head: &mut Head) {
        let (code, culprits) = match *self {
            None => (0_u8, MemberSet::EMPTY),
            Some(RoundError::Mismatch(culprits)) => (1, culprits),
            Some(RoundError::RootLost) => (2, MemberSet::EMPTY),
            Some(RoundError::TooLarge) => (3, MemberSet::EMPTY),
            Some(RoundError::Empty) => (4, MemberSet::EMPTY),
        };
        code.put(head);
        culprits.put(head);
    }

    fn take(reader: &mut Reader<'_>) -> Option<Self> {
        match (reader.take::<u8>()?, reader.take()?) {
            (0, _) => Some(None),
            (1, culprits) => Some(Some(RoundError::Mismatch(culprits))),
            (2, _) => Some(Some(RoundError::RootLost)),
            (3, _) => Some(Some(RoundError::TooLarge)),
            (4, _) => Some(Some(RoundError::Empty)),
            _ => None,
        }
    }
}

/// The payload is a piece of the group's state and latest result, for a participant that lacks them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Handover {
    pub to: Ticket,
    pub offset: usize,
    pub outcome: Outcome,
    pub of: StateId,
}

impl Codec for Handover {
    fn put(&self, head: &mut Head) {
        self.to.put(head);
        self.offset.put(head);
        self.outcome.put(head);
        if IS_HOSTED {
            Long(self.offset).put(head);
            self.of.put(head);
        }
    }

    fn take(reader: &mut Reader<'_>) -> Option<Self> {
        let (to, offset, outcome) = (reader.take()?, reader.take::<usize>()?, reader.take()?);
        if !IS_HOSTED {
            return Some(Self { to, offset, outcome, of: StateId::default() });
        }
        Some(Self { to, offset: offset.max(reader.take::<Long>()?.0), outcome, of: reader.take()? })
    }
}

/// A paced group's schedule, from its timekeeper.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tempo {
    pub to: Ticket,
    /// The start of round 0 on the sender's clock, wrapping.
    pub origin: u64,
}
fields!(Tempo: to, origin);
