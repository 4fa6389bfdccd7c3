//! Situations from the field, each as a script, on a handful of seeds.

use std::time::Duration;

use mesh_core::status::MemberState;
use mesh_core::{Epoch, MemberSet};
use mesh_sim::{Case, Coverage, Fault, Setup, World, id};

const DEAD_TIME: Duration = Duration::from_millis(300);
const MS: Duration = Duration::from_millis(1);

fn set(members: &[usize]) -> MemberSet {
    members.iter().copied().map(id).collect()
}

/// Fleets whose rounds are under way, each at a different point of one.
fn running(setup: Setup) -> impl Iterator<Item = World> {
    (0..8).map(move |seed| {
        let mut world = World::new(setup, seed);
        let all = world.roster();
        all.iter().for_each(|member| world.inject(Fault::Join(member, 0, all)));
        world.run(2 * DEAD_TIME);
        assert!(world.agree_on(all) && rounds_move(&mut world, all, 20 * MS));
        world
    })
}

/// Whether each of `members` completes a round of just these within `limit`.
fn rounds_move(world: &mut World, members: MemberSet, limit: Duration) -> bool {
    let round = |world: &World, member| world.position(member, 0).map(|position| position.1);
    let start = members.iter().map(|member| round(world, member)).max().flatten();
    world.run_until(limit, |world| {
        let of_these = |member| world.position(member, 0).is_some_and(|at| at.2 == members);
        members.iter().all(|member| of_these(member) && round(world, member) > start)
    })
}

fn epoch(world: &World, member: usize) -> Epoch {
    world.position(id(member), 0).unwrap().0
}

fn state(world: &World, at: usize, of: usize) -> MemberState {
    let (core, now) = world.core(id(at));
    core.member_state(now, id(of))
}

#[test]
fn a_killed_member_costs_one_view_and_far_less_than_the_dead_time() {
    for victim in 0..3 {
        for mut world in running(Setup::new(3)) {
            let (views, survivors) = (world.views(), world.roster().without(id(victim)));
            world.inject(Fault::Kill(id(victim)));
            assert!(rounds_move(&mut world, survivors, 30 * MS));
            assert_eq!((world.views(), world.evictions()), (views + 1, 0));
        }
    }
}

#[test]
fn a_roll_call_for_one_group_stops_no_other_unless_a_member_is_of_the_first_release() {
    for (released, goes_on) in [(set(&[]), true), (set(&[2]), false)] {
        for mut world in running(Setup { released, ..Setup::new(3) }) {
            world.inject(Fault::Leave(id(2), 0));
            assert!(rounds_move(&mut world, set(&[0, 1]), 30 * MS));
            // No roll call can end now.
            world.inject(Fault::Pause(id(2), true));
            for change in [Fault::Join(id(0), 1, set(&[0])), Fault::Leave(id(0), 1)] {
                world.inject(change);
                world.run(10 * MS);
                assert_eq!(rounds_move(&mut world, set(&[0, 1]), 30 * MS), goes_on);
            }
        }
    }
}

#[test]
fn a_silent_member_is_suspect_then_absent_and_up_again_when_it_wakes() {
    for mut world in running(Setup::new(3)) {
        let before = epoch(&world, 1);
        world.inject(Fault::Pause(id(0), true));
        world.run(DEAD_TIME / 5);
        assert_eq!(state(&world, 1, 0), MemberState::Up);
        world.run(DEAD_TIME / 3 - DEAD_TIME / 5 + MS);
        assert_eq!(state(&world, 1, 0), MemberState::Suspect);
        world.run(DEAD_TIME / 2);
        assert_eq!(state(&world, 1, 0), MemberState::Suspect);
        assert!(rounds_move(&mut world, set(&[1, 2]), DEAD_TIME / 6 + 10 * MS));
        assert_eq!(state(&world, 1, 0), MemberState::Absent);

        world.inject(Fault::Pause(id(0), false));
        assert!(rounds_move(&mut world, set(&[0, 1, 2]), DEAD_TIME));
        assert_eq!(state(&world, 1, 0), MemberState::Up);
        assert_eq!((world.evictions(), epoch(&world, 0)), (1, before));
    }
}

#[test]
fn a_member_that_wakes_near_the_dead_time_evicts_nobody() {
    for (turn, mut world) in (0..).zip(running(Setup::new(3))) {
        world.inject(Fault::Pause(id(0), true));
        world.run(DEAD_TIME - 6 * MS + turn * MS);
        world.inject(Fault::Pause(id(0), false));
        let innocent_left =
            |world: &World| [1, 2].iter().any(|&k| world.position(id(k), 0).is_none());
        assert!(!world.run_until(3 * DEAD_TIME, innocent_left));
        assert!(world.agree_on(set(&[0, 1, 2])) && world.evictions() <= 1);
    }
}

#[test]
fn a_pair_survives_the_loss_of_member_1_only() {
    for mut world in running(Setup::new(2)) {
        world.inject(Fault::Kill(id(1)));
        assert!(rounds_move(&mut world, set(&[0]), 30 * MS));
    }
    for mut world in running(Setup::new(2)) {
        world.inject(Fault::Kill(id(0)));
        assert!(!rounds_move(&mut world, set(&[1]), 3 * DEAD_TIME));
        assert!(!world.core(id(1)).0.has_quorum());
    }
}

#[test]
fn a_broken_connection_costs_no_view_and_no_participant() {
    for mut world in running(Setup::new(3)) {
        let (views, all) = (world.views(), world.roster());
        for turn in 0..30 {
            world.inject(Fault::Break(id(turn % 3), id((turn + 1) % 3)));
            assert!(rounds_move(&mut world, all, DEAD_TIME / 2));
        }
        assert_eq!((world.views(), world.evictions()), (views, 0));
    }
}

#[test]
fn one_end_of_a_one_way_failure_leaves_once() {
    for mut world in running(Setup::new(5)) {
        let views = world.views();
        world.inject(Fault::Block(set(&[1]), set(&[3])));
        world.run(10 * DEAD_TIME);
        let (_, members) = world.core(id(0)).0.view().unwrap();
        assert!(members == set(&[0, 1, 2, 4]) || members == set(&[0, 2, 3, 4]));
        assert_eq!((world.views(), world.evictions()), (views + 1, 1));
        assert!(rounds_move(&mut world, members, 20 * MS));
    }
}

#[test]
fn rounds_pause_while_the_switch_reboots_and_go_on_where_they_were() {
    for mut world in running(Setup::new(5)) {
        let (views, all, before) = (world.views(), world.roster(), epoch(&world, 0));
        world.inject(Fault::Block(all, all));
        world.run(10 * DEAD_TIME);
        assert!(all.iter().all(|member| !world.core(member).0.has_quorum()));
        world.inject(Fault::Unblock);
        assert!(rounds_move(&mut world, all, DEAD_TIME));
        assert_eq!((world.views(), world.evictions(), epoch(&world, 4)), (views, 0, before));
    }
}

#[test]
fn a_member_that_restarts_at_once_is_handed_the_state() {
    for mut world in running(Setup::new(3)) {
        let (all, before) = (world.roster(), epoch(&world, 0));
        world.inject(Fault::PowerOff(id(0)));
        world.inject(Fault::Start(id(0)));
        world.inject(Fault::Join(id(0), 0, all));
        assert!(rounds_move(&mut world, all, DEAD_TIME));
        assert_eq!((world.evictions(), epoch(&world, 0)), (0, before));
    }
}

#[test]
fn a_quorum_that_has_forgotten_the_history_begins_a_new_epoch() {
    for mut world in running(Setup::new(3)) {
        let (before, reached, _) = world.position(id(2), 0).unwrap();
        world.inject(Fault::Block(set(&[0, 1]), set(&[2])));
        assert!(rounds_move(&mut world, set(&[0, 1]), 2 * DEAD_TIME));
        for fault in [Fault::Kill(id(0)), Fault::Kill(id(1)), Fault::Unblock, Fault::Start(id(1))] {
            world.inject(fault);
        }
        assert!(rounds_move(&mut world, set(&[2]), 2 * DEAD_TIME));
        let (after, round, _) = world.position(id(2), 0).unwrap();
        assert!(after != before && round > reached);
    }
}

#[test]
fn every_member_names_the_hung_participant_and_the_round_it_owes() {
    for mut world in running(Setup::new(4)) {
        world.inject(Fault::Leave(id(3), 0));
        world.inject(Fault::Hang(id(1), 0, true));
        world.run(3 * DEAD_TIME);
        for member in world.roster().iter() {
            let (core, now) = world.core(member);
            assert_eq!(core.waiting_for(now), Some(id(1)), "at member {member}");
        }
        let (core, now) = world.core(id(0));
        let record = core.group_record(now, core.groups().next().unwrap());
        assert_eq!((record.owing, record.round), (0b10, world.position(id(0), 0).unwrap().1.0));
    }
}

#[test]
fn eight_of_64_dying_together_cost_at_most_three_views() {
    let mut world = World::new(Setup { dead_time: Duration::from_secs(1), ..Setup::new(64) }, 0);
    assert!(world.run_until(Duration::from_secs(2), |world| world.agree_on(world.roster())));
    let (views, victims) = (world.views(), set(&[0, 1, 9, 20, 21, 40, 62, 63]));
    victims.iter().for_each(|member| world.inject(Fault::Kill(member)));
    assert!(world.run_until(200 * MS, |world| world.agree_on(world.roster() - victims)));
    assert!(world.views() <= views + 3);
}

#[test]
fn a_fixed_set_of_storms_meets_every_case_and_breaks_no_contract() {
    let mut coverage = Coverage::default();
    for seed in 0..200 {
        println!("seed {seed}");
        coverage += mesh_sim::storm(seed, false).coverage();
    }
    assert!(Case::ALL.iter().all(|&(case, _)| coverage.of(case) > 0), "{coverage}");
}

#[test]
fn a_seed_replays_exactly() {
    let summary = |world: World| (world.time(), world.frames_sent(), world.position(id(0), 0));
    assert_eq!(summary(mesh_sim::storm(7, false)), summary(mesh_sim::storm(7, false)));
}
