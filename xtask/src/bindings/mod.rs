//! The C and Python libraries: building and installing them, and testing what was installed.

pub(crate) mod c;
pub(crate) mod headers;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use crate::shell::{self, cargo, limited};
use crate::{python, root};

/// NVIDIA's compiler and runtime, for the example that has a kernel.
const CUDA: [&str; 5] = [
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-cccl==13.0.85",
];

#[derive(Clone, Copy)]
pub(crate) enum Profile {
    Dev,
    Release,
}

impl Profile {
    fn flag(self) -> &'static str {
        match self {
            Self::Dev => "--profile=dev",
            Self::Release => "--profile=release",
        }
    }
}

/// Runs cargo, and returns the directory in which it made `file`.
pub(crate) fn build(arguments: &[&str], file: &str) -> Result<PathBuf> {
    build_with(cargo().args(arguments), file)
}

pub(crate) fn build_with(command: &mut Command, file: &str) -> Result<PathBuf> {
    command.args(["--locked", "--message-format=json-render-diagnostics"]);
    let messages = shell::read(command.stderr(Stdio::inherit()))?;
    let messages = serde_json::Deserializer::from_str(&messages).into_iter::<serde_json::Value>();
    let mut made = messages.flatten().flat_map(|mut message| {
        serde_json::from_value::<Vec<PathBuf>>(message["filenames"].take()).unwrap_or_default()
    });
    let made = made.find(|path| path.ends_with(file));
    Ok(made
        .as_deref()
        .and_then(Path::parent)
        .with_context(|| format!("cargo made no {file}"))?
        .into())
}

/// The command that builds the wheel of the checkout at `source` into `wheels`.
pub(crate) fn maturin(source: &Path, profile: Profile, wheels: &Path) -> Command {
    let mut maturin = limited(1800, python::program("maturin"));
    // Its cargo must see what ours does, or each would build some crates again after the other.
    shell::forget_our_package(&mut maturin).current_dir(source.join("meshd-uring/python"));
    let profile = match profile {
        Profile::Dev => profile.flag(),
        Profile::Release => "--profile=wheel",
    };
    maturin.args(["build", "--locked", profile, "--out"]).arg(wheels);
    maturin
}

/// Builds the wheel, and installs it in the environment that has PyTorch and in the plain one.
pub(crate) fn install_wheel(profile: Profile) -> Result<()> {
    python::install()?;
    python::install_torch()?;
    let wheels = tempfile::tempdir()?;
    shell::run(&mut maturin(root(), profile, wheels.path()))?;
    let wheel = fs::read_dir(&wheels)?.next().context("maturin made no wheel")??.path();
    [python::program("python"), python::with_torch()].iter().try_for_each(|interpreter| {
        shell::run(
            python::pip_install(interpreter).args(["--force-reinstall", "--no-deps"]).arg(&wheel),
        )
    })
}

/// Returns the toolkit's directory.
pub(crate) fn install_cuda() -> Result<PathBuf> {
    python::install()?;
    python::provide("nvcc", &CUDA, |place| {
        let mut pip = python::pip_install(&python::program("python"));
        shell::run(pip.args(["--no-deps", "--target"]).arg(place).args(CUDA))
    })?;
    Ok(root().join("target/nvcc/nvidia/cu13"))
}

/// Runs tests/bindings, whose conftest.py lists what it is given.
pub(crate) fn test(pytest_arguments: &[String]) -> Result<()> {
    // The daemon and the examples, as the workspace's tests have left them built.
    let programs = build(&["test", "--workspace", "--no-run"], "mesh")?;
    let prefix = tempfile::tempdir()?;
    c::install(prefix.path(), Profile::Dev)?;
    install_wheel(Profile::Dev)?;
    let cuda = install_cuda()?;

    let seconds = if std::env::var_os("MESH_TEST_LONG").is_some() { 5400 } else { 1800 };
    let mut pytest = limited(seconds, python::program("pytest"));
    pytest.args(["--quiet", "-p", "no:cacheprovider", "tests/bindings"]).args(pytest_arguments);
    pytest.env("MESH_TEST_PROGRAMS", programs).env("MESH_TEST_PREFIX", prefix.path());
    pytest.env("MESH_TEST_TORCH", python::with_torch());
    pytest.env("MESH_TEST_CUDA", cuda);
    pytest.env("MESH_TEST_STAND_IN", mesh_stand_in::DIRECTORY);
    shell::run(pytest.current_dir(root()))
}
