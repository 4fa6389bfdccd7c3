//! A program's own process, as a debugger and the scheduler see it.

use anyhow::{Context, Result, ensure};
use mesh_rack::Rack;
use mesh_rack::shell::{self, limited};

use crate::expect::expect;
use crate::harness::{Setup, isolated, source};

/// One daemon with those flags, and the runner of its program.
fn with_counter(setup: &Setup, flags: &str) -> Result<(Rack, String)> {
    let rack = Rack::up(&setup.programs, 1, None, flags)?;
    shell::read(
        rack.mesh(0, "program start --sms 1 --period 20ms").arg(source("tests/data/counter.cu")),
    )?;
    let runner = shell::read(limited(10, "pgrep").args(["-x", "mesh-runner"]))?;
    Ok((rack, runner.trim().into()))
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn gdb_gives_a_backtrace_through_the_programs_code() -> Result<()> {
    isolated(|setup| {
        let (_rack, runner) = with_counter(setup, "")?;
        let mut gdb = limited(120, "gdb");
        gdb.args(["-nx", "-batch", "-ex", "thread apply all backtrace", "-p", &runner]);
        // A frame into which others are inlined has no address, and so no "in" before its name.
        expect(gdb.env("DEBUGINFOD_URLS", ""), 0, &[" mesh_run (", "/runtime/cpu.h:"]).map(drop)
    })
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn a_programs_threads_run_just_behind_a_real_time_daemon_in_locked_memory() -> Result<()> {
    isolated(|setup| {
        let (_rack, runner) = with_counter(setup, "--rt-priority=10 --mlock --poll=sleep")?;
        let threads =
            shell::read(limited(10, "ps").args(["-Lo", "cls=,rtprio=,comm=", "-p", &runner]))?;
        let core =
            threads.lines().find(|line| line.contains("core ")).context("no thread runs it")?;
        ensure!(core.split_whitespace().take(2).eq(["FF", "9"]), "{threads}");
        ensure!(mesh_rack::memory(runner.parse()?, "VmLck")? > 0, "no memory is locked");
        Ok(())
    })
}
