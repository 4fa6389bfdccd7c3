//! The detached jobs and the drains in the fleet's record.

use std::path::Path;
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow};
use rusqlite::{Connection, OptionalExtension};
use serde::de::DeserializeOwned;

use crate::exec::AttributeList;
use crate::jobs::coordinator::custody::{Progress, Submission};
use crate::jobs::record::{Record as JobRecord, Summary};
use crate::record::sqlite::Sqlite;
use crate::record::{self, Change, Record};
use crate::supervise::lease::Mandate;

pub(super) struct Table {
    file: Mutex<Sqlite>,
    /// Or why nothing can be changed.
    writer: Result<Record, String>,
}

pub(super) struct Row {
    pub ticket: u64,
    pub signal: Option<u8>,
    pub record: JobRecord,
    pub progress: Progress,
    pub submission: Submission,
    pub attributes: AttributeList,
}

fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("it has no map")
}

impl Table {
    pub(super) fn open(record: &Record) -> Result<Self> {
        let file = record.read()?;
        if !file.has_table("jobs")? {
            let mut change = Change::default();
            change.add_script(include_str!("schema.sql"));
            record.commit(change)?;
        }
        Ok(Self { file: file.into(), writer: Ok(record.clone()) })
    }

    pub(super) fn open_copy(record: &Record, why: &str) -> Result<Self> {
        Self::of_copy(record.read().map_err(|_| anyhow!("{why}"))?, why)
    }

    /// This member's copy, for a process that has no part in the record.
    pub(super) fn peek(state_dir: &Path) -> Result<Self> {
        Self::of_copy(record::read(state_dir)?, "")
    }

    fn of_copy(file: Sqlite, why: &str) -> Result<Self> {
        file.stand_in_for("jobs", include_str!("schema.sql"))?;
        Ok(Self { file: file.into(), writer: Err(why.into()) })
    }

    pub(super) fn writer(&self) -> Result<&Record> {
        self.writer.as_ref().map_err(|why| anyhow!("{why}"))
    }

    pub(super) fn mandate(&self) -> Result<Mandate> {
        self.writer().map(Record::mandate)
    }

    fn with<T>(&self, work: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        self.file.lock().expect("nobody panics").with(work)
    }

    fn parse<T: DeserializeOwned>(&self, json: &str) -> Result<T> {
        serde_json::from_str(json)
            .map_err(|error| self.file.lock().expect("nobody panics").damaged(error))
    }

    /// In the order of their submission.
    pub(super) fn summaries(&self, only_open: bool) -> Result<Vec<Summary>> {
        let some = "SELECT summary FROM jobs WHERE NOT (? AND is_over) ORDER BY ticket";
        let rows: Vec<String> = self
            .with(|sql| sql.prepare(some)?.query_map([only_open], |row| row.get(0))?.collect())?;
        rows.iter().map(|row| self.parse(row)).collect()
    }

    pub(super) fn row(&self, job: &str) -> Result<Row> {
        let one = "SELECT ticket, signal, record, progress, submission, attributes FROM jobs WHERE id = ?";
        let row = self.with(|sql| {
            sql.prepare_cached(one)?.query_row([job], |row| row.try_into()).optional()
        })?;
        let (ticket, signal, record, progress, submission, attributes): (
            i64,
            _,
            String,
            String,
            String,
            _,
        ) = row.with_context(|| format!("the record of job {job} is gone"))?;
        Ok(Row {
            ticket: ticket.cast_unsigned(),
            signal,
            record: self.parse(&record)?,
            progress: self.parse(&progress)?,
            submission: self.parse(&submission)?,
            attributes: AttributeList(attributes),
        })
    }

    pub(super) fn add(&self, row: &Row) -> Result<()> {
        let Row { ticket, record, progress, submission, attributes, .. } = row;
        self.writer()?.ensure_room()?;
        let texts = [json(&record.summary), json(record), json(progress), json(submission)];
        self.writer()?.commit(Change::of(
            "INSERT INTO jobs VALUES (?, ?, 0, NULL, ?, ?, ?, ?, ?)",
            &[
                &record.summary.id,
                &ticket.cast_signed(),
                &texts[0],
                &texts[1],
                &texts[2],
                &texts[3],
                &attributes.0,
            ],
        ))
    }

    pub(super) fn update(&self, record: &JobRecord, progress: &Progress) -> Result<()> {
        let update = "UPDATE jobs SET is_over = ?1, summary = ?2, record = ?3, progress = ?4,
            attributes = iif(?1, x'', attributes) WHERE id = ?5";
        let Summary { id, ended, .. } = &record.summary;
        let values: [&dyn record::Value; 5] =
            [&ended.is_some(), &json(&record.summary), &json(record), &json(progress), id];
        self.writer()?.commit(Change::of(update, &values))
    }

    pub(super) fn set_signal(&self, job: &str, signal: u8) -> Result<()> {
        self.writer()?
            .commit(Change::of("UPDATE jobs SET signal = ? WHERE id = ?", &[&signal, &job]))
    }

    pub(super) fn drain(&self, host: &str) -> Result<Option<bool>> {
        let one = "SELECT is_drained FROM drains WHERE host = ?";
        self.with(|sql| sql.query_row(one, [host], |row| row.get(0)).optional())
    }

    pub(super) fn set_drain(&self, host: &str, is_drained: bool) -> Result<()> {
        self.writer()?.commit(Change::of(
            "REPLACE INTO drains VALUES (?, ?)",
            &[&host.to_owned(), &is_drained],
        ))
    }

    pub(super) fn remove(&self, job: &str) -> Result<()> {
        self.writer()?.commit(Change::of("DELETE FROM jobs WHERE id = ? AND is_over", &[&job]))
    }
}
