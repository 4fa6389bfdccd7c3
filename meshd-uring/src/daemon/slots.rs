//! This member's slots, GPUs and cores, as they are lent to ranks and tasks.

use std::collections::{BTreeMap, BTreeSet};

use meshd_client::control::{Demand, Gpu, Grant, Holder, Stock};

pub(super) struct Slots {
    total: u32,
    gpus: Vec<(Gpu, Holder)>,
    /// How many processes are bound to each.
    cores: BTreeMap<u32, u32>,
    node_ranks: BTreeSet<u32>,
    tasks: u32,
}

/// What resident programs hold.
#[derive(Clone, Copy)]
pub(super) enum Resident<'a> {
    Nothing,
    Gpu(u32),
    /// All cores but these.
    CoresBut(&'a [u32]),
}

impl Slots {
    pub(super) fn new(total: u32, gpus: Vec<Gpu>, cores: &[u32]) -> Self {
        Self {
            total,
            gpus: gpus.into_iter().map(|gpu| (gpu, Holder::Nobody)).collect(),
            cores: cores.iter().map(|&core| (core, 0)).collect(),
            node_ranks: BTreeSet::new(),
            tasks: 0,
        }
    }

    pub(super) fn total(&self) -> u32 {
        self.total
    }

    pub(super) fn is_lent(&self, ordinal: u32) -> bool {
        self.gpus.iter().any(|(gpu, holder)| gpu.ordinal == ordinal && *holder != Holder::Nobody)
    }

    pub(super) fn stock(&self, resident: Resident<'_>) -> Stock {
        let with_programs = |(gpu, holder): &(Gpu, Holder)| match resident {
            Resident::Gpu(ordinal) if ordinal == gpu.ordinal => (gpu.clone(), Holder::Job),
            _ => (gpu.clone(), *holder),
        };
        Stock {
            slots: self.total,
            ranks: self.node_ranks.iter().map(|_| 1).sum::<u32>() - self.tasks,
            tasks: self.tasks,
            gpus: self.gpus.iter().map(with_programs).collect(),
            cores: self.cores.len(),
            ..Stock::default()
        }
    }

    /// All of it, or nothing.
    pub(super) fn lend(&mut self, demand: &Demand, resident: Resident<'_>) -> Option<Grant> {
        let stock = self.stock(resident);
        let has_slots = demand.processes.min(self.total) <= stock.free_slots(Holder::Nobody);
        let has_gpus = demand.gpus <= stock.free_gpus(Holder::Nobody, demand.least_gpu);
        if !(has_gpus && (has_slots || demand.oversubscribes)) {
            return None;
        }
        let free = stock.gpus.into_iter().filter(|(_, holder)| *holder == Holder::Nobody);
        let mut gpus: Vec<_> =
            free.map(|(gpu, _)| gpu).filter(|gpu| demand.least_gpu.admits(gpu)).collect();
        // The large ones are left for those who need them.
        gpus.sort_by_key(|gpu| gpu.memory);
        gpus.truncate(demand.gpus as usize);
        self.hand(&gpus, demand.holder);

        let vacant = (0..).filter(|rank| !self.node_ranks.contains(rank));
        let node_ranks: Vec<_> = vacant.take(demand.processes as usize).collect();
        self.node_ranks.extend(&node_ranks);
        if demand.holder == Holder::Task {
            self.tasks += demand.processes;
        }
        let bound = if demand.binds { demand.processes } else { 0 };
        let cores = (0..bound).filter_map(|_| self.bind(resident)).collect();
        Some(Grant { node_ranks, cores, gpus })
    }

    fn bind(&mut self, resident: Resident<'_>) -> Option<u32> {
        let has_program =
            |core| matches!(resident, Resident::CoresBut(free) if !free.contains(core));
        let (&core, _) = self.cores.iter().min_by_key(|&(core, load)| (load, has_program(core)))?;
        *self.cores.get_mut(&core)? += 1;
        Some(core)
    }

    pub(super) fn take_back(&mut self, holder: Holder, grant: &Grant) {
        self.hand(&grant.gpus, Holder::Nobody);
        for rank in &grant.node_ranks {
            self.node_ranks.remove(rank);
            self.tasks -= u32::from(holder == Holder::Task);
        }
        for &core in &grant.cores {
            self.cores.entry(core).and_modify(|load| *load -= 1);
        }
    }

    fn hand(&mut self, gpus: &[Gpu], to: Holder) {
        let chosen = self.gpus.iter_mut().filter(|(gpu, _)| gpus.contains(gpu));
        chosen.for_each(|(_, holder)| *holder = to);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use meshd_client::control::LeastGpu;

    fn slots() -> Slots {
        let gpu = |(ordinal, memory)| Gpu {
            id: format!("GPU-{ordinal}"),
            ordinal,
            memory,
            cc: 86,
            has_watchdog: false,
        };
        Slots::new(4, [(0, 80), (1, 24), (2, 24)].map(gpu).into(), &[4, 5])
    }

    fn demand(processes: u32, gpus: u32, memory: u64) -> Demand {
        let (holder, least_gpu) = (Holder::Job, LeastGpu { memory, cc: 0 });
        Demand {
            holder,
            processes,
            oversubscribes: false,
            gpus,
            least_gpu,
            binds: true,
            has_claim: false,
        }
    }

    fn ordinals(grant: &Grant) -> Vec<u32> {
        grant.gpus.iter().map(|gpu| gpu.ordinal).collect()
    }

    #[test]
    fn nothing_is_lent_twice_and_all_comes_back() {
        let mut slots = slots();
        let first = slots.lend(&demand(1, 1, 0), Resident::Nothing).unwrap();
        let second = slots.lend(&demand(2, 1, 40), Resident::Nothing).unwrap();
        assert_eq!((ordinals(&first), ordinals(&second)), (vec![1], vec![0]));
        assert_eq!((&second.node_ranks[..], &second.cores[..]), (&[1, 2][..], &[5, 4][..]));
        for refused in [demand(2, 0, 0), demand(1, 2, 0), demand(1, 1, 40)] {
            assert!(slots.lend(&refused, Resident::Nothing).is_none());
        }
        slots.take_back(Holder::Job, &first);
        let third = slots.lend(&demand(2, 2, 0), Resident::Nothing).unwrap();
        assert_eq!((ordinals(&third), third.node_ranks), (vec![1, 2], vec![0, 3]));
    }

    #[test]
    fn oversubscribing_shares_no_gpu_with_a_job_or_a_program() {
        let mut slots = slots();
        let crowd = |gpus| Demand { oversubscribes: true, ..demand(9, gpus, 0) };
        assert_eq!(ordinals(&slots.lend(&crowd(2), Resident::Gpu(1)).unwrap()), [2, 0]);
        assert!(slots.lend(&crowd(1), Resident::Gpu(1)).is_none());
        assert!(slots.is_lent(0) && !slots.is_lent(1));
    }
}
