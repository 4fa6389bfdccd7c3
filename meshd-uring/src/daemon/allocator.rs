//! This member's slots, GPUs, cores and SMs, and which client holds each. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use anyhow::{Result, ensure};
use meshd_client::control::protocol::Wait;
use meshd_client::control::{Backend, Demand, Gpu, Grant, Holder, Placement, Stock};

/// A client's number.
type Client = usize;

pub(super) struct Allocator {
    slots: u32,
    gpus: Vec<(Gpu, Holder)>,
    /// How many processes are bound to each.
    cores: BTreeMap<u32, u32>,
    /// One for each rank and task.
    node_ranks: BTreeSet<u32>,
    tasks: u32,
    /// Where programs run, with the SMs or cores that none has.
    unleased: Placement,
    total_sms: usize,
    grants: BTreeMap<Client, Vec<(Holder, Grant)>>,
    claims: BTreeMap<Client, Holder>,
    waits: BTreeMap<Client, Wait>,
    leases: BTreeMap<Client, Vec<u32>>,
    /// Of the clients that hold a job's grant.
    timeouts: BTreeMap<Client, Option<SystemTime>>,
    /// Of those whose jobs are nested: their ranks, and whether one has a loan.
    nested: BTreeMap<Client, (u32, bool)>,
}

impl Allocator {
    pub(super) fn new(slots: u32, gpus: Vec<Gpu>, cores: &[u32], for_programs: Placement) -> Self {
        Self {
            slots,
            gpus: gpus.into_iter().map(|gpu| (gpu, Holder::Nobody)).collect(),
            cores: cores.iter().map(|&core| (core, 0)).collect(),
            node_ranks: BTreeSet::new(),
            tasks: 0,
            total_sms: for_programs.sms.len(),
            unleased: for_programs,
            grants: BTreeMap::new(),
            claims: BTreeMap::new(),
            waits: BTreeMap::new(),
            leases: BTreeMap::new(),
            timeouts: BTreeMap::new(),
            nested: BTreeMap::new(),
        }
    }

    pub(super) fn slots(&self) -> u32 {
        self.slots
    }

    fn runs_programs(&self, gpu: &Gpu) -> bool {
        self.unleased.backend == Backend::Cuda && self.unleased.device == gpu.ordinal
    }

    pub(super) fn stock(&self) -> Stock {
        let with_programs = |(gpu, holder): &(Gpu, Holder)| {
            let has_program = self.runs_programs(gpu) && !self.leases.is_empty();
            (gpu.clone(), if has_program { Holder::Job } else { *holder })
        };
        Stock {
            slots: self.slots,
            ranks: u32::try_from(self.node_ranks.len()).expect("each is a u32") - self.tasks,
            tasks: self.tasks,
            gpus: self.gpus.iter().map(with_programs).collect(),
            cores: self.cores.len(),
            waits: self.waits.values().cloned().collect(),
            first_timeout: self.timeouts.values().min().copied().flatten(),
            nested_ranks: self.nested.values().map(|it| it.0).sum(),
            loans: self.nested.values().map(|it| u32::from(it.1)).sum(),
            ..Stock::default()
        }
    }

    /// Tasks give way to it from now on.
    pub(super) fn claim(&mut self, client: Client, holder: Holder) {
        self.claims.insert(client, holder);
    }

    pub(super) fn note_wait(&mut self, client: Client, wait: Wait) {
        self.waits.insert(client, wait);
    }

    /// For ranks or a task: all of it, or nothing.
    pub(super) fn reserve(&mut self, client: Client, demand: &Demand) -> Option<Grant> {
        let goes_first = |&claimant: &Holder| claimant == Holder::Job || !demand.has_claim;
        let gives_way = demand.holder == Holder::Task && self.claims.values().any(goes_first);
        let stock = self.stock();
        let has_slots = demand.processes.min(self.slots) <= stock.free_slots(Holder::Nobody);
        let has_gpus = demand.gpus <= stock.free_gpus(Holder::Nobody, demand.least_gpu);
        if gives_way || !has_gpus || !(has_slots || demand.oversubscribes) {
            return None;
        }
        let free = stock.gpus.into_iter().filter(|(_, holder)| *holder == Holder::Nobody);
        let mut gpus: Vec<_> =
            free.map(|(gpu, _)| gpu).filter(|gpu| demand.least_gpu.admits(gpu)).collect();
        // The large ones are left for those who need them.
        gpus.sort_by_key(|gpu| gpu.memory);
        gpus.truncate(demand.gpus as usize);
        self.set_holder(&gpus, demand.holder);

        let vacant = (0..).filter(|rank| !self.node_ranks.contains(rank));
        let node_ranks: Vec<_> = vacant.take(demand.processes as usize).collect();
        self.node_ranks.extend(&node_ranks);
        if demand.holder == Holder::Task {
            self.tasks += demand.processes;
        } else {
            self.timeouts.insert(client, demand.longest_run.map(|it| SystemTime::now() + it));
        }
        if demand.is_nested {
            self.nested.insert(client, (demand.processes, demand.has_loan));
        }
        let bound = if demand.binds { demand.processes } else { 0 };
        let cores = (0..bound).filter_map(|_| self.bind()).collect();
        let grant = Grant { node_ranks, cores, gpus };
        self.grants.entry(client).or_default().push((demand.holder, grant.clone()));
        Some(grant)
    }

    /// The core with the fewest processes, and of those one with no program.
    fn bind(&mut self) -> Option<u32> {
        let Placement { backend, sms, .. } = &self.unleased;
        let has_program = |core| *backend == Backend::Cpu && !sms.contains(core);
        let (&core, _) = self.cores.iter().min_by_key(|&(core, load)| (load, has_program(core)))?;
        *self.cores.get_mut(&core)? += 1;
        Some(core)
    }

    /// SMs or cores for a program. With no count, all that are free.
    pub(super) fn lease(&mut self, client: Client, count: Option<u32>) -> Result<Placement> {
        ensure!(
            self.gpus
                .iter()
                .all(|(gpu, holder)| !self.runs_programs(gpu) || *holder == Holder::Nobody),
            "a job or a task holds its GPU; see `mesh jobs`"
        );
        let (free, total) = (self.unleased.sms.len(), self.total_sms);
        let asked = count.map_or(String::new(), |count| format!("--sms asks for {count}, but "));
        let count = count.map_or(free, |count| count as usize).max(1);
        ensure!(count <= total, "{asked}it has {total} SMs or cores to run on; ask for no more");
        ensure!(
            count <= free,
            "{asked}other programs hold {} of its {total} SMs or cores, which leaves {free}; \
             see `mesh program list`",
            total - free
        );
        let sms: Vec<_> = self.unleased.sms.drain(..count).collect();
        self.leases.entry(client).or_default().extend(&sms);
        Ok(Placement { sms, ..self.unleased })
    }

    /// Takes back the client's grant that has this first node rank.
    pub(super) fn release(&mut self, client: Client, node_rank: u32) {
        let Some(grants) = self.grants.get_mut(&client) else { return };
        let is_named = |(_, grant): &(Holder, Grant)| grant.node_ranks.first() == Some(&node_rank);
        if let Some(at) = grants.iter().position(is_named) {
            let (holder, grant) = grants.swap_remove(at);
            self.take_back(holder, &grant);
        }
    }

    pub(super) fn release_all(&mut self, client: Client) {
        self.claims.remove(&client);
        self.timeouts.remove(&client);
        self.nested.remove(&client);
        self.waits.remove(&client);
        if let Some(sms) = self.leases.remove(&client) {
            self.unleased.sms.extend(sms);
            self.unleased.sms.sort_unstable();
        }
        for (holder, grant) in self.grants.remove(&client).unwrap_or_default() {
            self.take_back(holder, &grant);
        }
    }

    fn take_back(&mut self, holder: Holder, grant: &Grant) {
        self.set_holder(&grant.gpus, Holder::Nobody);
        for rank in &grant.node_ranks {
            self.node_ranks.remove(rank);
            self.tasks -= u32::from(holder == Holder::Task);
        }
        for &core in &grant.cores {
            self.cores.entry(core).and_modify(|load| *load -= 1);
        }
    }

    fn set_holder(&mut self, gpus: &[Gpu], to: Holder) {
        for (_, holder) in self.gpus.iter_mut().filter(|(gpu, _)| gpus.contains(gpu)) {
            *holder = to;
        }
    }
}

#[cfg(test)]
mod tests {
    use meshd_client::control::LeastGpu;

    use super::*;

    /// Its programs run on four SMs of GPU 1.
    fn allocator() -> Allocator {
        let gpu = |(ordinal, memory)| Gpu {
            id: format!("GPU-{ordinal}"),
            ordinal,
            memory,
            cc: 86,
            has_watchdog: false,
        };
        let sms = vec![0, 1, 2, 3];
        let placement = Placement {
            backend: Backend::Cuda,
            device: 1,
            sms,
            blocks_per_sm: 1,
            tuning: Default::default(),
        };
        Allocator::new(4, [(0, 80), (1, 24), (2, 24)].map(gpu).into(), &[4, 5], placement)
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
            longest_run: None,
            is_nested: false,
            has_loan: false,
        }
    }

    fn ordinals(grant: &Grant) -> Vec<u32> {
        grant.gpus.iter().map(|gpu| gpu.ordinal).collect()
    }

    fn task(has_claim: bool) -> Demand {
        Demand { holder: Holder::Task, has_claim, ..demand(1, 0, 0) }
    }

    #[test]
    fn nothing_is_lent_twice_and_all_comes_back() {
        let mut allocator = allocator();
        let first = allocator.reserve(0, &demand(1, 1, 0)).unwrap();
        let second = allocator.reserve(1, &demand(2, 1, 40)).unwrap();
        assert_eq!((ordinals(&first), ordinals(&second)), (vec![1], vec![0]));
        assert_eq!((&second.node_ranks[..], &second.cores[..]), (&[1, 2][..], &[5, 4][..]));
        for refused in [demand(2, 0, 0), demand(1, 2, 0), demand(1, 1, 40)] {
            assert!(allocator.reserve(2, &refused).is_none());
        }
        allocator.release_all(0);
        let third = allocator.reserve(2, &demand(2, 2, 0)).unwrap();
        assert_eq!((ordinals(&third), third.node_ranks), (vec![1, 2], vec![0, 3]));
    }

    #[test]
    fn oversubscribing_shares_no_gpu_with_a_job_or_a_program() {
        let mut allocator = allocator();
        allocator.lease(0, Some(1)).unwrap();
        let crowd = |gpus| Demand { oversubscribes: true, ..demand(9, gpus, 0) };
        assert_eq!(ordinals(&allocator.reserve(1, &crowd(2)).unwrap()), [2, 0]);
        assert!(allocator.reserve(2, &crowd(1)).is_none());
        allocator.release_all(0);
        assert_eq!(ordinals(&allocator.reserve(2, &crowd(1)).unwrap()), [1]);
        assert!(allocator.lease(0, None).is_err());
    }

    #[test]
    fn programs_share_out_the_sms() {
        let mut allocator = allocator();
        assert_eq!(allocator.lease(0, Some(3)).unwrap().sms, [0, 1, 2]);
        assert!(allocator.lease(1, Some(2)).is_err());
        assert_eq!(allocator.lease(1, None).unwrap().sms, [3]);
        allocator.release_all(0);
        assert_eq!(allocator.lease(2, None).unwrap().sms, [0, 1, 2]);
    }

    #[test]
    fn a_client_releases_its_own_grants_one_at_a_time() {
        let mut allocator = allocator();
        for client in [0, 0, 1] {
            allocator.reserve(client, &task(false)).unwrap();
        }
        for (node_rank, left) in [(2, 3), (1, 2), (1, 2), (0, 1)] {
            allocator.release(0, node_rank);
            assert_eq!(allocator.stock().tasks, left);
        }
    }

    #[test]
    fn all_tasks_give_way_to_a_job_and_only_those_with_no_claim_to_a_task() {
        let mut allocator = allocator();
        for (claimant, granted) in [(Holder::Job, [false, false]), (Holder::Task, [false, true])] {
            allocator.claim(9, claimant);
            assert_eq!([false, true].map(|it| allocator.reserve(0, &task(it)).is_some()), granted);
            assert!(allocator.reserve(1, &demand(1, 0, 0)).is_some());
            allocator.release_all(9);
        }
        assert!(allocator.reserve(0, &task(false)).is_some());
    }
}
