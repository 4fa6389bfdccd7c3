//! For the Python library, and no part of the interface: a long all-reduce's result, copied out as it is made.
//!
//! Each block is then still in the cache, and the copy overlaps the round. The result may replace the part. If
//! the round does not end well, the mailbox still has the part to put back.

use std::time::Duration;

use mesh_core::Operation;
use meshd_base::copy::{Source, copy, copy_non_temporal};
use meshd_base::{Error, clock};

use super::{Participant, Stage};
use crate::mailbox::Blocks;

/// A shorter part or result is still in the cache when its round is over.
pub const LONG: usize = 4 << 20;
/// The start of a longer array has left the cache by the time that the caller reads it, however it was written.
const LARGER_THAN_CACHE: usize = 16 << 20;
/// For each step of the part. A yield may also meet a thread that keeps the core for a whole time slice.
const TIME_FOR_YIELDS: Duration = Duration::from_micros(600);

pub struct EarlyCopy {
    array: *mut [u8],
    /// The blocks of the array that have the result.
    taken: Blocks,
    replaces_part: bool,
}

// SAFETY: the array is ours for as long as this lives, on whichever thread.
unsafe impl Send for EarlyCopy {}

impl EarlyCopy {
    /// As [`Participant::start`], unless this round would gain nothing here. Then it does nothing.
    ///
    /// # Safety
    /// `part` is readable, and is not a lent result. `array` is either the part, or new memory of its length. It is
    /// ours to write until this is [finished](Self::finish) or [undone](Self::undo).
    pub unsafe fn start(
        participant: &mut Participant,
        operation: Operation,
        part: *const [u8],
        array: *mut [u8],
    ) -> Result<Option<Self>, Error> {
        let (place, len) = participant.place_for(operation, part.len())?;
        let client = &participant.client;
        if part.len() < LONG || client.is_in_mailbox(part) || !client.ask_for_blocks() {
            return Ok(None);
        }
        let replaces_part = std::ptr::eq(part, array);
        let mut this = Self { array, taken: Blocks::default(), replaces_part };
        let mut due_at = clock::now();
        client.request_in_steps(operation.code(), len, |range| {
            due_at = due_at + TIME_FOR_YIELDS;
            if range.start > 0 {
                // A daemon on this core then sends each step before the next is written.
                if clock::now() < due_at {
                    std::thread::yield_now();
                }
                this.take_new_blocks(participant);
            }
            // SAFETY: the place has room, and the part is apart from it. The daemon reads only the ranges
            // before this one, and has made no block beyond them.
            unsafe {
                let from = part.cast::<u8>().add(range.start);
                copy_non_temporal(place.add(range.start), from, range.len(), Source::Dropped);
            }
        });
        participant.stage = Stage::InRound(operation.code());
        Ok(Some(this))
    }

    /// Waits until [`Participant::wait`] would return at once, within the participant's timeout.
    pub fn await_reply(&mut self, participant: &mut Participant) -> Result<(), Error> {
        participant.client.socket().check()?;
        let (began, timeout) = (clock::now(), participant.timeout.unwrap_or(Duration::MAX));
        loop {
            self.take_new_blocks(participant);
            let left = timeout.saturating_sub(clock::now() - began);
            match participant.client.await_reply_or_blocks(self.taken, left) {
                Ok(false) if !left.is_zero() => {}
                waited => return participant.heed(waited),
            }
        }
    }

    /// After a round that has a result.
    pub fn finish(self, participant: &Participant) {
        let valid = self.taken.and(participant.client.blocks());
        self.copy(Blocks::ALL.without(valid), participant.memory.latest_result());
    }

    /// Puts back a part that the result was to replace. A round that is in flight goes on.
    pub fn undo(self, participant: &Participant) {
        if self.replaces_part {
            self.copy(Blocks::ALL, participant.memory.part());
        }
    }

    fn take_new_blocks(&mut self, participant: &Participant) {
        let blocks = participant.client.blocks();
        let new = blocks.without(std::mem::replace(&mut self.taken, blocks));
        if new != Blocks::default() {
            self.copy(new, participant.client.partial_result(self.array.len()));
        }
    }

    fn copy(&self, blocks: Blocks, from: *const [u8]) {
        assert!(from.len() >= self.array.len());
        for range in blocks.ranges(self.array.len()) {
            // SAFETY: both are that long, and apart. If the daemon writes over a block, it takes that block back.
            unsafe {
                let to = self.array.cast::<u8>().add(range.start);
                let from = from.cast::<u8>().add(range.start);
                if self.array.len() >= LARGER_THAN_CACHE {
                    copy_non_temporal(to, from, range.len(), Source::Dropped);
                } else {
                    copy(to, from, range.len());
                }
            }
        }
    }
}
