//! The daemons that a process can talk to: its own, or every one of a fleet on this machine.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mesh_core::MemberId;

use super::call::Call;
use super::{Daemon, Status};

pub const NO_RUNNERS: &str = "no member that is up runs programs; see `mesh status`";

#[derive(Clone)]
pub struct Daemons {
    /// By id, if there are several.
    all: Arc<[Daemon]>,
    /// It is asked first, so that a paused one costs one wait only.
    last_to_answer: Arc<AtomicUsize>,
    is_private: bool,
}

impl From<Daemon> for Daemons {
    fn from(daemon: Daemon) -> Self {
        Self::new(vec![daemon], false)
    }
}

impl Daemons {
    pub fn new(all: Vec<Daemon>, is_private: bool) -> Self {
        Self { all: all.into(), last_to_answer: Arc::default(), is_private }
    }

    /// Whether the fleet lasts only as long as this command.
    pub fn is_private(&self) -> bool {
        self.is_private
    }

    /// Nobody starts a private fleet's daemon again.
    pub fn may_return(&self, member: MemberId) -> bool {
        !self.is_private || self.nearest(member).is_alive()
    }

    /// Whether all were stopped on purpose.
    pub fn were_stopped(&self) -> bool {
        self.all.iter().all(Daemon::was_stopped)
    }

    /// The first answer, or else the first failure.
    pub fn ask<T>(&self, question: impl Fn(&Daemon) -> Result<T>) -> Result<T> {
        let (first, count) = (self.last_to_answer.load(Ordering::Relaxed), self.all.len());
        question(&self.all[first]).or_else(|error| {
            let mut others = (1..count).map(|step| (first + step) % count);
            let (index, answer) = others
                .find_map(|index| Some((index, question(&self.all[index]).ok()?)))
                .ok_or(error)?;
            self.last_to_answer.store(index, Ordering::Relaxed);
            Ok(answer)
        })
    }

    /// The daemon that answered last has fallen silent, so another is asked first.
    pub fn pass_over(&self) {
        let next = self.last_to_answer.load(Ordering::Relaxed) + 1;
        self.last_to_answer.store(next % self.all.len(), Ordering::Relaxed);
    }

    pub fn status(&self) -> Result<Status> {
        self.ask(Daemon::status)
    }

    pub fn call<C: Call>(&self, request: &C) -> Result<C::Reply> {
        self.ask(|daemon| Ok(daemon.call(request)?))
    }

    /// Whether too few are left for a quorum, in a fleet whose members nobody can start again.
    pub fn is_doomed(&self) -> bool {
        let votes = || 2 * self.all.iter().filter(|daemon| daemon.is_alive()).count();
        self.is_private && votes() + usize::from(self.all[0].is_alive()) <= self.all.len()
    }

    /// Gives a fleet that has just been started a moment to form.
    pub fn working_status(&self) -> Result<Status> {
        let start = Instant::now();
        let mut status = self.status()?;
        while !status.quorum && start.elapsed() < Duration::from_secs(5) {
            std::thread::sleep(Duration::from_millis(10));
            status = self.status()?;
        }
        ensure!(
            status.quorum,
            "the fleet has no quorum; start the members that `mesh status` shows absent"
        );
        ensure!(!status.runners().is_empty(), NO_RUNNERS);
        Ok(status)
    }

    /// A stream to a new helper on `member`. Asking a daemon directly, where we can, lets the work
    /// outlive any one of them.
    pub fn open(&self, member: MemberId) -> Result<UnixStream> {
        self.nearest(member).open(member)
    }

    /// Whether a stream to `member` passes through another member's daemon. `own` answered last.
    pub fn relays_to(&self, member: MemberId, own: MemberId) -> bool {
        member != own && (self.all.len() == 1 || member.index() >= self.all.len())
    }

    pub fn nearest(&self, member: MemberId) -> &Daemon {
        self.all.get(member.index()).unwrap_or(&self.all[0])
    }
}
