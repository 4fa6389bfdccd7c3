//! A job's files: its snapshot, its trees and its kept directories.
//!
//! All that waits for disks and other members. So it runs in other threads, while the coordinator
//! goes on serving its agents.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use mesh_core::{MemberId, MemberSet};
use meshd_client::control::{Daemons, each};
use serde::{Deserialize, Serialize};

use super::ending::{Ending, Kind};
use super::{Coordinator, LAST_WAIT, News, Spec};
use crate::after::{self, Prerequisite};
use crate::files::holds;
use crate::files::kept::{Cuts, Cutting};
use crate::files::listing::{Listing, Selection};
use crate::files::manifest::Hash;
use crate::files::remote::{label, with_stores};
use crate::files::snapshot::{Address, Checkout, Snapshot};
use crate::files::store::{Hold, Purpose};
use crate::files::trees::Tenant;
use crate::supervise::inbox::Post;

pub(super) type SharedFiles = Arc<Mutex<Files>>;

pub(super) struct Files {
    daemons: Daemons,
    post: Post<News>,
    code: Option<Code>,
    trees: BTreeMap<MemberId, Checkout>,
    /// The roots of those in which an earlier coordinator started the present attempt.
    pub adopted_roots: BTreeMap<MemberId, OsString>,
    /// The ranks' working directory, which may be relative to a tree.
    directory: PathBuf,
    cuts: Option<Arc<Mutex<Cuts>>>,
    phase: Phase,
    after: Vec<Prerequisite>,
    /// The members that have been given what those have kept.
    furnished: MemberSet,
}

/// What `--sync` has taken.
enum Code {
    Snapshot(Snapshot, Address),
    /// Another process has taken it. Who holds it is found out for each attempt.
    Stored(Stored),
    /// No member has a store.
    Listing(Listing),
}

/// A snapshot that the stores hold for a job of the record's.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Stored {
    owner: String,
    manifest: Hash,
    place: String,
    source: String,
}

impl Stored {
    /// `warn` gets what was left out.
    pub(in crate::jobs) fn take(
        daemons: &Daemons,
        spec: &Spec,
        selection: &Selection,
        warn: fn(&str),
    ) -> Result<Self> {
        let (mut listing, status) = (Listing::of(selection)?, daemons.status()?);
        listing.warnings("--sync").iter().for_each(|line| warn(line));
        let candidates =
            spec.requirements.chosen(&status)?.iter().map(|it| it.0.member()).collect();
        let (Address { place, source, .. }, owner) = (listing.address(), spec.id.to_string());
        let manifest = Snapshot::take(daemons, listing, &owner, candidates)?.hash;
        Ok(Self { owner, manifest, place, source })
    }

    pub(in crate::jobs) fn release(&self, daemons: &Daemons) {
        let hold = Hold { owner: self.owner.clone(), purpose: Purpose::Snapshot };
        holds::release(daemons, MemberSet::from_bits(u64::MAX), &[hold]);
    }
}

/// What the members' kept directories hold.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// What they had before the job.
    Untouched,
    /// What they had under an earlier coordinator, whose cuts are yet to be found.
    Inherited,
    /// Some part of the newest cut.
    Restoring,
    /// That cut, and the ranks' work since.
    InUse,
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nobody panics")
}

/// Makes a last cut. If a member's files are out of reach, it names the cut that stands, and says why.
fn settle(cuts: &mut Cuts) -> Result<Option<String>> {
    let Some(loss) = cuts.settle()? else { return Ok(None) };
    let age = cuts.newest_at().and_then(|at| at.elapsed().ok());
    let cut = age.map_or("what the job began with".into(), |it| {
        format!("the cut of {:.1} s ago", it.as_secs_f64())
    });
    Ok(Some(format!("{cut}, since {loss:#}")))
}

fn pass_on(cuts: &mut Cuts, post: &Post<News>) {
    for remark in cuts.remarks.drain(..) {
        post.send(News::Warning(format!("mesh: --keep: {remark}")));
    }
    if let Some(at) = cuts.newest_at() {
        post.send(News::Cut(at));
    }
}

impl Files {
    /// `None` for a job that has none.
    pub(super) fn of(
        spec: &Spec,
        has_snapshot: bool,
        daemons: &Daemons,
        post: Post<News>,
    ) -> Option<SharedFiles> {
        let cuts = || Mutex::new(Cuts::new(daemons, spec.id.to_string(), spec.kept.clone())).into();
        let files = Self {
            daemons: daemons.clone(),
            post,
            code: None,
            trees: BTreeMap::new(),
            adopted_roots: BTreeMap::new(),
            directory: spec.attributes.directory(),
            cuts: (!spec.kept.is_empty()).then(cuts),
            phase: Phase::Untouched,
            after: spec.after.clone(),
            furnished: MemberSet::EMPTY,
        };
        (has_snapshot || spec.sync.is_some() || files.cuts.is_some() || !spec.after.is_empty())
            .then(|| Mutex::new(files).into())
    }

    fn warn(&self, line: String) {
        self.post.send(News::Warning(line));
    }

    fn take_snapshot(
        &mut self,
        job: &str,
        selection: &Selection,
        candidates: MemberSet,
    ) -> Result<()> {
        let mut listing = Listing::of(selection)?;
        listing.warnings("--sync").into_iter().for_each(|line| self.warn(line));
        self.code = Some(if with_stores(&self.daemons.status()?).is_empty() {
            self.warn("mesh: --sync: the job gets the files as they are when it starts, until a member is upgraded".into());
            Code::Listing(listing)
        } else {
            let address = listing.address();
            Code::Snapshot(Snapshot::take(&self.daemons, listing, job, candidates)?, address)
        });
        Ok(())
    }

    /// A tree that an earlier attempt ran in stays as its ranks left it.
    fn check_out(&mut self, members: &[MemberId]) -> Result<()> {
        self.trees.retain(|_, tree| tree.is_sound());
        let lacking: Vec<_> =
            members.iter().copied().filter(|it| !self.trees.contains_key(it)).collect();
        let daemons = &self.daemons;
        let trees = match &mut self.code {
            None => return Ok(()),
            Some(Code::Snapshot(snapshot, address)) => {
                snapshot.deliver(daemons, &lacking, address)?
            }
            Some(Code::Stored(Stored { owner, manifest, place, source })) => {
                let address =
                    Address { place: place.clone(), source: source.clone(), tenant: Tenant::Job };
                Snapshot::find(daemons, owner, *manifest)?.deliver(daemons, &lacking, &address)?
            }
            Some(Code::Listing(listing)) => {
                let place = listing.address().place;
                let send = |it: &MemberId| listing.send_as_released(daemons, *it, &place);
                each(lacking.iter(), send).into_iter().collect::<Result<_>>()?
            }
        };
        for (member, mut tree) in lacking.into_iter().zip(trees) {
            if let Some(remark) = tree.remark.take() {
                self.warn(format!("mesh: --sync: on {}, {remark}", label(&self.daemons, member)));
            }
            self.trees.insert(member, tree);
            self.furnished = self.furnished.without(member);
        }
        Ok(())
    }

    /// Gives those members the job's files, and what earlier work has kept.
    fn furnish(&mut self, members: &[MemberId]) -> Result<()> {
        self.check_out(members).context("--sync")?;
        let new = members.iter().filter(|&&it| !self.furnished.contains(it));
        let directories: Vec<_> = new.map(|&it| (it, self.directory_on(it))).collect();
        if !directories.is_empty() {
            after::give_kept(&self.daemons, &self.after, &directories).context("--after")?;
        }
        self.furnished = self.furnished | members.iter().copied().collect();
        Ok(())
    }

    fn directory_on(&self, member: MemberId) -> OsString {
        Path::new(&self.root(member).unwrap_or_default()).join(&self.directory).into()
    }

    fn root(&self, member: MemberId) -> Option<OsString> {
        self.trees.get(&member).map(|tree| &tree.root).or(self.adopted_roots.get(&member)).cloned()
    }

    fn watch(&self, cuts: &mut Cuts, member: MemberId) -> Result<()> {
        ensure!(
            with_stores(&self.daemons.status()?).contains(member),
            "{} is absent, or too old for it; upgrade it, or leave it out",
            label(&self.daemons, member)
        );
        cuts.watch(member, self.directory_on(member), self.directory.is_relative());
        Ok(())
    }

    /// Makes the members ready for an attempt, and starts its cuts.
    fn prepare(&mut self, members: &[MemberId]) -> Result<Option<Cutting>> {
        let Some(shared) = self.cuts.clone() else {
            return self.furnish(members).map(|()| None);
        };
        let mut cuts = lock(&shared);
        self.inherit(&mut cuts).context("--keep")?;
        if self.phase == Phase::InUse {
            let loss = settle(&mut cuts).context("--keep")?;
            cuts.remarks.extend(loss.map(|it| format!("the next attempt starts from {it}")));
            self.phase = Phase::Restoring;
        }
        self.furnish(members)?;
        let restored = self.restore(&mut cuts, members).context("--keep");
        pass_on(&mut cuts, &self.post);
        drop(cuts);
        let post = self.post.clone();
        restored.and_then(|()| Cutting::start(shared, move |cuts| pass_on(cuts, &post))).map(Some)
    }

    fn restore(&mut self, cuts: &mut Cuts, members: &[MemberId]) -> Result<()> {
        cuts.members().iter().filter(|it| !members.contains(it)).for_each(|it| cuts.forget(it));
        members.iter().try_for_each(|&member| self.watch(cuts, member))?;
        if self.phase == Phase::Untouched {
            cuts.settle()?.map_or(Ok(()), Err)?;
            self.phase = Phase::Restoring;
        }
        cuts.restore()?;
        self.phase = Phase::InUse;
        Ok(())
    }

    /// For ranks that start there while others run. Returns the root of its tree.
    pub(super) fn add(&mut self, member: MemberId) -> Result<Option<OsString>> {
        self.furnish(&[member])?;
        if let Some(cuts) = &self.cuts {
            let mut cuts = lock(cuts);
            if !cuts.members().contains(member) {
                self.watch(&mut cuts, member)?;
                cuts.restore_on(member).inspect_err(|_| cuts.forget(member))?;
            }
        }
        Ok(self.root(member))
    }

    /// Makes the last cut, and copies it `home`.
    fn conclude(&mut self, home: Option<&Path>) -> Result<()> {
        let Some(cuts) = &self.cuts else { return Ok(()) };
        let mut cuts = lock(cuts);
        let mut conclude = || {
            let loss = match self.phase {
                Phase::Untouched | Phase::Inherited => return Ok(()),
                Phase::Restoring => None,
                Phase::InUse => settle(&mut cuts)?,
            };
            // A later job may run on any of these members, and must find no checkpoint in part.
            cuts.keep_reachable();
            if let Err(error) = cuts.restore() {
                cuts.remarks.push(format!("a later job may not find all of it: {error:#}"));
            }
            if let Some(home) = home {
                let fetched =
                    cuts.copy_to(home).context("cannot copy it here; try `mesh fetch`")?;
                cuts.remarks.extend(fetched.remarks);
                if fetched.files == 0 && loss.is_none() {
                    cuts.remarks.push("the ranks wrote no file there".into());
                }
            }
            loss.map_or(Ok(()), |it| Err(anyhow!("what is kept is {it}")))
        };
        let concluded = conclude();
        cuts.leave();
        pass_on(&mut cuts, &self.post);
        concluded
    }

    fn release(&mut self) {
        each(std::mem::take(&mut self.trees).into_values(), Checkout::leave);
        if let Some(Code::Snapshot(snapshot, _)) = &self.code {
            snapshot.release(&self.daemons);
        }
    }

    pub(super) fn set_stored(&mut self, stored: Option<Stored>, has_run: bool) {
        self.code = stored.map(Code::Stored);
        if has_run {
            self.phase = Phase::Inherited;
        }
    }

    /// Finds the newest cut that an earlier coordinator made.
    fn inherit(&mut self, cuts: &mut Cuts) -> Result<()> {
        if self.phase == Phase::Inherited {
            cuts.take_over()?;
            self.phase = Phase::Restoring;
        }
        Ok(())
    }

    /// Goes on with the cuts of an attempt that is under way. The `lost` members' files may be spoilt.
    pub(super) fn adopt(&mut self, members: MemberSet, lost: MemberSet) -> Result<Option<Cutting>> {
        self.furnished = members - lost;
        let Some(shared) = self.cuts.clone() else { return Ok(None) };
        let mut cuts = lock(&shared);
        self.inherit(&mut cuts)?;
        for member in members.iter() {
            cuts.watch(member, self.directory_on(member), self.directory.is_relative());
        }
        cuts.go_on_after_gap(lost);
        self.phase = Phase::InUse;
        drop(cuts);
        let post = self.post.clone();
        Cutting::start(shared, move |cuts| pass_on(cuts, &post)).map(Some)
    }
}

/// What another thread will give.
pub(super) type Outcome<T> = Arc<Mutex<Option<Result<T>>>>;

impl Coordinator {
    pub(super) fn with_files<T: Send + 'static>(
        &self,
        files: &SharedFiles,
        work: impl FnOnce(&mut Files) -> Result<T> + Send + 'static,
    ) -> Result<Outcome<T>> {
        let (files, post, outcome) = (files.clone(), self.inbox.post(), Outcome::default());
        let given = outcome.clone();
        meshd_base::threads::spawn(move || {
            let result = work(&mut lock(&files));
            *lock(&given) = Some(result);
            post.send(News::Done);
        })?;
        Ok(outcome)
    }

    /// If it has ended, after all that it had to say.
    pub(super) fn take_outcome<T>(&mut self, outcome: &Outcome<T>) -> Option<Result<T>> {
        let result = lock(outcome).take()?;
        self.inbox.take().into_iter().for_each(|news| self.take_news(news));
        Some(result)
    }

    /// Says whether it has taken one now.
    pub(super) fn take_snapshot(&mut self) -> Result<bool, Ending> {
        let files = self.files.clone().filter(|_| self.folder.is_some());
        let Some((files, selection)) = files.zip(self.spec.sync.take()) else { return Ok(false) };
        let (job, candidates) =
            (self.summary.id.clone(), self.agents.iter().map(|it| it.member).collect());
        let outcome =
            self.with_files(&files, move |it| it.take_snapshot(&job, &selection, candidates))?;
        loop {
            if let Some(taken) = self.take_outcome(&outcome) {
                return Ok(taken.context("--sync").map(|()| true)?);
            }
            self.listen(None)?;
        }
    }

    pub(super) fn prepare_files(&mut self) -> Result<(), Ending> {
        let Some(files) = self.files.clone() else { return Ok(()) };
        let members: Vec<_> = self.agents.iter().map(|it| it.member).collect();
        let outcome = self.with_files(&files, move |files| {
            let cutting = files.prepare(&members)?;
            Ok((cutting, members.iter().filter_map(|&it| Some((it, files.root(it)?))).collect()))
        })?;
        loop {
            if let Some(prepared) = self.take_outcome(&outcome) {
                (self.cutting, self.roots) = prepared
                    .map_err(|error| Ending::new(Kind::LostNode, 1, format!("{error:#}")))?;
                return Ok(());
            }
            if let Some((member, Some(loss))) =
                self.listen(None)?.into_iter().find(|it| it.1.is_some())
            {
                let lost = format!("member {member} while it was sent its files");
                return Err(Ending::of_loss(&loss, &lost, self.summary.member));
            }
        }
    }

    /// The kept directories may take as long as they need, unless the user interrupts that too.
    pub(super) fn conclude_files(&mut self) -> Result<()> {
        let Some(files) = self.files.take() else { return Ok(()) };
        let (home, keeps) = (self.spec.home.clone(), self.has_run && !self.spec.kept.is_empty());
        let outcome = self.with_files(&files, move |files| {
            let concluded = files.conclude(home.as_deref());
            files.release();
            concluded
        })?;
        let (until, mut tell_at) =
            (Instant::now() + 5 * LAST_WAIT, Some(Instant::now() + LAST_WAIT));
        self.interruption = None;
        loop {
            if let Some(concluded) = self.take_outcome(&outcome) {
                return concluded;
            } else if tell_at.take_if(|at| Instant::now() >= *at).is_some() && keeps {
                self.console.note("mesh: --keep: saving what the ranks wrote");
            }
            let is_interrupted = self.interruption.take().is_some();
            ensure!(
                !(is_interrupted && keeps),
                "it was interrupted; `mesh fetch` has the newest cut"
            );
            let is_late = Instant::now() >= until || self.is_interrupted && tell_at.is_none();
            if !keeps && (is_interrupted || is_late) {
                return Ok(());
            }
            self.wait(tell_at.or(Some(until).filter(|_| !keeps)), None)?;
            self.keep_beats();
        }
    }
}
