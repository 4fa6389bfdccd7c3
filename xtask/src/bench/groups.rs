//! What one group costs another: a process that joins and leaves, and the hand-over of a large state.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mesh_core::{ElementType, GroupSpec, MemberSet, Operation, Reduction};
use mesh_rack::Rack;
use meshd_base::status::Block;
use meshd_client::attached::Participant;

use super::Bench;
use super::report::Report;
use super::spread::Spread;
use crate::shell;

const MOST: Operation = Operation::AllReduce(Reduction::Max, ElementType::I64);
const TIMEOUT: Duration = Duration::from_secs(300);

pub(super) fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    report.table("two members, encrypted, over TCP | figure");
    beside_joins(bench, report)?;
    hand_over(bench, report)
}

fn join(rack: &Rack, id: usize, spec: &GroupSpec<'_>) -> Result<Participant> {
    let mut participant = Participant::join(rack.path(id), spec)?;
    participant.set_timeout(Some(TIMEOUT));
    Ok(participant)
}

/// Does `work` while both members run all-reduces of `len` bytes. It can read how many have completed.
fn beside_rounds<T>(
    rack: &Rack,
    (len, period): (usize, Option<Duration>),
    work: impl FnOnce(&dyn Fn() -> u64) -> Result<T>,
) -> Result<T> {
    let (rounds, is_over) = (AtomicU64::new(0), AtomicBool::new(false));
    let take_part = |id| -> Result<()> {
        let mut spec = GroupSpec::new("rounds", rack.everyone(), len);
        spec.period = period;
        let mut participant = join(rack, id, &spec)?;
        participant.enter()?;
        loop {
            participant.start_in_place(MOST, len, |part| part[0] = is_over.load(Relaxed).into())?;
            let outcome = participant.wait()?;
            ensure!(outcome.participants == rack.everyone(), "a participant was lost");
            rounds.fetch_max(outcome.round.0, Relaxed);
            if outcome.bytes[0] != 0 {
                return Ok(participant.close()?);
            }
        }
    };
    thread::scope(|scope| {
        let participants = [0, 1].map(|id| scope.spawn(move || take_part(id)));
        let count = || rounds.load(Relaxed);
        let done = mesh_rack::eventually("rounds", || Ok((count() > 2).then_some(())));
        let done = done.and_then(|()| work(&count));
        is_over.store(true, Relaxed);
        participants.into_iter().try_for_each(|it| it.join().expect("nobody panics")).and(done)
    })
}

fn beside_joins(bench: &Bench, report: &mut Report) -> Result<()> {
    let rack = Rack::up(&bench.programs, 2, None, "--transport=tcp")?;
    let len = if bench.smoke { 1 << 20 } else { 64 << 20 };
    let [mut alone, mut beside, mut ratio] = [(); 3].map(|()| Spread::default());
    beside_rounds(&rack, (len, None), |count| {
        let rate = |joins: bool| -> Result<f64> {
            let (began, before) = (Instant::now(), count());
            for tick in 1..=u32::try_from(bench.scaled(25))? {
                if joins {
                    join(&rack, 0, &GroupSpec::new("other", MemberSet::first(1), 8))?.enter()?;
                }
                thread::sleep((tick * Duration::from_millis(100)).saturating_sub(began.elapsed()));
            }
            Ok((count() - before) as f64 / began.elapsed().as_secs_f64())
        };
        for _ in 0..bench.turns {
            let (without, with) = (rate(false)?, rate(true)?);
            alone.add(without);
            beside.add(with);
            ratio.add(with / without);
        }
        Ok(())
    })?;
    report.row(format!(
        "all-reduces of 64 MiB a second, beside a process that joins and leaves another group ten times a second | {beside}, and {alone} alone; ratio {:.2}",
        ratio.median()
    ));
    Ok(())
}

fn hand_over(bench: &Bench, report: &mut Report) -> Result<()> {
    let rack = Rack::up(&bench.programs, 2, None, "--transport=tcp")?;
    let (len, view) =
        (if bench.smoke { 50 << 20 } else { 5 << 30 }, rack.await_view(rack.everyone())?);
    let spec = GroupSpec::new("large", MemberSet::first(1), 8).with_state(len);
    let mut donor = join(&rack, 0, &spec)?;
    donor.enter()?;
    for (index, page) in donor.state()?.chunks_mut(4096).enumerate() {
        page[..8].copy_from_slice(&index.to_le_bytes());
    }
    let (took, rounds, mut entrant, overslept) =
        beside_rounds(&rack, (8, Some(Duration::from_millis(1))), |count| {
            for id in 0..2 {
                shell::read(&mut rack.mesh(id, "status --reset"))?;
            }
            let (began, before, mut entrant) = (Instant::now(), count(), join(&rack, 1, &spec)?);
            let overslept = beside_a_sleeper(|| {
                thread::scope(|scope| {
                    let giving = scope.spawn(|| -> Result<()> {
                        while donor.round(Operation::Barrier, &[])?.participants.len() < 2 {}
                        Ok(())
                    });
                    entrant.enter()?;
                    entrant.round(Operation::Barrier, &[])?;
                    giving.join().expect("nobody panics")
                })
            })?;
            Ok((began.elapsed().as_secs_f64(), count() - before, entrant, overslept))
        })?;
    ensure!(donor.state()? == entrant.state()?, "the states differ");
    ensure!(rack.await_view(rack.everyone())? == view, "the view changed\n{}", rack.logs());
    let stall = |id| Ok(Block::open(rack.path(id))?.read()?.worst_stall.as_secs_f64() * 1e3);
    let stalls = (0..2).map(stall).collect::<Result<Vec<_>>>()?;
    report.row(format!(
        "handing over 5 GiB | {took:.1} s, with no view change; the loops' worst stalls {:.1} and {:.1} ms; a group at 1 kHz ran {:.0} rounds a second",
        stalls[0],
        stalls[1],
        rounds as f64 / took
    ));
    report.row(format!(
        "meanwhile, the worst stall of a thread that only sleeps for 1 ms at a time | {:.1} ms",
        overslept.as_secs_f64() * 1e3
    ));
    Ok(())
}

/// Returns the most that a thread overslept during `work`, which is how long the machine itself stalls.
fn beside_a_sleeper(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    const NAP: Duration = Duration::from_millis(1);
    let is_over = AtomicBool::new(false);
    let nap = || {
        let began = Instant::now();
        thread::sleep(NAP);
        (!is_over.load(Relaxed)).then(|| began.elapsed().saturating_sub(NAP))
    };
    thread::scope(|scope| {
        let sleeper = scope.spawn(|| std::iter::from_fn(nap).max().unwrap_or_default());
        let worked = work();
        is_over.store(true, Relaxed);
        worked.map(|()| sleeper.join().expect("nobody panics"))
    })
}
