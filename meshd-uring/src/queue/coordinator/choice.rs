//! Which task a member with room gets. No I/O.

use std::cmp::Ordering;
use std::fmt;

use bytesize::ByteSize;
use mesh_core::MemberId;
use mesh_core::queue::{Processors, Tables};
use meshd_client::control::{Demand, Holder, LeastGpu, Stock};

use crate::queue::recipe::Batch;

/// Speeds within this of the fleet's mean are noise.
const SPEED_MARGIN: f64 = 1.2;

/// What a batch's tasks take on a member.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Need {
    pub version: Option<usize>,
    pub demand: Demand,
}

/// Why a member can never run them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Obstacle {
    NotAssigned,
    NoSlots,
    TooOld,
    NoVersion,
    Gpus(u32, LeastGpu),
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotAssigned => f.write_str("is not among --on"),
            Self::TooOld => f.write_str("is too old for -n"),
            Self::NoSlots => f.write_str("has no slots"),
            Self::NoVersion => {
                f.write_str("fits the platform and plan class of no version of the app")
            }
            Self::Gpus(count, LeastGpu { memory: 0, .. }) => {
                write!(f, "has fewer GPUs than {count}")
            }
            Self::Gpus(count, least) => {
                write!(f, "has fewer GPUs of {} than {count}", ByteSize(least.memory))
            }
        }
    }
}

pub(super) fn need(
    tables: Tables<'_>,
    batch: &Batch,
    member: MemberId,
    platform: &str,
    stock: &Stock,
) -> Result<Need, Obstacle> {
    let recipe = &batch.recipe;
    if !tables.members_for(batch.id).contains(member) {
        return Err(Obstacle::NotAssigned);
    } else if stock.slots == 0 {
        return Err(Obstacle::NoSlots);
    }
    let gpus = stock
        .gpus
        .iter()
        .filter(|(gpu, _)| recipe.gpus != Some(0) && gpu.memory >= recipe.gpu_memory);
    let version = tables.best_version(batch.app, platform, gpus.map(|(gpu, _)| gpu.cc).max());
    let version = version.filter(|_| !recipe.stands_alone);
    if version.is_none() && !recipe.stands_alone {
        return Err(Obstacle::NoVersion);
    }
    let class = version.map(|version| tables.versions[version].plan_class);
    let uses_gpu =
        class.is_none_or(|it| it.processors != Processors::CPU) && !stock.gpus.is_empty();
    let least_gpu =
        LeastGpu { memory: recipe.gpu_memory, cc: class.map_or(0, |class| class.least_cc) };
    let gpus = recipe.gpus.unwrap_or(uses_gpu.into());
    if stock.free_gpus(Holder::Job, least_gpu) < gpus {
        return Err(Obstacle::Gpus(gpus, least_gpu));
    }
    // The ranks get their own.
    let gpus = if recipe.ranks.is_some() { 0 } else { gpus };
    let demand = Demand {
        holder: Holder::Task,
        processes: 1,
        oversubscribes: false,
        gpus,
        least_gpu,
        binds: false,
        has_claim: false,
        longest_run: None,
        is_nested: false,
        has_loan: false,
    };
    Ok(Need { version, demand })
}

/// A batch's next task, as one member sees it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bid {
    pub priority: i32,
    /// The time that its app has had, over the app's weight.
    pub usage: f64,
    /// In seconds, or 0 where nobody knows.
    pub size: f64,
    pub batch: u32,
}

impl Bid {
    /// The least goes first. `speed` is the member's over the fleet's mean.
    pub(super) fn order(&self, other: &Self, speed: f64) -> Ordering {
        let by_size = match speed {
            _ if self.size == 0.0 || other.size == 0.0 => Ordering::Equal,
            SPEED_MARGIN.. => other.size.total_cmp(&self.size),
            _ if speed * SPEED_MARGIN <= 1.0 => self.size.total_cmp(&other.size),
            _ => Ordering::Equal,
        };
        let by_share = self.usage.total_cmp(&other.usage);
        other
            .priority
            .cmp(&self.priority)
            .then(by_share)
            .then(by_size)
            .then(self.batch.cmp(&other.batch))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn priority_comes_before_shares_and_those_before_size_and_age() {
        let bid = |priority, usage, size, batch| Bid { priority, usage, size, batch };
        let first =
            |bids: &[Bid], speed| bids.iter().min_by(|a, b| a.order(b, speed)).unwrap().batch;
        assert_eq!(first(&[bid(0, 0.0, 9.0, 1), bid(1, 5.0, 1.0, 2)], 2.0), 2);
        assert_eq!(first(&[bid(0, 2.0, 9.0, 1), bid(0, 1.0, 1.0, 2)], 2.0), 2);
        let sizes = [bid(0, 0.0, 5.0, 1), bid(0, 0.0, 9.0, 2), bid(0, 0.0, 1.0, 3)];
        assert_eq!([1.0, 1.5, 0.5].map(|speed| first(&sizes, speed)), [1, 2, 3]);
    }
}
