//! The process that owns a member's work queue. Its daemon starts it, and starts it again.
//!
//! One thread keeps the ledger: it fills the segment's slots from the database, and records results.
//! Another is the coordinator, which takes from the segment for the whole fleet. Each visitor has one.

mod following;
mod ledger;
mod visits;

use std::path::Path;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use mesh_core::MemberId;
use meshd_base::threads::{self, Standby};
use meshd_client::control::{Daemon, Stock};
use meshd_client::queue::segment::Segment;
use meshd_client::queue::server::NAME;
use nix::sys::signal::SigSet;

use super::coordinator;
use super::shared::{SharedState, lock};
use crate::process::{self, Stop};
use crate::supervise::inbox::Inbox;
use crate::supervise::retry_briefly;
use ledger::Ledger;
pub(crate) use visits::{forward, open_batches};

/// How long results wait for others to share their write to the disk, unless a taker is idle.
const GATHER: Duration = Duration::from_millis(25);

struct Queue {
    shared: Arc<SharedState>,
    ledger: Mutex<Ledger>,
    /// Results were recorded, or a batch has ended.
    changed: Condvar,
}

fn stops() -> SigSet {
    SigSet::from_iter([Stop::Fleet, Stop::Daemon, Stop::Killed].map(Stop::signal))
}

pub(crate) fn main() -> Result<()> {
    let daemon = process::become_helper()?;
    let tell = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        tell(panic);
        process::vanish()
    }));
    let (stock, visitors) = (daemon.stock()?, retry_briefly(|| daemon.serve(NAME))?);
    // A database that cannot be opened is tried again for each visitor, who is told the cause.
    let mut queue = Queue::open(&daemon, &stock);
    for visitor in visitors {
        queue = queue.or_else(|_| Queue::open(&daemon, &stock));
        let queue = queue.as_ref().map(Arc::clone).map_err(|error| format!("{error:#}"));
        let visitor = Arc::new(visitor);
        let (served, cause) = (visitor.clone(), queue.as_ref().err().cloned());
        if let Err(error) = threads::spawn(move || visits::receive(queue, &served)) {
            visits::receive(Err(cause.unwrap_or(format!("{error:#}"))), &visitor);
        }
    }
    Ok(())
}

impl Queue {
    fn open(daemon: &Daemon, stock: &Stock) -> Result<Arc<Self>> {
        let ((segment, segment_file), inbox) = (Segment::create()?, Inbox::new()?);
        let shared = Arc::new(SharedState {
            daemon: daemon.clone(),
            member: MemberId::new(stock.member).context("no such member")?,
            roster: daemon.status()?.members.into_iter().map(|it| it.address).collect(),
            state_dir: Path::new(&stock.state_dir).into(),
            segment,
            segment_file,
            overflows: Mutex::default(),
            whys: Mutex::default(),

            coordinator: inbox.post(),
            last_ticket: AtomicU32::new(0),
        });
        let ledger = Mutex::new(Ledger::open(shared.clone())?);
        stops().thread_block()?;
        // All or none, since they would hold the database.
        let threads = [Standby::new()?, Standby::new()?, Standby::new()?];
        let queue = Arc::new(Self { shared: shared.clone(), ledger, changed: Condvar::new() });
        let (kept, closed) = (queue.clone(), queue.clone());
        let works: [Box<dyn FnOnce() + Send>; 3] = [
            Box::new(move || coordinator::run(&shared, &inbox).expect("the coordinator goes on")),
            Box::new(move || kept.keep_ledger()),
            Box::new(move || closed.close_on_signal()),
        ];
        for (thread, work) in threads.into_iter().zip(works) {
            thread.run(work);
        }
        Ok(queue)
    }

    /// Leaves the whole queue in its one file.
    fn close_on_signal(&self) -> ! {
        let _ = stops().wait();
        let mut ledger = lock(&self.ledger);
        let _ = ledger.catch_up();
        ledger.database.settle();
        process::vanish()
    }

    fn keep_ledger(&self) -> ! {
        loop {
            let due_in = lock(&self.ledger).turn();
            self.changed.notify_all();
            self.shared.segment.await_news(due_in, GATHER);
        }
    }
}
