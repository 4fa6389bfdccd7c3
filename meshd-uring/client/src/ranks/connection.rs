//! A rank's connection to its daemon, and the threads that move its calls.
//!
//! A thread that waits for a call moves all calls itself. While none waits, a thread of ours does. Another
//! of ours listens to the daemon, so that a loss is known at once.

use std::net::Shutdown;
use std::ops::ControlFlow::{self, Break};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use mesh_core::limits::MAX_RANKS;
use meshd_base::rank_page::RankPage;
use meshd_base::spinner::Spinner;
use meshd_base::user_text::ranges;
use meshd_base::{Error, RankError, RankErrorKind, clock, threads};
use nix::sys::signal::SigSet;

use super::RankSpec;
use super::engine::Engine;
use super::peers::Peers;
use super::protocol::{Awaited, Blame, Request, Seated, TakeSeat};
use super::transfer::Failure;
use crate::attached::signals;
use crate::control::call::Cause;
use crate::control::protocol::GetStatus;
use crate::control::{Daemon, Uninherited, frame};

/// How long after the last progress a waiter looks for more before it sleeps.
const SPIN: Duration = Duration::from_micros(200);
/// After so long without progress, a waiter tells the daemons whom it waits for. It also looks for an
/// interruption this often.
const LONG_WAIT: Duration = Duration::from_millis(50);
/// How long a rank waits for its group's name, which the last group of that name may still have.
const NAME_WAIT: Duration = Duration::from_secs(2);

/// Dropping it leaves the group.
pub(super) struct Connection {
    pub shared: Arc<Shared>,
    pub spec: RankSpec,
    /// By member id, for errors.
    hosts: Vec<String>,
    spinner: Spinner,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

pub(super) struct Shared {
    engine: Mutex<Engine>,
    /// The threads that want the engine. Whoever moves the calls lets them go first.
    contenders: AtomicUsize,
    waiters: AtomicUsize,
    /// There may be calls that nobody waits for.
    has_work: Condvar,
    page: Arc<RankPage>,
    pub socket: Arc<Uninherited>,
}

#[derive(Clone, Copy)]
pub(super) struct Patience {
    pub timeout: Option<Duration>,
    /// A thread that waits while others compute does not.
    pub spins: bool,
}

impl Connection {
    /// Takes the rank's seat, and waits to be let in.
    pub(super) fn join(
        spec: &RankSpec,
        progress: u64,
        is_elastic: bool,
    ) -> Result<Arc<Self>, Error> {
        let (began, mut pause) = (clock::now(), Duration::from_millis(1));
        loop {
            let this = Self::open(spec, progress, is_elastic)?;
            let Err(error) = this.await_entry() else { return Ok(this) };
            let is_in_use = matches!(this.shared.lock().end, Some(Failure::NameInUse(_)));
            if !is_in_use || clock::now() + pause - began > NAME_WAIT {
                return Err(error);
            }
            // A seat would keep the other group from ending.
            drop(this);
            std::thread::sleep(pause);
            pause = LONG_WAIT.min(2 * pause);
        }
    }

    fn open(spec: &RankSpec, progress: u64, is_elastic: bool) -> Result<Arc<Self>, Error> {
        let RankSpec { name, rank, size, dir, .. } = spec.clone();
        if rank >= size || size as usize > MAX_RANKS {
            return Err(Error::Misuse(
                "a group has at most 16,384 ranks (MAX_RANKS), numbered from 0; check the rank and the size",
            ));
        }
        let daemon = Daemon { dir };
        let status = signals::deferred(|| daemon.call(&GetStatus))
            .map_err(|error| daemon.library_error(error))?;
        let hosts: Vec<_> = status.members.iter().map(|member| member.label()).collect();
        if status.ranks.is_none() {
            let host = &hosts[status.id];
            return Err(Error::Setup(format!(
                "the daemon on {host} is too old for groups of ranks; upgrade it"
            )));
        }
        let seated = signals::deferred(|| {
            daemon.hold_with_file(&TakeSeat { group: name, rank, size, progress })
        });
        let (_, file, socket) = seated.map_err(|error| match error.cause {
            Cause::Refused(_) => Error::Setup(error.text),
            _ => daemon.library_error(error),
        })?;
        let file = file
            .ok_or(Error::Setup("the daemon's memory did not arrive; raise `ulimit -n`".into()))?;
        let page = socket.set_read_timeout(None).and_then(|()| RankPage::map(&file));
        let page =
            Arc::new(page.map_err(|error| Error::Setup(format!("{error}; raise `ulimit -v`")))?);
        let socket = Arc::new(socket);
        let engine = Engine::new(Peers::new(page.clone(), socket.clone()), status.id, is_elastic);
        let (contenders, waiters, has_work, spinner, threads) = Default::default();
        let shared =
            Arc::new(Shared { engine: engine.into(), contenders, waiters, has_work, page, socket });
        let this = Self { shared, spec: spec.clone(), hosts, spinner, threads };
        for work in [Shared::listen, Shared::move_unawaited_calls] {
            let shared = this.shared.clone();
            let thread = threads::spawn(move || {
                // The process's signals are for its own threads.
                let _ = SigSet::all().thread_block();
                work(&shared);
            });
            lock(&this.threads).push(thread.map_err(Error::setup)?);
        }
        Ok(Arc::new(this))
    }

    /// Moves the calls until `look` breaks, or nothing has moved for the timeout.
    pub(super) fn wait<T>(
        &self,
        patience: Patience,
        look: impl FnMut(&Engine) -> ControlFlow<Result<T, Failure>, Awaited>,
    ) -> Result<T, Failure> {
        let shared = &self.shared;
        shared.waiters.fetch_add(1, Relaxed);
        let (ended, engine) = self.move_until(patience, look);
        if shared.waiters.fetch_sub(1, Relaxed) == 1 && !engine.is_idle() {
            shared.has_work.notify_one();
        }
        drop(engine);
        // A call can end before its own bytes have left, and the others wait for those. If our pauses have
        // been yielding, the daemon may need this core to send them.
        if patience.spins && shared.page.has_news() {
            self.spinner.pause(clock::now());
        }
        ended
    }

    fn move_until<T>(
        &self,
        Patience { timeout, spins }: Patience,
        mut look: impl FnMut(&Engine) -> ControlFlow<Result<T, Failure>, Awaited>,
    ) -> (Result<T, Failure>, MutexGuard<'_, Engine>) {
        let (shared, began) = (&self.shared, clock::now());
        let (timeout, mut checked_at, mut armed) = (timeout.unwrap_or(Duration::MAX), began, None);
        let long_wait = LONG_WAIT.min(timeout / 2);
        self.spinner.restart(began);
        loop {
            let mut engine = shared.lock();
            let has_moved = shared.advance(&mut engine);
            let awaited = match look(&engine) {
                Break(ended) => {
                    engine.tell_of_wait(None);
                    return (ended, engine);
                }
                ControlFlow::Continue(awaited) => awaited,
            };
            let now = clock::now();
            let stuck = now - engine.moved_at.max(began);
            if stuck >= timeout {
                // The daemons go on knowing whom we waited for, so that others do not blame us.
                let own = if let Awaited::Rank(rank) = awaited {
                    Some(Blame::Late(vec![rank]))
                } else {
                    None
                };
                return (Err(Failure::TimedOut(timeout, engine.blame.clone().or(own))), engine);
            } else if stuck >= long_wait {
                engine.tell_of_wait(Some(awaited));
            }
            let spins = spins && !engine.keeps_daemon_busy();
            drop(engine);

            if now - checked_at >= LONG_WAIT {
                checked_at = now;
                if (self.spec.is_interrupted)() {
                    return (Err(Failure::Cancelled), shared.lock());
                }
            }
            if has_moved {
                armed = None;
                shared.give_way();
            } else if spins && stuck < SPIN {
                self.spinner.pause(now);
            } else if let Some(armed) = armed.take() {
                shared.page.sleep(armed, long_wait.min(timeout - stuck));
            } else {
                armed = Some(shared.page.arm());
            }
        }
    }

    /// Waits for a decision after that of `generation`.
    pub(super) fn await_decision(
        &self,
        generation: u64,
        timeout: Option<Duration>,
    ) -> Result<(), Failure> {
        self.wait(Patience { timeout, spins: true }, |engine| match &engine.end {
            _ if engine.decision.generation > generation => Break(Ok(())),
            Some(failure) => Break(Err(failure.clone())),
            None => ControlFlow::Continue(Awaited::Others),
        })
    }

    fn await_entry(&self) -> Result<(), Error> {
        let RankSpec { timeout, start_timeout, .. } = self.spec;
        let entered = match self.await_decision(0, start_timeout.or(timeout)) {
            Err(Failure::TimedOut(_, blame))
                if start_timeout.is_some() && !matches!(blame, Some(Blame::Absent(_))) =>
            {
                self.await_decision(0, timeout)
            }
            ended => ended,
        };
        let is_elastic = self.shared.lock().is_elastic;
        entered.map_err(|failure| match failure {
            Failure::TimedOut(_, Some(Blame::Late(_) | Blame::Cycle)) if !is_elastic => {
                Error::Setup("a fixed group of this name has started, and takes no new rank; end its ranks, or choose another name".into())
            }
            failure => self.explain(failure),
        })
    }

    /// The others take a rank that does not leave `cleanly` for lost.
    pub(super) fn leave(&self, cleanly: bool) {
        let shared = &self.shared;
        if shared.socket.check().is_err() {
            return;
        }
        let mut engine = shared.lock();
        if cleanly && engine.end.is_none() {
            engine.peers.ask_daemon(&Request::Leave);
        }
        engine.finish(Failure::Cancelled);
        drop(engine);
        let _ = shared.socket.shutdown(Shutdown::Both);
        for thread in lock(&self.threads).drain(..) {
            let _ = thread.join();
        }
    }

    pub(super) fn explain(&self, failure: Failure) -> Error {
        let on = |rank: &Seated| {
            format!("rank {} on {}", rank.rank, self.hosts[usize::from(rank.member)])
        };
        let (kind, ranks, text) = match failure {
            Failure::Lost(rank) => (
                RankErrorKind::Lost,
                vec![rank.rank],
                format!("{} was lost; see its output, and `mesh events`", on(&rank)),
            ),
            Failure::Left(rank) => (
                RankErrorKind::Lost,
                vec![rank.rank],
                format!("{} has left the group; see whether it ended early", on(&rank)),
            ),
            Failure::Mismatch(rank) => (
                RankErrorKind::Mismatch,
                vec![rank.rank],
                format!(
                    "{} made another call, or gave another type or length; make the ranks' calls agree",
                    on(&rank)
                ),
            ),
            Failure::TimedOut(timeout, blame) => {
                let (kind, ranks, who) = match blame {
                    Some(Blame::Late(late)) => {
                        let seated = self.shared.lock().ranks.clone();
                        let name = |rank| {
                            seated
                                .iter()
                                .find(|it| it.rank == rank)
                                .map_or(format!("rank {rank}"), on)
                        };
                        let names: Vec<_> = late.iter().copied().take(4).map(name).collect();
                        let more = if late.len() > names.len() { " and more" } else { "" };
                        (
                            RankErrorKind::Late,
                            late,
                            format!(
                                "{}{more}; see why it is late, or raise the timeout",
                                names.join(" and ")
                            ),
                        )
                    }
                    Some(Blame::Absent(absent)) => {
                        let (plural, list) =
                            (if absent.len() > 1 { "s" } else { "" }, ranges(&absent));
                        (
                            RankErrorKind::Absent,
                            absent,
                            format!(
                                "rank{plural} {list} to join; start all ranks, or raise the timeout"
                            ),
                        )
                    }
                    Some(Blame::Cycle) => (
                        RankErrorKind::Late,
                        vec![],
                        "ranks that all wait themselves; make their calls agree".into(),
                    ),
                    None => {
                        (RankErrorKind::Late, vec![], "the other ranks; see `mesh status`".into())
                    }
                };
                (kind, ranks, format!("the timeout of {timeout:?} passed in a wait for {who}"))
            }
            Failure::Cancelled => {
                return Error::Misuse(
                    "the group was left, or one of its calls was given up; join it anew",
                );
            }
            Failure::Evicted => return Error::Evicted,
            Failure::NoDaemon => {
                return Error::NoDaemon(
                    "the daemon has stopped; start it again, and join anew".into(),
                );
            }
            Failure::Refused(why) | Failure::NameInUse(why) => return Error::Setup(why),
        };
        RankError::new(kind, ranks, text).into()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if self.shared.socket.check().is_err() {
            // The threads stayed in the parent.
            return std::mem::forget(std::mem::take(&mut self.threads));
        }
        self.leave(!std::thread::panicking());
    }
}

impl Shared {
    pub(super) fn lock(&self) -> MutexGuard<'_, Engine> {
        self.contenders.fetch_add(1, Relaxed);
        let engine = lock(&self.engine);
        self.contenders.fetch_sub(1, Relaxed);
        engine
    }

    /// A mutex is not fair, and a long call would keep it to its end.
    fn give_way(&self) {
        while self.contenders.load(Relaxed) > 0 {
            std::thread::yield_now();
        }
    }

    pub(super) fn advance(&self, engine: &mut Engine) -> bool {
        let has_moved = engine.advance();
        if has_moved {
            engine.moved_at = clock::now();
            engine.tell_of_wait(None);
            // It may have ended a call for which another thread sleeps.
            self.page.ring();
        }
        has_moved
    }

    /// After the calls have changed, where the caller does not go on to wait.
    pub(super) fn wake(&self) {
        self.has_work.notify_one();
        self.page.ring();
    }

    fn listen(&self) {
        self.page.live_while(|| {
            while let Ok((notice, files)) = frame::receive_with_files(&self.socket) {
                let mut engine = self.lock();
                engine.take_notice(notice, &files);
                if engine.end.is_some() {
                    break;
                }
                drop(engine);
                self.page.ring();
            }
        });
        self.lock().finish(Failure::NoDaemon);
        let _ = self.socket.shutdown(Shutdown::Both);
        self.wake();
    }

    fn move_unawaited_calls(&self) {
        let mut armed = None;
        loop {
            let rests = |engine: &mut Engine| {
                engine.end.is_none() && (engine.is_idle() || self.waiters.load(Relaxed) > 0)
            };
            let mut engine = self
                .has_work
                .wait_while(self.lock(), rests)
                .unwrap_or_else(PoisonError::into_inner);
            if engine.end.is_some() {
                return;
            }
            let has_moved = self.advance(&mut engine);
            drop(engine);
            if has_moved {
                armed = None;
                self.give_way();
            } else if let Some(armed) = armed.take() {
                self.page.sleep(armed, Duration::MAX);
            } else {
                armed = Some(self.page.arm());
            }
        }
    }
}

/// A call has to be taken out of the engine even after a panic, since its memory is about to go.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
