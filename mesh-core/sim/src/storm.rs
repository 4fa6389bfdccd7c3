//! One seeded run: a random fleet, a storm of faults, and then a calm in which all must recover.

use std::time::Duration;

use fastrand::Rng;
use mesh_core::{MemberSet, OnLate, Quorum};

use crate::{Fault, GROUPS, Setup, World, id, skewed};

/// Runs the storm that `seed` stands for, and panics if a contract is broken.
pub fn storm(seed: u64, trace: bool) -> World {
    let mut rng = Rng::with_seed(seed);
    let setup = Setup { trace, ..random_setup(&mut rng) };
    if trace {
        println!("{setup:?}");
    }
    let mut world = World::new(setup, rng.u64(..));
    let groups = if setup.members > 16 { 1 } else { rng.usize(1..=GROUPS) };
    join_all(&mut world, groups);

    // Leaving out kinds of fault lets the others reach states that a full mix would cut short.
    let kinds: Vec<_> = (0..KINDS).filter(|_| rng.u8(..3) != 0).chain([0]).collect();
    for _ in 0..rng.usize(1..=if setup.members > 16 { 12 } else { 80 }) {
        // Faults come in bursts, so that they strike while the last is still being repaired.
        let calm = if rng.bool() { 8 * setup.delay } else { 3 * setup.dead_time };
        world.run(skewed(&mut rng, calm));
        let kind = kinds[rng.usize(..kinds.len())];
        world.inject(random_fault(&mut rng, kind, &setup, groups));
    }
    if rng.u8(..4) == 0 {
        endure(&mut world, &setup);
    }
    heal(&mut world, &setup, groups);
    redial(&mut world, &setup, &mut rng);
    world
}

fn random_setup(rng: &mut Rng) -> Setup {
    let members = match rng.u32(..1000) {
        0 => rng.usize(17..=64),
        1..20 => rng.usize(8..=16),
        20..200 => rng.usize(1..=7),
        _ => rng.usize(3..=5),
    };
    let roster = MemberSet::first(members);
    let nonvoters = roster.filter(|_| rng.u8(..10) == 0).without(id(rng.usize(..members)));
    let [has_small, has_released] = [(); 2].map(|()| rng.u8(..4) == 0);
    Setup {
        nonvoters,
        small: roster.filter(|_| has_small && rng.bool()),
        released: roster.filter(|_| has_released && rng.bool()),
        quorum: if rng.u8(..20) == 0 { Quorum::Any } else { Quorum::Majority },
        dead_time: Duration::from_millis(100),
        delay: Duration::from_micros(rng.u64(20..4000)),
        window: rng.usize(2..12),
        think: Duration::from_millis(rng.u64(8..40)),
        drift: if rng.bool() { 0.2 } else { 0.0 },
        plain: rng.bool(),
        ..Setup::new(members)
    }
}

const KINDS: u8 = 25;

fn random_fault(rng: &mut Rng, kind: u8, setup: &Setup, groups: usize) -> Fault {
    let roster = MemberSet::first(setup.members);
    let (a, b) = (id(rng.usize(..setup.members)), id(rng.usize(..setup.members)));
    let (some, group) = (roster.filter(|_| rng.bool()), rng.usize(..groups));
    let only = |member| MemberSet::EMPTY.with(member);
    match kind {
        0..3 => Fault::Start(a),
        3 => Fault::Kill(a),
        4 => Fault::PowerOff(a),
        5 => Fault::Quit(a),
        6 | 7 => Fault::Pause(a, rng.u8(..3) == 0),
        8 => Fault::Break(a, b),
        9 => Fault::FalseRefusal(a, b),
        10 => Fault::Block(only(a), only(b)),
        11 => Fault::Block(some, if rng.bool() { roster - some } else { roster }),
        12 | 13 => Fault::Unblock,
        14 => Fault::Delay(skewed(rng, setup.dead_time)),
        15 | 16 => Fault::Join(a, group, some),
        17 => Fault::Leave(a, group),
        18 => Fault::Close(a, group),
        19 => Fault::Hang(a, group, rng.u8(..3) == 0),
        20 => Fault::Reset(a),
        21 => Fault::Strict(a, group, Some(OnLate::Drop)),
        _ => Fault::Strict(a, group, Some(OnLate::Skip)),
    }
}

fn join_all(world: &mut World, groups: usize) {
    for member in world.roster().iter() {
        for group in 0..groups {
            world.inject(Fault::Join(member, group, world.roster()));
            world.inject(Fault::Hang(member, group, false));
            world.inject(Fault::Strict(member, group, None));
        }
    }
}

/// Leaves the partitions and pauses as they are, and demands that links and views come to rest.
fn endure(world: &mut World, setup: &Setup) {
    world.inject(Fault::Delay(setup.delay));
    // A dead caller may hold a small member's one place for a second, and a link that comes after
    // that lets a round complete whose parts were all published before the partition.
    let linked = (0..50).any(|_| {
        world.run(setup.dead_time);
        let is_linked = |a, b| !world.can_talk(a, b) || world.are_linked(a, b);
        let roster = world.roster();
        roster.iter().all(|a| roster.without(a).iter().all(|b| is_linked(a, b)))
    });
    assert!(linked, "members that can talk do not link");
    let at_rest = (0..10).any(|_| {
        let views = world.views();
        world.run(4 * setup.dead_time);
        world.views() == views
    });
    assert!(at_rest, "views flap under a partition that does not change");
    for member in world.roster().filter(|member| world.is_running(member)).iter() {
        // Where a view is in full use, every pair in it can talk.
        let Some((_, members)) = world.core(member).0.view() else { continue };
        let rounds = |world: &World| world.position(member, 0).filter(|at| at.2 == members);
        let before = rounds(world);
        world.run(setup.think * 2);
        let in_use = before.is_some() && rounds(world).is_some_and(|after| Some(after) != before);
        let talk = members.iter().all(|a| members.iter().all(|b| world.can_talk(a, b)));
        assert!(talk || !in_use, "rounds go on in {members:?}, where some cannot talk");
    }
}

/// Ends every fault, then demands one view, all links, and moving rounds with everyone in them.
fn heal(world: &mut World, setup: &Setup, groups: usize) {
    let roster = world.roster();
    world.inject(Fault::Unblock);
    world.inject(Fault::Delay(setup.delay));
    for member in roster.iter() {
        world.inject(Fault::Start(member));
        world.inject(Fault::Pause(member, false));
    }
    let recovered = (0..20).any(|_| {
        // A participant that was closing may leave after this, so it is asked again.
        join_all(world, groups);
        let positions = |world: &World| -> Vec<_> {
            let of = |group| roster.iter().map(move |member| (member, group));
            (0..groups).flat_map(of).map(|(member, group)| world.position(member, group)).collect()
        };
        let (views, before) = (world.views(), positions(world));
        world.run(2 * setup.dead_time);
        let moved = before.into_iter().zip(positions(world)).all(|pair| match pair {
            (Some(was), Some(is)) => was.0 == is.0 && was.1 < is.1 && is.2 == roster,
            _ => false,
        });
        let linked = |a| roster.without(a).iter().all(|b| world.are_linked(a, b));
        moved && world.views() == views && world.agree_on(roster) && roster.iter().all(linked)
    });
    assert!(recovered, "the healed fleet did not come to one view, all links and moving rounds");
}

/// Breaks links of the healed fleet. The dials then cross, which must cost no second dial and no view.
fn redial(world: &mut World, setup: &Setup, rng: &mut Rng) {
    // A small member's one place for a caller may still be taken by a caller that has died.
    let members = Vec::from_iter((world.roster() - setup.small).iter());
    for _ in 0..3 {
        let [a, b] = rng.choose_multiple(members.iter().copied(), 2)[..] else { return };
        let (views, dials) = (world.views(), [world.dials(a, b), world.dials(b, a)]);
        let [first, second] = if rng.bool() { [a, b] } else { [b, a] };
        world.inject(Fault::Break(first, second));
        if rng.bool() {
            world.inject(Fault::Break(second, first));
        }
        // The news of the break and two connections are 13 trips, and a member may lag after each.
        world.run(20 * (setup.delay + Duration::from_micros(5)));
        assert!(world.are_linked(a, b) && world.views() == views, "a broken link did not heal");
        let dialled = [world.dials(a, b) - dials[0], world.dials(b, a) - dials[1]];
        assert!(dialled[0] <= 1 && dialled[1] <= 1, "crossed dials undid each other");
    }
}
