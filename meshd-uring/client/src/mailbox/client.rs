//! The participant's end of a mailbox.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering, fence};
use std::time::Duration;

use mesh_core::Instant;
use mesh_core::mailbox::{self, Header, Reply, ReplyKind, Request};
use meshd_base::clock;
use meshd_base::memory::{ReadOnly, Shared};
use meshd_base::spinner::{Spinner, WAKE_EARLY};
use rustix::io::Errno;
use rustix::net::{self, SendFlags};
use rustix::thread::futex;
use zerocopy::{FromZeros, IntoBytes};

use super::{Blocks, STEP, offset};
use crate::control::{self, Uninherited, frame};

/// How long to watch for a reply before sleeping: a few rounds on a slow network.
const SPIN: Duration = Duration::from_micros(100);
/// How often a sleeper checks that its daemon lives.
const LIVENESS_CHECK: Duration = Duration::from_millis(20);

pub struct Client {
    memory: Shared,
    header: Header,
    /// The group's own memory in the daemon, in which long results are read.
    lent: Option<ReadOnly>,
    /// Wakes the daemon. Closing it leaves the group, and its end tells of the daemon's death.
    socket: Uninherited,
    spinner: Spinner,
}

impl Client {
    pub fn new(file: &OwnedFd, socket: Uninherited) -> io::Result<Self> {
        let memory = Shared::map_whole(file)?;
        let mut header = Header::new_zeroed();
        memory.read(0, header.as_mut_bytes());
        if (header.magic, header.version) != (mailbox::MAGIC, mailbox::VERSION) {
            return Err(io::Error::other("the daemon's mailbox is of another version"));
        }
        Ok(Self { memory, header, lent: None, socket, spinner: Spinner::default() })
    }

    /// After an attachment that [borrows](crate::control::Extensions::borrows). If the group's memory
    /// cannot be mapped, results are copied into the mailbox.
    pub fn take_loan(&mut self) -> io::Result<()> {
        if self.memory.word(mailbox::LENDS_OFFSET).load(Ordering::Relaxed) != 0 {
            let ((), file) = frame::receive(&self.socket)?;
            self.lent = file.and_then(|file| ReadOnly::map_whole(&file).ok());
            self.borrows().store(self.lent.is_some().into(), Ordering::Relaxed);
        }
        Ok(())
    }

    fn borrows(&self) -> &AtomicU32 {
        self.memory.word(mailbox::BORROWS_OFFSET)
    }

    /// The latest result, if the daemon has left it where it was made.
    #[inline]
    fn lent_result(&self) -> Option<*const [u8]> {
        let (lent, reply) = (self.lent.as_ref()?, self.latest_reply());
        let at = self.memory.load::<u64>(mailbox::LENT_AT_OFFSET);
        let is_result =
            reply.sequence == self.requested() && reply.kind == ReplyKind::Result as u32;
        (is_result && at != 0).then(|| lent.region(offset(at), offset(reply.len)))
    }

    /// Whether `bytes` begin in the mailbox.
    #[inline]
    pub fn is_in_mailbox(&self, bytes: *const [u8]) -> bool {
        begins_in(bytes, self.memory.region(0, self.memory.len()))
    }

    /// Whether `bytes` begin in the group's own memory.
    #[inline]
    pub fn is_lent(&self, bytes: *const [u8]) -> bool {
        self.lent.as_ref().is_some_and(|lent| begins_in(bytes, lent.bytes()))
    }

    /// The latest result, if that is not in the mailbox.
    #[inline]
    pub fn borrowed_result(&self) -> Option<*const [u8]> {
        self.lent_result().filter(|_| self.borrows().load(Ordering::Acquire) != 0)
    }

    /// From now on results come into the mailbox, and so does the latest.
    pub fn stop_borrowing(&self) {
        // In this order, another thread that reads the result finds it whole in either place.
        if self.socket.check().is_ok() {
            if let Some(result) = self.borrowed_result() {
                self.copy_in(result);
            }
            self.borrows().store(0, Ordering::Release);
        }
    }

    /// After a reply that may have crossed [`stop_borrowing`](Self::stop_borrowing).
    #[inline]
    pub fn fetch_result(&self) {
        if let Some(result) = self.lent_result().filter(|_| self.borrowed_result().is_none()) {
            self.copy_in(result);
        }
    }

    fn copy_in(&self, lent_result: *const [u8]) {
        // SAFETY: the daemon leaves a result alone until the next request.
        self.memory.write(offset(self.header.result_offset), unsafe { &*lent_result });
    }

    /// For the next request. Says whether the daemon can show any.
    pub fn ask_for_blocks(&self) -> bool {
        let sequence = self.requested().wrapping_add(1);
        self.memory.word(mailbox::WANTS_BLOCKS_OFFSET).store(sequence, Ordering::Relaxed);
        self.lent.is_some()
    }

    /// Those that are there of the latest request's result. A roll call takes them all back for good.
    pub fn blocks(&self) -> Blocks {
        let word = self.memory.long_words(mailbox::BLOCKS_OFFSET, 1)[0].load(Ordering::Acquire);
        let [sequence, blocks]: [u32; 2] = zerocopy::transmute!(word);
        Blocks(if sequence == self.requested() { blocks } else { 0 })
    }

    /// Where that result of `len` bytes is being made, once there are such [`blocks`](Self::blocks).
    pub fn partial_result(&self, len: usize) -> *const [u8] {
        let at = offset(self.memory.load::<u64>(mailbox::BLOCKS_AT_OFFSET));
        self.lent.as_ref().expect("blocks are only shown there").region(at, len)
    }

    /// The whole mailbox, for a resident program, which makes its own requests.
    #[inline]
    pub fn memory(&self) -> &Shared {
        &self.memory
    }

    #[inline]
    pub fn header(&self) -> &Header {
        &self.header
    }

    #[inline]
    pub fn socket(&self) -> &Uninherited {
        &self.socket
    }

    /// Publishes `part` under `operation`, a mailbox operation word, and waits for the reply.
    pub fn call(&self, operation: u32, part: &[u8]) -> io::Result<Reply> {
        assert!(part.len() <= offset(self.header.part_capacity), "part past the capacity");
        self.memory.write(offset(self.header.part_offset), part);
        self.request(operation, u32::try_from(part.len()).map_err(io::Error::other)?);
        self.await_reply(Duration::MAX)?;
        Ok(self.latest_reply())
    }

    /// Opens a request, whose part of `len` bytes is in its place.
    #[inline]
    pub fn request(&self, operation: u32, len: u32) {
        let request = Request { sequence: self.requested().wrapping_add(1), operation, len };
        self.memory.write(mailbox::REQUEST_OFFSET + 4, &request.as_bytes()[4..]);
        self.memory.word(mailbox::REQUEST_OFFSET).store(request.sequence, Ordering::Release);
        self.nudge();
    }

    /// Opens a request whose part `write` makes, a range at a time and in order. The daemon begins to
    /// send a long one meanwhile.
    #[inline]
    pub fn request_in_steps(&self, operation: u32, len: u32, mut write: impl FnMut(Range<usize>)) {
        let whole = len as usize;
        if whole <= STEP
            || self.memory.word(mailbox::AWAITS_PART_OFFSET).load(Ordering::Relaxed) == 0
        {
            write(0..whole);
            return self.request(operation, len);
        }
        for start in (0..whole).step_by(STEP) {
            let end = whole.min(start + STEP);
            write(start..end);
            let missing = u32::try_from(whole - end).expect("it is less than `len`");
            self.memory.word(mailbox::PART_MISSING_OFFSET).store(missing, Ordering::Release);
            if start == 0 { self.request(operation, len) } else { self.nudge() }
        }
    }

    /// The sequence number of the latest request.
    #[inline]
    pub fn requested(&self) -> u32 {
        self.memory.word(mailbox::REQUEST_OFFSET).load(Ordering::Acquire)
    }

    /// Whole only while no request is open.
    #[inline]
    pub fn latest_reply(&self) -> Reply {
        let mut reply = Reply::default();
        self.memory.read(mailbox::REPLY_OFFSET, reply.as_mut_bytes());
        reply
    }

    #[inline]
    pub fn state_lags(&self) -> bool {
        self.memory.word(mailbox::STATE_LAGS_OFFSET).load(Ordering::Acquire) != 0
    }

    /// Whether the daemon has asked for a state that lags, during request `sequence`.
    #[inline]
    pub fn is_state_wanted(&self, sequence: u32) -> bool {
        self.state_lags()
            && self.memory.word(mailbox::STATE_WANTED_OFFSET).load(Ordering::Acquire) == sequence
    }

    /// Wakes the daemon if it sleeps. It follows every request.
    #[inline]
    pub fn nudge(&self) {
        fence(Ordering::SeqCst);
        if self.memory.word(mailbox::DAEMON_ASLEEP_OFFSET).load(Ordering::Relaxed) != 0 {
            // A full socket has a wake-up in it already, and a dead daemon shows in the wait.
            let _ = net::send(&*self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }

    /// Waits for the reply to the latest request, and returns false if `timeout` runs out. It
    /// fails if the daemon dies first.
    #[inline]
    pub fn await_reply(&self, timeout: Duration) -> io::Result<bool> {
        self.watch(self.requested(), SPIN, timeout, || false)
    }

    /// Waits for the reply to request `sequence`, and returns false once `give_up` says so.
    #[inline]
    pub fn await_reply_unless(
        &self,
        sequence: u32,
        give_up: impl Fn() -> bool,
    ) -> io::Result<bool> {
        self.watch(sequence, SPIN, Duration::MAX, give_up)
    }

    /// As [`await_reply`](Self::await_reply), but it is also false once the [`blocks`](Self::blocks) are not
    /// `known`. It does not spin, since the daemon has much to do, and may need this core.
    pub fn await_reply_or_blocks(&self, known: Blocks, timeout: Duration) -> io::Result<bool> {
        self.watch(self.requested(), Duration::ZERO, timeout, || self.blocks() != known)
    }

    /// Waits for the start that the latest reply named. It is false if `timeout` runs out first, or
    /// `give_up` says so, and fails if the daemon dies.
    #[inline]
    pub fn await_start(&self, timeout: Duration, give_up: impl Fn() -> bool) -> io::Result<bool> {
        let (start, began) = (Instant(self.latest_reply().start_ns), clock::now());
        let (mut now, until) = (began, start.min(began + timeout));
        while now < until && !give_up() {
            match (until - now).checked_sub(WAKE_EARLY) {
                Some(nap) => {
                    self.check_daemon()?;
                    std::thread::sleep(nap.min(LIVENESS_CHECK));
                }
                None => _ = self.spinner.pause(now),
            }
            now = clock::now();
        }
        Ok(now >= start)
    }

    fn watch(
        &self,
        sequence: u32,
        spin: Duration,
        timeout: Duration,
        give_up: impl Fn() -> bool,
    ) -> io::Result<bool> {
        let answered = self.memory.word(mailbox::REPLY_OFFSET);
        let asleep = self.memory.word(mailbox::PARTICIPANT_ASLEEP_OFFSET);
        let start = clock::now();
        self.spinner.restart(start);
        loop {
            self.memory.prefetch(offset(self.header.result_offset));
            let seen = answered.load(Ordering::Acquire);
            // Asked after the load, or we could sleep on a reply that is later than ours.
            if give_up() {
                return Ok(false);
            } else if seen == sequence {
                return Ok(true);
            }
            let now = clock::now();
            let waited = now - start;
            if waited >= timeout {
                return self.check_daemon().map(|()| false);
            } else if waited < spin {
                self.spinner.pause(now);
                continue;
            }
            let nap = LIVENESS_CHECK.min(timeout - waited).subsec_nanos().into();
            let nap = futex::Timespec { tv_sec: 0, tv_nsec: nap };
            asleep.store(1, Ordering::Relaxed);
            fence(Ordering::SeqCst);
            // The daemon's wish for the state changes no word that the futex watches, nor does a block.
            let woken = if give_up() {
                Ok(())
            } else {
                futex::wait(answered, futex::Flags::empty(), seen, Some(&nap))
            };
            asleep.store(0, Ordering::Relaxed);
            // Under a profiler's signals, no nap may ever last to its end.
            if matches!(woken, Err(Errno::TIMEDOUT | Errno::INTR)) {
                self.check_daemon()?;
            }
        }
    }

    pub fn check_daemon(&self) -> io::Result<()> {
        if control::has_hung_up(&self.socket) {
            return Err(io::Error::new(io::ErrorKind::ConnectionReset, "the daemon has stopped"));
        }
        Ok(())
    }
}

#[inline]
fn begins_in(bytes: *const [u8], region: *const [u8]) -> bool {
    bytes.addr().wrapping_sub(region.addr()) < region.len()
}
