//! Running cargo and other programs.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
pub(crate) use mesh_rack::shell::{limited, read, run};

pub(crate) fn cargo() -> Command {
    let mut command = Command::new(env!("CARGO"));
    forget_our_package(&mut command).current_dir(crate::root());
    command
}

/// What cargo told us of our own package would make some build scripts run again.
pub(crate) fn forget_our_package(command: &mut Command) -> &mut Command {
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|ours| name.to_string_lossy().starts_with(ours))
        {
            command.env_remove(name);
        }
    }
    command
}

/// Where rustup cannot add the target, `RUST_SRC` names the `library` directory of Rust's source, from
/// which `library` is then built.
pub(crate) fn for_target<'a>(
    cargo: &'a mut Command,
    target: &str,
    library: &str,
) -> &'a mut Command {
    if let Some(source) = std::env::var_os("RUST_SRC") {
        cargo.arg(format!("-Zbuild-std={library}")).env("RUSTC_BOOTSTRAP", "1");
        cargo.env("__CARGO_TESTS_ONLY_SRC_ROOT", source);
    }
    cargo.args(["--target", target])
}

/// Builds `targets` of meshd-uring for release, and returns the one called `name`. Cargo says where
/// it is, which its configuration can change.
pub(crate) fn build(targets: &[&str], name: &str) -> Result<PathBuf> {
    let mut command = cargo();
    command.args(["build", "--release", "--package", "meshd-uring"]).args(targets);
    let messages =
        read(command.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit()))?;
    serde_json::Deserializer::from_str(&messages)
        .into_iter::<serde_json::Value>()
        .filter_map(|message| message.ok()?["executable"].as_str().map(PathBuf::from))
        .find(|program| program.ends_with(name))
        .context("cargo named no executable")
}
