//! Watching over a program's runners, one after another, until it has ended on this member.

use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mesh_core::MemberSet;
use meshd_client::control::call::Call;
use meshd_client::control::{Attachment, Extensions, frame};

use super::fallback::Fallback;
use super::runner_handle::RunnerHandle;
use super::{Agent, source_line};
use crate::programs::backend::field::Piece;
use crate::programs::backend::{Backend, Outcome, Placement, Pulse, Remains, Room};
use crate::programs::protocol::{Failure, Report, Start};
use crate::programs::recipe::Recipe;
use crate::programs::requests::{GetRecipe, Phase, visit};
use crate::programs::runner::{Order, RunnerReport};

/// Runners in a row that may be lost before they have taken a step.
const FRUITLESS_RUNNERS: u32 = 5;
const RESTART_PAUSE: Duration = Duration::from_millis(100);
const RATE_WINDOW: Duration = Duration::from_secs(1);

pub(super) enum RunEnd {
    Finished(Outcome),
    /// With what lost our own copy of the state, as a clause.
    Orphaned(String),
    Failed(Failure),
}

/// What a runner's pulses add up to.
#[derive(Default)]
pub(super) struct Meter {
    pub pulse: Pulse,
    /// How long it has been in one step, or silent.
    pub busy: Duration,
    /// Rounds a second.
    pub rate: f64,
    first_steps: Option<u64>,
    window: Option<(Instant, u64)>,
}

impl Meter {
    fn record(&mut self, pulse: Pulse) {
        if pulse.busy_after.is_none() || pulse.busy_after != self.pulse.busy_after {
            self.busy = Duration::ZERO;
        }
        self.pulse = pulse;
        if pulse.edition == 0 {
            return;
        }
        self.first_steps.get_or_insert(pulse.steps);
        let (since, round) = *self.window.get_or_insert((Instant::now(), pulse.round));
        let span = since.elapsed();
        if span >= RATE_WINDOW || self.rate == 0.0 && pulse.round > round {
            self.rate = pulse.round.saturating_sub(round) as f64 / span.as_secs_f64();
            self.window = Some((Instant::now(), pulse.round));
        }
    }

    fn has_stepped(&self) -> bool {
        self.first_steps.is_some_and(|first| self.pulse.steps > first)
    }
}

impl Agent {
    /// With a `command`, this member is a founder and waits for its word to start.
    pub(super) fn watch(
        self: &Arc<Self>,
        placement: &Placement,
        mut command: Option<&UnixStream>,
    ) -> RunEnd {
        let (mut start, mut fruitless, mut last_loss) = (None, 0, String::new());
        loop {
            let ended = self
                .launch(placement, &mut command, &mut start)
                .and_then(|runner| self.follow(runner));
            let (has_entered, has_stepped) = self.update(|state| {
                (state.runner, state.staged, state.meter.rate) = (None, None, 0.0);
                (state.meter.pulse.edition != 0, state.meter.has_stepped())
            });
            // To found the group again would start the program over, and tell nobody.
            start = start.filter(|_| !has_entered);
            fruitless = if has_stepped { 0 } else { fruitless + 1 };
            match ended.map_err(Failure::from) {
                Ok(Some(outcome)) => return RunEnd::Finished(outcome),
                Ok(None) => return RunEnd::Orphaned(last_loss),
                Err(Failure::Lost(cause)) if fruitless < FRUITLESS_RUNNERS => {
                    last_loss = format!(", after {cause}")
                }
                Err(failure) => return RunEnd::Failed(failure),
            }
            self.update(|state| state.phase = Phase::Starting);
            std::thread::sleep(RESTART_PAUSE * fruitless);
        }
    }

    /// Plans in a process of its own, where a crash or a hang costs no running program.
    pub(super) fn try_out(&self, placement: &Placement, recipe: &Recipe) -> Result<()> {
        if !recipe.package().is_built_in() {
            self.start_runner(placement.clone(), true)?.load(recipe)?;
        }
        Ok(())
    }

    fn launch(
        self: &Arc<Self>,
        placement: &Placement,
        command: &mut Option<&UnixStream>,
        start: &mut Option<Start>,
    ) -> Result<RunnerHandle> {
        let mut recipe = self.update(|state| {
            state.meter = Meter::default();
            state.recipe.clone()
        });
        if placement.backend == Backend::Cuda {
            self.try_out(placement, &recipe)?;
        }
        let mut runner = self.start_runner(placement.clone(), false)?;
        self.record(|recorder| recorder.add_edition(&recipe));
        let planned = runner.load(&recipe)?;
        anyhow::ensure!(
            planned.field.is_none() || self.brief.timing.deadline.is_none(),
            Failure::Refused(format!(
                "{} has a field, and needs every member in each step: leave --deadline out",
                self.brief.name
            ))
        );
        anyhow::ensure!(
            planned.field.is_none() || self.brief.shows_log,
            Failure::Refused(format!(
                "{} has a field, which this `mesh` cannot gather: use a later one",
                self.brief.name
            ))
        );
        self.state().field = planned.field;
        recipe.settle(planned.settings, planned.room);
        let Room { part_capacity, state_len } = recipe.room.context("it is settled")?;
        if let Some(command) = command.take() {
            *start = Some(self.await_start(command)?);
        }
        let attachment = Attachment {
            group: self.brief.group.clone(),
            participants: start.map_or(0, |start| start.members),
            declared_in_view: start.map(|start| start.view),
            part_capacity,
            state_len,
            timing: self.brief.timing,
            extensions: Extensions { keeps_state: true, ..Extensions::default() },
        };
        let saved = self.state().saved.take();
        let fallback = self.state().field_at_change().filter(|_| saved.is_some());
        let enter = Order::Enter { attachment, may_found: start.is_some(), fallback };
        // If it has gone, hearing it says so.
        let _ = frame::send(&runner.socket, &enter, saved.as_ref());
        let orders = Arc::new(Mutex::new(runner.socket.try_clone()?));
        self.update(|state| {
            (state.recipe, state.runner, state.state_len) =
                (recipe, Some(orders), planned.room.state_len);
        });
        Ok(runner)
    }

    /// Returns the output, or `None` if there was no group to join.
    fn follow(&self, mut runner: RunnerHandle) -> Result<Option<Outcome>> {
        let mut output_state = None;
        loop {
            let (word, took) = runner.hear(|remains| self.line_of_crash(remains))?;
            self.state().meter.busy += took;
            match word {
                Some(RunnerReport::Pulse(pulse)) => self.take_pulse(pulse),
                Some(RunnerReport::State) => output_state = runner.file.take(),
                Some(RunnerReport::Loaded(edition, planned)) => {
                    self.update(|state| state.loaded = Some((edition, planned)))
                }
                Some(RunnerReport::Output { number, steps, shape, digest, field }) => {
                    let outcome =
                        Outcome { output: shape.read_table(&runner.socket)?, steps, digest, field };
                    let Some(number) = number else { return Ok(Some(outcome)) };
                    self.update(|state| {
                        (state.output, state.output_state) =
                            (Some((number, outcome.into())), output_state.take());
                    });
                }
                Some(RunnerReport::Saved(edition)) => {
                    if let Some(fallback) =
                        self.state().fallback.as_mut().filter(|it| it.recipe.edition == edition)
                    {
                        fallback.state = runner.file.take();
                    }
                }
                Some(RunnerReport::Piece(piece)) => {
                    let file = runner
                        .file
                        .take()
                        .context("a piece of its field did not arrive; raise `ulimit -n`")?;
                    self.update(|state| state.pieces.insert(piece, file.into()));
                }
                Some(RunnerReport::PiecesKept(kept)) => {
                    let steps_at_change = self.state().steps_at_change;
                    let goes = |it: &Piece, _: &mut _| {
                        !kept.contains(it) && Some(it.snapshot.steps) != steps_at_change
                    };
                    // Freeing them takes a while, so not under the lock.
                    let _dropped: Vec<_> = self.state().pieces.extract_if(.., goes).collect();
                }
                Some(RunnerReport::Note(line)) => self.log.add(&format!("mesh: {line}\n")),
                Some(RunnerReport::Recording) => {
                    let ring = runner
                        .file
                        .take()
                        .context("its recording did not arrive; raise `ulimit -n`")?;
                    self.record(|recorder| recorder.take_ring(&ring));
                }
                Some(RunnerReport::Orphaned) => return Ok(None),
                Some(RunnerReport::Stale) => {
                    drop(runner);
                    self.catch_up();
                    return Err(Failure::Lost(
                        "the others run an edition that this member lacks".into(),
                    )
                    .into());
                }
                Some(RunnerReport::Began | RunnerReport::Failed(_)) | None => {}
            }
            let (steps, busy) = self.update(|state| (state.meter.pulse.steps, state.meter.busy));
            self.tell_command(&Report::Progress { steps, busy }, None);
            let limit = self.brief.step_limit;
            anyhow::ensure!(
                busy < limit,
                "a step did not end in {}, at step {steps}; look for an endless loop, or raise --step-limit",
                humantime::format_duration(limit)
            );
        }
    }

    /// A change that is staged may have come in force since the last pulse.
    fn line_of_crash(&self, Remains { pulse, frames }: &Remains) -> Option<String> {
        let state = self.state();
        let staged = state.staged.as_ref().filter(|staged| staged.edition == pulse.edition);
        source_line::find(staged.unwrap_or(&state.recipe).package().host_build()?, frames)
    }

    fn take_pulse(&self, pulse: Pulse) {
        self.update(|state| {
            state.meter.record(pulse);
            if let Some(recipe) = state.staged.take_if(|staged| staged.edition == pulse.edition) {
                let replaced = std::mem::replace(&mut state.recipe, recipe);
                state.fallback = Some(Fallback::new(replaced, pulse));
                state.steps_at_change = Some(pulse.steps);
                if let Some((_, Ok(planned))) = &state.loaded {
                    state.state_len = planned.room.state_len;
                }
            }
            if let Some(fallback) = &mut state.fallback {
                fallback.take_pulse(pulse);
            }
            if pulse.edition == state.recipe.edition {
                state.phase = Phase::Running;
            }
        });
    }

    /// Takes the recipe of a participant that has the group's edition.
    fn catch_up(&self) {
        let pulse = self.state().meter.pulse;
        let fetch = |member| -> Result<Recipe> {
            let stream = visit(self.daemon.open(member)?, &self.brief.group)?.1;
            GetRecipe.send(&stream)?;
            Recipe::read(&stream)
        };
        let holders = MemberSet::from_bits(pulse.participants).without(self.me);
        let mut recipes = holders.iter().filter_map(|member| fetch(member).ok());
        if let Some(recipe) = recipes.find(|recipe| recipe.edition == pulse.edition) {
            self.update(|state| state.recipe = recipe);
        }
    }
}
