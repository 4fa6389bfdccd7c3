use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use super::*;

/// Each test runs on io_uring, where this machine allows it, and on epoll.
macro_rules! on_both {
    ($($test:ident),* $(,)?) => {
        mod auto { $(#[test] fn $test() { super::$test(super::Io::Auto) })* }
        mod epoll { $(#[test] fn $test() { super::$test(super::Io::Epoll) })* }
    };
}

on_both![
    short_sends_are_continued_in_order,
    what_is_written_through_arrives_in_order_whatever_its_cut,
    a_failed_send_loses_nothing_that_the_peer_sent,
    a_slot_is_not_reused_while_the_kernel_has_it,
    a_connect_says_how_it_ended,
    input_that_nobody_asks_for_lets_the_ring_sleep,
    a_closed_socket_is_silent_while_a_copy_lives_on,
    a_receive_that_was_held_back_goes_with_the_next_send,
    a_registered_socket_closes_while_another_waits_and_leaves_its_slot_clean,
    a_loosened_socket_takes_what_is_there_and_waits_for_the_rest_without_a_receive,
];

fn ring_with_a_peer(io: Io) -> (Ring<()>, Socket, UnixStream) {
    let mut ring = Ring::new(io).unwrap();
    let (ours, theirs) = UnixStream::pair().unwrap();
    theirs.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    let socket = ring.add(ours.into(), ()).unwrap();
    (ring, socket, theirs)
}

fn await_done(ring: &mut Ring<()>) -> Done {
    let deadline = std::time::Instant::now() + Duration::from_secs(30);
    loop {
        ring.enter(Duration::from_millis(100));
        if let Some(((), done)) = ring.next() {
            return done;
        }
        assert!(std::time::Instant::now() < deadline, "no completion");
    }
}

fn what_is_written_through_arrives_in_order_whatever_its_cut(io: Io) {
    let (mut ring, socket, mut peer) = ring_with_a_peer(io);
    let bytes: Vec<u8> = (0..2_000_000u32).flat_map(u32::to_le_bytes).collect();
    let reader = std::thread::spawn(move || {
        let mut got = Vec::new();
        peer.read_to_end(&mut got).unwrap();
        got
    });
    let (mut rest, mut rng) = (&bytes[..], fastrand::Rng::with_seed(1));
    while !rest.is_empty() || !ring.is_flushed(&socket) {
        let offered = rest.len().min(1 << rng.u32(8..21));
        match ring.write_through(&socket, &rest[..offered]) {
            0 => assert_eq!(await_done(&mut ring), Done::Sent),
            taken => rest = &rest[taken..],
        }
    }
    ring.close(socket);
    assert!(reader.join().unwrap() == bytes);
}

fn short_sends_are_continued_in_order(io: Io) {
    let (mut ring, socket, mut peer) = ring_with_a_peer(io);
    rustix::net::sockopt::set_socket_send_buffer_size(ring.fd(&socket), 4096).unwrap();
    let bytes: Vec<u8> = (0..300_000u32).flat_map(u32::to_le_bytes).collect();
    let reader = std::thread::spawn(move || {
        let mut got = Vec::new();
        peer.read_to_end(&mut got).unwrap();
        got
    });
    let mut rest = &bytes[..];
    while !rest.is_empty() {
        rest = &rest[ring.write(&socket, &rest[..rest.len().min(1000)])..];
        ring.enter(Duration::ZERO);
        rest = &rest[ring.write(&socket, rest)..];
        while !ring.is_flushed(&socket) {
            assert!(ring.is_sending());
            assert_eq!(await_done(&mut ring), Done::Sent);
        }
        assert!(!ring.is_sending());
    }
    ring.close(socket);
    assert!(reader.join().unwrap() == bytes);
}

fn a_failed_send_loses_nothing_that_the_peer_sent(io: Io) {
    let (mut ring, socket, mut peer) = ring_with_a_peer(io);
    peer.write_all(b"goodbye").unwrap();
    drop(peer);
    ring.write(&socket, b"beat");
    assert_eq!(await_done(&mut ring), Done::Sent);
    ring.receive(&socket);
    assert_eq!(await_done(&mut ring), Done::Received);
    assert_eq!(ring.inbox(&socket), b"goodbye");
    ring.receive(&socket);
    assert_eq!(await_done(&mut ring), Done::Ended(None));
}

fn a_slot_is_not_reused_while_the_kernel_has_it(io: Io) {
    let (mut ring, socket, mut peer) = ring_with_a_peer(io);
    ring.receive(&socket);
    ring.write(&socket, b"last words");
    ring.close(socket);
    assert_eq!(ring.add(UnixStream::pair().unwrap().0.into(), ()).unwrap().0, 1);
    drop(ring);
    let mut got = String::new();
    peer.read_to_string(&mut got).unwrap();
    assert_eq!(got, "last words");
}

fn a_connect_says_how_it_ended(io: Io) {
    use rustix::net::{AddressFamily, SocketType, bind, getsockname, listen, socket};
    let tcp = || socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    let (mut ring, listener) = (Ring::new(io).unwrap(), tcp());
    bind(&listener, &SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
    let mut connect = || {
        let socket = ring.add(tcp(), ()).unwrap();
        ring.connect(&socket, getsockname(&listener).unwrap().try_into().unwrap());
        await_done(&mut ring)
    };
    assert_eq!(connect(), Done::Ended(Some(Errno::CONNREFUSED)));
    listen(&listener, 1).unwrap();
    assert_eq!(connect(), Done::Connected);
}

/// A wait may end early once or twice, but not every time.
fn assert_sleeps(ring: &mut Ring<()>) {
    let patience = Duration::from_micros(1500);
    let mut lasts = || {
        let start = std::time::Instant::now();
        ring.enter(patience);
        assert_eq!(ring.next(), None);
        start.elapsed() >= patience
    };
    assert!((0..10).filter(|_| lasts()).count() >= 7);
}

fn input_that_nobody_asks_for_lets_the_ring_sleep(io: Io) {
    let (mut ring, socket, mut peer) = ring_with_a_peer(io);
    peer.write_all(b"ab").unwrap();
    ring.receive_up_to(&socket, 1);
    assert_eq!(await_done(&mut ring), Done::Received);
    assert_sleeps(&mut ring);
    drop(peer);
    assert_sleeps(&mut ring);
    ring.watch(&socket);
    assert_eq!(await_done(&mut ring), Done::Readable);
    ring.receive(&socket);
    assert_eq!(await_done(&mut ring), Done::Received);
    assert_eq!(ring.inbox(&socket), b"ab");
    assert_sleeps(&mut ring);
}

fn a_closed_socket_is_silent_while_a_copy_lives_on(io: Io) {
    let (mut ring, socket, mut peer) = ring_with_a_peer(io);
    let mut copy = UnixStream::from(ring.fd(&socket).try_clone_to_owned().unwrap());
    ring.watch(&socket);
    ring.enter(Duration::ZERO);
    ring.close(socket);
    peer.write_all(b"x").unwrap();
    assert_sleeps(&mut ring);
    copy.read_exact(&mut [0]).unwrap();
}

#[test]
fn without_the_flag_against_iowait_it_sleeps_and_wakes_for_input() {
    let (mut ring, socket, mut peer) = ring_with_a_peer(Io::Auto);
    if let Backend::Uring(uring) = &mut ring.backend {
        uring.has_no_iowait = false;
    }
    ring.receive(&socket);
    let (start, mut waits) = (std::time::Instant::now(), 0);
    while let Some(left) = Duration::from_millis(20).checked_sub(start.elapsed()) {
        ring.enter(left);
        waits += 1;
    }
    assert!(waits < 10);
    peer.write_all(b"x").unwrap();
    ring.enter(Duration::from_secs(3600));
    assert_eq!(ring.next(), Some(((), Done::Received)));
}

fn a_receive_that_was_held_back_goes_with_the_next_send(io: Io) {
    let (mut ring, socket, mut peer) = ring_with_a_peer(io);
    peer.write_all(b"early").unwrap();
    ring.receive(&socket);
    assert_eq!(ring.enter_lazily(), ring.is_epoll());
    assert!(ring.is_epoll() || ring.completed() == 0);
    ring.write(&socket, b"ours");
    assert!(ring.enter_lazily());
    while ring.next().is_some() {}
    assert_eq!(ring.inbox(&socket), b"early");
}

fn a_registered_socket_closes_while_another_waits_and_leaves_its_slot_clean(io: Io) {
    let (mut ring, waiting, _its_peer) = ring_with_a_peer(io);
    ring.register(&waiting);
    ring.receive(&waiting);
    for is_registered in [true, false, true] {
        let (ours, mut peer) = UnixStream::pair().unwrap();
        peer.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        let socket = ring.add(ours.into(), ()).unwrap();
        assert_eq!(socket.0, 1);
        if is_registered {
            ring.register(&socket);
        }
        ring.write(&socket, b"all");
        assert_eq!(await_done(&mut ring), Done::Sent);
        ring.close(socket);
        assert_eq!(std::io::read_to_string(&mut peer).unwrap(), "all");
    }
}

fn a_loosened_socket_takes_what_is_there_and_waits_for_the_rest_without_a_receive(io: Io) {
    let (mut ring, socket, mut peer) = ring_with_a_peer(io);
    ring.loosen(&socket).unwrap();
    peer.write_all(b"early").unwrap();
    ring.receive(&socket);
    assert_eq!(await_done(&mut ring), Done::Received);

    ring.receive(&socket);
    ring.enter(Duration::ZERO);
    assert_eq!(ring.next(), None);
    assert_sleeps(&mut ring);
    assert!(ring.is_epoll() || ring.slot(&socket).in_flight == Operation::Watch.bit());
    peer.write_all(b", late").unwrap();
    while await_done(&mut ring) == Done::Readable {
        ring.receive(&socket);
    }
    assert_eq!(ring.inbox(&socket), b"early, late");
}
