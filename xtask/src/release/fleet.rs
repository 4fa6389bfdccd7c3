//! Daemons on loopback, each from a build of its own.

use std::os::fd::OwnedFd;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use mesh_rack::{Rack, reserve_port};

use super::builds::{Build, Builds};
use crate::shell;

/// A busy machine evicts nobody, and no check depends on the machine's cores or GPUs.
const FLAGS: &str = "--dead-time=60s --poll=sleep --slots=2 --gpus=none";

pub(super) struct Fleet {
    pub rack: Rack,
    _ports: Vec<OwnedFd>,
}

impl Fleet {
    /// Runs `check` on a fleet with a daemon from each of `builds`.
    pub(super) fn with(
        builds: &[&Build],
        check: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let ports = builds.iter().map(|_| reserve_port()).collect::<Result<Vec<_>>>()?;
        let hosts: Vec<_> = ports.iter().map(|(_, address)| address.to_string()).collect();
        let rack = Rack::of(&builds[0].programs, &hosts, None, FLAGS)?;
        let mut fleet = Self { rack, _ports: ports.into_iter().map(|(port, _)| port).collect() };
        let names: Vec<_> = builds.iter().map(|build| build.name).collect();
        let outcome = fleet.start(builds).and_then(|()| check(&mut fleet));
        outcome.map_err(|error| {
            let (names, logs) = (names.join(", "), fleet.rack.logs());
            anyhow::anyhow!("on daemons that began as {names}: {error:#}\nThe logs end:\n{logs}")
        })
    }

    /// Runs `check` on two mixed fleets, so that each build has member 0, which leads.
    pub(super) fn mixed(builds: &Builds, check: impl Fn(&Self) -> Result<()>) -> Result<()> {
        let Builds { released, present } = builds;
        Self::with(&[released, present, released], |fleet| check(fleet))?;
        Self::with(&[present, released, present], |fleet| check(fleet))
    }

    /// In place of any daemons that run.
    pub(super) fn start(&mut self, builds: &[&Build]) -> Result<()> {
        for (id, build) in builds.iter().enumerate() {
            self.rack.start_from(&build.programs, id)?;
        }
        self.rack.await_view(self.rack.everyone()).map(drop)
    }

    pub(super) fn client<'a>(&'a self, build: &'a Build, member: usize) -> Client<'a> {
        Client { rack: &self.rack, build, member }
    }
}

/// One build's `mesh`, talking to one member.
pub(super) struct Client<'a> {
    pub rack: &'a Rack,
    pub build: &'a Build,
    pub member: usize,
}

impl Client<'_> {
    pub(super) fn mesh(&self, arguments: &str) -> Command {
        self.rack.mesh_from(&self.build.programs, self.member, arguments)
    }

    /// What the command prints, less the last line's end.
    pub(super) fn read(&self, arguments: &str) -> Result<String> {
        Ok(shell::read(&mut self.mesh(arguments))?.trim_end().into())
    }

    pub(super) fn json(&self, arguments: &str) -> Result<serde_json::Value> {
        let text = self.read(&format!("{arguments} --json"))?;
        serde_json::from_str(&text).with_context(|| format!("`mesh {arguments}` printed {text}"))
    }
}

/// The command must succeed, and print just these lines, in any order.
pub(super) fn expect_lines(command: &mut Command, lines: &[impl AsRef<str>]) -> Result<()> {
    let printed = shell::read(command)?;
    let mut found: Vec<_> = printed.lines().collect();
    let mut wanted: Vec<_> = lines.iter().map(AsRef::as_ref).collect();
    found.sort_unstable();
    wanted.sort_unstable();
    ensure!(found == wanted, "{command:?} printed {found:?}, not {wanted:?}");
    Ok(())
}

/// The command must end with `code`. Returns its standard output and its standard error.
pub(super) fn expect_exit(command: &mut Command, code: i32) -> Result<(String, String)> {
    let output = command.output().with_context(|| format!("cannot start {command:?}"))?;
    let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into());
    let status = output.status;
    ensure!(status.code() == Some(code), "{command:?} gave {status}, not {code}:\n{out}{err}");
    Ok((out, err))
}
