//! One incarnation of a member: a core, and the least host that can drive it.

use std::time::Duration;

use fastrand::Rng;
use mesh_core::limits::MIN_FRAME;
use mesh_core::{
    Config, Event, Incarnation, Instant, Join, Loss, MemberId, Quorum, Trailer, Transmit,
};

use crate::ledger::Ledger;
use crate::network::{Network, Packet, Socket};
use crate::participant::Participant;
use crate::{Core, GROUPS};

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
    pub(crate) fn send(&mut self, socket: Socket, packet: Packet) {
        self.network.send(self.time, socket, packet, &mut self.rng);
    }
}

pub(crate) struct Process {
    pub core: Box<Core>,
    pub incarnation: Incarnation,
    pub participants: [Option<Participant>; GROUPS],
    pub paused: bool,
    pub links: Vec<Option<Socket>>,
    /// Connections that we made and that have yet to be answered.
    pub dialling: Vec<Option<Socket>>,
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
        Self {
            core: Box::new(Core::new(config, incarnation, origin + around.time.mul_f64(rate))),
            incarnation,
            participants: Default::default(),
            paused: false,
            links: vec![None; config.roster_size],
            dialling: vec![None; config.roster_size],
            trailers: vec![None; config.roster_size],
            origin,
            rate,
            last_view: 0,
        }
    }

    pub(crate) fn clock(&self, time: Duration) -> Instant {
        self.origin + time.mul_f64(self.rate)
    }

    pub(crate) fn wake_at(&self, time: Duration) -> Duration {
        let deadlines = self.participants.iter().flatten().filter_map(|it| it.late_at(&self.core));
        let poll_at = deadlines.fold(self.core.poll_at(), Instant::min);
        let timer = time + (poll_at - self.clock(time)).div_f64(self.rate);
        let awake = self.participants.iter().flatten().filter(|participant| !participant.hung);
        let first = awake.filter_map(|participant| participant.ready_at).fold(timer, Duration::min);
        first.max(time) + Duration::from_nanos(10)
    }

    pub(crate) fn dial(&mut self, peer: (MemberId, Incarnation), around: &mut Surroundings) {
        let socket = around.network.connect([(self.core.config().id, self.incarnation), peer]);
        around.send(socket, Packet::Join(bytes(&self.core.greeting(peer.0).frame())));
        if let Some(given_up) = self.dialling[peer.0.index()].replace(socket) {
            around.send(given_up, Packet::Close);
        }
    }

    pub(crate) fn hang_up(&mut self, peer: MemberId, around: &mut Surroundings) {
        if let Some(socket) = self.links[peer.index()].take() {
            around.send(socket, Packet::Close);
            self.core.link_down(peer);
        }
    }

    pub(crate) fn receive(&mut self, socket: Socket, packet: Packet, around: &mut Surroundings) {
        let (peer, now) = (around.network.owner(socket.far()).0, self.clock(around.time));
        let is_link = self.links[peer.index()] == Some(socket);
        let was_dialling = self.dialling[peer.index()].take_if(|ours| *ours == socket).is_some();
        match packet {
            Packet::Join(frame) if was_dialling || !socket.dialled() => {
                self.admit(socket, &Join::parse(&frame).unwrap(), around);
            }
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
            Packet::Close if is_link => self.hang_up(peer, around),
            _ => {}
        }
    }

    fn admit(&mut self, socket: Socket, join: &Join, around: &mut Surroundings) {
        let peer = join.config.id;
        // When both ends dial at once, both keep the connection that the higher id made.
        let by_higher = |socket: Socket| socket.dialled() == (self.core.config().id > peer);
        let outranked = self.links[peer.index()].is_some_and(by_higher) && !by_higher(socket);
        if outranked || self.core.link_up(self.clock(around.time), join).is_err() {
            return around.send(socket, Packet::Close);
        }
        if let Some(replaced) = self.links[peer.index()].replace(socket) {
            around.send(replaced, Packet::Close);
        }
        if !socket.dialled() {
            around.send(socket, Packet::Join(bytes(&self.core.greeting(peer).frame())));
        }
    }

    /// One turn of a host's loop, less the receiving.
    pub(crate) fn turn(&mut self, think: Duration, around: &mut Surroundings) {
        let now = self.clock(around.time);
        self.core.poll(now);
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
        for peer in (0..self.links.len()).map(crate::id) {
            if !self.core.linked().contains(peer) {
                self.hang_up(peer, around);
            }
        }
        self.transmit(around);
    }

    pub(crate) fn transmit(&mut self, around: &mut Surroundings) {
        let now = self.clock(around.time);
        for peer in self.core.due().iter() {
            let socket = self.links[peer.index()].expect("frames are due only on links");
            while around.network.has_room(socket) {
                let poll =
                    if around.plain { Core::poll_transmit_plain } else { Core::poll_transmit };
                let Some(transmit) = poll(&mut self.core, now, peer, MIN_FRAME) else { break };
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
