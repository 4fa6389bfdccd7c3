//! A transfer to several members. Each passes the bytes on to the next as they arrive, so the
//! source sends one copy, and all are done at about the same time.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use mesh_core::MemberId;
use meshd_client::control::Daemons;
use meshd_client::control::call::{self, Call};
use meshd_client::impl_call;
use serde::{Deserialize, Serialize};

use super::directory::Directory;
use super::fetch::spare_if_newer;
use super::hashes::Hashes;
use super::manifest::Manifest;
use super::remote::{Remote, label};
use super::store::{Deposit, Hold, Store};
use super::transfer::{Inlet, Intake, Outlet, Sink, Source, Want};

const PROGRESS_PERIOD: Duration = Duration::from_millis(100);
/// A second try resumes a transfer that broke, and brings a damaged content afresh.
const TRIES: u32 = 2;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Destination {
    Store(Vec<Hold>),
    Directory {
        root: OsString,
        /// The path by which the hashes of its files are known.
        subject: OsString,
    },
    /// The same, but a file there that is newer gets another name.
    Fetched {
        root: OsString,
        subject: OsString,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Hop {
    pub member: usize,
    pub to: Destination,
}

impl Hop {
    pub(super) fn into_stores(
        members: impl IntoIterator<Item = MemberId>,
        holds: &[Hold],
    ) -> Vec<Self> {
        let hop = |it: MemberId| Self { member: it.index(), to: Destination::Store(holds.into()) };
        members.into_iter().map(hop).collect()
    }
}

/// The first hop is the helper's own. A manifest follows. After the reply come the helper's wants,
/// and then a list of [`News`] while the contents are sent.
#[derive(Serialize, Deserialize)]
pub(super) struct Put(pub Vec<Hop>);
impl_call!(Put as "Files" / "Put" => ());

#[derive(Serialize, Deserialize)]
pub(crate) enum News {
    Progress { member: usize, done: u64, total: u64 },
    Ended { member: usize, failure: Option<String> },
}

#[derive(Serialize)]
struct Listen;
impl_call!(Listen => Option<News>);

type Tell<'a> = &'a (dyn Fn(News) + Sync);

/// By member, why a transfer did not reach it.
pub(crate) type Failures = BTreeMap<usize, String>;

#[derive(Debug, thiserror::Error)]
#[error("on {label}, {why}")]
pub(super) struct HopFailed {
    pub member: MemberId,
    label: String,
    why: String,
}

/// Fails with the first of them, as a [`HopFailed`].
pub(super) fn ensure_none(daemons: &Daemons, mut failures: Failures) -> Result<()> {
    let Some((member, why)) = failures.pop_first() else { return Ok(()) };
    let member = MemberId::new(member).context("there is no such member")?;
    Err(HopFailed { member, label: label(daemons, member), why }.into())
}

/// A member that fails is left behind, and the others go on. It fails only if the source does.
pub(super) fn send(
    daemons: &Daemons,
    manifest: &Manifest,
    source: &mut dyn Source,
    mut route: Vec<Hop>,
    tell: Tell<'_>,
) -> Result<Failures> {
    let (mut failures, mut strikes) = (Failures::new(), BTreeMap::<usize, u32>::new());
    while !route.is_empty() {
        let ends = Mutex::new(BTreeMap::new());
        let note = |news| match news {
            News::Ended { member, failure } => {
                ends.lock().expect("nobody panics").entry(member).or_insert(failure);
            }
            progress => tell(progress),
        };
        Onward::open(daemons, manifest, &route).run(&note, |outlet, wants| {
            wants.into_iter().try_for_each(|want| outlet.send(manifest, want, source))
        })?;
        let mut ends = ends.into_inner().expect("nobody panics");
        if !ends.values().any(Option::is_some)
            && let Some(silent) = route.iter().find(|hop| !ends.contains_key(&hop.member))
        {
            ends.insert(silent.member, Some("the transfer broke off; see `mesh status`".into()));
        }
        route.retain(|&Hop { member, .. }| match ends.remove(&member) {
            Some(None) => {
                tell(News::Ended { member, failure: None });
                false
            }
            Some(Some(why)) => {
                let count = strikes.entry(member).or_default();
                *count += 1;
                failures.extend((*count == TRIES).then_some((member, why)));
                *count < TRIES
            }
            None => true,
        });
        route.sort_by_key(|hop| strikes.contains_key(&hop.member));
    }
    Ok(failures)
}

/// The stream to the next member of a route, if there is one.
struct Onward(Option<(usize, Result<Remote>)>);

impl Onward {
    fn open(daemons: &Daemons, manifest: &Manifest, route: &[Hop]) -> Self {
        Self(route.first().map(|&Hop { member, .. }| {
            let id = MemberId::new(member).context("there is no such member");
            let remote = id.and_then(|id| Remote::open(daemons, id));
            remote.iter().for_each(|remote| remote.send(&Put(route.into()), &[manifest]));
            (member, remote)
        }))
    }

    /// `work` sends what is wanted, while the news of the members behind is passed to `tell`.
    fn run(
        self,
        tell: Tell<'_>,
        work: impl FnOnce(&mut Outlet<&Remote>, Vec<Want>) -> Result<()>,
    ) -> Result<()> {
        let Some((member, remote)) = self.0 else { return work(&mut Outlet::new(None), vec![]) };
        let fail = |error: anyhow::Error| {
            tell(News::Ended { member, failure: Some(format!("{error:#}")) });
        };
        let ready = remote.and_then(|remote| {
            Put::read_reply(&remote)?;
            Ok((Want::read_all(&remote)?, remote))
        });
        let Ok((wants, remote)) = ready.map_err(fail) else {
            return work(&mut Outlet::new(None), vec![]);
        };
        std::thread::scope(|scope| {
            let listener = meshd_base::threads::spawn_in(scope, || {
                call::items::<Listen, _>(&remote).try_for_each(|news| news.map(tell))
            })?;
            let mut outlet = Outlet::new(Some(&remote));
            let worked = work(&mut outlet, wants);
            outlet.flush();
            if worked.is_err() {
                remote.hang_up();
            }
            let heard = listener.join().expect("nobody panics");
            worked.map(|()| heard.unwrap_or_else(|error| fail(error.into())))
        })
    }
}

/// The helper's side of [`Put`].
pub(super) fn receive(
    daemons: &Daemons,
    state_dir: &Path,
    route: &[Hop],
    from: &UnixStream,
) -> Result<()> {
    let manifest = Manifest::read(from)?;
    let (own, rest) = route.split_first().context("the transfer has no destination")?;
    let onward = Onward::open(daemons, &manifest, rest);
    let relay = |sink: &mut dyn Sink| relay(own.member, sink, &manifest, onward, from);
    match &own.to {
        Destination::Store(holds) => {
            relay(&mut Deposit::begin(Store::open(state_dir)?, holds, &manifest)?)
        }
        Destination::Directory { root, subject } | Destination::Fetched { root, subject } => {
            let mut directory =
                Directory::named(root.as_ref(), Hashes::load(state_dir, subject.as_ref()))?;
            if matches!(own.to, Destination::Fetched { .. }) {
                manifest
                    .entries()
                    .iter()
                    .try_for_each(|it| spare_if_newer(&mut directory, it).map(drop))?;
            }
            relay(&mut directory.receive(&manifest, true))
        }
    }
}

fn relay(
    member: usize,
    sink: &mut dyn Sink,
    manifest: &Manifest,
    onward: Onward,
    from: &UnixStream,
) -> Result<()> {
    let mut intake = Intake::begin(sink, manifest)?;
    Put::reply(from, &())?;
    intake.send_wants(from)?;
    let back = Mutex::new(from);
    let tell = |news| _ = Listen::reply(*back.lock().expect("nobody panics"), &Some(news));
    onward.run(&tell, |outlet, wanted_onward| {
        let (mut inlet, mut onward) = (Inlet::new(from), wanted_onward.into_iter().peekable());
        let (total, mut told_at) = (intake.total, Instant::now());
        tell(News::Progress { member, done: 0, total });
        for want in std::mem::take(&mut intake.wants) {
            while let Some(had) = onward.next_if(|it| it.index() < want.index()) {
                outlet.send(manifest, had, intake.sink)?;
            }
            // The bytes that the next member has already.
            let mut skip =
                onward.next_if(|it| it.index() == want.index()).map_or(u64::MAX, Want::from);
            intake.take(want, &mut inlet, &mut |bytes, done| {
                let skipped = usize::try_from(skip).map_or(bytes.len(), |it| it.min(bytes.len()));
                skip -= skipped as u64;
                outlet.put(&bytes[skipped..]);
                if told_at.elapsed() >= PROGRESS_PERIOD {
                    told_at = Instant::now();
                    tell(News::Progress { member, done, total });
                }
            })?;
        }
        onward.try_for_each(|had| outlet.send(manifest, had, intake.sink))?;
        outlet.flush();
        intake.sink.commit()?;
        tell(News::Ended { member, failure: None });
        Ok(())
    })?;
    Listen::reply(from, &None).map_err(|error| anyhow!(error))
}
