//! Taking results out of the slots, deciding what runs again, and recording it.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::Result;
use mesh_core::queue::{Progress, State, Verdict};
use meshd_base::clock;
use meshd_client::queue::segment::Urgency;

use super::{Held, LEAST_AHEAD, Ledger};
use crate::queue::coordinator::News;
use crate::queue::recipe::Recipe;
use crate::queue::requests::TaskState;
use crate::queue::server::GATHER;
use crate::queue::shared::{Overflow, lock};
use crate::queue::store::{self, Entry, TaskRow};
use crate::record::Change;

/// How often a task may lose its member or its worker. It may be what kills them.
const MAX_LOSSES: u32 = 20;
/// How often one that misses its deadline runs again, where no `--retries` are given.
const OVERDUE_RETRIES: u32 = 2;
/// As `timeout` has it.
const OVERDUE_CODE: u8 = 124;
/// A shorter attempt is recorded only at its end.
const WORTH_NOTING: Duration = Duration::from_millis(10);
/// The tasks that are cleared beyond those that have started, at the most.
const MOST_AHEAD: u32 = 1 << 16;

/// The retries that come at once. Then a pause doubles, so that a passing fault does not use up all.
const PROMPT_RETRIES: u32 = 3;
const PAUSES: std::ops::Range<Duration> = Duration::from_millis(100)..Duration::from_secs(5);

/// Before the next attempt. The time that the last one took counts toward it.
fn pause(row: &TaskRow, verdict: Verdict) -> Option<Duration> {
    let doublings =
        row.failures.checked_sub(PROMPT_RETRIES + 1).filter(|_| verdict == Verdict::Exited)?;
    let pause = PAUSES.start.saturating_mul(2u32.saturating_pow(doublings)).min(PAUSES.end);
    pause.checked_sub(Duration::from_micros(row.duration_us?.unsigned_abs()))
}

/// What becomes of a task after an attempt.
fn judge(
    recipe: &Recipe,
    row: &mut TaskRow,
    verdict: Verdict,
    progress: &Progress,
    cause: Option<String>,
) {
    (row.attempts, row.member) = (row.attempts + 1, Some(progress.member));
    (row.duration_us, row.cause) = (progress.duration_us.try_into().ok(), cause);
    row.exit_code = Some(progress.exit_code).filter(|_| verdict != Verdict::Lost);
    let runs_again = match verdict {
        Verdict::Exited if progress.exit_code == 0 => return row.state = TaskState::Succeeded,
        Verdict::Exited => {
            row.failures += 1;
            row.failures <= recipe.retries.unwrap_or(0)
        }
        Verdict::Overdue => {
            let deadline = humantime::format_duration(recipe.deadline.unwrap_or_default());
            (row.exit_code, row.cause) =
                (Some(OVERDUE_CODE), Some(format!("it ran past its deadline of {deadline}")));
            row.failures += 1;
            row.failures <= recipe.retries.unwrap_or(OVERDUE_RETRIES)
        }
        Verdict::Lost | Verdict::Returned => {
            row.losses += 1;
            row.losses < MAX_LOSSES
        }
        Verdict::Hopeless => false,
    };
    row.state = if runs_again { TaskState::Pending } else { TaskState::Failed };
}

impl Ledger {
    /// Says when a running task will need another look.
    pub(super) fn collect(&mut self) -> Option<Duration> {
        let (shared, now, mut due_in) = (self.shared.clone(), clock::now(), None);
        let mut look_in = |time: Duration| due_in = Some(time.min(due_in.unwrap_or(time)));
        shared.collections.fetch_add(1, SeqCst);
        // By batch, how many tasks are taken, and the highest index among them.
        let mut taken = BTreeMap::<u32, (u32, u32)>::new();
        for (slot, state) in shared.segment.states() {
            let State::Reserved { ticket, .. } = state else { continue };
            if let Some(held) = &self.held[slot] {
                let (count, highest) = taken.entry(held.batch).or_default();
                (*count, *highest) = (*count + 1, held.row.index.max(*highest));
            }
            let progress = shared.segment.progress(slot);
            if let Some(verdict) = Verdict::from_bits(progress.verdict) {
                let mut overflow = lock(&shared.overflows).remove(&slot).unwrap_or_default();
                if progress.output_len > 0 {
                    overflow.logs[0].bytes.resize(progress.output_len.into(), 0);
                    shared.segment.read_bytes(slot, &mut overflow.logs[0].bytes);
                }
                self.conclude(slot, verdict, &progress, overflow);
                shared.segment.empty(slot, state);
                self.held[slot] = None;
                continue;
            }
            let Some(held) = self.held[slot].as_mut().filter(|held| !held.is_void) else {
                continue;
            };
            let age = if progress.began_ns == 0 {
                Duration::ZERO
            } else {
                now - mesh_core::Instant(progress.began_ns)
            };
            if !held.is_noted && age < WORTH_NOTING {
                look_in(GATHER);
            } else if !std::mem::replace(&mut held.is_noted, true) {
                let TaskRow { index, attempts, failures, losses, .. } = held.row;
                let (state, attempts, member) =
                    (TaskState::Running, attempts + 1, Some(progress.member));
                let row = TaskRow {
                    index,
                    state,
                    attempts,
                    failures,
                    losses,
                    member,
                    ..TaskRow::default()
                };
                self.unrecorded.push(Entry { batch: held.batch, row, logs: Default::default() });
            }
            // An agent kills its own. A worker keeps the slot, which it may yet write to.
            let deadline = Duration::from_nanos(shared.segment.work(slot).deadline_ns);
            if ticket != 0 && !deadline.is_zero() {
                match deadline.checked_sub(age) {
                    Some(left) => look_in(left),
                    None => {
                        let duration_us = age.as_micros().try_into().unwrap_or(0);
                        self.conclude(
                            slot,
                            Verdict::Overdue,
                            &Progress { duration_us, ..progress },
                            Overflow::default(),
                        );
                    }
                }
            }
        }
        // Enough for the next two turns, even if they take twice as many. Each task that is cleared
        // would be in doubt if we died together with an agent.
        for (batch, (count, highest)) in taken {
            let ahead = (4 * count).clamp(LEAST_AHEAD, MOST_AHEAD);
            self.open
                .entry(batch)
                .and_modify(|open| open.to_clear = open.to_clear.max(highest + ahead));
        }
        due_in
    }

    fn conclude(&mut self, slot: usize, verdict: Verdict, progress: &Progress, overflow: Overflow) {
        let Some(Held { batch, row, is_noted, is_void: is_void @ false }) = &mut self.held[slot]
        else {
            return;
        };
        let Some(open) = self.open.get_mut(batch) else { return };
        *is_void = true;
        let (mut row, Overflow { mut logs, cause, .. }) = (std::mem::take(row), overflow);
        if verdict == Verdict::Returned {
            row.state = TaskState::Pending;
        } else {
            judge(&open.batch.recipe, &mut row, verdict, progress, cause);
        }
        if verdict == Verdict::Returned {
            open.ready.push_front(row.clone());
        } else if !row.state.is_done() {
            let at = pause(&row, verdict).map(|pause| Instant::now() + pause);
            self.to_retry.push((*batch, row.clone(), at));
        }
        if verdict != Verdict::Returned || *is_noted {
            logs.iter_mut().for_each(|log| log.trim());
            self.unrecorded.push(Entry { batch: *batch, row, logs });
        }
    }

    /// What cannot be written is kept for the next time.
    pub(super) fn record(&mut self) -> Result<()> {
        let collection = self.shared.collections.load(SeqCst);
        // In the table's order. A task's own entries keep theirs.
        self.unrecorded.sort_by_key(|entry| (entry.batch, entry.row.index));
        self.record_some()?;
        while !self.unrecorded.is_empty() {
            self.record_some()?;
        }
        self.shared.recorded.store(collection, SeqCst);
        for (batch, row, at) in self.to_retry.drain(..) {
            self.open.entry(batch).and_modify(|open| match at {
                Some(at) => _ = open.resting.insert((at, row.index), row),
                None => open.ready.push_front(row),
            });
            self.shared.segment.ring(Urgency::Idle);
        }
        Ok(())
    }

    /// As many entries as one change takes, with all else that has to be stored.
    fn record_some(&mut self) -> Result<()> {
        let (mut change, mut tallies, mut count) = (Change::default(), BTreeMap::new(), 0);
        while let Some(entry) = self.unrecorded.get(count).filter(|_| !change.is_full()) {
            store::put_task(&mut change, entry);
            let tally = tallies.entry(entry.batch).or_insert_with(|| self.open[&entry.batch].tally);
            tally.succeeded += u32::from(entry.row.state == TaskState::Succeeded);
            tally.failed += u32::from(entry.row.state == TaskState::Failed);
            count += 1;
        }
        tallies.iter().for_each(|(&id, &tally)| store::put_tally(&mut change, id, tally));
        for open in self.open.values().filter(|open| open.has_more_to_clear()) {
            store::clear(&mut change, open.batch.id, open.to_clear);
        }
        let agents = lock(&self.shared.agents);
        let version =
            Some(agents.version).filter(|&it| it != self.shared.stored_agents.load(SeqCst));
        if version.is_some() {
            store::put_agents(&mut change, agents.own.iter().chain(&agents.inherited));
        }
        drop(agents);
        if change.is_empty() {
            return Ok(());
        }
        self.database.write(change)?;

        self.quiet_since = Some(Instant::now());
        if let Some(version) = version {
            self.shared.stored_agents.store(version, SeqCst);
            self.shared.coordinator.send(News::Filled);
        }
        for open in self.open.values_mut().filter(|open| open.has_more_to_clear()) {
            if open.ready.front().is_some_and(|row| row.index >= open.cleared) {
                self.shared.segment.ring(Urgency::Idle);
            }
            open.cleared = open.to_clear;
        }
        for entries in self.unrecorded[..count].chunk_by(|a, b| a.batch == b.batch) {
            let ended = || entries.iter().filter(|it| it.row.state != TaskState::Running);
            let followers =
                &mut self.open.get_mut(&entries[0].batch).expect("it was counted").followers;
            followers.retain(|follower| ended().all(|it| follower.send(it.row.index).is_ok()));
        }
        self.unrecorded.drain(..count);
        for (id, tally) in tallies {
            self.open.entry(id).and_modify(|open| open.tally = tally);
            if tally.left() == 0 {
                self.close(id);
            }
        }
        Ok(())
    }
}
