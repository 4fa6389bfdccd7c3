//! PyTorch on mesh: collectives and training steps beside Gloo's, and the pause after a kill.

use std::process::Command;

use anyhow::{Context, Result};
use mesh_rack::Rack;
use serde_json::Value;

use super::Bench;
use super::report::Report;
use super::spread::Spread;
use crate::shell;
use crate::{python, root};

/// A name, the bytes, and the rounds in a turn. Gloo's turn often leaves both ranks on one core, and a turn
/// has to outlast the kernel's spreading them again.
const TENSORS: [(&str, usize, usize); 3] =
    [("64 B", 64, 3000), ("1 MiB", 1 << 20, 50), ("25 MiB", 25 << 20, 4)];
/// A name, the width of eight layers, and the steps in a turn.
const MODELS: [(&str, usize, usize); 2] = [("130 KiB", 64, 100), ("32 MiB", 1024, 5)];

pub(super) fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    report.table("between two ranks, µs | mesh, on two members | Gloo | ratio | mesh, on one member | Gloo | ratio");
    collectives(bench, report)?;
    report.table("a training step on two members, ms | Replicas | DDP on Gloo | ratio");
    steps(bench, report)?;
    report.table(
        "one of three ranks is lost, ms | killed | a usual step | until both survivors are through",
    );
    kills(bench, report)
}

fn job(rack: &Rack, flags: &str, script: &str) -> Command {
    let mut job = rack.mesh(0, &format!("run --timeout=280s {flags}"));
    job.arg(python::with_torch()).arg(root().join("xtask/peers").join(script));
    job
}

fn beside(turns: &[[f64; 2]], digits: usize) -> String {
    let [mesh, gloo]: [Spread; 2] = [0, 1].map(|side| turns.iter().map(|it| it[side]).collect());
    let ratio: Spread = turns.iter().map(|[mesh, gloo]| mesh / gloo).collect();
    format!("{mesh:.digits$} | {gloo:.digits$} | {:.2}", ratio.median())
}

fn collectives(bench: &Bench, report: &mut Report) -> Result<()> {
    let rack = Rack::up(&bench.programs, 2, None, "--transport=tcp --slots=2")?;
    let [apart, together] =
        ["--map-by=node", "--map-by=slot"].map(|map| -> Result<Vec<Vec<Vec<[f64; 2]>>>> {
            let mut job = job(&rack, &format!("-n 2 {map}"), "collectives.py");
            job.arg(bench.turns.to_string());
            job.args(TENSORS.map(|(_, bytes, rounds)| {
                format!("{}:{}", bench.scaled(bytes).next_multiple_of(8), bench.scaled(rounds))
            }));
            Ok(serde_json::from_str(&shell::read(&mut job)?)?)
        });
    let operations = ["all-reduce", "all-gather", "reduce-scatter"];
    for ((operation, apart), together) in operations.iter().zip(apart?).zip(together?) {
        for (((size, ..), apart), together) in TENSORS.iter().zip(apart).zip(together) {
            report.row(format!(
                "{operation} {size} | {} | {}",
                beside(&apart, 0),
                beside(&together, 0)
            ));
        }
    }
    Ok(())
}

fn steps(bench: &Bench, report: &mut Report) -> Result<()> {
    let rack = Rack::up(&bench.programs, 2, None, "--transport=tcp --slots=1")?;
    let mut job = job(&rack, "-n 2", "training.py");
    job.args(["steps", &bench.turns.to_string()]);
    job.args(
        MODELS.map(|(_, width, steps)| format!("{}:{}", bench.scaled(width), bench.scaled(steps))),
    );
    for ((size, ..), line) in MODELS.iter().zip(shell::read(&mut job)?.lines()) {
        let turns: Vec<_> = serde_json::from_str(line)?;
        report.row(format!("{size} of gradients | {}", beside(&turns, 1)));
    }
    Ok(())
}

fn kills(bench: &Bench, report: &mut Report) -> Result<()> {
    let cases = [
        ("the exception from an all-reduce", "fixed", "rank"),
        ("the next step under Replicas", "replicas", "rank"),
        ("the same", "replicas", "daemon"),
        ("the next step under torchft", "torchft", "rank"),
    ];
    for (name, way, victim) in cases {
        let turns: Vec<_> =
            (0..bench.turns).map(|_| kill(bench, way, victim)).collect::<Result<_>>()?;
        let [step, pause]: [Spread; 2] = [0, 1].map(|at| turns.iter().map(|it| it[at]).collect());
        report.row(format!("{name} | its {victim} | {step:.1} | {pause:.1}"));
    }
    Ok(())
}

/// A usual step, and the time from the kill to the later survivor's next.
fn kill(bench: &Bench, way: &str, victim: &str) -> Result<[f64; 2]> {
    let rack = Rack::up(&bench.programs, 3, None, "--transport=tcp --slots=1")?;
    let mut job = job(&rack, "-n 3 --keep-going", "training.py");
    let file = tempfile::NamedTempFile::new()?;
    job.args(["kill", way, victim, &bench.scaled(100).to_string()]).arg(file.path());
    // The job fails, with its rank.
    let ended = job.output()?;
    let killed = std::fs::read_to_string(&file)?.parse::<f64>();
    let lines: Vec<Value> =
        serde_json::Deserializer::from_slice(&ended.stdout).into_iter().flatten().collect();
    let all = |key| lines.iter().filter_map(|line| line[key].as_f64()).collect::<Vec<_>>();
    let figures = match (killed, &all("resumed")[..]) {
        (Ok(killed), &[first, second]) => Some([all("step")[0], first.max(second) - killed]),
        _ => None,
    };
    figures
        .with_context(|| format!("{way} did not go on: {}", String::from_utf8_lossy(&ended.stderr)))
}
