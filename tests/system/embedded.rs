//! The library's `Node`, a thread for each member.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use meshd_uring::{Config, ElementType, Error, GroupSpec, Key, MemberId, MemberSet, Node};
use meshd_uring::{Operation, PublishError, Reduction, RoundError, Transport};

use crate::block::Block;
use crate::fleet::{Port, is_tcp_only, roster};
use crate::process::PATIENCE;

const SUM: Operation = Operation::AllReduce(Reduction::Sum, ElementType::I64);

fn member(index: usize) -> MemberId {
    MemberId::new(index).unwrap()
}

/// Runs `body` on each member. All keep a status block, and stay until the last is done.
fn on_members(count: usize, body: impl Fn(&mut Node, &Config) + Sync) {
    let ports: Vec<_> = (0..count).map(|_| Port::reserve()).collect();
    let (key, done) =
        (Key::generate(), (0..count).map(|_| AtomicBool::new(false)).collect::<Vec<_>>());
    let run = |id: usize| {
        let dir = tempfile::tempdir().unwrap();
        let mut config = Config::new(roster(&ports).parse().unwrap(), id, key.clone());
        (config.dead_time, config.dir) = (PATIENCE, Some(dir.path().into()));
        config.transport = if is_tcp_only() { Transport::Tcp } else { Transport::Auto };
        let mut node = Node::start(&config).unwrap();
        node.set_timeout(Some(PATIENCE));
        let outcome =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| body(&mut node, &config)));
        done[id].store(true, Ordering::Relaxed);
        outcome.unwrap();
        while !done.iter().all(|done| done.load(Ordering::Relaxed)) {
            node.drive(Duration::from_millis(1)).unwrap();
        }
    };
    std::thread::scope(|scope| (0..count).for_each(|id| drop(scope.spawn(move || run(id)))));
}

#[test]
fn parts_written_in_place_take_turns_in_two_places() {
    on_members(2, |node, config| {
        let len = 1_500_000;
        let mut group = node.join(&GroupSpec::new("places", config.roster.members(), len)).unwrap();
        node.enter(&mut group).unwrap();
        let step = u8::try_from(node.id().index()).unwrap() + 1;
        for times in [1, 1, 2, 2, 3] {
            let add = |place: &mut [u8]| place.iter_mut().for_each(|byte| *byte += step);
            let outcome = node.round_in_place(&mut group, Operation::AllGather, len, add).unwrap();
            assert!(outcome.bytes == [vec![times; len], vec![2 * times; len]].concat());
        }
        let too_long = node.round_in_place(&mut group, SUM, len + 8, |_| unreachable!()).err();
        assert!(matches!(too_long, Some(Error::Publish(PublishError::TooLong))));
        node.close(&mut group).unwrap();
    });
}

#[test]
fn every_operation_gives_everyone_its_result() {
    on_members(3, |node, config| {
        let (me, all) = (node.id().index(), config.roster.members());
        let part = |id: usize| vec![u8::try_from(id).unwrap(); 700_000 * id];
        let mut group = node.join(&GroupSpec::new("all", all, 2 << 20)).unwrap();
        assert_eq!(node.enter(&mut group).unwrap().participants, all);

        let gathered = node.round(&mut group, Operation::AllGather, &part(me)).unwrap();
        assert_eq!((gathered.round.0, gathered.participants), (1, all));
        assert!(all.iter().all(|id| gathered.part(id).unwrap() == part(id.index())));
        assert_eq!(gathered.part(member(3)), None);
        let sum = node.round(&mut group, SUM, &(10i64 << me).to_le_bytes()).unwrap();
        assert_eq!(sum.bytes, 70i64.to_le_bytes());
        assert!(
            node.round(&mut group, Operation::Broadcast(member(1)), &part(me)).unwrap().bytes
                == part(1)
        );

        let odd_one = if me == 2 { Operation::Barrier } else { SUM };
        let differing = MemberSet::EMPTY.with(member(2));
        let failed = node.round(&mut group, odd_one, &[0; 8]).err();
        assert!(
            matches!(failed, Some(Error::Round(RoundError::Mismatch(who))) if who == differing)
        );
        let ragged = node.round(&mut group, SUM, &[0; 7]).err();
        assert!(matches!(ragged, Some(Error::Publish(PublishError::Ragged))));
        assert_eq!(node.round(&mut group, Operation::Barrier, &[]).unwrap().round.0, 5);
        node.close(&mut group).unwrap();
        node.leave(group);
    });
}

#[test]
fn those_who_close_stay_until_the_last_is_through_the_barrier() {
    let is_through = AtomicBool::new(false);
    on_members(3, |node, config| {
        let all = config.roster.members();
        let mut group = node.join(&GroupSpec::new("closing", all, 0)).unwrap();
        node.enter(&mut group).unwrap();
        if node.id() == member(2) {
            node.round(&mut group, Operation::Barrier, &[]).unwrap();
            is_through.store(true, Ordering::SeqCst);
            assert_eq!(node.round(&mut group, Operation::Barrier, &[]).unwrap().participants, all);
        } else {
            // No leave follows: the last one's round in flight could then end without our part.
            node.close(&mut group).unwrap();
            assert!(is_through.load(Ordering::SeqCst));
        }
    });
}

#[test]
fn a_newcomer_is_handed_the_state() {
    let under_way = AtomicBool::new(false);
    on_members(3, |node, _| {
        let late = node.id() == member(2);
        while late && !under_way.load(Ordering::Relaxed) {
            node.drive(Duration::from_millis(1)).unwrap();
        }
        // Several steps, of which the last is short.
        let words = 300_000;
        let spec = GroupSpec::new("count", MemberSet::first(2), 8).with_state(8 * words);
        let mut group = node.join(&spec).unwrap();
        let entry = node.enter(&mut group).unwrap();
        assert_eq!(entry.handed_over, late);
        let after = |round: u64| {
            (1..)
                .flat_map(|word: u64| (word * round).to_le_bytes())
                .take(8 * words)
                .collect::<Vec<_>>()
        };
        for round in entry.round.0.. {
            assert!(group.state() == after(round - 1));
            let outcome = node.round(&mut group, Operation::Barrier, &[]).unwrap();
            group.state_mut().copy_from_slice(&after(outcome.round.0));
            under_way.store(true, Ordering::Relaxed);
            if outcome.participants.len() == 3 {
                break;
            }
        }
    });
}

#[test]
fn a_round_that_timed_out_can_be_resumed() {
    let timed_out = Barrier::new(2);
    on_members(2, |node, config| {
        let mut group = node.join(&GroupSpec::new("slow", config.roster.members(), 8)).unwrap();
        node.enter(&mut group).unwrap();
        node.round(&mut group, Operation::Barrier, &[]).unwrap();
        let one = 1i64.to_le_bytes();
        let outcome = if node.id() == member(0) {
            node.set_timeout(Some(Duration::from_millis(1)));
            let first = node.round(&mut group, SUM, &one).err();
            timed_out.wait();
            assert!(matches!(first, Some(Error::TimedOut)));
            node.set_timeout(Some(PATIENCE));
            node.resume(&mut group)
        } else {
            timed_out.wait();
            node.round(&mut group, SUM, &one)
        };
        assert_eq!(outcome.unwrap().bytes, 2i64.to_le_bytes());
    });
}

#[test]
fn a_long_all_reduce_that_timed_out_has_no_more_need_of_its_part() {
    let is_overwritten = AtomicBool::new(false);
    on_members(2, |node, config| {
        let mut part = 1_i64.to_le_bytes().repeat(300_000);
        let mut group =
            node.join(&GroupSpec::new("long", config.roster.members(), part.len())).unwrap();
        node.enter(&mut group).unwrap();
        let wanted = 2_i64.to_le_bytes().repeat(300_000);
        if node.id() == member(0) {
            node.set_timeout(Some(Duration::ZERO));
            assert!(matches!(node.round(&mut group, SUM, &part), Err(Error::TimedOut)));
            part.fill(7);
            is_overwritten.store(true, Ordering::Relaxed);
            node.set_timeout(Some(PATIENCE));
            assert!(node.resume(&mut group).unwrap().bytes == wanted);
            std::hint::black_box(part);
        } else {
            while !is_overwritten.load(Ordering::Relaxed) {
                node.drive(Duration::from_millis(1)).unwrap();
            }
            assert!(node.round(&mut group, SUM, &part).unwrap().bytes == wanted);
        }
        node.close(&mut group).unwrap();
    });
}

#[test]
fn a_late_member_shows_in_wait_us_and_is_waited_for() {
    const LATE: Duration = Duration::from_millis(20);
    on_members(3, |node, config| {
        let block = Block::open(config.dir.as_ref().unwrap());
        let mut group = node.join(&GroupSpec::new("late", config.roster.members(), 8)).unwrap();
        node.enter(&mut group).unwrap();
        let wait_us = |id| f32::from_bits(block.member(id).u32(0x18));
        // Each says in the round itself whether it has seen what it should.
        for _ in 0..PATIENCE.as_millis() / LATE.as_millis() {
            let figures = if node.id() == member(1) {
                node.drive(LATE).unwrap();
                wait_us(0) < 2000.0
            } else {
                (15_000.0..40_000.0).contains(&wait_us(1))
            };
            let seen = i64::from(figures && block.header().u32(0x48) == 1);
            if node.round(&mut group, SUM, &seen.to_le_bytes()).unwrap().bytes == 3i64.to_le_bytes()
            {
                return;
            }
        }
        panic!("wait_us {:?}", [0, 1, 2].map(wait_us));
    });
}
