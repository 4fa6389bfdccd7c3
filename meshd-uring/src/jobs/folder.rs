//! What a job leaves on the member that it was launched from.
//!
//! A folder holds the record as it was at the start or the end, a socket on which a living coordinator
//! gives the current one, and a detached job's output.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use mesh_core::job::JobId;
use meshd_base::run_dir;
use meshd_client::control::{Daemon, Stock};
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::record::{LOST, Record, SUSPENDED, Summary};
use crate::exec::Stream;
use crate::supervise::channel::{self, readable};

/// In the daemon's directory, and in its state directory.
const ATTACHED: &str = "recent-jobs";
const DETACHED: &str = "jobs";
const RECORD: &str = "record.json";
const SOCKET: &str = "door";
/// Records of ended jobs that were not detached. They are in memory.
const KEPT: usize = 50;
/// A coordinator answers at once, unless it is suspended.
const TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Folder(PathBuf);

impl Folder {
    pub(crate) fn create(daemon: &Daemon, job: JobId, is_detached: bool) -> Result<Self> {
        let place = match is_detached {
            true => Path::new(&daemon.stock()?.state_dir).join(DETACHED),
            false => daemon.dir.join(ATTACHED),
        };
        let age = SystemTime::UNIX_EPOCH.elapsed()?.as_micros();
        let folder = Self(std::path::absolute(place.join(format!("{age:020}-{job}")))?);
        run_dir::make_private(&folder.0)?;
        Ok(folder)
    }

    /// Removes the oldest of its kind.
    pub(super) fn prune(&self) {
        let place = self.0.parent().filter(|place| place.ends_with(ATTACHED));
        let old = place.into_iter().flat_map(Self::all_in).rev().skip(KEPT);
        old.filter(|old| old.connect().is_err()).for_each(|old| _ = fs::remove_dir_all(old.0));
    }

    /// Those in a daemon's directory.
    pub(crate) fn remove_all_in(dir: &Path) {
        let _ = fs::remove_dir_all(dir.join(ATTACHED));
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

    pub(super) fn listen(&self) -> Result<UnixListener> {
        let socket = UnixListener::bind(run_dir::short_path(&File::open(&self.0)?, SOCKET))
            .with_context(|| format!("cannot make a socket in {:?}", self.0))?;
        socket.set_nonblocking(true)?;
        Ok(socket)
    }

    pub(super) fn connect(&self) -> io::Result<UnixStream> {
        UnixStream::connect(run_dir::short_path(&File::open(&self.0)?, SOCKET))
    }

    pub(super) fn write(&self, record: &Record) -> Result<()> {
        let draft = self.0.join("draft");
        let written = fs::write(&draft, serde_json::to_vec(record)?);
        let written = written.and_then(|()| fs::rename(draft, self.0.join(RECORD)));
        written.with_context(|| format!("make room for the job's record in {:?}", self.0))
    }

    pub(crate) fn read(&self) -> Result<Record> {
        let stored = || {
            Ok::<Record, anyhow::Error>(serde_json::from_slice(&fs::read(self.0.join(RECORD))?)?)
        };
        let visit = self.connect();
        let (is_alive, mut json) = (visit.is_ok(), Vec::new());
        if let Ok(mut visit) = visit
            && !stored().is_ok_and(|it| it.summary.state == SUSPENDED)
        {
            let _ =
                visit.set_read_timeout(Some(TIMEOUT)).and_then(|()| visit.read_to_end(&mut json));
        }
        if let Ok(record) = serde_json::from_slice(&json) {
            return Ok(record);
        }
        let mut record = stored()?;
        let summary = &mut record.summary;
        if summary.ended.is_none() && is_alive {
            summary.state = SUSPENDED.into();
        } else if summary.ended.is_none() {
            (summary.state, summary.cause) =
                (LOST.into(), Some("its `mesh run` was killed".into()));
        }
        Ok(record)
    }

    pub(super) fn kill(&self) -> Result<()> {
        let Ok(visit) = self.connect() else { return Ok(()) };
        let coordinator = rustix::net::sockopt::socket_peercred(&visit)?.pid;
        if let Ok(coordinator) = pidfd_open(coordinator, PidfdFlags::empty()) {
            for signal in [Signal::TERM, Signal::CONT] {
                let _ = pidfd_send_signal(&coordinator, signal);
            }
            channel::wait(&mut [readable(&coordinator)], None)?;
        }
        Ok(())
    }
}

pub(super) fn all(daemon: &Daemon, stock: &Stock) -> Vec<Folder> {
    let places = [daemon.dir.join(ATTACHED), Path::new(&stock.state_dir).join(DETACHED)];
    places.iter().flat_map(|place| Folder::all_in(place)).collect()
}

/// The jobs of this member whose coordinators live.
pub(crate) fn living(daemon: &Daemon, stock: &Stock) -> Vec<Summary> {
    let folders = all(daemon, stock).into_iter().filter(|folder| folder.connect().is_ok());
    folders.filter_map(|folder| Some(folder.read().ok()?.summary)).collect()
}
