//! The process that owns a member's work queue. Its daemon starts it, and starts it again.
//!
//! One thread keeps the books: it fills the segment's slots from the database, and records results.
//! Another is the dispatcher, which takes from the segment for the whole fleet. Each visitor has one.

pub(crate) mod asks;
mod books;
mod database;
mod dispatcher;
mod following;
mod foreman;
mod log;
pub(crate) mod recipe;
mod visits;

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use mesh_core::MemberId;
use meshd_client::control::{Daemon, Stock};
use meshd_client::queue::door::SERVICE;
use meshd_client::queue::segment::Segment;

use crate::inbox::{Inbox, Post};
use books::Books;
pub(crate) use database::FILE as DATABASE;
use dispatcher::News;
pub(crate) use foreman::serve as oversee;
use log::Log;
pub(crate) use visits::{open_batches, usher};

/// How long results wait for others to share their write to the disk, unless a taker is idle.
const GATHER: Duration = Duration::from_millis(25);

/// What belongs to a slot and does not fit it.
#[derive(Default)]
struct Annex {
    input: Vec<u8>,
    logs: [Log; 2],
    /// Why the attempt failed, where its exit code does not say.
    cause: Option<String>,
}

/// What the threads share beside the books, which are locked for as long as a disk takes.
struct Floor {
    daemon: Daemon,
    member: MemberId,
    state_dir: PathBuf,
    segment: Segment,
    segment_file: OwnedFd,
    annexes: Mutex<HashMap<usize, Annex>>,
    /// By batch, why no member takes its tasks.
    whys: Mutex<HashMap<u32, String>>,
    /// The bits of the members whose foremen have answered.
    answered: AtomicU64,
    dispatcher: Post<News>,
    /// The dispatcher has 0.
    last_ticket: AtomicU32,
}

struct Queue {
    floor: Arc<Floor>,
    books: Mutex<Books>,
    /// Results were recorded, or a batch has ended.
    changed: Condvar,
}

/// A panic ends the process, so no lock is ever poisoned.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no lock is poisoned")
}

pub(crate) fn main() -> Result<()> {
    let daemon = crate::worker::settle_in()?;
    let tell = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        tell(panic);
        crate::process::vanish()
    }));
    let (stock, visitors) = (daemon.stock()?, crate::worker::patiently(|| daemon.serve(SERVICE))?);
    // A database that cannot be opened is tried again for each visitor, who is told the cause.
    let mut queue = Queue::open(&daemon, &stock);
    for visitor in visitors {
        queue = queue.or_else(|_| Queue::open(&daemon, &stock));
        let queue = queue.as_ref().map(Arc::clone).map_err(|error| format!("{error:#}"));
        let _ = thread::Builder::new().spawn(move || visits::receive(queue, visitor));
    }
    Ok(())
}

impl Floor {
    fn remove_snapshot(&self, recipe: &recipe::Recipe) {
        if let Some(name) = &recipe.snapshot {
            let _ = std::fs::remove_dir_all(crate::site::sync::place(&self.state_dir, name));
        }
    }
}

impl Queue {
    fn open(daemon: &Daemon, stock: &Stock) -> Result<Arc<Self>> {
        let ((segment, segment_file), inbox) = (Segment::create()?, Inbox::new()?);
        let floor = Arc::new(Floor {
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
        thread::spawn(move || dispatcher::run(&floor, &inbox).expect("the dispatcher goes on"));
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

#[test]
fn the_messages_are_as_released() {
    use meshd_client::queue::door;

    golden::check(
        "queue.txt",
        &[
            ("first message to a feeder", golden::message::<door::Knock>),
            ("admission", golden::message::<door::Admission>),
            ("request of a long-lived worker", golden::message::<door::Errand>),
            ("question to a feeder", golden::message::<asks::Ask>),
            ("recipe, stored in queue.db", golden::message::<recipe::Recipe>),
            ("app", golden::message::<asks::AppView>),
            ("batch", golden::message::<asks::BatchView>),
            ("task", golden::message::<asks::TaskView>),
            ("piece of output", golden::message::<asks::Piece>),
            ("order to a foreman", golden::message::<foreman::protocol::Order>),
            ("report of a foreman", golden::message::<foreman::protocol::Report>),
        ],
    );
}
