//! The agent's loop, from the launch until the coordinator hangs up.

use std::fs::File;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use mesh_core::job::Exit;
use nix::libc::{SIGCONT, SIGKILL, SIGSTOP, SIGWINCH};
use nix::unistd::Pid;

use super::LocalJob;
use super::input::Input;
use super::journal::{Journal, Reporter};
use super::pmi1::{self, Pmi1};
use super::pmix::Pmix;
use super::ranks::{Living, Ranks};
use super::spooling::Spooling;
use crate::exec::{Environment, Event, Executor, LINGER, Scratch, Stream, process_tree};
use crate::jobs::protocol::{OUTPUT_WINDOW, Order, Report, output_cost};
use crate::supervise::channel::readable;

/// Ranks that start in one turn.
const STARTS: usize = 16;
/// How often to look whether a failed rank's processes are gone, since not all are our children.
const GROUP_CHECK: Duration = Duration::from_millis(20);
/// The key of the one set-up that a job has.
const SETUP: u32 = 0;

/// The agent's other process has them too.
pub(super) struct Holdings {
    pub scratch: Scratch,
    pub grant_socket: UnixStream,
    /// The lock on the tree that the ranks run in.
    pub tree: Option<File>,
}

pub(super) struct Agent<'a> {
    job: &'a LocalJob<'a>,
    /// Before `holdings`, so that it is dropped first.
    executor: Executor<'a>,
    /// Until the last process is gone.
    holdings: Option<Holdings>,
    ranks: Ranks<'a>,
    input: Input,
    unwritten: usize,
    journal: Option<Journal>,
    spooling: Option<Spooling>,
    pmi1: Pmi1<'a>,
    pmix: Pmix<'a>,
    is_stopping: bool,
    kill_at: Option<Instant>,
    sweep_at: Option<Instant>,
    is_done: bool,
}

/// It borrows only the fields that it needs.
macro_rules! reporter {
    ($agent:ident) => {
        Reporter { channel: $agent.executor.channel, journal: &mut $agent.journal }
    };
}

impl<'a> Agent<'a> {
    pub(super) fn new(
        job: &'a LocalJob<'a>,
        executor: Executor<'a>,
        holdings: Holdings,
    ) -> Result<Self> {
        Ok(Self {
            job,
            journal: executor.channel.is_worth_adopting.then(|| Journal::new(job)),
            spooling: job.launch.spools.then(|| Spooling::new(job)),
            executor,
            holdings: Some(holdings),
            ranks: Ranks::new(job)?,
            input: Input::default(),
            unwritten: 0,
            pmi1: Pmi1::new(job)?,
            pmix: Pmix::new(job)?,
            is_stopping: false,
            kill_at: None,
            sweep_at: None,
            is_done: false,
        })
    }

    /// It stays after the ranks, because ranks elsewhere may still fetch their data.
    pub(super) fn run(mut self) -> Result<()> {
        // Or it would wait behind each new rank before it starts the next.
        crate::process::ask_for_short_slices();
        self.executor.pipes.resize(self.job.launch.terminal_size);
        self.set_up()?;
        loop {
            while let Some(event) = self.executor.next()? {
                match event {
                    Event::Order(order, bytes) => self.obey(order, bytes)?,
                    Event::SetUp(_, environment) => self.prepare(environment?)?,
                    Event::Exited(pid, exit) => self.bury(pid, exit)?,
                    Event::TaskEnded(..) => unreachable!("a job starts no task"),
                    Event::Adopted => {
                        self.journal.iter().for_each(|it| it.retell(self.executor.channel))
                    }
                }
            }
            self.start_ranks()?;
            self.pmi1.serve(&mut reporter!(self))?;
            self.pmix.serve(&mut reporter!(self))?;
            if let Some(wants_more) = self.input.pump() {
                self.executor.channel.send(&Report::InputTaken { wants_more });
            }
            self.forward_output()?;
            self.wind_up()?;
            self.wait()?;
        }
    }

    fn set_up(&mut self) -> Result<()> {
        let job = self.job;
        let first = job.namespace.on(job.node).next().context("the job has no rank here")?;
        let environment = Environment::inherit(job.all_attributes.clone().of(first));
        let Some(line) = job.launch.setup.as_ref().or(job.stock.setup.as_ref()) else {
            return self.prepare(environment);
        };
        self.executor.set_up(SETUP, line, &environment, &job.directory(first)?)
    }

    fn prepare(&mut self, mut environment: Environment) -> Result<()> {
        self.job.describe_job(&mut environment);
        self.pmix.describe(&mut environment)?;
        self.ranks.prepare(environment)
    }

    fn start_ranks(&mut self) -> Result<()> {
        self.ranks.release_restarts();
        if self.ranks.has_pending() {
            for _ in 0..STARTS {
                self.ranks.start_next(&mut self.executor, &mut self.input, &mut self.pmi1)?;
            }
            reporter!(self).send(Report::Started { pids: std::mem::take(&mut self.ranks.pids) });
        }
        Ok(())
    }

    fn obey(&mut self, order: Order, bytes: Vec<u8>) -> Result<()> {
        self.journal.iter_mut().for_each(|journal| journal.follow(&order));
        match order {
            Order::Input => self.input.offer(bytes),
            // Some may be for the output of the agent that this one replaces.
            Order::Written { cost } => self.unwritten = self.unwritten.saturating_sub(cost),
            Order::Restart(restart) => self.ranks.take_answer(Some(restart)),
            Order::NoRestart => self.ranks.take_answer(None),
            Order::Signal(signal) => self.ranks.signal(signal),
            Order::Freeze => {
                self.ranks.signal(SIGSTOP);
                self.stop();
                self.executor.channel.send(&Report::Frozen);
            }
            Order::Stop { signal, within } => {
                self.stop();
                self.ranks.signal(signal);
                self.ranks.signal(SIGCONT);
                self.kill_at = Some(Instant::now() + within);
            }
            Order::Suspend(is_suspended) => {
                self.ranks.signal(if is_suspended { SIGSTOP } else { SIGCONT });
                self.executor.channel.excuse(is_suspended);
            }
            Order::Resize(rows, columns) => {
                self.executor.pipes.resize((rows, columns));
                self.ranks.signal(SIGWINCH);
            }
            Order::Answer { token: pmi1::TOKEN, .. } => self.pmi1.release(&bytes),
            Order::Answer { token, status } => self.pmix.answer(token, status, bytes),
            Order::Fetch { asker, rank } => self.pmix.fetch(asker, rank),
            Order::Offer
            | Order::Claim(_)
            | Order::Reserve { .. }
            | Order::Launch(_)
            | Order::Linger
            | Order::MarkLine => {
                bail!("it was told to launch twice")
            }
        }
        Ok(())
    }

    fn stop(&mut self) {
        self.is_stopping = true;
        self.executor.cancel_setup(SETUP);
        self.ranks.doom();
    }

    fn bury(&mut self, pid: Pid, exit: Exit) -> Result<()> {
        let Some(Living { process, is_doomed }) = self.ranks.living.remove(&pid) else {
            return Ok(());
        };
        // What it said last decides what its end means.
        self.pmi1.serve_rank(process.local_rank as usize, &mut reporter!(self))?;
        self.pmix.serve(&mut reporter!(self))?;
        self.input.close(process.name.rank);
        let rank = process.name.rank.0;
        let lacked_memory =
            if is_doomed { None } else { self.executor.oom_kills.account_for(exit) };
        if exit != Exit::Code(0) && !is_doomed {
            self.spooling.iter_mut().for_each(|it| _ = it.failed.insert(rank));
        }
        reporter!(self).send(Report::Ended {
            rank,
            exit,
            by_coordinator: is_doomed,
            lacked_memory,
        });
        if self.job.launch.restart_ranks > 0 && exit != Exit::Code(0) && !self.is_stopping {
            self.ranks.note_failure(process, pid);
        }
        Ok(())
    }

    fn has_credit(&self) -> bool {
        self.unwritten < OUTPUT_WINDOW
    }

    fn forward_output(&mut self) -> Result<()> {
        if !self.has_credit() {
            return Ok(());
        }
        let mut emit = |rank: u64, stream: Stream, bytes: &[u8]| {
            let rank = rank.try_into().expect("it was a rank");
            if let Some(spooling) = &mut self.spooling {
                return spooling.add(rank, stream, bytes, &mut reporter!(self));
            }
            self.unwritten += output_cost(bytes.len());
            self.executor.channel.send_with(&Report::Output { rank, stream }, bytes);
        };
        if !self.executor.pipes.read(&mut emit)? && self.holdings.is_none() {
            self.executor.pipes.finish(|_| true, emit);
        }
        Ok(())
    }

    fn wind_up(&mut self) -> Result<()> {
        let now = Instant::now();
        if self.kill_at.take_if(|at| now >= *at).is_some() {
            self.ranks.signal(SIGKILL);
        }
        if self.executor.is_setting_up()
            || self.ranks.has_pending()
            || self.ranks.has_failed()
            || !self.ranks.living.is_empty()
        {
            return Ok(());
        }
        // Nobody can finish writing while the coordinator's reader stalls.
        if !self.has_credit() || self.is_stopping {
            self.sweep_at = None;
        }
        let has_lingered = now >= *self.sweep_at.get_or_insert(now + LINGER);
        // A script dies of the signal at once, while the program behind it saves its work.
        let is_saving = self.kill_at.is_some()
            && self.ranks.groups.iter().any(|&it| process_tree::has_group(it));
        let may_sweep =
            !is_saving && (self.is_stopping || has_lingered || self.executor.pipes.is_empty());
        if let Some(Holdings { scratch, grant_socket, tree }) = self.holdings.take_if(|_| may_sweep)
        {
            self.executor.sweep(&[]);
            drop(scratch);
            tree.iter().try_for_each(File::unlock)?;
            grant_socket.shutdown(Shutdown::Both)?;
        }
        if self.holdings.is_none() && self.executor.pipes.is_empty() && !self.is_done {
            self.is_done = true;
            self.spooling.iter().for_each(|it| it.conclude(&mut reporter!(self)));
            reporter!(self).send(Report::Done);
        }
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        let mut files = vec![readable(&self.pmi1)];
        files.extend(self.pmix.interests().chain(self.input.interests()));
        let has_credit = self.has_credit();
        let is_ending = self.holdings.is_none() && !self.is_done;
        let is_busy = self.ranks.has_pending() || has_credit && is_ending;
        let sweep_at = self.sweep_at.filter(|_| has_credit && self.holdings.is_some());
        let look_at = self.ranks.has_failed().then(|| Instant::now() + GROUP_CHECK);
        let times = [self.kill_at, sweep_at, look_at, is_busy.then(Instant::now)];
        self.executor.wait(files, times.into_iter().flatten().min(), has_credit)
    }
}
