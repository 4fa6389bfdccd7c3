//! Whether this member is drained. Agents look at a mark on its disk, which follows the fleet's record.

use std::fs;

use anyhow::{Context, Result};
use meshd_base::run_dir;
use meshd_client::control::{Daemon, Stock};

use super::steward::client::{self as steward, GetDrain, SetDrain};
use crate::exec;

fn own_host(daemon: &Daemon) -> Result<String> {
    let mut status = daemon.status()?;
    Ok(status.members.swap_remove(status.id).address)
}

pub(super) fn set(daemon: &Daemon, drains: bool) -> Result<()> {
    steward::ask(daemon, &SetDrain(own_host(daemon)?, drains))?;
    set_mark(&daemon.stock()?, drains)
}

/// For a member that has lost its disk, or was drained before there was a record.
pub(crate) fn follow_record(daemon: &Daemon) -> Result<()> {
    let (host, stock) = (own_host(daemon)?, daemon.stock()?);
    loop {
        let is_marked = exec::drain_mark(&stock).exists();
        match steward::ask(daemon, &GetDrain(host.clone()))?.context("it has no copy yet")?.0 {
            // A user may have changed it meanwhile, so it looks again.
            Some(drains) if drains != is_marked => set_mark(&stock, drains)?,
            None if is_marked => _ = steward::ask(daemon, &SetDrain(host.clone(), true))?,
            _ => return Ok(()),
        }
    }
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
