//! A database file of ours: checking it before it is written to, and saying what its failures mean.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use meshd_base::remedy;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags};

/// "mesh"
const APPLICATION_ID: i32 = 0x6d65_7368;
const SCHEMA_VERSION: i32 = 1;
/// A file beside it that only holds room.
const SPARE: &str = "spare-room";
const SPARE_LEN: usize = 256 << 10;

pub(crate) struct Sqlite {
    pub connection: Connection,
    pub path: PathBuf,
    /// What messages call it.
    title: &'static str,
}

/// For as long as the file is open, no other member's server writes in that directory.
pub(crate) fn lock_directory(dir: &Path) -> Result<File> {
    meshd_base::run_dir::make_private(dir)?;
    let lock = File::open(dir)?;
    crate::supervise::retry_briefly(|| Ok(lock.try_lock()?)).map_err(|_| {
        anyhow!("another member keeps its queue in {dir:?}; give each daemon its own --state-dir")
    })?;
    Ok(lock)
}

impl Sqlite {
    fn connect(path: &Path, title: &'static str, flags: OpenFlags) -> Result<Self> {
        let connection = Connection::open_with_flags(path, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX);
        let connection = connection.map_err(|error| explain(title, path, &error))?;
        let this = Self { connection, path: path.into(), title };
        this.with(|sql| sql.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true))?;
        Ok(this)
    }

    pub(crate) fn read(path: &Path, title: &'static str) -> Result<Self> {
        Self::connect(path, title, OpenFlags::SQLITE_OPEN_READ_ONLY)
    }

    /// It writes nothing to a file that it has not found sound. A new one gets `schema`.
    pub(crate) fn open(path: &Path, title: &'static str, schema: &str) -> Result<Self> {
        check_start(path, title)?;
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE;
        let this = Self::connect(path, title, flags)?;
        let is_new = this.check()?;
        let modes = "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL";
        this.with(|sql| sql.execute_batch(modes))?;
        if is_new {
            let mark = format!(
                "PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {SCHEMA_VERSION}"
            );
            this.write(|sql| sql.execute_batch(schema).and_then(|()| sql.execute_batch(&mark)))?;
            // The directories may be as new as the file.
            path.ancestors().skip(1).for_each(|it| _ = File::open(it).and_then(|it| it.sync_all()));
        }
        Ok(this)
    }

    /// Says whether it is empty.
    pub(crate) fn check(&self) -> Result<bool> {
        let path = &self.path;
        check_start(path, self.title)?;
        let facts = "SELECT *, (SELECT count(*) FROM sqlite_schema)
            FROM pragma_quick_check(1), pragma_application_id, pragma_user_version";
        let (verdict, id, version, tables): (String, i32, i32, i32) =
            self.with(|sql| sql.query_row(facts, [], |row| row.try_into()))?;
        ensure!(verdict == "ok", self.damaged(verdict.lines().last().unwrap_or_default()));
        ensure!(
            tables == 0 || id == APPLICATION_ID,
            "{path:?} is another program's database; move it away"
        );
        ensure!(
            version <= SCHEMA_VERSION,
            "a later release of mesh wrote {path:?} (schema {version}); run that"
        );
        Ok(tables == 0)
    }

    pub(crate) fn has_table(&self, name: &str) -> Result<bool> {
        self.with(|sql| sql.table_exists(None, name))
    }

    /// For a reader. If the file lacks `table`, it gets the empty tables of `script` in memory.
    pub(crate) fn stand_in_for(&self, table: &str, script: &str) -> Result<()> {
        let temporary = script.replace("CREATE TABLE", "CREATE TEMP TABLE");
        match self.has_table(table)? {
            true => Ok(()),
            false => self
                .with(|sql| sql.execute_batch(&format!("PRAGMA temp_store = MEMORY; {temporary}"))),
        }
    }

    pub(crate) fn with<T>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T> {
        work(&self.connection).map_err(|error| self.explain(&error))
    }

    /// As one transaction.
    pub(crate) fn write<T>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T> {
        let Self { path, title, .. } = self;
        ensure!(fs::exists(path)?, "{title} {path:?} was removed; restart the daemon");
        self.with(|sql| {
            let transaction = sql.unchecked_transaction()?;
            work(&transaction).and_then(|done| transaction.commit().map(|()| done))
        })
    }

    pub(crate) fn explain(&self, error: &rusqlite::Error) -> anyhow::Error {
        let Self { path, title, .. } = self;
        match self.system_error(error) {
            Some(cause) => anyhow!(remedy::corrected(&format!(
                "cannot use {title} {path:?}: {cause}; see whether its disk is sound and writable"
            ))),
            None => explain(title, path, error),
        }
    }

    /// What lies behind SQLite's "disk I/O error", such as a limit on files' sizes.
    #[expect(unsafe_code)]
    fn system_error(&self, error: &rusqlite::Error) -> Option<io::Error> {
        // SAFETY: the connection is open, and the call only reads a number from it.
        let number = unsafe { rusqlite::ffi::sqlite3_system_errno(self.connection.handle()) };
        let is_behind = error.sqlite_error_code() == Some(ErrorCode::SystemIoFailure);
        (is_behind && number != 0).then(|| io::Error::from_raw_os_error(number))
    }

    pub(crate) fn damaged(&self, sign: impl Display) -> anyhow::Error {
        damaged(self.title, &self.path, sign)
    }

    /// Says whether it has all of it. If not, it takes none.
    pub(crate) fn set_room_aside(&self) -> bool {
        let spare = self.path.with_file_name(SPARE);
        let is_there = spare.metadata().is_ok_and(|it| it.len() == SPARE_LEN as u64);
        is_there
            || fs::write(&spare, vec![0; SPARE_LEN]).inspect_err(|_| self.free_spare_room()).is_ok()
    }

    pub(crate) fn free_spare_room(&self) {
        let _ = fs::remove_file(self.path.with_file_name(SPARE));
    }

    /// Moves SQLite's own log into the file.
    pub(crate) fn settle(&self) {
        let _ = self.with(|sql| sql.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)"));
    }

    /// Gives the room of what was removed back to the disk.
    pub(crate) fn shrink(&self) {
        let _ = self.with(|sql| {
            // A file from the first release has to be written anew once, before it can do without.
            match sql.query_row("PRAGMA auto_vacuum", [], |row| row.get(0))? {
                0 => sql.execute_batch("VACUUM"),
                _ => sql.prepare("PRAGMA incremental_vacuum")?.query_map([], |_| Ok(()))?.collect(),
            }
        });
        self.settle();
    }
}

/// SQLite would take the first page from its log, and in time write it over this one.
fn check_start(path: &Path, title: &str) -> Result<()> {
    let mut start = Vec::new();
    let _ = File::open(path).and_then(|file| file.take(16).read_to_end(&mut start));
    let is_sound = start.is_empty() || start == b"SQLite format 3\0";
    ensure!(is_sound, damaged(title, path, "it is not a database"));
    Ok(())
}

fn explain(title: &str, path: &Path, error: &rusqlite::Error) -> anyhow::Error {
    match error.sqlite_error_code() {
        Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt) => damaged(title, path, error),
        Some(ErrorCode::DiskFull) => {
            anyhow!("the disk of {title} {path:?} is full; make room there")
        }
        _ => anyhow!(
            "cannot use {title} {path:?}: {error}; see whether its disk is full or read-only, and make room"
        ),
    }
}

fn damaged(title: &str, path: &Path, sign: impl Display) -> anyhow::Error {
    anyhow!(
        "{title} {path:?} is damaged ({sign}), and is left as it is; restore it, or move it away \
         with its -wal file"
    )
}
