//! Gives the release's build the dependencies that the present build has compiled.
//!
//! The two cannot share a target directory. Cargo would give both versions of our own crates the
//! same file names, and tell them apart only by the times of their sources.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::Path;

use anyhow::Result;

use crate::shell::{self, limited};

/// Copies between the directories of one profile, such as `target/debug`. It leaves out the
/// packages that `lockfile` does not take from a registry. Cargo checks the rest before using them.
pub(super) fn dependencies(from: &Path, to: &Path, lockfile: &Path) -> Result<()> {
    let Ok(lock) = File::open(from.join(".cargo-lock")) else { return Ok(()) };
    // No cargo may write there meanwhile.
    lock.lock()?;
    let lockfile = fs::read_to_string(lockfile)?;
    let own = own_packages(&lockfile);
    let mut hashes = HashSet::new();
    for unit in names_in(&from.join(".fingerprint"))? {
        if let Some((package, hash)) = unit.rsplit_once('-')
            && !own.contains(&package)
        {
            hashes.insert(hash.to_owned());
        }
    }
    for folder in [".fingerprint", "build", "deps"] {
        let mut names = names_in(&from.join(folder))?;
        names.retain(|name| name.split(['-', '.']).any(|word| hashes.contains(word)));
        fs::create_dir_all(to.join(folder))?;
        for names in names.chunks(1000) {
            // Cargo goes by the files' times, which `-a` keeps.
            let mut copy = limited(600, "cp");
            copy.args(["-a", "--reflink=auto", "-t"]).arg(to.join(folder)).args(names);
            shell::run(copy.current_dir(from.join(folder)))?;
        }
    }
    Ok(())
}

fn own_packages(lockfile: &str) -> Vec<&str> {
    let own = lockfile.split("[[package]]").filter(|package| !package.contains("\nsource = "));
    own.filter_map(|package| package.strip_prefix("\nname = \"")?.split('"').next()).collect()
}

fn names_in(folder: &Path) -> Result<Vec<String>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
}

#[test]
fn nothing_of_our_own_packages_is_copied() {
    let [from, to] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let files = [
        ".cargo-lock",
        ".fingerprint/hex-01/lib",
        ".fingerprint/meshd-c-02/lib",
        "build/meshd-c-02/output",
        "deps/libhex-01.rlib",
        "deps/libmeshd-02.rlib",
        "deps/libmeshd.so",
        "mesh",
    ];
    for file in files.map(|file| from.path().join(file)) {
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, "").unwrap();
    }
    dependencies(from.path(), to.path(), &crate::root().join("Cargo.lock")).unwrap();
    let copied: Vec<_> = files.into_iter().filter(|file| to.path().join(file).exists()).collect();
    assert_eq!(copied, [".fingerprint/hex-01/lib", "deps/libhex-01.rlib"]);
}
