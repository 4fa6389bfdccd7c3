//! Reaching paths below a directory without following any link on the way. Users' programs run in
//! that directory, so any part of a path may have become a link to somewhere else.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::path::{Component, Path, PathBuf};

use meshd_base::run_dir::short_path;
use rustix::fs::{Mode, OFlags, openat};
use rustix::io::Errno;

pub(super) struct Beneath {
    root: File,
    /// The last parent that was opened, since neighbours come one after another.
    parent: Option<(PathBuf, File)>,
}

impl Beneath {
    pub(super) fn open(root: &Path) -> io::Result<Self> {
        Ok(Self { root: open_directory(rustix::fs::CWD, root.as_os_str())?, parent: None })
    }

    /// A name for `relative` that holds until the next call. Only its last part can be a link.
    pub(super) fn reach(&mut self, relative: &Path) -> io::Result<PathBuf> {
        let (parent, name) = relative.parent().zip(relative.file_name()).ok_or(Errno::INVAL)?;
        let directory = match self.parent.take().filter(|(known, _)| known == parent) {
            Some((_, directory)) => directory,
            None => {
                parent.components().try_fold(self.root.try_clone()?, |above, part| match part {
                    Component::Normal(name) => open_directory(&above, name),
                    _ => Err(Errno::INVAL.into()),
                })?
            }
        };
        Ok(short_path(&self.parent.insert((parent.into(), directory)).1, "").join(name))
    }
}

fn open_directory(above: impl std::os::fd::AsFd, name: &OsStr) -> io::Result<File> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(openat(above, name, flags, Mode::empty())?.into())
}
