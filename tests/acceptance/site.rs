//! Hosts in namespaces, for the servers that start a fleet.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Result, ensure};
use mesh_rack::shell::{self, limited};
use mesh_rack::{Network, Process};

use crate::harness::Setup;

/// A network of hosts that the test can reach too, and a place on disk for their files.
pub struct Site {
    _network: Network,
    place: tempfile::TempDir,
}

impl Site {
    pub fn new(setup: &Setup, hosts: usize) -> Result<Self> {
        let network = Network::new(hosts)?;
        shell::run(limited(30, "ip").args("address add 10.77.0.254/24 dev switch".split(' ')))?;
        Ok(Self { _network: network, place: tempfile::tempdir_in(&setup.programs)? })
    }

    pub fn path(&self, name: impl AsRef<Path>) -> String {
        self.place.path().join(name).display().to_string()
    }

    /// Runs `server` as a machine of its own. All that it starts ends with it.
    pub fn host(&self, id: usize, server: &str, arguments: &str) -> Result<Process> {
        ensure!(Path::new(server).exists(), "{server} is not installed");
        let mut host = Network::inside(id, "unshare");
        host.args("--mount --uts --pid --mount-proc --kill-child sh -c".split(' '));
        host.arg(format!(
            "hostname host{id} && mount -t tmpfs none /dev/shm && {server} {arguments} & wait"
        ));
        Process::start(host.stderr(File::create(self.path(format!("{id}.log")))?))
    }

    /// What a host's server has logged, to go with a failure.
    pub fn log(&self, id: usize) -> String {
        fs::read_to_string(self.path(format!("{id}.log"))).unwrap_or_default()
    }
}
