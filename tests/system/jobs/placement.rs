//! Which ranks go where, and when.

use serde_json::json;

use super::fleet;
use crate::fleet::Fleet;
use crate::process::{Process, eventually, mesh, run};

const WHERE: &str = "echo $MESH_RANK/$MESH_SIZE $MESH_MEMBER.$MESH_LOCAL_RANK";

#[test]
fn ranks_go_by_slot_by_node_or_as_listed() {
    let fleet = fleet(3);
    let places = |flags: &str| fleet.lines(flags, WHERE).join(", ");
    assert_eq!(places("-n 3"), "0/3 0.0, 1/3 0.1, 2/3 1.0");
    assert_eq!(places("-n 4 --map-by node"), "0/4 0.0, 1/4 1.0, 2/4 2.0, 3/4 0.1");
    assert_eq!(places("--per-node 1"), "0/3 0.0, 1/3 1.0, 2/3 2.0");
    assert_eq!(places("--hosts 2:1,0"), "0/3 2.0, 1/3 0.0, 2/3 0.1");
    assert_eq!(places("-n 3 --hosts 1 --oversubscribe"), "0/3 1.0, 1/3 1.1, 2/3 1.2");
    let [first, second] = [2, 1].map(|id| fleet.ports[id].address);
    let hostfile = format!("# ours\r\n{first}\r\n\r\n{second} slots=1\r\n{first}\r\n");
    std::fs::write(fleet.work().join("hosts"), hostfile).unwrap();
    assert_eq!(places("--hostfile hosts"), "0/3 2.0, 1/3 2.1, 2/3 1.0");
}

#[test]
fn a_dry_run_maps_several_programs_on_part_of_the_fleet() {
    let fleet = fleet(3);
    let words = "run --dry-run --json --hosts 2,1 -n 1 touch a : -n 2 -x A^=b touch b";
    let job: serde_json::Value =
        serde_json::from_str(&run(&mut fleet.call(words)).success()).unwrap();
    assert_eq!((&job["size"], &job["universe_size"]), (&json!(3), &json!(4)));
    assert_eq!(
        (&job["tasks_per_node"], &job["packed_map"]),
        (&json!([2, 1]), &json!("(vector,(0,1,2),(1,1,1))"))
    );
    assert_eq!(
        job["apps"][1],
        json!({"index": 1, "size": 2, "offset": 1, "leader": 1, "command": ["touch", "b"]})
    );
    let last =
        ["node", "member", "local_rank", "app"].map(|key| job["ranks"][2][key].as_u64().unwrap());
    assert_eq!(last, [1, 1, 0, 1]);
    let edit = json!({"owner": "app 1", "scope": "sent", "key": "prepend", "value": {"name": "A", "value": "b"}});
    assert!(job["attributes"].as_array().unwrap().contains(&edit), "{job}");
    assert_eq!(std::fs::read_dir(fleet.work()).unwrap().count(), 0);

    let mut both = fleet.script("-n 1", "echo $MESH_RANK $MESH_APP a$A");
    both.args([":", "-n", "2", "-x", "A=1", "sh", "-c", "echo $MESH_RANK $MESH_APP b$A"]);
    assert_eq!(super::sorted(&run(&mut both).success()), ["0 0 a", "1 1 b1", "2 1 b1"]);
}

#[test]
fn a_job_that_does_not_fit_yet_waits_and_says_for_what() {
    let fleet = fleet(2);
    let _first = fleet.linger(3, "--name first");
    assert_eq!(fleet.lines("-n 1", "echo $MESH_MEMBER $OMPI_COMM_WORLD_NODE_RANK"), ["1 1"]);
    let mut second = Process::start(&mut fleet.script("-n 2 --name second", "echo $MESH_MEMBER"));
    eventually("a reason", || second.stderr().contains("waiting for slots").then_some(()));
    assert_eq!(fleet.json("jobs second")["state"], "waiting");
    run(&mut fleet.call("kill first")).success();
    assert_eq!(second.wait().success().lines().count(), 2);
}

#[test]
fn a_drained_member_takes_nothing_even_after_a_restart() {
    let mut fleet = fleet(2);
    run(&mut fleet.call("drain 1")).success();
    fleet.start(1, &["--slots=2"]);
    eventually("the mark", || {
        run(&mut fleet.call("jobs")).stdout.contains("is drained").then_some(())
    });
    fleet.await_states(0, &["up", "up"]);
    assert_eq!(fleet.lines("", "echo $MESH_MEMBER"), ["0", "0"]);
    run(&mut fleet.call("run --hosts 1 true")).refusal(1, &["member 1", "drained"]);
    run(&mut fleet.call("drain 1 --undo")).success();
    assert_eq!(fleet.lines("", "echo $MESH_MEMBER").len(), 4);
}

#[test]
fn bound_ranks_get_cores_of_their_own() {
    let cores = std::thread::available_parallelism().unwrap().get().min(2);
    let mut lists = fleet(1).lines("--bind core", "grep Cpus_allowed_list /proc/self/status");
    assert!(lists.iter().all(|list| !list.contains(['-', ','])), "{lists:?}");
    lists.dedup();
    assert_eq!(lists.len(), cores);
}

#[test]
fn what_cannot_work_is_refused_in_one_line() {
    let fleet = fleet(2);
    for (words, code, cause) in [
        ("-n 5 true", 1, "--oversubscribe"),
        ("-n 99999 true", 2, "MAX_RANKS"),
        ("-n 0 true", 2, "--np"),
        ("--hosts nowhere true", 2, "nowhere is no member"),
        ("--gpus 1 true", 1, "no GPU"),
        ("--gpu-mem 40 true", 2, "unit"),
        ("--min-nodes 3 true", 1, "--min-nodes"),
        ("-n 1 --stdin 1 true", 1, "--stdin"),
        ("-x NOT_SET_ANYWHERE true", 2, "not set here"),
        ("true : -n 1 true", 2, "-n for the first"),
        ("-n 1 true : true", 2, "--np"),
        ("--sync nowhere true", 2, "no directory"),
        ("--hosts 1 no-such-program", 1, "member 1"),
        ("--detach ./no-such-program", 1, "work/./no-such-program"),
        ("--cwd /no/such/place true", 1, "/no/such/place"),
    ] {
        run(&mut fleet.call(&format!("run {words}"))).refusal(code, &[cause]);
    }
    run(mesh().args(["--local", "1", "run", "--detach", "true"])).refusal(2, &["mesh up"]);
}

#[test]
fn another_launchers_flag_fails_and_names_ours() {
    let fleet = fleet(1);
    for (words, ours) in [
        ("run -hostfile hosts true", "--hostfile FILE"),
        ("run --tag -n 2 -H a,b true", "--hosts LIST"),
        ("run -x A=1 -np 2 true", "-n RANKS"),
        ("run -ppn 2 true", "--per-node"),
        ("run --nproc_per_node=2 train.py", "--per-node"),
        ("run -genv A 1 true", "-x NAME=VALUE"),
        ("run -m train", "python -m"),
        ("run -oversubscribe true", "--oversubscribe"),
        ("up -hostfile hosts", "--hostfile"),
        ("queue submit -hold true", "no flag -hold"),
    ] {
        run(&mut fleet.call(words)).refusal(2, &[ours]);
    }
    assert_eq!(run(&mut fleet.call("run -n1 echo -hostfile -np")).success(), "-hostfile -np\n");
    assert!(run(&mut fleet.call("run -h")).success().contains("--per-node"));
}

#[test]
fn a_job_that_a_task_or_a_rank_starts_takes_its_slot_or_says_why_it_cannot_wait() {
    let fleet = fleet(2);
    let nest = |outer: &str, inner: &str| {
        let meet =
            "meet() { echo >> here; until [ $(wc -l < here) -ge $1 ]; do sleep 0.01; done; }";
        let script = format!("{meet}; meet 4; \"$0\" run {inner} echo inner && meet 8");
        let _ = std::fs::remove_file(fleet.work().join("here"));
        run(fleet.call(outer).args(["sh", "-c", &script]).arg(crate::process::mesh().get_program()))
    };
    nest("queue submit --wait --array 1-4 --", "-n 1").success();
    assert_eq!(run(&mut fleet.call("queue output 0-1")).success(), "inner\n".repeat(4));
    assert_eq!(nest("run", "").success(), "inner\n".repeat(4));
    let ended = nest("run", "-n 3");
    assert!(
        ended.code == Some(1) && ended.stderr.contains("a rank or task started it"),
        "{ended:?}"
    );
}

#[test]
fn a_callers_slot_is_lent_once_and_its_other_jobs_wait_their_turn() {
    let fleet = Fleet::up(1, &["--slots=1"]);
    let inner = "mkdir only || exit; sleep 1.5; rmdir only; echo inner";
    let mut job =
        fleet.script("", &format!("for i in 1 2 3; do $0 run -n 1 sh -c '{inner}' & done; wait"));
    assert_eq!(run(job.arg(crate::process::mesh().get_program())).success(), "inner\n".repeat(3));
}
