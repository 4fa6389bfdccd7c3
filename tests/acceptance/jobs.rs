//! Unmodified MPI and PyTorch programs under `mesh run`, on two members in network namespaces.

use std::process::Command;

use anyhow::{Result, ensure};
use mesh_rack::shell::{self, compile, limited};
use mesh_rack::{Network, Rack};

use crate::expect::{expect_failure, expect_lines};
use crate::harness::{Setup, isolated, source};

/// With two slots each, and as on most hosts a `docker0` that has one address on both.
pub fn two_members(setup: &Setup) -> Result<Rack> {
    let network = Network::new(2)?;
    let bridge = "ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0";
    (0..2).try_for_each(|id| shell::run(Network::inside(id, "sh").args(["-ec", bridge])))?;
    Rack::up(&setup.programs, 2, Some(network), "--slots=2")
}

/// `mesh run` at member 0, in the rack's directory.
pub fn launch(rack: &Rack, words: &str) -> Command {
    let mut command = rack.mesh(0, &format!("run {words}"));
    command.current_dir(rack.path(""));
    command
}

/// Two members, and the program `world` built with that MPI library.
fn with_mpi(setup: &Setup, library: &str) -> Result<Rack> {
    let rack = two_members(setup)?;
    compile(&format!("mpicc.{library}"), &source("tests/jobs/world.c"), &rack.path("world"), &[])?;
    Ok(rack)
}

fn all_reduces(rack: &Rack) -> Result<()> {
    let total = (0..1u64 << 18).sum::<u64>() * (1 + 2 + 3 + 4);
    let line = |rank, app| format!("rank {rank} of 4, app {app}, 2 here, total {total}");
    expect_lines(&mut launch(rack, "world"), (0..4).map(|rank| line(rank, 0)))?;
    let mut two_programs = launch(rack, "--map-by node -n 1 world : -n 3 world");
    expect_lines(&mut two_programs, (0..4).map(|rank| line(rank, rank.min(1))))
}

fn names_the_failed_rank(rack: &Rack) -> Result<()> {
    for (act, code, what) in
        [("exit", 3, "exited with 3"), ("leave", 1, "exited without"), ("abort", 7, "aborted")]
    {
        let cause = format!("(member 1, {}) {what}", Network::address(1));
        expect_failure(&mut launch(rack, &format!("--map-by node world {act}")), code, &cause)?;
    }
    Ok(())
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn mpich_all_reduces_in_one_program_and_in_two() -> Result<()> {
    isolated(|setup| all_reduces(&with_mpi(setup, "mpich")?))
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn open_mpi_all_reduces_in_one_program_and_in_two() -> Result<()> {
    isolated(|setup| all_reduces(&with_mpi(setup, "openmpi")?))
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn an_mpich_rank_that_exits_or_aborts_is_named() -> Result<()> {
    isolated(|setup| names_the_failed_rank(&with_mpi(setup, "mpich")?))
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn an_open_mpi_rank_that_exits_or_aborts_is_named() -> Result<()> {
    isolated(|setup| names_the_failed_rank(&with_mpi(setup, "openmpi")?))
}

/// Two members, and the PMIx client `exchange`.
fn with_pmix(setup: &Setup) -> Result<Rack> {
    let rack = two_members(setup)?;
    let flags = shell::read(limited(30, "pkg-config").args(["--cflags", "--libs", "pmix"]))?;
    let flags: Vec<_> = flags.split_whitespace().collect();
    compile("cc", &source("tests/jobs/exchange.c"), &rack.path("exchange"), &flags)?;
    Ok(rack)
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn a_pmix_client_fetches_and_fences() -> Result<()> {
    isolated(|setup| {
        let rack = with_pmix(setup)?;
        let line = |rank: u32| {
            let next = (rank + 1) % 4;
            format!("rank {rank} of 4, local {}, fetched 10{next}, collected 20{next}", rank / 2)
        };
        expect_lines(&mut launch(&rack, "--map-by node exchange"), (0..4).map(line))
    })
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn a_pmix_fence_that_times_out_names_the_missing_rank() -> Result<()> {
    isolated(|setup| {
        let rack = with_pmix(setup)?;
        let late = launch(&rack, "--per-node 1 exchange late").output()?;
        let names_it =
            String::from_utf8_lossy(&late.stderr).contains("timed out waiting for rank 1 on");
        ensure!(late.stdout == b"timed out: 1\n" && names_it, "{late:?}");
        Ok(())
    })
}

fn mpi4py_gathers(setup: &Setup, job: &mut Command, vendor: &str) -> Result<()> {
    job.arg(&setup.python).arg(source("tests/jobs/world_mpi4py.py"));
    let line = |rank| format!("{vendor}: rank {rank} of 4, squares [0, 1, 4, 9]");
    expect_lines(job, (0..4).map(line))
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn mpi4py_runs_on_open_mpi() -> Result<()> {
    isolated(|setup| {
        let rack = two_members(setup)?;
        mpi4py_gathers(setup, &mut launch(&rack, "-x MPI4PY_MPIABI=openmpi"), "Open MPI")
    })
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn mpi4py_runs_on_mpich() -> Result<()> {
    isolated(|setup| {
        let rack = two_members(setup)?;
        // The wheel looks for MPICH under the name that its own makers give it.
        let library = shell::read(limited(30, "cc").arg("-print-file-name=libmpich.so.12"))?;
        std::os::unix::fs::symlink(library.trim(), rack.path("libmpi.so.12"))?;
        let mut job = launch(&rack, "-x MPI4PY_MPIABI=mpich");
        job.env("LD_LIBRARY_PATH", rack.path("")).env("MPI4PY_LIBMPI", rack.path("libmpi.so.12"));
        mpi4py_gathers(setup, &mut job, "MPICH")
    })
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn pytorch_averages_gradients_over_gloo() -> Result<()> {
    isolated(|setup| {
        let rack = two_members(setup)?;
        let mut job = launch(&rack, "-n 3");
        job.arg(&setup.torch).arg(source("tests/jobs/world_torch.py"));
        expect_lines(&mut job, (0..3).map(|rank| format!("rank {rank} of 3, gradient 2.0")))
    })
}
