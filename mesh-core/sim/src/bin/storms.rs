//! Runs a range of seeded storms on every core, and stops at the first that breaks a contract.

use std::panic;
use std::process::ExitCode;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use clap::Parser;
use mesh_sim::Coverage;

/// Drives mesh-core through seeded storms of faults.
#[derive(Parser)]
#[command(name = "cargo xtask sim")]
struct Options {
    /// How many seeds to run
    #[arg(long, default_value_t = 10_000)]
    seeds: u64,
    /// The first seed
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// Run this seed alone, and print every fault and event
    #[arg(long, conflicts_with_all = ["seeds", "from"])]
    replay: Option<u64>,
}

fn main() -> ExitCode {
    let options = Options::parse();
    if let Some(seed) = options.replay {
        mesh_sim::storm(seed, true);
        return ExitCode::SUCCESS;
    }
    let (next, end) = (AtomicU64::new(options.from), options.from.saturating_add(options.seeds));
    let coverage = Mutex::new(Coverage::default());
    let run = |seed| {
        let world = mesh_sim::storm(seed, false);
        *coverage.lock().expect("adding does not panic") += world.coverage();
    };
    let first_failure = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let fails = |&seed: &u64| panic::catch_unwind(|| run(seed)).is_err();
        seeds
            .take_while(|&seed| seed < end)
            .find(fails)
            .inspect(|_| next.store(end, Ordering::Relaxed))
    };
    let failure = thread::scope(|scope| {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(first_failure)).collect();
        workers.into_iter().filter_map(|worker| worker.join().expect("panics are caught")).min()
    });
    if let Some(seed) = failure {
        eprintln!("seed {seed} failed; see it with: cargo xtask sim --replay {seed}");
        return ExitCode::FAILURE;
    }
    print!("{}", coverage.into_inner().expect("adding does not panic"));
    println!("{} seeds from {} are clean", options.seeds, options.from);
    ExitCode::SUCCESS
}
