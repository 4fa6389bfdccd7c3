//! The library's groups of ranks, through real daemons. Each rank is a thread.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::thread::scope;
use std::time::Duration;

use meshd_uring::Error;
use meshd_uring::ranks::{
    Call, ElasticGroup, Element, FixedGroup, RankErrorKind, RankSpec, Reduction,
};
use rustix::process::Signal;
use serde_json::json;
use zerocopy::IntoBytes;

use crate::fleet::Fleet;
use crate::process::{PATIENCE, eventually, run};

/// More than a fifo holds.
const LONG: usize = 3 * meshd_base::fifo::CAPACITY;

fn spec(fleet: &Fleet, members: &[usize], rank: u32) -> RankSpec {
    let mut spec = RankSpec::new("ranks", rank, members.len().try_into().unwrap());
    (spec.dir, spec.timeout) = (fleet.dir(members[rank as usize]), Some(PATIENCE));
    spec
}

/// Runs `work` for a rank on each of `members`.
fn each<T: Send>(fleet: &Fleet, members: &[usize], work: impl Fn(RankSpec) -> T + Sync) -> Vec<T> {
    let specs: Vec<_> = (0..).zip(members).map(|(rank, _)| spec(fleet, members, rank)).collect();
    scope(|scope| {
        let threads: Vec<_> = specs.into_iter().map(|spec| scope.spawn(|| work(spec))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn sum(numbers: &mut [i64]) -> Call<'_> {
    Call::all_reduce(numbers.as_mut_bytes(), Reduction::Sum, Element::I64)
}

/// A rank that panics counts as lost.
fn die<T>(group: T) {
    let _ = catch_unwind(AssertUnwindSafe(move || {
        let _group = group;
        std::panic::resume_unwind(Box::new(()))
    }));
}

#[track_caller]
fn blames<T>(ended: Result<T, Error>, kind: RankErrorKind, rank: u32, member: usize) {
    let Err(Error::Rank(error)) = ended else { panic!("{:?}", ended.err()) };
    assert_eq!((error.kind, &error.ranks[..]), (kind, &[rank][..]), "{error}");
    let text = error.to_string();
    assert!(
        text.contains(&format!("rank {rank} on ")) && text.contains(&format!("member {member}")),
        "{text}"
    );
}

#[test]
fn ranks_on_two_members_make_short_and_long_calls() {
    let fleet = Fleet::up(2, &[]);
    each(&fleet, &[1, 0, 1, 0, 0], |spec| {
        let (group, me) = (FixedGroup::join(&spec).unwrap(), i64::from(spec.rank));
        for count in [0, 3, 70_000] {
            let mut numbers: Vec<_> = (me..me + count).collect();
            group.run(sum(&mut numbers)).unwrap();
            assert!(numbers.into_iter().eq((0..count).map(|it| 5 * it + 10)));
        }
        let (mut mean, mut all) = ([me as f32; 5], [0; 5]);
        let own = mean;
        let calls = [
            Call::reduce_scatter(
                own.as_bytes(),
                mean[..1].as_mut_bytes(),
                Reduction::Average,
                Element::F32,
            ),
            Call::all_gather(me.as_bytes(), all.as_mut_bytes()),
        ];
        group.run_during(calls, || ()).unwrap();
        assert_eq!((mean[0], all), (2.0, [0i64, 1, 2, 3, 4]));
    });
    fleet.await_status(0, "no group", |status| status["groups"] == json!([]));
}

#[test]
fn a_member_has_hundreds_of_subgroups_with_calls_in_flight() {
    let fleet = Fleet::up(2, &[]);
    each(&fleet, &[0, 1], |spec| {
        let world = FixedGroup::join(&spec).unwrap();
        let mut groups: Vec<_> =
            (0..300).map(|it| (it, world.subgroup(&it.to_string(), &[1, 0]).unwrap())).collect();
        if spec.rank == 1 {
            groups.reverse();
        }
        fn all_at_once(groups: &[(i64, FixedGroup)]) {
            let [(number, group), rest @ ..] = groups else { return };
            let mut numbers = [*number];
            group.run_during([sum(&mut numbers)], || all_at_once(rest)).unwrap();
            assert_eq!(numbers, [2 * number]);
        }
        all_at_once(&groups);
    });
}

#[test]
fn ranks_that_all_send_before_they_receive_do_not_deadlock() {
    let fleet = Fleet::up(2, &[]);
    for members in [&[0, 1][..], &[0, 0, 1]] {
        each(&fleet, members, |spec| {
            let (group, RankSpec { rank, size, .. }) = (FixedGroup::join(&spec).unwrap(), spec);
            let (next, previous, mut got) =
                ((rank + 1) % size, (rank + size - 1) % size, vec![9; LONG]);
            for (bytes, tag) in [(&vec![1; LONG][..], 7), (&[2], 7), (&[3, 3], 8)] {
                group.run(Call::send(bytes, next, tag)).unwrap();
            }
            for (tag, from, wanted) in
                [(8, None, vec![3, 3]), (7, Some(previous), vec![1; LONG]), (7, None, vec![2])]
            {
                let message = group.run(Call::receive(&mut got, from, tag)).unwrap();
                assert!(message.source == previous && got[..message.len] == wanted);
            }
        });
    }
}

#[test]
fn a_rank_that_waits_for_one_sender_takes_what_blocks_another() {
    let fleet = Fleet::up(2, &[]);
    each(&fleet, &[0, 1, 1, 0], |spec| {
        let (group, mut bytes) = (FixedGroup::join(&spec).unwrap(), vec![0; LONG]);
        // 0 and 1 send a long message, then a short one. 2 and 3 want the short one first.
        let (long, short) = ((spec.rank + 2) % 4, 3 - spec.rank);
        if spec.rank < 2 {
            group.run(Call::send(&bytes, long, 0)).unwrap();
            group.run(Call::send(&[1], short, 0)).unwrap();
        } else {
            let mut receive =
                |from| group.run(Call::receive(&mut bytes, Some(from), 0)).unwrap().len;
            assert_eq!([receive(short), receive(long)], [1, LONG]);
        }
    });
}

#[test]
fn a_fixed_group_that_has_started_says_so_to_a_latecomer() {
    let fleet = Fleet::up(1, &[]);
    let mut groups = each(&fleet, &[0, 0], |spec| FixedGroup::join(&spec).unwrap());
    die(groups.pop());
    let mut late = spec(&fleet, &[0, 0], 1);
    late.timeout = Some(Duration::from_millis(500));
    // A wait that ends before the daemon has found its cause names none.
    eventually("the refusal", || {
        matches!(FixedGroup::join(&late), Err(Error::Setup(why)) if why.contains("no new rank"))
            .then_some(())
    });
}

#[test]
fn a_name_takes_another_size_as_soon_as_its_ranks_have_left() {
    let fleet = Fleet::up(2, &[]);
    for members in [&[0, 1][..], &[1, 1, 0], &[0], &[1, 1]].repeat(5) {
        each(&fleet, members, |spec| {
            let mut count = [1];
            FixedGroup::join(&spec).unwrap().run(sum(&mut count)).unwrap();
            assert_eq!(count, [i64::from(spec.size)]);
        });
    }
}

#[test]
fn every_rank_of_another_size_than_on_another_member_is_refused() {
    let fleet = Fleet::up(2, &[]);
    let _first = FixedGroup::join(&spec(&fleet, &[0], 0)).unwrap();
    each(&fleet, &[1, 1, 1], |spec| {
        let joined = FixedGroup::join(&spec);
        assert!(matches!(joined, Err(Error::Setup(why)) if why.contains("another size")));
    });
}

#[test]
fn a_receive_from_any_rank_has_the_first_claim_on_a_message() {
    let fleet = Fleet::up(1, &[]);
    each(&fleet, &[0, 0], |spec| {
        let group = FixedGroup::join(&spec).unwrap();
        for _ in 0..200 {
            if spec.rank == 0 {
                group.run(Call::barrier()).unwrap();
                group.run_during([Call::send(&[1], 1, 0), Call::send(&[2], 1, 0)], || ()).unwrap();
            } else {
                let (mut first, mut second) = ([0], [0]);
                let calls =
                    [Call::receive(&mut first, None, 0), Call::receive(&mut second, Some(0), 0)];
                group.run_during(calls, || group.run(Call::barrier()).unwrap()).unwrap();
                assert_eq!((first, second), ([1], [2]));
            }
        }
    });
}

#[test]
fn an_elastic_call_that_has_timed_out_is_not_mixed_with_the_next() {
    let (fleet, has_failed) = (Fleet::up(1, &[]), Barrier::new(2));
    each(&fleet, &[0, 0], |mut spec| {
        if spec.rank == 0 {
            (spec.start_timeout, spec.timeout) = (spec.timeout, Some(Duration::from_secs(2)));
        }
        let (mut group, mut number) = (ElasticGroup::join(&spec, vec![]).unwrap(), [5]);
        if spec.rank == 0 {
            blames(group.run([sum(&mut [100])]), RankErrorKind::Late, 1, 0);
            assert!(matches!(group.run([sum(&mut [200])]), Err(Error::Misuse(_))));
            has_failed.wait();
        } else {
            has_failed.wait();
            let ranks = group.run([sum(&mut number)]).unwrap();
            assert!(matches!((ranks, number), ([1], [5]) | ([0, 1], [105])), "{number:?}");
        }
    });
}

#[test]
fn what_a_rank_has_sent_arrives_after_it_has_left() {
    let (fleet, has_left) = (Fleet::up(2, &[]), Barrier::new(3));
    each(&fleet, &[0, 0, 1], |spec| {
        let (group, mut data) =
            (FixedGroup::join(&spec).unwrap(), vec![u8::from(spec.rank == 0); 100_000]);
        if spec.rank == 0 {
            group.run(Call::broadcast(&mut data, 0)).unwrap();
            drop(group);
            fleet.await_status(1, "two ranks", |status| status["ranks"][0]["present"] == 2);
            has_left.wait();
            return;
        }
        has_left.wait();
        group.run(Call::broadcast(&mut data, 0)).unwrap();
        assert!(data.iter().all(|&byte| byte == 1));
        blames(group.run(Call::receive(&mut data, Some(0), 0)), RankErrorKind::Lost, 0, 0);
    });
}

#[test]
fn a_lost_rank_fails_every_call_of_its_groups_and_no_others() {
    let fleet = Fleet::up(2, &[]);
    each(&fleet, &[0, 0, 1, 1], |spec| {
        let group = FixedGroup::join(&spec).unwrap();
        if spec.rank == 3 {
            return die(group);
        }
        blames(group.run(Call::barrier()), RankErrorKind::Lost, 3, 1);
        blames(group.run(Call::send(&[], 0, 0)), RankErrorKind::Lost, 3, 1);
        group.subgroup("rest", &[0, 1, 2]).unwrap().run(Call::barrier()).unwrap();
    });
    let events = run(fleet.mesh(0).arg("events")).success();
    assert!(events.contains("rank 3 was lost from ranks"), "{events}");
    let trace = run(fleet.mesh(0).arg("trace")).stdout;
    assert!(trace.contains("rank 3 was lost from ranks, on member 1"), "{trace}");
}

#[test]
fn the_ranks_of_a_killed_daemon_are_lost() {
    let mut fleet = Fleet::up(3, &[]);
    let groups = each(&fleet, &[0, 1, 2], |spec| FixedGroup::join(&spec).unwrap());
    fleet.signal(2, Signal::KILL);
    blames(groups[0].run(Call::barrier()), RankErrorKind::Lost, 2, 2);
    assert!(matches!(groups[2].run(Call::barrier()), Err(Error::NoDaemon(_))));
}

#[test]
fn the_status_and_a_timeout_name_the_rank_that_all_the_others_wait_for() {
    let fleet = Fleet::up(2, &[]);
    let groups = each(&fleet, &[0, 0, 1, 1], |spec| FixedGroup::join(&spec).unwrap());
    scope(|scope| {
        for group in &groups[1..3] {
            scope.spawn(|| group.run(Call::barrier()).unwrap());
        }
        // SAFETY: a barrier has no memory.
        #[expect(unsafe_code)]
        let [first, second] = [Call::barrier(), Call::receive(&mut [], Some(2), 0)]
            .map(|it| unsafe { groups[0].start(it) }.unwrap());
        let late = json!([{"rank": 3, "member": 1}]);
        fleet.await_status(0, "a late rank", |status| status["ranks"][0]["late"] == late);
        eventually("its stall", || run(fleet.mesh(0).arg("events")).stdout.find("rank 3 stalled"));
        assert!(run(fleet.mesh(1).arg("status")).success().contains("rank 3 on member 1"));
        blames(second.wait_as(Some(Duration::from_secs(5)), false), RankErrorKind::Late, 3, 1);
        groups[3].run(Call::barrier()).unwrap();
        first.wait().unwrap();
    });
}

#[test]
fn calls_and_groups_that_do_not_fit_are_refused() {
    let fleet = Fleet::up(2, &[]);
    each(&fleet, &[0, 1], |spec| {
        let (group, other) = (FixedGroup::join(&spec).unwrap(), 1 - spec.rank);
        for call in [
            Call::broadcast(&mut [], 2),
            Call::all_reduce(&mut [0; 3], Reduction::Sum, Element::I16),
            Call::all_reduce(&mut [0; 4], Reduction::Xor, Element::F32),
            Call::all_gather(&[0], &mut [0; 4]),
        ] {
            assert!(matches!(group.run(call), Err(Error::Misuse(_))));
        }
        let mut larger = spec.clone();
        larger.size = 3;
        assert!(
            matches!(FixedGroup::join(&larger), Err(Error::Setup(why)) if why.contains("has 2 ranks"))
        );
        group.run(Call::barrier()).unwrap();
        let mut numbers = vec![0; 1 + spec.rank as usize];
        blames(group.run(sum(&mut numbers)), RankErrorKind::Mismatch, other, other as usize);
        group
    });
}

/// Rank 0 dies at the tenth call, and comes back with a state of its own.
#[test]
fn an_elastic_group_goes_on_without_a_rank_and_hands_its_state_to_the_next() {
    let fleet = Fleet::up(2, &[]);
    let totals = each(&fleet, &[0, 0, 1], |spec| {
        let join = |first: i64| ElasticGroup::join(&spec, [first, 0].as_bytes().into()).unwrap();
        let (mut group, mut is_first_life) = (join(spec.rank.into()), spec.rank == 0);
        loop {
            // The calls so far, and those that lacked rank 0.
            let mut state = [0i64; 2];
            state.as_mut_bytes().copy_from_slice(group.state());
            if is_first_life && state[0] == 10 {
                die(group);
                fleet
                    .await_status(0, "a loss", |status| status["ranks"][0]["lost"][0]["rank"] == 0);
                (group, is_first_life) = (join(-1000), false);
                continue;
            }
            let (mut numbers, mut all) = (vec![1 << spec.rank; 50_000], [0i64; 3]);
            let ranks = group
                .run([
                    sum(&mut numbers),
                    Call::all_gather(state[..1].as_bytes(), all.as_mut_bytes()),
                ])
                .unwrap();
            assert!(
                numbers.iter().all(|&it| it == ranks.iter().map(|rank| 1 << rank).sum::<i64>())
            );
            assert!(ranks.iter().all(|&rank| all[rank as usize] == state[0]));
            if ranks.len() == 3 && state[1] > 0 {
                return state;
            }
            let next = [state[0] + 1, state[1] + i64::from(ranks == [1, 2])];
            group.state().copy_from_slice(next.as_bytes());
        }
    });
    assert!(totals.iter().all(|it| *it == totals[0] && it[0] == 10 + it[1]), "{totals:?}");
}

#[test]
fn a_rank_whose_member_was_evicted_enters_again() {
    let mut fleet = Fleet::up(3, &["--dead-time=2s"]);
    let mut groups = each(&fleet, &[0, 2], |spec| ElasticGroup::join(&spec, vec![0]).unwrap());
    let [first, second] = &mut groups[..] else { unreachable!() };
    fleet.signal(2, Signal::STOP);
    assert_eq!(first.run([Call::barrier()]).unwrap(), [0]);
    first.state()[0] = 7;
    fleet.signal(2, Signal::CONT);
    assert!(matches!(second.run([Call::barrier()]), Err(Error::Evicted)));
    scope(|scope| {
        scope.spawn(|| while first.run([Call::barrier()]).unwrap() != [0, 1] {});
        second.enter().unwrap();
        assert_eq!(second.state(), [7]);
        second.run([Call::barrier()]).unwrap();
    });
}

#[test]
fn a_rank_that_could_not_enter_again_makes_no_call() {
    let mut fleet = Fleet::up(1, &[]);
    let mut group = ElasticGroup::join(&spec(&fleet, &[0], 0), vec![]).unwrap();
    fleet.signal(0, Signal::KILL);
    assert!(matches!(group.enter(), Err(Error::NoDaemon(_))));
    assert!(matches!(group.run([Call::barrier()]), Err(Error::Misuse(_) | Error::NoDaemon(_))));
}
