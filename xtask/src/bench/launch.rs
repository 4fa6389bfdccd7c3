//! How long `mesh run` takes to start, to end and to restart a job, beside the usual launchers.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use mesh_rack::shell::compile;
use mesh_rack::{Process, Rack, eventually};
use rustix::process::{Pid, Signal, kill_process};

use super::Bench;
use super::report::Report;
use super::spread::Spread;
use crate::{python, root};

const TORCH_JOB: &str = "tests/jobs/world_torch.py";
const MPICH: &str = "mpirun.mpich";
const OPEN_MPI: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe";

/// With no `timeout` in front, whose own start would be timed. [`Process::finish`] has a limit.
pub(super) fn command(rack: &Rack, line: &str) -> Command {
    let mut words = line.split(' ');
    let program = words.next().unwrap_or_default();
    let mut command =
        Command::new(if program == "mesh" { rack.program("mesh") } else { program.into() });
    command.args(words).env("MESH_DIR", rack.path(0)).current_dir(rack.path(""));
    command
}

/// In milliseconds.
pub(super) fn time(command: &mut Command) -> Result<f64> {
    let start = Instant::now();
    let status = Process::start(command)?.finish()?;
    ensure!(status.success(), "{command:?} failed: {status}");
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

pub(super) fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    report.table("ms | mesh | peer | which | ratio");
    for members in [1, 2] {
        let rack = Rack::up(&bench.programs, members, None, &format!("--slots={}", 4 / members))?;
        let on = if members == 1 { "one member" } else { "two members" };
        let hello = root().join("xtask/peers/hello.c");
        compile("mpicc.mpich", &hello, &rack.path("mpich"), &[])?;
        compile("mpicc.openmpi", &hello, &rack.path("openmpi"), &[])?;
        for (what, job, peer, repeats) in [
            ("`true` on 4 ranks", "-n 4 true", MPICH, 10),
            ("`true` on 64 ranks", "-n 64 true", MPICH, 4),
            ("MPICH's hello on 4 ranks", "-n 4 ./mpich 4", MPICH, 2),
            ("Open MPI's hello on 4 ranks", "-n 4 ./openmpi 4", OPEN_MPI, 2),
            ("`true` on 1,000 ranks", "-n 1000 true", "", 1),
        ] {
            let turn = |launcher| time(&mut command(&rack, &format!("{launcher} {job}")));
            let turns = bench.turns * if bench.smoke { 1 } else { repeats };
            let ours = || turn("mesh run --oversubscribe");
            compare(report, &format!("{what}, {on}"), peer, turns, ours, || turn(peer))?;
        }
        if members == 2 {
            let what = "a killed rank to the launcher's end, two members";
            compare(
                report,
                what,
                MPICH,
                bench.turns,
                || killed_rank(&rack, "mesh run"),
                || killed_rank(&rack, MPICH),
            )?;
        }
    }
    // torchrun takes most of a minute.
    let (what, peer) =
        ("a killed member to the ranks' new start", if bench.smoke { "" } else { "torchrun" });
    compare(
        report,
        what,
        peer,
        bench.turns.min(3),
        || mesh_restart(bench),
        || torchrun_restart(bench),
    )?;
    endurance(bench, report)
}

/// The two take turns. With no `peer` there is only ours.
fn compare(
    report: &mut Report,
    what: &str,
    peer: &str,
    turns: usize,
    ours: impl Fn() -> Result<f64>,
    theirs: impl Fn() -> Result<f64>,
) -> Result<()> {
    let [mut mesh, mut other] = [(); 2].map(|()| Spread::default());
    for _ in 0..turns {
        mesh.add(ours()?);
        if !peer.is_empty() {
            other.add(theirs()?);
        }
    }
    report.row(match peer.split(' ').next().filter(|name| !name.is_empty()) {
        Some(name) => {
            format!("{what} | {mesh} | {other} | `{name}` | {:.3}", mesh.median() / other.median())
        }
        None => format!("{what} | {mesh} | | | "),
    });
    Ok(())
}

fn await_lines(file: &Path, start: &str, count: usize) -> Result<Vec<String>> {
    eventually(&format!("{count} lines that start with {start:?}"), || {
        let text = fs::read_to_string(file).unwrap_or_default();
        let lines = text
            .split_inclusive('\n')
            .filter(|line| line.starts_with(start) && line.ends_with('\n'));
        Ok(Some(lines.map(|line| line.trim().into()).collect::<Vec<_>>())
            .filter(|lines| lines.len() >= count))
    })
}

fn killed_rank(rack: &Rack, launcher: &str) -> Result<f64> {
    let (mut job, log) = (command(rack, &format!("{launcher} -n 4 sh -c")), rack.path("log"));
    job.arg("echo $$; exec sleep 600").stdout(File::create(&log)?).stderr(Stdio::null());
    let mut job = Process::start(&mut job)?;
    let pids = await_lines(&log, "", 4)?;
    let start = Instant::now();
    kill_process(Pid::from_raw(pids[3].parse()?).context("no pid")?, Signal::KILL)?;
    ensure!(!job.finish()?.success(), "{launcher} took no notice");
    let took = start.elapsed().as_secs_f64() * 1e3;
    let is_left = pids.iter().any(|pid| Path::new("/proc").join(pid).exists());
    ensure!(!is_left || launcher == MPICH, "a rank is left");
    Ok(took)
}

/// Both ranks are in all-reduces when `kill` comes. The survivor's first line ends the time.
fn restart(log: &Path, kill: impl FnOnce() -> Result<()>) -> Result<f64> {
    await_lines(log, "rank", 2)?;
    let start = Instant::now();
    kill()?;
    await_lines(log, "started 1", 1)?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

fn mesh_restart(bench: &Bench) -> Result<f64> {
    let rack = Rack::up(&bench.programs, 2, None, "")?;
    let (mut job, log) = (command(&rack, "mesh run --per-node 1 --restarts 1"), rack.path("log"));
    job.args([python::with_torch(), root().join(TORCH_JOB)]).arg("endless");
    let _job = Process::start(job.stdout(File::create(&log)?).stderr(Stdio::null()))?;
    restart(&log, || rack.daemon(1)?.signal(Signal::KILL))
}

fn torchrun_restart(bench: &Bench) -> Result<f64> {
    let rack = Rack::new(&bench.programs, 1, None, "")?;
    let log = rack.path("log");
    let agent = |is_host: u8| {
        let mut agent = Command::new(python::with_torch());
        agent.args("-m torch.distributed.run --nnodes=1:2 --max-restarts=3 --rdzv-backend=c10d --local-addr=127.0.0.1".split(' '));
        agent.arg("--rdzv-endpoint=127.0.0.1:29400").arg(format!("--rdzv-conf=is_host={is_host}"));
        agent.arg(root().join(TORCH_JOB)).arg("endless").env("GLOO_SOCKET_IFNAME", "lo");
        Process::start(
            agent
                .stdout(File::options().create(true).append(true).open(&log)?)
                .stderr(Stdio::null()),
        )
    };
    let (mut first, second) = (agent(1)?, agent(0)?);
    let took = restart(&log, || {
        let workers = fs::read_to_string(format!("/proc/{0}/task/{0}/children", second.0.id()))?;
        second.signal(Signal::KILL)?;
        let mut workers =
            workers.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?));
        Ok(workers.try_for_each(|worker| kill_process(worker, Signal::KILL))?)
    });
    first.signal(Signal::TERM)?;
    first.finish().and(took)
}

fn endurance(bench: &Bench, report: &mut Report) -> Result<()> {
    let (rack, jobs) = (Rack::up(&bench.programs, 2, None, "")?, bench.scaled(1000));
    let launch = |count| {
        (0..count)
            .try_for_each(|_| time(&mut command(&rack, "mesh run --per-node 2 true")).map(drop))
    };
    // A daemon closes a job's sockets a moment after the job has ended.
    let settled = |id| -> Result<_> {
        std::thread::sleep(std::time::Duration::from_millis(200));
        let daemon = rack.daemon(id)?;
        Ok((fs::read_dir(format!("/proc/{}/fd", daemon.0.id()))?.count(), daemon.memory("VmRSS")?))
    };
    launch(bench.scaled(100))?;
    let before = [settled(0)?, settled(1)?];
    launch(jobs)?;
    report.table(&format!("over {jobs} jobs in a row | descriptors | memory, KiB"));
    for (id, (files, memory)) in before.into_iter().enumerate() {
        let after = eventually("its descriptors to close", || {
            Ok(Some(settled(id)?).filter(|now| now.0 <= files))
        })?;
        report.row(format!(
            "member {id}'s daemon | {files} to {} | {memory} to {}",
            after.0, after.1
        ));
    }
    Ok(())
}
