//! Members that die, pause and leave.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::block::{ABSENT, Block, SUSPECT, UP};
use crate::fleet::Fleet;
use crate::process::{Process, eventually, run};

/// The dead time is an hour, so only the closed port can have told the others.
#[test]
fn a_killed_member_is_absent_from_a_new_view_and_can_come_back() {
    let mut fleet = Fleet::up(3, &["--dead-time=1h"]);
    for victim in 0..3 {
        let witness = (victim + 1) % 3;
        let before = fleet.await_states(witness, &["up"; 3])["view"].as_u64();
        fleet.signal(victim, Signal::KILL);
        // The other survivor's view may arrive before this one has seen the link close.
        let status = fleet.await_status(witness, "a new view without it", |status| {
            status["view"].as_u64() > before && status["members"][victim]["state"] == "absent"
        });
        assert_eq!(status["quorum"], true);
        fleet.start(victim, &["--dead-time=1h"]);
        (0..3).for_each(|id| drop(fleet.await_states(id, &["up"; 3])));
    }
}

#[test]
fn a_stopped_member_is_suspect_then_absent_then_up_again() {
    let dead_time = Duration::from_secs(3);
    let mut fleet = Fleet::up(3, &["--dead-time=3s"]);
    let block = Block::open(&fleet.dir(0));
    let await_state =
        |state| eventually("a state", || (block.member(2).u32(0) == state).then_some(()));
    // Its last beat may have been a while before it stopped.
    let silent_since = Instant::now() - Duration::from_millis(500);
    fleet.signal(2, Signal::STOP);
    await_state(SUSPECT);
    assert!(silent_since.elapsed() >= dead_time / 3);
    await_state(ABSENT);
    assert!(silent_since.elapsed() >= dead_time);
    eventually("a view without it", || (block.header().u64(0x38) == 0b011).then_some(()));

    fleet.signal(2, Signal::CONT);
    await_state(UP);
    fleet.await_states(2, &["up"; 3]);
    assert!(!fleet.process(0).stderr().contains("went on without"));
}

#[test]
fn sigterm_says_goodbye_and_leaves_no_file() {
    let mut fleet = Fleet::up(3, &[]);
    fleet.signal(1, Signal::TERM);
    fleet.process(1).wait().success();
    assert_eq!(std::fs::read_dir(fleet.dir(1)).unwrap().count(), 0);
    fleet.await_states(0, &["up", "absent", "up"]);
    let log = eventually("the log", || {
        Some(fleet.process(0).stderr()).filter(|log| log.contains("lost"))
    });
    assert!(log.contains("lost member 1: it said goodbye"), "{log}");
}

#[test]
fn in_a_pair_member_one_waits_and_says_why() {
    let mut fleet = Fleet::up(2, &[]);
    fleet.signal(0, Signal::KILL);
    fleet.await_status(1, "no quorum", |status| status["quorum"] == false);
    assert!(run(fleet.mesh(1).arg("status")).success().contains("no quorum"));
    fleet.start(0, &[]);
    fleet.await_status(1, "a quorum", |status| status["quorum"] == true);
}

#[test]
fn down_names_a_member_that_it_cannot_tell() {
    let mut fleet = Fleet::up(3, &[]);
    fleet.signal(2, Signal::KILL);
    fleet.await_states(0, &["up", "up", "absent"]);
    run(fleet.mesh(0).arg("down")).refusal(0, &["no link to", "member 2"]);
}

#[test]
fn down_stops_every_member() {
    let mut fleet = Fleet::up(3, &[]);
    run(fleet.mesh(1).arg("down")).success();
    (0..3).for_each(|id| drop(fleet.process(id).wait().success()));
}

#[test]
fn a_member_that_is_paused_during_down_stops_when_it_goes_on() {
    let mut fleet = Fleet::up(3, &["--dead-time=1h", "--transport=tcp"]);
    fleet.signal(2, Signal::STOP);
    run(fleet.mesh(1).arg("down")).late_refusal(0, &["member 2", "did not confirm the stop"]);
    (0..2).for_each(|id| drop(fleet.process(id).wait().success()));
    assert!(fleet.process(1).stderr().contains("member 2 did not confirm the stop"));
    fleet.signal(2, Signal::CONT);
    fleet.process(2).wait().success();
}

#[test]
fn a_status_block_that_is_cut_short_or_written_over_is_put_back() {
    let fleet = Fleet::up(1, &[]);
    let path = fleet.dir(0).join("status");
    let len = std::fs::metadata(&path).unwrap().len();
    for contents in [vec![], b"oops\n".to_vec(), vec![0xff; 1 << 20]] {
        std::fs::write(&path, contents).unwrap();
        eventually("the block", || {
            let bytes = std::fs::read(&path).unwrap();
            (bytes.len() as u64 == len && bytes.starts_with(b"MESHSTAT")).then_some(())
        });
        fleet.await_states(0, &["up"]);
    }
}

#[test]
fn down_asks_on_a_terminal_and_elsewhere_says_what_it_ends() {
    let mut fleet = crate::jobs::fleet(2);
    let _job = Process::start(&mut fleet.script("--name train -n 1", "echo > up; exec sleep 600"));
    fleet.await_lines("up", 1);
    fleet.program(1, &["start", crate::own_code::COUNTER, "--sms=1", "--period=10ms"]).success();

    let (ours, theirs) = crate::process::terminal();
    let theirs = || theirs.try_clone().unwrap();
    let mut asking = fleet.mesh(1).arg("down").stdin(theirs()).stderr(theirs()).spawn().unwrap();
    rustix::io::write(&ours, b"n\n").unwrap();
    assert_eq!(eventually("its end", || asking.try_wait().unwrap()).code(), Some(1));
    assert_eq!(fleet.json("jobs train")["state"], "running");

    let told = run(fleet.mesh(1).arg("down"));
    assert!(["job train", "program counter"].iter().all(|it| told.stderr.contains(it)), "{told:?}");
    told.success();
    fleet.process(0).wait().success();
}
