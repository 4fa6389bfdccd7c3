//! Batches and tasks as users see them.

use std::ops::Range;

use anyhow::Result;
use mesh_core::job::Owner;
use mesh_core::queue::State;

use super::Ledger;
use super::filling::input_of;
use crate::after;
use crate::queue::requests::{BatchListing, BatchState, TaskListing, TaskState};
use crate::queue::shared::lock;
use crate::queue::store::{BatchRow, TaskRow};

/// Of an input or a command. A message has to hold them, escaped.
const SHOWN: usize = 4096;

impl Ledger {
    /// Its tasks that somebody holds, each with its slot.
    pub(in crate::queue::server) fn running(
        &self,
        id: u32,
    ) -> impl Iterator<Item = (usize, &TaskRow)> {
        let reserved = self
            .shared
            .segment
            .states()
            .filter(|(_, state)| matches!(state, State::Reserved { .. }));
        reserved.filter_map(move |(slot, _)| {
            self.held[slot]
                .as_ref()
                .filter(|held| held.batch == id && !held.is_void)
                .map(|held| (slot, &held.row))
        })
    }

    pub(in crate::queue::server) fn listing(&self, id: u32) -> Result<BatchListing> {
        let BatchRow { recipe, attributes, submitted, tally, is_cancelled, .. } = self.row(id)?;
        let open = self.open.get(&id);
        let verdicts =
            || self.running(id).map(|(slot, _)| self.shared.segment.progress(slot).verdict);
        let running = open.map_or(0, |_| verdicts().map(|verdict| u32::from(verdict == 0)).sum());
        let cancelled = if is_cancelled { tally.left() } else { 0 };
        let why = open.and_then(|open| {
            let is_for_workers = !open.batch.has_command
                && self.catalog.tables().versions_of(open.batch.app).next().is_none();
            let mut workers = self.workers.iter().filter(|(app, _)| *app == recipe.app).peekable();
            let unserved = (is_for_workers && workers.peek().is_none()).then(|| {
                format!("app {} has no command and no worker; see `mesh queue app add`", recipe.app)
            });
            let members = self.catalog.tables().members_for(id);
            let elsewhere = (is_for_workers && !workers.any(|(_, member)| members.contains(*member)))
                .then(|| "the app's workers are on members that --on leaves out".into());
            let in_doubt = self.doubt_about(&open.batch).filter(|_| open.floor > 0 && running == 0).map(|member| {
                format!("member {member} has yet to answer, and has its --grace to end the tasks that it had")
            });
            self.trouble
                .clone()
                .or(open.is_blocked.then(|| format!("it is {}", after::describe(&recipe.after))))
                .or(unserved).or(elsewhere).or(in_doubt)
                .or_else(|| lock(&self.shared.whys).get(&id).cloned().filter(|_| running == 0))
        });
        let unmet = recipe.verdict.clone().and_then(Result::err);
        let failed = tally.failed - recipe.cancelled;
        let (mut command, mut room) = (attributes.command(Owner::Job), SHOWN);
        for word in &mut command {
            word.truncate(word.floor_char_boundary(room));
            room = room.saturating_sub(word.len() + 1);
        }
        command.truncate(SHOWN);
        let name = recipe.batch_id(id, self.shared.member);
        Ok(BatchListing {
            id: name.to_string(),
            member: name.member,
            state: match (open, open.and_then(|_| verdicts().next())) {
                (Some(_), None) => BatchState::Waiting,
                (Some(_), _) => BatchState::Running,
                (None, _) if unmet.is_some() => BatchState::Failed,
                (None, _) if is_cancelled => BatchState::Cancelled,
                (None, _) if tally.left() > 0 => BatchState::Waiting,
                (None, _) if failed > 0 => BatchState::Failed,
                (None, _) if recipe.cancelled > 0 => BatchState::Cancelled,
                (None, _) => BatchState::Succeeded,
            },
            kept: recipe.kept.paths().map(|path| path.display().to_string()).collect(),
            after: recipe.after.iter().map(|it| it.id.clone()).collect(),
            app: recipe.app,
            priority: recipe.priority,
            tasks: tally.tasks,
            pending: (tally.left() - cancelled).saturating_sub(running),
            running,
            succeeded: tally.succeeded,
            failed,
            cancelled: cancelled + recipe.cancelled,
            why: why.or(unmet),
            name: recipe.name,
            submitted,
            command,
        })
    }

    pub(in crate::queue::server) fn task_listings(
        &mut self,
        batch: &BatchRow,
        indices: Range<u32>,
        only_failed: bool,
    ) -> Result<Vec<TaskListing>> {
        let (tasks, mut input) = (&batch.recipe.tasks, Vec::new());
        let mut rows = self.database.tasks(batch.id, indices.clone())?;
        // The disk hears of an attempt's start late, and of a server's death never.
        rows.iter_mut()
            .filter(|row| row.state == TaskState::Running)
            .for_each(|row| row.state = TaskState::Pending);
        for (slot, held) in self.running(batch.id).filter(|(_, row)| indices.contains(&row.index)) {
            let (index, attempts, member) =
                (held.index, held.attempts + 1, Some(self.shared.segment.progress(slot).member));
            rows[(index - indices.start) as usize] = TaskRow {
                index,
                state: TaskState::Running,
                attempts,
                member,
                ..TaskRow::default()
            };
        }
        let rows = rows
            .into_iter()
            .filter(|row| !only_failed || row.state == TaskState::Failed && !row.is_cancelled());
        let listings = rows.map(|row| {
            input_of(&mut self.database, batch.id, tasks, row.index, &mut input)?;
            Ok(TaskListing {
                task: tasks.number(row.index),
                input: String::from_utf8_lossy(&input[..input.len().min(SHOWN)]).into(),
                state: if batch.is_cancelled && !row.state.is_done() || row.is_cancelled() {
                    TaskState::Cancelled
                } else {
                    row.state
                },
                attempts: row.attempts,
                member: row.member,
                exit_code: row.exit_code,
                duration_s: row.duration_us.map(|micros| micros as f64 / 1e6),
                cause: row.cause,
            })
        });
        listings.collect()
    }
}
