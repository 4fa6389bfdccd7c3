//! What `--sync` takes of a directory, and what it has to say of the rest.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use meshd_base::run_dir;
use serde::{Deserialize, Serialize};

use super::released::{FILES, LOCK};

/// Files, links and directories in one copy.
const MAX_SYNC_FILES: usize = 1_000_000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Kind {
    Directory,
    Link(OsString),
    File { len: u64, modified: SystemTime, mode: u32 },
}

impl Kind {
    /// `None` for a socket, a device or a pipe.
    pub(super) fn of(path: &Path) -> io::Result<Option<Self>> {
        let it = fs::symlink_metadata(path)?;
        Ok(match it.file_type() {
            kind if kind.is_dir() => Some(Self::Directory),
            kind if kind.is_symlink() => Some(Self::Link(fs::read_link(path)?.into())),
            kind if kind.is_file() => Some(Self::File {
                len: it.len(),
                // The list cannot hold an earlier time.
                modified: it.modified()?.max(SystemTime::UNIX_EPOCH),
                mode: it.mode() & 0o777,
            }),
            _ => None,
        })
    }
}

/// It does not wait if the file has become a pipe.
pub(super) fn open_file(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path)
}

/// Why a path will not be on the members as it is here.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Gap {
    Special,
    OutwardLink,
    State,
    UnreadableRules,
    NoGit,
}

/// A directory as it was at one moment. Parents come before what they hold.
pub(crate) struct Listing {
    pub(super) root: PathBuf,
    pub(super) entries: Vec<(OsString, Kind)>,
    gaps: Vec<(Gap, PathBuf)>,
}

impl Listing {
    /// What `.gitignore` files leave of `root`, in a repository or not, and all that git tracks.
    /// mesh's `own` directories are left out.
    pub(crate) fn of(root: &Path, own: &[PathBuf]) -> Result<Self> {
        let in_repository = root.ancestors().any(|place| place.join(".git").exists());
        for place in root.ancestors().take(if in_repository { usize::MAX } else { 1 }) {
            ensure!(
                !has_unreadable_rules(place),
                "{:?} is not a file; remove it",
                place.join(".gitignore")
            );
        }
        let own: Vec<_> = own.iter().filter_map(|dir| dir.canonicalize().ok()).collect();
        let skipped = Arc::new(Mutex::new(Vec::new()));
        let mut walk = ignore::WalkBuilder::new(root);
        walk.hidden(false).ignore(false).git_global(false).require_git(in_repository);
        let noted = skipped.clone();
        walk.parents(in_repository).filter_entry(move |entry| {
            let path = entry.path();
            let gap = match entry.file_type().is_some_and(|kind| kind.is_dir()) {
                true if own.iter().any(|dir| dir == path) || is_copy(path) => Gap::State,
                true if has_unreadable_rules(path) => Gap::UnreadableRules,
                _ => return entry.file_name() != ".git",
            };
            noted.lock().expect("nobody panics").push((gap, path.to_owned()));
            false
        });
        let mut listing = Self::walk(root, &walk)?;
        listing.gaps.append(&mut skipped.lock().expect("nobody panics"));
        if in_repository {
            listing.add_tracked()?;
        }
        Ok(listing)
    }

    /// All of a copy that a member has at `place`.
    pub(crate) fn of_copy(place: &Path) -> Result<Self> {
        let root = place.join(FILES);
        Self::walk(&root, ignore::WalkBuilder::new(&root).standard_filters(false))
    }

    fn walk(root: &Path, walk: &ignore::WalkBuilder) -> Result<Self> {
        let mut listing = Self { root: root.into(), entries: Vec::new(), gaps: Vec::new() };
        for entry in walk.build().skip(1) {
            let entry = entry.context("cannot list what to copy; put it in .gitignore")?;
            listing.add(entry.path().strip_prefix(root)?)?;
        }
        Ok(listing)
    }

    /// Says whether it is a directory.
    fn add(&mut self, relative: &Path) -> Result<bool> {
        let path = self.root.join(relative);
        let kind = match Kind::of(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            kind => kind.with_context(|| format!("cannot read {path:?}"))?,
        };
        match &kind {
            None => self.gaps.push((Gap::Special, path)),
            Some(Kind::Link(target)) if leaves(relative, target.as_ref()) => {
                self.gaps.push((Gap::OutwardLink, path))
            }
            _ => {}
        }
        let is_directory = kind == Some(Kind::Directory);
        self.entries.extend(kind.map(|kind| (relative.into(), kind)));
        ensure!(
            self.entries.len() <= MAX_SYNC_FILES,
            "{:?} has over {MAX_SYNC_FILES} files (MAX_SYNC_FILES); put some in .gitignore",
            self.root
        );
        Ok(is_directory)
    }

    /// `.gitignore` says nothing of those.
    fn add_tracked(&mut self) -> Result<()> {
        let mut git = Command::new("git");
        git.args(["ls-files", "-z", "--recurse-submodules"])
            .current_dir(&self.root)
            .stdin(Stdio::null());
        let Some(said) = git.output().ok().filter(|said| said.status.success()) else {
            self.gaps.push((Gap::NoGit, self.root.clone()));
            return Ok(());
        };
        let is_directory =
            |(path, kind): &(OsString, Kind)| (PathBuf::from(path), *kind == Kind::Directory);
        let mut known: BTreeMap<_, _> = self.entries.iter().map(is_directory).collect();
        for tracked in said.stdout.split(|&byte| byte == 0) {
            let mut path = PathBuf::new();
            for part in Path::new(OsStr::from_bytes(tracked)) {
                path.push(part);
                if !known.contains_key(&path) {
                    known.insert(path.clone(), self.add(&path)?);
                }
                if !known[&path] {
                    break;
                }
            }
        }
        Ok(())
    }

    /// A line for each kind of thing that the members will lack.
    pub(crate) fn warnings(&mut self) -> Vec<String> {
        self.gaps.sort();
        self.gaps.dedup();
        let line = |gaps: &[(Gap, PathBuf)]| {
            let (gap, first) = &gaps[0];
            let more = if gaps.len() > 1 {
                format!(" and {} more", gaps.len() - 1)
            } else {
                String::new()
            };
            let why = match gap {
                Gap::Special => "is a pipe, a socket or a device, and is left out",
                Gap::OutwardLink => {
                    "is a link that leads out of the directory, and its target is not copied"
                }
                Gap::State => "is mesh's own state, and is left out",
                Gap::UnreadableRules => "has a .gitignore that is not a file, and is left out",
                Gap::NoGit => {
                    "cannot be listed by `git ls-files`, so tracked files that .gitignore names are left out"
                }
            };
            format!("mesh: --sync: {first:?}{more} {why}")
        };
        self.gaps.chunk_by(|a, b| a.0 == b.0).map(line).collect()
    }
}

/// Reading a pipe would wait for ever.
fn has_unreadable_rules(directory: &Path) -> bool {
    fs::metadata(directory.join(".gitignore")).is_ok_and(|it| !it.is_file() && !it.is_dir())
}

/// Whether a member on this machine keeps a copy there.
fn is_copy(directory: &Path) -> bool {
    directory.parent().is_some_and(|above| above.ends_with(run_dir::COPIES))
        && [FILES, LOCK].iter().all(|name| directory.join(name).exists())
}

/// Whether a link at `relative` leads out of the root, and so elsewhere from a copy.
fn leaves(relative: &Path, target: &Path) -> bool {
    let step = |depth: usize, part| match part {
        Component::Normal(_) => Some(depth + 1),
        Component::CurDir => Some(depth),
        Component::ParentDir => depth.checked_sub(1),
        Component::RootDir | Component::Prefix(_) => None,
    };
    target.components().try_fold(relative.iter().count() - 1, step).is_none()
}
