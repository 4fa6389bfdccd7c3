//! What a member's machine has in use, and each job's share of that.
//!
//! Processor time is a running total, so a sample takes no wait. Two samples give a rate.

mod nvml;
mod processes;

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use meshd_base::clock;
use meshd_client::control::Daemon;
use meshd_client::control::call::Call;
use meshd_client::impl_call;
use nix::sched::sched_getaffinity;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::exec;

/// For an answer. It is over NVML's own, and under the time after which `mesh top` gives a member up.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(3);
/// A message has to hold them. Those with the least memory are left out.
const MAX_SHARES: usize = 256;

#[derive(Serialize)]
pub(crate) struct GetUsage;
impl_call!(GetUsage as "Usage" => Usage);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Usage {
    /// When it was taken, by the member's monotonic clock.
    pub time_s: f64,
    pub drained: bool,
    pub processor: Processor,
    pub memory: Space,
    /// The one that has the state directory.
    pub disk: Space,
    pub gpus: Vec<Gpu>,
    /// Why some or all of them are missing.
    pub gpu_problem: Option<String>,
    pub shares: Vec<Share>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Processor {
    /// Those that the daemon was started on.
    pub cores: u32,
    /// Their time at work since the machine started.
    pub busy_s: f64,
    /// The whole machine's load average over a minute.
    pub load: f64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Space {
    pub used_bytes: u64,
    pub total_bytes: u64,
}

/// `None` where the driver has no such figure, as under MIG.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Gpu {
    /// As `nvidia-smi` numbers them.
    pub index: u32,
    /// The part of the time in which a kernel ran, from 0 to 1.
    pub load: Option<f64>,
    pub memory: Option<Space>,
}

/// Of an agent with all its descendants.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Share {
    /// A job's id, or `tasks` for all queued tasks.
    pub work: String,
    pub busy_s: f64,
    /// The sum of what each process has resident.
    pub memory_bytes: u64,
    pub gpu_memory_bytes: u64,
}

/// From a helper of its own. So no lasting process holds the GPUs open, or hangs with their driver.
pub(super) fn fetch(daemon: &Daemon) -> Result<Usage> {
    let status = daemon.status()?;
    Ok(GetUsage.call_within(TIMEOUT, &daemon.open(status.members[status.id].member())?)?)
}

pub(super) fn take(daemon: &Daemon) -> Result<Usage> {
    let stock = daemon.stock()?;
    let nvml::Sample { gpus, memory_by_pid, problem } =
        if stock.gpus.is_empty() { nvml::Sample::default() } else { nvml::sample(&daemon.dir) };
    let mut shares = processes::shares(daemon.status()?.pid, &memory_by_pid);
    shares.sort_by_key(|share| std::cmp::Reverse(share.memory_bytes));
    shares.truncate(MAX_SHARES);
    Ok(Usage {
        time_s: clock::now().0 as f64 / 1e9,
        drained: exec::drain_mark(&stock).exists(),
        processor: processor().context("cannot read /proc/stat and /proc/loadavg")?,
        memory: memory().context("cannot read /proc/meminfo")?,
        disk: disk(stock.state_dir.as_ref()).context("cannot reach the state directory")?,
        gpus,
        gpu_problem: problem,
        shares,
    })
}

fn seconds(ticks: u64) -> f64 {
    ticks as f64 / rustix::param::clock_ticks_per_second() as f64
}

fn processor() -> Option<Processor> {
    let allowed = sched_getaffinity(Pid::from_raw(0)).ok()?;
    let (cores, ticks) = busy_ticks(&fs::read_to_string("/proc/stat").ok()?, |core| {
        allowed.is_set(core) == Ok(true)
    });
    let load = fs::read_to_string("/proc/loadavg").ok()?.split(' ').next()?.parse().ok()?;
    Some(Processor { cores, busy_s: seconds(ticks), load })
}

/// How many of the cores in `/proc/stat` are ours, and their ticks at work.
fn busy_ticks(stat: &str, is_ours: impl Fn(usize) -> bool) -> (u32, u64) {
    /// User, nice, system, and the two kinds of interrupt.
    const BUSY: [usize; 5] = [0, 1, 2, 5, 6];
    let of_core = |line: &str| -> Option<u64> {
        let (core, ticks) = line.strip_prefix("cpu")?.split_once(' ')?;
        core.parse().ok().filter(|&core| is_ours(core))?;
        let busy = ticks.split(' ').enumerate().filter(|(column, _)| BUSY.contains(column));
        busy.map(|(_, ticks)| ticks.parse::<u64>().ok()).sum()
    };
    stat.lines().filter_map(of_core).fold((0, 0), |(cores, sum), ticks| (cores + 1, sum + ticks))
}

/// The page cache does not count as used, since the kernel gives it up.
fn memory() -> Option<Space> {
    let info = fs::read_to_string("/proc/meminfo").ok()?;
    let bytes = |name| {
        let value = info.lines().find_map(|line| line.strip_prefix(name))?;
        Some(value.strip_suffix("kB")?.trim().parse::<u64>().ok()? << 10)
    };
    let total_bytes = bytes("MemTotal:")?;
    Some(Space { used_bytes: total_bytes.saturating_sub(bytes("MemAvailable:")?), total_bytes })
}

/// As for `df`'s percentage, what only root may fill is left out. The directory may not be there yet.
fn disk(dir: &Path) -> Option<Space> {
    let disk = dir.ancestors().find_map(|dir| rustix::fs::statvfs(dir).ok())?;
    let used_bytes = disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize;
    Some(Space { used_bytes, total_bytes: used_bytes + disk.f_bavail * disk.f_frsize })
}

#[test]
fn only_our_cores_count_and_only_at_work() {
    let stat = "cpu  9 9 9 9 9 9 9 9 9 9\ncpu0 9 9 9 9 9 9 9 9 9 9\n\
        cpu1 1 2 4 900 900 8 16 900 900 900\ncpu12 32 0 0 900 0 0 0 0 0 0\nctxt 900\n";
    assert_eq!(busy_ticks(stat, |core| core > 0), (2, 63));
}
