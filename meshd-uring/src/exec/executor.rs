//! What the agents of jobs and of the queue both stand on: it takes their coordinator's orders, starts
//! users' processes, tells of their ends, and kills them all when the coordinator falls silent.

use std::collections::{HashMap, VecDeque};
use std::io::PipeWriter;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use mesh_core::job::Exit;
use nix::libc::SIGKILL;
use nix::unistd::Pid;
use rustix::event::PollFd;
use serde::de::DeserializeOwned;

use super::oom::OomKills;
use super::parents::{Parents, TaskEnd};
use super::process_tree::{self, ProcessTree, Session};
use super::setup::Setup;
use super::spawn::Spawner;
use super::{Environment, Invocation, Pieces, Pipes, Start};
use crate::process::Stop;
use crate::supervise::agent::Signals;
use crate::supervise::channel::{self, Channel, readable};

pub(crate) enum Event<Order> {
    /// With its bytes.
    Order(Order, Vec<u8>),
    /// The environment that the set-up with this key has left.
    SetUp(u32, Result<Environment>),
    /// Of a process that was [spawned](Executor::spawn), or of an orphan.
    Exited(Pid, Exit),
    TaskEnded(Pid, TaskEnd),
    /// Another coordinator has the channel now.
    Adopted,
}

/// Dropping it ends every process that it started, and all of theirs.
pub(crate) struct Executor<'a> {
    tree: ProcessTree,
    signals: &'a Signals,
    pub channel: &'a mut Channel,
    pub pipes: Pipes,
    pub oom_kills: OomKills,
    spawner: Spawner,
    parents: Parents,
    setups: HashMap<Pid, (u32, Setup)>,
    reports: VecDeque<(Pid, TaskEnd)>,
    may_have_exits: bool,
}

impl<'a> Executor<'a> {
    /// Forks. The outer process gets `None` or why it was stopped, once the inner and all its
    /// descendants have ended.
    pub(crate) fn new(
        channel: &'a mut Channel,
        signals: &'a Signals,
        pieces: Pieces,
        session: Session,
    ) -> Result<Option<Self>> {
        let forked = ProcessTree::new(signals, session).inspect_err(|error| {
            if error.is::<Stop>() {
                channel.disown();
            }
        });
        let Some(tree) = forked? else { return Ok(None) };
        Ok(Some(Self {
            tree,
            signals,
            channel,
            spawner: Spawner::new()?,
            pipes: Pipes::new(pieces)?,
            oom_kills: OomKills::default(),
            parents: Parents::new()?,
            setups: HashMap::new(),
            reports: VecDeque::new(),
            may_have_exits: false,
        }))
    }

    /// Call it until it gives `None`. It fails once the coordinator is gone or we are told to end.
    pub(crate) fn next<Order: DeserializeOwned>(&mut self) -> Result<Option<Event<Order>>> {
        // These first, since an order could give an idle parent's pid to another task.
        if let Some((pid, end)) = self.reports.pop_front() {
            return Ok(Some(Event::TaskEnded(pid, end)));
        }
        if self.channel.take_adoption() {
            return Ok(Some(Event::Adopted));
        } else if let Some((order, bytes)) = self.channel.next()? {
            return Ok(Some(Event::Order(order, bytes)));
        }
        self.tree.end_at(self.channel.last_moment())?;
        while self.may_have_exits
            && let Some((pid, exit)) = self.tree.reap()
        {
            if let Some((key, setup)) = self.setups.remove(&pid) {
                return Ok(Some(Event::SetUp(key, setup.finish(exit))));
            } else if !self.parents.contains(pid) {
                return Ok(Some(Event::Exited(pid, exit)));
            }
            self.reports.extend(self.parents.bury(pid, exit).into_iter().map(|end| (pid, end)));
            if let Some((pid, end)) = self.reports.pop_front() {
                return Ok(Some(Event::TaskEnded(pid, end)));
            }
        }
        self.may_have_exits = false;
        Ok(None)
    }

    /// Sends what is due, and waits for an event, for one of `others`, or `until`.
    pub(crate) fn wait(
        &mut self,
        others: Vec<PollFd<'_>>,
        until: Option<Instant>,
        takes_output: bool,
    ) -> Result<()> {
        self.channel.flush();
        self.oom_kills.keep_up(Instant::now());
        let mut files =
            vec![self.channel.interest(), readable(self.signals), readable(&self.parents)];
        files.extend(self.channel.door());
        let has_door = files.len() > 3;
        files.extend(others);
        files.extend(takes_output.then(|| readable(&self.pipes)));
        let output_due_at = self.pipes.due_at().filter(|_| takes_output);
        let times = [until, self.channel.due_at(), output_due_at];
        channel::wait(&mut files, times.into_iter().flatten().min())?;

        let [has_orders, has_signals, has_reports] =
            [0, 1, 2].map(|at| !files[at].revents().is_empty());
        let has_visitor = has_door && !files[3].revents().is_empty();
        if has_orders {
            self.channel.receive();
        }
        if has_signals {
            self.signals.take()?;
            self.parents.continue_stopped();
            self.may_have_exits = true;
        }
        if has_visitor {
            self.channel.admit();
        }
        if has_reports {
            self.reports.extend(self.parents.take_reports()?);
        }
        Ok(())
    }

    /// Runs a host's `setup=` line.
    pub(crate) fn set_up(
        &mut self,
        key: u32,
        line: &str,
        environment: &Environment,
        directory: &Path,
    ) -> Result<()> {
        let setup = Setup::start(&mut self.spawner, line, environment, directory)?;
        self.setups.insert(setup.pid, (key, setup));
        Ok(())
    }

    pub(crate) fn is_setting_up(&self) -> bool {
        !self.setups.is_empty()
    }

    pub(crate) fn cancel_setup(&mut self, key: u32) {
        for (pid, _) in self.setups.extract_if(|_, (other, _)| *other == key) {
            process_tree::send(pid, SIGKILL);
        }
    }

    /// As our own child. That is for ranks, which share one fate.
    pub(crate) fn spawn(&mut self, start: Start<'_>) -> Result<Pid> {
        self.spawner.spawn(start)
    }

    /// Under a parent of its own, with no input. The pid stands for the task until its end.
    pub(crate) fn start_task(
        &mut self,
        invocation: &Invocation,
        pipes: [PipeWriter; 2],
    ) -> Result<Pid> {
        self.parents.start_task(&mut self.spawner, invocation, pipes.each_ref().map(AsFd::as_fd))
    }

    /// Behind a running task, whose pid then stands for it. Says whether it could be queued.
    pub(crate) fn queue_task(
        &mut self,
        task: Pid,
        invocation: &Invocation,
        pipes: [PipeWriter; 2],
    ) -> bool {
        self.parents.queue_task(task, invocation, pipes.each_ref().map(AsFd::as_fd))
    }

    /// The one behind `task` is declined, unless it has started meanwhile.
    pub(crate) fn withdraw_next(&self, task: Pid) {
        self.parents.withdraw_next(task);
    }

    pub(crate) fn kill_task(&mut self, task: Pid) {
        self.parents.kill(task);
    }

    /// Kills what those `ended` tasks have left running, all that was spawned, and every orphan.
    pub(crate) fn sweep(&mut self, ended: &[Pid]) {
        for &task in ended {
            self.parents.discard(task);
        }
        process_tree::sweep(|pid| self.parents.contains(pid) || self.setups.contains_key(&pid));
    }
}
