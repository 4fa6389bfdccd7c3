//! What a member can do beyond the first release.

use core::ops::BitOr;

/// A set of features, one bit each, that a member announces in its [`Join`](crate::Join).
///
/// A frame, operation, cipher or service that a release adds gets a constant here, and is used only
/// among [the members that have it](crate::Core::members_with). A bit is never given a second
/// meaning. Bits from a later release are kept, and change nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Capabilities(u64);

impl Capabilities {
    /// What the first release has.
    pub const NONE: Self = Self(0);
    /// When its daemon ends, its agents tell their coordinators that their processes are dead.
    pub const LAST_WORD: Self = Self(1);
    /// In its tasks' arguments, `{{}}` stands for `{}`.
    pub const BRACE_ESCAPE: Self = Self(2);
    /// After JOIN, its links can use AEGIS-128L.
    pub const AEGIS: Self = Self(4);
    /// It moves its rounds through shared memory, to peers on its own host.
    pub const SHARED_MEMORY: Self = Self(8);
    /// Its groups go on through a roll call that does not concern them. The core does all that this
    /// takes, except where there is no operating system, so a host need only announce it.
    pub const STEADY_GROUPS: Self = Self(16);
    /// Its agents know the options of a resident program that the first release lacks, such as named
    /// inputs.
    pub const PROGRAM_OPTIONS: Self = Self(32);
    /// It has a store of files, and takes part in transfers.
    pub const FILES: Self = Self(64);
    /// It tells what it has in use.
    pub const USAGE: Self = Self(128);
    /// It passes any signal on to a job that was started there.
    pub const SIGNALS: Self = Self(256);
    /// It can keep a copy of the fleet's record, and pass requests on to that record's leader.
    pub const RECORD: Self = Self(512);
    /// Its agents outlive their coordinator, and go on under the next.
    pub const ADOPTION: Self = Self(1024);
    /// Its links with [`AEGIS`](Self::AEGIS) can use AEGIS-128X2 for long frames and trailers.
    pub const WIDE_AEGIS: Self = Self(2048);
    /// They can use AEGIS-128X4 in place of that.
    pub const WIDEST_AEGIS: Self = Self(4096);

    /// The set with these bits, known to this release or not.
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// As they are sent.
    pub const fn bits(self) -> u64 {
        self.0
    }

    /// Whether this set has all of `other`.
    pub const fn covers(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

impl BitOr for Capabilities {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Config, Incarnation, Instant, Join, MemberId, MemberSet};

    type Core = crate::Core<Vec<u8>, 4, 1>;

    const NOW: Instant = Instant(0);
    const A: Capabilities = Capabilities::from_bits(1);
    const B: Capabilities = Capabilities::from_bits(1 << 63);

    fn id(index: usize) -> MemberId {
        MemberId::new(index).unwrap()
    }

    fn start(index: usize, incarnation: u64, capabilities: Capabilities) -> Core {
        let config = Config { capabilities, ..Config::new(id(index), 4) };
        Core::new(config, Incarnation(incarnation), NOW)
    }

    fn link(near: &mut Core, far: &Core) {
        let join = Join::parse(far.greeting(near.config().id).frame().head()).unwrap();
        assert_eq!(near.link_up(NOW, &join), Ok(far.config().id));
    }

    #[test]
    fn members_link_whatever_they_have_and_each_is_known_by_its_own() {
        let mut core = start(0, 1, A);
        link(&mut core, &start(1, 2, A | B));
        link(&mut core, &start(2, 3, Capabilities::NONE));

        let known = [0, 1, 2, 3].map(|index| core.capabilities(id(index)));
        assert_eq!(known, [A, A | B, Capabilities::NONE, Capabilities::NONE]);
        assert_eq!(core.members_with(A).bits(), 0b0011);
        assert_eq!(core.members_with(A | B).bits(), 0b0010);
        assert_eq!(core.members_with(Capabilities::NONE), MemberSet::first(4));
    }

    #[test]
    fn they_outlast_a_broken_link_and_change_with_a_restart() {
        let mut core = start(0, 1, A);
        link(&mut core, &start(1, 2, A));
        core.link_down(id(1));
        assert_eq!(core.capabilities(id(1)), A);

        link(&mut core, &start(1, 3, Capabilities::NONE));
        assert_eq!(core.members_with(A).bits(), 0b0001);
    }
}
