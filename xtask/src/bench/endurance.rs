//! Fleets under strain: a lossy network with busy cores, 64 members, and a program whose members die.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs::{self, File};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mesh_core::MemberSet;
use mesh_rack::{Ledgers, Network, Process, Rack, eventually};
use rustix::process::Signal;

use super::Bench;
use super::report::Report;
use super::spread::Spread;
use crate::shell;

pub(super) fn soak(bench: &Bench, report: &mut Report) -> Result<()> {
    const MEMBERS: usize = 5;
    let rack = Rack::up(&bench.programs, MEMBERS, Some(Network::new(MEMBERS)?), "")?;
    let network = rack.network.as_ref().context("no network")?;
    let (mut ledgers, view) =
        (Ledgers::start(&rack, "1ms", 8192)?, rack.await_view(rack.everyone())?);
    (0..MEMBERS)
        .try_for_each(|id| network.add_rule(id, "numgen random mod 100 < 1 counter drop"))?;
    let hog = |_| Process::start(Command::new("sha256sum").arg("/dev/zero"));
    let _hogs =
        (0..std::thread::available_parallelism()?.get()).map(hog).collect::<Result<Vec<_>>>()?;

    let seconds = bench.scaled(600);
    std::thread::sleep(Duration::from_secs(seconds as u64));
    ledgers.await_rounds(rack.everyone())?;
    ensure!(rack.await_view(rack.everyone())? == view, "a member was evicted\n{}", rack.logs());
    let dropped = (0..MEMBERS).map(|id| network.counted(id)).sum::<Result<u64>>()?;
    let rounds = ledgers.tally().0;
    report.line(format!("- {seconds} s with every core busy and {dropped} packets dropped: {rounds} rounds, no view change."));
    Ok(())
}

pub(super) fn scale(bench: &Bench, report: &mut Report) -> Result<()> {
    let (mut formed, mut views, mut reformed) =
        (Spread::default(), Spread::default(), Spread::default());
    let mut rng = fastrand::Rng::with_seed(bench.seed);
    for _ in 0..bench.turns {
        let mut rack = Rack::new(&bench.programs, 64, None, "")?;
        (0..64).try_for_each(|id| rack.start(id))?;
        let started = Instant::now();
        rack.await_view(rack.everyone())?;
        formed.add(started.elapsed().as_secs_f64());

        std::thread::sleep(Duration::from_secs(1));
        let before = rack.await_view(rack.everyone())?;
        let victims: MemberSet =
            rng.choose_multiple(rack.everyone().iter(), 8).into_iter().collect();
        let (survivors, struck) = (rack.everyone() - victims, Instant::now());
        victims.iter().try_for_each(|victim| rack.daemon(victim.index())?.signal(Signal::KILL))?;
        rack.await_view(survivors)?;
        reformed.add(struck.elapsed().as_secs_f64());
        let mut installed = BTreeSet::new();
        for member in survivors.iter() {
            let events = rack.events(member.index())?;
            installed.extend(
                events
                    .iter()
                    .filter_map(|event| event["view"].as_u64())
                    .filter(|&view| view > before),
            );
        }
        views.add(installed.len() as f64);
    }
    report.line(format!("- 64 daemons: one view {formed:.2} s after the last start."));
    report.line(format!("- 8 killed together: {views:.0} view changes, in {reformed:.2} s."));
    Ok(())
}

pub(super) fn kmeans(bench: &Bench, report: &mut Report) -> Result<()> {
    let mut rack = Rack::up(&bench.programs, 3, None, "")?;
    // Evenly spaced points, with every centroid starting at one end, take thousands of steps.
    let (mut table, input) = (String::new(), rack.path("line.csv"));
    (0..200_000).try_for_each(|row| writeln!(table, "{row}.25,{}", row % 7))?;
    fs::write(&input, table)?;
    let run =
        format!("program run kmeans --set k=60 --set iterations=4000 --input {}", input.display());
    let undisturbed = shell::read(&mut rack.mesh(1, &run))?;

    let (output, progress) = (rack.path("output"), rack.path("progress"));
    let mut command = rack.mesh(1, &run);
    let mut disturbed =
        Process::start(command.stdout(File::create(&output)?).stderr(File::create(&progress)?))?;
    let mut kills = 0;
    for victim in [0, 2].into_iter().cycle() {
        let has_all = |id| -> Result<bool> {
            let status: serde_json::Value =
                serde_json::from_str(&shell::read(&mut rack.mesh(id, "status --json"))?)?;
            Ok(status["groups"][0]["participants"].as_array().is_some_and(|ids| ids.len() == 3))
        };
        let is_over = eventually("all three in the run", || {
            Ok(if disturbed.0.try_wait()?.is_some() {
                Some(true)
            } else {
                has_all(1)?.then_some(false)
            })
        })?;
        if is_over {
            break;
        }
        rack.start(victim)?;
        rack.await_view(rack.everyone())?;
        kills += 1;
    }
    let progress = fs::read_to_string(progress)?;
    ensure!(
        kills > 0 && !progress.contains("starts again"),
        "the run did not outlive its members:\n{progress}"
    );
    ensure!(fs::read_to_string(output)? == undisturbed, "the output differs:\n{progress}");
    report.line(format!(
        "- kmeans with {kills} members killed and restarted: the same output, bit for bit."
    ));
    Ok(())
}
