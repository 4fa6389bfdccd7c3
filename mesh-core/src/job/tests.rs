use core::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::{MemberId, MemberSet};

const JOB: JobId = JobId(0xbeef);

fn member(index: usize) -> MemberId {
    MemberId::new(index).unwrap()
}

fn shares(by: MapBy, ranks: u32, rooms: &[u32]) -> Vec<u32> {
    let mut shares = rooms.to_vec();
    by.share(ranks, &mut shares);
    shares
}

fn packed(by: MapBy, shares: &[u32]) -> String {
    Packed(by.deal(shares).collect::<Vec<_>>().into_iter()).to_string()
}

/// Ranks 0 to 4 on members 5, 2, 5, 2, 5. The first two run one program, and the rest another.
fn namespace() -> Namespace<[Place; 5], &'static str> {
    let hosts = [(member(5), "gpu05"), (member(2), "gpu02")];
    Namespace::new((JOB, 12), hosts, [2, 3], MapBy::Node.deal(&[3, 2]), Default::default()).unwrap()
}

#[test]
fn ranks_fill_slots_or_go_round_the_nodes() {
    assert_eq!(shares(MapBy::Slot, 5, &[4, 0, 4, 4]), [4, 0, 1, 0]);
    assert_eq!(shares(MapBy::Node, 6, &[4, 0, 1, 4]), [3, 0, 1, 2]);
    assert_eq!(shares(MapBy::Node, 2, &[u32::MAX; 3]), [1, 1, 0]);
    assert_eq!(shares(MapBy::Slot, 10, &[4, 0, 2]), [6, 1, 3]);
}

#[test]
fn a_map_packs_as_mpich_reads_it() {
    assert_eq!(packed(MapBy::Slot, &[4, 4, 2]), "(vector,(0,2,4),(2,1,2))");
    assert_eq!(packed(MapBy::Node, &[1000, 1000, 999]), "(vector,(0,3,1))");
    assert_eq!(packed(MapBy::Node, &[1, 3]), "(vector,(0,1,1),(1,1,3))");
    for wrong in ["", "(vector)", "(vector,(0,0,1))", "(vector,(0,1,0))", "(vector,(255,1,1))"] {
        assert!(Packed::unpack(wrong).is_none(), "{wrong}");
    }
}

#[test]
fn look_ups_go_both_ways() {
    let job = namespace();
    assert_eq!((job.size(), job.universe_size()), (5, 12));
    assert_eq!(job.nodes().iter().map(|node| node.tasks).collect::<Vec<_>>(), [3, 2]);
    let third = job.process(Rank(3)).unwrap();
    assert_eq!((third.node, third.local_rank), (NodeId(1), 1));
    assert_eq!((third.app, third.app.leader()), (App { index: 1, size: 3, offset: 2 }, Rank(2)));
    assert_eq!(job.on(NodeId(1)).nth(1), Some(third));
    assert_eq!(job.node_of(Rank(3)).unwrap().host, "gpu02");
    assert_eq!(job.node_named("GPU02").map(|it| (it.id, it.member)), Some((NodeId(1), member(2))));
    assert_eq!(job.node_on(member(5)).unwrap().id, NodeId(0));
    assert_eq!(job.members_of([0, 4, 9].map(Rank)), MemberSet::EMPTY.with(member(5)));
    assert_eq!(job.members_of([Rank::WILDCARD]).len(), 2);
    assert_eq!(job.process(Rank(5)), None);
}

#[test]
fn wildcards_cover_all_and_invalid_names_none() {
    let count = |job, rank| namespace().find(Name { job, rank }).count();
    assert_eq!(count(JOB, Rank::WILDCARD), 5);
    assert_eq!(count(JobId::WILDCARD, Rank(4)), 1);
    assert_eq!(count(JobId(7), Rank::WILDCARD), 0);
    assert_eq!(count(JOB, Rank::INVALID), 0);
    assert!(!Name::WILDCARD.covers(Name::INVALID) && !Name::INVALID.covers(Name::INVALID));
    assert_eq!(Name { job: JOB, rank: Rank::WILDCARD }.to_string(), "0000beef.*");
}

#[test]
fn an_unsound_job_is_refused() {
    let new = |hosts: [&str; 2], size, shares: &[u32]| {
        let hosts = [(member(0), hosts[0]), (member(1), hosts[1])];
        let places = vec![Place::default(); size as usize];
        Namespace::new((JOB, 0), hosts, [size], MapBy::Slot.deal(shares), places).unwrap_err()
    };
    assert_eq!(new(["a", "b"], 16_385, &[16_384, 1]), Unsound::Ranks);
    assert_eq!(new(["a", "A"], 2, &[1, 1]), Unsound::Hosts);
    assert_eq!(new(["a", "b"], 2, &[2, 0]), Unsound::Map);
    assert_eq!(new(["a", "b"], 3, &[1, 1, 1]), Unsound::Map);
}

#[test]
fn a_rank_ends_once_and_fails_if_it_leaves_others_waiting() {
    let ended = |states: &[RankState], exit, by_coordinator| {
        let mut rank = Standing::default();
        assert!(states.iter().all(|&state| rank.state.advance(state)));
        rank.end(exit, by_coordinator);
        rank.end(Exit::Signal(9), true);
        assert_eq!(rank.exit, Some(exit));
        rank.state
    };
    use RankState::*;
    assert_eq!(ended(&[Running], Exit::Code(0), false), Exited);
    assert_eq!(ended(&[Running, Connected], Exit::Code(0), false), Failed);
    assert_eq!(ended(&[Running, Connected, Finalized], Exit::Code(0), false), Exited);
    assert_eq!(ended(&[Running, Connected], Exit::Abort(7), false), Failed);
    assert_eq!(ended(&[Running], Exit::Signal(15), true), Killed);
    assert_eq!([Exit::Signal(9), Exit::Abort(256), Exit::Abort(-1)].map(Exit::code), [137, 1, 255]);
}

#[test]
fn a_rank_has_its_jobs_and_its_programs_attributes() {
    let entries = [
        (Owner::Job, Scope::Local, Attribute::Timeout(Duration::from_millis(1500))),
        (Owner::Job, Scope::Sent, Attribute::Variable(Edit::Prepend, b"PATH", b"/a=\xff")),
        (Owner::App(0), Scope::Sent, Attribute::Argument(b"first")),
        (Owner::App(1), Scope::Sent, Attribute::Argument(b"")),
        (Owner::Rank(Rank::WILDCARD), Scope::Sent, Attribute::Input),
        (Owner::Rank(Rank(4)), Scope::Local, Attribute::Core(3)),
    ]
    .map(|(owner, scope, attribute)| Entry { owner, scope, attribute });
    // An entry of a later release comes first.
    let mut bytes = vec![200, 1, 0, 0, 0, 0, 0, 1, 0, 0, 0, 42];
    entries.iter().for_each(|entry| entry.encode(|piece| bytes.extend(piece)));
    let list = Attributes::parse(&bytes).unwrap();
    assert!(list.clone().eq(entries));
    assert!(list.clone().sent().eq(entries[1..5].iter().copied()));
    let of_third = list.of(namespace().process(Rank(3)).unwrap());
    assert!(of_third.eq([0, 1, 3, 4].map(|index| entries[index].attribute)));
    assert!(Attributes::parse(&bytes[..bytes.len() - 1]).is_err());
}

#[test]
fn a_search_path_gains_no_empty_entry() {
    assert_eq!(Edit::Prepend.apply(b"/old", b"/new").concat(), b"/new:/old");
    assert_eq!(Edit::Append.apply(b"/old", b"/new").concat(), b"/old:/new");
    assert_eq!(Edit::Append.apply(b"", b"/new").concat(), b"/new");
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_map_fits_its_rooms_and_survives_packing(
        by in prop::sample::select(&[MapBy::Slot, MapBy::Node]),
        ranks in 1..200u32,
        rooms in prop::collection::vec(0..9u32, 1..64),
    ) {
        let shares = shares(by, ranks, &rooms);
        prop_assert_eq!(shares.iter().sum::<u32>(), ranks);
        let fits = shares.iter().zip(&rooms).all(|(share, room)| share <= room);
        prop_assert_eq!(fits, ranks <= rooms.iter().sum());
        let text = packed(by, &shares);
        let unpacked = Packed::unpack(&text).unwrap().take(ranks as usize);
        prop_assert!(unpacked.eq(by.deal(&shares)), "{}", text);
    }

    #[test]
    fn any_bytes_are_attributes_or_malformed(bytes in prop::collection::vec(0..21u8, 0..40)) {
        if let Ok(list) = Attributes::parse(&bytes) {
            prop_assert!(list.count() <= bytes.len() / 11);
        }
    }
}
