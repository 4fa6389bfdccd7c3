//! The process that owns a member's work queue. Its daemon starts it, and starts it again.
//!
//! One thread keeps the books: it fills the segment's slots from the database, and records results.
//! Another is the dispatcher, which takes from the segment for the whole fleet. Each visitor has one.

mod following;
mod ledger;
mod visits;

use std::path::Path;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use mesh_core::MemberId;
use meshd_client::control::{Daemon, Stock};
use meshd_client::queue::door::SERVICE;
use meshd_client::queue::segment::Segment;

use super::coordinator;
use super::shared::{SharedState, lock};
use crate::supervise::inbox::Inbox;
use ledger::Books;
pub(crate) use visits::{open_batches, usher};

/// How long results wait for others to share their write to the disk, unless a taker is idle.
const GATHER: Duration = Duration::from_millis(25);

struct Queue {
    floor: Arc<SharedState>,
    books: Mutex<Books>,
    /// Results were recorded, or a batch has ended.
    changed: Condvar,
}

pub(crate) fn main() -> Result<()> {
    let daemon = crate::helper::settle_in()?;
    let tell = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        tell(panic);
        crate::process::vanish()
    }));
    let (stock, visitors) = (daemon.stock()?, crate::helper::patiently(|| daemon.serve(SERVICE))?);
    // A database that cannot be opened is tried again for each visitor, who is told the cause.
    let mut queue = Queue::open(&daemon, &stock);
    for visitor in visitors {
        queue = queue.or_else(|_| Queue::open(&daemon, &stock));
        let queue = queue.as_ref().map(Arc::clone).map_err(|error| format!("{error:#}"));
        let _ = thread::Builder::new().spawn(move || visits::receive(queue, visitor));
    }
    Ok(())
}

impl Queue {
    fn open(daemon: &Daemon, stock: &Stock) -> Result<Arc<Self>> {
        let ((segment, segment_file), inbox) = (Segment::create()?, Inbox::new()?);
        let floor = Arc::new(SharedState {
            daemon: daemon.clone(),
            member: MemberId::new(stock.member).context("no such member")?,
            state_dir: Path::new(&stock.state_dir).into(),
            segment,
            segment_file,
            annexes: Mutex::default(),
            whys: Mutex::default(),
            answered: AtomicU64::new(0),
            dispatcher: inbox.post(),
            last_ticket: AtomicU32::new(0),
        });
        let books = Mutex::new(Books::open(floor.clone())?);
        let queue = Arc::new(Self { floor: floor.clone(), books, changed: Condvar::new() });
        thread::spawn(move || coordinator::run(&floor, &inbox).expect("the dispatcher goes on"));
        let kept = queue.clone();
        thread::spawn(move || kept.keep_books());
        Ok(queue)
    }

    fn keep_books(&self) -> ! {
        loop {
            let due_in = lock(&self.books).turn();
            self.changed.notify_all();
            self.floor.segment.await_news(due_in, GATHER);
        }
    }
}
