//! The ring's requests, carried out with epoll and calls that never wait.
//!
//! Events are level-triggered. A descriptor stays registered for input between requests, so a steady
//! round costs a send, a wait and a receive. An event that no request wants ends the registration.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::slice;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, Event, EventData, EventFlags};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::{self, RecvFlags, SendFlags, SocketAddrAny};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::request::{Completion, Operation, Request};

/// In one wait. The kernel keeps the rest for the next.
const EVENTS: usize = 256;
/// In place of a slot.
const TIMER: u64 = u64::MAX;
const NO_TIME: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };
const SEND_FLAGS: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

pub(super) struct Epoll {
    epoll: OwnedFd,
    /// epoll's own timeout counts milliseconds, and older seccomp profiles lack the call that does not.
    timer: OwnedFd,
    /// By slot.
    sockets: Vec<Pending>,
    /// The slots with requests that came since the last wait.
    fresh: Vec<usize>,
    events: Vec<Event>,
    completions: VecDeque<Completion>,
}

/// One socket's requests.
#[derive(Clone, Copy, Default)]
struct Pending {
    fd: RawFd,
    /// By operation.
    requests: [Option<Request>; 4],
    registered: EventFlags,
}

impl Pending {
    fn wanted(&self) -> EventFlags {
        self.requests.iter().flatten().map(|request| awaits(request.operation())).collect()
    }
}

fn awaits(operation: Operation) -> EventFlags {
    match operation {
        Operation::Connect | Operation::Send => EventFlags::OUT,
        Operation::Watch | Operation::Receive => EventFlags::IN,
    }
}

impl Epoll {
    pub(super) fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        // One event for each expiry, so it never has to be read.
        epoll::add(&epoll, &timer, EventData::new_u64(TIMER), EventFlags::IN | EventFlags::ET)?;
        Ok(Self {
            epoll,
            timer,
            sockets: Vec::new(),
            fresh: Vec::with_capacity(EVENTS),
            events: Vec::with_capacity(EVENTS),
            completions: VecDeque::with_capacity(4 * EVENTS),
        })
    }

    /// # Safety
    /// `fd` stays open until the slot is cancelled. The request's memory stays valid, and is left
    /// alone, until its completion is taken.
    pub(super) unsafe fn submit(&mut self, slot: usize, fd: RawFd, request: Request) {
        if self.sockets.len() <= slot {
            self.sockets.resize(slot + 1, Pending::default());
        }
        self.sockets[slot].fd = fd;
        self.sockets[slot].requests[request.operation() as usize] = Some(request);
        self.fresh.push(slot);
        if let Request::Connect(address) = request {
            // SAFETY: the caller's promise.
            match begin_connect(self.fd(slot), unsafe { &*address }) {
                Err(Errno::INPROGRESS) => {}
                result => self.complete(slot, Operation::Connect, result.map(|()| 0)),
            }
        }
    }

    /// A send and a receive get one try first. The descriptor may be closed afterwards.
    pub(super) fn cancel(&mut self, slot: usize) {
        if slot < self.sockets.len() {
            self.attempt(slot, Operation::Send);
            self.attempt(slot, Operation::Receive);
            self.fail(slot, Errno::CANCELED);
            // Closing would not do, since a helper may hold a copy of the descriptor.
            self.register(slot, EventFlags::empty());
        }
    }

    pub(super) fn enter(&mut self, patience: Duration) {
        for index in 0..self.fresh.len() {
            let slot = self.fresh[index];
            self.attempt(slot, Operation::Send);
            let socket = &self.sockets[slot];
            self.register(slot, socket.registered | socket.wanted());
        }
        self.fresh.clear();
        self.wait(if self.completions.is_empty() { patience } else { Duration::ZERO });
        while let Some(event) = self.events.pop() {
            if let Ok(slot) = usize::try_from(event.data.u64())
                && slot < self.sockets.len()
            {
                self.serve(slot, event.flags);
            }
        }
    }

    fn wait(&mut self, patience: Duration) {
        if !patience.is_zero() {
            let it_value = patience.try_into().expect("a wait is under 292 billion years");
            let once = Itimerspec { it_interval: NO_TIME, it_value };
            time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)
                .expect("the timer is open");
        }
        let timeout = patience.is_zero().then_some(&NO_TIME);
        if let Err(errno) = epoll::wait(&self.epoll, spare_capacity(&mut self.events), timeout) {
            assert_eq!(errno, Errno::INTR, "epoll_wait");
        }
    }

    fn serve(&mut self, slot: usize, mut ready: EventFlags) {
        let socket = self.sockets[slot];
        if ready.intersects(EventFlags::ERR | EventFlags::HUP) {
            ready = socket.registered;
        }
        for operation in Operation::ALL {
            if ready.contains(awaits(operation)) {
                self.attempt(slot, operation);
            }
        }
        let unwanted = ready - socket.wanted();
        self.register(slot, socket.registered - unwanted);
    }

    /// Completes the request, if there is one and it need not wait. For a connect or a watch, its
    /// event has come.
    fn attempt(&mut self, slot: usize, operation: Operation) {
        let Some(request) = self.sockets[slot].requests[operation as usize] else { return };
        let fd = self.fd(slot);
        let result = match request {
            Request::Connect(_) => net::sockopt::socket_error(fd).flatten().map(|()| 0),
            Request::Watch => Ok(0),
            Request::Send(bytes, len) => {
                // SAFETY: the promise of `submit`'s caller.
                net::send(fd, unsafe { slice::from_raw_parts(bytes, len as usize) }, SEND_FLAGS)
            }
            Request::Receive(room, len) | Request::TryReceive(room, len) => {
                // SAFETY: the promise of `submit`'s caller.
                receive_at_once(fd, unsafe { slice::from_raw_parts_mut(room, len as usize) })
            }
        };
        if result != Err(Errno::AGAIN) {
            self.complete(slot, operation, result);
        }
    }

    fn register(&mut self, slot: usize, flags: EventFlags) {
        let before = self.sockets[slot].registered;
        if flags == before {
            return;
        }
        let (fd, data) = (self.fd(slot), EventData::new_u64(slot as u64));
        let changed = if before.is_empty() {
            epoll::add(&self.epoll, fd, data, flags)
        } else if flags.is_empty() {
            // Otherwise a hang-up would still be reported.
            epoll::delete(&self.epoll, fd)
        } else {
            epoll::modify(&self.epoll, fd, data, flags)
        };
        match changed {
            Ok(()) => self.sockets[slot].registered = flags,
            Err(errno) => self.fail(slot, errno),
        }
    }

    fn fail(&mut self, slot: usize, errno: Errno) {
        for request in self.sockets[slot].requests.into_iter().flatten() {
            self.complete(slot, request.operation(), Err(errno));
        }
    }

    fn complete(&mut self, slot: usize, operation: Operation, result: Result<usize, Errno>) {
        self.sockets[slot].requests[operation as usize] = None;
        self.completions.push_back(Completion { slot, operation, result });
    }

    /// Only for a slot that has a request or a registration.
    fn fd(&self, slot: usize) -> BorrowedFd<'_> {
        // SAFETY: the promise of `submit`'s caller, since `cancel` ends both.
        unsafe { BorrowedFd::borrow_raw(self.sockets[slot].fd) }
    }

    pub(super) fn completed(&self) -> usize {
        self.completions.len()
    }

    pub(super) fn next(&mut self) -> Option<Completion> {
        self.completions.pop_front()
    }
}

/// The socket is left a blocking one, as its other users expect.
fn begin_connect(fd: BorrowedFd<'_>, address: &SocketAddrAny) -> Result<(), Errno> {
    ioctl_fionbio(fd, true)?;
    let begun = net::connect(fd, address);
    ioctl_fionbio(fd, false).and(begun)
}

pub(super) fn send_at_once(fd: BorrowedFd<'_>, pieces: &[IoSlice<'_>]) -> Result<usize, Errno> {
    net::sendmsg(fd, pieces, &mut Default::default(), SEND_FLAGS)
}

pub(super) fn receive_at_once(fd: BorrowedFd<'_>, place: &mut [u8]) -> Result<usize, Errno> {
    net::recv(fd, place, RecvFlags::DONTWAIT).map(|(len, _)| len)
}
