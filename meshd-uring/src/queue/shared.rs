//! What the threads of a queue's server share, its coordinator among them.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::atomic::AtomicU32;
use std::sync::{Mutex, MutexGuard};

use anyhow::Result;
use mesh_core::{MemberId, MemberSet};
use meshd_client::control::call::Call;
use meshd_client::control::{Daemon, MemberStatus, each};
use meshd_client::queue::segment::Segment;

use super::coordinator::News;
use super::log::Log;
use super::recipe::Recipe;
use crate::files::released::RemoveCopy;
use crate::files::store::Hold;
use crate::files::{holds, trees};
use crate::supervise::inbox::Post;

/// What belongs to a slot and does not fit it.
#[derive(Default)]
pub(super) struct Overflow {
    pub input: Vec<u8>,
    pub logs: [Log; 2],
    /// Why the attempt failed, where its exit code does not say.
    pub cause: Option<String>,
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
}

impl SharedState {
    /// What the members call their copies of a batch's snapshot.
    pub(super) fn copy_name(&self, batch: u32, snapshot: &str) -> String {
        format!("batch-{}-{batch}-{}", self.member, snapshot.rsplit('-').next().unwrap_or_default())
    }

    /// Returns a line for each member on which something stays.
    pub(super) fn remove_copies(&self, batch: u32, recipe: &Recipe) -> Result<Vec<String>> {
        let Some(snapshot) = &recipe.snapshot else { return Ok(Vec::new()) };
        let (request, status) =
            (RemoveCopy(self.copy_name(batch, snapshot)), self.daemon.status()?);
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
            .then(|| format!("what its tasks kept stays until `mesh gc {}-{batch}`", self.member));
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

/// A panic ends the process, so no lock is ever poisoned.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no lock is poisoned")
}
