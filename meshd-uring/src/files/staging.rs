//! Small files on their way into a directory.
//!
//! A sync for each would cost more than the transfer. So they are written under other names in
//! batches, and a second thread syncs and names one batch while the next arrives.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;
use std::time::SystemTime;

use anyhow::{Context, Result};
use meshd_base::run_dir;
use rustix::fs::{Mode, OFlags};
use tempfile::{NamedTempFile, TempDir};

use super::beneath::Beneath;
use super::hashes::Hashes;
use super::manifest::{FileInfo, Hash};
use super::walk::{PART_PREFIX, Stamp, unless_gone};

const BATCH_FILES: usize = 4096;
const BATCH_BYTES: u64 = 128 << 20;
/// Up to this many files or directories are each synced alone, which does not wait for other
/// programs' writes.
const FEW: usize = 32;

struct Batch {
    /// It is locked, so that nobody takes it for abandoned.
    folder: TempDir,
    lock: File,
    files: Vec<(PathBuf, FileInfo)>,
    len: u64,
}

type Named = Vec<(Stamp, Hash, SystemTime)>;

pub(super) struct Staging {
    root: PathBuf,
    is_durable: bool,
    filling: Option<Batch>,
    naming: Option<JoinHandle<Result<Named>>>,
    /// Those whose entries are not yet on disk, up to one more than [`FEW`].
    unsynced: HashSet<PathBuf>,
}

impl Staging {
    pub(super) fn new(root: &Path, is_durable: bool) -> Self {
        Self {
            root: root.into(),
            is_durable,
            filling: None,
            naming: None,
            unsynced: HashSet::new(),
        }
    }

    /// Notes a name that is new in its directory.
    pub(super) fn will_sync(&mut self, path: &OsStr) {
        if self.is_durable && self.unsynced.len() <= FEW {
            self.unsynced.extend(Path::new(path).parent().map(|it| self.root.join(it)));
        }
    }

    pub(super) fn add(
        &mut self,
        (path, file): (&OsStr, &FileInfo),
        hashes: &mut Hashes,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result<()> {
        let write = || {
            let mut batch = self.filling.take().map_or_else(|| Batch::new(&self.root), Ok)?;
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let name = draft_name(batch.files.len());
            let mut open =
                rustix::fs::openat(&batch.lock, name, flags, Mode::RUSR | Mode::WUSR)?.into();
            fill(&mut open).and_then(|()| set_attributes(&open, file))?;
            batch.files.push((path.into(), *file));
            batch.len += file.len;
            io::Result::Ok(batch)
        };
        let batch = write().with_context(|| format!("cannot write {:?}", self.root.join(path)))?;
        self.will_sync(path);
        if batch.files.len() < BATCH_FILES && batch.len < BATCH_BYTES {
            self.filling = Some(batch);
            return Ok(());
        }
        self.await_naming(hashes)?;
        let (root, is_durable) = (self.root.clone(), self.is_durable);
        self.naming = Some(meshd_base::threads::spawn(move || batch.name(&root, is_durable))?);
        Ok(())
    }

    fn await_naming(&mut self, hashes: &mut Hashes) -> Result<()> {
        let named = self.naming.take().map(|thread| thread.join().expect("nobody panics"));
        note(named.transpose()?, hashes);
        Ok(())
    }

    /// Returns once all have their names.
    pub(super) fn flush(&mut self, hashes: &mut Hashes) -> Result<()> {
        self.await_naming(hashes)?;
        note(
            self.filling.take().map(|it| it.name(&self.root, self.is_durable)).transpose()?,
            hashes,
        );
        Ok(())
    }

    /// Puts the new names on disk.
    pub(super) fn sync(&mut self) -> io::Result<()> {
        if self.unsynced.len() > FEW {
            return Ok(rustix::fs::syncfs(File::open(&self.root)?)?);
        }
        // The root may be new too.
        let above = self.root.parent().filter(|_| !self.unsynced.is_empty());
        let _ = above.map(|it| File::open(it)?.sync_all());
        self.unsynced.iter().try_for_each(|directory| File::open(directory)?.sync_all())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = self.naming.take().map(JoinHandle::join);
    }
}

/// ext4 searches a directory's block entry by entry, and long names leave fewer in each.
fn draft_name(index: usize) -> String {
    format!("{index:038}")
}

fn note(named: Option<Named>, hashes: &mut Hashes) {
    named.into_iter().flatten().for_each(|(stamp, hash, seen)| hashes.note(stamp, hash, seen));
}

impl Batch {
    fn new(root: &Path) -> io::Result<Self> {
        loop {
            let folder = tempfile::Builder::new().prefix(PART_PREFIX).tempdir_in(root)?;
            let Some(lock) = unless_gone(File::open(&folder))? else { continue };
            lock.lock()?;
            if run_dir::is_at(&lock.metadata()?, folder.path()) {
                return Ok(Self { folder, lock, files: Vec::new(), len: 0 });
            }
        }
    }

    fn name(self, root: &Path, is_durable: bool) -> Result<Named> {
        let syncs_each = is_durable && self.files.len() <= FEW;
        if is_durable && !syncs_each {
            rustix::fs::syncfs(&self.lock).with_context(|| format!("cannot write to {root:?}"))?;
        }
        let (mut inside, mut named) = (Beneath::open(root)?, Vec::new());
        for (index, (path, file)) in self.files.iter().enumerate() {
            let from = self.folder.path().join(draft_name(index));
            let synced =
                if syncs_each { File::open(&from).and_then(|it| it.sync_data()) } else { Ok(()) };
            let stamp = synced.and_then(|()| name(&mut inside, &from, path, file));
            let stamp = stamp.with_context(|| format!("cannot write {:?}", root.join(path)))?;
            named.extend(stamp.map(|stamp| (stamp, file.hash, SystemTime::now())));
        }
        Ok(named)
    }
}

/// Moves a whole file to its `path`. Gives its stamp, unless somebody has written to it since.
pub(super) fn name(
    inside: &mut Beneath,
    from: &Path,
    path: &Path,
    file: &FileInfo,
) -> io::Result<Option<Stamp>> {
    let (parent, name) = inside.parent_of(path)?;
    match rustix::fs::renameat(rustix::fs::CWD, from, parent, name) {
        // Another disk is mounted below the root.
        Err(rustix::io::Errno::XDEV) => {
            let at = inside.reach(path)?;
            let mut draft = draft_beside(&at)?;
            io::copy(&mut File::open(from)?, draft.as_file_mut())?;
            set_attributes(draft.as_file(), file)?;
            draft.as_file().sync_data()?;
            draft.persist(&at)?;
            fs::remove_file(from)?;
        }
        renamed => renamed?,
    }
    let stamp = Stamp::from(&inside.stat(path)?);
    Ok(((stamp.len, stamp.modified) == (file.len, file.modified)).then_some(stamp))
}

pub(super) fn set_attributes(open: &File, file: &FileInfo) -> io::Result<()> {
    open.set_permissions(Permissions::from_mode(file.mode.into()))?;
    open.set_modified(file.modified_at())
}

pub(super) fn beside(path: &Path) -> &Path {
    path.parent().expect("it was reached through its parent")
}

pub(super) fn draft_beside(path: &Path) -> io::Result<NamedTempFile> {
    tempfile::Builder::new().prefix(PART_PREFIX).tempfile_in(beside(path))
}
