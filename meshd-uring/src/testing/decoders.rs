//! Every decoder as a function of raw bytes, for the property tests and for `cargo fuzz`. None may
//! panic or hang, and what one accepts must be sound.

#![allow(missing_docs)]

use mesh_core::{Config, ElementType, GroupSpec, Incarnation, Instant, Join, MemberId, MemberSet};
use mesh_core::{Operation, Reduction};
use meshd_base::hosts;
use meshd_client::control::frame;
use meshd_node::secure::{self, Initiator, Lane, Noise, Terms};
use meshd_node::streams::Streams;
use meshd_node::{Key, Roster};

use crate::daemon::protocol::Request;
use crate::programs::table::{self, Table};

/// Pieces, each behind a byte that gives its length.
fn pieces(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (&len, rest) = bytes.split_first()?;
        let piece;
        (piece, bytes) = rest.split_at(rest.len().min(len.into()));
        Some(piece)
    })
}

/// Two real cores run rounds. Each piece changes one frame between them: its first byte says how
/// many pass untouched before that, and the rest are pairs of an offset and bits to flip.
pub fn frames(bytes: &[u8]) {
    let _ = Join::parse(bytes);
    let (ids, mut now) = ([0, 1].map(|id| MemberId::new(id).expect("a small id")), Instant(1));
    let mut spec = GroupSpec::new("g", MemberSet::first(2), 1536).with_state(8);
    spec.step_len = 1024;
    let mut members = ids.map(|id| {
        let incarnation = Incarnation(1 + id.index() as u64);
        let mut core = mesh_core::Core::<_, 3, 2>::new(Config::new(id, 3), incarnation, now);
        let group = core.join(now, &spec, vec![0; spec.memory_len(3).expect("a sound spec")]);
        (core, group.expect("a sound spec"))
    });
    let mut changes = pieces(bytes).filter_map(<[u8]>::split_first);
    let mut change = changes.next().map(|(&wait, flips)| (wait % 32, flips));
    for turn in 0..200_usize {
        let [(near, group), (far, _)] = &mut members;
        let (from, to, plain) = (near.config().id, far.config().id, turn / 16 % 2 == 1);
        if !near.linked().contains(to) || !far.linked().contains(from) {
            let _ = (near.link_up(now, &far.greeting(from)), far.link_up(now, &near.greeting(to)));
        }
        now = now + std::time::Duration::from_millis(20);
        near.poll(now);
        while near.poll_notice(*group).is_some() {
            let _ = (near.result(*group), near.part_len(*group, to), near.state(*group));
        }
        let sum = Operation::AllReduce(Reduction::Sum, ElementType::F32);
        let _ = near.publish(now, *group, [sum, Operation::AllGather][turn / 8 % 2], &[1; 1536]);
        let _ = (
            near.state_wanted(*group).is_some(),
            near.waiting_for(now),
            near.group_record(now, *group),
        );
        let poll = if plain {
            mesh_core::Core::poll_transmit_plain
        } else {
            mesh_core::Core::poll_transmit
        };
        while let Some(sent) = poll(near, now, to, 1024) {
            let payload = if sent.payload_trails() { &[] } else { sent.payload() };
            let mut frame = [sent.head(), payload].concat();
            if let Some((_, flips)) = change.take_if(|(wait, _)| *wait == 0) {
                for &[offset, bits] in flips.as_chunks().0 {
                    let at = usize::from(offset) % sent.head().len();
                    frame[at] ^= bits;
                }
                change = changes.next().map(|(&wait, flips)| (wait % 32, flips));
            } else if let Some((wait, _)) = &mut change {
                *wait -= 1;
            }
            match far.handle_frame_plain(now, from, &frame) {
                Ok(Some(mut trailer)) => {
                    let len = trailer.remaining();
                    far.handle_trailer(now, &mut trailer, |place| {
                        place.map_or(len, |place| place.len())
                    });
                }
                Ok(None) => {}
                Err(_) => far.link_down(from),
            }
        }
        members.swap(0, 1);
    }
}

const TERMS: Terms = Terms { lane: Lane::Round, plain_rounds: false };

pub fn handshake(bytes: &[u8]) {
    let key = Key::generate();
    for input in [bytes, &[b"mesh", bytes].concat()] {
        assert!(
            !matches!(secure::answer(|| Noise::responder(&key), true, input), Ok(Some(_))),
            "a hello without the key"
        );
        let answered = Initiator::hello(Noise::initiator(&key), TERMS).0.finish(input);
        assert!(!matches!(answered, Ok(Some(_))), "an answer without the key");
    }
}

pub fn records(bytes: &[u8]) {
    let key = Key::generate();
    let answer = secure::answer(
        || Noise::responder(&key),
        false,
        &Initiator::hello(Noise::initiator(&key), TERMS).1,
    );
    let mut session = answer.ok().flatten().expect("a sound hello").session;
    assert!(!matches!(session.open(&mut bytes.to_vec()), Ok(Some(_))), "a record without the key");
}

pub fn streams(bytes: &[u8]) {
    let (mut streams, peer) = (Streams::new(1), MemberId::FIRST);
    streams.meet(Instant(0), peer, Incarnation(1));
    let mut open = Vec::from_iter(streams.open(peer, false).into_iter().chain(streams.accept()));
    for frame in pieces(bytes) {
        if streams.handle_frame(peer, frame).is_err() {
            streams.link_up(peer);
        }
        open.extend(streams.accept());
        for &id in &open {
            streams.with(id, |stream| {
                (stream.write(b"some bytes"), stream.read(|bytes| bytes.len() / 2))
            });
        }
        while streams.poll_transmit(peer, 2000).is_some() {}
    }
}

pub fn control(bytes: &[u8]) {
    let _ = frame::read::<Request>(bytes);
    let _ = frame::read::<Request>(&[&bytes.len().to_le_bytes()[..4], bytes].concat()[..]);
}

pub fn table(bytes: &[u8]) {
    for input in [bytes, &[b"\x93NUMPY\x01\x00", bytes].concat()] {
        if let Ok(Table { rows, columns, values }) = table::decode(input, input.len() as u64, None)
        {
            assert!(rows * columns == values.len() && values.iter().all(|value| value.is_finite()));
        }
    }
}

pub fn hosts(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    for hosts in [hosts::parse_list(&text), hosts::parse_file(&text)].into_iter().flatten() {
        assert!(hosts.iter().all(|host| !host.name.contains(char::is_whitespace)));
        let _ = Roster::new(hosts);
    }
}

pub fn config(bytes: &[u8]) {
    let _ = crate::cli::daemon::toml_file::decode(bytes, "mesh.toml".as_ref());
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    /// Noise, mostly zeros as in a head, or the characters that our text formats are made of.
    fn input() -> impl Strategy<Value = Vec<u8>> {
        let sparse = prop_oneof![6 => Just(0_u8), 2 => 0..30_u8, 1 => any::<u8>()];
        prop_oneof![
            prop::collection::vec(any::<u8>(), 0..300),
            prop::collection::vec(sparse, 0..300),
            "([0-9]{1,3}|[-.,;:=\\[\\]{}\"'#e \t\r\n]|slots|key|Open|member){0,40}"
                .prop_map(String::into_bytes),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn no_input_breaks_a_decoder(bytes in input()) {
            use super::*;
            for decode in [frames, handshake, records, streams, control, table, hosts, config] {
                decode(&bytes);
            }
        }
    }
}
