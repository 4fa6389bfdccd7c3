//! Making cuts.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsString;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use mesh_core::{MemberId, MemberSet};
use meshd_client::control::{Daemons, each};

use super::Kept;
use super::merge::{Merge, Report};
use super::renames::Rename;
use super::watcher::{Look, Read, Supply, Watch, Watching};
use crate::files::chain::{Hop, HopFailed, ensure_none};
use crate::files::helper::Leave;
use crate::files::holds;
use crate::files::manifest::{Entry, Manifest};
use crate::files::remote::{Remote, choose_holders, label, with_stores};
use crate::files::store::{Hold, Purpose};
use crate::files::transfer::SMALL;

/// Between two looks. After a slow look that finds nothing, the pause is four times that, up to 4 s.
const PERIOD: Duration = Duration::from_millis(100);
/// Looks in a row, in search of two between which nothing has changed.
const LOOKS: u32 = 8;
/// A small file that is written over and over, as with metrics, makes no more than one cut in this.
const MINOR_PERIOD: Duration = Duration::from_secs(1);
/// The user is told once cuts have failed, or been voided, for this long.
const TROUBLE_TIME: Duration = Duration::from_secs(10);
const VOID_TIME: Duration = Duration::from_secs(120);

pub(crate) struct Cuts {
    pub(super) daemons: Daemons,
    pub(super) owner: String,
    pub(super) kept: Kept,
    pub(super) members: BTreeMap<MemberId, Watched>,
    /// As of the newest cut.
    pub(super) merge: Merge,
    pub(super) newest: Cut,
    /// What the members were last given. They may drop it without a word.
    pub(super) restored: Manifest,
    /// Something has changed that no cut has yet.
    is_due: bool,
    committed_at: Option<Instant>,
    /// The holds that are no longer needed once there is a newer cut, and the members that may have them.
    pub(super) older: (Vec<Hold>, MemberSet),
    /// Those that have failed to hold a cut.
    shunned: MemberSet,
    /// The bits of members to forget, which another thread sets.
    lost: Arc<AtomicU64>,
    /// Lines for the user.
    pub remarks: Vec<String>,
    /// A rename may have passed for a removal, so no member may drop the files that it concerns.
    pub(super) has_gap: bool,
}

#[derive(Default)]
pub(super) struct Cut {
    /// 0 if it is no cut, but what the work started with.
    pub number: u64,
    pub manifest: Manifest,
    pub holders: Vec<MemberId>,
}

pub(super) struct Watched {
    pub member: MemberId,
    /// The ranks' working directory there.
    pub root: OsString,
    /// It is opened again after a failure.
    pub watcher: Option<Remote>,
    /// In another life, its disk may have lost what was not synced.
    life: Option<String>,
    pub shares_disk: bool,
    /// The job, unless the directory is in a tree of its own.
    claimant: Option<String>,
    /// Since the newest cut.
    pub renames: Vec<Rename>,
}

impl Watched {
    fn take_watcher(&mut self, daemons: &Daemons, kept: &Kept) -> Result<Remote> {
        if let Some(watcher) = self.watcher.take().filter(|it| !it.has_ended()) {
            return Ok(watcher);
        }
        let (root, kept, claimant) = (self.root.clone(), kept.clone(), self.claimant.clone());
        let watcher = Remote::open(daemons, self.member)?;
        let Watching { life, shares_disk } = watcher.call(&Watch { root, kept, claimant })?;
        ensure!(*self.life.get_or_insert_with(|| life.clone()) == life, "its daemon has restarted");
        self.shares_disk = shares_disk;
        Ok(watcher)
    }
}

impl Cuts {
    pub(crate) fn new(daemons: &Daemons, owner: String, kept: Kept) -> Self {
        Self {
            daemons: daemons.clone(),
            owner,
            kept,
            members: BTreeMap::new(),
            merge: Merge::default(),
            newest: Cut::default(),
            restored: Manifest::default(),
            is_due: true,
            committed_at: None,
            older: Default::default(),
            shunned: MemberSet::EMPTY,
            lost: Arc::default(),
            remarks: Vec::new(),
            has_gap: false,
        }
    }

    /// When the newest was made.
    pub(crate) fn newest_at(&self) -> Option<SystemTime> {
        let number = Some(self.newest.number).filter(|&it| it > 0);
        number.map(|micros| SystemTime::UNIX_EPOCH + Duration::from_micros(micros))
    }

    /// With `is_in_tree`, nobody else can be using that directory.
    pub(crate) fn watch(&mut self, member: MemberId, root: OsString, is_in_tree: bool) {
        self.take_losses();
        let (watcher, life, shares_disk, renames) = Default::default();
        let claimant = (!is_in_tree).then(|| self.owner.clone());
        self.members.insert(
            member,
            Watched { member, root, watcher, life, shares_disk, claimant, renames },
        );
        self.is_due = true;
    }

    /// For ranks that have run on since the newest cut was made by another process. Nothing that
    /// a member has counts as removed, and no cut is made with the files of one that was `lost`.
    pub(crate) fn go_on_after_gap(&mut self, lost: MemberSet) {
        self.merge = Merge::from_cut(&self.newest.manifest);
        for watched in self.members.values_mut().filter(|it| lost.contains(it.member)) {
            watched.life = Some(String::new());
        }
        if self.members.len() > 1 {
            self.note_gap("the job's coordinator has moved");
        }
    }

    /// Returns once the watchers have gone, with their marks.
    pub(crate) fn leave(&mut self) {
        let watchers = std::mem::take(&mut self.members).into_values().filter_map(|it| it.watcher);
        each(watchers, |watcher| watcher.call(&Leave).is_ok());
    }

    /// Cuts go on without that member. What it had in the newest one stays.
    pub(crate) fn forget(&mut self, member: MemberId) {
        self.members.remove(&member);
        self.merge.listings.remove(&member);
    }

    fn take_losses(&mut self) {
        MemberSet::from_bits(self.lost.swap(0, Relaxed))
            .iter()
            .for_each(|member| self.forget(member));
    }

    pub(crate) fn members(&mut self) -> MemberSet {
        self.take_losses();
        self.members.keys().copied().collect()
    }

    /// Goes on with the members that answer now, even if they have restarted.
    pub(crate) fn keep_reachable(&mut self) {
        self.members.values_mut().for_each(|it| it.life = None);
        let _ = self.look(true);
        self.members.retain(|_, it| it.watcher.is_some());
    }

    /// Has every member's watcher do `work` at once.
    pub(super) fn ask_all<T: Send>(
        &mut self,
        work: impl Fn(MemberId, &Remote) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let (daemons, kept) = (&self.daemons, &self.kept);
        let has_reopened = AtomicBool::new(false);
        let answers = each(self.members.values_mut(), |watched| {
            let is_reopened =
                watched.life.is_some() && watched.watcher.as_ref().is_none_or(Remote::has_ended);
            let answer = watched.take_watcher(daemons, kept).and_then(|watcher| {
                has_reopened.fetch_or(is_reopened, Relaxed);
                let answer = work(watched.member, &watcher)?;
                watched.watcher = Some(watcher);
                Ok(answer)
            });
            answer.with_context(|| format!("on {}", label(daemons, watched.member)))
        });
        if has_reopened.into_inner() {
            self.note_gap("a member was out of reach");
        }
        answers.into_iter().collect()
    }

    fn note_gap(&mut self, why: &str) {
        if !std::mem::replace(&mut self.has_gap, true) {
            self.remarks
                .push(format!("the rename of a directory may have been missed, since {why}"));
        }
    }

    /// Says whether any member has seen a change since its last look.
    fn look(&mut self, is_last: bool) -> Result<bool> {
        self.take_losses();
        // What the others have seen must outlast one member's failure.
        let sights = Mutex::new(Vec::new());
        let looked = self.ask_all(|member, watcher| {
            let sight = watcher.call(&Look { is_last })?;
            sights.lock().expect("nobody panics").push((member, sight));
            Ok(())
        });
        let mut has_changed = looked.is_err();
        for (member, sight) in sights.into_inner().expect("nobody panics") {
            has_changed |= sight.has_changed;
            self.members.entry(member).and_modify(|it| it.renames.extend(sight.renames));
            if sight.may_miss_renames {
                self.note_gap(
                    "the sysctls fs.inotify.max_user_watches or max_queued_events are too low",
                );
            }
        }
        self.is_due |= has_changed;
        looked.map(|_| has_changed)
    }

    /// Makes a cut if one is due. Says whether the newest now has all that there is, or will soon.
    fn try_cut(&mut self, is_last: bool) -> Result<bool> {
        // Each member's two looks then enclose the moment between the two rounds.
        self.look(is_last)?;
        if !self.is_due {
            return Ok(true);
        }
        let mut looks = 0;
        while self.look(is_last)? {
            looks += 1;
            if looks == LOOKS {
                return Ok(false);
            }
        }
        let listings = self.ask_all(|_, watcher| {
            watcher.call(&Read)?.then(|| Manifest::read(watcher)).transpose()
        })?;
        let Some(listings) = listings.into_iter().collect::<Option<Vec<_>>>() else {
            return Ok(false);
        };
        let reports = self.members.values().zip(listings);
        let reports: Vec<_> = reports
            .map(|(it, listing)| Report { member: it.member, listing, renames: &it.renames })
            .collect();
        let mut merge = self.merge.clone();
        let cut = merge.add(&reports);
        if cut != self.newest.manifest {
            let is_early = self.committed_at.is_some_and(|at| at.elapsed() < MINOR_PERIOD);
            if !is_last && is_early && is_minor(&self.newest.manifest, &cut) {
                return Ok(true);
            }
            let committed = self.commit(&merge, cut);
            if let Some(HopFailed { member, .. }) =
                committed.as_ref().err().and_then(|it| it.downcast_ref())
            {
                self.shunned.insert(*member);
            }
            if !committed? {
                return Ok(false);
            }
        }
        self.members.values_mut().for_each(|it| it.renames.clear());
        (self.merge, self.is_due) = (merge, false);
        Ok(true)
    }

    /// The next cut's holders, and those of them that have the newest.
    fn choose_holders(&self) -> Result<(Vec<MemberId>, Vec<MemberId>)> {
        let status = self.daemons.status()?;
        let (present, watched) = (with_stores(&status), self.members.keys().copied().collect());
        let mut sources: Vec<_> =
            self.newest.holders.iter().copied().filter(|&it| present.contains(it)).collect();
        let tiers = [sources.iter().copied().collect(), watched, status.present(), present];
        let mut holders = choose_holders(&status, &tiers.map(|it| it - self.shunned));
        if holders.len() < 2 {
            holders = choose_holders(&status, &tiers);
        }
        // Whoever sends the whole cut must have all of it.
        if !holders.iter().any(|it| sources.contains(it)) {
            holders.extend(sources.first());
        }
        sources.retain(|it| holders.contains(it));
        Ok((holders.clone(), if self.newest.holders.is_empty() { holders } else { sources }))
    }

    /// Says whether the files were still as `merge` has them.
    fn commit(&mut self, merge: &Merge, cut: Manifest) -> Result<bool> {
        let (holders, sources) = self.choose_holders()?;
        let hold = |purpose| Hold { owner: self.owner.clone(), purpose };
        let supplies = supplies(merge, &self.newest.manifest, &cut);
        let routes: HashMap<_, _> =
            supplies.keys().map(|it| (*it, [hold(Purpose::Supply(it.index()))])).collect();
        let now = SystemTime::UNIX_EPOCH.elapsed()?.as_micros().try_into()?;
        let number = u64::max(now, self.newest.number + 1);
        let whole = [hold(Purpose::Cut(number))];
        let (older, reached) = &mut self.older;
        *reached = *reached | holders.iter().copied().collect();
        older.extend(
            routes.values().flatten().filter(|it| !older.contains(it)).cloned().collect::<Vec<_>>(),
        );

        let supplied = self.ask_all(|member, watcher| {
            let Some(manifest) = supplies.get(&member) else { return Ok(Some(Default::default())) };
            watcher.call_with(
                &Supply(Hop::into_stores(holders.clone(), &routes[&member])),
                &[manifest],
            )
        })?;
        let Some(failures) = supplied.into_iter().collect::<Option<Vec<_>>>() else {
            return Ok(false);
        };
        ensure_none(&self.daemons, failures.into_iter().flatten().collect())?;
        let spread = holds::spread(
            &self.daemons,
            &sources,
            &cut,
            &Hop::into_stores(holders.clone(), &whole),
        );
        spread.inspect_err(|_| holds::release(&self.daemons, self.older.1, &whole))?;

        let (older, reached) = std::mem::take(&mut self.older);
        holds::release(&self.daemons, reached, &older);
        self.older = (whole.into(), holders.iter().copied().collect());
        (self.newest, self.committed_at) =
            (Cut { number, manifest: cut, holders }, Some(Instant::now()));
        Ok(true)
    }

    /// A cut of all that there is, once no rank runs. If a member's files cannot be listed, there is
    /// none, and it gives the cause.
    pub(crate) fn settle(&mut self) -> Result<Option<anyhow::Error>> {
        self.is_due = true;
        let mut outcome = Ok(false);
        // A second try may find another holder.
        for _ in 0..3 {
            outcome = self.try_cut(true);
            if matches!(outcome, Ok(true)) {
                return Ok(None);
            } else if let Err(loss) = self.look(true) {
                return Ok(Some(loss));
            }
        }
        outcome?;
        bail!("its files go on changing though no rank runs; stop what else writes there")
    }
}

/// By member, files with the contents that `cut` has gained.
fn supplies(merge: &Merge, before: &Manifest, cut: &Manifest) -> BTreeMap<MemberId, Manifest> {
    let mut needed: HashSet<_> = cut.files().map(|(_, file)| file.hash).collect();
    before.files().for_each(|(_, file)| _ = needed.remove(&file.hash));
    let mut supplies = BTreeMap::new();
    for (&member, listing) in &merge.listings {
        let is_needed =
            |entry: &&Entry| entry.kind.file().is_some_and(|file| needed.remove(&file.hash));
        let files: Manifest = listing.entries().iter().filter(is_needed).cloned().collect();
        supplies.extend((!files.entries().is_empty()).then_some((member, files)));
    }
    supplies
}

/// Whether the only news is that small files were written again.
fn is_minor(before: &Manifest, cut: &Manifest) -> bool {
    let is_minor = |(old, new): (&Entry, &Entry)| {
        old.path == new.path && (old == new || new.kind.file().is_some_and(|it| it.len <= SMALL))
    };
    before.entries().len() == cut.entries().len()
        && before.entries().iter().zip(cut.entries()).all(is_minor)
}

/// A thread that makes cuts until this is dropped.
pub(crate) struct Cutting {
    lost: Arc<AtomicU64>,
    _alive: mpsc::Sender<()>,
}

impl Cutting {
    /// `tell` gets the cuts after each try, with their remarks.
    pub(crate) fn start(
        cuts: Arc<Mutex<Cuts>>,
        tell: impl Fn(&mut Cuts) + Send + 'static,
    ) -> Result<Self> {
        let (_alive, owner) = mpsc::channel();
        let lost = cuts.lock().expect("nobody panics").lost.clone();
        let (mut pause, mut sound_at, mut has_told) = (PERIOD, Instant::now(), false);
        meshd_base::threads::spawn(move || {
            loop {
                let _ = owner.recv_timeout(pause);
                let mut cuts = cuts.lock().expect("nobody panics");
                // Only now, since the next attempt may have begun while we waited for the lock.
                if owner.try_recv() == Err(mpsc::TryRecvError::Disconnected) {
                    return;
                }
                let (began, before) = (Instant::now(), cuts.newest.number);
                let trouble = match cuts.try_cut(false) {
                    Ok(true) => {
                        (sound_at, has_told) = (Instant::now(), false);
                        None
                    }
                    Ok(false) => {
                        (sound_at.elapsed() >= VOID_TIME).then(|| "its files keep changing".into())
                    }
                    Err(error) => {
                        (sound_at.elapsed() >= TROUBLE_TIME).then(|| format!("{error:#}"))
                    }
                };
                if let Some(why) = trouble.filter(|_| !std::mem::replace(&mut has_told, true)) {
                    cuts.remarks.push(format!("no new cut can be made: {why}"));
                }
                let is_idle = !cuts.is_due && cuts.newest.number == before;
                pause = if is_idle {
                    PERIOD.max(4 * began.elapsed().min(MINOR_PERIOD))
                } else {
                    PERIOD
                };
                tell(&mut cuts);
            }
        })?;
        Ok(Self { lost, _alive })
    }

    /// As [`Cuts::forget`], without waiting.
    pub(crate) fn forget(&self, member: MemberId) {
        self.lost.fetch_or(MemberSet::EMPTY.with(member).bits(), Relaxed);
    }
}
