//! A queue's agent on one member. It starts the tasks that its coordinator sends, and kills them all
//! once it is cut off.

mod grants;
mod template;

use std::collections::HashMap;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mesh_core::job::Exit;
use meshd_client::control::protocol::GetStock;
use meshd_client::control::{Daemon, Grant, Holder, Stock};
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::protocol::{Brief, End, Order, Report, Run};
use crate::exec::{self, AttributeList, Environment, Event, Executor};
use crate::exec::{Invocation, LINGER, Pieces, Scratch, TaskEnd};
use crate::supervise::channel::{self, Channel};
use grants::{Grants, Holding};
use template::Template;

const OFFER_PERIOD: Duration = Duration::from_millis(250);
/// Output that may wait for the socket.
const UNSENT: usize = 1 << 20;
/// How long a task that was sent ahead waits for a slot, before it goes back.
const LONGEST_WAIT: Duration = Duration::from_millis(20);
/// As a shell has it.
const CANNOT_START: u8 = 127;

struct Task {
    slot: usize,
    batch: u32,
    holding: Holding,
    deadline: Option<Instant>,
    is_overdue: bool,
    waited: Duration,
    next: Option<Next>,
}

impl Task {
    fn new(slot: usize, batch: u32, holding: Holding) -> Self {
        Self {
            slot,
            batch,
            holding,
            deadline: None,
            is_overdue: false,
            waited: Duration::ZERO,
            next: None,
        }
    }
}

/// A task that was sent ahead, and waits behind a running one for its grant and its parent.
struct Next {
    slot: usize,
    since: Instant,
    withdraw_at: Instant,
}

/// A task that has exited, while what it left running may still write.
struct Lingering {
    slot: usize,
    /// Unless the next task has it.
    holding: Option<Holding>,
    waited: Duration,
    end: End,
    /// Its pid, while anything that it has left may be running.
    to_sweep: Option<Pid>,
    was_killed: bool,
    until: Instant,
}

struct Agent<'a> {
    daemon: &'a Daemon,
    /// Before `grants`, so that the tasks are gone before their slots are free.
    executor: Executor<'a>,
    grants: Grants<'a>,
    temporary: &'a Path,
    /// The last offer.
    stock: Stock,
    is_drained: bool,
    offer_at: Instant,
    /// By batch: those that wait for the host's set-up, and those that are ready.
    unprepared: HashMap<u32, Template>,
    templates: HashMap<u32, Template>,
    running: HashMap<Pid, Task>,
    lingering: Vec<Lingering>,
    /// What a set-up has left running goes with the next task to end.
    has_set_up: bool,
}

pub(crate) fn serve(daemon: &Daemon, stream: UnixStream, grace: Duration) {
    let mut channel = Channel::new(stream, channel::End::Agent, grace);
    if let Err(error) = run_tasks(daemon, &mut channel) {
        channel.conclude(&Report::Failed(format!("{error:#}")));
    }
}

fn run_tasks(daemon: &Daemon, channel: &mut Channel) -> Result<()> {
    let scratch = Scratch::new("tasks")?;
    let Some(executor) = Executor::new(channel, Pieces::Prompt)? else { return Ok(()) };
    let mut agent = Agent {
        daemon,
        executor,
        grants: Grants::new(daemon),
        temporary: scratch.disk.path(),
        stock: Stock::default(),
        is_drained: false,
        offer_at: Instant::now() + OFFER_PERIOD,
        unprepared: HashMap::new(),
        templates: HashMap::new(),
        running: HashMap::new(),
        lingering: Vec::new(),
        has_set_up: false,
    };
    agent.offer(daemon.stock()?);
    agent.run()
}

impl Agent<'_> {
    fn run(mut self) -> Result<()> {
        loop {
            while let Some(event) = self.executor.next()? {
                match event {
                    Event::Order(order, bytes) => self.obey(order, bytes),
                    Event::SetUp(batch, environment) => self.finish_setup(batch, environment),
                    Event::TaskEnded(pid, end) => self.bury(pid, end),
                    Event::Exited(..) => {}
                }
            }
            // Even while their output has to wait.
            let killed = self.lingering.iter_mut().filter(|it| it.was_killed);
            let to_sweep: Vec<_> = killed.filter_map(|it| it.to_sweep.take()).collect();
            if !to_sweep.is_empty() {
                self.executor.sweep(&to_sweep);
            }
            let now = Instant::now();
            if self.takes_output() {
                self.executor.pipes.read(emit(self.executor.channel))?;
                self.report_ends(now);
            }
            self.keep_time(now);
            // Before the coordinator hears of an end, and gives the slot to another.
            self.grants.flush();
            self.executor.channel.flush();

            let takes_output = self.takes_output();
            let deadlines = self.running.values().filter_map(|task| task.deadline);
            let ends = self.lingering.iter().map(|it| it.until).filter(|_| takes_output);
            let wait_ends =
                self.running.values().filter_map(|it| Some(it.next.as_ref()?.withdraw_at));
            let times = deadlines.chain(ends).chain(wait_ends).chain(self.grants.due_at());
            let until = times.fold(self.offer_at, Ord::min);
            self.executor.wait(Vec::new(), Some(until), takes_output)?;
        }
    }

    fn takes_output(&self) -> bool {
        self.executor.channel.unsent() < UNSENT
    }

    /// Unless nothing has changed.
    fn offer(&mut self, stock: Stock) {
        let is_drained = exec::drain_mark(&stock).exists();
        if (&stock, is_drained) != (&self.stock, self.is_drained) {
            self.executor.channel.send(&Report::Offer {
                stock: stock.clone().into(),
                is_drained,
                takes_runs_ahead: true,
            });
            (self.stock, self.is_drained) = (stock, is_drained);
        }
    }

    fn obey(&mut self, order: Order, bytes: Vec<u8>) {
        match order {
            Order::Brief { batch, brief } => {
                if let Err(error) = self.set_up(batch, brief, AttributeList(bytes)) {
                    self.report_briefed(batch, Err(error));
                }
            }
            Order::Run(run) => {
                if let Err(end) = self.start(&run, &bytes) {
                    self.report_unstarted(run.slot, end);
                }
            }
            Order::Forget { batch } => {
                self.executor.cancel_setup(batch);
                self.unprepared.remove(&batch);
                self.templates.remove(&batch);
                for (&pid, _) in self.running.iter().filter(|(_, task)| task.batch == batch) {
                    self.executor.kill_task(pid);
                }
            }
        }
    }

    fn set_up(&mut self, batch: u32, brief: Brief, attributes: AttributeList) -> Result<()> {
        let template = Template::new(brief, attributes)?;
        let Some(line) = &self.stock.setup else {
            self.prepare(batch, template);
            return Ok(());
        };
        // The batch's command may have changed while an earlier one ran.
        self.executor.cancel_setup(batch);
        self.executor.set_up(batch, line, &template.environment, &template.directory)?;
        self.unprepared.insert(batch, template);
        Ok(())
    }

    fn finish_setup(&mut self, batch: u32, environment: Result<Environment>) {
        self.has_set_up = true;
        let Some(mut template) = self.unprepared.remove(&batch) else { return };
        match environment {
            Ok(environment) => {
                template.environment = environment;
                self.prepare(batch, template);
            }
            Err(error) => self.report_briefed(batch, Err(error)),
        }
    }

    fn prepare(&mut self, batch: u32, mut template: Template) {
        let prepared = template.prepare(self.temporary);
        if prepared.is_ok() {
            self.templates.insert(batch, template);
        }
        self.report_briefed(batch, prepared);
    }

    fn report_briefed(&mut self, batch: u32, outcome: Result<()>) {
        let obstacle = outcome.err().map(|error| format!("{error:#}"));
        self.executor.channel.send(&Report::Briefed { batch, obstacle });
    }

    fn report_unstarted(&mut self, slot: usize, end: End) {
        self.executor.pipes.finish(|it| it == slot as u64, |_, _, _| {});
        self.executor.channel.send(&Report::Ended { slot, end, waited: Duration::ZERO });
    }

    /// Fails with its end if it does not start.
    fn start(&mut self, run: &Run, input: &[u8]) -> Result<(), End> {
        if exec::drain_mark(&self.stock).exists() {
            return Err(End::Refused);
        }
        let holders = self.lingering.iter().filter(|it| it.holding.is_some());
        let own = self.running.len() + holders.count();
        if run.is_ahead && own >= self.stock.free_slots(Holder::Task) as usize {
            return self.queue(run, input).ok_or(End::Refused);
        }
        let holding = self.grants.take(&self.stock, run.demand.clone(), own).ok_or(End::Refused)?;
        match self.spawn(run, input, &holding.grant, own) {
            Ok(pid) => {
                let deadline = run.deadline.map(|deadline| Instant::now() + deadline);
                self.running
                    .insert(pid, Task { deadline, ..Task::new(run.slot, run.batch, holding) });
                Ok(())
            }
            Err(end) => {
                self.grants.give_back(holding);
                Err(end)
            }
        }
    }

    fn invocation(&self, run: &Run, input: &[u8], grant: &Grant) -> Result<Invocation> {
        let template = self.templates.get(&run.batch).context("the member was not briefed")?;
        let mut environment = template.environment.clone();
        environment.place(&self.daemon.dir, &self.stock, grant);
        template.invocation(run, input, environment)
    }

    fn spawn(&mut self, run: &Run, input: &[u8], grant: &Grant, own: usize) -> Result<Pid, End> {
        let invocation = self.invocation(run, input, grant).map_err(not_started)?;
        let pipes = self.executor.pipes.open(run.slot as u64, false);
        let started = pipes.and_then(|pipes| self.executor.start_task(&invocation, pipes));
        // There will be descriptors and processes again when another task ends.
        started.map_err(|error| if own > 0 { End::Refused } else { not_started(error) })
    }

    /// Behind a task of its own batch, since killing that kills both.
    fn queue(&mut self, run: &Run, input: &[u8]) -> Option<()> {
        let has_room =
            |task: &Task| task.batch == run.batch && task.next.is_none() && task.holding.is_fresh();
        let (&pid, task) = self.running.iter().find(|(_, task)| has_room(task))?;
        let invocation = self.invocation(run, input, &task.holding.grant).ok()?;
        let pipes = self.executor.pipes.open(run.slot as u64, false).ok()?;
        self.executor.queue_task(pid, &invocation, pipes).then_some(())?;
        let since = Instant::now();
        self.running.get_mut(&pid)?.next =
            Some(Next { slot: run.slot, since, withdraw_at: since + LONGEST_WAIT });
        Some(())
    }

    fn bury(&mut self, pid: Pid, end: TaskEnd) {
        let now = Instant::now();
        let was_killed = !matches!(end, TaskEnd::Exited { exit: Exit::Code(_), .. });
        let until = now + if was_killed { Duration::ZERO } else { LINGER };
        let (end, has_orphans) = match end {
            TaskEnd::NextDeclined => {
                if let Some(next) = self.running.get_mut(&pid).and_then(|task| task.next.take()) {
                    self.report_unstarted(next.slot, End::Refused);
                }
                return;
            }
            TaskEnd::NotStarted { is_shortage: true, .. } if self.running.len() > 1 => {
                (End::Refused, false)
            }
            TaskEnd::NotStarted { cause, .. } => (not_started(cause), false),
            TaskEnd::Exited { exit, has_orphans } => {
                let cause = signal_of(exit).map(|signal| format!("it died of {signal}"));
                (End::Exited { code: exit.code(), cause }, has_orphans)
            }
            TaskEnd::ParentEnded(exit) => {
                let how =
                    signal_of(exit).map_or("ended".into(), |it| format!("was killed by {it}"));
                let cause = Some(format!("its parent process {how}"));
                (End::Exited { code: exit.code().max(1), cause }, true)
            }
        };
        let Some(task) = self.running.remove(&pid) else { return };
        let Task { slot, batch, holding, waited, .. } = task;
        let holding = match task.next {
            Some(next) if !has_orphans => {
                self.running.insert(
                    pid,
                    Task { waited: now - next.since, ..Task::new(next.slot, batch, holding) },
                );
                None
            }
            Some(next) => {
                self.report_unstarted(next.slot, End::Refused);
                Some(holding)
            }
            None => Some(holding),
        };
        let end = if task.is_overdue { End::Overdue } else { end };
        let to_sweep = has_orphans.then_some(pid);
        self.lingering.push(Lingering { slot, holding, waited, end, to_sweep, was_killed, until });
    }

    /// Of the tasks that can write no more, or have had their time.
    fn report_ends(&mut self, now: Instant) {
        let pipes = &self.executor.pipes;
        let is_over = |it: &mut Lingering| now >= it.until || !pipes.has(it.slot as u64);
        let over: Vec<_> = self.lingering.extract_if(.., is_over).collect();
        let to_sweep: Vec<_> = over.iter().filter_map(|it| it.to_sweep).collect();
        if !over.is_empty() && (std::mem::take(&mut self.has_set_up) || !to_sweep.is_empty()) {
            self.executor.sweep(&to_sweep);
        }
        for Lingering { slot, holding, waited, end, .. } in over {
            self.executor.pipes.finish(|it| it == slot as u64, emit(self.executor.channel));
            if let Some(holding) = holding {
                self.grants.give_back(holding);
            }
            self.executor.channel.send(&Report::Ended { slot, end, waited });
        }
    }

    fn keep_time(&mut self, now: Instant) {
        for (&pid, task) in &mut self.running {
            if task.deadline.take_if(|at| now >= *at).is_some() {
                task.is_overdue = true;
                self.executor.kill_task(pid);
            }
            if let Some(next) = task.next.as_mut().filter(|next| now >= next.withdraw_at) {
                next.withdraw_at = now + LONGEST_WAIT;
                self.executor.withdraw_next(pid);
            }
        }
        self.grants.expire(now);
        if now >= self.offer_at {
            self.offer_at = now + OFFER_PERIOD;
            self.grants.flush();
            // A daemon that stalls must not end hours of work. Its death ends us anyway.
            if let Ok(stock) = self.daemon.call_within(OFFER_PERIOD, &GetStock) {
                self.offer(stock);
            }
        }
    }
}

fn not_started(cause: impl std::fmt::Display) -> End {
    End::Exited { code: CANNOT_START, cause: Some(format!("{cause:#}")) }
}

fn signal_of(exit: Exit) -> Option<Signal> {
    match exit {
        Exit::Signal(number) => Signal::try_from(i32::from(number)).ok(),
        _ => None,
    }
}

fn emit(channel: &mut Channel) -> impl FnMut(u64, exec::Stream, &[u8]) {
    |slot, stream, bytes| {
        let slot = slot.try_into().expect("it was a slot");
        channel.send_with(&Report::Output { slot, stream }, bytes);
    }
}
