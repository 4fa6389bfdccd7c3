//! What a member has for programs, ranks and tasks, and what it lends them.

use std::ffi::OsString;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::protocol::Wait;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    /// What stands for it in `CUDA_VISIBLE_DEVICES`.
    pub id: String,
    /// As the daemon's CUDA numbers them.
    pub ordinal: u32,
    pub memory: u64,
    pub cc: u32,
    /// It drives a display, and so ends kernels that run long.
    pub has_watchdog: bool,
}

/// Who has a slot or a GPU. The later in this order, the longer the wait for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Holder {
    Nobody,
    /// It gives way to a waiting job once it ends.
    Task,
    /// Or a resident program.
    Job,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stock {
    pub member: usize,
    pub slots: u32,
    pub ranks: u32,
    pub tasks: u32,
    pub gpus: Vec<(Gpu, Holder)>,
    pub cores: usize,
    pub setup: Option<String>,
    pub fast: Option<String>,
    /// Our address on the link to each peer.
    pub sources: Vec<(usize, IpAddr)>,
    pub state_dir: OsString,
    /// The daemon's `CUDA_VISIBLE_DEVICES`.
    #[serde(default)]
    pub visible_devices: Option<String>,
    #[serde(default)]
    pub waits: Vec<Wait>,
    /// When the first timeout of the jobs here ends, by this member's clock, if each has one.
    #[serde(default)]
    pub first_timeout: Option<SystemTime>,
    /// Of `ranks`, those of jobs that a task or a rank has started.
    #[serde(default)]
    pub nested_ranks: u32,
    /// Of those, the ones that use the slot of their job's caller.
    #[serde(default)]
    pub loans: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Demand {
    pub holder: Holder,
    pub processes: u32,
    /// It does without free slots.
    pub oversubscribes: bool,
    pub gpus: u32,
    pub least_gpu: LeastGpu,
    pub binds: bool,
    /// It does not give way to the claims of tasks.
    pub has_claim: bool,
    /// A job's timeout ends it by then.
    #[serde(default)]
    pub longest_run: Option<Duration>,
    /// A task or a rank has started its job.
    #[serde(default)]
    pub is_nested: bool,
    /// One of the processes uses the slot of that task or rank.
    #[serde(default)]
    pub has_loan: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeastGpu {
    pub memory: u64,
    pub cc: u32,
}

impl LeastGpu {
    pub fn admits(self, gpu: &Gpu) -> bool {
        gpu.memory >= self.memory && gpu.cc >= self.cc
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Grant {
    /// One for each process.
    pub node_ranks: Vec<u32>,
    /// One for each process, if they are bound.
    pub cores: Vec<u32>,
    pub gpus: Vec<Gpu>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Backend {
    Cuda,
    Cpu,
}

/// Where one program runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Placement {
    pub backend: Backend,
    pub device: u32,
    pub sms: Vec<u32>,
    /// 0 for as many as fit. The CPU backend runs one thread on each core, whatever this is.
    pub blocks_per_sm: u32,
    #[serde(default)]
    pub tuning: Tuning,
}

/// What a program gets of its daemon's real-time settings.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Tuning {
    pub priority: Option<u8>,
    pub locks_memory: bool,
}

impl Stock {
    /// The slots that would be free if all holders up to `gone` were.
    pub fn free_slots(&self, gone: Holder) -> u32 {
        let held = |holder, count| if holder > gone { count } else { 0 };
        self.slots.saturating_sub(
            held(Holder::Task, self.tasks)
                + held(Holder::Job, self.ranks.saturating_sub(self.loans)),
        )
    }

    /// Likewise.
    pub fn free_gpus(&self, gone: Holder, least: LeastGpu) -> u32 {
        let free = self.gpus.iter().filter(|(gpu, holder)| *holder <= gone && least.admits(gpu));
        free.map(|_| 1).sum()
    }
}
