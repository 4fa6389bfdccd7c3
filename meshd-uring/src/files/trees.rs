//! The directories in which ranks and tasks run.
//!
//! A member has a *place* for each directory that was synced to it, and in that one or more *trees*.
//! A tree is a snapshot together with what ranks wrote there. It serves one job at a time, and the
//! next job takes it over. So nothing is copied for a run that changes nothing, and nothing has to
//! be done when a job ends.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use meshd_base::run_dir;
use serde::{Deserialize, Serialize};

use super::aside::Aside;
use super::directory::{Directory, There};
use super::hashes::{FINE_TICK, Hashes};
use super::manifest::{Entry, Kind, Manifest};
use super::store::Store;
use super::transfer::Intake;
use super::walk::{Stamp, remove_tree, unless_gone};
use super::{layer, released};

/// In a place: the first tree, the lock on choosing a tree, and which directory it is a copy of.
pub(crate) const FILES: &str = "files";
pub(super) const LOCK: &str = "lock";
pub(super) const SOURCE: &str = "source";
/// The ends of the names beside a tree: its lock, and the snapshot that it was last given.
const IN_USE: &str = "lock";
const MANIFEST: &str = "manifest";

/// Who will run in a tree.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Tenant {
    /// It has a tree to itself, with what earlier jobs wrote.
    Job,
    /// Its tasks share the first tree.
    Batch,
    /// It has one of the other trees to itself.
    Task,
}

pub(crate) fn place(state_dir: &Path, name: &str) -> PathBuf {
    state_dir.join(run_dir::COPIES).join(name)
}

/// For as long as any process has this, the tree at `root` goes to nobody else.
pub(crate) fn occupy(root: &Path) -> Result<File> {
    let lock = open_lock(&root.with_extension(IN_USE))?;
    lock.lock_shared()?;
    Ok(lock)
}

fn open_lock(path: &Path) -> Result<File> {
    let open = File::options().create(true).append(true).read(true).open(path);
    open.with_context(|| format!("cannot make {path:?}"))
}

/// A place, while nobody else changes its trees.
pub(super) struct Place<'a> {
    state_dir: &'a Path,
    pub path: PathBuf,
    _lock: File,
}

pub(super) struct Tree {
    pub directory: Directory,
    /// The snapshot that it was last given.
    pub manifest: Manifest,
    /// When that was, as a [`Stamp`] counts time. What has changed since is its last tenant's work.
    pub began: u64,
}

impl<'a> Place<'a> {
    pub(super) fn lock(state_dir: &'a Path, name: &str) -> Result<Self> {
        let path = place(state_dir, name);
        loop {
            run_dir::make_private(&path)?;
            let lock = open_lock(&path.join(LOCK))?;
            lock.lock()?;
            // `mesh gc` may have removed it meanwhile.
            if run_dir::is_at(&lock.metadata()?, &path.join(LOCK)) {
                return Ok(Self { state_dir, path, _lock: lock });
            }
        }
    }

    fn root(&self, number: u32) -> PathBuf {
        self.path.join(if number == 0 { FILES.into() } else { format!("{FILES}-{number}") })
    }

    /// Those that there are, the first first.
    pub(super) fn roots(&self) -> Result<Vec<PathBuf>> {
        let mut roots = BTreeSet::new();
        for entry in fs::read_dir(&self.path)? {
            let path = entry?.path();
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if name.starts_with(FILES) && path.extension().is_none() {
                roots.insert(path);
            }
        }
        Ok(roots.into_iter().collect())
    }

    pub(super) fn is_idle(root: &Path) -> bool {
        File::open(root.with_extension(IN_USE)).map_or(true, |lock| lock.try_lock().is_ok())
    }

    pub(super) fn open(&self, root: &Path) -> Result<Tree> {
        // A rank may have put a link there, through which we would write outside the tree.
        if root.symlink_metadata().is_ok_and(|it| !it.is_dir()) {
            fs::remove_file(root)?;
        }
        run_dir::make_private(root)?;
        let mut directory = Directory::open(root, Hashes::load(self.state_dir, root))?;
        let stored = root.with_extension(MANIFEST);
        let began = rustix::fs::stat(stored).map_or(0, |it| Stamp::from(&it).modified);
        let manifest = match released::sent_to(&mut directory)? {
            Some(manifest) => manifest,
            None => stored_manifest(root),
        };
        Ok(Tree { directory, manifest, began })
    }

    /// Returns the tree's root, its lock, and a line if anything gave way.
    pub(super) fn check_out(
        &self,
        store: &mut Store,
        snapshot: &Manifest,
        tenant: Tenant,
    ) -> Result<(PathBuf, File, Option<String>)> {
        let idle_from = |first| (first..).map(|it| self.root(it)).find(|it| Self::is_idle(it));
        let root = match tenant {
            Tenant::Job => {
                self.roots()?.into_iter().find(|it| Self::is_idle(it)).or_else(|| idle_from(0))
            }
            Tenant::Batch => Some(self.root(0)),
            Tenant::Task => idle_from(1),
        };
        let root = root.expect("the numbers do not end");
        let (lock, mut tree) = (occupy(&root)?, self.open(&root)?);
        let mut aside = Aside::new(self.state_dir);
        if tenant == Tenant::Job {
            layer::gather(self, &mut tree, &mut aside)?;
        }
        // A batch's other tasks may be running there.
        if tenant != Tenant::Batch || tree.manifest != *snapshot {
            let changed = tree.make_way(snapshot, &mut aside)?;
            // Only a batch's tree is used again without being checked.
            let mut arrival = tree.directory.receive(&changed, tenant == Tenant::Batch);
            Intake::begin(&mut arrival, &changed)?.take_all(store, &|_, _| {})?;
            drop(arrival);
            tree.record(snapshot)?;
        }
        if tenant == Tenant::Job {
            let stored = root.with_extension(MANIFEST);
            await_tick(&stored).with_context(|| format!("cannot write {stored:?}"))?;
        }
        Ok((root, lock, aside.report("the submitted files")))
    }

    /// Removes from the idle trees all that is still as it was sent, or with `is_named` all there is.
    /// Says whether anything stays.
    pub(super) fn strip(self, is_named: bool) -> Result<bool> {
        let mut stays = false;
        for root in self.roots()? {
            if !Self::is_idle(&root) {
                stays = true;
            } else if is_named {
                remove_tree(&root);
            } else {
                let mut tree = self.open(&root)?;
                layer::return_borrowed(&mut tree)?;
                tree.remove_unchanged(|_| true)?;
                tree.record(&Manifest::default())?;
                stays |= fs::remove_dir(&root).is_err();
            }
        }
        if !stays {
            fs::remove_dir_all(&self.path)
                .with_context(|| format!("cannot remove {:?}", self.path))?;
        }
        Ok(stays)
    }
}

/// Returns once a change gets a later date than the last write to `path`. A job can start within one tick of
/// the file system's clock, and its writes must not pass for an earlier job's.
fn await_tick(path: &Path) -> std::io::Result<()> {
    let (file, began) = (File::open(path)?, Instant::now());
    loop {
        file.set_permissions(file.metadata()?.permissions())?;
        let stamp = Stamp::of(&file)?;
        if stamp.changed > stamp.modified || began.elapsed() > FINE_TICK {
            return Ok(());
        }
        std::thread::sleep(Duration::from_micros(500));
    }
}

/// One that a power cut has damaged counts as empty, so that all files pass for the ranks' own.
pub(super) fn stored_manifest(root: &Path) -> Manifest {
    let bytes = fs::read(root.with_extension(MANIFEST)).unwrap_or_default();
    Manifest::decode(&bytes).unwrap_or_default()
}

pub(super) fn forget_manifest(root: &Path) -> std::io::Result<()> {
    unless_gone(fs::remove_file(root.with_extension(MANIFEST))).map(drop)
}

impl Tree {
    fn record(&mut self, snapshot: &Manifest) -> Result<()> {
        let root = &self.directory.root;
        let (draft, stored) = (root.with_extension("draft"), root.with_extension(MANIFEST));
        let written =
            fs::write(&draft, snapshot.encode()).and_then(|()| fs::rename(draft, &stored));
        written.with_context(|| format!("cannot write {stored:?}"))?;
        Ok(released::forget_list(root)?)
    }

    /// Of the last snapshot's entries that `is_chosen`.
    fn remove_unchanged(&mut self, is_chosen: impl Fn(&Entry) -> bool) -> Result<()> {
        for entry in self.manifest.entries().iter().rev().filter(|entry| is_chosen(entry)) {
            if let There::Found(found) = self.directory.look(&entry.path)?
                && self.directory.is_same(&found, &entry.kind)
            {
                self.directory.remove(entry)?;
            }
        }
        Ok(())
    }

    /// Leaves nothing that differs from `snapshot` at any of its paths. Returns what is yet to be written.
    fn make_way(&mut self, snapshot: &Manifest, aside: &mut Aside) -> Result<Manifest> {
        let has_gone = |old: &Entry| {
            snapshot.get(&old.path).is_none_or(|new| new.is_directory() != old.kind.is_directory())
        };
        if self.manifest != *snapshot {
            self.remove_unchanged(has_gone)?;
        }
        let (mut modules, mut changed) = (BTreeSet::new(), Vec::new());
        for entry @ Entry { path, kind } in snapshot.entries() {
            let found = match self.directory.look(path)? {
                There::Found(found) if self.directory.is_same(&found, kind) => {
                    let attributes = |kind: &Kind| kind.file().map(|it| (it.modified, it.mode));
                    changed.extend(
                        (attributes(&found.entry.kind) != attributes(kind)).then(|| entry.clone()),
                    );
                    continue;
                }
                There::Found(found) => Some(found),
                There::Special => {
                    fs::remove_file(self.directory.reach(path)?)?;
                    None
                }
                There::Nothing => None,
            };
            changed.push(entry.clone());
            if Path::new(path).extension() == Some(OsStr::new("py")) {
                modules.extend(Path::new(path).parent().map(|it| it.join("__pycache__")));
            }
            let Some(found) = found else { continue };
            let was_sent =
                self.manifest.get(path).is_some_and(|old| self.directory.is_same(&found, old));
            // A power cut leaves files empty.
            let is_empty = found.entry.kind.file().is_some_and(|file| file.len == 0);
            if is_empty || was_sent && !found.entry.kind.is_directory() {
                self.directory.remove(&found.entry)?;
            } else {
                aside.take(&mut self.directory, path)?;
            }
        }
        // Python would run the old code if an edit kept a file's size and the second of its date.
        modules.retain(|cache| snapshot.get(cache.as_os_str()).is_none());
        for cache in modules.into_iter().map(OsString::from) {
            if let There::Found(found) = self.directory.look(&cache)?
                && let Kind::Directory { .. } = found.entry.kind
            {
                let _ = fs::remove_dir_all(self.directory.reach(&cache)?);
            }
        }
        Ok(changed.into_iter().collect())
    }
}

#[test]
fn what_is_written_after_a_tick_has_a_later_date() {
    let dir = tempfile::tempdir().unwrap();
    let write = |name: String| {
        fs::write(dir.path().join(&name), "text").unwrap();
        Stamp::of(&File::open(dir.path().join(name)).unwrap()).unwrap()
    };
    for turn in 0..20 {
        let before = write(format!("before-{turn}"));
        await_tick(&dir.path().join(format!("before-{turn}"))).unwrap();
        assert!(write(format!("after-{turn}")).changed > before.modified);
    }
}
