//! A node's links with a peer that the test plays.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use mesh_core::connect::{ConnectionId, Stage};
use mesh_core::{Config, GroupSpec, MemberId, MemberSet, Notice, Operation};
use mesh_endpoint::{Connection, Endpoint, MIN_ROOM, Output};
use meshd_base::clock;

use super::sockets;
use crate::Key;
use crate::node::Engine;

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

fn node_and_its_peers_port(key: &Key) -> (Engine, TcpListener) {
    let loopback = SocketAddr::from(([127, 0, 0, 1], 0));
    let reserved = sockets::tcp(loopback, rustix::net::SocketFlags::empty()).unwrap();
    rustix::net::bind(&reserved, &loopback).unwrap();
    let ours = SocketAddr::try_from(rustix::net::getsockname(&reserved).unwrap()).unwrap();
    let listener = TcpListener::bind(loopback).unwrap();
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

/// Unoptimised, `Node::start` has three of them on its stack, and a thread has 2 MiB.
#[test]
fn a_core_is_no_larger_than_a_threads_stack_allows() {
    assert!(size_of::<super::Core>() < 640_000, "it has {} bytes", size_of::<super::Core>());
}
