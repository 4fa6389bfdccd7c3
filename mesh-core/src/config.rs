//! What a member is told at its start.

use core::time::Duration;

use crate::limits::MAX_FRAME;
use crate::{Capabilities, MemberId, MemberSet};

/// A member's place in its fleet, and the fleet's rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Config {
    /// This member.
    pub id: MemberId,
    /// Members in the roster. The same on all of them.
    pub roster_size: usize,
    /// Members that do not count toward a quorum. The same on all members.
    pub nonvoters: MemberSet,
    /// The same on all members.
    pub quorum: Quorum,
    /// How long a member may be silent before this one gives it up.
    pub dead_time: Duration,
    /// What the others show of this member.
    pub profile: Profile,
    /// The longest frame that this member takes on a round link: at least
    /// [`MIN_FRAME`](crate::limits::MIN_FRAME), and at most [`MAX_FRAME`].
    pub max_frame: usize,
    /// This member has no bulk link, so its peers dial none and open no stream to it.
    pub rounds_only: bool,
    /// What this member tells the others that it can do.
    pub capabilities: Capabilities,
}

impl Config {
    /// Everyone votes, a view needs a majority, and the dead time is one second.
    pub fn new(id: MemberId, roster_size: usize) -> Self {
        Self {
            id,
            roster_size,
            nonvoters: MemberSet::EMPTY,
            quorum: Quorum::Majority,
            dead_time: Duration::from_secs(1),
            profile: Profile::default(),
            max_frame: MAX_FRAME,
            rounds_only: false,
            capabilities: Capabilities::NONE,
        }
    }

    pub(crate) fn roster(&self) -> MemberSet {
        MemberSet::first(self.roster_size)
    }

    /// Whether these members may form a view.
    pub fn is_quorum(&self, members: MemberSet) -> bool {
        let voters = self.roster() - self.nonvoters;
        let votes = 2 * (members & voters).len();
        let breaks_tie = voters.lowest().is_some_and(|lowest| members.contains(lowest));
        match self.quorum {
            Quorum::Majority => votes > voters.len() || votes == voters.len() && breaks_tie,
            Quorum::Any => !members.is_empty(),
        }
    }
}

/// Which sets of members may form a view.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Quorum {
    /// Over half the voters, or exactly half with the lowest voting id.
    #[default]
    Majority,
    /// Any. The sides of a partition both go on, and one side's work is lost when it heals.
    Any,
}

/// A member's hardware, as its [`MemberRecord`](crate::status::MemberRecord) shows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Profile {
    /// Compute capability, as major * 10 + minor. 0 without a GPU.
    pub cc: u32,
    /// SMs or cores that it runs programs on. A member with none is sent no program.
    pub sms: u32,
    /// SMs or cores that it has.
    pub sms_total: u32,
    /// Blocks of a program on each SM.
    pub blocks_per_sm: u32,
    /// [`BACKEND_CUDA`](crate::status::BACKEND_CUDA) or [`BACKEND_CPU`](crate::status::BACKEND_CPU).
    pub backend: u32,
    /// The device's name, [padded](crate::status::pad).
    pub gpu: [u8; 32],
    /// The processor's architecture, padded.
    pub arch: [u8; 16],
    /// The machine's name, padded.
    pub host: [u8; 32],
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_the_voters_are_a_quorum_only_with_the_lowest() {
        let quorums = |roster_size: usize, nonvoters| {
            let mut config = Config::new(MemberId::FIRST, roster_size);
            config.nonvoters = MemberSet::from_bits(nonvoters);
            let sets = 0..1 << roster_size;
            sets.filter(|&bits| config.is_quorum(MemberSet::from_bits(bits))).collect::<Vec<_>>()
        };
        assert_eq!(quorums(1, 0), [0b1]);
        assert_eq!(quorums(2, 0), [0b01, 0b11]);
        assert_eq!(quorums(3, 0), [0b011, 0b101, 0b110, 0b111]);
        assert_eq!(quorums(3, 0b001), [0b010, 0b011, 0b110, 0b111]);
    }
}
