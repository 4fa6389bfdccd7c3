//! The directory that holds a member's control socket and status block.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use mesh_core::status::MAGIC;

use crate::predecessor;

pub const STATUS: &str = "status";
pub const CONTROL: &str = "control";
/// In the state directory: what `--sync` has copied.
pub const COPIES: &str = "sync";

/// `MESH_DIR`, unless it is empty.
pub fn from_environment() -> Option<PathBuf> {
    std::env::var_os("MESH_DIR").filter(|dir| !dir.is_empty()).map(PathBuf::from)
}

pub fn default_path() -> PathBuf {
    from_environment().unwrap_or_else(usual_path)
}

/// In memory, and kept when the user logs out, unlike `XDG_RUNTIME_DIR`.
pub fn usual_path() -> PathBuf {
    format!("/dev/shm/mesh-{}", rustix::process::geteuid().as_raw()).into()
}

pub fn is_locked(path: &Path) -> bool {
    File::open(path).is_ok_and(|directory| directory.try_lock_shared().is_err())
}

/// A directory that this process alone serves. The lock ends with the process.
pub struct RunDir {
    path: PathBuf,
    locked: File,
}

impl RunDir {
    pub fn claim(path: &Path) -> Result<Self> {
        let dir = Self { path: path.into(), locked: open_own(path)? };
        let lock = |take: fn(&File) -> Result<(), fs::TryLockError>| {
            predecessor::outwait(io::ErrorKind::WouldBlock, || Ok(take(&dir.locked)?)).map_err(|_| {
                anyhow!("a member is running in {path:?}; stop it with `mesh down`, or use another --dir")
            })
        };
        lock(File::try_lock_shared)?;
        for name in [STATUS, CONTROL] {
            ensure!(
                dir.may_replace(name),
                "{:?} is not mesh's; move it away, or choose another --dir",
                path.join(name)
            );
        }
        // Readers take a block in a locked directory for a live one.
        let _ = fs::remove_file(dir.entry(STATUS));
        lock(File::try_lock)?;
        Ok(dir)
    }

    /// Whether `name` is not there, or is what a dead daemon left.
    fn may_replace(&self, name: &str) -> bool {
        let Ok(metadata) = fs::symlink_metadata(self.entry(name)) else { return true };
        let mut magic = [0; 8];
        let mut read =
            || File::open(self.entry(name)).and_then(|mut file| file.read_exact(&mut magic));
        metadata.file_type().is_socket()
            || metadata.is_file() && (metadata.len() == 0 || read().is_ok() && magic == MAGIC)
    }

    /// Makes the directory again if someone removed it. It never waits.
    pub fn restore(&mut self) -> Result<()> {
        if !is_at(&self.locked.metadata()?, &self.path) {
            let locked = open_own(&self.path)?;
            locked.try_lock()?;
            self.locked = locked;
        }
        Ok(())
    }

    /// Whether `name` in the directory is still that file.
    pub fn holds(&self, name: &str, file: &fs::Metadata) -> bool {
        let there = rustix::fs::statat(&self.locked, name, rustix::fs::AtFlags::empty());
        there.is_ok_and(|there| there.st_ino == file.ino())
    }

    /// A path to `name` in the directory that we locked.
    pub fn entry(&self, name: &str) -> PathBuf {
        short_path(&self.locked, name)
    }
}

/// Makes the directory if need be, and opens it.
pub fn open_own(path: &Path) -> Result<File> {
    let made = DirBuilder::new().recursive(true).mode(0o755).create(path);
    let directory = made.and_then(|()| File::open(path));
    let directory = directory.map_err(|error| {
        anyhow!("cannot use the directory {path:?}: {error}; choose another with --dir")
    })?;
    let owner = directory.metadata().context("cannot inspect the directory")?.uid();
    ensure!(
        owner == rustix::process::geteuid().as_raw(),
        "the directory {path:?} belongs to another user; choose one of your own with --dir"
    );
    Ok(directory)
}

/// Makes a directory, and those above it, for this user alone.
pub fn make_private(path: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.map_err(|error| {
        anyhow!("cannot make {path:?}: {error}; make room, or give the daemon another directory")
    })
}

/// A socket's path may have only 107 bytes, and this one does however deep the directory is.
pub fn short_path(directory: &File, name: &str) -> PathBuf {
    format!("/proc/self/fd/{}/{name}", directory.as_raw_fd()).into()
}

/// Whether `path` still leads to that file.
pub fn is_at(file: &fs::Metadata, path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|there| (there.dev(), there.ino()) == (file.dev(), file.ino()))
}
