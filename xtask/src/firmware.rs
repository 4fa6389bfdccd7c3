//! `cargo xtask firmware`: the core on hosts with no operating system, or with nothing but sockets.

pub(crate) mod fleet;
mod header;
mod tally;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::root;
use crate::shell::{self, cargo, limited};

pub(crate) const BARE_METAL: &str = "thumbv7em-none-eabihf";
pub(crate) const WORKSPACE: &str = "mesh-core/firmware";

/// Where the programs of a check are.
pub(crate) struct Builds {
    /// The main workspace's, for development.
    pub daemons: PathBuf,
    /// The firmware workspace.
    pub source: PathBuf,
    /// Its target directory.
    pub firmware: PathBuf,
    /// The folder there with the programs for this machine.
    pub hosted_profile: &'static str,
}

impl Builds {
    pub(crate) fn locate() -> Result<Self> {
        let daemons =
            std::env::current_exe()?.parent().context("xtask is in no directory")?.to_owned();
        let firmware = daemons.with_file_name("firmware");
        Ok(Self { daemons, source: root().join(WORKSPACE), firmware, hosted_profile: "release" })
    }

    fn hosted(&self, name: &str) -> PathBuf {
        self.firmware.join(self.hosted_profile).join(name)
    }

    fn bare_metal(&self, name: &str) -> PathBuf {
        self.firmware.join(BARE_METAL).join("small").join(name)
    }

    pub(crate) fn cargo(&self, arguments: &str) -> Command {
        let mut command = cargo();
        command.current_dir(&self.source).env("CARGO_TARGET_DIR", &self.firmware);
        command.args(arguments.split(' '));
        command
    }
}

pub(crate) fn build() -> Result<()> {
    let builds = Builds::locate()?;
    header::refresh()?;
    lint(&builds)?;

    shell::run(&mut builds.cargo("build --locked --release"))?;
    let build = "build --locked --profile=small --package=mesh-core-c --package=mesh-cortex-m";
    shell::run(for_bare_metal(&mut builds.cargo(build)))
}

/// Runs what [`build`] has made.
pub(crate) fn test() -> Result<()> {
    let builds = Builds::locate()?;
    // With the whole workspace selected, this finds what `cargo test --workspace` has built.
    let daemons = "build --locked --workspace --bin=mesh --bin=meshd-uring --example=tally";
    shell::run(cargo().args(daemons.split(' ')))?;
    compile_c(&builds, "examples/blocking.c", "blocking")?;
    compile_c(&builds, "tests/calls.c", "calls")?;

    shell::run(&mut limited(60, builds.hosted("calls")))?;
    println!("the C library: {} bytes of flash", flash(&link_alone(&builds)?)?);
    let (flash, ram) = (flash(&builds.bare_metal("mesh-cortex-m"))?, fleet::check(&builds)?);
    println!("the Cortex-M example among 8 members: {flash} bytes of flash, and {ram} of RAM");
    Ok(())
}

fn lint(builds: &Builds) -> Result<()> {
    let clippy = |command: &mut Command| shell::run(command.args(["--", "-D", "warnings"]));
    shell::run(&mut builds.cargo("fmt --all --check"))?;
    clippy(&mut builds.cargo("clippy --locked --release"))?;
    let own = "clippy --locked --profile=small --package=mesh-core-c --package=mesh-cortex-m";
    clippy(for_bare_metal(&mut builds.cargo(own)))?;
    let libraries = "clippy --locked --package=mesh-core --package=mesh-endpoint";
    clippy(for_bare_metal(cargo().args(libraries.split(' '))))?;
    let doc = "doc --locked --package=mesh-endpoint --no-deps";
    shell::run(cargo().args(doc.split(' ')).env("RUSTDOCFLAGS", "-D warnings"))
}

pub(crate) fn for_bare_metal(cargo: &mut Command) -> &mut Command {
    shell::for_target(cargo, BARE_METAL, "core")
}

pub(crate) fn compile_c(builds: &Builds, source: &str, name: &str) -> Result<()> {
    let mut cc = limited(120, "cc");
    cc.current_dir(builds.source.join("c"));
    cc.args(["-O2", "-Wall", "-Wextra", "-Werror", "-Iinclude", source]);
    shell::run(cc.arg(builds.hosted("libmesh_core.a")).arg("-o").arg(builds.hosted(name)))
}

/// Links all of the bare-metal C library, which fails if it needs any symbol but `abort`.
fn link_alone(builds: &Builds) -> Result<PathBuf> {
    let libraries = shell::read(limited(30, "rustc").args(["--print", "target-libdir"]))?;
    let linked = builds.bare_metal("alone");
    let mut lld = limited(120, Path::new(libraries.trim()).with_file_name("bin/rust-lld"));
    lld.args(["-flavor", "gnu", "--gc-sections"]);
    lld.args(header::functions()?.iter().map(|name| format!("--undefined={name}")));
    lld.args(["--entry=mesh_core_start", "--defsym=abort=mesh_core_start"]);
    shell::run(lld.arg(builds.bare_metal("libmesh_core.a")).arg("-o").arg(&linked))?;
    Ok(linked)
}

/// Code, constants, and the first values of statics.
fn flash(program: &Path) -> Result<u64> {
    let table = shell::read(limited(30, "size").arg(program))?;
    let row = table.lines().nth(1).context("`size` printed no row")?;
    Ok(row.split_whitespace().take(2).map(str::parse::<u64>).sum::<Result<_, _>>()?)
}
