//! The daemon's log. Standard error can block, so a thread of its own writes there.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::SigSet;

/// Lines past this many unwritten ones are dropped.
const BACKLOG: usize = 1024;

enum Item {
    Line(Vec<u8>),
    Flush(SyncSender<()>),
}

struct Queue(SyncSender<Item>);

impl Write for &Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let _ = self.0.try_send(Item::Line(line.into()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Dropping it gives the last lines a moment to be written.
pub(super) struct Log(SyncSender<Item>);

pub(super) fn start() -> Result<Log> {
    let (queue, items) = mpsc::sync_channel(BACKLOG);
    // The thread inherits this mask, which leaves every signal to the loop.
    let mask = SigSet::all().thread_swap_mask(nix::sys::signal::SigmaskHow::SIG_BLOCK)?;
    std::thread::Builder::new()
        .name("log".into())
        .spawn(move || {
            for item in items {
                match item {
                    Item::Line(line) => drop(io::stderr().write_all(&line)),
                    Item::Flush(done) => drop(done.send(())),
                }
            }
        })
        .with_context(meshd_base::threads::shortage)?;
    mask.thread_set_mask()?;
    tracing_subscriber::fmt().with_target(false).with_writer(Arc::new(Queue(queue.clone()))).init();
    Ok(Log(queue))
}

impl Drop for Log {
    fn drop(&mut self) {
        let (done, written) = mpsc::sync_channel(1);
        if self.0.try_send(Item::Flush(done)).is_ok() {
            let _ = written.recv_timeout(Duration::from_millis(200));
        }
    }
}
