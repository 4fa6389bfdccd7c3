use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::stream::WINDOW;
use super::*;

const PEER: MemberId = MemberId::FIRST;

/// Two members, each of which knows the other as `PEER`.
fn pair() -> [Streams; 2] {
    [(); 2].map(|()| {
        let mut streams = Streams::new(1);
        streams.meet(Instant(0), PEER, Incarnation(7));
        streams.link_up(PEER);
        streams.accept();
        streams
    })
}

fn next_frame(from: &mut Streams) -> Option<Vec<u8>> {
    let frame = from.due().contains(PEER).then(|| from.poll_transmit(PEER, 50_000))?;
    frame.map(|(head, payload)| [&head, payload].concat())
}

fn exchange([a, b]: &mut [Streams; 2]) {
    for _ in 0..3 {
        while let Some(frame) = next_frame(a) {
            b.handle_frame(PEER, &frame).unwrap();
        }
        std::mem::swap(a, b);
        while let Some(frame) = next_frame(a) {
            b.handle_frame(PEER, &frame).unwrap();
        }
        std::mem::swap(a, b);
    }
}

fn read(streams: &mut Streams, id: StreamId, into: &mut Vec<u8>) -> bool {
    let take = |bytes: &[u8]| {
        into.extend(bytes);
        bytes.len()
    };
    streams.with(id, |stream| stream.read(take)).is_some()
}

#[test]
fn a_stream_to_a_member_with_no_bulk_link_is_over_at_once() {
    let mut streams = Streams::new(1);
    streams.meet(Instant(0), PEER, Incarnation(7));
    streams.forgo(PEER);
    let id = streams.open(PEER, false).unwrap();
    assert!(streams.with(id, |_| ()).is_none() && streams.due().is_empty());

    streams.meet(Instant(0), PEER, Incarnation(8));
    let id = streams.open(PEER, false).unwrap();
    assert!(streams.with(id, |_| ()).is_some(), "a daemon has taken the id");
}

#[test]
fn a_reader_that_stops_holds_up_its_own_stream_only() {
    let mut ends = pair();
    let [stuck, other] = [(); 2].map(|()| ends[0].open(PEER, false).unwrap());
    assert_eq!(ends[0].with(stuck, |stream| stream.write(&[1; 2 * WINDOW])), Some(WINDOW));
    ends[0].with(other, |stream| stream.write(b"hello"));
    exchange(&mut ends);
    assert_eq!(ends[0].with(stuck, |stream| stream.write(b"more")), Some(0));
    let [_, far] = [(); 2].map(|()| ends[1].accept().unwrap());
    let mut got = Vec::new();
    read(&mut ends[1], far, &mut got);
    assert_eq!(got, b"hello");
}

#[test]
fn a_stream_ends_with_the_grace_period_or_the_incarnation() {
    let [mut streams, _] = pair();
    let id = streams.open(PEER, false).unwrap();
    streams.link_down(Instant(0), PEER);
    streams.expire(Instant(0) + GRACE / 2);
    assert!(streams.with(id, |_| ()).is_some());
    streams.expire(Instant(0) + GRACE);
    assert!(streams.with(id, |_| ()).is_none());

    streams.meet(Instant(0), PEER, Incarnation(8));
    assert_eq!(streams.open(PEER, false).unwrap().name, id.name);
    assert!(streams.with(id, |_| ()).is_none());
}

#[test]
fn a_patient_stream_outlasts_any_silence_at_both_ends_until_it_is_closed() {
    let mut ends = pair();
    let near = ends[0].open(PEER, true).unwrap();
    exchange(&mut ends);
    let far = ends[1].accept().unwrap();
    for (streams, id) in ends.iter_mut().zip([near, far]) {
        streams.link_down(Instant(0), id.peer);
        streams.expire(Instant(0) + 1000 * GRACE);
        assert!(streams.with(id, Stream::close).is_some());
        streams.expire(Instant(0) + 1000 * GRACE);
        assert!(streams.with(id, |_| ()).is_none());
    }
}

#[test]
fn a_member_that_takes_no_streams_resets_them() {
    let mut ends = pair();
    ends[1].arrivals = None;
    let id = ends[0].open(PEER, false).unwrap();
    exchange(&mut ends);
    assert!(ends[0].with(id, |_| ()).is_none());
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn every_byte_arrives_once_however_the_link_breaks(steps in prop::collection::vec(0..8u8, 0..200)) {
        let bytes: Vec<u8> = (0..600_000u32).flat_map(u32::to_le_bytes).collect();
        let [mut a, mut b] = pair();
        let near = a.open(PEER, false).unwrap();
        let (mut far, mut written, mut got) = (None, 0, Vec::new());
        for step in steps.into_iter().chain((0..7).cycle().take(1000)) {
            match step {
                0 => drop(a.with(near, |stream| {
                    written += stream.write(&bytes[written..]);
                    if written == bytes.len() {
                        stream.close();
                    }
                })),
                1..=3 => drop(next_frame(&mut a).map(|frame| b.handle_frame(PEER, &frame).unwrap())),
                4 => drop(next_frame(&mut b).map(|frame| a.handle_frame(PEER, &frame).unwrap())),
                5 | 6 => {
                    far = far.or_else(|| b.accept());
                    far.map(|far| read(&mut b, far, &mut got));
                }
                _ => for end in [&mut a, &mut b] {
                    next_frame(end);
                    end.link_up(PEER);
                },
            }
        }
        prop_assert!(got == bytes);
        prop_assert!(a.with(near, |_| ()).is_none() && !read(&mut b, far.unwrap(), &mut got));
    }
}
