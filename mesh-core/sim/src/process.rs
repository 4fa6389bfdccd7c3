//! One incarnation of a member: a core, and the least host that can drive it.

mod connections;

use std::time::Duration;

use fastrand::Rng;
use mesh_core::connect::full_capacity;
use mesh_core::limits::MIN_FRAME;
use mesh_core::secure::Lane;
use mesh_core::{Config, Event, Incarnation, Instant, Loss, MemberId, OnLate, Quorum};
use mesh_core::{Trailer, Transmit};

use crate::ledger::Ledger;
use crate::network::{Network, Packet, Socket};
use crate::participant::Participant;
use crate::{Case, Connector, Core, GROUPS};
use connections::Connection;

/// What a process can touch besides itself.
pub(crate) struct Surroundings {
    pub time: Duration,
    pub rng: Rng,
    pub network: Network,
    pub ledger: Ledger,
    pub trace: bool,
    pub plain: bool,
}

impl Surroundings {
    fn count(&mut self, case: Case) {
        self.ledger.coverage.count(case);
    }

    pub(crate) fn send(&mut self, socket: Socket, packet: Packet) {
        self.network.send(self.time, socket, packet, &mut self.rng);
    }
}

pub(crate) struct Process {
    pub core: Box<Core>,
    pub incarnation: Incarnation,
    pub participants: [Option<Participant>; GROUPS],
    /// What each group's participant declares when it next joins.
    pub on_late: [Option<OnLate>; GROUPS],
    paused_at: Option<Instant>,
    connector: Box<Connector>,
    maintain_at: Instant,
    /// By the connector's numbers.
    connections: Vec<Connection>,
    /// By peer and lane.
    links: Vec<[Option<Socket>; 2]>,
    /// How often it has dialled each peer for a round link.
    pub round_dials: Vec<usize>,
    trailers: Vec<Option<Trailer>>,
    /// Its clock: a reading at time zero, and how fast it runs.
    origin: Instant,
    rate: f64,
    last_view: u64,
}

fn bytes(transmit: &Transmit<'_>) -> Vec<u8> {
    [transmit.head(), transmit.payload()].concat()
}

impl Process {
    pub(crate) fn start(config: Config, drift: f64, around: &mut Surroundings) -> Self {
        let incarnation = Incarnation(around.rng.u64(1..));
        let origin = Instant(around.rng.u64(1..1 << 50));
        let rate = 1.0 + drift * (2.0 * around.rng.f64() - 1.0);
        let Config { roster_size, rounds_only, .. } = config;
        let capacity = if rounds_only { roster_size } else { full_capacity(roster_size) };
        Self {
            core: Box::new(Core::new(config, incarnation, origin + around.time.mul_f64(rate))),
            incarnation,
            participants: Default::default(),
            on_late: [None; GROUPS],
            paused_at: None,
            connector: Box::new(Connector::new(&config, capacity)),
            maintain_at: origin,
            connections: Vec::new(),
            links: vec![[None; 2]; roster_size],
            round_dials: vec![0; roster_size],
            trailers: vec![None; roster_size],
            origin,
            rate,
            last_view: 0,
        }
    }

    pub(crate) fn clock(&self, time: Duration) -> Instant {
        self.origin + time.mul_f64(self.rate)
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.paused_at.is_some()
    }

    pub(crate) fn set_paused(&mut self, now: Instant, paused: bool) {
        if paused {
            self.paused_at.get_or_insert(now);
        } else if let Some(since) = self.paused_at.take() {
            self.connector.handle_delay(now - since);
        }
    }

    pub(crate) fn wake_at(&self, time: Duration) -> Duration {
        let deadlines = self.participants.iter().flatten().filter_map(|it| it.late_at(&self.core));
        let poll_at = deadlines.fold(self.core.poll_at().min(self.maintain_at), Instant::min);
        let timer = time + (poll_at - self.clock(time)).div_f64(self.rate);
        let awake = self.participants.iter().flatten().filter(|participant| !participant.hung);
        let first = awake.filter_map(|participant| participant.ready_at).fold(timer, Duration::min);
        first.max(time) + Duration::from_nanos(10)
    }

    pub(crate) fn receive(&mut self, socket: Socket, packet: Packet, around: &mut Surroundings) {
        let (peer, now) = (around.network.owner(socket.far()).0, self.clock(around.time));
        let is_link = self.link(peer, Lane::Round) == Some(socket);
        match packet {
            Packet::Frame(frame) if is_link && around.plain => {
                self.trailers[peer.index()] =
                    self.core.handle_frame_plain(now, peer, &frame).unwrap();
            }
            Packet::Frame(frame) if is_link => self.core.handle_frame(now, peer, &frame).unwrap(),
            Packet::Trailing(bytes) if is_link => {
                let trailer = self.trailers[peer.index()].as_mut().expect("its frame came first");
                self.core.handle_trailer(now, trailer, |place| {
                    place
                        .into_iter()
                        .for_each(|place| place[..bytes.len()].copy_from_slice(&bytes));
                    bytes.len()
                });
            }
            Packet::Frame(_) | Packet::Trailing(_) => {}
            packet => self.advance(socket, packet, around),
        }
    }

    /// One turn of a host's loop, less the receiving.
    pub(crate) fn turn(&mut self, think: Duration, around: &mut Surroundings) {
        let now = self.clock(around.time);
        if self.core.poll(now) || now >= self.maintain_at {
            self.maintain(now, around);
        }
        for participant in &mut self.participants {
            if let Some(participant) = participant {
                let Surroundings { time, rng, ledger, .. } = around;
                participant.step(&mut self.core, (*time, now), think, rng, ledger);
            }
            if let Some(done) = participant.take_if(|participant| participant.is_done()) {
                done.leave(&mut self.core);
            }
        }
        while let Some(event) = self.core.poll_event() {
            self.record(event, around);
        }
        self.transmit(around);
    }

    pub(crate) fn transmit(&mut self, around: &mut Surroundings) {
        let now = self.clock(around.time);
        for peer in self.core.due().iter() {
            let socket = self.link(peer, Lane::Round).expect("frames are due only on links");
            while around.network.has_room(socket) {
                let Some(transmit) = next_frame(&mut self.core, now, peer, around) else { break };
                if !transmit.payload_trails() {
                    around.send(socket, Packet::Frame(bytes(&transmit)));
                    continue;
                }
                around.send(socket, Packet::Frame(transmit.head().into()));
                for bytes in transmit.payload().chunks(around.rng.usize(300..MIN_FRAME)) {
                    around.send(socket, Packet::Trailing(bytes.into()));
                }
            }
        }
    }

    fn record(&mut self, event: Event, around: &mut Surroundings) {
        let config = *self.core.config();
        if around.trace {
            println!("{:>12.6} member {}: {event:?}", around.time.as_secs_f64(), config.id);
        }
        match event {
            Event::View { id, members } => {
                assert!(id.number > self.last_view, "view numbers must ascend");
                self.last_view = id.number;
                let voters = mesh_core::MemberSet::first(config.roster_size) - config.nonvoters;
                let weight = |set: mesh_core::MemberSet| (set.len(), set.bits().reverse_bits());
                let outvotes_rest = weight(voters & members) > weight(voters - members);
                assert!(outvotes_rest || config.quorum == Quorum::Any, "{members:?} is no quorum");
                around.ledger.installed(id, self.core.incarnation(id.proposer), members);
            }
            Event::Evicted => around.ledger.evictions += 1,
            Event::Lost { cause: Loss::Silent, silence, .. } => {
                assert!(silence >= config.dead_time, "gave up a member before the dead time");
            }
            _ => {}
        }
    }
}

/// Uses each of the three calls that hosts take frames with.
fn next_frame<'a>(
    core: &'a mut Core,
    now: Instant,
    peer: MemberId,
    around: &mut Surroundings,
) -> Option<Transmit<'a>> {
    if !around.plain {
        return core.poll_transmit(now, peer, MIN_FRAME);
    } else if peer.index().is_multiple_of(2) {
        return core.poll_transmit_plain(now, peer, MIN_FRAME);
    }
    let (frame, place) = core.poll_transmit_long_trailing(now, peer, MIN_FRAME)?;
    if let Some(place) = place {
        around.ledger.coverage.count(Case::CopiedByHost);
        place.copy_from_slice(frame.payload());
    }
    Some(frame)
}
