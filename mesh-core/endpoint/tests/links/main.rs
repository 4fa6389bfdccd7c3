//! How endpoints come to be linked, and stay so.

mod fleet;

use std::time::Duration;

use mesh_core::{Config, MemberSet, Refusal};
use mesh_endpoint::{MIN_ROOM, Output, Problem};

use fleet::{Fleet, KEY, id};

const DEAD_TIME: Duration = Duration::from_secs(1);

fn up(size: usize, seed: u64) -> Fleet {
    let mut fleet = Fleet::new(size, seed);
    fleet.await_rounds(MemberSet::first(size));
    fleet
}

fn run_for(fleet: &mut Fleet, span: Duration) {
    let until = fleet.now + span;
    fleet.run_until(|fleet| fleet.now >= until);
}

#[test]
fn members_that_all_dial_at_once_keep_one_connection_a_pair() {
    for (seed, size) in (0..).zip([2, 3, 8].repeat(5)) {
        let mut fleet = up(size, seed);
        fleet.run_until(|fleet| fleet.wires.len() == size * (size - 1) / 2);
        assert!(fleet.hosts.iter().all(|host| host.problems.is_empty()), "seed {seed}");
    }
}

#[test]
fn broken_connections_cost_no_view_and_no_round() {
    for seed in 0..10 {
        let mut fleet = up(4, seed);
        let record =
            |fleet: &Fleet| Vec::from_iter(fleet.hosts.iter().map(|it| (it.views, it.evictions)));
        let before = record(&fleet);
        for _ in 0..8 {
            fleet.wires.iter_mut().for_each(|wire| wire.is_cut |= fleet.random.bool());
            fleet.await_rounds(MemberSet::first(4));
        }
        assert_eq!(record(&fleet), before, "seed {seed}");
    }
}

#[test]
fn a_host_need_only_listen_or_dial() {
    for (listens, dials) in [(true, false), (false, true)] {
        for index in 0..4 {
            let mut fleet = Fleet::new(4, 1);
            (fleet.hosts[index].listens, fleet.hosts[index].dials) = (listens, dials);
            fleet.await_rounds(MemberSet::first(4));
        }
    }
}

#[test]
fn a_closed_port_or_a_goodbye_is_a_loss_at_once_and_silence_at_the_dead_time() {
    let survivors = MemberSet::first(2);
    let mut fleet = up(3, 2);
    fleet.unplug(2);
    (fleet.hosts[2].is_on, fleet.hosts[2].listens) = (false, false);
    assert!(fleet.await_rounds(survivors) < DEAD_TIME / 4);

    let mut fleet = up(3, 2);
    fleet.hosts[2].endpoint.say_goodbye();
    assert!(fleet.await_rounds(survivors) < DEAD_TIME / 4);

    let mut fleet = up(3, 2);
    fleet.hosts[2].is_on = false;
    assert!(fleet.await_rounds(survivors) > DEAD_TIME * 3 / 4);
    fleet.hosts[2].is_on = true;
    fleet.await_rounds(MemberSet::first(3));
    assert_eq!(fleet.hosts[2].evictions, 1);
}

#[test]
fn a_restarted_member_is_handed_the_state() {
    let mut fleet = up(3, 3);
    fleet.unplug(0);
    fleet.hosts[0] = fleet.host(Config::new(id(0), 3), &KEY);
    fleet.await_rounds(MemberSet::first(3));
    assert!(fleet.hosts[0].rounds[0].0 > 1);
}

#[test]
fn a_lasting_problem_is_told_once_at_both_ends() {
    let mut other_voters = Config::new(id(1), 2);
    other_voters.nonvoters.insert(id(1));
    for (config, key, problem) in [
        (Config::new(id(1), 2), [1; 32], Problem::KeysDiffer),
        (Config::new(id(1), 3), KEY, Refusal::RosterSize.into()),
        (other_voters, KEY, Refusal::Rules.into()),
    ] {
        let mut fleet = Fleet::new(2, 4);
        fleet.hosts[1] = fleet.host(config, &key);
        run_for(&mut fleet, 5 * DEAD_TIME);
        assert_eq!(fleet.hosts[0].problems, [(id(1), problem)]);
        assert_eq!(fleet.hosts[1].problems, [(id(0), problem)]);
    }
}

#[test]
fn a_changed_or_overlong_record_ends_its_link_and_another_forms() {
    let record = |len: u32| [&len.to_le_bytes()[..], &[0; MIN_ROOM]].concat();
    for (bytes, problem) in [(record(40), Problem::Forged), (record(1025), Problem::Malformed)] {
        let mut fleet = up(2, 5);
        fleet.run_until(|fleet| fleet.wires.len() == 1 && fleet.wires[0].bytes[0].is_empty());
        let [near, far] = fleet.wires[0].hosts;
        fleet.wires[0].bytes[0].extend(bytes);
        fleet.run_until(|fleet| !fleet.hosts[near].problems.is_empty());
        fleet.await_rounds(MemberSet::first(2));
        assert_eq!(fleet.hosts[near].problems, [(id(far), problem)]);
    }
}

#[test]
fn a_caller_without_the_key_gets_one_slot_for_a_short_time_and_keeps_nobody_out() {
    let mut fleet = Fleet::new(3, 6);
    let (now, endpoint) = (fleet.now, &mut fleet.hosts[0].endpoint);
    let stranger = endpoint.accept(now).unwrap();
    endpoint.receive(now, stranger, b"GET / HTTP/1.1\r\n");
    assert_eq!(endpoint.transmit(now, stranger, &mut [0; MIN_ROOM]), 0);
    assert_eq!(endpoint.poll(now), Some(Output::Close(stranger)));

    assert!(endpoint.accept(now).is_some() && endpoint.accept(now).is_none());
    assert!(fleet.await_rounds(MemberSet::first(3)) < DEAD_TIME);
    assert_eq!(fleet.hosts[0].endpoint.accept(fleet.now), None);
    run_for(&mut fleet, DEAD_TIME);
    assert!(fleet.hosts[0].endpoint.accept(fleet.now).is_some());
}

#[test]
fn a_group_of_one_leaves_its_host_time_for_other_things() {
    let mut fleet = up(1, 7);
    let before = fleet.hosts[0].rounds.len();
    (0..10).for_each(|_| fleet.step());
    assert_eq!(fleet.hosts[0].rounds.len(), before + 10);
}
