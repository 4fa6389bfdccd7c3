//! Every rank's plan, carried out in one thread through queues that hold no more than a fifo is sure to.

#![allow(unsafe_code)]

use std::collections::HashMap;

use fastrand::Rng;
use meshd_base::fifo;

use super::*;
use crate::ranks::peers::MAX_PAYLOAD;
use crate::ranks::{Call, Element, Reduction, reduce};

const SUM: (Reduction, Element) = (Reduction::Sum, Element::F32);

/// Its sums depend on their order.
fn numbers(random: &mut Rng, count: usize) -> Vec<u8> {
    let pattern: Vec<_> = (0..251).flat_map(|_| (random.f32() * 1e3).to_le_bytes()).collect();
    let mut bytes = pattern.repeat(count.div_ceil(251));
    bytes.truncate(4 * count);
    bytes
}

/// Over each member's ranks in order, and then over the members in order.
fn sum(members: &[u8], parts: &[&[u8]]) -> Vec<u8> {
    let add = |mut total: Vec<u8>, part: Vec<u8>| {
        reduce::combine(SUM.0, SUM.1, &mut total, &part);
        total
    };
    let of_member = |id| {
        members
            .iter()
            .zip(parts)
            .filter(|(it, _)| **it == id)
            .map(|(_, it)| it.to_vec())
            .reduce(add)
    };
    (0..64).filter_map(of_member).reduce(add).unwrap()
}

fn run(members: &[u8], calls: Vec<Call<'_>>) {
    let start = |(me, mut call): (usize, Call<'_>)| {
        call.prepare(me, members.len()).unwrap();
        let layout = Layout::new(me, members);
        (Plan::new(&layout, call.operation, &call.inputs, &call.outputs), layout)
    };
    let mut ranks: Vec<_> = calls.into_iter().enumerate().map(start).collect();
    let mut fifos = Fifos::new();
    while !ranks.is_empty() {
        let mut has_moved = false;
        ranks.retain_mut(|(plan, layout)| {
            loop {
                match plan.steps.front().copied() {
                    Some(step) if take(step, layout.me, &mut fifos) => _ = plan.steps.pop_front(),
                    Some(_) => return true,
                    None if !plan.extend(layout) => {
                        has_moved = true;
                        return false;
                    }
                    None => {}
                }
                has_moved = true;
            }
        });
        assert!(has_moved, "a deadlock on {members:?}");
    }
    assert!(fifos.values().all(VecDeque::is_empty));
}

/// Whether a fifo is sure to hold so much, whatever its reader has consumed and not yet told of.
fn fits(len: usize) -> bool {
    len as u64 + fifo::NOTICE_STEP <= fifo::CAPACITY as u64
}

/// In a fifo, with the fragments' heads.
fn room_for(len: usize) -> usize {
    len.next_multiple_of(ALIGNMENT) + len.div_ceil(MAX_PAYLOAD).max(1) * HEAD_LEN
}

/// With more shards a send may find no room. Its rank then sets the other's fragments aside.
#[test]
fn three_pieces_of_up_to_4096_shards_fit_in_a_fifo() {
    for shards in 1..=4096 {
        assert!(fits(3 * shards * room_for(shard_piece_len(shards))), "{shards} shards");
    }
}

type Fifos = HashMap<[usize; 2], VecDeque<(Vec<u8>, usize)>>;

fn take(step: Step, me: usize, fifos: &mut Fifos) -> bool {
    // SAFETY: the test keeps the calls' memory, and no step's two spans overlap.
    let memory = |span: Span| unsafe { &mut *span.bytes() };
    match step {
        Step::Send { to, bytes, total } => {
            let fifo = fifos.entry([me, to]).or_default();
            let held: usize = fifo.iter().map(|(bytes, _)| room_for(bytes.len())).sum();
            if !fits(held + room_for(bytes.len)) {
                return false;
            }
            fifo.push_back((memory(bytes).to_vec(), total));
        }
        Step::Receive { from, into, total, reduces } => {
            let Some((bytes, theirs)) = fifos.entry([from, me]).or_default().pop_front() else {
                return false;
            };
            assert_eq!((bytes.len(), theirs), (into.len, total));
            if reduces {
                reduce::combine(SUM.0, SUM.1, memory(into), &bytes);
            } else {
                memory(into).copy_from_slice(&bytes);
            }
        }
        Step::Copy { from, into } => memory(into).copy_from_slice(memory(from)),
        Step::Reduce { from, into } => reduce::combine(SUM.0, SUM.1, memory(into), memory(from)),
        Step::Complete(_) => {}
        Step::ReceiveMessage(_) => unreachable!("these are collectives"),
    }
    true
}

/// Placements of ranks, each with a number of elements for every rank.
fn cases() -> impl Iterator<Item = (Vec<u8>, usize, Rng)> {
    let mut random = Rng::with_seed(7);
    let small = (0..150).map(move |_| {
        let members = (0..random.usize(1..10)).map(|_| random.u8(..4)).collect();
        (members, random.choice([0, 1, 17, 700]).unwrap(), random.fork())
    });
    let large = [vec![0, 1], vec![0, 0], vec![0, 1, 2], vec![1, 0, 1, 1, 0]];
    small.chain(large.map(|members| (members, PIECE + 3, Rng::with_seed(8))))
}

#[test]
fn reductions_run_over_a_members_ranks_and_then_over_the_members() {
    for (members, count, mut random) in cases() {
        let (size, root) = (members.len(), random.u32(..u32::try_from(members.len()).unwrap()));
        let inputs: Vec<_> = (0..size).map(|_| numbers(&mut random, count * size)).collect();
        let wanted = sum(&members, &inputs.iter().map(Vec::as_slice).collect::<Vec<_>>());

        let mut data = inputs.clone();
        run(&members, data.iter_mut().map(|it| Call::all_reduce(it, SUM.0, SUM.1)).collect());
        assert!(data.iter().all(|it| *it == wanted), "{members:?}");

        let (mut data, mut after) = (inputs.clone(), inputs.clone());
        run(&members, data.iter_mut().map(|it| Call::reduce(it, SUM.0, SUM.1, root)).collect());
        after[root as usize] = wanted.clone();
        assert!(data == after, "{members:?}");

        let mut outputs = vec![vec![0; 4 * count]; size];
        let pairs = inputs.iter().zip(&mut outputs);
        run(&members, pairs.map(|(it, to)| Call::reduce_scatter(it, to, SUM.0, SUM.1)).collect());
        assert!(outputs.concat() == wanted, "{members:?}");
    }
}

#[test]
fn parts_arrive_where_they_belong() {
    for (members, count, mut random) in cases() {
        let (size, root) = (members.len(), random.u32(..u32::try_from(members.len()).unwrap()));
        let parts: Vec<_> = (0..size).map(|_| numbers(&mut random, count)).collect();
        let (whole, blank) = (parts.concat(), vec![vec![0; 4 * count * size]; size]);
        run(&members, (0..size).map(|_| Call::barrier()).collect());

        let mut data = parts.clone();
        run(&members, data.iter_mut().map(|it| Call::broadcast(it, root)).collect());
        assert!(data.iter().all(|it| *it == parts[root as usize]));

        let mut outputs = blank.clone();
        run(
            &members,
            parts.iter().zip(&mut outputs).map(|(it, to)| Call::all_gather(it, to)).collect(),
        );
        assert!(outputs.iter().all(|it| *it == whole));

        let mut outputs = blank;
        run(
            &members,
            parts.iter().zip(&mut outputs).map(|(it, to)| Call::gather(it, to, root)).collect(),
        );
        run(
            &members,
            outputs.iter().zip(&mut data).map(|(it, to)| Call::scatter(it, to, root)).collect(),
        );
        assert!(outputs[root as usize] == whole && data == parts);
    }
}

#[test]
fn an_all_to_all_takes_uneven_parts() {
    for (members, count, mut random) in cases() {
        let mut part = |_| {
            let count = random.usize(..=count);
            numbers(&mut random, count)
        };
        let sent: Vec<Vec<_>> =
            members.iter().map(|_| members.iter().map(&mut part).collect()).collect();
        let column = |to: usize| sent.iter().map(|row| row[to].clone()).collect::<Vec<_>>();
        let wanted: Vec<_> = (0..members.len()).map(column).collect();
        let mut outputs = wanted.clone();
        outputs.iter_mut().flatten().for_each(|part| part.fill(0));
        let calls = sent.iter().zip(&mut outputs).map(|(inputs, outputs)| {
            Call::all_to_all(
                inputs.iter().map(Vec::as_slice),
                outputs.iter_mut().map(Vec::as_mut_slice),
            )
        });
        run(&members, calls.collect());
        assert!(outputs == wanted);
    }
}
