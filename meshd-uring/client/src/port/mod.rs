//! Ports: rings in shared memory that carry records between two processes on one machine.

mod ring;
mod shape;

use std::path::Path;
use std::time::Duration;

use meshd_base::spinner::Spinner;
use meshd_base::{Error, clock};
use serde::{Deserialize, Serialize};

use crate::attached::{hang_up, signals};
use crate::control::Uninherited;
use crate::control::call::{CallError, Cause};
use crate::control::protocol::{OpenPort, PortRefusal};
use crate::control::{self, Daemon};
pub use ring::Ring;
pub use shape::Shape;
pub use shape::{Spec, check_name};

/// How long a wait watches before it naps.
const SPIN: Duration = Duration::from_micros(100);
/// A nap is this part of the wait so far, and at most the longest.
const NAP_DIVISOR: u32 = 16;
const LONGEST_NAP: Duration = Duration::from_millis(1);
const OVERRUNS_PER_CHECK: u64 = 256;

/// Which end of a port a process has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum End {
    /// It writes.
    Writer,
    /// It reads the records that are stable.
    Reader,
    /// It reads each record at once. A program's is stable only a round later, and may never be.
    ProvisionalReader,
}

/// What a record carries beside its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// How many were offered to the port before it. A gap counts the records that were lost there.
    pub sequence: u64,
    /// The round that its writer gave it.
    pub round: u64,
}

/// What has become of a port's records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counts {
    /// All that the writer had.
    pub offered: u64,
    /// Those that found the port full, and were dropped.
    pub overruns: u64,
    /// Those of a program that was evicted or stopped before they were stable.
    pub voided: u64,
    /// Those that are in the port.
    pub unread: u64,
}

impl Counts {
    #[doc(hidden)]
    pub fn losses(&self, port: &str) -> String {
        let Self { offered, overruns, voided, .. } = self;
        let void =
            if *voided > 0 { format!(", and {voided} never became stable") } else { String::new() };
        format!("of {offered} records, {overruns} found port {port} full and were dropped{void}")
    }
}

/// One end of a port. It is free for another once this is dropped, or its process dies.
pub struct Port {
    socket: Uninherited,
    ring: Ring,
    end: End,
    spinner: Spinner,
}

impl Port {
    /// Whether it is closed because its program has failed.
    #[doc(hidden)]
    pub fn has_failed(&self) -> bool {
        self.ring.has_failed()
    }

    /// Makes a port through the daemon in `dir`, and takes one end. Dropping that closes the port.
    pub fn create(
        dir: impl AsRef<Path>,
        name: &str,
        end: End,
        shape: Shape,
    ) -> Result<Self, Error> {
        Self::reach(dir.as_ref(), name, end, Some(shape))?.map_err(Error::Setup)
    }

    /// Takes the other end of a port that a program or a process has made.
    pub fn open(dir: impl AsRef<Path>, name: &str, end: End) -> Result<Self, Error> {
        Self::reach(dir.as_ref(), name, end, None)?.map_err(Error::Setup)
    }

    /// For `mesh port`, which waits for a port that has yet to be made.
    #[doc(hidden)]
    pub fn open_if_made(dir: &Path, name: &str, end: End) -> Result<Option<Self>, Error> {
        Ok(Self::reach(dir, name, end, None)?.ok())
    }

    /// The inner error says that there is no such port.
    fn reach(
        dir: &Path,
        name: &str,
        end: End,
        shape: Option<Shape>,
    ) -> Result<Result<Self, String>, Error> {
        check_name(name).map_err(Error::setup)?;
        let daemon = Daemon { dir: dir.into() };
        let request = OpenPort { name: name.into(), writes: end == End::Writer, shape };
        let (file, socket) = match signals::deferred(|| daemon.hold_file(&request)) {
            Err(CallError { cause: Cause::Refused(Some(PortRefusal::NoSuchPort)), text }) => {
                return Ok(Err(text));
            }
            held => held.map_err(|error| daemon.library_error(error))?,
        };
        Ok(Ok(Self {
            ring: Ring::map(&file).map_err(Error::setup)?,
            socket,
            end,
            spinner: Spinner::default(),
        }))
    }

    /// The length of its records, and how many it holds.
    pub fn shape(&self) -> Shape {
        self.ring.shape()
    }

    /// As they stand now.
    pub fn counts(&self) -> Counts {
        self.ring.counts()
    }

    /// Adds a record. If the port is full, it counts an overrun instead and returns false.
    pub fn write(&mut self, round: u64, record: &[u8]) -> Result<bool, Error> {
        self.check(true, record.len())?;
        if self.ring.is_closed() {
            return Err(Error::Closed);
        }
        let is_kept = self.ring.write(round, record);
        // A writer that never waits learns of the daemon's death here.
        if !is_kept && self.counts().overruns % OVERRUNS_PER_CHECK == 1 {
            self.check_daemon()?;
        }
        Ok(is_kept)
    }

    /// Takes the oldest record, if there is one.
    pub fn read(&mut self, into: &mut [u8]) -> Result<Option<Record>, Error> {
        self.check(false, into.len())?;
        Ok(self.ring.read(self.end == End::ProvisionalReader, into))
    }

    /// Waits for a record or, at the writer's end, for room. It polls: without pause at first, and
    /// then ever less often, down to once a millisecond.
    ///
    /// It is [`Error::Closed`] once the port's maker is done and no record is left.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<(), Error> {
        self.socket.check()?;
        let mut began = None;
        loop {
            // Asked first, so that no record can come between the two answers.
            let is_closed = self.ring.is_closed();
            let is_ready = match self.end {
                End::Writer => !is_closed && self.ring.has_room(),
                reader => self.ring.peek(reader == End::ProvisionalReader).is_some(),
            };
            if is_ready || is_closed {
                return is_ready.then_some(()).ok_or(Error::Closed);
            }
            let now = clock::now();
            let waited = now - *began.get_or_insert(now);
            let is_over = timeout.is_some_and(|timeout| waited >= timeout);
            if waited < SPIN && !is_over {
                self.spinner.pause(now);
                continue;
            }
            self.check_daemon()?;
            if is_over {
                return Err(Error::TimedOut);
            }
            std::thread::sleep(LONGEST_NAP.min(waited / NAP_DIVISOR));
        }
    }

    #[doc(hidden)]
    pub fn check_daemon(&self) -> Result<(), Error> {
        let stopped = || {
            Error::NoDaemon("the daemon has stopped; start it again, and open the port anew".into())
        };
        if control::has_hung_up(&self.socket) { Err(stopped()) } else { Ok(()) }
    }

    fn check(&self, writes: bool, len: usize) -> Result<(), Error> {
        self.socket.check()?;
        if writes != (self.end == End::Writer) {
            Err(Error::Misuse("that call is for the port's other end"))
        } else if len != self.shape().record_len {
            Err(Error::Misuse("the buffer is not as long as the port's records; use their length"))
        } else {
            Ok(())
        }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        if self.socket.check().is_ok() {
            hang_up(&self.socket);
        }
    }
}
