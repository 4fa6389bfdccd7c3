//! A queue's agent on one member. It starts the tasks that its coordinator sends, and kills them all
//! once it is cut off. If that coordinator dies, they run on for the next.

mod grants;
pub(crate) mod keep;
mod reports;
mod tasks;
pub(crate) mod template;

use std::collections::HashMap;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use meshd_client::control::protocol::GetStock;
use meshd_client::control::{Daemon, Stock};
use nix::unistd::Pid;

use super::protocol::{Brief, Order, Report, Resumed};
use crate::exec::{self, AttributeList, Environment, Event, Executor, Pieces, Scratch, Session};
use crate::supervise::agent::{self, Signals, Terms};
use crate::supervise::channel::Channel;
use grants::Grants;
use reports::Reports;
use tasks::{LONGEST_WAIT, Lingering, Task};
use template::Template;

const OFFER_PERIOD: Duration = Duration::from_millis(250);
/// Output that may wait for the socket.
const UNSENT: usize = 1 << 20;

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
    reports: Reports,
    /// What a set-up has left running goes with the next task to end.
    has_set_up: bool,
}

pub(crate) fn serve(daemon: &Daemon, stream: UnixStream, terms: &Terms) {
    agent::serve(daemon, stream, terms, Report::Failed, |channel, signals| {
        run_tasks(daemon, channel, signals)
    });
}

fn run_tasks(daemon: &Daemon, channel: &mut Channel, signals: &Signals) -> Result<()> {
    let scratch = Scratch::new("tasks")?;
    let Some(executor) = Executor::new(channel, signals, Pieces::Prompt, Session::Own)? else {
        return Ok(());
    };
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
        reports: Reports::default(),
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
                    Event::Adopted => self.greet_successor(),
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
                self.executor.pipes.read(emit(&mut self.reports, self.executor.channel))?;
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
                let batch = self.templates.get(&run.batch).map_or("", Template::batch);
                let ticket = self.reports.add(&run, batch);
                self.executor.channel.is_worth_adopting = true;
                if let Err(end) = self.start(ticket, &run, &bytes) {
                    self.report_unstarted(ticket, end);
                }
            }
            Order::Recorded(count) => {
                self.reports.forget(count);
                self.executor.channel.is_worth_adopting = !self.reports.is_empty();
            }
            Order::Resume(resumed) => self.resume(&resumed),
            Order::Kill { slot } => {
                let ticket = self.reports.ticket(slot);
                self.running.values_mut().for_each(|task| task.cancel_if(ticket));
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

    /// Its keys may be others, so it briefs us afresh.
    fn greet_successor(&mut self) {
        for (batch, _) in self.unprepared.drain() {
            self.executor.cancel_setup(batch);
        }
        self.templates.clear();
        self.running.values_mut().for_each(|task| task.batch = 0);
        self.reports.greet_successor(self.executor.channel);
        let stock = std::mem::take(&mut self.stock);
        self.offer(stock);
    }

    fn resume(&mut self, resumed: &[Resumed]) {
        let batches: HashMap<_, _> = resumed.iter().map(|it| (it.ticket, it.batch)).collect();
        for (&pid, task) in &mut self.running {
            task.batch = batches.get(&task.ticket).copied().unwrap_or(0);
            if task.batch == 0 {
                self.executor.kill_task(pid);
            } else if task.next.is_some() {
                self.executor.withdraw_next(pid);
            }
        }
        self.reports.resume(self.executor.channel, resumed);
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

    fn keep_time(&mut self, now: Instant) {
        for (&pid, task) in &mut self.running {
            // The kill would hit the next too, which is soon withdrawn.
            if task.next.is_some() && task.deadline.is_some() {
                task.deadline = Some(now + LONGEST_WAIT);
            } else if task.deadline.take_if(|at| now >= *at).is_some() {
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

fn emit(reports: &mut Reports, channel: &mut Channel) -> impl FnMut(u64, exec::Stream, &[u8]) {
    |ticket, stream, bytes| reports.output(channel, ticket, stream, bytes)
}
