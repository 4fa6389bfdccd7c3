//! Who is alive, as far as this member can hear: admission, heartbeats and the dead time.

use core::time::Duration;

use crate::wire::{self, Beat, Echo, Frame};
use crate::{Capabilities, Profile, Refusal};
use crate::{Config, Event, Incarnation, Instant, Join, Loss, MemberId, MemberSet};

const BEATS_PER_DEAD_TIME: u32 = 10;
/// Heartbeats grow with the square of a fleet, so past this size they come half as often.
const SMALL_FLEET: usize = 16;
const SHORTEST_BEAT: Duration = Duration::from_millis(1);
const LONGEST_BEAT: Duration = Duration::from_millis(100);
/// Echoes double the traffic of an idle fleet, so only some beats ask for one.
const PING_PERIOD: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Peer {
    pub incarnation: Incarnation,
    pub profile: Profile,
    pub beat: Beat,
    pub max_frame: usize,
    pub capabilities: Capabilities,
    dead_time: Duration,
    last_heard: Instant,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Links<const MEMBERS: usize> {
    config: Config,
    /// This member's own entry holds its incarnation, its profile and its next beat.
    peers: [Peer; MEMBERS],
    connected: MemberSet,
    /// The peers that this member counts on. A broken connection alone removes nobody.
    heard: MemberSet,
    /// Peers that are not merely out of earshot: they said goodbye or refused a connection.
    gone: MemberSet,
    /// Losses that the host has yet to be told of. A whole fleet may go at once.
    untold: [Option<(Loss, Duration)>; MEMBERS],
    beats_due: MemberSet,
    pings_due: MemberSet,
    echoes_due: MemberSet,
    next_beat: Instant,
    next_ping: Instant,
    poll_at: Instant,
}

impl<const MEMBERS: usize> Links<MEMBERS> {
    pub(crate) fn new(config: Config, incarnation: Incarnation, now: Instant) -> Self {
        let mut peers = [Peer::default(); MEMBERS];
        let Config { profile, capabilities, dead_time, .. } = config;
        peers[config.id.index()] =
            Peer { incarnation, profile, capabilities, dead_time, ..Peer::default() };
        Self {
            config,
            peers,
            connected: MemberSet::EMPTY,
            heard: MemberSet::EMPTY,
            gone: MemberSet::EMPTY,
            untold: [None; MEMBERS],
            beats_due: MemberSet::EMPTY,
            pings_due: MemberSet::EMPTY,
            echoes_due: MemberSet::EMPTY,
            next_beat: now,
            next_ping: now,
            poll_at: now,
        }
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    pub(crate) fn peer(&self, member: MemberId) -> &Peer {
        &self.peers[member.index()]
    }

    pub(crate) fn connected(&self) -> MemberSet {
        self.connected
    }

    /// This member, and the peers that it counts on.
    pub(crate) fn hears(&self) -> MemberSet {
        self.heard.with(self.config.id)
    }

    pub(crate) fn gone(&self) -> MemberSet {
        self.gone
    }

    pub(crate) fn is_suspect(&self, now: Instant, member: MemberId) -> bool {
        self.heard.contains(member) && now >= self.suspect_at(member)
    }

    /// Whether a heartbeat that was due from it has not come.
    pub(crate) fn is_overdue(&self, now: Instant, member: MemberId) -> bool {
        self.heard.contains(member)
            && now - self.peer(member).last_heard > self.beat_period() * 5 / 4
    }

    fn suspect_at(&self, member: MemberId) -> Instant {
        self.peer(member).last_heard + self.config.dead_time / 3
    }

    pub(crate) fn vet(&self, join: &Join) -> Result<MemberId, Refusal> {
        let (mine, theirs) = (&self.config, &join.config);
        let peer = theirs.id;
        if let Some(refusal) = join.refusal {
            Err(refusal)
        } else if join.version != wire::VERSION {
            Err(Refusal::Version)
        } else if theirs.roster_size != mine.roster_size || !mine.roster().contains(peer) {
            Err(Refusal::RosterSize)
        } else if (theirs.nonvoters, theirs.quorum) != (mine.nonvoters, mine.quorum) {
            Err(Refusal::Rules)
        } else if join.to.is_some_and(|to| to != mine.id) {
            Err(Refusal::WrongMember)
        } else if peer == mine.id
            || self.connected.contains(peer) && self.peer(peer).incarnation != join.incarnation
        {
            Err(Refusal::IdTaken)
        } else {
            Ok(peer)
        }
    }

    /// Takes a vetted peer in, and says whether it is a new incarnation.
    pub(crate) fn admit(&mut self, now: Instant, join: &Join) -> bool {
        let Config { id: member, profile, dead_time, max_frame, capabilities, .. } = join.config;
        let is_new = self.peer(member).incarnation != join.incarnation;
        if is_new {
            self.lose(now, member, Loss::Restarted);
            let incarnation = join.incarnation;
            self.peers[member.index()] = Peer {
                incarnation,
                profile,
                dead_time,
                max_frame,
                capabilities,
                ..Peer::default()
            };
        }
        self.gone.take(member);
        self.echoes_due.take(member);
        for set in [&mut self.connected, &mut self.heard, &mut self.beats_due, &mut self.pings_due]
        {
            set.insert(member);
        }
        self.hear(now, member);
        // The peer may need quicker beats than those that are planned.
        self.next_beat = self.next_beat.min(now + self.beat_period());
        self.poll_at = self.poll_at.min(self.next_beat);
        is_new
    }

    pub(crate) fn disconnect(&mut self, member: MemberId) {
        self.connected.take(member);
    }

    pub(crate) fn lose(&mut self, now: Instant, member: MemberId, cause: Loss) {
        self.disconnect(member);
        if cause != Loss::Silent {
            self.gone.insert(member);
        }
        if self.heard.take(member) {
            self.untold[member.index()] = Some((cause, now - self.peer(member).last_heard));
        }
    }

    pub(crate) fn poll_event(&mut self) -> Option<Event> {
        self.config.roster().iter().find_map(|member| {
            let (cause, silence) = self.untold[member.index()].take()?;
            Some(Event::Lost { member, cause, silence })
        })
    }

    pub(crate) fn hear(&mut self, now: Instant, member: MemberId) {
        self.peers[member.index()].last_heard = now;
    }

    pub(crate) fn handle_beat(&mut self, member: MemberId, beat: Beat) {
        self.peers[member.index()].beat = beat;
        if beat.ping == Instant::default() {
            self.echoes_due.take(member);
        } else {
            self.echoes_due.insert(member);
        }
    }

    pub(crate) fn set_own_beat(&mut self, rounds: u64, waiting_for: Option<MemberId>) {
        self.peers[self.config.id.index()].beat = Beat { rounds, waiting_for, ..Beat::default() };
    }

    /// Quick enough for the least patient member.
    fn beat_period(&self) -> Duration {
        let dead_times = self.hears().iter().map(|member| self.peer(member).dead_time);
        let shortest = dead_times.min().unwrap_or_default();
        (shortest / BEATS_PER_DEAD_TIME).clamp(SHORTEST_BEAT, LONGEST_BEAT) * self.restraint()
    }

    fn restraint(&self) -> u32 {
        if self.config.roster_size > SMALL_FLEET { 2 } else { 1 }
    }

    pub(crate) fn poll_at(&self) -> Instant {
        self.poll_at
    }

    pub(crate) fn poll(&mut self, now: Instant) {
        // A member that overslept was deaf meanwhile, so that time counts against nobody.
        let overslept = now - self.poll_at;
        for member in self.heard.iter() {
            let last_heard = (self.peer(member).last_heard + overslept).min(now);
            self.hear(last_heard, member);
            if now - last_heard >= self.config.dead_time {
                self.lose(now, member, Loss::Silent);
            }
        }
        if now >= self.next_beat {
            self.beats_due = self.connected;
            self.next_beat = now.next_multiple_of(self.beat_period());
            if now >= self.next_ping {
                self.pings_due = self.connected;
                self.next_ping = now.next_multiple_of(PING_PERIOD * self.restraint());
            }
        }
        let deadlines = self.heard.iter().flat_map(|member| {
            [self.suspect_at(member), self.peer(member).last_heard + self.config.dead_time]
        });
        self.poll_at = deadlines.filter(|&at| at > now).fold(self.next_beat, Instant::min);
    }

    pub(crate) fn due(&self) -> MemberSet {
        self.beats_due | self.echoes_due
    }

    pub(crate) fn next_frame(&mut self, now: Instant, to: MemberId) -> Option<Frame<'static>> {
        if self.echoes_due.take(to) {
            return Some(Frame::Echo(Echo { ping: self.peer(to).beat.ping, clock: now }));
        }
        self.beats_due.take(to).then(|| {
            let ping = if self.pings_due.take(to) { now } else { Instant::default() };
            Frame::Beat(Beat { ping, ..self.peer(self.config.id).beat })
        })
    }
}
