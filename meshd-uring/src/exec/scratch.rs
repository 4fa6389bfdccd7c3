//! Private directories that go when this is dropped.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use tempfile::TempDir;

pub(crate) struct Scratch {
    /// The processes' `TMPDIR`.
    pub disk: TempDir,
    /// For what MPI maps, and leaves behind when killed.
    pub memory: TempDir,
}

impl Scratch {
    pub(crate) fn new(name: &str) -> Result<Self> {
        let make = |place: &Path| {
            let (prefix, private) = (format!("mesh-{name}-"), Permissions::from_mode(0o700));
            let made =
                tempfile::Builder::new().prefix(&prefix).permissions(private).tempdir_in(place);
            made.with_context(|| format!("make room in {place:?}, which takes no new directory"))
        };
        Ok(Self { disk: make(&std::env::temp_dir())?, memory: make("/dev/shm".as_ref())? })
    }
}
