//! Resident programs: the host's side of the loop in `kernels/`, on the CPU and on CUDA.

mod control;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod ending;
mod events;
pub(crate) mod field;
mod job;
mod package;
mod plan;
mod planner;
mod program;
#[rustfmt::skip]
mod records;
mod replayer;
mod residence;
pub(crate) mod saved;
mod settings;
mod share;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use meshd_client::mailbox::Client;
use meshd_client::port::Spec;
use serde::{Deserialize, Serialize};

use super::arrays::Array;
use super::table::{Table, TableRef};

pub(crate) use control::{Copies, Pulse, Remains, Wanted};
pub(crate) use cpu::fault::trace_crashes;
#[cfg(feature = "cuda")]
pub use cuda::check::{gpu_check, gpu_check_main};
pub(crate) use cuda::check_free;
pub(crate) use ending::{Diverged, describe_states};
pub(crate) use events::EventRing;
pub(crate) use meshd_client::control::{Backend, Placement};
pub(crate) use package::{GpuArch, Level, MAX_PACKAGE, Package, Target};
pub(crate) use plan::{Plan, Room};
pub(crate) use program::Program;
pub(crate) use records::{MAX_DIMENSIONS, MAX_PORTS};
pub(crate) use replayer::{Finding, Recorded, ReplayPage, Replayer, read_event};
use residence::Edition;
pub(crate) use residence::{End, News, Residence};
pub(crate) use settings::Settings;

/// What a member can run programs on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Device {
    pub backend: Backend,
    pub name: String,
    /// Compute capability, major * 10 + minor. 0 on the CPU.
    pub cc: u32,
    /// On CUDA the indices from 0, and on the CPU the cores that this process may run on.
    pub sms: Vec<u32>,
}

/// All that a program reads: the `--input` with no name, and those with one.
#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a> {
    pub table: TableRef<'a>,
    pub arrays: &'a [Array],
    pub bytes: &'a [u8],
}

impl<'a> From<TableRef<'a>> for Inputs<'a> {
    fn from(table: TableRef<'a>) -> Self {
        Self { table, arrays: &[], bytes: &[] }
    }
}

impl<'a> Inputs<'a> {
    fn bytes_of(&self, array: &Array) -> &'a [u8] {
        &self.bytes[array.offset..][..array.layout.bytes()]
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Outcome {
    pub output: Table,
    pub steps: u64,
    /// Of the state, if the members have yet to compare it.
    pub digest: Option<u64>,
    /// In place of `output`.
    pub field: Option<field::FieldOutput>,
}

/// The GPU is of no more use to this process, which has to end.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub(crate) struct Spoiled {
    cause: String,
    /// A fault does not say whose it is, unless only one program was running.
    pub is_our_doing: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("the daemon stopped under {program}: see its log, and start it again")]
struct DaemonStopped {
    program: String,
}

/// Why CUDA lists no GPU.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub(crate) enum NoGpus {
    /// There is no driver, or the user has hidden them.
    #[error("{0}")]
    Absent(String),
    /// The driver's services are still starting.
    #[error("{0}")]
    NotYet(String),
    #[error("{0}")]
    Broken(String),
}

/// Describes a device, or says why programs cannot run on it.
///
/// On CUDA this loads the driver, which can block and stays in memory: call it in a helper process.
pub(crate) fn probe(backend: Backend, ordinal: u32) -> Result<Device> {
    match backend {
        Backend::Cuda => cuda::probe(ordinal),
        Backend::Cpu => cpu::probe(),
    }
}

/// This too belongs in a helper process.
pub(crate) fn gpus() -> Result<Vec<meshd_client::control::Gpu>, NoGpus> {
    cuda::list()
}

/// What the driver must find in the environment, whatever was inherited. With blocking launches the
/// first would never return, and kernels that share one of its queues wait for each other.
const CUDA_SETTINGS: [(&str, &str); 2] =
    [("CUDA_LAUNCH_BLOCKING", "0"), ("CUDA_DEVICE_MAX_CONNECTIONS", "32")];

/// For a process that will run programs, before it starts CUDA or any thread.
pub(crate) fn prepare_for_cuda() -> Result<()> {
    crate::process::set_variables(&CUDA_SETTINGS)
}

pub(crate) fn is_built_in(name: &str) -> bool {
    program::BUILT_IN.iter().any(|program| program.name == name)
}

/// Checks a program's settings and input. Every member and backend gets the same answer.
pub(crate) fn plan<'a>(
    package: &Package,
    inputs: impl Into<Inputs<'a>>,
    ports: &[Spec],
    settings: &Settings,
) -> Result<Plan> {
    Plan::new(Program::load(package)?, inputs, ports, settings)
}

/// The plan of kernels/stopwatch.cu, which reads nothing of its input.
pub(crate) fn plan_stopwatch(input: &Table, settings: &[(String, String)]) -> Result<Arc<Plan>> {
    Plan::new(&program::STOPWATCH, input.borrowed(), &[], &settings.to_vec().into()).map(Arc::new)
}

/// Takes part in a group, with one edition, until the program ends or the daemon does.
///
/// `attach` is called once, after the slow set-up. `progress` gets the steps applied so far, on
/// this thread, about every 50 ms.
pub(crate) fn run(
    placement: &Placement,
    plan: &Arc<Plan>,
    input: &Table,
    attach: impl FnOnce() -> Result<Client>,
    mut progress: impl FnMut(u64),
) -> Result<Outcome> {
    let residence = Residence::new(placement.clone(), input.borrowed(), &[], Duration::ZERO)?;
    residence.offer(1, plan.clone())?;
    let tell = |news| {
        if let News::Pulse(pulse) = news {
            progress(pulse.steps);
        }
    };
    match residence.run(&attach()?, true, tell)? {
        End::Finished(outcome) => Ok(outcome),
        _ => bail!("another program has taken {}'s group: run it again", plan.program.name),
    }
}

#[cfg(not(feature = "cuda"))]
#[path = "cuda/absent.rs"]
mod cuda;

#[cfg(test)]
mod tests;
