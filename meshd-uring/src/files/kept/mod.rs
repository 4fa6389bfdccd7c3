//! Kept directories, which outlive the members that wrote them.
//!
//! A *cut* is what the directories would hold on one shared disk at one moment. It is committed once
//! two members' stores have all its contents. A coordinator makes the cuts, through a watcher on each
//! member.

mod cuts;
mod merge;
mod open_files;
mod renames;
mod restore;
pub(super) mod watcher;

use std::ffi::{OsStr, OsString};
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, ensure};
pub(crate) use cuts::{Cuts, Cutting};
use serde::{Deserialize, Serialize};

/// Paths below the ranks' working directory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Kept(Vec<OsString>);

impl Kept {
    pub(crate) fn new(paths: &[PathBuf]) -> Result<Self> {
        let plain = |path: &PathBuf| {
            let plain: PathBuf = path.components().filter(|&it| it != Component::CurDir).collect();
            let is_below = plain.components().all(|it| matches!(it, Component::Normal(_)));
            ensure!(
                is_below && plain.file_name().is_some(),
                "--keep {path:?} is not below the working directory; give a path such as checkpoints"
            );
            Ok(plain.into())
        };
        paths.iter().map(plain).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(Path::new)
    }

    /// Whether `path` is one of them, or in one.
    fn holds(&self, path: &Path) -> bool {
        self.paths().any(|kept| path.starts_with(kept))
    }

    /// The same, or it is on the way to one.
    fn concerns(&self, path: &Path) -> bool {
        self.holds(path) || self.paths().any(|kept| kept.starts_with(path))
    }

    pub(crate) fn directories(&self) -> &[OsString] {
        &self.0
    }

    /// What the hashes of their files below `root` are known by.
    fn subject(&self, root: &OsStr) -> PathBuf {
        Path::new(root).join(self.0.join(OsStr::new("\0")))
    }
}
