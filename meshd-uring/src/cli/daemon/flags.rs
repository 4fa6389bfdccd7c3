//! The daemon's flags.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum, value_parser};
use mesh_core::Quorum;
use meshd_node::node::check_dead_time;
use meshd_node::{Io, Poll, Transport};

use crate::programs::backend::Backend;

/// One member of a mesh fleet. It stays in the foreground
#[derive(Parser)]
#[command(name = "meshd-uring", version)]
pub(in crate::cli) struct Flags {
    /// A TOML file whose keys are these flags. A flag overrides its key
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The roster, such as gpu[01-04],login:7702 [default: a fleet of one]
    #[arg(long, value_name = "LIST")]
    pub members: Option<String>,
    /// The roster, from a file with a host on each line
    #[arg(long, value_name = "FILE", conflicts_with = "members")]
    pub hostfile: Option<PathBuf>,
    /// This member's position in the roster, from 0 [default: where this machine is]
    #[arg(long, value_name = "K")]
    pub id: Option<usize>,
    /// The fleet's key, from `mesh keygen` [default: key in --state-dir, or in ~/.local/state/mesh]
    #[arg(long, value_name = "FILE")]
    pub key: Option<PathBuf>,
    /// Holds the control socket and the status block [default: MESH_DIR, or /dev/shm/mesh-UID]
    #[arg(long)]
    pub dir: Option<PathBuf>,
    /// Holds what must outlive a reboot [default: ~/.local/state/mesh/HOSTNAME]
    #[arg(long)]
    pub state_dir: Option<PathBuf>,
    /// How long a member may be silent before it leaves the view
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = dead_time)]
    pub dead_time: Duration,
    /// Which sets of members may form a view
    #[arg(long, default_value = "majority")]
    pub quorum: QuorumChoice,
    /// How to wait
    #[arg(long, default_value = "adaptive")]
    pub poll: PollChoice,
    /// How to do input and output
    #[arg(long, default_value = "auto")]
    pub io: IoChoice,
    /// How rounds may travel
    #[arg(long, default_value = "auto")]
    pub transport: TransportChoice,
    /// Send the parts of rounds unprotected, to members with this flag too
    #[arg(long)]
    pub plain_rounds: bool,
    /// What programs run on
    #[arg(long, default_value = "auto")]
    pub backend: BackendChoice,
    /// The GPU, as CUDA numbers them
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub device: u32,
    /// The SMs or cores that programs run on, such as 0-7,12 [default: all]
    #[arg(long, value_name = "LIST")]
    pub sms: Option<SmList>,
    /// Blocks of a program on each SM [default: as many as fit]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=32))]
    pub blocks_per_sm: Option<u32>,
    /// The GPUs for jobs and tasks, such as 0-3, or none [default: all]
    #[arg(long, value_name = "LIST", value_parser = gpu_list)]
    pub gpus: Option<SmList>,
    /// How many ranks and tasks this member takes [default: its slots in the roster, GPUs, or cores]
    #[arg(long, value_name = "N")]
    pub slots: Option<u32>,
    /// Serve Prometheus's metrics there, such as 0.0.0.0:9701
    #[arg(long, value_name = "ADDRESS:PORT", value_parser = socket_address)]
    pub metrics: Option<String>,
    /// Pin the daemon's loop to this core
    #[arg(long, value_name = "N")]
    pub cpu: Option<u32>,
    /// Run the loop under SCHED_FIFO at this priority
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=99))]
    pub rt_priority: Option<u8>,
    /// Keep the daemon's memory out of swap
    #[arg(long)]
    pub mlock: bool,
    /// End with the parent, which has this process id, as a member of `mesh --local`.
    #[arg(long, hide = true)]
    pub private: Option<i32>,
}

fn gpu_list(text: &str) -> Result<SmList> {
    if text == "none" { Ok(SmList(BTreeSet::new())) } else { text.parse() }
}

pub(in crate::cli) fn dead_time(text: &str) -> Result<Duration> {
    let time = humantime::parse_duration(text).ok().context("write it like 250ms or 1s")?;
    check_dead_time(time).map(|()| time)
}

pub(in crate::cli) fn socket_address(text: &str) -> Result<String> {
    let is_whole = |(host, port): (&str, &str)| !host.is_empty() && port.parse::<u16>().is_ok();
    ensure!(text.rsplit_once(':').is_some_and(is_whole), "write it like 0.0.0.0:9701");
    Ok(text.into())
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub(in crate::cli) enum QuorumChoice {
    /// Over half the voters, or half with the lowest id
    #[default]
    Majority,
    /// Any: both sides of a split go on
    Any,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub(in crate::cli) enum PollChoice {
    /// Spin while rounds follow each other closely, and sleep otherwise
    #[default]
    Adaptive,
    /// Never sleep
    Spin,
    /// Always sleep in the kernel
    Sleep,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub(in crate::cli) enum IoChoice {
    /// io_uring, or epoll where that is refused
    #[default]
    Auto,
    #[value(alias = "io_uring")]
    IoUring,
    Epoll,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub(in crate::cli) enum TransportChoice {
    /// Through shared memory between members on one host, and otherwise over TCP
    #[default]
    Auto,
    /// Always over TCP
    Tcp,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub(in crate::cli) enum BackendChoice {
    /// CUDA if there is a usable GPU, and otherwise the CPU
    #[default]
    Auto,
    Cuda,
    Cpu,
}

impl From<QuorumChoice> for Quorum {
    fn from(choice: QuorumChoice) -> Self {
        match choice {
            QuorumChoice::Majority => Self::Majority,
            QuorumChoice::Any => Self::Any,
        }
    }
}

impl From<PollChoice> for Poll {
    fn from(choice: PollChoice) -> Self {
        match choice {
            PollChoice::Adaptive => Self::Adaptive,
            PollChoice::Spin => Self::Spin,
            PollChoice::Sleep => Self::Sleep,
        }
    }
}

impl From<IoChoice> for Io {
    fn from(choice: IoChoice) -> Self {
        match choice {
            IoChoice::Auto => Self::Auto,
            IoChoice::IoUring => Self::Uring,
            IoChoice::Epoll => Self::Epoll,
        }
    }
}

impl From<TransportChoice> for Transport {
    fn from(choice: TransportChoice) -> Self {
        match choice {
            TransportChoice::Auto => Self::Auto,
            TransportChoice::Tcp => Self::Tcp,
        }
    }
}

impl From<BackendChoice> for Option<Backend> {
    fn from(choice: BackendChoice) -> Self {
        match choice {
            BackendChoice::Auto => None,
            BackendChoice::Cuda => Some(Backend::Cuda),
            BackendChoice::Cpu => Some(Backend::Cpu),
        }
    }
}

/// Written as the kernel writes lists of cores: `0-7,12`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::cli) struct SmList(pub BTreeSet<u32>);

impl FromStr for SmList {
    type Err = anyhow::Error;

    fn from_str(list: &str) -> Result<Self> {
        const REMEDY: &str = "write it like 0-7,12";
        let mut sms = BTreeSet::new();
        for run in list.split(',') {
            let (first, last) = run.split_once('-').unwrap_or((run, run));
            let [first, last] = [first, last].map(|end| end.trim().parse::<u16>().ok());
            let (first, last) = first.zip(last).context(REMEDY)?;
            ensure!(first <= last, REMEDY);
            sms.extend((first..=last).map(u32::from));
        }
        Ok(Self(sms))
    }
}

impl fmt::Display for SmList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&meshd_base::user_text::ranges(&Vec::from_iter(self.0.iter().copied())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_sms_is_a_set() {
        assert_eq!("12, 0-2,1 - 3".parse::<SmList>().unwrap().to_string(), "0-3,12");
        for wrong in ["", "3-1", "1,", "-1", "0-4000000000", "all"] {
            assert!(wrong.parse::<SmList>().is_err(), "{wrong}");
        }
    }
}
