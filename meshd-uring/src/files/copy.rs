//! `mesh cp`: a file or a directory of this machine, to the same path on many members.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mesh_core::MemberId;
use meshd_client::control::Daemons;

use super::chain::{self, Destination, Failures, Hop, News};
use super::hashes::Hashes;
use super::listing::Listing;
use super::manifest::Manifest;
use super::origin::Origin;
use super::snapshot::local_state_dir;
use super::walk::Found;

pub(crate) struct Copy {
    pub manifest: Manifest,
    pub warnings: Vec<String>,
    origin: Origin,
    hashes: Hashes,
    to: Destination,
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
            let found = Found::new(name, source, &file.metadata()?)?;
            origin.pin_as(name, file);
            (root, found.into_iter().collect())
        };
        let mut hashes = Hashes::load(&local_state_dir(daemons)?, source);
        let manifest = origin.manifest(found, &mut hashes)?;
        hashes.save();
        let to = Destination::Directory { root: root.into(), subject: path.into() };
        Ok(Self { manifest, warnings, origin, hashes, to })
    }

    pub(crate) fn send(
        &mut self,
        daemons: &Daemons,
        members: &[MemberId],
        tell: &(dyn Fn(News) + Sync),
    ) -> Result<Failures> {
        let route = members.iter().map(|it| Hop { member: it.index(), to: self.to.clone() });
        let sent = chain::send(daemons, &self.manifest, &mut self.origin, route.collect(), tell);
        // Only a failure on all of them can be the source's.
        if !sent.as_ref().is_ok_and(|failures| failures.len() < members.len()) {
            self.hashes.distrust();
        }
        sent
    }
}
