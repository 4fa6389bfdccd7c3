//! The release's Rust code, as a user of the present crates.
//!
//! It calls rustc on the libraries that cargo has built. A workspace for these users would choose
//! other features, and compile every dependency again.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;

use super::builds::{self, Builds, PROGRAMS};
use crate::shell::{self, limited};

const PROGRAM: &[&str] = &["--crate-type=bin"];
const LIBRARY: &[&str] = &["--crate-type=lib"];
const TEST: &[&str] = &["--test"];

/// Examples and tests, by their roots.
const USERS: [(&str, &[&str]); 8] = [
    ("meshd-uring/examples/ledger.rs", PROGRAM),
    ("meshd-uring/examples/tally.rs", PROGRAM),
    ("meshd-uring/examples/total.rs", PROGRAM),
    ("meshd-uring/examples/worker.rs", PROGRAM),
    ("tests/system/main.rs", TEST),
    ("mesh-core/endpoint/tests/links/main.rs", TEST),
    ("mesh-core/firmware/c/src/lib.rs", LIBRARY),
    ("mesh-core/sim/src/lib.rs", LIBRARY),
];
/// The core's two hosts use most of its interface, which no example does.
const HOSTS: [(&str, &[&str]); 2] = [
    ("mesh-core/endpoint/src/lib.rs", LIBRARY),
    ("meshd-uring/src/lib.rs", &["--crate-type=lib", "--cfg=feature=\"commands\""]),
];

pub(super) fn check(Builds { released, .. }: &Builds) -> Result<()> {
    // The release's own libraries stand in for dependencies that the present build has dropped.
    let mut libraries = find_libraries(builds::cargo, &[])?;
    libraries.retain(|name, _| !name.starts_with("mesh"));
    // The model check brings the simulator's dependencies, and no program needs the endpoint.
    libraries.extend(find_libraries(shell::cargo, &["--bin=model", "--lib"])?);
    let mut compiler = Compiler { libraries, place: tempfile::tempdir()? };
    let mut errors = compiler.check_all(&released.source, &USERS);

    // The hosts also use the hidden module `secure`, which may change. They keep the release's.
    let secure = released.source.join("mesh-core/src/secure/mod.rs");
    let core = compiler.place.path().join("core.rs");
    fs::write(&core, format!("pub use mesh_core::*;\n#[path = {secure:?}]\npub mod secure;\n"))?;
    let core = compiler.check(&core, LIBRARY, "core_with_released_secure")?;
    compiler.libraries.insert("mesh_core".into(), core);
    errors.extend(compiler.check_all(&released.source, &HOSTS));
    ensure!(errors.is_empty(), "{}", errors.join("\n"));
    Ok(())
}

/// The files of a workspace's libraries and of their direct dependencies, by the crates' names.
fn find_libraries(cargo: fn() -> Command, targets: &[&str]) -> Result<BTreeMap<String, PathBuf>> {
    let tree = "tree --locked --workspace --depth=1 --no-dedupe --edges=normal,dev --prefix=none";
    let tree = shell::read(cargo().args(tree.split(' ')))?;
    let direct: HashSet<_> = tree.lines().map(|line| line.replacen(" v", "@", 1)).collect();
    let direct: HashSet<_> = direct.iter().filter_map(|line| line.split(' ').next()).collect();

    let mut build = cargo();
    build.args(PROGRAMS).args(targets).args(["--locked", "--message-format=json"]);
    let messages = shell::read(&mut build)?;
    let mut messages =
        messages.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    // A crate that a build script uses too is built twice. The one with more features is ours.
    messages.sort_by_key(|message| message["features"].as_array().map(Vec::len));

    let library = |message: &Value| {
        let (origin, package) = message["package_id"].as_str()?.rsplit_once('#')?;
        let file = message["filenames"][0].as_str().filter(|file| file.ends_with(".rlib"))?;
        let is_wanted = origin.starts_with("path+") || direct.contains(package);
        is_wanted.then_some((message["target"]["name"].as_str()?.to_owned(), file.into()))
    };
    Ok(messages.iter().filter_map(library).collect())
}

struct Compiler {
    libraries: BTreeMap<String, PathBuf>,
    place: TempDir,
}

impl Compiler {
    /// Returns the errors.
    fn check_all(&self, source: &Path, roots: &[(&str, &[&str])]) -> Vec<String> {
        let check =
            |(root, flags): &(&str, &[&str])| self.check(&source.join(root), flags, "user").err();
        roots.iter().filter_map(check).map(|error| format!("{error:#}")).collect()
    }

    /// As `cargo check` does. Returns the crate's metadata.
    fn check(&self, root: &Path, flags: &[&str], name: &str) -> Result<PathBuf> {
        let output = self.place.path().join(format!("lib{name}.rmeta"));
        let mut rustc = limited(600, "rustc");
        rustc.args([
            "--edition=2024",
            "--emit=metadata",
            "--cap-lints=allow",
            "--crate-name",
            name,
        ]);
        rustc.args(flags).arg(root).arg("-o").arg(&output);
        let mut folders = HashSet::new();
        for (name, file) in &self.libraries {
            rustc.arg(format!("--extern={name}={}", file.display()));
            folders.insert(file.parent().context("a library is in no directory")?);
        }
        rustc.args(folders.iter().map(|folder| format!("-Ldependency={}", folder.display())));
        // The tests name these, and are not run.
        rustc.env("CARGO_BIN_EXE_mesh", "").env("CARGO_BIN_EXE_meshd-uring", "");
        rustc.env("CARGO_MANIFEST_DIR", "").env("CARGO_PKG_VERSION", "");

        let ended = rustc.output().context("cannot start rustc")?;
        let complaint = String::from_utf8_lossy(&ended.stderr);
        ensure!(ended.status.success(), "{root:?} does not compile:\n{complaint}");
        Ok(output)
    }
}
