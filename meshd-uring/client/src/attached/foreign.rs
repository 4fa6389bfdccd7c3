//! For the C and Python libraries, and no part of the interface: a mailbox by its addresses.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use mesh_core::limits::MAX_MEMBERS;
use mesh_core::mailbox::{LENGTHS_OFFSET, REQUEST_OFFSET, Request};
use mesh_core::{MemberSet, Operation};
pub use meshd_base::copy::copy;
use meshd_base::copy::{Source, copy_non_temporal};
use meshd_base::{Error, status};
use zerocopy::IntoBytes;

use super::early_copy::LONG;
use super::{Doorbell, Outcome, Participant, Stage};
use crate::mailbox::{Client, offset};

/// A mailbox's regions. They stay mapped while this lives, even after the participant has left.
#[derive(Clone)]
pub struct Memory(Arc<Client>);

impl Memory {
    pub(super) fn new(client: &Arc<Client>) -> Self {
        Self(Arc::clone(client))
    }

    /// That of `participant`.
    pub fn of(participant: &Participant) -> &Self {
        &participant.memory
    }

    /// Where parts go.
    pub fn part(&self) -> *mut [u8] {
        self.region(self.0.header().part_offset, self.0.header().part_capacity)
    }

    /// It starts with the latest result, which may be in memory that is only for reading.
    pub fn latest_result(&self) -> *const [u8] {
        self.0.borrowed_result().unwrap_or(self.result())
    }

    /// From now on, every result is in [`result`](Self::result), the latest too.
    pub fn stop_borrowing(&self) {
        self.0.stop_borrowing();
    }

    /// Where results come that are not borrowed.
    pub fn result(&self) -> *mut [u8] {
        self.region(self.0.header().result_offset, self.0.header().result_capacity)
    }

    /// The state.
    pub fn state(&self) -> *mut [u8] {
        self.region(self.0.header().state_offset, self.0.header().state_len)
    }

    /// A `u32` for each member id: the length of its part in the latest all-gather.
    pub(super) fn lengths(&self) -> *mut [u8] {
        self.0.memory().region(LENGTHS_OFFSET, size_of::<[u32; MAX_MEMBERS]>())
    }

    fn region(&self, start: u64, len: u64) -> *mut [u8] {
        self.0.memory().region(offset(start), offset(len))
    }
}

/// After an all-gather: the length of each part, by member id.
pub fn lengths<'a>(outcome: &Outcome<'a>) -> Option<&'a [[u8; 4]]> {
    Some(outcome.lengths).filter(|lengths| !lengths.is_empty())
}

/// Every member in the roster of the daemon in `dir`.
pub fn roster(dir: &Path) -> Result<MemberSet, Error> {
    Ok(MemberSet::first(status::Block::open(dir)?.read()?.members.len()))
}

/// As [`Participant::start`], for a part that may lie in the mailbox, and then is not copied.
///
/// # Safety
/// `part` is readable, or empty.
pub unsafe fn start(
    participant: &mut Participant,
    operation: Operation,
    part: *const [u8],
) -> Result<(), Error> {
    let len = match operation {
        Operation::Barrier => 0,
        Operation::Broadcast(root) if root != participant.id => 0,
        _ => part.len(),
    };
    let (place, word) = participant.place_for(operation, len)?;
    let may_overlap = participant.client.is_in_mailbox(part);
    let mut write = |range: Range<usize>| {
        if !range.is_empty() && !std::ptr::addr_eq(part, place) {
            // SAFETY: the place has room, and the daemon reads only the ranges before this one. Only a
            // part in the mailbox can overlap it. That one lies after the place, and `copy` allows
            // that. If it is the last result, the next comes there only once this part is whole.
            unsafe {
                let (to, from) = (place.add(range.start), part.cast::<u8>().add(range.start));
                if may_overlap {
                    copy(to, from, range.len())
                } else if len >= LONG {
                    copy_non_temporal(to, from, range.len(), Source::Dropped)
                } else {
                    participant.copier.copy(to, from, range.len())
                }
            }
        }
    };
    if participant.client.is_lent(part) {
        // The daemon may write over all of the last result as soon as it has a request.
        write(0..len);
        participant.client.request(operation.code(), word);
    } else {
        participant.client.request_in_steps(operation.code(), word, write);
    }
    participant.stage = Stage::InRound(operation.code());
    Ok(())
}

/// Hands the whole mailbox to a kernel, which makes its own requests until [`reclaim`].
pub fn lend(participant: &mut Participant) -> Result<*mut [u8], Error> {
    participant.check_between_rounds()?;
    let doorbell = Doorbell::attend(Arc::clone(&participant.client)).map_err(|error| {
        Error::Setup(format!("cannot start a thread: {error}; raise `ulimit -u`"))
    })?;
    participant.stage = Stage::Lent { _doorbell: doorbell };
    participant.client.stop_borrowing();
    let memory = participant.client.memory();
    Ok(memory.region(0, memory.len()))
}

/// Takes over where the kernel stopped: between rounds, in one, or evicted.
pub fn reclaim(participant: &mut Participant) -> Result<(), Error> {
    participant.client.socket().check()?;
    if !matches!(participant.stage, Stage::Lent { .. }) {
        return Err(Error::Misuse("the mailbox is not lent; lend it first"));
    }
    // This ends the doorbell's thread, so the mailbox is ours alone again.
    participant.stage = Stage::Orphaned;
    let mut request = Request::default();
    participant.client.memory().read(REQUEST_OFFSET, request.as_mut_bytes());
    participant.client.nudge();
    match participant.client.await_reply(Duration::ZERO) {
        Ok(true) => drop(participant.take_reply()),
        Ok(false) => participant.stage = Stage::InRound(request.operation),
        Err(_) => return Err(participant.out_of_turn()),
    }
    Ok(())
}
