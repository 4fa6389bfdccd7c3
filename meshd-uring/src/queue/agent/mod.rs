//! A queue's worker on one member. It starts tasks as an agent starts ranks, and like one kills
//! them all once it is cut off.

mod grants;
mod template;

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mesh_core::job::Exit;
use meshd_client::control::protocol::GetStock;
use meshd_client::control::{Daemon, Stock};
use nix::libc::SIGKILL;
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::protocol::{End, Order, Report, Run};
use crate::exec::process_tree::{self, ProcessTree};
use crate::exec::{self, AttributeList, LINGER, Pieces, Pipes, Scratch, Setup, Spawner, Start};
use crate::supervise::channel::{self, Channel, readable};
use grants::{Grants, Holding};
use template::Template;

const OFFER_PERIOD: Duration = Duration::from_millis(250);
/// Output that may wait for the socket.
const UNSENT: usize = 1 << 20;
/// Looking for what a task left running costs as much as a short task. After those it is done with
/// the next offer.
const WORTH_A_SWEEP: Duration = Duration::from_millis(50);
/// As a shell has it.
const CANNOT_START: u8 = 127;

struct Task {
    slot: usize,
    batch: u32,
    holding: Holding,
    began: Instant,
    deadline: Option<Instant>,
    is_overdue: bool,
}

struct Agent<'a> {
    daemon: &'a Daemon,
    channel: &'a mut Channel,
    tree: ProcessTree,
    temporary: &'a Path,
    nothing: File,
    spawner: Spawner,
    pipes: Pipes,
    grants: Grants,
    offer: (Stock, bool),
    offer_at: Instant,
    setups: HashMap<Pid, (u32, Setup, Template)>,
    templates: HashMap<u32, Template>,
    running: HashMap<Pid, Task>,
    /// Those that have exited, while what they left running may write.
    ending: Vec<(Task, Exit, Instant)>,
    owes_sweep: bool,
}

pub(crate) fn serve(daemon: &Daemon, stream: UnixStream, grace: Duration) {
    let mut channel = Channel::new(stream, channel::End::Agent, grace);
    if let Err(error) = stand_over(daemon, &mut channel) {
        channel.conclude(&Report::Failed(format!("{error:#}")));
    }
}

fn stand_over(daemon: &Daemon, channel: &mut Channel) -> Result<()> {
    let scratch = Scratch::new("tasks")?;
    let Some(tree) = ProcessTree::found()? else { return Ok(()) };
    let (grants, offer, setups, templates, running, ending, owes_sweep) = Default::default();
    let mut agent = Agent {
        temporary: scratch.disk.path(),
        nothing: File::open("/dev/null")?,
        spawner: Spawner::new()?,
        pipes: Pipes::new(Pieces::Prompt)?,
        offer_at: Instant::now(),
        daemon,
        channel,
        tree,
        grants,
        offer,
        setups,
        templates,
        running,
        ending,
        owes_sweep,
    };
    agent.make_offer(true)?;
    agent.run()
}

impl Agent<'_> {
    fn run(mut self) -> Result<()> {
        loop {
            while let Some((order, bytes)) = self.channel.next()? {
                self.obey(order, bytes)?;
            }
            self.tree.end_at(self.channel.last_moment())?;
            self.tree.take_signals()?;
            while let Some((pid, exit)) = self.tree.reap() {
                self.bury(pid, exit);
            }
            let now = Instant::now();
            self.forward_output(now)?;
            self.keep_time(now)?;
            self.channel.flush();

            let mut files = vec![self.channel.interest(), readable(&self.tree.signals)];
            let mut times = vec![self.channel.due_at(), Some(self.offer_at), self.grants.due_at()];
            times.extend(self.running.values().map(|task| task.deadline));
            if self.channel.unsent() < UNSENT {
                files.push(readable(&self.pipes));
                times.extend(
                    self.ending
                        .iter()
                        .map(|(_, _, until)| Some(*until))
                        .chain([self.pipes.due_at()]),
                );
            }
            channel::wait(&mut files, times.into_iter().flatten().min())?;
            if !files[0].revents().is_empty() {
                self.channel.receive();
            }
        }
    }

    fn make_offer(&mut self, is_first: bool) -> Result<()> {
        // A daemon that stalls must not end hours of work. Its death ends us anyway.
        let stock = match self.daemon.call_within(OFFER_PERIOD, &GetStock) {
            Err(_) if !is_first => return Ok(()),
            stock => stock.or_else(|_| self.daemon.stock())?,
        };
        let offer = (stock.clone(), exec::drain_mark(&stock).exists());
        if offer != self.offer {
            self.channel.send(&Report::Offer { stock: stock.into(), is_drained: offer.1 });
            self.offer = offer;
        }
        Ok(())
    }

    fn obey(&mut self, order: Order, bytes: Vec<u8>) -> Result<()> {
        match order {
            Order::Brief { batch, brief } => {
                if let Err(error) =
                    Template::new(brief, AttributeList(bytes)).and_then(|it| self.set_up(batch, it))
                {
                    self.channel
                        .send(&Report::Briefed { batch, obstacle: Some(format!("{error:#}")) });
                }
            }
            Order::Run(run) => {
                let end = self.start(&run, &bytes).unwrap_or_else(|error| {
                    Some(End::Exited { code: CANNOT_START, cause: Some(format!("{error:#}")) })
                });
                if let Some(end) = end {
                    self.pipes.finish(|slot| slot == run.slot as u64, |_, _, _| {});
                    self.channel.send(&Report::Ended { slot: run.slot, end });
                }
            }
            Order::Forget { batch } => {
                self.templates.remove(&batch);
                let setups = self.setups.extract_if(|_, it| it.0 == batch).map(|(pid, _)| pid);
                let tasks = self
                    .running
                    .iter()
                    .filter(|(_, task)| task.batch == batch)
                    .map(|(&pid, _)| pid);
                setups.chain(tasks).for_each(|pid| _ = process_tree::send(pid, SIGKILL));
            }
        }
        Ok(())
    }

    fn set_up(&mut self, batch: u32, template: Template) -> Result<()> {
        let Some(line) = &self.offer.0.setup else { return self.prepare(batch, template) };
        let setup =
            Setup::start(&mut self.spawner, line, &template.environment, &template.directory)?;
        self.setups.insert(setup.pid, (batch, setup, template));
        Ok(())
    }

    fn prepare(&mut self, batch: u32, mut template: Template) -> Result<()> {
        template.prepare(self.temporary)?;
        self.templates.insert(batch, template);
        self.channel.send(&Report::Briefed { batch, obstacle: None });
        Ok(())
    }

    /// Gives its end if it does not start.
    fn start(&mut self, run: &Run, task: &[u8]) -> Result<Option<End>> {
        let (stock, own) = (&self.offer.0, self.running.len() + self.ending.len());
        let template = self.templates.get(&run.batch).context("the member was not briefed")?;
        let is_open = !exec::drain_mark(stock).exists();
        let holding = is_open
            .then(|| self.grants.take(self.daemon, stock, run.demand.clone(), own))
            .flatten();
        let Some(holding) = holding else { return Ok(Some(End::Refused)) };
        let [output, errors] = match self.pipes.open(run.slot as u64, false) {
            // There will be descriptors again when one ends.
            Err(_) if own > 0 => return Ok(Some(End::Refused)),
            pipes => pipes?,
        };
        let mut environment = template.environment.clone();
        environment.place(&self.daemon.dir, stock, &holding.grant);
        let (program, arguments) = template.command(run, task, &mut environment)?;
        let pid = self.spawner.spawn(Start {
            program: &program,
            arguments,
            environment: &environment,
            directory: &template.directory,
            standard: [self.nothing.as_fd(), output.as_fd(), errors.as_fd()],
            extra: None,
            core: None,
            // So any other child of ours is a stray.
            adopts: true,
        })?;
        let (slot, batch, began) = (run.slot, run.batch, Instant::now());
        let deadline = run.deadline.map(|deadline| began + deadline);
        self.running.insert(pid, Task { slot, batch, holding, began, deadline, is_overdue: false });
        Ok(None)
    }

    fn bury(&mut self, pid: Pid, exit: Exit) {
        if let Some(task) = self.running.remove(&pid) {
            let linger = if matches!(exit, Exit::Signal(_)) { Duration::ZERO } else { LINGER };
            self.ending.push((task, exit, Instant::now() + linger));
        } else if let Some((batch, setup, mut template)) = self.setups.remove(&pid) {
            let prepared = setup.finish(exit).and_then(|environment| {
                template.environment = environment;
                self.prepare(batch, template)
            });
            if let Err(error) = prepared {
                self.channel.send(&Report::Briefed { batch, obstacle: Some(format!("{error:#}")) });
            }
        }
    }

    fn forward_output(&mut self, now: Instant) -> Result<()> {
        if self.channel.unsent() >= UNSENT {
            return Ok(());
        }
        self.pipes.read(emit(self.channel))?;
        let is_over = |(task, _, until): &mut (Task, Exit, Instant)| {
            now >= *until || !self.pipes.has(task.slot as u64)
        };
        for (task, exit, _) in self.ending.extract_if(.., is_over).collect::<Vec<_>>() {
            self.owes_sweep = true;
            if now - task.began >= WORTH_A_SWEEP {
                self.sweep();
            }
            self.pipes.finish(|slot| slot == task.slot as u64, emit(self.channel));
            let cause = match exit {
                Exit::Signal(number) => {
                    Signal::try_from(i32::from(number)).ok().map(|it| format!("it died of {it}"))
                }
                _ => None,
            };
            let end = if task.is_overdue {
                End::Overdue
            } else {
                End::Exited { code: exit.code(), cause }
            };
            self.grants.give_back(task.holding);
            self.channel.send(&Report::Ended { slot: task.slot, end });
        }
        Ok(())
    }

    fn sweep(&mut self) {
        if std::mem::take(&mut self.owes_sweep) {
            process_tree::sweep(|pid| {
                self.running.contains_key(&pid) || self.setups.contains_key(&pid)
            });
        }
    }

    fn keep_time(&mut self, now: Instant) -> Result<()> {
        for (&pid, task) in &mut self.running {
            if task.deadline.take_if(|at| now >= *at).is_some() {
                task.is_overdue = process_tree::send(pid, SIGKILL);
            }
        }
        self.grants.expire(now);
        if now >= self.offer_at {
            self.offer_at = now + OFFER_PERIOD;
            if self.ending.is_empty() {
                self.sweep();
            }
            self.make_offer(false)?;
        }
        Ok(())
    }
}

fn emit(channel: &mut Channel) -> impl FnMut(u64, exec::Stream, &[u8]) {
    |slot, stream, bytes| {
        let slot = slot.try_into().expect("it was a slot");
        channel.send_with(&Report::Output { slot, stream }, bytes);
    }
}
