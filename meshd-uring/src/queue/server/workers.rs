//! Long-lived workers on the server's own member.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use mesh_core::MemberId;
use mesh_core::queue::{State, Verdict};
use meshd_client::control::call::Call;
use meshd_client::control::frame;
use meshd_client::queue::segment::Urgency;
use meshd_client::queue::server::{Admission, Greeting, Transfer};

use super::Queue;
use crate::queue::log::Log;
use crate::queue::shared::{Overflow, lock};

impl Queue {
    /// A visitor that only looks has the ticket 0.
    pub(crate) fn admit(&self, visitor: &UnixStream, ticket: u32) -> Result<()> {
        let admission = Admission { ticket, member: self.shared.member.index() };
        Ok(Greeting::reply_at_once(visitor, &admission, Some(&self.shared.segment_file))?)
    }

    /// Until it hangs up.
    pub(crate) fn serve_worker(&self, worker: &UnixStream, app: String) {
        self.with_worker((app, self.shared.member), |ticket| {
            if self.admit(worker, ticket).is_ok() {
                while transfer(&self.shared.overflows, worker).is_ok() {}
            }
        })
    }

    /// `serve` gets the worker's ticket. What it holds afterwards is restored.
    pub(super) fn with_worker(&self, worker: (String, MemberId), serve: impl FnOnce(u32)) {
        let (shared, segment) = (&self.shared, &self.shared.segment);
        let ticket = shared.last_ticket.fetch_add(1, Ordering::Relaxed) + 1;
        lock(&self.ledger).workers.push(worker.clone());
        segment.ring(Urgency::Idle);
        serve(ticket);
        // With the ledger locked, no slot is emptied and filled again under us.
        let mut ledger = lock(&self.ledger);
        ledger.workers.iter().position(|it| *it == worker).map(|at| ledger.workers.swap_remove(at));
        for (slot, state) in segment.states() {
            if matches!(state, State::Reserved { ticket: holder, .. } if holder == ticket)
                && segment.progress(slot).verdict == 0
            {
                lock(&shared.overflows).entry(slot).or_default().cause =
                    Some("its worker is gone".into());
                segment.finish(slot, Verdict::Lost, 0, Duration::ZERO, &[]);
            }
        }
        segment.ring(Urgency::Idle);
    }
}

/// Serves one request for what does not fit a slot.
pub(super) fn transfer(
    overflows: &Mutex<HashMap<usize, Overflow>>,
    mut worker: &UnixStream,
) -> io::Result<()> {
    match frame::read(worker)? {
        Transfer::Input(slot) => {
            let input = lock(overflows).get(&slot).map(|overflow| overflow.input.clone());
            worker.write_all(&input.ok_or(io::ErrorKind::InvalidData)?)
        }
        Transfer::Output { slot, len } => {
            let (mut log, mut bytes) = (Log::default(), vec![0; len.min(64 << 10)]);
            while let left @ 1.. = len - log.len() {
                let piece = &mut bytes[..left.min(64 << 10)];
                worker.read_exact(piece)?;
                log.push(piece);
            }
            lock(overflows).entry(slot).or_default().logs[0] = log;
            worker.write_all(&[0])
        }
    }
}
