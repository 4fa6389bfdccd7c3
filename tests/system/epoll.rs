//! Choosing between io_uring and epoll. `cargo xtask epoll` runs all the other tests on epoll too.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::fleet::Fleet;
use crate::process::{mesh, run};
use crate::programs::{assert_golden, main_job};

/// A program that runs its arguments with io_uring refused.
fn sandbox(fleet: &Fleet) -> PathBuf {
    let sandbox = fleet.root.path().join("sandbox");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/system/without_io_uring.c");
    if !fs::exists(&sandbox).unwrap() {
        run(Command::new("cc").arg(source).arg("-o").arg(&sandbox)).success();
    }
    sandbox
}

fn refused(fleet: &Fleet, command: &Command) -> Command {
    let mut confined = Command::new(sandbox(fleet));
    confined.arg(command.get_program()).args(command.get_args());
    confined.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    confined
}

#[test]
fn the_main_job_runs_where_io_uring_is_refused() {
    let fleet = Fleet::new(0);
    let output = fleet.root.path().join("centroids.csv");
    run(&mut refused(&fleet, main_job(mesh().args(["--local", "3"]), &output))).success();
    assert_golden(&output);
}

#[test]
fn members_may_differ_and_each_says_what_it_runs_on() {
    let mut fleet = Fleet::new(3);
    fleet.start(0, &[]);
    fleet.start(1, &["--io=epoll"]);
    fleet.start_as(2, &mut refused(&fleet, &fleet.daemon(2, &[])));
    let usual = match io_uring::IoUring::new(1) {
        Ok(_) => ("io-uring", "on io_uring; start it with --io epoll"),
        Err(_) => ("epoll", "cannot use io_uring"),
    };
    let chosen = ("epoll", "on epoll; start it without --io epoll");
    for (id, (io, words)) in [usual, chosen, ("epoll", "seccomp")].into_iter().enumerate() {
        assert_eq!(fleet.await_states(id, &["up"; 3])["io"], io);
        for command in ["status", "doctor"] {
            let text = run(fleet.mesh(id).arg(command)).success();
            assert!(text.contains(words), "{words:?} in {text}");
        }
    }
    assert!(fleet.process(2).stderr().contains("running on epoll"));
    let doctor = run(&mut refused(&fleet, fleet.mesh(2).arg("doctor"))).success();
    assert!(doctor.contains("here run on epoll") && doctor.contains("-> allow io_uring_setup"));

    let output = fleet.root.path().join("centroids.csv");
    run(main_job(&mut fleet.mesh(1), &output)).success();
    assert_golden(&output);
}

#[test]
fn a_daemon_that_must_have_io_uring_says_what_blocks_it() {
    let fleet = Fleet::new(1);
    let daemon = fleet.daemon(0, &["--io=io-uring"]);
    run(&mut refused(&fleet, &daemon)).refusal(1, &["io_uring", "seccomp"]);
    let mut up = fleet.mesh(0);
    up.args(["up", "--local=2", "--io=io-uring"]);
    run(&mut refused(&fleet, &up)).refusal(1, &["io_uring", "seccomp"]);
}
