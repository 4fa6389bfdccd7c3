//! Endpoints in virtual time, on connections that come and deliver at a seeded whim.

use std::collections::VecDeque;
use std::time::Duration;

use mesh_core::{
    Config, Event, GroupId, GroupSpec, Instant, MemberId, MemberSet, Notice, Operation,
};
use mesh_endpoint::{Connection, MIN_ROOM, Output, Problem};

pub const KEY: [u8; 32] = [9; 32];
/// Both take several records.
const PART_LEN: usize = 1500;
const STATE_LEN: usize = 2500;

pub type Endpoint = mesh_endpoint::Endpoint<Vec<u8>, 8, 1>;

pub fn id(index: usize) -> MemberId {
    MemberId::new(index).unwrap()
}

pub struct Host {
    pub endpoint: Endpoint,
    pub listens: bool,
    pub dials: bool,
    /// A host that is off answers nothing.
    pub is_on: bool,
    pub views: usize,
    pub problems: Vec<(MemberId, Problem)>,
    /// The rounds that it has completed since it last entered, with their participants.
    pub rounds: Vec<(u64, MemberSet)>,
    pub evictions: usize,
}

/// The dialler's end is 0.
pub struct Wire {
    pub hosts: [usize; 2],
    /// Until an end closes it. The listener has none before it accepts.
    connections: [Option<Connection>; 2],
    is_accepted: bool,
    /// By the end that will get them.
    pub bytes: [VecDeque<u8>; 2],
    pub is_cut: bool,
}

pub struct Fleet {
    pub hosts: Vec<Host>,
    pub wires: Vec<Wire>,
    pub now: Instant,
    pub random: fastrand::Rng,
}

impl Fleet {
    pub fn new(size: usize, seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        let mut fleet = Self { hosts: Vec::new(), wires: Vec::new(), now: Instant(1), random };
        fleet.hosts =
            (0..size).map(|index| fleet.host(Config::new(id(index), size), &KEY)).collect();
        fleet
    }

    pub fn host(&mut self, config: Config, key: &[u8; 32]) -> Host {
        let entropy = [(); 32].map(|()| self.random.u8(..));
        let mut endpoint = Endpoint::new(config, key, &entropy, self.now);
        let spec = GroupSpec::new("g", MemberSet::EMPTY, PART_LEN).with_state(STATE_LEN);
        let memory = vec![0; spec.memory_len(config.roster_size).unwrap()];
        endpoint.join(self.now, &spec, memory, vec![0; STATE_LEN]).unwrap();
        let (problems, rounds) = (Vec::new(), Vec::new());
        Host {
            endpoint,
            listens: true,
            dials: true,
            is_on: true,
            views: 0,
            problems,
            rounds,
            evictions: 0,
        }
    }

    /// Its connections end, as when a process dies.
    pub fn unplug(&mut self, index: usize) {
        for wire in &mut self.wires {
            if let Some(end) = wire.hosts.iter().position(|&host| host == index) {
                (wire.connections[end], wire.is_cut) = (None, true);
            }
        }
    }

    /// Says how long that took.
    pub fn run_until(&mut self, condition: impl Fn(&Self) -> bool) -> Duration {
        let start = self.now;
        while !condition(self) {
            assert!(self.now - start < Duration::from_secs(20), "it never came to that");
            self.step();
        }
        self.now - start
    }

    /// Until each of `members` has completed another round of just them.
    pub fn await_rounds(&mut self, members: MemberSet) -> Duration {
        let last = |fleet: &Self, id: MemberId| fleet.hosts[id.index()].rounds.last().copied();
        let before = members.iter().filter_map(|id| last(self, id)).map(|it| it.0).max();
        self.run_until(|fleet| {
            let is_new = |(round, present)| Some(round) > before && present == members;
            members.iter().all(|id| last(fleet, id).is_some_and(is_new))
        })
    }

    pub fn step(&mut self) {
        self.now = self.now + Duration::from_millis(1);
        for index in 0..self.hosts.len() {
            if self.hosts[index].is_on && self.hosts[index].endpoint.poll_at() <= self.now {
                while let Some(output) = self.hosts[index].endpoint.poll(self.now) {
                    self.obey(index, output);
                }
            }
        }
        let mut wires = std::mem::take(&mut self.wires);
        for wire in &mut wires {
            self.accept(wire);
            (0..2).for_each(|end| self.carry(wire, end));
        }
        wires.retain(|wire| wire.connections != [None; 2]);
        self.wires = wires;
    }

    fn obey(&mut self, index: usize, output: Output) {
        let (now, host) = (self.now, &mut self.hosts[index]);
        match output {
            Output::Dial(connection, _) if !host.dials => host.endpoint.ended(now, connection),
            Output::Dial(connection, member) => self.wires.push(Wire {
                hosts: [index, member.index()],
                connections: [Some(connection), None],
                is_accepted: false,
                bytes: Default::default(),
                is_cut: false,
            }),
            Output::Close(connection) => {
                for (wire, end) in self.wires.iter_mut().flat_map(|wire| {
                    let end = wire.hosts.iter().position(|&host| host == index)?;
                    Some((wire, end))
                }) {
                    wire.connections[end].take_if(|ours| *ours == connection);
                }
            }
            Output::Notice(group, notice) => host.take(now, group, notice),
            Output::Event(Event::View { .. }) => host.views += 1,
            Output::Problem(member, problem) => host.problems.push((member, problem)),
            _ => {}
        }
    }

    fn accept(&mut self, wire: &mut Wire) {
        let listener = self.hosts.get_mut(wire.hosts[1]).filter(|host| host.listens);
        match listener {
            _ if wire.is_accepted || wire.is_cut || self.random.bool() => {}
            Some(host) if !host.is_on => {}
            Some(host) => {
                (wire.connections[1], wire.is_accepted) = (host.endpoint.accept(self.now), true)
            }
            None => {
                let endpoint = &mut self.hosts[wire.hosts[0]].endpoint;
                wire.connections[0].inspect(|&connection| endpoint.refused(self.now, connection));
            }
        }
    }

    fn carry(&mut self, wire: &mut Wire, end: usize) {
        let Some(connection) = wire.connections[end] else { return };
        let host = &mut self.hosts[wire.hosts[end]];
        let is_drained = wire.connections[1 - end].is_none() && wire.bytes[end].is_empty();
        if !host.is_on {
            return;
        } else if wire.is_cut || wire.is_accepted && is_drained {
            return host.endpoint.ended(self.now, connection);
        }
        let mut out = vec![0; MIN_ROOM + self.random.usize(..2000)];
        while let len @ 1.. = host.endpoint.transmit(self.now, connection, &mut out) {
            wire.bytes[1 - end].extend(&out[..len]);
        }
        let most = [0, 1, 30, 5000][self.random.usize(..4)].min(wire.bytes[end].len());
        if most > 0 {
            host.endpoint.receive(
                self.now,
                connection,
                &Vec::from_iter(wire.bytes[end].drain(..most)),
            );
        }
    }
}

impl Host {
    /// A part is its member's id, and each byte of the state counts the rounds.
    fn take(&mut self, now: Instant, group: GroupId, notice: Notice) {
        let byte = |member: MemberId| u8::try_from(member.index()).unwrap();
        let completed = match notice {
            Notice::Entered(entry) => {
                self.rounds.clear();
                entry.round.0 - 1
            }
            Notice::Completed(round) => {
                let parts = round.participants.iter().flat_map(|member| [byte(member); PART_LEN]);
                assert!(parts.eq(self.endpoint.core().result(group).iter().copied()));
                assert!(self.rounds.last().is_none_or(|last| last.0 + 1 == round.round.0));
                self.rounds.push((round.round.0, round.participants));
                self.endpoint.state_mut(group).iter_mut().for_each(|it| *it = it.wrapping_add(1));
                round.round.0
            }
            _ => return self.evictions += 1,
        };
        assert!(*self.endpoint.state_mut(group) == [completed.to_le_bytes()[0]; STATE_LEN]);
        let part = [byte(self.endpoint.core().config().id); PART_LEN];
        self.endpoint.publish(now, group, Operation::AllGather, &part).unwrap();
    }
}
