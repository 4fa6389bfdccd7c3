//! Periods and deadlines, in virtual time.

use std::time::Duration;

use mesh_core::{MemberSet, OnLate};
use mesh_sim::{Fault, PACED, PERIOD, Setup, World, id};

const SECOND: Duration = Duration::from_secs(1);

/// Three members whose rounds take a small part of the period.
fn paced(drift: f64, on_late: Option<OnLate>) -> impl Iterator<Item = World> {
    (0..4).map(move |seed| {
        let (delay, think) = (Duration::from_micros(20), Duration::from_micros(50));
        let mut world = World::new(Setup { drift, delay, think, ..Setup::new(3) }, seed);
        for member in world.roster().iter() {
            world.inject(Fault::Join(member, PACED, world.roster()));
            world.inject(Fault::Strict(member, PACED, on_late));
        }
        world.run(SECOND);
        world
    })
}

fn round(world: &World, member: usize) -> u32 {
    world.position(id(member), PACED).unwrap().1.0.try_into().unwrap()
}

fn in_result(world: &World, member: usize) -> MemberSet {
    world.position(id(member), PACED).unwrap().2
}

/// When the next round starts at `member`, less its number of periods, in the world's microseconds.
fn origin(world: &World, member: usize) -> f64 {
    let (core, now) = world.core(id(member));
    let start = core.round_start(core.groups().next().unwrap());
    let ahead = start.0.wrapping_sub(now.0).cast_signed() as f64 / 1e3;
    let micros = |span: Duration| span.as_secs_f64() * 1e6;
    micros(world.time()) + ahead - micros(PERIOD * round(world, member))
}

#[test]
fn members_whose_clocks_drift_apart_start_their_rounds_together() {
    for mut world in paced(1e-4, None) {
        // Left to their own clocks, they would be milliseconds apart by now.
        world.run(30 * SECOND);
        for follower in [1, 2] {
            let apart = origin(&world, follower) - origin(&world, 0);
            assert!(apart.abs() < 100.0, "{apart} µs");
        }
    }
}

#[test]
fn the_schedule_outlasts_a_stall_and_the_timekeepers_restart() {
    for mut world in paced(0.0, None) {
        let first = origin(&world, 1);
        let (hang, join) =
            (|hung| Fault::Hang(id(2), PACED, hung), Fault::Join(id(0), PACED, world.roster()));
        for fault in [hang(true), hang(false), Fault::Kill(id(0)), Fault::Start(id(0)), join] {
            world.inject(fault);
            world.run(SECOND / 4);
        }
        for member in 0..3 {
            let moved = origin(&world, member) - first;
            assert!(moved.abs() < 50.0, "{moved} µs");
        }
    }
}

#[test]
fn the_others_keep_their_pace_while_one_is_late_and_it_returns() {
    for on_late in [OnLate::Skip, OnLate::Drop] {
        for mut world in paced(0.0, Some(on_late)) {
            let before = round(&world, 1);
            world.inject(Fault::Hang(id(0), PACED, true));
            world.run(25 * PERIOD);
            assert!((24..=25).contains(&(round(&world, 1) - before)));
            assert_eq!(in_result(&world, 1), world.roster().without(id(0)));
            world.inject(Fault::Hang(id(0), PACED, false));
            world.run(5 * PERIOD);
            assert!((0..3).all(|member| in_result(&world, member) == world.roster()));
        }
    }
}

#[test]
fn nobody_is_late_when_all_are() {
    for mut world in paced(0.0, Some(OnLate::Drop)) {
        let (epoch, ..) = world.position(id(0), PACED).unwrap();
        world.run_until(SECOND, |world| {
            let (core, now) = world.core(id(0));
            let ahead = core.round_start(core.groups().next().unwrap()) - now;
            ahead > PERIOD / 2 && (1..3).all(|member| round(world, member) == round(world, 0))
        });
        for hung in [true, false] {
            (0..3).for_each(|member| world.inject(Fault::Hang(id(member), PACED, hung)));
            world.run(SECOND / 10);
        }
        assert_eq!(
            world.position(id(0), PACED).map(|at| (at.0, at.2)),
            Some((epoch, world.roster()))
        );
    }
}

/// A skipped part outlasts a roll call, so the others may send their reduced shards before the late
/// member has the verdict.
#[test]
fn a_roll_call_stalls_no_scattered_round_in_which_one_is_skipped() {
    const SCATTERED: usize = 1;
    for seed in 0..4 {
        let (delay, think) = (Duration::from_millis(2), Duration::from_millis(20));
        let mut world = World::new(Setup { delay, think, ..Setup::new(3) }, seed);
        for member in world.roster().iter() {
            world.inject(Fault::Join(member, SCATTERED, world.roster()));
        }
        world.inject(Fault::Strict(id(2), SCATTERED, Some(OnLate::Skip)));
        let reached = |world: &World| world.position(id(0), SCATTERED).map_or(0, |at| at.1.0);
        for turn in 0..2000 {
            // A join or a leave in any group opens a roll call.
            let (join, leave) = (Fault::Join(id(1), 0, MemberSet::EMPTY), Fault::Leave(id(1), 0));
            world.inject(if turn % 2 == 0 { join } else { leave });
            let goal = reached(&world) + 3;
            let moved = world.run_until(SECOND, |world| reached(world) >= goal);
            assert!(moved, "seed {seed}, turn {turn}");
            world.run(turn % 8 * delay / 2);
        }
    }
}
