//! An agent's slots and GPUs. Each task has a holding, which short tasks pass on to the next.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use meshd_client::control::protocol::{Claim, Reserve};
use meshd_client::control::{Daemon, Demand, Grant, Holder, Stock};

/// After this a holding goes back with its task, so that a waiting job or queue gets its turn.
const FRESH: Duration = Duration::from_millis(250);
/// How long a holding waits for the next task.
const SPARE: Duration = Duration::from_millis(20);
/// How long after its last refusal an agent claims a share.
const CLAIM: Duration = Duration::from_millis(500);

pub(super) struct Holding {
    pub grant: Grant,
    demand: Demand,
    taken_at: Instant,
    _socket: UnixStream,
}

#[derive(Default)]
pub(super) struct Grants {
    spare: Vec<(Holding, Instant)>,
    claim: Option<(UnixStream, Instant)>,
}

impl Grants {
    /// `own` is how many of the member's tasks are this agent's.
    pub(super) fn take(
        &mut self,
        daemon: &Daemon,
        stock: &Stock,
        demand: Demand,
        own: usize,
    ) -> Option<Holding> {
        if let Some(at) = self.spare.iter().position(|(holding, _)| holding.demand == demand) {
            return Some(self.spare.swap_remove(at).0);
        }
        self.spare.clear();
        let now = Instant::now();
        let request = Reserve(Demand { has_claim: self.claim.is_some(), ..demand.clone() });
        let (grant, socket) = daemon.hold(&request).ok()?;
        let is_short = own == 0 || 2 * (own + 1) <= stock.tasks as usize;
        let claim = self.claim.take().map(|(claim, _)| claim);
        if grant.is_none() && is_short {
            self.claim = claim
                .or_else(|| Some(daemon.hold(&Claim(Holder::Task)).ok()?.1))
                .map(|claim| (claim, now + CLAIM));
        }
        grant.map(|grant| Holding { grant, demand, taken_at: now, _socket: socket })
    }

    pub(super) fn give_back(&mut self, holding: Holding) {
        if holding.taken_at.elapsed() < FRESH {
            self.spare.push((holding, Instant::now() + SPARE));
        }
    }

    pub(super) fn expire(&mut self, now: Instant) {
        self.spare.retain(|(_, until)| now < *until);
        self.claim.take_if(|(_, until)| now >= *until);
    }

    pub(super) fn due_at(&self) -> Option<Instant> {
        self.spare
            .iter()
            .map(|(_, until)| *until)
            .chain(self.claim.iter().map(|(_, until)| *until))
            .min()
    }
}
