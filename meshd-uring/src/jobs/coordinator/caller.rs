//! The rank or task that has started this job, and holds its own slot while it waits for the end.

use std::collections::BTreeMap;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::time::Duration;

use meshd_client::control::protocol::Wait;
use meshd_client::control::{Daemon, Stock};

use crate::process;

pub(crate) struct Caller {
    daemon: Daemon,
    member: usize,
    /// Tells it from every other rank and task.
    name: String,
    /// What cannot end before this job has: the task, or the rank's whole job.
    wait: Wait,
    loan: Option<UnixDatagram>,
    announcement: Option<UnixStream>,
    /// The job is all of a task, which its queue runs again if a member is lost.
    pub is_requeued: bool,
}

impl Caller {
    pub(crate) fn from_environment() -> Option<Self> {
        let variable = |name| std::env::var(name).ok();
        let daemon = Daemon { dir: meshd_base::run_dir::from_environment()? };
        let member = variable("MESH_MEMBER")?.parse().ok()?;
        let names = ["MESH_BATCH", "MESH_TASK", "MESH_JOB", "MESH_RESTART", "MESH_RANK"];
        let name = format!("slot of {:?}", names.map(variable));
        // Each inherits the other's variables if it was started by it. Only a rank has the descriptor.
        let wait = match variable("MESH_JOB").filter(|_| variable("PMI_FD").is_some()) {
            Some(work) => Wait { work, slots: variable("MESH_SIZE")?.parse().ok()? },
            None => {
                let digest = ring::digest::digest(&ring::digest::SHA256, name.as_bytes());
                Wait { work: hex::encode(&digest.as_ref()[..8]), slots: 1 }
            }
        };
        Some(Self {
            daemon,
            member,
            name,
            wait,
            loan: None,
            announcement: None,
            is_requeued: false,
        })
    }

    /// The member of its slot, unless another of its jobs has that.
    pub(super) fn lend(&mut self) -> Option<usize> {
        if self.loan.is_none() {
            self.loan =
                process::take_name(&self.daemon.dir, &self.name, Duration::ZERO).ok().flatten();
        }
        self.loan.as_ref().map(|_| self.member)
    }

    /// Tells other nested jobs that this one waits. Says whether all slots in use are held for such.
    pub(super) fn is_in_deadlock<'a>(
        &mut self,
        stocks: impl Iterator<Item = &'a Stock> + Clone,
    ) -> bool {
        if self.announcement.is_none() {
            self.announcement = self.daemon.hold(&self.wait).ok().map(|((), socket)| socket);
        }
        let waits = stocks.clone().flat_map(|stock| &stock.waits).chain([&self.wait]);
        let stuck: BTreeMap<_, _> = waits.map(|wait| (&wait.work, wait.slots)).collect();
        stocks.map(|stock| stock.ranks + stock.tasks).sum::<u32>() <= stuck.values().sum()
    }

    pub(super) fn stop_waiting(&mut self) {
        self.announcement = None;
    }
}
