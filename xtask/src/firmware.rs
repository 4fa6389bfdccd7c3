//! `cargo xtask firmware`: the core on hosts with no operating system.

use anyhow::Result;

use crate::shell::{self, cargo};

const BARE_METAL: &str = "thumbv7em-none-eabihf";

/// Where rustup has no such target, `RUST_SRC` names the `library` directory of Rust's source.
pub(crate) fn run() -> Result<()> {
    let mut build = cargo();
    build.args(["build", "--locked", "--package", "mesh-core", "--target", BARE_METAL]);
    if let Some(source) = std::env::var_os("RUST_SRC") {
        build.arg("-Zbuild-std=core").env("RUSTC_BOOTSTRAP", "1");
        build.env("__CARGO_TESTS_ONLY_SRC_ROOT", source);
    }
    shell::run(&mut build)
}
