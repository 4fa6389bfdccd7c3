//! The database's side of bringing a member's own queue into the fleet's record.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{ADD_LINES, Database, PUT_TASK, TITLE, Tally, key, put_fact};
use crate::queue::recipe::Recipe;
use crate::record::Change;
use crate::record::sqlite::Sqlite;

/// Beside the file: the token under which it is joining, and the same once it has.
const JOINING: &str = "joining";
const JOINED: &str = "joined";

/// Where a member keeps its queue while it has no record with others.
pub(in crate::queue) struct OwnFile {
    pub path: PathBuf,
}

/// A batch on its way. Its attributes follow as a block.
#[derive(Serialize, Deserialize)]
pub(in crate::queue) struct Stored {
    pub number: u32,
    pub recipe: Recipe,
    pub submitted: String,
    pub tally: Tally,
    pub is_cancelled: bool,
    pub cleared: u32,
}

impl OwnFile {
    /// One that has joined stays as it is, so a member that is alone again gets the next name.
    pub(in crate::queue) fn in_directory(dir: &Path) -> Self {
        let names = ["queue.db".into()].into_iter().chain((2..).map(|it| format!("queue-{it}.db")));
        let mut paths = names.map(|name: String| dir.join(name));
        Self {
            path: paths
                .find(|it| !it.with_extension(JOINED).exists())
                .expect("the names do not end"),
        }
    }

    pub(in crate::queue) fn read(&self, why: String) -> Result<Database> {
        let file = Sqlite::read(&self.path, TITLE)?;
        file.check()?;
        Database::open_copy(file, why)
    }

    /// The same at each try, so that nothing joins twice.
    pub(in crate::queue) fn token(&self) -> Result<String> {
        let path = self.path.with_extension(JOINING);
        if let Some(token) = fs::read_to_string(&path).ok().filter(|it| !it.is_empty()) {
            return Ok(token);
        }
        let token = hex::encode(meshd_base::random::bytes::<8>());
        let write = || {
            let mut file = File::create(&path)?;
            file.write_all(token.as_bytes())?;
            file.sync_all()?;
            File::open(path.parent().unwrap_or(&path))?.sync_all()
        };
        write().map(|()| token).with_context(|| format!("cannot write {path:?}; make room there"))
    }

    pub(in crate::queue) fn set_joined(&self) -> Result<()> {
        Ok(fs::rename(self.path.with_extension(JOINING), self.path.with_extension(JOINED))?)
    }
}

impl Database {
    /// Gives `emit` the changes that put a batch's lines and tasks under the key `to`.
    pub(in crate::queue) fn copy_rows(
        &self,
        from: u32,
        to: u32,
        emit: &mut dyn FnMut(Change) -> Result<()>,
    ) -> Result<()> {
        let columns = "state, attempts, failures, losses, member, exit_code, duration_us, cause, stdout_cut, stderr_cut, stdout, stderr";
        let (shift, first, last) = (key(to, 0) - key(from, 0), key(from, 0), key(from, u32::MAX));
        for (table, columns, insert) in [("lines", "text", ADD_LINES), ("tasks", columns, PUT_TASK)]
        {
            let query = format!(
                "SELECT key + {shift}, {columns} FROM {table} WHERE key BETWEEN {first} AND {last}"
            );
            Change::copy_rows(&mut self.file.connection.prepare(&query)?, insert, emit)?;
        }
        Ok(())
    }

    pub(in crate::queue) fn has_joined(&self, token: &str) -> Result<bool> {
        Ok(self.fact(&format!("joined {token}"))?.is_some())
    }

    /// No later batch gets a number that this queue has given out.
    pub(in crate::queue) fn set_joined(&mut self, token: &str, last_key: u32) -> Result<()> {
        let last_key = last_key.max(self.last_key()?);
        let mut change = Change::of("DELETE FROM sqlite_sequence WHERE name = 'batches'", &[]);
        change.add("INSERT INTO sqlite_sequence VALUES ('batches', ?)", &[&last_key]);
        put_fact(&mut change, &format!("joined {token}"), "");
        self.write(change)
    }

    /// Each batch's `joined_as`, where it has one.
    pub(in crate::queue) fn joined_batches(&self) -> Result<HashSet<String>> {
        Ok(self
            .batches_with(r#""joined_as":""#)?
            .into_iter()
            .filter_map(|(_, it)| it.joined_as)
            .collect())
    }
}
