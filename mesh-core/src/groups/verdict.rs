//! The one recovery procedure: from the reports of a roll call to how a group goes on.
//!
//! Every member that sees the roll call through has the same reports, and so the same verdict.

use core::cmp::Reverse;

use crate::wire::{Report, Standing};
use crate::{Epoch, MemberId, MemberSet, Round};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    /// The group is not founded until these have arrived.
    Await(MemberSet),
    /// Its founders differ in shape.
    Discord,
    Proceed(Course),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Course {
    pub epoch: Epoch,
    /// The last round that stands. The next is done anew among `participants`.
    pub completed: Round,
    pub participants: MemberSet,
    /// Has the result of `completed`, and the state that follows from it.
    pub donor: MemberId,
    /// Lack that result.
    pub laggards: MemberSet,
    /// Lack the state.
    pub entrants: MemberSet,
}

/// `fresh` is the epoch to begin, if one must be begun.
pub(super) fn decide(
    present: MemberSet,
    report: impl Fn(MemberId) -> Report,
    fresh: Epoch,
) -> Verdict {
    let progress = |&member: &MemberId| {
        let Report { standing, position, behind, .. } = report(member);
        // A holder may have missed a verdict, but never a round that another holder lacks too.
        let recency = if standing == Standing::Doubted { position.view } else { u64::MAX };
        (recency, position.completed, !behind, Reverse(member))
    };
    let with_state = present.filter(|member| report(member).standing != Standing::Newcomer);
    let Some(donor) = with_state.iter().max_by_key(progress) else {
        return found(present, report, fresh);
    };
    let Report { standing, position, shape, .. } = report(donor);

    let fitting = present.filter(|member| report(member).shape == shape);
    let holders_at = |completed| {
        fitting.filter(|member| {
            let Report { standing, position: theirs, .. } = report(member);
            standing == Standing::Holder
                && (theirs.epoch, theirs.completed) == (position.epoch, completed)
        })
    };
    let laggards = holders_at(Round(position.completed.0.wrapping_sub(1)));
    let members = holders_at(position.completed).with(donor) | laggards;
    // Whoever joins while the group closes means the next group of that name.
    let closing = members.iter().any(|member| report(member).closing);
    let entrants = if closing { MemberSet::EMPTY } else { fitting - members };
    Verdict::Proceed(Course {
        epoch: if standing == Standing::Holder { position.epoch } else { fresh },
        completed: position.completed,
        participants: members | entrants,
        donor,
        laggards,
        entrants,
    })
}

fn found(present: MemberSet, report: impl Fn(MemberId) -> Report, epoch: Epoch) -> Verdict {
    let first = present.lowest().expect("our own report is there");
    let awaited = present.iter().fold(report(first).awaited, |all, id| all & report(id).awaited);
    if !present.covers(awaited) {
        Verdict::Await(awaited - present)
    } else if present.iter().any(|member| report(member).shape != report(first).shape) {
        Verdict::Discord
    } else {
        Verdict::Proceed(Course {
            epoch,
            completed: Round(0),
            participants: present,
            donor: first,
            laggards: MemberSet::EMPTY,
            entrants: MemberSet::EMPTY,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{Position, Shape};

    const OLD: Epoch = Epoch(7);
    const FRESH: Epoch = Epoch(8);

    fn at(standing: Standing, view: u64, completed: u64) -> Report {
        let position = Position { epoch: OLD, view, completed: Round(completed) };
        Report { standing, position, ..Report::default() }
    }

    fn newcomer(awaited: u64) -> Report {
        Report { awaited: MemberSet::from_bits(awaited), ..Report::default() }
    }

    fn verdict(reports: &[Report]) -> Verdict {
        decide(MemberSet::first(reports.len()), |member| reports[member.index()], FRESH)
    }

    fn course(epoch: Epoch, completed: u64, donor: usize, sets: [u64; 3]) -> Verdict {
        let [participants, laggards, entrants] = sets.map(MemberSet::from_bits);
        let (completed, donor) = (Round(completed), MemberId::new(donor).unwrap());
        Verdict::Proceed(Course { epoch, completed, participants, donor, laggards, entrants })
    }

    #[test]
    fn a_round_that_any_holder_completed_stands() {
        let reports =
            [at(Standing::Holder, 3, 9), at(Standing::Holder, 2, 10), at(Standing::Doubted, 3, 11)];
        assert_eq!(verdict(&reports), course(OLD, 10, 1, [0b111, 0b001, 0b100]));
    }

    #[test]
    fn without_a_holder_the_newest_state_begins_a_new_epoch() {
        let reports = [at(Standing::Doubted, 2, 50), at(Standing::Doubted, 3, 49), newcomer(0)];
        assert_eq!(verdict(&reports), course(FRESH, 49, 1, [0b111, 0, 0b101]));
    }

    #[test]
    fn a_group_is_founded_once_the_declared_have_arrived_and_agree() {
        let both = newcomer(0b11);
        assert_eq!(verdict(&[both]), Verdict::Await(MemberSet::from_bits(0b10)));
        assert_eq!(verdict(&[both, both]), course(FRESH, 0, 0, [0b11, 0, 0]));
        let larger = Report { shape: Shape { part_capacity: 1, ..both.shape }, ..both };
        assert_eq!(verdict(&[both, larger]), Verdict::Discord);
    }

    #[test]
    fn a_participant_that_is_behind_is_the_donor_only_if_no_other_can_be() {
        let behind = Report { behind: true, ..at(Standing::Holder, 1, 4) };
        assert_eq!(verdict(&[behind, at(Standing::Holder, 1, 4)]), course(OLD, 4, 1, [0b11, 0, 0]));
        assert_eq!(
            verdict(&[behind, at(Standing::Holder, 1, 3)]),
            course(OLD, 4, 0, [0b11, 0b10, 0])
        );
    }

    #[test]
    fn nobody_enters_a_closing_group() {
        let closing = Report { closing: true, ..at(Standing::Holder, 1, 4) };
        assert_eq!(verdict(&[newcomer(0), closing]), course(OLD, 4, 1, [0b10, 0, 0]));
    }
}
