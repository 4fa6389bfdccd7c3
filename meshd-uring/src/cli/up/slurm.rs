//! The nodes of the Slurm allocation that we are in.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use meshd_base::hosts::{self, DEFAULT_PORT, Host};

/// The roster, and what Slurm calls each of its hosts. `None` outside an allocation.
pub(super) fn allocation() -> Option<Result<(Vec<Host>, Vec<String>)>> {
    let list = std::env::var("SLURM_JOB_NODELIST").ok()?;
    Some(nodes(&list).context("cannot find the nodes of this Slurm allocation"))
}

fn nodes(list: &str) -> Result<(Vec<Host>, Vec<String>)> {
    let mut hosts = hosts::parse_list(list)?;
    let names: Vec<_> = hosts.iter().map(|host| host.name.clone()).collect();
    // A node's name need not resolve.
    let mut sinfo = Command::new("sinfo");
    let said = sinfo
        .args(["--all", "--noheader", "--Node", "--format=%N %o", "--nodes", list])
        .output()
        .context("sinfo does not start")?;
    ensure!(said.status.success(), "{}", String::from_utf8_lossy(&said.stderr).trim());
    let said = String::from_utf8_lossy(&said.stdout);
    for index in 0..hosts.len() {
        let address =
            said.lines().find_map(|line| line.strip_prefix(&names[index])?.strip_prefix(' '));
        hosts[index].name = address.map_or(names[index].clone(), |address| address.trim().into());
        // Several nodes may be one machine.
        let earlier = hosts[..index].iter().filter(|host| host.name == hosts[index].name).count();
        hosts[index].port = Some(DEFAULT_PORT + u16::try_from(earlier)?);
    }
    Ok((hosts, names))
}
