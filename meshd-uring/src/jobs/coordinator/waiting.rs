//! Waiting for earlier work, and then in the [line](crate::jobs::steward) of jobs that wait for slots.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use mesh_core::{Capabilities, MemberSet};
use meshd_client::control::Daemon;
use meshd_client::control::call::Call;

use super::ending::Ending;
use super::spec::Portable;
use super::{Coordinator, News};
use crate::after::{self, Verdict, Watcher};
use crate::jobs::spool::now_us;
use crate::jobs::steward::{Turn, Waiter};
use crate::record::requests::Place as Where;
use crate::record::route::{self, Connection};

/// A shorter wait for earlier work is not worth a line.
const PROMPT: Duration = Duration::from_millis(200);

pub(super) struct Place {
    /// When the job was submitted, by this member's clock.
    since_us: u64,
    /// The line's own number for it.
    pub ticket: Option<u64>,
    /// While it is the job's turn, the members that it must leave to earlier jobs.
    pub turn: Option<MemberSet>,
    /// The line goes on when this is dropped.
    connection: Option<Arc<Connection>>,
    /// What the thread that listens has heard last.
    pub heard: Option<Option<Turn>>,
    /// On the work that it comes after.
    pub verdict: Option<Verdict>,
}

impl Place {
    pub(super) fn new() -> Self {
        Self {
            since_us: now_us(),
            ticket: None,
            turn: None,
            connection: None,
            heard: None,
            verdict: None,
        }
    }
}

impl Coordinator {
    pub(super) fn await_prerequisites(&mut self) -> Result<(), Ending> {
        if self.spec.after.is_empty() || self.place.verdict.is_some() {
            return Ok(());
        }
        if self.custody.is_none() {
            self.summary.member = self.daemons.working_status()?.id;
        }
        self.save()?;
        self.take_snapshot()?;
        let (post, tell_at) = (self.inbox.post(), Instant::now() + PROMPT);
        let tell = move |(), verdict| post.send(News::Verdict(verdict));
        Watcher::new(self.daemons.clone(), tell).add((), self.spec.after.clone())?;
        loop {
            if let Some(verdict) = self.place.verdict.clone() {
                self.summary.cause = None;
                return Ok(verdict.map_err(anyhow::Error::msg)?);
            }
            let is_early = Instant::now() < tell_at;
            if !is_early {
                self.tell_why(after::describe(&self.spec.after));
            }
            self.listen(is_early.then_some(tell_at))?;
        }
    }

    /// A job that a rank or a task has started would wait for its own caller.
    pub(super) fn may_wait_in_line(&self) -> bool {
        self.spec.caller.is_none() && self.folder.is_some()
    }

    pub(super) fn leave_line(&mut self) {
        if self.place.turn.take().is_some() {
            self.tell_turn_taken();
        }
        if let Some(connection) = self.place.connection.take() {
            let _ = connection.stream.shutdown(std::net::Shutdown::Both);
        }
    }

    fn join_line(&mut self) -> Result<()> {
        let status = self.daemons.status()?;
        anyhow::ensure!(status.members[status.id].has(Capabilities::ADOPTION));
        let is_restart = self.summary.restarts > 0;
        let waiter = Waiter {
            job: self.summary.id.clone(),
            ticket: self.place.ticket.or(is_restart.then_some(self.place.since_us)),
            requirements: Portable::new(&self.spec.requirements, &status)?,
            may_shrink: is_restart,
            longest_run: self.spec.longest_run(),
        };
        let connect = |daemon: &Daemon| route::connect(daemon);
        let connection = Arc::new(self.daemons.ask(connect)?);
        anyhow::ensure!(!matches!(connection.place, Where::Nowhere(_)));
        self.place.ticket = Some(waiter.call(&connection.stream)?);
        // Only now, so that no later job gets between.
        self.leave_line();
        let (stream, post) = (connection.stream.clone(), self.inbox.post());
        self.place.connection = Some(connection);
        meshd_base::threads::spawn(move || {
            loop {
                let turn = Turn::read(&stream);
                let is_last = !matches!(turn, Some(Turn::Wait(_)));
                post.send(News::Line(turn));
                if is_last {
                    return;
                }
            }
        })?;
        Ok(())
    }

    /// Says whether its turn has come. Otherwise there is no line to be had, and it must look for itself.
    pub(super) fn wait_in_line(&mut self, tell_at: Instant) -> Result<bool, Ending> {
        if self.join_line().is_err() {
            self.leave_line();
            return Ok(false);
        }
        // So that any number of jobs can wait.
        self.agents.clear();
        self.views = None;
        let mut reason = None;
        loop {
            match self.place.heard.take() {
                Some(Some(Turn::Wait(why))) => reason = Some(why),
                Some(Some(Turn::Go(barred))) => {
                    self.place.turn = Some(MemberSet::from_bits(barred));
                    return Ok(true);
                }
                // The line has moved to another member.
                Some(None) if self.join_line().is_ok() => {}
                Some(None) => return Ok(false),
                None => {}
            }
            let is_early = Instant::now() < tell_at;
            if let Some(why) = reason.take_if(|_| !is_early) {
                self.tell_why(why);
            }
            self.listen(is_early.then_some(tell_at))?;
        }
    }

    pub(super) fn tell_why(&mut self, why: String) {
        if self.summary.cause.as_ref() != Some(&why) {
            self.console.note(&format!("mesh: job {} is {why}", self.spec.id));
            self.summary.cause = Some(why);
        }
        self.starter = None;
    }
}
