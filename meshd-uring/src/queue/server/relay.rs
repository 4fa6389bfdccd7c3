//! A long-lived worker on a member that does not lead. It gets a segment of its own, which a thread fills
//! with blocks of tasks from the leader's [feed](super::feed).

use std::collections::HashMap;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mesh_core::queue::{App, INLINE, Processors, State, Verdict, Work};
use mesh_core::status::pad;
use meshd_client::control::call::Call;
use meshd_client::control::{Daemon, frame};
use meshd_client::queue::segment::{Catalog, Segment, Urgency};
use meshd_client::queue::server::{Admission, Greeting};
use zerocopy::{FromBytes, IntoBytes};

use super::feed::{BLOCK, Feed, Given, Outcome};
use super::{GATHER, workers};
use crate::queue::shared::{Overflow, lock};
use crate::record::requests::Place;
use crate::record::route;

/// Tasks in a block.
const MOST: usize = 4096;
/// A task that the worker has not begun by then goes back, since another may be idle.
const HOARDING: Duration = Duration::from_millis(100);
/// The same for the next task of a worker that has none.
const IDLE_HOARDING: Duration = Duration::from_secs(1);
/// Between two looks for a leader.
const RETRY_PERIOD: Duration = Duration::from_millis(200);

struct Relay {
    segment: Segment,
    overflows: Mutex<HashMap<usize, Overflow>>,
    is_gone: AtomicBool,
}

/// For a visitor that only looks. No task is in a segment on this member but for its workers.
pub(crate) fn show_empty(visitor: &UnixStream, member: usize) -> Result<()> {
    let (_, file) = Segment::create()?;
    Ok(Greeting::reply_at_once(visitor, &Admission { ticket: 0, member }, Some(&file))?)
}

/// It hangs up on the worker when the leader changes, and the worker then comes again.
pub(crate) fn serve(daemon: &Daemon, worker: &UnixStream, feed: &Feed) -> Result<()> {
    let (segment, file) = Segment::create()?;
    let mut catalog = Catalog::default();
    catalog.apps.push(App { name: pad(&feed.app), weight: 1.0 });
    segment.publish(catalog.tables());
    let relay = Relay { segment, overflows: Mutex::default(), is_gone: false.into() };
    std::thread::scope(|scope| {
        meshd_base::threads::spawn_in(scope, || {
            let _ = relay.run(daemon, feed);
            worker.shutdown(Shutdown::Both)
        })?;
        if Greeting::reply_at_once(
            worker,
            &Admission { ticket: 1, member: feed.member },
            Some(&file),
        )
        .is_ok()
        {
            while workers::transfer(&relay.overflows, worker).is_ok() {}
        }
        relay.is_gone.store(true, SeqCst);
        relay.segment.ring(Urgency::Idle);
        Ok(())
    })
}

impl Relay {
    fn run(&self, daemon: &Daemon, feed: &Feed) -> Result<()> {
        let connection = route::connect(daemon)?;
        if !matches!(connection.place, Place::At(_)) {
            self.segment.await_news(Some(RETRY_PERIOD), Duration::ZERO);
            return Ok(());
        }
        let leader = &*connection.stream;
        feed.send(leader)?;
        // By slot here, the slot there.
        let (mut held, mut filled_at, mut serial) = (Vec::<Option<u64>>::new(), Instant::now(), 0);
        loop {
            let is_gone = self.is_gone.load(SeqCst);
            let (results, done) = self.collect(&mut held, is_gone, filled_at.elapsed());
            let is_idle = held.iter().all(Option::is_none);
            let wanted = if is_idle && !is_gone { (2 * done).clamp(1, MOST) } else { 0 };
            if wanted > 0 || !results.is_empty() {
                frame::write(leader, &wanted)?;
                frame::write_block(leader, &results)?;
                let tasks = frame::read_block(leader)?;
                if !tasks.is_empty() {
                    (held, filled_at) = (self.fill(&tasks, &mut serial)?, Instant::now());
                }
            }
            if is_gone && is_idle {
                return Ok(());
            } else if held.iter().any(Option::is_some) && results.len() < BLOCK && !is_gone {
                self.segment.await_news(Some(HOARDING), GATHER);
            }
        }
    }

    /// Gives a block of results, and how many of them the worker has made.
    fn collect(&self, held: &mut [Option<u64>], is_gone: bool, age: Duration) -> (Vec<u8>, usize) {
        let (mut results, mut done, mut inline) = (Vec::new(), 0, [0; INLINE]);
        let mut patience = IDLE_HOARDING;
        for (slot, state) in self.segment.states() {
            let progress = self.segment.progress(slot);
            let verdict = match (state, Verdict::from_bits(progress.verdict)) {
                (State::Reserved { .. }, Some(verdict)) => verdict,
                (State::Reserved { .. }, None) if is_gone => Verdict::Lost,
                (State::Present { .. }, _) if is_gone || age >= patience => Verdict::Returned,
                (State::Empty, _) => continue,
                _ => {
                    patience = HOARDING;
                    continue;
                }
            };
            if results.len() >= BLOCK || !self.segment.empty(slot, state) {
                continue;
            }
            let mut log = lock(&self.overflows).remove(&slot).unwrap_or_default().logs[0].clone();
            log.trim();
            let inline = &mut inline[..usize::from(progress.output_len).min(INLINE)];
            self.segment.read_bytes(slot, inline);
            let outcome = Outcome {
                slot: held[slot].take().expect("it was filled"),
                duration_us: progress.duration_us,
                cut: log.cut as u64,
                verdict: verdict as u32,
                exit_code: progress.exit_code.into(),
            };
            frame::put_pair(
                &mut results,
                outcome.as_bytes(),
                if inline.is_empty() { &log.bytes } else { inline },
            );
            done += usize::from(verdict == Verdict::Exited);
        }
        (results, done)
    }

    /// All slots are empty.
    fn fill(&self, mut tasks: &[u8], serial: &mut u32) -> Result<Vec<Option<u64>>> {
        let mut held = Vec::new();
        while let Some((head, input)) = frame::take_pair(&mut tasks) {
            let Given { slot, work } =
                Given::read_from_bytes(head).ok().context("a task is garbled")?;
            if input.len() > INLINE {
                lock(&self.overflows)
                    .insert(held.len(), Overflow { input: input.into(), ..Overflow::default() });
            }
            *serial = serial.checked_add(1).unwrap_or(1);
            self.segment.fill(held.len(), *serial, Work { app: 0, ..work }, input);
            held.push(Some(slot));
        }
        self.segment.set_used(held.len());
        self.segment.announce(Processors::ANY);
        Ok(held)
    }
}
