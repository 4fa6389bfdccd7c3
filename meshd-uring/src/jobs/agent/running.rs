//! The agent's loop, from the launch until the coordinator hangs up.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use mesh_core::job::{Attribute, Exit};
use nix::libc::{SIGCONT, SIGKILL, SIGSTOP};
use nix::unistd::Pid;

use super::LocalJob;
use super::input::Input;
use super::pmi1::{self, Pmi1};
use super::pmix::Pmix;
use super::ranks::{Living, Ranks};
use crate::exec::process_tree::{self, ProcessTree};
use crate::exec::{Environment, LINGER, Pieces, Pipes, Scratch, Setup, Spawner, Stream};
use crate::jobs::protocol::{OUTPUT_WINDOW, Order, Report, output_cost};
use crate::supervise::channel::{self, Channel, readable};

/// Ranks that start in one turn.
const STARTS: usize = 16;
pub(super) struct Agent<'a> {
    job: &'a LocalJob<'a>,
    channel: &'a mut Channel,
    /// Before `holdings`, so that it is dropped first.
    tree: ProcessTree,
    /// Until the last process is gone.
    holdings: Option<(Scratch, UnixStream)>,
    spawner: Spawner,
    setup: Option<Setup>,
    ranks: Ranks<'a>,
    input: Input,
    pipes: Pipes,
    unwritten: usize,
    pmi1: Pmi1<'a>,
    pmix: Pmix<'a>,
    is_stopping: bool,
    kill_at: Option<Instant>,
    sweep_at: Option<Instant>,
    is_done: bool,
}

impl<'a> Agent<'a> {
    pub(super) fn new(
        job: &'a LocalJob<'a>,
        channel: &'a mut Channel,
        tree: ProcessTree,
        holdings: (Scratch, UnixStream),
    ) -> Result<Self> {
        let is_tagged = job.attributes.clone().any(|it| it.attribute == Attribute::WholeLines);
        Ok(Self {
            job,
            channel,
            tree,
            holdings: Some(holdings),
            spawner: Spawner::new()?,
            setup: None,
            ranks: Ranks::new(job),
            input: Input::default(),
            pipes: Pipes::new(if is_tagged { Pieces::WholeLines } else { Pieces::Prompt })?,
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
        self.set_up()?;
        loop {
            while let Some((order, bytes)) = self.channel.next()? {
                self.obey(order, bytes)?;
            }
            self.tree.end_at(self.channel.last_moment())?;
            self.start_ranks()?;
            self.tree.take_signals()?;
            while let Some((pid, exit)) = self.tree.reap() {
                self.bury(pid, exit)?;
            }
            self.pmi1.serve(self.channel)?;
            self.pmix.serve(self.channel)?;
            if let Some(wants_more) = self.input.pump() {
                self.channel.send(&Report::InputTaken { wants_more });
            }
            self.forward_output()?;
            self.wind_up()?;
            self.channel.flush();
            self.wait()?;
            self.channel.receive();
        }
    }

    fn set_up(&mut self) -> Result<()> {
        let job = self.job;
        let first = job.namespace.on(job.node).next().context("the job has no rank here")?;
        let environment = Environment::inherit(job.attributes.clone().of(first));
        let Some(line) = job.launch.setup.as_ref().or(job.stock.setup.as_ref()) else {
            return self.prepare(environment);
        };
        let directory = job.directory(first)?;
        self.setup = Some(Setup::start(&mut self.spawner, line, &environment, &directory)?);
        Ok(())
    }

    fn prepare(&mut self, mut environment: Environment) -> Result<()> {
        self.job.describe_job(&mut environment);
        self.pmix.describe(&mut environment)?;
        self.ranks.prepare(environment)
    }

    fn start_ranks(&mut self) -> Result<()> {
        if self.ranks.has_pending() {
            for _ in 0..STARTS {
                let plumbing = (&mut self.input, &mut self.pipes, &mut self.pmi1);
                self.ranks.start_next(&mut self.spawner, plumbing)?;
            }
            self.channel.send(&Report::Started { pids: std::mem::take(&mut self.ranks.pids) });
        }
        Ok(())
    }

    fn obey(&mut self, order: Order, bytes: Vec<u8>) -> Result<()> {
        match order {
            Order::Input => self.input.offer(bytes),
            Order::Written { cost } => self.unwritten -= cost,
            Order::Signal(signal) => self.ranks.signal(signal),
            Order::Freeze => {
                self.ranks.signal(SIGSTOP);
                self.stop();
                self.channel.send(&Report::Frozen);
            }
            Order::Stop { signal, within } => {
                self.stop();
                self.ranks.signal(signal);
                self.ranks.signal(SIGCONT);
                self.kill_at = Some(Instant::now() + within);
            }
            Order::Suspend(is_suspended) => {
                self.ranks.signal(if is_suspended { SIGSTOP } else { SIGCONT });
                self.channel.excuse(is_suspended);
            }
            Order::Answer { token: pmi1::TOKEN, .. } => self.pmi1.release(&bytes),
            Order::Answer { token, status } => self.pmix.answer(token, status, bytes),
            Order::Fetch { asker, rank } => self.pmix.fetch(asker, rank),
            Order::Offer | Order::Claim(_) | Order::Reserve { .. } | Order::Launch(_) => {
                bail!("it was told to launch twice")
            }
        }
        Ok(())
    }

    fn stop(&mut self) {
        (self.is_stopping, self.setup) = (true, None);
        self.ranks.doom();
    }

    fn bury(&mut self, pid: Pid, exit: Exit) -> Result<()> {
        if let Some(setup) = self.setup.take_if(|setup| setup.pid == pid) {
            return self.prepare(setup.finish(exit)?);
        }
        let Some(Living { process, is_doomed }) = self.ranks.living.remove(&pid) else {
            return Ok(());
        };
        // What it said last decides what its end means.
        self.pmi1.serve_rank(process.local_rank as usize, self.channel)?;
        self.pmix.serve(self.channel)?;
        self.input.close(process.name.rank);
        let rank = process.name.rank.0;
        self.channel.send(&Report::Ended { rank, exit, by_coordinator: is_doomed });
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
            self.unwritten += output_cost(bytes);
            let rank = rank.try_into().expect("it was a rank");
            self.channel.send_with(&Report::Output { rank, stream }, bytes);
        };
        if !self.pipes.read(&mut emit)? && self.holdings.is_none() {
            self.pipes.finish(|_| true, emit);
        }
        Ok(())
    }

    fn wind_up(&mut self) -> Result<()> {
        let now = Instant::now();
        if self.kill_at.take_if(|at| now >= *at).is_some() {
            self.ranks.signal(SIGKILL);
        }
        if self.setup.is_some() || self.ranks.has_pending() || !self.ranks.living.is_empty() {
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
        let may_sweep = !is_saving && (self.is_stopping || has_lingered || self.pipes.is_empty());
        if let Some((scratch, lease)) = self.holdings.take_if(|_| may_sweep) {
            process_tree::sweep(|_| false);
            drop(scratch);
            lease.shutdown(Shutdown::Both)?;
        }
        if self.holdings.is_none() && self.pipes.is_empty() && !self.is_done {
            self.is_done = true;
            self.channel.send(&Report::Done);
        }
        Ok(())
    }

    fn wait(&self) -> Result<()> {
        let mut files =
            vec![self.channel.interest(), readable(&self.tree.signals), readable(&self.pmi1)];
        files.extend(self.pmix.interests().chain(self.input.interests()));
        let mut times = vec![self.channel.due_at(), self.kill_at];
        let mut is_busy = self.ranks.has_pending();
        if self.has_credit() {
            files.push(readable(&self.pipes));
            times.extend([self.pipes.due_at(), self.sweep_at.filter(|_| self.holdings.is_some())]);
            is_busy |= self.holdings.is_none() && !self.is_done;
        }
        times.push(is_busy.then(Instant::now));
        Ok(channel::wait(&mut files, times.into_iter().flatten().min())?)
    }
}
