//! The new `mesh up --rolling` replaces the daemons that the released `mesh up` started.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use mesh_core::status::Header;
use mesh_rack::{eventually, reserve_port};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;
use zerocopy::FromBytes;

use super::builds::{Build, Builds};
use super::fleet::expect_exit;
use crate::shell::{self, limited};

const MEMBERS: usize = 3;

pub(super) fn check(Builds { released, present }: &Builds) -> Result<()> {
    let site = Site::new(present)?;
    site.up(released, "")?;
    site.expect_daemons_of(released)?;
    let mut start = site.mesh(released, "program start --sms 1 --period 2ms");
    shell::read(start.arg(released.source.join("tests/data/counter.cu")))?;
    let epoch = site.epoch(released)?;
    let before = site.await_counter(released, 100, 1000)?;

    site.up(present, "--rolling")?;
    site.expect_daemons_of(present)?;
    ensure!(site.epoch(present)? == epoch, "the program began again, under a new epoch");
    let programs = site.json(present, "program list --json")?;
    let is_running = |id: usize| programs[0]["members"][id]["state"] == "running";
    ensure!((0..MEMBERS).all(is_running), "the program does not run on all members: {programs}");
    let after = site.await_counter(present, before + 1, 1000)?;

    // Its code and settings came from the release, and must still take a change.
    shell::read(&mut site.mesh(present, "program set counter add=7"))?;
    site.await_counter(present, after + 1, 1007)?;
    shell::read(&mut site.mesh(present, "down")).map(drop)
}

/// A home directory and a roster, all of whose hosts are this machine.
struct Site {
    home: TempDir,
    addresses: Vec<String>,
    _ports: Vec<OwnedFd>,
}

impl Site {
    fn new(present: &Build) -> Result<Self> {
        let ports = (0..MEMBERS).map(|_| reserve_port()).collect::<Result<Vec<_>>>()?;
        let (ports, addresses) = ports.into_iter().map(|it| (it.0, it.1.to_string())).unzip();
        // Programs are copied there, and `/tmp` may forbid running them.
        let home = tempfile::tempdir_in(present.programs.canonicalize()?)?;
        Ok(Self { home, addresses, _ports: ports })
    }

    fn dir(&self) -> PathBuf {
        self.home.path().join("run")
    }

    fn mesh(&self, build: &Build, arguments: &str) -> Command {
        let mut mesh = limited(300, build.programs.join("mesh"));
        mesh.arg("--dir").arg(self.dir()).args(arguments.split_whitespace());
        mesh.env("HOME", self.home.path()).env_remove("XDG_STATE_HOME");
        mesh
    }

    fn json(&self, build: &Build, arguments: &str) -> Result<Value> {
        Ok(serde_json::from_str(&shell::read(&mut self.mesh(build, arguments))?)?)
    }

    fn up(&self, build: &Build, flags: &str) -> Result<()> {
        let mut up = self.mesh(build, "up --ssh false --dead-time 60s --backend cpu --poll sleep");
        up.arg("--members").arg(self.addresses.join(",")).args(flags.split_whitespace());
        shell::read(&mut up).map(drop)
    }

    fn epoch(&self, build: &Build) -> Result<String> {
        let status = self.json(build, "status --json")?;
        let epoch = status["groups"][0]["epoch"].as_str();
        Ok(epoch.with_context(|| format!("the program has no group: {status}"))?.into())
    }

    /// Waits until the counter has `least` steps and that mark, and returns its steps. Its state
    /// must have seen every one.
    fn await_counter(&self, build: &Build, least: u64, mark: u32) -> Result<u64> {
        eventually(&format!("step {least} with the mark {mark}"), || {
            let (row, said) = expect_exit(&mut self.mesh(build, "program output counter"), 0)?;
            let steps = said.split_whitespace().find_map(|word| word.parse::<u64>().ok());
            let steps = steps.with_context(|| format!("no count of steps is in {said:?}"))?;
            let rest = row.strip_prefix(&format!("{steps}.0,0.0,"));
            let rest = rest.with_context(|| format!("after {steps} steps the state is {row}"))?;
            Ok((steps >= least && rest.starts_with(&format!("{mark}.0,"))).then_some(steps))
        })
    }

    /// Each daemon that runs from our home directory, and its program.
    fn daemons(&self) -> Vec<(Pid, PathBuf)> {
        let daemon = |dir: PathBuf| {
            let (header, _) = Header::read_from_prefix(&fs::read(dir.join("status")).ok()?).ok()?;
            let program = fs::read_link(format!("/proc/{}/exe", header.pid)).ok()?;
            let pid = Pid::from_raw(header.pid.cast_signed())?;
            program.starts_with(self.home.path()).then_some((pid, program))
        };
        // One member has the directory itself, and the others have one below it.
        let below = fs::read_dir(self.dir()).into_iter().flatten().flatten().map(|it| it.path());
        below.chain([self.dir()]).filter_map(daemon).collect()
    }

    fn expect_daemons_of(&self, build: &Build) -> Result<()> {
        let mesh = fs::read(build.programs.join("mesh"))?;
        let mut daemons = self.daemons();
        daemons.retain(|(_, program)| fs::read(program).is_ok_and(|bytes| bytes == mesh));
        let (count, name) = (daemons.len(), build.name);
        ensure!(count == MEMBERS, "{count} of {MEMBERS} daemons run the {name} build");
        Ok(())
    }
}

impl Drop for Site {
    /// These daemons are not our children, and after a failure no `mesh` may be able to stop them.
    fn drop(&mut self) {
        for (pid, _) in self.daemons() {
            let _ = kill_process(pid, Signal::KILL);
        }
    }
}
