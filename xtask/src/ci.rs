//! `cargo xtask ci`: every check beyond `cargo test --workspace`. A missing program fails it.

use std::path::Path;
use std::thread;

use anyhow::{Result, ensure};

use crate::shell::{self, cargo, limited};
use crate::{
    acceptance, arm, bench, bindings, epoll, firmware, gpu_check, ptx, python, release, root,
};

pub(crate) fn run() -> Result<()> {
    // Most of these steps use one core. The tests that follow have the machine to themselves.
    thread::scope(|scope| {
        let lanes = [lints_and_packages, python_ptx_and_simulations, firmware_and_release, on_arm];
        let running = lanes.map(|lane| scope.spawn(lane));
        running.into_iter().try_for_each(|lane| lane.join().expect("a check panicked"))
    })?;
    eprintln!("== the system tests, with io_uring refused");
    epoll::test()?;
    eprintln!("== the C and Python libraries");
    bindings::test(&[])?;
    eprintln!("== firmware");
    firmware::test()?;
    eprintln!("== beside the latest release");
    release::test()?;
    eprintln!("== on a real GPU");
    gpu_check::where_there_is_a_gpu()?;
    eprintln!("== the acceptance tests");
    acceptance::test()?;
    eprintln!("== the benchmarks run");
    bench::smoke()
}

fn lints_and_packages() -> Result<()> {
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
    // Both leave their own build of the commands in `target/debug`, so they share a lane.
    eprintln!("== the packages");
    crate::dist::smoke()?;
    eprintln!("== cargo install");
    installs()
}

/// In this order, the release reuses what the firmware's build has compiled.
fn firmware_and_release() -> Result<()> {
    firmware::build()?;
    eprintln!("== the latest release");
    release::build()
}

/// The emulated machine's clock counts instructions, so the other lanes cannot make it late.
fn on_arm() -> Result<()> {
    eprintln!("== on Arm");
    arm::build()?;
    arm::test()
}

fn python_ptx_and_simulations() -> Result<()> {
    eprintln!("== ruff and mypy");
    python::lint()?;
    eprintln!("== PTX");
    ptx::run(true)?;
    eprintln!("== the model check");
    crate::simulate("model", &[])?;
    eprintln!("== the simulator");
    crate::simulate("storms", &["--seeds=2000".into()])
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
    // Other linkers than Rust's own keep a library that only dead code calls.
    let libraries = shell::read(limited(60, "ldd").arg(place.path().join("bin/mesh")))?;
    ensure!(
        !(cfg!(target_arch = "x86_64") && libraries.contains("libm.so")),
        "mesh loads libm, which slows each launch; add the new function to cli/math.rs"
    );
    let kmeans = "--local 3 program run kmeans --input digits.csv --set k=10";
    let centroids = shell::read(installed("mesh").args(kmeans.split(' ')))?;
    ensure!(centroids.lines().count() == 10, "the installed mesh printed:\n{centroids}");
    Ok(())
}
