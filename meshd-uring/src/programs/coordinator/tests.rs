//! A run's decisions, as scripts: this happens, expect that.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use mesh_core::{MemberId, MemberSet};

use super::Goal;
use super::run::{Action, Event, Run, View};
use crate::programs::protocol::{Failure, Lasting, Shape, Start};

const STEP: Event = Event::Progress { steps: 1, busy: Duration::ZERO };

fn id(index: usize) -> MemberId {
    MemberId::new(index).unwrap()
}

fn view(runners: u64) -> View {
    View { number: 7, has_quorum: true, runners: MemberSet::from_bits(runners) }
}

fn start(member: usize, founders: u64) -> Action {
    Action::Start(id(member), Start { members: founders, view: 7 })
}

fn crash() -> Event {
    Event::Failed(Failure::Fatal("it crashed".into()))
}

struct Script {
    run: Run,
    now: Instant,
    is_released: bool,
}

impl Script {
    fn new(goal: Goal, runners: u64) -> Self {
        let run = Run::new("sum", Shape { rows: 0, columns: 0 }, goal, view(runners));
        Self { run, now: Instant::now(), is_released: false }
    }

    /// With members 0 and 1 past their start.
    fn started(goal: Goal) -> Self {
        let mut script = Self::new(goal, 0b11);
        for member in [0, 1] {
            script.hear(member, Event::Leased(4)).unwrap();
            script.hear(member, Event::Ready).unwrap();
        }
        script
    }

    /// Without what it says to the user.
    fn actions(&mut self) -> Result<Vec<Action>> {
        self.is_released = self.run.advance(self.now)?;
        Ok(self.run.actions.drain(..).filter(|it| !matches!(it, Action::Say(_))).collect())
    }

    fn hear(&mut self, member: usize, event: Event) -> Result<Vec<Action>> {
        self.run.handle(self.now, id(member), event)?;
        self.actions()
    }

    fn see(&mut self, view: View) -> Result<Vec<Action>> {
        self.run.handle_view(view)?;
        self.actions()
    }
}

#[test]
fn the_lowest_member_leases_first_and_all_start_together() -> Result<()> {
    let mut script = Script::new(Goal::Finish, 0b110);
    assert_eq!(script.actions()?, [Action::StartAgent(id(1))]);
    assert_eq!(script.hear(1, Event::Leased(4))?, [Action::StartAgent(id(2))]);
    assert_eq!(script.hear(1, Event::Ready)?, []);
    assert_eq!(script.see(View { has_quorum: false, ..view(0b110) })?, []);
    assert_eq!(script.hear(2, Event::Ready)?, []);
    assert_eq!(script.see(view(0b110))?, [start(1, 0b110), start(2, 0b110)]);
    Ok(())
}

#[test]
fn a_newcomer_enters_under_way_and_its_failure_ends_nothing() -> Result<()> {
    let mut script = Script::started(Goal::Finish);
    assert_eq!(script.see(view(0b111))?, [Action::StartAgent(id(2))]);
    assert_eq!(script.hear(2, Event::Ready)?, [start(2, 0b11)]);
    assert_eq!(script.hear(2, crash())?, [Action::Dismiss(id(2))]);
    script.now += Duration::from_secs(60);
    assert_eq!(script.see(view(0b111))?, []);
    script.see(view(0b011))?;
    assert_eq!(script.see(view(0b111))?, [Action::StartAgent(id(2))]);
    Ok(())
}

#[test]
fn a_founder_s_failure_ends_the_run_unless_the_others_take_a_step() {
    for takes_a_step in [false, true] {
        let mut script = Script::started(Goal::Finish);
        script.hear(1, crash()).unwrap();
        if takes_a_step {
            script.hear(0, STEP).unwrap();
        }
        script.now += Duration::from_secs(4);
        let error = script.actions().err().map(|error| error.to_string());
        assert_eq!(error.as_deref(), (!takes_a_step).then_some("sum on member 1: it crashed"));
    }
}

#[test]
fn a_refusal_keeps_its_kind() {
    let refused = Event::Failed(Failure::Refused("no such setting".into()));
    let error = Script::new(Goal::Finish, 0b11).hear(0, refused).unwrap_err();
    assert!(matches!(error.downcast_ref(), Some(Failure::Refused(_))));
}

#[test]
fn a_lost_agent_is_replaced_until_that_has_long_been_in_vain() -> Result<()> {
    let mut script = Script::started(Goal::Finish);
    for _ in 0..5 {
        assert_eq!(script.hear(1, Event::Lost(anyhow!("gone")))?, [Action::Dismiss(id(1))]);
        assert_eq!(script.see(view(0b11))?, [Action::StartAgent(id(1))]);
    }
    script.now += Duration::from_secs(3);
    assert!(script.hear(1, Event::Lost(anyhow!("gone"))).is_err());
    Ok(())
}

#[test]
fn with_no_copy_of_the_state_left_the_group_is_founded_again() -> Result<()> {
    let mut script = Script::started(Goal::Finish);
    script.hear(0, STEP)?;
    for member in [0, 1] {
        script.hear(member, Event::Lost(anyhow!("gone")))?;
    }
    assert_eq!(script.see(view(0b10))?, [Action::StartAgent(id(1))]);
    assert_eq!(script.hear(1, Event::Ready)?, [start(1, 0b10)]);
    assert_eq!(script.run.steps(), Some(0));
    Ok(())
}

#[test]
fn a_lasting_program_is_released_once_all_have_stepped_and_agreed() -> Result<()> {
    let mut script = Script::started(Goal::Start);
    assert_eq!(script.hear(0, STEP)?, []);
    let release = |member| Action::Release(id(member), Lasting { sms: [(0, 4), (1, 4)].into() });
    assert_eq!(script.hear(1, STEP)?, [release(0), release(1)]);
    script.hear(0, Event::Released)?;
    assert!(!script.is_released);
    script.hear(1, Event::Released)?;
    assert!(script.is_released);
    Ok(())
}
