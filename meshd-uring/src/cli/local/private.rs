//! A fleet that lasts for one command.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use meshd_base::run_dir;
use meshd_client::control::Daemon;
use meshd_node::Key;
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
            let (reader, writer) = std::io::pipe()?;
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

/// The last of a private fleet's daemons to end removes its directory, in case the parent was killed.
pub(in crate::cli) fn remove_private(dir: &Path) {
    let is_private = |top: &PathBuf| {
        top.file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(PRIVATE_PREFIX.as_bytes()))
    };
    if let Some(top) = dir.parent().map(PathBuf::from).filter(is_private) {
        let members = fs::read_dir(&top).into_iter().flatten().flatten();
        if !members.into_iter().any(|member| run_dir::is_locked(&member.path())) {
            let _ = fs::remove_dir_all(top);
        }
    }
}
