//! A fleet that lasts for one command.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use meshd_base::run_dir;
use meshd_client::control::Daemon;
use meshd_node::Key;
use nix::libc::O_NOFOLLOW;
use nix::sys::signal::{SigSet, Signal};
use rustix::fs::{MemfdFlags, memfd_create};

use super::member;
use super::members::{Layout, Members};
use crate::cli::settings::Settings;

/// Of the directory that holds a private fleet's.
const PRIVATE_PREFIX: &str = "mesh-local-";

/// Daemons that end when this is dropped, or with this process.
pub(in crate::cli) struct PrivateFleet {
    members: Option<Members>,
    dir: PathBuf,
}

impl PrivateFleet {
    pub(in crate::cli) fn start(count: usize, settings: &Settings) -> Result<(Self, Vec<Daemon>)> {
        // The daemons make it, so there is never a directory with nobody to remove it.
        let dir =
            format!("/dev/shm/{PRIVATE_PREFIX}{}", hex::encode(meshd_base::random::bytes::<8>()));
        let mut fleet = Self { members: None, dir: dir.into() };
        let daemons: Vec<_> = (0..count).map(|id| member(&fleet.dir, id)).collect();
        let key = Key::generate();
        let layout = Layout::new(&daemons, settings)?;
        let members = Members::start(&daemons, &layout.arguments, |_, command| {
            // The key never touches a file.
            let (reader, writer) = io::pipe()?;
            key.write_to(writer)?;
            command
                .args(["--private", &std::process::id().to_string(), "--key", "/dev/stdin"])
                .stdin(reader);
            Ok(memfd_create("mesh-log", MemfdFlags::CLOEXEC)?.into())
        })?;
        fleet.members = Some(members);
        Ok((fleet, daemons))
    }
}

impl Drop for PrivateFleet {
    fn drop(&mut self) {
        if let Some(mut members) = self.members.take() {
            members.stop();
            // Their logs go with them.
            crate::cli::warn(members.limit_met());
        }
        let _ = fs::remove_dir_all(&self.dir);
    }
}

/// A daemon's share in its private fleet's directory. The last one to be dropped removes the directory,
/// in case the parent was killed.
pub(in crate::cli) struct PrivateDir {
    path: PathBuf,
    /// With a shared lock, so that a daemon that ends early removes nothing under one that is starting.
    locked: File,
}

impl PrivateDir {
    /// `None` if `member_dir` is not in such a directory.
    pub(in crate::cli) fn enter(member_dir: &Path) -> Result<Option<Self>> {
        let is_private = |top: &&Path| {
            top.file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(PRIVATE_PREFIX.as_bytes()))
        };
        let Some(path) = member_dir.parent().filter(is_private) else { return Ok(None) };
        // The parent's end must not kill this process before the daemon's loop takes signals.
        SigSet::from(Signal::SIGTERM).thread_block()?;
        loop {
            let entered = Self::try_enter(path)
                .with_context(|| format!("cannot use the directory {path:?}"))?;
            if entered.is_some() {
                return Ok(entered);
            }
        }
    }

    /// `None` if another daemon has removed the directory meanwhile.
    fn try_enter(path: &Path) -> io::Result<Option<Self>> {
        match DirBuilder::new().recursive(true).mode(0o755).create(path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        let locked = match File::options().read(true).custom_flags(O_NOFOLLOW).open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        locked.lock_shared()?;
        let is_there = run_dir::is_at(&locked.metadata()?, path);
        Ok(is_there.then(|| Self { path: path.into(), locked }))
    }
}

impl Drop for PrivateDir {
    fn drop(&mut self) {
        let is_last = self.locked.unlock().is_ok() && self.locked.try_lock().is_ok();
        // Between those two, another may have removed it, and a third made it again.
        if is_last && self.locked.metadata().is_ok_and(|it| run_dir::is_at(&it, &self.path)) {
            let _ = fs::remove_dir_all(&self.path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn daemons_that_come_and_go_keep_their_files_and_the_last_removes_all() {
        let root = tempfile::tempdir().unwrap();
        let top = root.path().join(format!("{PRIVATE_PREFIX}0"));
        let come_and_go = |id| {
            let dir = member(&top, id).dir;
            let _share = PrivateDir::enter(&dir).unwrap().unwrap();
            fs::create_dir_all(&dir).unwrap();
            fs::write(dir.join("status"), "").unwrap();
            fs::remove_file(dir.join("status")).unwrap();
        };
        std::thread::scope(|scope| {
            for id in 0..4 {
                scope.spawn(move || (0..500).for_each(|_| come_and_go(id)));
            }
        });
        assert!(!top.exists());
    }

    #[test]
    fn a_daemon_that_has_only_entered_keeps_the_directory() {
        let root = tempfile::tempdir().unwrap();
        let top = root.path().join(format!("{PRIVATE_PREFIX}0"));
        let [starting, ending] = [0, 1].map(|id| PrivateDir::enter(&member(&top, id).dir).unwrap());
        drop(ending);
        assert!(top.exists());
        drop(starting);
        assert!(!top.exists());
        assert!(PrivateDir::enter(&member(root.path(), 0).dir).unwrap().is_none());
    }
}
