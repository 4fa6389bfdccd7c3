//! Resident programs: `heat` beside a plain MPI program, what its field costs, and what recording does.

use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mesh_rack::{Process, children, memory};
use serde_json::Value;
use tempfile::TempDir;

use super::Bench;
use super::report::Report;
use super::spread::Spread;
use crate::root;
use crate::shell::{self, limited};

const TIME_LIMIT: u32 = 300;

/// As `mesh up --local` makes it, which gives each member cores of its own.
struct Local<'a> {
    bench: &'a Bench,
    dir: TempDir,
}

impl<'a> Local<'a> {
    fn up(bench: &'a Bench, members: usize) -> Result<Self> {
        let this = Self { bench, dir: tempfile::tempdir()? };
        this.call(&format!("up --local {members} --transport tcp")).map(|_| this)
    }

    fn mesh(&self, words: &str) -> Command {
        let mut mesh = limited(TIME_LIMIT, self.bench.programs.join("mesh"));
        mesh.args(words.split_whitespace()).current_dir(&self.dir).env("CUDA_VISIBLE_DEVICES", "");
        mesh.env("MESH_DIR", self.dir.path().join("run"));
        mesh
    }

    fn call(&self, words: &str) -> Result<String> {
        shell::read(&mut self.mesh(words))
    }

    fn program(&self) -> Result<Value> {
        Ok(serde_json::from_str::<Value>(&self.call("program list --json")?)?[0].take())
    }

    fn write_grid(&self, side: usize) -> Result<()> {
        let header =
            format!("{{'descr': '<f8', 'fortran_order': False, 'shape': ({side}, {side}, ), }}");
        let mut bytes =
            [b"\x93NUMPY\x01\x00\x76\x00", format!("{header:<117}\n").as_bytes()].concat();
        bytes.extend(
            (0..side * side).flat_map(|cell| (1.0 + (cell * 7919 % 1000) as f64).to_le_bytes()),
        );
        Ok(fs::write(self.dir.path().join("grid.npy"), bytes)?)
    }
}

impl Drop for Local<'_> {
    fn drop(&mut self) {
        let _ = self.call("down");
    }
}

pub(super) fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    let cases: &[_] = if bench.smoke { &[(64, 20)] } else { &[(512, 20_000), (4096, 500)] };
    report.table(
        "`heat` on two members | a step in MPI, µs | in mesh | ratio | the whole commands' ratio",
    );
    for &(side, steps) in cases {
        beside_mpi(bench, report, side, steps)?;
    }
    report.table("`heat`, members | bytes a step / the neighbours' halos | copying / the rest | a runner's peak memory, MiB");
    for members in if bench.smoke { 2..=2 } else { 1..=4 } {
        costs(bench, report, members)?;
    }
    Ok(())
}

fn seconds(command: &mut Command) -> Result<f64> {
    let began = Instant::now();
    shell::read(command).map(|_| began.elapsed().as_secs_f64())
}

/// A step is the difference between a long run and one of a single step, so it includes the copies.
fn beside_mpi(bench: &Bench, report: &mut Report, side: usize, steps: usize) -> Result<()> {
    let fleet = Local::up(bench, 2)?;
    let file = |name| fleet.dir.path().join(name);
    fleet.write_grid(side)?;
    let mut compile = limited(TIME_LIMIT, "mpicc.openmpi");
    compile
        .args(["-O3", "-march=native", "-ffp-contract=off", "-Wall", "-Werror", "-o"])
        .arg(file("heat"));
    shell::run(compile.arg(root().join("xtask/peers/heat.c")))?;
    let theirs = |steps| {
        let words = format!(
            "--allow-run-as-root --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo \
             --mca oob_tcp_if_include lo --bind-to core -n 2 ./heat {side} {steps} 0.2 grid.npy theirs.npy"
        );
        seconds(
            limited(TIME_LIMIT, "mpirun.openmpi")
                .args(words.split_whitespace())
                .current_dir(&fleet.dir),
        )
    };
    let ours =
        |steps| {
            seconds(&mut fleet.mesh(&format!(
                "program run heat --input grid.npy --set steps={steps} -o ours.npy"
            )))
        };

    let [mut mpi, mut mesh, mut ratio, mut whole] = [(); 4].map(|()| Spread::default());
    for _ in 0..bench.turns {
        let (starts, runs) = ([theirs(1)?, ours(1)?], [theirs(steps + 1)?, ours(steps + 1)?]);
        ensure!(fs::read(file("ours.npy"))? == fs::read(file("theirs.npy"))?, "the grids differ");
        let step = [0, 1].map(|side| 1e6 * (runs[side] - starts[side]) / steps as f64);
        mpi.add(step[0]);
        mesh.add(step[1]);
        ratio.add(step[1] / step[0]);
        whole.add(runs[1] / runs[0]);
    }
    report.row(format!(
        "{side} x {side}, {steps} steps | {mpi} | {mesh} | {ratio:.2} | {:.2}",
        whole.median()
    ));
    Ok(())
}

/// What loopback has carried.
fn bytes_sent() -> Result<f64> {
    let devices = fs::read_to_string("/proc/net/dev")?;
    let counts = devices
        .lines()
        .find_map(|line| line.trim().strip_prefix("lo:"))
        .context("there is no lo")?;
    Ok(counts.split_whitespace().next().unwrap_or_default().parse()?)
}

fn costs(bench: &Bench, report: &mut Report, members: usize) -> Result<()> {
    let (fleet, side) = (Local::up(bench, members)?, if bench.smoke { 64 } else { 4096 });
    fleet.write_grid(side)?;
    fleet.call("program start heat --input grid.npy --set steps=0")?;
    let sample = || -> Result<_> {
        let (program, sent) = (fleet.program()?, bytes_sent()?);
        let figure =
            |key: &str| program[key].as_f64().with_context(|| format!("no {key} in {program}"));
        Ok([figure("steps")?, figure("copies")?, figure("copying_s")?, sent])
    };
    // Between two samples with no copy in them, all traffic is that of steps.
    let (began, first, mut per_step) = (Instant::now(), sample()?, Spread::default());
    let mut samples = vec![first];
    while began.elapsed() < Duration::from_millis(bench.scaled(20_000) as u64) {
        std::thread::sleep(Duration::from_millis(500));
        samples.push(sample()?);
    }
    let (last, took) = (samples[samples.len() - 1], began.elapsed().as_secs_f64());
    // A copy is counted at its end, so the sample after must have none either.
    for [from, to, after] in samples.array_windows() {
        if from[1] == after[1] && to[0] > from[0] {
            per_step.add((to[3] - from[3]) / (to[0] - from[0]));
        }
    }
    let halos = (2 * (members - 1) * side * size_of::<f64>()) as f64;
    let traffic = if members == 1 || bench.smoke {
        String::new()
    } else {
        format!("{:.2}", per_step.median() / halos)
    };
    let copying = last[2] - first[2];
    let status: Value = serde_json::from_str(&fleet.call("status --json --no-usage")?)?;
    let daemon = status["pid"].as_u64().context("no pid")?.try_into()?;
    let runner =
        children(daemon).into_iter().flat_map(children).next().context("there is no runner")?;
    report.row(format!(
        "{members} | {traffic} | {:.1}% | {}",
        100.0 * copying / (took - copying),
        memory(runner, "VmHWM")? >> 10
    ));
    Ok(())
}

pub(super) fn recording(bench: &Bench, report: &mut Report) -> Result<()> {
    let (fleet, steps) = (Local::up(bench, 2)?, bench.scaled(200));
    shell::read(fleet.mesh("program build").arg(root().join("xtask/peers/live.cu")))?;
    let median = |flags: &str| -> Result<f64> {
        let feed = |dir: &str| -> Result<Process> {
            // Not under `timeout`, which would leave it behind when it is killed.
            let mut feed = Command::new(bench.programs.join("mesh"));
            feed.args(["port", "write", "samples", "--dir"]).arg(fleet.dir.path().join(dir));
            Ok(Process(feed.stdin(fs::File::open("/dev/zero")?).stderr(Stdio::null()).spawn()?))
        };
        let _feeds = [feed("run")?, feed("run/member-1")?];
        let laps = fleet.call(&format!(
            "program run live.mesh --port in:samples:4096 --period 1ms --set steps={steps} {flags}"
        ))?;
        Ok(laps.lines().map(str::parse).collect::<Result<Spread, _>>()?.median())
    };
    let [mut plain, mut recorded, mut ratio] = [(); 3].map(|()| Spread::default());
    // Many short turns, since the machine's speed swings by far more than this effect.
    for turn in 0..if bench.smoke { 1 } else { 30 * bench.turns } {
        let mut medians = [0.0; 2];
        for side in [turn % 2, 1 - turn % 2] {
            medians[side] = median(["", "--record record"][side])?;
        }
        let said = String::from_utf8(fleet.mesh("program replay record").output()?.stderr)?;
        ensure!(said.starts_with(&format!("replayed {steps} steps")), "steps were lost: {said}");
        plain.add(medians[0]);
        recorded.add(medians[1]);
        ratio.add(medians[1] / medians[0]);
    }
    report.table("a step at 1 kHz with records of 4 KiB, µs | recorded, with none lost | ratio | its 95% bounds");
    let [least, most] = ratio.median_bounds();
    report.row(format!("{plain} | {recorded} | {:.3} | {least:.3} to {most:.3}", ratio.median()));
    Ok(())
}
