//! Which files this user's processes have open for writing.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// By the path below some directory, a descriptor's link in `/proc` that leads there.
#[derive(Default)]
pub(super) struct OpenFiles(pub BTreeMap<OsString, PathBuf>);

impl OpenFiles {
    /// `root` has no link in it.
    pub(super) fn below(root: &Path) -> Self {
        let entries = |directory: PathBuf| fs::read_dir(directory).into_iter().flatten().flatten();
        let is_process = |it: &fs::DirEntry| it.file_name().as_encoded_bytes()[0].is_ascii_digit();
        let processes = entries("/proc".into()).filter(is_process);
        let links = processes.flat_map(|it| entries(it.path().join("fd"))).map(|it| it.path());
        Self(links.filter_map(|link| Some((written_through(&link, root)?, link))).collect())
    }

    /// Costs far less than another search.
    pub(super) fn are_still_open(&self, root: &Path) -> bool {
        self.0.iter().all(|(path, link)| written_through(link, root).as_ref() == Some(path))
    }
}

/// The mode of such a link is that in which its file was opened.
fn written_through(link: &Path, root: &Path) -> Option<OsString> {
    let path = fs::read_link(link).ok()?.strip_prefix(root).ok()?.into();
    (link.symlink_metadata().ok()?.mode() & 0o200 != 0).then_some(path)
}
