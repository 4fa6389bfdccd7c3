//! The words through which a runner steers the loop.

#![allow(unsafe_code)]

use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::time::Duration;

use anyhow::{Context, Result};
use meshd_base::memory::Shared;
use serde::{Deserialize, Serialize};

use super::field::FieldPlan;
use super::records::{ControlWords, Ending};
use super::{Outcome, Plan};
use crate::programs::table::Table;

/// Behind the words is the place of a crash: offsets in the program's library, from the innermost frame.
const FRAMES_OFFSET: usize = 2048;
const MAX_FRAMES: usize = 16;
const PAGE_BYTES: usize = FRAMES_OFFSET + 8 * MAX_FRAMES;
const _: () = assert!(size_of::<ControlWords>() <= FRAMES_OFFSET);

pub(super) struct Control {
    /// The [`ControlWords`], on a page of their own, which a GPU can map.
    pub page: Shared,
    /// Through which an agent sees where its runner was when it died.
    pub file: OwnedFd,
    /// A parked loop is not to be launched again.
    dismissed: AtomicBool,
}

/// How a running program stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pulse {
    /// 0 until it has entered its group.
    pub edition: u64,
    pub steps: u64,
    pub round: u64,
    pub participants: u64,
    /// The latest ballot wanted that has been held.
    pub ballot: u32,
    /// While it computes: the number of its last request. `None` while it waits.
    pub busy_after: Option<u32>,
    #[serde(default)]
    pub copies: Copies,
}

/// This runner's pauses for its field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Copies {
    pub count: u64,
    pub time: Duration,
}

/// What a runner that has ended has left in the file of its [`Control`].
pub(crate) struct Remains {
    pub pulse: Pulse,
    /// Empty unless it crashed in the program's library.
    pub frames: Vec<u64>,
}

impl Remains {
    pub(crate) fn read(file: OwnedFd) -> Option<Self> {
        let control = Control::map(file).ok()?;
        let frames = control.crash_frames().iter().map(|frame| frame.load(Relaxed));
        Some(Self {
            pulse: control.pulse(None),
            frames: frames.take_while(|&at| at != 0).collect(),
        })
    }
}

/// What an output is wanted with.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Wanted {
    /// The fewest steps, so that several members can make one from the same state.
    pub after: u64,
    pub saves: bool,
}

impl Control {
    pub(super) fn new() -> Result<Self> {
        let (page, file) = Shared::create("mesh-control", PAGE_BYTES)
            .context("cannot map a page; raise `ulimit -n`")?;
        Ok(Self { page, file, dismissed: false.into() })
    }

    pub(super) fn map(file: OwnedFd) -> Result<Self> {
        Ok(Self { page: Shared::map(&file, PAGE_BYTES)?, file, dismissed: false.into() })
    }

    pub(super) fn crash_frames(&self) -> &[AtomicU64] {
        self.page.long_words(FRAMES_OFFSET, MAX_FRAMES)
    }

    /// A parked loop leaves at its next mailbox wait.
    pub(super) fn set_parked(&self, parked: bool) {
        self.park.store(parked.into(), Release);
    }

    pub(super) fn is_parked(&self) -> bool {
        self.park.load(Acquire) != 0
    }

    pub(super) fn dismiss(&self) {
        self.dismissed.store(true, Release);
        self.set_parked(true);
    }

    pub(super) fn is_dismissed(&self) -> bool {
        self.dismissed.load(Acquire)
    }

    pub(super) fn allow_founding(&self, allowed: bool) {
        self.may_found.store(allowed.into(), Release);
    }

    pub(super) fn allow_resuming(&self, request: u32) {
        self.may_resume.store(request, Release);
    }

    /// Only while no loop runs.
    pub(super) fn bring_in(&self, plan: &Plan) {
        let shares_inputs = plan.used_inputs.iter().any(|input| input.is_shared);
        self.shares_inputs.store(shares_inputs.into(), Release);
        self.placed_over.store(0, Release);
        // A loop of the first release leaves it alone.
        self.output_digest.store(0, Release);
        if let Some(FieldPlan { layout, halo, .. }) = &plan.field {
            self.field_rows.store(layout.rows(), Release);
            self.field_columns.store(layout.columns(), Release);
            self.field_row_bytes.store(layout.row_bytes(), Release);
            self.field_halo.store(*halo, Release);
        }
    }

    pub(super) fn set_offer(&self, edition: u64) {
        self.offer.store(edition, Release);
    }

    pub(super) fn want_ballot(&self, number: u32) {
        self.ballots_wanted.store(number, Release);
    }

    /// Only while no loop runs.
    pub(super) fn forget_ballots(&self) {
        self.ballots_held.store(self.ballots_wanted.load(Acquire), Release);
    }

    pub(super) fn want_output(&self, number: u32, Wanted { after, saves }: Wanted) {
        self.output_after.store(after, Relaxed);
        self.saves.store(if saves { number } else { 0 }, Relaxed);
        self.outputs_wanted.store(number, Release);
    }

    pub(super) fn ending(&self) -> Option<Ending> {
        let code = self.ending.load(Acquire);
        Ending::ALL.iter().copied().find(|&ending| ending as u32 == code)
    }

    /// Only while no loop runs.
    pub(super) fn forget_launch(&self) {
        [&self.ending, &self.seated, &self.others_left]
            .iter()
            .for_each(|word| word.store(0, Release));
    }

    pub(super) fn pulse(&self, busy_after: Option<u32>) -> Pulse {
        // First, so that the edition is the one which that ballot left.
        let ballot = self.ballots_held.load(Acquire);
        let [edition, steps, round, participants] =
            [&self.edition, &self.steps, &self.round, &self.participants]
                .map(|word| word.load(Relaxed));
        Pulse { edition, steps, round, participants, ballot, busy_after, copies: Copies::default() }
    }

    /// If the output wanted is stable and is not `had`: its number, and it with the table that `copy` made.
    pub(super) fn take_output(
        &self,
        had: u32,
        copy: impl FnOnce() -> Table,
    ) -> Option<(u32, Outcome)> {
        let made = self.outputs_made.load(Acquire);
        let is_wanted = || made == self.outputs_wanted.load(Acquire);
        let taken = (made != had && is_wanted()).then(|| {
            let digest = Some(self.output_digest.load(Relaxed)).filter(|&digest| digest != 0);
            (
                made,
                Outcome {
                    output: copy(),
                    steps: self.output_steps.load(Relaxed),
                    digest,
                    field: None,
                },
            )
        });
        // The loop may have begun another over it meanwhile.
        fence(Acquire);
        taken.filter(|_| is_wanted() && self.closing.load(Acquire) == 0)
    }
}

impl Deref for Control {
    type Target = ControlWords;

    fn deref(&self) -> &ControlWords {
        // SAFETY: the page is aligned, starts as zeros, and is only ever used as these atomics.
        unsafe { &*self.page.base().cast() }
    }
}
