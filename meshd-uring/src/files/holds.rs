//! Using what other members' stores hold.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use mesh_core::{MemberId, MemberSet};
use meshd_client::control::{Daemons, each};

use super::chain::{Hop, ensure_none};
use super::directory::Directory;
use super::helper::{GetManifest, ListHolds, Pull, Release, Spread};
use super::manifest::{Hash, Manifest};
use super::remote::{Remote, label, with_stores};
use super::store::{Held, Hold, Purpose};
use super::transfer::{Inlet, Intake};

/// What the first of the `holders` to succeed gives. `work` has a new helper there.
pub(super) fn from_any<T>(
    daemons: &Daemons,
    holders: &[MemberId],
    mut work: impl FnMut(&Remote) -> Result<T>,
) -> Result<T> {
    let mut failure = None;
    for &holder in holders {
        match Remote::open(daemons, holder).and_then(|remote| work(&remote)) {
            Ok(outcome) => return Ok(outcome),
            Err(error) => {
                failure.get_or_insert(error.context(format!("from {}", label(daemons, holder))));
            }
        }
    }
    Err(failure.unwrap_or_else(|| anyhow!("no member that is up holds them; see `mesh status`")))
}

/// Has one of the `holders` send the contents of `manifest` along `route`.
pub(super) fn spread(
    daemons: &Daemons,
    holders: &[MemberId],
    manifest: &Manifest,
    route: &[Hop],
) -> Result<()> {
    if route.is_empty() {
        return Ok(());
    }
    let mut failures = Default::default();
    // A holder that is lost on the way makes the members behind it fail, so the next one tries too.
    let spread = from_any(daemons, holders, |holder| {
        failures = holder.call_with(&Spread(route.into()), &[manifest])?;
        failures.is_empty().then_some(()).context("the transfer failed")
    });
    ensure_none(daemons, failures).and(spread)
}

pub(super) fn get_manifest(holder: &Remote, hash: Hash) -> Result<Manifest> {
    holder.call(&GetManifest(hash))?;
    Manifest::read(holder)
}

pub(super) fn pull(
    holder: &Remote,
    manifest: &Manifest,
    to: &mut Directory,
    progress: &dyn Fn(u64, u64),
) -> Result<()> {
    holder.call_with(&Pull, &[manifest])?;
    let mut arrival = to.receive(manifest, true);
    let intake = Intake::begin(&mut arrival, manifest)?;
    intake.send_wants(holder)?;
    intake.take_all(&mut Inlet::new(holder), progress)
}

/// On those of the `members` that answer. `mesh gc` finds the rest.
pub(crate) fn release(daemons: &Daemons, members: MemberSet, holds: &[Hold]) {
    let stores = daemons.status().map_or(MemberSet::EMPTY, |status| with_stores(&status));
    each(members.iter().filter(|&it| stores.contains(it)), |member| {
        let _ = Remote::open(daemons, member).and_then(|it| it.call(&Release(holds.into())));
    });
}

/// The members that are up, and have all of that manifest for its owner.
pub(super) fn holders_of(daemons: &Daemons, owner: &str, manifest: Hash) -> Result<Vec<MemberId>> {
    let holders = each(with_stores(&daemons.status()?).iter(), |member| {
        let held = Remote::open(daemons, member).and_then(|it| it.list(&ListHolds(owner.into())));
        held.ok()?.iter().any(|it: &Held| it.manifest == manifest && it.is_whole).then_some(member)
    });
    Ok(holders.into_iter().flatten().collect())
}

/// An owner's newest cut among the members that are up.
pub(super) struct Newest {
    pub number: u64,
    pub manifest: Hash,
    pub holders: Vec<MemberId>,
}

/// By owner, of those that start with `prefix`. A member that does not answer fails it, since it
/// may have a newer one.
pub(super) fn newest_cuts(daemons: &Daemons, prefix: &str) -> Result<BTreeMap<String, Newest>> {
    let members = with_stores(&daemons.status()?);
    let lists = each(members.iter(), |member| {
        Remote::open(daemons, member)?.list(&ListHolds(prefix.into()))
    });
    let mut newest = BTreeMap::<String, Newest>::new();
    for (member, list) in members.iter().zip(lists) {
        for Held { hold, manifest, is_whole, .. } in list.with_context(|| label(daemons, member))? {
            let (Purpose::Cut(number), true) = (hold.purpose, is_whole) else { continue };
            let known =
                newest.entry(hold.owner).or_insert(Newest { number, manifest, holders: vec![] });
            if known.number < number {
                *known = Newest { number, manifest, holders: vec![member] };
            } else if known.number == number {
                known.holders.push(member);
            }
        }
    }
    Ok(newest)
}
