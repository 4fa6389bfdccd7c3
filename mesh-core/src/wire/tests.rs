use core::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::limits::{MAX_FRAME, MAX_MEMBERS, MIN_FRAME};
use crate::status::{BACKEND_CPU, BACKEND_CUDA, pad};
use crate::{Capabilities, Instant, Round, RoundError, ViewId};
use crate::{Config, ElementType, Epoch, Incarnation, MemberId, Operation, Quorum, Reduction};

const ROSTER: MemberSet = MemberSet::first(3);

fn bytes(transmit: &Transmit<'_>) -> Vec<u8> {
    [transmit.head(), transmit.payload()].concat()
}

fn framed(kind: u8, head: &[u8], payload: &[u8]) -> Vec<u8> {
    let len = u16::try_from(PREFIX_LEN + head.len() + payload.len()).unwrap().to_le_bytes();
    [&len, &[kind, head.len().try_into().unwrap()], head, payload].concat()
}

fn join() -> Join {
    let mut config = Config::new(MemberId::new(2).unwrap(), 3);
    (config.nonvoters, config.quorum) = (MemberSet::from_bits(2), Quorum::Any);
    config.dead_time = Duration::from_millis(250);
    (config.max_frame, config.rounds_only) = (2000, true);
    let profile = &mut config.profile;
    (profile.cc, profile.sms, profile.sms_total, profile.blocks_per_sm) = (90, 4, 132, 2);
    (profile.backend, profile.host) = (BACKEND_CPU, pad("gpu03"));
    Join { refusal: Some(Refusal::IdTaken), ..Join::new(config, Incarnation(77), MemberId::FIRST) }
}

fn samples() -> Vec<Frame<'static>> {
    let view = ViewId { number: 9, proposer: MemberId::new(1).unwrap() };
    let (roll, set) = (Roll { view, count: 3 }, MemberSet::from_bits(0b101));
    let proposal = Proposal { number: 10, members: set, digest: 5 };
    let of = StateId { epoch: Epoch(6), completed: Round(44), donor: 2 };
    let report = Report {
        ticket: Ticket(0x101),
        standing: Standing::Doubted,
        position: Position { epoch: Epoch(6), view: 8, completed: Round(40) },
        shape: Shape {
            part_capacity: 64,
            state_len: 8,
            step_len: 128,
            period: Duration::from_micros(100),
        },
        awaited: set,
        closing: true,
        behind: true,
    };
    let large = Report { shape: Shape { state_len: 5 << 30, ..report.shape }, ..report };
    let operation = Some(Operation::AllReduce(Reduction::Max, ElementType::Bf16));
    let (to, from) = (Ticket(0x200), Ticket(0x301));
    let part = Part {
        to,
        offset: 2,
        computed: Duration::from_millis(5).into(),
        ..Part::whole(from, Round(41), operation, 6)
    };
    let outcome = Outcome {
        participants: ROSTER,
        error: Some(RoundError::Mismatch(set)),
        len: 2,
        operation: Some(Operation::Broadcast(MemberId::new(63).unwrap())),
    };
    vec![
        Frame::Beat(Beat { rounds: 12, waiting_for: Some(MemberId::FIRST), ping: Instant(4) }),
        Frame::Echo(Echo { ping: Instant(4), clock: Instant(9) }),
        Frame::Goodbye { halt: true },
        Frame::Stance(Stance {
            hears: ROSTER,
            wants: set,
            backs: ROSTER,
            proposal,
            promised: view,
            latest: view,
            lineage: 11,
            installed: true,
            remembers: true,
        }),
        Frame::View(ViewHead { id: view, members: set, lineage: 11 }, &[7; 8 * MAX_MEMBERS]),
        Frame::Report(NamedReport {
            roll,
            name: pad("group"),
            report,
            is_steady: false,
            partial: PartialState::default(),
        }),
        Frame::Roll(roll),
        Frame::Part(Stage::Part, part, b"part"),
        Frame::Part(Stage::Reduced, Part { start: 2, ..part }, b"part"),
        Frame::Handover(Handover { to, offset: 64, outcome, of: StateId::default() }, b"state"),
        Frame::Part(Stage::Part, Part::whole(from, Round(42), None, 0), b""),
        Frame::Tempo(Tempo { to, origin: u64::MAX }),
        Frame::Report(NamedReport {
            roll,
            name: pad("group"),
            report: large,
            is_steady: true,
            partial: PartialState { of, len: 9 << 29 },
        }),
        Frame::Handover(Handover { to, offset: 9 << 29, outcome, of }, b"state"),
    ]
}

#[test]
fn every_frame_reads_back_and_fits_the_least_room() {
    for frame in samples() {
        let transmit = frame.encode();
        assert_eq!(Frame::parse(&bytes(&transmit), ROSTER), Ok(Some(frame)));
        assert!(bytes(&transmit).len() <= MIN_FRAME);
        assert!(transmit.payload().is_empty() || transmit.head().len() <= DATA_HEAD_ROOM);
        assert_eq!(frame.encode_trailing().payload_trails(), matches!(frame, Frame::Part(..)));
    }
    assert_eq!(Join::parse(&bytes(&join().frame())), Ok(join()));
}

#[test]
fn a_later_releases_tail_and_kinds_are_ignored() {
    for frame in samples() {
        let transmit = frame.encode();
        let head = [&transmit.head()[PREFIX_LEN..], b"tail"].concat();
        let grown = framed(transmit.head()[2], &head, transmit.payload());
        assert_eq!(Frame::parse(&grown, ROSTER), Ok(Some(frame)));
    }
    assert_eq!(Frame::parse(&framed(200, b"head", b"payload"), ROSTER), Ok(None));
}

#[test]
fn join_begins_with_eight_words_and_without_the_eighth_means_cuda() {
    let words = [2, VERSION, 3, 90, 4, 132, 2, BACKEND_CPU].map(u32::to_le_bytes).concat();
    assert_eq!(join().frame().head()[PREFIX_LEN..][..32], words);
    let short = Join::parse(&framed(JOIN, &words[..28], &[])).unwrap();
    assert_eq!((short.config.profile.backend, short.config.profile.cc), (BACKEND_CUDA, 90));
    assert_eq!((short.config.max_frame, short.config.rounds_only), (MAX_FRAME, false));
}

#[test]
fn join_ends_with_the_capabilities_and_without_them_means_none() {
    let mut able = join();
    able.config.capabilities = Capabilities::from_bits(1 << 63 | 2);
    let head = able.frame().head()[PREFIX_LEN..].to_vec();
    let (released, capabilities) = head.split_at(151);
    assert_eq!(capabilities[..8], [2, 0, 0, 0, 0, 0, 0, 0x80]);
    assert_eq!(Join::parse(&framed(JOIN, &[&head[..], b"tail"].concat(), &[])), Ok(able));
    let short = Join::parse(&framed(JOIN, released, &[])).unwrap();
    assert_eq!(short.config.capabilities, Capabilities::NONE);
}

#[test]
fn a_member_outside_the_roster_is_malformed() {
    let stranger = Frame::Beat(Beat { waiting_for: MemberId::new(3), ..Beat::default() });
    assert_eq!(Frame::parse(&bytes(&stranger.encode()), ROSTER), Err(Malformed));
}

#[test]
fn a_lapse_is_short_by_under_a_thousandth_until_it_saturates() {
    let kept = |ns| Duration::from(Lapse::from(Duration::from_nanos(ns))).as_nanos();
    for ns in (0..42).flat_map(|bit| [(1 << bit) - 1, 1 << bit, (1 << bit) + (1 << bit) / 3]) {
        assert!((u128::from(ns - ns / 1024)..=ns.into()).contains(&kept(ns)), "{ns}");
    }
    assert_eq!(kept(u64::MAX), 2047 << 31);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn whatever_parses_encodes_to_the_same_frame(
        kind in 0..14_u8,
        head in prop::collection::vec(prop_oneof![9 => Just(0_u8), 1 => 0..8_u8], 0..160),
    ) {
        if let Ok(Some(frame)) = Frame::parse(&framed(kind, &head, b"xy"), MemberSet::first(64)) {
            let again = bytes(&frame.encode());
            prop_assert_eq!(Frame::parse(&again, MemberSet::first(64)), Ok(Some(frame)));
        }
    }
}

/// A head may grow at its end, and new kinds go after these.
#[test]
fn the_frames_of_version_1_are_read_and_written_as_ever() {
    let byte = |pair: &[u8]| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap();
    let lines = include_str!("../../../tests/data/golden/frames-1.txt").lines();
    let stored: Vec<Vec<u8>> =
        lines.map(|line| line.as_bytes().chunks(2).map(byte).collect()).collect();
    let written = [join().frame()].into_iter().chain(samples().into_iter().map(|it| it.encode()));
    for (stored, written) in stored.iter().zip(written.map(|it| bytes(&it))) {
        let [(kind, head, payload), now] = [stored, &written].map(|frame| split(frame).unwrap());
        assert_eq!((kind, head, payload), (now.0, &now.1[..head.len()], now.2));
    }
    assert_eq!((stored.len(), Join::parse(&stored[0])), (13, Ok(join())));
    for (stored, frame) in stored[1..].iter().zip(samples()) {
        assert_eq!(Frame::parse(stored, ROSTER), Ok(Some(frame)));
    }
}
