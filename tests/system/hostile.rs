//! Strangers at the port and broken clients at the socket cost no member, no round and no memory.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;

use mesh_core::mailbox::{ENTER, ReplyKind};
use meshd_uring::harness::Mailbox;
use meshd_uring::{GroupSpec, MemberSet, Operation};
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::fleet::Fleet;
use crate::process::{PATIENCE, Process, run};
use crate::programs::DIGITS;

/// Runs `abuse` on member 0 of three while rounds run.
fn withstands(abuse: impl FnOnce(&mut Fleet)) {
    let mut fleet = Fleet::up(3, &[]);
    let endless = ["bench", "rounds", "--mode=attached", "--period=2ms", "--rounds=1000000"];
    let _rounds = Process::start(fleet.mesh(1).args(endless));
    fleet.await_rounds(0, 3);
    let pid = fleet.process(0).pid();
    let peak_kib = || {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap()
    };
    let (view, memory) = (fleet.await_states(0, &["up"; 3])["view"].clone(), peak_kib());

    abuse(&mut fleet);
    fleet.await_rounds(0, 3);
    assert_eq!(fleet.await_states(0, &["up"; 3])["view"], view);
    // The kernel's count is loose, so even the peak can fall.
    assert!(peak_kib() < memory + (16 << 10), "it grew from {memory} to {} KiB", peak_kib());
}

fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Sends `bytes`, and returns all that comes back before the other end hangs up.
fn exchange(mut socket: impl Read + Write, bytes: &[u8]) -> Vec<u8> {
    let (_, mut answer) = (socket.write_all(bytes), Vec::new());
    let ended = socket.read_to_end(&mut answer);
    assert!(!ended.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock));
    answer
}

fn call(fleet: &Fleet) -> TcpStream {
    let socket = TcpStream::connect(fleet.ports[0].address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

#[test]
fn garbage_and_wrong_keys() {
    withstands(|fleet| {
        for seed in 0..100 {
            assert_eq!(exchange(call(fleet), &noise(seed, 1 << 20)), b"");
            let hello = [b"mesh\x32\0", &noise(seed, 50)[..]].concat();
            assert_eq!(exchange(call(fleet), &hello), b"mesh\0\0");
        }
        assert_eq!(fleet.process(0).stderr().matches("the keys differ").count(), 1);
    });
}

#[test]
fn a_replayed_hello() {
    withstands(|fleet| {
        // A member with the fleet's key dials us, which gives us a true hello.
        let (mut victim, tap) = (Fleet::new(1), TcpListener::bind("127.0.0.1:0").unwrap());
        let members =
            format!("--members={},{}", victim.ports[0].address, tap.local_addr().unwrap());
        victim.start(0, &[&members, &format!("--key={}", fleet.root.path().join("key").display())]);
        let mut hello = [0; 56];
        tap.accept().unwrap().0.read_exact(&mut hello).unwrap();

        for seed in 0..50 {
            let (mut socket, mut answer) = (call(fleet), [0; 56]);
            socket.write_all(&hello).and_then(|()| socket.read_exact(&mut answer)).unwrap();
            let record = [&100u32.to_le_bytes(), &noise(seed, 116)[..]].concat();
            assert_eq!(exchange(socket, &record), b"");
        }
    });
}

#[test]
fn a_thousand_idle_connections_keep_no_member_out() {
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files).unwrap();
    withstands(|fleet| {
        let mut idlers: Vec<_> = (0..1000).map(|_| call(fleet)).collect();
        assert_eq!(exchange(idlers.remove(0), b""), b"");
        let open = fs::read_dir(format!("/proc/{}/fd", fleet.process(0).pid())).unwrap().count();
        assert!(open < 200, "{open} descriptors");
    });

    let mut fleet = Fleet::new(2);
    fleet.start(0, &[]);
    fleet.await_states(0, &["up", "absent"]);
    let _idlers: Vec<_> = (0..1000).map(|_| call(&fleet)).collect();
    fleet.start(1, &[]);
    fleet.await_states(0, &["up"; 2]);
}

fn client(fleet: &Fleet) -> UnixStream {
    let socket = UnixStream::connect(fleet.dir(0).join("control")).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn message(json: &str) -> Vec<u8> {
    [&json.len().to_le_bytes()[..4], json.as_bytes()].concat()
}

#[test]
fn clients_that_talk_nonsense_or_never_read() {
    let mut deaf = Vec::new();
    withstands(|fleet| {
        for seed in 0..50 {
            exchange(client(fleet), &noise(seed, 1 << 20));
        }
        let answer = exchange(client(fleet), &message(r#"{"Open":{"member":99}}"#));
        assert!(String::from_utf8_lossy(&answer).contains("member 99 is absent"));
        for request in [r#""Status""#, r#""Events""#, r#"{"Open":{"member":2}}"#].repeat(10) {
            let mut socket = client(fleet);
            socket.write_all(&message(request)).unwrap();
            deaf.push(socket);
        }
    });
}

#[test]
fn a_client_that_scribbles_over_its_mailbox() {
    withstands(|fleet| {
        let spec = GroupSpec::new("scribbled", MemberSet::first(1), 4096).with_state(64);
        let mailbox = Mailbox::attach(&fleet.dir(0), &spec).unwrap();
        let kind = |operation, part: &[u8]| mailbox.call(operation, part).unwrap().kind;
        assert_eq!(kind(Operation::Barrier.code(), &[]), ReplyKind::Invalid as u32);
        assert_eq!(kind(ENTER, &[]), ReplyKind::Entered as u32);
        assert_eq!(kind(0xdead, &[]), ReplyKind::Invalid as u32);

        let size = usize::try_from(mailbox.header().state_offset + 64).unwrap();
        for seed in 0..3000 {
            let mut bytes = noise(seed, size);
            // Now and then the request is a sound all-gather but for its length.
            if seed % 2 == 0 {
                bytes[0x44..0x4c].copy_from_slice(&(2 | (seed * 3) << 32).to_le_bytes());
            }
            mailbox.write(0, &bytes);
        }
    });
}

#[test]
fn files_that_are_not_ours_are_left_alone() {
    let fleet = Fleet::new(1);
    fs::create_dir(fleet.dir(0)).unwrap();
    for name in ["status", "control", "local.key"] {
        fs::write(fleet.dir(0).join(name), "mine").unwrap();
    }
    run(&mut fleet.daemon(0, &[])).refusal(1, &["is not mesh's"]);
    assert_eq!(run(fleet.mesh(0).arg("down")).code, Some(1));
    assert_eq!(
        run(fleet.mesh(0).args(["program", "run", "kmeans", "--input", DIGITS])).code,
        Some(1)
    );
    let kept =
        fs::read_dir(fleet.dir(0)).unwrap().map(|entry| fs::read(entry.unwrap().path()).unwrap());
    assert_eq!(kept.collect::<Vec<_>>(), [b"mine"; 3]);
}
