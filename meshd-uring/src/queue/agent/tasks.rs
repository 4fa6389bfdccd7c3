//! A task's life on this member, from its start to the report of its end.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mesh_core::job::Exit;
use meshd_client::control::{Grant, Holder};
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::grants::Holding;
use super::template::Template;
use super::{Agent, emit};
use crate::exec::{self, Invocation, LINGER, TaskEnd};
use crate::queue::protocol::{End, Run};

/// How long a task that was sent ahead waits for a slot, before it goes back.
pub(super) const LONGEST_WAIT: Duration = Duration::from_millis(20);
/// As a shell has it.
const CANNOT_START: u8 = 127;

pub(super) struct Task {
    pub ticket: usize,
    pub batch: u32,
    holding: Holding,
    pub deadline: Option<Instant>,
    pub is_overdue: bool,
    has_ranks: bool,
    waited: Duration,
    pub next: Option<Next>,
}

impl Task {
    fn new(ticket: usize, batch: u32, holding: Holding) -> Self {
        Self {
            ticket,
            batch,
            holding,
            deadline: None,
            is_overdue: false,
            has_ranks: false,
            waited: Duration::ZERO,
            next: None,
        }
    }

    pub(super) fn cancel_if(&mut self, ticket: Option<usize>) {
        if Some(self.ticket) == ticket {
            self.deadline = Some(Instant::now());
        } else if let Some(next) = self.next.as_mut().filter(|it| Some(it.ticket) == ticket) {
            next.is_cancelled = true;
        }
    }
}

/// A task that was sent ahead, and waits behind a running one for its grant and its parent.
pub(super) struct Next {
    ticket: usize,
    since: Instant,
    pub withdraw_at: Instant,
    is_cancelled: bool,
}

/// A task that has exited, while what it left running may still write.
pub(super) struct Lingering {
    ticket: usize,
    /// Unless the next task has it.
    holding: Option<Holding>,
    waited: Duration,
    end: End,
    /// Its pid, while anything that it has left may be running.
    pub to_sweep: Option<Pid>,
    pub was_killed: bool,
    pub until: Instant,
}

impl Agent<'_> {
    pub(super) fn report_unstarted(&mut self, ticket: usize, end: End) {
        self.executor.pipes.finish(|it| it == ticket as u64, |_, _, _| {});
        self.reports.end(self.executor.channel, ticket, end, Duration::ZERO);
    }

    /// Fails with its end if it does not start.
    pub(super) fn start(&mut self, ticket: usize, run: &Run, input: &[u8]) -> Result<(), End> {
        if exec::drain_mark(&self.stock).exists() {
            return Err(End::Refused);
        }
        let holders = self.lingering.iter().filter(|it| it.holding.is_some());
        let own = self.running.len() + holders.count();
        if run.is_ahead && own >= self.stock.free_slots(Holder::Task) as usize {
            return self.queue(ticket, run, input).ok_or(End::Refused);
        }
        let holding = self.grants.take(&self.stock, run.demand.clone(), own).ok_or(End::Refused)?;
        match self.spawn(ticket, run, input, &holding.grant, own) {
            Ok(pid) => {
                let deadline = run.deadline.map(|deadline| Instant::now() + deadline);
                let has_ranks = self.templates.get(&run.batch).is_some_and(Template::has_ranks);
                self.running.insert(
                    pid,
                    Task { deadline, has_ranks, ..Task::new(ticket, run.batch, holding) },
                );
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
        template.invocation(run, input, environment, &self.daemon.dir)
    }

    fn spawn(
        &mut self,
        ticket: usize,
        run: &Run,
        input: &[u8],
        grant: &Grant,
        own: usize,
    ) -> Result<Pid, End> {
        let invocation = self.invocation(run, input, grant).map_err(not_started)?;
        let pipes = self.executor.pipes.open(ticket as u64, false);
        let started = pipes.and_then(|pipes| self.executor.start_task(&invocation, pipes));
        // There will be descriptors and processes again when another task ends.
        started.map_err(|error| if own > 0 { End::Refused } else { not_started(error) })
    }

    /// Behind a task of its own batch, since killing that kills both.
    fn queue(&mut self, ticket: usize, run: &Run, input: &[u8]) -> Option<()> {
        let has_room = |task: &Task| {
            let is_doomed = task.deadline.is_some() || task.is_overdue;
            task.batch == run.batch && task.next.is_none() && !is_doomed && task.holding.is_fresh()
        };
        let (&pid, task) = self.running.iter().find(|(_, task)| has_room(task))?;
        let invocation = self.invocation(run, input, &task.holding.grant).ok()?;
        let pipes = self.executor.pipes.open(ticket as u64, false).ok()?;
        self.executor.queue_task(pid, &invocation, pipes).then_some(())?;
        let since = Instant::now();
        self.running.get_mut(&pid)?.next =
            Some(Next { ticket, since, withdraw_at: since + LONGEST_WAIT, is_cancelled: false });
        Some(())
    }

    pub(super) fn bury(&mut self, pid: Pid, end: TaskEnd) {
        let now = Instant::now();
        let was_killed = !matches!(end, TaskEnd::Exited { exit: Exit::Code(_), .. });
        let (end, has_orphans) = match end {
            TaskEnd::NextDeclined => {
                if let Some(next) = self.running.get_mut(&pid).and_then(|task| task.next.take()) {
                    self.report_unstarted(next.ticket, End::Refused);
                }
                return;
            }
            TaskEnd::NotStarted { is_shortage: true, .. } if self.running.len() > 1 => {
                (End::Refused, false)
            }
            TaskEnd::NotStarted { cause, .. } => (not_started(cause), false),
            TaskEnd::Exited { exit, has_orphans }
                if signal_of(exit) == Some(exec::MEMBER_LOST)
                    && self.running.get(&pid).is_some_and(|it| it.has_ranks) =>
            {
                (End::Lost, has_orphans)
            }
            TaskEnd::Exited { exit, has_orphans } => {
                let for_memory =
                    self.executor.oom_kills.describe(exit).map(|it| format!("it {it}"));
                let cause = for_memory.or(signal_of(exit).map(|it| format!("it died of {it}")));
                (End::Exited { code: exit.code(), cause }, has_orphans)
            }
            TaskEnd::ParentEnded(exit) => {
                let how =
                    signal_of(exit).map_or("ended".into(), |it| format!("was killed by {it}"));
                let how = self.executor.oom_kills.describe(exit).map_or(how, String::from);
                let cause = Some(format!("its parent process {how}"));
                (End::Exited { code: exit.code().max(1), cause }, true)
            }
        };
        let Some(task) = self.running.remove(&pid) else { return };
        let Task { ticket, batch, holding, waited, has_ranks, .. } = task;
        let holding = match task.next {
            Some(next) if !has_orphans => {
                self.running.insert(
                    pid,
                    Task {
                        waited: now - next.since,
                        has_ranks,
                        deadline: next.is_cancelled.then_some(now),
                        ..Task::new(next.ticket, batch, holding)
                    },
                );
                None
            }
            Some(next) => {
                self.report_unstarted(next.ticket, End::Refused);
                Some(holding)
            }
            None => Some(holding),
        };
        let end = if task.is_overdue { End::Overdue } else { end };
        let to_sweep = has_orphans.then_some(pid);
        let until = now + if has_orphans && !was_killed { LINGER } else { Duration::ZERO };
        self.lingering.push(Lingering {
            ticket,
            holding,
            waited,
            end,
            to_sweep,
            was_killed,
            until,
        });
    }

    /// Of the tasks that can write no more, or have had their time.
    pub(super) fn report_ends(&mut self, now: Instant) {
        let pipes = &self.executor.pipes;
        let is_over = |it: &mut Lingering| now >= it.until || !pipes.has(it.ticket as u64);
        let over: Vec<_> = self.lingering.extract_if(.., is_over).collect();
        let to_sweep: Vec<_> = over.iter().filter_map(|it| it.to_sweep).collect();
        if !over.is_empty() && (std::mem::take(&mut self.has_set_up) || !to_sweep.is_empty()) {
            self.executor.sweep(&to_sweep);
        }
        for Lingering { ticket, holding, waited, end, .. } in over {
            self.executor
                .pipes
                .finish(|it| it == ticket as u64, emit(&mut self.reports, self.executor.channel));
            if let Some(holding) = holding {
                self.grants.give_back(holding);
            }
            self.reports.end(self.executor.channel, ticket, end, waited);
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
