//! A thread that makes the system calls that a kernel on a GPU cannot: it wakes a sleeping daemon
//! for each request, and marks the mailbox when the daemon dies.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use mesh_core::mailbox::DAEMON_LOST_OFFSET;
use nix::sys::signal::SigSet;

use crate::mailbox::Client;

/// How long after a reply to watch for the next request without sleeping.
const ALERT: Duration = Duration::from_micros(500);
/// The sleep after that, and so about the most that is added to a step that is already this long.
const NAP: Duration = Duration::from_micros(50);

/// Dropping it ends the thread.
pub(super) struct Doorbell {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Doorbell {
    pub(super) fn attend(client: Arc<Client>) -> io::Result<Self> {
        let stop = Arc::new(AtomicBool::new(false));
        // Read here, since the kernel may make its first request before the thread runs.
        let (stopped, seen) = (Arc::clone(&stop), client.requested());
        let thread = thread::Builder::new().name("mesh-doorbell".into()).spawn(move || {
            // The process's signals are for its own threads.
            let _ = SigSet::all().thread_block();
            if ring_for_each_request(&client, seen, &stopped).is_err() {
                client.memory().word(DAEMON_LOST_OFFSET).store(1, Ordering::Release);
            }
        })?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Doorbell {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}

fn ring_for_each_request(client: &Client, mut seen: u32, stop: &AtomicBool) -> io::Result<()> {
    let mut answered_at = Instant::now();
    while !stop.load(Ordering::Relaxed) {
        let sequence = client.requested();
        if sequence != seen {
            seen = sequence;
            client.nudge();
            // The kernel may have taken the reply and gone on before we look.
            let is_moot = || stop.load(Ordering::Relaxed) || client.requested() != sequence;
            client.await_reply_unless(sequence, is_moot)?;
            answered_at = Instant::now();
        } else if answered_at.elapsed() < ALERT {
            thread::yield_now();
        } else {
            // A kernel may be waiting for its next start, with no request open.
            client.check_daemon()?;
            thread::sleep(NAP);
        }
    }
    Ok(())
}
