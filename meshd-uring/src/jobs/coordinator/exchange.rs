//! Fences and fetches between nodes, for both PMI-1 and PMIx. No I/O.

use std::time::{Duration, Instant};

use mesh_core::MemberSet;
use mesh_core::job::Rank;

use crate::jobs::Namespace;
use crate::jobs::protocol::Asker;

struct Fence {
    /// Ascending. `None` is the whole job.
    ranks: Option<Vec<u32>>,
    /// Among those of the same ranks, if its nodes count them.
    number: Option<u64>,
    absent: MemberSet,
    askers: Vec<Asker>,
    data: Vec<u8>,
    deadline: Option<Instant>,
}

struct Fetch {
    asker: Asker,
    rank: Rank,
    deadline: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Exchange {
    /// The oldest first, since a node may be in the next fence of the same ranks already.
    fences: Vec<Fence>,
    fetches: Vec<Fetch>,
}

/// Who waited in vain, and for which ranks.
pub(super) struct Expired {
    pub askers: Vec<Asker>,
    pub absent: Vec<Rank>,
}

fn after(now: Instant, timeout: Option<Duration>) -> Option<Instant> {
    timeout.map(|timeout| now + timeout)
}

impl Exchange {
    /// Once all nodes have arrived, gives them and all their data.
    pub(super) fn arrive(
        &mut self,
        job: &Namespace,
        asker: Asker,
        (mut ranks, number, timeout): (Option<Vec<u32>>, Option<u64>, Option<Duration>),
        data: &[u8],
    ) -> Option<(Vec<Asker>, Vec<u8>)> {
        ranks.iter_mut().for_each(|ranks| ranks.sort_unstable());
        let member = job.nodes()[asker.node].member;
        let is_it = |fence: &Fence| {
            fence.ranks == ranks
                && fence.absent.contains(member)
                && fence.number.zip(number).is_none_or(|(its, own)| its == own)
        };
        let index = self.fences.iter().position(is_it).unwrap_or(self.fences.len());
        if index == self.fences.len() {
            let absent = job.members_of(participants(&ranks));
            self.fences.push(Fence {
                ranks,
                number,
                absent,
                askers: vec![],
                data: vec![],
                deadline: None,
            });
        }
        let fence = &mut self.fences[index];
        fence.absent.take(member);
        fence.askers.push(asker);
        fence.data.extend(data);
        fence.deadline = fence.deadline.or(after(Instant::now(), timeout));
        fence.absent.is_empty().then(|| self.fences.remove(index)).map(|it| (it.askers, it.data))
    }

    pub(super) fn fetch(&mut self, asker: Asker, rank: Rank, timeout: Option<Duration>) {
        self.fetches.push(Fetch { asker, rank, deadline: after(Instant::now(), timeout) });
    }

    /// Says whether the asker still waits.
    pub(super) fn fetched(&mut self, asker: Asker) -> bool {
        self.fetches.extract_if(.., |fetch| fetch.asker == asker).count() > 0
    }

    pub(super) fn due_at(&self) -> Option<Instant> {
        let fences = self.fences.iter().filter_map(|fence| fence.deadline);
        fences.chain(self.fetches.iter().filter_map(|fetch| fetch.deadline)).min()
    }

    pub(super) fn expire(&mut self, job: &Namespace, now: Instant) -> Vec<Expired> {
        let is_over = |deadline: Option<Instant>| deadline.is_some_and(|at| now >= at);
        let fences = self.fences.extract_if(.., |fence| is_over(fence.deadline)).map(|fence| {
            let is_absent = |rank: &Rank| {
                participants(&fence.ranks).any(|it| it.covers(*rank))
                    && job.node_of(*rank).is_some_and(|node| fence.absent.contains(node.member))
            };
            let absent = (0..job.size()).map(Rank).filter(is_absent).collect();
            Expired { askers: fence.askers, absent }
        });
        let fetches = self.fetches.extract_if(.., |fetch| is_over(fetch.deadline));
        fences
            .chain(fetches.map(|it| Expired { askers: vec![it.asker], absent: vec![it.rank] }))
            .collect()
    }
}

fn participants(ranks: &Option<Vec<u32>>) -> impl Iterator<Item = Rank> {
    ranks.iter().flatten().copied().map(Rank).chain(ranks.is_none().then_some(Rank::WILDCARD))
}
