//! An exhaustive check of the real core on three members, with `stateright`.
//!
//! From a formed group it tries every order of publishing and of delivering frames, with each of a
//! scenario's mishaps at every point and on every member or link.

mod fleet;
mod member;

use stateright::{Checker, Model, Property};

use fleet::{Action, Fleet};

const MEMBERS: usize = 3;

/// Something that goes wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Mishap {
    /// A member dies. Each peer gets any part of what it had sent, and notices at any time.
    Kill,
    /// A dead member starts again, and joins the group.
    Restart,
    /// A member gives up a peer that is alive. They link again at any time.
    Accuse,
    /// A connection is replaced, and all that was in it is lost.
    Break,
    /// A participant leaves the group, and joins it again at once.
    Rejoin,
    /// A member joins another group, or leaves that.
    Stray,
}

/// What to explore.
#[derive(Clone, Debug, clap::Args)]
pub struct Scenario {
    /// These happen in this order, each at any time
    #[arg(value_enum)]
    pub mishaps: Vec<Mishap>,
    /// Rounds that all must come through
    #[arg(long, default_value_t = 2)]
    pub rounds: u64,
    /// Make the rounds scattered all-reduces
    #[arg(long)]
    pub scattered: bool,
    /// Deliver all that is in a connection at once, which leaves far fewer orders to try
    #[arg(long)]
    pub batched: bool,
    /// Link again only once all else has come to rest
    #[arg(long)]
    pub slow_links: bool,
}

impl Model for Scenario {
    type State = Fleet;
    /// With whether it is the next mishap.
    type Action = (Action, bool);

    fn init_states(&self) -> Vec<Fleet> {
        vec![Fleet::formed(self)]
    }

    fn actions(&self, fleet: &Fleet, actions: &mut Vec<Self::Action>) {
        actions.extend(fleet.duties(self).map(|action| (action, false)));
        actions.extend(fleet.strikes(self).into_iter().map(|action| (action, true)));
    }

    fn next_state(&self, fleet: &Fleet, (action, is_mishap): Self::Action) -> Option<Fleet> {
        let mut next = fleet.clone();
        next.mishaps += usize::from(is_mishap);
        next.apply(action, self);
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("the contracts hold", |_, fleet: &Fleet| fleet.broken.is_none()),
            Property::always(
                "it comes to rest only when recovered",
                |scenario: &Self, fleet: &Fleet| {
                    let at_rest = fleet.mishaps == scenario.mishaps.len()
                        && fleet.duties(scenario).next().is_none();
                    !at_rest || fleet.has_recovered(scenario)
                },
            ),
            Property::sometimes(
                "it recovers from every mishap",
                |scenario: &Self, fleet: &Fleet| {
                    fleet.mishaps == scenario.mishaps.len() && fleet.has_recovered(scenario)
                },
            ),
        ]
    }
}

impl Scenario {
    /// Returns how many states there are, or how to reach a bad one.
    pub fn check(self) -> Result<usize, String> {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        let failure = stateright::HasDiscoveries::AnyFailures;
        let checker = self.checker().threads(threads).finish_when(failure).spawn_dfs().join();
        let mut found = checker.discoveries();
        let recovers = found.remove("it recovers from every mishap").is_some();
        match found.into_iter().next() {
            Some((property, path)) => {
                let why = path.last_state().broken.unwrap_or("it is stuck");
                let steps =
                    path.into_actions().into_iter().map(|(action, _)| format!("\n  {action:?}"));
                Err(format!("not always \"{property}\": {why}, after{}", steps.collect::<String>()))
            }
            None if recovers => Ok(checker.unique_state_count()),
            None => Err("its mishaps cannot all happen".into()),
        }
    }
}
