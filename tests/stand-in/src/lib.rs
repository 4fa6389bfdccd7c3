//! A stand-in for NVIDIA's driver, for tests. It refuses what the driver API documents as errors,
//! and executes PTX by translating each instruction into C.
//!
//! It has the host's memory ordering and no warps, and says nothing about a GPU's speed.

use std::fs;
use std::path::Path;

/// For `LD_LIBRARY_PATH`.
pub const DIRECTORY: &str = env!("OUT_DIR");

/// The variable that lists the GPUs, each as one of the kinds in driver/device.c: `sound,old`.
pub const GPUS: &str = "STAND_IN_GPUS";
/// The variable that holds the driver's CUDA version, as 1000 * major + 10 * minor. It is 12000.
pub const VERSION: &str = "STAND_IN_VERSION";
/// The variable that names a file. While that exists, the driver is not ready.
pub const NOT_READY: &str = "STAND_IN_NOT_READY";
/// The variable that names a file, to which the driver adds a line for each thing that it does.
pub const TRACE: &str = "STAND_IN_TRACE";

/// What follows the first word on each line of a trace that begins with `event`.
///
/// - `compile KERNELS`: it compiled PTX while so many kernels were running.
/// - `context DEVICE`
/// - `launch NAME BLOCKS`
/// - `release OFFSET READS BARRIERS`: see [`releases`].
pub fn events(trace: &Path, event: &str) -> Vec<String> {
    let text = if trace.exists() { fs::read_to_string(trace).unwrap() } else { String::new() };
    let lines = text.lines().filter_map(|line| line.strip_prefix(event)?.strip_prefix(' '));
    lines.map(String::from).collect()
}

/// What a kernel did between two of its stores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cost {
    /// The longest chain of reads of host memory in which each waits for the one before.
    pub dependent_reads: u32,
    /// Fences followed by an atomic, which is how a block arrives at a barrier.
    pub grid_barriers: u32,
}

/// For each releasing store to `offset` in host memory, the cost since the last or since the launch.
pub fn releases(trace: &Path, offset: usize) -> Vec<Cost> {
    let cost = |totals: &str| {
        let (reads, barriers) = totals.strip_prefix(&format!("{offset} "))?.split_once(' ')?;
        Some([reads, barriers].map(|number| number.parse::<u32>().expect("the driver wrote it")))
    };
    let mut last = [0; 2];
    let since_last = |totals: [u32; 2]| {
        let [reads, barriers] = std::mem::replace(&mut last, totals);
        Cost { dependent_reads: totals[0] - reads, grid_barriers: totals[1] - barriers }
    };
    events(trace, "release").iter().filter_map(|line| cost(line)).map(since_last).collect()
}
