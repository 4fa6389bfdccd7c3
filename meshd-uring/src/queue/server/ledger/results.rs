//! Taking results out of the slots, deciding what runs again, and recording it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use mesh_core::queue::{Progress, State, Verdict};
use meshd_base::clock;

use super::{Held, Ledger};
use crate::queue::recipe::Recipe;
use crate::queue::requests::TaskState;
use crate::queue::server::GATHER;
use crate::queue::shared::{Overflow, lock};
use crate::queue::store::{Entry, TaskRow};

/// How often a task may lose its member or its worker. It may be what kills them.
const MAX_LOSSES: u32 = 20;
/// How often one that misses its deadline runs again, where no `--retries` are given.
const OVERDUE_RETRIES: u32 = 2;
/// As `timeout` has it.
const OVERDUE_CODE: u8 = 124;
/// A shorter attempt is recorded only at its end.
const WORTH_NOTING: Duration = Duration::from_millis(10);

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
        for (slot, state) in shared.segment.states() {
            let State::Reserved { ticket, .. } = state else { continue };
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
        match pause(&row, verdict) {
            _ if row.state.is_done() => {}
            Some(pause) => {
                _ = open.resting.insert((Instant::now() + pause, row.index), row.clone())
            }
            None => open.ready.push_front(row.clone()),
        }
        if verdict != Verdict::Returned || *is_noted {
            logs.iter_mut().for_each(|log| log.trim());
            self.unrecorded.push(Entry { batch: *batch, row, logs });
        }
    }

    /// What cannot be written is kept for the next time.
    pub(super) fn record(&mut self) -> Result<()> {
        if self.unrecorded.is_empty() {
            return Ok(());
        }
        // In the table's order. A task's own entries keep theirs.
        self.unrecorded.sort_by_key(|entry| (entry.batch, entry.row.index));
        let mut tallies = BTreeMap::new();
        for entries in self.unrecorded.chunk_by(|a, b| a.batch == b.batch) {
            let (id, count) = (entries[0].batch, |state| {
                entries.iter().map(|it| u32::from(it.row.state == state)).sum::<u32>()
            });
            let mut tally = self.open[&id].tally;
            tally.succeeded += count(TaskState::Succeeded);
            tally.failed += count(TaskState::Failed);
            tallies.insert(id, tally);
        }
        let tallies = Vec::from_iter(tallies);
        self.database.record(&self.unrecorded, &tallies)?;
        self.quiet_since = Some(Instant::now());
        for entries in self.unrecorded.chunk_by(|a, b| a.batch == b.batch) {
            let ended = || entries.iter().filter(|it| it.row.state != TaskState::Running);
            let followers =
                &mut self.open.get_mut(&entries[0].batch).expect("it was counted").followers;
            followers.retain(|follower| ended().all(|it| follower.send(it.row.index).is_ok()));
        }
        self.unrecorded.clear();
        for (id, tally) in tallies {
            self.open.entry(id).and_modify(|open| open.tally = tally);
            if tally.left() == 0 {
                self.close(id);
            }
        }
        Ok(())
    }
}
