//! `--sync`, with whatever a directory can hold.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::process::Command;
use std::time::{Duration, SystemTime};

use rustix::process::Signal;

use super::{fleet, set_aside};
use crate::process::{Process, eventually, run, signal};

#[test]
fn what_cannot_be_copied_is_named_and_what_git_tracks_is_copied() {
    let fleet = fleet(1);
    let setup = "git init -q . && mkdir build odd && echo build > .gitignore && echo kept > build/tracked && \
        touch build/other && git add -f build/tracked && mkfifo pipe odd/.gitignore";
    run(Command::new("sh").args(["-c", setup]).current_dir(fleet.work())).success();
    symlink("../elsewhere", fleet.work().join("outward")).unwrap();
    symlink("build/../build/tracked", fleet.work().join("inward")).unwrap();
    let ancient = SystemTime::UNIX_EPOCH - Duration::from_secs(1 << 20);
    File::create(fleet.work().join("ancient")).unwrap().set_modified(ancient).unwrap();

    let script = "cat inward; ls ancient build; rm -r build; mkfifo build";
    let ended = run(&mut fleet.script("-n 1 --sync .", script));
    let named = [
        "/pipe\" is a pipe",
        "/outward\" is a link",
        "/odd\" has a .gitignore",
        "leaves out 1 file",
    ];
    assert!(named.iter().all(|it| ended.stderr.contains(it)), "{ended:?}");
    assert_eq!(ended.stderr.lines().count(), 4);
    assert_eq!(ended.success(), "kept\nancient\n\nbuild:\ntracked\n");
    for command in ["run -n 1 --detach --sync . true", "queue submit --wait --sync . true"] {
        let ended = run(&mut fleet.call(command));
        assert!(
            ended.code == Some(0) && named.iter().all(|it| ended.stderr.contains(it)),
            "{ended:?}"
        );
    }
    assert_eq!(run(&mut fleet.call("run -n 1 --sync . cat inward")).success(), "kept\n");
}

#[test]
fn a_directory_that_holds_the_members_state_keeps_its_size() {
    let fleet = fleet(2);
    fs::write(fleet.work().join("code"), "").unwrap();
    let count =
        || run(&mut fleet.script("--per-node 1 --sync ..", "find .. -type f | wc -l")).success();
    let first = count();
    assert_eq!([count(), count()], [first.clone(), first]);
}

#[test]
fn each_waiting_job_runs_the_files_as_they_were_when_it_was_submitted() {
    let fleet = fleet(2);
    let mut busy = fleet.linger(4, "");
    let jobs = ["one", "two", "six"].map(|version| {
        fleet.write("script", format!("echo {version}"));
        // Neither the size nor the date tells them apart.
        let script = File::options().write(true).open(fleet.work().join("script")).unwrap();
        script.set_modified(SystemTime::UNIX_EPOCH + Duration::from_millis(1 << 40)).unwrap();
        (version, run(&mut fleet.call("run --per-node 1 --detach --sync . sh script")).success())
    });
    signal(busy.pid(), Signal::TERM);
    busy.wait();
    for (version, job) in jobs {
        run(&mut fleet.call(&format!("wait {job}"))).success();
        assert_eq!(
            run(&mut fleet.call(&format!("logs {job}"))).success(),
            format!("{version}\n").repeat(2)
        );
    }
}

#[test]
fn a_snapshot_is_held_by_two_members_and_a_content_is_sent_once_whatever_its_name_and_date() {
    let fleet = fleet(3);
    fleet.write("weights", vec![7; 1 << 20]);
    fleet.lines("-n 1 --hosts 0 --sync .", "true");
    let stored = |id| {
        fleet.large_contents(id).iter().map(|it| it.metadata().unwrap().ino()).collect::<Vec<_>>()
    };
    let before = [0, 1, 2].map(stored);
    assert_eq!(before.clone().map(|it| it.len()), [1, 1, 0]);
    fs::remove_file(fleet.work().join("weights")).unwrap();
    fleet.write("renamed", vec![7; 1 << 20]);
    assert_eq!(fleet.lines("-n 1 --hosts 0 --sync .", "wc -c *"), ["1048576 renamed"]);
    assert_eq!([0, 1, 2].map(stored), before);
}

#[test]
fn a_damaged_content_is_brought_again_from_the_other_holder() {
    let fleet = fleet(3);
    fleet.write("weights", vec![7; 1 << 20]);
    let (check, sum) = ("cksum < weights; rm weights", fleet.lines("-n 1", "cksum < weights"));
    fleet.lines("-n 1 --hosts 0 --sync .", check);
    // First in the tree's own store, and then in the first that another member is sent it from.
    for host in [0, 2] {
        let stored = File::options().write(true).open(&fleet.large_contents(0)[0]).unwrap();
        stored.write_all_at(b"rot", 1000).unwrap();
        let job = format!("-n 1 --hosts {host},1 --sync .");
        assert_eq!(fleet.lines(&job, check), sum, "{host}");
    }
}

#[test]
fn include_takes_what_git_ignores_and_a_pattern_that_matches_nothing_is_named() {
    let fleet = fleet(1);
    fleet.write(".gitignore", "data\n*.pt\n");
    fs::create_dir_all(fleet.work().join("data/deep")).unwrap();
    for name in ["data/deep/a", "data/b.pt", "c.pt"] {
        fleet.write(name, "12345");
    }
    let found = |flags: &str| {
        run(&mut fleet.script(&format!("-n 1 --sync . {flags}"), "find . -size 1 -type f | sort"))
    };
    let plain = found("");
    assert!(plain.stderr.contains("leaves out 3 files of 15 B"), "{plain:?}");
    let some = found("--include ./data/deep --include typo");
    assert!(
        some.stderr.contains("2 files") && some.stderr.contains("\"typo\" matches nothing"),
        "{some:?}"
    );
    assert_eq!(some.success(), "./.gitignore\n./data/deep/a\n");
    assert_eq!(found("--include *.pt").success(), "./.gitignore\n./c.pt\n./data/b.pt\n");
}

#[test]
fn jobs_that_overlap_do_not_see_each_others_work_and_a_later_one_sees_both() {
    let fleet = fleet(1);
    let (gate, began) = (fleet.root.path().join("gate"), fleet.root.path().join("began"));
    fleet.write("code", "first\n");
    fleet.lines("-n 1 --sync .", "echo > earlier");
    let script = format!(
        "echo a | tee a > both; touch {began:?}; until [ -e {gate:?} ]; do sleep 0.01; done; cat code"
    );
    let mut first = Process::start(&mut fleet.script("-n 1 --sync .", &script));
    eventually("the first job", || began.exists().then_some(()));
    fleet.write("code", "second\n");
    assert_eq!(
        fleet.lines("-n 1 --sync .", "cat code; ls; echo b | tee b > both"),
        ["code", "earlier", "second"]
    );
    fs::write(gate, "").unwrap();
    assert_eq!(first.wait().success(), "first\n");

    let last = run(&mut fleet.script("-n 1 --sync .", "ls; cat both"));
    assert_eq!(fs::read_to_string(set_aside(&last.stderr).join("both")).unwrap(), "a\n");
    assert_eq!(last.success(), "a\nb\nboth\ncode\nearlier\nb\n");
}

#[test]
fn a_log_that_grows_in_the_directory_is_taken_as_far_as_it_has_come() {
    let fleet = fleet(2);
    fleet.write("log", vec![b'x'; 1 << 20]);
    let mut logger = Command::new("sh");
    let _logger = Process::start(
        logger.args(["-c", "while :; do echo >> log; done"]).current_dir(fleet.work()),
    );
    assert_eq!(fleet.lines("--per-node 1 --sync .", "tr -d '\\n' < log | wc -c"), ["1048576"; 2]);
}
