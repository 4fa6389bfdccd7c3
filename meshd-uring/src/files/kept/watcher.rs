//! One member's part in cuts: it lists the kept directories, reads their files and sends them.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use meshd_client::control::Daemons;
use meshd_client::impl_call;
use serde::{Deserialize, Serialize};

use super::Kept;
use super::open_files::OpenFiles;
use super::renames::{Rename, Renames};
use crate::files::aside::Aside;
use crate::files::chain::{self, Failures, Hop};
use crate::files::directory::Directory;
use crate::files::hashes::Hashes;
use crate::files::manifest::{Entry, Hash, Manifest, lineage};
use crate::files::mark::Mark;
use crate::files::origin::{Changed, Origin};
use crate::files::walk::{Found, Stamp, Walk};
use crate::supervise::retry_briefly;

/// The later requests on this stream are about these directories.
#[derive(Serialize, Deserialize)]
pub(in crate::files) struct Watch {
    /// The ranks' working directory.
    pub root: OsString,
    pub kept: Kept,
    /// The job, unless that is in a tree of its own.
    pub claimant: Option<String>,
}
impl_call!(Watch as "Files" / "Watch" => Watching);

#[derive(Serialize, Deserialize)]
pub(in crate::files) struct Watching {
    /// Tells this life of the member from any other.
    pub life: String,
    /// Another of the job's watchers has the very same directory.
    pub shares_disk: bool,
}

#[derive(Serialize, Deserialize)]
pub(in crate::files) struct Look {
    /// The ranks have ended, so every file counts as closed.
    pub is_last: bool,
}
impl_call!(Look as "Files" / "Look" => Sight);

/// What has happened since the look before.
#[derive(Serialize, Deserialize)]
pub(in crate::files) struct Sight {
    pub has_changed: bool,
    pub renames: Vec<Rename>,
    pub may_miss_renames: bool,
}

/// If the reply is true, the manifest of the last look follows. Its open files have no hash.
/// Otherwise a file has changed since.
#[derive(Serialize)]
pub(in crate::files) struct Read;
impl_call!(Read as "Files" / "Read" => bool);

/// With a part of that manifest, to send along the route. The reply is `None` if a file has changed.
#[derive(Serialize, Deserialize)]
pub(in crate::files) struct Supply(pub Vec<Hop>);
impl_call!(Supply as "Files" / "Supply" => Option<Failures>);

/// With two manifests. It removes all that differs from the first: for good if it is in the second,
/// and otherwise by moving it aside, of which the reply then tells.
#[derive(Serialize)]
pub(in crate::files) struct Clear;
impl_call!(Clear as "Files" / "Clear" => Option<String>);

pub(in crate::files) struct Watcher {
    state_dir: PathBuf,
    root: PathBuf,
    /// What its hashes are known by.
    subject: PathBuf,
    kept: Kept,
    renames: Renames,
    /// As of the last look.
    closed: Vec<Found>,
    open: Vec<Entry>,
    open_files: OpenFiles,
    origin: Origin,
    _mark: Option<Mark>,
}

impl Watcher {
    pub(in crate::files) fn new(
        state_dir: &Path,
        Watch { root, kept, claimant }: Watch,
    ) -> Result<(Self, Watching)> {
        let subject = kept.subject(&root);
        let root = Path::new(&root).canonicalize();
        let root =
            root.context("the working directory is not there; make it, or give --cwd or --sync")?;
        for path in kept.paths().flat_map(|path| lineage(path.as_os_str())).map(|it| root.join(it))
        {
            ensure!(
                !path.is_symlink(),
                "{path:?} is a link; give --cwd, and keep the directory itself"
            );
        }
        let (_mark, shares_disk) =
            claimant.map_or(Ok((None, false)), |job| claim(&root, &kept, &job))?;
        let this = Self {
            _mark,
            renames: Renames::follow(&root, &kept)?,
            origin: Origin::strict(&root),
            closed: Vec::new(),
            open: Vec::new(),
            open_files: OpenFiles::default(),
            state_dir: state_dir.into(),
            root,
            subject,
            kept,
        };
        Ok((this, Watching { life: life(), shares_disk }))
    }

    fn list(&self) -> Result<Vec<Found>> {
        let mut walk = Walk::default();
        for kept in self.kept.paths() {
            let above: Vec<_> = lineage(kept.as_os_str()).collect();
            let mut is_directory = true;
            for path in above.into_iter().rev() {
                is_directory = is_directory && walk.add(&self.root, path.as_ref())?;
            }
            if is_directory {
                walk.add_below(&self.root, kept)?;
            }
        }
        walk.found
            .retain(|it| it.entry.kind.is_directory() || self.kept.holds(it.entry.path.as_ref()));
        Ok(walk.sorted().found)
    }

    fn is_as_before(&self, all: &[Found]) -> bool {
        let closed = all.iter().filter(|it| !self.open_files.0.contains_key(&it.entry.path));
        closed.map(identity).eq(self.closed.iter().map(identity))
    }

    pub(in crate::files) fn look(&mut self, look: &Look) -> Result<Sight> {
        self.origin = Origin::strict(&self.root);
        let all = self.list()?;
        if look.is_last {
            self.open_files = OpenFiles::default();
        } else if !self.is_as_before(&all) || !self.open_files.are_still_open(&self.root) {
            self.open_files = OpenFiles::below(&self.root);
        }
        let has_changed = !self.is_as_before(&all);
        let (open, closed): (Vec<_>, _) =
            all.into_iter().partition(|it| self.open_files.0.contains_key(&it.entry.path));
        (self.open, self.closed) = (open.into_iter().map(|it| it.entry).collect(), closed);
        let (renames, may_miss_renames) = self.renames.take();
        Ok(Sight { has_changed: has_changed || !renames.is_empty(), renames, may_miss_renames })
    }

    pub(in crate::files) fn read(&mut self) -> Result<Option<Manifest>> {
        let mut hashes = Hashes::load(&self.state_dir, &self.subject);
        let closed = self.origin.manifest(self.closed.clone(), &mut hashes);
        hashes.save();
        let with_open =
            |closed: Manifest| closed.entries().iter().chain(&self.open).cloned().collect();
        Ok(unless_changed(closed)?.map(with_open))
    }

    pub(in crate::files) fn supply(
        &mut self,
        daemons: &Daemons,
        manifest: &Manifest,
        route: Vec<Hop>,
    ) -> Result<Option<Failures>> {
        for (index, file) in manifest.files() {
            self.origin.pin(&manifest.entries()[index].path, file);
        }
        let failures =
            unless_changed(chain::send(daemons, manifest, &mut self.origin, route, &|_| {}))?;
        let is_explained = |_: &Failures| !self.list().is_ok_and(|all| self.is_as_before(&all));
        Ok(failures.filter(|failures| failures.is_empty() || !is_explained(failures)))
    }

    pub(in crate::files) fn clear(
        &mut self,
        wanted: &Manifest,
        expendable: &Manifest,
    ) -> Result<Option<String>> {
        let mut directory =
            Directory::open(&self.root, Hashes::load(&self.state_dir, &self.subject))?;
        let mut aside = Aside::new(&self.state_dir);
        for found in self.list()?.iter().rev().filter(|it| self.kept.holds(it.entry.path.as_ref()))
        {
            let mut is_in = |manifest: &Manifest| {
                manifest.get(&found.entry.path).is_some_and(|kind| directory.is_same(found, kind))
            };
            let is_empty = found.entry.kind.file().is_some_and(|file| file.len == 0);
            if is_in(wanted) {
                continue;
            } else if found.entry.kind.is_directory() || is_empty || is_in(expendable) {
                directory.remove(&found.entry)?;
            } else {
                aside.take(&mut directory, &found.entry.path)?;
            }
        }
        directory.hashes.save();
        self.renames.take();
        Ok(aside.report("the kept directory's newest cut"))
    }
}

/// Two jobs would each take the other's files for leftovers. Says whether the job has it already.
fn claim(root: &Path, kept: &Kept, job: &str) -> Result<(Option<Mark>, bool)> {
    let prefix =
        format!("{:.8}-", Hash::of(kept.subject("".as_ref()).as_os_str().as_bytes()).to_string());
    // The last job's watcher may be ending.
    let marks = retry_briefly(|| {
        let marks = Mark::find(root, &prefix);
        let other = marks.iter().filter_map(|it| it.split('-').next()).find(|&it| it != job);
        ensure!(
            other.is_none(),
            "job {} keeps that in {root:?}; give each its own, or --sync",
            other.unwrap_or(job)
        );
        Ok(marks)
    })?;
    let name = format!("{prefix}{job}-{}", hex::encode(meshd_base::random::bytes::<4>()));
    Ok((Mark::set(root, &name), !marks.is_empty()))
}

/// Of the daemon that has started this helper.
fn life() -> String {
    const START_TIME: usize = 22;
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let daemon = std::os::unix::process::parent_id();
    format!("{} {daemon} {:?}", boot.trim(), crate::process::stat_field(daemon, START_TIME))
}

/// A directory's dates change with the open files in it.
fn identity(found: &Found) -> (&Entry, Option<Stamp>) {
    (&found.entry, found.entry.kind.file().map(|_| found.stamp))
}

fn unless_changed<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.is::<Changed>() => Ok(None),
        outcome => outcome.map(Some),
    }
}
