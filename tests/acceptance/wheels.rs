//! The current MPICH and Open MPI, as their makers' wheels have them, on two members.

use anyhow::Result;

use crate::expect::{expect_failure, expect_lines};
use crate::harness::{Setup, isolated, source};
use crate::jobs::{launch, two_members};

/// `acts` are those of tests/jobs/edges_mpi4py.py. Each is worked, refused, or the cause of a failure.
fn check(setup: &Setup, wheel: &str, vendor: &str, acts: &[(&str, &str)]) -> Result<()> {
    let rack = two_members(setup)?;
    let job = |script: &str| {
        let mut job = launch(&rack, "--timeout 2min");
        job.arg(setup.mpi_wheels.join(wheel).join("bin/python")).arg(source(script));
        job
    };
    let line = |rank| format!("{vendor}: rank {rank} of 4, squares [0, 1, 4, 9]");
    expect_lines(&mut job("tests/jobs/world_mpi4py.py"), (0..4).map(line))?;
    let everywhere = [
        ("spawn", "refused"),
        ("spawn_multiple", "refused"),
        ("publish", "refused"),
        ("leave", "worked"),
        ("desert", "rank 1 on"),
    ];
    for &(act, outcome) in everywhere.iter().chain(acts) {
        let mut job = job("tests/jobs/edges_mpi4py.py");
        match outcome {
            "worked" | "refused" => expect_lines(job.arg(act), (0..4).map(|_| outcome.into()))?,
            cause => expect_failure(job.arg(act), 1, cause)?,
        }
    }
    Ok(())
}

const OF_MPICH: [(&str, &str); 2] = [("session", "worked"), ("connect", "worked")];

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn each_call_of_mpich_5_works_or_is_refused_promptly() -> Result<()> {
    isolated(|setup| check(setup, "mpich-5.0.2", "MPICH", &OF_MPICH))
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn each_call_of_mpich_4_3_works_or_is_refused_promptly() -> Result<()> {
    isolated(|setup| check(setup, "mpich-4.3.2", "MPICH", &OF_MPICH))
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn each_call_of_open_mpi_5_works_or_is_refused_promptly() -> Result<()> {
    let acts = [("session", "refused"), ("connect", "MPI_Comm_accept")];
    isolated(|setup| check(setup, "openmpi-5.0.11", "Open MPI", &acts))
}
