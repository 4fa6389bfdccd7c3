//! The queue's server: on the record's leader for the whole fleet, or else on each member for itself.
//!
//! One thread keeps the ledger: it fills the segment's slots from the database, and records results.
//! Another is the coordinator, which takes from the segment for the whole fleet. Each visitor has one.

mod feed;
mod following;
mod forward;
pub(crate) mod joining;
mod ledger;
pub(crate) mod relay;
mod visits;
mod workers;

use std::path::Path;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use anyhow::Result;
pub(crate) use feed::Feed;
pub(crate) use forward::{forward, open_batches};
use meshd_base::threads::Standby;
use meshd_client::control::Daemon;

use super::coordinator;
use super::shared::{SharedState, lock};
use super::store::{Database, OwnFile};
use crate::record::{self, Record};
use crate::supervise::inbox::Inbox;
use crate::supervise::lease::Mandate;
use ledger::Ledger;

/// How long results wait for others to share their write to the disk, unless a taker is idle.
const GATHER: Duration = Duration::from_millis(25);

pub(crate) struct Queue {
    shared: Arc<SharedState>,
    ledger: Mutex<Ledger>,
    /// Results were recorded, or a batch has ended.
    changed: Condvar,
}

/// Whether a member has a queue that is not in the fleet's record.
pub(crate) fn has_own_file(state_dir: &Path) -> bool {
    OwnFile::in_directory(state_dir).path.exists()
}

impl Queue {
    /// In the `record` that this member leads, or else in its own file.
    pub(crate) fn open(daemon: &Daemon, record: Option<&Record>) -> Result<Arc<Self>> {
        let inbox = Inbox::new()?;
        let mandate = record.map(Record::mandate).unwrap_or_default();
        let shared = Arc::new(SharedState::new(daemon, mandate, inbox.post())?);
        let database =
            record.map_or_else(|| Database::open_own(&shared.state_dir), Database::open_record)?;
        let ledger = Mutex::new(Ledger::open(shared.clone(), database)?);
        // All or none, since they would hold the database.
        let threads = [Standby::new()?, Standby::new()?];
        let queue = Arc::new(Self { shared: shared.clone(), ledger, changed: Condvar::new() });
        let kept = queue.clone();
        let works: [Box<dyn FnOnce() + Send>; 2] = [
            Box::new(move || coordinator::run(&shared, &inbox).expect("the coordinator goes on")),
            Box::new(move || kept.keep_ledger()),
        ];
        for (thread, work) in threads.into_iter().zip(works) {
            thread.run(work);
        }
        Ok(queue)
    }

    /// What this member has, while the record has no leader. It refuses each change with `why`.
    pub(crate) fn open_copy(record: &Record, why: &str) -> Result<Self> {
        let shared =
            Arc::new(SharedState::new(record.daemon(), Mandate::default(), Inbox::new()?.post())?);
        let (own, dir) = (OwnFile::in_directory(&shared.state_dir), &shared.state_dir);
        anyhow::ensure!(own.path.exists() || record::is_in(dir), "{why}");
        let database = match own.path.exists() {
            true => own.read(why.into())?,
            false => Database::open_copy(record.read()?, why.into())?,
        };
        Ok(Self {
            ledger: Ledger::new(shared.clone(), database).into(),
            shared,
            changed: Condvar::new(),
        })
    }

    /// Leaves all on disk, and then calls `end`, which ends the process.
    pub(crate) fn close(&self, end: fn() -> !) -> ! {
        let mut ledger = lock(&self.ledger);
        let _ = ledger.catch_up();
        ledger.database.settle();
        end()
    }

    fn keep_ledger(&self) -> ! {
        loop {
            let due_in = lock(&self.ledger).turn();
            self.changed.notify_all();
            self.shared.segment.await_news(due_in, GATHER);
        }
    }
}
