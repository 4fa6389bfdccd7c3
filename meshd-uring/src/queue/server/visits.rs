//! The server's visitors: commands, and workers.

use std::io::{self, BufWriter, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use mesh_core::queue::{State, Verdict};
use meshd_client::control::protocol::ListServices;
use meshd_client::control::{Daemon, frame};
use meshd_client::queue::segment::Urgency;
use meshd_client::queue::server::{self, Admission, Greeting, Transfer};
use serde::Serialize;

use super::{Queue, following};
use crate::exec::AttributeList;
use crate::queue::log::Log;
use crate::queue::recipe::{MAX_TASKS, Recipe, Tasks};
use crate::queue::requests::{Ask, BatchView};
use crate::queue::shared::lock;
use crate::queue::store;
use crate::supervise::channel::is_readable;

/// The tasks that are looked at with the ledger locked.
pub(super) const PAGE: u32 = 1024;
/// How often a waiting command is told of progress, and seen to be there.
pub(super) const PROGRESS_PERIOD: Duration = Duration::from_millis(100);

/// In a helper of the daemon: hands its stream to the server. It first reports whether there is a
/// queue, so that looking makes none.
pub(crate) fn forward(daemon: &Daemon, stream: &UnixStream, makes: bool) -> Result<()> {
    let is_there = makes || Path::new(&daemon.stock()?.state_dir).join(store::FILE).exists();
    let server =
        is_there.then(|| crate::helper::retry_briefly(|| server::visit(daemon))).transpose()?;
    frame::write(stream, &Ok::<_, ()>(is_there))?;
    if let Some(server) = server {
        frame::send(&server, &Greeting::Forwarded, Some(&stream.try_clone()?.into()))?;
    }
    Ok(())
}

/// Those of this member's queue that have work left. It starts no server.
pub(crate) fn open_batches(daemon: &Daemon) -> Result<Vec<BatchView>> {
    if !daemon.call(&ListServices)?.iter().any(|name| name == server::SERVICE) {
        return Ok(Vec::new());
    }
    let server = server::visit(daemon)?;
    server.set_read_timeout(Some(Duration::from_secs(2)))?;
    frame::write(&server, &Greeting::Forwarded)?;
    frame::write(&server, &Ask::Batches { only_open: true })?;
    std::iter::from_fn(|| crate::helper::read_report(&server).transpose()).collect()
}

/// Answers, buffered until they are [flushed](Write::flush).
pub(super) struct Answers<'a>(pub BufWriter<&'a UnixStream>);

impl Answers<'_> {
    pub(super) fn one(&mut self, answer: impl Serialize) -> Result<()> {
        Ok(frame::write(&mut self.0, &Ok::<_, ()>(answer))?)
    }

    fn items(&mut self, items: impl IntoIterator<Item: Serialize>) -> Result<()> {
        items.into_iter().try_for_each(|item| self.one(Some(item)))
    }

    pub(super) fn end(&mut self) -> Result<()> {
        self.one(None::<()>)
    }

    /// Sends what there is, and fails if the visitor has left.
    pub(super) fn keep_up(&mut self) -> Result<()> {
        ensure!(!is_readable(self.0.get_ref()), "the visitor has left");
        Ok(self.0.flush()?)
    }
}

pub(super) fn receive(queue: Result<Arc<Queue>, String>, visitor: UnixStream) {
    let Ok((greeting, passed)) = frame::receive(&visitor) else { return };
    let visitor = passed.map_or(visitor, UnixStream::from);
    let mut answers = Answers(BufWriter::new(&visitor));
    let served = queue.map_err(anyhow::Error::msg).and_then(|queue| match greeting {
        Greeting::Forwarded => queue.answer(&visitor, &mut answers),
        Greeting::Look => queue.admit(&visitor, 0),
        Greeting::Work(app) => queue.serve_worker(&visitor, app),
    });
    if let Err(error) = served {
        let _ = frame::write(&mut answers.0, &Err::<(), _>(format!("{error:#}")));
    }
}

impl Queue {
    fn answer(&self, visitor: &UnixStream, to: &mut Answers<'_>) -> Result<()> {
        let ask = frame::read(visitor)
            .context("the server does not know this request; run one release of mesh")?;
        let ledger = || lock(&self.ledger);
        match ask {
            Ask::Submit(recipe) => {
                let id = self
                    .submit(&recipe, visitor)
                    .inspect_err(|_| self.shared.remove_snapshot(&recipe))?;
                let view = ledger().view(id)?;
                to.one(view)
            }
            Ask::AddVersion(new) => ledger().add_version(&new).map(|()| to.one(()))?,
            Ask::Apps => {
                let apps = ledger().apps()?;
                to.items(apps).and_then(|()| to.end())
            }
            Ask::Batches { only_open } => {
                let ids = ledger().database.batches(only_open)?;
                to.items(ids.into_iter().filter_map(|id| ledger().view(id).ok()))
                    .and_then(|()| to.end())
            }
            Ask::Wait(id) => self.wait(id, to),
            Ask::Tasks { batch, only_failed } => {
                let batch = ledger().row(batch)?;
                for first in (0..batch.tally.tasks).step_by(PAGE as usize) {
                    let page = ledger().task_views(
                        &batch,
                        first..batch.tally.tasks.min(first + PAGE),
                        only_failed,
                    )?;
                    to.items(page).and_then(|()| to.keep_up())?;
                }
                to.end()
            }
            Ask::Output { batch, task, follows } => following::send(self, batch, task, follows, to),
            Ask::Cancel(id) => {
                let count = ledger().cancel(id)?;
                self.changed.notify_all();
                to.one(count)
            }
            Ask::Retry(id) => ledger().retry(id).map(|count| to.one(count))?,
            Ask::Remove(id) => ledger().remove(id).map(|()| to.one(()))?,
        }
    }

    fn submit(&self, recipe: &Recipe, mut from: &UnixStream) -> Result<u32> {
        let attributes = AttributeList(frame::read_block(&mut from)?);
        if recipe.snapshot.is_some() {
            rustix::fs::syncfs(std::fs::File::open(&self.shared.state_dir)?)?;
        }
        let too_many =
            || anyhow!("a batch has at most {MAX_TASKS} tasks (MAX_TASKS); submit several");
        if recipe.tasks != Tasks::Lines {
            let tasks = recipe.tasks.count().try_into().ok().filter(|&count| count <= MAX_TASKS);
            return lock(&self.ledger).begin(
                recipe,
                &attributes,
                Some(tasks.ok_or_else(too_many)?),
            );
        }
        let (id, mut count) = (lock(&self.ledger).begin(recipe, &attributes, None)?, 0);
        let mut load = || loop {
            let lines = frame::read_block(&mut from)?;
            if lines.is_empty() {
                return lock(&self.ledger).seal(id, count);
            }
            count = lock(&self.ledger).database.add_lines(id, count, &lines)?;
            ensure!(count <= MAX_TASKS, too_many());
        };
        load().map(|()| id).inspect_err(|_| _ = lock(&self.ledger).database.remove(id))
    }

    fn wait(&self, id: u32, to: &mut Answers<'_>) -> Result<()> {
        let mut told = None;
        loop {
            let view = lock(&self.ledger).view(id)?;
            if told.as_ref() != Some(&view) {
                to.one(Some(&view))?;
            }
            if view.state.is_over() {
                return to.end();
            }
            told = Some(view);
            to.keep_up()?;
            drop(self.changed.wait_timeout_while(lock(&self.ledger), PROGRESS_PERIOD, |ledger| {
                ledger.is_open(id)
            }));
        }
    }

    fn admit(&self, visitor: &UnixStream, ticket: u32) -> Result<()> {
        let admission = Admission { ticket, member: self.shared.member.index() };
        Ok(frame::send(visitor, &Ok::<_, ()>(admission), Some(&self.shared.segment_file))?)
    }

    /// Until it hangs up. What it holds then is restored.
    fn serve_worker(&self, worker: &UnixStream, app: String) -> Result<()> {
        let (shared, segment) = (&self.shared, &self.shared.segment);
        let ticket = shared.last_ticket.fetch_add(1, Ordering::Relaxed) + 1;
        lock(&self.ledger).workers.push(app.clone());
        segment.ring(Urgency::Idle);
        if self.admit(worker, ticket).is_ok() {
            while self.transfer(worker).is_ok() {}
        }
        // With the ledger locked, no slot is emptied and filled again under us.
        let mut ledger = lock(&self.ledger);
        ledger.workers.iter().position(|it| *it == app).map(|at| ledger.workers.swap_remove(at));
        for (slot, state) in segment.states() {
            if matches!(state, State::Reserved { ticket: holder, .. } if holder == ticket)
                && segment.progress(slot).verdict == 0
            {
                lock(&shared.overflows).entry(slot).or_default().cause =
                    Some("its worker is gone".into());
                segment.finish(slot, Verdict::Lost, 0, Duration::ZERO, &[]);
            }
        }
        segment.ring(Urgency::Idle);
        Ok(())
    }

    fn transfer(&self, mut worker: &UnixStream) -> io::Result<()> {
        match frame::read(worker)? {
            Transfer::Input(slot) => {
                let input =
                    lock(&self.shared.overflows).get(&slot).map(|overflow| overflow.input.clone());
                worker.write_all(&input.ok_or(io::ErrorKind::InvalidData)?)
            }
            Transfer::Output { slot, len } => {
                let (mut log, mut bytes) = (Log::default(), vec![0; len.min(64 << 10)]);
                while let left @ 1.. = len - log.len() {
                    let piece = &mut bytes[..left.min(64 << 10)];
                    worker.read_exact(piece)?;
                    log.push(piece);
                }
                lock(&self.shared.overflows).entry(slot).or_default().logs[0] = log;
                worker.write_all(&[0])
            }
        }
    }
}
