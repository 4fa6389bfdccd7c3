//! Running other programs.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// `program`, ended with all its children if it takes longer than `seconds`.
pub fn limited(seconds: u32, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("timeout");
    command.arg("--kill-after=2").arg(seconds.to_string()).arg(program).stdin(Stdio::null());
    command
}

/// Fails unless the command succeeds.
pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot start {command:?}"))?;
    ensure!(status.success(), "{command:?} failed: {status}");
    Ok(())
}

/// Its standard output.
pub fn read(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot start {command:?}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed: {}\n{complaint}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

/// Builds a C program from one file. `libraries` are the last arguments.
pub fn compile(compiler: &str, source: &Path, program: &Path, libraries: &[&str]) -> Result<()> {
    run(limited(120, compiler).args(["-O2", "-Wall", "-o"]).args([program, source]).args(libraries))
}
