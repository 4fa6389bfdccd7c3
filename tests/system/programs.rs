//! `mesh program run`, undisturbed and with members dying under it.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use rustix::process::Signal;

use crate::fleet::Fleet;
use crate::process::{Process, after, children, eventually, is_running, mesh, run, signal};

pub const DIGITS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/data/digits.csv");

pub fn numbers(csv: &str) -> Vec<f64> {
    csv.lines().flat_map(|line| line.split(',')).map(|text| text.parse().unwrap()).collect()
}

/// The README's first command, less its choice of fleet.
pub fn main_job<'a>(mesh: &'a mut Command, output: &Path) -> &'a mut Command {
    mesh.args(["program", "run", "kmeans", "--input", DIGITS, "--set", "k=10", "--output"])
        .arg(output)
}

#[track_caller]
pub fn assert_golden(output: &Path) {
    let centroids = fs::read_to_string(output).unwrap();
    assert!(centroids == include_str!("../data/golden/centroids.csv"), "{centroids}");
}

/// As numbers it has 4 MB, far more than sockets and streams hold.
pub fn long_input(dir: &Path) -> String {
    let input = dir.join("long.csv");
    fs::write(&input, "1,2,3,4,5\n".repeat(100_000)).unwrap();
    input.display().to_string()
}

/// Evenly spaced points, with every centroid starting at one end, take thousands of steps. The
/// input is longer than a stream's window.
pub fn slow_kmeans<'a>(mesh: &'a mut Command, dir: &Path) -> &'a mut Command {
    let input = dir.join("line.csv");
    fs::write(&input, (0..140_000).map(|row| format!("{row}.5\n")).collect::<String>()).unwrap();
    mesh.args(["program", "run", "kmeans", "--set=k=40", "--set=iterations=1500", "--input"])
        .arg(input)
}

pub fn undisturbed_output() -> &'static String {
    static OUTPUT: OnceLock<String> = OnceLock::new();
    OUTPUT.get_or_init(|| {
        let dir = tempfile::tempdir().unwrap();
        run(slow_kmeans(mesh().arg("--local=1"), dir.path())).success()
    })
}

#[test]
fn the_readmes_command_finds_scikit_learns_centroids_on_any_number_of_members() {
    let dir = tempfile::tempdir().unwrap();
    let outputs = [3, 1, 2, 5].map(|members| {
        let output = dir.path().join(format!("{members}.csv"));
        let table = run(main_job(mesh().args(["--local", &members.to_string()]), &output));
        assert_eq!(table.success().matches(" up ").count(), members);
        assert_golden(&output);
        fs::read_to_string(output).unwrap()
    });
    let (ours, theirs) =
        (numbers(&outputs[0]), numbers(include_str!("../data/digits-centroids.csv")));
    assert_eq!((ours.len(), theirs.len()), (640, 640));
    assert!(ours.iter().zip(theirs).all(|(ours, theirs)| (ours - theirs).abs() < 1e-9));
}

#[test]
fn a_run_outlives_a_killed_member_and_takes_it_back() {
    let mut fleet = Fleet::up(3, &[]);
    let mut kmeans = Process::start(slow_kmeans(&mut fleet.mesh(1), fleet.root.path()));
    fleet.await_rounds(1, 3);
    let orphans = children(fleet.process(0).pid());
    fleet.signal(0, Signal::KILL);
    fleet.await_rounds(1, 2);
    fleet.start(0, &[]);
    fleet.await_rounds(0, 3);
    assert_eq!(kmeans.wait().success(), *undisturbed_output());
    assert_eq!((orphans.len(), is_running(orphans[0])), (1, false));
}

#[test]
fn a_killed_worker_is_replaced_and_a_hung_one_is_named() {
    let mut fleet = Fleet::up(3, &[]);
    let mut kmeans = Process::start(slow_kmeans(&mut fleet.mesh(0), fleet.root.path()));
    fleet.await_rounds(0, 3);
    let worker = children(fleet.process(2).pid())[0];
    signal(children(worker)[0], Signal::STOP);
    for id in 0..3 {
        fleet.await_status(id, "the blame", |status| {
            status["waiting_for"] == 2 && status["groups"][0]["owing"] == serde_json::json!([2])
        });
    }
    signal(worker, Signal::KILL);
    let daemon = fleet.process(2).pid();
    eventually("another worker", || children(daemon).into_iter().find(|&other| other != worker));
    assert_eq!(kmeans.wait().success(), *undisturbed_output());
}

#[test]
fn a_private_fleet_outlives_its_first_member() {
    let dir = tempfile::tempdir().unwrap();
    let mut kmeans = Process::start(slow_kmeans(mesh().arg("--local=3"), dir.path()));
    eventually("the start", || kmeans.stderr().contains("on members 0,1,2").then_some(()));
    let first = children(kmeans.pid()).into_iter().find(|pid| {
        fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap().contains("--id\u{0}0\0")
    });
    signal(first.unwrap(), Signal::KILL);
    let ended = kmeans.wait();
    assert!(ended.stderr.contains("0   absent"), "{ended:?}");
    assert_eq!(ended.success(), *undisturbed_output());
}

#[test]
fn a_killed_command_leaves_no_daemon_worker_or_file() {
    let dir = tempfile::tempdir().unwrap();
    let kmeans = Process::start(slow_kmeans(mesh().arg("--local=2"), dir.path()));
    eventually("the start", || kmeans.stderr().contains("on members").then_some(()));
    let daemons = children(kmeans.pid());
    let workers: Vec<_> = daemons.iter().flat_map(|&daemon| children(daemon)).collect();
    let runners: Vec<_> = workers.iter().flat_map(|&worker| children(worker)).collect();
    assert_eq!((daemons.len(), workers.len(), runners.len()), (2, 2, 2));
    let arguments = fs::read_to_string(format!("/proc/{}/cmdline", daemons[0])).unwrap();
    let member_dir = arguments.split('\0').skip_while(|&word| word != "--dir").nth(1).unwrap();
    let top = Path::new(member_dir).parent().unwrap();
    assert!(top.exists());

    drop(kmeans);
    let gone = || {
        !top.exists() && !daemons.iter().chain(&workers).chain(&runners).any(|&pid| is_running(pid))
    };
    eventually("all to be gone", || gone().then_some(()));
}

#[test]
fn a_run_holds_its_cores_until_its_command_ends() {
    let fleet = Fleet::up(2, &[]);
    let endless = ["bench", "rounds", "--mode=attached", "--period=10ms", "--rounds=100000"];
    let holder = Process::start(fleet.mesh(1).args(endless));
    fleet.await_rounds(0, 2);
    let kmeans = || run(fleet.mesh(0).args(["program", "run", "kmeans", "--input", DIGITS]));
    let refused = kmeans();
    assert!(
        refused.code == Some(1) && refused.stderr.contains("other programs hold"),
        "{refused:?}"
    );
    drop(holder);
    (0..2).for_each(|id| {
        drop(fleet.await_status(id, "no group", |status| status["groups"][0].is_null()))
    });
    assert_eq!(kmeans().success().lines().count(), 8);
}

#[test]
fn a_latecomer_that_cannot_take_part_is_left_out() {
    let mut fleet = Fleet::new(3);
    (0..2).for_each(|id| fleet.start(id, &[]));
    let mut kmeans = Process::start(slow_kmeans(&mut fleet.mesh(0), fleet.root.path()));
    fleet.await_rounds(0, 2);
    let runner = children(children(fleet.process(1).pid())[0])[0];
    signal(runner, Signal::STOP);
    // Its cores are leased before the run can hear of it.
    signal(kmeans.pid(), Signal::STOP);
    fleet.start(2, &[]);
    fleet.await_states(2, &["up"; 3]);
    let mut lease = UnixStream::connect(fleet.dir(2).join("control")).unwrap();
    lease.write_all(b"\x16\0\0\0{\"Lease\":{\"sms\":null}}").unwrap();
    lease.read_exact(&mut [0; 4]).unwrap();
    signal(kmeans.pid(), Signal::CONT);
    eventually("the news", || kmeans.stderr().contains("going on without member 2").then_some(()));
    signal(runner, Signal::CONT);
    assert_eq!(kmeans.wait().success(), *undisturbed_output());
}

#[test]
fn a_member_that_refuses_a_long_input_half_way_is_heard() {
    let mut fleet = Fleet::new(1);
    fleet.start_as(0, &mut after("ulimit -f 512", &fleet.daemon(0, &[])));
    let input = long_input(fleet.root.path());
    let ended = fleet.program(0, &["run", "kmeans", "--input", &input]);
    ended.late_refusal(1, &["member 0", "cannot hold the input", "ulimit -f"]);
}

#[test]
fn a_private_fleet_that_cannot_regain_its_quorum_gives_up() {
    let dir = tempfile::tempdir().unwrap();
    let mut kmeans = Process::start(slow_kmeans(mesh().arg("--local=3"), dir.path()));
    eventually("the start", || kmeans.stderr().contains("on members 0,1,2").then_some(()));
    children(kmeans.pid())[..2].iter().for_each(|&daemon| signal(daemon, Signal::KILL));
    let ended = kmeans.wait();
    assert!(ended.code == Some(1) && ended.stderr.contains("too many members"), "{ended:?}");
}
