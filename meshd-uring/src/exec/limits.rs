//! The caller's `umask` and `ulimit`s, which its ranks and tasks get.

use mesh_core::job::Attribute;
use nix::sys::resource::Resource::{self, *};
use nix::sys::resource::{getrlimit, setrlimit};
use rustix::fs::Mode;
use rustix::process::umask;
use serde::{Deserialize, Serialize};

/// Those that Linux enforces. They have the same numbers on x86-64 and aarch64.
const RESOURCES: [Resource; 13] = [
    RLIMIT_AS,
    RLIMIT_CORE,
    RLIMIT_CPU,
    RLIMIT_DATA,
    RLIMIT_FSIZE,
    RLIMIT_MEMLOCK,
    RLIMIT_MSGQUEUE,
    RLIMIT_NICE,
    RLIMIT_NOFILE,
    RLIMIT_NPROC,
    RLIMIT_RTPRIO,
    RLIMIT_SIGPENDING,
    RLIMIT_STACK,
];

/// A daemon is given these for its work, as for RDMA, and a login's usual values would undo that.
const NEVER_LOWERED: [Resource; 3] = [RLIMIT_MEMLOCK, RLIMIT_NICE, RLIMIT_RTPRIO];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Limits {
    umask: Option<u32>,
    soft: Vec<(u8, u64)>,
}

/// What a process has: a soft and a hard limit on each resource.
pub(super) struct Allowance(Vec<(Resource, u64, u64)>);

/// This process's. No other thread may be making files.
pub(crate) fn attributes() -> impl Iterator<Item = Attribute<'static>> {
    let mask = umask(Mode::RWXG | Mode::RWXO);
    umask(mask);
    let limits = Allowance::of_this_process().0.into_iter();
    limits
        .map(|(it, soft, _)| Attribute::Limit(it as u8, soft))
        .chain([Attribute::Umask(mask.bits())])
}

impl Limits {
    pub(super) fn note(&mut self, attribute: Attribute<'_>) {
        match attribute {
            Attribute::Umask(mask) => self.umask = Some(mask),
            Attribute::Limit(resource, soft) => self.soft.push((resource, soft)),
            _ => {}
        }
    }

    /// For a new child, which has inherited `allowance` but for its open files. It only makes
    /// system calls.
    pub(super) fn apply(&self, allowance: &Allowance) -> nix::Result<()> {
        if let Some(mask) = self.umask {
            umask(Mode::from_bits_truncate(mask));
        }
        for &(resource, own, hard) in &allowance.0 {
            let wanted = self.soft.iter().find(|(number, _)| *number == resource as u8);
            let least = if NEVER_LOWERED.contains(&resource) { own } else { 0 };
            let soft = wanted.map_or(own, |(_, soft)| hard.min(least.max(*soft)));
            if soft != own || resource == RLIMIT_NOFILE {
                setrlimit(resource, soft, hard)?;
            }
        }
        Ok(())
    }
}

impl Allowance {
    pub(super) fn of_this_process() -> Self {
        let limits = |it| getrlimit(it).ok().map(|(soft, hard)| (it, soft, hard));
        Self(RESOURCES.into_iter().filter_map(limits).collect())
    }
}
