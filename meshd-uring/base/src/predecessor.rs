//! The kernel tears a ring down after its process has gone, so a killed member's port and lock
//! outlive it for a moment.

use std::io;
use std::time::{Duration, Instant};

pub const PATIENCE: Duration = Duration::from_secs(1);

/// Tries again for a moment while `attempt` fails with `held`.
pub fn outwait<T>(
    held: io::ErrorKind,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(error) if error.kind() == held && start.elapsed() < PATIENCE => {
                std::thread::sleep(Duration::from_millis(2));
            }
            result => return result,
        }
    }
}
