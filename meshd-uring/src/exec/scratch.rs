//! Private directories that go when this is dropped.
//!
//! Each is locked for as long as its agent lives, so those that a killed agent left can be told apart.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use meshd_base::{random, run_dir};
use nix::libc::{O_DIRECTORY, O_NOFOLLOW};

use crate::files::walk::remove_tree;

/// The first release's directories, which have no lock, start otherwise.
const PREFIX: &str = "mesh-tmp-";
const MEMORY: &str = "/dev/shm";

pub(crate) struct Scratch {
    /// The processes' `TMPDIR`.
    pub disk: Directory,
    /// For what MPI maps, and leaves behind when killed.
    pub memory: Directory,
}

pub(crate) struct Directory {
    path: PathBuf,
    _lock: File,
}

impl Scratch {
    pub(crate) fn new(name: &str) -> Result<Self> {
        let make = |place: &Path| {
            Directory::new(place, name)
                .with_context(|| format!("make room in {place:?}, which takes no new directory"))
        };
        Ok(Self { disk: make(&std::env::temp_dir())?, memory: make(MEMORY.as_ref())? })
    }

    /// The name of the one that an agent has, which tells whose agent it is.
    pub(crate) fn name_held_by(pid: u32) -> Option<String> {
        fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten().find_map(|file| {
            let path = fs::read_link(file.path()).ok()?;
            let (name, _unique) =
                path.file_name()?.to_str()?.strip_prefix(PREFIX)?.rsplit_once('-')?;
            Some(name.into())
        })
    }

    /// Removes this user's that have no agent.
    pub(crate) fn remove_abandoned() {
        let places = [std::env::temp_dir(), MEMORY.into()];
        let entries = places.iter().flat_map(fs::read_dir).flatten().flatten();
        for entry in entries.filter(|it| it.file_name().to_string_lossy().starts_with(PREFIX)) {
            let user = rustix::process::geteuid().as_raw();
            if let Ok(lock) = open(&entry.path())
                && lock.metadata().is_ok_and(|it| it.uid() == user)
                && lock.try_lock().is_ok()
            {
                remove_tree(&entry.path());
            }
        }
    }
}

impl Directory {
    fn new(place: &Path, name: &str) -> io::Result<Self> {
        loop {
            let unique = hex::encode(random::bytes::<4>());
            let path = std::path::absolute(place.join(format!("{PREFIX}{name}-{unique}")))?;
            DirBuilder::new().mode(0o700).create(&path)?;
            // Until it is locked, it may be taken for an abandoned one.
            match open(&path).and_then(|lock| lock.lock().map(|()| lock)) {
                Ok(lock) if run_dir::is_at(&lock.metadata()?, &path) => {
                    return Ok(Self { path, _lock: lock });
                }
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    remove_tree(&path);
                    return Err(error);
                }
                _ => {}
            }
        }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        remove_tree(&self.path);
    }
}

fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(O_DIRECTORY | O_NOFOLLOW).open(path)
}

#[test]
fn a_tree_goes_whatever_its_modes_and_what_it_links_to_stays() {
    use std::fs::Permissions;
    use std::os::unix::fs::PermissionsExt;

    use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

    // Or root would pass anyway. It holds for this thread alone.
    let mut sets = capabilities(None).unwrap();
    sets.effective = CapabilitySet::empty();
    set_capabilities(None, sets).unwrap();

    let place = tempfile::tempdir().unwrap();
    let (directory, outside) =
        (Directory::new(place.path(), "a").unwrap(), place.path().join("kept"));
    DirBuilder::new().mode(0o500).create(&outside).unwrap();
    fs::create_dir_all(directory.path().join("a/b/c")).unwrap();
    std::os::unix::fs::symlink(&outside, directory.path().join("a/link")).unwrap();
    for (name, mode) in [("a/b", 0), ("a", 0o500), ("", 0o500)] {
        fs::set_permissions(directory.path().join(name), Permissions::from_mode(mode)).unwrap();
    }
    drop(directory);
    assert_eq!(fs::read_dir(&place).unwrap().count(), 1);
    assert_eq!(fs::metadata(outside).unwrap().mode() & 0o777, 0o500);
}
