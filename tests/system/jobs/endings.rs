//! However a job ends, its cause is named and nothing of it is left.

use rustix::process::Signal;

use super::fleet;
use crate::fleet::Fleet;
use crate::process::{Process, children, eventually, is_running, run, signal};

#[test]
fn the_first_failure_is_named_with_its_last_words() {
    let script =
        "[ $MESH_RANK = 3 ] || exec sleep 600; echo first >&2; printf 'no newline' >&2; exit 3";
    let ended = run(&mut fleet(2).script("", script));
    assert_eq!(ended.code, Some(3));
    let lines: Vec<_> = ended.stderr.lines().collect();
    assert!(
        lines[2].contains("rank 3 on")
            && lines[2].contains("member 1")
            && lines[2].ends_with("exited with 3"),
        "{ended:?}"
    );
    assert_eq!(
        [&lines[..2], &lines[3..]],
        [["first", "no newline"], ["  | first", "  | no newline"]]
    );
}

#[test]
fn a_killed_rank_agent_or_daemon_leaves_nothing_once_the_job_has_ended() {
    let guard = |fleet: &mut Fleet| children(fleet.process(1).pid())[0];
    type Victim = fn(&mut Fleet) -> u64;
    let victims: [(Victim, _, _); 4] = [
        (|fleet| fleet.pid_in("rank2"), 137, "rank 2 on"),
        (|fleet| fleet.pid_in("agent1"), 1, "ranks 2-3: mesh's own process"),
        (guard, 1, "ranks 2-3: mesh's own process"),
        (|fleet| fleet.process(1).pid(), 1, "ranks 2-3: its daemon was killed"),
    ];
    for (victim, code, cause) in victims {
        let mut fleet = fleet(2);
        let mut job = fleet.linger(4, "");
        signal(victim(&mut fleet), Signal::KILL);
        job.wait().refusal(code, &[cause, "member 1"]);
        assert!(fleet.is_clear());
    }
}

#[test]
fn an_interrupted_or_killed_coordinator_leaves_nothing() {
    for (which, code, state) in [
        (Signal::TERM, Some(143), "killed"),
        (Signal::INT, None, "killed"),
        (Signal::KILL, None, "lost"),
    ] {
        let fleet = fleet(2);
        let mut job = fleet.linger(4, "");
        signal(job.pid(), which);
        assert_eq!(job.wait_for_code(), code);
        eventually("a clear fleet", || fleet.is_clear().then_some(()));
        assert_eq!(fleet.json("jobs sh")["state"], state);
        assert_eq!(fleet.lines("", "echo").len(), 4);
    }
}

#[test]
fn signals_reach_the_ranks_and_a_stubborn_one_is_killed() {
    let fleet = fleet(2);
    let script = "trap 'echo usr1 >> got' USR1; trap 'echo term >> got' TERM; echo >> ready; while :; do sleep 600 & wait; done";
    let mut job = Process::start(&mut fleet.script("--per-node 1 --kill-after 1h", script));
    fleet.await_lines("ready", 2);
    eventually("it to run", || (fleet.json("jobs sh")["state"] == "running").then_some(()));
    signal(job.pid(), Signal::USR1);
    fleet.await_lines("got", 2);
    signal(job.pid(), Signal::TERM);
    assert_eq!(fleet.await_lines("got", 4), ["usr1", "usr1", "term", "term"]);
    signal(job.pid(), Signal::TERM);
    assert_eq!(job.wait_for_code(), Some(143));

    let stubborn = "trap '' TERM; sleep 600";
    run(&mut fleet.script("--timeout 500ms --kill-after 10ms", stubborn))
        .refusal(124, &["--timeout of 500ms"]);
}

#[test]
fn a_program_behind_a_script_has_its_time_to_save() {
    let fleet = fleet(1);
    // The child says that it is ready, since one that is just being forked would miss the signal.
    let inner = "trap 'while kill -0 $PPID 2>&-; do :; done; sleep 0.2; echo saved; exit' TERM
        sh -c 'echo >> ready; exec sleep 600' & wait";
    let mut job =
        Process::start(fleet.script("-n 1 --kill-after 1h", "sh -c \"$0\"; echo never").arg(inner));
    fleet.await_lines("ready", 1);
    signal(job.pid(), Signal::TERM);
    assert_eq!(job.wait().stdout, "saved\n");
}

#[test]
fn a_suspended_job_stops_its_ranks_and_goes_on() {
    let fleet = fleet(2);
    let job = fleet.linger(4, "");
    let is_stopped =
        |pid| std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") T");
    let rank = fleet.pid_in("rank3");
    signal(job.pid(), Signal::TSTP);
    eventually("a stop", || (is_stopped(rank) && is_stopped(job.pid())).then_some(()));
    let record = fleet.json("jobs sh");
    assert_eq!((record["state"].as_str(), record["size"].as_u64()), (Some("suspended"), Some(4)));
    signal(job.pid(), Signal::CONT);
    eventually("it to go on", || (!is_stopped(rank)).then_some(()));
}

#[test]
fn what_a_rank_leaves_running_may_finish_its_output_and_is_then_ended() {
    let fleet = fleet(1);
    let script = "setsid sleep 600 & echo $! > stray; (while kill -0 $$ 2>/dev/null; do :; done; echo late) &";
    assert_eq!(fleet.lines("-n 1", script), ["late"]);
    assert!(!is_running(fleet.pid_in("stray")));
}

#[test]
fn a_stalled_member_leaves_the_view_and_keeps_its_ranks() {
    let mut fleet = Fleet::up(3, &["--slots=1", "--dead-time=1s"]);
    let script = "echo >> ready; until [ -e go ]; do sleep 0.01; done; echo $MESH_RANK";
    let mut job = Process::start(&mut fleet.script("-n 3 --grace 10min", script));
    fleet.await_lines("ready", 3);
    fleet.signal(2, Signal::STOP);
    fleet.await_states(0, &["up", "up", "absent"]);
    std::fs::write(fleet.work().join("go"), "").unwrap();
    eventually("the others", || (job.stdout_bytes().len() == 4).then_some(()));
    fleet.signal(2, Signal::CONT);
    assert_eq!(super::sorted(&job.wait().success()), ["0", "1", "2"]);
}

#[test]
fn past_its_grace_a_member_has_killed_its_ranks_and_is_given_up() {
    for stalls_daemon in [true, false] {
        let mut fleet = fleet(2);
        let mut job = fleet.linger(4, "--grace 3s");
        signal(
            if stalls_daemon { fleet.process(1).pid() } else { fleet.pid_in("agent1") },
            Signal::STOP,
        );
        job.wait()
            .refusal(1, &["member 1", if stalls_daemon { "silent for 3s" } else { "ranks 2-3" }]);
        eventually("a clear fleet", || fleet.is_clear().then_some(()));
    }
}

#[test]
fn a_restart_takes_the_members_that_are_up() {
    let mut fleet = fleet(3);
    let script = "[ $MESH_RESTART = 0 ] || exec echo $RANK/$WORLD_SIZE on $MESH_MEMBER; echo >> ready; exec sleep 600";
    let mut job = Process::start(&mut fleet.script("-n 6 --restarts 1 --min-nodes 2", script));
    fleet.await_lines("ready", 6);
    fleet.signal(1, Signal::KILL);
    assert_eq!(
        super::sorted(&job.wait().success()),
        ["0/4 on 0", "1/4 on 0", "2/4 on 2", "3/4 on 2"]
    );

    let ended =
        run(&mut fleet.script("-n 1 --restarts 2", "echo $TORCHELASTIC_RESTART_COUNT; exit 5"));
    assert_eq!((ended.code, &*ended.stdout), (Some(5), "0\n1\n2\n"));

    let mut job = fleet.linger(4, "--restarts 1 --min-nodes 2 --grace 3s");
    fleet.signal(2, Signal::KILL);
    job.wait().late_refusal(1, &["--min-nodes is 2"]);
}

#[test]
fn with_keep_going_the_others_outlive_a_rank_and_a_member() {
    let mut fleet = fleet(3);
    let script =
        "[ $RANK != 1 ] || exit 4; echo >> ready; until [ -e go ]; do sleep 0.01; done; echo $RANK";
    let mut job = Process::start(&mut fleet.script("--keep-going", script));
    fleet.await_lines("ready", 5);
    eventually("the rank's end", || job.stderr().contains("exited with 4").then_some(()));
    fleet.signal(2, Signal::KILL);
    eventually("the member's end", || job.stderr().contains("ranks 4-5").then_some(()));
    std::fs::write(fleet.work().join("go"), "").unwrap();
    let ended = job.wait();
    assert_eq!((ended.code, super::sorted(&ended.stdout).concat()), (Some(4), "023".into()));
    let ranks = fleet.json("jobs sh")["ranks"].clone();
    assert_eq!([0, 1, 5].map(|rank| ranks[rank]["state"].clone()), ["exited", "failed", "lost"]);
}

#[test]
fn a_stopped_daemon_or_fleet_is_named_and_no_healthy_member_is_blamed() {
    for (victim, which, cause) in [
        (0, Signal::TERM, "member 0, where the job was started, was stopped"),
        (0, Signal::KILL, "member 0, where the job was started, was killed"),
        (1, Signal::TERM, "its daemon was stopped"),
    ] {
        let mut fleet = fleet(2);
        let mut job = fleet.linger(2, "--hosts 1");
        fleet.signal(victim, which);
        job.wait().refusal(1, &[cause]);
        eventually("a clear fleet", || fleet.is_clear().then_some(()));
    }
    for from in 0..2 {
        let fleet = fleet(2);
        let mut job = fleet.linger(4, "--restarts 3");
        run(fleet.mesh(from).arg("down")).success();
        let ended = job.wait();
        assert!(!ended.stderr.contains("lost"), "{ended:?}");
        ended.refusal(1, &["`mesh down`"]);
    }
}

#[test]
fn a_member_that_vanishes_without_a_word_has_its_grace_before_a_restart() {
    let mut fleet = fleet(3);
    let script = "echo $PPID > agent$MESH_MEMBER; echo $MESH_RESTART >> attempts; exec sleep 600";
    let _job = Process::start(&mut fleet.script("--per-node 1 --restarts 1 --grace 1h", script));
    fleet.await_lines("attempts", 3);
    let agent = [fleet.pid_in("agent2"), children(fleet.process(2).pid())[0]];
    for which in [Signal::STOP, Signal::KILL] {
        agent.iter().for_each(|&pid| signal(pid, which));
        fleet.signal(2, which);
    }
    fleet.await_states(0, &["up", "up", "absent"]);
    assert_eq!(fleet.json("jobs sh")["restarts"], 0);
    // Its next agent is word that the ranks there are dead.
    fleet.start(2, &["--slots=2"]);
    assert_eq!(fleet.await_lines("attempts", 5)[3..5], ["1", "1"]);
}

#[test]
fn a_job_that_keeps_failing_at_once_waits_longer_before_each_restart() {
    let ended = run(&mut fleet(1).script("-n 1 --restarts 3", "exit 1"));
    let pauses = ["(1 of 3):", "(2 of 3) in 250ms:", "(3 of 3) in 500ms:"];
    assert!(pauses.iter().all(|it| ended.stderr.contains(it)), "{ended:?}");
}

#[test]
fn a_timeout_that_passes_while_there_is_no_quorum_leaves_the_cause() {
    let mut fleet = Fleet::new(3);
    fleet.start(1, &[]);
    fleet.await_status(1, "a daemon", |_| true);
    run(fleet.mesh(1).args(["run", "--timeout=1s", "true"])).refusal(1, &["no quorum"]);
}

#[test]
fn a_temporary_directory_goes_even_if_its_agent_is_killed_outright() {
    let fleet = fleet(1);
    let script = "echo $TMPDIR > place; echo $PPID > agent; exec sleep 600";
    let _job = Process::start(&mut fleet.script("-n 1", script));
    let (inner, place) = (fleet.pid_in("agent"), fleet.await_lines("place", 1).remove(0));
    // Its two processes are a group.
    let inner = rustix::process::Pid::from_raw(inner.try_into().unwrap());
    let group = rustix::process::getpgid(inner).unwrap();
    rustix::process::kill_process_group(group, Signal::KILL).unwrap();
    eventually("its removal", || (!std::fs::exists(&place).unwrap()).then_some(()));
}
