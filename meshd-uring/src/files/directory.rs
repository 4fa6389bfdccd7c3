//! A directory as the destination of a transfer. A file gets its name only once it is whole.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use rustix::fs::Mode;

use super::beneath::Beneath;
use super::hashes::{Hashes, hash_file};
use super::manifest::{Entry, FileInfo, Hash, Kind, Manifest};
use super::partial::{self, Partial};
use super::staging::{self, Staging, beside, set_attributes};
use super::transfer::{Output, SMALL, Sink, Source, read_range};
use super::walk::{Found, PART_PREFIX, Stamp, open_file, unless_gone};

/// A directory whose files are compared with manifests.
pub(super) struct Directory {
    pub root: PathBuf,
    inside: Beneath,
    pub hashes: Hashes,
}

/// What a path holds.
pub(super) enum There {
    Nothing,
    /// A socket, a device or a pipe.
    Special,
    Found(Found),
}

impl Directory {
    pub(super) fn open(root: &Path, hashes: Hashes) -> Result<Self> {
        let inside = Beneath::open(root).with_context(|| format!("cannot open {root:?}"))?;
        Ok(Self { root: root.into(), inside, hashes })
    }

    /// Makes it if need be. The user has named it, so it may be a link.
    pub(super) fn named(root: &Path, hashes: Hashes) -> Result<Self> {
        let made = fs::create_dir_all(root).and_then(|()| root.canonicalize());
        Self::open(&made.with_context(|| format!("cannot make the directory {root:?}"))?, hashes)
    }

    /// A name for `path` that holds until the next call.
    pub(super) fn reach(&mut self, path: &OsStr) -> io::Result<PathBuf> {
        self.inside.reach(path.as_ref())
    }

    pub(super) fn look(&mut self, path: &OsStr) -> Result<There> {
        let found = self
            .inside
            .stat(path.as_ref())
            .and_then(|stat| Found::new(path, &stat, || self.reach(path)));
        let found = unless_gone(found);
        Ok(match found.with_context(|| format!("cannot read {:?}", self.root.join(path)))? {
            None => There::Nothing,
            Some(None) => There::Special,
            Some(Some(found)) => There::Found(found),
        })
    }

    /// Whether what was found has the content of `kind`. Dates and modes do not count.
    pub(super) fn is_same(&mut self, found: &Found, kind: &Kind) -> bool {
        match (&found.entry.kind, kind) {
            (Kind::Directory { .. }, Kind::Directory { .. }) => true,
            (Kind::Link(there), Kind::Link(wanted)) => there == wanted,
            (Kind::File(there), Kind::File(wanted)) => {
                there.len == wanted.len && self.hash(found) == Some(wanted.hash)
            }
            _ => false,
        }
    }

    /// `None` if it cannot be read, or is being written.
    pub(super) fn hash(&mut self, Found { entry, stamp }: &Found) -> Option<Hash> {
        if let Some(hash) = self.hashes.get(*stamp) {
            return Some(hash);
        }
        let (seen, file) = (SystemTime::now(), open_file(&self.reach(&entry.path).ok()?).ok()?);
        let hash = hash_file(&file, stamp.len, true).ok().filter(|_| stamp.fits(&file))?;
        self.hashes.note(*stamp, hash, seen);
        Some(hash)
    }

    /// A byte for each entry: whether a file of its length is there, which may have its content.
    pub(super) fn lookalikes(root: &Path, manifest: &Manifest) -> Vec<u8> {
        let mut inside = root.canonicalize().and_then(|root| Beneath::open(&root)).ok();
        let mut is_there = |Entry { path, kind }: &Entry| {
            Some(Stamp::from(&inside.as_mut()?.stat(path.as_ref()).ok()?).len == kind.file()?.len)
        };
        manifest.entries().iter().map(|entry| u8::from(is_there(entry) == Some(true))).collect()
    }

    /// A directory that is not empty stays.
    pub(super) fn remove(&mut self, Entry { path, kind }: &Entry) -> Result<()> {
        let remove = if kind.is_directory() { fs::remove_dir } else { fs::remove_file };
        let removed = unless_gone(self.reach(path).and_then(remove));
        match removed {
            Err(_) if kind.is_directory() => Ok(()),
            removed => removed
                .map(drop)
                .with_context(|| format!("cannot remove {:?}", self.root.join(path))),
        }
    }

    /// With `is_durable`, a power cut leaves no file cut short under its own name.
    pub(super) fn receive<'a>(
        &'a mut self,
        manifest: &'a Manifest,
        is_durable: bool,
    ) -> Arrival<'a> {
        let (places, repeats, staging) =
            (HashMap::new(), Vec::new(), Staging::new(&self.root, is_durable));
        Arrival { to: self, manifest, is_durable, places, repeats, staging }
    }
}

/// The directories that hold only small files, and enough of those to be worth a draft of their own.
fn flat_directories(manifest: &Manifest) -> HashSet<&Path> {
    const LEAST_FILES: usize = 8;
    let mut counts = HashMap::new();
    for Entry { path, kind } in manifest.entries() {
        let count = counts.entry(beside(path.as_ref())).or_insert(Some(0));
        *count = count.filter(|_| kind.file().is_some_and(|it| it.len <= SMALL)).map(|it| it + 1);
    }
    counts.into_iter().filter(|(_, count)| *count >= Some(LEAST_FILES)).map(|it| it.0).collect()
}

/// One transfer into a directory. Files are named by their indices in the manifest.
pub(super) struct Arrival<'a> {
    to: &'a mut Directory,
    manifest: &'a Manifest,
    is_durable: bool,
    /// For each content, a file that has it or is about to.
    places: HashMap<Hash, usize>,
    /// Files that are copied from those at the end.
    repeats: Vec<usize>,
    staging: Staging,
}

impl Arrival<'_> {
    fn cannot_write(&self, index: usize) -> String {
        format!("cannot write {:?}", self.to.root.join(&self.manifest.entries()[index].path))
    }

    /// Makes a link at once, and a directory unless it is `flat`. Says whether the entry needs no content.
    fn prepare(&mut self, Entry { path, kind }: &Entry, flat: &HashSet<&Path>) -> Result<bool> {
        if self.staging.unmade.contains_key(beside(path.as_ref())) {
            return Ok(false);
        }
        let there = self.to.look(path)?;
        if let There::Found(found) = &there
            && self.to.is_same(found, kind)
        {
            if let (Kind::File(there), Kind::File(file)) = (&found.entry.kind, kind)
                && (there.modified, there.mode) != (file.modified, file.mode)
            {
                let open = open_file(&self.to.reach(path)?)?;
                set_attributes(&open, file)?;
                self.to.hashes.note(Stamp::of(&open)?, file.hash, SystemTime::now());
            }
            return Ok(true);
        }
        let is_taken = !matches!(there, There::Nothing);
        if matches!(there, There::Found(found) if found.entry.kind.is_directory()) {
            bail!("it is a directory here, and not at the source; move it away");
        }
        match kind {
            Kind::Directory { .. } if is_taken => {
                bail!("it is a directory at the source, and a link or a file here; move it away")
            }
            &Kind::Directory { mode } if flat.contains(Path::new(path)) => {
                self.staging.unmade.insert(path.into(), Mode::from(u32::from(mode) | 0o700));
            }
            &Kind::Directory { mode } => {
                let at = self.to.reach(path)?;
                // Another member may share this disk.
                DirBuilder::new().recursive(true).mode(u32::from(mode) | 0o700).create(at)?
            }
            Kind::Link(target) => {
                let at = self.to.reach(path)?;
                let draft = tempfile::Builder::new()
                    .prefix(PART_PREFIX)
                    .make_in(beside(&at), |it| std::os::unix::fs::symlink(target, it))?;
                draft.persist(&at).map_err(|error| error.error)?
            }
            Kind::File(_) => return Ok(false),
        }
        self.staging.will_sync(path);
        Ok(true)
    }

    fn open_content(&mut self, file: &FileInfo) -> Result<File> {
        let (path, _) = self.manifest.file(self.places[&file.hash])?;
        let open = self.to.reach(path).and_then(|at| open_file(&at));
        open.with_context(|| format!("cannot read {:?}", self.to.root.join(path)))
    }
}

impl Source for Arrival<'_> {
    fn read(&mut self, _: &OsStr, file: &FileInfo, from: u64, to: Output<'_>) -> Result<()> {
        read_range(&self.open_content(file)?, from..file.len, to)
    }
}

impl Sink for Arrival<'_> {
    fn lacking(&mut self, manifest: &Manifest) -> Result<Vec<usize>> {
        let (mut missing, flat) = (Vec::new(), flat_directories(manifest));
        for (index, entry) in manifest.entries().iter().enumerate() {
            let is_there = self.prepare(entry, &flat).with_context(|| self.cannot_write(index))?;
            match entry.kind.file() {
                Some(file) if is_there => _ = self.places.insert(file.hash, index),
                Some(file) => missing.push((index, file.hash)),
                None => {}
            }
        }
        let mut lacking = Vec::new();
        for (index, hash) in missing {
            let is_first = *self.places.entry(hash).or_insert(index) == index;
            if is_first { &mut lacking } else { &mut self.repeats }.push(index);
        }
        Ok(lacking)
    }

    fn partials(&self) -> (PathBuf, bool) {
        (self.to.root.clone(), self.is_durable)
    }

    fn put_small(&mut self, index: usize, file: &FileInfo, bytes: &[u8]) -> Result<()> {
        let (path, _) = self.manifest.file(index)?;
        self.staging.add((path, file), &mut self.to.hashes, |open| open.write_all(bytes))
    }

    fn put_large(&mut self, index: usize, file: &FileInfo, partial: &Partial) -> Result<()> {
        let synced = if self.is_durable { partial.file.sync_data() } else { Ok(()) };
        let ready = synced.and_then(|()| set_attributes(&partial.file, file));
        let (path, _) = self.manifest.file(index)?;
        let named = ready
            .and_then(|()| staging::name(&mut self.to.inside, &partial.path, path.as_ref(), file));
        if let Some(stamp) = named.with_context(|| self.cannot_write(index))? {
            self.to.hashes.note(stamp, file.hash, SystemTime::now());
        }
        self.staging.will_sync(path);
        Ok(())
    }

    fn commit(&mut self) -> Result<()> {
        self.staging.flush(&mut self.to.hashes)?;
        for index in std::mem::take(&mut self.repeats) {
            let (path, file) = self.manifest.file(index)?;
            let mut from = self.open_content(file)?;
            self.staging.add((path, file), &mut self.to.hashes, |open| {
                io::copy(&mut from, open).map(drop)
            })?;
        }
        self.staging.flush(&mut self.to.hashes)?;
        self.staging.sync().with_context(|| format!("cannot write to {:?}", self.to.root))?;
        partial::remove_abandoned(&self.to.root);
        self.to.hashes.save();
        Ok(())
    }
}
