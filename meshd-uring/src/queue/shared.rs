//! What the threads of a queue's server share, its coordinator among them.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Mutex, MutexGuard};

use anyhow::Result;
use mesh_core::{MemberId, MemberSet};
use meshd_client::control::call::Call;
use meshd_client::control::{Daemon, MemberStatus, each};
use meshd_client::queue::segment::Segment;

use super::coordinator::News;
use super::log::Log;
use super::protocol::Adoptee;
use super::recipe::{BatchId, Recipe};
use crate::files::released::RemoveCopy;
use crate::files::store::Hold;
use crate::files::{holds, trees};
use crate::supervise::inbox::Post;
use crate::supervise::lease::Mandate;
use crate::supervise::line::Whereabouts;

/// What belongs to a slot and does not fit it.
#[derive(Default)]
pub(super) struct Overflow {
    pub input: Vec<u8>,
    pub logs: [Log; 2],
    /// Why the attempt failed, where its exit code does not say.
    pub cause: Option<String>,
}

/// The agents that may have tasks. The coordinator changes it, and the ledger stores it.
#[derive(Default)]
pub(super) struct Agents {
    pub own: Vec<Whereabouts>,
    /// Those of earlier servers whose tasks we do not know yet.
    pub inherited: Vec<Whereabouts>,
    /// It grows with each change of those.
    pub version: u64,
    /// By agent's name, the tasks that want slots.
    pub adoptions: Vec<(String, Vec<Adoptee>)>,
}

/// What the threads share beside the ledger, which is locked for as long as a disk takes.
pub(super) struct SharedState {
    pub daemon: Daemon,
    pub member: MemberId,
    /// Each member's address.
    pub roster: Vec<String>,
    pub state_dir: PathBuf,
    pub segment: Segment,
    pub segment_file: OwnedFd,
    pub overflows: Mutex<HashMap<usize, Overflow>>,
    /// By batch, why no member takes its tasks.
    pub whys: Mutex<HashMap<u32, String>>,
    pub coordinator: Post<News>,
    /// The coordinator has 0.
    pub last_ticket: AtomicU32,
    pub mandate: Mandate,
    pub agents: Mutex<Agents>,
    /// The version of those that is on disk.
    pub stored_agents: AtomicU64,
    /// How often the ledger has begun to collect results, and the last time whose results are on disk.
    pub collections: AtomicU64,
    pub recorded: AtomicU64,
}

impl SharedState {
    pub(super) fn new(daemon: &Daemon, mandate: Mandate, coordinator: Post<News>) -> Result<Self> {
        let ((segment, segment_file), status) = (Segment::create()?, daemon.status()?);
        Ok(Self {
            daemon: daemon.clone(),
            member: status.members[status.id].member(),
            roster: status.members.into_iter().map(|it| it.address).collect(),
            state_dir: daemon.stock()?.state_dir.into(),
            segment,
            segment_file,
            overflows: Mutex::default(),
            whys: Mutex::default(),
            coordinator,
            last_ticket: AtomicU32::new(0),
            mandate,
            agents: Mutex::default(),
            stored_agents: AtomicU64::new(0),
            collections: AtomicU64::new(0),
            recorded: AtomicU64::new(0),
        })
    }

    /// Returns a line for each member on which something stays.
    pub(super) fn remove_copies(&self, batch: BatchId, recipe: &Recipe) -> Result<Vec<String>> {
        let Some(snapshot) = &recipe.snapshot else { return Ok(Vec::new()) };
        let (request, status) = (RemoveCopy(copy_name(batch, snapshot)), self.daemon.status()?);
        let remove = |member: &MemberStatus| {
            let ask = || -> Result<_> { Ok(request.call(&self.daemon.open(member.member())?)?) };
            Some(match ask().transpose()? {
                Ok(place) => {
                    format!("what its tasks wrote stays on {}, in {place:?}", member.label())
                }
                Err(error) => {
                    format!("any copy of its files stays on {}: {error:#}", member.label())
                }
            })
        };
        recipe.synced.iter().for_each(|synced| self.release(&synced.holds));
        let kept = (!recipe.kept.is_empty())
            .then(|| format!("what its tasks kept stays until `mesh gc {batch}`"));
        Ok(each(status.members.iter(), remove).into_iter().flatten().chain(kept).collect())
    }

    pub(super) fn release(&self, holds: &[Hold]) {
        holds::release(&self.daemon.clone().into(), MemberSet::first(self.roster.len()), holds);
    }

    pub(super) fn remove_snapshot(&self, recipe: &Recipe) {
        if let Some(name) = &recipe.snapshot {
            let _ = std::fs::remove_dir_all(trees::place(&self.state_dir, name));
        }
    }
}

/// What the members call their copies of a batch's snapshot.
pub(super) fn copy_name(batch: BatchId, snapshot: &str) -> String {
    format!("batch-{batch}-{}", snapshot.rsplit('-').next().unwrap_or_default())
}

/// A panic ends the process, so no lock is ever poisoned.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no lock is poisoned")
}
