//! The Python package: what a call costs, and a tensor's all-reduce beside Gloo's.

use anyhow::Result;
use mesh_rack::Rack;

use super::Bench;
use super::contenders::figures;
use super::report::Report;
use super::spread::Spread;
use crate::shell::{self, limited};
use crate::{python, root};

/// A name, the bytes, and the rounds in a turn. The second is the example's gradient.
const TENSORS: [(&str, usize, usize); 4] = [
    ("64 B", 64, 1000),
    ("16.4 KiB", 16_768, 1000),
    ("1 MiB", 1 << 20, 100),
    ("25 MiB", 25 << 20, 6),
];

pub(super) fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    calls(bench, report)?;
    report.table("all-reduce of a tensor between two, µs | mesh | Gloo, in the clear | ratio");
    beside_gloo(bench, report, "encrypted over TCP", "--transport=tcp")?;
    beside_gloo(bench, report, "in shared memory", "")
}

fn calls(bench: &Bench, report: &mut Report) -> Result<()> {
    let rack = Rack::up(&bench.programs, 1, None, "--poll=spin --cpu=0")?;
    let rounds = bench.scaled(50_000).to_string();
    let in_rust = format!("bench rounds --json --mode attached --op allreduce --rounds {rounds}");
    let mut script = limited(300, python::program("python"));
    script.arg(root().join("xtask/peers/calls.py")).arg(rack.path(0)).args(["1", &rounds]);
    let turn = |_| -> Result<(f64, Vec<(String, f64)>)> {
        let rust = figures(&mut rack.mesh(0, &in_rust), 1)?[0];
        Ok((rust, serde_json::from_str(&shell::read(&mut script)?)?))
    };
    let turns: Vec<_> = (0..bench.turns).map(turn).collect::<Result<_>>()?;

    report.table("64 B in a group of one, µs | the whole round | more than from Rust");
    let rust: Spread = turns.iter().map(|(rust, _)| *rust).collect();
    report.row(format!("an all-reduce from Rust | {rust:.2} | "));
    for (index, (name, _)) in turns[0].1.iter().enumerate() {
        let whole: Spread = turns.iter().map(|(_, calls)| calls[index].1).collect();
        let own: Spread = turns.iter().map(|(rust, calls)| calls[index].1 - rust).collect();
        report.row(format!("`{name}` | {whole:.2} | {own:.2}"));
    }
    Ok(())
}

fn beside_gloo(bench: &Bench, report: &mut Report, links: &str, flags: &str) -> Result<()> {
    let rack = Rack::up(&bench.programs, 2, None, flags)?;
    let [mut first, mut second] = [0, 1].map(|rank: usize| {
        let mut script = limited(900, python::with_torch());
        script.arg(root().join("xtask/peers/gloo.py")).arg(rank.to_string());
        script.args([rack.path("store"), rack.path(rank)]).arg(bench.turns.to_string());
        script.args(TENSORS.map(|(_, bytes, rounds)| format!("{bytes}:{}", bench.scaled(rounds))));
        script.env("GLOO_SOCKET_IFNAME", "lo");
        script
    });
    let output = std::thread::scope(|scope| {
        let other = scope.spawn(|| shell::read(&mut second));
        let output = shell::read(&mut first);
        other.join().expect("reading does not panic").and(output)
    })?;
    let times: Vec<Vec<[f64; 2]>> = serde_json::from_str(&output)?;
    for ((name, ..), turns) in TENSORS.iter().zip(times) {
        let [mesh, gloo]: [Spread; 2] =
            [0, 1].map(|side| turns.iter().map(|turn| turn[side]).collect());
        let ratio: Spread = turns.iter().map(|[mesh, gloo]| mesh / gloo).collect();
        report.row(format!("{name}, {links} | {mesh} | {gloo} | {:.2}", ratio.median()));
    }
    Ok(())
}
