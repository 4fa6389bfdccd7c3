//! One io_uring, or epoll in its place, with the descriptors and buffers that it works on.
//!
//! The kernel owns an operation's memory until its completion arrives. So the ring owns all of it,
//! and a slot is freed, and its number used again, only when nothing of it is in flight.

#![allow(unsafe_code)]

mod borrowed;
mod buffer;
mod epoll;
mod request;
mod setup;
mod uring;

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use anyhow::Context;
use rustix::event::epoll::{self as kernel_epoll, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::SocketAddrAny;

pub use buffer::BATCH;
use buffer::{Buffer, Spares};
use epoll::Epoll;
use request::{Completion, Operation, Request};
use uring::Uring;

/// How a member does its input and output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Io {
    /// io_uring, unless the kernel or a container refuses it, and then epoll.
    #[default]
    Auto,
    /// io_uring, or an error that says why not.
    Uring,
    /// epoll.
    Epoll,
}

/// A descriptor in the ring. [`Ring::close`] takes it back.
#[derive(Debug)]
#[must_use]
pub struct Socket(usize);

/// What became of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Done {
    Connected,
    Readable,
    /// There is more in the inbox.
    Received,
    /// The outbox is empty. If the peer has gone its bytes were dropped, and a receive will say so
    /// after the last that the peer sent.
    Sent,
    /// A connect failed, or nothing more will be received.
    Ended(Option<Errno>),
}

struct Slot<Tag> {
    fd: OwnedFd,
    /// `None` once it is closed.
    tag: Option<Tag>,
    /// A bit for each [`Operation`].
    in_flight: u8,
    inbox: Buffer,
    outbox: Buffer,
    address: Option<Box<SocketAddrAny>>,
    /// An epoll instance that is watched in its place.
    stand_in: Option<OwnedFd>,
}

impl<Tag> Slot<Tag> {
    fn is_doing(&self, operation: Operation) -> bool {
        self.in_flight & operation.bit() != 0
    }
}

#[expect(clippy::large_enum_variant, reason = "there is one, and a round goes through it")]
enum Backend {
    Uring(Uring),
    Epoll(Epoll),
}

/// `Tag` tells the caller what each socket is for.
pub struct Ring<Tag: Copy> {
    backend: Backend,
    slots: Vec<Option<Slot<Tag>>>,
    spares: Spares,
    sends_in_flight: usize,
    /// Why io_uring was wanted and is not used, with the remedy.
    refusal: Option<String>,
    /// The kernel takes submissions only from the thread that made the ring.
    _one_thread: std::marker::PhantomData<*const ()>,
}

impl<Tag: Copy> Ring<Tag> {
    pub fn new(io: Io) -> anyhow::Result<Self> {
        let epoll = || {
            let epoll = Epoll::new().context("cannot use epoll; check `ulimit -n`");
            epoll.map(Backend::Epoll)
        };
        let (backend, refusal) = match io {
            Io::Epoll => (epoll()?, None),
            Io::Uring => (Backend::Uring(Uring::new()?), None),
            Io::Auto => match Uring::new() {
                Ok(uring) => (Backend::Uring(uring), None),
                Err(refusal) => (epoll()?, Some(refusal.to_string())),
            },
        };
        Ok(Self {
            backend,
            slots: Vec::new(),
            spares: Spares::default(),
            sends_in_flight: 0,
            refusal,
            _one_thread: Default::default(),
        })
    }

    pub fn is_epoll(&self) -> bool {
        matches!(self.backend, Backend::Epoll(_))
    }

    pub fn refusal(&self) -> Option<&str> {
        self.refusal.as_deref()
    }

    /// After this, the next [`add`](Self::add) succeeds.
    pub fn reserve(&mut self) -> io::Result<()> {
        self.spares.reserve()
    }

    /// A socket for sending or receiving must be a blocking one: the ring does the waiting.
    pub fn add(&mut self, fd: OwnedFd, tag: Tag) -> io::Result<Socket> {
        let [inbox, outbox] = self.spares.take()?;
        let slot =
            Slot { fd, tag: Some(tag), in_flight: 0, inbox, outbox, address: None, stand_in: None };
        Ok(Socket(meshd_base::slab::insert(&mut self.slots, slot)))
    }

    fn slot(&mut self, socket: &Socket) -> &mut Slot<Tag> {
        self.slot_and_backend(socket).0
    }

    fn slot_and_backend(&mut self, socket: &Socket) -> (&mut Slot<Tag>, &mut Backend) {
        let slot = self.slots[socket.0].as_mut();
        (slot.expect("a socket's slot lasts until it is closed"), &mut self.backend)
    }

    pub(crate) fn retag(&mut self, socket: &Socket, tag: Tag) {
        self.slot(socket).tag = Some(tag);
    }

    pub fn fd(&mut self, socket: &Socket) -> BorrowedFd<'_> {
        self.slot(socket).fd.as_fd()
    }

    /// What has been sent gets one try to leave first. No completion is reported after this.
    pub fn close(&mut self, socket: Socket) {
        let (slot, backend) = self.slot_and_backend(&socket);
        slot.tag = None;
        match backend {
            Backend::Uring(uring) => uring.cancel(socket.0, slot.in_flight),
            Backend::Epoll(epoll) => epoll.cancel(socket.0),
        }
        self.free_if_idle(socket.0);
    }

    /// Nothing more leaves or arrives. Receives give what has already come, and then [`Done::Ended`].
    pub(crate) fn shut_down(&mut self, socket: &Socket) {
        // It fails only if the connection is over, which has the same effect.
        let _ = rustix::net::shutdown(self.fd(socket), rustix::net::Shutdown::Both);
    }

    fn free_if_idle(&mut self, number: usize) {
        if let Some(slot) = self.slots[number].take_if(|slot| slot.in_flight == 0) {
            if let Backend::Uring(uring) = &mut self.backend {
                uring.register(number, None);
            }
            self.spares.keep([slot.inbox, slot.outbox]);
        }
    }

    pub fn connect(&mut self, socket: &Socket, to: SocketAddr) {
        self.start(socket, Operation::Connect, |slot| {
            Some(Request::Connect(&**slot.address.insert(Box::new(to.into()))))
        });
    }

    /// Asks for one [`Done::Readable`].
    pub fn watch(&mut self, socket: &Socket) {
        self.start(socket, Operation::Watch, |_| Some(Request::Watch));
    }

    /// From now on no wait keeps the socket open if we are killed. With io_uring, a [`receive`](Self::receive)
    /// that finds nothing becomes a [`watch`](Self::watch).
    ///
    /// io_uring holds an operation's socket until the kernel has torn the ring down, which is some 10 ms
    /// after the process has gone. An epoll instance holds nothing, so we wait on one of those.
    pub(crate) fn loosen(&mut self, socket: &Socket) -> io::Result<()> {
        if !self.is_epoll() {
            let (slot, epoll) = (self.slot(socket), kernel_epoll::create(CreateFlags::CLOEXEC)?);
            kernel_epoll::add(&epoll, &slot.fd, EventData::new_u64(0), EventFlags::IN)?;
            slot.stand_in = Some(epoll);
        }
        Ok(())
    }

    /// Spares the kernel a look-up in each send and receive. The opposite of [`loosen`](Self::loosen): the
    /// socket stays open until the kernel has torn the ring down.
    pub(crate) fn register(&mut self, socket: &Socket) {
        if let (slot, Backend::Uring(uring)) = self.slot_and_backend(socket) {
            assert!(slot.stand_in.is_none(), "a watch would bypass the stand-in");
            uring.register(socket.0, Some(slot.fd.as_raw_fd()));
        }
    }

    /// Asks for more in the inbox, unless it is full.
    pub fn receive(&mut self, socket: &Socket) {
        self.receive_up_to(socket, usize::MAX);
    }

    pub(crate) fn receive_up_to(&mut self, socket: &Socket, most: usize) {
        self.start(socket, Operation::Receive, |slot| {
            slot.inbox.make_room();
            let (room, len) = slot.inbox.room_for_kernel();
            let len = len.min(most.try_into().unwrap_or(u32::MAX));
            let request =
                if slot.stand_in.is_some() { Request::TryReceive } else { Request::Receive };
            (len > 0).then_some(request(room, len))
        });
    }

    /// What has arrived and is not yet consumed.
    pub fn inbox(&mut self, socket: &Socket) -> &mut [u8] {
        self.slot(socket).inbox.filled()
    }

    pub fn consume(&mut self, socket: &Socket, len: usize) {
        self.slot(socket).inbox.drain(len);
    }

    /// Room for bytes to send. There is more after [`Done::Sent`].
    pub fn outbox(&mut self, socket: &Socket) -> &mut [u8] {
        self.slot(socket).outbox.room()
    }

    /// Makes the first `len` bytes of the [`outbox`](Self::outbox) the next to go.
    pub fn stage(&mut self, socket: &Socket, len: usize) {
        self.slot(socket).outbox.fill(len);
    }

    /// Sends all that is staged.
    pub fn flush(&mut self, socket: &Socket) {
        self.start(socket, Operation::Send, |slot| {
            let (bytes, len) = slot.outbox.filled_for_kernel();
            (len > 0).then_some(Request::Send(bytes, len))
        });
    }

    /// Sends as much of `bytes` as there is room for, and says how much.
    pub fn write(&mut self, socket: &Socket, bytes: &[u8]) -> usize {
        let room = self.outbox(socket);
        let len = room.len().min(bytes.len());
        room[..len].copy_from_slice(&bytes[..len]);
        self.stage(socket, len);
        self.flush(socket);
        len
    }

    /// Whether the kernel has all that was sent.
    pub fn is_flushed(&mut self, socket: &Socket) -> bool {
        self.slot(socket).outbox.is_empty()
    }

    /// Whether any socket has yet to send all that was [flushed](Self::flush).
    pub(crate) fn is_sending(&self) -> bool {
        self.sends_in_flight > 0
    }

    #[inline]
    fn start(
        &mut self,
        socket: &Socket,
        operation: Operation,
        prepare: impl FnOnce(&mut Slot<Tag>) -> Option<Request>,
    ) {
        let (slot, backend) = self.slot_and_backend(socket);
        if !slot.is_doing(operation)
            && let Some(request) = prepare(slot)
        {
            slot.in_flight |= operation.bit();
            let stand_in = slot.stand_in.as_ref().filter(|_| operation == Operation::Watch);
            let fd = stand_in.unwrap_or(&slot.fd).as_raw_fd();
            // SAFETY: a request refers to its slot's descriptor and heap memory, which stay put
            // until the slot is closed and `next` has seen every completion. `Buffer` keeps our
            // slices off the kernel's bytes.
            unsafe {
                match backend {
                    Backend::Uring(uring) => uring.submit(socket.0, fd, request),
                    Backend::Epoll(epoll) => epoll.submit(socket.0, fd, request),
                }
            }
            self.sends_in_flight += usize::from(operation == Operation::Send);
        }
    }

    /// Submits, and waits up to `patience` for a completion.
    pub fn enter(&mut self, patience: Duration) {
        match &mut self.backend {
            Backend::Uring(uring) => uring.enter(patience),
            Backend::Epoll(epoll) => epoll.enter(patience),
        }
    }

    /// As [`enter`](Self::enter) with no patience, but it makes no system call just to receive or watch.
    /// Says whether those have gone to the kernel.
    pub(crate) fn enter_lazily(&mut self) -> bool {
        if let Backend::Uring(uring) = &mut self.backend
            && uring.is_idle()
        {
            return false;
        }
        self.enter(Duration::ZERO);
        true
    }

    /// The most that [`next`](Self::next) has now. Acting on them can bring more.
    pub fn completed(&mut self) -> usize {
        match &mut self.backend {
            Backend::Uring(uring) => uring.completed(),
            Backend::Epoll(epoll) => epoll.completed(),
        }
    }

    /// The next completion.
    pub(crate) fn next(&mut self) -> Option<(Tag, Done)> {
        loop {
            let Completion { slot, operation, result } = match &mut self.backend {
                Backend::Uring(uring) => uring.next(),
                Backend::Epoll(epoll) => epoll.next(),
            }?;
            self.sends_in_flight -= usize::from(operation == Operation::Send);
            let socket = Socket(slot);
            let slot = self.slot(&socket);
            slot.in_flight &= !operation.bit();
            let Some(tag) = slot.tag else {
                self.free_if_idle(socket.0);
                continue;
            };
            if let Some(done) = self.complete(&socket, operation, result) {
                return Some((tag, done));
            }
        }
    }

    fn complete(
        &mut self,
        socket: &Socket,
        operation: Operation,
        result: Result<usize, Errno>,
    ) -> Option<Done> {
        let slot = self.slot(socket);
        Some(match (operation, result) {
            (Operation::Send, result) => {
                slot.outbox.drain(result.unwrap_or(0));
                if result.is_ok() && !slot.outbox.is_empty() {
                    self.flush(socket);
                    return None;
                }
                slot.outbox.clear();
                if result.is_err() {
                    // Whatever the cause, later bytes must not follow a gap.
                    self.shut_down(socket);
                }
                Done::Sent
            }
            (Operation::Receive, Err(Errno::AGAIN)) if slot.stand_in.is_some() => {
                self.watch(socket);
                return None;
            }
            (_, Err(errno)) => Done::Ended(Some(errno)),
            (Operation::Connect, _) => Done::Connected,
            (Operation::Watch, _) => Done::Readable,
            (_, Ok(0)) => Done::Ended(None),
            (_, Ok(len)) => {
                slot.inbox.fill(len);
                Done::Received
            }
        })
    }
}

impl<Tag: Copy> Drop for Ring<Tag> {
    fn drop(&mut self) {
        for index in 0..self.slots.len() {
            if self.slots[index].is_some() {
                self.close(Socket(index));
            }
        }
        while self.slots.iter().any(Option::is_some) {
            self.enter(Duration::from_millis(100));
            self.next();
        }
    }
}

#[cfg(test)]
mod tests;
