//! Copying kept directories to this machine, or to later work.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mesh_core::MemberId;
use meshd_client::control::Daemons;

use super::chain::{Destination, Hop};
use super::directory::{Directory, There};
use super::hashes::Hashes;
use super::holds::{self, Newest, from_any};
use super::manifest::{Entry, Kind, Manifest};
use super::snapshot::local_state_dir;

const TRIES: u32 = 3;

#[derive(Default)]
pub(crate) struct Fetched {
    /// The job, or the tasks that have a cut.
    pub owners: usize,
    pub files: usize,
    pub size: u64,
    /// Lines for the user.
    pub remarks: Vec<String>,
}

/// The newest cut of each owner that starts with `prefix` goes below `to`, under the rest of its name.
pub(crate) fn fetch(
    daemons: &Daemons,
    prefix: &str,
    to: &Path,
    progress: &dyn Fn(u64, u64),
) -> Result<Fetched> {
    let mut fetched = Fetched::default();
    // A running job may replace a cut between our finding it and our asking for it.
    retry(|| {
        fetched = Fetched { remarks: std::mem::take(&mut fetched.remarks), ..Fetched::default() };
        for_each_group(daemons, prefix, |holders, manifest, owners| {
            fetched.owners += owners;
            fetched.add(daemons, holders, manifest, to, progress)
        })
    })?;
    Ok(fetched)
}

/// The same, into a directory on each of those members. There may be up to `most` owners.
pub(crate) fn give(
    daemons: &Daemons,
    prefix: &str,
    most: usize,
    directories: &[(MemberId, OsString)],
) -> Result<()> {
    let hop = |(member, root): &(MemberId, OsString)| {
        let subject = Path::new(root).join(format!("\0{prefix}")).into();
        Hop { member: member.index(), to: Destination::Fetched { root: root.clone(), subject } }
    };
    let route: Vec<_> = directories.iter().map(hop).collect();
    // A member that dies on the way has left the view by the next try.
    retry(|| {
        let mut found = 0;
        for_each_group(daemons, prefix, |holders, manifest, owners| {
            found += owners;
            holds::spread(daemons, holders, manifest, &route)
        })?;
        // A cut has two holders.
        let status = daemons.status()?;
        let absent = status.members.iter().filter(|it| !status.is_present(it)).count();
        ensure!(
            found >= most || absent < 2,
            "{absent} members are absent, and may hold some of it; see `mesh status`"
        );
        Ok(())
    })
}

fn retry(mut attempt: impl FnMut() -> Result<()>) -> Result<()> {
    (1..TRIES).fold(attempt(), |outcome, _| outcome.or_else(|_| attempt()))
}

/// `take` gets the newest cuts that the same members hold as one manifest, with how many they are.
fn for_each_group(
    daemons: &Daemons,
    prefix: &str,
    mut take: impl FnMut(&[MemberId], &Manifest, usize) -> Result<()>,
) -> Result<()> {
    let mut by_holders = BTreeMap::<Vec<MemberId>, Vec<_>>::new();
    for (owner, Newest { manifest, holders, .. }) in holds::newest_cuts(daemons, prefix)? {
        by_holders.entry(holders).or_default().push((owner[prefix.len()..].to_owned(), manifest));
    }
    for (holders, cuts) in by_holders {
        let manifest: Manifest = from_any(daemons, &holders, |holder| {
            let mut entries = Vec::new();
            for (folder, hash) in &cuts {
                if !folder.is_empty() {
                    entries.push(Entry { path: folder.into(), kind: Kind::USUAL_DIRECTORY });
                }
                entries.extend(holds::get_manifest(holder, *hash)?.entries().iter().map(|entry| {
                    Entry {
                        path: Path::new(folder).join(&entry.path).into(),
                        kind: entry.kind.clone(),
                    }
                }));
            }
            Ok(entries.into_iter().collect())
        })?;
        take(&holders, &manifest, cuts.len())?;
    }
    Ok(())
}

impl Fetched {
    pub(super) fn add(
        &mut self,
        daemons: &Daemons,
        holders: &[MemberId],
        manifest: &Manifest,
        to: &Path,
        progress: &dyn Fn(u64, u64),
    ) -> Result<()> {
        let subject = std::path::absolute(to)?.join("\0fetched");
        let mut directory =
            Directory::named(to, Hashes::load(&local_state_dir(daemons)?, &subject))?;
        for entry in manifest.entries() {
            self.remarks.extend(spare_if_newer(&mut directory, entry)?);
        }
        from_any(daemons, holders, |holder| {
            holds::pull(holder, manifest, &mut directory, progress)
        })?;
        self.files += manifest.file_count();
        self.size += manifest.size();
        Ok(())
    }
}

/// A file here that was written after the one that is coming gets another name. Returns a line if so.
pub(super) fn spare_if_newer(
    directory: &mut Directory,
    Entry { path, kind }: &Entry,
) -> Result<Option<String>> {
    let (There::Found(found), Kind::File(coming)) = (directory.look(path)?, kind) else {
        return Ok(None);
    };
    let is_newer = found.entry.kind.file().is_some_and(|here| here.modified > coming.modified);
    if !is_newer || directory.is_same(&found, kind) {
        return Ok(None);
    }
    let mut spared = path.clone();
    while !matches!(directory.look(&spared)?, There::Nothing) {
        spared.push("~");
    }
    let (from, to) = (directory.reach(path)?, directory.reach(&spared)?);
    fs::rename(from, to).with_context(|| format!("cannot rename {path:?}"))?;
    Ok(Some(format!("{path:?} was newer here, and that version is now {spared:?}")))
}
