//! The queue and detached jobs on three members that all hold the record.

use std::fs;
use std::time::Instant;

use anyhow::{Result, ensure};
use mesh_rack::{Rack, eventually, memory};
use rustix::process::Signal;

use super::Bench;
use super::launch::time;
use super::queue::{quiet, write_lines};
use super::report::Report;
use super::spread::Spread;

pub(super) fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    report.table("case | figure");
    [processes, workers, failover, line].iter().try_for_each(|case| case(bench, report))
}

/// Member 0 leads.
fn rack(bench: &Bench) -> Result<Rack> {
    let rack = Rack::up(&bench.programs, 3, None, "--slots=2")?;
    time(&mut quiet(&rack, "mesh queue submit --wait -- true"))?;
    ensure!(rack.await_voters()? == 0, "another member leads");
    Ok(rack)
}

fn processes(bench: &Bench, report: &mut Report) -> Result<()> {
    let (rack, count) = (rack(bench)?, bench.scaled(2000));
    write_lines(&rack, count, |number| number.to_string())?;
    for (on, slots, place) in [
        ("0,1,2", 6, "the six slots of all"),
        ("0", 2, "two slots of the leader"),
        ("1", 2, "two slots of another member"),
    ] {
        let (mut times, mut ratios) = (Spread::default(), Spread::default());
        let submit =
            format!("mesh queue submit --wait --on {on} --each-line lines -- /bin/true {{}}");
        for _ in 0..bench.turns {
            let ours = time(&mut quiet(&rack, &submit))?;
            ensure!(rack.latest_batch()?["succeeded"] == count, "not all tasks succeeded");
            times.add(ours / 1e3);
            ratios.add(
                ours / time(&mut quiet(&rack, &format!("xargs -a lines -P{slots} -n1 /bin/true")))?,
            );
        }
        report.row(format!("{count} runs of `/bin/true` on {place} | {times:.2} s, which is {ratios:.2} of `xargs -P{slots}`"));
    }
    Ok(())
}

fn workers(bench: &Bench, report: &mut Report) -> Result<()> {
    let (mut rack, count) = (rack(bench)?, bench.scaled(1_000_000));
    for (member, place) in [(0, "the leader"), (1, "another member")] {
        let (_workers, mut rates) =
            ([rack.start_worker(member)?, rack.start_worker(member)?], Spread::default());
        for _ in 0..bench.turns.min(3) {
            let took = time(&mut quiet(
                &rack,
                &format!("mesh queue submit --wait --app echo --array 1-{count}"),
            ))?;
            let batch = rack.latest_batch()?;
            ensure!(batch["succeeded"] == count, "not all tasks succeeded");
            rates.add(count as f64 / took);
        }
        report.row(format!("{count} empty tasks through two long-lived workers on {place} | {rates:.0} thousand a second"));
    }
    rack.daemons[2] = None;
    eventually("the removal", || Ok(fs::remove_dir_all(rack.state.path().join("2")).ok()))?;
    let start = Instant::now();
    rack.start(2)?;
    rack.await_view(rack.everyone())?;
    rack.await_voters()?;
    let (took, tasks) = (start.elapsed().as_secs_f64(), 2 * bench.turns.min(3) * count);
    let peak = |id| anyhow::Ok(memory(rack.queue_server(id)?, "VmHWM")? as f64 / 1024.0);
    report.row(format!(
        "after those {tasks} tasks, a member with an empty disk | votes after {took:.1} s. Its server's peak is {:.0} MiB, and the leader's {:.0} MiB",
        peak(2)?,
        peak(0)?
    ));
    Ok(())
}

fn failover(bench: &Bench, report: &mut Report) -> Result<()> {
    let mut rack = rack(bench)?;
    for (name, signal, trials) in
        [("SIGKILL", Signal::KILL, 30), ("SIGSTOP, with a dead time of 1 s,", Signal::STOP, 9)]
    {
        let mut times = Spread::default();
        for _ in 0..if bench.smoke { 1 } else { trials } {
            let (leader, start) = (rack.await_voters()?, Instant::now());
            rack.daemon(leader)?.signal(signal)?;
            let mut submit = quiet(&rack, "mesh queue submit --app echo");
            submit.env("MESH_DIR", rack.path((leader + 1) % 3));
            eventually("a submission", || Ok(time(&mut submit).ok()))?;
            times.add(start.elapsed().as_secs_f64() * 1e3);
            rack.start(leader)?;
            rack.await_view(rack.everyone())?;
        }
        report.row(format!(
            "from the leader's {name} to the next accepted submission | {times:.0} ms"
        ));
    }
    Ok(())
}

fn line(bench: &Bench, report: &mut Report) -> Result<()> {
    let (rack, count) = (rack(bench)?, bench.scaled(1000));
    time(&mut quiet(&rack, "mesh run --detach --name first sleep 600"))?;
    let submit = |number: usize| {
        let script = format!("[ $MESH_RANK != 0 ] || echo {number} >> order");
        time(quiet(&rack, "mesh run --detach sh -c").arg(script))
    };
    let times = (0..count).map(submit).collect::<Result<Vec<_>>>()?;
    let start = Instant::now();
    time(&mut quiet(&rack, "mesh kill first"))?;
    let expected: String = (0..count).map(|number| format!("{number}\n")).collect();
    let order = eventually("the last job", || {
        Ok(fs::read_to_string(rack.path("order")).ok().filter(|it| it.len() >= expected.len()))
    })?;
    ensure!(order == expected, "the jobs started in this order:\n{order}");
    let (each, some) = (start.elapsed().as_secs_f64() * 1e3 / count as f64, count.div_ceil(50));
    let [first, last] = [&times[..some], &times[count - some..]].map(|times| {
        let mut spread = Spread::default();
        times.iter().for_each(|&time| spread.add(time));
        spread
    });
    report.row(format!("submitting the first and the last {some} of {count} waiting jobs | {first:.1} and {last:.1} ms each"));
    report.row(format!("those jobs, each on all slots | start in order, one every {each:.0} ms"));
    Ok(())
}
