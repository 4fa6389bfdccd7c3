//! Single tasks, and tasks of several ranks.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::GATED;
use crate::fleet::Fleet;
use crate::jobs::{fleet, sorted};
use crate::process::{eventually, is_running, run};

fn states(fleet: &Fleet) -> Value {
    fleet
        .json("queue list sweep")
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["state"].clone())
        .collect()
}

#[test]
fn one_task_is_cancelled_or_retried_alone() {
    for size in [1, 2] {
        let fleet = fleet(size);
        let script =
            "echo $$ > pid{}; until [ -e go ]; do sleep 0.02; done; test {} -lt 4 -o -e mended";
        run(fleet.call("queue submit --name sweep --on 0 --array 1-5 -- sh -c").arg(script))
            .success();
        let [first, second] = ["pid1", "pid2"].map(|it| fleet.pid_in(it));
        run(&mut fleet.call("queue cancel sweep 9")).refusal(1, &["no task 9"]);
        assert!(run(&mut fleet.call("queue cancel sweep 1 3 3")).stderr.contains("2 tasks"));
        fleet.pid_in("pid4");
        assert!(!is_running(first) && is_running(second));
        fs::write(fleet.work().join("go"), "").unwrap();
        run(&mut fleet.call("queue wait sweep")).late_refusal(1, &["2 of 5", "2 were cancelled"]);
        assert_eq!(
            states(&fleet),
            json!(["cancelled", "succeeded", "cancelled", "failed", "failed"])
        );

        fs::write(fleet.work().join("mended"), "").unwrap();
        run(&mut fleet.call("queue retry sweep 1 2 5 --wait"))
            .late_refusal(1, &["1 of 5", "1 were cancelled"]);
        assert_eq!(
            states(&fleet),
            json!(["succeeded", "succeeded", "cancelled", "failed", "succeeded"])
        );
        run(&mut fleet.call("queue retry sweep --wait")).success();
        run(&mut fleet.call("queue wait swoop")).refusal(2, &["no batch is called"]);
    }
}

#[test]
fn a_batch_goes_on_past_many_cancelled_tasks() {
    let fleet = fleet(1);
    let batch = fleet.submit("--array 1-300", GATED);
    let numbers: Vec<_> = (3..299).map(|it| it.to_string()).collect();
    fleet.queue(&format!("cancel {batch} {}", numbers.join(" ")));
    fleet.write("go", "");
    run(&mut fleet.call(&format!("queue wait {batch}"))).late_refusal(1, &["296 were cancelled"]);
    assert_eq!(fleet.await_lines("started", 4).len(), 4);
}

#[test]
fn a_cancelled_task_keeps_what_it_has_written() {
    let fleet = fleet(1);
    let batch = fleet.submit("--array 1-2", &format!("echo said {{}}; {GATED}"));
    let output = || run(&mut fleet.call(&format!("queue output {batch} 1"))).stdout;
    eventually("its output", || (output() == "said 1\n").then_some(()));
    fleet.queue(&format!("cancel {batch} 1"));
    assert_eq!(output(), "said 1\n");
}

#[test]
fn a_task_of_several_ranks_is_a_job_across_members_and_never_starves_another() {
    let fleet = fleet(2);
    let script = "echo $MESH_TASK $MESH_RANK/$WORLD_SIZE $A $0";
    let mut submit = fleet.call("queue submit --wait -n 3 --array 1-5 -x A=a -- sh -c");
    run(submit.args([script, ":"])).success();
    let lines = (1..=5).flat_map(|task| (0..3).map(move |rank| format!("{task} {rank}/3 a :")));
    assert_eq!(sorted(&run(&mut fleet.call("queue output 0-1")).success()), Vec::from_iter(lines));

    let too_many = run(&mut fleet.call("queue submit --wait -n 5 -- true"));
    assert!(
        too_many.code == Some(1) && too_many.stderr.contains("5 ranks are more"),
        "{too_many:?}"
    );

    run(fleet.call("queue submit -n 4 -- sh -c").arg("echo $$ >> pids; exec sleep 600")).success();
    let pids = fleet.await_lines("pids", 4);
    run(&mut fleet.call("queue cancel 0-3")).success();
    eventually("their ends", || {
        (!pids.iter().any(|it| is_running(it.parse().unwrap()))).then_some(())
    });
}

#[test]
fn the_ranks_of_a_task_get_its_files_and_keep_theirs() {
    let fleet = fleet(2);
    fs::write(fleet.work().join(".gitignore"), "data\n").unwrap();
    fs::write(fleet.work().join("data"), "x").unwrap();
    let mut submit =
        fleet.call("queue submit --wait -n 3 --sync . --include data --keep out -- sh -c");
    run(submit.arg("mkdir -p out; cp data out/$MESH_RANK")).success();
    run(&mut fleet.call("fetch 0-1")).success();
    assert_eq!(fs::read_dir(fleet.work().join("1/out")).unwrap().count(), 3);
}

#[test]
fn a_task_of_several_ranks_waits_for_a_lost_member_and_runs_again() {
    let mut fleet = Fleet::up(3, &["--slots=1"]);
    let batch = fleet.submit("-n 3 --grace 1s --array 1-2", GATED);
    fleet.await_lines("started", 3);
    let own = eventually("its member", || fleet.column(&batch, "member")[0].as_u64());
    let lost = if own == 1 { 2 } else { 1 };
    fleet.signal(lost, Signal::KILL);
    fleet
        .await_batch(&batch, |it| it["why"].as_str().is_some_and(|it| it.contains("have 2 slots")));
    fleet.write("go", "");
    fleet.start(lost, &["--slots=1"]);
    fleet.queue(&format!("wait {batch}"));
    assert_eq!(fleet.await_lines("started", 9).len(), 9);
}

#[test]
fn tasks_of_several_ranks_take_all_the_slots_of_their_members() {
    let fleet = Fleet::up(2, &["--slots=4"]);
    for member in 0..2 {
        fleet.submit(&format!("-n 2 --array 1-2 --on {member}"), GATED);
    }
    fleet.await_lines("started", 8);
}

#[test]
fn a_job_and_a_higher_priority_get_the_slots_of_tasks_with_several_ranks() {
    let fleet = Fleet::up(1, &["--slots=4"]);
    // Each ends only once the next has started, unless none does for a second.
    let relay = "touch started{}; for _ in $(seq 50); do [ -e started$(({} + 1)) ] && break; sleep 0.02; done";
    fleet.submit("-n 2 --array 1-100000", relay);
    eventually("two tasks", || fleet.work().join("started2").exists().then_some(()));
    run(&mut fleet.call("run -n 4 true")).success();
    fleet.submit("--wait --priority 9 -n 4", "true");
}
