//! `--cpu`, `--rt-priority` and `--mlock`, for the loop's thread and for programs.

use anyhow::{Result, anyhow, ensure};
use meshd_client::control::Tuning;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::Flags;
use crate::process;

pub(super) fn set_up(flags: &Flags) -> Result<()> {
    if let Some(core) = flags.cpu {
        process::pin(&[core]).map_err(|_| {
            anyhow!("cannot run on core {core}; give --cpu one that `taskset` allows")
        })?;
    }
    if let Some(priority) = flags.rt_priority {
        process::set_priority(priority)?;
    }
    if flags.mlock {
        // The limit counts reserved addresses, so under any finite one a later buffer would fail.
        let privileged = capabilities(None)?.effective.contains(CapabilitySet::IPC_LOCK);
        let unlimited = privileged || getrlimit(Resource::Memlock).current.is_none();
        ensure!(unlimited, "cannot lock the daemon's memory; set `ulimit -l unlimited`");
        process::lock_memory()?;
    }
    Ok(())
}

/// A program's threads come just behind the loop, which their long steps must not hold up.
pub(super) fn for_programs(flags: &Flags) -> Tuning {
    let priority = flags.rt_priority.map(|priority| priority.saturating_sub(1).max(1));
    Tuning { priority, locks_memory: flags.mlock }
}
