//! Every reason for a failure, as one negative number.

use core::ffi::{CStr, c_char};

use mesh_core::{JoinError, PublishError, Refusal, RoundError};
use mesh_endpoint::Problem;

/// Why a call, a link or a round failed. mesh_core_describe gives the cause and the remedy in words.
#[derive(Clone, Copy)]
#[repr(i32)]
pub enum Error {
    /// None of the others.
    Other = -1,
    /// A pointer is null.
    Null = -2,
    /// A reserved field is not zero.
    Reserved = -3,
    /// The storage is shorter than mesh_core_storage_len.
    Storage = -4,
    /// The roster is longer than the library was built for.
    Capacity = -5,
    /// A member that is named is not in the roster.
    NotInRoster = -6,
    /// The key or the entropy is all zeros.
    Secret = -7,
    /// The connection's number is not below the roster's size.
    Connection = -8,
    /// There is no room for a caller just now.
    Busy = -9,
    /// The buffer is shorter than MESH_CORE_MIN_ROOM.
    Room = -10,
    /// The member is in no group with this number.
    Group = -11,
    /// The group's name is empty, too long or not UTF-8.
    Name = -12,
    /// A part capacity, a state, a result or a period is past its limit.
    TooLarge = -13,
    /// The group's memory is shorter than mesh_core_group_len.
    Memory = -14,
    /// The member is in a group of that name already.
    AlreadyJoined = -15,
    /// The member is in as many groups as the library was built for.
    Full = -16,
    /// The word names no operation.
    Operation = -17,
    /// The participant is not between two rounds.
    OutOfTurn = -18,
    /// The part is longer than the group's part capacity.
    TooLong = -19,
    /// The part is not a whole number of elements.
    Ragged = -20,
    /// In a round: the participants differ in operation, type or length.
    Mismatch = -21,
    /// In a round: the root of the broadcast is not a participant.
    RootLost = -22,
    /// On a link: something other than mesh answers.
    NotMesh = -23,
    /// On a link: the keys differ.
    KeysDiffer = -24,
    /// On a link: the wire versions differ.
    Version = -25,
    /// On a link: the roster sizes differ.
    RosterSize = -26,
    /// On a link: the voters or quorum rules differ.
    Rules = -27,
    /// On a link: another running member has this id.
    IdTaken = -28,
    /// On a link: another member answers at the address.
    WrongMember = -29,
    /// On a link: bytes were changed, lost or repeated.
    Forged = -30,
    /// On a link: the peer sent what no member would.
    Malformed = -31,
}

/// From -1 down.
const TEXTS: [&CStr; (Error::Malformed as i32).unsigned_abs() as usize] = [
    c"an error that this library has no name for; run one release of mesh everywhere",
    c"a pointer is null",
    c"a reserved field is not zero; start the struct as zeros",
    c"the storage is too short; give it mesh_core_storage_len() bytes",
    c"the roster is too long for this build; build with a larger MESH_CORE_MEMBERS",
    c"a member is not in the roster; check ids and sets against roster_size",
    c"the key or the entropy is all zeros; give the fleet's key, and new random bytes",
    c"there is no such connection; use a number from a dial or from mesh_core_accept",
    c"there is no room for a caller just now; close it, and it will call again",
    c"the buffer is too short; give it MESH_CORE_MIN_ROOM bytes",
    c"there is no such group; use a number from mesh_core_join",
    c"a group's name is 1 to 64 bytes of UTF-8",
    c"a part or a result is at most 256 MiB, and a state 1 GiB, or 64 on 64-bit Linux",
    c"the group's memory is too short; give it mesh_core_group_len() bytes",
    c"this member is in a group of that name already; choose another name",
    c"this member is in all the groups it can be; build with a larger MESH_CORE_GROUPS",
    c"there is no such operation; make one of the header's constants",
    c"the participant is not between two rounds; wait until it has entered or completed one",
    c"the part is longer than the group's part capacity; join with a larger one",
    c"the part is not a whole number of elements",
    c"the operation, type or length differs among the participants",
    c"the root of the broadcast is not a participant",
    c"something other than mesh answers there; check the address and the port",
    c"the keys differ; give every member the same key",
    c"the wire versions differ; run one release of mesh on both",
    c"the roster sizes differ; give every member the same list of hosts",
    c"the voters or quorum rules differ; give every member the same non-voters and quorum",
    c"two members claim one id; stop one, or give it another",
    c"another member answers at that address; list the hosts in one order everywhere",
    c"a record was changed on its way; check the network between the two",
    c"it sent a malformed frame; run one release of mesh on both",
];

/// The cause and the remedy of an error, in a string that lasts for ever.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
pub extern "C" fn mesh_core_describe(error: i32) -> *const c_char {
    let text = |index| *TEXTS.get(index).unwrap_or(&TEXTS[0]);
    usize::try_from(!error).map_or(c"no error", text).as_ptr()
}

/// What a call returns: a count or an error.
pub fn code(call: impl FnOnce() -> Result<usize, Error>) -> i32 {
    call().map_or_else(|error| error as i32, |count| count.try_into().unwrap_or(i32::MAX))
}

pub fn ensure(holds: bool, otherwise: Error) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(otherwise) }
}

impl From<JoinError> for Error {
    fn from(error: JoinError) -> Self {
        match error {
            JoinError::Name => Self::Name,
            JoinError::TooLarge | JoinError::Time => Self::TooLarge,
            JoinError::NotInRoster => Self::NotInRoster,
            JoinError::Memory => Self::Memory,
            JoinError::AlreadyJoined => Self::AlreadyJoined,
            JoinError::Full(_) => Self::Full,
            _ => Self::Other,
        }
    }
}

impl From<PublishError> for Error {
    fn from(error: PublishError) -> Self {
        match error {
            PublishError::OutOfTurn => Self::OutOfTurn,
            PublishError::TooLong => Self::TooLong,
            PublishError::Ragged => Self::Ragged,
            _ => Self::Other,
        }
    }
}

impl From<RoundError> for Error {
    fn from(error: RoundError) -> Self {
        match error {
            RoundError::Mismatch(_) => Self::Mismatch,
            RoundError::RootLost => Self::RootLost,
            RoundError::TooLarge => Self::TooLarge,
            _ => Self::Other,
        }
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        match problem {
            Problem::NotMesh => Self::NotMesh,
            Problem::KeysDiffer => Self::KeysDiffer,
            Problem::Refused(Refusal::Version) => Self::Version,
            Problem::Refused(Refusal::RosterSize) => Self::RosterSize,
            Problem::Refused(Refusal::Rules) => Self::Rules,
            Problem::Refused(Refusal::IdTaken) => Self::IdTaken,
            Problem::Refused(Refusal::WrongMember) => Self::WrongMember,
            Problem::Forged => Self::Forged,
            Problem::Malformed => Self::Malformed,
            _ => Self::Other,
        }
    }
}
