//! What a batch is. It is stored as JSON, so a new field needs a default.

use std::ffi::OsString;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result};
use mesh_core::{MemberId, MemberSet};
use serde::{Deserialize, Serialize};

use crate::after::{Prerequisite, Verdict};
use crate::exec::AttributeList;
use crate::files::kept::Kept;
use crate::files::manifest::Hash;
use crate::files::store::Hold;
use crate::supervise::line::find_host;

/// Tasks in a batch.
pub(crate) const MAX_TASKS: u32 = 100_000_000;
/// Bytes in a task's line.
pub(crate) const MAX_TASK_LINE: usize = 64 << 10;
/// The app of batches that name none.
pub(crate) const DEFAULT_APP: &str = "default";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Recipe {
    pub tasks: Tasks,
    pub app: String,
    pub priority: i32,
    pub deadline: Option<Duration>,
    pub estimate: Option<Duration>,
    pub retries: Option<u32>,
    pub is_reliable: bool,
    /// The bits of the members that may take it.
    pub on: Option<u64>,
    /// Those members' entries in the roster, in order, which outlast a change of their ids.
    #[serde(default)]
    pub on_hosts: Vec<String>,
    pub gpus: Option<u32>,
    pub gpu_memory: u64,
    pub grace: Duration,
    /// With `--sync`, a name for the batch's copies. Without `synced`, the queue's member has a copy
    /// of that name, as in the first release.
    pub snapshot: Option<String>,
    #[serde(default)]
    pub synced: Option<Synced>,
    #[serde(default)]
    pub kept: Kept,
    /// Its app had no version when it came, so its own words are its command for good.
    pub stands_alone: bool,
    /// In the fleet's record, the member that starts its id.
    #[serde(default)]
    pub member: Option<usize>,
    /// The number that ends its id, where it has brought one from a member's own queue that is not its key.
    #[serde(default)]
    pub number: Option<u32>,
    /// Which batch of which such queue it was.
    #[serde(default)]
    pub joined_as: Option<String>,
    #[serde(default)]
    pub name: Option<String>,
    /// With `-n`, each task is a job of so many.
    #[serde(default)]
    pub ranks: Option<u32>,
    #[serde(default)]
    pub after: Vec<Prerequisite>,
    /// On those, once there is one.
    #[serde(default)]
    pub verdict: Option<Verdict>,
    /// How many tasks were cancelled alone. The database counts them as failed.
    #[serde(default)]
    pub cancelled: u32,
}

/// What users call a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct BatchId {
    /// The one that took the submission, as it was numbered then.
    pub member: usize,
    pub number: u32,
}

impl BatchId {
    pub(crate) fn origin(self) -> MemberId {
        MemberId::new(self.member).expect("it was checked")
    }
}

impl FromStr for BatchId {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = |(member, number): (&str, &str)| {
            let member = MemberId::new(member.parse().ok()?)?.index();
            Some(Self { member, number: number.parse().ok()? })
        };
        text.trim().split_once('-').and_then(parse).context("a batch's id is like 0-17")
    }
}

impl fmt::Display for BatchId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.member, self.number)
    }
}

/// A batch's snapshot, which the store of the queue's member holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Synced {
    /// Its own, and the one as its directory's latest.
    pub holds: Vec<Hold>,
    pub manifest: Hash,
    /// What it was taken of, for `--resync`.
    pub host: String,
    pub root: OsString,
    pub includes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Tasks {
    /// They ascend.
    Array(Vec<Run>),
    /// They are in the database.
    Lines,
    /// The last name's values change fastest.
    Grid(Vec<(String, Vec<String>)>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Run {
    pub first: u64,
    pub step: u64,
    pub count: u64,
}

pub(super) struct Batch {
    /// Its key in the database.
    pub id: u32,
    pub name: BatchId,
    /// Its index in the tables.
    pub app: u16,
    pub recipe: Recipe,
    /// Its directory, variables and arguments.
    pub attributes: AttributeList,
    pub has_command: bool,
    /// An earlier server had it, and a member that can start it may be yet to return.
    pub is_resumed: bool,
}

/// The pieces of an argument between its `{{}}`s, each of which stands for `{}`.
pub(crate) fn around_escapes(word: &[u8]) -> impl Iterator<Item = &[u8]> {
    const ESCAPE: &[u8] = b"{{}}";
    let mut rest = Some(word);
    std::iter::from_fn(move || {
        let text = rest?;
        let at = text.windows(ESCAPE.len()).position(|it| it == ESCAPE);
        rest = at.map(|at| &text[at + ESCAPE.len()..]);
        Some(&text[..at.unwrap_or(text.len())])
    })
}

impl Recipe {
    /// For the batch with that key, at the server of member `own`.
    pub(super) fn batch_id(&self, key: u32, own: MemberId) -> BatchId {
        BatchId { member: self.member.unwrap_or(own.index()), number: self.number.unwrap_or(key) }
    }

    pub(super) fn name_hosts(&mut self, roster: &[String]) {
        let members = MemberSet::from_bits(self.on.unwrap_or(0)).iter();
        self.on_hosts = members.filter_map(|member| roster.get(member.index()).cloned()).collect();
    }

    /// Gives `on` the ids that its hosts have now.
    pub(super) fn find_hosts(&mut self, roster: &[String]) {
        let Some(ids) = self.on.filter(|_| !self.on_hosts.is_empty()) else { return };
        let find = |(id, host): (MemberId, &String)| find_host(roster, id.index(), host);
        let found = MemberSet::from_bits(ids).iter().zip(&self.on_hosts).filter_map(find);
        self.on = Some(found.collect::<MemberSet>().bits());
    }
}

impl Tasks {
    /// Lines are counted as they are read.
    pub(crate) fn count(&self) -> u64 {
        match self {
            Self::Array(runs) => runs.iter().fold(0, |sum, run| run.count.saturating_add(sum)),
            Self::Lines => 0,
            Self::Grid(axes) => axes
                .iter()
                .fold(1, |product, (_, values)| product.saturating_mul(values.len() as u64)),
        }
    }

    /// What users call the task at `index`.
    pub(super) fn number(&self, index: u32) -> u64 {
        let mut index = u64::from(index);
        for run in self.runs() {
            if index < run.count {
                return run.first + index * run.step;
            }
            index -= run.count;
        }
        index + 1
    }

    pub(super) fn index(&self, number: u64) -> Option<u32> {
        let Self::Array(runs) = self else { return number.checked_sub(1)?.try_into().ok() };
        let at = runs.iter().rposition(|run| run.first <= number)?;
        let index = runs[..at].iter().map(|run| run.count).sum::<u64>()
            + (number - runs[at].first) / runs[at].step;
        index.try_into().ok().filter(|&index| self.number(index) == number)
    }

    fn runs(&self) -> &[Run] {
        if let Self::Array(runs) = self { runs } else { &[] }
    }

    /// Each name of the grid with its value for the task at `index`.
    pub(super) fn point(&self, index: u32) -> Vec<(String, String)> {
        let Self::Grid(axes) = self else { return Vec::new() };
        let mut rest = index as usize;
        let mut pick = |(name, values): &(String, Vec<String>)| {
            let value = values[rest % values.len()].clone();
            rest /= values.len();
            (name.clone(), value)
        };
        let mut point: Vec<_> = axes.iter().rev().map(&mut pick).collect();
        point.reverse();
        point
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_and_indices_name_the_same_tasks() {
        let array = Tasks::Array(vec![
            Run { first: 0, step: 5, count: 2 },
            Run { first: 7, step: 1, count: 2 },
        ]);
        assert_eq!([0, 1, 2, 3].map(|index| array.number(index)), [0, 5, 7, 8]);
        assert_eq!(
            [0, 5, 8, 3, 6, 9].map(|number| array.index(number)),
            [Some(0), Some(1), Some(3), None, None, None]
        );
        assert_eq!((Tasks::Lines.number(0), Tasks::Lines.index(0)), (1, None));
    }
}
