//! For the project's own tests and benchmarks, and no part of the interface: a mailbox, raw.

use std::io;
use std::path::Path;

use mesh_core::GroupSpec;
use mesh_core::mailbox::{Header, Reply};
use meshd_client::control::{Attachment, Daemon, Extensions};
use meshd_client::mailbox::Client;

/// The participant's end.
pub struct Mailbox(Client);

impl Mailbox {
    /// Joins a group through the daemon in `dir`.
    pub fn attach(dir: &Path, spec: &GroupSpec<'_>) -> anyhow::Result<Self> {
        Daemon { dir: dir.into() }.attach(spec.into()).map(Self)
    }

    /// As [`attach`](Self::attach), for a participant whose state and parts may lag.
    pub fn attach_extended(dir: &Path, spec: &GroupSpec<'_>) -> anyhow::Result<Self> {
        let extensions = Extensions { keeps_state: true, writes_in_steps: true, borrows: false };
        Daemon { dir: dir.into() }.attach(Attachment { extensions, ..spec.into() }).map(Self)
    }

    /// Where its regions are.
    pub fn header(&self) -> &Header {
        self.0.header()
    }

    /// Makes a request, and waits for the reply.
    pub fn call(&self, operation: u32, part: &[u8]) -> io::Result<Reply> {
        self.0.call(operation, part)
    }

    /// Copies from any offset.
    pub fn read(&self, offset: u64, into: &mut [u8]) {
        self.0.memory().read(meshd_client::mailbox::offset(offset), into);
    }

    /// Copies to any offset, and wakes the daemon.
    pub fn write(&self, offset: u64, bytes: &[u8]) {
        self.0.memory().write(meshd_client::mailbox::offset(offset), bytes);
        self.0.nudge();
    }
}
