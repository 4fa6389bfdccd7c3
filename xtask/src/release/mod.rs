//! `cargo xtask release`: the latest release beside the present build. docs/compatibility.md lists
//! what it checks.

mod api;
mod builds;
mod fleet;
mod gpu;
mod libraries;
mod mixed;
mod programs;
mod reuse;
mod rolling;
mod source;
mod state;

use std::time::Instant;

use anyhow::{Result, ensure};

use builds::Builds;
pub(crate) use builds::build;

/// The latest release.
const COMMIT: &str = "f664b212b8a6fad443ba22eb7e698e635a9b262a";

type Check = fn(&Builds) -> Result<()>;

const CHECKS: [(&str, Check); 13] = [
    ("a mixed fleet runs a program", mixed::program),
    ("a mixed fleet runs a job", mixed::job),
    ("a mixed fleet runs a batch", mixed::batch),
    ("a rolling upgrade keeps a program's state", rolling::check),
    ("a program that the release built runs on new daemons", programs::released_file),
    ("a program that the new mesh builds runs on a mixed fleet", programs::present_source),
    ("a mixed fleet refuses what only new members can run", programs::new_options),
    ("each one's PTX runs under the other's runner", gpu::check),
    ("the released wheel works with new daemons", libraries::wheel),
    ("the released firmware examples work with new daemons", libraries::firmware),
    ("C built with the released header runs with the new library", libraries::c),
    ("released Rust code compiles against the new crates", api::check),
    ("a state directory that the release left opens whole", state::check),
];

/// Builds both sides, and runs the checks whose names hold `words`.
pub(crate) fn run(words: &str) -> Result<()> {
    // The present build goes first, so that the release can reuse its dependencies.
    builds::build_present()?;
    build()?;
    run_checks(words)
}

/// Runs every check on what [`build`] has made.
pub(crate) fn test() -> Result<()> {
    run_checks("")
}

fn run_checks(words: &str) -> Result<()> {
    let chosen: Vec<_> = CHECKS.iter().filter(|(name, _)| name.contains(words)).collect();
    ensure!(!chosen.is_empty(), "no check has {words:?} in its name; leave that out to run all");
    let builds = Builds::locate()?;
    let mut failed = Vec::new();
    for (name, check) in chosen {
        let start = Instant::now();
        match check(&builds) {
            Ok(()) => println!("ok      {name} ({:.1} s)", start.elapsed().as_secs_f64()),
            Err(error) => {
                println!("FAILED  {name}: {error:#}");
                failed.push(*name);
            }
        }
    }
    ensure!(failed.is_empty(), "beside the release, these fail:\n  {}", failed.join("\n  "));
    Ok(())
}
