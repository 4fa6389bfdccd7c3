//! An attempt's decisions, with the test in the place of two agents that have two ranks each.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use mesh_core::job::{Attribute, Exit, JobId, JobState, Owner, Scope};
use meshd_client::control::{Daemon, MemberStatus};

use super::agent_handle::AgentHandle;
use super::deployment::Deployment;
use super::ending::{Ending, Kind};
use super::{Coordinator, Requirements, Spec};
use crate::exec::AttributeList;
use crate::jobs::protocol::{Order, Report};
use crate::supervise::channel::{Channel, End};

const GRACE: Duration = Duration::from_secs(60);

type Orders = Vec<(Order, Vec<u8>)>;

fn started() -> Report {
    Report::Started { pids: vec![100, 101] }
}

fn ended(rank: u32, exit: Exit) -> Report {
    Report::Ended { rank, exit, by_coordinator: false, lacked_memory: None }
}

fn killed(rank: u32) -> Report {
    Report::Ended { rank, exit: Exit::Signal(9), by_coordinator: true, lacked_memory: None }
}

/// Each agent says all that at once, and hangs up unless it is done. Returns the ending, and what each
/// was told after the launch.
fn attempt(keeps_going: bool, scripts: [Vec<Report>; 2]) -> (Option<Ending>, [Orders; 2]) {
    let mut attributes = AttributeList::default();
    if keeps_going {
        attributes.add(Owner::Job, Scope::Local, Attribute::KeepGoing);
    }
    let spec = Spec {
        after: Vec::new(),
        id: JobId(1),
        attributes,
        requirements: Requirements::default(),
        caller: None,
        sync: None,
        kept: Default::default(),
        home: None,
        warning: None,
        kill_after: GRACE,
        init_timeout: GRACE,
        restart_ranks: 0,
    };
    let nobody = Daemon { dir: "/nonexistent".into() };
    let mut coordinator = Coordinator::new(spec, nobody.into(), None, None).unwrap();
    let agents = scripts.map(|script| {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let id = coordinator.agents.len();
        let status = MemberStatus { id, address: format!("host{id}"), ..MemberStatus::default() };
        coordinator.agents.push(AgentHandle::new(
            Some(Channel::new(ours, End::Coordinator, GRACE).into()),
            &status,
            None,
        ));
        let mut agent = Channel::new(theirs.try_clone().unwrap(), End::Agent, GRACE);
        script.iter().for_each(|report| agent.send_with(report, &[b'a' + u8::from(id == 1)]));
        agent.flush();
        if !matches!(script.last(), Some(Report::Done)) {
            theirs.shutdown(std::net::Shutdown::Write).unwrap();
        }
        agent
    });
    let deployment = Deployment::new(&coordinator.spec, 0, 4, &coordinator.agents, &[2, 2]);
    coordinator.deployment = Some(deployment.unwrap());
    coordinator.advance(JobState::Launching);

    let ending = coordinator.attempt().unwrap();
    coordinator.flush();
    drop(coordinator);
    let orders =
        |mut agent: Channel| std::iter::from_fn(|| agent.await_next().ok()).skip(1).collect();
    (ending, agents.map(orders))
}

#[test]
fn a_job_whose_ranks_all_exit_with_0_has_no_failure() {
    let script = |first| {
        vec![started(), ended(first, Exit::Code(0)), ended(first + 1, Exit::Code(0)), Report::Done]
    };
    let (ending, orders) = attempt(false, [script(0), script(2)]);
    assert!(ending.is_none() && orders.iter().all(Vec::is_empty));
}

#[test]
fn a_crash_is_the_cause_even_if_the_exit_that_it_brought_on_is_heard_of_first() {
    let (ending, [orders, _]) = attempt(
        false,
        [
            vec![started(), ended(0, Exit::Code(1)), killed(1), Report::Done],
            vec![started(), killed(2), ended(3, Exit::Signal(11)), Report::Done],
        ],
    );
    let ending = ending.unwrap();
    assert_eq!((ending.kind, ending.rank, ending.code), (Kind::Struck, Some(3), 139));
    assert!(matches!(orders[..], [(Order::Freeze, _), (Order::Stop { signal: 9, .. }, _)]));
}

#[test]
fn with_keep_going_nobody_is_stopped_and_the_first_failure_stands() {
    let (ending, orders) = attempt(
        true,
        [
            vec![started(), ended(0, Exit::Code(3)), ended(1, Exit::Code(0)), Report::Done],
            vec![started(), ended(2, Exit::Signal(11)), ended(3, Exit::Code(0)), Report::Done],
        ],
    );
    assert_eq!(ending.map(|it| (it.rank, it.code)), Some((Some(0), 3)));
    assert!(orders.iter().all(Vec::is_empty));
}

#[test]
fn a_lost_member_is_worth_a_restart_and_a_program_that_cannot_start_is_not() {
    let survivor = || vec![started(), killed(0), killed(1), Report::Done];
    let lost = attempt(false, [survivor(), vec![started()]]).0.unwrap();
    assert!(lost.may_pass() && lost.cause.starts_with("lost host1 (member 1) with ranks 2-3"));
    let unstartable =
        attempt(false, [survivor(), vec![Report::Failed("no file".into())]]).0.unwrap();
    assert!(!unstartable.may_pass() && unstartable.cause == "on host1 (member 1), no file");
}

#[test]
fn a_fence_gives_every_node_the_data_of_all() {
    let script = |token| {
        vec![
            started(),
            Report::Fence { token, ranks: None, timeout: None, number: None },
            Report::Done,
        ]
    };
    let (_, orders) = attempt(false, [script(5), script(9)]);
    for (orders, asked) in orders.iter().zip([5, 9]) {
        let [(Order::Answer { token, status: 0 }, data)] = &orders[..] else { panic!("no answer") };
        assert_eq!((*token, &data[..]), (asked, &b"ab"[..]));
    }
}
