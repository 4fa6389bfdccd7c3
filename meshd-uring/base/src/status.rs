//! Reading a member's status block, with no help from its daemon.

use std::fs::File;
use std::io::ErrorKind;
use std::mem::offset_of;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use mesh_core::status::{GROUP_TABLE, Header, MAGIC, MEMBER_TABLE, TAIL_TABLE, Table, VERSION};
use mesh_core::{Instant, MemberId, MemberSet, ViewId};
use zerocopy::{FromBytes, IntoBytes};

use crate::memory::ReadOnly;
use crate::run_dir::{self, STATUS};
use crate::{Error, clock};
pub use mesh_core::status::{BACKEND_CPU, BACKEND_CUDA, GroupRecord, MemberRecord, MemberState};
pub use mesh_core::status::{STATE_NAMES, TailRecord, unpad};

/// A daemon rewrites its block every 100 ms. Past this, it is worth system calls to ask why not.
const OVERDUE: Duration = Duration::from_millis(250);
/// An update takes microseconds, unless the daemon loses its core in the middle of it.
const LONGEST_UPDATE: Duration = Duration::from_secs(1);

/// The status block in a daemon's directory, mapped.
pub struct Block {
    dir: PathBuf,
    memory: ReadOnly,
}

/// The fleet as one member sees it. Each record is whole, though two may be an update apart.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// That member.
    pub id: MemberId,
    /// Its process.
    pub pid: u32,
    /// The view that it is in, and the view's members.
    pub view: Option<(ViewId, MemberSet)>,
    /// Whether it is in the view and hears a quorum of it.
    pub quorum: bool,
    /// The member that holds up the rounds.
    pub waiting_for: Option<MemberId>,
    /// The whole roster, by member id.
    pub members: Vec<MemberRecord>,
    /// The groups that it has a participant in.
    pub groups: Vec<GroupRecord>,
    /// How each member has kept time in those, and in the last four that it has left.
    pub tails: Vec<TailRecord>,
    /// The longest that its loop was kept from its sockets.
    pub worst_stall: Duration,
}

impl Block {
    /// Maps and verifies the block in `dir`. It is [`Error::NoDaemon`] if no process keeps it.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self, Error> {
        let (dir, path) = (dir.as_ref(), dir.as_ref().join(STATUS));
        let unreadable = |error: std::io::Error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => Error::no_daemon_in(dir),
            _ => Error::Setup(format!("cannot read {path:?}: {error}; check its permissions")),
        };
        // Opening a FIFO of that name would otherwise wait for a writer.
        let file = File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(&path);
        let file = file.map_err(unreadable)?;
        let metadata = file.metadata().map_err(unreadable)?;
        let len = usize::try_from(metadata.len()).unwrap_or(0);
        if !metadata.is_file() || len < size_of::<Header>() {
            return Err(not_a_block(dir));
        }
        let memory = ReadOnly::map(&file, len).map_err(unreadable)?;
        let block = Self { dir: dir.into(), memory };
        let Header { magic, version, size, .. } = block.memory.load(0);
        if magic != MAGIC || size as usize > len {
            Err(not_a_block(dir))
        } else if version != VERSION {
            Err(Error::Setup(format!(
                "{path:?} is of version {version}, not {VERSION}; use the daemon's release of mesh"
            )))
        } else if run_dir::is_locked(dir) && run_dir::is_at(&metadata, &path) {
            Ok(block)
        } else {
            Err(Error::no_daemon_in(dir))
        }
    }

    /// Copies the block, with no system call while its daemon keeps it current.
    ///
    /// It is [`Error::NoDaemon`] once the daemon has been dead for 250 ms, or stopped for its dead
    /// time. A later call finds a daemon that was started in its place.
    pub fn read(&mut self) -> Result<Status, Error> {
        let header = match self.header() {
            Ok((header, age)) if age < OVERDUE => header,
            _ => {
                *self = Self::open(&self.dir)?;
                self.header()?.0
            }
        };
        let member = |id: u32| MemberId::new(id as usize);
        let view = member(header.view_proposer)
            .map(|proposer| ViewId { number: header.view, proposer })
            .filter(|view| view.number != 0);
        let tables = header.tables.get(..header.table_count as usize).unwrap_or(&header.tables);
        let members = self.table(tables.get(MEMBER_TABLE), offset_of!(MemberRecord, sequence))?;
        let listed = |id: u32| member(id).filter(|id| id.index() < members.len());
        Ok(Status {
            id: listed(header.id).ok_or_else(|| not_a_block(&self.dir))?,
            pid: header.pid,
            view: view.map(|view| (view, MemberSet::from_bits(header.view_members))),
            quorum: header.quorum != 0,
            waiting_for: listed(header.waiting_for),
            groups: self.table(tables.get(GROUP_TABLE), offset_of!(GroupRecord, sequence))?,
            tails: self.table(tables.get(TAIL_TABLE), offset_of!(TailRecord, sequence))?,
            worst_stall: Duration::from_nanos(header.worst_stall_ns),
            members,
        })
    }

    /// A live daemon's header, and its age.
    fn header(&self) -> Result<(Header, Duration), Error> {
        let header: Header = self.record(0, offset_of!(Header, sequence))?;
        let age = clock::now() - Instant(header.heartbeat_ns);
        let is_live = header.ready == 1 && age <= Duration::from_nanos(header.dead_time_ns);
        is_live.then_some((header, age)).ok_or_else(|| self.stale())
    }

    fn table<T: FromBytes + IntoBytes>(
        &self,
        table: Option<&Table>,
        sequence_at: usize,
    ) -> Result<Vec<T>, Error> {
        let fits = |&&Table { offset, record_size, capacity, count }: &&Table| {
            let end = u64::from(offset) + u64::from(record_size) * u64::from(capacity);
            (offset | record_size).is_multiple_of(4)
                && record_size as usize >= size_of::<T>()
                && count <= capacity
                && end <= self.memory.bytes().len() as u64
        };
        let table = table.filter(fits).ok_or_else(|| not_a_block(&self.dir))?;
        let offsets = (table.offset as usize..).step_by(table.record_size as usize);
        offsets.take(table.count as usize).map(|at| self.record(at, sequence_at)).collect()
    }

    /// A copy that no update came into.
    fn record<T: FromBytes + IntoBytes>(&self, at: usize, sequence_at: usize) -> Result<T, Error> {
        let (sequence, mut first_try) = (|| self.memory.load::<u32>(at + sequence_at), None);
        loop {
            let before = sequence();
            fence(Ordering::Acquire);
            let record = self.memory.load(at);
            fence(Ordering::Acquire);
            if before.is_multiple_of(2) && sequence() == before {
                return Ok(record);
            }
            let now = clock::now();
            if now - *first_try.get_or_insert(now) > LONGEST_UPDATE {
                return Err(self.stale());
            }
            std::thread::yield_now();
        }
    }

    fn stale(&self) -> Error {
        Error::NoDaemon(format!(
            "the daemon in {:?} has stopped updating its status; continue it, or start it again",
            self.dir
        ))
    }
}

fn not_a_block(dir: &Path) -> Error {
    Error::Setup(format!("{:?} is not a status block; name a daemon's directory", dir.join(STATUS)))
}
