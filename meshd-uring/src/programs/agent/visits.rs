//! Serving the requests of commands and other members.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mesh_core::MemberSet;
use meshd_client::control::call::{self, Call};
use meshd_client::control::frame;

use super::recorder::Recorder;
use super::runner_handle::{LOAD_LIMIT, order, order_load};
use super::{Agent, State};
use crate::process;
use crate::programs::input;
use crate::programs::recipe::{Change, Recipe};
use crate::programs::requests::{FallBack, GetLog, Request, Stop, Summary};
use crate::programs::requests::{GetInput, GetSummary, HoldBallot, LoadChange, Phase, Rejoin};
use crate::programs::runner::Order;
use crate::supervise::channel::is_readable;

/// For the round that makes an output stable.
const OUTPUT_TIMEOUT: Duration = Duration::from_secs(10);
/// How soon a follower of the log learns that the program has ended.
const FOLLOW_PERIOD: Duration = Duration::from_millis(200);

impl Agent {
    pub(super) fn receive(&self, visitor: &UnixStream) {
        let served = match frame::receive(visitor) {
            Ok((Request::Forwarded, Some(real))) => return self.receive(&real.into()),
            Ok((request, _)) => self.serve(visitor, request),
            Err(error) => Err(error.into()),
        };
        if let Err(error) = served {
            let _ = call::refuse(visitor, error);
        }
    }

    fn serve(&self, visitor: &UnixStream, request: Request) -> Result<()> {
        match request {
            Request::Summary => Ok(GetSummary::reply(visitor, &self.summary())?),
            Request::Output => self.send_output(visitor),
            Request::Capture(capture) => self.send_capture(visitor, capture),
            Request::Pieces => self.serve_pieces(visitor),
            Request::Input => {
                GetInput::reply(visitor, &self.brief)?;
                Ok(input::send(&self.input, visitor)?)
            }
            Request::Change(LoadChange { from, to, change }) => {
                let was_changing =
                    self.update(|state| std::mem::replace(&mut state.is_changing, true));
                ensure!(!was_changing, "another change is in hand; try again");
                let changed = self.change(visitor, (from, to), change);
                self.give(&Order::Withdraw);
                self.update(|state| state.is_changing = false);
                // Only now, so that the visitor's next change finds this one over.
                Ok(HoldBallot::reply(visitor, &changed?)?)
            }
            Request::Stop => {
                self.retire();
                let _ = Stop::reply(visitor, &());
                process::vanish()
            }
            Request::Recipe => {
                let recipe = self.state().recipe.clone();
                Ok(recipe.write(visitor)?)
            }
            Request::Rejoin(Rejoin(edition)) => self.rejoin(visitor, edition),
            Request::Log(GetLog { follows }) => self.send_log(visitor, follows),
            Request::FallBack(FallBack(edition)) => {
                Ok(FallBack::reply(visitor, &self.fall_back(edition))?)
            }
            Request::Forwarded => bail!("a visitor's socket did not arrive; raise `ulimit -n`"),
        }
    }

    fn send_log(&self, visitor: &UnixStream, follows: bool) -> Result<()> {
        let mut next = 0;
        loop {
            let is_over =
                matches!(self.state().phase, Phase::Done | Phase::Failed(_) | Phase::Lost(_));
            let goes_on = follows && !is_over && !is_readable(visitor);
            for lines in
                self.log.read(&mut next, if goes_on { FOLLOW_PERIOD } else { Duration::ZERO })
            {
                GetLog::reply(visitor, &Some(lines.to_string()))?;
            }
            if !goes_on {
                return Ok(GetLog::reply(visitor, &None)?);
            }
        }
    }

    /// The edition that failed here would fail again, but another may not.
    fn rejoin(&self, visitor: &UnixStream, edition: u64) -> Result<()> {
        let would_try = |state: &mut State| match state.phase {
            Phase::Lost(_) => true,
            Phase::Failed(_) | Phase::Unfit => state.recipe.edition != edition,
            _ => false,
        };
        let tries = self.update(would_try);
        Rejoin::reply(visitor, &tries)?;
        if tries {
            let recipe = Recipe::read(visitor)?;
            self.update(|state| {
                if would_try(state) {
                    (state.recipe, state.phase) = (recipe, Phase::Starting);
                }
            });
        }
        Ok(())
    }

    fn summary(&self) -> Summary {
        let State { phase, recipe, placement, meter, .. } = &*self.state();
        Summary {
            name: self.brief.name.clone(),
            group: self.brief.group.clone(),
            phase: phase.clone(),
            edition: recipe.edition,
            version: recipe.version().number,
            source: recipe.package().name.clone(),
            settings: recipe.version().settings.given.clone(),
            sms: placement.as_ref().map_or(Vec::new(), |placement| placement.sms.clone()),
            round: meter.pulse.round,
            steps: meter.pulse.steps,
            rate: meter.rate,
            busy: meter.busy,
            copies: meter.pulse.copies,
            debugging: Some(self.brief.options.debugging()),
            unrecorded: self.recorder.as_ref().map_or(0, Recorder::lost),
        }
    }

    /// The state is not locked meanwhile, since a runner that is loading reads no orders.
    fn with_runner(&self, write: impl FnOnce(&UnixStream)) {
        let runner = self.state().runner.clone();
        if let Some(runner) = runner {
            write(&runner.lock().expect("nobody panics"));
        }
    }

    fn give(&self, what: &Order) {
        self.with_runner(|runner| order(runner, what));
    }

    /// Returns its number. Numbers reach the runner in their order.
    pub(super) fn wish(&self, wish: impl FnOnce(u32) -> Order) -> u32 {
        let mut number = u32::MAX;
        self.with_runner(|runner| {
            number = self.update(|state| {
                state.wishes += 1;
                state.wishes
            });
            order(runner, &wish(number));
        });
        number
    }

    /// A wish takes up to four rounds, and each of them a period.
    pub(super) fn round_timeout(&self) -> Duration {
        OUTPUT_TIMEOUT + 4 * self.brief.timing.period.unwrap_or_default()
    }

    /// Returns the version that is then in force.
    fn change(&self, visitor: &UnixStream, (from, to): (u64, u64), change: Change) -> Result<u32> {
        const ENDED: &str = "it has stopped running there; see `mesh program list`";
        let (recipe, placement, state_len) =
            self.update(|state| (state.recipe.clone(), state.placement.clone(), state.state_len));
        let only_sets = matches!(change, Change::Set(_));
        let mut next = recipe.changed(to, change, visitor)?;
        ensure!(recipe.edition == from, "it was changed meanwhile; try again");
        self.try_out(&placement.context(ENDED)?, &next)?;

        self.record(|recorder| recorder.add_edition(&next));
        self.with_runner(|runner| order_load(runner, &next));
        let loaded = |state: &mut State| match &state.loaded {
            Some((edition, planned)) if *edition == to => Some(Some(planned.clone())),
            _ => (state.phase != Phase::Running).then_some(None),
        };
        let planned = self
            .wait_for(LOAD_LIMIT, loaded)
            .context("it does not load; see the daemon's log")?
            .context(ENDED)??;
        ensure!(
            !only_sets || planned.room.state_len == state_len,
            "those settings change the size of its state; stop it, and start it anew with them"
        );
        ensure!(
            planned.field == self.state().field,
            "its field would have another shape, type or halo; stop it, and start it anew"
        );
        next.settle(planned.settings, planned.room);
        self.update(|state| state.staged = Some(next));
        LoadChange::reply(visitor, &())?;

        frame::read::<()>(visitor)?;
        let ballot = self.wish(Order::Ballot);
        let outcome = |state: &mut State| match &state.meter.pulse {
            _ if state.recipe.edition == to => Some(Ok(state.recipe.version().number)),
            pulse if pulse.ballot >= ballot => {
                Some(Err(Some(MemberSet::from_bits(pulse.participants))))
            }
            _ => (state.phase != Phase::Running).then_some(Err(None)),
        };
        match self.wait_for(self.brief.step_limit.max(self.round_timeout()), outcome) {
            Some(Ok(version)) => self.await_proof().map(|()| version),
            Some(Err(Some(voters))) => bail!(
                "one of members {voters} joined or gave up meanwhile, so none switched; try again"
            ),
            Some(Err(None)) => bail!(ENDED),
            None => bail!(
                "its rounds are held up; see `mesh status`, and `mesh program list` for its version"
            ),
        }
    }
}
