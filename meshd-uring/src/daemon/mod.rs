//! The daemon: a node and its local clients, all on one thread and one ring.

mod allocator;
mod attached;
mod backlog;
mod clients;
mod control_socket;
pub(crate) mod events;
mod helpers;
mod last_words;
mod names;
mod ports;
pub(crate) mod protocol;
mod ranks;
mod relay;
mod replies;
mod requests;
mod status;
mod subscribers;
mod systemd;

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use mesh_core::Instant;
use meshd_client::control::{Gpu, Placement, frame};
use meshd_node::links::Tag;
use meshd_node::node::Engine;
use meshd_node::ring::{Done, Socket};
use meshd_node::{Config, Roster};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use crate::process::{self, Stop};
use allocator::Allocator;
use attached::Attached;
use clients::{Client, Purpose};
use control_socket::ControlSocket;
use events::Failures;
use helpers::Helpers;
use last_words::LastWords;
use names::Retired;
use ranks::Ranks;

/// Guests in the ring. Clients have the numbers below these.
const SIGNALS: usize = usize::MAX;
const CONTROL: usize = usize::MAX - 1;

const UPKEEP_PERIOD: Duration = Duration::from_secs(1);

/// What a daemon has to give, beyond being a member.
pub(crate) struct Resources {
    pub placement: Placement,
    pub slots: u32,
    pub gpus: Vec<Gpu>,
    pub state_dir: PathBuf,
    /// Whether a queue or a record is stored there, whose server then starts at once.
    pub has_queue: bool,
    /// Where helpers may run, which is not only where the loop is pinned.
    pub cores: Vec<u32>,
    pub metrics: Option<std::net::TcpListener>,
}

pub(crate) struct Daemon {
    /// Before the engine, so that the socket's file goes while the directory is still ours.
    control: ControlSocket,
    engine: Engine,
    roster: Roster,
    allocator: Allocator,
    state_dir: PathBuf,
    signals: (SignalFd, Socket),
    clients: Vec<Option<Client>>,
    ranks: Ranks,
    retired: Retired,
    last_words: LastWords,
    failures: Failures,
    helpers: Helpers,
    upkeep_at: Instant,
    stopping: bool,
}

impl Daemon {
    /// Any other thread must have the signals blocked.
    pub(crate) fn start(
        config: &Config,
        member: mesh_core::Config,
        dir: &Path,
        resources: Resources,
    ) -> Result<Self> {
        let mut caught = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGCHLD]);
        if !process::ignores(Signal::SIGHUP) {
            caught.add(Signal::SIGHUP);
        }
        caught.thread_block()?;
        let signals =
            SignalFd::with_flags(&caught, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;

        let mut config = config.clone();
        config.dir = Some(dir.into());
        let mut engine = Engine::start(&config, member)?;
        let ring = &mut engine.links.ring;
        if let Some(refusal) = ring.refusal() {
            tracing::warn!("running on epoll: {refusal}");
        }
        let watched = ring.add(signals.as_fd().try_clone_to_owned()?, Tag::Guest(SIGNALS))?;
        ring.watch(&watched);
        let this = Self {
            control: ControlSocket::bind(&mut engine).with_context(|| {
                format!("cannot make a socket in {dir:?}; choose another --dir")
            })?,
            engine,
            roster: config.roster,
            allocator: Allocator::new(
                resources.slots,
                resources.gpus,
                &resources.cores,
                resources.placement,
            ),
            state_dir: resources.state_dir,
            signals: (signals, watched),
            clients: Vec::new(),
            ranks: Ranks::default(),
            retired: Retired::default(),
            last_words: LastWords::default(),
            failures: Failures::default(),
            helpers: Helpers::new(std::path::absolute(dir)?, resources.cores)?,
            upkeep_at: Instant::default(),
            stopping: false,
        };
        if resources.has_queue {
            this.helpers.keep(process::QUEUE_SERVER, None);
        }
        if let Some(listener) = resources.metrics {
            this.helpers.keep(process::METRICS, Some(listener.into()));
        }
        Ok(this)
    }

    /// Serves until a signal or `mesh down`, and says goodbye.
    pub(crate) fn run(mut self) {
        let mut completions = Vec::with_capacity(64);
        let manager = systemd::Manager::from_environment();
        manager.tell("READY=1");
        while !self.stopping && !self.engine.halted {
            self.accept_streams();
            self.take_last_words();
            self.serve_clients();
            self.ranks.serve(&mut self.engine, &mut self.failures);
            let wake_at = self.engine.pace.wake_for(self.due_at());
            let sleepy = self.engine.pace.may_sleep(self.engine.now) && wake_at > self.engine.now;
            let until = if sleepy && !self.set_asleep(true) { wake_at } else { self.engine.now };
            self.engine.turn(until, |guest, done| completions.push((guest, done)));
            if sleepy {
                self.set_asleep(false);
            }
            // New clients come last, or one could get the completion of the last with its number.
            completions
                .sort_unstable_by_key(|&(guest, done)| (guest, matches!(done, Done::Ended(_))));
            for (guest, done) in completions.drain(..) {
                match guest {
                    SIGNALS => self.take_signals(),
                    CONTROL => self.accept_clients(),
                    client => self.handle_client(client, done),
                }
            }
            if self.engine.now >= self.upkeep_at {
                self.upkeep_at = self.engine.now + UPKEEP_PERIOD;
                self.control.keep_up(&mut self.engine);
                (0..self.clients.len()).for_each(|number| self.update_subscriber(number, true));
                for problem in self.helpers.problems() {
                    self.engine.links.problems.report(self.engine.now, None, problem);
                }
                manager.tell("WATCHDOG=1");
            }
        }
        // The engine outlasts the helpers, since `mesh down` takes its sockets' end for the end of all. The
        // clients stay in `self` and outlast the engine, which may still read a part in a mailbox.
        let Self { control, mut engine, helpers, .. } = self;
        drop(control);
        let unconfirmed = engine.say_goodbye();
        for Client { socket, purpose } in self.clients.iter().flatten() {
            // The first release's `mesh down` takes any byte for our end, so none is sent without need.
            if matches!(purpose, Purpose::AwaitingExit) && !unconfirmed.is_empty() {
                let _ = frame::send(engine.links.ring.fd(socket), &unconfirmed.bits(), None);
            }
        }
        helpers.stop(if engine.halted || engine.halt_fleet { Stop::Fleet } else { Stop::Daemon });
    }

    fn attached(&self) -> impl Iterator<Item = &Attached> {
        self.clients.iter().flatten().filter_map(|client| match &client.purpose {
            Purpose::Attached(attached) => Some(&**attached),
            _ => None,
        })
    }

    /// The next start or deadline of any participant.
    fn due_at(&self) -> Instant {
        let attached = self.attached().map(|it| it.due_at(&self.engine.links.core));
        attached.fold(self.ranks.due_at(self.engine.now), Ord::min)
    }

    /// Tells the mailboxes and the ranks whether requests need the doorbell. Says whether one has come meanwhile.
    fn set_asleep(&self, asleep: bool) -> bool {
        let has_request =
            self.attached().filter(|attached| attached.set_asleep(asleep)).count() > 0;
        self.ranks.set_asleep(&self.engine, asleep) || has_request
    }

    fn take_signals(&mut self) {
        let (signals, watched) = &self.signals;
        while let Ok(Some(signal)) = signals.read_signal() {
            if signal.ssi_signo != Signal::SIGCHLD as u32 {
                tracing::info!("stopping on a signal");
                self.stopping = true;
            }
        }
        self.helpers.reap();
        self.engine.links.ring.watch(watched);
    }
}

#[cfg(test)]
mod tests;
