//! The daemon's end of a mailbox. It trusts nothing that it reads there.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{Ordering, fence};

use mesh_core::MemberId;
use mesh_core::limits::MAX_RESULT;
use mesh_core::mailbox::{self, Header, Reply, Request};
use meshd_base::memory::Shared;
use rustix::thread::futex;
use zerocopy::IntoBytes;

use super::{Blocks, STEP, offset};
use crate::control::Extensions;

pub struct Server {
    memory: Shared,
    /// Our own copy: the participant can overwrite the shared one.
    header: Header,
    answered: u32,
    extensions: Extensions,
    lent_at: usize,
    /// The sequence of a request, and the blocks of its result that were last shown.
    shown: (u32, Blocks),
}

impl Server {
    /// Makes a mailbox, and the descriptor by which the participant maps it.
    pub fn create(
        member: MemberId,
        roster_size: usize,
        part_capacity: usize,
        state_len: usize,
    ) -> io::Result<(Self, OwnedFd)> {
        let result_capacity = (part_capacity * roster_size).min(MAX_RESULT);
        let result_offset = mailbox::FIXED_SIZE + part_capacity.next_multiple_of(64);
        let state_offset = result_offset + result_capacity.next_multiple_of(64);
        let size = state_offset + state_len;
        let header = Header {
            magic: mailbox::MAGIC,
            version: mailbox::VERSION,
            member: member.into(),
            roster_size: u32::try_from(roster_size).map_err(io::Error::other)?,
            part_offset: mailbox::FIXED_SIZE as u64,
            part_capacity: part_capacity as u64,
            result_offset: result_offset as u64,
            result_capacity: result_capacity as u64,
            state_offset: state_offset as u64,
            state_len: state_len as u64,
        };
        let (memory, file) = Shared::create("mesh-mailbox", size)?;
        memory.write(0, header.as_bytes());
        Ok((
            Self {
                memory,
                header,
                answered: 0,
                extensions: Extensions::default(),
                lent_at: 0,
                shown: Default::default(),
            },
            file,
        ))
    }

    /// Before the participant has the mailbox.
    pub fn agree_to(&mut self, extensions: Extensions) {
        self.extensions = extensions;
        for (at, is_agreed) in [
            (mailbox::ASKS_FOR_STATE_OFFSET, extensions.keeps_state),
            (mailbox::AWAITS_PART_OFFSET, extensions.writes_in_steps),
            (mailbox::LENDS_OFFSET, extensions.borrows),
        ] {
            self.memory.word(at).store(is_agreed.into(), Ordering::Relaxed);
        }
    }

    /// Drops it without waiting, however large it is.
    pub fn release_aside(self) {
        self.memory.release_aside();
    }

    /// The request that awaits a reply.
    #[inline]
    pub fn request(&self) -> Option<Request> {
        self.memory.prefetch(offset(self.header.part_offset));
        let sequence = self.memory.word(mailbox::REQUEST_OFFSET).load(Ordering::Acquire);
        (sequence != self.answered).then(|| {
            let mut request = Request::default();
            self.memory.read(mailbox::REQUEST_OFFSET, request.as_mut_bytes());
            Request { sequence, ..request }
        })
    }

    /// Whether the [`STEP`] of the part that begins at `from` is there.
    #[inline]
    pub fn has_part_step(&self, request: &Request, from: usize) -> bool {
        let (len, missing) = (request.len as usize, self.memory.word(mailbox::PART_MISSING_OFFSET));
        !self.extensions.writes_in_steps
            || len <= STEP
            || missing.load(Ordering::Acquire) as usize <= len.saturating_sub(from + STEP)
    }

    #[inline]
    pub fn read_part(&self, from: usize, into: &mut [u8]) {
        self.memory.read(offset(self.header.part_offset) + from, into);
    }

    /// Where a part of `len` bytes lies, unless that is past the capacity.
    #[inline]
    pub fn part(&self, len: usize) -> Option<*const [u8]> {
        let place = self.part_region();
        (len <= place.len()).then(|| std::ptr::slice_from_raw_parts(place.cast(), len))
    }

    /// All the room for a part.
    #[inline]
    pub fn part_region(&self) -> *const [u8] {
        self.memory.region(offset(self.header.part_offset), offset(self.header.part_capacity))
    }

    /// Whether the participant has to be [asked](Self::ask_for_state) before its state can be read.
    #[inline]
    pub fn state_lags(&self) -> bool {
        self.extensions.keeps_state
            && self.memory.word(mailbox::STATE_LAGS_OFFSET).load(Ordering::Acquire) != 0
    }

    pub fn ask_for_state(&self, request: &Request) {
        self.memory.word(mailbox::STATE_WANTED_OFFSET).store(request.sequence, Ordering::Release);
        self.wake_participant();
    }

    #[inline]
    pub fn read_state(&self, from: usize, into: &mut [u8]) {
        self.memory.read(offset(self.header.state_offset) + from, into);
    }

    #[inline]
    pub fn write_state(&self, at: usize, piece: &[u8]) {
        self.memory.write(offset(self.header.state_offset) + at, piece);
    }

    #[inline]
    pub fn write_result(&self, at: usize, piece: &[u8]) {
        self.memory.write(offset(self.header.result_offset) + at, piece);
    }

    #[inline]
    pub fn borrows(&self) -> bool {
        self.memory.word(mailbox::BORROWS_OFFSET).load(Ordering::Relaxed) != 0
    }

    /// Where the result lies in the group's memory, unless it is in the mailbox.
    #[inline]
    pub fn set_lent_at(&mut self, place: Option<usize>) {
        let at = place.unwrap_or(0);
        // A store would cost the participant a cache miss.
        if std::mem::replace(&mut self.lent_at, at) != at {
            self.memory.store(mailbox::LENT_AT_OFFSET, &(at as u64));
        }
    }

    #[inline]
    pub fn wants_blocks(&self, request: &Request) -> bool {
        self.memory.word(mailbox::WANTS_BLOCKS_OFFSET).load(Ordering::Relaxed) == request.sequence
    }

    /// Of the result that is being made `at` that offset in the group's memory, which is always the same.
    pub fn show_blocks(&mut self, request: &Request, at: usize, blocks: Blocks) {
        let shown = (request.sequence, blocks);
        if std::mem::replace(&mut self.shown, shown) != shown {
            self.memory.store(mailbox::BLOCKS_AT_OFFSET, &(at as u64));
            let value = u64::from(blocks.0) << 32 | u64::from(request.sequence);
            self.memory.long_words(mailbox::BLOCKS_OFFSET, 1)[0].store(value, Ordering::Release);
            self.wake_participant();
        }
    }

    #[inline]
    pub fn has_shown_blocks(&self, request: &Request) -> bool {
        self.shown.0 == request.sequence && self.shown.1 != Blocks::default()
    }

    /// The length of each member's part, by member id.
    #[inline]
    pub fn write_lengths(&self, lengths: &[u32]) {
        self.memory.write(mailbox::LENGTHS_OFFSET, lengths.as_bytes());
    }

    /// Answers the request numbered `reply.sequence`.
    #[inline]
    pub fn reply(&mut self, reply: &Reply) {
        self.answered = reply.sequence;
        self.memory.write(mailbox::REPLY_OFFSET + 4, &reply.as_bytes()[4..]);
        self.memory.word(mailbox::REPLY_OFFSET).store(reply.sequence, Ordering::Release);
        self.wake_participant();
    }

    #[inline]
    fn wake_participant(&self) {
        // Pairs with the fence in `Client::watch`: one of us sees the other's store.
        fence(Ordering::SeqCst);
        if self.memory.word(mailbox::PARTICIPANT_ASLEEP_OFFSET).load(Ordering::Relaxed) != 0 {
            let _ = futex::wake(self.memory.word(mailbox::REPLY_OFFSET), futex::Flags::empty(), 1);
        }
    }

    /// The start that the last reply named has come.
    #[inline]
    pub fn mark_started(&self) {
        self.memory.word(mailbox::STARTED_OFFSET).store(self.answered, Ordering::Release);
    }

    /// After setting this, the daemon looks for a request once more before it sleeps.
    #[inline]
    pub fn set_asleep(&self, asleep: bool) {
        self.memory.word(mailbox::DAEMON_ASLEEP_OFFSET).store(asleep.into(), Ordering::Relaxed);
        // Pairs with the fence in `Client::nudge`.
        fence(Ordering::SeqCst);
    }
}
