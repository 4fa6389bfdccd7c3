//! Who is in a group of ranks. It is the state of a group of daemons, whose parts are updates to it. So
//! every daemon has the same table, and sees the same changes in the same order. No I/O.

use std::cmp::Reverse;

use mesh_core::{MemberId, MemberSet};
use meshd_client::ranks::protocol::{Awaited, Blame, Decision, Seated};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

// A seat's stages.
const VACANT: u8 = 0;
/// Vacant, since its last rank was lost.
const LOST: u8 = 1;
const WAITING: u8 = 2;
const WORKING: u8 = 3;
const VOTED: u8 = 4;

// An update's kinds.
const ARRIVE: u32 = 1;
const LEAVE: u32 = 2;
const LOSE: u32 = 3;
const VOTE: u32 = 4;
const WAIT: u32 = 5;

// In a vote.
const IS_DONE: u8 = 1;
const ADMITS: u8 = 2;

// Whom a rank waits for, where that is not one rank.
const NOBODY: u32 = 0;
const OTHERS: u32 = u32::MAX;

/// The most ranks that a blame names.
const NAMED: usize = 64;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Seat {
    pub id: u64,
    /// The commits that its state has seen, or 0 if it has none worth keeping.
    progress: u64,
    /// A rank, plus one.
    waits_for: u32,
    pub member: u8,
    stage: u8,
    vote: u8,
    has_state: u8,
}

impl Seat {
    pub(super) fn is_taken(&self) -> bool {
        self.stage >= WAITING
    }

    pub(super) fn is_inside(&self) -> bool {
        self.stage >= WORKING
    }

    pub(super) fn is_working(&self) -> bool {
        self.stage == WORKING
    }

    pub(super) fn is_lost(&self) -> bool {
        self.stage == LOST
    }

    pub(super) fn waits_for(&self) -> Option<Awaited> {
        match self.waits_for {
            NOBODY => None,
            OTHERS => Some(Awaited::Others),
            next => Some(Awaited::Rank(next - 1)),
        }
    }
}

/// A change that a daemon makes to a seat of its own.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Update {
    id: u64,
    value: u64,
    rank: u32,
    kind: u32,
}

impl Update {
    pub(super) fn arrive(rank: u32, id: u64, progress: u64) -> Self {
        Self { id, value: progress, rank, kind: ARRIVE }
    }

    pub(super) fn depart(rank: u32, id: u64, is_lost: bool) -> Self {
        Self { id, value: 0, rank, kind: if is_lost { LOSE } else { LEAVE } }
    }

    pub(super) fn vote(rank: u32, id: u64, is_done: bool, admits: bool) -> Self {
        let vote = if is_done { IS_DONE } else { 0 } | if admits { ADMITS } else { 0 };
        Self { id, value: vote.into(), rank, kind: VOTE }
    }

    pub(super) fn wait(rank: u32, id: u64, awaited: Option<Awaited>) -> Self {
        let value = match awaited {
            None => NOBODY,
            Some(Awaited::Others) => OTHERS,
            Some(Awaited::Rank(rank)) => rank + 1,
        };
        Self { id, value: value.into(), rank, kind: WAIT }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Change {
    Departed { rank: u32, id: u64, member: u8, is_lost: bool },
    Decided(Decision, Vec<Seated>),
}

pub(super) struct Table {
    pub generation: u64,
    /// Of this generation's state, which outlives a donor that is lost once it has given it.
    progress: u64,
    /// By rank.
    pub seats: Vec<Seat>,
}

impl Table {
    pub(super) fn new(size: u32) -> Self {
        Self { generation: 0, progress: 0, seats: vec![Seat::new_zeroed(); size as usize] }
    }

    pub(super) fn state_len(&self) -> usize {
        size_of::<[u64; 2]>() + self.seats.as_bytes().len()
    }

    pub(super) fn store(&self, state: &mut [u8]) {
        let (counts, seats) = state.split_at_mut(size_of::<[u64; 2]>());
        counts.copy_from_slice([self.generation, self.progress].as_bytes());
        seats.copy_from_slice(self.seats.as_bytes());
    }

    pub(super) fn load(&mut self, state: &[u8]) {
        let (counts, seats) = <[u64; 2]>::read_from_prefix(state).expect("it has `state_len`");
        [self.generation, self.progress] = counts;
        self.seats.as_mut_bytes().copy_from_slice(seats);
    }

    pub(super) fn by_rank(&self) -> impl Iterator<Item = (u32, &Seat)> {
        (0..).zip(&self.seats)
    }

    /// Takes one round, which has a part of each of its `participants`.
    pub(super) fn apply<'a>(
        &mut self,
        participants: MemberSet,
        mut part_of: impl FnMut(MemberId) -> &'a [u8],
    ) -> Vec<Change> {
        let is_gone = |seat: &Seat| {
            MemberId::new(seat.member.into()).is_none_or(|it| !participants.contains(it))
        };
        let gone = self.by_rank().filter(|(_, seat)| seat.is_taken() && is_gone(seat));
        let mut updates: Vec<_> =
            gone.map(|(rank, seat)| (seat.member, Update::depart(rank, seat.id, true))).collect();
        for member in participants.iter() {
            let records = part_of(member).as_chunks::<{ size_of::<Update>() }>().0;
            let id = member.index().try_into().expect("a member's id is small");
            updates.extend(records.iter().map(|&record| (id, zerocopy::transmute!(record))));
        }
        let mut changes: Vec<_> =
            updates.into_iter().filter_map(|(member, it)| self.update(member, it)).collect();
        changes.extend(self.decide());
        changes
    }

    fn update(&mut self, member: u8, Update { id, value, rank, kind }: Update) -> Option<Change> {
        let seat = self.seats.get_mut(rank as usize)?;
        match kind {
            ARRIVE if !seat.is_taken() => {
                *seat = Seat { id, progress: value, member, stage: WAITING, ..Seat::new_zeroed() };
            }
            _ if !seat.is_taken() || seat.id != id => {}
            LEAVE | LOSE => {
                let is_lost = kind == LOSE;
                *seat = Seat {
                    member,
                    stage: if is_lost { LOST } else { VACANT },
                    ..Seat::new_zeroed()
                };
                return Some(Change::Departed { rank, id, member, is_lost });
            }
            VOTE if seat.is_working() => (seat.stage, seat.vote) = (VOTED, value.try_into().ok()?),
            WAIT => seat.waits_for = value.try_into().ok()?,
            _ => {}
        }
        None
    }

    /// Begins the next generation, once no rank is still at work on this one.
    fn decide(&mut self) -> Option<Change> {
        if self.seats.iter().any(Seat::is_working) {
            return None;
        }
        let votes = self.seats.iter().filter(|seat| seat.is_inside()).map(|seat| seat.vote);
        let agreed = votes.reduce(|all, vote| all & vote);
        let is_committed = agreed.is_some_and(|vote| vote & IS_DONE != 0);
        if is_committed {
            for seat in self.seats.iter_mut().filter(|seat| seat.is_inside()) {
                (seat.progress, seat.has_state) = (self.progress + 1, 1);
            }
        }
        // Newcomers enter after work that is done, or where nobody inside has a state to work on.
        let has_holder = self.seats.iter().any(|seat| seat.is_inside() && seat.progress > 0);
        let admits = !has_holder || agreed == Some(IS_DONE | ADMITS);
        let is_next = |seat: &Seat| seat.is_inside() || admits && seat.is_taken();
        let candidates = self.by_rank().filter(|(_, seat)| is_next(seat));
        let (donor, &best) = candidates
            .max_by_key(|&(rank, seat)| (seat.progress, seat.has_state, Reverse(rank)))?;

        // Whoever is missing may have the only state that is worth keeping, or may have finished the work.
        let is_unproven = (best.progress, best.has_state) == (0, 0);
        let is_missed = |seat: &Seat| seat.stage == VACANT || seat.is_lost() && is_unproven;
        if !has_holder && self.seats.iter().any(is_missed) {
            for seat in self.seats.iter_mut().filter(|seat| seat.is_inside()) {
                (seat.stage, seat.has_state) = (WAITING, 0);
            }
            return None;
        }
        let mut ranks = Vec::new();
        for (rank, seat) in (0..).zip(&mut self.seats).filter(|(_, seat)| is_next(seat)) {
            let has_state = rank == donor || seat.has_state & best.has_state != 0;
            (seat.stage, seat.has_state) = (WORKING, has_state.into());
            seat.progress = if has_state { best.progress } else { 0 };
            ranks.push(Seated { rank, id: seat.id, member: seat.member, has_state });
        }
        (self.generation, self.progress) = (self.generation + 1, best.progress);
        let missing =
            self.seats.iter().map(|seat| u32::from(seat.is_lost() || seat.stage == WAITING)).sum();
        let decision = Decision {
            generation: self.generation,
            is_committed,
            progress: best.progress,
            missing,
        };
        Some(Change::Decided(decision, ranks))
    }

    /// Follows the waits from a rank that waits, to those that do not.
    pub(super) fn blame(&self, mut rank: u32) -> Blame {
        for _ in 0..=self.seats.len() {
            match self.seats.get(rank as usize).and_then(Seat::waits_for) {
                None => return Blame::Late(vec![rank]),
                Some(Awaited::Rank(next)) => rank = next,
                Some(Awaited::Others) => return self.blame_the_others(),
            }
        }
        Blame::Cycle
    }

    fn blame_the_others(&self) -> Blame {
        let those = |is_one: fn(&Seat) -> bool| -> Vec<_> {
            self.by_rank()
                .filter(|(_, seat)| is_one(seat))
                .map(|(rank, _)| rank)
                .take(NAMED)
                .collect()
        };
        if !self.seats.iter().any(Seat::is_inside) {
            return Blame::Absent(those(|seat| !seat.is_taken()));
        }
        let late = those(|seat| seat.is_working() && seat.waits_for == NOBODY);
        if late.is_empty() { Blame::Cycle } else { Blame::Late(late) }
    }

    /// The first few ranks that hold others up. A newcomer's wait for its turn does not count.
    pub(super) fn late(&self) -> Vec<u32> {
        let has_started = self.seats.iter().any(Seat::is_inside);
        let waiters = self.seats.iter().filter(|seat| seat.is_inside() || !has_started);
        let (mut late, mut awaits_others) = (Vec::new(), false);
        for awaited in waiters.filter_map(Seat::waits_for) {
            match awaited {
                Awaited::Rank(rank) => late.push(rank),
                Awaited::Others => awaits_others = true,
            }
        }
        late.retain(|&rank| {
            self.seats.get(rank as usize).is_some_and(|it| it.is_taken() && it.waits_for == NOBODY)
        });
        if awaits_others
            && let Blame::Late(others) | Blame::Absent(others) = self.blame_the_others()
        {
            late.extend(others);
        }
        late.sort_unstable();
        late.dedup();
        late.truncate(NAMED);
        late
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One round of member 0, where a rank's id is the rank. It gives any decision: whether it commits, and
    /// its ranks with a `+` for those that need the state.
    fn round(table: &mut Table, updates: &[Update]) -> Option<(bool, String)> {
        let Change::Decided(decision, ranks) =
            table.apply(MemberSet::first(1), |_| updates.as_bytes()).pop()?
        else {
            return None;
        };
        let name = |it: &Seated| format!("{}{}", if it.has_state { "" } else { "+" }, it.rank);
        Some((decision.is_committed, ranks.iter().map(name).collect::<Vec<_>>().join(" ")))
    }

    fn arrive(rank: u32, progress: u64) -> Update {
        Update::arrive(rank, rank.into(), progress)
    }

    fn vote(rank: u32, is_done: bool) -> Update {
        Update::vote(rank, rank.into(), is_done, true)
    }

    fn lose(rank: u32) -> Update {
        Update::depart(rank, rank.into(), true)
    }

    fn under_way() -> Table {
        let mut table = Table::new(3);
        assert_eq!(round(&mut table, &[arrive(2, 0), arrive(1, 0)]), None);
        assert_eq!(round(&mut table, &[arrive(0, 0)]), Some((false, "0 +1 +2".into())));
        assert_eq!(
            round(&mut table, &[0, 1, 2].map(|it| vote(it, true))),
            Some((true, "0 1 2".into()))
        );
        table
    }

    #[test]
    fn work_that_a_loss_has_split_is_done_again_before_a_newcomer_enters() {
        let mut table = under_way();
        assert_eq!(round(&mut table, &[lose(0), vote(1, true), arrive(0, 0)]), None);
        assert_eq!(round(&mut table, &[vote(2, false)]), Some((false, "1 2".into())));
        assert_eq!(
            round(&mut table, &[vote(1, true), vote(2, true)]),
            Some((true, "+0 1 2".into()))
        );
    }

    #[test]
    fn newcomers_never_go_on_without_a_rank_that_has_the_state() {
        let mut table = under_way();
        round(&mut table, &[lose(0), arrive(0, 0), lose(1), vote(2, true)]);
        assert_eq!(round(&mut table, &[lose(2), vote(0, false)]), None);
        assert_eq!(table.blame_the_others(), Blame::Absent(vec![1, 2]));
        assert_eq!(round(&mut table, &[arrive(2, 2)]), Some((false, "+0 2".into())));
    }

    #[test]
    fn the_most_recent_state_wins_and_an_old_one_does_not_go_on_alone() {
        let mut table = Table::new(2);
        assert_eq!(round(&mut table, &[arrive(0, 5)]), None);
        assert_eq!(round(&mut table, &[arrive(1, 9)]), Some((false, "+0 1".into())));
        round(&mut table, &[lose(0), Update::depart(1, 1, false)]);
        assert_eq!(round(&mut table, &[arrive(0, 5)]), None);
    }

    #[test]
    fn a_state_keeps_its_age_when_its_donor_is_lost() {
        let mut table = Table::new(2);
        round(&mut table, &[arrive(0, 1000), arrive(1, 0)]);
        round(&mut table, &[lose(0), vote(1, true)]);
        assert_eq!(table.seats[1].progress, 1001);
    }

    #[test]
    fn the_first_hand_over_goes_on_without_a_rank_that_is_lost() {
        let mut table = Table::new(3);
        round(&mut table, &[0, 1, 2].map(|it| arrive(it, 0)));
        let next = round(&mut table, &[lose(2), vote(0, false), vote(1, false)]);
        assert_eq!(next, Some((false, "0 +1".into())));
    }

    #[test]
    fn the_ranks_of_a_member_that_is_gone_are_lost() {
        let mut table = under_way();
        let changes = table.apply(MemberSet::from_bits(2), |_| &[]);
        let lost = |rank: u32| Change::Departed { rank, id: rank.into(), member: 0, is_lost: true };
        assert_eq!(changes, [0, 1, 2].map(lost));
    }

    #[test]
    fn the_blame_passes_to_whoever_waits_for_nobody() {
        let mut table = under_way();
        let wait = |rank: u32, other| Update::wait(rank, rank.into(), Some(Awaited::Rank(other)));
        round(&mut table, &[wait(0, 1), wait(1, 2)]);
        assert_eq!((table.blame(0), table.late()), (Blame::Late(vec![2]), vec![2]));
        round(&mut table, &[wait(2, 0)]);
        assert_eq!((table.blame(0), table.late()), (Blame::Cycle, vec![]));
    }
}
