//! What a process is called: its job, and its rank in that.

use core::fmt;

/// A job, throughout its fleet. It is written as eight hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(pub u32);

/// A process within its job, from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rank(pub u32);

macro_rules! reserved_values {
    ($($type:ident),*) => {$(
        impl $type {
            /// Any.
            pub const WILDCARD: Self = Self(u32::MAX - 1);
            /// None.
            pub const INVALID: Self = Self(u32::MAX);

            /// Whether it names exactly one.
            pub const fn is_one(self) -> bool {
                self.0 < Self::WILDCARD.0
            }

            /// Whether `other` is one of those that this names.
            pub fn covers(self, other: Self) -> bool {
                other.is_one() && (self == other || self == Self::WILDCARD)
            }

            fn symbol(self) -> Option<&'static str> {
                (!self.is_one()).then_some(if self == Self::WILDCARD { "*" } else { "invalid" })
            }
        }
    )*};
}

reserved_values!(JobId, Rank);

impl Rank {
    /// Its position in the job's tables.
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

/// A process, or with wildcards several.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name {
    /// Its job.
    pub job: JobId,
    /// Its rank there.
    pub rank: Rank,
}

impl Name {
    /// Every process.
    pub const WILDCARD: Self = Self { job: JobId::WILDCARD, rank: Rank::WILDCARD };
    /// No process.
    pub const INVALID: Self = Self { job: JobId::INVALID, rank: Rank::INVALID };

    /// Whether `other` is one of the processes that this names.
    pub fn covers(self, other: Self) -> bool {
        self.job.covers(other.job) && self.rank.covers(other.rank)
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.symbol() {
            Some(symbol) => f.write_str(symbol),
            None => write!(f, "{:08x}", self.0),
        }
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.symbol() {
            Some(symbol) => f.write_str(symbol),
            None => self.0.fmt(f),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.job, self.rank)
    }
}
