//! Batches, through the loss of the leader.

use meshd_uring::queue::Worker;
use rustix::process::Signal;
use serde_json::Value;

use super::FLAGS;
use crate::fleet::Fleet;
use crate::process::{PATIENCE, Process, eventually};
use crate::queue::GATED;

fn column(fleet: &Fleet, at: usize, batch: &str, key: &str) -> Vec<Value> {
    let tasks = fleet.json_at(at, &format!("queue list {batch}"));
    tasks.as_array().unwrap().iter().map(|task| task[key].clone()).collect()
}

#[test]
fn running_tasks_and_their_output_outlive_each_member_in_turn_with_its_disk() {
    let mut fleet = Fleet::up(3, FLAGS);
    for victim in 0..3 {
        let others: Vec<_> = (0..3).filter(|&id| id != victim).collect();
        let (on, survivor) = (format!("--on {},{}", others[0], others[1]), others[0]);
        let script = format!(
            "echo before {{}}; echo >> started{victim}; until [ -e go{victim} ]; do sleep 0.01; done; echo after"
        );
        let mut submission = fleet.submission(&format!("--array 1-3 {on}"), &script);
        let batch = crate::process::run(submission.env("MESH_DIR", fleet.dir(victim))).success();
        assert!(batch.starts_with(&format!("{victim}-")));
        fleet.await_lines(&format!("started{victim}"), 2);
        let mut waiter = Process::start(fleet.mesh(survivor).args(["queue", "wait", &batch]));

        fleet.wipe(victim);
        fleet.write(&format!("go{victim}"), "");
        waiter.wait().success();
        assert_eq!(fleet.await_lines(&format!("started{victim}"), 3).len(), 3);
        assert_eq!(column(&fleet, survivor, &batch, "attempts"), [1; 3]);
        let output = fleet.at(survivor, &format!("queue output {batch}")).success();
        assert_eq!(output, "before 1\nafter\nbefore 2\nafter\nbefore 3\nafter\n");
        fleet.start(victim, FLAGS);
        fleet.await_states(victim, &["up"; 3]);
        fleet.await_voters(&[0, 1, 2]);
    }
    assert_eq!(fleet.json("queue list").as_array().unwrap().len(), 3);
}

#[test]
fn a_killed_leaders_own_task_runs_again_without_the_grace_and_no_other_does() {
    let mut fleet = Fleet::up(3, FLAGS);
    let batch = fleet.submit("--array 1-3 --grace 1h", GATED);
    fleet.await_lines("started", 3);
    assert_eq!(fleet.await_voters(&[0, 1, 2]), 0);
    fleet.signal(0, Signal::KILL);
    fleet.write("go", "");
    fleet.at(2, &format!("queue wait {batch}")).success();
    assert!(fleet.await_lines("started", 3).len() <= 4);
}

#[test]
fn a_silent_leaders_task_is_dead_before_it_runs_elsewhere() {
    let mut fleet = Fleet::up(3, &["--slots=1", "--dead-time=1s"]);
    let script = "[ -e first ] || { echo $$ > first; exec sleep 600; }; ! kill -0 $(cat first)";
    fleet.at(0, "drain 1,2").success();
    let batch = fleet.submit("--grace 2s", script);
    fleet.pid_in("first");
    fleet.at(0, "drain 1,2 --undo").success();
    // Its server and its agent go on talking to each other.
    fleet.signal(0, Signal::STOP);
    fleet.await_states(1, &["absent", "up", "up"]);
    fleet.at(1, &format!("queue wait {batch}")).success();
}

#[test]
fn a_task_that_ends_while_there_is_no_leader_keeps_its_result() {
    let mut fleet = Fleet::up(2, FLAGS);
    let batch = fleet.submit("--on 1", &format!("{GATED}; head -c 3000000 /dev/zero; exit 5"));
    let task = fleet.pid_in("started");
    let server = fleet.server_of(0);
    crate::process::signal(server, Signal::STOP);
    fleet.write("go", "");
    fleet.kill_server(0);
    eventually("its end", || (!crate::process::is_running(task)).then_some(()));
    fleet.await_batch(&batch, |it| it["state"] == "failed");
    assert!(fleet.queue(&format!("output {batch}")).contains("1951424 bytes are cut"));
    assert_eq!(fleet.column(&batch, "exit_code"), [5]);
    assert_eq!(fleet.await_lines("started", 1).len(), 1);
}

#[test]
fn a_worker_on_any_member_takes_tasks_and_goes_on_under_the_next_leader() {
    let mut fleet = Fleet::up(3, FLAGS);
    let lines: String = (0..3000).map(|it| format!("{it} {}\n", "x".repeat(it % 400))).collect();
    fleet.write("lines", &lines);
    let batch = fleet.queue("submit --app ours --each-line lines");
    let mut leaver = Worker::open(fleet.dir(1), "ours").unwrap();
    assert_eq!(leaver.reserve(Some(PATIENCE)).unwrap().number, 1);
    drop(leaver);

    let mut worker = Worker::open(fleet.dir(2), "ours").unwrap();
    let mut done = 0;
    eventually("all tasks", || {
        while let Ok(task) = worker.reserve(Some(std::time::Duration::from_millis(100))) {
            let output = [task.input, b"\n"].concat();
            worker.complete(0, &output).unwrap();
            done += 1;
            if done == 1500 {
                fleet.signal(0, Signal::KILL);
            }
        }
        (fleet.json_at(1, "queue list")[0]["state"] == "succeeded").then_some(())
    });
    assert!(fleet.at(1, &format!("queue output {batch}")).success() == lines);
}
