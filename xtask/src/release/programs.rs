//! Programs that one build compiles and the other's daemons run.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use super::builds::{Build, Builds};
use super::fleet::{Client, Fleet, expect_exit};
use crate::root;
use crate::shell::{self, limited};

const SOURCE: &str = "kernels/kmeans.cu";
pub(super) const CENTROIDS: &str = "tests/data/golden/centroids.csv";

/// Runs the README's first command with `program`, which every member must take part in.
pub(super) fn expect_centroids(client: &Client<'_>, program: impl AsRef<OsStr>) -> Result<()> {
    let place = tempfile::tempdir()?;
    let output = place.path().join("centroids.csv");
    let mut mesh = client.mesh("program run");
    mesh.arg(program).args("--input tests/data/digits.csv --set k=10 --output".split(' '));
    let (_, said) = expect_exit(mesh.arg(&output).current_dir(root()), 0)?;

    // A run succeeds with the same bytes when it has left members out.
    let everyone = format!("on members {}\n", client.rack.everyone());
    let is_loss = |line: &str| line.contains(" member ");
    ensure!(said.contains(&everyone) && !said.lines().any(is_loss), "not all took part:\n{said}");
    let is_golden = fs::read(output)? == fs::read(root().join(CENTROIDS))?;
    ensure!(is_golden, "the centroids differ from {CENTROIDS}");
    Ok(())
}

fn build_file(build: &Build, file: &Path) -> Result<()> {
    let mut mesh = limited(300, build.programs.join("mesh"));
    mesh.args(["program", "build"]).arg(build.source.join(SOURCE)).arg("--output").arg(file);
    shell::read(&mut mesh).map(drop)
}

pub(super) fn released_file(Builds { released, present }: &Builds) -> Result<()> {
    let place = tempfile::tempdir()?;
    let file = place.path().join("released.mesh");
    build_file(released, &file)?;
    Fleet::with(&[present; 3], |fleet| expect_centroids(&fleet.client(present, 0), &file))
}

pub(super) fn present_source(builds: &Builds) -> Result<()> {
    let Builds { released, present } = builds;
    let place = tempfile::tempdir()?;
    let file = place.path().join("present.mesh");
    build_file(present, &file)?;
    Fleet::mixed(builds, |fleet| {
        expect_centroids(&fleet.client(present, 0), SOURCE)?;
        expect_centroids(&fleet.client(released, 0), &file)
    })
}

/// A released member would pass over an option in silence, and its runner lacks the planner's new calls.
pub(super) fn new_options(builds: &Builds) -> Result<()> {
    let place = tempfile::tempdir()?;
    let source = place.path().join("any.cu");
    let counter = fs::read_to_string(root().join("tests/data/counter.cu"))?;
    fs::write(
        &source,
        counter.replace("MESH_ALL_REDUCE(MESH_MAX, MESH_I64)", "MESH_ANY_OPERATION"),
    )?;
    Fleet::mixed(builds, |fleet| {
        let refuses = |words: &str, code, cause: &str| -> Result<()> {
            let mut mesh = fleet.client(&builds.present, 0).mesh(words);
            let (_, said) = expect_exit(mesh.current_dir(root()), code)?;
            ensure!(said.contains(cause), "`{words}` said: {said}");
            Ok(())
        };
        refuses("bench rounds --mode attached --in-place", 1, "too old for attached rounds")?;
        refuses("program run heat --input tests/data/digits.csv", 1, "upgrade them")?;
        refuses(&format!("program run {}", source.display()), 2, "too old for it")
    })
}
