//! Joining a group, and its rounds.

use std::ffi::c_void;
use std::ptr;
use std::time::Duration;

use meshd_client::attached::Participant;
use meshd_client::attached::foreign::{self, Memory};
use meshd_client::{Error, Operation};

use crate::error::{Code, report, required};
use crate::spec::{self, Spec};

/// This process's place in a group.
pub struct Group {
    participant: Participant,
    entry: Option<Entry>,
    outcome: Option<Outcome>,
}

/// A participant's entry into a group. It lasts until the next.
#[repr(C)]
pub struct Entry {
    /// The round to publish first.
    pub round: u64,
    /// If it differs from the one before an eviction, rounds may have been lost.
    pub epoch: u64,
    /// Who is in the group.
    pub participants: u64,
    /// Whether the group's state came with it. If not, the participant goes on with its own.
    pub handed_over: bool,
}

/// A completed round, which is stable once the next has completed. The struct and what it points
/// to last until the next round starts.
#[repr(C)]
pub struct Outcome {
    /// Its number.
    pub round: u64,
    /// Its epoch.
    pub epoch: u64,
    /// Whose parts are in it. Ours is not if it was late and skipped.
    pub participants: u64,
    /// The result, aligned to 64 bytes.
    pub bytes: *const c_void,
    /// Its length.
    pub len: usize,
    /// After an all-gather, the length of each part by member id, and otherwise NULL. The parts
    /// follow each other in member order.
    pub lengths: *const u32,
}

/// Announces a participant to the daemon, and sets *group, to NULL on failure. meshd_enter follows.
/// A group that is under way waits for it from here on, so slow preparations come first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn meshd_join(spec: *const Spec, group: Option<&mut *mut Group>) -> Code {
    report(|| {
        let group = required(group)?;
        *group = ptr::null_mut();
        // SAFETY: the header asks this of a spec.
        let participant = unsafe { spec::join(spec) }?;
        *group = Box::into_raw(Box::new(Group { participant, entry: None, outcome: None }));
        Ok(())
    })
}

/// Leaves at once, and frees the group, which may be NULL. The others go on as if this participant
/// were lost.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_leave(group: Option<Box<Group>>) {
    drop(group);
}

/// The id of the daemon's member, which is the participant's own.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_id(group: &Group) -> u32 {
    group.participant.id().into()
}

/// Bounds every later wait. If negative, as at first, there is no bound, and with 0 a wait only
/// looks. A signal ends no wait, and the daemon's death ends every one.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_set_timeout(group: &mut Group, nanoseconds: i64) {
    group.participant.set_timeout(nanoseconds.try_into().ok().map(Duration::from_nanos));
}

/// What newcomers are handed: state_len bytes that start as zeros, aligned to 64. It must follow
/// from the results alone. Do not change it during a round, nor touch it during an entry.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_state(group: &Group) -> *mut c_void {
    Memory::of(&group.participant).state().cast()
}

/// Where the daemon reads parts: part_capacity bytes, aligned to 64. A part that is made here is
/// not copied. Do not change it during a round.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_part(group: &Group) -> *mut c_void {
    Memory::of(&group.participant).part().cast()
}

/// Waits until the participant is in, at first and after MESHD_EVICTED. If the group is under way,
/// its state replaces ours. After MESHD_TIMED_OUT, another call waits on. entry may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_enter(group: Option<&mut Group>, entry: Option<&mut *const Entry>) -> Code {
    report(|| {
        let group = required(group)?;
        let entered = group.participant.enter()?;
        let kept = group.entry.insert(Entry {
            round: entered.round.0,
            epoch: entered.epoch.0,
            participants: entered.participants.bits(),
            handed_over: entered.handed_over,
        });
        entry.into_iter().for_each(|entry| *entry = kept);
        Ok(())
    })
}

/// In a group with a period: waits for the next round's start. An earlier part waits for that too,
/// so this is for reading inputs on time.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_await_start(group: Option<&mut Group>) -> Code {
    report(|| required(group)?.participant.await_start())
}

/// Whether the next round has gone on without this participant already. It still runs that round to
/// get the result, but nobody reads the bytes of its part.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_is_behind(group: &Group) -> bool {
    group.participant.is_behind()
}

/// meshd_start, and then meshd_wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn meshd_round(
    mut group: Option<&mut Group>,
    operation: u32,
    part: *const c_void,
    len: usize,
    outcome: Option<&mut *const Outcome>,
) -> Code {
    // SAFETY: the header asks the same of both calls.
    match unsafe { meshd_start(group.as_deref_mut(), operation, part, len) } {
        Code::MeshdOk => meshd_wait(group, outcome),
        failure => failure,
    }
}

/// Publishes len bytes under MESHD_ALL_GATHER, MESHD_ALL_REDUCE, MESHD_BROADCAST or MESHD_BARRIER,
/// and returns while the daemon carries on with the round. part may be NULL if len is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn meshd_start(
    group: Option<&mut Group>,
    operation: u32,
    part: *const c_void,
    len: usize,
) -> Code {
    report(|| {
        let operation = Operation::from_code(operation).ok_or(Error::Misuse(
            "there is no such operation; use one of the four in meshd.h, with a root below 64",
        ))?;
        let part = required(Some(part).filter(|part| !part.is_null() || len == 0))?;
        let part = ptr::slice_from_raw_parts(part.cast(), len);
        // SAFETY: the header asks for that many bytes.
        unsafe { foreign::start(&mut required(group)?.participant, operation, part) }
    })
}

/// Waits for the round that was started, or that ended in MESHD_TIMED_OUT. outcome may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_wait(
    group: Option<&mut Group>,
    outcome: Option<&mut *const Outcome>,
) -> Code {
    report(|| {
        let group = required(group)?;
        let ended = group.participant.wait()?;
        let kept = group.outcome.insert(Outcome {
            round: ended.round.0,
            epoch: ended.epoch.0,
            participants: ended.participants.bits(),
            bytes: ended.bytes.as_ptr().cast(),
            len: ended.bytes.len(),
            lengths: foreign::lengths(&ended).map_or(ptr::null(), |all| all.as_ptr().cast()),
        });
        outcome.into_iter().for_each(|outcome| *outcome = kept);
        Ok(())
    })
}

/// Runs a last barrier, which makes the round before it stable. meshd_leave follows. After
/// MESHD_TIMED_OUT, another call waits on.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_close(group: Option<&mut Group>) -> Code {
    report(|| required(group)?.participant.close())
}

/// Between two rounds: hands the mailbox to kernels that use meshd_kernel.h, and says where it is.
/// Until meshd_reclaim, a thread wakes the daemon for them and tells them of its death.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_lend(
    group: Option<&mut Group>,
    mailbox: Option<&mut *mut c_void>,
    len: Option<&mut usize>,
) -> Code {
    report(|| {
        let (mailbox, len) = (required(mailbox)?, required(len)?);
        let lent = foreign::lend(&mut required(group)?.participant)?;
        (*mailbox, *len) = (lent.cast(), lent.len());
        Ok(())
    })
}

/// Once no kernel runs: takes over where the last one stopped, be that between rounds, in one, or
/// evicted.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_reclaim(group: Option<&mut Group>) -> Code {
    report(|| foreign::reclaim(&mut required(group)?.participant))
}
