//! This member's SMs or cores, each lent to one program at a time.

use anyhow::{Result, ensure};
use meshd_client::control::{Backend, Placement};

use super::slots::Resident;

pub(super) struct Leases {
    free: Placement,
    total: usize,
}

impl Leases {
    pub(super) fn new(all: Placement) -> Self {
        Self { total: all.sms.len(), free: all }
    }

    /// The GPU that programs run on.
    pub(super) fn gpu(&self) -> Option<u32> {
        (self.free.backend == Backend::Cuda).then_some(self.free.device)
    }

    pub(super) fn resident(&self) -> Resident<'_> {
        match self.gpu() {
            None => Resident::CoresBut(&self.free.sms),
            Some(ordinal) if self.free.sms.len() < self.total => Resident::Gpu(ordinal),
            Some(_) => Resident::Nothing,
        }
    }

    /// With no count, all that are free.
    pub(super) fn take(&mut self, count: Option<u32>) -> Result<Placement> {
        let (free, total) = (self.free.sms.len(), self.total);
        let asked = count.map_or(String::new(), |count| format!("--sms asks for {count}, but "));
        let count = count.map_or(free, |count| count as usize).max(1);
        ensure!(count <= total, "{asked}it has {total} SMs or cores to run on; ask for no more");
        ensure!(
            count <= free,
            "{asked}other programs hold {} of its {total} SMs or cores, which leaves {free}; \
             see `mesh program list`",
            total - free
        );
        let sms = self.free.sms.drain(..count).collect();
        Ok(Placement { sms, ..self.free })
    }

    pub(super) fn give_back(&mut self, sms: Vec<u32>) {
        self.free.sms.extend(sms);
        self.free.sms.sort_unstable();
    }
}
