//! A large file that is arriving. It outlasts a broken transfer, so that the next one resumes.

use std::fs::{self, File};
use std::io;
use std::num::NonZeroU64;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use meshd_base::run_dir;
use rustix::fs::Advice;

use super::direct::{self, DirectWriter};
use super::manifest::Hash;
use super::walk::{PART_PREFIX, unless_gone};

/// The disk is set to work after so many bytes, so that the last sync has little left to do.
const WRITE_BACK: u64 = 8 << 20;
/// A file up to this length stays in memory for its next reader. The rest of a longer one passes that by.
const CACHED: u64 = 64 << 20;

/// Locked for as long as it is open, since two transfers may bring the same content at once.
pub(super) struct Partial {
    pub path: PathBuf,
    pub file: File,
    pub len: u64,
    written_back: u64,
    direct: Option<DirectWriter>,
}

fn names(directory: &Path, hash: Hash) -> impl Iterator<Item = PathBuf> {
    (0..).map(move |number| directory.join(format!("{PART_PREFIX}{hash}.{number}")))
}

impl Partial {
    /// What an earlier transfer left.
    pub(super) fn resume(directory: &Path, hash: Hash) -> Option<Self> {
        let mut left = names(directory, hash).take_while(|path| path.exists());
        left.find_map(|path| Self::lock(path, false).ok()?)
    }

    pub(super) fn create(directory: &Path, hash: Hash) -> io::Result<Self> {
        let mut free = names(directory, hash).filter_map(|path| Self::lock(path, true).transpose());
        let partial = free.next().expect("the names do not end")?;
        partial.file.set_len(0)?;
        Ok(Self { len: 0, written_back: 0, ..partial })
    }

    /// For a content that nobody wants any more.
    pub(super) fn discard(directory: &Path, hash: Hash) {
        while Self::resume(directory, hash).is_some_and(|it| fs::remove_file(it.path).is_ok()) {}
    }

    fn lock(path: PathBuf, creates: bool) -> io::Result<Option<Self>> {
        let mut options = File::options();
        options.read(true).write(true).create(creates).mode(0o600);
        let file = options.custom_flags(nix::libc::O_NOFOLLOW).open(&path)?;
        match file.try_lock() {
            Err(fs::TryLockError::WouldBlock) => return Ok(None),
            locked => locked?,
        }
        // Whoever had the lock may have given the file its last name.
        let metadata = file.metadata()?;
        let len = metadata.len();
        let is_ours = run_dir::is_at(&metadata, &path);
        Ok(is_ours.then_some(Self { path, file, len, written_back: len, direct: None }))
    }

    /// The file has it only after a [`flush`](Self::flush).
    pub(super) fn append(&mut self, bytes: &[u8], will_sync: bool) -> io::Result<()> {
        let at = self.len;
        self.len += bytes.len() as u64;
        if self.direct.is_none()
            && will_sync
            && at >= CACHED
            && at.is_multiple_of(direct::WRITE as u64)
        {
            self.direct = DirectWriter::start(&self.file, at).ok();
        }
        if let Some(direct) = &mut self.direct {
            return if direct.write(bytes) { Ok(()) } else { self.flush() };
        }
        self.file.write_all_at(bytes, at)?;
        let unwritten = self.len - self.written_back;
        if will_sync && unwritten >= WRITE_BACK {
            // This starts the writing of dirty pages, and frees those that are written. So a large
            // file does not push other programs' pages out of memory.
            let from = self.written_back.saturating_sub(16 * WRITE_BACK);
            rustix::fs::fadvise(
                &self.file,
                from,
                NonZeroU64::new(self.len - from),
                Advice::DontNeed,
            )?;
            self.written_back = self.len;
        }
        Ok(())
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        self.direct.take().map_or(Ok(()), |direct| direct.finish(&self.file))
    }
}

/// What transfers that have ended left in `directory`, each with the lock that proves it.
pub(super) fn abandoned(directory: &Path) -> impl Iterator<Item = (PathBuf, File)> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter(|entry| super::walk::is_part(&entry.file_name())).filter_map(|entry| {
        let lock = super::walk::open_file(&entry.path()).ok()?;
        lock.try_lock().ok().map(|()| (entry.path(), lock))
    })
}

pub(super) fn remove_abandoned(directory: &Path) {
    for (path, _lock) in abandoned(directory) {
        let _ = unless_gone(fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)));
    }
}
