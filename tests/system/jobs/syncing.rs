//! `--sync`, with whatever a directory can hold.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::process::Command;
use std::time::{Duration, SystemTime};

use super::fleet;
use crate::process::run;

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
    let named = ["/pipe\" is a pipe", "/outward\" is a link", "/odd\" has a .gitignore"];
    assert!(named.iter().all(|it| ended.stderr.contains(it)), "{ended:?}");
    assert_eq!(ended.stderr.lines().count(), 3);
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
