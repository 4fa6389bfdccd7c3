//! A borrowed part that its owner keeps changing, as a participant may in its mailbox.

use std::cell::Cell;
use std::rc::Rc;

use fastrand::Rng;
use mesh_core::limits::MIN_FRAME;
use mesh_core::{Config, ElementType, GroupId, GroupSpec, Incarnation, Instant, MemberSet};
use mesh_core::{Notice, Operation, Reduction};
use mesh_sim::id;

const NOW: Instant = Instant(1);
const LEN: usize = 12 << 10;
const VERSIONS: u8 = 7;

enum Memory {
    Own(Vec<u8>),
    /// Every byte of a version is its number.
    Changing(Vec<Vec<u8>>, Rc<Cell<u8>>),
}

impl AsRef<[u8]> for Memory {
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Own(bytes) => bytes,
            Self::Changing(versions, current) => &versions[usize::from(current.get())],
        }
    }
}

impl AsMut<[u8]> for Memory {
    fn as_mut(&mut self) -> &mut [u8] {
        let Self::Own(bytes) = self else { panic!("a borrowed part is only read") };
        bytes
    }
}

struct Fleet {
    members: Vec<(mesh_core::Core<Memory, 3, 1>, GroupId)>,
    random: Rng,
}

impl Fleet {
    fn new(seed: u64, size: usize) -> Self {
        let mut spec = GroupSpec::new("g", MemberSet::first(size), LEN);
        spec.step_len = LEN / 3;
        let start = |at| {
            let mut core = mesh_core::Core::new(Config::new(id(at), size), Incarnation(1), NOW);
            let memory = Memory::Own(vec![0; spec.memory_len(size).unwrap()]);
            let group = core.join(NOW, &spec, memory).unwrap();
            (core, group)
        };
        let mut fleet =
            Self { members: (0..size).map(start).collect(), random: Rng::with_seed(seed) };
        for far in 0..size {
            (0..far).for_each(|near| fleet.link([near, far]));
        }
        for notice in fleet.run(|_| {}) {
            assert!(matches!(notice, Notice::Entered(_)));
        }
        fleet
    }

    /// What was under way between them is sent again.
    fn link(&mut self, ends: [usize; 2]) {
        let [(near, _), (far, _)] = self.members.get_disjoint_mut(ends).unwrap();
        near.link_up(NOW, &far.greeting(id(ends[0]))).unwrap();
        far.link_up(NOW, &near.greeting(id(ends[1]))).unwrap();
    }

    fn two(&mut self) -> [usize; 2] {
        let (size, first) = (self.members.len(), self.random.usize(..self.members.len()));
        [first, (first + self.random.usize(1..size)) % size]
    }

    /// Carries frames until each member has a notice, and calls `meddle` before each.
    fn run(&mut self, mut meddle: impl FnMut(&mut Self)) -> Vec<Notice> {
        for _ in 0..100_000 {
            if self.members.iter().all(|(core, group)| core.peek_notice(*group).is_some()) {
                break;
            }
            meddle(self);
            let ([from, to], room) = (self.two(), self.random.usize(MIN_FRAME..4096));
            let [(near, _), (far, _)] = self.members.get_disjoint_mut([from, to]).unwrap();
            near.poll(NOW);
            if let Some(frame) = near.poll_transmit(NOW, id(to), room) {
                far.handle_frame(NOW, id(from), &[frame.head(), frame.payload()].concat()).unwrap();
            }
        }
        self.members.iter_mut().map(|(core, group)| core.poll_notice(*group).unwrap()).collect()
    }

    /// The first member's part changes before each frame, and the others' are zeros.
    fn round(&mut self, operation: Operation) -> Vec<&[u8]> {
        let (current, mut is_published) = (Rc::new(Cell::new(0)), [false; 3]);
        let notices = self.run(|fleet| {
            current.set(fleet.random.u8(..VERSIONS));
            let ends @ [at, _] = fleet.two();
            if fleet.random.u8(..50) == 0 {
                fleet.link(ends);
            } else if !is_published[at] {
                let versions = (0..VERSIONS).map(|version| vec![version; LEN]).collect();
                let part = match at {
                    0 => Memory::Changing(versions, current.clone()),
                    _ => Memory::Own(vec![0; LEN]),
                };
                let (core, group) = &mut fleet.members[at];
                is_published[at] = core.publish_borrowed(NOW, *group, operation, part).unwrap();
            }
        });
        for notice in notices {
            assert!(matches!(notice, Notice::Completed(it) if it.error.is_none()), "{notice:?}");
        }
        self.members.iter().map(|(core, group)| core.result(*group)).collect()
    }
}

#[test]
fn all_members_get_the_same_result_through_broken_links() {
    let sum = Operation::AllReduce(Reduction::Sum, ElementType::I32);
    for seed in 0..100 {
        let mut fleet = Fleet::new(seed, 2 + usize::from(seed % 2 == 1));
        let mut mixtures = 0;
        for operation in [Operation::AllGather, sum].repeat(3) {
            let results = fleet.round(operation);
            assert!(results.iter().all(|it| *it == results[0]), "seed {seed}: {operation:?}");
            mixtures += usize::from(results[0][..LEN].iter().any(|&byte| byte != results[0][0]));
        }
        assert!(mixtures >= 4, "seed {seed}: the part was hardly read while it changed");
    }
}
