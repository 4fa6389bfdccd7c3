//! The commands that visit the server.

use std::io::{self, BufWriter, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use meshd_client::control::call::Call;
use meshd_client::control::frame;

use super::{Queue, following};
use crate::exec::AttributeList;
use crate::queue::recipe::{BatchId, MAX_TASKS, Recipe, Tasks};
use crate::queue::requests::{Cancel, GetOutput, ListApps, ListBatches, ListTasks};
use crate::queue::requests::{CancelTasks, GetSynced, Resync, RetryTasks};
use crate::queue::requests::{NewVersion, Remove, Request, Retry, Scope, Submit, Wait};
use crate::queue::shared::lock;
use crate::supervise::channel::is_readable;

/// The tasks that are looked at with the ledger locked.
pub(super) const PAGE: u32 = 1024;
/// How often a waiting command is told of progress, and seen to be there.
pub(super) const PROGRESS_PERIOD: Duration = Duration::from_millis(100);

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

impl Queue {
    /// One request.
    pub(crate) fn receive(&self, scope: Scope, visitor: &UnixStream) {
        let mut replies = BufWriter::new(visitor);
        if let Err(error) = self.serve(scope, visitor, &mut replies) {
            let _ = crate::record::refuse(replies, &error);
        }
    }

    fn serve(&self, scope: Scope, visitor: &UnixStream, to: &mut Replies<'_>) -> Result<()> {
        let request = frame::read(visitor)
            .context("the queue does not know this request; run one release of mesh")?;
        // Each is unlocked before its reply is written, which may have to wait for the visitor.
        let ledger = || lock(&self.ledger);
        let name = |number| BatchId { member: scope.member, number };
        let find = |number| ledger().find(name(number));
        let is_reading = matches!(
            request,
            Request::Apps
                | Request::Batches(_)
                | Request::Wait(_)
                | Request::Tasks(_)
                | Request::Output(_)
                | Request::Synced(_)
        );
        if !is_reading {
            ledger().database.ensure_writable()?;
        }
        match request {
            Request::Submit(Submit(mut recipe)) => {
                recipe.member = self.shared.mandate.lease.as_ref().map(|_| scope.member);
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
                let listings = listings.filter(|it| scope.lists_all || it.member == scope.member);
                reply_with_list::<ListBatches, _>(to, listings)?
            }
            Request::Wait(Wait(number)) => self.wait(find(number)?, to)?,
            Request::Tasks(ListTasks { batch, only_failed }) => {
                self.list_tasks(find(batch)?, only_failed, to)?
            }
            Request::Output(GetOutput { batch, task, follows }) => {
                following::send(self, find(batch)?, task, follows, to)?
            }
            Request::Cancel(Cancel(number)) => {
                let id = find(number)?;
                let count = ledger().cancel(id)?;
                self.changed.notify_all();
                Cancel::reply(to, &count)?
            }
            Request::Retry(Retry(number)) => {
                let id = find(number)?;
                let count = ledger().retry(id)?;
                Retry::reply(to, &count)?
            }
            Request::CancelTasks(CancelTasks(number, tasks)) => {
                let id = find(number)?;
                let count = ledger().cancel_tasks(id, &tasks)?;
                self.changed.notify_all();
                CancelTasks::reply(to, &count)?
            }
            Request::RetryTasks(RetryTasks(number, tasks)) => {
                let id = find(number)?;
                let count = ledger().retry_tasks(id, &tasks)?;
                RetryTasks::reply(to, &count)?
            }
            Request::Synced(GetSynced(number)) => {
                let id = find(number)?;
                let synced = ledger().row(id)?.recipe.synced;
                GetSynced::reply(to, &synced)?
            }
            Request::Resync(Resync(number, synced)) => {
                let id = find(number)?;
                let replaced = ledger().resync(id, *synced)?;
                replaced.iter().for_each(|old| self.shared.release(&old.holds[..1]));
                Resync::reply(to, &())?
            }
            Request::Remove(Remove(number)) => {
                let id = find(number)?;
                let recipe = ledger().remove(id)?;
                let left = self.shared.remove_copies(name(number), &recipe)?;
                Remove::reply(&mut *to, &())?;
                frame::write(to, &left)?
            }
        }
        Ok(())
    }

    fn list_tasks(&self, id: u32, only_failed: bool, to: &mut Replies<'_>) -> Result<()> {
        let batch = lock(&self.ledger).row(id)?;
        for first in (0..batch.tally.tasks).step_by(PAGE as usize) {
            let indices = first..batch.tally.tasks.min(first + PAGE);
            let page = lock(&self.ledger).task_listings(&batch, indices, only_failed)?;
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
            // A copy does not change, so the command comes again.
            if lock(&self.ledger).database.ensure_writable().is_err() {
                return Ok(());
            }
            keep_up(to)?;
            drop(self.changed.wait_timeout_while(lock(&self.ledger), PROGRESS_PERIOD, |ledger| {
                ledger.is_open(id)
            }));
        }
    }
}
