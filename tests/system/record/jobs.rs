//! Detached jobs outlive the member that took them, and the one that looks after them.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use super::FLAGS;
use crate::fleet::Fleet;
use crate::jobs::sorted;
use crate::process::{Process, eventually, is_running, run};

impl Fleet {
    /// At that member.
    pub(super) fn detach(&self, id: usize, flags: &str, script: &str) {
        let mut command = self.mesh(id);
        command.current_dir(self.work()).args(["run", "--detach"]).args(flags.split_whitespace());
        run(command.args(["sh", "-c", script])).success();
    }

    #[track_caller]
    pub(super) fn await_job(&self, id: usize, name: &str, state: &str) -> Value {
        eventually(&format!("job {name} to be {state}"), || {
            let job: Value =
                serde_json::from_str(&self.at(id, &format!("jobs {name} --json")).stdout).ok()?;
            (job["state"] == state).then_some(job)
        })
    }

    /// A script that waits for the file `name`, wherever it runs.
    pub(super) fn gate(&self, name: &str) -> String {
        format!("until [ -e {} ]; do sleep 0.02; done", self.root.path().join(name).display())
    }

    pub(super) fn open_gate(&self, name: &str) {
        fs::write(self.root.path().join(name), "").unwrap();
    }
}

fn pids(job: &Value) -> Vec<u64> {
    job["ranks"].as_array().unwrap().iter().map(|it| it["pid"].as_u64().unwrap()).collect()
}

#[test]
fn a_job_keeps_its_processes_when_any_other_member_loses_its_disk() {
    let mut fleet = Fleet::up(3, FLAGS);
    fs::write(fleet.work().join("data"), "sent\n").unwrap();
    for lost in 0..3 {
        let (other, name) = ((lost + 1) % 3, format!("job{lost}"));
        let flags = format!("--sync . --name {name} --hosts {other},{}", (lost + 2) % 3);
        fleet.detach(lost, &flags, &format!("echo before; {}; cat data", fleet.gate(&name)));
        fleet.await_voters(&[0, 1, 2]);
        let before = pids(&fleet.await_job(other, &name, "running"));
        fleet.wipe(lost);
        assert_eq!(pids(&fleet.await_job(other, &name, "running")), before);
        fleet.start(lost, FLAGS);
        fleet.await_states(lost, &["up"; 3]);
        fleet.await_voters(&[0, 1, 2]);
        assert!(before.iter().all(|&pid| is_running(pid)));
        fleet.open_gate(&name);
        assert_eq!(fleet.await_job(lost, &name, "succeeded")["restarts"], 0);
        let logs = fleet.at(lost, &format!("logs {name}")).success();
        assert_eq!(logs, "before\nbefore\nsent\nsent\n");
    }
}

#[test]
fn a_job_with_ranks_on_the_lost_leader_restarts_with_what_it_kept() {
    let mut fleet = Fleet::up(3, FLAGS);
    let script = format!(
        "mkdir -p out; if [ $MESH_RESTART = 0 ]; then echo step > out/$MESH_RANK; {}; fi; cat out/*",
        fleet.gate("never")
    );
    fleet.detach(0, "--sync . --keep out --name train -n 2 --restarts 1 --grace 1s", &script);
    let leader = fleet.await_voters(&[0, 1, 2]);
    let (job, other) = (fleet.await_job(0, "train", "running"), (leader + 1) % 3);
    assert!(job["ranks"].as_array().unwrap().iter().any(|it| it["member"] == leader), "{job}");
    eventually("a whole cut", || {
        fleet.at(2, "fetch train");
        (fs::read_dir(fleet.work().join("out")).ok()?.count() == 2).then_some(())
    });
    fleet.wipe(leader);
    assert_eq!(fleet.await_job(other, "train", "succeeded")["restarts"], 1);
    assert!(!pids(&job).into_iter().any(is_running));
    let logs = fleet.at(other, "logs train");
    assert!(logs.stderr.contains(&format!("member {leader}")), "{logs:?}");
    assert_eq!(logs.stdout, "step\n".repeat(4));
}

#[test]
fn a_rank_that_ends_while_nobody_looks_after_the_job_is_not_missed() {
    let mut fleet = Fleet::up(3, FLAGS);
    fleet.detach(
        0,
        "--name short --per-node 1",
        &format!("{}; echo bad >&2; exit 7", fleet.gate("go")),
    );
    let leader = fleet.await_voters(&[0, 1, 2]);
    let ranks = pids(&fleet.await_job(0, "short", "running"));
    let servers = [0, 1, 2].map(|id| fleet.server_of(id));
    let coordinator = crate::process::children(servers[leader])[0];
    crate::process::signal(coordinator, Signal::STOP);
    fleet.open_gate("go");
    eventually("their ends", || (!ranks.iter().any(|&pid| is_running(pid))).then_some(()));
    fleet.kill_server(leader);
    assert_eq!(fleet.await_job(1, "short", "failed")["exit_code"], 7);
    assert_eq!(fleet.at(2, "wait short").code, Some(7));
}

#[test]
fn logs_come_in_order_of_time_from_any_member_and_name_what_is_out_of_reach() {
    let mut fleet = Fleet::up(3, FLAGS);
    // The ranks take turns, each once the other's line is in the log.
    let script = format!(
        "if [ $MESH_RANK = 0 ]; then echo one; {}; echo three; else {}; echo two; fi",
        fleet.gate("third"),
        fleet.gate("second")
    );
    fleet.detach(0, "--name chat --hosts 1,2", &script);
    let mut follower = Process::start(&mut fleet.call("logs -f chat"));
    for (seen, gate) in [("one\n", "second"), ("one\ntwo\n", "third")] {
        eventually(seen, || (follower.stdout_bytes() == seen.as_bytes()).then_some(()));
        fleet.open_gate(gate);
    }
    assert_eq!(follower.wait().success(), "one\ntwo\nthree\n");
    assert_eq!(fleet.at(2, "logs chat").success(), "one\ntwo\nthree\n");
    assert_eq!(fleet.at(2, "logs chat --rank 0").success(), "one\nthree\n");
    assert_eq!(fleet.at(1, "logs chat --tail 2").success(), "two\nthree\n");
    let stamped = fleet.at(0, "logs chat --timestamps").success();
    assert!(stamped.starts_with("20") && stamped.lines().eq(sorted(&stamped)), "{stamped}");

    fleet.signal(2, Signal::KILL);
    fleet.await_states(0, &["up", "up", "absent"]);
    let part = fleet.at(0, "logs chat");
    assert!(part.stdout == "one\nthree\n" && part.stderr.contains("member 2"), "{part:?}");
    fleet.at(0, "gc chat").success();
    fleet.at(0, "logs chat").late_refusal(1, &["no job"]);
    assert_eq!(fs::read_dir(fleet.state_dir(1).join("logs")).unwrap().count(), 0);
}

#[test]
fn mesh_down_ends_the_jobs_that_run_and_keeps_those_that_wait() {
    let mut fleet = Fleet::up(3, FLAGS);
    fleet.detach(1, "--name first", "exec sleep 600");
    fleet.detach(2, "--name second", "echo ran");
    let ranks = pids(&fleet.await_job(0, "first", "running"));
    fleet.stop_all(3);
    assert!(!ranks.into_iter().any(is_running));
    fleet.start_all(3, FLAGS);
    fleet.await_job(0, "second", "succeeded");
    let first = fleet.json_at(0, "jobs first");
    assert!(first["cause"].as_str().unwrap().contains("mesh down"), "{first}");
}

#[test]
fn a_member_whose_state_directory_is_removed_gets_a_new_copy() {
    let fleet = Fleet::up(3, FLAGS);
    fleet.detach(0, "--name job --hosts 1,2", &fleet.gate("go"));
    fleet.await_voters(&[0, 1, 2]);
    eventually("the removal", || fs::remove_dir_all(fleet.state_dir(0)).ok());
    fleet.await_job(0, "job", "running");
    fleet.open_gate("go");
    assert_eq!(fleet.await_job(0, "job", "succeeded")["restarts"], 0);
}

#[test]
fn a_member_stays_drained_when_it_loses_its_disk() {
    let mut fleet = Fleet::up(3, FLAGS);
    fleet.at(0, "drain 1").success();
    fleet.detach(0, "-n 1", "true");
    fleet.await_voters(&[0, 1, 2]);
    fleet.at(0, "drain 2").success();
    fleet.wipe(2);
    fleet.start(2, FLAGS);
    fleet.await_states(2, &["up"; 3]);
    eventually("both marks", || {
        (fleet.at(0, "jobs").stdout.matches("is drained").count() == 2).then_some(())
    });
    fleet.at(0, "drain 2 --undo").success();
    assert_eq!(fleet.lines("", "echo $MESH_MEMBER"), ["0", "2"]);
}
