//! Unmodified MPI and PyTorch programs under `mesh run`, across network namespaces. Every result
//! is checked.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use mesh_rack::{Network, Process, Rack, eventually};

use super::Bench;
use super::report::Report;
use crate::shell::{self, limited};
use crate::{python, root};

pub(super) fn source(name: &str) -> PathBuf {
    root().join("tests/jobs").join(name)
}

pub(super) fn compile(compiler: &str, source: &Path, program: &Path, more: &[&str]) -> Result<()> {
    shell::run(
        limited(120, compiler).args(["-O2", "-Wall", "-o"]).args([program, source]).args(more),
    )
}

/// `mesh run` at member 0, in the rack's directory.
fn launch(rack: &Rack, words: &str) -> Command {
    let mut command = rack.mesh(0, &format!("run {words}"));
    command.current_dir(rack.path(""));
    command
}

fn expect(command: &mut Command, lines: impl Iterator<Item = String>) -> Result<()> {
    let output = shell::read(command)?;
    let mut got: Vec<_> = output.lines().collect();
    got.sort_unstable();
    ensure!(lines.eq(got), "{command:?} printed:\n{output}");
    Ok(())
}

fn expect_failure(command: &mut Command, code: i32, cause: &str) -> Result<()> {
    let output = command.output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    let summary = said.lines().find(|line| line.starts_with("mesh:")).unwrap_or_default();
    ensure!(
        output.status.code() == Some(code) && summary.contains(cause),
        "{command:?} ended with {}:\n{said}",
        output.status
    );
    Ok(())
}

pub(super) fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    report.table("on two members in network namespaces | result");
    let rack = Rack::up(&bench.programs, 2, Some(Network::new(2)?), "--slots=2")?;
    type Check = fn(&Rack) -> Result<()>;
    let checks: [(_, Check); 5] = [
        ("MPICH: an all-reduce, two programs, an exit and an abort", |rack| mpi(rack, "mpich")),
        ("Open MPI: the same", |rack| mpi(rack, "openmpi")),
        ("a PMIx client: fetches, three kinds of fence, and a time-out", pmix),
        ("mpi4py on both", mpi4py),
        ("PyTorch's DistributedDataParallel on Gloo", torch),
    ];
    for (name, check) in checks {
        check(&rack).context(name)?;
        report.row(format!("{name} | right"));
    }
    cut_off(&rack)?;
    report.row("a member that is cut off kills its ranks before it is given up | right");
    drop(rack);
    fast_network(bench)?;
    report.row("the fast network is taken only where all reach it | right");
    Ok(())
}

fn mpi(rack: &Rack, library: &str) -> Result<()> {
    compile(&format!("mpicc.{library}"), &source("world.c"), &rack.path(library), &[])?;
    let total = (0..1u64 << 18).sum::<u64>() * (1 + 2 + 3 + 4);
    let line = |rank, app| format!("rank {rank} of 4, app {app}, 2 here, total {total}");
    expect(&mut launch(rack, library), (0..4).map(|rank| line(rank, 0)))?;
    let two = format!("--map-by node -n 1 {library} : -n 3 {library}");
    expect(&mut launch(rack, &two), (0..4).map(|rank| line(rank, rank.min(1))))?;
    for (act, code, what) in
        [("exit", 3, "exited with 3"), ("leave", 1, "exited without"), ("abort", 7, "aborted")]
    {
        let cause = format!("(member 1, {}) {what}", Network::address(1));
        expect_failure(&mut launch(rack, &format!("--map-by node {library} {act}")), code, &cause)?;
    }
    Ok(())
}

fn pmix(rack: &Rack) -> Result<()> {
    let flags = shell::read(limited(30, "pkg-config").args(["--cflags", "--libs", "pmix"]))?;
    compile(
        "cc",
        &source("exchange.c"),
        &rack.path("exchange"),
        &flags.split_whitespace().collect::<Vec<_>>(),
    )?;
    let line = |rank: u32| {
        let next = (rank + 1) % 4;
        format!("rank {rank} of 4, local {}, fetched 10{next}, collected 20{next}", rank / 2)
    };
    expect(&mut launch(rack, "--map-by node exchange"), (0..4).map(line))?;
    let late = launch(rack, "--per-node 1 exchange late").output()?;
    let names_it =
        String::from_utf8_lossy(&late.stderr).contains("timed out waiting for rank 1 on");
    ensure!(late.stdout == b"timed out: 1\n" && names_it, "{late:?}");
    Ok(())
}

fn mpi4py(rack: &Rack) -> Result<()> {
    // The wheel looks for MPICH under the name that its own makers give it.
    let library = shell::read(limited(30, "cc").arg("-print-file-name=libmpich.so.12"))?;
    std::os::unix::fs::symlink(library.trim(), rack.path("libmpi.so.12"))?;
    for (abi, vendor) in [("openmpi", "Open MPI"), ("mpich", "MPICH")] {
        let mut job = launch(rack, &format!("-x MPI4PY_MPIABI={abi}"));
        if abi == "mpich" {
            job.env("LD_LIBRARY_PATH", rack.path(""))
                .env("MPI4PY_LIBMPI", rack.path("libmpi.so.12"));
        }
        job.arg(python::program("python")).arg(source("world_mpi4py.py"));
        expect(
            &mut job,
            (0..4).map(|rank| format!("{vendor}: rank {rank} of 4, squares [0, 1, 4, 9]")),
        )?;
    }
    Ok(())
}

fn torch(rack: &Rack) -> Result<()> {
    let mut job = launch(rack, "-n 3");
    job.arg(python::with_torch()).arg(source("world_torch.py"));
    expect(&mut job, (0..3).map(|rank| format!("rank {rank} of 3, gradient 2.0")))
}

fn cut_off(rack: &Rack) -> Result<()> {
    let mut job = launch(rack, "--per-node 1 --grace 4s sh -c");
    job.arg("echo $$ > pid$RANK; exec sleep 600").stderr(std::fs::File::create(rack.path("said"))?);
    let mut job = Process::start(&mut job)?;
    let pid = eventually("its rank", || {
        Ok(std::fs::read_to_string(rack.path("pid1")).ok().filter(|it| it.ends_with('\n')))
    })?;
    let network = rack.network.as_ref().context("the rack has a network")?;
    network.block(1..2, 0)?;
    let status = eventually("the job's end", || Ok(job.0.try_wait()?))?;
    let (said, lives) =
        (std::fs::read_to_string(rack.path("said"))?, Path::new("/proc").join(pid.trim()).exists());
    ensure!(
        status.code() == Some(1) && said.contains("silent for 4s") && !lives,
        "{status}, rank alive: {lives}: {said}"
    );
    Ok(())
}

/// Members 0 and 1 share a second network, which member 2 claims and does not reach.
fn fast_network(bench: &Bench) -> Result<()> {
    let network = Network::new(3)?;
    let ip = |words: String| shell::run(limited(30, "ip").args(words.split(' ')));
    ip("link add fast0 netns member0 type veth peer fast0 netns member1".into())?;
    for id in 0..2 {
        ip(format!("-n member{id} address add 10.78.0.{}/30 dev fast0", id + 1))?;
        ip(format!("-n member{id} link set fast0 up"))?;
    }
    (0..2).try_for_each(|id| Network::await_link(id, "fast0"))?;
    let hosts =
        [0, 1, 2].map(|id| format!("{} fast=10.78.0.{}", Network::address(id), [1, 2, 9][id]));
    let mut rack = Rack::of(&bench.programs, &hosts, Some(network), "")?;
    (0..3).try_for_each(|id| rack.start(id))?;
    rack.await_view(rack.everyone())?;
    for (members, count, expected) in
        [("1,0", 2, "fast0 fast0 10.78.0.2"), ("0,1,2", 3, "eth0 eth0 10.77.0.1")]
    {
        let mut job = launch(&rack, &format!("--per-node 1 --hosts {members} sh -c"));
        job.arg("echo $GLOO_SOCKET_IFNAME $NCCL_SOCKET_IFNAME $MASTER_ADDR");
        expect(&mut job, std::iter::repeat_n(expected.into(), count))?;
    }
    Ok(())
}
