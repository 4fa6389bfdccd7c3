//! The queue on disk: in the fleet's record, or in a file of this member's own. Every call that writes
//! is one transaction, which is safe before it returns.
//!
//! A task has a row only once it has been tried, and lines are stored in blocks, so a submission
//! costs little more than writing its file.

mod joining;

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail};
pub(super) use joining::{OwnFile, Stored};
use mesh_core::MemberId;
use rusqlite::{Connection, OptionalExtension};

use super::log::Log;
use super::recipe::{BatchId, Recipe};
use super::requests::{NewVersion, TaskState};
use crate::exec::AttributeList;
use crate::record::sqlite::{self, Sqlite};
use crate::record::{Change, Record};
use crate::supervise::line::Whereabouts;

const TITLE: &str = "the queue's database";
const SCHEMA: &str = include_str!("schema.sql");
const ADDITIONS: &str = include_str!("additions.sql");
/// Reading one line reads its whole block.
const BLOCK: usize = 64 << 10;
const ADD_LINES: &str = "INSERT INTO lines VALUES (?, ?)";
const PUT_TASK: &str =
    "INSERT OR REPLACE INTO tasks VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";

pub(super) struct Database {
    file: Sqlite,
    writer: Writer,
    /// The block that was read last: its batch, its first line's index, and its lines.
    lines: (u32, u32, Vec<Vec<u8>>),
}

enum Writer {
    Own {
        _lock: File,
    },
    Record(Record),
    /// With the reason.
    None(String),
}

pub(super) struct BatchRow {
    pub id: u32,
    pub recipe: Recipe,
    pub attributes: AttributeList,
    pub submitted: String,
    pub tally: Tally,
    pub is_cancelled: bool,
    /// No task from this index on has been started.
    pub cleared: u32,
}

#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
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

impl Database {
    pub(super) fn open_own(dir: &Path) -> Result<Self> {
        let writer = Writer::Own { _lock: sqlite::lock_directory(dir)? };
        let file =
            Sqlite::open(&OwnFile::in_directory(dir).path, TITLE, &[SCHEMA, ADDITIONS].concat())?;
        let this = Self::prepare(file, writer)?;
        this.file.set_room_aside();
        Ok(this)
    }

    /// For the leader.
    pub(super) fn open_record(record: &Record) -> Result<Self> {
        Self::prepare(record.read()?, Writer::Record(record.clone()))
    }

    fn prepare(file: Sqlite, writer: Writer) -> Result<Self> {
        let (mut this, mut change) =
            (Self { file, writer, lines: Default::default() }, Change::default());
        for (table, script) in [("batches", SCHEMA), ("queue_facts", ADDITIONS)] {
            if !this.file.has_table(table)? {
                change.add_script(script);
            }
        }
        this.write(change)?;
        let unfinished = "SELECT id FROM batches WHERE tasks IS NULL";
        let unfinished: Vec<u32> =
            this.with(|sql| sql.prepare(unfinished)?.query_map([], |row| row.get(0))?.collect())?;
        unfinished.into_iter().for_each(|batch| _ = this.remove(batch));
        Ok(this)
    }

    /// It leaves the file as it is, and refuses each write with `why`.
    pub(super) fn open_copy(file: Sqlite, why: String) -> Result<Self> {
        file.stand_in_for("batches", SCHEMA)?;
        file.stand_in_for("queue_facts", ADDITIONS)?;
        Ok(Self { file, writer: Writer::None(why), lines: Default::default() })
    }

    fn with<T>(&self, work: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        self.file.with(work)
    }

    pub(super) fn write(&mut self, change: Change) -> Result<()> {
        match &self.writer {
            _ if change.is_empty() => Ok(()),
            Writer::Own { .. } => self.file.write(|sql| Change::apply(change.bytes(), sql)),
            Writer::Record(record) => record.commit(change),
            Writer::None(why) => bail!("{why}"),
        }
    }

    pub(super) fn ensure_writable(&self) -> Result<()> {
        if let Writer::None(why) = &self.writer { bail!("{why}") } else { Ok(()) }
    }

    /// Before what adds work.
    fn ensure_room(&self) -> Result<()> {
        if let Writer::Record(record) = &self.writer { record.ensure_room() } else { Ok(()) }
    }

    /// The record does these three by itself.
    fn own_file(&self) -> Option<&Sqlite> {
        matches!(self.writer, Writer::Own { .. }).then_some(&self.file)
    }

    /// For what a user does about a full disk.
    pub(super) fn with_spare_room(&mut self, work: impl Fn(&mut Self) -> Result<()>) -> Result<()> {
        work(self).or_else(|error| {
            self.own_file().ok_or(error)?.free_spare_room();
            let done = work(self);
            self.file.set_room_aside();
            done
        })
    }

    /// So that an idle queue is its one file alone.
    pub(super) fn settle(&self) {
        self.own_file().into_iter().for_each(Sqlite::settle);
    }

    pub(super) fn shrink(&self) {
        self.own_file().into_iter().for_each(Sqlite::shrink);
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
        let app = "INSERT INTO apps (name, weight) VALUES (?1, coalesce(?2, 1))
            ON CONFLICT DO UPDATE SET weight = coalesce(?2, weight)";
        let mut change = Change::of(app, &[&new.app, &new.weight]);
        if !new.command.is_empty() {
            let version = "INSERT INTO versions VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET command = excluded.command";
            let platform = new.platform.as_deref().unwrap_or_default();
            change.add(version, &[&new.app, &platform, &new.plan_class, &new.command.join(&0)]);
        }
        self.write(change)
    }

    /// The highest that any batch has had.
    pub(super) fn last_key(&self) -> Result<u32> {
        let last = "SELECT seq FROM sqlite_sequence WHERE name = 'batches'";
        Ok(self.with(|sql| sql.query_row(last, [], |row| row.get(0)).optional())?.unwrap_or(0))
    }

    /// Unless it `is_whole`, it is not there until it is [sealed](Self::seal).
    pub(super) fn add_batch(&mut self, row: &BatchRow, is_whole: bool) -> Result<()> {
        self.ensure_room()?;
        let BatchRow { id, recipe, attributes, submitted, tally, is_cancelled, cleared } = row;
        let (recipe, tasks) = (serde_json::to_string(recipe)?, is_whole.then_some(tally.tasks));
        let mut change = Change::of(
            "INSERT INTO batches VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            &[
                id,
                &recipe,
                submitted,
                &tasks,
                &tally.succeeded,
                &tally.failed,
                is_cancelled,
                &attributes.0,
            ],
        );
        clear(&mut change, *id, *cleared);
        self.write(change)
    }

    pub(super) fn set_recipe(&mut self, batch: u32, recipe: &Recipe) -> Result<()> {
        let mut change = Change::default();
        put_recipe(&mut change, batch, recipe)?;
        self.write(change)
    }

    /// Each line ends with a newline. Returns the index after the last.
    pub(super) fn add_lines(
        &mut self,
        batch: u32,
        mut first: u32,
        mut lines: &[u8],
    ) -> Result<u32> {
        self.ensure_room()?;
        let mut change = Change::default();
        while !lines.is_empty() {
            let end = lines.iter().skip(BLOCK).position(|&byte| byte == b'\n');
            let block;
            (block, lines) = lines.split_at(end.map_or(lines.len(), |end| BLOCK + end + 1));
            change.add(ADD_LINES, &[&key(batch, first), &block]);
            first += block.iter().map(|&byte| u32::from(byte == b'\n')).sum::<u32>();
        }
        self.write(change).map(|()| first)
    }

    pub(super) fn seal(&mut self, batch: u32, tasks: u32) -> Result<()> {
        self.write(Change::of("UPDATE batches SET tasks = ? WHERE id = ?", &[&tasks, &batch]))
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
        line.map(Vec::as_slice).with_context(|| self.file.damaged("a line is missing"))
    }

    /// Their ids, the oldest first.
    pub(super) fn batches(&self, only_open: bool) -> Result<Vec<u32>> {
        let all = "SELECT id FROM batches WHERE tasks IS NOT NULL
            AND (NOT ? OR NOT is_cancelled AND succeeded + failed < tasks) ORDER BY id";
        self.with(|sql| sql.prepare(all)?.query_map([only_open], |row| row.get(0))?.collect())
    }

    pub(super) fn batch(&self, id: u32) -> Result<Option<BatchRow>> {
        let one = "SELECT recipe, attributes, submitted, tasks, succeeded, failed, is_cancelled, coalesce(below, tasks)
            FROM batches LEFT JOIN cleared ON batch = id WHERE id = ? AND tasks IS NOT NULL";
        let row = self.with(|sql| {
            sql.prepare_cached(one)?.query_row([id], |row| row.try_into()).optional()
        })?;
        let Some((recipe, attributes, submitted, tasks, succeeded, failed, is_cancelled, cleared)) =
            row
        else {
            return Ok(None);
        };
        let recipe = serde_json::from_str(String::as_str(&recipe))
            .map_err(|error| self.file.damaged(error))?;
        let (attributes, tally) = (AttributeList(attributes), Tally { tasks, succeeded, failed });
        Ok(Some(BatchRow { id, recipe, attributes, submitted, tally, is_cancelled, cleared }))
    }

    /// The key of the batch with that id, at the server of member `own`.
    pub(super) fn find(&self, id: BatchId, own: MemberId) -> Result<Option<u32>> {
        if self.batch(id.number)?.is_some_and(|it| it.recipe.batch_id(it.id, own) == id) {
            return Ok(Some(id.number));
        }
        let brought = self.batches_with(&format!(r#""number":{},"#, id.number))?;
        Ok(brought
            .into_iter()
            .find(|(key, recipe)| recipe.batch_id(*key, own) == id)
            .map(|it| it.0))
    }

    /// Those whose recipes, as JSON, hold `text`.
    fn batches_with(&self, text: &str) -> Result<Vec<(u32, Recipe)>> {
        let some = "SELECT id FROM batches WHERE instr(recipe, ?)";
        let keys: Vec<u32> =
            self.with(|sql| sql.prepare(some)?.query_map([text], |row| row.get(0))?.collect())?;
        let rows = keys.into_iter().filter_map(|key| self.batch(key).transpose());
        rows.map(|row| row.map(|row| (row.id, row.recipe))).collect()
    }

    fn fact(&self, name: &str) -> Result<Option<String>> {
        let one = "SELECT value FROM queue_facts WHERE name = ?";
        self.with(|sql| sql.query_row(one, [name], |row| row.get(0)).optional())
    }

    /// `None` if it was never said, as by the first release.
    pub(super) fn agents(&self) -> Result<Option<Vec<Whereabouts>>> {
        let agents = self.fact("agents")?.map(|json| serde_json::from_str(&json));
        agents.transpose().map_err(|error| self.file.damaged(error))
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

    pub(super) fn cancel(&mut self, batch: u32, recipe: &Recipe) -> Result<()> {
        let mut change = Change::of("UPDATE batches SET is_cancelled = 1 WHERE id = ?", &[&batch]);
        put_recipe(&mut change, batch, recipe)?;
        self.write(change)
    }

    /// Makes its failed tasks pending, and takes back a cancellation.
    pub(super) fn retry(&mut self, batch: u32, recipe: &Recipe) -> Result<()> {
        let again = "UPDATE tasks SET state = 0, failures = 0, losses = 0 WHERE key BETWEEN ? AND ? AND state = 3";
        let mut change = Change::of(again, &[&key(batch, 0), &key(batch, u32::MAX)]);
        change.add("UPDATE batches SET is_cancelled = 0, failed = 0 WHERE id = ?", &[&batch]);
        put_recipe(&mut change, batch, recipe)?;
        self.write(change)
    }

    pub(super) fn remove(&mut self, batch: u32) -> Result<()> {
        let mut change = Change::of("DELETE FROM batches WHERE id = ?", &[&batch]);
        change.add("DELETE FROM cleared WHERE batch = ?", &[&batch]);
        for table in ["tasks", "lines"] {
            let rows = format!("DELETE FROM {table} WHERE key BETWEEN ? AND ?");
            change.add(&rows, &[&key(batch, 0), &key(batch, u32::MAX)]);
        }
        self.write(change)
    }
}

pub(super) fn put_task(change: &mut Change, Entry { batch, row, logs: [out, err] }: &Entry) {
    let [out_cut, err_cut] = [out.cut, err.cut].map(|cut| i64::try_from(cut).unwrap_or(i64::MAX));
    let (key, state) = (key(*batch, row.index), row.state as u8);
    let TaskRow { attempts, failures, losses, member, exit_code, duration_us, cause, .. } = row;
    change.add(
        PUT_TASK,
        &[
            &key,
            &state,
            attempts,
            failures,
            losses,
            member,
            exit_code,
            duration_us,
            cause,
            &out_cut,
            &err_cut,
            &out.bytes,
            &err.bytes,
        ],
    );
}

pub(super) fn put_recipe(change: &mut Change, batch: u32, recipe: &Recipe) -> Result<()> {
    let recipe = serde_json::to_string(recipe)?;
    change.add("UPDATE batches SET recipe = ? WHERE id = ?", &[&recipe, &batch]);
    Ok(())
}

/// Its output stays as it is.
pub(super) fn put_state(change: &mut Change, batch: u32, row: &TaskRow) {
    let TaskRow { index, state, attempts, member, cause, .. } = row;
    let set = "INSERT INTO tasks VALUES (?1, ?2, ?3, 0, 0, ?4, NULL, NULL, ?5, 0, 0, x'', x'')
        ON CONFLICT DO UPDATE SET state = ?2, attempts = ?3, failures = 0, losses = 0, member = ?4, cause = ?5";
    change.add(set, &[&key(batch, *index), &(*state as u8), attempts, member, cause]);
}

pub(super) fn put_tally(change: &mut Change, batch: u32, tally: Tally) {
    let count = "UPDATE batches SET succeeded = ?, failed = ? WHERE id = ?";
    change.add(count, &[&tally.succeeded, &tally.failed, &batch]);
}

pub(super) fn clear(change: &mut Change, batch: u32, below: u32) {
    change.add("INSERT OR REPLACE INTO cleared VALUES (?, ?)", &[&batch, &below]);
}

pub(super) fn put_agents<'a>(change: &mut Change, agents: impl Iterator<Item = &'a Whereabouts>) {
    let json = serde_json::to_string(&agents.collect::<Vec<_>>()).expect("it has no map");
    put_fact(change, "agents", &json);
}

fn put_fact(change: &mut Change, name: &str, value: &str) {
    change.add("INSERT OR REPLACE INTO queue_facts VALUES (?, ?)", &[&name, &value]);
}
