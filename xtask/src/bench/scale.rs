//! How long 64 daemons take to form a view, and to form the next when 8 of them die.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Result;
use mesh_core::MemberSet;
use mesh_rack::Rack;
use rustix::process::Signal;

use super::Bench;
use super::report::Report;
use super::spread::Spread;

pub(super) fn run(bench: &Bench, report: &mut Report) -> Result<()> {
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
