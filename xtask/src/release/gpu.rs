//! The PTX that one build makes, under the other's runner, on the stand-in for a GPU.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};

use super::builds::{Build, Builds};
use super::programs::CENTROIDS;
use crate::shell::{self, limited};
use crate::{bindings, root};

pub(super) fn check(Builds { released, present }: &Builds) -> Result<()> {
    // The released runner does not seat one program before the next, so it gets one at a time.
    run(released, present, true)?;
    run(present, released, false)
}

fn run(builder: &Build, runner: &Build, has_neighbour: bool) -> Result<()> {
    let (place, nvcc) = (tempfile::tempdir()?, bindings::install_cuda()?.join("bin/nvcc"));
    let mesh = |build: &Build, words: &str| -> Command {
        let mut mesh = limited(300, build.programs.join("mesh"));
        mesh.args(words.split(' ')).current_dir(&place).env("MESH_DIR", place.path().join("run"));
        mesh.env("LD_LIBRARY_PATH", mesh_stand_in::DIRECTORY).env(mesh_stand_in::VERSION, "13000");
        mesh.env("NVCC", &nvcc).env_remove("CUDA_VISIBLE_DEVICES");
        mesh
    };
    let call = |words: &str| shell::read(&mut mesh(runner, words));
    fs::copy(root().join("tests/data/digits.csv"), place.path().join("digits.csv"))?;
    fs::write(place.path().join("bodies.csv"), "1,0,0,0,0,0,0\n1,1,0,0,0,1,0\n")?;
    for name in ["kmeans", "nbody"] {
        let source = builder.source.join(format!("kernels/{name}.cu"));
        shell::read(mesh(builder, "program build --arch=sm_86").arg(source))?;
    }

    call("up --local=1 --backend=cuda")?;
    let outcome = (|| {
        // A change parks the kernel, and launches it again.
        call("program start nbody.mesh --input=bodies.csv --set=steps=0 --period=20ms")?;
        call("program set nbody dt=0.5")?;
        call("program output nbody")?;
        call("program stop nbody")?;
        if has_neighbour {
            call("program start nbody --input=bodies.csv --set=steps=0 --period=20ms --sms=1")?;
        }
        call("program run kmeans.mesh --input=digits.csv --set=k=10 --output=centroids.csv")
    })();
    let stopped = call("down");
    outcome.and(stopped)?;
    let is_golden =
        fs::read(place.path().join("centroids.csv"))? == fs::read(root().join(CENTROIDS))?;
    ensure!(
        is_golden,
        "the {} PTX gave other centroids under the {} runner",
        builder.name,
        runner.name
    );
    Ok(())
}
