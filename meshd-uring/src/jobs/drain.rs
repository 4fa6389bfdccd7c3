//! Whether this member is drained. Agents look at a mark on its disk, which follows the fleet's record.

use std::fs::{self, File};

use anyhow::{Context, Result};
use meshd_base::run_dir;
use meshd_client::control::{Daemon, Stock};

use super::steward::client::{self as steward, GetDrain, SetDrain};
use crate::exec;

fn own_host(daemon: &Daemon) -> Result<String> {
    let mut status = daemon.status()?;
    Ok(status.members.swap_remove(status.id).address)
}

/// Whoever changes the mark or the record locks it, or a user's change could be undone from an old look.
/// The status block serves, since it is there even when the disk is full.
fn lock_file(daemon: &Daemon) -> Result<File> {
    let path = daemon.dir.join(run_dir::STATUS);
    File::open(&path).with_context(|| format!("cannot open {path:?}"))
}

pub(super) fn set(daemon: &Daemon, drains: bool) -> Result<()> {
    let lock = lock_file(daemon)?;
    lock.lock()?;
    steward::ask(daemon, &SetDrain(own_host(daemon)?, drains))?;
    set_mark(&daemon.stock()?, drains)
}

/// For a member that has lost its disk, or was drained before there was a record.
pub(crate) fn follow_record(daemon: &Daemon) -> Result<()> {
    let (host, stock, lock) = (own_host(daemon)?, daemon.stock()?, lock_file(daemon)?);
    // Its holder may be waiting for our caller, which tries again.
    lock.try_lock()?;
    let is_marked = exec::drain_mark(&stock).exists();
    match steward::ask(daemon, &GetDrain(host.clone()))?.context("it has no copy yet")?.0 {
        Some(drains) if drains != is_marked => set_mark(&stock, drains)?,
        None if is_marked => _ = steward::ask(daemon, &SetDrain(host, true))?,
        _ => {}
    }
    Ok(())
}

fn set_mark(stock: &Stock, drains: bool) -> Result<()> {
    let mark = exec::drain_mark(stock);
    if drains {
        run_dir::make_private(stock.state_dir.as_ref())?;
        fs::write(&mark, "").with_context(|| format!("cannot write {mark:?}"))?;
    } else if mark.exists() {
        fs::remove_file(&mark).with_context(|| format!("cannot remove {mark:?}"))?;
    }
    Ok(())
}
