//! Who uses what, in `mesh status --json`.

use rustix::process::Signal;
use serde_json::Value;

use super::fleet;
use crate::fleet::Fleet;
use crate::process::{eventually, run};

const MIB: f64 = (1 << 20) as f64;

/// Once it has answered in time.
fn usage_of(fleet: &Fleet, member: usize) -> Value {
    eventually("its usage", || {
        Some(fleet.json("status")["usage"][member].take()).filter(Value::is_object)
    })
}

fn share_of(fleet: &Fleet, member: usize, work: &str) -> Option<Value> {
    let shares = usage_of(fleet, member)["shares"].take();
    shares.as_array()?.iter().find(|share| share["work"] == work).cloned()
}

#[test]
fn a_jobs_share_has_all_its_descendants_and_no_other_work() {
    let fleet = fleet(2);
    // It holds its block while nobody reads it, in a session of its own and with no parent.
    let hog = "(setsid sh -c 'dd if=/dev/zero bs=200M count=1 | sleep 600' &); exec sleep 600";
    let [hog, idler] = [hog, "exec sleep 600"]
        .map(|it| run(&mut fleet.script("--detach -n 1 --hosts 1", it)).success());
    let memory = |share: &Value| share["memory_bytes"].as_f64().unwrap() / MIB;
    let share = eventually("the hog's memory", || {
        share_of(&fleet, 1, hog.trim()).filter(|share| memory(share) >= 200.0)
    });
    assert!(memory(&share) < 400.0, "{share}");
    assert!(memory(&share_of(&fleet, 1, idler.trim()).unwrap()) < 200.0);
    assert_eq!(share_of(&fleet, 0, hog.trim()), None);

    // Not `ulimit -t`, which counts whole ticks, and on a busy machine can strike a quarter early.
    let busy = "(while read stat < /proc/self/stat; set -- $stat; [ $((${14} + ${15})) -lt 100 ]; \
        do :; done); echo > burnt; exec sleep 600";
    run(fleet.call("queue submit sh -c").arg(busy)).success();
    fleet.await_lines("burnt", 1);
    let share = share_of(&fleet, 0, "tasks").unwrap();
    assert!(share["busy_s"].as_f64().unwrap() >= 0.9, "{share}");
}

#[test]
fn each_member_tells_of_its_machine_and_a_silent_one_is_left_out() {
    let mut fleet = Fleet::up(2, &["--dead-time=3s"]);
    run(&mut fleet.call("drain 1")).success();
    let usage = [0, 1].map(|member| usage_of(&fleet, member));
    assert_eq!([&usage[0]["drained"], &usage[1]["drained"]], [false, true]);
    let figure = |kind: &str, name: &str| usage[1][kind][name].as_f64().unwrap();
    assert!(figure("processor", "cores") >= 1.0 && figure("processor", "busy_s") > 0.0);
    for kind in ["memory", "disk"] {
        assert!(
            (MIB..=figure(kind, "total_bytes")).contains(&figure(kind, "used_bytes")),
            "{usage:?}"
        );
    }
    assert_eq!(fleet.json("status --no-usage").get("usage"), None);

    fleet.signal(1, Signal::STOP);
    assert!(fleet.json("status")["usage"][1].is_null());
    usage_of(&fleet, 0);
}

#[test]
#[cfg(feature = "cuda")]
fn gpus_are_read_through_nvml_where_it_loads() {
    let fleet = super::gpus::fleet();
    let library = fleet.root.path().join("libnvidia-ml.so.1");
    let await_problem = |words: &str| {
        let has_it =
            |usage: &Value| usage["gpu_problem"].as_str().is_some_and(|it| it.contains(words));
        eventually(words, || Some(usage_of(&fleet, 1)).filter(has_it))
    };
    let build = |pid: u64| {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/system/jobs/nvml.c");
        let mut cc = std::process::Command::new("cc");
        run(cc.args(["-shared", "-fPIC", &format!("-DPID={pid}"), source, "-o"]).arg(&library))
            .success();
    };
    std::fs::write(&library, "").unwrap();
    await_problem("install libnvidia-ml.so.1");
    build(0);
    await_problem("hangs");

    run(&mut fleet.script("--detach -n 1 --hosts 1", "echo $$ > pid; exec sleep 600")).success();
    build(fleet.pid_in("pid"));
    let usage = await_problem("GPU 3: NVML fails with error 15");
    let gpus = serde_json::json!([
        {"index": 0, "load": 0.75, "memory": {"used_bytes": 300, "total_bytes": 1000}},
        {"index": 2, "load": null, "memory": {"used_bytes": 300, "total_bytes": 1000}},
    ]);
    assert_eq!(usage["gpus"], gpus);
    assert_eq!(usage["shares"][0]["gpu_memory_bytes"], 400);
}
