//! Which task goes where, and when.

use serde_json::json;

use super::GATED;
use crate::fleet::Fleet;
use crate::jobs::fleet;
use crate::process::{eventually, run};

#[test]
fn higher_priority_goes_first_and_equals_in_their_order() {
    let fleet = Fleet::up(1, &["--slots=1"]);
    fleet.submit("", GATED);
    fleet.await_lines("started", 1);
    for (name, priority) in [("low", -1), ("first", 0), ("second", 0), ("high", 5)] {
        fleet.submit(
            &format!("--array 1-2 --priority {priority}"),
            &format!("echo {name}{{}} >> order"),
        );
    }
    eventually("the slots", || {
        (fleet.json("queue slots")["slots"].as_array()?.len() == 9).then_some(())
    });
    fleet.write("go", "");
    assert_eq!(
        fleet.await_lines("order", 8).join(" "),
        "high1 high2 first1 first2 second1 second2 low1 low2"
    );
}

#[test]
fn apps_share_the_slots_by_weight() {
    let fleet = Fleet::up(1, &["--slots=8"]);
    fleet.queue("app add heavy --weight 3");
    run(&mut fleet.call("drain 0")).success();
    let batches = ["heavy", "light"]
        .map(|app| fleet.submit(&format!("--app {app} --array 1-20 --estimate 1h"), GATED));
    fleet.await_batch(&batches[1], |it| {
        it["why"].as_str().is_some_and(|why| why.contains("drained"))
    });
    run(&mut fleet.call("drain 0 --undo")).success();
    fleet.await_lines("started", 8);
    assert_eq!(batches.map(|batch| fleet.await_batch(&batch, |_| true)["running"].clone()), [6, 2]);
}

#[test]
fn a_batch_that_nobody_can_run_says_why_and_others_pass_it() {
    let fleet = fleet(2);
    fleet.queue("app add arm --platform pdp11 -- true");
    let gpu =
        fleet.submit("--priority 9 --gpus 1 --array 1-100000 --reliable --deadline 1h", "true");
    let foreign = fleet.queue("submit --priority 9 --app arm");
    let unserved = fleet.queue("submit --app nobodys");
    let here = fleet.submit("--wait --on 1 --array 1-5", "true");
    assert_eq!(fleet.column(&here, "member"), [1; 5]);
    for (batch, cause) in
        [(&*gpu, "fewer GPUs than 1"), (foreign.trim(), "platform"), (unserved.trim(), "no worker")]
    {
        fleet.await_batch(batch, |it| it["why"].as_str().is_some_and(|why| why.contains(cause)));
    }
    let segment = eventually("a count", || {
        Some(fleet.json("queue slots")).filter(|it| it["slots"][0]["infeasible"] == 2)
    });
    let slot =
        ["state", "priority", "deadline_s", "reliable"].map(|key| segment["slots"][0][key].clone());
    assert_eq!(slot, [json!("present"), json!(9), json!(3600.0), json!(true)]);
    assert_eq!(segment["platforms"], json!(["pdp11"]));

    fleet.queue(&format!("app add arm --platform {} -- echo native", std::env::consts::ARCH));
    fleet.queue(&format!("wait {foreign}"));
    assert_eq!(fleet.queue(&format!("output {foreign}")), "native\n");
    let ended = run(&mut fleet.call("queue submit --wait --array 1-600 -- no-such-program"));
    assert!(
        ended.stderr.contains("not on the PATH") && ended.stderr.contains("600 of 600"),
        "{ended:?}"
    );
}

#[test]
fn a_broken_member_does_not_eat_a_batch() {
    let fleet = fleet(2);
    let script =
        "[ $MESH_MEMBER = 1 ] && exit 9; echo >> sound; until [ -e go ]; do sleep 0.01; done";
    let batch = fleet.submit("--array 1-200 --retries 1", script);
    fleet.await_lines("sound", 2);
    eventually("some failures", || {
        (fleet.column(&batch, "exit_code").iter().filter(|it| **it == 9).count() >= 3).then_some(())
    });
    fleet.write("go", "");
    fleet.queue(&format!("wait {batch}"));
    let twice = fleet.column(&batch, "attempts").iter().filter(|it| **it == 2).count();
    assert!(twice < 20, "{twice}");
    assert_eq!(
        fleet.column(&fleet.submit("--wait --reliable --array 1-9", "true"), "member"),
        [0; 9]
    );
}

#[test]
#[cfg(feature = "cuda")]
fn a_member_gets_the_version_and_the_gpus_that_fit() {
    let fleet = crate::jobs::gpus::fleet();
    for class in ["cpu", "cuda:6.0", "cuda:9.0"] {
        run(fleet
            .call(&format!("queue app add a --plan-class {class} -- sh -c"))
            .arg(format!("echo {class} $CUDA_VISIBLE_DEVICES")))
        .success();
    }
    let output = |flags| {
        fleet.queue(&format!("output {}", fleet.queue(&format!("submit --wait --app a {flags}"))))
    };
    assert_eq!(output("--on 0"), "cuda:6.0 3\n");
    assert_eq!(output("--gpus 0"), "cpu\n");
    assert_eq!(output("--gpus 2 --gpu-mem 15GiB"), "cuda:6.0 2,GPU-abc\n");

    fleet.submit("--array 1-9", "echo $CUDA_VISIBLE_DEVICES >> seen; sleep 600");
    assert_eq!(
        crate::jobs::sorted(&fleet.await_lines("seen", 4).join("\n")),
        ["0", "2", "3", "GPU-abc"]
    );
}

#[test]
fn a_batch_that_fails_everywhere_puts_no_member_on_probation() {
    let fleet = Fleet::up(2, &["--slots=1"]);
    fleet.submit("--on 1", GATED);
    fleet.await_lines("started", 1);
    let ended = run(&mut fleet.submission("--wait --array 1-30", "false"));
    assert!(ended.stderr.contains("30 of 30 tasks failed"), "{ended:?}");
}

#[test]
fn a_batch_waits_for_the_one_member_that_can_start_it_to_come_back() {
    let mut fleet = fleet(2);
    let flag = format!("--hostfile={}", fleet.work().join("hosts").display());
    let [first, second] = [0, 1].map(|id| fleet.ports[id].address);
    fleet.write("hosts", format!("{first}\n{second} setup='PATH=$PWD/bin:$PATH'"));
    std::fs::create_dir(fleet.work().join("bin")).unwrap();
    std::os::unix::fs::symlink("/bin/sh", fleet.work().join("bin/train")).unwrap();
    let start_able = |fleet: &mut Fleet| {
        let usual = fleet.daemon(1, &[]);
        let mut daemon = crate::process::meshd();
        daemon
            .args(usual.get_args().filter(|it| !it.to_string_lossy().starts_with("--members")))
            .arg(&flag);
        fleet.start_as(1, &mut daemon);
    };
    start_able(&mut fleet);
    (0..2).rev().for_each(|id| drop(fleet.await_states(id, &["up", "up"])));
    let batch =
        run(fleet.call("queue submit --array 1-9 --grace 1s -- train -c").arg(GATED)).success();
    fleet.await_lines("started", 1);
    fleet.signal(1, rustix::process::Signal::KILL);
    fleet.start(0, &[]);
    fleet.await_batch(batch.trim(), |it| {
        it["why"].as_str().is_some_and(|why| why.contains("not on the PATH"))
    });
    fleet.write("go", "");
    start_able(&mut fleet);
    fleet.queue(&format!("wait {batch}"));
}

#[test]
fn a_batch_stays_on_its_host_when_the_roster_is_reordered() {
    let mut fleet = fleet(3);
    run(&mut fleet.call("drain 1")).success();
    let batch = fleet.submit("--on 1", "echo $MESH_MEMBER");
    run(&mut fleet.call("down")).success();
    (0..3).for_each(|id| _ = fleet.process(id).wait());
    fleet.ports.swap(1, 2);
    (0..3).for_each(|id| fleet.start(id, &[]));
    fleet.await_states(0, &["up"; 3]);
    // The drain has moved with the host too.
    run(&mut fleet.call("drain 2 --undo")).success();
    fleet.queue(&format!("wait {batch}"));
    assert_eq!(fleet.queue(&format!("output {batch}")), "2\n");
}
