//! The builds of the commands and examples that the benchmarks and the acceptance tests run. Each
//! function returns a build's directory.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::{bindings, shell};

/// As the workspace's tests have left them built.
pub(crate) fn debug() -> Result<PathBuf> {
    bindings::build(&["test", "--workspace", "--no-run"], "mesh")
}

pub(crate) fn release() -> Result<PathBuf> {
    shell::build(&["--example=ledger", "--example=worker"], "worker")?;
    // Alone, as users build them. Beside an example they get the tests' features, and start 5% slower.
    let mesh = shell::build(&["--bins"], "mesh")?;
    Ok(mesh.parent().context("cargo named no directory")?.into())
}
