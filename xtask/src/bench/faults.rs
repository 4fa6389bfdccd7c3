//! Random faults on five daemons in their own namespaces, with every stable round compared.

use std::time::Duration;

use anyhow::{Context, Result};
use fastrand::Rng;
use mesh_rack::{Ledgers, Network, Rack};
use rustix::process::Signal;

use super::Bench;
use super::report::Report;

const MEMBERS: usize = 5;
const DEAD_TIME_MS: u64 = 200;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Daemon(Signal),
    Participant(Signal),
    /// The member hears nobody, and nobody hears it.
    Isolate,
    Split,
    OneWay,
    Blackout,
    /// Its connections are reset, and new ones refused.
    Reset,
    Loss,
}

const FAULTS: [Fault; 12] = [
    Fault::Daemon(Signal::KILL),
    Fault::Daemon(Signal::KILL),
    Fault::Daemon(Signal::TERM),
    Fault::Daemon(Signal::STOP),
    Fault::Participant(Signal::KILL),
    Fault::Participant(Signal::STOP),
    Fault::Isolate,
    Fault::Split,
    Fault::OneWay,
    Fault::Blackout,
    Fault::Reset,
    Fault::Loss,
];

pub(super) fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    let (mut rng, count) = (Rng::with_seed(bench.seed), if bench.smoke { 30 } else { 200 });
    // Half the faults strike each kind of link.
    for (links, plain) in [("encrypted", ""), ("plain", "--plain-rounds")] {
        let flags = format!("--dead-time={DEAD_TIME_MS}ms {plain}");
        let mut rack = Rack::up(&bench.programs, MEMBERS, Some(Network::new(MEMBERS)?), &flags)?;
        let mut ledgers = Ledgers::start(&rack, "500us", 300_000)?;
        let (faults, mut left) = (count / 2, count / 2);
        while left > 0 {
            let burst = rng.usize(1..=left.min(3));
            let burst: Vec<_> = (0..burst)
                .map(|_| (FAULTS[rng.usize(..FAULTS.len())], rng.usize(..MEMBERS)))
                .collect();
            strike(&mut rack, &mut ledgers, &burst, &mut rng)
                .with_context(|| format!("under {burst:?}\n{}", rack.logs()))?;
            left -= burst.len();
        }
        let (rounds, epochs) = ledgers.tally();
        report.line(format!("- {faults} faults on {links} links: {rounds} stable rounds in {epochs} epochs; none differing, lost or repeated; no hang."));
    }
    Ok(())
}

/// The faults overlap. Then all is healed, and all five must run rounds again.
fn strike(
    rack: &mut Rack,
    ledgers: &mut Ledgers,
    burst: &[(Fault, usize)],
    rng: &mut Rng,
) -> Result<()> {
    for &(fault, id) in burst {
        let network = rack.network.as_ref().context("no network")?;
        let split = |side: &dyn Fn(usize) -> usize| {
            (0..MEMBERS).try_for_each(|to| {
                network.block((0..MEMBERS).filter(|&from| side(from) != side(to)), to)
            })
        };
        match fault {
            Fault::Daemon(signal) => rack.daemon(id)?.signal(signal)?,
            Fault::Participant(signal) => {
                ledgers.participants[id].as_ref().context("none")?.signal(signal)?
            }
            Fault::Isolate => split(&|member| usize::from(member == id))?,
            Fault::Split => {
                let sides = rng.usize(..);
                split(&|member| sides >> member & 1)?;
            }
            Fault::OneWay => {
                network.block([(id + rng.usize(1..MEMBERS)) % MEMBERS].into_iter(), id)?
            }
            Fault::Blackout => split(&|member| member)?,
            Fault::Reset => network.add_rule(id, "ip protocol tcp reject with tcp reset")?,
            Fault::Loss => network.add_rule(id, "numgen random mod 100 < 20 drop")?,
        }
        // Often the next comes while this one is still being repaired.
        let longest = if rng.bool() { 5 } else { 3 * DEAD_TIME_MS };
        std::thread::sleep(Duration::from_millis(rng.u64(..longest)));
    }
    rack.network.as_ref().context("no network")?.heal()?;
    for &(fault, id) in burst {
        match fault {
            Fault::Daemon(Signal::STOP) => rack.daemon(id)?.signal(Signal::CONT)?,
            Fault::Daemon(_) => rack.start(id)?,
            Fault::Participant(Signal::STOP) => {
                ledgers.participants[id].as_ref().context("none")?.signal(Signal::CONT)?
            }
            Fault::Participant(_) => ledgers.restart(rack, id)?,
            _ => {}
        }
    }
    ledgers.await_rounds(rack.everyone()).map(drop)
}
