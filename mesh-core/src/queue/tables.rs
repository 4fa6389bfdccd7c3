//! What may run where. Records are only added, but for assignments, which go with their batches.

use core::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::MemberSet;
use crate::status::unpad;

/// A set of kinds of processor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Processors(pub u32);

impl Processors {
    /// A member's cores.
    pub const CPU: Self = Self(1);
    /// Its GPUs.
    pub const CUDA: Self = Self(2);
    /// Its GPUs if it has any.
    pub const ANY: Self = Self(3);

    /// Whether any is in both.
    pub const fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

/// What a version needs of a member, beyond its platform.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PlanClass {
    /// What it runs on.
    pub processors: Processors,
    /// The least compute capability, major * 10 + minor.
    pub least_cc: u32,
}

impl PlanClass {
    /// It runs on any member.
    pub const ANY: Self = Self { processors: Processors::ANY, least_cc: 0 };

    /// `any`, `cpu`, `cuda`, or that with a least compute capability: `cuda:8.6`, `cuda_86`, `sm_86`.
    pub fn parse(text: &str) -> Option<Self> {
        let class = |processors, least_cc| Some(Self { processors, least_cc });
        let least = match text {
            "any" => return Some(Self::ANY),
            "cpu" => return class(Processors::CPU, 0),
            "cuda" => return class(Processors::CUDA, 0),
            _ => text.strip_prefix("cuda").or(text.strip_prefix("sm"))?,
        };
        let least = least.trim_start_matches([':', '_', '-', '>', '=']);
        let number = |digits: &str| digits.parse::<u8>().ok().map(u32::from);
        let least_cc = match least.split_once('.') {
            Some((major, minor)) => 10 * number(major)? + number(minor).filter(|&it| it < 10)?,
            // Less would more likely be a version of CUDA.
            None => number(least).filter(|&cc| cc >= 30)?,
        };
        class(Processors::CUDA, least_cc)
    }
}

impl fmt::Display for PlanClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.processors, self.least_cc) {
            (Processors::CPU, _) => f.write_str("cpu"),
            (Processors::CUDA, 0) => f.write_str("cuda"),
            (Processors::CUDA, cc) => write!(f, "cuda:{}.{}", cc / 10, cc % 10),
            _ => f.write_str("any"),
        }
    }
}

/// A host architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Platform {
    /// As in a member's record, NUL padded.
    pub name: [u8; 16],
}

/// A kind of work, with a share of the fleet.
#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct App {
    /// NUL padded.
    pub name: [u8; 48],
    /// Its share is in proportion.
    pub weight: f64,
}

/// One way to run an app. The server has its command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Version {
    /// The index of its app.
    pub app: u16,
    /// The index of its platform, or [`ANY_PLATFORM`](Self::ANY_PLATFORM).
    pub platform: u16,
    /// What else it needs.
    pub plan_class: PlanClass,
}

impl Version {
    /// For a script.
    pub const ANY_PLATFORM: u16 = u16::MAX;
}

/// A batch that only some members may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Assignment {
    /// The batch's number. They ascend.
    pub batch: u64,
    /// The bits of a [`MemberSet`].
    pub members: u64,
}

/// A reader's own copy of the tables.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tables<'a> {
    /// Those that versions name.
    pub platforms: &'a [Platform],
    /// Those that were added or submitted to.
    pub apps: &'a [App],
    /// Of all apps.
    pub versions: &'a [Version],
    /// Of batches with work left.
    pub assignments: &'a [Assignment],
}

impl<'a> Tables<'a> {
    /// Its index.
    pub fn platform(self, name: &str) -> Option<u16> {
        (0..).zip(self.platforms).find(|(_, it)| unpad(&it.name) == name).map(|(index, _)| index)
    }

    /// Its index.
    pub fn app(self, name: &str) -> Option<u16> {
        (0..).zip(self.apps).find(|(_, it)| unpad(&it.name) == name).map(|(index, _)| index)
    }

    /// Each with its index.
    pub fn versions_of(self, app: u16) -> impl Iterator<Item = (usize, &'a Version)> {
        self.versions.iter().enumerate().filter(move |(_, version)| version.app == app)
    }

    /// The index of the version that asks most of a member and still fits it. `cc` is that of its
    /// best GPU.
    pub fn best_version(self, app: u16, platform: &str, cc: Option<u32>) -> Option<usize> {
        let platform = self.platform(platform);
        let fits = |(_, it): &(usize, &Version)| {
            (it.platform == Version::ANY_PLATFORM || Some(it.platform) == platform)
                && (it.plan_class.processors != Processors::CUDA
                    || cc >= Some(it.plan_class.least_cc))
        };
        let demands = |(_, it): &(usize, &Version)| {
            let PlanClass { processors, least_cc } = it.plan_class;
            (
                processors == Processors::CUDA,
                least_cc,
                Some(it.platform) == platform,
                processors == Processors::CPU,
            )
        };
        self.versions_of(app).filter(fits).max_by_key(demands).map(|(index, _)| index)
    }

    /// The members that may take a batch.
    pub fn members_for(self, batch: u32) -> MemberSet {
        let found = self.assignments.binary_search_by_key(&batch.into(), |it| it.batch);
        MemberSet::from_bits(found.map_or(u64::MAX, |index| self.assignments[index].members))
    }
}
