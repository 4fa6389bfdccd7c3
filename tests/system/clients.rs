//! What one client of a daemon costs the others.

use std::fs;
use std::net::TcpStream;
use std::process::Command;

use meshd_uring::port::{End, Port, Shape};
use meshd_uring::{GroupSpec, MemberSet, Operation};

use crate::attached::join;
use crate::fleet::Fleet;
use crate::process::{PATIENCE, Process, after, eventually, mesh, run};

#[test]
fn rounds_go_on_while_a_helper_is_slow_to_start() {
    let mut fleet = Fleet::new(1);
    let [library, hold] = ["held_spawn.so", "hold"].map(|name| fleet.root.path().join(name));
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/system/held_spawn.c");
    run(Command::new("cc").args(["-shared", "-fPIC", source, "-o"]).arg(&library)).success();
    fleet.start_as(0, fleet.daemon(0, &[]).env("LD_PRELOAD", library).env("HOLD", &hold));
    fleet.await_states(0, &["up"]);
    let mut participant = join(&fleet, 0, &GroupSpec::new("steady", MemberSet::first(1), 8));
    participant.set_timeout(Some(PATIENCE));
    participant.enter().unwrap();

    fs::write(&hold, "").unwrap();
    let _command = Process::start(&mut fleet.call("jobs"));
    eventually("a held start", || hold.with_extension("reached").exists().then_some(()));
    for _ in 0..100 {
        assert_eq!(participant.round(Operation::AllGather, b"part").unwrap().bytes, b"part");
    }
    fs::remove_file(hold).unwrap();
    run(&mut fleet.call("run true")).success();
}

#[test]
fn a_daemon_that_is_full_of_clients_can_be_seen_and_stopped() {
    let mut fleet = Fleet::up(1, &[]);
    let create = |index| {
        Port::create(fleet.dir(0), &format!("p{index}"), End::Writer, Shape::new(1).with_slots(2))
    };
    let _port = create(0).unwrap();
    let _idle: Vec<_> = (1..512).map(|_| connect(&fleet)).collect();
    assert!(create(1).err().unwrap().to_string().contains("MAX_CLIENTS"));
    assert!(run(&mut fleet.call("status")).success().contains("MAX_CLIENTS"));
    run(&mut fleet.call("down")).success();
    fleet.process(0).wait().success();
}

#[test]
fn a_daemon_with_no_memory_left_says_so_of_clients_and_of_peers() {
    let mut fleet = Fleet::up(2, &[]);
    let pid = fleet.process(0).pid();
    let pages = fs::read_to_string(format!("/proc/{pid}/statm")).unwrap();
    let pages: usize = pages.split(' ').next().unwrap().parse().unwrap();
    // Its heap can still grow, but a socket's buffers do not fit.
    let limit = pages * rustix::param::page_size() + (1 << 20);
    run(Command::new("prlimit").args([format!("--pid={pid}"), format!("--as={limit}")])).success();

    let mut idle = Vec::new();
    let refused = eventually("the end of its spare buffers", || {
        idle.push(connect(&fleet));
        Some(run(&mut fleet.call("status"))).filter(|ended| ended.code != Some(0))
    });
    refused.refusal(1, &["cannot take a client", "ulimit -v"]);
    let _caller = TcpStream::connect(fleet.ports[0].address).unwrap();
    let is_logged = |line: &str| line.contains("a connection") && line.contains("ulimit -v");
    eventually("its log", || fleet.process(0).stderr().lines().any(is_logged).then_some(()));

    drop(idle);
    fleet.await_states(0, &["up"; 2]);
}

/// A group's flight recorder is a file in memory, so the limit on files' sizes holds for it.
#[test]
fn a_member_that_gets_no_memory_for_a_group_names_the_limits() {
    for mode in ["embedded", "attached", "resident"] {
        let mut bench = mesh();
        bench.args(["--local=1", "bench", "rounds", "--bytes=4", "--mode", mode]);
        let refused = run(&mut after("ulimit -f 63", &bench));
        assert!(refused.stderr.contains("File too large") || mode == "embedded", "{refused:?}");
        refused.late_refusal(1, &["member 0", "cannot get memory for the group", "ulimit -f"]);
    }
}

fn connect(fleet: &Fleet) -> std::os::unix::net::UnixStream {
    std::os::unix::net::UnixStream::connect(fleet.dir(0).join("control")).unwrap()
}
