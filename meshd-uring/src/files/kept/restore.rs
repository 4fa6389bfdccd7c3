//! Making the members' kept directories what the newest cut says.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mesh_core::{MemberId, MemberSet};

use super::Cuts;
use super::cuts::Cut;
use super::merge::Merge;
use super::watcher::Clear;
use crate::files::chain::{Destination, Hop};
use crate::files::fetch::Fetched;
use crate::files::holds::{self, from_any};
use crate::files::manifest::{Entry, Manifest};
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
        let status = self.daemons.status()?;
        if status.members.iter().filter(|it| !status.is_present(it)).count() > 1 {
            self.remarks.push("several members are absent, and may hold a newer cut than this attempt starts from".into());
        }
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
        let (members, cut) = (self.members(), self.newest.manifest.clone());
        self.give(members)?;
        self.merge = Merge::from_cut(&cut);
        for watched in self.members.values_mut() {
            watched.renames.clear();
            self.merge.listings.insert(watched.member, cut.clone());
        }
        self.restored = cut;
        Ok(())
    }

    /// The same for one member, while ranks run on others. They may be writing to its very disk.
    pub(crate) fn restore_on(&mut self, member: MemberId) -> Result<()> {
        self.ask_all(|_, _| Ok(()))?;
        if self.members.get(&member).is_some_and(|it| !it.shares_disk) {
            self.give(MemberSet::EMPTY.with(member))?;
        }
        self.merge.listings.insert(member, self.newest.manifest.clone());
        Ok(())
    }

    /// Removes from the members all that the newest cut has.
    pub(crate) fn empty(&mut self) -> Result<()> {
        let (none, cut) = (Manifest::default(), self.newest.manifest.clone());
        self.ask_all(|_, watcher| watcher.call_with(&Clear, &[&none, &cut])).map(drop)
    }

    fn give(&mut self, members: MemberSet) -> Result<()> {
        let (cut, holders) = (self.newest.manifest.clone(), self.holders_up()?);
        let is_empty = cut.entries().is_empty();
        ensure!(
            is_empty || !holders.is_empty(),
            "both members that hold the newest cut are absent; start one"
        );
        let expendable: BTreeMap<_, _> =
            members.iter().map(|it| (it, self.expendable(it))).collect();
        // Members that share a disk must not clear it at the same time.
        let turn = std::sync::Mutex::new(());
        let remarks = self.ask_all(|member, watcher| {
            let Some(expendable) = expendable.get(&member) else { return Ok(None) };
            let _turn = turn.lock();
            Ok(watcher.call_with(&Clear, &[&cut, expendable])?.map(|it| (member, it)))
        })?;
        for (member, remark) in remarks.into_iter().flatten() {
            self.remarks.push(format!("on {}, {remark}", label(&self.daemons, member)));
        }
        let route =
            self.members.values().filter(|it| members.contains(it.member) && !is_empty).map(|it| {
                let (root, subject) = (it.root.clone(), self.kept.subject(&it.root).into());
                Hop { member: it.member.index(), to: Destination::Directory { root, subject } }
            });
        let spread = holds::spread(&self.daemons, &holders, &cut, &route.collect::<Vec<_>>());
        spread.context("cannot restore the newest cut")
    }

    /// What a member may drop: what ranks elsewhere have removed, and what it was given.
    fn expendable(&self, member: MemberId) -> Manifest {
        let own = self.merge.listings.get(&member).into_iter().flat_map(Manifest::entries);
        let removed =
            own.filter(|entry| !self.has_gap && self.newest.manifest.get(&entry.path).is_none());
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
