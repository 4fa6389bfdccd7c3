//! A file that shows others on the same disk that a directory is in use. It is locked while that holds.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::walk::{PART_PREFIX, open_file};

pub(super) struct Mark {
    path: PathBuf,
    _lock: File,
}

impl Mark {
    /// `None` where nothing can be written.
    pub(super) fn set(directory: &Path, name: &str) -> Option<Self> {
        let path = directory.join(format!("{PART_PREFIX}{name}"));
        let lock = File::create_new(&path).ok()?;
        lock.lock().ok()?;
        Some(Self { path, _lock: lock })
    }

    /// The rest of each name that starts with `prefix`.
    pub(super) fn find(directory: &Path, prefix: &str) -> Vec<String> {
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        let marks = entries.filter_map(|entry| {
            let rest =
                entry.file_name().to_str()?.strip_prefix(PART_PREFIX)?.strip_prefix(prefix)?.into();
            open_file(&entry.path()).ok()?.try_lock_shared().is_err().then_some(rest)
        });
        marks.collect()
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
