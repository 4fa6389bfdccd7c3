//! `cargo xtask arm`: real daemons on aarch64 and Linux 6.1, in a whole emulated machine.
//!
//! That shows the instruction set and the kernel. It shows nothing of Arm's weak memory ordering,
//! which an emulator does not reproduce.

mod checks;
mod debian;
mod image;
mod lloyd;
mod machine;

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::shell::{self, cargo};
use crate::{bindings, root};
use machine::Machine;

const TARGET: &str = "aarch64-unknown-linux-gnu";
const COMPILER: &str = "aarch64-linux-gnu-gcc";

fn place() -> PathBuf {
    root().join("target/arm")
}

/// Builds the commands, and fetches the rest of the guest.
pub(crate) fn build() -> Result<()> {
    debian::fetch()?;
    let mut command = cargo();
    // In a directory of its own, it waits for no other build's lock.
    command.env("CARGO_TARGET_DIR", place()).env("CARGO_PROFILE_DEV_DEBUG", "0");
    command.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", COMPILER);
    command.args(["build", "--package=meshd-uring", "--bins"]);
    let commands = bindings::build_with(shell::for_target(&mut command, TARGET, "std"), "mesh")?;
    image::pack(&commands, &initramfs())
}

fn initramfs() -> PathBuf {
    place().join("initramfs")
}

/// Runs what [`build`] has made.
pub(crate) fn test() -> Result<()> {
    let mut machine = Machine::start(&debian::kernel(), &initramfs())?;
    checks::run(&mut machine).with_context(|| machine.last_words())
}
