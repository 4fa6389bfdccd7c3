//! A member's store: each content once, by its hash, for as long as a hold names it.
//!
//! Several helpers use it at once. A transfer takes its hold before it looks at what is there, and
//! contents go only in the transaction that drops their last hold. So what it has seen stays.

mod contents;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use meshd_base::run_dir;
use rusqlite::{Connection, ErrorCode, OptionalExtension, TransactionBehavior, params};
use rustix::fs::{FallocateFlags, fallocate};
use serde::{Deserialize, Serialize};

pub(super) use contents::Deposit;

use super::manifest::{Hash, Manifest};
use super::partial::Partial;
use super::transfer::SMALL;

pub(super) const DATABASE: &str = "contents.db";
const LARGE: &str = "large";
/// SQLite needs room even to read, so `mesh gc` gets this much on a full disk.
const RESERVE: &str = "reserve";
const RESERVE_LEN: u64 = 1 << 20;
const SCHEMA_VERSION: i32 = 1;
/// Another helper may be writing to a slow disk.
const BUSY_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) fn directory(state_dir: &Path) -> PathBuf {
    state_dir.join("store")
}

/// Keeps the contents of one manifest. A new hold of the same name replaces the old.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Hold {
    /// A job's id, `BATCH/TASK`, the name of a batch's snapshot, or that of a directory's copy.
    pub owner: String,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// What a job or a batch runs.
    Snapshot,
    /// A directory's latest snapshot, so that the next one sends only what has changed.
    Latest,
    /// What this member has supplied for the next cut.
    Supply(usize),
    /// A later cut has a higher number.
    Cut(u64),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Held {
    pub hold: Hold,
    pub manifest: Hash,
    pub size: u64,
    pub age: Duration,
    pub is_whole: bool,
}

pub(super) struct Store {
    connection: Connection,
    directory: PathBuf,
}

fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().cast_signed()
}

fn explain(directory: &Path, error: anyhow::Error) -> anyhow::Error {
    let Some(cause) = error.downcast_ref::<rusqlite::Error>() else { return error };
    match cause.sqlite_error_code() {
        Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt) => {
            anyhow!("the store {directory:?} is damaged ({cause}); move it away")
        }
        code if code == Some(ErrorCode::DiskFull) || is_disk_full(directory) => anyhow!(
            "the disk of the store {directory:?} is full; make room there, or run `mesh gc`"
        ),
        _ => anyhow!(
            "cannot use the store {directory:?}: {cause}; see whether its disk is read-only, and \
             raise `ulimit -f` and `ulimit -n`"
        ),
    }
}

fn is_disk_full(directory: &Path) -> bool {
    rustix::fs::statvfs(directory).is_ok_and(|it| it.f_bavail * it.f_frsize < RESERVE_LEN)
}

pub(super) fn give_up_reserve_if_full(state_dir: &Path) {
    let directory = directory(state_dir);
    if is_disk_full(&directory) {
        let _ = fs::remove_file(directory.join(RESERVE));
    }
}

impl Store {
    pub(super) fn exists(state_dir: &Path) -> bool {
        directory(state_dir).join(DATABASE).exists()
    }

    pub(super) fn open(state_dir: &Path) -> Result<Self> {
        let directory = directory(state_dir);
        run_dir::make_private(&directory.join(LARGE))?;
        let connect = || {
            // SQLite does not wait for another process while it sets up its log.
            let lock = File::open(&directory)?;
            lock.lock()?;
            let connection = Connection::open(directory.join(DATABASE))?;
            connection.busy_timeout(BUSY_TIMEOUT)?;
            connection.execute_batch("PRAGMA synchronous = FULL; PRAGMA cache_size = -16000")?;
            let version: i32 =
                connection.pragma_query_value(None, "user_version", |it| it.get(0))?;
            ensure!(
                version <= SCHEMA_VERSION,
                "the store {directory:?} is from a later release of mesh; upgrade this member"
            );
            if version == 0 {
                connection.execute_batch(&format!(
                    "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; BEGIN; {} \
                     PRAGMA user_version = {SCHEMA_VERSION}; COMMIT",
                    include_str!("schema.sql")
                ))?;
                for above in directory.ancestors().skip(1).take(2) {
                    File::open(above)?.sync_all()?;
                }
            }
            Ok(connection)
        };
        let connection = connect().map_err(|error| explain(&directory, error))?;
        Ok(Self { connection, directory })
    }

    pub(super) fn large_directory(&self) -> PathBuf {
        self.directory.join(LARGE)
    }

    fn query<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        work(&self.connection).map_err(|error| explain(&self.directory, error))
    }

    /// One transaction, which is on disk when this returns.
    fn write<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        self.query(|sql| {
            let change = rusqlite::Transaction::new_unchecked(sql, TransactionBehavior::Immediate)?;
            let outcome = work(&change)?;
            change.commit()?;
            Ok(outcome)
        })
    }

    fn keep_reserve(&self) {
        if let Ok(reserve) = File::create_new(self.directory.join(RESERVE))
            && fallocate(&reserve, FallocateFlags::empty(), 0, RESERVE_LEN).is_err()
        {
            let _ = fs::remove_file(self.directory.join(RESERVE));
        }
    }

    /// Returns the manifest's hash, and whether all its contents are known to be here.
    fn hold(&self, holds: &[Hold], manifest: &Manifest) -> Result<(Hash, bool)> {
        let bytes = manifest.encode();
        let hash = Hash::of(&bytes);
        self.keep_reserve();
        self.write(|sql| {
            let add = "INSERT OR IGNORE INTO manifests VALUES (?, ?, ?)";
            if sql.execute(add, params![hash.0, manifest.size().cast_signed(), bytes])? == 1 {
                let mut count = sql.prepare(
                    "INSERT INTO uses VALUES (?, 1) ON CONFLICT DO UPDATE SET count = count + 1",
                )?;
                for (content, _) in sorted_contents(manifest) {
                    count.execute([content.0])?;
                }
            }
            let is_complete =
                sql.prepare("SELECT 1 FROM complete WHERE manifest = ?")?.exists([hash.0])?;
            for hold in holds {
                let replaced = take_hold(sql, hold)?;
                let (owner, purpose) = key(hold);
                let add = "INSERT INTO holds VALUES (?, ?, ?, ?, ?)";
                sql.execute(add, params![owner, purpose, hash.0, now(), is_complete])?;
                replaced.map_or(Ok(()), |manifest| self.forget_if_unheld(sql, manifest))?;
            }
            Ok((hash, is_complete))
        })
    }

    pub(super) fn release(&self, holds: &[Hold]) -> Result<()> {
        self.write(|sql| {
            holds.iter().try_for_each(|hold| {
                take_hold(sql, hold)?.map_or(Ok(()), |it| self.forget_if_unheld(sql, it))
            })
        })
    }

    fn forget_if_unheld(&self, sql: &Connection, hash: Hash) -> Result<()> {
        if sql.prepare("SELECT 1 FROM holds WHERE manifest = ?")?.exists([hash.0])? {
            return Ok(());
        }
        // What a damaged manifest named can no longer be found, and stays.
        let manifest = self.manifest(hash).unwrap_or_default();
        sql.execute("DELETE FROM manifests WHERE hash = ?", [hash.0])?;
        sql.execute("DELETE FROM complete WHERE manifest = ?", [hash.0])?;
        let mut count = sql.prepare("UPDATE uses SET count = count - 1 WHERE hash = ?")?;
        let mut forget = sql.prepare("DELETE FROM uses WHERE hash = ? AND count = 0")?;
        for (content, len) in sorted_contents(&manifest) {
            count.execute([content.0])?;
            if forget.execute([content.0])? == 1 {
                self.remove_content(content, len)?;
            }
        }
        Ok(())
    }

    fn remove_content(&self, hash: Hash, len: u64) -> Result<()> {
        if len <= SMALL {
            self.connection
                .prepare_cached("DELETE FROM small WHERE hash = ?")?
                .execute([hash.0])?;
        } else {
            let _ = fs::remove_file(self.large_directory().join(hash.to_string()));
            Partial::discard(&self.large_directory(), hash);
        }
        Ok(())
    }

    /// Those whose owner starts with `prefix`.
    pub(super) fn holds(&self, prefix: &str) -> Result<Vec<Held>> {
        self.query(|sql| {
            let mut select = sql.prepare(
                "SELECT owner, purpose, manifest, size, made, is_whole
                 FROM holds JOIN manifests ON manifest = hash
                 WHERE owner >= ?1 AND owner < ?1 || char(127)",
            )?;
            let rows = select.query_map([prefix], |row| row.try_into())?;
            rows.map(|row| {
                let (owner, purpose, manifest, size, made, is_whole): (_, String, _, i64, i64, _) =
                    row?;
                let hold = Hold { owner, purpose: serde_json::from_str(&purpose)? };
                let age = Duration::from_secs((now() - made).try_into().unwrap_or(0));
                Ok(Held {
                    hold,
                    manifest: Hash(manifest),
                    size: size.cast_unsigned(),
                    age,
                    is_whole,
                })
            })
            .collect()
        })
    }

    pub(super) fn manifest(&self, hash: Hash) -> Result<Manifest> {
        let select = "SELECT bytes FROM manifests WHERE hash = ?";
        let bytes: Option<Vec<u8>> =
            self.query(|sql| Ok(sql.query_row(select, [hash.0], |row| row.get(0)).optional()?))?;
        let bytes = bytes.with_context(|| format!("the store {:?} lacks them", self.directory))?;
        ensure!(Hash::of(&bytes) == hash, "a list of files in {:?} is damaged", self.directory);
        Manifest::decode(&bytes)
    }
}

fn key(hold: &Hold) -> (&str, String) {
    (&hold.owner, serde_json::to_string(&hold.purpose).expect("it has no map"))
}

/// Removes it, and gives its manifest.
fn take_hold(sql: &Connection, hold: &Hold) -> Result<Option<Hash>> {
    let remove = "DELETE FROM holds WHERE owner = ? AND purpose = ? RETURNING manifest";
    Ok(sql.query_row(remove, key(hold), |row| row.get(0).map(Hash)).optional()?)
}

/// In the order of the index, so that each of its pages is visited once.
fn sorted_contents(manifest: &Manifest) -> Vec<(Hash, u64)> {
    let mut contents: Vec<_> = manifest.files().map(|(_, file)| (file.hash, file.len)).collect();
    contents.sort_unstable();
    contents.dedup();
    contents
}
