//! Joining a group, and its rounds.

#![allow(unsafe_code)]

use core::ffi::{CStr, c_char, c_void};
use core::time::Duration;

use mesh_core::{GroupId, GroupSpec, Instant, MemberId, MemberSet, Operation};

use crate::error::{Error, code, ensure};
use crate::member::Member;
use crate::region::Region;

/// What a participant declares when it joins.
#[repr(C)]
pub struct Group {
    /// Participants with the same name are in the same group. It is copied.
    pub name: *const c_char,
    /// The group starts once these members have joined. Anyone may enter a group that has started.
    pub participants: u64,
    /// The longest part. The same for all participants.
    pub part_capacity: usize,
    /// What newcomers are handed. Entering a group that is under way overwrites it. It must follow
    /// from the results alone, and change only between an output of the group and the next publish.
    pub state: *mut c_void,
    /// The same for all participants. It may be 0.
    pub state_len: usize,
    /// A round starts every so many nanoseconds, or at once with 0. The same for all participants.
    pub period: u64,
    /// Zeros.
    pub reserved: [u32; 8],
}

/// # Safety
///
/// The name is null or a string.
unsafe fn spec(group: &Group) -> Result<GroupSpec<'_>, Error> {
    ensure(group.reserved == [0; 8], Error::Reserved)?;
    ensure(!group.name.is_null(), Error::Null)?;
    // SAFETY: it is not null, so it is a string.
    let name = unsafe { CStr::from_ptr(group.name) }.to_str().map_err(|_| Error::Name)?;
    let participants = MemberSet::from_bits(group.participants);
    let mut spec = GroupSpec::new(name, participants, group.part_capacity);
    spec.period = (group.period != 0).then(|| Duration::from_nanos(group.period));
    Ok(spec.with_state(group.state_len))
}

fn find(core: &Member, number: i32) -> Result<GroupId, Error> {
    core.0.core().groups().find(|group| Ok(group.index()) == number.try_into()).ok_or(Error::Group)
}

/// The bytes of memory that a group needs, or 0 if mesh_core_join would fail with any. It is about
/// `3 * roster_size * part_capacity + state_len`.
///
/// # Safety
///
/// The group's name is a string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mesh_core_group_len(group: Option<&Group>, roster_size: u32) -> usize {
    // SAFETY: the caller vouches for the name.
    let spec = group.and_then(|group| unsafe { spec(group) }.ok());
    spec.and_then(|spec| spec.memory_len(roster_size as usize).ok()).unwrap_or(0)
}

/// Joins a group, and returns its number. MESH_CORE_KIND_ENTERED follows once the participant is in.
///
/// # Safety
///
/// The group's name is a string. `memory` is good for `len` bytes, which are the member's alone until
/// mesh_core_leave. The group's state is apart from them, and lasts as long.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mesh_core_join(
    core: Option<&mut Member>,
    now: u64,
    group: Option<&Group>,
    memory: *mut c_void,
    len: usize,
) -> i32 {
    code(|| {
        let (core, group) = core.zip(group).ok_or(Error::Null)?;
        // SAFETY: the caller vouches for all three, and leaves the state alone during our calls.
        let (spec, memory, state) = unsafe {
            (spec(group)?, Region::new(memory, len)?, Region::new(group.state, group.state_len)?)
        };
        Ok(core.0.join(Instant(now), &spec, memory, state)?.index())
    })
}

/// Publishes this member's part in the next round, which ends in MESH_CORE_KIND_COMPLETED or
/// MESH_CORE_KIND_EVICTED. A barrier, and a broadcast from another, ignore the part. Returns 0.
///
/// # Safety
///
/// `part` is good for `len` bytes, and does not lie in the group's memory, as a result does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mesh_core_publish(
    core: Option<&mut Member>,
    now: u64,
    group: i32,
    operation: u32,
    part: *const c_void,
    len: usize,
) -> i32 {
    code(|| {
        let core = core.ok_or(Error::Null)?;
        let operation = Operation::from_code(operation).ok_or(Error::Operation)?;
        if let Operation::Broadcast(root) = operation {
            ensure(root.index() < core.0.core().config().roster_size, Error::NotInRoster)?;
        }
        // SAFETY: the caller vouches for the bytes, which are only read, and only in this call.
        let part = unsafe { Region::new(part, len) }?;
        core.0.publish(Instant(now), find(core, group)?, operation, part.as_ref())?;
        Ok(0)
    })
}

/// Right after MESH_CORE_KIND_COMPLETED for an all-gather: the length of a member's part in the result.
#[unsafe(no_mangle)]
pub extern "C" fn mesh_core_part_len(core: Option<&Member>, group: i32, member: u32) -> i32 {
    code(|| {
        let core = core.ok_or(Error::Null)?;
        let member = MemberId::new(member as usize).ok_or(Error::NotInRoster)?;
        Ok(core.0.core().part_len(find(core, group)?, member))
    })
}

/// Publishes a last barrier, which makes the round before it stable. mesh_core_leave follows its
/// completion. Returns 0.
#[unsafe(no_mangle)]
pub extern "C" fn mesh_core_close(core: Option<&mut Member>, now: u64, group: i32) -> i32 {
    code(|| {
        let core = core.ok_or(Error::Null)?;
        core.0.close(Instant(now), find(core, group)?)?;
        Ok(0)
    })
}

/// Leaves a group at once, as if lost. Its memory and its state are the host's again. Returns 0.
#[unsafe(no_mangle)]
pub extern "C" fn mesh_core_leave(core: Option<&mut Member>, group: i32) -> i32 {
    code(|| {
        let core = core.ok_or(Error::Null)?;
        core.0.leave(find(core, group)?);
        Ok(0)
    })
}
