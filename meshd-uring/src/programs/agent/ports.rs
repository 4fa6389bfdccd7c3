//! A program's ports on this member. Its agent holds them, so they outlast its runners.

use std::os::fd::OwnedFd;

use anyhow::Result;
use meshd_client::control::protocol::OpenPort;
use meshd_client::control::{Daemon, Uninherited};
use meshd_client::port::{Ring, Spec};

use crate::supervise::retry_briefly;

pub(super) struct HeldPort {
    name: String,
    pub file: OwnedFd,
    ring: Ring,
    _hold: Uninherited,
}

impl HeldPort {
    pub(super) fn create(daemon: &Daemon, Spec { name, is_out, shape }: &Spec) -> Result<Self> {
        let request = OpenPort { name: name.clone(), writes: *is_out, shape: Some(*shape) };
        let (file, _hold) = retry_briefly(|| Ok(daemon.hold_file(&request)?))?;
        Ok(Self { name: name.clone(), ring: Ring::map(&file)?, file, _hold })
    }

    pub(super) fn set_failed(&self, has_failed: bool) {
        self.ring.set_failed(has_failed);
    }

    /// Tells the other end that the program has finished. Says what was lost, if anything was.
    pub(super) fn close(&self) -> Option<String> {
        self.ring.close();
        let counts = self.ring.counts();
        (counts.overruns + counts.voided > 0).then(|| counts.losses(&self.name))
    }
}
