//! One state of the model, and what each action makes of it.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use mesh_core::{Epoch, Incarnation, MemberId, MemberSet, Round, ViewId};

use super::member::{Claim, Member, NOW};
use super::{MEMBERS, Mishap, Scenario};
use crate::id;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Deliver {
        from: MemberId,
        to: MemberId,
    },
    Publish(MemberId),
    Kill(MemberId),
    Restart(MemberId),
    Rejoin(MemberId),
    Stray(MemberId),
    /// The first gives the second up, as after a silence or a refusal. What was on its way is lost.
    GiveUp(MemberId, MemberId),
    /// A new connection, in place of any other and of all that was in it.
    Link(MemberId, MemberId),
}

type Wire = VecDeque<Arc<[u8]>>;

/// States share the members that an action left alone, and hash each once.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Shared(Arc<Member>, u64);

impl Hash for Shared {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.1.hash(hasher);
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Fleet {
    members: [Option<Shared>; MEMBERS],
    /// By sender and receiver: the frames on their way, if the receiver still reads them.
    wires: [[Option<Wire>; MEMBERS]; MEMBERS],
    /// How many of the scenario's mishaps have happened.
    pub(super) mishaps: usize,
    views: BTreeMap<(ViewId, u64), MemberSet>,
    stable: BTreeMap<(Epoch, Round), u64>,
    pub(super) broken: Option<&'static str>,
}

fn everyone() -> impl Iterator<Item = MemberId> + Clone {
    MemberSet::first(MEMBERS).iter()
}

fn pairs() -> impl Iterator<Item = (MemberId, MemberId)> {
    everyone().flat_map(|a| everyone().filter(move |&b| b != a).map(move |b| (a, b)))
}

impl Fleet {
    /// In one view and one group, before the first round.
    pub(super) fn formed(scenario: &Scenario) -> Self {
        let mut fleet = Self::default();
        for member in everyone() {
            let incarnation = Incarnation(1 + member.index() as u64);
            fleet.run(Member::start(member, incarnation, scenario), scenario);
        }
        let forms = |action: &Action| matches!(action, Action::Deliver { .. } | Action::Link(..));
        while let Some(action) = fleet.duties(scenario).find(forms) {
            fleet.apply(action, scenario);
        }
        fleet
    }

    fn member(&self, id: MemberId) -> Option<&Member> {
        self.members[id.index()].as_ref().map(|shared| &*shared.0)
    }

    fn wire(&mut self, from: MemberId, to: MemberId) -> &mut Option<Wire> {
        &mut self.wires[from.index()][to.index()]
    }

    fn reads(&self, to: MemberId, from: MemberId) -> bool {
        self.wires[from.index()][to.index()].is_some()
    }

    /// What must happen sooner or later.
    pub(super) fn duties(&self, scenario: &Scenario) -> impl Iterator<Item = Action> + use<> {
        let mut duties = Vec::new();
        for (a, b) in pairs() {
            if self.wires[a.index()][b.index()].as_ref().is_some_and(|wire| !wire.is_empty()) {
                duties.push(Action::Deliver { from: a, to: b });
            }
            match (self.member(a), self.member(b)) {
                (Some(_), None) if self.reads(a, b) => duties.push(Action::GiveUp(a, b)),
                (Some(_), Some(_)) if a < b && !(self.reads(a, b) && self.reads(b, a)) => {
                    duties.push(Action::Link(a, b));
                }
                _ => {}
            }
        }
        let may_publish = |member: &Member| {
            !member.has_published
                && member.position.is_some_and(|(_, last)| last.0 <= scenario.rounds)
        };
        duties.extend(
            everyone().filter(|&id| self.member(id).is_some_and(may_publish)).map(Action::Publish),
        );
        let is_link = |duty: &Action| matches!(duty, Action::Link(..));
        if scenario.slow_links && !duties.iter().all(is_link) {
            duties.retain(|duty| !is_link(duty));
        }
        duties.into_iter()
    }

    /// Each way in which the scenario's next mishap can strike now.
    pub(super) fn strikes(&self, scenario: &Scenario) -> Vec<Action> {
        let alive = |id| self.member(id).is_some();
        let linked = pairs().filter(|&(a, b)| alive(a) && alive(b) && self.reads(a, b));
        match scenario.mishaps.get(self.mishaps) {
            None => Vec::new(),
            Some(Mishap::Kill) => everyone().filter(|&id| alive(id)).map(Action::Kill).collect(),
            Some(Mishap::Rejoin) => {
                everyone().filter(|&id| alive(id)).map(Action::Rejoin).collect()
            }
            Some(Mishap::Stray) => everyone().filter(|&id| alive(id)).map(Action::Stray).collect(),
            Some(Mishap::Restart) => {
                everyone().filter(|&id| !alive(id)).map(Action::Restart).collect()
            }
            Some(Mishap::Accuse) => linked.map(|(a, b)| Action::GiveUp(a, b)).collect(),
            Some(Mishap::Break) => {
                linked.filter(|(a, b)| a < b).map(|(a, b)| Action::Link(a, b)).collect()
            }
        }
    }

    pub(super) fn apply(&mut self, action: Action, scenario: &Scenario) {
        match action {
            Action::Deliver { from, to } => {
                let wire = self.wire(from, to).as_mut().expect("it is read");
                let frames: Vec<_> =
                    wire.drain(..if scenario.batched { wire.len() } else { 1 }).collect();
                self.change(to, scenario, |member| {
                    frames
                        .iter()
                        .for_each(|frame| member.core.handle_frame(NOW, from, frame).unwrap());
                });
            }
            Action::Publish(id) => self.change(id, scenario, |member| member.publish(scenario)),
            Action::Rejoin(id) => self.change(id, scenario, |member| member.rejoin(scenario)),
            Action::Stray(id) => self.change(id, scenario, Member::stray),
            Action::Kill(id) => {
                self.members[id.index()] = None;
                everyone().for_each(|peer| *self.wire(peer, id) = None);
            }
            Action::Restart(id) => {
                let incarnation = Incarnation(100 + self.mishaps as u64);
                self.run(Member::start(id, incarnation, scenario), scenario);
            }
            Action::GiveUp(a, b) => {
                *self.wire(b, a) = None;
                self.change(a, scenario, |member| {
                    member.core.link_down(b);
                    member.core.link_refused(NOW, b);
                });
            }
            Action::Link(a, b) => {
                for (near, far) in [(a, b), (b, a)] {
                    *self.wire(near, far) = Some(VecDeque::new());
                    let join = self.member(far).unwrap().core.greeting(near);
                    self.change(near, scenario, |member| {
                        member.core.link_down(far);
                        member.core.link_up(NOW, &join).unwrap();
                    });
                }
            }
        }
    }

    fn change(&mut self, id: MemberId, scenario: &Scenario, change: impl FnOnce(&mut Member)) {
        let mut member = self.member(id).expect("it is alive").clone();
        change(&mut member);
        self.run(member, scenario);
    }

    /// Gives a member a turn, and puts it in its place.
    fn run(&mut self, mut member: Member, scenario: &Scenario) {
        let me = member.core.config().id;
        member.turn(|claim| self.check(claim));
        for to in member.core.due().iter() {
            while let Some(frame) = member.next_frame(to) {
                if let Some(wire) = self.wire(me, to).as_mut().filter(|_| matters(&frame, scenario))
                {
                    wire.push_back(frame.into());
                }
            }
        }
        let mut hasher = DefaultHasher::new();
        member.hash(&mut hasher);
        self.members[me.index()] = Some(Shared(Arc::new(member), hasher.finish()));
    }

    fn check(&mut self, claim: Claim) {
        let broken = match claim {
            Claim::Installed(view, proposer, members) => {
                let agreed = *self.views.entry((view, proposer.0)).or_insert(members);
                (agreed != members).then_some("one view had two sets")
            }
            Claim::Stable(epoch, round, state) => {
                let agreed = *self.stable.entry((epoch, round)).or_insert(state);
                (agreed != state).then_some("a stable round had two results")
            }
            Claim::Broke(contract) => Some(contract),
        };
        self.broken = self.broken.or(broken);
    }

    /// Whether the living share a view, and have all come through the scenario's rounds.
    pub(super) fn has_recovered(&self, scenario: &Scenario) -> bool {
        let living: MemberSet = everyone().filter(|&id| self.member(id).is_some()).collect();
        let mut members = living.iter().filter_map(|id| self.member(id));
        let first = self.member(living.lowest().unwrap_or(id(0))).and_then(|it| it.core.view());
        members.all(|member| {
            member.core.view() == first
                && first.is_some_and(|(_, set)| set == living)
                && member.position.is_some_and(|(_, last)| last.0 == scenario.rounds)
        })
    }
}

/// Heartbeats do nothing while time stands still. And a newcomer is handed the state only during a
/// round, so one more than the scenario's is published and never arrives. The offsets are the wire's.
fn matters(frame: &[u8], scenario: &Scenario) -> bool {
    const BEAT: u8 = 2;
    const PART: u8 = 9;
    match frame[2] {
        BEAT => false,
        PART => u64::from_le_bytes(*frame[12..].first_chunk().unwrap()) <= scenario.rounds,
        _ => true,
    }
}
