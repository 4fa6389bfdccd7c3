//! The queue on disk. Every call that writes is one transaction, synced before it returns.
//!
//! A task has a row only once it has been tried, and lines are stored in blocks, so a submission
//! costs little more than writing its file.

use std::fs::{self, File};
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OptionalExtension, params};

use super::log::Log;
use super::recipe::Recipe;
use super::requests::{NewVersion, TaskState};
use crate::exec::AttributeList;

pub(crate) const FILE: &str = "queue.db";
/// A file beside it that only holds room.
const SPARE: &str = "spare-room";
const SPARE_LEN: usize = 256 << 10;
/// "mesh"
const APPLICATION_ID: i32 = 0x6d65_7368;
const SCHEMA_VERSION: i32 = 1;
const SCHEMA: &str = include_str!("schema.sql");
/// Reading one line reads its whole block.
const BLOCK: usize = 64 << 10;

pub(super) struct Database {
    connection: Connection,
    path: PathBuf,
    /// The block that was read last: its batch, its first line's index, and its lines.
    lines: (u32, u32, Vec<Vec<u8>>),
    _lock: File,
}

pub(super) struct BatchRow {
    pub id: u32,
    pub recipe: Recipe,
    pub attributes: AttributeList,
    pub submitted: String,
    pub tally: Tally,
    pub is_cancelled: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub tasks: u32,
    pub succeeded: u32,
    pub failed: u32,
}

/// All of a task's row but its output.
#[derive(Clone, Debug, Default)]
pub(super) struct TaskRow {
    pub index: u32,
    pub state: TaskState,
    pub attempts: u32,
    /// These two since the last `mesh queue retry`.
    pub failures: u32,
    pub losses: u32,
    pub member: Option<u32>,
    pub exit_code: Option<u8>,
    pub duration_us: Option<i64>,
    pub cause: Option<String>,
}

/// A change to a task.
pub(super) struct Entry {
    pub batch: u32,
    pub row: TaskRow,
    pub logs: [Log; 2],
}

impl Tally {
    pub(super) fn left(self) -> u32 {
        self.tasks - self.succeeded - self.failed
    }
}

fn key(batch: u32, index: u32) -> i64 {
    i64::from(batch) << 32 | i64::from(index)
}

fn explain(path: &Path, error: &rusqlite::Error) -> anyhow::Error {
    match error.sqlite_error_code() {
        Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt) => damaged(path, error),
        Some(ErrorCode::DiskFull) => {
            anyhow!("the disk of the queue's database {path:?} is full; make room there")
        }
        _ => anyhow!(
            "cannot use the queue's database {path:?}: {error}; see whether its disk is full or read-only"
        ),
    }
}

fn damaged(path: &Path, sign: impl std::fmt::Display) -> anyhow::Error {
    anyhow!(
        "the queue's database {path:?} is damaged ({sign}), and is left as it is; restore it, or \
         move it away with its -wal file"
    )
}

impl Database {
    /// It writes nothing to a file that it has not found sound.
    pub(super) fn open(dir: &Path) -> Result<Self> {
        meshd_base::run_dir::make_private(dir)?;
        let (path, lock) = (dir.join(FILE), File::open(dir)?);
        crate::supervise::retry_briefly(|| Ok(lock.try_lock()?)).map_err(|_| {
            anyhow!(
                "another member keeps its queue in {dir:?}; give each daemon its own --state-dir"
            )
        })?;
        // SQLite would take the first page from the log, and in time write it over this one.
        let mut start = Vec::new();
        let _ = File::open(&path).and_then(|file| file.take(16).read_to_end(&mut start));
        ensure!(
            start.is_empty() || start == b"SQLite format 3\0",
            damaged(&path, "it is not a database")
        );
        let connection = Connection::open(&path).map_err(|error| explain(&path, &error))?;
        let mut this = Self { connection, path, lines: Default::default(), _lock: lock };

        let (verdict, id, version, tables): (String, i32, i32, i32) = this.with(|sql| {
            sql.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
            let facts = "SELECT *, (SELECT count(*) FROM sqlite_schema)
                FROM pragma_quick_check(1), pragma_application_id, pragma_user_version";
            sql.query_row(facts, [], |row| row.try_into())
        })?;
        let path = &this.path;
        ensure!(verdict == "ok", damaged(path, verdict.lines().last().unwrap_or_default()));
        ensure!(
            tables == 0 || id == APPLICATION_ID,
            "{path:?} is another program's database; move it away"
        );
        ensure!(
            version <= SCHEMA_VERSION,
            "a later release of mesh wrote {path:?} (schema {version}); run that"
        );
        let modes = "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL";
        this.with(|sql| sql.execute_batch(modes))?;
        if tables == 0 {
            let mark = format!(
                "PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {SCHEMA_VERSION}"
            );
            this.write(|sql| sql.execute_batch(SCHEMA).and_then(|()| sql.execute_batch(&mark)))?;
            // The directories may be as new as the file.
            dir.ancestors().for_each(|it| _ = File::open(it).and_then(|it| it.sync_all()));
        }
        let unfinished = "SELECT id FROM batches WHERE tasks IS NULL";
        let unfinished: Vec<u32> =
            this.with(|sql| sql.prepare(unfinished)?.query_map([], |row| row.get(0))?.collect())?;
        unfinished.into_iter().for_each(|batch| _ = this.remove(batch));
        this.set_room_aside();
        Ok(this)
    }

    fn with<T>(&self, work: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        work(&self.connection).map_err(|error| explain(&self.path, &error))
    }

    fn write<T>(&mut self, work: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        ensure!(
            fs::exists(&self.path)?,
            "the queue's database {:?} was removed; restart the daemon",
            self.path
        );
        self.with(|sql| {
            let transaction = sql.unchecked_transaction()?;
            work(&transaction).and_then(|done| transaction.commit().map(|()| done))
        })
    }

    fn set_room_aside(&self) {
        let _ = fs::write(self.path.with_file_name(SPARE), vec![0; SPARE_LEN]);
    }

    /// For what a user does about a full disk.
    pub(super) fn with_spare_room(&mut self, work: impl Fn(&mut Self) -> Result<()>) -> Result<()> {
        work(self).or_else(|_| {
            let _ = fs::remove_file(self.path.with_file_name(SPARE));
            let done = work(self);
            self.set_room_aside();
            done
        })
    }

    /// Moves the log into the file, so that an idle queue is that file alone.
    pub(super) fn settle(&self) {
        let _ = self.with(|sql| sql.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)"));
    }

    /// Gives the room of what was removed back to the disk.
    pub(super) fn shrink(&self) {
        let _ = self.with(|sql| {
            // A file from the first release has to be written anew once, before it can do without.
            match sql.query_row("PRAGMA auto_vacuum", [], |row| row.get(0))? {
                0 => sql.execute_batch("VACUUM"),
                _ => sql.prepare("PRAGMA incremental_vacuum")?.query_map([], |_| Ok(()))?.collect(),
            }
        });
        self.settle();
    }

    /// Each with its weight, the oldest first.
    pub(super) fn apps(&self) -> Result<Vec<(String, f64)>> {
        let all = "SELECT name, weight FROM apps ORDER BY id";
        self.with(|sql| sql.prepare(all)?.query_map([], |row| row.try_into())?.collect())
    }

    pub(super) fn versions(&self) -> Result<Vec<NewVersion>> {
        let version = |row: &rusqlite::Row<'_>| {
            let (app, platform, plan_class, command): (_, String, _, Vec<u8>) = row.try_into()?;
            let (platform, words) =
                (Some(platform).filter(|it| !it.is_empty()), command.split(|&byte| byte == 0));
            Ok(NewVersion {
                app,
                weight: None,
                platform,
                plan_class,
                command: words.map(Vec::from).collect(),
            })
        };
        let all = "SELECT app, platform, plan_class, command FROM versions ORDER BY rowid";
        self.with(|sql| sql.prepare(all)?.query_map([], version)?.collect())
    }

    pub(super) fn add_version(&mut self, new: &NewVersion) -> Result<()> {
        self.write(|sql| {
            let app = "INSERT INTO apps (name, weight) VALUES (?1, coalesce(?2, 1))
                ON CONFLICT DO UPDATE SET weight = coalesce(?2, weight)";
            sql.execute(app, params![new.app, new.weight])?;
            if !new.command.is_empty() {
                let version = "INSERT INTO versions VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET command = excluded.command";
                let platform = new.platform.as_deref().unwrap_or_default();
                sql.execute(version, params![new.app, platform, new.plan_class, new.command.join(&0)])?;
            }
            Ok(())
        })
    }

    /// With no count of `tasks` it is not there until it is [sealed](Self::seal).
    pub(super) fn add_batch(
        &mut self,
        recipe: &Recipe,
        attributes: &AttributeList,
        tasks: Option<u32>,
    ) -> Result<u32> {
        let (recipe, now) = (serde_json::to_string(recipe)?, meshd_base::user_text::timestamp());
        let batch = "INSERT INTO batches (recipe, attributes, submitted, tasks) VALUES (?, ?, ?, ?) RETURNING id";
        self.write(|sql| {
            sql.query_row(batch, params![recipe, attributes.0, now, tasks], |row| row.get(0))
        })
    }

    pub(super) fn set_recipe(&mut self, batch: u32, recipe: &Recipe) -> Result<()> {
        let (change, recipe) =
            ("UPDATE batches SET recipe = ? WHERE id = ?", serde_json::to_string(recipe)?);
        self.write(|sql| sql.execute(change, params![recipe, batch]).map(drop))
    }

    /// Each line ends with a newline. Returns the index after the last.
    pub(super) fn add_lines(
        &mut self,
        batch: u32,
        mut first: u32,
        mut lines: &[u8],
    ) -> Result<u32> {
        self.write(|sql| {
            while !lines.is_empty() {
                let end = lines.iter().skip(BLOCK).position(|&byte| byte == b'\n');
                let block;
                (block, lines) = lines.split_at(end.map_or(lines.len(), |end| BLOCK + end + 1));
                sql.prepare_cached("INSERT INTO lines VALUES (?, ?)")?
                    .execute(params![key(batch, first), block])?;
                first += block.iter().map(|&byte| u32::from(byte == b'\n')).sum::<u32>();
            }
            Ok(first)
        })
    }

    pub(super) fn seal(&mut self, batch: u32, tasks: u32) -> Result<()> {
        self.write(|sql| {
            sql.execute("UPDATE batches SET tasks = ? WHERE id = ?", [tasks, batch]).map(drop)
        })
    }

    pub(super) fn line(&mut self, batch: u32, index: u32) -> Result<&[u8]> {
        let (whose, first, lines) = &self.lines;
        if *whose != batch || index.checked_sub(*first).is_none_or(|at| at as usize >= lines.len())
        {
            let block = "SELECT key & 0xffffffff, text FROM lines WHERE key BETWEEN ? AND ? ORDER BY key DESC LIMIT 1";
            let (first, text): (u32, Vec<u8>) = self.with(|sql| {
                sql.prepare_cached(block)?
                    .query_row([key(batch, 0), key(batch, index)], |row| row.try_into())
            })?;
            let lines = text
                .split_inclusive(|&byte| byte == b'\n')
                .map(|line| line[..line.len() - 1].into());
            self.lines = (batch, first, lines.collect());
        }
        let line = self.lines.2.get((index - self.lines.1) as usize);
        line.map(Vec::as_slice).with_context(|| damaged(&self.path, "a line is missing"))
    }

    /// Their ids, the oldest first.
    pub(super) fn batches(&self, only_open: bool) -> Result<Vec<u32>> {
        let all = "SELECT id FROM batches WHERE tasks IS NOT NULL
            AND (NOT ? OR NOT is_cancelled AND succeeded + failed < tasks) ORDER BY id";
        self.with(|sql| sql.prepare(all)?.query_map([only_open], |row| row.get(0))?.collect())
    }

    pub(super) fn batch(&self, id: u32) -> Result<Option<BatchRow>> {
        let one = "SELECT recipe, attributes, submitted, tasks, succeeded, failed, is_cancelled
            FROM batches WHERE id = ? AND tasks IS NOT NULL";
        let row = self.with(|sql| {
            sql.prepare_cached(one)?.query_row([id], |row| row.try_into()).optional()
        })?;
        let Some((recipe, attributes, submitted, tasks, succeeded, failed, is_cancelled)) = row
        else {
            return Ok(None);
        };
        let recipe = serde_json::from_str(String::as_str(&recipe))
            .map_err(|error| damaged(&self.path, error))?;
        let (attributes, tally) = (AttributeList(attributes), Tally { tasks, succeeded, failed });
        Ok(Some(BatchRow { id, recipe, attributes, submitted, tally, is_cancelled }))
    }

    /// One for each index, tried or not.
    pub(super) fn tasks(&self, batch: u32, indices: Range<u32>) -> Result<Vec<TaskRow>> {
        let some = "SELECT key & 0xffffffff, state, attempts, failures, losses, member, exit_code, duration_us, cause
            FROM tasks WHERE key >= ? AND key < ?";
        let mut rows: Vec<_> =
            indices.clone().map(|index| TaskRow { index, ..TaskRow::default() }).collect();
        self.with(|sql| {
            let mut query = sql.prepare_cached(some)?;
            let mut stored = query.query([key(batch, indices.start), key(batch, indices.end)])?;
            while let Some(row) = stored.next()? {
                let (index, state): (u32, u8) = (row.get(0)?, row.get(1)?);
                let states = [TaskState::Running, TaskState::Succeeded, TaskState::Failed];
                rows[(index - indices.start) as usize] = TaskRow {
                    index,
                    state: states.into_iter().find(|&it| it as u8 == state).unwrap_or_default(),
                    attempts: row.get(2)?,
                    failures: row.get(3)?,
                    losses: row.get(4)?,
                    member: row.get(5)?,
                    exit_code: row.get(6)?,
                    duration_us: row.get(7)?,
                    cause: row.get(8)?,
                };
            }
            Ok(rows)
        })
    }

    pub(super) fn logs(&self, batch: u32, index: u32) -> Result<[Log; 2]> {
        let one = "SELECT stdout, stdout_cut, stderr, stderr_cut FROM tasks WHERE key = ?";
        let logs = |row: &rusqlite::Row<'_>| {
            let log = |at| -> rusqlite::Result<_> {
                Ok(Log {
                    bytes: row.get(at)?,
                    cut: row.get::<_, i64>(at + 1)?.try_into().unwrap_or(0),
                })
            };
            Ok([log(0)?, log(2)?])
        };
        Ok(self
            .with(|sql| sql.prepare_cached(one)?.query_row([key(batch, index)], logs).optional())?
            .unwrap_or_default())
    }

    pub(super) fn record(&mut self, entries: &[Entry], tallies: &[(u32, Tally)]) -> Result<()> {
        self.write(|sql| {
            let mut put = sql.prepare_cached(
                "INSERT OR REPLACE INTO tasks VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            )?;
            for Entry { batch, row, logs: [out, err] } in entries {
                let cuts = [out.cut, err.cut].map(|cut| i64::try_from(cut).unwrap_or(i64::MAX));
                let TaskRow {
                    index,
                    state,
                    attempts,
                    failures,
                    losses,
                    member,
                    exit_code,
                    duration_us,
                    cause,
                } = row;
                put.execute(params![
                    key(*batch, *index),
                    *state as u8,
                    attempts,
                    failures,
                    losses,
                    member,
                    exit_code,
                    duration_us,
                    cause,
                    cuts[0],
                    cuts[1],
                    out.bytes,
                    err.bytes
                ])?;
            }
            let mut count =
                sql.prepare_cached("UPDATE batches SET succeeded = ?, failed = ? WHERE id = ?")?;
            tallies
                .iter()
                .try_for_each(|&(id, it)| count.execute([it.succeeded, it.failed, id]).map(drop))
        })
    }

    pub(super) fn cancel(&mut self, batch: u32) -> Result<()> {
        self.write(|sql| {
            sql.execute("UPDATE batches SET is_cancelled = 1 WHERE id = ?", [batch]).map(drop)
        })
    }

    /// Makes its failed tasks pending, and takes back a cancellation.
    pub(super) fn retry(&mut self, batch: u32) -> Result<()> {
        self.write(|sql| {
            let again = "UPDATE tasks SET state = 0, failures = 0, losses = 0 WHERE key BETWEEN ? AND ? AND state = 3";
            sql.execute(again, [key(batch, 0), key(batch, u32::MAX)])?;
            sql.execute("UPDATE batches SET is_cancelled = 0, failed = 0 WHERE id = ?", [batch]).map(drop)
        })
    }

    pub(super) fn remove(&mut self, batch: u32) -> Result<()> {
        self.write(|sql| {
            for table in ["tasks", "lines"] {
                sql.execute(
                    &format!("DELETE FROM {table} WHERE key BETWEEN ? AND ?"),
                    [key(batch, 0), key(batch, u32::MAX)],
                )?;
            }
            sql.execute("DELETE FROM batches WHERE id = ?", [batch]).map(drop)
        })
    }
}
