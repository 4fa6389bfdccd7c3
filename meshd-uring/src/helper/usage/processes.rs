//! Adding up the processes under each of a daemon's agents.

use std::collections::{BTreeMap, HashMap};

use super::{Share, seconds};
use crate::exec::Scratch;
use crate::process::{self, Stat};

// Fields of `/proc/PID/stat`.
const PARENT: usize = 4;
/// Its own, and that of the children that it has reaped. So an exit takes nothing from the sum.
const TICKS: std::ops::RangeInclusive<usize> = 14..=17;
const RESIDENT_PAGES: usize = 24;

pub(super) fn shares(daemon: u32, gpu_memory_by_pid: &HashMap<u32, u64>) -> Vec<Share> {
    let (mut children, mut shares) = (all_by_parent(), BTreeMap::<_, Share>::new());
    for (agent, stat) in children.remove(&daemon.into()).unwrap_or_default() {
        let Some(work) = Scratch::name_held_by(agent) else { continue };
        let share = shares.entry(work.clone()).or_insert(Share { work, ..Share::default() });
        let mut pending = vec![(agent, stat)];
        while let Some((pid, stat)) = pending.pop() {
            share.busy_s += seconds(TICKS.filter_map(|number| stat.field(number)).sum());
            share.memory_bytes +=
                stat.field(RESIDENT_PAGES).unwrap_or(0) * rustix::param::page_size() as u64;
            share.gpu_memory_bytes += gpu_memory_by_pid.get(&pid).unwrap_or(&0);
            pending.extend(children.remove(&pid.into()).unwrap_or_default());
        }
    }
    shares.into_values().collect()
}

fn all_by_parent() -> HashMap<u64, Vec<(u32, Stat)>> {
    let mut children = HashMap::<_, Vec<_>>::new();
    for pid in process::all_pids() {
        if let Some(stat) = Stat::of(pid)
            && let Some(parent) = stat.field(PARENT)
        {
            children.entry(parent).or_default().push((pid, stat));
        }
    }
    children
}
