//! `cargo xtask acceptance`: builds and installs what tests/acceptance needs, and runs it.

use anyhow::{Context, Result, ensure};

use crate::shell::{self, cargo};
use crate::{programs, python};

#[derive(clap::Args)]
pub(crate) struct Acceptance {
    /// Run only the tests with this in their names
    #[arg(default_value = "", hide_default_value = true)]
    filter: String,
    /// Test the release build with 200 faults, 10,000 tasks under kills and 10 minutes of packet loss
    #[arg(long)]
    long: bool,
    /// For the random faults and kills
    #[arg(long, default_value_t = SEED)]
    seed: u64,
}

const SEED: u64 = 1;

/// Every test, at its short length.
pub(crate) fn test() -> Result<()> {
    Acceptance { filter: String::new(), long: false, seed: SEED }.run()
}

impl Acceptance {
    pub(crate) fn run(&self) -> Result<()> {
        let programs = if self.long { programs::release()? } else { programs::debug()? };
        // With the whole workspace selected, cargo reuses what `cargo test --workspace` has built.
        let tests = || {
            let mut tests = cargo();
            tests.args(["test", "--locked", "--workspace", "--test=acceptance", "--"]);
            tests.arg("--include-ignored");
            tests
        };
        let list = shell::read(tests().args(["--list", &self.filter]))?;
        ensure!(list.contains(": test"), "no test has {:?} in its name", self.filter);
        let names = list.lines().filter_map(|line| line.strip_suffix(": test"));
        let wheels = python::install_mpi_wheels()?;
        python::install_torch()?;

        let (patient, others): (Vec<_>, Vec<_>) = names.partition(|it| it.starts_with("limits::"));
        // Some of the others have short dead times, and one keeps every core busy.
        for (names, threads) in [(patient, "--test-threads=2"), (others, "--test-threads=1")] {
            if names.is_empty() {
                continue;
            }
            let mut tests = tests();
            tests.args([threads, "--exact"]).args(names);
            if self.long {
                tests.arg("--show-output").env("MESH_TEST_LONG", "1");
            }
            tests.env("MESH_TEST_PROGRAMS", &programs).env("MESH_TEST_SEED", self.seed.to_string());
            tests.env("MESH_TEST_PYTHON", python::program("python"));
            tests.env("MESH_TEST_TORCH", python::with_torch()).env("MESH_TEST_MPI_WHEELS", &wheels);
            shell::run(&mut tests)
                .context("a test failed; docs/acceptance.md lists what they need")?;
        }
        Ok(())
    }
}
