//! The names of things: members, sets of them, incarnations, views, rounds and instants.

use core::fmt;
use core::ops::{Add, BitAnd, BitOr, Sub};
use core::time::Duration;

use crate::limits::MAX_MEMBERS;

/// A member's position in the roster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MemberId(u8);

impl MemberId {
    /// Member 0.
    pub const FIRST: Self = Self(0);

    /// The member at `index`, if a roster can be that long.
    #[inline]
    pub fn new(index: usize) -> Option<Self> {
        u8::try_from(index).ok().filter(|_| index < MAX_MEMBERS).map(Self)
    }

    /// Its position in the roster.
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

impl From<MemberId> for u32 {
    fn from(id: MemberId) -> u32 {
        id.0.into()
    }
}

impl fmt::Display for MemberId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A set of members. It iterates in member order.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct MemberSet(u64);

impl MemberSet {
    /// Nobody.
    pub const EMPTY: Self = Self(0);

    /// Members `0..count`.
    pub const fn first(count: usize) -> Self {
        Self(if count >= MAX_MEMBERS { u64::MAX } else { (1 << count) - 1 })
    }

    /// The set in which bit k stands for member k.
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// Bit k stands for member k.
    pub const fn bits(self) -> u64 {
        self.0
    }

    /// This set and `member`.
    #[must_use]
    pub const fn with(self, member: MemberId) -> Self {
        Self(self.0 | 1 << member.0)
    }

    /// This set less `member`.
    #[must_use]
    pub const fn without(self, member: MemberId) -> Self {
        Self(self.0 & !(1 << member.0))
    }

    /// Whether `member` is in the set.
    pub const fn contains(self, member: MemberId) -> bool {
        self.0 >> member.0 & 1 == 1
    }

    /// Whether all of `other` is in the set.
    pub const fn covers(self, other: Self) -> bool {
        other.0 & !self.0 == 0
    }

    /// How many members it has.
    pub const fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    /// Whether it has no member.
    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The member with the lowest id.
    #[inline]
    pub fn lowest(self) -> Option<MemberId> {
        MemberId::new(self.0.trailing_zeros() as usize)
    }

    /// The members, lowest id first.
    #[inline]
    pub fn iter(mut self) -> impl Iterator<Item = MemberId> + Clone {
        core::iter::from_fn(move || {
            let member = self.lowest()?;
            self = self.without(member);
            Some(member)
        })
    }

    /// The members, highest id first.
    #[inline]
    pub(crate) fn descending(mut self) -> impl Iterator<Item = MemberId> {
        core::iter::from_fn(move || {
            let member = MemberId::new(self.0.checked_ilog2()? as usize)?;
            self = self.without(member);
            Some(member)
        })
    }

    /// The members for which `keep` holds.
    #[must_use]
    #[inline]
    pub fn filter(self, mut keep: impl FnMut(MemberId) -> bool) -> Self {
        self.iter().filter(|&member| keep(member)).collect()
    }

    /// Adds `member`.
    pub const fn insert(&mut self, member: MemberId) {
        *self = self.with(member);
    }

    /// Removes `member`, and says whether it was there.
    #[inline]
    pub fn take(&mut self, member: MemberId) -> bool {
        let present = self.contains(member);
        *self = self.without(member);
        present
    }
}

impl FromIterator<MemberId> for MemberSet {
    #[inline]
    fn from_iter<I: IntoIterator<Item = MemberId>>(members: I) -> Self {
        members.into_iter().fold(Self::EMPTY, Self::with)
    }
}

impl BitAnd for MemberSet {
    type Output = Self;
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for MemberSet {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Sub for MemberSet {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl fmt::Display for MemberSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, member) in self.iter().enumerate() {
            write!(f, "{}{member}", if position == 0 { "" } else { "," })?;
        }
        Ok(())
    }
}

impl fmt::Debug for MemberSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{self}}}")
    }
}

/// One start of a member: a random number, never zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Incarnation(pub u64);

/// The identity of a view. The default, number 0, stands for no view.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ViewId {
    /// Only ascends at each member, and may skip.
    pub number: u64,
    /// Tells apart two proposals with one number.
    pub proposer: MemberId,
}

/// A round's number in its group. The first is 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Round(pub u64);

impl Round {
    pub(crate) const fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }
}

/// An unbroken stretch of a group's history, within which the round contracts hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Epoch(pub u64);

/// A reading of the host's monotonic clock, in nanoseconds from any origin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Instant(pub u64);

impl Instant {
    #[inline]
    pub(crate) const fn plus_nanos(self, span: u64) -> Self {
        Self(self.0.saturating_add(span))
    }

    /// The next tick of a clock that ticks every `period`. Timers that share ticks share wake-ups.
    pub(crate) fn next_multiple_of(self, period: Duration) -> Self {
        Self(self.0 - self.0 % nanos(period)) + period
    }
}

impl Add<Duration> for Instant {
    type Output = Self;
    #[inline]
    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(nanos(span)))
    }
}

impl Sub<Duration> for Instant {
    type Output = Self;
    #[inline]
    fn sub(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(span)))
    }
}

impl Sub for Instant {
    type Output = Duration;
    /// Zero where `earlier` is in fact later.
    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

#[inline]
pub(crate) fn nanos(span: Duration) -> u64 {
    u64::try_from(span.as_nanos()).unwrap_or(u64::MAX)
}

/// Folds `words` into one that is as random as the most random of them, and never zero.
pub(crate) fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let stir = |sum: u64, word: u64| (sum ^ word).wrapping_mul(GOLDEN_RATIO).rotate_left(29);
    words.into_iter().fold(GOLDEN_RATIO, stir).max(1)
}
