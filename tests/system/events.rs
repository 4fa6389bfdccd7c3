//! `mesh events` gives each view change and stall its member, cause and duration.

use mesh_core::{GroupSpec, MemberSet, Operation};
use rustix::process::Signal;
use serde_json::Value;

use crate::attached::join;
use crate::fleet::Fleet;
use crate::process::{Process, children, eventually, run, signal};

#[track_caller]
fn await_event(fleet: &Fleet, (kind, member, cause): (&str, usize, &str), ongoing: bool) -> Value {
    eventually(&format!("{kind} of member {member}: {cause}"), || {
        let json = run(fleet.mesh(0).args(["events", "--json"])).success();
        serde_json::from_str::<Vec<Value>>(&json).unwrap().into_iter().rfind(|event| {
            event["kind"] == kind
                && event["member"] == member
                && event["cause"] == cause
                && event["ongoing"] == ongoing
        })
    })
}

#[test]
fn each_way_of_leaving_and_joining_has_its_cause() {
    let mut fleet = Fleet::up(3, &["--dead-time=2s"]);
    await_event(&fleet, ("joined", 2, "started"), false);
    fleet.signal(2, Signal::STOP);
    let silent = await_event(&fleet, ("left", 2, "silent"), false);
    assert!(silent["duration_us"].as_u64() >= Some(1_500_000), "{silent}");
    fleet.signal(2, Signal::CONT);
    await_event(&fleet, ("joined", 2, "returned"), false);
    fleet.signal(2, Signal::HUP);
    await_event(&fleet, ("left", 2, "goodbye"), false);
    fleet.start(2, &[]);
    await_event(&fleet, ("joined", 2, "restarted"), false);
    fleet.signal(2, Signal::KILL);
    await_event(&fleet, ("left", 2, "refused"), false);

    fleet.signal(1, Signal::KILL);
    await_event(&fleet, ("no_quorum", 1, "refused"), true);
    fleet.start(1, &[]);
    await_event(&fleet, ("no_quorum", 1, "refused"), false);
    assert!(run(fleet.mesh(0).arg("events")).success().contains("its port is closed"));
}

#[test]
fn a_stall_names_the_member_and_the_round_that_it_owes() {
    let mut fleet = Fleet::up(3, &[]);
    let endless = ["bench", "rounds", "--mode=attached", "--period=2ms", "--rounds=1000000"];
    let _rounds = Process::start(fleet.mesh(0).args(endless));
    fleet.await_rounds(0, 3);
    let worker = children(fleet.process(2).pid())[0];
    signal(worker, Signal::STOP);
    let is_long = |status: &Value| status["groups"][0]["waited_us"].as_u64() > Some(1_000_000);
    let group = fleet.await_status(0, "a long wait", is_long)["groups"][0].clone();
    let stall = await_event(&fleet, ("stall", 2, "late"), true);
    assert_eq!(
        (&stall["group"], stall["round"].as_u64()),
        (&group["name"], group["round"].as_u64().map(|last| last + 1))
    );

    signal(worker, Signal::CONT);
    eventually("its end", || {
        let over = await_event(&fleet, ("stall", 2, "late"), false);
        // On a busy machine a later stall may have taken its place.
        let longest = over["longest_us"].as_u64().or(over["duration_us"].as_u64());
        (over["round"].as_u64() >= stall["round"].as_u64()
            && longest >= group["waited_us"].as_u64())
        .then_some(())
    });

    for _ in 0..3 {
        fleet.await_rounds(0, 3);
        signal(worker, Signal::STOP);
        await_event(&fleet, ("stall", 2, "late"), true);
        signal(worker, Signal::CONT);
    }
    eventually("the count", || {
        let over = await_event(&fleet, ("stall", 2, "late"), false);
        (over["count"].as_u64() >= Some(4)).then_some(())
    });
    let table = run(fleet.mesh(0).arg("events")).success();
    let of_it = |line: &&str| {
        line.contains(" 2       stalled") && line.contains("late") && !line.contains("so far")
    };
    assert_eq!(table.lines().filter(of_it).count(), 1, "{table}");
}

#[test]
fn a_members_stall_ends_with_its_own_part() {
    let fleet = Fleet::up(3, &["--dead-time=1h"]);
    let spec = GroupSpec::new("g", MemberSet::first(3), 0);
    let mut all = [0, 1, 2].map(|id| join(&fleet, id, &spec));
    for participant in &mut all {
        participant.enter().unwrap();
    }
    for (participant, owing) in all.iter_mut().zip([&[1, 2][..], &[2], &[]]) {
        participant.start(Operation::Barrier, &[]).unwrap();
        await_stalls(&fleet, 0, owing);
    }
}

#[test]
fn an_entrant_that_is_late_after_its_donor_has_a_stall_of_its_own() {
    let fleet = Fleet::up(3, &["--dead-time=1h"]);
    let spec = GroupSpec::new("g", MemberSet::first(2), 0).with_state(8);
    let mut founders = [0, 1].map(|id| join(&fleet, id, &spec));
    for founder in &mut founders {
        founder.enter().unwrap();
    }
    let [donor, other] = &mut founders;
    let _entrant = join(&fleet, 2, &spec);
    fleet.await_status(1, "an entrant", |it| it["groups"][0]["participants"][2] == 2);
    other.start(Operation::Barrier, &[]).unwrap();
    let first = await_stalls(&fleet, 1, &[0]).remove(0);

    donor.start(Operation::Barrier, &[]).unwrap();
    let second = await_stalls(&fleet, 1, &[2]).remove(0);
    assert_eq!(second["round"], first["round"]);
    let waited = fleet.await_status(1, "a status", |_| true)["groups"][0]["waited_us"].as_u64();
    let charged = [first, second].iter().map(|it| it["duration_us"].as_u64()).sum::<Option<u64>>();
    assert!(charged.unwrap() <= waited.unwrap(), "{charged:?} of {waited:?}");
}

/// Waits until those are the members whose stalls last. On a busy machine, any cause may turn to a
/// missed heartbeat.
#[track_caller]
fn await_stalls(fleet: &Fleet, at: usize, members: &[usize]) -> Vec<Value> {
    eventually(&format!("the stalls of {members:?}"), || {
        let json = run(fleet.mesh(at).args(["events", "--json"])).success();
        let mut events = serde_json::from_str::<Vec<Value>>(&json).unwrap();
        events.retain(|event| event["kind"] == "stall" && event["ongoing"] == true);
        assert!(events.iter().all(|it| it["duration_us"].as_u64() >= Some(100_000)), "{json}");
        events.iter().map(|event| &event["member"]).eq(members).then_some(events)
    })
}

#[test]
fn a_daemon_that_is_paused_for_far_less_than_the_dead_time_is_blamed_itself() {
    let mut fleet = Fleet::up(3, &["--dead-time=1h"]);
    let endless = ["bench", "rounds", "--mode=attached", "--period=2ms", "--rounds=1000000"];
    let _rounds = Process::start(fleet.mesh(0).args(endless));
    fleet.await_rounds(0, 3);
    fleet.signal(2, Signal::STOP);
    await_event(&fleet, ("stall", 2, "silent"), true);
    fleet.signal(2, Signal::CONT);
    await_event(&fleet, ("stall", 2, "silent"), false);
    assert!(run(fleet.mesh(0).arg("events")).success().contains("its daemon is silent"));
}
