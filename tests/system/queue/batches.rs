//! Submitting, watching, retrying and cancelling.

use serde_json::json;

use super::GATED;
use crate::jobs::{fleet, sorted};
use crate::process::{Process, eventually, is_running, mesh, run};

#[test]
fn each_task_gets_its_index_its_point_or_its_line() {
    let fleet = fleet(2);
    let output = |flags, script| fleet.queue(&format!("output {}", fleet.submit(flags, script)));
    assert_eq!(
        output("--wait --array 0-10:5,20", "echo {}=$MESH_TASK"),
        "0=0\n5=5\n10=10\n20=20\n"
    );
    let grid = output(
        "--wait --grid lr=.1,.2 --grid seed=a,b",
        "echo {} {lr} {seed} $MESH_GRID_seed {other}",
    );
    assert_eq!(grid, "1 .1 a a {other}\n2 .1 b b {other}\n3 .2 a a {other}\n4 .2 b b {other}\n");

    let lines = ["two  words", "\"it's\" $(touch evil) `id` {} \\n", "-n", &"long".repeat(10_000)];
    fleet.write("lines", format!("\u{feff}{}\r\n\r\n", lines.join("\r\n")));
    let batch = fleet.queue("submit --wait --each-line lines -- printf <%s>\\n {}");
    assert_eq!(
        fleet.queue(&format!("output {batch}")),
        lines.map(|line| format!("<{line}>\n")).concat()
    );
    assert_eq!(fleet.queue(&format!("output {batch} 3 --tag")), "[3] <-n>\n");
    assert!(!fleet.work().join("evil").exists());
}

#[test]
fn failures_are_summed_up_and_only_they_are_retried() {
    let fleet = fleet(2);
    let script = "echo {} >> runs; [ -e fixed ] || [ {} != 3 ] || { echo bad rate >&2; exit 5; }";
    let ended = run(&mut fleet.submission("--wait --array 1-4 --retries 1", script));
    let batch = ended.stdout.trim();
    assert_eq!(ended.code, Some(1));
    assert!(
        ended.stderr.contains("task 3 on member") && ended.stderr.contains("exit code 5: bad rate"),
        "{ended:?}"
    );
    assert!(
        ended
            .stderr
            .lines()
            .last()
            .unwrap()
            .contains(&format!("1 of 4 tasks failed; see `mesh queue list {batch}"))
    );
    assert_eq!(fleet.column(batch, "attempts"), [1, 1, 2, 1]);
    assert_eq!(fleet.column(&format!("{batch} --failed"), "exit_code"), [5]);

    fleet.write("fixed", "");
    run(fleet.mesh(1).args(["queue", "retry", batch, "--wait"])).success();
    assert_eq!(sorted(&fleet.await_lines("runs", 6).join("\n")), ["1", "2", "3", "3", "3", "4"]);
    assert_eq!(fleet.column(batch, "state"), ["succeeded"; 4]);
    fleet.queue(&format!("remove {batch}"));
    assert_eq!(fleet.json("queue list"), json!([]));
}

#[test]
fn output_is_live_and_each_byte_comes_once() {
    let fleet = fleet(2);
    let batch =
        fleet.submit("--array 1-6", &format!("echo early {{}}; {GATED}; printf 'late {{}}\\n'"));
    let mut all = Process::start(fleet.mesh(1).args(["queue", "output", "-f", &batch]));
    let mut one = Process::start(&mut fleet.call(&format!("queue output -f {batch} 6")));
    eventually("four lines", || (all.stdout_bytes().len() == 4 * 8).then_some(()));
    assert_eq!(fleet.queue(&format!("output {batch} 2")), "early 2\n");
    assert_eq!(
        fleet.column(&batch, "state"),
        ["running", "running", "running", "running", "pending", "pending"]
    );
    fleet.write("go", "");
    let expected: Vec<_> = ["early", "late"]
        .iter()
        .flat_map(|when| (1..=6).map(move |task| format!("{when} {task}")))
        .collect();
    assert_eq!(sorted(&all.wait().success()), expected);
    assert_eq!(one.wait().success(), "early 6\nlate 6\n");
}

#[test]
fn long_output_keeps_its_start_and_its_end_and_says_so() {
    let fleet = fleet(1);
    let output = fleet.queue(&format!("output {}", fleet.submit("--wait", "seq 1000000")));
    assert!(
        output.starts_with("1\n2\n")
            && output.ends_with("\n1000000\n")
            && output.len() < (1 << 20) + 100
    );
    assert!(output.contains("bytes are cut here"));
}

#[test]
fn cancelling_kills_what_runs_and_a_retry_goes_on_from_there() {
    let fleet = fleet(1);
    let script = format!(
        "[ {{}} = 1 ] && exit; echo so far; setsid sleep 600 >&- 2>&- & echo $! >> started; {GATED}"
    );
    let batch = fleet.submit("--array 1-5", &script);
    let pids = fleet.await_lines("started", 4);
    let output = || fleet.queue(&format!("output {batch}"));
    eventually("its output", || (output() == "so far\n".repeat(2)).then_some(()));
    fleet.queue(&format!("cancel {batch}"));
    eventually("their end", || {
        pids.iter().all(|pid| !is_running(pid.parse().unwrap())).then_some(())
    });
    run(&mut fleet.call(&format!("queue wait {batch}"))).refusal(1, &["4 were cancelled"]);
    assert_eq!(output(), "so far\n".repeat(2));
    fleet.write("go", "");
    fleet.queue(&format!("retry --wait {batch}"));
    assert_eq!(fleet.column(&batch, "attempts")[0], 1);
    let pids = fleet.await_lines("started", 12);
    eventually("no strays", || {
        pids.iter().all(|pid| !is_running(pid.parse().unwrap())).then_some(())
    });
}

/// The agent outlives the cancelled batch, and has no new offer to make.
#[test]
fn a_batch_that_follows_a_cancelled_one_at_once_runs() {
    let fleet = fleet(1);
    for turn in 1..=10 {
        let batch = fleet.submit("", GATED);
        fleet.await_lines("started", turn);
        fleet.queue(&format!("cancel {batch}"));
        fleet.queue("submit --wait -- true");
    }
}

#[test]
fn tasks_run_in_the_directory_as_it_was_when_they_were_submitted() {
    let fleet = fleet(2);
    fleet.write("code", "old\n");
    let (gate, flags) = (fleet.work().join("go"), "--array 1-6 --sync . -x WHO=me");
    let batch = fleet.submit(
        flags,
        &format!("until [ -e {gate:?} ]; do sleep 0.01; done; echo $WHO $(cat code)"),
    );
    fleet.write("code", "newer\n");
    fleet.write("go", "");
    fleet.queue(&format!("wait {batch}"));
    assert_eq!(fleet.queue(&format!("output {batch}")), "me old\n".repeat(6));
}

#[test]
fn any_member_lists_every_queue_and_both_make_progress() {
    let fleet = fleet(2);
    let endless = fleet.submit("--array 1-100000", "sleep 0.05");
    let other =
        run(fleet.mesh(1).args(["queue", "submit", "--wait", "--array", "1-3", "--", "true"]))
            .success();
    let batches = fleet.json("queue list");
    assert_eq!([0, 1].map(|at| batches[at]["id"].clone()), [endless.as_str(), other.trim()]);
    assert_eq!((&batches[1]["member"], &batches[1]["succeeded"]), (&json!(1), &json!(3)));
    // So does a job that needs every slot.
    assert_eq!(run(&mut fleet.call("run -n 4 echo")).success(), "\n".repeat(4));
}

#[test]
fn what_cannot_work_is_refused_and_leaves_no_batch() {
    let fleet = fleet(1);
    fleet.write("empty", "\n \n");
    fleet.write("binary", "fine\nnul\0");
    for (words, code, cause) in [
        ("submit --array 1-3", 2, "give a command"),
        ("submit --array 3-1 -- true", 2, "1-1000"),
        ("submit --array 1-999999999999 -- true", 2, "MAX_TASKS"),
        ("submit --array 1-2 --grid a=1 -- true", 2, "cannot be used with"),
        ("submit --grid a=1, -- true", 2, "empty"),
        ("submit --grid a=1 a=2 -- true", 2, "twice"),
        ("submit --on nowhere -- true", 2, "no member"),
        ("submit --each-line missing -- true", 1, "missing"),
        ("submit --each-line empty -- true", 1, "no line"),
        ("submit --each-line binary -- true", 1, "line 2"),
        ("app add a --weight 0", 2, "--weight"),
        ("app add a --plan-class gpu -- true", 2, "cuda"),
        ("wait 0-99", 1, "no batch 0-99"),
        ("wait 7-1", 1, "no batch 7-1"),
        ("output first", 2, "0-17"),
    ] {
        run(&mut fleet.call(&format!("queue {words}"))).refusal(code, &[cause]);
    }
    assert_eq!(fleet.json("queue list"), json!([]));
    run(mesh().args("--local 1 queue submit -- true".split(' '))).refusal(2, &["--wait"]);
    run(mesh().args("--local 2 queue submit --wait --array 1-9 -- true".split(' '))).success();
}

#[test]
fn a_placeholder_with_no_effect_gets_a_line_and_double_braces_pass_one_on() {
    let fleet = fleet(1);
    let ended = run(&mut fleet.call("queue submit --grid seed=1 -x SEED={seed} -- echo {sead}"));
    assert!(ended.code == Some(0) && ended.stderr.lines().count() == 3, "{ended:?}");
    let batch = fleet.submit("--wait --array 7", "echo {{}} {}");
    assert_eq!(fleet.queue(&format!("output {batch}")), "{} 7\n");
}

#[test]
fn a_listing_of_nothing_is_empty() {
    let fleet = fleet(1);
    for listing in ["jobs", "queue list", "queue app list", "program list", "port list"] {
        assert_eq!(fleet.json(listing), serde_json::json!([]), "{listing}");
    }
    let batch = fleet.submit("--wait --array 1-3000", "true");
    assert_eq!(fleet.json(&format!("queue list {batch} --failed")), serde_json::json!([]));
    assert_eq!(fleet.queue(&format!("list {batch} --failed")).lines().count(), 1);
    assert_eq!(fleet.queue(&format!("output {batch}")), "");
}

#[test]
fn each_task_keeps_a_directory_of_its_own_and_its_next_attempt_finds_it_on_any_member() {
    let fleet = fleet(2);
    let script =
        "mkdir -p out; echo {} $MESH_ATTEMPT >> out/log; [ $MESH_ATTEMPT = 2 ] || [ {} = 5 ]";
    let batch = fleet.submit("--wait --array 1,2,3,5 --retries 1 --sync . --keep out", script);
    let lines = ["1 1", "1 2", "2 1", "2 2", "3 1", "3 2", "5 1"]
        .map(|it| format!("{}/out/log:{it}", &it[..1]));
    fleet.await_cut(&batch, &lines.each_ref().map(String::as_str));
    let ended = run(&mut fleet.call("queue submit --keep out true"));
    assert!(ended.code == Some(2) && ended.stderr.contains("give --sync"), "{ended:?}");
}

#[test]
fn a_retry_runs_the_mended_code_only_with_resync() {
    let fleet = fleet(2);
    fleet.write("code", "echo broken; exit 1");
    let batch = fleet.submit("--sync . --on 1", "sh code");
    run(&mut fleet.call(&format!("queue wait {batch}")));
    fleet.write("code", "echo mended");
    for (flag, said) in [("", "broken\n"), ("--resync", "mended\n")] {
        run(&mut fleet.call(&format!("queue retry {batch} --wait {flag}")));
        assert_eq!(fleet.queue(&format!("output {batch}")), said);
    }
}
