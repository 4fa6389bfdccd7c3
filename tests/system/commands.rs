//! The smaller commands of `mesh`.

use std::fs;
use std::path::Path;

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity};
use serde_json::Value;

use crate::fleet::Fleet;
use crate::process::{Ended, Process, eventually, is_running, mesh, run, signal};
use crate::programs::DIGITS;

/// Stops a lasting fleet even if its test fails.
struct Lasting<'a>(&'a Path);

impl Lasting<'_> {
    fn mesh(&self, arguments: &[&str]) -> Ended {
        run(mesh().arg("--dir").arg(self.0).args(arguments))
    }
}

impl Drop for Lasting<'_> {
    fn drop(&mut self) {
        self.mesh(&["down"]);
    }
}

#[test]
fn a_lasting_fleet_serves_commands_until_it_is_taken_down() {
    let root = tempfile::tempdir().unwrap();
    // Too deep for the path of a Unix socket.
    let dir = root.path().join("a long name ".repeat(12));
    let fleet = Lasting(&dir);
    assert!(fleet.mesh(&["up", "--local", "3", "--dead-time=60s"]).success().contains("3 of 3 up"));
    fleet.mesh(&["up", "--local", "2"]).refusal(1, &["is running", "mesh down"]);
    let status: Value = serde_json::from_str(&fleet.mesh(&["status", "--json"]).success()).unwrap();
    assert_eq!((&status["id"], &status["members"][2]["backend"]), (&0.into(), &"cpu".into()));
    fleet.mesh(&["program", "run", "kmeans", "--input", DIGITS]).success();

    fleet.mesh(&["down"]).success();
    eventually("its end", || (!is_running(status["pid"].as_u64().unwrap())).then_some(()));
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
    fleet.mesh(&["down"]).refusal(1, &["no daemon is running"]);
}

#[test]
fn local_daemons_keep_to_cores_of_their_own_and_their_ranks_do_not() {
    let cores_of = |pid: u64| {
        let allowed = sched_getaffinity(Pid::from_raw(pid.try_into().unwrap())).unwrap();
        (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect::<Vec<_>>()
    };
    let (root, ours) = (tempfile::tempdir().unwrap(), cores_of(0));
    let (fleet, members) = (Lasting(root.path()), &["", "member-1"][..ours.len().min(2)]);
    fleet.mesh(&["up", &format!("--local={}", members.len())]).success();
    let of_daemon = |member: &&str| {
        let json = run(mesh().arg("--dir").arg(fleet.0.join(member)).args(["status", "--json"]));
        cores_of(serde_json::from_str::<Value>(&json.success()).unwrap()["pid"].as_u64().unwrap())
    };
    assert_eq!(members.iter().flat_map(of_daemon).collect::<Vec<_>>(), ours);

    let job = fleet.mesh(&["run", "--detach", "-n1", "sleep", "600"]).success();
    let record = fleet.mesh(&["jobs", job.trim(), "--json"]).success();
    let rank = serde_json::from_str::<Value>(&record).unwrap()["ranks"][0]["pid"].as_u64();
    assert_eq!(cores_of(rank.unwrap()), ours);
    fleet.mesh(&["kill", job.trim()]).success();
}

#[test]
fn hosts_expands_a_list() {
    assert_eq!(run(mesh().args(["hosts", "n[09-10],b:7702"])).success(), "n09\nn10\nb:7702\n");
}

#[test]
fn the_benchmark_checks_and_times_rounds_in_every_mode() {
    for poll in ["adaptive", "sleep"] {
        let fleet = Fleet::up(3, &[&format!("--poll={poll}"), "--plain-rounds"]);
        for mode in ["embedded", "attached", "resident"] {
            for (op, bytes) in [("allgather", "300KiB"), ("allreduce", "64"), ("allgather", "0")] {
                let mut bench = fleet.mesh(1);
                bench.args(["bench", "rounds", "--json", "--rounds=20", "--mode", mode]);
                let json = run(bench.args(["--op", op, "--bytes", bytes])).success();
                let figures: Value = serde_json::from_str(&json).unwrap();
                let times =
                    ["p50_us", "p99_us", "p9999_us", "max_us"].map(|key| figures[key].as_f64());
                assert!(
                    times[0] > Some(0.0) && times.is_sorted() && figures["members"] == 3,
                    "{json}"
                );
            }
        }
    }
}

#[test]
fn rounds_are_timed_in_place_unless_they_always_are() {
    let fleet = Fleet::up(2, &[]);
    let bench = |mode| {
        let words =
            ["bench", "rounds", "--in-place", "--bytes=300KiB", "--rounds=20", "--mode", mode];
        run(fleet.mesh(0).args(words))
    };
    // The benchmark checks every result.
    bench("embedded").success();
    bench("attached").success();
    bench("resident").refusal(2, &["leave out --in-place"]);
}

#[test]
fn a_spinning_daemon_serves_rounds_too() {
    let fleet = Fleet::up(1, &["--poll=spin"]);
    let kmeans = run(fleet.mesh(0).args(["program", "run", "kmeans", "--input", DIGITS]));
    assert_eq!(kmeans.success().lines().count(), 8);
}

#[test]
fn nothing_that_outlives_a_command_keeps_its_callers_lock() {
    let root = tempfile::tempdir().unwrap();
    let (dir, lock) = (root.path().join("fleet"), root.path().join("lock"));
    let _fleet = Lasting(&dir);
    for words in ["up --local 2", "run --detach sleep 600"] {
        let mut locked = std::process::Command::new("flock");
        locked.arg(&lock).arg(mesh().get_program()).arg("--dir").arg(&dir).args(words.split(' '));
        run(locked.env("CUDA_VISIBLE_DEVICES", "")).success();
        fs::File::open(&lock).unwrap().try_lock().expect(words);
    }
}

#[test]
fn several_ups_at_once_make_one_fleet_and_another_repairs_it() {
    let root = tempfile::tempdir().unwrap();
    let fleet = Lasting(root.path());
    let up = ["up", "--local=3", "--quorum=any"];
    for mut each in [(); 3].map(|()| Process::start(mesh().arg("--dir").arg(fleet.0).args(up))) {
        assert!(each.wait().success().contains("3 of 3 up"));
    }
    let pid = |member: &str| {
        let json = run(mesh().arg("--dir").arg(fleet.0.join(member)).args(["status", "--json"]));
        serde_json::from_str::<Value>(&json.success()).unwrap()["pid"].as_u64().unwrap()
    };
    let survivor = pid("member-1");
    for victim in [pid(""), pid("member-2")] {
        signal(victim, rustix::process::Signal::KILL);
        eventually("its end", || (!is_running(victim)).then_some(()));
    }
    fleet.mesh(&["up", "--local=3", "--slots=9"]).refusal(1, &["--local 3 --quorum=any"]);
    assert!(fleet.mesh(&up[..2]).success().contains("3 of 3 up"));
    assert_eq!(pid("member-1"), survivor);
}

#[test]
fn a_local_fleet_whose_files_were_removed_can_still_be_stopped() {
    let root = tempfile::tempdir().unwrap();
    let dir = root.path().join("fleet");
    let fleet = Lasting(&dir);
    fleet.mesh(&["up", "--local=2"]).success();
    eventually("the removal", || fs::remove_dir_all(&dir).ok());
    let [first, second] = ["", "member-1"].map(|member| {
        eventually("its socket", || {
            let json =
                run(mesh().arg("--dir").arg(dir.join(member)).args(["status", "--json"])).stdout;
            let status: Value = serde_json::from_str(&json).ok()?;
            status["pid"].as_u64().filter(|_| status["id"] == member.len().min(1))
        })
    });
    signal(first, rustix::process::Signal::KILL);
    eventually("its end", || (!is_running(first)).then_some(()));
    fleet.mesh(&["up", "--local=2"]).refusal(1, &["is running", "mesh down"]);
    fleet.mesh(&["down"]).success();
    eventually("its end", || (!is_running(second)).then_some(()));
}
