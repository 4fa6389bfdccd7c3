//! Cancelling and retrying single tasks.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use mesh_core::Capabilities;
use meshd_client::queue::segment::Urgency;

use super::Ledger;
use crate::queue::coordinator::News;
use crate::queue::recipe::Recipe;
use crate::queue::requests::TaskState;
use crate::queue::store::{self, BatchRow, Entry, Tally, TaskRow};
use crate::record::Change;

/// The cause by which a failed task is known to be cancelled.
const CANCELLED: &str = "it was cancelled";

impl TaskRow {
    pub(super) fn is_cancelled(&self) -> bool {
        self.state == TaskState::Failed && self.cause.as_deref() == Some(CANCELLED)
    }
}

impl Ledger {
    /// By index, the rows of the tasks that users call so.
    fn named(&self, batch: &BatchRow, tasks: &[u64]) -> Result<BTreeMap<u32, TaskRow>> {
        let row = |&task: &u64| {
            let index = batch.recipe.tasks.index(task).filter(|&it| it < batch.tally.tasks);
            let index = index.with_context(|| {
                format!("the batch has no task {task}; see `mesh queue list BATCH`")
            })?;
            Ok((index, self.database.tasks(batch.id, index..index + 1)?.remove(0)))
        };
        tasks.iter().map(row).collect()
    }

    fn store(
        &mut self,
        id: u32,
        rows: &BTreeMap<u32, TaskRow>,
        tally: Tally,
        recipe: &Recipe,
    ) -> Result<()> {
        let mut change = Change::default();
        rows.values().for_each(|row| store::put_state(&mut change, id, row));
        store::put_tally(&mut change, id, tally);
        store::put_recipe(&mut change, id, recipe)?;
        self.database.write(change)?;
        self.open.entry(id).and_modify(|open| open.tally = tally);
        Ok(())
    }

    /// Returns how many had not ended.
    pub(in crate::queue::server) fn cancel_tasks(&mut self, id: u32, tasks: &[u64]) -> Result<u32> {
        self.withdraw(|batch| batch == id);
        self.shared.segment.ring(Urgency::Idle);
        self.catch_up()?;
        let batch = self.row(id)?;
        let mut rows = self.named(&batch, tasks)?;
        rows.retain(|_, row| !row.state.is_done() && self.is_open(id));
        let (status, mut slots) = (self.shared.daemon.status()?, Vec::new());
        for (slot, held) in self.running(id) {
            let Some(row) = rows.get_mut(&held.index) else { continue };
            let member = self.shared.segment.progress(slot).member;
            let is_able =
                status.members.get(member as usize).is_none_or(|it| it.has(Capabilities::ADOPTION));
            ensure!(
                is_able,
                "member {member} is too old to end one task alone; cancel the whole batch"
            );
            (row.attempts, row.member) = (held.attempts + 1, Some(member));
            slots.push((slot, held.index));
        }
        for &(slot, index) in &slots {
            let row = TaskRow { state: TaskState::Running, ..rows[&index].clone() };
            self.unrecorded.push(Entry { batch: id, row, logs: self.logs_so_far(slot) });
        }
        self.record()?;
        rows.values_mut()
            .for_each(|row| (row.state, row.cause) = (TaskState::Failed, Some(CANCELLED.into())));
        let count = u32::try_from(rows.len())?;
        let tally = Tally { failed: batch.tally.failed + count, ..batch.tally };
        self.store(
            id,
            &rows,
            tally,
            &Recipe { cancelled: batch.recipe.cancelled + count, ..batch.recipe },
        )?;

        for (slot, index) in slots {
            self.held[slot].iter_mut().for_each(|held| held.is_void = true);
            self.shared.coordinator.send(News::Cancelled { slot, batch: id, index });
        }
        let Some(open) = self.open.get_mut(&id) else { return Ok(0) };
        open.ready.retain(|row| !rows.contains_key(&row.index));
        open.resting.retain(|(_, index), _| !rows.contains_key(index));
        open.followers.retain(|follower| rows.keys().all(|&index| follower.send(index).is_ok()));
        if tally.left() == 0 {
            self.close(id);
        }
        Ok(count)
    }

    /// Returns how many had failed or were cancelled.
    pub(in crate::queue::server) fn retry_tasks(&mut self, id: u32, tasks: &[u64]) -> Result<u32> {
        self.catch_up()?;
        let batch = self.row(id)?;
        ensure!(!batch.is_cancelled, "the whole batch was given up; retry it with no task named");
        let mut rows = self.named(&batch, tasks)?;
        rows.retain(|_, row| row.state == TaskState::Failed);
        if rows.is_empty() {
            return Ok(0);
        } else if !self.is_open(id) {
            self.check_room()?;
        }
        let count = u32::try_from(rows.len())?;
        let revived = u32::try_from(rows.values().filter(|it| it.is_cancelled()).count())?;
        rows.values_mut().for_each(|row| (row.state, row.cause) = (TaskState::Pending, None));
        let tally = Tally { failed: batch.tally.failed - count, ..batch.tally };
        self.store(
            id,
            &rows,
            tally,
            &Recipe { cancelled: batch.recipe.cancelled - revived, ..batch.recipe },
        )?;
        if self.is_open(id) {
            self.rewind(id);
        } else {
            self.take_up(id, false)?;
        }
        Ok(count)
    }
}
