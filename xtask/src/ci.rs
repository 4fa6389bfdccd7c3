//! `cargo xtask ci`: every check beyond `cargo test --workspace`. A missing program fails it.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::shell::{self, cargo, limited};
use crate::{bench, ptx, root};

pub(crate) fn run() -> Result<()> {
    for arguments in [
        "fmt --all --check",
        "fmt --manifest-path meshd-uring/fuzz/Cargo.toml --check",
        "clippy --locked --workspace --all-targets -- -D warnings",
        "clippy --locked --package meshd-uring --no-default-features -- -D warnings",
        "doc --locked --package mesh-core --package meshd-uring --lib --no-deps",
    ] {
        eprintln!("== cargo {arguments}");
        shell::run(cargo().args(arguments.split(' ')).env("RUSTDOCFLAGS", "-D warnings"))?;
    }
    eprintln!("== the fuzz targets");
    let lint = "clippy --locked --manifest-path meshd-uring/fuzz/Cargo.toml --no-default-features";
    // In the workspace's own directory, most of what they depend on is checked already.
    let shared = ["--target-dir", "target", "--", "-D", "warnings"];
    shell::run(cargo().args(lint.split(' ')).args(shared))?;
    eprintln!("== Python");
    crate::python::check()?;
    eprintln!("== firmware");
    crate::firmware::run()?;
    eprintln!("== PTX");
    ptx::run(true)?;
    eprintln!("== the simulator");
    crate::simulate("storms", &["--seeds=2000".into()])?;
    eprintln!("== the model check");
    crate::simulate("model", &[])?;
    eprintln!("== the benchmarks run, and their results are right");
    bench::smoke()?;
    eprintln!("== the packages");
    crate::dist::smoke()?;
    eprintln!("== cargo install");
    installs()
}

/// The installed commands work with no checkout beside them.
fn installs() -> Result<()> {
    let place = tempfile::tempdir()?;
    let mut install = cargo();
    install
        .args(["install", "--debug", "--locked", "--path", "meshd-uring", "--root"])
        .arg(place.path());
    shell::run(&mut install)?;
    std::fs::copy(root().join("tests/data/digits.csv"), place.path().join("digits.csv"))?;
    let installed = |name| {
        let mut command = limited(60, Path::new("bin").join(name));
        command.current_dir(&place);
        command
    };
    shell::read(installed("meshd-uring").arg("--version"))?;
    let kmeans = "--local 3 program run kmeans --input digits.csv --set k=10";
    let centroids = shell::read(installed("mesh").args(kmeans.split(' ')))?;
    ensure!(centroids.lines().count() == 10, "the installed mesh printed:\n{centroids}");
    Ok(())
}
