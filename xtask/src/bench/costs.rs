//! What the rest costs: a mailbox, a large all-reduce, programs and an idle member.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mesh_rack::Rack;

use super::Bench;
use super::contenders::figures;
use super::report::Report;
use super::spread::Spread;
use crate::shell::{self, limited};
use crate::{python, root};

pub(super) fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    report.table("case | figure");
    let cases = [mailbox, large_all_reduce, kmeans, upgrade, large_state, idle];
    cases.iter().try_for_each(|case| case(bench, report))
}

fn mailbox(bench: &Bench, report: &mut Report) -> Result<()> {
    let rack = Rack::up(&bench.programs, 1, None, "--poll=spin --cpu=0")?;
    let rounds = format!("bench rounds --json --mode attached --rounds {}", bench.scaled(200_000));
    let time = |_| Ok(figures(&mut rack.mesh(0, &rounds), 1)?[0]);
    let times: Spread = (0..bench.turns).map(time).collect::<Result<_>>()?;
    report.row(format!("mailbox round trip with 64 B, spinning, a core each | {times:.2} µs"));
    Ok(())
}

/// Over this namespace's loopback, with TCP's and IP's headers.
fn bytes_sent() -> Result<f64> {
    let devices = fs::read_to_string("/proc/net/dev")?;
    let counters = devices.lines().find_map(|line| line.trim_start().strip_prefix("lo:"));
    Ok(counters
        .and_then(|counters| counters.split_whitespace().next())
        .context("no loopback")?
        .parse()?)
}

fn large_all_reduce(bench: &Bench, report: &mut Report) -> Result<()> {
    let bytes = if bench.smoke { 1 << 20 } else { 64 << 20 };
    let mut shares = Vec::new();
    for members in [2, 3, 4, 8, 16] {
        let (rack, before) =
            (Rack::up(&bench.programs, members, None, "--transport=tcp")?, bytes_sent()?);
        let rounds = format!(
            "bench rounds --json --op allreduce --bytes {bytes} --rounds 1 --transport tcp"
        );
        figures(&mut rack.mesh(0, &rounds), members)?;
        // One round is timed, and one warms up.
        let share = (bytes_sent()? - before) / 2.0 / (members * bytes) as f64;
        shares.push(format!("{share:.2} of {members}"));
    }
    report.row(format!(
        "all-reduce of 64 MiB: bytes sent by a member / its part | {}",
        shares.join(", ")
    ));
    Ok(())
}

fn kmeans(bench: &Bench, report: &mut Report) -> Result<()> {
    let rack = Rack::up(&bench.programs, 1, None, "")?;
    let (table, centroids) = (rack.path("table.npy"), rack.path("centroids.npy"));
    let scikit_learn = || {
        let mut command = limited(300, python::program("python"));
        command.arg(root().join("xtask/peers/kmeans.py")).arg(&table);
        command
    };
    shell::run(&mut scikit_learn())?;
    let seconds = |iterations: usize| -> Result<[f64; 2]> {
        let mut run =
            rack.mesh(0, &format!("program run kmeans --set k=64 --set iterations={iterations}"));
        let began = Instant::now();
        shell::read(run.arg("--input").arg(&table).arg("--output").arg(&centroids))?;
        let ours = began.elapsed().as_secs_f64();
        let theirs =
            shell::read(scikit_learn().args(["64", &iterations.to_string()]).arg(&centroids))?;
        Ok([ours, theirs.trim().parse()?])
    };
    // The difference of two runs leaves out each side's loading and set-up.
    let [mut ours, mut theirs, mut ratio] = [(); 3].map(|()| Spread::default());
    for _ in 0..bench.turns.min(5) {
        let (short, long) = (seconds(2)?, seconds(42)?);
        let each = [0, 1].map(|side| (long[side] - short[side]) * 1e3 / 40.0);
        ours.add(each[0]);
        theirs.add(each[1]);
        ratio.add(each[0] / each[1]);
    }
    report.row(format!("kmeans, 500,000 x 32, k = 64: an iteration | {ours} ms; scikit-learn {theirs} ms; ratio {:.2}", ratio.median()));
    Ok(())
}

/// The program itself times the gap between the last step of one version and the first of the next.
fn upgrade(bench: &Bench, report: &mut Report) -> Result<()> {
    let rack = Rack::up(&bench.programs, 3, None, "")?;
    let package = |version: usize| rack.path(format!("{}.mesh", version % 2));
    for version in [1, 2] {
        let mut build = rack.mesh(0, &format!("program build -DVERSION={version} -o"));
        shell::read(build.arg(package(version)).arg(root().join("tests/data/counter.cu")))?;
    }
    shell::read(rack.mesh(0, "program start --name counter --sms 1").arg(package(1)))?;
    let mut pauses = Spread::default();
    for turn in 0..bench.turns {
        shell::read(rack.mesh(0, "program upgrade counter").arg(package(turn)))?;
        let mark = [2000.0, 1000.0][turn % 2];
        let mut last = String::new();
        let pause = loop {
            let output = shell::read(&mut rack.mesh(0, "program output counter"))?;
            ensure!(output != last, "the new version takes no steps: {output}");
            let row: Vec<f64> =
                output.trim().split(',').map(str::parse).collect::<Result<_, _>>()?;
            ensure!(row[1] == 0.0, "a round mixed versions");
            if row[2] == mark {
                break row[3];
            }
            last = output;
        };
        pauses.add(pause / 1e6);
    }
    report.row(format!("an upgrade on 3 members: the gap between two steps | {pauses:.2} ms"));
    Ok(())
}

/// The difference of two runs leaves out the start, in which the whole state is cleared.
fn large_state(bench: &Bench, report: &mut Report) -> Result<()> {
    let (rack, steps) = (Rack::up(&bench.programs, 2, None, "")?, bench.scaled(100_000));
    let package = rack.path("counter.mesh");
    let mut build = rack.mesh(0, "program build -o");
    shell::read(build.arg(&package).arg(root().join("tests/data/counter.cu")))?;
    let step_us = |ballast: usize| -> Result<f64> {
        let seconds = |steps: usize| -> Result<f64> {
            let run = format!("program run --sms 1 --set ballast={ballast} --set steps={steps}");
            let began = Instant::now();
            shell::read(rack.mesh(0, &run).arg(&package))?;
            Ok(began.elapsed().as_secs_f64())
        };
        Ok((seconds(1 + steps)? - seconds(1)?) * 1e6 / steps as f64)
    };
    let [mut large, mut small, mut ratio] = [(); 3].map(|()| Spread::default());
    for _ in 0..bench.turns.min(5) {
        let each = [step_us(128 << 20)?, step_us(0)?];
        large.add(each[0]);
        small.add(each[1]);
        ratio.add(each[0] / each[1]);
    }
    report.row(format!(
        "a step of two members that touches 40 bytes of a state of 128 MiB | {large} µs, and {small} µs with no more state than that; ratio {:.2}",
        ratio.median()
    ));
    Ok(())
}

fn idle(bench: &Bench, report: &mut Report) -> Result<()> {
    let rack = Rack::up(&bench.programs, 3, None, "")?;
    let process = format!("/proc/{}", rack.daemon(1)?.0.id());
    let cpu_ns = || -> Result<f64> {
        let on_cpu = |task: fs::DirEntry| {
            fs::read_to_string(task.path().join("schedstat"))
                .ok()?
                .split(' ')
                .next()?
                .parse::<f64>()
                .ok()
        };
        fs::read_dir(format!("{process}/task"))?
            .flatten()
            .map(on_cpu)
            .sum::<Option<f64>>()
            .context("no schedstat")
    };
    std::thread::sleep(Duration::from_secs(1));
    let (before, span) = (cpu_ns()?, Duration::from_secs(if bench.smoke { 1 } else { 10 }));
    std::thread::sleep(span);
    let percent = (cpu_ns()? - before) / 1e7 / span.as_secs_f64();
    let mib = rack.daemon(0)?.memory("VmRSS")? as f64 / 1024.0;
    report.row(format!("an idle member of 3 | {percent:.2}% of a core, {mib:.1} MiB resident"));
    Ok(())
}
