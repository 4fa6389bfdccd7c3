//! The fleet's record: one SQLite database, of which up to five members keep a copy through Raft.
//!
//! It knows nothing of what it holds. The services run at its leader, read that member's copy, and
//! write by committing a [`Change`]. A leader that loses its place ends its process, so nothing in a
//! service has to be undone.

mod change;
mod disk;
mod elections;
mod founding;
mod log;
mod node;
mod peers;
mod replica;
pub(crate) mod requests;
pub(crate) mod route;
mod seats;
mod snapshot;
pub(crate) mod sqlite;

use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
pub(crate) use change::{Change, Value};
use mesh_core::MemberId;
use meshd_client::control::call::Call;
use meshd_client::control::call::{self, RefusalKind};
use meshd_client::control::{Daemon, frame};

use crate::supervise::inbox::{Inbox, Post};
use crate::supervise::lease::{Lease, Mandate};
use node::{Event, Node};
use requests::{Knock, Overview, Place};
use sqlite::Sqlite;

/// In a state directory.
const FILE: &str = "record.db";
const TITLE: &str = "the fleet's record";
/// How long a visitor waits for an election that ought to succeed.
const PATIENCE: Duration = Duration::from_secs(20);

/// Whether a member has ever been told of a record.
pub(crate) fn is_in(state_dir: &Path) -> bool {
    state_dir.join(FILE).exists()
}

/// The refusal of a change that is in the log, and cannot be committed for now.
#[derive(Debug, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("this may still take effect then")]
pub(crate) struct InDoubt;

impl RefusalKind for InDoubt {
    fn read(from: impl io::Read, _: &str) -> Option<Self> {
        frame::read(from).ok()
    }
}

/// For the services on the record. They hang up after it.
pub(crate) fn refuse(mut to: impl io::Write, why: &anyhow::Error) -> io::Result<()> {
    call::refuse(&mut to, why)?;
    why.downcast_ref::<InDoubt>().map_or(Ok(()), |kind| frame::write(to, kind))
}

/// A member's copy, which may be old.
pub(crate) fn read(state_dir: &Path) -> Result<Sqlite> {
    Sqlite::read(&state_dir.join(FILE), TITLE)
}

/// This member's part in the record.
#[derive(Clone)]
pub(crate) struct Record {
    daemon: Daemon,
    shared: Arc<Shared>,
    node: Post<Event>,
}

/// What the node's thread tells the others.
struct Shared {
    state_dir: PathBuf,
    known: Mutex<Known>,
    changed: Condvar,
    lease: Lease,
    /// This member has work of its own to bring into the record.
    is_joining: AtomicBool,
}

#[derive(Clone, Default, PartialEq)]
struct Known {
    /// `None` while that is being found out.
    place: Option<Place>,
    term: u64,
    /// Some member is joining, so the record still lacks its work.
    has_newcomer: bool,
    /// Why nothing that takes much room should be added.
    shortage: Option<String>,
}

impl Record {
    pub(crate) fn start(daemon: &Daemon, state_dir: &Path, is_joining: bool) -> Result<Self> {
        let shared = Arc::new(Shared {
            state_dir: state_dir.into(),
            known: Mutex::default(),
            changed: Condvar::new(),
            lease: Lease::create()?,
            is_joining: is_joining.into(),
        });
        let inbox = Inbox::new()?;
        let this = Self { daemon: daemon.clone(), shared: shared.clone(), node: inbox.post() };
        let node = Node::new(daemon, shared, inbox)?;
        meshd_base::threads::spawn(move || node.run().expect("the record goes on"))?;
        Ok(this)
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.shared.known.lock().expect("nobody panics")
    }

    pub(crate) fn place(&self) -> Option<Place> {
        self.known().place.clone()
    }

    /// Returns once the place is another than `old`, or after `timeout`.
    pub(crate) fn await_change(&self, old: Option<&Place>, timeout: Duration) -> Option<Place> {
        let is_same = |known: &mut Known| known.place.as_ref() == old;
        let waited = self.shared.changed.wait_timeout_while(self.known(), timeout, is_same);
        waited.expect("nobody panics").0.place.clone()
    }

    /// Waits for a leader, and has the record founded if there is none. With `whole`, it also waits for
    /// the members that are joining.
    pub(crate) fn locate(&self, whole: bool) -> Place {
        // The answer is a turn of the node, so that a failure that has passed is not given again.
        if matches!(self.place(), None | Some(Place::Nowhere(_))) {
            let _ = self.ask(Event::Wanted);
        }
        let is_open = |known: &mut Known| match known.place {
            None => true,
            Some(Place::Here | Place::At(_)) => whole && known.has_newcomer,
            Some(Place::Alone | Place::Nowhere(_)) => false,
        };
        let waited = self.shared.changed.wait_timeout_while(self.known(), PATIENCE, is_open);
        waited.expect("nobody panics").0.place.clone().unwrap_or_else(|| {
            Place::Nowhere(format!("{TITLE} has no leader; see `mesh record` and `mesh status`"))
        })
    }

    pub(crate) fn set_joined(&self) {
        self.shared.is_joining.store(false, Relaxed);
        self.node.send(Event::Wake);
    }

    fn ask<T>(&self, event: impl FnOnce(mpsc::Sender<T>) -> Event) -> Result<T> {
        let (reply, answer) = mpsc::channel();
        self.node.send(event(reply));
        answer.recv().context("the record's thread has ended")
    }

    /// For the leader. It returns once a majority has the change on disk, and our copy shows it.
    pub(crate) fn commit(&self, change: Change) -> Result<()> {
        self.ask(|reply| Event::Propose(change, reply))?
    }

    /// The last room on a disk is kept for the work that is there already.
    pub(crate) fn ensure_room(&self) -> Result<()> {
        self.known().shortage.clone().map_or(Ok(()), |why| Err(anyhow!(why)))
    }

    /// For the leader's coordinators.
    pub(crate) fn mandate(&self) -> Mandate {
        Mandate { term: self.known().term, lease: Some(self.shared.lease.clone()) }
    }

    /// This member's copy.
    pub(crate) fn read(&self) -> Result<Sqlite> {
        read(&self.shared.state_dir)
    }

    pub(crate) fn overview(&self) -> Result<Overview> {
        self.ask(Event::Show)
    }

    /// Returns the member whose copy is taken.
    pub(crate) fn recover(&self) -> Result<usize> {
        let place = self.locate(false);
        ensure!(matches!(place, Place::Nowhere(_)), "{TITLE} needs no recovery; see `mesh record`");
        self.ask(Event::Recover)?.map_err(|why| anyhow!(why))
    }

    /// Takes a stream from another member's server. It gives back that of a client which we can serve.
    pub(crate) fn answer(&self, knock: Knock, stream: UnixStream) -> Result<Option<UnixStream>> {
        match knock {
            Knock::Peer(id) => {
                self.node.send(Event::Link(MemberId::new(id).context("no such member")?, stream))
            }
            Knock::Snapshot => snapshot::receive(&self.shared.state_dir, &self.node, &stream)?,
            Knock::Client => {
                let leads = self.place() == Some(Place::Here);
                Knock::reply(&stream, &leads)?;
                return Ok(leads.then_some(stream));
            }
        }
        Ok(None)
    }

    pub(crate) fn daemon(&self) -> &Daemon {
        &self.daemon
    }
}

#[test]
fn the_messages_are_as_released() {
    golden::check(
        "record.txt",
        &[
            ("message to a peer", golden::message::<peers::Message>),
            ("place", golden::message::<Place>),
            ("overview", golden::message::<Overview>),
        ],
    );
}
