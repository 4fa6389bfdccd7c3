//! `cargo xtask bench`: figures for docs/, measured in namespaces that leave nothing behind.

mod attached;
mod bulk;
mod cipher;
mod contenders;
mod costs;
mod epoll;
mod failover;
mod files;
mod groups;
mod launch;
mod paced;
mod plot;
mod programs;
mod queue;
mod record;
mod report;
mod rounds;
mod scale;
mod spread;
mod torch;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueEnum;
use clap::builder::RangedU64ValueParser;
use mesh_rack::namespaces;

use crate::bindings::{self, Profile};
use crate::shell;
use report::Report;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Suite {
    /// Two members over TCP, beside the bare loop, Open MPI and MPICH
    Rounds,
    /// Long encrypted rounds, beside bare loops that have the same cipher
    Floors,
    /// The same across a veth pair
    Veth,
    /// Two members in shared memory, beside Open MPI there
    Shared,
    /// Two members on epoll, beside two on io_uring
    Epoll,
    /// More members than cores
    Growth,
    /// Frames and bytes in a round of up to 64, from the core alone
    Traffic,
    /// A large all-reduce beside a process that joins and leaves, and a large hand-over
    Groups,
    /// A mailbox, a large all-reduce, programs and an idle member
    Costs,
    /// A stream between two members, beside a bare socket
    Bulk,
    /// `mesh cp` and `--sync`, beside rsync over ssh
    Files,
    /// A call from Python, and a tensor's all-reduce beside Gloo's
    Attached,
    /// `torch.distributed` and Replicas, beside Gloo, DDP and torchft
    Torch,
    /// 10 kHz beside a bare loop, a late member, and the cost of the tails
    Paced,
    /// `heat` beside a plain MPI program
    Programs,
    /// A live program's step, with and without `--record`
    Recording,
    /// Starting, ending and restarting a job, beside mpirun and torchrun
    Launch,
    /// The work queue beside xargs and GNU parallel, and at scale
    Queue,
    /// The queue and detached jobs in a record of three, and the loss of its leader
    Record,
    /// From a member's failure to the survivors' next round
    Failover,
    /// 64 daemons
    Scale,
}

#[derive(clap::Args)]
pub(crate) struct Bench {
    /// What to run [default: all]
    suites: Vec<Suite>,
    /// Runs of each contender
    #[arg(long, default_value_t = 11, value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    turns: usize,
    /// Picks the daemons that `scale` kills
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Do a small part of the work with the debug build, which shows only that everything runs
    #[arg(long)]
    smoke: bool,
    /// Write the figures and the plot into docs/
    #[arg(long, conflicts_with = "smoke")]
    record: bool,
    /// We are in the namespaces, and the release build is here
    #[arg(long, hide = true, default_value = ".")]
    programs: PathBuf,
}

impl Bench {
    pub(crate) fn run(&self) -> Result<()> {
        if self.programs.is_relative() {
            let needs_wheel = |suite: &Suite| matches!(suite, Suite::Attached | Suite::Torch);
            if self.suites.is_empty() || self.suites.iter().any(needs_wheel) {
                bindings::install_wheel(if self.smoke { Profile::Dev } else { Profile::Release })?;
            }
            return enter(self.smoke, std::env::args().skip(2));
        }
        namespaces::prepare()?;
        for suite in if self.suites.is_empty() { Suite::value_variants() } else { &self.suites } {
            let (name, mut report) = (format!("{suite:?}").to_lowercase(), Report::default());
            println!("\n## {name}\n");
            let run = match suite {
                Suite::Rounds => rounds::loopback,
                Suite::Floors => rounds::floors,
                Suite::Veth => rounds::veth,
                Suite::Shared => rounds::shared,
                Suite::Groups => groups::run,
                Suite::Epoll => epoll::run,
                Suite::Growth => rounds::growth,
                Suite::Traffic => traffic,
                Suite::Costs => costs::run,
                Suite::Bulk => bulk::run,
                Suite::Files => files::run,
                Suite::Attached => attached::run,
                Suite::Torch => torch::run,
                Suite::Paced => paced::run,
                Suite::Programs => programs::run,
                Suite::Recording => programs::recording,
                Suite::Launch => launch::run,
                Suite::Queue => queue::run,
                Suite::Record => record::run,
                Suite::Failover => failover::run,
                Suite::Scale => scale::run,
            };
            run(self, &mut report)?;
            if self.record {
                report.record(&name)?;
            }
        }
        Ok(())
    }

    fn scaled(&self, amount: usize) -> usize {
        if self.smoke { amount.div_ceil(100).max(3) } else { amount }
    }
}

fn traffic(bench: &Bench, report: &mut Report) -> Result<()> {
    let table = shell::read(&mut shell::limited(300, bench.programs.join("../sim/traffic")))?;
    table.lines().for_each(|line| report.line(line));
    Ok(())
}

pub(crate) fn smoke() -> Result<()> {
    bindings::install_wheel(Profile::Dev)?;
    enter(true, ["--smoke", "--turns=1"].map(String::from))
}

/// Builds outside the namespaces, where cargo has a network, and starts again inside them.
fn enter(is_smoke: bool, arguments: impl IntoIterator<Item = String>) -> Result<()> {
    let programs = if is_smoke { crate::programs::debug()? } else { crate::programs::release()? };
    shell::run(shell::cargo().args([
        "build",
        "--profile=sim",
        "--package=mesh-sim",
        "--bin=traffic",
    ]))?;
    crate::python::install()?;
    crate::python::install_torch()?;
    let mut unshare = namespaces::unshare();
    unshare.arg(std::env::current_exe()?).arg("bench").args(arguments);
    unshare.arg("--programs").arg(programs);
    shell::run(&mut unshare).context("a benchmark failed; docs/performance.md lists what they need")
}
