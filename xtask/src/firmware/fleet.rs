//! A fleet of eight on loopback: six daemons, the example on blocking sockets, and the board.

use std::fs::{self, File};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use mesh_core::{MemberId, MemberSet};
use mesh_rack::{Process, Rack, eventually, reserve_port};

use super::{Builds, tally};
use crate::{root, shell};

const DAEMONS: usize = 6;
const BLOCKING: usize = 6;
const BOARD: usize = 7;
const SIZE: usize = 8;
const NONVOTERS: &str = "c0";
/// As in the board's `memory.x`.
const RAM: usize = 32 << 10;

struct Fleet<'a> {
    builds: &'a Builds,
    addresses: Vec<String>,
    participants: [Option<Process>; SIZE],
    bridge: Option<Process>,
    rack: Rack,
}

/// Returns the bytes of RAM that the board used.
pub(crate) fn check(builds: &Builds) -> Result<usize> {
    let ports = (0..SIZE).map(|_| reserve_port()).collect::<Result<Vec<_>>>()?;
    let addresses: Vec<_> = ports.iter().map(|(_, address)| address.to_string()).collect();
    let role = |id| if id < DAEMONS { "member" } else { "nonvoter" };
    let hosts: Vec<_> =
        (0..SIZE).map(|id| format!("{} role={}", addresses[id], role(id))).collect();
    let rack = Rack::of(&builds.daemons, &hosts, None, "--dead-time=10s --poll=sleep")?;
    let mut fleet =
        Fleet { builds, addresses, participants: Default::default(), bridge: None, rack };
    fleet.exercise().with_context(|| format!("the logs end:\n{}", fleet.rack.logs()))
}

impl Fleet<'_> {
    fn exercise(&mut self) -> Result<usize> {
        let (everyone, daemons) = (self.rack.everyone(), MemberSet::first(DAEMONS));
        (0..DAEMONS).try_for_each(|id| self.start_daemon(id))?;
        self.await_rounds(daemons)?;
        self.start_blocking()?;
        self.start_board()?;
        self.await_rounds(everyone)?;

        // Member 0 proposes the views and hands over the state, so its loss asks the most.
        (self.rack.daemons[0], self.participants[0]) = (None, None);
        self.await_rounds(everyone.without(MemberId::FIRST))?;
        self.start_daemon(0)?;
        self.await_rounds(everyone)?;

        let mut kmeans = self.rack.mesh(1, "program run kmeans --set k=10 --input");
        let centroids = shell::read(kmeans.arg(root().join("tests/data/digits.csv")))?;
        ensure!(centroids.lines().count() == 10, "kmeans printed:\n{centroids}");
        self.await_rounds(everyone)?;
        self.expect_no_complaint()?;

        shell::read(&mut self.rack.mesh(1, "down"))?;
        [BLOCKING, BOARD].into_iter().try_for_each(|id| self.await_success(id))?;
        self.ram_of_board()
    }

    /// In place of the member's last, whose rounds it does not continue.
    fn start_participant(&mut self, id: usize, command: &mut Command) -> Result<()> {
        let log =
            File::options().create(true).append(true).open(self.rack.path(format!("{id}.log")))?;
        command.stdout(File::create(self.rack.path(format!("{id}.tally")))?).stderr(log);
        self.participants[id] = Some(Process::start(command)?);
        Ok(())
    }

    fn start_daemon(&mut self, id: usize) -> Result<()> {
        self.rack.start(id)?;
        eventually("a daemon to answer", || {
            Ok(shell::read(&mut self.rack.mesh(id, "status")).ok())
        })?;
        let mut tally = Command::new(self.builds.daemons.join("examples/tally"));
        self.start_participant(id, tally.env("MESH_DIR", self.rack.path(id)))
    }

    fn start_blocking(&mut self) -> Result<()> {
        let mut blocking = Command::new(self.builds.hosted("blocking"));
        blocking.arg(self.rack.path("key")).arg(BLOCKING.to_string()).arg(NONVOTERS);
        self.start_participant(BLOCKING, blocking.args(&self.addresses))
    }

    fn start_board(&mut self) -> Result<()> {
        let (key, serial) = (self.rack.path("key"), self.rack.path("serial"));
        let mut qemu = Command::new("qemu-system-arm");
        qemu.args(["-machine", "mps2-an386", "-display", "none", "-nic", "none", "-semihosting"]);
        qemu.arg("-serial").arg(format!("unix:{},server=on", serial.display()));
        qemu.arg("-kernel").arg(self.builds.bare_metal("mesh-cortex-m"));
        qemu.arg("-append").arg(format!("{} {BOARD} {NONVOTERS} {SIZE}", key.display()));
        self.start_participant(BOARD, &mut qemu)?;
        eventually("QEMU to listen", || Ok(self.log(BOARD)?.find("waiting for connection")))?;

        let mut bridge = Command::new(self.builds.hosted("mesh-bridge"));
        bridge.arg(serial).arg(BOARD.to_string()).args(&self.addresses);
        self.bridge = Some(Process::start(&mut bridge)?);
        Ok(())
    }

    fn log(&self, id: usize) -> Result<String> {
        Ok(fs::read_to_string(self.rack.path(format!("{id}.log")))?)
    }

    fn tallies(&self, members: MemberSet) -> Result<Vec<Vec<tally::Line>>> {
        let read = |id| {
            let log = fs::read_to_string(self.rack.path(format!("{id}.tally")))?;
            tally::read(&log).with_context(|| format!("member {id} went wrong"))
        };
        members.iter().map(read).collect()
    }

    /// Waits until each of `members` has completed five more rounds of just them, and
    /// compares all that they have printed.
    fn await_rounds(&self, members: MemberSet) -> Result<()> {
        let before = self.tallies(members)?;
        let tallies = eventually(&format!("rounds among {members}"), || {
            let now = self.tallies(members)?;
            let went_on = now.iter().zip(&before).all(|(now, before)| {
                now[before.len()..].iter().filter(|line| line.members == members).count() >= 5
            });
            Ok(went_on.then_some(now))
        })?;
        tallies.iter().try_for_each(|lines| tally::compare(&tallies[1], lines))
    }

    fn expect_no_complaint(&self) -> Result<()> {
        let about_them = ["member 6", "member 7", "no link", "refused a caller"];
        for id in 0..SIZE {
            let log = self.log(id)?;
            let is_complaint = |line: &&str| {
                // On a busy machine the group may wait long for the emulator, and say so.
                !line.contains("waited") && about_them.iter().any(|words| line.contains(words))
            };
            let complaint = log.lines().find(is_complaint).unwrap_or_default();
            ensure!(complaint.is_empty(), "member {id} logged: {complaint}");
        }
        Ok(())
    }

    fn await_success(&mut self, id: usize) -> Result<()> {
        let Process(child) = self.participants[id].as_mut().context("it was never started")?;
        let status = eventually(&format!("member {id} to stop"), || Ok(child.try_wait()?))?;
        ensure!(status.success(), "member {id} ended with {status}");
        Ok(())
    }

    fn ram_of_board(&self) -> Result<usize> {
        let log = self.log(BOARD)?;
        let (_, report) = log.split_once("RAM:").context("the board did not report its RAM")?;
        let used = report.split(' ').filter_map(|word| word.parse::<usize>().ok()).sum();
        ensure!((1..RAM).contains(&used), "the board's stack overflowed its {RAM} bytes of RAM");
        Ok(used)
    }
}
