//! The thread that writes this member's copy: the log, and the database that the log has led to.
//!
//! Both are in one file. So a power cut can lose only what the log still has, and applying an entry
//! needs no sync.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufReader, Seek};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use meshd_client::control::frame;
use protobuf::Message;
use raft::eraftpb::{Entry, EntryType, HardState, SnapshotMetadata};
use rusqlite::{Connection, ErrorCode, OptionalExtension, params};

use super::founding::Identity;
use super::log::Log;
use super::node::Event;
use super::sqlite::Sqlite;
use super::{Change, FILE, TITLE, snapshot};
use crate::supervise::inbox::Post;

const RETRY_PERIOD: Duration = Duration::from_millis(250);
/// Of free pages and of SQLite's own log, when there is no work.
const SLACK: u64 = 128 << 10;

pub(super) enum Job {
    /// Takes the place of the log and the database. The file has the changes, as blocks.
    Install(SnapshotMetadata, File),
    /// It is reported with this number once it is synced, with all jobs before it.
    Persist(u64, HardState, Vec<Entry>),
    Apply(Vec<Entry>, SnapshotMetadata),
    /// Drops the entries up to this one.
    Compact(u64),
    /// Makes it another record, with all that its log has, and with these voters.
    Refound(Identity, SnapshotMetadata),
    Roster(Vec<String>),
    Identity(Identity),
    /// There has been no work for a while.
    Tidy,
}

#[derive(Default)]
pub(super) struct Done {
    pub jobs: usize,
    pub persisted: Option<u64>,
    pub applied: Option<u64>,
    /// By index, the entries that SQLite refuses. Every copy leaves them out.
    pub refused: BTreeMap<u64, String>,
    /// Why the spare room is in use.
    pub shortage: Option<String>,
}

pub(super) struct Stored {
    pub identity: Identity,
    pub log: Log,
    pub roster: Vec<String>,
}

pub(super) struct Disk {
    jobs: Sender<Vec<Job>>,
    thread: JoinHandle<()>,
    /// Jobs that are not yet done.
    pub pending: usize,
}

pub(super) fn open(state_dir: &Path) -> Result<Sqlite> {
    Sqlite::open(&state_dir.join(FILE), TITLE, include_str!("schema.sql"))
}

fn get(sql: &Connection, name: &str) -> rusqlite::Result<Option<Vec<u8>>> {
    sql.query_row("SELECT value FROM raft_state WHERE name = ?", [name], |row| row.get(0))
        .optional()
}

fn set(sql: &Connection, name: &str, value: &[u8]) -> rusqlite::Result<()> {
    sql.prepare_cached("REPLACE INTO raft_state VALUES (?, ?)")?
        .execute(params![name, value])
        .map(drop)
}

pub(super) fn encode(message: &impl Message) -> Vec<u8> {
    message.write_to_bytes().expect("no field is required")
}

pub(super) fn applied(file: &Sqlite) -> Result<SnapshotMetadata> {
    let bytes = file.with(|sql| get(sql, "applied"))?.unwrap_or_default();
    Message::parse_from_bytes(&bytes).map_err(|error| file.damaged(error))
}

/// `None` if it was never given an identity.
pub(super) fn load(file: &Sqlite) -> Result<Option<Stored>> {
    let value = |name| file.with(|sql| get(sql, name));
    let Some(identity) = value("identity")? else { return Ok(None) };
    let (hard_state, roster) = (value("hard")?.unwrap_or_default(), value("roster")?);
    let all = "SELECT entry FROM raft_log ORDER BY position";
    let rows: Vec<Vec<u8>> =
        file.with(|sql| sql.prepare(all)?.query_map([], |row| row.get(0))?.collect())?;
    let applied = applied(file)?;
    let parse = || -> Result<_> {
        let entries = rows.into_iter().map(|row| Entry::parse_from_bytes(&row));
        let entries = entries.collect::<Result<Vec<_>, _>>()?;
        Ok(Stored {
            identity: serde_json::from_slice(&identity)?,
            log: Log::new(Message::parse_from_bytes(&hard_state)?, applied, &entries),
            roster: roster.map_or(Ok(Vec::new()), |it| serde_json::from_slice(&it))?,
        })
    };
    parse().map(Some).map_err(|error| file.damaged(error))
}

/// For a file with no log. Every member begins at the same point, as after a snapshot.
pub(super) fn begin(file: &Sqlite, identity: &Identity) -> Result<()> {
    let start = identity.founding.start();
    let hard_state = HardState { term: start.term, commit: start.index, ..HardState::default() };
    file.write(|sql| {
        set(sql, "identity", &frame::to_json(identity))?;
        set(sql, "hard", &encode(&hard_state))?;
        set(sql, "applied", &encode(&start))
    })
}

/// Gives the file a name that no record is opened under.
pub(super) fn set_aside(state_dir: &Path, id: &str) -> Result<()> {
    // A member can come to hold a record again, with less in it than the first time.
    let names = (2..).map(|count| format!("record-{id}-{count}.db"));
    let mut places =
        [format!("record-{id}.db")].into_iter().chain(names).map(|it| state_dir.join(it));
    let aside = places.find(|it| !it.exists()).expect("there is no end of names");
    let file = open(state_dir)?;
    // So that the one file has it all.
    file.with(|sql| sql.execute_batch("PRAGMA journal_mode = DELETE"))?;
    let path = file.path.clone();
    drop(file);
    fs::rename(&path, &aside).with_context(|| format!("cannot move {path:?} to {aside:?}"))
}

pub(super) fn list_set_aside(state_dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(state_dir).into_iter().flatten().flatten();
    let others = entries.filter(|it| it.file_name().as_encoded_bytes().starts_with(b"record-"));
    others.map(|it| it.path()).collect()
}

impl Disk {
    pub(super) fn start(file: Sqlite, node: Post<Event>) -> Result<Self> {
        // A checkpoint would wait for readers.
        file.with(|sql| sql.busy_timeout(Duration::from_millis(50)))?;
        let (jobs, inbox) = mpsc::channel();
        let thread =
            meshd_base::threads::spawn(move || Writer { file, shortage: None }.run(&inbox, &node))?;
        Ok(Self { jobs, thread, pending: 0 })
    }

    pub(super) fn send(&mut self, job: Job) {
        self.send_together(vec![job]);
    }

    /// They go into one transaction.
    pub(super) fn send_together(&mut self, jobs: Vec<Job>) {
        self.pending += jobs.len();
        if !jobs.is_empty() {
            self.jobs.send(jobs).expect("the thread runs until we stop it");
        }
    }

    /// Returns once the file is closed.
    pub(super) fn stop(self) {
        drop(self.jobs);
        self.thread.join().expect("nobody panics");
    }
}

struct Writer {
    file: Sqlite,
    shortage: Option<String>,
}

impl Writer {
    fn run(mut self, inbox: &Receiver<Vec<Job>>, node: &Post<Event>) {
        let mut jobs = Vec::new();
        self.file.set_room_aside();
        loop {
            let is_sound = jobs.is_empty() && self.shortage.is_none();
            match inbox.recv_timeout(if is_sound { Duration::MAX } else { RETRY_PERIOD }) {
                Ok(first) => jobs.extend([first].into_iter().chain(inbox.try_iter()).flatten()),
                Err(RecvTimeoutError::Timeout) if jobs.is_empty() => {
                    self.shortage.take_if(|_| self.file.set_room_aside());
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            let done = self.write(&jobs).or_else(|error| {
                self.shortage = Some(format!("{error:#}"));
                self.file.free_spare_room();
                self.file.settle();
                self.write(&jobs)
            });
            let is_idle = matches!(jobs.last(), Some(Job::Tidy));
            if done.is_ok() {
                jobs.clear();
            }
            node.send(Event::Disk(done.map_err(|error| format!("{error:#}"))));
            if is_idle && self.slack().is_ok_and(|it| it > SLACK) {
                self.file.shrink();
            }
        }
    }

    fn slack(&self) -> Result<u64> {
        let free = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size";
        let free: i64 = self.file.with(|sql| sql.query_row(free, [], |row| row.get(0)))?;
        Ok(free.unsigned_abs() + self.file.path.with_extension("db-wal").metadata()?.len())
    }

    /// All in one transaction.
    fn write(&self, jobs: &[Job]) -> Result<Done> {
        let must_sync = jobs
            .iter()
            .any(|it| matches!(it, Job::Persist(..) | Job::Refound(..) | Job::Identity(_)));
        let mode =
            if must_sync { "PRAGMA synchronous = FULL" } else { "PRAGMA synchronous = NORMAL" };
        self.file.with(|sql| sql.execute_batch(mode))?;
        let mut done =
            Done { jobs: jobs.len(), shortage: self.shortage.clone(), ..Done::default() };
        loop {
            let refused = done.refused.len();
            match self
                .file
                .write(|sql| jobs.iter().try_for_each(|job| perform(job, sql, &mut done)))
            {
                Err(_) if done.refused.len() > refused => {}
                written => return written.map(|()| done),
            }
        }
    }
}

fn perform(job: &Job, sql: &Connection, done: &mut Done) -> rusqlite::Result<()> {
    let position = |index: u64| index.cast_signed();
    match job {
        Job::Install(metadata, changes) => {
            for (table, _) in snapshot::tables(sql)? {
                sql.execute(&format!("DROP TABLE \"{table}\""), [])?;
            }
            let unreadable = |error| rusqlite::Error::ToSqlConversionFailure(Box::new(error));
            let mut changes = BufReader::new(changes);
            changes.rewind().map_err(unreadable)?;
            while let change @ [_, ..] = &frame::read_block(&mut changes).map_err(unreadable)?[..] {
                Change::apply(change, sql)?;
            }
            sql.execute("DELETE FROM raft_log", [])?;
            done.applied = Some(metadata.index);
            set(sql, "applied", &encode(metadata))
        }
        Job::Persist(number, hard_state, entries) => {
            if let Some(first) = entries.first() {
                let mut cut = sql.prepare_cached("DELETE FROM raft_log WHERE position >= ?")?;
                cut.execute([position(first.index)])?;
            }
            let mut add = sql.prepare_cached("INSERT INTO raft_log VALUES (?, ?)")?;
            for entry in entries {
                add.execute(params![position(entry.index), encode(entry)])?;
            }
            done.persisted = Some(*number);
            set(sql, "hard", &encode(hard_state))
        }
        Job::Apply(entries, metadata) => {
            entries.iter().try_for_each(|entry| apply(entry, sql, done))?;
            done.applied = Some(metadata.index);
            set(sql, "applied", &encode(metadata))
        }
        Job::Compact(index) => {
            sql.execute("DELETE FROM raft_log WHERE position <= ?", [position(*index)]).map(drop)
        }
        Job::Refound(identity, metadata) => {
            sql.execute("DELETE FROM raft_log", [])?;
            set(sql, "identity", &frame::to_json(identity))?;
            set(sql, "applied", &encode(metadata))
        }
        Job::Identity(identity) => set(sql, "identity", &frame::to_json(identity)),
        Job::Roster(hosts) => set(sql, "roster", &frame::to_json(hosts)),
        Job::Tidy => Ok(()),
    }
}

fn apply(entry: &Entry, sql: &Connection, done: &mut Done) -> rusqlite::Result<()> {
    if entry.entry_type != EntryType::EntryNormal || done.refused.contains_key(&entry.index) {
        return Ok(());
    }
    Change::apply(&entry.data, sql).inspect_err(|error| {
        use ErrorCode::{ConstraintViolation, TooBig, TypeMismatch, Unknown};
        // Any other failure is this machine's, and the entry is tried again.
        if matches!(
            error.sqlite_error_code(),
            None | Some(ConstraintViolation | TooBig | TypeMismatch | Unknown)
        ) {
            done.refused.insert(entry.index, error.to_string());
        }
    })
}

#[test]
fn a_copy_that_is_set_aside_again_leaves_the_earlier_one() {
    let dir = tempfile::tempdir().unwrap();
    let earlier = dir.path().join("record-a.db");
    fs::write(&earlier, "earlier").unwrap();
    set_aside(dir.path(), "a").unwrap();
    assert_eq!(fs::read_to_string(earlier).unwrap(), "earlier");
    assert!(dir.path().join("record-a-2.db").exists() && !super::is_in(dir.path()));
}
