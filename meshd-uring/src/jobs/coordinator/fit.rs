//! Where a job fits among the members' offers, now or later. No I/O.

use bytesize::ByteSize;
use mesh_core::limits::MAX_RANKS;
use meshd_client::control::{Demand, Holder, LeastGpu};

use super::Requirements;
use crate::jobs::protocol::Offer;

pub(in crate::jobs) struct Candidate<'a> {
    /// For messages.
    pub label: &'a str,
    pub offer: &'a Offer,
    /// What the job's own host list gives it.
    pub slots: Option<u32>,
}

/// Each holds the ranks of every candidate.
#[derive(Debug, PartialEq, Eq)]
pub(in crate::jobs) enum Fit {
    Now(Vec<u32>),
    Later { shares: Vec<u32>, after: Holder, why: String },
    Never(String),
}

impl Candidate<'_> {
    pub(super) fn slots(&self) -> u32 {
        self.slots.unwrap_or(self.offer.stock.slots)
    }
}

impl Requirements {
    fn least_gpu(&self) -> LeastGpu {
        LeastGpu { memory: self.gpu_memory, cc: 0 }
    }

    fn has_loan_on(&self, offer: &Offer) -> bool {
        self.loan == Some(offer.stock.member)
    }

    /// The ranks that a member's GPUs allow, once all holders up to `gone` are.
    fn gpu_room(&self, offer: &Offer, gone: Holder) -> u32 {
        let free = offer.stock.free_gpus(gone, self.least_gpu());
        match self.gpus {
            Some(0) => u32::MAX,
            None if free as usize == offer.stock.gpus.len() => u32::MAX,
            each if self.oversubscribes && free >= each.unwrap_or(1) => u32::MAX,
            each => free / each.unwrap_or(1),
        }
    }

    /// `None` where not even an oversubscribed rank can go.
    pub(in crate::jobs) fn room(&self, candidate: &Candidate<'_>, gone: Holder) -> Option<u32> {
        let (stock, slots) = (&candidate.offer.stock, candidate.slots());
        let gpu_room = self.gpu_room(candidate.offer, gone);
        if candidate.offer.is_drained || stock.slots.min(slots) == 0 || gpu_room == 0 {
            return None;
        }
        let lent = u32::from(self.has_loan_on(candidate.offer));
        let free = stock.free_slots(gone).saturating_add(lent).min(stock.slots);
        let room = if free == stock.slots { slots } else { slots.min(free) }.min(gpu_room);
        let Some(each) = self.per_node else {
            let gpus = stock.free_gpus(gone, self.least_gpu());
            return Some(
                room.min(self.gpus.and_then(|each| gpus.checked_div(each)).unwrap_or(room)),
            );
        };
        let needed = each.min(self.sizes.as_ref().map_or(each, |sizes| sizes.iter().sum()));
        (self.oversubscribes || needed <= room).then_some(each)
    }

    fn rooms(&self, candidates: &[Candidate<'_>], gone: Holder) -> Vec<u32> {
        candidates.iter().filter_map(|it| self.room(it, gone)).collect()
    }

    fn shares(&self, candidates: &[Candidate<'_>], ranks: u32, gone: Holder) -> Option<Vec<u32>> {
        let rooms: Vec<_> = candidates.iter().map(|it| self.room(it, gone)).collect();
        let mut open: Vec<_> = rooms.iter().flatten().copied().collect();
        let overflows = self.oversubscribes && self.per_node.is_none() && !open.is_empty();
        if total(&open) < ranks && !overflows {
            return None;
        }
        self.map_by.share(ranks, &mut open);
        let mut open = open.into_iter();
        Some(rooms.iter().map(|room| room.and_then(|_| open.next()).unwrap_or(0)).collect())
    }

    /// With `may_shrink`, a job of one program takes fewer ranks if the members have no more room.
    pub(in crate::jobs) fn fit(&self, candidates: &[Candidate<'_>], may_shrink: bool) -> Fit {
        let rooms = self.rooms(candidates, Holder::Job);
        let least = self.min_nodes.unwrap_or(1);
        if rooms.is_empty() {
            return Fit::Never(format!(
                "no member can take a rank: {}",
                self.obstacles(candidates)
            ));
        } else if rooms.len() < least {
            return Fit::Never(format!(
                "--min-nodes is {least}, and {} can take ranks; see `mesh status`",
                rooms.len()
            ));
        }
        let most = total(&rooms);
        let usual = if self.is_nested {
            total(&self.rooms(candidates, Holder::Nobody)).max(1)
        } else {
            most
        };
        let mut ranks = self.sizes.as_ref().map_or(usual, |sizes| sizes.iter().sum());
        let is_single = self.sizes.as_ref().is_none_or(|sizes| sizes.len() == 1);
        if may_shrink && is_single && self.shares(candidates, ranks, Holder::Job).is_none() {
            ranks = most;
        }
        if ranks as usize > MAX_RANKS {
            return Fit::Never(format!(
                "its members have {ranks} slots, and a job at most {MAX_RANKS} ranks (MAX_RANKS); give -n"
            ));
        }
        let horizons = [Holder::Nobody, Holder::Task, Holder::Job].into_iter();
        match horizons.filter_map(|gone| Some((gone, self.shares(candidates, ranks, gone)?))).next()
        {
            Some((Holder::Nobody, shares)) => Fit::Now(shares),
            Some((after, shares)) => {
                Fit::Later { shares, after, why: self.shortage(candidates, ranks, after) }
            }
            None => Fit::Never(self.excess(candidates, ranks, most)),
        }
    }

    pub(super) fn demand(&self, offer: &Offer, processes: u32) -> Demand {
        let gone = if self.oversubscribes { Holder::Nobody } else { Holder::Job };
        let most = offer.stock.free_gpus(gone, self.least_gpu());
        Demand {
            holder: Holder::Job,
            processes,
            oversubscribes: self.oversubscribes || self.has_loan_on(offer),
            gpus: processes.saturating_mul(self.gpus.unwrap_or(1)).min(most),
            least_gpu: self.least_gpu(),
            binds: self.binds,
            has_claim: false,
            longest_run: None,
            is_nested: self.is_nested,
            has_loan: self.has_loan_on(offer),
        }
    }

    fn shortage(&self, candidates: &[Candidate<'_>], ranks: u32, after: Holder) -> String {
        let rooms = self.rooms(candidates, Holder::Nobody);
        let lacks_gpus = candidates.iter().any(|it| {
            self.gpu_room(it.offer, Holder::Nobody) < self.gpu_room(it.offer, Holder::Job)
        });
        format!(
            "waiting for {}: there is room for {} of its {ranks} ranks until {}",
            if lacks_gpus { "GPUs" } else { "slots" },
            total(&rooms),
            if after == Holder::Task {
                "queued tasks end"
            } else {
                "other jobs or programs end; see `mesh jobs`"
            }
        )
    }

    fn excess(&self, candidates: &[Candidate<'_>], ranks: u32, most: u32) -> String {
        let (what, remedy) = match (self.per_node, self.gpus) {
            (Some(_), _) => ("--per-node", "raise that"),
            (_, Some(1..)) => ("the members' slots and GPUs", "give --oversubscribe"),
            _ => ("the members' slots", "give --oversubscribe"),
        };
        let obstacles = Some(self.obstacles(candidates)).filter(|text| !text.is_empty());
        let obstacles = obstacles.map(|text| format!(" ({text})")).unwrap_or_default();
        format!(
            "{ranks} ranks are more than the {most} that fit {what}{obstacles}; ask for fewer, or {remedy}"
        )
    }

    /// Why some members can take no rank at all.
    fn obstacles(&self, candidates: &[Candidate<'_>]) -> String {
        let why = |it: &Candidate<'_>| {
            let (label, gpus) = (it.label, &it.offer.stock.gpus);
            let largest = ByteSize(gpus.iter().map(|(gpu, _)| gpu.memory).max().unwrap_or(0));
            match self.gpu_room(it.offer, Holder::Job) {
                _ if it.offer.is_drained => {
                    format!("{label} is drained, until `mesh drain --undo`")
                }
                0 if gpus.is_empty() => format!("{label} has no GPU for --gpus or --gpu-mem"),
                0 => format!(
                    "{label} has {} GPUs of up to {largest}, too little for --gpus or --gpu-mem",
                    gpus.len()
                ),
                room if self.per_node.is_some() && it.offer.stock.slots.min(it.slots()) > 0 => {
                    format!(
                        "{label} has room for {}, under --per-node without --oversubscribe",
                        room.min(it.slots())
                    )
                }
                _ => format!("{label} has no slots"),
            }
        };
        let unfit: Vec<_> =
            candidates.iter().filter(|it| self.room(it, Holder::Job).is_none()).collect();
        let more = (unfit.len() > 2).then(|| format!("and {} more cannot", unfit.len() - 2));
        unfit.into_iter().take(2).map(why).chain(more).collect::<Vec<_>>().join("; ")
    }
}

fn total(rooms: &[u32]) -> u32 {
    rooms.iter().fold(0, |sum, &room| sum.saturating_add(room))
}

#[cfg(test)]
mod tests {
    use mesh_core::job::MapBy;

    use super::*;
    use meshd_client::control::{Gpu, Stock};

    /// Each GPU is its memory and its holder.
    fn offer(slots: u32, ranks: u32, gpus: &[(u64, Holder)]) -> Offer {
        let gpu = |&(memory, holder)| {
            (Gpu { id: "0".into(), ordinal: 0, memory, cc: 86, has_watchdog: false }, holder)
        };
        let stock =
            Stock { slots, ranks, gpus: gpus.iter().map(gpu).collect(), ..Stock::default() };
        Offer { stock, ..Offer::default() }
    }

    fn ranks(count: u32) -> Requirements {
        Requirements { sizes: Some(vec![count]), ..Requirements::default() }
    }

    fn fit(requirements: &Requirements, offers: &[Offer], may_shrink: bool) -> Fit {
        let candidate = |offer| Candidate { label: "a", offer, slots: None };
        requirements.fit(&offers.iter().map(candidate).collect::<Vec<_>>(), may_shrink)
    }

    fn why(fit: Fit) -> String {
        match fit {
            Fit::Now(shares) => panic!("it fits: {shares:?}"),
            Fit::Later { why, .. } | Fit::Never(why) => why,
        }
    }

    #[test]
    fn ranks_take_free_slots_or_wait_for_them() {
        let offers = [offer(4, 3, &[]), offer(4, 0, &[])];
        assert_eq!(fit(&ranks(3), &offers, false), Fit::Now(vec![1, 2]));
        let by_node = Requirements { map_by: MapBy::Node, ..ranks(4) };
        assert_eq!(fit(&by_node, &offers, false), Fit::Now(vec![1, 3]));
        assert!(
            why(fit(&ranks(6), &offers, false)).contains("slots: there is room for 5 of its 6")
        );
        assert!(why(fit(&Requirements::default(), &offers, false)).contains("5 of its 8"));
        assert!(why(fit(&ranks(9), &offers, false)).contains("--oversubscribe"));
        let crowd = Requirements { oversubscribes: true, ..ranks(9) };
        assert_eq!(fit(&crowd, &offers, false), Fit::Now(vec![3, 6]));
    }

    #[test]
    fn a_rank_for_each_slot_is_within_the_limit_too() {
        assert!(
            why(fit(&Requirements::default(), &[offer(u32::MAX, 0, &[])], false))
                .contains("MAX_RANKS")
        );
    }

    #[test]
    fn per_node_is_all_or_nothing_on_each() {
        let (requirements, offers) =
            (Requirements { per_node: Some(2), ..ranks(4) }, [3, 0, 0].map(|it| offer(4, it, &[])));
        assert_eq!(fit(&requirements, &offers, false), Fit::Now(vec![0, 2, 2]));
        assert!(
            why(fit(
                &Requirements { per_node: Some(5), ..Requirements::default() },
                &offers,
                false
            ))
            .contains("room for 4")
        );
    }

    #[test]
    fn gpus_choose_members_and_are_not_shared() {
        let (free, held) = (Holder::Nobody, Holder::Job);
        let offers = [
            offer(8, 0, &[]),
            offer(2, 0, &[(24, free); 2]),
            offer(2, 1, &[(80, free), (80, held)]),
        ];
        let requirements =
            |count, gpus, gpu_memory| Requirements { gpus, gpu_memory, ..ranks(count) };
        assert_eq!(fit(&requirements(3, Some(1), 0), &offers, false), Fit::Now(vec![0, 2, 1]));
        assert_eq!(fit(&requirements(1, Some(1), 40), &offers, false), Fit::Now(vec![0, 0, 1]));
        assert!(
            why(fit(&requirements(2, Some(2), 0), &offers, false)).contains("waiting for GPUs")
        );
        assert!(why(fit(&requirements(1, Some(1), 90), &offers, false)).contains("no GPU"));
        let gpus =
            |requirements: Requirements, processes| requirements.demand(&offers[1], processes).gpus;
        assert_eq!(
            [gpus(ranks(1), 1), gpus(ranks(5), 5), gpus(requirements(2, Some(0), 0), 2)],
            [1, 2, 0]
        );
    }

    #[test]
    fn a_restart_shrinks_only_as_far_as_it_must_and_may() {
        let offers = [offer(2, 0, &[]), offer(2, 0, &[])];
        assert_eq!(fit(&ranks(3), &offers, true), Fit::Now(vec![2, 1]));
        assert_eq!(fit(&ranks(6), &offers, true), Fit::Now(vec![2, 2]));
        assert!(
            why(fit(&Requirements { min_nodes: Some(3), ..ranks(6) }, &offers, true))
                .contains("--min-nodes")
        );
        assert!(
            why(fit(&Requirements { sizes: Some(vec![3, 3]), ..ranks(0) }, &offers, true))
                .contains("6 ranks")
        );
    }
}
