//! `mesh up` on a rack: over ssh, or in a Slurm allocation.

mod agent;
mod binaries;
mod shell;
mod slurm;

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use mesh_core::MemberSet;

use super::daemon::usual_state_dir;
use super::local::{self, Settings};
use super::{note, status, wrong_call};
use crate::control::{Status, each};
use crate::{Key, Roster, hosts, run_dir};
pub(super) use agent::main as agent_main;
use agent::{Finding, Order, Plan, Step};
use binaries::Binaries;
use shell::Shell;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The roster, such as gpu[01-04] [default: the nodes of this Slurm allocation]
    #[arg(long, value_name = "LIST")]
    members: Option<String>,
    /// The roster, from a file with a host on each line
    #[arg(long, value_name = "FILE", conflicts_with = "members")]
    hostfile: Option<PathBuf>,
    /// The fleet's key [default: ~/.local/state/mesh/key, which is made if need be]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// How to reach a host. It is split at spaces
    #[arg(long, value_name = "COMMAND", env = "MESH_SSH", default_value = "ssh")]
    ssh: String,
    /// The mesh for hosts of another architecture [default: ../lib/mesh/ARCH/mesh, from this one]
    #[arg(long, value_name = "ARCH=FILE", value_parser = binaries::choice)]
    binary: Vec<(String, PathBuf)>,
    /// Restart the members one at a time with this build, while programs go on
    #[arg(long)]
    rolling: bool,
    /// Do not ask before interrupting anything
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    settings: Settings,
}

/// A host that answers.
struct Member {
    id: usize,
    shell: Shell,
    /// Its file among the host's builds.
    build: String,
    finding: Finding,
}

/// `dir` is what the user named, if anything.
pub(super) fn main(
    dir: Option<PathBuf>,
    local: Option<usize>,
    arguments: &Arguments,
) -> Result<()> {
    let names_hosts =
        arguments.members.is_some() || arguments.hostfile.is_some() || arguments.rolling;
    match local {
        Some(_) if names_hosts => {
            Err(wrong_call("--local takes no roster and no --rolling; leave one out"))
        }
        Some(count) => status::print(
            &local::up(&dir.unwrap_or_else(run_dir::usual_path), count, &arguments.settings)?,
            false,
        ),
        None => Rack::new(dir, arguments)?.bring_up(),
    }
}

struct Rack<'a> {
    arguments: &'a Arguments,
    roster: Roster,
    shells: Vec<Shell>,
    plan: Plan,
}

fn key(path: Option<&Path>) -> Result<Key> {
    let usual = usual_state_dir().join("key");
    if path.is_none() && !usual.exists() {
        run_dir::make_private(&usual_state_dir())?;
        Key::generate().write(&usual)?;
    }
    Ok(Key::read(path.unwrap_or(&usual))?)
}

impl<'a> Rack<'a> {
    fn new(dir: Option<PathBuf>, arguments: &'a Arguments) -> Result<Self> {
        let (hosts, nodes) = match (&arguments.members, &arguments.hostfile) {
            (Some(list), _) => (hosts::parse_list(list).map_err(wrong_call)?, None),
            (_, Some(path)) => (hosts::read_file(path)?, None),
            _ => {
                let which = "say which machines: --hostfile FILE, --members LIST or --local N";
                slurm::allocation()
                    .ok_or_else(|| wrong_call(which))?
                    .map(|(hosts, nodes)| (hosts, Some(nodes)))?
            }
        };
        let roster = Roster::new(hosts)?;
        let shells = match nodes {
            Some(nodes) => nodes.into_iter().map(Shell::Slurm).collect(),
            None => {
                let here = roster.with_a_local_address();
                let over_ssh = |id| Shell::Ssh(arguments.ssh.clone(), roster.host(id).name.clone());
                roster
                    .members()
                    .iter()
                    .map(|id| if here.contains(id) { Shell::Here } else { over_ssh(id) })
                    .collect()
            }
        };
        let absolute = |path: Option<&Path>| {
            path.map(|it| std::path::absolute(it).map(Into::into)).transpose()
        };
        let plan = Plan {
            hostfile: roster.members().iter().map(|id| roster.host(id).line() + "\n").collect(),
            key: key(arguments.key.as_deref())?.0,
            flags: arguments.settings.flags(),
            dir: absolute(dir.as_deref())?,
            state_dir: absolute(arguments.settings.state_dir.as_deref())?,
        };
        Ok(Self { arguments, roster, shells, plan })
    }

    fn name(&self, id: usize) -> String {
        let member = self.roster.members().iter().nth(id).expect("it is in the roster");
        format!("{} (member {id})", self.roster.host(member).name)
    }

    fn ask<T: serde::de::DeserializeOwned>(
        &self,
        id: usize,
        shell: &Shell,
        build: &str,
        step: Step,
    ) -> Result<T> {
        let stays = matches!((shell, &step), (Shell::Slurm(_), Step::Start { .. }));
        let order = Order { plan: self.plan.clone(), id, step, stays };
        let answer = shell.run(&binaries::start(build), &serde_json::to_vec(&order)?, stays)?;
        serde_json::from_str::<Result<T, String>>(&answer)?.map_err(anyhow::Error::msg)
    }

    fn tell<T: serde::de::DeserializeOwned>(&self, member: &Member, step: Step) -> Result<T> {
        self.ask(member.id, &member.shell, &member.build, step)
            .with_context(|| self.name(member.id))
    }

    /// Those that fail are named, and the rest go on.
    fn keep<T>(outcomes: Vec<Result<T>>) -> Vec<T> {
        outcomes
            .into_iter()
            .filter_map(|it| it.map_err(|error| note(&format!("mesh: {error:#}"))).ok())
            .collect()
    }

    fn bring_up(self) -> Result<()> {
        let binaries = Binaries::new(&self.arguments.binary);
        let members = Self::keep(each(self.shells.iter().enumerate(), |(id, shell)| {
            let reach = || -> Result<_> {
                let build = binaries.provide(shell)?;
                Ok(Member {
                    id,
                    shell: shell.clone(),
                    finding: self.ask(id, shell, &build, Step::Inspect)?,
                    build,
                })
            };
            reach().with_context(|| self.name(id))
        }));
        let differs =
            members.iter().any(|member| member.finding.is_running && !member.finding.has_plan);
        if differs {
            self.confirm(
                "the hostfile, the key or a flag has changed, so all members restart",
                &members,
                true,
            )?;
            each(members.iter(), |member| self.tell::<()>(member, Step::StopFleet))
                .into_iter()
                .collect::<Result<()>>()?;
        }
        let (running, stopped): (Vec<_>, Vec<_>) =
            members.iter().partition(|it| it.finding.is_running && !differs);
        let start =
            |member: &Member| self.tell::<()>(member, Step::Start { build: member.build.clone() });
        let started =
            Self::keep(each(stopped.into_iter(), |member| start(member).map(|()| member)));
        let up: Vec<_> = running.iter().chain(&started).collect();
        let first = *up.first().context("no member came up; see above")?;
        let expected = up.iter().fold(0, |bits, member| bits | 1 << member.id);
        let settle = |member, programs| {
            self.tell::<Status>(member, Step::Settle { members: expected, programs })
        };
        let mut status = settle(first, vec![])?;

        let outdated = running.iter().filter(|member| member.finding.build != member.build).count();
        if self.arguments.rolling && !running.is_empty() {
            ensure!(
                status.quorum && up.len() == self.shells.len(),
                "a rolling restart needs every member up; mend those first"
            );
            self.confirm("the members restart one at a time", &members, self.shells.len() == 1)?;
            for member in running {
                self.tell::<()>(member, Step::Stop).and_then(|()| start(member))?;
                status = settle(
                    member,
                    member.finding.programs.iter().map(|it| it.group.clone()).collect(),
                )?;
                ensure!(
                    status.quorum,
                    "{} did not come back into the view; see `mesh doctor` there",
                    self.name(member.id)
                );
                note(&format!("{} has restarted", self.name(member.id)));
            }
        } else if outdated > 0 {
            note(&format!(
                "mesh: {outdated} members run another build; add --rolling to replace it"
            ));
        }
        self.conclude(&status)
    }

    fn conclude(&self, status: &Status) -> Result<()> {
        status::print(status, false)?;
        if !self.shells.contains(&Shell::Here) {
            note(&format!(
                "mesh: use the fleet from any of its members, where mesh is ~/{}/mesh",
                binaries::PLACE
            ));
        }
        let up: MemberSet = status
            .members
            .iter()
            .filter(|it| it.state == "up" || it.state == "suspect")
            .map(|it| it.member())
            .collect();
        let missing = self.roster.members() - up;
        ensure!(
            missing.is_empty(),
            "members {missing} are not up; mend what is said above, and run this again"
        );
        Ok(())
    }

    fn confirm(&self, reason: &str, members: &[Member], ends_programs: bool) -> Result<()> {
        let mut losses = Vec::new();
        for Member { id, finding, .. } in members {
            let programs = finding
                .programs
                .iter()
                .filter(|_| ends_programs)
                .map(|it| format!("program {}", it.name));
            let work: Vec<_> = finding.work.iter().cloned().chain(programs).collect();
            losses.extend(
                (!work.is_empty()).then(|| format!("  on {}: {}", self.name(*id), work.join(", "))),
            );
        }
        // A rolling restart was asked for.
        if losses.is_empty() && !ends_programs {
            return Ok(());
        }
        note(&format!(
            "mesh: {reason}. That interrupts{}",
            if losses.is_empty() { " nothing." } else { ":" }
        ));
        losses.iter().for_each(|line| note(line));
        if self.arguments.yes {
            return Ok(());
        }
        let mut answer = String::new();
        if io::stdin().is_terminal() {
            write!(io::stderr(), "Go on? [y/N] ")?;
            io::stdin().read_line(&mut answer)?;
        }
        if !matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") {
            bail!("nothing was restarted; answer y, or give --yes");
        }
        Ok(())
    }
}
