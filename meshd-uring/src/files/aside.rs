//! Where a file goes that has to give way, and may be the only copy of what a rank wrote.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use meshd_base::{random, run_dir, user_text};

use super::directory::Directory;

/// In the state directory.
pub(super) const DIRECTORY: &str = "replaced";

pub(super) struct Aside {
    folder: PathBuf,
    first: Option<OsString>,
    count: usize,
}

impl Aside {
    pub(super) fn new(state_dir: &Path) -> Self {
        let time = user_text::timestamp()[..19].replace(':', "");
        let name = format!("{time}-{}", hex::encode(random::bytes::<2>()));
        Self { folder: state_dir.join(DIRECTORY).join(name), first: None, count: 0 }
    }

    pub(super) fn take(&mut self, directory: &mut Directory, path: &OsStr) -> Result<()> {
        let mut to = self.folder.clone();
        let mut names = Path::new(path).iter().peekable();
        while let Some(name) = names.next() {
            to.push(name);
            // Several versions may give way at once, and one may be a link.
            while to.symlink_metadata().is_ok_and(|it| !it.is_dir() || names.peek().is_none()) {
                to.as_mut_os_string().push("~");
            }
        }
        run_dir::make_private(to.parent().expect("it is in the folder"))?;
        let from = directory.root.join(path);
        match fs::rename(directory.reach(path)?, &to) {
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
                let moved = Command::new("mv").arg("-T").args([&from, &to]).output()?;
                ensure!(
                    moved.status.success(),
                    "{}",
                    String::from_utf8_lossy(&moved.stderr).trim()
                );
            }
            moved => moved.with_context(|| format!("cannot move {from:?} to {to:?}"))?,
        }
        self.first.get_or_insert_with(|| path.into());
        self.count += 1;
        Ok(())
    }

    /// A line for the user, if anything was moved. `why` says what those files gave way to.
    pub(super) fn report(&self, why: &str) -> Option<String> {
        let (first, folder) = (self.first.as_ref()?, &self.folder);
        let more =
            if self.count > 1 { format!(" and {} more", self.count - 1) } else { String::new() };
        Some(format!("{first:?}{more} gave way to {why}; the other version is in {folder:?}"))
    }
}
