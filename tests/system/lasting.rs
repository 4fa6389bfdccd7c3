//! Programs that outlive their command: listing, reading, changing and stopping them.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::fleet::Fleet;
use crate::own_code::COUNTER;
use crate::process::{Ended, after, children, eventually, run, signal};
use crate::programs::{DIGITS, long_input, numbers};

impl Fleet {
    pub fn program(&self, id: usize, arguments: &[&str]) -> Ended {
        run(self.mesh(id).arg("program").args(arguments))
    }

    fn with_counter(size: usize) -> Self {
        let fleet = Self::up(size, &[]);
        fleet.program(0, &["start", COUNTER, "--sms=1"]).success();
        fleet
    }

    #[track_caller]
    fn await_list(&self, id: usize, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(what, || {
            serde_json::from_str(&self.program(id, &["list", "--json"]).stdout).ok().filter(&holds)
        })
    }

    /// Waits until the first program is in these states, by member.
    #[track_caller]
    pub fn await_program(&self, id: usize, states: &[&str]) -> Value {
        let holds = |list: &Value| {
            list[0]["members"]
                .as_array()
                .is_some_and(|all| all.iter().map(|one| &one["state"]).eq(states))
        };
        self.await_list(id, &format!("{states:?}"), holds)[0].take()
    }

    /// Waits for the counter to show `mark`, with no step lost and no round of mixed marks.
    #[track_caller]
    pub fn await_mark(&self, id: usize, mark: f64) -> f64 {
        eventually("the mark", || {
            let ended = self.program(id, &["output", "counter"]);
            let note = ended.stderr.clone();
            let output = numbers(&ended.success());
            assert!(note.contains(&format!("after {} steps", output[0])), "{note}: {output:?}");
            assert_eq!(output[1], 0.0, "a round mixed editions");
            (output[2] == mark).then_some(output[0])
        })
    }
}

#[test]
fn settings_upgrades_and_rollbacks_keep_the_state_and_never_mix() {
    let fleet = Fleet::with_counter(3);
    let mut steps = fleet.await_mark(0, 1000.0);
    for (id, change, mark, version) in [
        (1, &["set", "counter", "add=5"][..], 1005.0, 1),
        (2, &["upgrade", "counter", COUNTER, "-DVERSION=2"], 2005.0, 2),
        (0, &["upgrade", "counter", COUNTER, "-DVERSION=3", "--set=add=6"], 3006.0, 3),
        (0, &["rollback", "counter"], 2005.0, 2),
        (1, &["rollback", "counter"], 1005.0, 1),
    ] {
        fleet.program(id, change).success();
        let before = std::mem::replace(&mut steps, fleet.await_mark(id, mark));
        assert!(steps > before);
        let members = fleet.await_program(id, &["running"; 3])["members"].take();
        assert!(members.as_array().unwrap().iter().all(|member| member["version"] == version));
    }
    fleet.program(0, &["rollback", "counter"]).refusal(1, &["no version before 1"]);
    fleet.program(0, &["set", "counter", "add=1000"]).refusal(1, &["unchanged", "from 0 to 999"]);
    fleet.program(0, &["set", "counter", "ballast=8"]).refusal(1, &["the size of its state"]);
    fleet.program(0, &["set", "count", "add=1"]).refusal(1, &["no program is called"]);
    fleet.await_mark(2, 1005.0);
}

#[test]
fn if_one_member_cannot_load_an_upgrade_none_switches() {
    let mut fleet = Fleet::new(2);
    fleet.start(0, &[]);
    fleet.start_as(1, fleet.daemon(1, &[]).env("COUNTER_DISLIKES_THIS_MEMBER", "1"));
    fleet.await_states(0, &["up"; 2]);
    fleet.program(0, &["start", COUNTER, "--sms=1"]).success();
    let upgrade = |flag| fleet.program(0, &["upgrade", "counter", COUNTER, "-DVERSION=2", flag]);
    upgrade("-DFUSSY").refusal(1, &["unchanged, because of member 1", "crashed"]);
    upgrade("--set=ballast=100000").refusal(1, &["unchanged", "was started with room for"]);
    assert_eq!(fleet.await_program(0, &["running"; 2])["version"], 1);
    fleet.await_mark(1, 1000.0);
    upgrade("--set=ballast=4096").success();
    fleet.await_mark(1, 2000.0);
}

#[test]
fn a_returning_member_fetches_the_latest_version_and_can_carry_it_alone() {
    let mut fleet = Fleet::up(3, &[]);
    fleet.program(0, &["start", COUNTER, "--sms=1", "--input", DIGITS]).success();
    fleet.signal(0, Signal::KILL);
    fleet.await_rounds(1, 2);
    fleet.program(1, &["upgrade", "counter", COUNTER, "-DVERSION=2"]).success();
    let steps = fleet.await_mark(1, 2000.0);
    // Each in turn is replaced, until no process of the start is left.
    for id in 0..3 {
        fleet.start(id, &[]);
        fleet.await_rounds(id, 3);
        fleet.await_program(id, &["running"; 3]);
    }
    assert!(fleet.await_mark(0, 2000.0) > steps);
    fleet.program(2, &["rollback", "counter"]).success();
    fleet.await_mark(0, 1000.0);
}

#[test]
fn the_log_says_why_a_returning_member_stays_out() {
    let mut fleet = Fleet::new(3);
    (0..2).for_each(|id| fleet.start(id, &[]));
    let input = long_input(fleet.root.path());
    fleet.program(0, &["start", COUNTER, "--sms=1", "--period=5ms", "--input", &input]).success();
    fleet.start_as(2, &mut after("ulimit -f 512", &fleet.daemon(2, &[])));
    let line = eventually("the cause", || {
        let log = fleet.program(1, &["logs", "counter"]).success();
        log.lines().find(|line| line.contains("member 2 could not join")).map(String::from)
    });
    assert!(line.contains("cannot hold the input") && line.contains("ulimit -f"), "{line}");

    fleet.start(2, &[]);
    fleet.await_program(0, &["running"; 3]);
}

#[test]
fn a_large_state_outlasts_a_change_and_every_member_that_first_had_it() {
    let mut fleet = Fleet::up(3, &[]);
    fleet.program(0, &["start", COUNTER, "--sms=1", "--set=ballast=3000000"]).success();
    let mut steps = fleet.await_mark(0, 1000.0);
    fleet.program(1, &["set", "counter", "add=5"]).success();
    for id in 0..3 {
        fleet.start(id, &[]);
        fleet.await_rounds(id, 3);
        fleet.await_program(id, &["running"; 3]);
        let before = std::mem::replace(&mut steps, fleet.await_mark(id, 1005.0));
        assert!(steps > before);
    }
}

#[test]
fn a_member_that_was_paused_through_a_change_or_a_stop_catches_up() {
    let mut fleet = Fleet::up(3, &["--dead-time=1s"]);
    fleet.program(0, &["start", COUNTER, "--sms=1"]).success();
    let behind_its_back = |fleet: &mut Fleet, change: &[&str]| {
        fleet.signal(2, Signal::STOP);
        fleet.await_states(0, &["up", "up", "absent"]);
        // On a busy machine, so short a dead time can cost the others a view.
        eventually("the change", || (fleet.program(0, change).code == Some(0)).then_some(()));
        fleet.signal(2, Signal::CONT);
        fleet.await_states(2, &["up"; 3]);
    };
    behind_its_back(&mut fleet, &["set", "counter", "add=9"]);
    fleet.await_rounds(2, 3);
    fleet.await_mark(2, 1009.0);
    behind_its_back(&mut fleet, &["stop", "counter"]);
    fleet.await_list(2, "the end", |list| *list == json!([]));
}

#[test]
fn programs_have_disjoint_cores_and_a_stop_frees_them() {
    let mut fleet = Fleet::with_counter(2);
    let cores = fleet.await_states(0, &["up"; 2])["members"][0]["sms"].as_u64().unwrap();
    let start =
        |fleet: &Fleet, flags: &[&str]| fleet.program(1, &[&["start", COUNTER], flags].concat());
    start(&fleet, &[]).refusal(1, &["called counter already"]);
    let numbers = format!(
        "asks for {cores}, but other programs hold 1 of its {cores} SMs or cores, which leaves {}",
        cores - 1
    );
    if cores > 1 {
        start(&fleet, &["--name=more", &format!("--sms={cores}")])
            .late_refusal(1, &["member 0", &numbers]);
        start(&fleet, &["--name=more", "--sms=1"]).success();
        let list = fleet.await_list(0, "two rates", |list| {
            (0..2).all(|i| list[i]["rate"].as_f64() > Some(0.0))
        });
        assert_ne!(list[0]["members"][1]["sms"], list[1]["members"][1]["sms"]);
        fleet.program(0, &["stop", "more"]).success();
    }
    let table = fleet.program(0, &["list"]).success();
    assert!(table.lines().nth(1).unwrap().starts_with("counter  running  1"), "{table}");
    fleet.program(1, &["stop", "counter"]).success();
    assert_eq!(fleet.program(0, &["list", "--json"]).success().trim(), "[]");
    let daemon = fleet.process(0).pid();
    eventually("the workers to go", || children(daemon).is_empty().then_some(()));
    start(&fleet, &[&format!("--sms={cores}")]).success();
}

#[test]
fn a_member_where_it_crashes_is_listed_and_one_where_it_is_killed_returns() {
    let mut fleet = Fleet::with_counter(3);
    let daemon = fleet.process(1).pid();
    let runner = || children(daemon).into_iter().flat_map(children).next();
    let killed = runner().unwrap();
    signal(killed, Signal::KILL);
    eventually("another runner", || runner().filter(|&other| other != killed));
    fleet.await_rounds(1, 3);
    fleet.await_program(0, &["running"; 3]);

    fleet.program(0, &["set", "counter", "crash_on=2", "add=1"]).success();
    let program = fleet.await_program(0, &["running", "running", "failed"]);
    assert!(program["members"][2]["problem"].as_str().unwrap().contains("crashed"), "{program}");
    fleet.await_mark(2, 1001.0);
    // The change that mends it brings that member back.
    fleet.program(0, &["set", "counter", "crash_on=-1"]).success();
    fleet.await_program(0, &["running"; 3]);
}

#[test]
fn a_started_program_that_ends_keeps_its_output_until_it_is_stopped() {
    let fleet = Fleet::up(2, &[]);
    fleet.program(0, &["start", COUNTER, "--set=steps=3"]).success();
    fleet.await_program(1, &["done"; 2]);
    assert_eq!(fleet.await_mark(1, 1000.0), 3.0);
    fleet.program(0, &["start", COUNTER, "--name=next", "--set=steps=3"]).success();
    fleet.program(0, &["stop", "counter"]).success();
    fleet.program(0, &["output", "counter"]).refusal(1, &["no program is called"]);
}

#[test]
fn a_change_that_crashes_everywhere_fails_and_the_version_before_goes_on() {
    let fleet = Fleet::with_counter(3);
    let mut steps = fleet.await_mark(0, 1000.0);
    for (change, cause) in [
        (&["upgrade", "counter", COUNTER, "-DVERSION=2", "--set=fault=1"][..], "SIGSEGV"),
        (&["set", "counter", "fault=2", "add=1"], "assert"),
    ] {
        fleet.program(1, change).refusal(1, &["every member", "version 1 goes on", cause]);
        assert_eq!(fleet.await_program(0, &["running"; 3])["version"], 1);
        let before = std::mem::replace(&mut steps, fleet.await_mark(2, 1000.0));
        assert!(steps > before);
    }
    let upgraded = fleet.program(0, &["upgrade", "counter", COUNTER, "-DVERSION=3"]);
    assert!(upgraded.stderr.contains("version 3 is running"), "{upgraded:?}");
    fleet.await_mark(1, 3000.0);
}

#[test]
fn a_rollback_revives_a_program_that_failed_after_its_change() {
    let fleet = Fleet::up(2, &[]);
    fleet.program(0, &["start", COUNTER, "--sms=1", "--period=20ms"]).success();
    let steps = fleet.await_mark(0, 1000.0);
    // If the machine is so slow that this comes at once, the command goes back by itself.
    let fault_step = format!("fault_step={}", steps + 100.0);
    if fleet.program(0, &["set", "counter", "add=1", "fault=1", &fault_step]).code == Some(0) {
        fleet.await_program(0, &["failed"; 2]);
        fleet.program(1, &["rollback", "counter"]).success();
    }
    fleet.await_program(0, &["running"; 2]);
    assert!(fleet.await_mark(1, 1000.0) > steps);
}

#[test]
fn a_failure_that_comes_before_a_change_is_not_blamed_on_it_and_undoes_nothing() {
    let fleet = Fleet::up(1, &[]);
    fleet.program(0, &["start", COUNTER, "--sms=1", "--period=20ms", "--step-limit=4s"]).success();
    let hang_step = format!("hang_step={}", fleet.await_mark(0, 1000.0) + 150.0);
    // If the machine is so slow that it hangs at once, there is nothing to see.
    if fleet.program(0, &["set", "counter", "add=1", "hang_on=0", &hang_step]).code == Some(0) {
        fleet.await_list(0, "the hang", |list| list[0]["members"][0]["problem"].is_string());
        assert_eq!(fleet.program(0, &["set", "counter", "add=2"]).code, Some(1));
        assert_eq!(fleet.await_program(0, &["failed"])["settings"]["add"], "1");
    }
}

#[test]
fn a_change_costs_two_rounds() {
    let fleet = Fleet::up(3, &[]);
    fleet.program(0, &["start", COUNTER, "--sms=1", "--period=1ms"]).success();
    for add in 1..=10 {
        fleet.program(add % 3, &["set", "counter", &format!("add={add}")]).success();
    }
    // With its last step behind it, the program ends after one more, and its counts stand still.
    fleet.program(0, &["set", "counter", "steps=1"]).success();
    let changed = fleet.await_program(0, &["done"; 3]);
    fleet.program(0, &["start", COUNTER, "--name=unchanged", "--sms=1", "--set=steps=5"]).success();
    let list = fleet.await_list(0, "its end", |list| list[1]["state"] == "done");
    let idle =
        |program: &Value| program["round"].as_u64().unwrap() - program["steps"].as_u64().unwrap();
    assert_eq!(idle(&changed) - idle(&list[1]), 2 * 11);
}
