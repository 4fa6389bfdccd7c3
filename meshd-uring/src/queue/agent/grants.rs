//! An agent's slots and GPUs. Each task has a grant, which short tasks pass on to the next.
//!
//! All are held on one connection, so a daemon's limit on its clients does not limit its slots.

use std::convert::Infallible;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use meshd_client::control::call::{Call, CallError, Cause};
use meshd_client::control::protocol::{Claim, Release, Reserve};
use meshd_client::control::{Daemon, Demand, Grant, Holder, Stock};

use crate::supervise::channel::{is_readable, is_writable};

/// After this a grant goes back with its task, so that a waiting job or queue gets its turn.
const FRESH: Duration = Duration::from_millis(250);
/// How long a grant waits for the next task.
const SPARE: Duration = Duration::from_millis(20);
/// How long after its last refusal an agent claims a share.
const CLAIM: Duration = Duration::from_millis(500);
/// A daemon that stalls must not keep us from our beats.
const REPLY_TIMEOUT: Duration = Duration::from_millis(250);
/// Grants in one message, so that a writable socket takes it whole.
const RELEASES: usize = 512;

/// It stays lent until it is given back.
#[must_use]
pub(super) struct Holding {
    pub grant: Grant,
    demand: Demand,
    taken_at: Instant,
}

impl Holding {
    /// Whether it may be passed on to another task.
    pub(super) fn is_fresh(&self) -> bool {
        self.taken_at.elapsed() < FRESH
    }
}

pub(super) struct Grants<'a> {
    daemon: &'a Daemon,
    socket: Option<UnixStream>,
    /// The reply to the last request did not come in time.
    awaits_reply: bool,
    /// The first node rank of each grant that the daemon has yet to get back.
    unreleased: Vec<u32>,
    spare: Vec<(Holding, Instant)>,
    claim: Option<(UnixStream, Instant)>,
}

impl<'a> Grants<'a> {
    pub(super) fn new(daemon: &'a Daemon) -> Self {
        Self {
            daemon,
            socket: None,
            awaits_reply: false,
            unreleased: Vec::new(),
            spare: Vec::new(),
            claim: None,
        }
    }

    /// `own` is how many of the member's tasks are this agent's.
    pub(super) fn take(&mut self, stock: &Stock, demand: Demand, own: usize) -> Option<Holding> {
        if let Some(at) = self.spare.iter().position(|(holding, _)| holding.demand == demand) {
            return Some(self.spare.swap_remove(at).0);
        }
        self.unreleased.extend(self.spare.drain(..).map(|(it, _)| it.grant.node_ranks[0]));
        let now = Instant::now();
        let grant = self.reserve(Demand { has_claim: self.claim.is_some(), ..demand.clone() })?;
        let is_short = own == 0 || 2 * (own + 1) <= stock.tasks as usize;
        let claim = self.claim.take().map(|(claim, _)| claim);
        if grant.is_none() && is_short {
            let claim = claim.or_else(|| Some(self.daemon.hold(&Claim(Holder::Task)).ok()?.1));
            self.claim = claim.map(|claim| (claim, now + CLAIM));
        }
        grant.map(|grant| Holding { grant, demand, taken_at: now })
    }

    /// The daemon's reply, if it gives one in time.
    fn reserve(&mut self, demand: Demand) -> Option<Option<Grant>> {
        self.flush();
        if self.socket.is_none() {
            self.socket = self.daemon.connect::<Infallible>(REPLY_TIMEOUT).ok();
        }
        let socket =
            self.socket.as_ref().filter(|socket| !self.awaits_reply && is_writable(socket))?;
        let reply = Reserve(demand).call(socket);
        self.take_reply(reply)
    }

    fn take_reply(&mut self, reply: Result<Option<Grant>, CallError>) -> Option<Option<Grant>> {
        self.awaits_reply = matches!(reply, Err(CallError { cause: Cause::TimedOut, .. }));
        // A daemon that lives hangs up only on a connection's first request, so nothing was held.
        if reply.is_err() && !self.awaits_reply {
            self.socket = None;
        }
        reply.ok()
    }

    pub(super) fn give_back(&mut self, holding: Holding) {
        if holding.is_fresh() {
            self.spare.push((holding, Instant::now() + SPARE));
        } else {
            self.unreleased.push(holding.grant.node_ranks[0]);
        }
    }

    pub(super) fn expire(&mut self, now: Instant) {
        let expired = self.spare.extract_if(.., |(_, until)| now >= *until);
        self.unreleased.extend(expired.map(|(it, _)| it.grant.node_ranks[0]));
        self.claim.take_if(|(_, until)| now >= *until);
    }

    /// Tells the daemon what has come back. It never waits, so the rest is left for the next call.
    pub(super) fn flush(&mut self) {
        if let Some(socket) = self.socket.as_ref().filter(|it| self.awaits_reply && is_readable(it))
        {
            let late = self.take_reply(Reserve::read_reply(socket));
            self.unreleased.extend(late.flatten().map(|grant| grant.node_ranks[0]));
        }
        while !self.unreleased.is_empty()
            && let Some(socket) = self.socket.as_ref().filter(is_writable)
        {
            let kept = self.unreleased.len().saturating_sub(RELEASES);
            // It fails only once the daemon has died, which ends us too.
            let _ = Release(self.unreleased.split_off(kept)).send(socket);
        }
    }

    pub(super) fn due_at(&self) -> Option<Instant> {
        let claim_ends = self.claim.iter().map(|(_, until)| *until);
        self.spare.iter().map(|(_, until)| *until).chain(claim_ends).min()
    }
}
