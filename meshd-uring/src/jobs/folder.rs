//! What a job leaves on the member that it was launched from.
//!
//! A folder holds the record as it was at the start or the end, a socket on which a living coordinator
//! gives the current one, another on which it takes signals for the job, and a detached job's output.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use mesh_core::job::JobId;
use meshd_base::run_dir;
use meshd_client::control::{Daemon, Stock};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::record::{LOST, Record, SUSPENDED, Summary};
use crate::exec::Stream;
use crate::supervise::channel::{self, readable};

/// In the daemon's directory, and in its state directory.
const ATTACHED: &str = "recent-jobs";
const DETACHED: &str = "jobs";
/// In the daemon's directory, for the coordinators of the record's jobs.
const LED: &str = "led-jobs";
const RECORD: &str = "record.json";
const SOCKET: &str = "door";
const SIGNALS: &str = "signals";
const DRAFT: &str = "draft";
/// For what a record gains by the end, beyond doubling.
const SPARE_ROOM: usize = 16 << 10;
/// Records of ended jobs that were not detached. They are in memory.
const KEPT: usize = 50;
/// A coordinator answers at once, unless it is suspended.
const TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Folder(PathBuf);

/// A living coordinator's.
pub(super) struct Sockets {
    pub visitors: UnixListener,
    /// Each datagram is a signal's number.
    pub signals: UnixDatagram,
}

impl Folder {
    /// A detached job's is made now, and any other once its coordinator [listens](Self::listen).
    pub(crate) fn new(daemon: &Daemon, job: JobId, is_detached: bool) -> Result<Self> {
        let place = match is_detached {
            true => Path::new(&daemon.stock()?.state_dir).join(DETACHED),
            false => daemon.dir.join(ATTACHED),
        };
        let age = SystemTime::UNIX_EPOCH.elapsed()?.as_micros();
        let folder = Self(std::path::absolute(place.join(format!("{age:020}-{job}")))?);
        if is_detached {
            run_dir::make_private(&folder.0)?;
        }
        Ok(folder)
    }

    pub(super) fn led(daemon: &Daemon, job: &str) -> Self {
        Self(daemon.dir.join(LED).join(job))
    }

    pub(super) fn create_led(daemon: &Daemon, job: JobId) -> Result<Self> {
        let folder = Self::led(daemon, &job.to_string());
        folder.remove();
        run_dir::make_private(&folder.0)?;
        Ok(folder)
    }

    pub(super) fn exists(&self) -> bool {
        self.0.exists()
    }

    /// The record as its coordinator has it now.
    pub(super) fn ask(&self) -> Option<Record> {
        let (mut visit, mut json) = (self.connect().ok()?, Vec::new());
        visit.set_read_timeout(Some(TIMEOUT)).and_then(|()| visit.read_to_end(&mut json)).ok()?;
        serde_json::from_slice(&json).ok()
    }

    pub(super) fn remove(&self) {
        let _ = fs::remove_dir_all(&self.0);
    }

    pub(super) fn is_attached(&self) -> bool {
        self.0.parent().is_some_and(|place| place.ends_with(ATTACHED))
    }

    /// Removes the oldest of its kind.
    pub(super) fn prune(&self) {
        let place = self.0.parent().filter(|_| self.is_attached());
        let old = place.into_iter().flat_map(Self::all_in).rev().skip(KEPT);
        old.filter(|old| old.connect().is_err()).for_each(|old| _ = fs::remove_dir_all(old.0));
    }

    /// Those in a daemon's directory.
    pub(crate) fn remove_all_in(dir: &Path) {
        for place in [ATTACHED, LED] {
            let _ = fs::remove_dir_all(dir.join(place));
        }
    }

    /// The oldest first.
    fn all_in(place: &Path) -> Vec<Self> {
        let mut paths: Vec<_> =
            fs::read_dir(place).into_iter().flatten().flatten().map(|it| it.path()).collect();
        paths.sort();
        paths.into_iter().map(Self).collect()
    }

    pub(super) fn is_of(&self, job: &str) -> bool {
        self.0.as_os_str().as_encoded_bytes().ends_with(job.as_bytes())
    }

    pub(crate) fn log(&self, stream: Stream) -> PathBuf {
        self.0.join(if stream == Stream::Out { "stdout" } else { "stderr" })
    }

    pub(super) fn listen(&self) -> Result<Sockets> {
        run_dir::make_private(&self.0)?;
        let listen = || -> io::Result<_> {
            let folder = File::open(&self.0)?;
            // It is still there if only the other has been removed.
            let _ = fs::remove_file(self.0.join(SIGNALS));
            let signals = UnixDatagram::bind(run_dir::short_path(&folder, SIGNALS))?;
            let visitors = UnixListener::bind(run_dir::short_path(&folder, SOCKET))?;
            signals.set_nonblocking(true)?;
            visitors.set_nonblocking(true)?;
            Ok(Sockets { visitors, signals })
        };
        listen().with_context(|| format!("cannot make a socket in {:?}", self.0))
    }

    pub(super) fn connect(&self) -> io::Result<UnixStream> {
        UnixStream::connect(run_dir::short_path(&File::open(&self.0)?, SOCKET))
    }

    pub(super) fn write(&self, record: &Record) -> Result<()> {
        let (json, draft) = (serde_json::to_vec(record)?, self.0.join(DRAFT));
        let write = || {
            // Not truncated first, since its room may be all that is left.
            let file = File::options().write(true).create(true).truncate(false).open(&draft)?;
            file.write_all_at(&json, 0)?;
            file.set_len(json.len() as u64)?;
            fs::rename(&draft, self.0.join(RECORD))
        };
        write().with_context(|| format!("make room for the job's record in {:?}", self.0))
    }

    /// For the last record, in case the disk fills before the job ends.
    pub(super) fn reserve_room(&self, record: &Record) {
        let len = serde_json::to_vec(record).map_or(0, |json| json.len());
        let _ = fs::write(self.0.join(DRAFT), vec![b' '; 2 * len + SPARE_ROOM]);
    }

    /// Whether someone has removed it, and it may be made again. The daemon's own directory comes first.
    pub(super) fn needs_restoring(&self) -> bool {
        let is_ready =
            self.0.ancestors().nth(2).is_some_and(|top| top.exists() || !self.is_in_memory());
        !self.0.join(SOCKET).exists() && is_ready
    }

    fn is_in_memory(&self) -> bool {
        self.0.parent().is_some_and(|place| place.ends_with(ATTACHED) || place.ends_with(LED))
    }

    /// A detached job's standard output and error.
    pub(crate) fn open_logs(&self) -> Result<[File; 2]> {
        let open = |stream| {
            let log = File::options().append(true).create(true).open(self.log(stream));
            log.with_context(|| format!("cannot make {:?}", self.log(stream)))
        };
        Ok([open(Stream::Out)?, open(Stream::Err)?])
    }

    pub(crate) fn read(&self) -> Result<Record> {
        let stored = || {
            Ok::<Record, anyhow::Error>(serde_json::from_slice(&fs::read(self.0.join(RECORD))?)?)
        };
        let is_suspended = stored().is_ok_and(|it| it.summary.state == SUSPENDED);
        if let Some(record) = (!is_suspended).then(|| self.ask()).flatten() {
            return Ok(record);
        }
        // Before it is read, since a coordinator writes its last record and then ends.
        let is_alive = self.connect().is_ok();
        let mut record = stored()?;
        let summary = &mut record.summary;
        if summary.ended.is_none() && is_alive {
            summary.state = SUSPENDED.into();
        } else if summary.ended.is_none() {
            let cause = match summary.detached {
                true => "its coordinator was killed, or its member's machine restarted",
                false => "its `mesh run` was killed",
            };
            (summary.state, summary.cause) = (LOST.into(), Some(cause.into()));
        }
        Ok(record)
    }

    /// Has the coordinator act as on that signal, even one that it could not catch.
    pub(super) fn signal(&self, number: u8) -> Result<()> {
        let (socket, folder) = (UnixDatagram::unbound()?, File::open(&self.0)?);
        socket.set_write_timeout(Some(TIMEOUT))?;
        match socket.send_to(&[number], run_dir::short_path(&folder, SIGNALS)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                bail!(
                    "the first release's `mesh` started the job, and takes no --signal; leave that out"
                )
            }
            // It has just ended.
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Ok(()),
            sent => sent.map(drop).context("the job takes no signal; see `mesh jobs`"),
        }
    }

    /// With the signal of that number, or else SIGTERM. It returns once the coordinator has ended.
    pub(super) fn kill(&self, number: Option<u8>) -> Result<()> {
        let Ok(visit) = self.connect() else { return Ok(()) };
        let coordinator = rustix::net::sockopt::socket_peercred(&visit)?.pid;
        let coordinator = match pidfd_open(coordinator, PidfdFlags::empty()) {
            Err(Errno::SRCH) => return Ok(()),
            opened => opened.context("cannot reach the job's process; see `mesh doctor` there")?,
        };
        match number {
            Some(number) => self.signal(number)?,
            None => _ = pidfd_send_signal(&coordinator, Signal::TERM),
        }
        let _ = pidfd_send_signal(&coordinator, Signal::CONT);
        channel::wait(&mut [readable(&coordinator)], None)?;
        Ok(())
    }
}

pub(super) fn all(daemon: &Daemon, stock: &Stock) -> Vec<Folder> {
    let places = [daemon.dir.join(ATTACHED), Path::new(&stock.state_dir).join(DETACHED)];
    places.iter().flat_map(|place| Folder::all_in(place)).collect()
}

/// The jobs of this member whose coordinators live.
pub(crate) fn living(daemon: &Daemon, stock: &Stock) -> Vec<Summary> {
    let led = Folder::all_in(&daemon.dir.join(LED));
    let folders =
        all(daemon, stock).into_iter().chain(led).filter(|folder| folder.connect().is_ok());
    folders.filter_map(|folder| Some(folder.read().ok()?.summary)).collect()
}
