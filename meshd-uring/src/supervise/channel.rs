//! Messages between a coordinator and its agent on a member. Neither end ever waits for the other.
//!
//! Each frame is a pair, and one with no JSON is a beat. The agent sends its clock in each beat, and the
//! coordinator returns it. The agent counts its grace from the latest that came back, so it always gives
//! up before it is given up.
//!
//! Under a [`Mandate`], a clock is returned only while the lease holds. An empty beat then dismisses the
//! agent, since a channel that merely ends leaves it waiting for a successor.

use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use meshd_client::control::frame;
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::adoption::{Door, Visit};
use super::lease::{LEASE, Mandate};

/// The least room for a read. It doubles while reads fill it, up to a socket's worth.
const READ: std::ops::Range<usize> = 4 << 10..256 << 10;

/// Why a channel is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Gone {
    #[error("the connection to it has ended, and it did not say why")]
    Closed,
    #[error("it was silent for {}, the --grace", humantime::format_duration(*.0))]
    Silent(Duration),
    #[error("it heard nothing from its coordinator for {}, the --grace", humantime::format_duration(*.0))]
    CutOff(Duration),
    #[error("it runs another release of mesh")]
    Garbled,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum End {
    Coordinator,
    Agent,
}

pub(crate) struct Channel {
    socket: UnixStream,
    end: End,
    inbox: Vec<u8>,
    taken: usize,
    outbox: Vec<u8>,
    sent: usize,
    is_closed: bool,
    grace: Duration,
    born: Instant,
    /// `None` while the other end is excused.
    heard_at: Option<Instant>,
    beat_at: Instant,
    /// A coordinator's, if its agent can be adopted.
    mandate: Option<Mandate>,
    /// That agent's.
    door: Option<Door>,
    /// It has work that a successor would want.
    pub is_worth_adopting: bool,
    is_dismissed: bool,
    was_adopted: bool,
}

impl Channel {
    pub(crate) fn new(socket: UnixStream, end: End, grace: Duration) -> Self {
        let now = Instant::now();
        Self {
            socket,
            end,
            inbox: Vec::new(),
            taken: 0,
            outbox: Vec::new(),
            sent: 0,
            is_closed: false,
            grace,
            born: now,
            heard_at: Some(now),
            beat_at: now + period(grace),
            mandate: None,
            door: None,
            is_worth_adopting: false,
            is_dismissed: false,
            was_adopted: false,
        }
    }

    /// An agent of the first release takes the dismissal for a garbled message, and so ends too.
    pub(super) fn set_mandate(&mut self, mandate: &Mandate) {
        self.mandate = Some(mandate.clone());
    }

    /// The last coordinator may go on returning the agent's clock until its lease ends.
    pub(super) fn allow_for_lease(&mut self) {
        self.hear(Instant::now() + LEASE);
    }

    pub(super) fn set_door(&mut self, door: Door) {
        self.door = Some(door);
    }

    /// What to wait for beside the [`interest`](Self::interest), and then call [`admit`](Self::admit).
    pub(crate) fn door(&self) -> Option<PollFd<'_>> {
        self.door.as_ref().map(readable)
    }

    pub(crate) fn admit(&mut self) {
        match self.door.as_mut().and_then(Door::admit) {
            Some(Visit::Adoption(socket)) => {
                // Our other process has a copy.
                let _ = std::mem::replace(&mut self.socket, socket).shutdown(Shutdown::Both);
                (self.inbox, self.taken, self.outbox, self.sent) = Default::default();
                (self.is_closed, self.was_adopted, self.beat_at) = (false, true, Instant::now());
            }
            Some(Visit::Dismissal) => self.is_dismissed = true,
            None => {}
        }
    }

    /// Whether it has a new coordinator since the last call. That one knows nothing of what was sent.
    pub(crate) fn take_adoption(&mut self) -> bool {
        std::mem::take(&mut self.was_adopted)
    }

    pub(crate) fn send(&mut self, message: &impl Serialize) {
        self.send_with(message, &[]);
    }

    /// It leaves at the next [`flush`](Self::flush). The protocol must bound what piles up.
    pub(crate) fn send_with(&mut self, message: &impl Serialize, bytes: &[u8]) {
        frame::put_pair(&mut self.outbox, &frame::to_json(message), bytes);
    }

    pub(crate) fn unsent(&self) -> usize {
        self.outbox.len() - self.sent
    }

    /// Sends what the socket takes. If the other end has gone, a receive will say so.
    pub(crate) fn flush(&mut self) {
        while self.unsent() > 0 {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            match net::send(&self.socket, &self.outbox[self.sent..], flags) {
                Ok(len) => self.sent += len,
                Err(Errno::AGAIN | Errno::INTR) => break,
                Err(_) => self.sent = self.outbox.len(),
            }
        }
        if self.sent >= self.unsent() {
            self.outbox.drain(..std::mem::take(&mut self.sent));
        }
    }

    /// What to wait for after a flush.
    pub(crate) fn interest(&self) -> PollFd<'_> {
        if let Some(door) = self.door().filter(|_| self.is_closed) {
            return door;
        }
        let writing = if self.unsent() > 0 { PollFlags::OUT } else { PollFlags::empty() };
        PollFd::new(&self.socket, PollFlags::IN | writing)
    }

    /// Reads a bounded amount, for [`next`](Self::next).
    pub(crate) fn receive(&mut self) {
        let was_full = self.inbox.len() == self.inbox.capacity();
        let room = if was_full { 2 * self.inbox.len() } else { 0 };
        self.inbox.drain(..std::mem::take(&mut self.taken));
        self.inbox.reserve(room.clamp(READ.start, READ.end));
        match net::recv(&self.socket, spare_capacity(&mut self.inbox), RecvFlags::DONTWAIT) {
            Ok((1.., _)) if self.end == End::Coordinator => self.hear(Instant::now()),
            Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR) => {}
            _ => self.is_closed = true,
        }
    }

    /// The next message with its bytes. It also keeps the beat, so call it until it gives `None`.
    pub(crate) fn next<T: DeserializeOwned>(&mut self) -> Result<Option<(T, Vec<u8>)>, Gone> {
        loop {
            let mut rest = &self.inbox[self.taken..];
            let Some((json, bytes)) = frame::take_pair(&mut rest) else { break };
            self.taken = self.inbox.len() - rest.len();
            if !json.is_empty() {
                let message = serde_json::from_slice(json).map_err(|_| Gone::Garbled)?;
                return Ok(Some((message, bytes.into())));
            }
            if bytes.is_empty() {
                self.is_dismissed = true;
                break;
            }
            let clock: [u8; 8] = bytes.try_into().map_err(|_| Gone::Garbled)?;
            match self.end {
                End::Coordinator if self.mandate.as_ref().is_some_and(|it| !it.holds()) => {}
                End::Coordinator => frame::put_pair(&mut self.outbox, &[], &clock),
                End::Agent => {
                    self.hear(self.born + Duration::from_nanos(u64::from_le_bytes(clock)))
                }
            }
        }
        let now = Instant::now();
        if self.is_dismissed || self.is_closed && !(self.door.is_some() && self.is_worth_adopting) {
            return Err(Gone::Closed);
        } else if self.deadline().is_some_and(|deadline| now >= deadline) {
            return Err(if self.end == End::Agent { Gone::CutOff } else { Gone::Silent }(
                self.grace,
            ));
        } else if self.next_beat().is_some_and(|at| now >= at) {
            self.beat_at = now + period(self.grace);
            frame::put_pair(
                &mut self.outbox,
                &[],
                &(now - self.born).as_nanos().to_le_bytes()[..8],
            );
        }
        Ok(None)
    }

    fn hear(&mut self, at: Instant) {
        self.heard_at = self.heard_at.map(|before| before.max(at));
    }

    fn deadline(&self) -> Option<Instant> {
        let periods = if self.end == End::Agent { 1 } else { 3 };
        Some(self.heard_at? + self.grace + periods * period(self.grace))
    }

    /// By then the agent has ended its processes, whatever has become of the channel.
    pub(crate) fn given_up_at(&self) -> Instant {
        self.deadline().unwrap_or_else(|| Instant::now() + self.grace)
    }

    /// When an agent that has not noticed its deadline must be gone all the same.
    pub(crate) fn last_moment(&self) -> Option<Instant> {
        Some(self.deadline()? + period(self.grace) / 2)
    }

    fn next_beat(&self) -> Option<Instant> {
        self.heard_at.filter(|_| self.end == End::Agent).map(|_| self.beat_at)
    }

    /// When [`next`](Self::next) is needed even if nothing comes.
    pub(crate) fn due_at(&self) -> Option<Instant> {
        self.deadline().into_iter().chain(self.next_beat()).min()
    }

    /// Whether an agent has missed some beats.
    pub(crate) fn is_quiet(&self) -> bool {
        self.heard_at.is_some_and(|at| at.elapsed() > 3 * period(self.grace))
    }

    /// Silence does not count while a job is suspended, and then counts afresh.
    pub(crate) fn excuse(&mut self, is_excused: bool) {
        self.heard_at = (!is_excused).then(Instant::now);
    }

    #[cfg(test)]
    pub(crate) fn await_next<T: DeserializeOwned>(&mut self) -> anyhow::Result<(T, Vec<u8>)> {
        loop {
            if let Some(message) = self.next()? {
                return Ok(message);
            }
            self.flush();
            wait(&mut [self.interest()], self.due_at())?;
            self.receive();
        }
    }

    /// An agent's last message, behind all the others, unless the coordinator is gone first.
    pub(crate) fn conclude(&mut self, message: &impl Serialize, bytes: &[u8]) {
        (self.door, self.is_worth_adopting) = (None, false);
        if self.is_closed {
            return;
        }
        self.send_with(message, bytes);
        self.flush();
        while self.unsent() > 0 && wait(&mut [self.interest()], self.due_at()).is_ok() {
            self.receive();
            if self.skip_all().is_err() {
                return;
            }
            self.flush();
        }
    }

    /// For a process that has left the channel to its child, who may end in the middle of a frame.
    pub(crate) fn disown(&mut self) {
        self.is_closed = true;
    }

    fn skip_all(&mut self) -> Result<(), Gone> {
        while self.next::<serde::de::IgnoredAny>()?.is_some() {}
        Ok(())
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if self.mandate.is_some() {
            frame::put_pair(&mut self.outbox, &[], &[]);
            self.flush();
        }
    }
}

fn period(grace: Duration) -> Duration {
    (grace / 20).min(Duration::from_secs(1))
}

pub(crate) fn readable(file: &impl AsFd) -> PollFd<'_> {
    PollFd::new(file, PollFlags::IN)
}

pub(crate) fn is_readable(file: &impl AsFd) -> bool {
    poll(&mut [readable(file)], Some(&Timespec::default())) == Ok(1)
}

pub(crate) fn is_writable(file: &impl AsFd) -> bool {
    poll(&mut [PollFd::new(file, PollFlags::OUT)], Some(&Timespec::default())) == Ok(1)
}

/// Until any of `files` is ready, or `until`.
pub(crate) fn wait(files: &mut [PollFd<'_>], until: Option<Instant>) -> io::Result<()> {
    let left = until.map(|until| until.saturating_duration_since(Instant::now()));
    match poll(files, left.and_then(|left| Timespec::try_from(left).ok()).as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair(grace: Duration) -> [Channel; 2] {
        let (first, second) = UnixStream::pair().unwrap();
        [Channel::new(first, End::Coordinator, grace), Channel::new(second, End::Agent, grace)]
    }

    #[test]
    fn a_message_larger_than_the_socket_arrives_whole_and_then_the_end() {
        let [mut coordinator, mut agent] = pair(Duration::from_secs(600));
        let bytes: Vec<u8> = (0..=250).cycle().take(3 << 20).collect();
        agent.send_with(&"large", &bytes);
        let agent = std::thread::spawn(move || agent.conclude(&"last", &[]));
        assert_eq!(coordinator.await_next().unwrap(), ("large".to_owned(), bytes));
        assert_eq!(coordinator.await_next().unwrap(), ("last".to_owned(), vec![]));
        agent.join().unwrap();
        let gone = coordinator.await_next::<String>().unwrap_err();
        assert_eq!(gone.downcast_ref(), Some(&Gone::Closed));
    }

    #[test]
    fn an_agent_gives_up_first_even_if_only_its_own_beats_are_lost() {
        let grace = Duration::from_secs(600);
        let [mut coordinator, mut agent] = pair(grace);
        agent.beat_at = agent.born;
        assert_eq!(agent.next::<()>(), Ok(None));
        agent.flush();
        coordinator.receive();
        assert_eq!(coordinator.next::<()>(), Ok(None));
        coordinator.send(&());
        coordinator.flush();
        let _ = agent.await_next::<()>();
        assert!(agent.last_moment() < coordinator.deadline());
        agent.heard_at = agent.heard_at.map(|at| at - grace - period(grace));
        let gone = agent.await_next::<()>().unwrap_err();
        assert_eq!(gone.downcast_ref(), Some(&Gone::CutOff(grace)));
    }
}
