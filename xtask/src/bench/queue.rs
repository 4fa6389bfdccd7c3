//! The work queue beside `xargs` and GNU parallel, at scale, and beside rounds.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};
use mesh_rack::{Ledgers, Process, Rack};

use super::Bench;
use super::launch::{command, time};
use super::report::Report;
use super::spread::Spread;

pub(super) fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    processes(bench, report)?;
    report.table("case | figure");
    [workers, submissions, beside_rounds].iter().try_for_each(|case| case(bench, report))
}

pub(super) fn quiet(rack: &Rack, line: &str) -> Command {
    let mut command = command(rack, line);
    command.stdout(Stdio::null()).stderr(Stdio::null());
    command
}

pub(super) fn write_lines(rack: &Rack, count: usize, line: impl Fn(usize) -> String) -> Result<()> {
    let mut file = BufWriter::new(File::create(rack.path("lines"))?);
    (1..=count).try_for_each(|number| writeln!(file, "{}", line(number)))?;
    Ok(file.flush()?)
}

fn processes(bench: &Bench, report: &mut Report) -> Result<()> {
    let (rack, count) = (Rack::up(&bench.programs, 1, None, "--slots=2")?, bench.scaled(2000));
    write_lines(&rack, count, |number| number.to_string())?;
    let lines = [
        "mesh queue submit --wait --each-line lines -- /bin/true {}",
        "xargs -a lines -P2 -n1 /bin/true",
        "parallel --will-cite -j2 -a lines /bin/true",
    ];
    let (mut times, mut ratios) =
        ([(); 3].map(|()| Spread::default()), [(); 2].map(|()| Spread::default()));
    for turn in 0..bench.turns {
        let ours = time(&mut quiet(&rack, lines[0]))? / 1e3;
        ensure!(rack.latest_batch()?["succeeded"] == count, "not all tasks succeeded");
        times[0].add(ours);
        // GNU parallel takes as long as five turns.
        for peer in 1..if turn < 3 { 3 } else { 2 } {
            let theirs = time(quiet(&rack, lines[peer]).env("HOME", rack.path("")))? / 1e3;
            times[peer].add(theirs);
            ratios[peer - 1].add(ours / theirs);
        }
    }
    report.table(&format!("{count} runs of `/bin/true` on two slots | seconds | mesh / it"));
    report.row(format!("`mesh queue`, each on disk | {:.2} | ", times[0]));
    for (peer, name) in ["`xargs -P2`", "GNU parallel"].into_iter().enumerate() {
        report.row(format!("{name} | {:.2} | {:.2}", times[peer + 1], ratios[peer].median()));
    }
    Ok(())
}

fn workers(bench: &Bench, report: &mut Report) -> Result<()> {
    let (rack, count) = (Rack::up(&bench.programs, 1, None, "")?, bench.scaled(1_000_000));
    let (_workers, mut rates) = ([rack.start_worker(0)?, rack.start_worker(0)?], Spread::default());
    for _ in 0..bench.turns.min(5) {
        let took = time(&mut quiet(
            &rack,
            &format!("mesh queue submit --wait --app echo --array 1-{count}"),
        ))?;
        ensure!(rack.latest_batch()?["succeeded"] == count, "not all tasks succeeded");
        rates.add(count as f64 / took);
    }
    report.row(format!("{count} empty tasks through two long-lived workers, all on disk | {rates:.0} thousand a second"));
    Ok(())
}

fn submissions(bench: &Bench, report: &mut Report) -> Result<()> {
    for count in [1_000_000, 10_000_000].map(|count| bench.scaled(count)) {
        let rack = Rack::up(&bench.programs, 1, None, "")?;
        write_lines(&rack, count, |number| format!("data/sample-{number:08}.json"))?;
        let took = time(&mut quiet(&rack, "mesh queue submit --app echo --each-line lines"))? / 1e3;
        ensure!(rack.latest_batch()?["tasks"] == count, "lines are missing");
        let _worker = rack.start_worker(0)?;
        time(&mut quiet(&rack, "mesh queue wait 0-1"))?;
        let mib = mesh_rack::memory(rack.queue_server(0)?, "VmHWM")? as f64 / 1024.0;
        report.row(format!("submitting {count} distinct lines | {took:.2} s; the queue server's peak until all are done is {mib:.1} MiB"));
    }
    Ok(())
}

fn beside_rounds(bench: &Bench, report: &mut Report) -> Result<()> {
    let rack = Rack::up(&bench.programs, 3, None, "--slots=2")?;
    let (mut ledgers, view) = (Ledgers::start(&rack, "1ms", 8)?, rack.await_view(rack.everyone())?);
    let (count, _worker) = (bench.scaled(5000), rack.start_worker(0)?);
    time(&mut quiet(&rack, &format!("mesh queue submit --app echo --array 1-{}", 400 * count)))?;
    let mut busy = Process::start(&mut quiet(
        &rack,
        &format!("mesh queue submit --wait --array 1-{count} -- true"),
    ))?;
    let (mut looks, mut suspects) = (0, 0);
    while busy.0.try_wait()?.is_none() {
        let states = (0..9).filter_map(|pair| rack.state(pair / 3, pair % 3));
        suspects +=
            states.filter(|&state| state != mesh_core::status::MemberState::Up as u32).count();
        looks += 1;
        std::thread::sleep(Duration::from_millis(5));
    }
    ledgers.await_rounds(rack.everyone())?;
    ensure!(
        busy.finish()?.success() && rack.await_view(rack.everyone())? == view,
        "the view changed"
    );
    report.row(format!("1 kHz rounds on 3 members beside {count} processes and a busy worker | {suspects} suspects in {looks} looks"));
    Ok(())
}
