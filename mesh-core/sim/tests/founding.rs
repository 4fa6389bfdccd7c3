//! Entries into a group, with each frame carried by hand.

use std::time::Duration;

use mesh_core::limits::MAX_FRAME;
use mesh_core::{Capabilities, Config, GroupId, GroupSpec, Incarnation, Instant, MemberSet};
use mesh_core::{ElementType, Event, Notice, Operation, Reduction, Round};
use mesh_sim::id;

type Core = mesh_core::Core<Vec<u8>, 3, 2>;

const NOW: Instant = Instant(1);

/// All that one member has for the others.
fn carry(fleet: &mut [Core], from: usize, now: Instant) {
    fleet[from].poll(now);
    for to in (0..fleet.len()).filter(|&to| to != from) {
        let [near, far] = fleet.get_disjoint_mut([from, to]).unwrap();
        while let Some(frame) = near.poll_transmit(now, id(to), MAX_FRAME) {
            far.handle_frame(now, id(from), &[frame.head(), frame.payload()].concat()).unwrap();
        }
    }
}

fn settle(fleet: &mut [Core], now: Instant) {
    while fleet.iter().any(|core| !core.due().is_empty() || core.poll_at() <= now) {
        (0..fleet.len()).for_each(|from| carry(fleet, from, now));
    }
}

fn linked<const SIZE: usize>(capabilities: Capabilities) -> [Core; SIZE] {
    let mut fleet = std::array::from_fn(|member| {
        let mut config = Config::new(id(member), SIZE);
        config.capabilities = capabilities;
        Core::new(config, Incarnation(1 + member as u64), NOW)
    });
    for near in 0..SIZE {
        for far in (0..SIZE).filter(|&far| far != near) {
            let greeting = fleet[far].greeting(id(near));
            fleet[near].link_up(NOW, &greeting).unwrap();
        }
    }
    settle(&mut fleet, NOW);
    fleet
}

fn join(core: &mut Core, name: &str) -> GroupId {
    let spec = GroupSpec::new(name, MemberSet::first(2), 8);
    core.join(NOW, &spec, vec![0; spec.memory_len(2).unwrap()]).unwrap()
}

#[test]
fn with_no_state_a_founder_that_missed_it_enters_before_any_part_is_published() {
    for capabilities in [Capabilities::NONE, Capabilities::STEADY_GROUPS] {
        let mut pair = linked::<2>(capabilities);
        let groups = pair.each_mut().map(|core| join(core, "first"));
        carry(&mut pair, 1, NOW);
        let Some(Notice::Entered(entry)) = pair[0].poll_notice(groups[0]) else { panic!() };
        // The next roll call opens before its answer to that one has left.
        join(&mut pair[0], "second");
        settle(&mut pair, NOW);

        let Some(Notice::Entered(late)) = pair[1].poll_notice(groups[1]) else {
            panic!("it waits")
        };
        assert_eq!((late.epoch, late.round), (entry.epoch, Round(1)));
        for (core, group) in pair.iter_mut().zip(groups) {
            core.publish(NOW, group, Operation::AllGather, b"part").unwrap();
        }
        settle(&mut pair, NOW);
        for (core, group) in pair.iter_mut().zip(groups) {
            assert!(matches!(core.poll_notice(group), Some(Notice::Completed(_))));
            assert_eq!(core.result(group), b"partpart");
        }
    }
}

/// The first of three is dropped and asks to enter again. The second is its donor, and has yet to publish.
fn awaiting_a_donor() -> ([Core; 3], GroupId) {
    let mut fleet = linked::<3>(Capabilities::STEADY_GROUPS);
    let mut spec = GroupSpec::new("g", MemberSet::first(3), 8).with_state(8192);
    spec.step_len = 4096;
    let memory = || vec![0; spec.memory_len(3).unwrap()];
    let [group, ..] = fleet.each_mut().map(|core| core.join(NOW, &spec, memory()).unwrap());
    settle(&mut fleet, NOW);
    for core in &mut fleet {
        assert!(matches!(core.poll_notice(group), Some(Notice::Entered(_))));
    }
    for core in &mut fleet[1..] {
        core.publish(NOW, group, Operation::AllGather, b"part").unwrap();
    }
    fleet[0].withdraw(group);
    // Those parts arrive for the round at which it was dropped.
    settle(&mut fleet, NOW);
    let notices = fleet.each_mut().map(|core| core.poll_notice(group).unwrap());
    assert!(matches!(notices, [Notice::Evicted, Notice::Completed(_), Notice::Completed(_)]));
    fleet[0].readmit(group);
    settle(&mut fleet, NOW);
    assert!(fleet[1].has_entrant(group));
    (fleet, group)
}

/// Lets half a second pass, with heartbeats.
fn wait(fleet: &mut [Core]) -> Instant {
    let times = (1..=50).map(|step| NOW + step * Duration::from_millis(10));
    times.inspect(|&now| settle(fleet, now)).last().unwrap()
}

#[test]
fn all_name_the_donor_that_an_entrant_waits_for() {
    for has_third_published in [false, true] {
        let (mut fleet, group) = awaiting_a_donor();
        if has_third_published {
            fleet[2].publish(NOW, group, Operation::AllGather, b"part").unwrap();
        }
        let record = fleet[0].group_record(NOW, group);
        assert_eq!((record.participants, record.round, record.owing), (0b111, 1, 0b010));
        let now = wait(&mut fleet);
        assert_eq!(fleet.each_ref().map(|core| core.waiting_for(now)), [Some(id(1)); 3]);
        if has_third_published {
            let owing = fleet.each_ref().map(|core| core.group_record(now, group).owing);
            assert_eq!(owing, [0b010; 3]);
        }

        // Once the hand-over has begun, the entrant blames nobody.
        fleet[1].publish(now, group, Operation::AllGather, b"part").unwrap();
        fleet[1].state_step_wanted(group).unwrap();
        settle(&mut fleet, now);
        assert_eq!(fleet[0].peek_notice(group), None);
        assert_eq!(fleet[0].group_record(now, group).owing, 0);
    }
}

#[test]
fn all_name_a_donor_that_has_published_and_does_not_give_the_state() {
    let (mut fleet, group) = awaiting_a_donor();
    for core in &mut fleet[1..] {
        core.publish(NOW, group, Operation::AllGather, b"part").unwrap();
    }
    let now = wait(&mut fleet);
    assert_eq!(fleet[1].group_record(now, group).owing, 0b010);
    assert_eq!(fleet.each_ref().map(|core| core.waiting_for(now)), [Some(id(1)); 3]);
}

#[test]
fn a_founder_that_needs_no_state_is_late_beside_its_donor() {
    let mut fleet = linked::<3>(Capabilities::STEADY_GROUPS);
    let spec = GroupSpec::new("first", MemberSet::first(3), 8);
    let memory = || vec![0; spec.memory_len(3).unwrap()];
    let [group, ..] = fleet.each_mut().map(|core| core.join(NOW, &spec, memory()).unwrap());
    [1, 2].into_iter().for_each(|from| carry(&mut fleet, from, NOW));
    // As above, the others miss the first verdict.
    join(&mut fleet[0], "second");
    settle(&mut fleet, NOW);
    assert_eq!(fleet[2].new_in(group, Round(1)).bits(), 0b110);
    assert!(matches!(fleet[2].poll_notice(group), Some(Notice::Entered(_))));
    fleet[2].publish(NOW, group, Operation::AllGather, b"part").unwrap();
    assert_eq!(fleet[2].group_record(NOW, group).owing, 0b011);
}

#[test]
fn the_host_learns_at_once_that_a_stall_is_owed_by_others() {
    let (mut fleet, group) = awaiting_a_donor();
    fleet[2].publish(NOW, group, Operation::AllGather, b"part").unwrap();
    let now = wait(&mut fleet);
    assert!(!fleet[2].poll(now));
    fleet[1].publish(now, group, Operation::AllGather, b"part").unwrap();
    carry(&mut fleet, 1, now);
    assert!(fleet[2].poll(now));
    assert!(!fleet[2].poll(now));
}

#[test]
fn a_host_may_not_sleep_once_its_own_part_has_changed_a_stall() {
    let (mut fleet, group) = awaiting_a_donor();
    fleet[1].publish(NOW, group, Operation::AllGather, b"part").unwrap();
    let now = wait(&mut fleet);
    assert!(fleet[2].poll_at() > now);
    fleet[2].publish(now, group, Operation::AllGather, b"part").unwrap();
    assert!(fleet[2].poll_at() <= now);
    assert!(fleet[2].poll(now));
    assert!(fleet[2].poll_at() > now);
}

/// A part that an all-reduce scatters.
const SCATTERED: usize = 1 << 20;

/// Three members in a group, with an all-reduce and a part that is as long as it allows.
fn summing(capabilities: Capabilities, len: usize) -> ([Core; 3], GroupId, Operation, Vec<u8>) {
    let (mut fleet, part) = (linked::<3>(capabilities), vec![0; len]);
    let spec = GroupSpec::new("g", MemberSet::first(3), part.len());
    let memory = || vec![0; spec.memory_len(3).unwrap()];
    let [group, ..] = fleet.each_mut().map(|core| core.join(NOW, &spec, memory()).unwrap());
    settle(&mut fleet, NOW);
    for core in &mut fleet {
        assert!(matches!(core.poll_notice(group), Some(Notice::Entered(_))));
    }
    (fleet, group, Operation::AllReduce(Reduction::Sum, ElementType::F32), part)
}

#[test]
fn a_roll_call_blames_no_member_for_a_scattered_part_that_it_holds_back() {
    for published_before in 0..=2 {
        let (mut fleet, group, sum, part) = summing(Capabilities::NONE, SCATTERED);
        // The third publishes and stops, so that it keeps both roll calls open.
        fleet[2].publish(NOW, group, sum, &part).unwrap();
        carry(&mut fleet, 2, NOW);
        let running = &mut fleet[..2];
        for core in &mut running[..published_before] {
            core.publish(NOW, group, sum, &part).unwrap();
        }
        for joiner in 0..2 {
            join(&mut running[joiner], "second");
            [0, 1, 0].into_iter().for_each(|from| carry(running, from, NOW));
        }
        for core in &mut running[published_before..] {
            core.publish(NOW, group, sum, &part).unwrap();
        }
        assert_eq!([0, 1].map(|member| running[member].group_record(NOW, group).owing), [0b100; 2]);

        // After the verdict, the second may be blamed again.
        settle(&mut fleet, NOW);
        assert!(matches!(fleet[0].poll_notice(group), Some(Notice::Completed(_))));
        fleet[0].publish(NOW, group, sum, &part).unwrap();
        assert_eq!(fleet[0].group_record(NOW, group).owing, 0b110);
    }
}

#[test]
fn a_roll_call_does_not_blame_a_member_that_has_left() {
    // A group that was steady takes a second roll call, which the leaver must answer too.
    for (capabilities, turns) in
        [(Capabilities::NONE, &[1][..]), (Capabilities::STEADY_GROUPS, &[1, 0, 1])]
    {
        let (mut fleet, group, sum, part) = summing(capabilities, SCATTERED);
        // The third has stopped.
        let running = &mut fleet[..2];
        for member in 0..2 {
            running[member].publish(NOW, group, sum, &part).unwrap();
            carry(running, member, NOW);
        }
        running[1].leave(group);
        turns.iter().for_each(|&from| carry(running, from, NOW));
        assert_eq!(running[0].group_record(NOW, group).owing, 0b100);
    }
}

#[test]
fn a_member_that_skips_a_scattered_round_blames_no_punctual_peer_during_a_roll_call() {
    for capabilities in [Capabilities::NONE, Capabilities::STEADY_GROUPS] {
        let (mut fleet, group, sum, part) = summing(capabilities, SCATTERED);
        // The third has stopped.
        let running = &mut fleet[..2];
        running[0].skip(NOW, group).unwrap();
        running[1].publish(NOW, group, sum, &part).unwrap();
        join(&mut running[1], "second");
        [1, 0, 1].into_iter().for_each(|from| carry(running, from, NOW));
        assert_eq!(running[0].group_record(NOW, group).owing, 0b100);
    }
}

#[test]
fn a_member_that_skips_a_round_blames_a_late_peer_if_no_part_can_be_scattered() {
    let (mut fleet, group, ..) = summing(Capabilities::NONE, 8);
    // The third has stopped.
    let running = &mut fleet[..2];
    running[0].skip(NOW, group).unwrap();
    join(&mut running[1], "second");
    [1, 0, 1].into_iter().for_each(|from| carry(running, from, NOW));
    assert_eq!(running[0].group_record(NOW, group).owing, 0b110);
}

#[test]
fn a_roll_call_blames_a_late_donor_and_not_its_entrant() {
    let (mut fleet, group) = awaiting_a_donor();
    fleet[2].publish(NOW, group, Operation::AllGather, b"part").unwrap();
    fleet[0].withdraw(group);
    fleet[0].poll_notice(group);
    fleet[0].readmit(group);
    // The donor has stopped.
    carry(&mut fleet, 0, NOW);
    assert_eq!(fleet[2].group_record(NOW, group).owing, 0b010);
}

#[test]
fn a_member_that_was_handed_the_last_result_names_only_the_donor_too() {
    let (mut fleet, group) = awaiting_a_donor();
    fleet[0].withdraw(group);
    settle(&mut fleet, NOW);
    fleet[2].publish(NOW, group, Operation::AllGather, b"part").unwrap();
    carry(&mut fleet, 2, NOW);
    fleet[1].publish(NOW, group, Operation::AllGather, b"part").unwrap();
    // The roll call reaches the third before the second's part does.
    fleet[0].readmit(group);
    carry(&mut fleet, 0, NOW);
    settle(&mut fleet, NOW);
    for core in &mut fleet[1..] {
        assert!(matches!(core.poll_notice(group), Some(Notice::Completed(_))));
    }
    fleet[2].publish(NOW, group, Operation::AllGather, b"part").unwrap();
    let now = wait(&mut fleet);
    assert_eq!(fleet.each_ref().map(|core| core.group_record(now, group).owing), [0b010; 3]);
}

#[test]
fn a_donors_stall_ends_with_the_entry() {
    let (mut fleet, group) = awaiting_a_donor();
    let now = wait(&mut fleet);
    fleet[1].publish(now, group, Operation::AllGather, b"part").unwrap();
    fleet[1].state_wanted(group).unwrap();
    // The part comes right behind the state, so the entrant owes that same round at once.
    carry(&mut fleet, 1, now);
    fleet[0].poll(now);
    let last = std::iter::from_fn(|| fleet[0].poll_event()).last();
    let (members, waited) = (MemberSet::EMPTY.with(id(1)), now - NOW);
    assert_eq!(last, Some(Event::Resumed { group, members, round: Round(2), waited }));
}

#[test]
fn an_entrant_is_not_late_by_its_wait_for_the_state() {
    let (mut fleet, group) = awaiting_a_donor();
    fleet[2].publish(NOW, group, Operation::AllGather, b"part").unwrap();
    let now = wait(&mut fleet);
    fleet[1].publish(now, group, Operation::AllGather, b"part").unwrap();
    fleet[1].state_wanted(group).unwrap();
    let now = now + Duration::from_millis(10);
    settle(&mut fleet, now);
    assert!(matches!(fleet[0].poll_notice(group), Some(Notice::Entered(_))));
    let now = now + Duration::from_millis(10);
    fleet[0].publish(now, group, Operation::AllGather, b"part").unwrap();
    settle(&mut fleet, now);
    assert!(matches!(fleet[2].poll_notice(group), Some(Notice::Completed(_))));
    assert_eq!(fleet[2].new_in(group, Round(2)), MemberSet::EMPTY.with(id(0)));
    assert_eq!(fleet[2].waiting_for(now), Some(id(1)));
}
