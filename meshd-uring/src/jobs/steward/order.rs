//! Which waiting job may start. No I/O.
//!
//! Jobs start in the order of their tickets. A job passes an earlier one only on members that the earlier
//! cannot use, or where its own timeout ends before those of the jobs that the earlier waits for.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use mesh_core::{MemberId, MemberSet};
use meshd_client::control::Holder;

use crate::jobs::coordinator::{Candidate, Fit, Requirements};
use crate::jobs::protocol::Offer;

/// A member that a job may use, with the slots that its own list gives.
pub(super) type Choice = (MemberId, Option<u32>);

pub(super) struct Need<'a> {
    pub requirements: &'a Requirements,
    /// In its order.
    pub members: &'a [Choice],
    pub may_shrink: bool,
    pub longest_run: Option<Duration>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    /// With the members that it must leave to earlier jobs.
    Go(MemberSet),
    Wait(String),
    Never(String),
}

/// Goes through the waiting jobs, the earliest first.
pub(super) struct Pass<'a> {
    /// Each with its member's label.
    offers: &'a BTreeMap<MemberId, (String, Offer)>,
    now: SystemTime,
    /// Those that the jobs so far can use.
    wanted: MemberSet,
    /// No timeout lets any of those jobs start before this. `None` if that is not known.
    shadow: Option<SystemTime>,
    /// Where queued tasks are all that a job waits for.
    pub claims: MemberSet,
}

pub(super) const BEHIND: &str = "waiting for slots: earlier jobs go first; see `mesh jobs`";

impl<'a> Pass<'a> {
    pub(super) fn new(offers: &'a BTreeMap<MemberId, (String, Offer)>, now: SystemTime) -> Self {
        Self { offers, now, wanted: MemberSet::EMPTY, shadow: None, claims: MemberSet::EMPTY }
    }

    /// Whether a later job with that limit can only be told to wait.
    pub(super) fn is_closed_to(&self, longest_run: Option<Duration>) -> bool {
        self.offers.keys().all(|&it| self.wanted.contains(it)) && !self.delays_none(longest_run)
    }

    fn delays_none(&self, longest_run: Option<Duration>) -> bool {
        longest_run.zip(self.shadow).is_some_and(|(run, shadow)| self.now + run <= shadow)
    }

    pub(super) fn judge(&mut self, need: &Need<'_>) -> Verdict {
        let barred =
            if self.delays_none(need.longest_run) { MemberSet::EMPTY } else { self.wanted };
        let present = need.members.iter().filter_map(|&(member, slots)| {
            let (label, mut offer) =
                self.offers.get(&member).map(|(label, offer)| (label, offer.clone()))?;
            barred.contains(member).then(|| offer.occupy());
            Some((member, label, offer, slots))
        });
        let present: Vec<_> = present.collect();
        let needs_all = need.requirements.hosts.is_some()
            && !need.may_shrink
            && need.requirements.min_nodes.is_none();
        if needs_all && present.len() < need.members.len() {
            return Verdict::Never("one of its --hosts is absent".into());
        }
        let candidates: Vec<_> = present
            .iter()
            .map(|(_, label, offer, slots)| Candidate { label, offer, slots: *slots })
            .collect();
        let (shares, after, why) = match need.requirements.fit(&candidates, need.may_shrink) {
            Fit::Now(_) => return Verdict::Go(barred),
            Fit::Never(why) => return Verdict::Never(why),
            Fit::Later { shares, after, why } => (shares, after, why),
        };
        let can_use = |at: &usize| need.requirements.room(&candidates[*at], Holder::Job).is_some();
        let usable: MemberSet =
            (0..present.len()).filter(can_use).map(|at| present[at].0).collect();
        if after == Holder::Task {
            self.claims = self.claims
                | present.iter().zip(shares).filter(|it| it.1 > 0).map(|it| it.0.0).collect();
        }
        let busy = usable.iter().map(|it| &self.offers[&it].1.stock).filter(|it| it.ranks > 0);
        // With no job on its members, it waits only for the earlier ones.
        let own = busy.map(|it| it.first_timeout).min().unwrap_or(self.shadow);
        let own = own.filter(|_| after == Holder::Job);
        self.shadow = if self.wanted.is_empty() { own } else { self.shadow.min(own) };
        let is_behind = !(usable & self.wanted).is_empty();
        self.wanted = self.wanted | usable;
        Verdict::Wait(if is_behind { BEHIND.into() } else { why })
    }
}

#[cfg(test)]
mod tests {
    use meshd_client::control::Stock;

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    /// Three members of two slots, of which member 0 has one taken. Each job is its ranks, its members
    /// and its timeout.
    fn verdicts(
        timeout: Option<Duration>,
        jobs: &[(u32, &[usize], Option<Duration>)],
    ) -> Vec<Verdict> {
        let (now, id) = (SystemTime::now(), |it: usize| MemberId::new(it).unwrap());
        let offer = |member: usize| {
            let (ranks, first_timeout) =
                if member == 0 { (1, timeout.map(|it| now + it)) } else { (0, None) };
            let stock = Stock { member, slots: 2, ranks, first_timeout, ..Stock::default() };
            (id(member), (String::new(), Offer { stock, ..Offer::default() }))
        };
        let offers = (0..3).map(offer).collect();
        let mut pass = Pass::new(&offers, now);
        let judge = |&(ranks, members, longest_run): &(u32, &[usize], _)| {
            let requirements =
                &Requirements { sizes: Some(vec![ranks]), ..Requirements::default() };
            let members = &Vec::from_iter(members.iter().map(|&it| (id(it), None)));
            pass.judge(&Need { requirements, members, may_shrink: false, longest_run })
        };
        jobs.iter().map(judge).collect()
    }

    #[test]
    fn a_small_job_passes_a_large_one_only_where_that_cannot_go() {
        let all = verdicts(None, &[(4, &[0, 1], None), (1, &[1], None), (2, &[0, 1, 2], None)]);
        assert!(matches!(&all[0], Verdict::Wait(why) if why.contains("3 of its 4")));
        assert_eq!(all[1..], [Verdict::Wait(BEHIND.into()), Verdict::Go(MemberSet::first(2))]);
    }

    #[test]
    fn a_timeout_lets_a_job_pass_only_if_it_ends_before_the_one_that_is_waited_for() {
        for (running, own, passes) in [(Some(10), 9, true), (Some(10), 11, false), (None, 1, false)]
        {
            let jobs: [(_, &[usize], _); 2] =
                [(6, &[0, 1, 2], None), (1, &[0, 1, 2], Some(own * MINUTE))];
            let all = verdicts(running.map(|it| it * MINUTE), &jobs);
            assert_eq!(all[1] == Verdict::Go(MemberSet::EMPTY), passes);
        }
    }

    #[test]
    fn a_job_that_can_never_fit_holds_nobody_up() {
        let all = verdicts(None, &[(7, &[0, 1, 2], None), (1, &[1], None)]);
        assert!(matches!(all[..], [Verdict::Never(_), Verdict::Go(MemberSet::EMPTY)]));
    }
}
