//! A host's `setup=` line. It runs once, and the environment that it leaves is every process's.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Result, ensure};
use mesh_core::job::Exit;
use nix::unistd::Pid;
use rustix::fs::{MemfdFlags, memfd_create};

use super::limits::Limits;
use super::spawn::Spawner;
use super::{Environment, Invocation, Start, find_program};

/// The line is an argument, so that nothing in it can reach the rest.
const SCRIPT: &str = r#"line=$1; shift; eval "$line" >&2 && /usr/bin/env -0"#;

pub(super) struct Setup {
    pub pid: Pid,
    log: File,
    listing: File,
    limits: Limits,
}

impl Setup {
    pub(super) fn start(
        spawner: &mut Spawner,
        line: &str,
        environment: &Environment,
        directory: &Path,
    ) -> Result<Self> {
        let file = || memfd_create("setup", MemfdFlags::CLOEXEC).map(File::from);
        let (nothing, log, listing) = (File::open("/dev/null")?, file()?, file()?);
        let (bash, arguments) =
            (find_program(b"bash", environment, directory)?, ["bash", "-c", SCRIPT, "setup", line]);
        let pid = spawner.spawn(Start {
            invocation: &Invocation::new(&bash, &arguments, environment, directory)?,
            standard: [&nothing, &listing, &log].map(AsFd::as_fd),
            extra: None,
            core: None,
            oom_score: None,
        })?;
        Ok(Self { pid, log, listing, limits: environment.limits.clone() })
    }

    pub(super) fn finish(self, exit: Exit) -> Result<Environment> {
        let [log, listing] = [self.log, self.listing].map(|mut file| {
            let mut bytes = Vec::new();
            file.rewind().and_then(|()| file.read_to_end(&mut bytes)).map(|_| bytes)
        });
        let (log, listing) = (log?, listing?);
        ensure!(
            exit == Exit::Code(0) && !listing.is_empty(),
            "its setup= line ended with {}, saying {:?}; correct it in the hostfile",
            exit.code(),
            String::from_utf8_lossy(&log).lines().last().unwrap_or_default()
        );
        let mut environment = Environment::parse(&listing);
        environment.limits = self.limits;
        Ok(environment)
    }
}
