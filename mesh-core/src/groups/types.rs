//! What a host tells the core about a group, and what it hears back.

use core::time::Duration;

use crate::limits::{MAX_GROUP_NAME, MAX_PERIOD, MAX_RESULT, MAX_STATE};
use crate::wire::Shape;
use crate::{Epoch, Instant, MemberId, MemberSet, Operation, Round};

use super::store::Layout;

/// A group that this member takes part in. It is void once the group is left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GroupId(pub(super) u8);

impl GroupId {
    /// Below the core's capacity for groups, and unique among those joined.
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

/// What a participant declares when it joins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupSpec<'a> {
    /// Participants with the same name are in the same group.
    pub name: &'a str,
    /// The group starts once these have joined. Anyone may enter a group that has started.
    pub participants: MemberSet,
    /// The longest part. The same for all participants.
    pub part_capacity: usize,
    /// The length of the state that newcomers are handed. The same for all participants.
    pub state_len: usize,
    /// The most bytes of a part or a result that one call copies or reduces. An all-reduce is shared
    /// out among the participants once the roster's parts add up to it. The same for all.
    pub step_len: usize,
    /// If set, a declared participant that has left the fleet since the view with this number is
    /// not waited for.
    pub declared_in_view: Option<u64>,
    /// A round starts this often. The same for all participants.
    pub period: Option<Duration>,
    /// How long the others wait for this participant's part, and what is done then. It takes a
    /// host that runs apart from the participant, as a daemon does.
    pub deadline: Option<(Duration, OnLate)>,
}

/// What becomes of a participant that misses its deadline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnLate {
    /// The round completes without its part. It stays in, and still gets every result.
    Skip,
    /// It is evicted.
    Drop,
}

impl<'a> GroupSpec<'a> {
    /// A group with no state, which waits for all of `participants`.
    pub fn new(name: &'a str, participants: MemberSet, part_capacity: usize) -> Self {
        Self {
            name,
            participants,
            part_capacity,
            state_len: 0,
            step_len: 1 << 20,
            declared_in_view: None,
            period: None,
            deadline: None,
        }
    }

    /// The same group with `len` bytes of state.
    #[must_use]
    pub fn with_state(self, len: usize) -> Self {
        Self { state_len: len, ..self }
    }

    /// The same group with a [period](Self::period).
    #[must_use]
    pub fn with_period(self, period: Duration) -> Self {
        Self { period: Some(period), ..self }
    }

    /// The same group with a [deadline](Self::deadline) for this participant.
    #[must_use]
    pub fn with_deadline(self, deadline: Duration, on_late: OnLate) -> Self {
        Self { deadline: Some((deadline, on_late)), ..self }
    }

    /// The bytes of memory that the group needs in a roster of this size.
    pub fn memory_len(&self, roster_size: usize) -> Result<usize, JoinError> {
        let mut times = self.period.into_iter().chain(self.deadline.map(|(time, _)| time));
        if !(1..=MAX_GROUP_NAME).contains(&self.name.len()) || self.name.contains('\0') {
            Err(JoinError::Name)
        } else if self.part_capacity > MAX_RESULT || self.state_len > MAX_STATE {
            Err(JoinError::TooLarge)
        } else if times.any(|time| !(Duration::from_micros(1)..=MAX_PERIOD).contains(&time)) {
            Err(JoinError::Time)
        } else if !MemberSet::first(roster_size).covers(self.participants) {
            Err(JoinError::NotInRoster)
        } else {
            Layout::new(self.shape(), roster_size).map(|layout| layout.len).ok_or(JoinError::Memory)
        }
    }

    pub(super) fn shape(&self) -> Shape {
        Shape {
            part_capacity: self.part_capacity,
            state_len: self.state_len,
            step_len: self.step_len,
            period: self.period.unwrap_or_default(),
        }
    }
}

/// Why a member cannot join a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum JoinError {
    /// The name is empty, too long or holds a NUL.
    #[error("a group's name is 1 to {MAX_GROUP_NAME} bytes (MAX_GROUP_NAME), with no NUL")]
    Name,
    /// The part capacity or the state is past its limit.
    #[error("a part is at most {MAX_RESULT} bytes (MAX_RESULT), a state {MAX_STATE} (MAX_STATE)")]
    TooLarge,
    /// The period or the deadline is out of range.
    #[error("a period or a deadline is from 1 microsecond to 1 hour (MAX_PERIOD)")]
    Time,
    /// A declared participant is not in the roster.
    #[error("a declared participant is not in the roster")]
    NotInRoster,
    /// The memory is shorter than [`GroupSpec::memory_len`].
    #[error("the group needs more memory than it was given")]
    Memory,
    /// This member has a participant in that group already.
    #[error("this member is in a group of that name already; choose another name")]
    AlreadyJoined,
    /// This member is in as many groups as it can be.
    #[error("this member is in {0} groups (MAX_GROUPS); leave one first")]
    Full(usize),
}

/// Why a part was not published.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PublishError {
    /// The participant has not entered, has a round in flight, or has a notice to take.
    #[error("the participant is not between two rounds; enter the group first")]
    OutOfTurn,
    /// The part is longer than the group's capacity.
    #[error("the part is longer than the group's part capacity; join with a larger one")]
    TooLong,
    /// The part of an all-reduce is not a whole number of elements.
    #[error("the part is not a whole number of elements")]
    Ragged,
}

/// News for a group's participant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Notice {
    /// It is in, and may publish.
    Entered(Entry),
    /// Its round is over, and it may publish the next.
    Completed(Completion),
    /// The group may have gone on without it, and its last result is void unless it was stable. It
    /// is let in again with no further call.
    Evicted,
    /// It is not let in: these members joined with another part capacity, state length or period.
    Refused(MemberSet),
}

/// A participant's entry into a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Entry {
    /// The round to publish first.
    pub round: Round,
    /// If it differs from the one before an eviction, rounds may have been lost.
    pub epoch: Epoch,
    /// Who is in the group.
    pub participants: MemberSet,
    /// Whether the group's state came with it. If not, the participant goes on with its own.
    pub handed_over: bool,
}

/// The end of a round, which is the same for all who stay in the group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Completion {
    /// The round.
    pub round: Round,
    /// Its epoch.
    pub epoch: Epoch,
    /// Whose parts are in it. A participant that was skipped is not, and gets the result too.
    pub participants: MemberSet,
    /// Why it has no result, if it has none.
    pub error: Option<RoundError>,
    /// What the parts agreed on, if they did.
    pub operation: Option<Operation>,
}

/// One participant's part in a completed round, as this member saw it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Arrival {
    /// Whose it is.
    pub member: MemberId,
    /// When it had come or, if it is ours, was published.
    pub at: Instant,
    /// How long after the round's start there it was published.
    pub computed: Duration,
    /// Whether word that it was late came in its place.
    pub skipped: bool,
}

/// Why a round has no result. The group goes on with the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum RoundError {
    /// These members differ from the most in operation, type or length.
    #[error("the operation, type or length differs on members {0}")]
    Mismatch(MemberSet),
    /// The root of a broadcast is not a participant.
    #[error("the root of the broadcast is not a participant")]
    RootLost,
    /// The parts of an all-gather together pass the limit.
    #[error("the result would be over {MAX_RESULT} bytes (MAX_RESULT)")]
    TooLarge,
    /// Those that were in time have been lost.
    #[error("every part of the round was late or lost")]
    Empty,
}
