//! Work that comes after other work.

use std::fs;
use std::time::{Duration, SystemTime};

use rustix::process::Signal;

use super::FLAGS;
use crate::fleet::Fleet;
use crate::process::{Process, eventually, run};

fn submit(fleet: &Fleet, flags: &str, script: &str) {
    run(fleet.call(&format!("queue submit {flags} -- sh -c")).arg(script)).success();
}

#[test]
fn later_work_finds_what_earlier_work_kept_on_any_member() {
    let mut fleet = Fleet::up(3, FLAGS);
    let first = format!("{}; mkdir -p model; echo weights > model/w", fleet.gate("go"));
    fleet.detach(0, "--sync . --keep model --name train --hosts 2", &first);
    let score = "mkdir -p out; sed s/$/-{}/ model/w > out/score";
    submit(&fleet, "--sync . --keep out --name eval --after train --array 1-2 --on 1", score);
    submit(&fleet, "--sync . --name plain --after train --on 0", "cat model/w");
    fleet.detach(
        1,
        "--sync . --name report --after eval --after train --hosts 0",
        "cat model/w */out/score",
    );
    let mut attached = Process::start(&mut fleet.script("--after report -n 1", "echo last"));
    eventually("a reason", || attached.stderr().find("to succeed"));
    assert!(fleet.json("jobs report")["cause"].as_str().unwrap().contains("batch 0-1 and job"));
    assert!(fleet.at(2, "queue list").success().contains("0-1 waits: it is waiting for job"));
    let leader = fleet.await_voters(&[0, 1, 2]);
    fleet.kill_server(leader);

    fleet.open_gate("go");
    assert_eq!(attached.wait().success(), "last\n");
    assert_eq!(fleet.at(2, "logs report").success(), "weights\nweights-1\nweights-2\n");
    assert_eq!(fleet.at(2, "queue output plain -f").success(), "weights\n");
    fleet.at(0, "fetch eval").success();
    assert_eq!(fs::read_to_string(fleet.work().join("2/out/score")).unwrap(), "weights-2\n");
    assert!(fleet.at(0, "gc eval").success().contains("freed"));
    assert_eq!(fleet.at(0, "fetch eval").code, Some(1));
}

#[test]
fn a_failure_goes_down_the_chain_and_a_retry_looks_again() {
    for size in [1, 2] {
        let fleet = Fleet::up(size, FLAGS);
        submit(&fleet, "--name first", &format!("{}; test -e mended", fleet.gate("go")));
        submit(&fleet, "--name second --after first", "echo ran > second");
        fleet.detach(0, "--name third --after second", "touch third");
        fleet.detach(0, "--name late --after second --timeout 1s", "touch third");
        fleet.detach(0, "--name killed --after second", "touch third");
        fleet.at(0, "kill killed").success();
        assert_eq!(fleet.at(0, "wait late").code, Some(124));
        fleet.open_gate("go");
        fleet.at(0, "queue wait second").late_refusal(1, &["batch 0-1", "did not succeed"]);
        assert!(
            fleet.await_job(0, "third", "failed")["cause"].as_str().unwrap().contains("batch 0-2")
        );
        fleet.at(0, "run --after third true").late_refusal(1, &["did not succeed"]);
        fleet.at(0, "run --after 0-9 true").refusal(1, &["no batch 0-9"]);
        assert_eq!(fs::read_dir(fleet.work()).unwrap().count(), 0);

        fs::write(fleet.work().join("mended"), "").unwrap();
        fleet.at(0, "queue retry first").success();
        fleet.at(0, "queue retry second --wait").success();
        assert_eq!(fleet.await_lines("second", 1), ["ran"]);
    }
}

#[test]
fn what_later_work_needs_is_not_collected_and_a_newer_file_is_spared() {
    let fleet = Fleet::up(2, FLAGS);
    run(&mut fleet
        .script("--sync . --keep out --name train -n 1", "mkdir -p out; echo kept > out/a"))
    .success();
    let edited = fs::File::create(fleet.work().join("out/a")).unwrap();
    edited.set_modified(SystemTime::now() + Duration::from_secs(60)).unwrap();
    submit(&fleet, "--name gate --on 0", &fleet.gate("go"));
    submit(&fleet, "--name later -n 2 --after train --after gate", "cat out/a");
    fleet.at(0, "gc train").refusal(1, &["0-2 comes after"]);
    fleet.open_gate("go");
    assert_eq!(fleet.at(0, "queue output -f later").success(), "kept\nkept\n");
    assert_eq!(fs::read(fleet.work().join("out/a~")).unwrap(), b"");
    fleet.at(0, "gc train").success();
}

#[test]
fn later_work_does_not_start_without_what_only_absent_members_hold() {
    let mut fleet = Fleet::up(5, FLAGS);
    fleet.detach(
        0,
        "--sync . --keep out --name train --hosts 3,4",
        "mkdir -p out; echo kept > out/a",
    );
    fleet.at(0, "wait train").success();
    [3, 4].into_iter().for_each(|id| fleet.signal(id, Signal::KILL));
    fleet.await_states(0, &["up", "up", "up", "absent", "absent"]);
    fleet.at(0, "run --sync . --after train -n 1 true").late_refusal(1, &["2 members are absent"]);
}
