//! The library's attached `Participant`, through real daemons.

use std::time::Duration;

use mesh_core::mailbox::{
    ENTER, PART_MISSING_OFFSET, REQUEST_OFFSET, ReplyKind, STATE_LAGS_OFFSET,
};
use meshd_client::attached::early_copy::EarlyCopy;
use meshd_client::attached::foreign::{self, Memory};
use meshd_uring::attached::Participant;
use meshd_uring::harness::Mailbox;
use meshd_uring::{ElementType, Error, GroupSpec, JoinError, MemberId, MemberSet, Operation};
use meshd_uring::{OnLate, PublishError, Reduction, RoundError};
use rustix::process::Signal;
use zerocopy::IntoBytes;

use crate::fleet::Fleet;
use crate::process::{PATIENCE, eventually};

pub const SUM: Operation = Operation::AllReduce(Reduction::Sum, ElementType::I64);
pub const ONE: [u8; 8] = 1i64.to_le_bytes();

pub fn member(index: usize) -> MemberId {
    MemberId::new(index).unwrap()
}

fn spec(founders: usize) -> GroupSpec<'static> {
    GroupSpec::new("attached", MemberSet::first(founders), 2 << 20).with_state(8)
}

pub fn join(fleet: &Fleet, id: usize, spec: &GroupSpec<'_>) -> Participant {
    let mut participant = Participant::join(fleet.dir(id), spec).unwrap();
    participant.set_timeout(Some(PATIENCE));
    participant
}

/// On the first `COUNT` members, all entered.
fn founders<const COUNT: usize>(fleet: &Fleet) -> [Participant; COUNT] {
    let mut all = std::array::from_fn(|id| join(fleet, id, &spec(COUNT)));
    for participant in &mut all {
        assert_eq!(participant.enter().unwrap().participants, MemberSet::first(COUNT));
    }
    all
}

/// Opens a request, which the daemon then carries on with.
fn times_out<T>(participant: &mut Participant, call: fn(&mut Participant) -> Result<T, Error>) {
    participant.set_timeout(Some(Duration::ZERO));
    assert!(matches!(call(participant), Err(Error::TimedOut)));
    participant.set_timeout(Some(PATIENCE));
}

#[test]
fn every_operation_gives_everyone_its_result() {
    let fleet = Fleet::up(3, &[]);
    let part = |id: MemberId| vec![u8::try_from(id.index()).unwrap(); 700_000 * id.index()];
    let take_part = |mut me: Participant| {
        let (id, all) = (me.id(), MemberSet::first(3));
        let gathered = me.round(Operation::AllGather, &part(id)).unwrap();
        assert_eq!((gathered.round.0, gathered.participants), (1, all));
        assert!(all.iter().all(|id| gathered.part(id).unwrap() == part(id)));
        assert_eq!(gathered.part(member(3)), None);

        let term = (10i64 << id.index()).to_le_bytes();
        me.start_in_place(SUM, 8, |place| place.copy_from_slice(&term)).unwrap();
        let sum = me.wait().unwrap();
        assert_eq!((sum.bytes, sum.part(member(0))), (&70i64.to_le_bytes()[..], None));
        let from_one = Operation::Broadcast(member(1));
        assert!(me.round(from_one, &part(id)).unwrap().bytes == part(member(1)));

        let odd_one = if id == member(2) { Operation::Barrier } else { SUM };
        let differing = RoundError::Mismatch(MemberSet::EMPTY.with(member(2)));
        assert!(matches!(me.round(odd_one, &ONE), Err(Error::Round(why)) if why == differing));
        let rootless = me.round(Operation::Broadcast(member(9)), &[]);
        assert!(matches!(rootless, Err(Error::Round(RoundError::RootLost))));
        assert_eq!(me.round(Operation::Barrier, &[]).unwrap().round.0, 6);
        me.close().unwrap();
    };
    std::thread::scope(|scope| {
        for participant in founders::<3>(&fleet) {
            scope.spawn(|| take_part(participant));
        }
    });
}

#[test]
fn a_part_that_is_still_being_written_is_waited_for() {
    let fleet = Fleet::up(2, &[]);
    let (mut other, slow) =
        (join(&fleet, 1, &spec(2)), Mailbox::attach_extended(&fleet.dir(0), &spec(2)).unwrap());
    slow.call(ENTER, &[]).unwrap();
    other.enter().unwrap();
    let (part, half) = (slow.header().part_offset, 1 << 20);
    let set_missing = |bytes: u32| slow.write(PART_MISSING_OFFSET as u64, &bytes.to_le_bytes());
    slow.write(part, &[1; 1 << 20]);
    set_missing(half);
    slow.write(REQUEST_OFFSET as u64 + 4, [Operation::AllGather.code(), 2 * half].as_bytes());
    slow.write(REQUEST_OFFSET as u64, &2u32.to_le_bytes());
    other.start(Operation::AllGather, &[]).unwrap();
    other.set_timeout(Some(Duration::from_millis(200)));
    assert!(matches!(other.wait(), Err(Error::TimedOut)));

    slow.write(part + u64::from(half), &[2; 1 << 20]);
    set_missing(0);
    other.set_timeout(Some(PATIENCE));
    assert!(other.wait().unwrap().bytes == [vec![1; 1 << 20], vec![2; 1 << 20]].concat());
}

#[test]
fn a_part_that_is_written_over_in_its_round_gives_the_others_one_result() {
    let fleet = Fleet::up(3, &[]);
    let mut others = [1, 2].map(|id| join(&fleet, id, &spec(3)));
    let scribbler = Mailbox::attach(&fleet.dir(0), &spec(3)).unwrap();
    scribbler.call(ENTER, &[]).unwrap();
    for other in &mut others {
        other.enter().unwrap();
    }
    let part = vec![0; 2 << 20];
    for operation in [SUM, Operation::AllGather].repeat(4) {
        std::thread::scope(|scope| {
            let round = scope.spawn(|| scribbler.call(operation.code(), &part).unwrap().kind);
            others.iter_mut().for_each(|other| other.start(operation, &part).unwrap());
            for byte in (0..=u8::MAX).cycle().take_while(|_| !round.is_finished()) {
                scribbler.write(scribbler.header().part_offset, &vec![byte; part.len()]);
            }
            assert_eq!(round.join().unwrap(), ReplyKind::Result as u32);
        });
        let [first, second] = others.each_mut().map(|other| other.wait().unwrap());
        assert_eq!(first.participants, MemberSet::first(3));
        assert!(first.bytes == second.bytes);
    }
}

#[test]
fn a_donor_with_a_deadline_is_dropped_if_it_never_gives_its_state() {
    let fleet = Fleet::up(2, &["--dead-time=2s"]);
    let mut hasty = spec(1);
    hasty.deadline = Some((Duration::from_millis(500), OnLate::Skip));
    let donor = Mailbox::attach_extended(&fleet.dir(0), &hasty).unwrap();
    donor.call(ENTER, &[]).unwrap();
    donor.write(STATE_LAGS_OFFSET as u64, &[1]);
    let _newcomer = join(&fleet, 1, &spec(1));
    eventually("the donor's eviction", || {
        let reply = donor.call(Operation::Barrier.code(), &[]).unwrap();
        assert!(reply.participants < 2, "the newcomer has entered with a stale state");
        (reply.kind == ReplyKind::Evicted as u32).then_some(())
    });
}

#[test]
fn a_call_out_of_turn_or_with_a_bad_part_publishes_nothing() {
    let fleet = Fleet::up(1, &[]);
    let mut me = join(&fleet, 0, &spec(1));
    assert!(matches!(me.start(SUM, &ONE), Err(Error::Publish(PublishError::OutOfTurn))));
    let entry = me.enter().unwrap();
    assert!(matches!(me.wait(), Err(Error::Misuse(_))));
    assert!(matches!(me.start(SUM, &[0; 7]), Err(Error::Publish(PublishError::Ragged))));
    let too_long = me.start_in_place(SUM, 4 << 20, |_| unreachable!());
    assert!(matches!(too_long, Err(Error::Publish(PublishError::TooLong))));

    me.start(SUM, &ONE).unwrap();
    assert!(matches!(me.start(SUM, &ONE), Err(Error::Misuse(_))));
    assert!(matches!(me.state(), Err(Error::Misuse(_))));
    assert!(matches!(me.close(), Err(Error::Misuse(_))));
    assert_eq!(me.enter().unwrap(), entry);
    assert_eq!(me.wait().unwrap().round.0, 1);

    me.close().unwrap();
    assert!(matches!(me.start(SUM, &ONE), Err(Error::Misuse(_))));
    assert!(matches!(me.enter(), Err(Error::Misuse(_))));
    assert!(me.state().is_ok());
}

#[test]
fn a_refusal_to_join_says_why() {
    let fleet = Fleet::up(2, &[]);
    let refusal = |spec| Participant::join(fleet.dir(0), &spec).err().unwrap();
    assert!(matches!(refusal(spec(3)), Error::Join(JoinError::NotInRoster)));
    assert!(matches!(
        refusal(GroupSpec::new("", MemberSet::EMPTY, 0)),
        Error::Join(JoinError::Name)
    ));
    let mut stepped = spec(2);
    stepped.step_len = 64;
    assert!(matches!(refusal(stepped), Error::Setup(_)));
    assert!(matches!(Participant::join(fleet.dir(7), &spec(1)), Err(Error::NoDaemon(_))));

    let (mut first, _other) = (join(&fleet, 0, &spec(2)), join(&fleet, 1, &spec(2).with_state(9)));
    assert!(matches!(refusal(spec(2)), Error::Join(JoinError::AlreadyJoined)));
    assert!(matches!(first.enter(), Err(Error::Refused(who)) if who.bits() == 0b10));
}

#[test]
fn the_name_is_free_as_soon_as_a_participant_is_dropped() {
    let fleet = Fleet::up(1, &["--poll=sleep"]);
    for _ in 0..200 {
        let [mut me] = founders(&fleet);
        me.start(SUM, &ONE).unwrap();
    }
}

#[test]
fn the_others_go_on_without_one_that_left_and_hand_it_the_state_when_it_returns() {
    let fleet = Fleet::up(2, &[]);
    let [mut stayer, leaver] = founders(&fleet);
    stayer.start(SUM, &ONE).unwrap();
    times_out(&mut stayer, |stayer| stayer.wait().map(drop));
    drop(leaver);
    let alone = stayer.wait().unwrap();
    assert_eq!((alone.bytes, alone.participants.bits()), (&ONE[..], 0b01));
    alone.state.copy_from_slice(b"round 1.");

    let mut newcomer = join(&fleet, 1, &spec(2));
    fleet.await_status(0, "a pair", |status| status["groups"][0]["participants"][1] == 1);
    times_out(&mut newcomer, Participant::enter);
    stayer.start(SUM, &ONE).unwrap();
    let entry = newcomer.enter().unwrap();
    assert_eq!((entry.round.0, entry.handed_over), (2, true));
    assert_eq!(newcomer.state().unwrap(), b"round 1.");
    assert_eq!(newcomer.round(SUM, &ONE).unwrap().bytes, 2i64.to_le_bytes());
}

#[test]
fn a_state_of_many_steps_arrives_whole_while_its_group_and_another_keep_changing() {
    let fleet = Fleet::up(3, &[]);
    let large = spec(1).with_state((20 << 20) + 5);
    let mut donor = join(&fleet, 0, &large);
    donor.enter().unwrap();
    fastrand::Rng::with_seed(1).fill(donor.state().unwrap());

    let mut entrant = join(&fleet, 1, &large);
    fleet.await_status(0, "a pair", |status| status["groups"][0]["participants"][1] == 1);
    donor.start(SUM, &ONE).unwrap();
    entrant.set_timeout(Some(Duration::ZERO));
    let entry = eventually("its entry", || {
        for passing in [&large, &GroupSpec::new("other", MemberSet::first(3), 8)] {
            drop(join(&fleet, 2, passing));
        }
        entrant.enter().ok()
    });
    entrant.set_timeout(Some(PATIENCE));
    assert!(entry.handed_over);
    entrant.round(SUM, &ONE).unwrap();
    assert!(donor.wait().unwrap().state == entrant.state().unwrap());
}

#[test]
fn whoever_joins_a_closing_group_starts_the_next() {
    let fleet = Fleet::up(3, &[]);
    let [mut first, mut second] = founders(&fleet);
    times_out(&mut first, Participant::close);
    fleet.await_status(1, "the barrier", |status| status["groups"][0]["owing"][0] == 1);
    let mut late = join(&fleet, 2, &spec(0));
    fleet.await_status(2, "a verdict", |status| status["groups"][0]["owing"][0] == 0);
    second.close().unwrap();
    first.close().unwrap();
    drop((first, second));
    let entry = late.enter().unwrap();
    assert_eq!((entry.round.0, entry.handed_over, entry.participants.bits()), (1, false, 0b100));
}

#[test]
fn an_evicted_participant_enters_again() {
    let mut fleet = Fleet::up(2, &["--dead-time=2s"]);
    let [mut stayer, mut sleeper] = founders(&fleet);
    fleet.signal(1, Signal::STOP);
    stayer.round(SUM, &ONE).unwrap().state.copy_from_slice(b"round 1.");
    fleet.signal(1, Signal::CONT);
    fleet.await_status(0, "a pair", |status| status["groups"][0]["participants"][1] == 1);
    assert!(matches!(sleeper.round(SUM, &ONE), Err(Error::Evicted)));
    stayer.start(SUM, &ONE).unwrap();
    assert!(sleeper.enter().unwrap().handed_over);
    assert_eq!(sleeper.state().unwrap(), b"round 1.");
}

fn is_in_the_groups_memory(bytes: &[u8]) -> bool {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.contains("mesh-group")).any(|line| {
        let mut bounds = line.split(['-', ' ']).map(|hex| usize::from_str_radix(hex, 16).unwrap());
        (bounds.next().unwrap()..bounds.next().unwrap()).contains(&bytes.as_ptr().addr())
    })
}

/// Member 1 misses round 2, and is handed its result while round 3 waits. `parts` are the stayer's in those.
fn evict_and_hand_over(fleet: &mut Fleet, stayer: &mut Participant, parts: [&[u8]; 2]) {
    fleet.signal(1, Signal::STOP);
    stayer.round(SUM, parts[0]).unwrap();
    fleet.signal(1, Signal::CONT);
    fleet.await_status(0, "a pair", |status| status["groups"][0]["participants"][1] == 1);
    stayer.start(SUM, parts[1]).unwrap();
    fleet.await_status(1, "the hand-over", |status| status["groups"][0]["round"] == 2);
}

#[test]
fn a_long_result_stays_as_it_is_through_an_eviction_and_the_hand_over_that_follows() {
    const LEN: usize = 1 << 20;
    let mut fleet = Fleet::up(2, &["--dead-time=2s"]);
    let [mut stayer, mut reader] = founders(&fleet);
    let terms = |term: i64| term.to_le_bytes().repeat(LEN / 8);
    stayer.start(SUM, &terms(1)).unwrap();
    let held = reader.round(SUM, &terms(2)).unwrap().bytes;
    assert!(is_in_the_groups_memory(held));
    stayer.wait().unwrap();

    evict_and_hand_over(&mut fleet, &mut stayer, [&terms(7), &terms(10)]);
    assert!(held == terms(3));

    assert!(matches!(reader.round(SUM, &ONE), Err(Error::Evicted)));
    reader.enter().unwrap();
    assert!(reader.round(SUM, &terms(20)).unwrap().bytes == terms(30));
}

#[test]
#[expect(unsafe_code)]
fn a_long_result_can_be_the_next_part_where_it_lies() {
    const LEN: usize = 16 << 20;
    let fleet = Fleet::up(2, &[]);
    let spec = GroupSpec::new("attached", MemberSet::first(2), LEN);
    let [mut early, mut late] = [0, 1].map(|id| join(&fleet, id, &spec));
    early.enter().and_then(|_| late.enter()).unwrap();
    let terms = |term: i64| term.to_le_bytes().repeat(LEN / 8);
    let (ones, mut result) = (terms(1), std::ptr::from_ref(&[][..]));
    for round in 1..=10 {
        early.start(SUM, &ones).unwrap();
        // SAFETY: a result is readable until its participant's next part is in.
        unsafe { foreign::start(&mut late, SUM, if round == 1 { &ones[..] } else { result }) }
            .unwrap();
        early.wait().unwrap();
        let bytes = late.wait().unwrap().bytes;
        assert!(is_in_the_groups_memory(bytes) && bytes == terms(round + 1), "round {round}");
        result = bytes;
    }
}

#[test]
#[expect(unsafe_code)]
fn blocks_that_are_taken_late_are_of_their_own_round_through_an_eviction() {
    const LEN: usize = 16 << 20;
    let mut fleet = Fleet::up(2, &["--dead-time=2s"]);
    let spec = GroupSpec::new("attached", MemberSet::first(2), LEN);
    let [mut stayer, mut reader] = [0, 1].map(|id| join(&fleet, id, &spec));
    stayer.enter().and_then(|_| reader.enter()).unwrap();
    let terms = |term: i64| term.to_le_bytes().repeat(LEN / 8);
    // So the result also goes into the mailbox.
    Memory::of(&reader).stop_borrowing();
    let mut array = terms(2);
    let place = std::ptr::from_mut(&mut array[..]);
    // SAFETY: the array is left alone until the round is finished.
    let mut early_copy =
        unsafe { EarlyCopy::start(&mut reader, SUM, place, place) }.unwrap().unwrap();
    stayer.round(SUM, &terms(1)).unwrap();
    reader.wait().unwrap();

    evict_and_hand_over(&mut fleet, &mut stayer, [&terms(7), &terms(10)]);
    early_copy.await_reply(&mut reader).unwrap();
    early_copy.finish(&reader);
    assert!(array == terms(3));
}

#[test]
fn a_daemons_death_ends_a_wait_however_short_or_long() {
    let mut fleet = Fleet::up(3, &[]);
    let [_idle, mut waiter, mut poller] = founders(&fleet);
    waiter.state().unwrap().fill(7);
    for participant in [&mut waiter, &mut poller] {
        participant.start(SUM, &ONE).unwrap();
        fleet.signal(participant.id().index(), Signal::KILL);
    }
    assert!(matches!(waiter.wait(), Err(Error::NoDaemon(_))));
    assert!(matches!(waiter.start(SUM, &ONE), Err(Error::NoDaemon(_))));
    assert_eq!(waiter.state().unwrap(), [7; 8]);
    assert!(matches!(Participant::join(fleet.dir(1), &spec(3)), Err(Error::NoDaemon(_))));
    poller.set_timeout(Some(Duration::ZERO));
    eventually("the error", || matches!(poller.wait(), Err(Error::NoDaemon(_))).then_some(()));
}
