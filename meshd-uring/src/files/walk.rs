//! Finding what a directory holds, without reading any file or following any link.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, Stat};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::manifest::{Entry, FileInfo, Hash, Kind, MAX_SYNC_FILES};

/// The start of the names under which a transfer keeps what has not yet arrived whole.
pub(super) const PART_PREFIX: &str = ".mesh-part-";

/// It differs once a file has been written, whatever is done to its date. Times are in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Stamp {
    inode: u64,
    pub len: u64,
    pub modified: u64,
    pub changed: u64,
}

impl From<&Stat> for Stamp {
    fn from(it: &Stat) -> Self {
        let time = |seconds: i64, nanos: i128| {
            u64::try_from(i128::from(seconds) * 1_000_000_000 + nanos).unwrap_or(0)
        };
        Self {
            inode: it.st_ino,
            len: it.st_size.cast_unsigned(),
            modified: time(it.st_mtime, it.st_mtime_nsec.into()),
            changed: time(it.st_ctime, it.st_ctime_nsec.into()),
        }
    }
}

impl Stamp {
    pub(super) fn of(file: &File) -> io::Result<Self> {
        Ok(Self::from(&rustix::fs::fstat(file)?))
    }

    /// Whether that is the same file with the same bytes, though it may have been renamed or removed.
    pub(super) fn fits(self, file: &File) -> bool {
        Self::of(file).is_ok_and(|now| Self { changed: self.changed, ..now } == self)
    }
}

/// A file's hash is unknown until it has been read.
#[derive(Clone, Debug)]
pub(super) struct Found {
    pub entry: Entry,
    pub stamp: Stamp,
}

impl Found {
    /// `None` for a socket, a device or a pipe. `at` says where `path` is.
    pub(super) fn new(
        path: &OsStr,
        it: &Stat,
        at: impl FnOnce() -> io::Result<PathBuf>,
    ) -> io::Result<Option<Self>> {
        let (stamp, mode) = (Stamp::from(it), (it.st_mode & 0o777) as u16);
        let kind = match FileType::from_raw_mode(it.st_mode) {
            FileType::Directory => Kind::Directory { mode },
            FileType::Symlink => Kind::Link(fs::read_link(at()?)?.into()),
            FileType::RegularFile => {
                let Stamp { len, modified, .. } = stamp;
                Kind::File(FileInfo { hash: Hash::UNKNOWN, len, modified, mode })
            }
            _ => return Ok(None),
        };
        Ok(Some(Self { entry: Entry { path: path.into(), kind }, stamp }))
    }
}

#[derive(Default)]
pub(super) struct Walk {
    pub found: Vec<Found>,
    /// Sockets, devices and pipes.
    pub special: Vec<PathBuf>,
}

impl Walk {
    pub(super) fn of(root: &Path) -> Result<Self> {
        let mut walk = Self::default();
        walk.add_below(root, Path::new(""))?;
        Ok(walk.sorted())
    }

    pub(super) fn sorted(mut self) -> Self {
        self.found.sort_unstable_by(|a, b| a.entry.path.cmp(&b.entry.path));
        self.found.dedup_by(|a, b| a.entry.path == b.entry.path);
        self
    }

    /// Says whether it is a directory.
    pub(super) fn add(&mut self, root: &Path, path: &Path) -> Result<bool> {
        self.take(root, path, rustix::fs::lstat(root.join(path)).map_err(io::Error::from))
    }

    pub(super) fn add_below(&mut self, root: &Path, start: &Path) -> Result<()> {
        visit(root, start, &mut |path, stat| self.take(root, path, stat))
    }

    pub(super) fn take(
        &mut self,
        root: &Path,
        path: &Path,
        stat: io::Result<Stat>,
    ) -> Result<bool> {
        let at = || root.join(path);
        let found = stat.and_then(|it| Found::new(path.as_os_str(), &it, || Ok(at())));
        let Some(found) = unless_gone(found).with_context(|| format!("cannot read {:?}", at()))?
        else {
            return Ok(false);
        };
        let is_directory = found.as_ref().is_some_and(|it| it.entry.kind.is_directory());
        match found {
            Some(found) => self.found.push(found),
            None => self.special.push(at()),
        }
        ensure!(
            self.found.len() <= MAX_SYNC_FILES,
            "{root:?} has over {MAX_SYNC_FILES} files (MAX_SYNC_FILES); leave some out"
        );
        Ok(is_directory)
    }
}

/// Shows `enters` each path below `start`, and goes into those of which it says so.
pub(super) fn visit(
    root: &Path,
    start: &Path,
    enters: &mut dyn FnMut(&Path, io::Result<Stat>) -> Result<bool>,
) -> Result<()> {
    let mut pending = vec![start.to_owned()];
    while let Some(directory) = pending.pop() {
        let cannot_list = || format!("cannot list {:?}", root.join(&directory));
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let open = rustix::fs::open(root.join(&directory), flags, Mode::empty());
        let Some(open) = unless_gone(open.map_err(io::Error::from)).with_context(cannot_list)?
        else {
            continue;
        };
        for inside in Dir::read_from(&open).with_context(cannot_list)? {
            let inside = inside.with_context(cannot_list)?;
            let name = OsStr::from_bytes(inside.file_name().to_bytes());
            if name == "." || name == ".." || is_part(name) {
                continue;
            }
            let stat = rustix::fs::statat(&open, inside.file_name(), AtFlags::SYMLINK_NOFOLLOW);
            let path = directory.join(name);
            if enters(&path, stat.map_err(io::Error::from))? {
                pending.push(path);
            }
        }
    }
    Ok(())
}

pub(super) fn is_part(name: &OsStr) -> bool {
    name.as_bytes().starts_with(PART_PREFIX.as_bytes())
}

/// The bytes of the files at and below `path`, as far as they can be read.
pub(super) fn size_of_tree(path: &Path) -> u64 {
    let mut size = 0;
    let mut count = |stat: io::Result<Stat>| {
        let Ok(it) = stat else { return false };
        size += if is_directory(&it) { 0 } else { Stamp::from(&it).len };
        is_directory(&it)
    };
    if count(rustix::fs::lstat(path).map_err(io::Error::from)) {
        let _ = visit(path, Path::new(""), &mut |_, stat| Ok(count(stat)));
    }
    size
}

pub(super) fn is_directory(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode) == FileType::Directory
}

/// Even where a process has made its directories read-only, as Go and pip do.
pub(crate) fn remove_tree(path: &Path) {
    if fs::remove_dir(path).or_else(|_| fs::remove_dir_all(path)).is_ok() {
        return;
    }
    unlock_tree(path);
    let _ = fs::remove_dir_all(path);
}

/// Lets its owner list and change every directory at and below `path`.
pub(super) fn unlock_tree(path: &Path) {
    let mut pending = vec![path.to_owned()];
    while let Some(next) = pending.pop() {
        if fs::symlink_metadata(&next).is_ok_and(|it| it.is_dir()) {
            let _ = fs::set_permissions(&next, Permissions::from_mode(0o700));
            pending.extend(fs::read_dir(&next).into_iter().flatten().flatten().map(|it| it.path()));
        }
    }
}

/// Programs remove files while we look.
pub(super) fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    use io::ErrorKind::{NotADirectory, NotFound};
    match outcome {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// It does not wait if the file has become a pipe, or follow it if it has become a link.
pub(super) fn open_file(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(O_NONBLOCK | O_NOFOLLOW).open(path)
}
