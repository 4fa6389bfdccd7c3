//! What an agent keeps of the last change: whether the new edition has proved itself, and what to go
//! back to if it fails on every member.

use std::os::fd::OwnedFd;

use anyhow::{Result, bail};

use super::runner_handle::LOAD_LIMIT;
use super::{Agent, State};
use crate::programs::backend::Pulse;
use crate::programs::recipe::Recipe;
use crate::programs::requests::{Phase, Resumed};

/// Pulses after a first step. They come about 50 ms apart.
const PROOF: u32 = 3;

pub(super) struct Fallback {
    /// The edition that the change brought.
    pub to: u64,
    pub recipe: Recipe,
    /// The steps at the change, and the state then.
    pub steps: u64,
    pub state: Option<OwnedFd>,
    pulses: u32,
}

impl Fallback {
    /// `pulse` is the first to show that `recipe` has been replaced.
    pub(super) fn new(recipe: Recipe, pulse: Pulse) -> Self {
        Self { to: pulse.edition, recipe, steps: pulse.steps, state: None, pulses: 0 }
    }

    pub(super) fn take_pulse(&mut self, pulse: Pulse) {
        self.pulses = self.pulses.saturating_add((pulse.steps > self.steps).into());
    }

    pub(super) fn is_proved(&self) -> bool {
        self.pulses >= PROOF
    }
}

impl Agent {
    /// Returns once the edition that has just come in force has run for a moment, or has failed.
    pub(super) fn await_proof(&self) -> Result<()> {
        let verdict = |state: &mut State| match &state.phase {
            Phase::Failed(cause) | Phase::Lost(cause) => Some(Some(cause.clone())),
            Phase::Done => Some(None),
            _ => state.fallback.as_ref().is_none_or(Fallback::is_proved).then_some(None),
        };
        match self.wait_for(self.brief.step_limit.saturating_add(self.round_timeout()), verdict) {
            Some(Some(cause)) => bail!(cause),
            _ => Ok(()),
        }
    }

    /// Goes on from before the last change, which must have brought `wanted` if that is given.
    pub(super) fn fall_back(&self, wanted: Option<u64>) -> Option<Resumed> {
        let (version, steps) = self.update(|state| {
            let edition = state.recipe.edition;
            let may = matches!(state.phase, Phase::Failed(_) | Phase::Lost(_))
                && wanted.is_none_or(|it| it == edition)
                && (state.field.is_none() || state.field_at_change().is_some());
            let fallback =
                state.fallback.take_if(|it| may && it.to == edition && it.state.is_some())?;
            state.recipe = fallback.recipe.reinstated(&state.recipe);
            (state.saved, state.phase) = (fallback.state, Phase::Starting);
            Some((state.recipe.version().number, fallback.steps))
        })?;
        let trouble = |state: &mut State| match &state.phase {
            Phase::Starting => None,
            Phase::Waiting(cause) => Some(Some(format!("it starts once it has its SMs: {cause}"))),
            Phase::Failed(cause) | Phase::Lost(cause) => {
                Some(Some(format!("it has failed too: {cause}")))
            }
            _ => Some(None),
        };
        let trouble =
            self.wait_for(LOAD_LIMIT, trouble).unwrap_or(Some("it is still loading".into()));
        Some(Resumed { version, steps, trouble })
    }
}
