//! A runner's standard output and error, which lead to its agent's log.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use nix::libc;

use crate::supervise::channel::{self, is_readable, readable};

/// C would hold back what goes to a pipe, and lose it in a crash.
pub(super) fn unbuffer() {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    // SAFETY: it is the C library's own stream, which nothing has used yet.
    unsafe { libc::setvbuf(stdout, std::ptr::null_mut(), libc::_IONBF, 0) };
}

/// The driver does not say which kernel printed a line, so every program on a GPU gets all of them.
pub(super) struct Tee {
    printed: PipeReader,
    /// For what is printed while no program is there.
    daemon_log: File,
    logs: Mutex<Vec<File>>,
}

/// A log's place in a [`Tee`].
pub(super) struct Branch<'a>(&'a Tee, RawFd);

impl Tee {
    pub(super) fn start() -> Result<Arc<Self>> {
        let (printed, writer) = io::pipe()?;
        let daemon_log = io::stderr().as_fd().try_clone_to_owned()?.into();
        let tee = Arc::new(Self { printed, daemon_log, logs: Mutex::default() });
        let shared = tee.clone();
        meshd_base::threads::spawn(move || {
            while channel::wait(&mut [readable(&shared.printed)], None).is_ok() {
                shared.pass_on();
            }
        })?;
        rustix::stdio::dup2_stdout(&writer)?;
        rustix::stdio::dup2_stderr(&writer)?;
        Ok(tee)
    }

    pub(super) fn add(&self, log: OwnedFd) -> Branch<'_> {
        let branch = Branch(self, log.as_raw_fd());
        self.logs.lock().expect("nobody panics").push(log.into());
        branch
    }

    /// As much as the pipe holds.
    pub(super) fn pass_on(&self) {
        let (logs, mut bytes) = (self.logs.lock().expect("nobody panics"), vec![0; 64 << 10]);
        if is_readable(&self.printed) {
            let len = (&self.printed).read(&mut bytes).unwrap_or(0);
            for mut log in logs.iter().chain(logs.is_empty().then_some(&self.daemon_log)) {
                let _ = log.write_all(&bytes[..len]);
            }
        }
    }
}

impl Drop for Branch<'_> {
    fn drop(&mut self) {
        self.0.pass_on();
        self.0.logs.lock().expect("nobody panics").retain(|log| log.as_raw_fd() != self.1);
    }
}
