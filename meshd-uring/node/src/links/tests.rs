//! A node's links with peers that the test plays.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::time::Duration;

use mesh_core::connect::{ConnectionId, End, Stage};
use mesh_core::{Capabilities, Config, GroupId, GroupSpec, MemberId, MemberSet, Notice, Operation};
use mesh_endpoint::{Connection, Endpoint, MIN_ROOM, Output};
use meshd_base::clock;
use meshd_base::memory::Shared;

use super::sockets;
use crate::Key;
use crate::memory::BorrowedPart;
use crate::node::Engine;
use crate::ring::Io;
use crate::secure::Lane;

const PART_LEN: usize = 100_000;
const DEAD_TIME: Duration = Duration::from_secs(60);

/// The small member's host. It only listens, so the node dials, and would dial a bulk link too.
struct Host {
    endpoint: Endpoint<Vec<u8>, 2, 1>,
    listener: TcpListener,
    streams: [Option<TcpStream>; 2],
    calls: usize,
    results: Vec<Vec<u8>>,
}

impl Host {
    fn turn(&mut self) {
        let (now, endpoint) = (clock::now(), &mut self.endpoint);
        while let Some(output) = endpoint.poll(now) {
            match output {
                Output::Dial(connection, _) => endpoint.ended(now, connection),
                Output::Close(connection) => self.streams[connection.0] = None,
                Output::Notice(group, notice) => {
                    if let Notice::Completed(_) = notice {
                        self.results.push(endpoint.core().result(group).into());
                    }
                    endpoint.publish(now, group, Operation::AllGather, &[1; 100]).unwrap();
                }
                Output::Problem(_, problem) => panic!("{problem}"),
                _ => {}
            }
        }
        if let Ok((stream, _)) = self.listener.accept() {
            stream.set_nonblocking(true).unwrap();
            self.streams[endpoint.accept(now).unwrap().0] = Some(stream);
            self.calls += 1;
        }
        let mut bytes = [0; 4 * MIN_ROOM];
        for (index, stream) in self.streams.iter_mut().enumerate() {
            let (Some(stream), connection) = (stream, Connection(index)) else { continue };
            match stream.read(&mut bytes) {
                Ok(len @ 1..) => endpoint.receive(now, connection, &bytes[..len]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                _ => endpoint.ended(now, connection),
            }
            let len = endpoint.transmit(now, connection, &mut bytes);
            stream.write_all(&bytes[..len]).unwrap();
        }
    }
}

fn reserve_port() -> (OwnedFd, SocketAddr) {
    let loopback = SocketAddr::from(([127, 0, 0, 1], 0));
    let reserved = sockets::tcp(loopback, rustix::net::SocketFlags::empty()).unwrap();
    rustix::net::bind(&reserved, &loopback).unwrap();
    let address = rustix::net::getsockname(&reserved).unwrap().try_into().unwrap();
    (reserved, address)
}

fn node_and_its_peers_port(key: &Key) -> (Engine, TcpListener) {
    let (_reserved, ours) = reserve_port();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();

    let roster = format!("{ours},{}", listener.local_addr().unwrap()).parse().unwrap();
    let mut config = crate::Config::new(roster, 0, key.clone());
    (config.dead_time, config.plain_rounds) = (DEAD_TIME, true);
    (Engine::start(&config, config.for_core().unwrap()).unwrap(), listener)
}

#[test]
fn a_handshake_runs_out_of_time_only_while_the_node_listens() {
    for (was_held_up, survives) in [(true, true), (false, false)] {
        let (mut engine, _mute) = node_and_its_peers_port(&Key::generate());
        let (links, began) = (&mut engine.links, engine.now - DEAD_TIME);
        links.maintain(began);
        assert_eq!(links.connector.stage(ConnectionId(0)), Stage::Connecting);

        links.listened_at = if was_held_up { began } else { clock::now() };
        engine.turn(engine.now, |_, _| ());
        assert_eq!(engine.links.connector.stage(ConnectionId(0)) != Stage::Closed, survives);
    }
}

#[test]
fn a_small_member_gets_one_connection_with_frames_that_it_can_take() {
    let key = Key::generate();
    let (mut engine, listener) = node_and_its_peers_port(&key);
    let spec = GroupSpec::new("g", MemberSet::first(2), PART_LEN);
    let group = engine.join(&spec).unwrap();

    let small = MemberId::new(1).unwrap();
    let mut config = Config::new(small, 2);
    config.dead_time = DEAD_TIME;
    let mut endpoint = Endpoint::new(config, &key.0, &meshd_base::random::bytes(), clock::now());
    endpoint.join(clock::now(), &spec, vec![0; spec.memory_len(2).unwrap()], vec![]).unwrap();
    let mut host = Host { endpoint, listener, streams: [None, None], calls: 0, results: vec![] };

    let (part, give_up) = (vec![2; PART_LEN], clock::now() + DEAD_TIME);
    while host.results.len() < 3 {
        assert!(engine.now < give_up, "{} rounds completed", host.results.len());
        engine.turn(engine.now, |_, _| ());
        if engine.links.core.poll_notice(group).is_some() {
            engine.links.core.publish(engine.now, group, Operation::AllGather, &part).unwrap();
        }
        host.turn();
    }
    assert!(host.results.iter().all(|result| *result == [&part[..], &[1; 100]].concat()));
    assert_eq!((host.calls, engine.links.problems.current(engine.now).count()), (1, 0));
    let stream = engine.links.streams.open(small, false).unwrap();
    assert!(engine.links.streams.with(stream, |_| ()).is_none());
}

/// One of three members on this host, whose parts are all-gathered. Each is its round's number, repeated.
struct Neighbour {
    engine: Engine,
    group: GroupId,
    /// Once it is in.
    completed: Option<u8>,
    published: u8,
}

impl Neighbour {
    fn turn(&mut self, last_round: u8) {
        let (engine, group) = (&mut self.engine, self.group);
        engine.turn(engine.now, |_, _| ());
        match engine.take_notice(group) {
            Some(Notice::Entered(_)) => self.completed = Some(0),
            Some(Notice::Completed(_)) => {
                let result = engine.links.core.result(group);
                assert!(result.iter().all(|&byte| byte == self.published), "a wrong result");
                self.completed = Some(self.published);
            }
            Some(_) => self.completed = None,
            None => {}
        }
        if self.completed == Some(self.published) && self.published < last_round {
            self.published += 1;
            let part = vec![self.published; PART_LEN];
            assert!(engine.publish_step(group, Operation::AllGather, PART_LEN, &part).unwrap());
            engine.links.transmit(engine.now);
        }
    }
}

fn turn_until(all: &mut [Neighbour], last_round: u8, is_done: impl Fn(&Neighbour) -> bool) {
    let give_up = clock::now() + DEAD_TIME;
    while !all.iter().all(&is_done) {
        assert!(clock::now() < give_up, "no progress");
        all.iter_mut().for_each(|it| it.turn(last_round));
    }
}

#[test]
fn a_member_that_was_left_out_takes_no_part_that_has_been_written_over() {
    leave_out_the_last(false);
    leave_out_the_last(true);
}

/// Members on this host, in one group. `adjust` gets each one's configuration.
fn start_group<const SIZE: usize>(
    io: Io,
    part_capacity: usize,
    adjust: impl Fn(&mut Config),
) -> [(Engine, GroupId); SIZE] {
    let (key, ports) = (Key::generate(), [(); SIZE].map(|()| reserve_port()));
    let roster = ports.each_ref().map(|(_, address)| address.to_string()).join(",");
    std::array::from_fn(|id| {
        let mut config = crate::Config::new(roster.parse().unwrap(), id, key.clone());
        (config.dead_time, config.io) = (Duration::from_secs(2), io);
        let mut member = config.for_core().unwrap();
        adjust(&mut member);
        let mut engine = Engine::start(&config, member).unwrap();
        let spec = GroupSpec::new("g", MemberSet::first(SIZE), part_capacity);
        let group = engine.join(&spec).unwrap();
        (engine, group)
    })
}

fn neighbours(io: Io, adjust: impl Fn(&mut Config)) -> Vec<Neighbour> {
    let all = start_group::<3>(io, PART_LEN, adjust);
    all.map(|(engine, group)| Neighbour { engine, group, completed: None, published: 0 }).into()
}

#[test]
fn members_exchange_long_parts_under_the_widest_cipher_that_both_have() {
    use crate::secure::aegis::Version::{L, X2, X4};
    let wide = Capabilities::AEGIS | Capabilities::WIDE_AEGIS;
    for (first, agreed) in [(Capabilities::AEGIS, L), (wide, X2)] {
        let mut all = neighbours(Io::Auto, |member| {
            let is_first = member.id == MemberId::FIRST;
            member.capabilities = if is_first { first } else { wide | Capabilities::WIDEST_AEGIS };
        });
        turn_until(&mut all, 3, |it| it.completed == Some(3));
        let link = |peer: usize| all[2].engine.links.peers[peer].link(Lane::Round).unwrap();
        assert_eq!([0, 1].map(|peer| link(peer).aegis.as_ref().unwrap().widest()), [agreed, X4]);
    }
}

#[test]
#[expect(unsafe_code)]
fn all_get_the_same_bytes_of_a_borrowed_part_that_changes_before_it_is_sent_again() {
    let mut all = neighbours(Io::Auto, |member| member.capabilities = Capabilities::AEGIS);
    turn_until(&mut all, 1, |it| it.completed == Some(1));

    let (part, _file) = Shared::create("test", PART_LEN).unwrap();
    part.write(0, &[2; PART_LEN]);
    let Neighbour { engine, group, published, .. } = &mut all[0];
    assert!(engine.should_borrow(*group, Operation::AllGather, PART_LEN));
    // SAFETY: it is mapped until the round is complete.
    let borrowed = unsafe { BorrowedPart::new(part.region(0, PART_LEN)) };
    assert!(engine.publish_borrowed(*group, Operation::AllGather, borrowed).unwrap());
    *published = 2;

    // Only the second member is sent the part before it changes. Each result is checked.
    let id = engine.links.peers[2].link(Lane::Round).unwrap().id;
    engine.links.end(engine.now, id, End::Broken);
    engine.links.transmit(engine.now);
    part.write(0, &[9; PART_LEN]);
    turn_until(&mut all, 2, |it| it.completed == Some(2));
}

#[test]
#[expect(unsafe_code)]
fn a_pair_agrees_on_long_parts_while_its_cores_come_near_and_go_far() {
    const CAPACITY: usize = 3 << 20;
    let mut pair = start_group::<2>(Io::Auto, CAPACITY, |member| member.dead_time = 2 * DEAD_TIME)
        .map(|(engine, group)| (engine, group, Shared::create("test", CAPACITY).unwrap().0));
    let (mut rng, mut borrowed_steps) = (fastrand::Rng::with_seed(1), 0);
    let pattern: Vec<u8> = (1..=251).cycle().take(CAPACITY + 251).collect();
    let give_up = clock::now() + DEAD_TIME;

    // The first notice is of the entry, which needs no part.
    for round in 0..60 {
        let len = [40_001, 600_000, 1 << 20, CAPACITY][round % 4];
        let parts = [(); 2].map(|()| &pattern[rng.usize(..251)..][..len]);
        pair.iter().zip(parts).for_each(|((.., mailbox), part)| mailbox.write(0, part));
        let (mut published, mut done) = ([round == 0; 2], [false; 2]);
        let scribbles = round % 3 == 0;
        while done != [true; 2] {
            assert!(clock::now() < give_up, "no progress in round {round}");
            let id = rng.usize(..2);
            let (engine, group, mailbox) = &mut pair[id];
            engine.links.vote(rng.bool());
            if !published[id] {
                // SAFETY: the mailbox outlasts the round, and nothing writes to it during a call.
                let (part, bytes) = unsafe {
                    (BorrowedPart::new(mailbox.region(0, len)), &*mailbox.region(0, len))
                };
                let operation = Operation::AllGather;
                let step = if engine.should_borrow(*group, operation, len) {
                    borrowed_steps += 1;
                    engine.publish_borrowed(*group, operation, part)
                } else {
                    engine.publish_step(*group, operation, len, bytes)
                };
                published[id] = step.unwrap();
            }
            engine.turn(engine.now, |_, _| ());
            if scribbles {
                mailbox.write(0, &pattern[rng.usize(..251)..][..len]);
            }
            done[id] = done[id] || engine.take_notice(*group).is_some();
        }
        let [first, second] =
            pair.each_ref().map(|(engine, group, _)| engine.links.core.result(*group));
        assert!(first == second && (scribbles || first == parts.concat()), "round {round}");
    }
    assert!(borrowed_steps > 10 && pair.iter().all(|(it, ..)| it.links.sharing().len() == 1));
}

/// They have both links to each other, and have completed a round.
fn linked_over_tcp(io: Io) -> Vec<Neighbour> {
    // The dead time outlasts every wait, so that silence ends no link.
    let mut all = neighbours(io, |member| {
        (member.capabilities, member.dead_time) = (Capabilities::NONE, 2 * DEAD_TIME);
    });
    turn_until(&mut all, 1, |it| it.completed == Some(1) && bulk_links(it) == 2);
    all
}

fn bulk_links(member: &Neighbour) -> usize {
    member.engine.links.peers.iter().filter(|peer| peer.bulk.is_some()).count()
}

#[test]
fn the_end_of_a_bulk_link_alone_has_both_links_made_anew() {
    for io in [Io::Epoll, Io::Auto] {
        let mut all = linked_over_tcp(io);
        let links = &mut all[0].engine.links;
        links.ring.shut_down(&links.peers[1].bulk.as_ref().unwrap().socket);
        turn_until(&mut all[..1], 1, |it| it.engine.links.peers[1].round.is_none());
        turn_until(&mut all, 2, |it| it.completed == Some(2) && bulk_links(it) == 2);
    }
}

#[test]
fn members_that_were_held_up_hear_a_goodbye_although_the_bulk_link_has_ended() {
    for io in [Io::Epoll, Io::Auto] {
        let mut all = linked_over_tcp(io);
        all[0].engine.halt_fleet = true;
        drop(all.remove(0));
        turn_until(&mut all, 1, |it| it.engine.links.peers[0].round.is_none());
        assert!(all.iter().all(|it| it.engine.halted), "on {io:?}");
    }
}

#[test]
fn a_member_that_stops_the_fleet_waits_until_its_peers_have_read_that_behind_a_part() {
    let mut all = linked_over_tcp(Io::Auto);
    turn_until(&mut all[..1], 2, |it| it.published == 2);
    let (stopper, peers) = all.split_first_mut().unwrap();
    let links = &mut stopper.engine.links;
    let (began, patience) = (clock::now(), Duration::from_millis(10));
    assert_eq!(links.say_goodbye(true, patience), MemberSet::first(3).without(MemberId::FIRST));
    assert!(clock::now() - began >= patience);

    while !peers.iter().all(|it| it.engine.halted) {
        assert!(clock::now() - began < DEAD_TIME, "the goodbye does not arrive");
        links.say_goodbye(true, Duration::from_micros(100));
        peers.iter_mut().for_each(|it| it.turn(1));
    }
    // Their closed links end the wait.
    peers.iter_mut().for_each(|it| it.turn(1));
    assert_eq!(links.say_goodbye(true, DEAD_TIME), MemberSet::EMPTY);
    assert!(clock::now() - began < DEAD_TIME);
}

fn leave_out_the_last(closes_its_links: bool) {
    let mut all = neighbours(Io::Auto, |_| ());
    let borrowed = || {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        maps.lines().filter(|line| line.contains(" r--s ") && line.contains("mesh-group")).count()
    };
    turn_until(&mut all, 4, |it| it.completed == Some(4));
    assert_eq!(borrowed(), 6);

    // The last has references to round 5 in its rings when round 7 takes that place.
    turn_until(&mut all[2..], 5, |it| it.published == 5);
    turn_until(&mut all[..2], 5, |it| it.completed == Some(5));
    for Neighbour { engine, .. } in all[..2].iter_mut().filter(|_| closes_its_links) {
        let id = engine.links.peers[2].link(Lane::Round).unwrap().id;
        engine.links.end(engine.now, id, End::Broken);
    }
    turn_until(&mut all[..2], 7, |it| it.completed == Some(7));
    for peer in MemberSet::first(2).iter() {
        let engine = &mut all[2].engine;
        engine.links.poll_peer(engine.now, peer);
    }
    all[2].turn(5);
    assert_ne!(all[2].completed, Some(5));

    for Neighbour { engine, group, .. } in &mut all {
        engine.leave(*group);
    }
    let give_up = clock::now() + DEAD_TIME;
    while borrowed() > 0 {
        assert!(clock::now() < give_up, "a group that was left is still mapped");
        all.iter_mut().for_each(|it| it.engine.turn(it.engine.now, |_, _| ()));
    }
}

/// Unoptimised, `Node::start` has three of them on its stack, and a thread has 2 MiB.
#[test]
fn a_core_is_no_larger_than_a_threads_stack_allows() {
    assert!(size_of::<super::Core>() < 640_000, "it has {} bytes", size_of::<super::Core>());
}
