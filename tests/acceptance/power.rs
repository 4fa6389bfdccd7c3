//! Members with disks of their own, whose power can be cut.

use std::fs::{self, File};
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result};
use mesh_rack::shell::{self, limited};
use mesh_rack::{Network, Rack, children, eventually};
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::Setup;

/// Has ext4 fail every write from now on, and drop its journal's unwritten part: `EXT4_IOC_SHUTDOWN`
/// with `EXT4_GOING_FLAGS_NOLOGFLUSH`.
const SHUT_DOWN: &str = "import fcntl, os, struct, sys
for disk in sys.argv[1:]: fcntl.ioctl(os.open(disk, os.O_RDONLY), 0x8004587D, struct.pack('I', 2))";

pub struct Machines {
    pub rack: Rack,
    /// The members whose state directories are file systems.
    with_disks: Range<usize>,
}

impl Machines {
    /// Member 0 submits the work, and keeps its power.
    pub fn up(setup: &Setup, size: usize, disk_mib: u64) -> Result<Self> {
        Self::with(setup, 1..size, disk_mib, "--dead-time=2s --slots=2")
    }

    pub fn with(
        setup: &Setup,
        with_disks: Range<usize>,
        disk_mib: u64,
        flags: &str,
    ) -> Result<Self> {
        let size = with_disks.end;
        let rack = Rack::new(&setup.programs, size, Some(Network::new(size)?), flags)?;
        let mut this = Self { rack, with_disks: with_disks.clone() };
        for id in with_disks {
            File::create(this.image(id))?.set_len(disk_mib << 20)?;
            shell::run(limited(60, "mkfs.ext4").args(["-q", "-m0"]).arg(this.image(id)))?;
            fs::create_dir(this.disk(id))?;
            this.mount(id)?;
        }
        (0..size).try_for_each(|id| this.rack.start(id))?;
        this.rack.await_view(this.rack.everyone())?;
        Ok(this)
    }

    pub fn disk(&self, id: usize) -> PathBuf {
        self.rack.state.path().join(id.to_string())
    }

    fn image(&self, id: usize) -> PathBuf {
        self.disk(id).with_extension("image")
    }

    fn mount(&self, id: usize) -> Result<()> {
        shell::run(limited(60, "mount").arg("-oloop").args([self.image(id), self.disk(id)]))
    }

    /// It says nothing more, and loses all that it had not synced. Its disk is mounted again.
    pub fn cut_power(&mut self, id: usize) -> Result<()> {
        self.cut_power_of(&[id])
    }

    pub fn cut_power_of(&mut self, ids: &[usize]) -> Result<()> {
        let daemons = ids.iter().map(|&id| Ok(self.rack.daemon(id)?.0.id()));
        let (mut pending, mut processes) = (daemons.collect::<Result<Vec<_>>>()?, Vec::new());
        while let Some(next) = pending.pop() {
            let pid = Pid::from_raw(next.cast_signed()).context("a pid is positive")?;
            let _ = kill_process(pid, Signal::STOP);
            processes.push(pid);
            pending.extend(children(next));
        }
        let network = self.rack.network.as_ref().context("the rack has a network")?;
        (0..self.rack.daemons.len())
            .filter(|to| !ids.contains(to))
            .try_for_each(|to| network.block(ids.iter().copied(), to))?;
        shell::run(
            limited(60, "python3")
                .args(["-c", SHUT_DOWN])
                .args(ids.iter().map(|&id| self.disk(id))),
        )?;
        processes.into_iter().for_each(|pid| _ = kill_process(pid, Signal::KILL));
        ids.iter().for_each(|&id| self.rack.daemons[id] = None);
        ids.iter().try_for_each(|&id| self.mount_again(id))
    }

    /// Of a member that is off.
    pub fn wipe(&self, id: usize) -> Result<()> {
        shell::run(limited(60, "find").arg(self.disk(id)).args(["-mindepth", "1", "-delete"]))
    }

    fn mount_again(&self, id: usize) -> Result<()> {
        // Each daemon has a copy of the mounts as they were at its start.
        for daemon in self.rack.daemons.iter().flatten() {
            let mut umount = limited(60, "nsenter");
            let _ = umount
                .args(["-m", "-t", &daemon.0.id().to_string(), "umount"])
                .arg(self.disk(id))
                .output();
        }
        eventually("its processes to end", || {
            Ok(shell::read(limited(60, "umount").arg(self.disk(id))).ok())
        })?;
        self.mount(id)
    }

    pub fn power_on(&mut self, id: usize) -> Result<()> {
        self.rack.network.as_ref().context("the rack has a network")?.heal()?;
        self.rack.start(id)?;
        self.rack.await_view(self.rack.everyone()).map(drop)
    }
}

impl Drop for Machines {
    fn drop(&mut self) {
        self.rack.daemons.fill_with(|| None);
        for id in self.with_disks.clone() {
            let _ = limited(60, "umount").arg("--lazy").arg(self.disk(id)).output();
        }
    }
}
