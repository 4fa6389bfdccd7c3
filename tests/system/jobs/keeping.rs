//! `--keep`. Each member has a tree of its own, as if it had a disk of its own.

use std::fs;

use rustix::process::Signal;

use super::{fleet, set_aside, sorted};
use crate::fleet::Fleet;
use crate::process::{Process, eventually, run};

const SHOW: &str = "grep -r '' out | sed s/^/$MESH_RANK:/";

impl Fleet {
    /// Waits until the newest cut of `work` has exactly these lines of `grep -r`.
    #[track_caller]
    pub fn await_cut(&self, work: &str, lines: &[&str]) {
        eventually(&format!("a cut with {lines:?}"), || {
            let place = tempfile::tempdir().unwrap();
            run(self.call(&format!("fetch {work}")).current_dir(&place));
            let found =
                run(std::process::Command::new("grep").args(["-r", ""]).current_dir(&place));
            (sorted(&found.stdout) == lines).then_some(())
        });
    }
}

#[test]
fn a_restart_finds_all_members_files_everywhere_and_the_end_brings_them_home() {
    let fleet = fleet(3);
    let gate = fleet.root.path().join("wrote");
    let script = format!(
        "[ $MESH_RESTART = 1 ] && {{ {SHOW}; exit; }}
        mkdir out; echo $MESH_RANK > out/$MESH_RANK; echo >> {gate:?}
        until [ $(wc -l < {gate:?}) = 2 ]; do sleep 0.01; done; exit 1"
    );
    let lines =
        fleet.lines("--hosts 1,2 --per-node 1 --restarts 1 --sync . --keep ./out/", &script);
    assert_eq!(lines, ["0:out/0:0", "0:out/1:1", "1:out/0:0", "1:out/1:1"]);
    assert_eq!(fleet.lines("-n 1", "grep -r '' out"), ["out/0:0", "out/1:1"]);
}

#[test]
fn the_newest_cut_outlives_the_member_that_wrote_it_and_an_open_log_holds_none_up() {
    let mut fleet = fleet(3);
    let gate = fleet.root.path().join("gate");
    let script = format!(
        "[ $MESH_RESTART = 1 ] && {{ {SHOW}; exit; }}
        mkdir out; exec 3> out/log$MESH_RANK; echo begun >&3; echo $MESH_RANK > out/$MESH_RANK
        until [ -e {gate:?} ]; do sleep 0.01; echo >&3; done"
    );
    let flags = "--detach --name train --hosts 1,2 --per-node 1 --restarts 1 --sync . --keep out";
    run(&mut fleet.script(flags, &script)).success();
    fleet.await_cut("train", &["out/0:0", "out/1:1"]);
    eventually("the cut's time", || fleet.json("jobs train")["newest_cut"].as_str().map(drop));
    assert!(run(&mut fleet.call("jobs")).success().contains("s ago"));

    fleet.signal(1, Signal::KILL);
    run(&mut fleet.call("wait train")).success();
    let logs = run(&mut fleet.call("logs train"));
    assert!(set_aside(&logs.stderr).join("out/log1").exists());
    assert_eq!(sorted(&logs.success()), ["0:out/0:0", "0:out/1:1"]);
}

#[test]
fn one_ranks_renames_and_removals_of_directories_hold_for_all_and_for_the_next_job() {
    let fleet = fleet(2);
    let marks = fleet.root.path().display().to_string();
    let script = format!(
        "for step in 1 2; do
            mkdir -p out/tmp$step; echo $step > out/tmp$step/$MESH_RANK; touch {marks}/wrote$step$MESH_RANK
            [ $MESH_RANK = 0 ] || continue
            until [ -e {marks}/wrote${{step}}1 ]; do sleep 0.01; done; mv out/tmp$step out/$step
        done
        until [ -e {marks}/gate ]; do sleep 0.01; done; [ $MESH_RANK = 1 ] || rm -r out/1"
    );
    let flags = "--per-node 1 --sync . --keep out";
    let job = run(&mut fleet.script(&format!("--detach {flags}"), &script)).success();
    fleet.await_cut(&job, &["out/1/0:1", "out/1/1:1", "out/2/0:2", "out/2/1:2"]);
    fs::write(fleet.root.path().join("gate"), "").unwrap();
    run(&mut fleet.call(&format!("wait {job}"))).success();
    fleet.await_cut(&job, &["out/2/0:2", "out/2/1:2"]);
    let next = run(&mut fleet.script(flags, SHOW));
    assert_eq!(next.stderr, "");
    assert_eq!(
        sorted(&next.success()),
        ["0:out/2/0:2", "0:out/2/1:2", "1:out/2/0:2", "1:out/2/1:2"]
    );
}

#[test]
fn ranks_that_start_again_on_another_member_find_the_newest_cut_there() {
    let mut fleet = fleet(3);
    let script = "[ -n \"$MESH_RANK_RESTART\" ] && exec cat out/step; mkdir out; echo 7 > out/step; sleep 600";
    let flags = "--name train -n 1 --hosts 1,2 --restart-ranks 1 --sync . --keep out";
    let mut job = Process::start(&mut fleet.script(flags, script));
    fleet.await_cut("train", &["out/step:7"]);
    fleet.signal(1, Signal::KILL);
    assert_eq!(job.wait().success(), "7\n");
}

#[test]
fn on_a_shared_disk_it_changes_nothing_and_needs_no_sync() {
    let fleet = fleet(2);
    fs::create_dir(fleet.work().join("out")).unwrap();
    fleet.write("out/old", "old\n");
    let ended = run(&mut fleet.script("--per-node 1 --keep out", "echo new > out/$MESH_RANK"));
    assert_eq!((ended.code, &*ended.stderr), (Some(0), ""));
    assert_eq!(fleet.lines("-n 1", "grep -r '' out"), ["out/0:new", "out/1:new", "out/old:old"]);
}

#[test]
fn on_a_shared_disk_neither_a_replaced_rank_nor_a_second_job_disturbs_the_running_ranks() {
    let mut fleet = fleet(3);
    let script =
        "[ -n \"$MESH_RANK_RESTART\" ] && exec touch again; mkdir -p out; exec 3> out/log$MESH_RANK
        echo begun >&3; echo >> began; until [ -e again ]; do sleep 0.01; done; cat out/log0";
    let mut job =
        Process::start(&mut fleet.script("-n 2 --per-node 1 --restart-ranks 1 --keep out", script));
    fleet.await_lines("began", 2);
    let second = run(&mut fleet.call("run -n 1 --hosts 2 --keep out true"));
    assert!(second.code == Some(1) && second.stderr.contains("keeps that in"), "{second:?}");
    fleet.signal(1, Signal::KILL);
    assert_eq!(job.wait().success(), "begun\n");
    assert_eq!(fleet.lines("-n 1", "ls -A"), ["again", "began", "out"]);
}

#[test]
fn fetching_spares_a_newer_file_and_gc_removes_a_cut_only_if_it_is_named() {
    let fleet = fleet(2);
    let script = "mkdir out; echo theirs > out/a; touch -d 2020-01-01 out/a; echo > result";
    fleet.write("large", vec![1; 1 << 20]);
    let job = run(&mut fleet.script("--detach -n 1 --sync . --keep out", script)).success();
    run(&mut fleet.call(&format!("wait {job}"))).success();
    let large = || fleet.lines("-n 1", "find ../state-? -size +900k ! -name reserve").len();

    let dry = run(&mut fleet.call("gc --dry-run")).success();
    assert!(dry.contains("would be freed") && dry.contains("stays unless named"), "{dry}");
    assert_eq!(large(), 3);
    run(&mut fleet.call("gc")).success();
    assert_eq!(large(), 0);
    assert_eq!(fleet.lines("-n 1 --sync .", "ls"), ["large", "out", "result"]);

    fs::create_dir(fleet.work().join("out")).unwrap();
    fleet.write("out/a", "mine\n");
    let fetched = run(&mut fleet.call(&format!("fetch {job}")));
    assert!(fetched.stderr.contains("was newer here"), "{fetched:?}");
    assert_eq!(fleet.lines("-n 1", "grep -r '' out"), ["out/a:theirs", "out/a~:mine"]);
    assert_eq!(run(&mut fleet.call("gc nothing")).code, Some(1));
    run(&mut fleet.call(&format!("gc {job}"))).success();
    assert_eq!(run(&mut fleet.call(&format!("fetch {job}"))).code, Some(1));
}

#[test]
fn wait_exits_as_the_job_did_and_a_path_outside_is_refused() {
    let fleet = fleet(1);
    let job = run(&mut fleet.script("--detach -n 1", "sleep 0.1; exit 3")).success();
    assert_eq!(run(&mut fleet.call(&format!("wait {job}"))).code, Some(3));
    for path in ["..", "/tmp", ".", "a/../.."] {
        let ended = run(&mut fleet.call(&format!("run --keep {path} true")));
        assert!(ended.code == Some(2) && ended.stderr.contains("not below"), "{ended:?}");
    }
}
