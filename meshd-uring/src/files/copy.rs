//! `mesh cp`: a file or a directory of this machine, to the same path on many members.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mesh_core::MemberId;
use meshd_client::control::{Daemons, each, frame};

use super::chain::{self, Destination, Failures, Hop, News};
use super::hashes::Hashes;
use super::helper::{Lookalikes, Sees};
use super::listing::Listing;
use super::manifest::Manifest;
use super::mark::Mark;
use super::origin::{Changed, Origin};
use super::remote::Remote;
use super::snapshot::local_state_dir;
use super::walk::Found;

pub(crate) struct Copy {
    found: Vec<Found>,
    pub warnings: Vec<String>,
    origin: Origin,
    hashes: Hashes,
    root: PathBuf,
    path: PathBuf,
    /// Here, the destination is the source.
    is_onto_itself: bool,
}

impl Copy {
    /// `source` has no link in it, and `path` is absolute.
    pub(crate) fn prepare(daemons: &Daemons, source: &Path, path: &Path) -> Result<Self> {
        let (mut origin, mut warnings) = (Origin::new(source), Vec::new());
        let (root, found) = if source.is_dir() {
            let mut listing = Listing::whole(source)?;
            warnings = listing.warnings("cp");
            (path, listing.walk.found)
        } else {
            ensure!(source.is_file(), "{source:?} is no file or directory; give one of those");
            let (root, name) =
                path.parent().zip(path.file_name()).context("give the file a name")?;
            let file = File::open(source).with_context(|| format!("cannot read {source:?}"))?;
            let found = Found::new(name, &rustix::fs::fstat(&file)?, || Ok(source.into()))?;
            origin.pin_as(name, file);
            (root, found.into_iter().collect())
        };
        let hashes = Hashes::load(&local_state_dir(daemons)?, source);
        let is_onto_itself = path.canonicalize().is_ok_and(|it| it == source);
        Ok(Self {
            found,
            warnings,
            origin,
            hashes,
            root: root.into(),
            path: path.into(),
            is_onto_itself,
        })
    }

    /// How many files it has, and their bytes.
    pub(crate) fn size(&self) -> (usize, u64) {
        let files = self.found.iter().filter_map(|it| it.entry.kind.file());
        (files.clone().count(), files.map(|file| file.len).sum())
    }

    /// Those of the `members` to which the destination is not the source itself. There we would undo
    /// what the user has written since the source was read.
    fn others(&self, daemons: &Daemons, members: &[MemberId]) -> Vec<MemberId> {
        let name = hex::encode(meshd_base::random::bytes::<8>());
        let mark = self.is_onto_itself.then(|| Mark::set(&self.root, &name)).flatten();
        let Some(_mark) = mark else { return members.into() };
        let sees = |member| {
            Remote::open(daemons, member)?.call(&Sees(self.root.clone().into(), name.clone()))
        };
        let others =
            each(members.iter().copied(), |it| (!matches!(sees(it), Ok(true))).then_some(it));
        others.into_iter().flatten().collect()
    }

    /// A file needs its hash before the transfer only if some member may have it already.
    fn with_hashes_deferred(&mut self, daemons: &Daemons, members: &[MemberId]) -> Vec<Found> {
        let mut found = self.found.clone();
        let is_unread = |it: &&mut Found| {
            it.entry.kind.file().is_some_and(|file| file.len > 0)
                && self.hashes.get(it.stamp).is_none()
        };
        let unread: Vec<_> = found.iter_mut().filter(is_unread).collect();
        let manifest: Manifest = unread.iter().map(|it| it.entry.clone()).collect();
        let answers = each(members.iter().filter(|_| !unread.is_empty()), |&member| {
            let helper = Remote::open(daemons, member)?;
            helper.call_with(&Lookalikes(self.root.clone().into()), &[&manifest])?;
            anyhow::Ok(frame::read_block(&helper)?)
        });
        for (at, file) in unread.into_iter().enumerate() {
            if answers.iter().flatten().all(|lookalikes| lookalikes.get(at) == Some(&0)) {
                self.origin.defer(file);
            }
        }
        found
    }

    pub(crate) fn send(
        &mut self,
        daemons: &Daemons,
        members: &[MemberId],
        tell: &(dyn Fn(News) + Sync),
    ) -> Result<Failures> {
        let members = self.others(daemons, members);
        let to = Destination::Directory {
            root: self.root.clone().into(),
            subject: self.path.clone().into(),
        };
        let route: Vec<_> =
            members.iter().map(|it| Hop { member: it.index(), to: to.clone() }).collect();
        let send = |this: &mut Self, found| {
            let manifest = this.origin.manifest(found, &mut this.hashes)?;
            let sent = chain::send(daemons, &manifest, &mut this.origin, route.clone(), tell);
            for (stamp, hash, seen) in this.origin.learned.drain(..) {
                this.hashes.note(stamp, hash, seen);
            }
            this.hashes.save();
            sent
        };
        let found = self.with_hashes_deferred(daemons, &members);
        let sent = match send(self, found) {
            // A file that is being written can still be taken as it is at one moment.
            Err(error) if error.is::<Changed>() => {
                let found = std::mem::take(&mut self.found);
                send(self, found)
            }
            sent => sent,
        };
        // Only a failure on all of them can be the source's.
        if sent.as_ref().is_ok_and(|failures| failures.len() == members.len().max(1)) {
            self.hashes.distrust();
        }
        sent
    }
}
