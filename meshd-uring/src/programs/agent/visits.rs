//! What commands and other members ask of an agent.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mesh_core::MemberSet;
use meshd_client::control::protocol::ListServices;
use meshd_client::control::{Daemon, Presence, frame};
use serde::{Deserialize, Serialize};

use super::runner_handle::{LOAD_LIMIT, order, order_load};
use super::{Agent, State};
use crate::helper::{self, Helper, read_report};
use crate::process;
use crate::programs::backend::Outcome;
use crate::programs::runner::Order;
use crate::programs::{Change, Recipe, Shape, service_name, write_values};

/// For an answer that takes no work.
pub(super) const TIMEOUT: Duration = Duration::from_secs(5);
/// For the round that makes an output stable.
const OUTPUT_TIMEOUT: Duration = Duration::from_secs(10);

/// One to a visit. The answer is a `Result` whose error is a line of text.
#[derive(Serialize, Deserialize)]
pub(crate) enum Ask {
    Summary,
    /// Answered with the steps and a [`Shape`], and then the values.
    Output,
    /// Answered once the change is loaded. It is dropped if the visitor then hangs up. Any further
    /// message calls the ballot, and is answered with the version in force.
    Change {
        from: u64,
        to: u64,
        change: Change,
    },
    /// The visit ends as the agent does.
    Stop,
    /// Answered with the bare recipe.
    Recipe,
    /// The visitor has a state of this edition to hand over. If the answer is true, it sends its
    /// recipe.
    Rejoin(u64),
    /// The real visitor's socket comes with it.
    #[serde(rename = "Ushered")]
    Forwarded,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Phase {
    Starting,
    /// For SMs.
    Waiting(String),
    Running,
    Done,
    /// A CUDA-only program on the CPU backend.
    Unfit,
    Lost(String),
    Failed(String),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Summary {
    pub name: String,
    pub group: String,
    pub phase: Phase,
    pub edition: u64,
    pub version: u32,
    /// The name of the version's code.
    pub source: String,
    pub settings: Vec<(String, String)>,
    pub sms: Vec<u32>,
    pub round: u64,
    pub steps: u64,
    pub rate: f64,
    pub busy: Duration,
}

/// Makes a stream to a new helper one to the program's agent, if that member has one.
pub(crate) fn visit(stream: UnixStream, group: &str) -> Result<(Presence, UnixStream)> {
    stream.set_read_timeout(Some(TIMEOUT))?;
    frame::write(&stream, &helper::Task::Visit(group.into()))?;
    Ok((read_report(&stream)?, stream))
}

/// The helper's side of [`visit`].
pub(crate) fn forward(helper: &Helper, group: &str) -> Result<()> {
    let (presence, agent) = helper.daemon.visit(&service_name(group))?;
    helper.report(presence)?;
    if presence == Presence::Here {
        frame::send(agent, &Ask::Forwarded, Some(&helper.stream.try_clone()?.into()))?;
    }
    Ok(())
}

/// An agent that ends meanwhile is left out.
pub(crate) fn survey(daemon: &Daemon) -> Result<Vec<Summary>> {
    let summary = |name: &String| -> Result<Summary> {
        let agent = daemon.visit(name)?.1;
        agent.set_read_timeout(Some(TIMEOUT / 2))?;
        frame::write(&agent, &Ask::Summary)?;
        read_report(&agent)
    };
    let names = daemon.call(&ListServices)?;
    let programs = names.iter().filter(|name| name.starts_with(&service_name("")));
    Ok(programs.filter_map(|name| summary(name).ok()).collect())
}

/// That of a member where the program has finished, if one answers.
pub(crate) fn final_output(daemon: &Daemon, group: &str) -> Option<Outcome> {
    let ask = |member, ask: &Ask| -> Result<UnixStream> {
        let agent = visit(daemon.open(member)?, group)?.1;
        frame::write(&agent, ask)?;
        Ok(agent)
    };
    let fetch = |member| -> Result<Outcome> {
        let summary: Summary = read_report(ask(member, &Ask::Summary)?)?;
        ensure!(summary.phase == Phase::Done);
        read_outcome(&ask(member, &Ask::Output)?)
    };
    daemon.status().ok()?.runners().iter().find_map(|member| fetch(member).ok())
}

/// The answer to [`Ask::Output`].
pub(crate) fn read_outcome(agent: &UnixStream) -> Result<Outcome> {
    let (steps, shape): (u64, Shape) = read_report(agent)?;
    Ok(Outcome { output: shape.read_table(agent)?, steps })
}

fn answer(visitor: &UnixStream, answer: impl Serialize) -> Result<()> {
    Ok(frame::write(visitor, &Ok::<_, ()>(answer))?)
}

impl Agent {
    pub(super) fn receive(&self, visitor: &UnixStream) {
        let served = match frame::receive(visitor) {
            Ok((Ask::Forwarded, Some(real))) => return self.receive(&real.into()),
            Ok((ask, _)) => self.serve(visitor, ask),
            Err(error) => Err(error.into()),
        };
        if let Err(error) = served {
            let _ = frame::write(visitor, &Err::<(), _>(format!("{error:#}")));
        }
    }

    fn serve(&self, visitor: &UnixStream, ask: Ask) -> Result<()> {
        match ask {
            Ask::Summary => answer(visitor, self.summary()),
            Ask::Output => {
                let outcome = self.stable_output()?;
                answer(visitor, (outcome.steps, Shape::of(&outcome.output)))?;
                Ok(write_values(visitor, &outcome.output)?)
            }
            Ask::Change { from, to, change } => {
                let was_changing =
                    self.update(|state| std::mem::replace(&mut state.is_changing, true));
                ensure!(!was_changing, "another change is in hand; try again");
                let changed = self.change(visitor, (from, to), change);
                self.give(&Order::Withdraw);
                self.update(|state| state.is_changing = false);
                // Only now, so that the visitor's next change finds this one over.
                answer(visitor, changed?)
            }
            Ask::Stop => {
                self.retire();
                let _ = answer(visitor, ());
                process::vanish()
            }
            Ask::Recipe => {
                let recipe = self.state().recipe.clone();
                Ok(recipe.write(visitor)?)
            }
            Ask::Rejoin(edition) => self.rejoin(visitor, edition),
            Ask::Forwarded => bail!("a visitor's socket did not arrive; raise `ulimit -n`"),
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
        answer(visitor, tries)?;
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
    fn wish(&self, wish: fn(u32) -> Order) -> u32 {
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
    fn round_timeout(&self) -> Duration {
        OUTPUT_TIMEOUT + 4 * self.brief.timing.period.unwrap_or_default()
    }

    fn stable_output(&self) -> Result<Arc<Outcome>> {
        let wish = self.wish(Order::Output);
        let fresh = |state: &mut State| match &state.output {
            Some((number, outcome)) if *number >= wish => Some(Some(outcome.clone())),
            _ => (state.phase != Phase::Running).then_some(None),
        };
        let timeout = self.round_timeout();
        let outcome = self.wait_for(timeout, fresh).with_context(|| {
            format!(
                "no round made its state stable in {timeout:?}; see whom `mesh status` waits for"
            )
        })?;
        outcome.context("it is not running there; see `mesh program list`")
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
        next.settle(planned.settings, planned.room);
        self.update(|state| state.staged = Some(next));
        answer(visitor, ())?;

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
            Some(Ok(version)) => Ok(version),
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
