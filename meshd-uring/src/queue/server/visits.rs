//! The server's visitors: commands, and workers.

use std::io::{self, BufWriter, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use mesh_core::queue::{State, Verdict};
use meshd_client::control::call::{self, Call};
use meshd_client::control::protocol::ListNames;
use meshd_client::control::{Daemon, frame};
use meshd_client::queue::segment::Urgency;
use meshd_client::queue::server::{self, Admission, Greeting, Transfer};

use super::{Queue, following};
use crate::exec::AttributeList;
use crate::queue::log::Log;
use crate::queue::recipe::{MAX_TASKS, Recipe, Tasks};
use crate::queue::requests::{BatchListing, Cancel, GetOutput, ListApps, ListBatches, ListTasks};
use crate::queue::requests::{GetSynced, Resync};
use crate::queue::requests::{NewVersion, ReachServer, Remove, Request, Retry, Submit, Wait};
use crate::queue::shared::lock;
use crate::queue::store;
use crate::supervise::channel::is_readable;
use crate::supervise::retry_briefly;

/// The tasks that are looked at with the ledger locked.
pub(super) const PAGE: u32 = 1024;
/// How often a waiting command is told of progress, and seen to be there.
pub(super) const PROGRESS_PERIOD: Duration = Duration::from_millis(100);

/// In a helper of the daemon: hands its stream to the server. It first reports whether there is a
/// queue, so that looking makes none.
pub(crate) fn forward(daemon: &Daemon, stream: &UnixStream, makes: bool) -> Result<()> {
    let is_there = makes || Path::new(&daemon.stock()?.state_dir).join(store::FILE).exists();
    let server = is_there.then(|| retry_briefly(|| server::visit(daemon))).transpose()?;
    ReachServer::reply(stream, &is_there)?;
    if let Some(server) = server {
        frame::send(&*server, &Greeting::Forwarded, Some(&stream.try_clone()?.into()))?;
    }
    Ok(())
}

/// Those of this member's queue that have work left. It starts no server.
pub(crate) fn open_batches(daemon: &Daemon) -> Result<Vec<BatchListing>> {
    if !daemon.call(&ListNames)?.iter().any(|name| name == server::NAME) {
        return Ok(Vec::new());
    }
    let server = server::visit(daemon)?;
    server.set_read_timeout(Some(Duration::from_secs(2)))?;
    frame::write(&*server, &Greeting::Forwarded)?;
    ListBatches { only_open: true }.send(&*server)?;
    Ok(call::items::<ListBatches, _>(&*server).collect::<Result<_, _>>()?)
}

/// Replies wait here until they are flushed.
pub(super) type Replies<'a> = BufWriter<&'a UnixStream>;

/// Sends what there is, and fails if the visitor has left.
pub(super) fn keep_up(to: &mut Replies<'_>) -> Result<()> {
    ensure!(!is_readable(to.get_ref()), "the visitor has left");
    Ok(to.flush()?)
}

fn reply_with_list<C: Call<Reply = Option<T>>, T>(
    to: &mut Replies<'_>,
    items: impl IntoIterator<Item = T>,
) -> io::Result<()> {
    items.into_iter().map(Some).chain([None]).try_for_each(|item| C::reply(&mut *to, &item))
}

pub(super) fn receive(queue: Result<Arc<Queue>, String>, visitor: &UnixStream) {
    let Ok((greeting, passed)) = frame::receive(visitor) else { return };
    let passed = passed.map(UnixStream::from);
    let visitor = passed.as_ref().unwrap_or(visitor);
    let mut replies = BufWriter::new(visitor);
    let served = queue.map_err(anyhow::Error::msg).and_then(|queue| match greeting {
        Greeting::Forwarded => queue.serve(visitor, &mut replies),
        Greeting::Look => queue.admit(visitor, 0),
        Greeting::Work(app) => queue.serve_worker(visitor, app),
    });
    if let Err(error) = served {
        let _ = call::refuse(replies, error);
    }
}

impl Queue {
    fn serve(&self, visitor: &UnixStream, to: &mut Replies<'_>) -> Result<()> {
        let request = frame::read(visitor)
            .context("the queue does not know this request; run one release of mesh")?;
        // Each is unlocked before its reply is written, which may have to wait for the visitor.
        let ledger = || lock(&self.ledger);
        match request {
            Request::Submit(Submit(recipe)) => {
                let submitted = self.submit(&recipe, visitor);
                let id = submitted.inspect_err(|_| self.shared.remove_snapshot(&recipe))?;
                let listing = ledger().listing(id)?;
                Submit::reply(to, &listing)?
            }
            Request::AddVersion(new) => {
                ledger().add_version(&new)?;
                NewVersion::reply(to, &())?
            }
            Request::Apps => {
                let apps = ledger().apps()?;
                reply_with_list::<ListApps, _>(to, apps)?
            }
            Request::Batches(ListBatches { only_open }) => {
                let ids = ledger().database.batches(only_open)?;
                let listings = ids.into_iter().filter_map(|id| ledger().listing(id).ok());
                reply_with_list::<ListBatches, _>(to, listings)?
            }
            Request::Wait(Wait(id)) => self.wait(id, to)?,
            Request::Tasks(request) => self.list_tasks(&request, to)?,
            Request::Output(GetOutput { batch, task, follows }) => {
                following::send(self, batch, task, follows, to)?
            }
            Request::Cancel(Cancel(id)) => {
                let count = ledger().cancel(id)?;
                self.changed.notify_all();
                Cancel::reply(to, &count)?
            }
            Request::Retry(Retry(id)) => {
                let count = ledger().retry(id)?;
                Retry::reply(to, &count)?
            }
            Request::Synced(GetSynced(id)) => {
                let synced = ledger().row(id)?.recipe.synced;
                GetSynced::reply(to, &synced)?
            }
            Request::Resync(Resync(id, synced)) => {
                let replaced = ledger().resync(id, *synced)?;
                replaced.iter().for_each(|old| self.shared.release(&old.holds[..1]));
                Resync::reply(to, &())?
            }
            Request::Remove(Remove(id)) => {
                let recipe = ledger().remove(id)?;
                let left = self.shared.remove_copies(id, &recipe)?;
                Remove::reply(&mut *to, &())?;
                frame::write(to, &left)?
            }
        }
        Ok(())
    }

    fn list_tasks(&self, request: &ListTasks, to: &mut Replies<'_>) -> Result<()> {
        let batch = lock(&self.ledger).row(request.batch)?;
        for first in (0..batch.tally.tasks).step_by(PAGE as usize) {
            let indices = first..batch.tally.tasks.min(first + PAGE);
            let page = lock(&self.ledger).task_listings(&batch, indices, request.only_failed)?;
            for task in page {
                ListTasks::reply(&mut *to, &Some(task))?;
            }
            keep_up(to)?;
        }
        Ok(ListTasks::reply(to, &None)?)
    }

    fn submit(&self, recipe: &Recipe, mut from: &UnixStream) -> Result<u32> {
        let attributes = AttributeList(frame::read_block(&mut from)?);
        if recipe.snapshot.is_some() && recipe.synced.is_none() {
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

    fn wait(&self, id: u32, to: &mut Replies<'_>) -> Result<()> {
        let mut told = None;
        loop {
            let listing = lock(&self.ledger).listing(id)?;
            if told.as_ref() != Some(&listing) {
                Wait::reply(&mut *to, &Some(listing.clone()))?;
            }
            if listing.state.is_over() {
                return Ok(Wait::reply(to, &None)?);
            }
            told = Some(listing);
            keep_up(to)?;
            drop(self.changed.wait_timeout_while(lock(&self.ledger), PROGRESS_PERIOD, |ledger| {
                ledger.is_open(id)
            }));
        }
    }

    fn admit(&self, visitor: &UnixStream, ticket: u32) -> Result<()> {
        let admission = Admission { ticket, member: self.shared.member.index() };
        Ok(Greeting::reply_at_once(visitor, &admission, Some(&self.shared.segment_file))?)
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
