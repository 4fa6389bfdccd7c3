//! Rounds to a clock: their tails beside a bare loop, a late member, and what watching them costs.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use mesh_rack::Rack;
use serde_json::Value;

use super::Bench;
use super::contenders::{Contenders, json_line};
use super::report::Report;
use super::spread::Spread;
use crate::root;
use crate::shell::{self, limited};

pub(super) fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    ten_kilohertz(bench, report)?;
    report.table("case | figure");
    [recording, one_late_round, a_pause].iter().try_for_each(|case| case(bench, report))
}

fn embedded_pair(bench: &Bench, flags: &str) -> Result<Value> {
    let mut mesh = limited(300, bench.programs.join("mesh"));
    mesh.args("--local 2 bench rounds --json --transport tcp".split(' '))
        .args(flags.split_whitespace());
    json_line(mesh.env("CUDA_VISIBLE_DEVICES", ""), 2)
}

fn number(value: &Value) -> Result<f64> {
    value.as_f64().context("a figure is missing")
}

/// A minute each, in turns. Embedded nodes are started by two daemons, which then idle on the same
/// cores. Their heartbeats reach a round in a thousand, so the bare loop runs both with and without.
fn ten_kilohertz(bench: &Bench, report: &mut Report) -> Result<()> {
    let (rounds, peers) = (bench.scaled(100_000), Contenders::build(&bench.programs, None)?);
    let bare = || {
        let mut bare = limited(300, peers.program("bare"));
        json_line(bare.args(["sockets", "64", &rounds.to_string(), "100"]), 2)
    };
    let paced = |links| embedded_pair(bench, &format!("--period 100us --rounds {rounds} {links}"));
    let turn = |_| {
        let beside_daemons = Rack::up(&bench.programs, 2, None, "").and_then(|_idle| bare())?;
        Ok([bare()?, beside_daemons, paced("--plain-rounds")?, paced("")?])
    };
    let turns: Vec<_> = (0..if bench.smoke { 1 } else { 6 }).map(turn).collect::<Result<_>>()?;

    report.table("64 B at 10 kHz, µs | p50 | p99.9 | p99.99 | worst | p99.9 / bare, beside daemons | / alone");
    let names =
        ["bare sockets, alone", "beside two idle daemons", "mesh, plain", "mesh, encrypted"];
    for (index, name) in names.into_iter().enumerate() {
        let figure =
            |key| turns.iter().map(|turn| number(&turn[index][key])).collect::<Result<Spread>>();
        let ratio = |peer: usize| {
            let of = |turn: &[Value; 4]| {
                Ok(number(&turn[index]["p999_us"])? / number(&turn[peer]["p999_us"])?)
            };
            turns.iter().map(of).collect::<Result<Spread>>().map(|ratios| ratios.median())
        };
        let [p50, p999, p9999, worst] = ["p50_us", "p999_us", "p9999_us", "max_us"].map(figure);
        report.row(format!(
            "{name} | {} | {} | {} | {} | {:.2} | {:.2}",
            p50?,
            p999?,
            p9999?,
            worst?,
            ratio(1)?,
            ratio(0)?
        ));
    }
    Ok(())
}

fn recording(bench: &Bench, report: &mut Report) -> Result<()> {
    let (mut times, mut shares) = (Spread::default(), Spread::default());
    for _ in 0..bench.turns {
        let run =
            embedded_pair(bench, &format!("--plain-rounds --rounds {}", bench.scaled(20_000)))?;
        let recording = number(&run["recording_us"])?;
        times.add(1e3 * recording);
        shares.add(100.0 * recording / number(&run["p50_us"])?);
    }
    report.row(format!("the tails and the recorder in a 64 B round of two | {times} ns, which is {shares:.2}% of it"));
    Ok(())
}

/// Runs the counter with member 1 held up once. Returns the round of that, the tail of member 1 as
/// member 0 has it, and the trace's events.
fn hold_up(
    bench: &Bench,
    members: usize,
    [steps, micros]: [u64; 2],
    flags: &str,
) -> Result<(u64, Value, Vec<Value>)> {
    let (rack, step) = (Rack::up(&bench.programs, members, None, "")?, steps / 2);
    let settings = format!(
        "--set steps={steps} --set late_on=1 --set late_step={step} --set late_us={micros}"
    );
    let mut run = rack.mesh(0, &format!("program run --sms 1 {settings} {flags}"));
    let output = shell::read(run.arg(root().join("tests/data/counter.cu")))?;
    let row: Vec<f64> = output.trim().split(',').map(str::parse).collect::<Result<_, _>>()?;
    ensure!(row[..2] == [steps as f64, 0.0], "steps were lost: {output}");
    let json = |words| -> Result<Value> {
        Ok(serde_json::from_str(&shell::read(&mut rack.mesh(0, words))?)?)
    };
    let (tail, trace) = (
        json("status --json --no-usage")?["tails"][1].take(),
        json("trace")?["traceEvents"].take(),
    );
    // The first round only finds out who is there.
    Ok((step + 2, tail, serde_json::from_value(trace)?))
}

fn one_late_round(bench: &Bench, report: &mut Report) -> Result<()> {
    let [mut by_status, mut by_trace] = [0; 2];
    for _ in 0..bench.turns {
        let (round, tail, events) = hold_up(bench, 2, [10_000, 5000], "")?;
        let latest = &events.last().context("the trace is empty")?["args"];
        by_status += usize::from(tail["member"] == 1 && tail["worst_round"] == round);
        by_trace += usize::from(latest["member"] == 1 && latest["round"] == round);
    }
    report.row(format!(
        "one member late by 5 ms, once in 10,000 rounds | of {} runs, the status named it and the round in {by_status}, and the trace in {by_trace}",
        bench.turns
    ));
    Ok(())
}

fn a_pause(bench: &Bench, report: &mut Report) -> Result<()> {
    let (mut lacking, mut kept) = (Spread::default(), Spread::default());
    for _ in 0..bench.turns {
        let (_, _, events) = hold_up(bench, 3, [400, 50_000], "--period 1ms --deadline 500us")?;
        let lane = |member: u64| {
            events.iter().filter(move |it| it["pid"] == member + 1 && it["ph"] == "X")
        };
        // The run ends with its first finisher, so the others may not record the last rounds.
        let last_of = |member| lane(member).filter_map(|it| it["args"]["round"].as_u64()).max();
        let last = (0..3).map(last_of).min().flatten().context("a member has no rounds")?;
        let without_it = |member| -> BTreeSet<_> {
            let lacks = |args: &&Value| {
                args["skipped"].as_array().is_some_and(|ids| ids.contains(&1.into()))
            };
            lane(member)
                .map(|it| &it["args"])
                .filter(lacks)
                .filter_map(|args| args["round"].as_u64())
                .filter(|&round| round < last)
                .collect()
        };
        let rounds = Vec::from_iter(without_it(0));
        ensure!(
            (1..3).all(|member| without_it(member) == without_it(0)),
            "members differ on who was skipped"
        );
        let pause = rounds.chunk_by(|one, next| one + 1 == *next).max_by_key(|run| run.len());
        let pause = pause.context("nobody was skipped")?;
        let start =
            |round| lane(0).find(|it| it["args"]["round"] == round).context("it did not return");
        let took =
            number(&start(pause[pause.len() - 1] + 1)?["ts"])? - number(&start(pause[0])?["ts"])?;
        lacking.add(pause.len() as f64);
        kept.add(took / pause.len() as f64);
    }
    report.row(format!(
        "one of 3 paused for 50 ms at 1 kHz, and skipped | {lacking:.0} rounds lack it, the same on all, at {kept} µs each"
    ));
    Ok(())
}
