//! The ring's requests, carried out by io_uring.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};
use nix::libc;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::request::{Completion, Operation, Request};
use super::setup;

// In place of a slot and an operation.
const CANCEL: u64 = u64::MAX;
const BORROWED: u64 = u64::MAX - 1;

/// Twice the timer slack that `poll` has by default, and a little more.
const SHORT_WAIT: Duration = Duration::from_micros(120);

/// The sockets in later slots are not registered. The links of a full roster take half as many.
const REGISTRABLE: u32 = 256;

pub(super) struct Uring {
    uring: IoUring,
    pub has_no_iowait: bool,
    /// Receives and watches go to the kernel behind the sends. By then a round's answer is often there,
    /// which saves a wait and the peer a wake-up.
    held_back: Vec<squeue::Entry>,
    /// Completions that came while we looked for another.
    backlog: VecDeque<cqueue::Entry>,
    /// By slot, whether the kernel has its socket under that number. Empty if the kernel has no such table.
    registered: Vec<bool>,
}

impl Uring {
    pub(super) fn new() -> anyhow::Result<Self> {
        let uring = setup::open()?;
        let has_no_iowait = uring.params().is_feature_no_iowait();
        // In older kernels, a request that waits on one registered socket may keep the others from closing.
        let has_table =
            has_no_iowait && uring.submitter().register_files_sparse(REGISTRABLE).is_ok();
        Ok(Self {
            has_no_iowait,
            uring,
            registered: vec![false; if has_table { REGISTRABLE as usize } else { 0 }],
            held_back: Vec::with_capacity(setup::COMPLETIONS as usize),
            backlog: VecDeque::with_capacity(setup::COMPLETIONS as usize),
        })
    }

    /// Makes `fd` the slot's registered socket, where that is possible. `None` lets go of that socket.
    pub(super) fn register(&mut self, slot: usize, fd: Option<RawFd>) {
        if let (Some(is_registered), Ok(slot)) = (self.registered.get_mut(slot), slot.try_into())
            && *is_registered != fd.is_some()
        {
            let updated = self.uring.submitter().register_files_update(slot, &[fd.unwrap_or(-1)]);
            *is_registered = updated.is_ok() && fd.is_some();
        }
    }

    /// How an entry names the slot's socket.
    #[inline]
    fn name(&self, slot: usize, fd: RawFd) -> (Fd, squeue::Flags) {
        match (self.registered.get(slot), slot.try_into()) {
            (Some(true), Ok(slot)) => (Fd(slot), squeue::Flags::FIXED_FILE),
            _ => (Fd(fd), squeue::Flags::empty()),
        }
    }

    /// # Safety
    /// `fd` and the request's memory stay valid, and are left alone, until its completion is taken.
    #[inline]
    pub(super) unsafe fn submit(&mut self, slot: usize, fd: RawFd, request: Request) {
        let (fd, flags) = self.name(slot, fd);
        let entry = match request {
            Request::Connect(address) => {
                // SAFETY: the caller's promise.
                let address = unsafe { &*address };
                opcode::Connect::new(fd, address.as_ptr().cast(), address.addr_len()).build()
            }
            Request::Watch => opcode::PollAdd::new(fd, libc::POLLIN.cast_unsigned().into()).build(),
            Request::Send(bytes, len) => {
                opcode::Send::new(fd, bytes, len).flags(libc::MSG_NOSIGNAL).build()
            }
            Request::Receive(room, len) => opcode::Recv::new(fd, room, len).build(),
            Request::TryReceive(room, len) => {
                opcode::Recv::new(fd, room, len).flags(libc::MSG_DONTWAIT).build()
            }
        };
        let entry = entry.flags(flags).user_data(user_data(slot, request.operation()));
        match request {
            Request::Receive(..) | Request::TryReceive(..) | Request::Watch => {
                self.held_back.push(entry)
            }
            _ => self.push(&entry),
        }
    }

    /// Each of the slot's requests gets one try first.
    pub(super) fn cancel(&mut self, slot: usize, in_flight: u8) {
        self.push_held_back();
        for operation in Operation::ALL {
            if in_flight & operation.bit() != 0 {
                let cancel = opcode::AsyncCancel::new(user_data(slot, operation));
                self.push(&cancel.build().user_data(CANCEL));
            }
        }
    }

    #[inline]
    fn push_held_back(&mut self) {
        while let Some(entry) = self.held_back.pop() {
            self.push(&entry);
        }
    }

    fn push(&mut self, entry: &squeue::Entry) {
        // SAFETY: an entry refers to what the caller of `submit` keeps valid until its completion,
        // or to memory that `at_once` keeps borrowed until then.
        while unsafe { self.uring.submission().push(entry) }.is_err() {
            self.enter_kernel(Duration::ZERO);
        }
    }

    /// With no patience and nothing to do it makes no system call.
    #[inline]
    pub(super) fn enter(&mut self, patience: Duration) {
        let has_receives = !self.held_back.is_empty();
        self.push_held_back();
        if has_receives && patience.is_zero() {
            self.submit_only();
        } else if !self.backlog.is_empty() {
            self.enter_kernel(Duration::ZERO);
        } else if self.has_no_iowait || patience < SHORT_WAIT {
            self.enter_kernel(patience);
        } else {
            self.poll(patience);
        }
    }

    /// Whether the kernel has nothing to take or to give, apart from what is held back.
    #[inline]
    pub(super) fn is_idle(&mut self) -> bool {
        let queue = self.uring.submission();
        queue.is_empty() && !queue.taskrun() && !queue.cq_overflow()
    }

    /// Before Linux 6.15, a wait in io_uring itself shows as a core that waits for its disk.
    #[cold]
    fn poll(&mut self, patience: Duration) {
        self.enter_kernel(Duration::ZERO);
        if self.uring.completion().is_empty() {
            // `poll` may oversleep, so it ends early, and the caller's next wait is a short one.
            let timeout = (patience - patience / 512 - SHORT_WAIT / 2).try_into().ok();
            // SAFETY: the ring keeps its descriptor open.
            let ring = unsafe { BorrowedFd::borrow_raw(self.uring.as_raw_fd()) };
            let _ = poll(&mut [PollFd::new(&ring, PollFlags::IN)], timeout.as_ref());
            self.enter_kernel(Duration::ZERO);
        }
    }

    /// For entries that complete at once or much later. It is quicker not to ask for completions that have
    /// yet to come. `submit` still collects those that the kernel has flagged, so none starves.
    fn submit_only(&mut self) {
        expect_passing(self.uring.submit());
    }

    fn enter_kernel(&mut self, patience: Duration) {
        let idle = self.is_idle();
        let queued = u32::try_from(self.uring.submission().len()).expect("the queue is short");
        let submitter = self.uring.submitter();
        let entered = if !patience.is_zero() {
            let timeout = Timespec::from(patience);
            let mut flags = EnterFlags::empty();
            flags.set(EnterFlags::NO_IOWAIT, self.has_no_iowait);
            submitter.submit_with_args_and_flags(1, &SubmitArgs::new().timespec(&timeout), flags)
        } else if idle {
            return;
        } else {
            // SAFETY: no argument is passed, and `push` vouches for the entries.
            unsafe { submitter.enter::<()>(queued, 0, EnterFlags::GETEVENTS.bits(), None) }
        };
        expect_passing(entered);
    }

    #[inline]
    pub(super) fn completed(&mut self) -> usize {
        self.backlog.len() + self.uring.completion().len()
    }

    #[inline]
    pub(super) fn next(&mut self) -> Option<Completion> {
        loop {
            let entry = self.backlog.pop_front().or_else(|| self.uring.completion().next())?;
            if entry.user_data() != CANCEL {
                let slot = (entry.user_data() >> 8) as usize;
                let operation = Operation::ALL[(entry.user_data() & 3) as usize];
                return Some(Completion { slot, operation, result: result_of(&entry) });
            }
        }
    }

    pub(super) fn send_at_once(
        &mut self,
        fd: BorrowedFd<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Result<usize, Errno> {
        // SAFETY: all zeros is a header with no address and no control data.
        let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
        // An `IoSlice` has the layout of an `iovec`.
        (header.msg_iov, header.msg_iovlen) = (pieces.as_ptr().cast_mut().cast(), pieces.len());
        let flags = (libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL).cast_unsigned();
        let entry = opcode::SendMsg::new(Fd(fd.as_raw_fd()), &header).flags(flags).build();
        // SAFETY: the header and the pieces outlive the call.
        unsafe { self.at_once(entry) }
    }

    pub(super) fn receive_at_once(
        &mut self,
        fd: BorrowedFd<'_>,
        place: &mut [u8],
    ) -> Result<usize, Errno> {
        let (fd, len) = (Fd(fd.as_raw_fd()), place.len().try_into().unwrap_or(u32::MAX));
        let entry =
            opcode::Recv::new(fd, place.as_mut_ptr(), len).flags(libc::MSG_DONTWAIT).build();
        // SAFETY: the place is ours alone for the call.
        unsafe { self.at_once(entry) }
    }

    /// For an entry that never waits, so that the kernel is done with its memory on return.
    ///
    /// # Safety
    /// That memory stays valid for the call.
    unsafe fn at_once(&mut self, entry: squeue::Entry) -> Result<usize, Errno> {
        let if_we_unwind = Abort;
        self.push(&entry.user_data(BORROWED));
        self.submit_only();
        loop {
            for completion in self.uring.completion() {
                if completion.user_data() == BORROWED {
                    std::mem::forget(if_we_unwind);
                    return result_of(&completion);
                }
                self.backlog.push_back(completion);
            }
            self.enter_kernel(Duration::from_millis(1));
        }
    }
}

/// A panic must not give a caller its memory back while the kernel may still use it.
struct Abort;

impl Drop for Abort {
    fn drop(&mut self) {
        std::process::abort()
    }
}

fn expect_passing(entered: std::io::Result<usize>) {
    if let Err(error) = entered {
        let passing = [Errno::TIME, Errno::INTR, Errno::BUSY, Errno::AGAIN, Errno::NOMEM];
        let errno = Errno::from_io_error(&error);
        assert!(errno.is_some_and(|errno| passing.contains(&errno)), "io_uring_enter: {error}");
    }
}

fn result_of(completion: &cqueue::Entry) -> Result<usize, Errno> {
    usize::try_from(completion.result()).map_err(|_| Errno::from_raw_os_error(-completion.result()))
}

fn user_data(slot: usize, operation: Operation) -> u64 {
    (slot as u64) << 8 | operation as u64
}
