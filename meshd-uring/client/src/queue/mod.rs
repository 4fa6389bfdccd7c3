//! Taking tasks from the work queue.

pub mod segment;
pub mod server;

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use mesh_core::queue::{INLINE, State, Verdict};
use mesh_core::{Instant, MemberId};
use meshd_base::{Error, clock};

use crate::attached::{hang_up, signals};
use crate::control::call::CallError;
use crate::control::{self, Daemon, Uninherited, frame};
use segment::{Catalog, Offer, Segment, Urgency};
use server::{Admission, Greeting, Transfer};

/// How often a worker makes sure that the server lives.
const CHECK_PERIOD: Duration = Duration::from_millis(50);

/// A task that a [`Worker`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Task<'a> {
    /// The number that ends its batch's id.
    pub batch: u32,
    /// Its index in the array, or its position among the lines or the grid's points, from 1.
    pub number: u64,
    /// From 1.
    pub attempt: u32,
    /// That index in decimal, its line, or its point as `NAME=VALUE` words.
    pub input: &'a [u8],
}

/// Takes the tasks of one app, one at a time. A task that it holds when it is dropped, or when its
/// process dies, runs again.
pub struct Worker {
    daemon: Daemon,
    app: String,
    link: Link,
    /// What it holds, and since when.
    held: Option<(Offer, Instant)>,
    input: Vec<u8>,
}

/// To one life of the server.
struct Link {
    socket: Uninherited,
    segment: Segment,
    holder: State,
    member: MemberId,
    catalog: Catalog,
    /// As of that filling, with the best last.
    offers: (Option<u32>, Vec<Offer>),
    has_news: bool,
    check_at: Instant,
}

impl Link {
    fn new(daemon: &Daemon, app: &str) -> Result<Self, Error> {
        let admitted = signals::deferred(|| server::enter(daemon, &Greeting::Work(app.into())));
        let (Admission { ticket, member }, segment, socket) =
            admitted.map_err(|error| match error.downcast::<CallError>() {
                Ok(error) => daemon.library_error(error),
                Err(error) => Error::setup(error),
            })?;
        Ok(Self {
            socket,
            segment,
            holder: State::Reserved { pid: std::process::id(), ticket },
            member: MemberId::new(member)
                .context("the server names no member")
                .map_err(Error::setup)?,
            catalog: Catalog::default(),
            offers: Default::default(),
            has_news: false,
            check_at: Instant::default(),
        })
    }

    fn take(&mut self, app: &str, now: Instant) -> Option<Offer> {
        let (seen, offers) = &mut self.offers;
        let fills = self.segment.fills();
        if seen.replace(fills) != Some(fills) {
            *offers = self.segment.present_for(app, self.member, &mut self.catalog);
        }
        std::iter::from_fn(|| offers.pop())
            .find(|it| self.segment.reserve(it, self.holder, self.member, now))
    }

    /// The transfer's bytes go after it, and the answer's come in their place.
    fn send(
        &mut self,
        transfer: &Transfer,
        bytes: &[u8],
        answer: &mut [u8],
    ) -> std::io::Result<()> {
        signals::deferred(|| {
            for part in [&frame::encode(transfer), bytes] {
                Quiet(&self.socket).write_all(part)?;
            }
            (&*self.socket).read_exact(answer)
        })
    }
}

/// A host in C may not have turned SIGPIPE off.
struct Quiet<'a>(&'a UnixStream);

impl Write for Quiet<'_> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        Ok(rustix::net::send(self.0, bytes, rustix::net::SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if self.socket.check().is_ok() {
            hang_up(&self.socket);
        }
    }
}

impl Worker {
    /// For the tasks that are submitted with `--app APP` and no command to the daemon in `dir`.
    pub fn open(dir: impl AsRef<Path>, app: &str) -> Result<Self, Error> {
        server::check_app_name(app).map_err(Error::setup)?;
        let daemon = Daemon { dir: dir.as_ref().into() };
        Ok(Self {
            link: Link::new(&daemon, app)?,
            daemon,
            app: app.into(),
            held: None,
            input: vec![],
        })
    }

    /// Waits for a task, the highest priority first. It is [`Error::NoDaemon`] while the daemon is
    /// down, and may be called again.
    pub fn reserve(&mut self, timeout: Option<Duration>) -> Result<Task<'_>, Error> {
        self.link.socket.check()?;
        if self.held.is_some() {
            return Err(Error::Misuse("the worker holds a task; complete that first"));
        }
        let (mut now, mut began) = (clock::now(), None);
        let offer = loop {
            if now >= self.link.check_at {
                if control::has_hung_up(&self.link.socket) {
                    self.link = Link::new(&self.daemon, &self.app)?;
                }
                self.link.check_at = now + CHECK_PERIOD;
            }
            if let Some(offer) = self.link.take(&self.app, now) {
                self.input.resize(offer.work.input_len as usize, 0);
                if self.input.len() <= INLINE {
                    self.link.segment.read_bytes(offer.slot, &mut self.input);
                } else if self
                    .link
                    .send(&Transfer::Input(offer.slot), &[], &mut self.input)
                    .is_err()
                {
                    self.link = Link::new(&self.daemon, &self.app)?;
                    continue;
                }
                break offer;
            }
            if std::mem::take(&mut self.link.has_news) {
                self.link.segment.ring(Urgency::Idle);
            }
            let left =
                timeout.map(|timeout| timeout.saturating_sub(now - *began.get_or_insert(now)));
            if left == Some(Duration::ZERO) {
                return Err(Error::TimedOut);
            }
            let seen = self.link.offers.0.unwrap_or_default();
            self.link.segment.await_fill(seen, left.unwrap_or(CHECK_PERIOD).min(CHECK_PERIOD));
            now = clock::now();
        };
        self.held = Some((offer, now));
        let work = offer.work;
        Ok(Task {
            batch: work.batch,
            number: work.number,
            attempt: work.attempt,
            input: &self.input,
        })
    }

    /// Gives the result of the task that it holds, with 0 for success. That goes to disk a moment
    /// later, with others. If the server dies before, the task runs again.
    pub fn complete(&mut self, exit_code: u8, output: &[u8]) -> Result<(), Error> {
        self.link.socket.check()?;
        let (offer, began) =
            self.held.take().ok_or(Error::Misuse("the worker holds no task; reserve one first"))?;
        let (slot, duration) = (offer.slot, clock::now() - began);
        let is_inline = output.len() <= INLINE;
        if is_inline
            || self
                .link
                .send(&Transfer::Output { slot, len: output.len() }, output, &mut [0])
                .is_ok()
        {
            let inline = if is_inline { output } else { &[] };
            self.link.segment.finish(slot, Verdict::Exited, exit_code, duration, inline);
            self.link.has_news = true;
        }
        Ok(())
    }
}
