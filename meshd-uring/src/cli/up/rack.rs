//! The hosts that the user names, and the way to the agent on each.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use mesh_core::MemberId;
use meshd_base::hosts;
use meshd_client::control::each;
use meshd_node::Roster;
use nix::unistd::{Uid, User};
use serde::de::DeserializeOwned;

use super::agent::{Order, Step};
use super::binaries::{self, Binaries};
use super::plan::Plan;
use super::shell::Shell;
use super::slurm;
use crate::cli::{note, wrong_call};

#[derive(clap::Args)]
pub(in crate::cli) struct Hosts {
    /// The roster, such as gpu[01-04]
    #[arg(long, value_name = "LIST")]
    members: Option<String>,
    /// The roster, from a file with a host on each line
    #[arg(long, value_name = "FILE", conflicts_with = "members")]
    hostfile: Option<PathBuf>,
    /// How to reach a host. It is split at spaces
    #[arg(long, value_name = "COMMAND", env = "MESH_SSH", default_value = "ssh", value_parser = command)]
    ssh: String,
    /// The mesh for hosts of another architecture [default: ../lib/mesh/ARCH/mesh, from this one]
    #[arg(long, value_name = "ARCH=FILE", value_parser = binaries::choice)]
    binary: Vec<(String, PathBuf)>,
}

fn command(text: &str) -> Result<String> {
    anyhow::ensure!(!text.trim().is_empty(), "name a command, such as ssh");
    Ok(text.into())
}

impl Hosts {
    pub(in crate::cli) fn are_named(&self) -> bool {
        self.members.is_some() || self.hostfile.is_some()
    }

    /// `None` if there is neither a roster nor an allocation.
    pub(super) fn rack(&self) -> Result<Option<Rack<'_>>> {
        let (hosts, nodes) = match (&self.members, &self.hostfile) {
            (Some(list), _) => (hosts::parse_list(list).map_err(wrong_call)?, None),
            (_, Some(path)) => (hosts::read_file(path)?, None),
            _ => match slurm::allocation().transpose()? {
                Some((hosts, nodes)) => (hosts, Some(nodes)),
                None => return Ok(None),
            },
        };
        let roster = Roster::new(hosts).map_err(wrong_call)?;
        let shells = match nodes {
            Some(nodes) => nodes.into_iter().map(Shell::Slurm).collect(),
            None => self.logins(&roster)?,
        };
        Ok(Some(Rack { roster, shells, binaries: Binaries::new(&self.binary) }))
    }

    fn logins(&self, roster: &Roster) -> Result<Vec<Shell>> {
        let (here, name) = (roster.with_a_local_address(), |id| &roster.host(id).name);
        let is_loopback = |name: &&String| {
            name.eq_ignore_ascii_case("localhost")
                || name.parse().is_ok_and(|it: IpAddr| it.is_loopback())
        };
        if let Some(name) =
            here.iter().map(name).find(is_loopback).filter(|_| here != roster.members())
        {
            return Err(wrong_call(format!(
                "to every other host, {name} is itself; give this machine by a name that they reach"
            )));
        }
        let login = |id| match &roster.host(id).user {
            user if here.contains(id) && user.as_ref().is_none_or(|user| is_me(user)) => {
                Shell::Here
            }
            Some(user) => Shell::Ssh(self.ssh.clone(), format!("{user}@{}", name(id))),
            None => Shell::Ssh(self.ssh.clone(), name(id).clone()),
        };
        Ok(roster.members().iter().map(login).collect())
    }
}

fn is_me(name: &str) -> bool {
    matches!(User::from_name(name), Ok(Some(user)) if user.uid == Uid::effective())
}

pub(super) struct Rack<'a> {
    pub roster: Roster,
    shells: Vec<Shell>,
    binaries: Binaries<'a>,
}

/// A host that has this release.
pub(super) struct Member {
    pub id: MemberId,
    /// For messages.
    pub label: String,
    /// Its file among the host's builds.
    pub build: String,
    shell: Shell,
}

impl Rack<'_> {
    pub(super) fn has_this_machine(&self) -> bool {
        self.shells.iter().any(|shell| match shell {
            Shell::Here => true,
            Shell::Slurm(node) => {
                std::env::var("SLURMD_NODENAME").is_ok_and(|own| own == node.name)
            }
            Shell::Ssh(..) => false,
        })
    }

    /// Has every host that can be reached take `step`.
    pub(super) fn reach<T: DeserializeOwned + Send>(
        &self,
        plan: &Plan,
        step: &Step,
    ) -> Vec<(Member, T)> {
        let hosts = self.roster.members().iter().zip(&self.shells);
        successes(each(hosts, |(id, shell)| {
            let label = format!("{} (member {id})", self.roster.host(id).name);
            let build = self.binaries.provide(shell).with_context(|| label.clone())?;
            let member = Member { id, label, build, shell: shell.clone() };
            member.take(plan, step.clone()).map(|answer| (member, answer))
        }))
    }
}

impl Member {
    /// What a user types to get a shell there.
    pub(super) fn login(&self) -> Option<String> {
        match &self.shell {
            Shell::Here => None,
            Shell::Ssh(ssh, host) => Some(format!("{ssh} {host}")),
            Shell::Slurm(node) => Some(format!(
                "srun --overlap --nodes=1 --ntasks=1 --nodelist {} --pty bash",
                node.name
            )),
        }
    }

    pub(super) fn take<T: DeserializeOwned>(&self, plan: &Plan, step: Step) -> Result<T> {
        let stays = matches!((&self.shell, &step), (Shell::Slurm(_), Step::Start { .. }));
        let order = Order { plan: plan.clone(), id: self.id.index(), step, stays };
        let ask = || {
            let answer = self.shell.run(
                &binaries::start(&self.build),
                &serde_json::to_vec(&order)?,
                stays,
            )?;
            serde_json::from_str::<Result<T, String>>(&answer)?.map_err(anyhow::Error::msg)
        };
        ask().with_context(|| self.label.clone())
    }
}

/// Those that failed are named, and the rest go on.
pub(super) fn successes<T>(outcomes: Vec<Result<T>>) -> Vec<T> {
    let told = |outcome: Result<T>| outcome.map_err(|error| note(&format!("mesh: {error:#}"))).ok();
    outcomes.into_iter().filter_map(told).collect()
}
