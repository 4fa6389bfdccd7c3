//! A batch's snapshot: `--sync` and `--resync`.

use anyhow::{Context, Result, ensure};
use mesh_core::{MemberId, MemberSet};
use meshd_base::hosts::hostname;
use meshd_client::control::Daemons;
use meshd_client::control::call::{CallError, Cause};

use super::{BatchId, Unreachable, Visit, home};
use crate::cli::fleet::Fleet;
use crate::cli::{group_name, note};
use crate::files::holds;
use crate::files::listing::{Listing, Selection};
use crate::files::remote::with_stores;
use crate::files::snapshot::Snapshot;
use crate::queue::recipe::{Recipe, Synced};
use crate::queue::requests::{GetSynced, ListBatches, Resync};
use crate::record::InDoubt;

/// The start of the names under which stores hold batches' snapshots.
pub(in crate::cli) const OWNER: &str = "source";

fn list(selection: &Selection) -> Result<Listing> {
    let mut listing = Listing::of(selection)?;
    listing.warnings("--sync").iter().for_each(|line| note(line));
    Ok(listing)
}

fn store(daemons: &Daemons, selection: Selection, queue: MemberId) -> Result<Synced> {
    let preferred = MemberSet::EMPTY.with(queue);
    let snapshot = Snapshot::take(daemons, list(&selection)?, &group_name(OWNER), preferred)?;
    let (holds, Selection { root, includes, .. }) = (snapshot.holds().into(), selection);
    Ok(Synced { holds, manifest: snapshot.hash, host: hostname(), root: root.into(), includes })
}

pub(super) fn take(
    Fleet { daemons, .. }: &Fleet,
    selection: Selection,
    recipe: &mut Recipe,
) -> Result<()> {
    let (member, name) = (home(daemons)?, group_name(OWNER));
    if with_stores(&daemons.status()?).contains(member) {
        recipe.synced = Some(store(daemons, selection, member).context("--sync fails")?);
    } else {
        ensure!(recipe.kept.is_empty(), "member {member} is too old for --keep; upgrade it");
        list(&selection)?.send_as_released(daemons, member, &name).context("--sync fails")?;
    }
    recipe.snapshot = Some(name);
    Ok(())
}

/// After a request that has failed. A queue that is out of reach may have taken it all the same.
pub(super) fn release_unless_in_doubt(
    daemons: &Daemons,
    synced: Option<&Synced>,
    error: &anyhow::Error,
) {
    if let Some(synced) = synced.filter(|_| {
        !error.is::<Unreachable>()
            && !matches!(
                error.downcast_ref(),
                Some(CallError { cause: Cause::Refused(Some(InDoubt)), .. })
            )
    }) {
        holds::release(daemons, MemberSet::from_bits(u64::MAX), &synced.holds[..1]);
    }
}

pub(super) fn resync(fleet: &Fleet, batch: BatchId) -> Result<()> {
    let daemons = &fleet.daemons;
    let synced = Visit::about(daemons, batch, &GetSynced(batch.number))?.reply()?;
    let Synced { host, root, includes, .. } =
        synced.filter(|it| !it.host.is_empty()).with_context(|| {
            format!(
                "batch {batch} was submitted without --sync, or by an older mesh; submit it anew"
            )
        })?;
    ensure!(host == hostname(), "batch {batch} was synced from {host}; run this there");
    let selection = Selection { root: root.into(), includes, own: fleet.own_directories()? };
    let synced = store(daemons, selection, batch.origin()).context("--resync fails")?;
    let request = Resync(batch.number, synced.into());
    let resynced = Visit::about(daemons, batch, &request).and_then(|mut visit| visit.reply());
    resynced.inspect_err(|error| release_unless_in_doubt(daemons, Some(&request.1), error))
}

/// The owners of the snapshots that a member's batches have.
pub(in crate::cli) fn owners(daemons: &Daemons, member: MemberId) -> Result<Vec<String>> {
    let mut owners = Vec::new();
    let request = ListBatches { only_open: false };
    // The record may have batches from members that are gone, so one member stands for all of it.
    let in_record =
        (member == home(daemons)?).then(|| Visit::all(daemons, &request)).transpose()?.flatten();
    let visit =
        in_record.map_or_else(|| Visit::begin(daemons, member, &request), |it| Ok(Some(it)))?;
    ensure!(visit.as_ref().and_then(Visit::staleness).is_none(), "the queue has no leader");
    for batch in visit.into_iter().flat_map(Visit::items) {
        let batch: BatchId = batch?.id.parse()?;
        let synced = Visit::about(daemons, batch, &GetSynced(batch.number))?.reply()?;
        owners.extend(synced.map(|mut it| it.holds.remove(0).owner));
    }
    Ok(owners)
}

/// Whether it has work left.
pub(in crate::cli) fn is_open(daemons: &Daemons, batch: BatchId) -> Result<bool> {
    let visit = Visit::begin(daemons, batch.origin(), &ListBatches { only_open: true })?;
    let open = visit.into_iter().flat_map(Visit::items).collect::<Result<Vec<_>>>()?;
    Ok(open.iter().any(|it| it.id == batch.to_string()))
}
