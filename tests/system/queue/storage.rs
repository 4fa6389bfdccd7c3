//! A database that is damaged, foreign or out of room.

use std::fs;

use rustix::process::Signal;

use crate::jobs::{fleet, under_limit};
use crate::process::{after, eventually, mesh, run};

#[test]
fn a_file_that_is_not_sound_is_named_and_left_as_it_is() {
    let mut fleet = fleet(1);
    let batch = fleet.submit("--wait --array 1-300", "seq 100");
    run(&mut fleet.call("run --detach --name done -n 1 true")).success();
    run(&mut fleet.call("wait done")).success();
    let (path, log) =
        (fleet.state_dir(0).join("queue.db"), fleet.state_dir(0).join("queue.db-wal"));
    eventually("the log to settle", || (fs::metadata(&log).unwrap().len() == 0).then_some(()));
    let sound = fs::read(&path).unwrap();
    let with = |at: usize, bytes: &[u8]| [&sound[..at], bytes, &sound[at + bytes.len()..]].concat();
    for (bytes, cause) in [
        (b"not a database at all".to_vec(), "damaged"),
        (sound[..sound.len() / 2].to_vec(), "damaged"),
        (with(sound.len() - 4096, &[0xff; 4096]), "damaged"),
        (with(60, &2u32.to_be_bytes()), "later release"),
        (with(68, b"else"), "another program"),
    ] {
        fleet.signal(0, Signal::TERM);
        fleet.process(0).wait_for_code();
        fs::write(&path, &bytes).unwrap();
        fleet.start(0, &[]);
        fleet.await_states(0, &["up"]);
        run(&mut fleet.submission("", "true")).refusal(1, &[cause, "queue.db"]);
        // A batch in it may come after the job.
        run(&mut fleet.call("gc done")).refusal(1, &[cause, "queue.db"]);
        assert!(run(&mut fleet.call("queue wait named")).stderr.contains(cause));
        assert!(fs::read(&path).unwrap() == bytes);
    }
    fs::write(&path, sound).unwrap();
    assert_eq!(fleet.column(&batch, "state").len(), 300);
}

/// A limit on a file's size stands in for a full disk, which takes root to make.
#[test]
fn a_submission_that_finds_no_room_is_refused_and_a_smaller_one_is_taken() {
    let fleet = under_limit("-f 10000", &[]);
    fleet.write("lines", "a line of some length\n".repeat(1_500_000));
    run(&mut fleet.submission("--each-line lines", "true")).refusal(1, &["queue.db", "ulimit -f"]);
    fleet.submit("--wait", "true");
    assert_eq!(fleet.json("queue list").as_array().unwrap().len(), 1);
}

#[test]
fn after_a_stop_the_database_alone_has_the_whole_queue() {
    let mut fleet = fleet(1);
    let done = fleet.submit("--wait --array 1-20", "echo {}");
    let open = fleet.submit("", "echo >> started; exec sleep 600");
    fleet.await_lines("started", 1);
    run(&mut fleet.call("down")).success();
    for beside in ["queue.db-wal", "queue.db-shm"] {
        fs::remove_file(fleet.state_dir(0).join(beside)).unwrap();
    }
    fleet.start(0, &[]);
    fleet.await_lines("started", 2);
    assert_eq!(fleet.column(&done, "state"), ["succeeded"; 20]);
    assert_eq!(fleet.column(&open, "state"), ["running"]);
}

/// One member has a queue of its own, and three have the record.
#[test]
fn a_private_fleets_batch_ends_when_its_results_pass_the_limit_on_files() {
    for members in ["--local=1", "--local=3"] {
        let words = "queue submit --wait --array 1-60 -- head -c 900000 /dev/zero";
        let ended = run(&mut after("ulimit -f 12000", mesh().arg(members).args(words.split(' '))));
        let is_cause =
            |line: &str| line.starts_with("mesh: batch 0-1: ") && line.contains("ulimit -f");
        assert!(ended.code == Some(1) && ended.stderr.lines().any(is_cause), "{ended:?}");
    }
}

#[test]
fn removing_a_batch_gives_its_room_back_and_keeps_what_its_tasks_wrote() {
    let fleet = fleet(2);
    fleet.write("large", vec![0; 4 << 20]);
    let batch = fleet
        .submit("--wait --array 1-8 --sync . --on 1", "echo > result{}; head -c 1000000 large");
    let ended = run(&mut fleet.call(&format!("queue remove {batch}")));
    assert!(ended.code == Some(0) && ended.stderr.contains("wrote stays on"), "{ended:?}");
    let left =
        "find ../state-? -size +300k ! -name reserve; find ../state-1 -name 'result*' | wc -l";
    eventually("the room", || {
        (run(&mut fleet.script("-n 1", left)).success() == "8\n").then_some(())
    });
}
