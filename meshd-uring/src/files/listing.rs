//! What `--sync` takes of a directory, and what it has to say of the rest.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use ignore::gitignore::GitignoreBuilder;
use meshd_base::run_dir;
use meshd_base::user_text::plural;

use super::beneath::Beneath;
use super::manifest::Kind;
use super::trees::{FILES, LOCK};
use super::walk::{self, Walk};
use super::{aside, store};

/// Counting what is left out stops here, since it may be a whole data set.
const MAX_COUNTED: u32 = 10_000;

/// Why a path will not be on the members as it is here.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Gap {
    Special,
    OutwardLink,
    State,
    UnreadableRules,
    NoGit,
}

/// What `--sync` is to take.
#[derive(Clone)]
pub(crate) struct Selection {
    pub root: PathBuf,
    /// Patterns for what `.gitignore` would leave out.
    pub includes: Vec<String>,
    /// mesh's own directories.
    pub own: Vec<PathBuf>,
}

/// A directory as it was at one moment.
pub(crate) struct Listing {
    pub(super) root: PathBuf,
    pub(super) walk: Walk,
    gaps: Vec<(Gap, PathBuf)>,
    /// Further lines for the user.
    remarks: Vec<String>,
}

impl Listing {
    /// What `.gitignore` files leave of `root`, in a repository or not, all that git tracks,
    /// and all that the `includes` match. mesh's `own` directories are left out.
    pub(crate) fn of(Selection { root, includes, own }: &Selection) -> Result<Self> {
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
        let (noted, unlisted) = (skipped.clone(), own.clone());
        walk.parents(in_repository).filter_entry(move |entry| {
            let path = entry.path();
            let gap = match entry.file_type().is_some_and(|kind| kind.is_dir()) {
                true if is_state(path, &unlisted) => Gap::State,
                true if has_unreadable_rules(path) => Gap::UnreadableRules,
                _ => return entry.file_name() != ".git" && !walk::is_part(entry.file_name()),
            };
            noted.lock().expect("nobody panics").push((gap, path.to_owned()));
            false
        });
        let mut listing = Self::new(root, Walk::default());
        let mut inside = Beneath::open(root).with_context(|| format!("cannot read {root:?}"))?;
        for entry in walk.build().skip(1) {
            let entry = entry.context("cannot list what to copy; put it in .gitignore")?;
            let path = entry.path().strip_prefix(root)?;
            listing.walk.take(root, path, inside.stat(path))?;
        }
        listing.gaps.append(&mut skipped.lock().expect("nobody panics"));
        let mut named = listing.included(includes, &own)?;
        if in_repository {
            named.extend(listing.tracked());
        }
        listing.add_with_parents(&named)?;
        listing.walk = listing.walk.sorted();
        listing.count_left_out();
        Ok(listing)
    }

    /// All that is in `root`.
    pub(crate) fn whole(root: &Path) -> Result<Self> {
        Ok(Self::new(root, Walk::of(root)?))
    }

    fn new(root: &Path, walk: Walk) -> Self {
        Self { root: root.into(), walk, gaps: Vec::new(), remarks: Vec::new() }
    }

    /// The same for every run from this directory of this machine.
    pub(super) fn copy_name(&self) -> String {
        let source =
            [meshd_base::hosts::hostname().as_bytes(), self.root.as_os_str().as_bytes()].join(&0);
        hex::encode(&ring::digest::digest(&ring::digest::SHA256, &source).as_ref()[..8])
    }

    /// The paths that any of the patterns matches.
    fn included(&mut self, patterns: &[String], own: &[PathBuf]) -> Result<Vec<PathBuf>> {
        let rule = |pattern: &String| {
            // To git, `./data` would be a directory called `.`.
            let line = pattern.strip_prefix("./").map_or(pattern.clone(), |it| format!("/{it}"));
            let rule = GitignoreBuilder::new("").add_line(None, &line).and_then(|it| it.build());
            rule.with_context(|| {
                format!("--include {pattern:?} is no pattern as .gitignore has them")
            })
        };
        let rules = patterns.iter().map(rule).collect::<Result<Vec<_>>>()?;
        let (mut paths, mut has_matched) = (Vec::new(), vec![false; rules.len()]);
        if !rules.is_empty() {
            walk::visit(&self.root, Path::new(""), &mut |path, stat| {
                let (at, is_directory) =
                    (self.root.join(path), stat.is_ok_and(|it| walk::is_directory(&it)));
                if path.ends_with(".git") || is_directory && is_state(&at, own) {
                    return Ok(false);
                }
                for (rule, has_matched) in rules.iter().zip(&mut has_matched) {
                    if rule.matched_path_or_any_parents(path, is_directory).is_ignore() {
                        *has_matched = true;
                        paths.push(path.into());
                    }
                }
                Ok(is_directory && rustix::fs::access(&at, rustix::fs::Access::READ_OK).is_ok())
            })?;
        }
        let unmatched = patterns.iter().zip(has_matched).filter(|(_, has_matched)| !has_matched);
        self.remarks.extend(unmatched.map(|(it, _)| format!("--include {it:?} matches nothing")));
        Ok(paths)
    }

    /// `.gitignore` says nothing of those.
    fn tracked(&mut self) -> Vec<PathBuf> {
        let mut git = Command::new("git");
        git.args(["ls-files", "-z", "--recurse-submodules"])
            .current_dir(&self.root)
            .stdin(Stdio::null());
        let Some(said) = git.output().ok().filter(|said| said.status.success()) else {
            self.gaps.push((Gap::NoGit, self.root.clone()));
            return Vec::new();
        };
        said.stdout.split(|&byte| byte == 0).map(|path| OsStr::from_bytes(path).into()).collect()
    }

    fn add_with_parents(&mut self, paths: &[PathBuf]) -> Result<()> {
        let known = self.walk.found.iter().filter(|_| !paths.is_empty());
        let mut is_directory: HashMap<_, _> =
            known.map(|it| (it.entry.path.clone(), it.entry.kind.is_directory())).collect();
        for named in paths {
            let mut path = PathBuf::new();
            for part in named {
                path.push(part);
                if !is_directory.contains_key(path.as_os_str()) {
                    is_directory.insert(path.clone().into(), self.walk.add(&self.root, &path)?);
                }
                if !is_directory[path.as_os_str()] {
                    break;
                }
            }
        }
        Ok(())
    }

    fn count_left_out(&mut self) {
        let taken: HashSet<&OsStr> = self.walk.found.iter().map(|it| &*it.entry.path).collect();
        let (mut first, mut count, mut size) = (None::<PathBuf>, 0, 0);
        let directories = self.walk.found.iter().filter(|it| it.entry.kind.is_directory());
        let mut pending: Vec<PathBuf> =
            directories.map(|it| it.entry.path.clone().into()).collect();
        pending.push(PathBuf::new());
        while let Some(directory) = pending.pop().filter(|_| count < MAX_COUNTED) {
            for inside in fs::read_dir(self.root.join(&directory)).into_iter().flatten().flatten() {
                let path = directory.join(inside.file_name());
                let is_named = || self.gaps.iter().any(|(_, gap)| *gap == inside.path());
                if taken.contains(path.as_os_str())
                    || path.ends_with(".git")
                    || walk::is_part(&inside.file_name())
                    || is_named()
                {
                    continue;
                }
                match inside.metadata() {
                    Ok(it) if it.is_dir() => pending.push(path),
                    Ok(it) if it.is_file() && count < MAX_COUNTED => {
                        (count, size) = (count + 1, size + it.len());
                        first.get_or_insert(path);
                    }
                    _ => {}
                }
            }
        }
        let over = if count == MAX_COUNTED { "over " } else { "" };
        self.remarks.extend(first.map(|first| {
            let (files, size) = (plural(count, "file"), ByteSize(size));
            format!(".gitignore leaves out {over}{files} of {size}, such as {first:?}; --include takes them")
        }));
    }

    /// A line for each kind of thing that the members will lack. `what` is the flag or the command.
    pub(crate) fn warnings(&mut self, what: &str) -> Vec<String> {
        self.gaps.extend(self.walk.special.drain(..).map(|path| (Gap::Special, path)));
        for found in &self.walk.found {
            let path = Path::new(&found.entry.path);
            if matches!(&found.entry.kind, Kind::Link(target) if leaves(path, target.as_ref())) {
                self.gaps.push((Gap::OutwardLink, self.root.join(path)));
            }
        }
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
            format!("{first:?}{more} {why}")
        };
        let lines = self.gaps.chunk_by(|a, b| a.0 == b.0).map(line).chain(self.remarks.drain(..));
        lines.map(|line| format!("mesh: {what}: {line}")).collect()
    }
}

/// Reading a pipe would wait for ever.
fn has_unreadable_rules(directory: &Path) -> bool {
    fs::metadata(directory.join(".gitignore")).is_ok_and(|it| !it.is_file() && !it.is_dir())
}

/// Whether it is one of mesh's `own`, or another member on this machine keeps files there.
fn is_state(directory: &Path, own: &[PathBuf]) -> bool {
    let Some(above) = directory.parent() else { return false };
    let is_place = above.ends_with(run_dir::COPIES)
        && [FILES, LOCK].iter().all(|name| directory.join(name).exists());
    let is_beside_store =
        directory == store::directory(above) || directory.ends_with(aside::DIRECTORY);
    own.iter().any(|it| it == directory)
        || is_place
        || is_beside_store && store::Store::exists(above)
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
