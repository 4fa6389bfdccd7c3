//! Small files on their way into a directory.
//!
//! A sync for each would cost more than the transfer. So they are written under other names in
//! batches, and a second thread syncs and names one batch while the next arrives.
//! A new directory of small files is drafted as a whole, so that one rename names them all.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;
use std::time::SystemTime;

use anyhow::{Context, Result};
use meshd_base::run_dir;
use rustix::fs::{Mode, OFlags, RenameFlags};
use rustix::io::Errno;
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
    /// Each with its path, and its draft's path in the folder.
    files: Vec<(PathBuf, PathBuf, FileInfo)>,
    directories: Vec<DraftDirectory>,
    len: u64,
}

struct DraftDirectory {
    path: PathBuf,
    mode: Mode,
    /// Among the batch's. The first gives the draft its name.
    files: Range<usize>,
}

type Named = Vec<(Stamp, Hash, SystemTime)>;

pub(super) struct Staging {
    root: PathBuf,
    is_durable: bool,
    filling: Option<Batch>,
    naming: Option<JoinHandle<Result<Named>>>,
    /// Those whose entries are not yet on disk, up to one more than [`FEW`].
    unsynced: HashSet<PathBuf>,
    /// Those that are made with their first file.
    pub unmade: HashMap<PathBuf, Mode>,
}

impl Staging {
    pub(super) fn new(root: &Path, is_durable: bool) -> Self {
        Self {
            root: root.into(),
            is_durable,
            filling: None,
            naming: None,
            unsynced: HashSet::new(),
            unmade: HashMap::new(),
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
            let draft = batch.place_for(path.as_ref(), &mut self.unmade)?;
            let mut open =
                rustix::fs::openat(&batch.lock, &draft, flags, Mode::RUSR | Mode::WUSR)?.into();
            fill(&mut open).and_then(|()| set_attributes(&open, file))?;
            batch.files.push((path.into(), draft, *file));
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
                return Ok(Self {
                    folder,
                    lock,
                    files: Vec::new(),
                    directories: Vec::new(),
                    len: 0,
                });
            }
        }
    }

    /// Where the next file is drafted.
    fn place_for(
        &mut self,
        path: &Path,
        unmade: &mut HashMap<PathBuf, Mode>,
    ) -> io::Result<PathBuf> {
        let (parent, next) = (beside(path), self.files.len());
        if let Some((path, mode)) = unmade.remove_entry(parent) {
            rustix::fs::mkdirat(&self.lock, draft_name(next), mode)?;
            self.directories.push(DraftDirectory { path, mode, files: next..next });
        }
        match self.directories.last_mut() {
            Some(directory) if directory.files.end == next && directory.path == parent => {
                directory.files.end += 1;
                let name = path.file_name().unwrap_or_default();
                Ok(Path::new(&draft_name(directory.files.start)).join(name))
            }
            _ => Ok(draft_name(next).into()),
        }
    }

    fn name(self, root: &Path, is_durable: bool) -> Result<Named> {
        let cannot_write = |path: &Path| format!("cannot write {:?}", root.join(path));
        if is_durable && self.files.len() > FEW {
            rustix::fs::syncfs(&self.lock).with_context(|| format!("cannot write to {root:?}"))?;
        } else if is_durable {
            for (path, draft, _) in &self.files {
                let open = File::open(self.folder.path().join(draft));
                open.and_then(|it| it.sync_data()).with_context(|| cannot_write(path))?;
            }
        }
        let (mut inside, mut named) = (Beneath::open(root)?, Vec::new());
        let mut is_named = vec![false; self.files.len()];
        for directory in &self.directories {
            let is_moved = self.name_directory(&mut inside, directory);
            is_named[directory.files.clone()]
                .fill(is_moved.with_context(|| cannot_write(&directory.path))?);
        }
        for ((path, draft, file), is_named) in self.files.iter().zip(is_named) {
            let stamp = match is_named {
                true => stamp(&mut inside, path, file),
                false => name(&mut inside, &self.folder.path().join(draft), path, file),
            };
            let stamp = stamp.with_context(|| cannot_write(path))?;
            named.extend(stamp.map(|stamp| (stamp, file.hash, SystemTime::now())));
        }
        Ok(named)
    }

    /// Says whether its files went with it. Another member that shares the disk may have made it first.
    fn name_directory(&self, inside: &mut Beneath, directory: &DraftDirectory) -> io::Result<bool> {
        let (parent, name) = inside.parent_of(&directory.path)?;
        let draft = draft_name(directory.files.start);
        if rustix::fs::renameat_with(&self.lock, draft, parent, name, RenameFlags::NOREPLACE)
            .is_ok()
        {
            return Ok(true);
        }
        match rustix::fs::mkdirat(parent, name, directory.mode) {
            Ok(()) | Err(Errno::EXIST) => Ok(false),
            Err(errno) => Err(errno.into()),
        }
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
        Err(Errno::XDEV) => {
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
    stamp(inside, path, file)
}

fn stamp(inside: &mut Beneath, path: &Path, file: &FileInfo) -> io::Result<Option<Stamp>> {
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
