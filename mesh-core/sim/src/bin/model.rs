//! Runs one scenario of the exhaustive check, or the usual ones.

use std::process::ExitCode;

use clap::Parser;
use mesh_sim::Scenario;

const USUAL: [&str; 9] = [
    "kill",
    "break",
    "kill --rounds=1 --scattered",
    "break --rounds=1 --scattered",
    "break kill --rounds=1 --batched",
    "accuse --rounds=1 --batched --slow-links",
    "kill restart --rounds=1 --batched --slow-links",
    "stray --rounds=1 --scattered --batched",
    "rejoin --rounds=1 --scattered --batched",
];

/// Explores every behaviour of three real cores. With no mishap, it runs the usual scenarios.
#[derive(Parser)]
#[command(name = "cargo xtask model")]
struct Options {
    #[command(flatten)]
    scenario: Scenario,
}

fn main() -> ExitCode {
    let given = Options::parse().scenario;
    let parse =
        |words: &str| Options::parse_from([""].into_iter().chain(words.split(' '))).scenario;
    let scenarios = if given.mishaps.is_empty() { USUAL.map(parse).into() } else { vec![given] };
    for scenario in scenarios {
        match scenario.clone().check() {
            Ok(states) => println!("{scenario:?}: all {states} states are clean"),
            Err(failure) => {
                eprintln!("{scenario:?}: {failure}");
                return ExitCode::FAILURE;
            }
        }
    }
    ExitCode::SUCCESS
}
