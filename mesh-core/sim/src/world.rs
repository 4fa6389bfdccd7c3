//! A fleet in virtual time, and the faults that can be dealt to it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use fastrand::Rng;
use mesh_core::secure::Lane;
use mesh_core::{Capabilities, Config, Epoch, Instant, MemberId, MemberSet, OnLate, Quorum, Round};

use crate::ledger::Ledger;
use crate::network::{Network, Packet, Port, Socket};
use crate::participant::Participant;
use crate::process::{Process, Surroundings};
use crate::{Core, Coverage, id, skewed};

/// The fixed facts of a run.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// The length of the roster.
    pub members: usize,
    /// Members without a vote.
    pub nonvoters: MemberSet,
    /// Members like firmware: they have no bulk link, and the fewest connections that will do.
    pub small: MemberSet,
    /// Members like those of the first release, which freeze every group at each roll call.
    pub released: MemberSet,
    /// The quorum rule.
    pub quorum: Quorum,
    /// Everyone's dead time.
    pub dead_time: Duration,
    /// The longest that a packet travels.
    pub delay: Duration,
    /// Packets that a connection holds each way.
    pub window: usize,
    /// The longest that a participant computes between rounds.
    pub think: Duration,
    /// By what fraction a clock may run fast or slow.
    pub drift: f64,
    /// Whether a round's bytes trail their frames.
    pub plain: bool,
    /// Whether to print every fault and event.
    pub trace: bool,
}

impl Setup {
    /// A quick network, and a dead time of 300 ms.
    pub fn new(members: usize) -> Self {
        Self {
            members,
            nonvoters: MemberSet::EMPTY,
            small: MemberSet::EMPTY,
            released: MemberSet::EMPTY,
            quorum: Quorum::Majority,
            dead_time: Duration::from_millis(300),
            delay: Duration::from_micros(100),
            window: 16,
            think: Duration::from_millis(4),
            drift: 0.0,
            plain: false,
            trace: false,
        }
    }
}

/// Something that happens to the fleet. One that does not apply, such as a pause of a dead member,
/// does nothing. Groups are numbered from 0 to 2.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The process dies: its connections close and new ones are refused.
    Kill(MemberId),
    /// The machine dies without a sound.
    PowerOff(MemberId),
    /// The process says goodbye and ends.
    Quit(MemberId),
    /// A new incarnation starts.
    Start(MemberId),
    /// The process stops, or goes on.
    Pause(MemberId, bool),
    /// The round link between two members breaks at the first, with whatever was on its way.
    Break(MemberId, MemberId),
    /// So does one of a member's connections, whatever its lane and its stage.
    Reset(MemberId),
    /// Packets from the first set to the second are held up.
    Block(MemberSet, MemberSet),
    /// All packets pass again.
    Unblock,
    /// A member is wrongly told that another refuses connections.
    FalseRefusal(MemberId, MemberId),
    /// Packets take up to this long from now on.
    Delay(Duration),
    /// A participant joins a group, and declares these.
    Join(MemberId, usize, MemberSet),
    /// A participant vanishes.
    Leave(MemberId, usize),
    /// A participant closes its group at the next barrier.
    Close(MemberId, usize),
    /// A participant hangs, or goes on.
    Hang(MemberId, usize, bool),
    /// A participant has a deadline from now on, or has none.
    Strict(MemberId, usize, Option<OnLate>),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Task {
    Receive(Socket),
    Wake(MemberId),
}

/// A fleet, its network and its clock.
pub struct World {
    setup: Setup,
    around: Surroundings,
    processes: Vec<Option<Process>>,
    agenda: BinaryHeap<Reverse<(Duration, Task)>>,
    /// Each member's earliest wake-up on the agenda.
    wakes: Vec<Duration>,
}

impl World {
    /// A fleet whose members have all just started, and are in no group.
    pub fn new(setup: Setup, seed: u64) -> Self {
        let around = Surroundings {
            time: Duration::ZERO,
            rng: Rng::with_seed(seed),
            network: Network::new(setup.members, setup.delay, setup.window),
            ledger: Ledger::new(setup.quorum),
            trace: setup.trace,
            plain: setup.plain,
        };
        let mut world = Self {
            setup,
            around,
            processes: (0..setup.members).map(|_| None).collect(),
            agenda: BinaryHeap::new(),
            wakes: vec![Duration::MAX; setup.members],
        };
        for member in world.roster().iter() {
            world.inject(Fault::Start(member));
        }
        world
    }

    /// Every member, dead or alive.
    pub fn roster(&self) -> MemberSet {
        MemberSet::first(self.setup.members)
    }

    /// Virtual time since the start.
    pub fn time(&self) -> Duration {
        self.around.time
    }

    /// A live member's core, and its clock.
    pub fn core(&self, member: MemberId) -> (&Core, Instant) {
        let process = self.processes[member.index()].as_ref().expect("the member is dead");
        (&process.core, process.clock(self.time()))
    }

    /// A participant's epoch and last round, and who was in that round, while it is in its group.
    pub fn position(&self, member: MemberId, group: usize) -> Option<(Epoch, Round, MemberSet)> {
        let participant = self.processes[member.index()].as_ref()?.participants[group].as_ref()?;
        participant.position.map(|(epoch, round)| (epoch, round, participant.participants))
    }

    /// Views installed so far, by anyone.
    pub fn views(&self) -> usize {
        self.around.ledger.view_count()
    }

    /// Times that a member learned of its eviction.
    pub fn evictions(&self) -> usize {
        self.around.ledger.evictions
    }

    /// The cases that the run has met so far.
    pub fn coverage(&self) -> &Coverage {
        &self.around.ledger.coverage
    }

    /// Packets sent so far.
    pub fn frames_sent(&self) -> u64 {
        self.around.network.frames_sent
    }

    /// Runs for a span of virtual time.
    pub fn run(&mut self, span: Duration) {
        self.run_until(span, |_| false);
    }

    /// Runs until `done`, and says whether that came within `limit`.
    pub fn run_until(&mut self, limit: Duration, mut done: impl FnMut(&Self) -> bool) -> bool {
        let end = self.time() + limit;
        while !done(self) {
            let arrivals = self.around.network.arrivals.drain(..);
            self.agenda.extend(arrivals.map(|(at, socket)| Reverse((at, Task::Receive(socket)))));
            let Some(&Reverse((at, task))) = self.agenda.peek().filter(|next| next.0.0 <= end)
            else {
                self.around.time = end;
                return false;
            };
            self.agenda.pop();
            self.around.time = at;
            match task {
                Task::Receive(socket) => self.receive(socket),
                Task::Wake(member) if at == self.wakes[member.index()] => {
                    self.wakes[member.index()] = Duration::MAX;
                    self.turn(member);
                }
                Task::Wake(_) => {}
            }
        }
        true
    }

    fn wake(&mut self, member: MemberId, at: Duration) {
        if at < self.wakes[member.index()] {
            self.wakes[member.index()] = at;
            self.agenda.push(Reverse((at, Task::Wake(member))));
        }
    }

    fn turn(&mut self, member: MemberId) {
        if let Some(process) = self.processes[member.index()].as_mut().filter(|it| !it.is_paused())
        {
            process.turn(self.setup.think, &mut self.around);
            let next = process.wake_at(self.around.time);
            self.wake(member, next);
        }
    }

    fn receive(&mut self, socket: Socket) {
        let (member, incarnation) = self.around.network.owner(socket);
        let machine_is_up = self.around.network.ports[member.index()] != Port::Silent;
        let process = self.processes[member.index()].as_mut();
        let mut process = process.filter(|process| process.incarnation == incarnation);
        if !machine_is_up || process.as_ref().is_some_and(|process| process.is_paused()) {
            return;
        }
        let was_full = !self.around.network.has_room(socket.far());
        while let Some(packet) = self.around.network.receive(self.around.time, socket) {
            match &mut process {
                Some(process) => process.receive(socket, packet, &mut self.around),
                None => self.around.send(socket, Packet::Close),
            }
        }
        // A real host often reads several sockets before it acts.
        let lag = skewed(&mut self.around.rng, self.setup.delay / 4);
        self.wake(member, self.time() + lag);
        if was_full {
            self.wake(self.around.network.owner(socket.far()).0, self.time());
        }
    }

    /// Deals a fault now.
    pub fn inject(&mut self, fault: Fault) {
        if self.setup.trace {
            println!("{:>12.6} {fault:?}", self.time().as_secs_f64());
        }
        match fault {
            Fault::Start(member) if self.processes[member.index()].is_none() => {
                let Setup { members, nonvoters, quorum, dead_time, drift, .. } = self.setup;
                let mut config = Config::new(member, members);
                (config.nonvoters, config.quorum, config.dead_time) =
                    (nonvoters, quorum, dead_time);
                config.rounds_only = self.setup.small.contains(member);
                if !self.setup.released.contains(member) {
                    config.capabilities = Capabilities::STEADY_GROUPS;
                }
                let process = Process::start(config, drift, &mut self.around);
                self.around.network.ports[member.index()] = Port::Listening(process.incarnation);
                self.processes[member.index()] = Some(process);
                self.wake(member, self.time());
            }
            Fault::Start(_) => {}
            Fault::Kill(member) | Fault::PowerOff(member) | Fault::Quit(member) => {
                self.end(member, fault);
            }
            Fault::Block(from, to) => from.iter().for_each(|member| {
                let blocked = &mut self.around.network.blocked[member.index()];
                *blocked = *blocked | to;
            }),
            Fault::Unblock => self.around.network.blocked.fill(MemberSet::EMPTY),
            Fault::Delay(delay) => self.around.network.delay = delay,
            Fault::Pause(member, _)
            | Fault::Break(member, _)
            | Fault::Reset(member)
            | Fault::FalseRefusal(member, _)
            | Fault::Join(member, ..)
            | Fault::Leave(member, _)
            | Fault::Close(member, _)
            | Fault::Strict(member, ..)
            | Fault::Hang(member, ..) => self.disturb(member, fault),
        }
        if matches!(fault, Fault::Unblock | Fault::Pause(_, false) | Fault::Start(_)) {
            for socket in self.around.network.backlog() {
                let at = self.time() + skewed(&mut self.around.rng, self.setup.dead_time / 10);
                self.agenda.push(Reverse((at, Task::Receive(socket))));
            }
        }
    }

    fn end(&mut self, member: MemberId, how: Fault) {
        let Some(mut process) = self.processes[member.index()].take() else { return };
        let around = &mut self.around;
        let sockets: Vec<_> = process.sockets().collect();
        if let Fault::Quit(_) = how {
            process.core.say_goodbye(false);
            process.transmit(around);
        } else {
            sockets.iter().for_each(|&socket| around.network.lose_tail(socket, &mut around.rng));
        }
        if let Fault::PowerOff(_) = how {
            around.network.ports[member.index()] = Port::Silent;
        } else {
            around.network.ports[member.index()] = Port::Closed;
            sockets.into_iter().for_each(|socket| around.send(socket, Packet::Close));
        }
    }

    fn disturb(&mut self, member: MemberId, fault: Fault) {
        let Some(process) = &mut self.processes[member.index()] else { return };
        let (now, around) = (process.clock(self.around.time), &mut self.around);
        let Process { core, participants, on_late, .. } = process;
        match fault {
            Fault::Pause(_, paused) => process.set_paused(now, paused),
            Fault::Break(_, peer) | Fault::FalseRefusal(_, peer) if peer != member => {
                if let Some(socket) = process.link(peer, Lane::Round) {
                    process.reset(socket, around);
                }
                if let Fault::FalseRefusal(..) = fault {
                    process.core.link_refused(now, peer);
                }
            }
            Fault::Reset(_) => {
                if let Some(socket) = around.rng.choice(Vec::from_iter(process.sockets())) {
                    process.reset(socket, around);
                }
            }
            Fault::Join(_, group, declared) => {
                let join = || Participant::join(core, now, group, declared, on_late[group]);
                participants[group].get_or_insert_with(join).closing = false;
            }
            Fault::Leave(_, group) => {
                participants[group].take().into_iter().for_each(|it| it.leave(core))
            }
            Fault::Close(_, group) => {
                participants[group].iter_mut().for_each(|it| it.closing = true)
            }
            Fault::Hang(_, group, hung) => {
                participants[group].iter_mut().for_each(|it| it.hung = hung)
            }
            Fault::Strict(_, group, policy) => {
                on_late[group] = policy;
                if let Some(participant) = &mut participants[group] {
                    participant.attachment.set_on_late(policy);
                }
            }
            _ => {}
        }
        self.wake(member, self.time());
    }

    /// Whether the member is alive and not paused.
    pub fn is_running(&self, member: MemberId) -> bool {
        self.processes[member.index()].as_ref().is_some_and(|process| !process.is_paused())
    }

    /// Whether packets pass both ways between two running members.
    pub fn can_talk(&self, a: MemberId, b: MemberId) -> bool {
        let way = |from, to| self.is_running(from) && self.around.network.reaches(from, to);
        a == b || way(a, b) && way(b, a)
    }

    /// Whether two members have the same round link, and the same bulk link unless one is small.
    pub fn are_linked(&self, a: MemberId, b: MemberId) -> bool {
        let link = |at: MemberId, to, lane| self.processes[at.index()].as_ref()?.link(to, lane);
        let has = |lane| link(a, b, lane).is_some_and(|near| link(b, a, lane) == Some(near.far()));
        let is_small = self.setup.small.contains(a) || self.setup.small.contains(b);
        has(Lane::Round) && has(Lane::Bulk) != is_small
    }

    /// How often the live member `from` has dialled `to` for a round link.
    pub fn dials(&self, from: MemberId, to: MemberId) -> usize {
        self.processes[from.index()].as_ref().expect("the member is dead").round_dials[to.index()]
    }

    /// Whether exactly `members` are in one view, as each of them sees it.
    pub fn agree_on(&self, members: MemberSet) -> bool {
        let view = |member: MemberId| self.processes[member.index()].as_ref()?.core.view();
        let first = view(members.lowest().unwrap_or(id(0)));
        first.is_some_and(|(_, set)| set == members) && members.iter().all(|id| view(id) == first)
    }
}
