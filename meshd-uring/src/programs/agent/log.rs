//! What a program prints on this member. It goes to the daemon's log and to `mesh program run`, and
//! the end of it is kept for `mesh program logs`.

use std::collections::VecDeque;
use std::io::{self, PipeWriter, Read, Write};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};

const KEPT_BYTES: usize = 1 << 20;
/// A longer line is cut into several. In JSON, a piece of two such still fits a message.
const MAX_LINE: usize = 4096;

pub(super) struct Log {
    kept: Mutex<Kept>,
    grown: Condvar,
    pass_on: Box<dyn Fn(&str) + Send + Sync>,
}

#[derive(Default)]
struct Kept {
    /// Each is whole lines.
    pieces: VecDeque<Arc<str>>,
    bytes: usize,
    dropped: usize,
}

impl Log {
    pub(super) fn new(pass_on: impl Fn(&str) + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { kept: Mutex::default(), grown: Condvar::new(), pass_on: Box::new(pass_on) })
    }

    fn kept(&self) -> MutexGuard<'_, Kept> {
        self.kept.lock().expect("nobody panics")
    }

    /// A pipe for a runner. The receiver is hung up on once all that was written is in the log.
    pub(super) fn open(self: &Arc<Self>) -> Result<(PipeWriter, mpsc::Receiver<()>)> {
        let (reader, writer) = io::pipe().context("raise the daemon's `ulimit -n`, for a pipe")?;
        let ((reading, drained), log) = (mpsc::channel(), self.clone());
        meshd_base::threads::spawn(move || {
            log.take_all(reader);
            drop(reading);
        })?;
        Ok((writer, drained))
    }

    fn take_all(&self, mut from: impl Read) {
        let (mut held, mut bytes) = (Vec::new(), [0; MAX_LINE]);
        loop {
            let len = from.read(&mut bytes).unwrap_or(0);
            held.extend(&bytes[..len]);
            let whole = match held.iter().rposition(|&byte| byte == b'\n') {
                Some(last) => last + 1,
                None if held.is_empty() => return,
                None if len > 0 && held.len() < MAX_LINE => continue,
                None => {
                    held.push(b'\n');
                    held.len()
                }
            };
            self.add(&String::from_utf8_lossy(&held[..whole]));
            held.drain(..whole);
        }
    }

    pub(super) fn add(&self, lines: &str) {
        let _ = io::stderr().write_all(lines.as_bytes());
        (self.pass_on)(lines);
        let mut kept = self.kept();
        kept.bytes += lines.len();
        kept.pieces.push_back(lines.into());
        while kept.bytes > KEPT_BYTES
            && let Some(oldest) = kept.pieces.pop_front()
        {
            kept.bytes -= oldest.len();
            kept.dropped += 1;
        }
        self.grown.notify_all();
    }

    /// How many pieces it has had.
    pub(super) fn end(&self) -> usize {
        let kept = self.kept();
        kept.dropped + kept.pieces.len()
    }

    /// The pieces from that number on, once there are any or `timeout` has passed. It moves on `next`.
    pub(super) fn read(&self, next: &mut usize, timeout: Duration) -> Vec<Arc<str>> {
        let is_read = |kept: &mut Kept| kept.dropped + kept.pieces.len() == *next;
        let (kept, _) =
            self.grown.wait_timeout_while(self.kept(), timeout, is_read).expect("nobody panics");
        let gap = (*next < kept.dropped).then(|| "mesh: earlier lines are no longer kept\n".into());
        let pieces = kept.pieces.range(next.saturating_sub(kept.dropped)..).cloned();
        *next = kept.dropped + kept.pieces.len();
        gap.into_iter().chain(pieces).collect()
    }
}

#[test]
fn lines_stay_whole_and_a_reader_is_told_what_it_missed() {
    let log = Log::new(|_| {});
    log.take_all((&b"one\ntw"[..]).chain(&b"o\n\xff"[..]));
    let mut next = 0;
    assert_eq!(log.read(&mut next, Duration::ZERO).concat(), "one\ntwo\n\u{fffd}\n");
    assert!(log.read(&mut next, Duration::ZERO).is_empty());
    log.kept().bytes = KEPT_BYTES;
    log.add("new\n");
    assert_eq!(
        log.read(&mut 0, Duration::ZERO).concat(),
        "mesh: earlier lines are no longer kept\ntwo\n\u{fffd}\nnew\n"
    );
}
