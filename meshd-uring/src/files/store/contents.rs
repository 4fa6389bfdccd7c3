//! The store as the source and as the destination of a transfer.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use rusqlite::{OptionalExtension, params};

use super::{Hold, Store};
use crate::files::manifest::{FileInfo, Hash, Manifest};
use crate::files::partial::Partial;
use crate::files::transfer::{Output, SMALL, Sink, Source, read_range};

/// The bytes of small contents that go into one transaction.
const BATCH: usize = 16 << 20;

impl Store {
    fn large(&self, hash: Hash) -> PathBuf {
        self.large_directory().join(hash.to_string())
    }

    fn open_large(&self, file: &FileInfo) -> Option<File> {
        let open = File::open(self.large(file.hash)).ok()?;
        (open.metadata().ok()?.len() == file.len).then_some(open)
    }

    fn has(&self, file: &FileInfo) -> Result<bool> {
        if file.len > SMALL {
            return Ok(self.open_large(file).is_some());
        }
        let select = "SELECT 1 FROM small WHERE hash = ?";
        self.query(|sql| Ok(sql.prepare_cached(select)?.exists([file.hash.0])?))
    }

    /// Says whether the content was here and sound.
    fn read_checked(&self, file: &FileInfo, from: u64, to: Output<'_>) -> Result<bool> {
        if file.len <= SMALL {
            let bytes: Option<Vec<u8>> = self.query(|sql| {
                let mut select = sql.prepare_cached("SELECT bytes FROM small WHERE hash = ?")?;
                Ok(select.query_row([file.hash.0], |row| row.get(0)).optional()?)
            })?;
            let Some(bytes) = bytes.filter(|it| Hash::of(it) == file.hash) else {
                return Ok(false);
            };
            return to(&bytes).map(|()| true);
        }
        let Some(open) = self.open_large(file) else { return Ok(false) };
        let mut hasher = blake3::Hasher::new();
        let (mut at, mut is_taken) = (0, true);
        let read = read_range(&open, 0..file.len, &mut |bytes| {
            let skipped = usize::try_from(from.saturating_sub(at))?.min(bytes.len());
            at += bytes.len() as u64;
            hasher.update(bytes);
            // Before the last bytes leave, so that the receiver hears of damage from us.
            ensure!(at < file.len || Hash::from(hasher.finalize()) == file.hash);
            to(&bytes[skipped..]).inspect_err(|_| is_taken = false)
        });
        if is_taken { Ok(read.is_ok()) } else { read.map(|()| true) }
    }
}

impl Source for Store {
    /// A damaged content is removed, so that the next transfer brings it again.
    fn read(&mut self, path: &OsStr, file: &FileInfo, from: u64, to: Output<'_>) -> Result<()> {
        if self.read_checked(file, from, to)? {
            return Ok(());
        }
        self.write(|sql| {
            sql.execute("DELETE FROM complete", [])?;
            self.remove_content(file.hash, file.len)
        })?;
        bail!("the copy of {path:?} in the store {:?} is damaged or missing", self.directory)
    }
}

/// One transfer into the store.
pub(in crate::files) struct Deposit {
    store: Store,
    manifest: Hash,
    is_complete: bool,
    unwritten: Vec<(Hash, Vec<u8>)>,
    unwritten_len: usize,
}

impl Deposit {
    pub(in crate::files) fn begin(
        store: Store,
        holds: &[Hold],
        manifest: &Manifest,
    ) -> Result<Self> {
        let (manifest, is_complete) = store.hold(holds, manifest)?;
        Ok(Self { store, manifest, is_complete, unwritten: Vec::new(), unwritten_len: 0 })
    }

    fn write_small(&mut self, is_last: bool) -> Result<()> {
        let unwritten = std::mem::take(&mut self.unwritten);
        self.unwritten_len = 0;
        self.store.write(|sql| {
            // The hold may have been released meanwhile.
            let mut add = sql
                .prepare("INSERT OR IGNORE INTO small SELECT hash, ?2 FROM uses WHERE hash = ?1")?;
            for (hash, bytes) in unwritten {
                add.execute(params![hash.0, bytes])?;
            }
            if is_last {
                let mark =
                    "INSERT OR IGNORE INTO complete SELECT hash FROM manifests WHERE hash = ?";
                sql.execute(mark, [self.manifest.0])?;
                sql.execute("UPDATE holds SET is_whole = 1 WHERE manifest = ?", [self.manifest.0])?;
            }
            Ok(())
        })
    }
}

impl Source for Deposit {
    fn read(&mut self, path: &OsStr, file: &FileInfo, from: u64, to: Output<'_>) -> Result<()> {
        self.store.read(path, file, from, to)
    }
}

impl Sink for Deposit {
    fn lacking(&mut self, manifest: &Manifest) -> Result<Vec<usize>> {
        let mut lacking = Vec::new();
        let mut seen = HashSet::new();
        // Somebody may have removed a large one by hand.
        for (index, file) in manifest.files().filter(|(_, it)| !self.is_complete || it.len > SMALL)
        {
            if seen.insert(file.hash) && !self.store.has(file)? {
                lacking.push(index);
            }
        }
        self.is_complete &= lacking.is_empty();
        Ok(lacking)
    }

    fn partials(&self) -> (PathBuf, bool) {
        (self.store.large_directory(), true)
    }

    fn put_small(&mut self, _: usize, file: &FileInfo, bytes: &[u8]) -> Result<()> {
        self.unwritten.push((file.hash, bytes.into()));
        self.unwritten_len += bytes.len();
        if self.unwritten_len < BATCH { Ok(()) } else { self.write_small(false) }
    }

    fn put_large(&mut self, _: usize, file: &FileInfo, partial: &Partial) -> Result<()> {
        let path = self.store.large(file.hash);
        let moved = partial.file.sync_data().and_then(|()| fs::rename(&partial.path, &path));
        moved.with_context(|| format!("cannot write {path:?}"))
    }

    fn commit(&mut self) -> Result<()> {
        if self.is_complete {
            return Ok(());
        }
        File::open(self.store.large_directory())?.sync_all()?;
        self.write_small(true)
    }
}
