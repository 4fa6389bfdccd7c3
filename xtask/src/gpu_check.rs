//! `cargo xtask gpu-check`: builds the check of the CUDA backend as one file. CI runs it too,
//! on a machine that has a GPU.

use std::fs;

use anyhow::{Context, Result, ensure};

use crate::shell::{self, limited};
use crate::{bindings, root};

pub(crate) fn run() -> Result<()> {
    let built = shell::build(&["--example=gpu-check"], "gpu-check")?;
    let copy = root().join("target/gpu-check");
    fs::create_dir_all(root().join("target"))?;
    fs::copy(&built, &copy).with_context(|| format!("cannot write {copy:?}"))?;
    println!("Copy {} to a machine with an NVIDIA driver, and run it there.", copy.display());
    Ok(())
}

/// The check, and the README's first command with its defaults.
pub(crate) fn where_there_is_a_gpu() -> Result<()> {
    // The second is how WSL offers a GPU.
    if !fs::exists("/dev/nvidiactl")? && !fs::exists("/usr/lib/wsl/lib/libcuda.so.1")? {
        eprintln!("This machine has no NVIDIA GPU, so nothing ran on one.");
        return Ok(());
    }
    // As the workspace's tests have left them built.
    let programs = bindings::build(&["test", "--workspace", "--no-run"], "mesh")?;
    let checked = shell::run(&mut limited(2400, programs.join("examples/gpu-check")));
    let output = tempfile::Builder::new().suffix(".csv").tempfile()?;
    let mut mesh = limited(300, programs.join("mesh"));
    mesh.args("--local 3 program run kmeans --input tests/data/digits.csv --set k=10".split(' '));
    let table = shell::read(mesh.arg("--output").arg(output.path()).current_dir(root()))?;
    ensure!(table.contains(" cuda "), "no member used the GPU:\n{table}");
    let golden = fs::read(root().join("tests/data/golden/centroids.csv"))?;
    ensure!(fs::read(output.path())? == golden, "the GPU's centroids are not the golden ones");
    checked
}
