//! Random faults on five daemons in their own namespaces, with every stable round compared, and
//! with a job and a batch of which no two attempts may overlap.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use mesh_rack::{Ledgers, Network, Process, Rack, eventually};
use rustix::process::Signal;

use crate::attempts::Attempts;
use crate::harness::{Setup, isolated};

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
    /// Likewise, by ICMP.
    Unreachable,
    Loss,
}

const FAULTS: [Fault; 13] = [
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
    Fault::Unreachable,
    Fault::Loss,
];

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn no_stable_round_differs_or_is_lost_on_encrypted_links() -> Result<()> {
    isolated(|setup| {
        random_faults(setup, Some(Network::new(MEMBERS)?), "", Rng::with_seed(setup.seed))
    })
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn no_stable_round_differs_or_is_lost_on_plain_links() -> Result<()> {
    // Other faults than on the encrypted links.
    isolated(|setup| {
        random_faults(
            setup,
            Some(Network::new(MEMBERS)?),
            "--plain-rounds",
            Rng::with_seed(!setup.seed),
        )
    })
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn no_stable_round_differs_or_is_lost_in_shared_memory() -> Result<()> {
    isolated(|setup| random_faults(setup, None, "", Rng::with_seed(setup.seed)))
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn packet_loss_and_busy_cores_evict_nobody() -> Result<()> {
    isolated(|setup| {
        let rack = Rack::up(&setup.programs, MEMBERS, Some(Network::new(MEMBERS)?), "")?;
        let network = rack.network.as_ref().context("no network")?;
        let (mut ledgers, view) =
            (Ledgers::start(&rack, "1ms", 8192)?, rack.await_view(rack.everyone())?);
        (0..MEMBERS)
            .try_for_each(|id| network.add_rule(id, "numgen random mod 100 < 1 counter drop"))?;
        let hog = |_| Process::start(Command::new("sha256sum").arg("/dev/zero"));
        let _hogs = (0..std::thread::available_parallelism()?.get())
            .map(hog)
            .collect::<Result<Vec<_>>>()?;

        let seconds = if setup.is_long { 600 } else { 6 };
        std::thread::sleep(Duration::from_secs(seconds));
        ledgers.await_rounds(rack.everyone())?;
        ensure!(rack.await_view(rack.everyone())? == view, "a member was evicted\n{}", rack.logs());
        let dropped = (0..MEMBERS).map(|id| network.counted(id)).sum::<Result<u64>>()?;
        let rounds = ledgers.tally().0;
        ensure!(dropped > 0, "nftables dropped no packet");
        eprintln!("{seconds} s: {dropped} packets dropped, {rounds} rounds");
        Ok(())
    })
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn work_on_a_member_that_refuses_connections_ends_before_it_starts_elsewhere() -> Result<()> {
    isolated(|setup| {
        let rack = Rack::up(&setup.programs, 3, Some(Network::new(3)?), "--slots=3")?;
        let (network, _attempts) =
            (rack.network.as_ref().context("no network")?, Attempts::start(&rack)?);
        for (id, refusal) in [(1, "tcp reset"), (2, "icmp type port-unreachable")] {
            Attempts::await_both_on(&rack, id)?;
            let (jobs, tasks) = Attempts::check(&rack)?;
            network.add_rule(id, &format!("ip protocol tcp reject with {refusal}"))?;
            eventually("other attempts", || {
                Ok(Some(Attempts::check(&rack)?).filter(|now| now.0 > jobs && now.1 > tasks))
            })
            .with_context(|| {
                let log = std::fs::read_to_string(rack.path("job.log")).unwrap_or_default();
                format!(
                    "{:?} restarts after {refusal}\n{log}{}",
                    Attempts::check(&rack),
                    rack.logs()
                )
            })?;
            network.heal()?;
            rack.await_view(rack.everyone())?;
        }
        Attempts::check(&rack).map(drop)
    })
}

/// With no network the members are on one host, and only their processes have faults.
fn random_faults(setup: &Setup, network: Option<Network>, flags: &str, mut rng: Rng) -> Result<()> {
    let flags = format!("--dead-time={DEAD_TIME_MS}ms --slots=3 {flags}");
    let of_processes = |it: &&Fault| matches!(it, Fault::Daemon(_) | Fault::Participant(_));
    let kinds: Vec<_> = FAULTS.iter().filter(|it| network.is_some() || of_processes(it)).collect();
    let mut rack = Rack::up(&setup.programs, MEMBERS, network, &flags)?;
    let mut ledgers = Ledgers::start(&rack, "500us", 300_000)?;
    let mut attempts = Attempts::start(&rack)?;
    let faults = if setup.is_long { 100 } else { 15 };
    let mut left = faults;
    while left > 0 {
        let burst: Vec<_> = (0..rng.usize(1..=left.min(3)))
            .map(|_| (*kinds[rng.usize(..kinds.len())], rng.usize(..MEMBERS)))
            .collect();
        strike(&mut rack, &mut ledgers, &burst, &mut rng)
            .and_then(|()| attempts.carry_on(&rack))
            .with_context(|| format!("under {burst:?}\n{}", rack.logs()))?;
        left -= burst.len();
    }
    let (rounds, epochs) = ledgers.tally();
    let (jobs, tasks) = Attempts::check(&rack)?;
    eprintln!(
        "{faults} faults: {rounds} stable rounds in {epochs} epochs, {jobs} restarts of jobs and {tasks} of tasks"
    );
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
        let network = || rack.network.as_ref().context("no network");
        let split = |side: &dyn Fn(usize) -> usize| {
            (0..MEMBERS).try_for_each(|to| {
                network()?.block((0..MEMBERS).filter(|&from| side(from) != side(to)), to)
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
                network()?.block([(id + rng.usize(1..MEMBERS)) % MEMBERS].into_iter(), id)?
            }
            Fault::Blackout => split(&|member| member)?,
            Fault::Reset => network()?.add_rule(id, "ip protocol tcp reject with tcp reset")?,
            Fault::Unreachable => {
                network()?.add_rule(id, "ip protocol tcp reject with icmp type port-unreachable")?
            }
            Fault::Loss => network()?.add_rule(id, "numgen random mod 100 < 20 drop")?,
        }
        // Often the next comes while this one is still being repaired.
        let longest = if rng.bool() { 5 } else { 3 * DEAD_TIME_MS };
        std::thread::sleep(Duration::from_millis(rng.u64(..longest)));
    }
    rack.network.as_ref().map_or(Ok(()), Network::heal)?;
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
