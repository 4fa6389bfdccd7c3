//! Making the members' kept directories what the newest cut says.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result};
use mesh_core::MemberId;

use super::Cuts;
use super::cuts::Cut;
use super::merge::Merge;
use super::watcher::Clear;
use crate::files::chain::{Destination, Hop};
use crate::files::fetch::Fetched;
use crate::files::holds::{self, from_any};
use crate::files::manifest::{Entry, Manifest, lineage};
use crate::files::remote::{label, with_stores};
use crate::files::snapshot::Snapshot;
use crate::files::store::{Hold, Purpose};

impl Cuts {
    /// For a task, which starts with what its snapshot has. `directory` is where it runs, in that.
    pub(crate) fn start_from(&mut self, snapshot: &Snapshot, directory: &Path, holder: MemberId) {
        let inside = snapshot.manifest.entries().iter().filter_map(|Entry { path, kind }| {
            let path = Path::new(path).strip_prefix(directory).ok()?;
            let is_kept = self.kept.concerns(path) && path.file_name().is_some();
            is_kept.then(|| Entry { path: path.into(), kind: kind.clone() })
        });
        self.newest = Cut { number: 0, manifest: inside.collect(), holders: vec![holder] };
        self.restored = self.newest.manifest.clone();
    }

    /// Goes on from the newest cut that another process made for this owner, if there is one.
    pub(crate) fn take_over(&mut self) -> Result<()> {
        let Some(found) = holds::newest_cuts(&self.daemons, &self.owner)?.remove(&self.owner)
        else {
            return Ok(());
        };
        let manifest =
            from_any(&self.daemons, &found.holders, |it| holds::get_manifest(it, found.manifest))?;
        let hold = Hold { owner: self.owner.clone(), purpose: Purpose::Cut(found.number) };
        self.older = (vec![hold], found.holders.iter().copied().collect());
        self.newest = Cut { number: found.number, manifest, holders: found.holders };
        Ok(())
    }

    /// Gives every member the whole cut. No rank runs.
    pub(crate) fn restore(&mut self) -> Result<()> {
        let cut = self.newest.manifest.clone();
        let shares = self.members().iter().map(|member| (member, &cut)).collect();
        self.give(&shares)?;
        self.merge = Merge::from_cut(&cut);
        for watched in self.members.values_mut() {
            watched.renames.clear();
            self.merge.listings.insert(watched.member, cut.clone());
        }
        self.restored = cut;
        Ok(())
    }

    /// The same for one member, while ranks run on others.
    pub(crate) fn restore_on(&mut self, member: MemberId) -> Result<()> {
        let cut = self.newest.manifest.clone();
        self.give(&[(member, &cut)].into())?;
        self.merge.listings.insert(member, cut);
        Ok(())
    }

    /// Leaves each file of the cut on some member, and nothing else on any. So a later job, which
    /// merges what it finds, starts from the cut. Few bytes need to move for that.
    pub(crate) fn leave_behind(&mut self) -> Result<()> {
        let members = self.members();
        let cut = &self.newest.manifest;
        let (none, mut shares) = (Manifest::default(), BTreeMap::new());
        let mut placed = HashSet::new();
        for (at, member) in members.iter().enumerate().collect::<Vec<_>>().into_iter().rev() {
            let own = self.merge.listings.get(&member).unwrap_or(&none);
            let is_its =
                |it: &&Entry| own.get(&it.path).is_some() || at == 0 && !placed.contains(&*it.path);
            let paths: HashSet<_> =
                cut.entries().iter().filter(is_its).flat_map(|it| lineage(&it.path)).collect();
            shares.insert(member, cut.filtered(|entry| paths.contains(&*entry.path)));
            placed.extend(paths);
        }
        self.give(&shares.iter().map(|(&member, share)| (member, share)).collect())
    }

    /// Removes from the members all that the newest cut has.
    pub(crate) fn empty(&mut self) -> Result<()> {
        let (none, cut) = (Manifest::default(), self.newest.manifest.clone());
        self.ask_all(|_, watcher| watcher.call_with(&Clear, &[&none, &cut])).map(drop)
    }

    fn give(&mut self, shares: &BTreeMap<MemberId, &Manifest>) -> Result<()> {
        let expendable: BTreeMap<_, _> =
            shares.keys().map(|&it| (it, self.expendable(it))).collect();
        // Members that share a disk must not clear it at the same time.
        let turn = std::sync::Mutex::new(());
        let remarks = self.ask_all(|member, watcher| {
            let Some(share) = shares.get(&member) else { return Ok(None) };
            let _turn = turn.lock();
            Ok(watcher.call_with(&Clear, &[share, &expendable[&member]])?.map(|it| (member, it)))
        })?;
        for (member, remark) in remarks.into_iter().flatten() {
            self.remarks.push(format!("on {}, {remark}", label(&self.daemons, member)));
        }
        let mut pending: Vec<_> =
            shares.iter().filter(|(_, share)| !share.entries().is_empty()).collect();
        while let Some(&(_, &share)) = pending.first() {
            let alike = pending.extract_if(.., |(_, other)| **other == share).map(|(member, _)| {
                let root = self.members[member].root.clone();
                let subject = self.kept.subject(&root).into();
                Hop { member: member.index(), to: Destination::Directory { root, subject } }
            });
            let route: Vec<_> = alike.collect();
            let spread = holds::spread(&self.daemons, &self.holders_up()?, share, &route);
            spread.context("cannot restore the newest cut")?;
        }
        Ok(())
    }

    /// What a member may drop: what ranks elsewhere have removed, and what it was given.
    fn expendable(&self, member: MemberId) -> Manifest {
        let own = self.merge.listings.get(&member).into_iter().flat_map(Manifest::entries);
        let removed = own.filter(|entry| self.newest.manifest.get(&entry.path).is_none());
        removed.chain(self.restored.entries()).cloned().collect()
    }

    fn holders_up(&self) -> Result<Vec<MemberId>> {
        let stores = with_stores(&self.daemons.status()?);
        Ok(self.newest.holders.iter().copied().filter(|&it| stores.contains(it)).collect())
    }

    /// Copies the newest cut to a directory on this machine.
    pub(crate) fn copy_to(&self, directory: &Path) -> Result<Fetched> {
        let mut fetched = Fetched::default();
        if !self.newest.manifest.entries().is_empty() {
            fetched.add(
                &self.daemons,
                &self.holders_up()?,
                &self.newest.manifest,
                directory,
                &|_, _| {},
            )?;
        }
        Ok(fetched)
    }
}
