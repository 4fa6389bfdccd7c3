//! The release's source, from the git history.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::root;
use crate::shell::{self, limited};

pub(super) fn unpack(commit: &str, place: &Path) -> Result<()> {
    shell::read(git().args(["cat-file", "-e", &format!("{commit}^{{commit}}")])).with_context(
        || {
            format!(
                "the git history lacks the release, {commit}; run `git fetch --unshallow`, \
             or work in a full clone"
            )
        },
    )?;
    fs::create_dir_all(place)?;
    let archive = tempfile::NamedTempFile::new_in(place)?;
    shell::run(git().args(["archive", "--format=tar", commit, "--output"]).arg(archive.path()))?;
    shell::run(limited(120, "tar").arg("-xf").arg(archive.path()).arg("-C").arg(place))
}

fn git() -> Command {
    let mut git = limited(120, "git");
    git.current_dir(root());
    git
}

#[test]
fn a_commit_that_the_history_lacks_is_refused_with_the_remedy() {
    let place = tempfile::tempdir().unwrap();
    let error = unpack(&"1".repeat(40), place.path()).unwrap_err();
    assert!(error.to_string().contains("git fetch --unshallow"), "{error}");
}
