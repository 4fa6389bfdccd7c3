//! A pair's long all-reduce, in which the peer's pieces of a sum are received straight into the result.

use fastrand::Rng;
use mesh_core::limits::MIN_FRAME;
use mesh_core::{Config, ElementType, GroupId, GroupSpec, Incarnation, Instant, MemberSet};
use mesh_core::{Notice, Operation, Reduction};
use mesh_sim::id;

const NOW: Instant = Instant(1);
const LEN: usize = 32 << 10;

struct Pair {
    members: [(mesh_core::Core<Vec<u8>, 2, 1>, GroupId); 2],
    random: Rng,
    /// Where the first member was told to put each run of bytes.
    places: Vec<*const u8>,
}

impl Pair {
    fn new(seed: u64, step_len: usize) -> Self {
        let mut spec = GroupSpec::new("g", MemberSet::first(2), LEN);
        spec.step_len = step_len;
        let members = [0, 1].map(|at| {
            let mut core = mesh_core::Core::new(Config::new(id(at), 2), Incarnation(1), NOW);
            let group = core.join(NOW, &spec, vec![0; spec.memory_len(2).unwrap()]).unwrap();
            (core, group)
        });
        let mut pair = Self { members, random: Rng::with_seed(seed), places: Vec::new() };
        pair.link();
        while pair.carry(0, false) | pair.carry(1, false) {}
        for (core, group) in &mut pair.members {
            assert!(matches!(core.poll_notice(*group), Some(Notice::Entered(_))));
        }
        pair
    }

    fn link(&mut self) {
        for near in 0..2 {
            let join = self.members[1 - near].0.greeting(id(near));
            self.members[near].0.link_up(NOW, &join).unwrap();
        }
    }

    /// One frame, with its trailer in runs of any length. Says whether there was one.
    fn carry(&mut self, from: usize, may_break: bool) -> bool {
        self.members.iter_mut().for_each(|(core, _)| _ = core.poll(NOW));
        let [(near, _), (far, _)] = self.members.get_disjoint_mut([from, 1 - from]).unwrap();
        let room = self.random.usize(MIN_FRAME..4096);
        let Some(frame) = near.poll_transmit_plain(NOW, id(1 - from), room) else { return false };
        let mut rest = frame.payload();
        if !frame.payload_trails() {
            far.handle_frame(NOW, id(from), &[frame.head(), rest].concat()).unwrap();
            return true;
        }
        let mut trailer = far.handle_frame_plain(NOW, id(from), frame.head()).unwrap();
        while let Some(trailer) = trailer.as_mut().filter(|it| it.remaining() > 0) {
            let breaks = may_break && self.random.u8(..30) == 0;
            let run = rest.split_off(..rest.len().min(self.random.usize(1..8192))).unwrap();
            let is_repeat = far.is_repeat(trailer);
            far.handle_trailer(NOW, trailer, |place| {
                if let Some(place) = place {
                    self.places.extend((from == 1).then_some(place.as_ptr()));
                    if !is_repeat {
                        // As a cipher may leave it, before it finds that the tag is wrong.
                        place.fill(0xee);
                    }
                    place[..run.len()].copy_from_slice(run);
                }
                run.len()
            });
            if breaks {
                self.link();
                break;
            }
        }
        true
    }

    /// Each member publishes its steps at random moments.
    fn run(&mut self, operation: Operation, parts: &[Vec<u8>; 2]) -> [&[u8]; 2] {
        let mut is_published = [false; 2];
        for _ in 0..10_000 {
            let at = self.random.usize(..2);
            let (core, group) = &mut self.members[at];
            if !is_published[at] && self.random.bool() {
                let read = |from: usize, place: &mut [u8]| {
                    place.copy_from_slice(&parts[at][from..][..place.len()]);
                };
                is_published[at] = core.publish_step(NOW, *group, operation, LEN, read).unwrap();
            }
            self.carry(at, true);
            if self.members.iter().all(|(core, group)| core.peek_notice(*group).is_some()) {
                break;
            }
        }
        self.members.each_mut().map(|(core, group)| {
            assert!(matches!(core.poll_notice(*group), Some(Notice::Completed(_))));
            core.result(*group)
        })
    }
}

#[test]
fn it_has_the_bits_of_a_short_one_however_it_is_cut_or_broken() {
    let mut in_result = 0;
    for seed in 0..20 {
        let (mut whole, mut scattered) = (Pair::new(seed, 4 * LEN), Pair::new(seed, LEN / 8));
        for &element in ElementType::ALL {
            for &reduction in Reduction::ALL {
                let mut parts = [vec![0; LEN], vec![0; LEN]];
                parts.iter_mut().for_each(|part| whole.random.fill(part));
                let operation = Operation::AllReduce(reduction, element);
                let wanted = whole.run(operation, &parts);
                let got = scattered.run(operation, &parts);
                assert!(got == wanted, "seed {seed}: {reduction:?} of {element:?}");

                let own_shard = got[0][..LEN / 2].as_ptr_range();
                in_result += scattered.places.drain(..).filter(|it| own_shard.contains(it)).count();
            }
        }
    }
    assert!(in_result > 100, "only {in_result} runs went into the result");
}
