//! Periods, deadlines, and who is named as late.
//!
//! A busy machine can make anyone late, so only the participant that a test holds up has a deadline.

use std::time::{Duration, Instant};

use meshd_uring::attached::Participant;
use meshd_uring::status::Block;
use meshd_uring::{Config, Error, GroupSpec, MemberSet, Node, OnLate, Operation, RoundError};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::attached::{ONE, SUM, join, member};
use crate::fleet::Fleet;
use crate::own_code::COUNTER;
use crate::process::{PATIENCE, children, eventually, run, signal};

const MS: Duration = Duration::from_millis(1);
const BOTH: MemberSet = MemberSet::first(2);
const FIRST: MemberSet = MemberSet::first(1);

fn spec() -> GroupSpec<'static> {
    GroupSpec::new("timed", BOTH, 2 << 20).with_state(8)
}

fn ask_to_enter(participant: &mut Participant) {
    participant.set_timeout(Some(Duration::ZERO));
    assert!(matches!(participant.enter(), Ok(_) | Err(Error::TimedOut)));
    participant.set_timeout(Some(PATIENCE));
}

fn pair(fleet: &Fleet, specs: [GroupSpec<'_>; 2]) -> [Participant; 2] {
    let mut pair = [0, 1].map(|id| join(fleet, id, &specs[id]));
    pair.iter_mut().for_each(ask_to_enter);
    pair.iter_mut().for_each(|participant| _ = participant.enter().unwrap());
    pair
}

fn missed(fleet: &Fleet, at: usize) -> Value {
    let status = fleet.await_status(at, "tails", |status| status["tails"][0].is_object());
    let late = status["tails"].as_array().unwrap().iter().find(|tail| tail["member"] == 1);
    late.unwrap()["missed"].clone()
}

#[test]
fn a_skipped_participant_gets_every_result_and_returns() {
    let fleet = Fleet::up(2, &[]);
    let paced = spec().with_period(MS);
    let [mut punctual, mut late] = pair(&fleet, [paced, paced.with_deadline(MS / 2, OnLate::Skip)]);
    // The largest are reduced in shards, of which the late one's daemon still has one.
    let request = |round: u8| match round % 5 {
        0 => (SUM, vec![round; 1 << 20]),
        1 => (Operation::AllGather, vec![round; round.into()]),
        _ => (SUM, vec![round; 8]),
    };
    for round in 1..=50 {
        let (operation, part) = request(round);
        let outcome = punctual.round(operation, &part).unwrap();
        assert!((outcome.participants, outcome.bytes) == (FIRST, &part));
    }
    // The first round after an entry is not counted.
    assert_eq!(missed(&fleet, 0), 49);

    for round in 1..=49 {
        let (operation, part) = request(round);
        let outcome = late.round(operation, &vec![0; part.len()]).unwrap();
        assert!(
            (outcome.round.0, outcome.participants, outcome.bytes) == (round.into(), FIRST, &part)
        );
        assert_eq!(outcome.part(member(0)).is_some(), operation == Operation::AllGather);
        assert!(late.is_behind());
    }
    let unlike = late.round(SUM, &ONE).map(drop);
    assert!(matches!(unlike, Err(Error::Round(RoundError::Mismatch(set))) if set == BOTH - FIRST));
    assert!(!late.is_behind());
    eventually("its return", || {
        late.start(SUM, &ONE).unwrap();
        let participants = punctual.round(SUM, &ONE).unwrap().participants;
        assert_eq!(late.wait().unwrap().participants, participants);
        (participants == BOTH).then_some(())
    });
}

#[test]
fn one_that_is_dropped_or_too_far_behind_enters_again_with_the_state() {
    let fleet = Fleet::up(2, &[]);
    for (on_late, kept_results) in [(OnLate::Drop, 0), (OnLate::Skip, 15)] {
        let [mut punctual, mut late] = pair(&fleet, [spec(), spec().with_deadline(MS, on_late)]);
        let part = vec![1; 2 << 20];
        for _ in 0..20 {
            assert_eq!(punctual.round(SUM, &part).unwrap().participants, FIRST);
        }
        let results = std::iter::from_fn(|| match late.round(SUM, &part) {
            Err(Error::Evicted) => None,
            outcome => Some(outcome.unwrap().round.0),
        });
        assert!(results.eq(1..=kept_results));

        ask_to_enter(&mut late);
        fleet.await_status(0, "its entry", |status| status["groups"][0]["participants"][1] == 1);
        punctual.state().unwrap().copy_from_slice(b"the news");
        punctual.start(SUM, &ONE).unwrap();
        assert_eq!(late.enter().unwrap().round.0, 21);
        assert_eq!(late.state().unwrap(), b"the news");
    }
}

#[test]
fn an_absence_does_not_go_on_past_a_new_entry() {
    let fleet = Fleet::up(2, &[]);
    let [mut punctual, mut late] = pair(&fleet, [spec(), spec().with_deadline(MS, OnLate::Skip)]);
    let part = vec![1; 2 << 20];
    for _ in 0..20 {
        punctual.round(SUM, &part).unwrap();
    }
    eventually("its eviction", || late.round(SUM, &part).err());
    let late_tail = || fleet.await_status(0, "a status", |_| true)["tails"][1].clone();
    let before = late_tail();

    ask_to_enter(&mut late);
    fleet.await_status(0, "its entry", |status| status["groups"][0]["participants"][1] == 1);
    assert_eq!(punctual.round(SUM, &ONE).unwrap().participants, FIRST);
    let after = late_tail();
    assert_eq!(after["missed"], before["missed"].as_u64().unwrap() + 1);
    assert!(after["worst_round"] == 21 || after["worst_us"] == before["worst_us"], "{after}");
}

#[test]
fn no_round_comes_before_its_start_and_all_need_one_period() {
    let fleet = Fleet::up(2, &[]);
    let began = Instant::now();
    let [mut first, mut second] = pair(&fleet, [spec().with_period(20 * MS); 2]);
    for round in 0..10 {
        // One waits for the start itself, and the other leaves that to its daemon.
        second.start(SUM, &ONE).unwrap();
        first.await_start().unwrap();
        assert!(began.elapsed() >= round * 20 * MS);
        first.round(SUM, &ONE).unwrap();
        second.wait().unwrap();
    }
    drop(second);
    let began = Instant::now();
    let mut alone = GroupSpec::new("alone", BOTH - FIRST, 8).with_period(20 * MS);
    let mut held = join(&fleet, 1, &alone);
    held.enter().unwrap();
    (0..4).for_each(|_| _ = held.round(SUM, &ONE).unwrap());
    assert!(began.elapsed() >= 60 * MS);
    let refusal = join(&fleet, 1, &spec().with_period(MS)).enter().unwrap_err();
    assert!(refusal.to_string().contains("period"), "{refusal}");

    alone.participants = FIRST;
    let (mut node, began) = (Node::start(&Config::default()).unwrap(), Instant::now());
    assert!(node.join(&alone.with_deadline(MS, OnLate::Skip)).is_err());
    let mut group = node.join(&alone).unwrap();
    node.enter(&mut group).unwrap();
    (0..4).for_each(|_| _ = node.round(&mut group, SUM, &ONE).unwrap());
    assert!(began.elapsed() >= 60 * MS);
    let mut trace = Vec::new();
    node.write_trace(&mut trace).unwrap();
    let trace: Value = serde_json::from_slice(&trace).unwrap();
    assert_eq!(trace["traceEvents"].as_array().unwrap().last().unwrap()["args"]["round"], 4);
}

#[test]
fn one_late_round_in_ten_thousand_is_named_after_it_has_left_the_recorder() {
    const LATE_ROUND: u64 = 3210;
    let fleet = Fleet::up(2, &[]);
    // On a busy machine the delay must grow until no other round comes near it.
    let mut delay = 5 * MS;
    let name = eventually("a run with one late round", || {
        let name = format!("after {delay:?}");
        let [mut first, mut second] = pair(&fleet, [GroupSpec::new(&name, BOTH, 8); 2]);
        let (mut longest_other, mut last_end) = (Duration::ZERO, Instant::now());
        for round in 1..=10_000 {
            first.start(SUM, &ONE).unwrap();
            if round == LATE_ROUND {
                fleet.await_status(1, "the first part", |it| it["groups"][0]["owing"][0] == 1);
                std::thread::sleep(delay);
            }
            second.round(SUM, &ONE).unwrap();
            first.wait().unwrap();
            let took = std::mem::replace(&mut last_end, Instant::now()).elapsed();
            longest_other =
                longest_other.max(if round == LATE_ROUND { Duration::ZERO } else { took });
        }
        let stands_out = 2 * longest_other < delay;
        delay = delay.max(4 * longest_other);
        stands_out.then_some(name)
    });

    for at in 0..2 {
        let status = fleet.await_status(at, "the end", |status| status["groups"][0].is_null());
        let tail = &status["tails"][1];
        assert_eq!([&tail["group"], &tail["ended"]], [&name.as_str().into(), &Value::from(true)]);
        assert_eq!([&tail["member"], &tail["rounds"], &tail["worst_round"]], [1, 9999, LATE_ROUND]);
        assert!(tail["worst_computing_us"].as_f64().unwrap() > 4990.0);
        let block = Block::open(fleet.dir(at)).unwrap().read().unwrap();
        assert_eq!(block.tails[1].histogram.iter().sum::<u64>(), 9999);
    }
    let shown = run(fleet.mesh(0).args(["status", "--reset"])).success();
    assert!(shown.contains(&format!("in round {LATE_ROUND}, computing")), "{shown}");
    fleet.await_status(0, "the reset", |status| status["tails"][0].is_null());

    let traced = run(fleet.mesh(0).args(["trace", &name]));
    assert!(
        traced.stderr.contains(&format!("member 1 in round {LATE_ROUND}")),
        "{}",
        traced.stderr
    );
    let trace: Value = serde_json::from_str(&traced.success()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap().iter();
    let mut slices =
        events.filter(|event| event["args"]["round"] == LATE_ROUND && event["pid"] == 2);
    assert!(slices.any(|slice| slice["name"] == "compute" && slice["dur"].as_f64() > Some(4990.0)));
    run(fleet.mesh(0).args(["trace", "other"])).refusal(1, &["no rounds"]);
}

#[test]
fn the_others_do_not_count_a_newcomers_first_round() {
    let fleet = Fleet::up(2, &[]);
    let spec = GroupSpec::new("timed", FIRST, 8).with_state(8);
    let mut founder = join(&fleet, 0, &spec);
    founder.enter().unwrap();
    founder.round(SUM, &ONE).unwrap();
    let mut newcomer = join(&fleet, 1, &spec);
    ask_to_enter(&mut newcomer);
    fleet.await_status(0, "the newcomer", |it| it["groups"][0]["participants"] == json!([0, 1]));
    for _ in 0..3 {
        founder.start(SUM, &ONE).unwrap();
        newcomer.enter().unwrap();
        newcomer.round(SUM, &ONE).unwrap();
        founder.wait().unwrap();
    }
    let status = fleet.await_status(0, "the rounds", |it| it["tails"][0]["rounds"] == 3);
    assert_eq!(status["tails"][1]["rounds"], 2, "{status}");
}

#[test]
fn a_paused_daemon_shows_its_own_stall() {
    let mut fleet = Fleet::up(1, &[]);
    fleet.signal(0, Signal::STOP);
    eventually("its block to age", || {
        let block = std::fs::read(fleet.dir(0).join("status")).unwrap();
        let heartbeat = Duration::from_nanos(u64::from_le_bytes(*block[0x20..].first_chunk()?));
        let now = Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::Monotonic));
        (now.ok()? > heartbeat + 500 * MS).then_some(())
    });
    fleet.signal(0, Signal::CONT);
    fleet.await_status(0, "the stall", |status| status["worst_stall_us"].as_f64() > Some(2e5));
}

#[test]
fn a_member_that_was_out_at_the_end_takes_the_others_output_and_does_not_go_on_alone() {
    let mut fleet = Fleet::up(2, &[]);
    let start = ["start", COUNTER, "--sms=1", "--period=1ms", "--deadline=2s", "--on-late=drop"];
    fleet.program(0, &start).success();
    let runner = children(fleet.process(1).pid()).into_iter().flat_map(children).next().unwrap();
    let steps = fleet.await_mark(0, 1000.0);
    // Far more than pass before the pause.
    fleet.program(0, &["set", "counter", &format!("steps={}", steps + 4000.0)]).success();
    signal(runner, Signal::STOP);
    eventually("the other's end", || {
        fleet.await_status(0, "it", |_| true)["groups"][0].is_null().then_some(())
    });
    let rounds =
        |fleet: &Fleet| fleet.await_status(1, "it", |_| true)["tails"][1]["rounds"].clone();
    let before = rounds(&fleet);
    signal(runner, Signal::CONT);
    fleet.await_program(1, &["done"; 2]);
    assert_eq!((fleet.await_mark(1, 1000.0), rounds(&fleet)), (steps + 4000.0, before));
}

#[test]
fn a_program_goes_on_while_one_member_is_paused_and_loses_no_step_or_change() {
    // Were the others dropped by chance at the pause, they would have to wait for the paused one's state.
    for (on_late, deadline) in
        [("--on-late=skip", "--deadline=500us"), ("--on-late=drop", "--deadline=2s")]
    {
        let mut fleet = Fleet::up(3, &[]);
        let start = ["start", COUNTER, "--sms=1", "--period=1ms", deadline, on_late];
        fleet.program(0, &start).success();
        let agents = children(fleet.process(2).pid());
        let runner = agents.into_iter().flat_map(children).next().unwrap();
        let before = fleet.await_mark(0, 1000.0);

        signal(runner, Signal::STOP);
        let round = |status: &Value| status["groups"][0]["round"].as_u64().unwrap();
        let first = round(&fleet.await_status(0, "a round", |_| true));
        fleet.await_status(0, "rounds without it", |status| round(status) > first + 50);
        let is_named = |tail: &Value| tail["member"] == 2 && tail["missed"].as_u64() > Some(0);
        fleet
            .await_status(2, "its name", |it| it["tails"].as_array().unwrap().iter().any(is_named));
        signal(runner, Signal::CONT);

        // A member that is dropped just then makes a change fail, as one that joins does.
        eventually("a change", || {
            (fleet.program(1, &["set", "counter", "add=5"]).code == Some(0)).then_some(())
        });
        assert!(fleet.await_mark(2, 1005.0) > before);
        fleet.await_program(0, &["running"; 3]);
    }
}
