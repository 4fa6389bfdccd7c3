//! Building the release under `target/last-release`, and finding both builds.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{COMMIT, reuse, source};
use crate::bindings::{self, Profile};
use crate::shell::{self, limited};
use crate::{firmware, python, root};

const FOLDER: &str = "last-release";
/// With the whole workspace and an example selected, the dependencies have the features that
/// `cargo test --workspace` has built them with.
pub(super) const PROGRAMS: [&str; 5] =
    ["build", "--workspace", "--bin=mesh", "--bin=meshd-uring", "--example=tally"];

/// One side of the comparison.
pub(super) struct Build {
    pub name: &'static str,
    pub source: PathBuf,
    /// The directory that has `mesh` and `meshd-uring`.
    pub programs: PathBuf,
}

pub(super) struct Builds {
    pub released: Build,
    pub present: Build,
}

impl Builds {
    /// Brings the present build up to date. The release must have been built.
    pub(super) fn locate() -> Result<Self> {
        let present = Build { name: "new", source: root().into(), programs: build_present()? };
        let released = Build {
            name: "released",
            source: place("source"),
            programs: place("target").join("debug"),
        };
        for program in ["mesh", "meshd-uring"] {
            let [old, new] = [&released, &present].map(|build| build.programs.join(program));
            let bytes = fs::read(&old).with_context(|| format!("{old:?} has not been built"))?;
            ensure!(
                bytes != fs::read(&new)?,
                "{old:?} and {new:?} are the same program; remove target/{FOLDER}, and see that \
                 the workspace's version was raised after the release"
            );
        }
        Ok(Self { released, present })
    }

    /// The released examples, among present daemons.
    pub(super) fn firmware(&self) -> firmware::Builds {
        released_firmware(self.present.programs.clone())
    }
}

/// Something of the release's. Its Python package is installed in `python`.
pub(super) fn place(name: &str) -> PathBuf {
    root().join("target").join(FOLDER).join(name)
}

/// Returns the directory of its programs.
pub(super) fn build_present() -> Result<PathBuf> {
    bindings::build(&PROGRAMS, "mesh")
}

/// Builds the release. It leaves the present build's commands alone, so it may run beside any step.
pub(crate) fn build() -> Result<()> {
    python::provide(FOLDER, &[COMMIT], |_| {
        source::unpack(COMMIT, &place("source"))?;
        reuse_dependencies()
    })?;
    shell::run(cargo().args(PROGRAMS).arg("--locked"))?;
    build_wheel()?;
    build_firmware()
}

/// Cargo, in the release's workspace.
pub(super) fn cargo() -> Command {
    let mut cargo = limited(1800, env!("CARGO"));
    shell::forget_our_package(&mut cargo).current_dir(place("source"));
    set_apart(&mut cargo, &place("target"));
    cargo
}

/// Whatever directories the user's configuration names are the present build's.
fn set_apart<'a>(cargo: &'a mut Command, target: &Path) -> &'a mut Command {
    cargo.env("CARGO_TARGET_DIR", target).env("CARGO_BUILD_BUILD_DIR", target);
    cargo.env("CARGO_INCREMENTAL", "0")
}

fn reuse_dependencies() -> Result<()> {
    // The wheel's dependencies have other features. The present wheel needs them anyway.
    let debug = bindings::build(&["build", "--package=meshd-python"], "libmeshd_native.so")?;
    reuse::dependencies(&debug, &place("target").join("debug"), &place("source/Cargo.lock"))?;

    let (present, released) = (firmware::Builds::locate()?, released_firmware(debug));
    let lockfile = released.source.join("Cargo.lock");
    for profile in [Path::new("small"), &Path::new(firmware::BARE_METAL).join("small")] {
        let [from, to] = [&present, &released].map(|builds| builds.firmware.join(profile));
        reuse::dependencies(&from, &to, &lockfile)?;
    }
    Ok(())
}

fn build_wheel() -> Result<()> {
    python::install()?;
    let wheels = tempfile::tempdir()?;
    let mut maturin = bindings::maturin(&place("source"), Profile::Dev, wheels.path());
    shell::run(set_apart(&mut maturin, &place("target")))?;
    let wheel = fs::read_dir(&wheels)?.next().context("maturin made no wheel")??.path();
    let mut pip = python::pip_install(&python::program("python"));
    shell::run(pip.args(["--no-deps", "--upgrade", "--target"]).arg(place("python")).arg(wheel))
}

fn released_firmware(daemons: PathBuf) -> firmware::Builds {
    let source = place("source").join(firmware::WORKSPACE);
    firmware::Builds { daemons, source, firmware: place("firmware"), hosted_profile: "debug" }
}

fn build_firmware() -> Result<()> {
    let builds = released_firmware(place("target").join("debug"));
    shell::run(set_apart(&mut builds.cargo("build --locked"), &builds.firmware))?;
    firmware::compile_c(&builds, "examples/blocking.c", "blocking")?;
    // No other profile fits the board.
    let mut board = builds.cargo("build --locked --profile=small --package=mesh-cortex-m");
    shell::run(firmware::for_bare_metal(set_apart(&mut board, &builds.firmware)))
}
