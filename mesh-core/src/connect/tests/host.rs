//! A member whose connections a test reports by hand, in virtual time.

use core::time::Duration;

use crate::connect::{ConnectionId, Connector, Dial, End, full_capacity};
use crate::secure::Lane;
use crate::{Config, Core, Incarnation, Instant, Join, MemberId, Refusal};

pub(super) const DEAD_TIME: Duration = Duration::from_secs(1);

pub(super) fn id(index: usize) -> MemberId {
    MemberId::new(index).unwrap()
}

/// One of a pair.
pub(super) struct Host {
    pub core: Core<Vec<u8>, 2, 1>,
    pub connector: Connector<2, { full_capacity(2) }>,
    pub peer: MemberId,
    pub now: Instant,
}

impl Host {
    pub(super) fn new(index: usize) -> Self {
        Self::with(Config::new(id(index), 2), full_capacity(2))
    }

    /// Like firmware.
    pub(super) fn small(index: usize) -> Self {
        Self::with(Config { rounds_only: true, ..Config::new(id(index), 2) }, 2)
    }

    fn with(config: Config, capacity: usize) -> Self {
        let (index, now) = (config.id.index(), Instant(1));
        let core = Core::new(config, Incarnation(index as u64 + 1), now);
        Self { core, connector: Connector::new(&config, capacity), peer: id(1 - index), now }
    }

    /// Lets `span` pass, with every poll that the core asks for.
    pub(super) fn wait(&mut self, span: Duration) {
        let end = self.now + span;
        while self.now < end {
            self.now = self.core.poll_at().clamp(self.now, end);
            self.core.poll(self.now);
        }
        self.connector.handle_timeout(&mut self.core, self.now);
    }

    /// How long until the connector next needs the time.
    pub(super) fn next_wait(&self) -> Duration {
        self.connector.poll_at() - self.now
    }

    pub(super) fn dial(&mut self) -> Option<Dial> {
        self.connector.poll_dial(self.now)
    }

    pub(super) fn closed(&mut self) -> Vec<ConnectionId> {
        core::iter::from_fn(|| self.connector.poll_close()).collect()
    }

    /// Returns all that is then to be closed.
    pub(super) fn end(&mut self, id: ConnectionId, end: End) -> Vec<ConnectionId> {
        self.connector.handle_end(&mut self.core, self.now, id, end);
        self.closed()
    }

    /// Waits for the next dial and ends it. Returns the wait that follows.
    pub(super) fn fail_dial(&mut self, end: End) -> Duration {
        self.wait(self.next_wait());
        let dial = self.dial().unwrap();
        assert_eq!(self.end(dial.id, end), [dial.id]);
        self.next_wait()
    }

    /// The dial that is due, taken as far as the end of its handshake.
    pub(super) fn secured_dial(&mut self, lane: Lane) -> ConnectionId {
        let dial = self.dial().unwrap();
        assert_eq!((dial.peer, dial.lane), (self.peer, lane));
        self.connector.handle_connected(&self.core, self.now, dial.id);
        self.connector.handle_secured(&self.core, self.now, dial.id, lane);
        dial.id
    }

    /// A caller, taken as far as the end of its handshake.
    pub(super) fn secured_caller(&mut self, lane: Lane) -> ConnectionId {
        let id = self.connector.handle_caller(self.now).unwrap();
        self.connector.handle_secured(&self.core, self.now, id, lane);
        id
    }

    /// What the peer sends, if it is an ordinary member.
    pub(super) fn peers_join(&self) -> Join {
        Self::new(self.peer.index()).core.greeting(self.core.config().id)
    }

    pub(super) fn receive(
        &mut self,
        id: ConnectionId,
        join: &Join,
    ) -> Result<Option<Lane>, Refusal> {
        self.connector.handle_join(&mut self.core, self.now, id, join)
    }

    /// Takes the peer's JOIN, and says whether that made a link.
    pub(super) fn links(&mut self, id: ConnectionId) -> bool {
        self.receive(id, &self.peers_join()).unwrap().is_some()
    }

    pub(super) fn sent_join(&mut self, id: ConnectionId) -> Option<Join> {
        self.connector.poll_join(&self.core, id)
    }

    pub(super) fn is_linked(&self) -> bool {
        self.core.linked().contains(self.peer)
    }

    /// Passes frames both ways until neither has any.
    pub(super) fn talk(&mut self, other: &mut Self) {
        other.now = self.now;
        while self.send_to(other) | other.send_to(self) {}
    }

    fn send_to(&mut self, other: &mut Self) -> bool {
        self.core.poll(self.now);
        let Some(frame) = self.core.poll_transmit(self.now, self.peer, 4096) else { return false };
        let frame = [frame.head(), frame.payload()].concat();
        other.core.handle_frame(other.now, other.peer, &frame).unwrap();
        true
    }
}
