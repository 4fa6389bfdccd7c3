//! How often runs met each of the rarer cases. A clean run says nothing of one it missed.

use std::fmt;
use std::ops::AddAssign;

/// Something that a member met. [`ALL`](Self::ALL) describes each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "`ALL` has the words")]
pub enum Case {
    Dial,
    DialToSuspect,
    PortClosed,
    TimedOut,
    NoRoom,
    JoinRefused,
    CrossedDialGivenUp,
    CrossedDialTurnedAway,
    LinkReplaced,
    Skipped,
    Replayed,
    Dropped,
    BacklogFull,
    Resumed,
    Borrowed,
    CopiedByHost,
}

impl Case {
    /// Every case, with what its count is of.
    pub const ALL: [(Self, &str); 16] = [
        (Self::Dial, "dials"),
        (Self::DialToSuspect, "dials to a suspect, beside its link"),
        (Self::PortClosed, "dials to a closed port"),
        (Self::TimedOut, "connections that timed out"),
        (Self::NoRoom, "callers for which a small member had no room"),
        (Self::JoinRefused, "JOINs refused"),
        (Self::CrossedDialGivenUp, "crossed dials that the lower id gave up"),
        (Self::CrossedDialTurnedAway, "crossed dials that the higher id turned away"),
        (Self::LinkReplaced, "round links replaced by a newer connection"),
        (Self::Skipped, "rounds in which a late participant was skipped"),
        (Self::Replayed, "results taken from a backlog"),
        (Self::Dropped, "participants dropped at their deadline"),
        (Self::BacklogFull, "participants dropped for a full backlog"),
        (Self::Resumed, "steps of a hand-over that resumed after a roll call"),
        (Self::Borrowed, "steps of parts that were read where their hosts had them"),
        (Self::CopiedByHost, "borrowed pieces that a host copied as it sent them"),
    ];
}

/// A count for each [`Case`]. It prints as a line for each.
#[derive(Clone, Debug, Default)]
pub struct Coverage([u64; Case::ALL.len()]);

impl Coverage {
    /// How often `case` was met.
    pub fn of(&self, case: Case) -> u64 {
        self.0[case as usize]
    }

    pub(crate) fn count(&mut self, case: Case) {
        self.0[case as usize] += 1;
    }
}

impl AddAssign<&Self> for Coverage {
    fn add_assign(&mut self, other: &Self) {
        for (sum, count) in self.0.iter_mut().zip(other.0) {
            *sum += count;
        }
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (case, description) in Case::ALL {
            writeln!(f, "{:>12} {description}", self.of(case))?;
        }
        Ok(())
    }
}
