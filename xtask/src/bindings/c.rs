//! `cargo xtask install-c`

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use super::Profile;
use crate::root;

/// As meshd-uring/c/build.rs gives it.
const SONAME: &str = "libmeshd.so.0";

pub(crate) fn install(prefix: &Path, profile: Profile) -> Result<()> {
    let prefix = std::path::absolute(prefix)?;
    let cannot =
        || format!("cannot install in {prefix:?}; choose a --prefix that you may write to");
    // Before the build, which takes minutes.
    for directory in ["include", "lib/pkgconfig"].map(|directory| prefix.join(directory)) {
        let writable =
            fs::create_dir_all(&directory).and_then(|()| NamedTempFile::new_in(directory));
        writable.with_context(cannot)?;
    }
    let built = super::build(&["build", profile.flag(), "--package=meshd-c"], "libmeshd.so")?;
    copy_in(&built, &prefix, &prefix.to_string_lossy().replace(' ', "\\ ")).with_context(cannot)?;
    eprintln!(
        "Installed. pkg-config finds it with PKG_CONFIG_PATH={}/lib/pkgconfig",
        prefix.display()
    );
    Ok(())
}

/// pkg-config knows `prefix` as `known_as`.
pub(crate) fn copy_in(built: &Path, prefix: &Path, known_as: &str) -> io::Result<()> {
    let (source, lib) = (root().join("meshd-uring/c"), prefix.join("lib"));
    for header in fs::read_dir(source.join("include"))? {
        let header = header?;
        replace(&prefix.join("include"), header.file_name(), &fs::read(header.path())?)?;
    }
    replace(&lib, "libmeshd.a", &fs::read(built.join("libmeshd.a"))?)?;
    replace(&lib, SONAME, &fs::read(built.join("libmeshd.so"))?)?;
    let _ = fs::remove_file(lib.join("libmeshd.so"));
    symlink(SONAME, lib.join("libmeshd.so"))?;
    let description = fs::read_to_string(source.join("meshd.pc.in"))?
        .replace("@PREFIX@", known_as)
        .replace("@VERSION@", env!("CARGO_PKG_VERSION"));
    replace(&lib.join("pkgconfig"), "meshd.pc", description.as_bytes())
}

/// By a rename, since writing over a library would crash the programs that have it mapped.
fn replace(directory: &Path, name: impl AsRef<Path>, bytes: &[u8]) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(directory)?;
    file.write_all(bytes)?;
    file.as_file().set_permissions(fs::Permissions::from_mode(0o644))?;
    file.persist(directory.join(name))?;
    Ok(())
}
