//! What lies between a coordinator and its agents: calls, beats, the grace period and views.

pub(crate) mod adoption;
pub(crate) mod agent;
pub(crate) mod channel;
pub(crate) mod inbox;
pub(crate) mod lease;
pub(crate) mod line;
pub(crate) mod views;

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::Result;

/// How long a helper may take over a simple request.
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// For what a process that has just ended may hold for a moment more.
pub(crate) fn retry_briefly<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < Duration::from_secs(1) => {
                std::thread::sleep(Duration::from_millis(10));
            }
            outcome => return outcome,
        }
    }
}

/// Copies both ways until `far` ends. The end of `near` ends `far`.
pub(crate) fn splice(near: &UnixStream, far: &UnixStream) -> Result<()> {
    std::thread::scope(|scope| {
        meshd_base::threads::spawn_in(scope, || {
            // What `far` has said before it hung up must still be read.
            if io::copy(&mut &*near, &mut &*far).is_ok() {
                let _ = far.shutdown(Shutdown::Both);
            }
        })?;
        let _ = io::copy(&mut &*far, &mut &*near);
        let _ = far.shutdown(Shutdown::Both);
        Ok(near.shutdown(Shutdown::Both)?)
    })
}
