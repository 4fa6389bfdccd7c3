//! Entries into a group, with each frame carried by hand.

use std::time::Duration;

use mesh_core::limits::MAX_FRAME;
use mesh_core::{Capabilities, Config, GroupId, GroupSpec, Incarnation, Instant, MemberSet};
use mesh_core::{Notice, Operation, Round};
use mesh_sim::id;

type Core = mesh_core::Core<Vec<u8>, 2, 2>;

const NOW: Instant = Instant(1);

fn carry(pair: &mut [Core; 2], from: usize) {
    let [near, far] = pair.get_disjoint_mut([from, 1 - from]).unwrap();
    near.poll(NOW);
    while let Some(frame) = near.poll_transmit(NOW, id(1 - from), MAX_FRAME) {
        far.handle_frame(NOW, id(from), &[frame.head(), frame.payload()].concat()).unwrap();
    }
}

fn settle(pair: &mut [Core; 2]) {
    while pair.iter().any(|core| !core.due().is_empty() || core.poll_at() <= NOW) {
        (0..2).for_each(|from| carry(pair, from));
    }
}

fn linked_pair(capabilities: Capabilities) -> [Core; 2] {
    let mut pair = [0, 1].map(|member| {
        let mut config = Config::new(id(member), 2);
        config.capabilities = capabilities;
        Core::new(config, Incarnation(1 + member as u64), NOW)
    });
    for near in 0..2 {
        let greeting = pair[1 - near].greeting(id(near));
        pair[near].link_up(NOW, &greeting).unwrap();
    }
    settle(&mut pair);
    pair
}

fn join(core: &mut Core, name: &str) -> GroupId {
    let spec = GroupSpec::new(name, MemberSet::first(2), 8);
    core.join(NOW, &spec, vec![0; spec.memory_len(2).unwrap()]).unwrap()
}

#[test]
fn with_no_state_a_founder_that_missed_it_enters_before_any_part_is_published() {
    for capabilities in [Capabilities::NONE, Capabilities::STEADY_GROUPS] {
        let mut pair = linked_pair(capabilities);
        let groups = pair.each_mut().map(|core| join(core, "first"));
        carry(&mut pair, 1);
        let Some(Notice::Entered(entry)) = pair[0].poll_notice(groups[0]) else { panic!() };
        // The next roll call opens before its answer to that one has left.
        join(&mut pair[0], "second");
        settle(&mut pair);

        let Some(Notice::Entered(late)) = pair[1].poll_notice(groups[1]) else {
            panic!("it waits")
        };
        assert_eq!((late.epoch, late.round), (entry.epoch, Round(1)));
        for (core, group) in pair.iter_mut().zip(groups) {
            core.publish(NOW, group, Operation::AllGather, b"part").unwrap();
        }
        settle(&mut pair);
        for (core, group) in pair.iter_mut().zip(groups) {
            assert!(matches!(core.poll_notice(group), Some(Notice::Completed(_))));
            assert_eq!(core.result(group), b"partpart");
        }
    }
}

#[test]
fn a_dropped_participant_that_awaits_the_state_names_its_donor() {
    let mut pair = linked_pair(Capabilities::STEADY_GROUPS);
    let mut spec = GroupSpec::new("g", MemberSet::first(2), 8).with_state(8192);
    spec.step_len = 4096;
    let memory = || vec![0; spec.memory_len(2).unwrap()];
    let groups = pair.each_mut().map(|core| core.join(NOW, &spec, memory()).unwrap());
    settle(&mut pair);
    for (core, group) in pair.iter_mut().zip(groups) {
        assert!(matches!(core.poll_notice(group), Some(Notice::Entered(_))));
    }
    pair[0].publish(NOW, groups[0], Operation::AllGather, b"part").unwrap();
    pair[1].withdraw(groups[1]);
    // That part arrives for the round at which the other was dropped.
    settle(&mut pair);
    assert_eq!(pair[1].poll_notice(groups[1]), Some(Notice::Evicted));
    pair[1].readmit(groups[1]);
    settle(&mut pair);

    let record = pair[1].group_record(NOW, groups[1]);
    assert_eq!((record.participants, record.round, record.owing), (0b11, 0, 0b01));
    assert_eq!(pair[1].waiting_for(NOW + Duration::from_millis(99)), None);
    assert_eq!(pair[1].waiting_for(NOW + Duration::from_millis(100)), Some(id(0)));

    // A hand-over that has begun is nobody's debt, however long it takes.
    assert!(matches!(pair[0].poll_notice(groups[0]), Some(Notice::Completed(_))));
    pair[0].publish(NOW, groups[0], Operation::AllGather, b"part").unwrap();
    pair[0].state_step_wanted(groups[0]).unwrap();
    settle(&mut pair);
    assert_eq!(pair[1].peek_notice(groups[1]), None);
    assert_eq!(pair[1].group_record(NOW, groups[1]).owing, 0);
}
