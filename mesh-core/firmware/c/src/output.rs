//! What a member tells its host, in one flat struct.

use core::ffi::c_void;
use core::mem::MaybeUninit;

use mesh_core::{Completion, Event, GroupId, Instant, Notice, RoundError};
use mesh_endpoint::{Connection, Output as Told};

use crate::error::{Error, code};
use crate::member::Member;

/// What an output is, and which of its fields are set. A host ignores a kind that it does not know.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Kind {
    /// Connect to the address of `member`, as `connection`. If that fails, call mesh_core_ended.
    Dial = 1,
    /// Close `connection`, once the bytes that were taken for it have gone. Every connection ends so.
    Close = 2,
    /// There is no link with `member` because of `error`. It is told once, and dials go on.
    Problem = 3,
    /// This member is in a view of `members`.
    View = 4,
    /// This member has a quorum.
    Quorum = 5,
    /// This member has lost its quorum, and rounds pause.
    NoQuorum = 6,
    /// `mesh down` on `member` asks the whole fleet to stop.
    Halt = 7,
    /// The participant is in `group` with `members`, and may publish `round` of `epoch`.
    Entered = 8,
    /// `round` of `epoch` in `group` is over, with the parts of `members`. It has a `result`, or an
    /// `error` and any `culprits`. The participant may publish the next at `start`.
    Completed = 9,
    /// `group` may have gone on without the participant. It enters again with no further call.
    Evicted = 10,
    /// `group` does not let it in: `culprits` joined with another part capacity, state length or period.
    Refused = 11,
}

/// Something for the host to do or to know. Fields that its kind does not name are zero.
#[derive(Default)]
#[repr(C)]
pub struct Output {
    /// A mesh_core_kind.
    pub kind: u32,
    /// A number below the roster's size.
    pub connection: i32,
    /// A position in the roster.
    pub member: u32,
    /// A number from mesh_core_join.
    pub group: i32,
    /// A mesh_core_error, or 0.
    pub error: i32,
    /// A set of members.
    pub members: u64,
    /// The members that differ from this one, or from the most.
    pub culprits: u64,
    /// The first is 1.
    pub round: u64,
    /// If it differs from the one before an eviction, rounds may have been lost.
    pub epoch: u64,
    /// At any alignment. It is there until the next call that takes a mesh_core that is not const.
    pub result: *const c_void,
    /// Its length in bytes.
    pub result_len: usize,
    /// With a period, the host publishes the next round no earlier.
    pub start: u64,
    /// Zeros.
    pub reserved: [u32; 8],
}

/// Acts on the time and on what has arrived. Returns 1 and fills `output`, or 0 if there is nothing
/// more for now. The host calls it until then.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
pub extern "C" fn mesh_core_poll(
    core: Option<&mut Member>,
    now: u64,
    output: Option<&mut MaybeUninit<Output>>,
) -> i32 {
    code(|| {
        let (core, output) = core.zip(output).ok_or(Error::Null)?;
        while let Some(told) = core.0.poll(Instant(now)) {
            if let Some(flat) = flatten(core, told) {
                output.write(flat);
                return Ok(1);
            }
        }
        Ok(0)
    })
}

fn of(kind: Kind) -> Output {
    Output { kind: kind as u32, ..Output::default() }
}

fn number(index: usize) -> i32 {
    code(|| Ok(index))
}

fn flatten(core: &Member, told: Told) -> Option<Output> {
    Some(match told {
        Told::Dial(Connection(index), member) => {
            Output { connection: number(index), member: member.into(), ..of(Kind::Dial) }
        }
        Told::Close(Connection(index)) => Output { connection: number(index), ..of(Kind::Close) },
        Told::Problem(member, why) => {
            Output { member: member.into(), error: Error::from(why) as i32, ..of(Kind::Problem) }
        }
        Told::Event(Event::View { members, .. }) => {
            Output { members: members.bits(), ..of(Kind::View) }
        }
        Told::Event(Event::Quorum(true)) => of(Kind::Quorum),
        Told::Event(Event::Quorum(false)) => of(Kind::NoQuorum),
        Told::Event(Event::Halt(member)) => Output { member: member.into(), ..of(Kind::Halt) },
        Told::Notice(group, notice) => {
            Output { group: number(group.index()), ..flatten_notice(core, group, notice)? }
        }
        _ => return None,
    })
}

fn flatten_notice(core: &Member, group: GroupId, notice: Notice) -> Option<Output> {
    Some(match notice {
        Notice::Entered(entry) => {
            let (round, epoch, members) = (entry.round.0, entry.epoch.0, entry.participants.bits());
            Output { round, epoch, members, ..of(Kind::Entered) }
        }
        Notice::Completed(Completion { round, epoch, participants, error, .. }) => {
            let result = core.0.core().result(group);
            Output {
                round: round.0,
                epoch: epoch.0,
                members: participants.bits(),
                result: result.as_ptr().cast(),
                result_len: result.len(),
                error: error.map_or(0, |error| Error::from(error) as i32),
                culprits: if let Some(RoundError::Mismatch(set)) = error { set.bits() } else { 0 },
                start: core.0.core().round_start(group).0,
                ..of(Kind::Completed)
            }
        }
        Notice::Evicted => of(Kind::Evicted),
        Notice::Refused(culprits) => Output { culprits: culprits.bits(), ..of(Kind::Refused) },
        _ => return None,
    })
}
