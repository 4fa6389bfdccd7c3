//! Who votes. No I/O.
//!
//! A view needs only half the members if the lowest is among them, and Raft needs more than half. So
//! among an even number of voters, the lowest has a second id, its *double*, which does all that it does.

use std::collections::BTreeSet;

use mesh_core::{MemberId, MemberSet};
use raft::eraftpb::{ConfChangeSingle, ConfChangeType, ConfState};

pub(super) const MAX_VOTERS: usize = 5;

/// One disk's life in the log. A member that loses its disk comes back as another.
///
/// The lowest bit marks a double, and the next six are the member that it was made for.
pub(super) type VoterId = u64;

pub(super) fn new_id(member: MemberId) -> VoterId {
    u64::from_le_bytes(meshd_base::random::bytes()) << 8 | 1 << 7 | (member.index() as u64) << 1
}

/// It may have another place in the roster by now.
fn first_member(id: VoterId) -> MemberId {
    MemberId::new(usize::from(id.to_le_bytes()[0] >> 1 & 63)).expect("it has six bits")
}

pub(super) fn double_of(id: VoterId) -> VoterId {
    id | 1
}

pub(super) fn is_double(id: VoterId) -> bool {
    id & 1 == 1
}

/// The ids that Raft counts, for these voters.
pub(super) fn with_double(voters: &[(MemberId, VoterId)]) -> BTreeSet<VoterId> {
    let lowest = voters.iter().min().filter(|_| voters.len().is_multiple_of(2));
    voters.iter().map(|&(_, id)| id).chain(lowest.map(|&(_, id)| double_of(id))).collect()
}

pub(super) struct Seating<'a> {
    pub conf: &'a ConfState,
    /// The members that may vote, there or not.
    pub eligible: MemberSet,
    /// Those of them that are in reach, the lowest first.
    pub present: &'a [(MemberId, VoterId)],
    pub is_long_away: &'a dyn Fn(VoterId) -> bool,
    pub is_caught_up: &'a dyn Fn(VoterId) -> bool,
}

impl Seating<'_> {
    fn wanted(&self) -> Vec<(MemberId, VoterId)> {
        let (mut seated, mut newcomers): (Vec<_>, Vec<_>) =
            self.present.iter().partition(|(_, id)| self.conf.voters.contains(id));
        // One that has begun to catch up keeps its turn.
        newcomers.sort_by_key(|(_, id)| !self.conf.learners.contains(id));
        let is_missing = |&&id: &&VoterId| !is_double(id) && seated.iter().all(|it| it.1 != id);
        let missing = self.conf.voters.iter().filter(is_missing).map(|&id| (first_member(id), id));
        let absent = self.eligible - self.present.iter().map(|it| it.0).collect();
        let (may_return, gone): (Vec<_>, Vec<_>) =
            missing.partition(|&(member, id)| absent.contains(member) && !(self.is_long_away)(id));
        seated.extend(may_return);
        // A seat that nobody else can take stays with an absent member, so that votes count as in a view.
        let stand_ins = gone.into_iter().filter(|_| !absent.is_empty());
        let mut stand_ins: Vec<_> = stand_ins.collect();
        stand_ins.sort_by_key(|&(member, _)| !absent.contains(member));
        let room = self.eligible.len().min(MAX_VOTERS).saturating_sub(seated.len());
        seated.extend(newcomers.into_iter().chain(stand_ins).take(room));
        seated
    }

    /// The next step toward the voters that are wanted. A newcomer first learns, and only then votes.
    pub(super) fn next_change(&self) -> Vec<ConfChangeSingle> {
        let change =
            |change_type, node_id| ConfChangeSingle { change_type, node_id, ..Default::default() };
        let wanted = with_double(&self.wanted());
        let voters = BTreeSet::from_iter(self.conf.voters.iter().copied());
        let mut newcomers = wanted.difference(&voters).copied().filter(|&id| !is_double(id));
        if let Some(&id) = self.conf.learners.iter().find(|id| !wanted.contains(id)) {
            return vec![change(ConfChangeType::RemoveNode, id)];
        } else if let Some(id) = newcomers.clone().find(|id| !self.conf.learners.contains(id)) {
            return vec![change(ConfChangeType::AddLearnerNode, id)];
        } else if !newcomers.all(self.is_caught_up) {
            return Vec::new();
        }
        let added = wanted.difference(&voters).map(|&id| change(ConfChangeType::AddNode, id));
        added
            .chain(voters.difference(&wanted).map(|&id| change(ConfChangeType::RemoveNode, id)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use mesh_core::Config;

    use super::*;

    fn voters(count: usize) -> Vec<(MemberId, VoterId)> {
        MemberSet::first(count).iter().map(|member| (member, new_id(member))).collect()
    }

    /// The voters once no change is left.
    fn settle(
        before: &[(MemberId, VoterId)],
        roster: usize,
        present: &[(MemberId, VoterId)],
        is_long_away: bool,
    ) -> BTreeSet<VoterId> {
        let mut conf = ConfState::from((with_double(before), []));
        for _ in 0..10 {
            let seating = Seating {
                conf: &conf,
                eligible: MemberSet::first(roster),
                present,
                is_long_away: &|_| is_long_away,
                is_caught_up: &|_| true,
            };
            for ConfChangeSingle { change_type, node_id, .. } in seating.next_change() {
                let has_learnt = conf.learners.contains(&node_id);
                conf.voters.retain(|&id| id != node_id);
                conf.learners.retain(|&id| id != node_id);
                match change_type {
                    ConfChangeType::AddLearnerNode => conf.learners.push(node_id),
                    ConfChangeType::AddNode => {
                        assert!(has_learnt || is_double(node_id));
                        conf.voters.push(node_id)
                    }
                    ConfChangeType::RemoveNode => {}
                }
            }
        }
        assert_eq!(conf.learners, [0; 0]);
        conf.voters.into_iter().collect()
    }

    #[test]
    fn up_to_five_members_have_a_majority_exactly_when_they_have_a_quorum() {
        for size in 1..=MAX_VOTERS {
            let all = with_double(&voters(size));
            for members in (0..1 << size).map(MemberSet::from_bits) {
                let votes = all.iter().filter(|&&id| members.contains(first_member(id))).count();
                let is_quorum = Config::new(MemberId::FIRST, size).is_quorum(members);
                assert_eq!(2 * votes > all.len(), is_quorum, "{members} of {size}");
            }
        }
    }

    #[test]
    fn a_member_with_a_new_disk_takes_its_own_seat_and_not_that_of_an_absent_one() {
        for (size, is_long_away) in [(4, false), (5, false), (5, true)] {
            let mut after = voters(size);
            let before = after.clone();
            after[0].1 = new_id(after[0].0);
            let present = &after[..size - 1];
            assert_eq!(settle(&before, size, present, is_long_away), with_double(&after));
        }
    }

    #[test]
    fn in_a_larger_fleet_only_a_voter_that_stays_away_is_replaced() {
        let all = voters(7);
        assert_eq!(settle(&all[..5], 7, &all[1..], false), with_double(&all[..5]));
        assert_eq!(settle(&all[..5], 7, &all[1..], true), with_double(&all[1..6]));
    }

    #[test]
    fn the_voters_follow_a_roster_that_grows_or_shrinks() {
        let all = voters(4);
        assert_eq!(settle(&all[..1], 4, &all, false), with_double(&all));
        assert_eq!(settle(&all, 3, &all[..3], false), with_double(&all[..3]));
    }
}
