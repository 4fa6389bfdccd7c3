//! Keeping some tasks of every batch in the slots, so that those that no member can run hold up no other.

use std::collections::HashMap;
use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::Result;
use mesh_core::queue::{INLINE, MAX_SLOTS, Processors, State, Work};
use meshd_base::clock;

use super::{Held, LEAST_AHEAD, Ledger, Open};
use crate::queue::coordinator::News;
use crate::queue::recipe::{Batch, Tasks};
use crate::queue::requests::TaskState;
use crate::queue::shared::{Overflow, lock};
use crate::queue::store::{Database, TaskRow};

/// A batch's present tasks: enough for its takers until the next filling.
const FOR_PROCESSES: usize = 256;
const FOR_WORKERS: usize = 8192;
/// Of long inputs that a batch adds in one filling.
const LONG_INPUTS: usize = 64;
/// The rows that are read at once, and in a turn for one batch.
const WINDOW: u32 = 256;
const WINDOWS: usize = 256;

pub(in crate::queue::server) fn input_of(
    database: &mut Database,
    id: u32,
    tasks: &Tasks,
    index: u32,
    into: &mut Vec<u8>,
) -> Result<()> {
    into.clear();
    match tasks {
        Tasks::Array(_) => write!(into, "{}", tasks.number(index))?,
        Tasks::Lines => into.extend(database.line(id, index)?),
        Tasks::Grid(_) => {
            let words: Vec<_> =
                tasks.point(index).iter().map(|(name, value)| format!("{name}={value}")).collect();
            into.extend(words.join(" ").bytes());
        }
    }
    Ok(())
}

pub(super) fn work(batch: &Batch, row: &TaskRow, input: &[u8], added_ns: u64) -> Result<Work> {
    let (recipe, nanos) = (&batch.recipe, |time: Option<Duration>| {
        u64::try_from(time.unwrap_or_default().as_nanos())
    });
    Ok(Work {
        batch: batch.id,
        index: row.index,
        number: recipe.tasks.number(row.index),
        deadline_ns: nanos(recipe.deadline)?,
        estimate_ns: nanos(recipe.estimate)?,
        added_ns,
        priority: recipe.priority,
        input_len: input.len().try_into()?,
        attempt: row.attempts + 1,
        app: batch.app,
        flags: u8::from(recipe.is_reliable || row.attempts > 0) * Work::NEEDS_RELIABLE
            + u8::from(batch.has_command) * Work::HAS_COMMAND,
        avoids: row.member.map_or(0, |member| member + 1).try_into()?,
    })
}

impl Open {
    pub(super) fn has_more_to_clear(&self) -> bool {
        self.cleared < self.to_clear.min(self.tally.tasks)
    }

    /// Readies those that have had their pause, and says when the next has.
    fn wake(&mut self, now: Instant) -> Option<Duration> {
        while let Some(first) = self.resting.first_entry().filter(|first| first.key().0 <= now) {
            self.ready.push_front(first.remove());
        }
        self.resting.first_key_value().map(|((at, _), _)| *at - now)
    }

    /// Says whether it read as many as it was asked to, or all that there are.
    fn read_ahead(&mut self, database: &Database, wanted: usize) -> Result<bool> {
        for _ in 0..WINDOWS {
            if self.ready.len() >= wanted || self.cursor == self.tally.tasks {
                return Ok(true);
            }
            let end = self.tally.tasks.min(self.cursor + WINDOW);
            for row in database.tasks(self.batch.id, self.cursor..end)? {
                match row.state {
                    _ if !self.skipped.is_empty() && self.skipped.remove(&row.index) => {}
                    TaskState::Pending | TaskState::Running => self.ready.push_back(row),
                    _ => {}
                }
            }
            self.cursor = end;
        }
        Ok(false)
    }
}

impl Ledger {
    /// Says when there will be more to fill even if nothing is taken.
    pub(super) fn fill(&mut self) -> Result<Option<Duration>> {
        let shared = self.shared.clone();
        // By batch: its present tasks, and those of them with long inputs.
        let mut present = HashMap::<u32, (usize, usize)>::new();
        for (slot, _) in
            shared.segment.states().filter(|(_, state)| matches!(state, State::Present { .. }))
        {
            let (work, counts) = (shared.segment.work(slot), &mut present);
            let (all, long) = counts.entry(work.batch).or_default();
            (*all, *long) = (*all + 1, *long + usize::from(work.input_len as usize > 16 * INLINE));
        }
        let fair_share = (MAX_SLOTS as usize / 2 / self.open.len().max(1)).max(1);
        let mut order: Vec<_> = self.open.values_mut().filter(|it| !it.is_blocked).collect();
        order.sort_by_key(|open| std::cmp::Reverse(open.batch.recipe.priority));

        let (mut slot, mut input, mut due_in, before) = (0, Vec::new(), None, self.serial);
        let now = clock::now().0;
        let filled = order.into_iter().try_for_each(|open| -> Result<()> {
            let batch = open.batch.clone();
            let quota = if self.workers.iter().any(|(app, _)| *app == batch.recipe.app) {
                FOR_WORKERS
            } else {
                FOR_PROCESSES
            };
            let (there, mut long) = present.get(&batch.id).copied().unwrap_or_default();
            let wanted = quota.min(fair_share).saturating_sub(there);
            due_in = due_in.into_iter().chain(open.wake(Instant::now())).min();
            if !open.read_ahead(&self.database, wanted)? {
                due_in = Some(Duration::ZERO);
            }
            // No task has started near it if those before it were cancelled.
            if let Some(row) =
                open.ready.front().filter(|it| there == 0 && it.index >= open.cleared)
            {
                open.to_clear = open.to_clear.max(row.index + LEAST_AHEAD);
            }
            for _ in 0..wanted {
                slot += self.held[slot..].iter().take_while(|held| held.is_some()).count();
                let Some(row) = open.ready.front().filter(|row| {
                    row.index < open.cleared && slot < MAX_SLOTS as usize && long < LONG_INPUTS
                }) else {
                    break;
                };
                input_of(&mut self.database, batch.id, &batch.recipe.tasks, row.index, &mut input)?;
                let work = work(&batch, row, &input, now)?;
                if input.len() > INLINE {
                    long += usize::from(input.len() > 16 * INLINE);
                    lock(&shared.overflows)
                        .insert(slot, Overflow { input: input.clone(), ..Overflow::default() });
                }
                if slot == self.held.len() {
                    self.held.push(None);
                    shared.segment.set_used(self.held.len());
                }
                self.held[slot] = open.ready.pop_front().map(|row| Held {
                    batch: batch.id,
                    row,
                    is_noted: false,
                    is_void: false,
                });
                self.serial = self.serial.checked_add(1).unwrap_or(1);
                shared.segment.fill(slot, self.serial, work, &input);
            }
            Ok(())
        });
        while self.held.pop_if(|last| last.is_none()).is_some() {}
        shared.segment.set_used(self.held.len());
        if self.serial != before
            || self.open.is_empty() && shared.segment.processors() != Processors::default()
        {
            self.announce();
        }
        filled.map(|()| due_in)
    }

    /// Takes the present tasks back, so that none starts.
    pub(super) fn withdraw(&mut self, of: impl Fn(u32) -> bool) {
        let shared = self.shared.clone();
        for (slot, state) in
            shared.segment.states().filter(|(_, state)| matches!(state, State::Present { .. }))
        {
            if let Some(held) =
                self.held[slot].take_if(|held| of(held.batch) && shared.segment.empty(slot, state))
            {
                lock(&shared.overflows).remove(&slot);
                self.open.entry(held.batch).and_modify(|open| open.ready.push_front(held.row));
            }
        }
    }

    pub(super) fn announce(&self) {
        let tables = self.catalog.tables();
        let processors = self.open.values().map(|open| match open.batch.recipe.gpus {
            Some(0) => Processors::CPU.0,
            Some(_) => Processors::CUDA.0,
            None => {
                let versions =
                    tables.versions_of(open.batch.app).map(|(_, it)| it.plan_class.processors.0);
                versions.reduce(|all, one| all | one).unwrap_or(Processors::ANY.0)
            }
        });
        self.shared.segment.announce(Processors(processors.fold(0, |all, one| all | one)));
        self.shared.coordinator.send(News::Filled);
    }
}
