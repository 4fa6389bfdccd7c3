//! The server's end for a long-lived worker on another member. It takes tasks in that worker's name, and
//! sends them to its [relay](super::relay) in blocks.
//!
//! The relay sends a block of results with how many tasks it wants, and gets a block of tasks. Each item
//! is a pair, whose first part is a [`Given`] or an [`Outcome`].

use std::collections::HashSet;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mesh_core::MemberId;
use mesh_core::queue::{INLINE, State, Verdict, Work};
use meshd_base::clock;
use meshd_client::control::frame;
use meshd_client::impl_call;
use meshd_client::queue::segment::{Catalog, Offer, Urgency};
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Queue;
use crate::queue::log::Log;
use crate::queue::shared::lock;

/// No item is added to a block of this size.
pub(super) const BLOCK: usize = 1 << 20;
/// How long a relay that wants a task waits for one, before it is sent none.
const PATIENCE: Duration = Duration::from_secs(1);

/// A greeting to the server that has the record's services.
#[derive(Serialize, Deserialize)]
pub(crate) struct Feed {
    pub app: String,
    pub member: usize,
}
impl_call!(Feed as "Feed" => ());

/// With the input.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Given {
    pub slot: u64,
    pub work: Work,
}

/// With the output.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Outcome {
    pub slot: u64,
    pub duration_us: u64,
    /// Bytes that were left out of the output's middle.
    pub cut: u64,
    pub verdict: u32,
    pub exit_code: u32,
}

struct Feeder<'a> {
    queue: &'a Queue,
    app: &'a str,
    member: MemberId,
    holder: State,
    catalog: Catalog,
    /// As of that filling, with the best last.
    offers: (Option<u32>, Vec<Offer>),
    held: HashSet<usize>,
}

impl Queue {
    pub(crate) fn serve_feed(&self, Feed { app, member }: &Feed, relay: &UnixStream) -> Result<()> {
        let member = MemberId::new(*member).context("no such member")?;
        self.with_worker((app.clone(), member), |ticket| {
            let holder = State::Reserved { pid: std::process::id(), ticket };
            let (catalog, offers, held) = Default::default();
            let mut feeder = Feeder { queue: self, app, member, holder, catalog, offers, held };
            while feeder.exchange(relay).is_ok() {}
        });
        Ok(())
    }
}

impl Feeder<'_> {
    fn exchange(&mut self, relay: &UnixStream) -> Result<()> {
        let (wanted, results): (usize, _) = (frame::read(relay)?, frame::read_block(relay)?);
        let mut rest = &results[..];
        while let Some((head, output)) = frame::take_pair(&mut rest) {
            self.finish(
                Outcome::read_from_bytes(head).ok().context("a result is garbled")?,
                output,
            )?;
        }
        let (segment, start, mut tasks) = (&self.queue.shared.segment, Instant::now(), Vec::new());
        self.take(wanted, &mut tasks);
        if tasks.is_empty() && wanted > 0 && !results.is_empty() {
            segment.ring(Urgency::Idle);
        }
        while tasks.is_empty()
            && wanted > 0
            && let Some(left) = PATIENCE.checked_sub(start.elapsed())
        {
            segment.await_fill(self.offers.0.unwrap_or_default(), left);
            self.take(wanted, &mut tasks);
        }
        Ok(frame::write_block(relay, &tasks)?)
    }

    fn finish(&mut self, outcome: Outcome, output: &[u8]) -> Result<()> {
        let (shared, slot) = (&self.queue.shared, usize::try_from(outcome.slot)?);
        let verdict = Verdict::from_bits(outcome.verdict).context("a result has no verdict")?;
        ensure!(self.held.remove(&slot), "a result is for no task");
        if verdict == Verdict::Lost {
            lock(&shared.overflows).entry(slot).or_default().cause =
                Some("its worker is gone".into());
        } else if output.len() > INLINE {
            let log = Log { bytes: output.into(), cut: outcome.cut.try_into()? };
            lock(&shared.overflows).entry(slot).or_default().logs[0] = log;
        }
        let inline = if output.len() > INLINE { &[] } else { output };
        let took = Duration::from_micros(outcome.duration_us);
        shared.segment.finish(slot, verdict, outcome.exit_code.try_into()?, took, inline);
        Ok(())
    }

    fn take(&mut self, wanted: usize, tasks: &mut Vec<u8>) {
        let (shared, (seen, offers), now) = (&self.queue.shared, &mut self.offers, clock::now());
        let fills = shared.segment.fills();
        if wanted > 0 && seen.replace(fills) != Some(fills) {
            *offers = shared.segment.present_for(self.app, self.member, &mut self.catalog);
        }
        let taken = std::iter::from_fn(|| offers.pop())
            .filter(|it| shared.segment.reserve(it, self.holder, self.member, now));
        let mut input = Vec::new();
        for Offer { slot, work, .. } in taken.take(wanted) {
            input.resize(work.input_len as usize, 0);
            match input.len() {
                ..=INLINE => shared.segment.read_bytes(slot, &mut input),
                _ => {
                    input = lock(&shared.overflows)
                        .get(&slot)
                        .map(|it| it.input.clone())
                        .unwrap_or_default()
                }
            }
            frame::put_pair(tasks, Given { slot: slot as u64, work }.as_bytes(), &input);
            self.held.insert(slot);
            // A deadline counts from now, so such a task must not wait behind others.
            if tasks.len() >= BLOCK || work.deadline_ns > 0 {
                break;
            }
        }
    }
}
