//! The steward, on the record's leader: it keeps the detached jobs, starts a coordinator for each that
//! needs one, and lets all waiting jobs take their turns.
//!
//! A member with no record in common with others has one too, which only keeps the line.

mod children;
pub(crate) mod client;
mod line;
mod order;
mod table;
mod visits;

use std::collections::HashMap;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Result;
use meshd_client::control::call::Call;
use meshd_client::control::{Daemon, frame};
use meshd_client::impl_call;
use serde::{Deserialize, Serialize};

use super::coordinator::Portable;
use crate::record::Record;
use crate::supervise::inbox::{Inbox, Post};
pub(crate) use client::Request;
use line::{Event, Line};
use table::Table;

/// A job that waits for slots. After the reply, which is its ticket, it is sent [`Turn`]s.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Waiter {
    pub job: String,
    /// Lower ones go first. It is the time of the submission in microseconds, by the steward's clock.
    pub ticket: Option<u64>,
    pub requirements: Portable,
    pub may_shrink: bool,
    pub longest_run: Option<Duration>,
}
impl_call!(Waiter as "Jobs" / "Wait" => u64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Turn {
    /// With the reason.
    Wait(String),
    /// With the members that it must leave to earlier jobs, as bits. The line waits until it hangs up.
    Go(u64),
}

impl Turn {
    pub(super) fn read(from: &UnixStream) -> Option<Self> {
        frame::read(from).ok()
    }
}

pub(crate) struct Steward {
    daemon: Daemon,
    /// `None` where it only keeps the line.
    table: Option<Table>,
    line: Post<Event>,
    known: Mutex<Known>,
    /// A coordinator has ended.
    changed: Condvar,
}

#[derive(Default)]
struct Known {
    last_ticket: u64,
    /// By job with no coordinator, why it waits.
    whys: HashMap<String, String>,
}

impl Steward {
    /// With the `record` that this member leads.
    pub(crate) fn open(daemon: &Daemon, record: Option<&Record>) -> Result<Arc<Self>> {
        let inbox = Inbox::new()?;
        let this = Arc::new(Self::new(daemon, record.map(Table::open).transpose()?, inbox.post()));
        let mut line = Line::new(this.clone(), inbox);
        line.take_up_all()?;
        meshd_base::threads::spawn(move || line.run().expect("the steward goes on"))?;
        Ok(this)
    }

    /// What this member has, while the record has no leader. It refuses each change with `why`.
    pub(crate) fn open_copy(record: &Record, why: &str) -> Result<Self> {
        Ok(Self::new(record.daemon(), Some(Table::open_copy(record, why)?), Inbox::new()?.post()))
    }

    fn new(daemon: &Daemon, table: Option<Table>, line: Post<Event>) -> Self {
        Self {
            daemon: daemon.clone(),
            table,
            line,
            known: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().expect("nobody panics")
    }

    fn next_ticket(&self) -> u64 {
        let mut known = self.known();
        known.last_ticket = super::spool::now_us().max(known.last_ticket + 1);
        known.last_ticket
    }

    /// Until the waiter hangs up.
    fn keep_in_line(&self, mut waiter: Waiter, stream: &UnixStream) -> Result<()> {
        let ticket = *waiter.ticket.get_or_insert_with(|| self.next_ticket());
        Waiter::reply(stream, &ticket)?;
        let shared = Arc::new(stream.try_clone()?);
        self.line.send(Event::Joined(waiter, shared.clone()));
        let _ = std::io::Read::read(&mut &*stream, &mut [0]);
        self.line.send(Event::Left(shared));
        Ok(())
    }
}
