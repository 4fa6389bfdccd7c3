//! A group whose ranks each have data of their own, so that it cannot go on without any.

#![allow(unsafe_code)]

use std::ops::ControlFlow::{Break, Continue};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use meshd_base::Error;

use super::connection::{Connection, Patience};
use super::protocol::Seated;
use super::transfer::{Failure, Outcome, Team, Transfer};
use super::{Call, RankSpec, digest};

/// A set of ranks that never changes. Once one is lost, every call fails on all the others, and names it.
///
/// Any thread may use it. The rank leaves once it has dropped the group and all its subgroups.
#[must_use = "the rank leaves when it is dropped"]
pub struct FixedGroup {
    connection: Arc<Connection>,
    team: Arc<Team>,
}

/// A call in flight. Dropping it gives the call up, after which the group fails its calls.
#[must_use = "the call is given up when this is dropped"]
pub struct Pending {
    connection: Arc<Connection>,
    outcome: Arc<OnceLock<Outcome>>,
}

/// A call that has ended well.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completed {
    /// After a receive: the rank that sent the message.
    pub source: u32,
    /// After a receive: the message's length.
    pub len: usize,
}

impl FixedGroup {
    /// Waits until all ranks have joined. A member can be in 32 groups that were joined so, and in any
    /// number of their subgroups.
    pub fn join(spec: &RankSpec) -> Result<Self, Error> {
        let connection = Connection::join(spec, 0, false)?;
        Ok(Self::of_generation(&connection, 0, |_| true)
            .expect("a decision that is sent to a rank has it"))
    }

    /// Of the latest generation's ranks that `is_in` accepts, if ours is one.
    pub(super) fn of_generation(
        connection: &Arc<Connection>,
        context: u64,
        is_in: impl Fn(&Seated) -> bool,
    ) -> Option<Self> {
        let engine = connection.shared.lock();
        let ranks: Vec<_> = engine.ranks.iter().copied().filter(is_in).collect();
        let me = ranks.iter().position(|it| it.rank == connection.spec.rank)?;
        Some(Self {
            connection: connection.clone(),
            team: Team::new(engine.decision.generation, context, ranks, me),
        })
    }

    /// This process's rank in this group.
    pub fn rank(&self) -> u32 {
        self.team.layout.me().try_into().expect("it is within MAX_RANKS")
    }

    /// How many ranks it has.
    pub fn size(&self) -> u32 {
        self.team.ranks.len().try_into().expect("it is within MAX_RANKS")
    }

    /// A group of some of these ranks, numbered in the order given. Each of them makes it with the same
    /// name, which takes no message. Two subgroups of the same ranks need different names.
    pub fn subgroup(&self, name: &str, ranks: &[u32]) -> Result<Self, Error> {
        let seated: Option<Vec<_>> =
            ranks.iter().map(|&it| self.team.ranks.get(it as usize).copied()).collect();
        let is_distinct =
            ranks.iter().collect::<std::collections::BTreeSet<_>>().len() == ranks.len();
        let me = ranks.iter().position(|&rank| rank == self.rank()).filter(|_| is_distinct);
        let (seated, me) = seated.zip(me).ok_or(Error::Misuse(
            "a subgroup has distinct ranks of its group, with this one among them; check the list",
        ))?;
        let words = name
            .bytes()
            .map(u64::from)
            .chain([self.team.context])
            .chain(ranks.iter().copied().map(u64::from));
        Ok(Self {
            connection: self.connection.clone(),
            team: Team::new(self.team.generation, digest(words), seated, me),
        })
    }

    /// Makes a call, and waits for its end.
    pub fn run(&self, call: Call<'_>) -> Result<Completed, Error> {
        // SAFETY: the call is over or given up before this returns.
        unsafe { self.start_quietly(call) }?.wait()
    }

    /// Starts the calls, runs `work` while they are in flight, and then waits for them all. Collectives
    /// run in their order, and sends and receives beside them.
    pub fn run_during<'a, T>(
        &self,
        calls: impl IntoIterator<Item = Call<'a>>,
        work: impl FnOnce() -> T,
    ) -> Result<T, Error> {
        // SAFETY: each call is over or given up before this returns.
        let start = |call| unsafe { self.start(call) };
        let pending = calls.into_iter().map(start).collect::<Result<Vec<_>, _>>()?;
        let worked = work();
        pending.iter().try_for_each(|call| call.wait().map(drop)).map(|()| worked)
    }

    /// Starts a call, which a thread of the library carries on with.
    ///
    /// # Safety
    /// The call's memory stays borrowed until it has ended, or what this returns is dropped.
    pub unsafe fn start(&self, call: Call<'_>) -> Result<Pending, Error> {
        // SAFETY: the caller's promise.
        let pending = unsafe { self.start_quietly(call) }?;
        let shared = &self.connection.shared;
        shared.advance(&mut shared.lock());
        if !pending.is_done() {
            shared.wake();
        }
        Ok(pending)
    }

    /// For a caller that waits at once, and so moves the call itself.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    #[doc(hidden)]
    pub unsafe fn start_quietly(&self, mut call: Call<'_>) -> Result<Pending, Error> {
        let shared = &self.connection.shared;
        shared.socket.check()?;
        call.prepare(self.team.layout.me(), self.team.ranks.len())?;
        // Under the lock, so that collectives are queued in the order of their numbers.
        let mut engine = shared.lock();
        // SAFETY: the caller's promise, and dropping a `Pending` drops its transfer.
        let transfer = unsafe { Transfer::new(self.team.clone(), call) };
        let outcome = transfer.outcome.clone();
        engine.add(transfer);
        Ok(Pending { connection: self.connection.clone(), outcome })
    }

    /// Leaves at once, with every subgroup. The others take a rank that does not leave `cleanly` for lost.
    #[doc(hidden)]
    pub fn leave(&self, cleanly: bool) {
        self.connection.leave(cleanly);
    }

    /// The job's rank of each of this group's.
    pub(super) fn job_ranks(&self) -> Vec<u32> {
        self.team.ranks.iter().map(|it| it.rank).collect()
    }
}

impl Pending {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.outcome.get().is_some()
    }

    /// Waits for the call's end. After the group's timeout, the call is given up.
    pub fn wait(&self) -> Result<Completed, Error> {
        self.wait_as(self.connection.spec.timeout, true)
    }

    /// With another timeout. A thread that waits while others compute should not spin.
    #[doc(hidden)]
    pub fn wait_as(&self, timeout: Option<Duration>, spins: bool) -> Result<Completed, Error> {
        let Self { connection, outcome } = self;
        connection.shared.socket.check()?;
        if !self.is_done() {
            let waited = connection.wait(Patience { timeout, spins }, |engine| {
                if self.is_done() { Break(Ok(())) } else { Continue(engine.awaited_by(outcome)) }
            });
            if let Err(failure) = waited {
                self.give_up(failure);
            }
        }
        match outcome.get().expect("it has ended, or was given up").clone() {
            Ok((source, len)) => {
                Ok(Completed { source: source.try_into().expect("it is a rank"), len })
            }
            Err(failure) => Err(connection.explain(failure)),
        }
    }

    fn give_up(&self, failure: Failure) {
        let shared = &self.connection.shared;
        shared.lock().cancel(&self.outcome, failure);
        shared.wake();
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if !self.is_done() && self.connection.shared.socket.check().is_ok() {
            self.give_up(Failure::Cancelled);
        }
    }
}
