//! A daemon in a thread, where an allocator can count for it.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;

use mesh_core::mailbox::{ENTER, ReplyKind};
use mesh_core::{ElementType, GroupSpec, Operation, Reduction};
use meshd_base::hosts::Host;
use meshd_client::control::{self, Backend};
use meshd_node::{Key, Node, links};

use super::*;

struct Counting;

thread_local! {
    static COUNTED: Cell<bool> = const { Cell::new(false) };
}
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

// SAFETY: it only counts, and leaves the rest to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(COUNTED.get().into(), Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// One member is a daemon with a mailbox, and the other an embedded node.
#[test]
fn steady_rounds_allocate_nothing() {
    const PART: usize = 100_000;
    const SUM: Operation = Operation::AllReduce(Reduction::Sum, ElementType::I32);
    let loopback = Host { name: "127.0.0.1".into(), ..Host::default() };
    let ports = [(); 2].map(|()| links::bind(&loopback, 0).unwrap());
    let address = |port| SocketAddr::try_from(rustix::net::getsockname(port).unwrap()).unwrap();
    let roster: Roster = format!("{},{}", address(&ports[0]), address(&ports[1])).parse().unwrap();
    let (key, dirs) = (Key::generate(), [(); 2].map(|()| tempfile::tempdir().unwrap()));
    let [served, embedded] = [0, 1].map(|id| {
        let mut config = Config::new(roster.clone(), id, key.clone());
        config.dir = Some(dirs[id].path().into());
        // A suspect is dialled anew, which allocates, and a busy machine must not make one.
        config.dead_time = Duration::from_secs(600);
        config
    });

    let (started, has_started) = mpsc::channel();
    let daemon = std::thread::spawn(move || {
        COUNTED.set(true);
        let placement = Placement {
            backend: Backend::Cpu,
            device: 0,
            sms: vec![],
            blocks_per_sm: 1,
            tuning: Default::default(),
        };
        let (slots, gpus, state_dir, has_queue, cores, metrics) = Default::default();
        let resources = Resources { placement, slots, gpus, state_dir, has_queue, cores, metrics };
        let dir = served.dir.as_ref().unwrap();
        let daemon = Daemon::start(&served, served.for_core().unwrap(), dir, resources).unwrap();
        started.send(()).unwrap();
        daemon.run();
    });
    has_started.recv().unwrap();
    let control = control::Daemon { dir: dirs[0].path().into() };
    let spec = GroupSpec::new("steady", roster.members(), PART);
    let mailbox = control.attach((&spec).into()).unwrap();
    let attached = std::thread::spawn(move || {
        let (part, mut reply) = (vec![1; PART], mailbox.call(ENTER, &[]));
        while reply.is_ok_and(|reply| reply.kind <= ReplyKind::Entered as u32) {
            reply = mailbox.call(SUM.code(), &part);
        }
    });

    let (mut node, part) = (Node::start(&embedded).unwrap(), vec![2; PART]);
    node.set_timeout(Some(Duration::from_secs(60)));
    let mut group = node.join(&spec).unwrap();
    node.enter(&mut group).unwrap();
    COUNTED.set(true);
    // Long enough to take in heartbeats, status updates and the upkeep.
    let mut allocations_in_rounds = || {
        let (before, start) = (ALLOCATIONS.load(Ordering::Relaxed), std::time::Instant::now());
        let mut rounds = 0;
        while rounds < 100 || start.elapsed() <= UPKEEP_PERIOD * 5 / 4 {
            assert_eq!(node.round(&mut group, SUM, &part).unwrap().bytes[PART - 1], 3);
            rounds += 1;
        }
        ALLOCATIONS.load(Ordering::Relaxed) - before
    };
    allocations_in_rounds();
    assert_eq!(allocations_in_rounds(), 0);
    assert_ne!(ALLOCATIONS.load(Ordering::Relaxed), 0, "starting a daemon allocates");

    control.down().unwrap();
    daemon.join().unwrap();
    attached.join().unwrap();
}
