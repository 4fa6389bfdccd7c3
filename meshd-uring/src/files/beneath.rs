//! Reaching paths below a directory without following any link on the way. Users' programs run in
//! that directory, so any part of a path may have become a link to somewhere else.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::path::{Component, Path, PathBuf};

use meshd_base::run_dir::short_path;
use rustix::fs::{AtFlags, Mode, OFlags, Stat, openat, statat};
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
        let (parent, name) = self.parent_of(relative)?;
        Ok(short_path(parent, "").join(name))
    }

    pub(super) fn stat(&mut self, relative: &Path) -> io::Result<Stat> {
        let (parent, name) = self.parent_of(relative)?;
        Ok(statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// With the name in it.
    pub(super) fn parent_of<'a>(&mut self, relative: &'a Path) -> io::Result<(&File, &'a OsStr)> {
        let (parent, name) = relative.parent().zip(relative.file_name()).ok_or(Errno::INVAL)?;
        if self.parent.as_ref().is_none_or(|(known, _)| known.as_os_str() != parent.as_os_str()) {
            let opened =
                parent.components().try_fold(self.root.try_clone()?, |above, part| match part {
                    Component::Normal(name) => open_directory(&above, name),
                    _ => Err(Errno::INVAL.into()),
                })?;
            self.parent = Some((parent.into(), opened));
        }
        Ok((&self.parent.as_ref().expect("it has just been set").1, name))
    }
}

fn open_directory(above: impl std::os::fd::AsFd, name: &OsStr) -> io::Result<File> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(openat(above, name, flags, Mode::empty())?.into())
}
