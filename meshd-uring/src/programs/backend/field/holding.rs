//! What each member holds of a field, and what all conclude from that. No I/O.
//!
//! A *snapshot* is the field as of one step, in one *piece* for each member that has rows. A piece is
//! held by its owner and by one other member.

use mesh_core::{MemberId, MemberSet};
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Two each of the last snapshot that was doubled, one for an output, the newest whole one, and the next.
pub(super) const MAX_PIECES: usize = 8;

/// A later one is greater.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    FromBytes,
    IntoBytes,
    Immutable,
)]
#[repr(C)]
pub(crate) struct Snapshot {
    /// In which the field was shared out. A later sharing wins, since it has abandoned the steps of any other.
    pub round: u64,
    pub steps: u64,
    pub epoch: u64,
    /// The participants then, and those of them that have rows. Neither is empty.
    pub sharers: u64,
    pub owners: u64,
    /// A piece has the state, and then its rows.
    pub state_len: usize,
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    FromBytes,
    IntoBytes,
    Immutable,
)]
#[repr(C)]
pub(crate) struct Piece {
    pub snapshot: Snapshot,
    pub owner: usize,
}

/// A member's part in the runners' rounds. What it lacks is zeros.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Holding {
    /// Of which its loop has a share.
    pub live: Snapshot,
    /// What to go on from after a change has failed. Agents hold it, whose runners may not be here.
    pub fallback: Snapshot,
    /// Whether it is about to give an output, for which all keep the snapshot a while.
    pub wants_output: usize,
    pub pieces: [Piece; MAX_PIECES],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Next {
    /// Share this out anew, or with none the field's start.
    Share(Option<Snapshot>),
    /// Each fetches the piece that it is to hold for another.
    Double(Snapshot),
    GoOn(Snapshot),
}

impl Snapshot {
    pub(super) fn pieces(self) -> impl Iterator<Item = Piece> {
        MemberSet::from_bits(self.owners)
            .iter()
            .map(move |owner| Piece { snapshot: self, owner: owner.index() })
    }
}

impl Piece {
    pub(super) fn owner(self) -> MemberId {
        MemberId::new(self.owner).expect("it came from an id")
    }

    /// Its owner, and then the member half way round the sharers, since close ids often share a machine.
    pub(super) fn holders(self) -> [MemberId; 2] {
        let sharers = MemberSet::from_bits(self.snapshot.sharers);
        let mut from_owner =
            sharers.iter().chain(sharers.iter()).skip_while(|&it| it != self.owner());
        [self.owner(), from_owner.nth(sharers.len() / 2).expect("an owner is a sharer")]
    }
}

pub(super) fn decide(holdings: &[(MemberId, Holding)]) -> Next {
    let holds =
        |member, piece| holdings.iter().any(|(id, it)| *id == member && it.pieces.contains(&piece));
    let is_whole = |snapshot: &Snapshot| {
        snapshot.owners != 0
            && snapshot.pieces().all(|piece| piece.holders().iter().any(|&it| holds(it, piece)))
    };
    let known = holdings.iter().flat_map(|(_, it)| it.pieces.map(|piece| piece.snapshot));
    let known: std::collections::BTreeSet<_> = known.collect();
    let participants: MemberSet = holdings.iter().map(|&(member, _)| member).collect();
    match known.into_iter().rfind(is_whole) {
        Some(newest)
            if newest.sharers == participants.bits()
                && holdings.iter().all(|(_, it)| it.live == newest) =>
        {
            let is_doubled =
                newest.pieces().all(|piece| piece.holders().iter().all(|&it| holds(it, piece)));
            if is_doubled { Next::GoOn(newest) } else { Next::Double(newest) }
        }
        newest => Next::Share(
            newest.or(holdings.iter().map(|(_, it)| it.fallback).find(|it| it.owners != 0)),
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_three(steps: u64) -> Snapshot {
        Snapshot { steps, sharers: 0b111, owners: 0b111, ..Snapshot::default() }
    }

    /// It has its own pieces of `live` and `doubled`, and another's of the latter.
    fn member(id: usize, live: Snapshot, doubled: Snapshot) -> (MemberId, Holding) {
        let me = MemberId::new(id).unwrap();
        let own = live.pieces().filter(|piece| piece.owner() == me);
        let mut held = own.chain(doubled.pieces().filter(|piece| piece.holders().contains(&me)));
        (
            me,
            Holding {
                live,
                pieces: [(); _].map(|()| held.next().unwrap_or_default()),
                ..Holding::default()
            },
        )
    }

    #[test]
    fn an_undisturbed_field_is_doubled_before_it_goes_on() {
        let (old, new) = (of_three(5), of_three(9));
        assert_eq!(decide(&[0, 1, 2].map(|id| member(id, new, old))), Next::Double(new));
        assert_eq!(decide(&[0, 1, 2].map(|id| member(id, new, new))), Next::GoOn(new));
    }

    #[test]
    fn a_loss_goes_back_and_a_newcomer_does_not() {
        let (old, new, none) = (of_three(5), of_three(9), Snapshot::default());
        let [a, b, c] = [0, 1, 2].map(|id| member(id, new, old));
        assert_eq!(decide(&[a, c]), Next::Share(Some(old)));
        assert_eq!(decide(&[a, member(1, none, none), c]), Next::Share(Some(old)));
        assert_eq!(decide(&[a, b, c, member(3, none, none)]), Next::Share(Some(new)));
        assert_eq!(decide(&[a]), Next::Share(None));
    }

    #[test]
    fn steps_that_a_later_sharing_has_abandoned_never_come_back() {
        let abandoned =
            Snapshot { steps: 900, round: 1, sharers: 0b11, owners: 0b11, ..Snapshot::default() };
        let current =
            Snapshot { steps: 700, round: 2, sharers: 1, owners: 1, ..Snapshot::default() };
        let holdings = [member(0, current, current), member(1, Snapshot::default(), abandoned)];
        assert_eq!(decide(&holdings), Next::Share(Some(current)));
    }

    #[test]
    fn each_member_holds_one_piece_for_another() {
        for count in 2..=64 {
            let all = MemberSet::first(count).bits();
            let pieces = || Snapshot { sharers: all, owners: all, ..Snapshot::default() }.pieces();
            assert!(pieces().all(|piece| piece.holders()[1] != piece.owner()));
            assert_eq!(pieces().map(|piece| piece.holders()[1]).collect::<MemberSet>().bits(), all);
        }
    }
}
