//! `--restart-ranks`, and the size of a job after `--restarts`.

use std::fs;

use rustix::process::Signal;

use super::{fleet, sorted};
use crate::process::{Process, eventually, is_running, run, signal};

/// It notes each start, and a child in its process group, and ends once there is a file `end`.
const WAIT: &str = r#"sleep 600 & echo $! > child$MESH_RANK; echo $$ > rank$MESH_RANK
echo $MESH_RANK:$MESH_MEMBER:$MESH_RANK_RESTART >> starts
until [ -e end ]; do sleep 0.02; done; kill $!"#;

#[test]
fn a_failed_rank_starts_again_alone_once_its_processes_are_gone() {
    let fleet = fleet(2);
    let mut job = Process::start(&mut fleet.script("-n 3 --restart-ranks 2", WAIT));
    fleet.await_lines("starts", 3);
    for (rank, starts) in [(2, 4), (2, 5)] {
        let child = fleet.pid_in(&format!("child{rank}"));
        signal(fleet.pid_in(&format!("rank{rank}")), Signal::KILL);
        fleet.await_lines("starts", starts);
        assert!(!is_running(child));
    }
    fs::write(fleet.work().join("end"), "").unwrap();
    let ended = job.wait();
    assert!(ended.stderr.contains("restarting rank 2 (2 of 2): rank 2 on "), "{}", ended.stderr);
    ended.success();
    assert_eq!(
        sorted(&fleet.await_lines("starts", 5).join("\n")),
        ["0:0:", "1:0:", "2:1:", "2:1:1", "2:1:2"]
    );
}

#[test]
fn a_failure_past_the_last_restart_ends_the_job_unless_it_keeps_going() {
    let fleet = fleet(1);
    let script = "echo $MESH_RANK; [ $MESH_RANK = 0 ] || exit 7";
    let ended = run(&mut fleet.script("-n 2 --restart-ranks 2 --keep-going", script));
    assert_eq!(
        (ended.code, sorted(&ended.stdout)),
        (Some(7), ["0", "1", "1", "1"].map(String::from).into())
    );
    let script = "[ $MESH_RANK = 0 ] && exec sleep 600; exit 7";
    assert_eq!(run(&mut fleet.script("-n 2 --restart-ranks 1", script)).code, Some(7));
}

#[test]
fn a_lost_members_ranks_go_where_there_is_room_or_wait_for_it() {
    let mut fleet = fleet(3);
    let mut job = Process::start(&mut fleet.script(
        "-n 3 --map-by node --restart-ranks 3 --sync .",
        &format!("cd {:?}; {WAIT}", fleet.work()),
    ));
    fleet.await_lines("starts", 3);
    fleet.signal(2, Signal::KILL);
    assert_eq!(fleet.await_lines("starts", 4)[3], "2:0:1");

    fleet.start(2, &["--slots=0"]);
    fleet.await_states(0, &["up"; 3]);
    fleet.signal(1, Signal::KILL);
    crate::process::eventually("the loss", || job.stderr().find("restarting rank 1 (2 of 3) once"));
    fleet.start(1, &["--slots=1"]);
    assert_eq!(fleet.await_lines("starts", 5)[4], "1:1:1");
    fs::write(fleet.work().join("end"), "").unwrap();
    job.wait().success();
    let id = fleet.json("jobs")[0]["id"].as_str().unwrap().to_owned();
    let record = fleet.json(&format!("jobs {id}"));
    assert_eq!((&record["ranks"][2]["member"], &record["rank_restarts"]), (&0.into(), &2.into()));
}

#[test]
fn a_job_that_has_shrunk_says_so_and_grows_back_at_its_next_restart() {
    let mut fleet = fleet(2);
    let script = "echo $$ > rank$MESH_RANK; echo $WORLD_SIZE >> sizes; exec sleep 600";
    let job = Process::start(&mut fleet.script("-n 4 --restarts 2", script));
    fleet.await_lines("sizes", 4);
    fleet.signal(1, Signal::TERM);
    fleet.await_lines("sizes", 6);
    assert!(run(&mut fleet.call("jobs")).success().contains("2 of 4"));

    fleet.start(1, &["--slots=2"]);
    fleet.await_states(0, &["up", "up"]);
    signal(fleet.pid_in("rank0"), Signal::KILL);
    assert_eq!(fleet.await_lines("sizes", 10).concat(), "4444224444");
    for line in ["goes on with 2 of its 4 ranks", "grows from 2 to 4 ranks"] {
        eventually(line, || job.stderr().contains(line).then_some(()));
    }
}
