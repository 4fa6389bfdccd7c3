//! Running each test in namespaces of its own, with what `cargo xtask acceptance` provides.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mesh_rack::namespaces;

/// Holds the test's name, in the process that runs its body.
const INSIDE: &str = "MESH_TEST_INSIDE";

pub struct Setup {
    /// The directory of the build under test.
    pub programs: PathBuf,
    /// An interpreter that has mpi4py.
    pub python: PathBuf,
    /// An interpreter that has PyTorch.
    pub torch: PathBuf,
    /// Holds an environment with mpi4py for each MPI's own wheel.
    pub mpi_wheels: PathBuf,
    pub seed: u64,
    pub is_long: bool,
}

impl Setup {
    fn from_environment() -> Result<Self> {
        let variable = |name: &str| {
            env::var(name)
                .with_context(|| format!("{name} is not set: use `cargo xtask acceptance`"))
        };
        Ok(Self {
            programs: variable("MESH_TEST_PROGRAMS")?.into(),
            python: variable("MESH_TEST_PYTHON")?.into(),
            torch: variable("MESH_TEST_TORCH")?.into(),
            mpi_wheels: variable("MESH_TEST_MPI_WHEELS")?.into(),
            seed: variable("MESH_TEST_SEED")?.parse()?,
            is_long: env::var_os("MESH_TEST_LONG").is_some(),
        })
    }
}

/// Starts the calling test again in new namespaces, and runs `body` there. So whatever happens to
/// it, no process, mount or network is left for the next test.
pub fn isolated(body: impl FnOnce(&Setup) -> Result<()>) -> Result<()> {
    let setup = Setup::from_environment()?;
    let thread = std::thread::current();
    let name = thread.name().context("a test's thread has the test's name")?;
    if env::var(INSIDE).is_ok_and(|inside| inside == name) {
        namespaces::prepare()?;
        return body(&setup);
    }
    let mut again = namespaces::unshare();
    // In the foreground, Ctrl-C reaches the test too.
    again.args(["timeout", "--foreground", "--verbose", "--signal=KILL"]);
    again.arg(if setup.is_long { "60m" } else { "10m" }).arg(env::current_exe()?);
    again.args(["--exact", name, "--include-ignored", "--nocapture", "--quiet"]).env(INSIDE, name);
    let output = again.output().context("cannot start unshare")?;
    let [said, complaint] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    // A name that matched no test would succeed too.
    ensure!(output.status.success() && said.contains(" 1 passed;"), "{complaint}{said}");
    print!("{complaint}");
    Ok(())
}

/// A file of the checkout, by its path from the top.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}
