//! Real daemons on the CUDA backend, whose PTX the stand-in driver executes.

#![cfg(feature = "cuda")]

use std::fs;
use std::path::Path;
use std::process::Command;

use mesh_stand_in::{GPUS, NOT_READY, TRACE, VERSION};
use rustix::process::Signal;

use crate::fleet::Fleet;
use crate::process::{Ended, Process, eventually, mesh, run};
use crate::programs::{assert_golden, main_job};

/// `gpus` lists their kinds.
fn with_gpus<'a>(command: &'a mut Command, gpus: &str) -> &'a mut Command {
    command.env("LD_LIBRARY_PATH", mesh_stand_in::DIRECTORY).env(GPUS, gpus);
    command.env_remove("CUDA_VISIBLE_DEVICES")
}

/// Runs it on a private fleet of three.
fn run_main_job(gpus: &str, environment: &[(&str, &str)]) -> Ended {
    let dir = tempfile::tempdir().unwrap();
    let (mut command, output) = (mesh(), dir.path().join("centroids.csv"));
    with_gpus(&mut command, gpus).envs(environment.iter().copied()).args(["--local", "3"]);
    let ended = run(main_job(&mut command, &output));
    assert_eq!(ended.code, Some(0), "{ended:?}");
    assert_golden(&output);
    ended
}

/// The GPU of each member in a table, or `None` for the CPU.
fn devices(table: &str) -> Vec<Option<u32>> {
    let gpu = |row: &str| row.split_once("Stand-in ")?.1[..1].parse().ok();
    table.lines().filter(|row| row.contains(" up ")).map(gpu).collect()
}

#[test]
fn the_main_job_gives_the_same_bytes_with_a_gpu_for_each_member() {
    let trace = tempfile::NamedTempFile::new().unwrap();
    let ended =
        run_main_job("sound,watchdog,exclusive", &[(TRACE, trace.path().to_str().unwrap())]);
    assert_eq!(devices(&ended.stdout), [Some(0), Some(1), Some(2)]);
    let launches = mesh_stand_in::events(trace.path(), "launch mesh_resident");
    assert!(launches.iter().filter(|&blocks| blocks == "6").count() >= 3, "{launches:?}");
}

#[test]
fn members_beyond_the_usable_gpus_take_the_cpu() {
    // Either setting would hang a runner that kept it.
    let inherited = [("CUDA_LAUNCH_BLOCKING", "1"), ("CUDA_DEVICE_MAX_CONNECTIONS", "1")];
    let ended = run_main_job("taken,sound,old", &inherited);
    assert_eq!(devices(&ended.stdout), [Some(1), None, None]);
    for words in ["GPU 0: cannot open the GPU", "GPU 2: Stand-in 2 (not a GPU) is sm_61"] {
        assert!(ended.stderr.contains(words), "{ended:?}");
    }
}

#[test]
fn only_the_choice_of_backend_and_the_runner_open_an_exclusive_gpu() {
    let trace = tempfile::NamedTempFile::new().unwrap();
    let ended = run_main_job("exclusive", &[(TRACE, trace.path().to_str().unwrap())]);
    assert_eq!(devices(&ended.stdout), [Some(0), None, None]);
    assert_eq!(mesh_stand_in::events(trace.path(), "context").len(), 2);

    // As in a rolling upgrade, where the old daemon's runner still has it.
    let mut fleet = Fleet::new(1);
    fleet.start_as(0, with_gpus(&mut fleet.daemon(0, &["--backend=cuda"]), "taken"));
    assert_eq!(fleet.await_states(0, &["up"])["members"][0]["backend"], "cuda");
}

#[test]
fn an_old_driver_is_passed_over_with_its_version() {
    let ended = run_main_job("sound", &[(VERSION, "11080")]);
    assert_eq!(devices(&ended.stdout), [None; 3]);
    assert!(ended.stderr.contains("the driver is for CUDA 11.8"), "{ended:?}");

    let fleet = Fleet::new(1);
    let mut daemon = fleet.daemon(0, &["--backend=cuda"]);
    run(with_gpus(&mut daemon, "sound").env(VERSION, "11080")).refusal(1, &["11.8", "525"]);
    let doctor = run(with_gpus(fleet.mesh(0).arg("doctor"), "sound").env(VERSION, "11080"));
    assert!(doctor.success().contains("CUDA 11.8"));
}

#[test]
fn a_daemon_waits_for_a_driver_that_is_still_starting() {
    let mut fleet = Fleet::new(1);
    let starting = fleet.root.path().join("starting");
    fs::write(&starting, "").unwrap();
    fleet.start_as(0, with_gpus(&mut fleet.daemon(0, &[]), "sound").env(NOT_READY, &starting));
    eventually("a line", || fleet.process(0).stderr().contains("error 802").then_some(()));
    fs::remove_file(starting).unwrap();
    assert_eq!(fleet.await_states(0, &["up"])["members"][0]["backend"], "cuda");
}

fn bodies(dir: &Path) -> String {
    let row = |body: u32| format!("1,{body},{},{},0,0,0\n", body * body % 7, body % 3);
    fs::write(dir.join("bodies.csv"), (0..12).map(row).collect::<String>()).unwrap();
    format!("--input={}", dir.join("bodies.csv").display())
}

#[test]
fn a_fleet_of_both_backends_outlives_a_member_with_a_gpu() {
    let mut fleet = Fleet::new(3);
    let start_with_gpu = |fleet: &mut Fleet, id| {
        fleet.start_as(id, with_gpus(&mut fleet.daemon(id, &["--sms=0,2"]), "sound"));
    };
    fleet.start(0, &[]);
    (1..3).for_each(|id| start_with_gpu(&mut fleet, id));
    fleet.await_states(0, &["up"; 3]);
    let nbody = ["program", "run", "nbody", "--set=steps=400", &bodies(fleet.root.path())];
    let mut disturbed = Process::start(fleet.mesh(0).args(nbody).arg("--period=10ms"));
    fleet.await_rounds(0, 3);
    fleet.signal(2, Signal::KILL);
    start_with_gpu(&mut fleet, 2);
    assert_eq!(disturbed.wait().success(), run(mesh().arg("--local=1").args(nbody)).success());
}

#[test]
fn programs_share_a_gpu_whatever_queues_the_daemon_inherited() {
    let mut fleet = Fleet::new(1);
    let mut daemon = fleet.daemon(0, &[]);
    fleet.start_as(0, with_gpus(&mut daemon, "sound").env("CUDA_DEVICE_MAX_CONNECTIONS", "1"));
    fleet.await_states(0, &["up"]);
    let input = bodies(fleet.root.path());
    fleet
        .program(0, &["start", "nbody", &input, "--set=steps=0", "--sms=1", "--period=20ms"])
        .success();
    let output = fleet.root.path().join("centroids.csv");
    run(main_job(&mut fleet.mesh(0), &output)).success();
    assert_golden(&output);
    fleet.await_program(0, &["running"]);
    fleet.program(0, &["output", "nbody"]).success();
}
