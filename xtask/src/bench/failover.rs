//! How long the survivors of three members take to complete their next round.

use anyhow::{Context, Result};
use mesh_core::MemberId;
use mesh_rack::{Ledgers, Rack, monotonic_ns};
use rustix::process::Signal;

use super::Bench;
use super::report::Report;
use super::spread::Spread;

pub(super) fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    report.table("failure | dead time | noticed, ms | new view, ms | next round, ms");
    for (name, signal, dead_time, trials) in [
        ("SIGKILL", Signal::KILL, "1s", 60),
        ("SIGTERM", Signal::TERM, "1s", 30),
        ("SIGSTOP", Signal::STOP, "1s", 15),
        ("SIGSTOP", Signal::STOP, "100ms", 30),
    ] {
        let mut rack = Rack::up(
            &bench.programs,
            3,
            None,
            &format!("--dead-time={dead_time} --transport=tcp"),
        )?;
        let mut ledgers = Ledgers::start(&rack, "200us", 8)?;
        let mut stages = [(); 3].map(|()| Spread::default());
        for victim in (0..3).cycle().take(bench.scaled(trials)) {
            let times =
                trial(&mut rack, &mut ledgers, victim, signal).with_context(|| rack.logs())?;
            stages.iter_mut().zip(times).for_each(|(stage, ns)| stage.add(ns as f64 / 1e6));
        }
        let [noticed, view, round] = stages;
        report.row(format!("{name} | {dead_time} | {noticed:.2} | {view:.2} | {round:.2}"));
    }
    Ok(())
}

/// From the signal to the later survivor's loss of the member, its view, and its round.
fn trial(
    rack: &mut Rack,
    ledgers: &mut Ledgers,
    victim: usize,
    signal: Signal,
) -> Result<[u64; 3]> {
    let survivors = rack.everyone().without(MemberId::new(victim).context("no such member")?);
    let struck = monotonic_ns();
    rack.daemon(victim)?.signal(signal)?;
    let round = ledgers.await_rounds(survivors)?;
    let (mut noticed, mut view) = (0, 0);
    for member in survivors.iter() {
        let events = rack.events(member.index())?;
        let left = events.iter().rfind(|event| event["kind"] == "left").context("no event")?;
        let time = |key| left[key].as_u64().unwrap_or(0);
        (noticed, view) = (noticed.max(time("noticed_ns")), view.max(time("monotonic_ns")));
    }
    rack.start(victim)?;
    ledgers.await_rounds(rack.everyone())?;
    Ok([noticed, view, round].map(|at| at.saturating_sub(struck)))
}
