//! The guest's only file system: an initramfs.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};

use super::{COMPILER, debian};
use crate::root;
use crate::shell::{self, limited};

/// What the commands are linked with, which the cross compiler has.
const LIBRARIES: [&str; 4] = ["ld-linux-aarch64.so.1", "libc.so.6", "libm.so.6", "libgcc_s.so.1"];

pub(super) fn pack(commands: &Path, image: &Path) -> Result<()> {
    let tree = tempfile::tempdir()?;
    for dir in ["bin", "lib"] {
        fs::create_dir(tree.path().join(dir))?;
    }
    let put = |from: &Path, to: &str| {
        fs::copy(from, tree.path().join(to)).with_context(|| format!("cannot copy {from:?}"))
    };
    put(&root().join("tests/arm/init"), "init")?;
    put(&root().join("tests/data/digits.csv"), "digits.csv")?;
    put(&debian::busybox(), "bin/busybox")?;
    for name in ["mesh", "meshd-uring"] {
        put(&commands.join(name), &format!("bin/{name}"))?;
    }
    for name in LIBRARIES {
        let found = shell::read(limited(30, COMPILER).arg(format!("-print-file-name={name}")))?;
        put(Path::new(found.trim()), &format!("lib/{name}"))?;
    }
    let mut cpio = limited(120, "sh");
    cpio.args(["-c", "find . | cpio --create --format=newc --owner=0:0 --quiet"]);
    shell::run(cpio.current_dir(&tree).stdout(File::create(image)?))
}
