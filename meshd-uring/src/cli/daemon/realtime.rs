//! `--cpu`, `--rt-priority` and `--mlock`, for the loop's thread.

#![allow(unsafe_code)]

use std::io;

use anyhow::{Result, anyhow, ensure};
use nix::libc;
use rustix::mm::{MlockAllFlags, mlockall};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::Flags;

pub(super) fn set_up(flags: &Flags) -> Result<()> {
    if let Some(core) = flags.cpu {
        crate::process::pin(&[core]).map_err(|_| {
            anyhow!("cannot run on core {core}; give --cpu one that `taskset` allows")
        })?;
    }
    if let Some(priority) = flags.rt_priority {
        set_priority(priority).map_err(|error| {
            anyhow!("cannot take real-time priority {priority}: {error}; raise `ulimit -r`")
        })?;
    }
    if flags.mlock {
        // The limit counts reserved addresses, so under any finite one a later buffer would fail.
        let privileged = capabilities(None)?.effective.contains(CapabilitySet::IPC_LOCK);
        let unlimited = privileged || getrlimit(Resource::Memlock).current.is_none();
        ensure!(unlimited, "cannot lock the daemon's memory; set `ulimit -l unlimited`");
        mlockall(MlockAllFlags::CURRENT | MlockAllFlags::FUTURE | MlockAllFlags::ONFAULT)
            .map_err(|error| anyhow!("cannot lock memory: {error}; set `ulimit -l unlimited`"))?;
    }
    Ok(())
}

/// Helpers do not inherit it: they compute without pause.
fn set_priority(priority: u8) -> io::Result<()> {
    let policy = libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK;
    let parameters = libc::sched_param { sched_priority: priority.into() };
    // SAFETY: the call only reads the parameters, which outlive it.
    let result = unsafe { libc::sched_setscheduler(0, policy, &parameters) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
