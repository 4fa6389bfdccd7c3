//! `mesh cp`: a file or a directory of this machine, to the same path on many members.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mesh_core::MemberId;
use meshd_client::control::{Daemons, each};

use super::chain::{self, Destination, Failures, Hop, News};
use super::hashes::Hashes;
use super::helper::Sees;
use super::listing::Listing;
use super::manifest::Manifest;
use super::mark::Mark;
use super::origin::Origin;
use super::remote::Remote;
use super::snapshot::local_state_dir;
use super::walk::Found;

pub(crate) struct Copy {
    pub manifest: Manifest,
    pub warnings: Vec<String>,
    origin: Origin,
    hashes: Hashes,
    to: Destination,
    /// The destination's directory, if here that is the source's.
    onto_itself: Option<PathBuf>,
}

impl Copy {
    /// Reads what it has no hashes for. `source` has no link in it, and `path` is absolute.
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
        let mut hashes = Hashes::load(&local_state_dir(daemons)?, source);
        let manifest = origin.manifest(found, &mut hashes)?;
        hashes.save();
        let onto_itself = path.canonicalize().is_ok_and(|it| it == source).then(|| root.into());
        let to = Destination::Directory { root: root.into(), subject: path.into() };
        Ok(Self { manifest, warnings, origin, hashes, to, onto_itself })
    }

    /// Those of the `members` to which the destination is not the source itself. There we would undo
    /// what the user has written since the source was read.
    fn others(&self, daemons: &Daemons, members: &[MemberId]) -> Vec<MemberId> {
        let name = hex::encode(meshd_base::random::bytes::<8>());
        let mark = self.onto_itself.as_ref().and_then(|root| Some((root, Mark::set(root, &name)?)));
        let Some((root, _mark)) = mark else { return members.into() };
        let sees = |member| Remote::open(daemons, member)?.call(&Sees(root.into(), name.clone()));
        let others =
            each(members.iter().copied(), |it| (!matches!(sees(it), Ok(true))).then_some(it));
        others.into_iter().flatten().collect()
    }

    pub(crate) fn send(
        &mut self,
        daemons: &Daemons,
        members: &[MemberId],
        tell: &(dyn Fn(News) + Sync),
    ) -> Result<Failures> {
        let members = self.others(daemons, members);
        let route = members.iter().map(|it| Hop { member: it.index(), to: self.to.clone() });
        let sent = chain::send(daemons, &self.manifest, &mut self.origin, route.collect(), tell);
        // Only a failure on all of them can be the source's.
        if !sent.as_ref().is_ok_and(|failures| failures.len() < members.len().max(1)) {
            self.hashes.distrust();
        }
        sent
    }
}
