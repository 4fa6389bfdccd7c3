//! Bringing a batch's files to a member. It runs in a thread of its own.

use std::ffi::OsString;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use mesh_core::{MemberId, MemberSet};
use meshd_client::control::Daemons;

use crate::after;
use crate::files::listing::Listing;
use crate::files::remote::with_stores;
use crate::files::snapshot::{Address, Snapshot};
use crate::files::trees::{self, Tenant};
use crate::queue::protocol::Keeping;
use crate::queue::recipe::Batch;
use crate::queue::shared::{SharedState, copy_name, lock};

/// Members that ask while a transfer is under way all go into the next, as one chain.
#[derive(Default)]
pub(super) struct Deliveries {
    waiting: Mutex<MemberSet>,
    turn: Mutex<()>,
}

pub(super) struct Delivery {
    pub shared: Arc<SharedState>,
    pub batch: Arc<Batch>,
    pub others: Arc<Deliveries>,
    pub member: MemberId,
}

impl Delivery {
    /// Returns the root of the member's copy, if the batch has one.
    pub(super) fn run(&self) -> Result<Option<OsString>> {
        let Batch { recipe, attributes, .. } = &*self.batch;
        let root = recipe
            .snapshot
            .as_deref()
            .map(|name| self.copy(name))
            .transpose()
            .context("--sync fails")?;
        // Otherwise each task has a tree of its own.
        if recipe.kept.is_empty() {
            let directory =
                Path::new(&root.clone().unwrap_or_default()).join(attributes.directory());
            after::give_kept(
                &self.shared.daemon.clone().into(),
                &recipe.after,
                &[(self.member, directory.into())],
            )?;
        }
        Ok(root)
    }

    fn copy(&self, name: &str) -> Result<OsString> {
        let Self { shared, batch, others, member } = self;
        let (daemons, place) = (Daemons::from(shared.daemon.clone()), copy_name(batch.name, name));
        let Some(synced) = &batch.recipe.synced else {
            let listing =
                Listing::whole(&trees::place(&shared.state_dir, name).join(trees::FILES))?;
            return Ok(listing.send_as_released(&daemons, *member, &place)?.root);
        };
        let stores = with_stores(&daemons.status()?);
        ensure!(
            batch.recipe.kept.is_empty() || stores.contains(*member),
            "it is too old for --keep; upgrade it"
        );
        // We may have no copy, or a damaged one.
        let holders =
            [shared.member].into_iter().chain(stores.without(shared.member).iter()).collect();
        let mut snapshot =
            Snapshot::load(&daemons, &synced.holds[0].owner, synced.manifest, holders)?;

        lock(&others.waiting).insert(*member);
        let turn = lock(&others.turn);
        let waiting = std::mem::take(&mut *lock(&others.waiting));
        // One that this fails is tried alone below, when its tree cannot be filled.
        let _ = snapshot.spread(&daemons, waiting.iter().filter(|&it| stores.contains(it)));
        drop(turn);

        let address =
            Address { place, source: format!("batch {}", batch.name), tenant: Tenant::Batch };
        Ok(snapshot.deliver(&daemons, &[*member], &address)?.remove(0).root)
    }
}

pub(super) fn keeping(shared: &SharedState, batch: &Batch) -> Option<Keeping> {
    let (name, synced) = batch.recipe.snapshot.as_ref().zip(batch.recipe.synced.as_ref())?;
    (!batch.recipe.kept.is_empty()).then(|| Keeping {
        kept: batch.recipe.kept.clone(),
        place: copy_name(batch.name, name),
        owner: synced.holds[0].owner.clone(),
        snapshot: synced.manifest,
        home: shared.member.index(),
        after: batch.recipe.after.clone(),
    })
}
