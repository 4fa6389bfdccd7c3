//! Sending a batch's output: what is recorded, what its running tasks have written, and what follows.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::mpsc::RecvTimeoutError;
use std::time::Instant;

use anyhow::{Context, Result};
use meshd_client::control::call::Call;
use meshd_client::control::frame;

use super::Queue;
use super::visits::{PAGE, PROGRESS_PERIOD, Replies, keep_up};
use crate::exec::Stream;
use crate::queue::log::Log;
use crate::queue::requests::{GetOutput, Piece};
use crate::queue::shared::lock;
use crate::queue::store::BatchRow;

struct Follower<'a, 'b> {
    queue: &'a Queue,
    batch: BatchRow,
    indices: Range<u32>,
    to: &'a mut Replies<'b>,
    /// Of tasks that are not done: the attempt, and how much of each stream has gone.
    sent: HashMap<u32, (u32, [usize; 2])>,
    /// A bit for each task that was sent as done.
    was_done: Vec<u64>,
}

pub(super) fn send(
    queue: &Queue,
    id: u32,
    task: Option<u64>,
    follows: bool,
    to: &mut Replies<'_>,
) -> Result<()> {
    let batch = lock(&queue.ledger).row(id)?;
    let one = task.map(|number| {
        let index = batch.recipe.tasks.index(number).filter(|&index| index < batch.tally.tasks);
        index.with_context(|| {
            let name = batch.recipe.batch_id(id, queue.shared.member);
            format!("the batch has no task {number}; see `mesh queue list {name}`")
        })
    });
    let indices = one.transpose()?.map_or(0..batch.tally.tasks, |index| index..index + 1);
    let recorded = follows.then(|| lock(&queue.ledger).follow(id)).flatten();
    let was_done = vec![0; indices.len().div_ceil(64)];
    let mut follower = Follower { queue, batch, indices, to, sent: HashMap::new(), was_done };

    let mut left = follower.send_recorded()?;
    follower.send_live(recorded.is_some())?;
    let mut look_at = Instant::now();
    while let Some(recorded) = recorded.as_ref().filter(|_| left > 0) {
        match recorded.recv_timeout(look_at.saturating_duration_since(Instant::now())) {
            Ok(index) => left -= usize::from(follower.send_attempt(index)?),
            Err(RecvTimeoutError::Disconnected) => break,
            Err(RecvTimeoutError::Timeout) => {}
        }
        if Instant::now() >= look_at {
            follower.send_live(true)?;
            keep_up(follower.to)?;
            look_at = Instant::now() + PROGRESS_PERIOD;
        }
    }
    Ok(GetOutput::reply(follower.to, &None)?)
}

impl Follower<'_, '_> {
    fn bit(&self, index: u32) -> (usize, u64) {
        let at = (index - self.indices.start) as usize;
        (at / 64, 1 << (at % 64))
    }

    /// Returns how many tasks are not done.
    fn send_recorded(&mut self) -> Result<usize> {
        let mut left = self.indices.len();
        for first in self.indices.clone().step_by(PAGE as usize) {
            let rows = lock(&self.queue.ledger)
                .database
                .tasks(self.batch.id, first..self.indices.end.min(first + PAGE))?;
            for row in rows.iter().filter(|row| row.attempts > 0) {
                left -= usize::from(self.send_attempt(row.index)?);
            }
        }
        Ok(left)
    }

    /// The rest of a task's last recorded attempt. Says whether that has just made it done.
    fn send_attempt(&mut self, index: u32) -> Result<bool> {
        if !self.indices.contains(&index) {
            return Ok(false);
        }
        let (word, bit) = self.bit(index);
        let ledger = lock(&self.queue.ledger);
        let row = ledger.database.tasks(self.batch.id, index..index + 1)?.remove(0);
        let logs = ledger.database.logs(self.batch.id, index)?;
        drop(ledger);
        let is_stale = self.sent.get(&index).is_some_and(|&(attempt, _)| attempt > row.attempts);
        if self.was_done[word] & bit != 0 || is_stale {
            return Ok(false);
        }
        let pieces = self.news_of(index, row.attempts, &logs, false);
        self.send_pieces(index, pieces)?;
        if row.state.is_done() {
            self.sent.remove(&index);
            self.was_done[word] |= bit;
        }
        Ok(row.state.is_done())
    }

    fn send_live(&mut self, whole_lines: bool) -> Result<()> {
        let (queue, mut news) = (self.queue, Vec::new());
        let (ledger, overflows) = (lock(&queue.ledger), lock(&queue.shared.overflows));
        for (slot, row) in ledger.running(self.batch.id) {
            if let Some(overflow) =
                overflows.get(&slot).filter(|_| self.indices.contains(&row.index))
            {
                let among_others = whole_lines && self.indices.len() > 1;
                news.push((
                    row.index,
                    self.news_of(row.index, row.attempts + 1, &overflow.logs, among_others),
                ));
            }
        }
        drop((ledger, overflows));
        news.sort_by_key(|&(index, _)| index);
        news.into_iter().try_for_each(|(index, pieces)| self.send_pieces(index, pieces))
    }

    /// What has not gone yet, which now counts as gone.
    fn news_of(
        &mut self,
        index: u32,
        attempt: u32,
        logs: &[Log; 2],
        whole_lines: bool,
    ) -> [Vec<u8>; 2] {
        let sent = self.sent.entry(index).or_default();
        if sent.0 != attempt {
            *sent = (attempt, [0; 2]);
        }
        [0, 1].map(|stream| {
            let (log, sent) = (&logs[stream], &mut sent.1[stream]);
            let mut news = log.since(*sent);
            let unended =
                news.iter().rev().take_while(|byte| whole_lines && !b"\n\r".contains(byte)).count();
            news.truncate(news.len() - unended);
            *sent = (log.len() - unended).max(*sent);
            news
        })
    }

    fn send_pieces(&mut self, index: u32, pieces: [Vec<u8>; 2]) -> Result<()> {
        for (stream, bytes) in
            [Stream::Out, Stream::Err].into_iter().zip(pieces).filter(|it| !it.1.is_empty())
        {
            let task = self.batch.recipe.tasks.number(index);
            GetOutput::reply(&mut *self.to, &Some(Piece { task, stream }))?;
            frame::write_block(&mut *self.to, &bytes)?;
        }
        Ok(())
    }
}
