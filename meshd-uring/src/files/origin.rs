//! A directory as the source of a transfer.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use meshd_base::threads::each;

use super::hashes::{Hashes, hash_file};
use super::manifest::{FileInfo, Hash, Kind, Manifest};
use super::transfer::{Output, SMALL, Source, read_range};
use super::walk::{Found, Stamp, open_file, unless_gone};

/// Files that are held open at once.
const MAX_PINS: usize = 256;
/// Bytes of small files that are held in memory.
const MAX_HELD: u64 = 32 << 20;
/// Threads that read many files. They mostly wait for the disk.
const READERS: usize = 4;
/// A file that was written this lately may be written again before it is sent.
const LIVE_TIME: Duration = Duration::from_secs(600);

/// A file was written or removed after it was listed.
#[derive(Debug, thiserror::Error)]
#[error("{0:?} changed while it was read; try again")]
pub(super) struct Changed(PathBuf);

pub(crate) struct Origin {
    root: PathBuf,
    /// Files that can still be read once they are renamed or removed.
    pins: HashMap<OsString, File>,
    /// Small files that can be sent as they were once they are written again.
    held: HashMap<OsString, Vec<u8>>,
    /// By its stand-in, each file whose hash is deferred.
    deferred: HashMap<Hash, Stamp>,
    /// The true hashes of those, each with when its reading began.
    pub(super) learned: Vec<(Stamp, Hash, SystemTime)>,
    /// A file must still be as it was listed when it is read. Otherwise it is taken as it then is.
    is_strict: bool,
}

impl Origin {
    pub(super) fn new(root: &Path) -> Self {
        Self {
            root: root.into(),
            pins: HashMap::new(),
            held: HashMap::new(),
            deferred: HashMap::new(),
            learned: Vec::new(),
            is_strict: false,
        }
    }

    /// For a cut.
    pub(super) fn strict(root: &Path) -> Self {
        Self { is_strict: true, ..Self::new(root) }
    }

    pub(super) fn pin_as(&mut self, path: &OsStr, file: File) {
        self.pins.insert(path.into(), file);
    }

    pub(super) fn pin(&mut self, path: &OsStr, file: &FileInfo) {
        if file.len > SMALL
            && self.pins.len() < MAX_PINS
            && !self.pins.contains_key(path)
            && let Ok(file) = open_file(&self.root.join(path))
        {
            self.pin_as(path, file);
        }
    }

    /// It will be read only once, as it is sent.
    pub(super) fn defer(&mut self, Found { entry, stamp }: &mut Found) {
        if let Kind::File(file) = &mut entry.kind {
            file.hash = Hash::deferred(&entry.path, file);
            self.deferred.insert(file.hash, *stamp);
        }
    }

    /// Reads the files that `hashes` does not know.
    pub(super) fn manifest(
        &mut self,
        mut all: Vec<Found>,
        hashes: &mut Hashes,
    ) -> Result<Manifest> {
        let mut unread = Vec::new();
        for Found { entry, stamp } in &mut all {
            let Kind::File(file) = &mut entry.kind else { continue };
            match hashes.get(*stamp) {
                Some(hash) => file.hash = hash,
                None if file.hash.is_deferred() => {}
                None => unread.push((&*entry.path, file, *stamp)),
            }
        }
        if self.is_strict {
            unread.iter().for_each(|(path, file, _)| self.pin(path, file));
            // Small files are the ones that are written often.
            unread.sort_by_key(|(_, file, _)| file.len.max(SMALL));
        }
        // A cut leaves the other cores to the ranks.
        let threads = if self.is_strict || unread.len() < 256 { 1 } else { READERS };
        let (share, room) = (unread.len().div_ceil(threads).max(1), AtomicU64::new(MAX_HELD));
        let hashes = Mutex::new(hashes);
        let held = each(unread.chunks_mut(share), |share| {
            let mut held = Vec::new();
            for (path, file, stamp) in share {
                let seen = SystemTime::now();
                let is_live =
                    !seen.duration_since(file.modified_at()).is_ok_and(|age| age > LIVE_TIME);
                let take_room =
                    |left: u64| left.checked_sub(file.len).filter(|_| file.len <= SMALL);
                let holds = (is_live || self.is_strict)
                    && room.fetch_update(Relaxed, Relaxed, take_room).is_ok();
                let (bytes, is_as_listed) =
                    self.with_file(path, |open| self.hash(open, file, *stamp, holds))?;
                held.extend(bytes.map(|bytes| (path.to_owned(), bytes)));
                if is_as_listed {
                    hashes.lock().expect("nobody panics").note(*stamp, file.hash, seen);
                }
            }
            anyhow::Ok(held)
        });
        for held in held {
            self.held.extend(held?);
        }
        Ok(all.into_iter().map(|found| found.entry).collect())
    }

    /// Sets the hash. Gives the bytes if it `holds` them, and whether the file was as it was listed.
    fn hash(
        &self,
        open: &File,
        file: &mut FileInfo,
        stamp: Stamp,
        holds: bool,
    ) -> Result<Option<(Option<Vec<u8>>, bool)>> {
        let mut bytes = holds.then(Vec::new);
        let hash = match &mut bytes {
            // It may have been written anew, to another length.
            Some(bytes) => {
                bytes.reserve_exact(usize::try_from(file.len)? + 1);
                file.len = open.take(SMALL).read_to_end(bytes)? as u64;
                Ok(Hash::of(bytes))
            }
            None => hash_file(open, file.len, !self.is_strict),
        };
        let is_as_listed = stamp.fits(open);
        if !is_as_listed && (self.is_strict || hash.is_err()) {
            return Ok(None);
        }
        file.hash = hash?;
        Ok(Some((bytes, is_as_listed)))
    }

    /// `read` gives `None` if the file has changed.
    fn with_file<T>(
        &self,
        path: &OsStr,
        read: impl FnOnce(&File) -> Result<Option<T>>,
    ) -> Result<T> {
        let at = self.root.join(path);
        let outcome = match self.pins.get(path) {
            Some(file) => read(file),
            None => match unless_gone(open_file(&at)) {
                Ok(Some(file)) => read(&file),
                Ok(None) => Ok(None),
                Err(error) => Err(error.into()),
            },
        };
        outcome.with_context(|| format!("cannot read {at:?}"))?.ok_or_else(|| Changed(at).into())
    }
}

impl Source for Origin {
    /// The receiver checks the hash. So a file that has only grown is still sent as it was listed.
    fn read(&mut self, path: &OsStr, file: &FileInfo, from: u64, to: Output<'_>) -> Result<()> {
        if let Some(bytes) = self.held.get(path) {
            return to(bytes);
        } else if let Some(&stamp) = self.deferred.get(&file.hash) {
            let seen = SystemTime::now();
            let hash = self.with_file(path, |open| read_and_hash(open, stamp, from, to))?;
            self.learned.push((stamp, hash, seen));
            return to(&hash.0);
        }
        self.with_file(path, |open| match read_range(open, from..file.len, to) {
            Err(_) if open.metadata()?.len() < file.len => Ok(None),
            read => read.map(Some),
        })
    }
}

/// `None` if the file has changed.
fn read_and_hash(open: &File, stamp: Stamp, from: u64, to: Output<'_>) -> Result<Option<Hash>> {
    let mut hasher = blake3::Hasher::new();
    let skipped = read_range(open, 0..from, &mut |bytes| Ok(hasher.write_all(bytes)?));
    let read = skipped.and_then(|()| {
        read_range(open, from..stamp.len, &mut |bytes| {
            hasher.update(bytes);
            to(bytes)
        })
    });
    if stamp.fits(open) { read.map(|()| Some(hasher.finalize().into())) } else { Ok(None) }
}
