//! Lost members, missed deadlines, and the death of the queue's own processes.

use rustix::process::Signal;

use super::GATED;
use crate::fleet::Fleet;
use crate::jobs::fleet;
use crate::process::{Process, eventually, is_running, run, signal};

#[test]
fn the_tasks_of_a_lost_member_run_elsewhere() {
    let mut fleet = fleet(2);
    let batch = fleet.submit("--array 1-4", GATED);
    fleet.await_lines("started", 4);
    fleet.signal(1, Signal::KILL);
    fleet.await_batch(&batch, |it| it["running"] == 2);
    fleet.write("go", "");
    fleet.queue(&format!("wait {batch}"));
    assert_eq!(fleet.column(&batch, "member"), [0; 4]);
    assert_eq!(fleet.column(&batch, "attempts").iter().filter(|it| **it == 2).count(), 2);
}

#[test]
fn a_member_that_is_cut_off_has_killed_its_task_before_another_gets_it() {
    let mut fleet = fleet(2);
    run(&mut fleet.call("drain 0")).success();
    let script =
        "[ $MESH_ATTEMPT = 1 ] && { echo $$ > first; exec sleep 600; }; ! kill -0 $(cat first)";
    let batch = fleet.submit("--grace 3s", script);
    fleet.pid_in("first");
    run(&mut fleet.call("drain 0 --undo")).success();
    fleet.signal(1, Signal::STOP);
    fleet.queue(&format!("wait {batch}"));
    assert_eq!(fleet.column(&batch, "attempts"), [2]);
}

#[test]
fn past_its_deadline_a_task_is_killed_and_runs_elsewhere() {
    let fleet = fleet(2);
    let script = "echo $MESH_MEMBER $$ >> tries; exec sleep 600";
    let ended = run(&mut fleet.submission("--wait --deadline 1s --retries 1", script));
    assert!(ended.code == Some(1) && ended.stderr.contains("past its deadline of 1s"), "{ended:?}");
    let tries = fleet.await_lines("tries", 2);
    assert!(tries.len() == 2 && tries[0][..1] != tries[1][..1], "{tries:?}");
    assert!(tries.iter().all(|line| !is_running(line[2..].parse().unwrap())));
}

#[test]
fn a_wait_with_no_daemon_says_so() {
    run(Fleet::new(1).mesh(0).args(["queue", "wait", "0-1"])).refusal(1, &["no daemon is running"]);
}

#[test]
fn a_batch_outlives_its_server_and_its_daemon_and_repeats_nothing_that_was_done() {
    let mut fleet = fleet(2);
    let batch = fleet
        .submit("--array 1-12", &format!("echo {{}} >> runs; [ {{}} -le 6 ] || {{ {GATED}; }}"));
    let mut waiter = Process::start(fleet.mesh(1).args(["queue", "wait", &batch]));
    fleet.await_batch(&batch, |it| it["succeeded"] == 6);
    let first = fleet.await_lines("started", 4);
    signal(fleet.server_of(0), Signal::KILL);
    eventually("a word of it", || waiter.stderr().contains("server is back").then_some(()));
    fleet.await_batch(&batch, |it| it["running"] == 4);
    assert_eq!(fleet.await_lines("started", 4), first);

    fleet.signal(0, Signal::KILL);
    eventually("a word of that", || waiter.stderr().contains("no quorum").then_some(()));
    fleet.write("go", "");
    fleet.start(0, &["--slots=2"]);
    waiter.wait().success();
    let runs = fleet.await_lines("runs", 12);
    assert!(
        (1..=6).all(|task| runs.iter().filter(|run| **run == task.to_string()).count() == 1),
        "{runs:?}"
    );
    assert_eq!(fleet.column(&batch, "state"), ["succeeded"; 12]);
}

#[test]
fn tasks_all_run_under_a_low_limit_on_open_files() {
    let fleet = crate::jobs::under_limit("-n 40", &["--slots=64"]);
    fleet.submit("--wait --array 1-500", "sleep 0.01");
}

#[test]
fn a_task_that_kills_its_parent_fails_alone() {
    let fleet = Fleet::up(1, &["--slots=4"]);
    let others = fleet.submit("--array 1-3", GATED);
    fleet.await_lines("started", 3);
    for signal in ["KILL", "TERM"] {
        let script =
            format!("setsid sleep 600 & echo $$ $! > left; kill -{signal} $PPID; sleep 600");
        let ended = run(&mut fleet.submission("--wait", &script));
        let cause = format!("its parent process was killed by SIG{signal}");
        assert!(ended.code == Some(1) && ended.stderr.contains(&cause), "{ended:?}");
        let left = fleet.await_lines("left", 1).remove(0);
        assert!(left.split(' ').all(|pid| !is_running(pid.parse().unwrap())));
    }
    fleet.submit("--wait", "kill -STOP $PPID");
    fleet.write("go", "");
    fleet.queue(&format!("wait {others}"));
    assert_eq!(fleet.column(&others, "attempts"), [1; 3]);
}

#[test]
fn a_task_s_end_kills_what_it_left_running_and_nothing_of_its_neighbour_s() {
    let fleet = Fleet::up(1, &["--slots=2"]);
    let orphan = |file| format!("(setsid sleep 600 >/dev/null 2>&1 & echo $! > {file})");
    let neighbour = fleet.submit("", &format!("{}; {GATED}", orphan("kept")));
    fleet.await_lines("started", 1);
    fleet.submit("--wait", &orphan("swept"));
    assert!(is_running(fleet.pid_in("kept")) && !is_running(fleet.pid_in("swept")));
    fleet.write("go", "");
    fleet.queue(&format!("wait {neighbour}"));
    assert!(!is_running(fleet.pid_in("kept")));
}

#[test]
fn more_tasks_than_a_daemon_has_clients_run_at_once_and_commands_still_work() {
    let mut fleet = Fleet::up(1, &["--slots=600"]);
    let script = "echo $$ >> started; exec sleep 600";
    let batch = fleet.submit("--array 1-600", script);
    let first = fleet.await_lines("started", 600);
    assert_eq!(fleet.json("status")["problems"], serde_json::json!([]));
    fleet.queue(&format!("cancel {batch}"));

    fleet.submit("--array 1-600", script);
    let all = fleet.await_lines("started", 1200);
    assert!(first.iter().all(|pid| !is_running(pid.parse().unwrap())));
    run(&mut fleet.call("down")).success();
    fleet.process(0).wait().success();
    eventually("their end", || {
        all.iter().all(|pid| !is_running(pid.parse().unwrap())).then_some(())
    });
}

/// Short tasks are sent ahead, where the machine is fast enough to make them short.
#[test]
fn among_short_tasks_a_long_one_an_orphan_or_a_killed_parent_costs_no_other_its_one_run() {
    let fleet = Fleet::up(1, &["--slots=2"]);
    let script = format!(
        "echo {{}} >> runs; case {{}} in 300) {GATED};; *50) sleep 600 >&- 2>&- & ;; *75) kill -9 $PPID; sleep 600;; esac"
    );
    let batch = fleet.submit("--array 1-600", &script);
    fleet.await_batch(&batch, |it| it["succeeded"] == 593 && it["failed"] == 6);
    fleet.write("go", "");
    fleet.await_batch(&batch, |it| it["succeeded"] == 594);
    let mut runs: Vec<u32> =
        fleet.await_lines("runs", 600).iter().map(|it| it.parse().unwrap()).collect();
    runs.sort_unstable();
    assert!(runs.into_iter().eq(1..=600));
    assert_eq!(fleet.column(&batch, "attempts"), [1; 600]);
}

#[test]
fn a_new_server_starts_no_task_that_an_absent_member_may_still_run() {
    let mut fleet = Fleet::up(3, &["--slots=1", "--dead-time=1s"]);
    let script =
        "[ $MESH_ATTEMPT = 1 ] && { echo $$ > first; exec sleep 600; }; ! kill -0 $(cat first)";
    let batch =
        fleet.submit("--on 1,2 --grace 1h", &format!("echo $MESH_MEMBER > where; {script}"));
    fleet.pid_in("first");
    let member = fleet.pid_in("where").try_into().unwrap();
    fleet.signal(member, Signal::STOP);
    fleet.await_status(0, "its absence", |it| it["members"][member]["state"] == "absent");
    signal(fleet.server_of(0), Signal::KILL);
    fleet.await_batch(&batch, |it| it["why"].as_str().is_some_and(|why| why.contains("--grace")));
    fleet.signal(member, Signal::CONT);
    fleet.await_batch(&batch, |it| it["running"] == 1);
    assert!(is_running(fleet.pid_in("first")) && fleet.column(&batch, "attempts") == [1]);
}

#[test]
fn a_task_that_keeps_failing_is_retried_ever_more_slowly() {
    let fleet = crate::jobs::fleet(1);
    let mut batch = fleet.call("queue submit --wait --retries 7 -- sh -c");
    let began = std::time::Instant::now();
    assert_eq!(run(batch.arg("echo >> attempts; false")).code, Some(1));
    assert!(began.elapsed().as_millis() >= 100 + 200 + 400 + 800);
    assert_eq!(fleet.await_lines("attempts", 8).len(), 8);
}
