//! Detached jobs, and the commands that look after them.

use super::{LINGER, fleet};
use crate::fleet::Fleet;
use crate::process::{Process, eventually, run};

#[test]
fn a_detached_job_keeps_its_output_and_its_exit_code() {
    let mut fleet = fleet(2);
    let script =
        "echo early; until [ -e go ]; do sleep 0.01; done; echo late; echo oops >&2; exit 6";
    let id = run(&mut fleet.script("--detach --name train --hosts 1 -n 1", script)).success();
    let job = fleet.json("jobs train");
    assert_eq!((job["id"].as_str(), job["state"].as_str()), (Some(id.trim()), Some("running")));

    let mut follower = Process::start(fleet.mesh(1).args(["logs", "-f", id.trim()]));
    eventually("its first line", || (follower.stdout_bytes() == b"early\n").then_some(()));
    std::fs::write(fleet.work().join("go"), "").unwrap();
    let followed = follower.wait();
    assert!(followed.stderr.starts_with("oops\n") && followed.stderr.contains("exited with 6"));
    assert_eq!(followed.success(), "early\nlate\n");

    fleet.start(0, &[]);
    fleet.await_states(0, &["up", "up"]);
    assert_eq!(fleet.json("jobs")[0]["exit_code"], 6);
    assert_eq!(run(&mut fleet.call("logs train")).success(), "early\nlate\n");
}

#[test]
fn any_member_kills_a_job_by_its_id_or_its_own_name() {
    let fleet = fleet(2);
    let ids = [(); 2].map(|()| run(&mut fleet.script("--detach --per-node 1", LINGER)).success());
    fleet.await_lines("pids", 8);
    fleet.await_lines("places", 4);
    run(&mut fleet.call("kill sh")).refusal(1, &[ids[0].trim(), ids[1].trim()]);
    run(fleet.mesh(1).args(["kill", ids[0].trim()])).success();
    run(fleet.mesh(1).args(["kill", "sh"])).success();
    assert!(fleet.is_clear());
    assert_eq!(fleet.json("jobs sh")["state"], "killed");
    run(&mut fleet.call("kill nobody")).refusal(1, &["mesh jobs"]);
}

#[test]
fn a_signal_reaches_every_rank_and_only_some_end_the_job() {
    let fleet = fleet(2);
    let script = "trap 'echo alarm >> got' ALRM; trap 'echo user >> got' USR1; trap '' TERM
        echo $$ >> pids; while :; do sleep 600 & wait; done";
    run(&mut fleet.script("--detach --per-node 1 --restarts 9 --kill-after 1h", script)).success();
    fleet.await_lines("pids", 2);
    for (name, count) in [("alrm", 2), ("SIGUSR1", 4)] {
        run(fleet.mesh(1).args(["kill", "sh", "--signal", name])).success();
        fleet.await_lines("got", count);
    }
    assert_eq!(fleet.await_lines("got", 4), ["alarm", "alarm", "user", "user"]);
    run(&mut fleet.call("kill sh --signal NONE")).refusal(2, &["such as USR1"]);

    run(&mut fleet.call("kill sh -s 9")).success();
    let job = fleet.json("jobs sh");
    assert!(job["state"] == "killed" && job["exit_code"] == 137 && job["restarts"] == 0, "{job}");
    run(&mut fleet.call("kill sh --signal USR1")).refusal(1, &["only a running job", "killed"]);
}

#[test]
fn old_records_go_and_names_stay_text() {
    let fleet = fleet(1);
    (0..52).for_each(|_| drop(run(&mut fleet.call("run -n 1 true")).success()));
    run(fleet.call("run -n 1 --name").args(["\x1b[2J\n", "true"])).success();
    let table = run(&mut fleet.call("jobs")).success();
    assert!(table.lines().count() == 51 && !table.contains('\x1b'), "{table}");
    run(&mut fleet.call("logs true")).refusal(1, &["--detach"]);
}

#[test]
fn a_listing_names_the_members_that_it_could_not_ask() {
    let mut fleet = fleet(2);
    fleet.signal(1, rustix::process::Signal::TERM);
    fleet.await_states(0, &["up", "absent"]);
    for listing in ["jobs", "queue list"] {
        let ended = run(&mut fleet.call(listing));
        assert!(
            ended.stderr.contains("left out") && ended.stderr.contains("member 1"),
            "{ended:?}"
        );
    }
}

#[test]
fn a_detached_job_goes_on_when_its_log_is_full_and_says_what_is_missing() {
    let fleet = fleet(1);
    let script = "prlimit --pid $PPID --fsize=200000; head -c 3000000 /dev/zero; echo last >&2";
    run(&mut fleet.script("--detach -n 1 --name chatty", script)).success();
    let logs = run(&mut fleet.call("logs -f chatty"));
    assert!(logs.stderr.contains("of output is missing\nlast\n"), "{}", logs.stderr);
    assert!(
        logs.stderr.contains("MiB of the job's output is missing: File too large"),
        "{}",
        logs.stderr
    );
    assert!((100_000..200_000).contains(&logs.success().len()));
    assert_eq!(fleet.json("jobs chatty")["state"], "succeeded");
}

#[test]
fn a_job_stays_in_reach_when_its_folder_is_removed() {
    let fleet = Fleet::up(2, &["--slots=2", "--quorum=any"]);
    let script = "while :; do echo tick; sleep 0.1; done";
    run(&mut fleet.script("--detach -n 1 --name far", script)).success();
    eventually("output", || run(&mut fleet.call("logs far")).stdout.find("tick"));
    let mut near = fleet.linger(1, "--name near");
    for dir in [fleet.dir(0), fleet.state_dir(0)] {
        eventually("the removal", || std::fs::remove_dir_all(&dir).ok());
    }
    eventually("both jobs", || {
        let jobs = run(&mut fleet.call("jobs")).stdout;
        (jobs.matches(" running ").count() == 2).then_some(())
    });
    eventually("the note", || {
        run(&mut fleet.call("logs far")).stderr.find("earlier output was removed")
    });
    for name in ["near", "far"] {
        run(fleet.mesh(1).args(["kill", name])).success();
    }
    assert_eq!(near.wait().code, Some(143));
}
