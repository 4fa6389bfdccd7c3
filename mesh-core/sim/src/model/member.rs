//! A real core, and the least participant that shows what its rounds did.

use mesh_core::limits::MIN_FRAME;
use mesh_core::{Capabilities, MemberId, MemberSet, Notice, Operation, Reduction, Round, ViewId};
use mesh_core::{Config, ElementType, Epoch, Event, GroupId, GroupSpec, Incarnation, Instant};

use super::{MEMBERS, Scenario};

/// Time stands still. What timers would do are the model's own actions.
pub(super) const NOW: Instant = Instant(1);

/// Far more than a few mishaps call for. It also keeps a flapping core's states finite.
const MOST_VIEWS: u64 = 20;

/// What a member did that others must agree with.
pub(super) enum Claim {
    Installed(ViewId, Incarnation, MemberSet),
    Stable(Epoch, Round, u64),
    Broke(&'static str),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Member {
    pub core: Core,
    group: GroupId,
    /// One in which nothing happens.
    other_group: Option<GroupId>,
    /// A digest of every result so far.
    state: u64,
    /// The epoch and the last round completed, while it is in.
    pub position: Option<(Epoch, Round)>,
    pub has_published: bool,
    last_view: u64,
}

impl Scenario {
    /// A scattered part has a shard for each member.
    fn words(&self) -> usize {
        if self.scattered { 8 * MEMBERS } else { 1 }
    }
}

fn word(state: u64, member: MemberId) -> u64 {
    state.rotate_left(7 * u32::from(member)) ^ 1 << member.index()
}

type Core = mesh_core::Core<Vec<u8>, MEMBERS, 2>;

fn join(core: &mut Core, name: &str, part_capacity: usize) -> GroupId {
    let mut spec = GroupSpec::new(name, MemberSet::first(MEMBERS), part_capacity).with_state(8);
    spec.step_len = 8 * 8 * MEMBERS;
    core.join(NOW, &spec, vec![0; spec.memory_len(MEMBERS).unwrap()]).unwrap()
}

impl Member {
    pub(super) fn start(id: MemberId, incarnation: Incarnation, scenario: &Scenario) -> Self {
        let mut config = Config::new(id, MEMBERS);
        config.capabilities = Capabilities::STEADY_GROUPS;
        let mut core = Core::new(config, incarnation, NOW);
        let group = join(&mut core, "g", 8 * scenario.words());
        Self {
            core,
            group,
            other_group: None,
            state: 0,
            position: None,
            has_published: false,
            last_view: 0,
        }
    }

    pub(super) fn rejoin(&mut self, scenario: &Scenario) {
        self.core.leave(self.group);
        self.group = join(&mut self.core, "g", 8 * scenario.words());
        (self.state, self.position, self.has_published) = (0, None, false);
    }

    pub(super) fn stray(&mut self) {
        match self.other_group.take() {
            Some(other) => drop(self.core.leave(other)),
            None => self.other_group = Some(join(&mut self.core, "other", 0)),
        }
    }

    pub(super) fn publish(&mut self, scenario: &Scenario) {
        let part = word(self.state, self.core.config().id).to_le_bytes().repeat(scenario.words());
        let sum = Operation::AllReduce(Reduction::Sum, ElementType::I64);
        let published = if scenario.scattered && self.core.config().id != MemberId::FIRST {
            self.core.publish_borrowed(NOW, self.group, sum, part)
        } else {
            self.core.publish(NOW, self.group, sum, &part).map(|()| true)
        };
        assert_eq!(published, Ok(true), "it is between two rounds, and the part is one step");
        self.has_published = true;
    }

    /// One turn of a host's loop, less the sending.
    pub(super) fn turn(&mut self, mut claim: impl FnMut(Claim)) {
        while self.core.poll_at() <= NOW {
            self.core.poll(NOW);
        }
        while let Some(event) = self.core.poll_event() {
            let Event::View { id, members } = event else { continue };
            if id.number <= std::mem::replace(&mut self.last_view, id.number) || members.len() < 2 {
                claim(Claim::Broke("a view did not ascend, or had no quorum"));
            }
            if id.number > MOST_VIEWS {
                claim(Claim::Broke("views do not come to rest"));
            }
            claim(Claim::Installed(id, self.core.incarnation(id.proposer), members));
        }
        while let Some(notice) = self.core.poll_notice(self.group) {
            self.has_published = false;
            self.take(notice, &mut claim);
        }
        if let Some(place) = self.core.state_wanted(self.group) {
            place.copy_from_slice(&self.state.to_le_bytes());
        }
    }

    fn take(&mut self, notice: Notice, claim: &mut impl FnMut(Claim)) {
        match (notice, self.position) {
            (Notice::Entered(entry), None) => {
                if entry.handed_over {
                    self.state =
                        u64::from_le_bytes(self.core.state(self.group).try_into().unwrap());
                }
                self.position = Some((entry.epoch, Round(entry.round.0 - 1)));
            }
            (Notice::Completed(done), Some((epoch, last))) => {
                let words = done.participants.iter().map(|member| word(self.state, member));
                let sum = words.fold(0, u64::wrapping_add);
                let result = self.core.result(self.group).as_chunks().0;
                if (done.epoch, done.round.0) != (epoch, last.0 + 1) {
                    claim(Claim::Broke("a round was skipped or repeated"));
                } else if result.is_empty() || result.iter().any(|&word| word != sum.to_le_bytes())
                {
                    claim(Claim::Broke("a result was not the sum of its participants' parts"));
                }
                claim(Claim::Stable(epoch, last, self.state));
                self.state = fastrand::Rng::with_seed(sum ^ done.participants.bits() << 32).u64(..);
                self.position = Some((epoch, done.round));
            }
            (Notice::Evicted, Some(_)) => self.position = None,
            _ => claim(Claim::Broke("a notice came out of turn")),
        }
    }

    pub(super) fn next_frame(&mut self, to: MemberId) -> Option<Vec<u8>> {
        let frame = self.core.poll_transmit(NOW, to, MIN_FRAME)?;
        Some([frame.head(), frame.payload()].concat())
    }
}
