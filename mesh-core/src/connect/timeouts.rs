//! How long a connection may take to become a link, and when the connector next needs the time.

use core::time::Duration;

use super::backoff::FIRST_BACKOFF;
use super::{Connection, ConnectionId, Connector, End, Stage};
use crate::ids::nanos;
use crate::status::MemberState;
use crate::{Config, Core, Instant};

// Spans are in nanoseconds, because arithmetic on a `Duration` costs firmware much flash.
pub(super) const MILLISECOND: u64 = 1_000_000;
pub(super) const SECOND: u64 = 1000 * MILLISECOND;

/// The spans that follow from a member's configuration.
#[derive(Debug)]
pub(super) struct Timeouts {
    /// A lost SYN is not sent again for a second, so a connect is cut short and tried anew.
    connect: u64,
    /// From a connection's beginning to the other end's JOIN.
    opening: u64,
    pub longest_backoff: u64,
    /// Firmware may have no listener, and then cannot wait for a peer's dial.
    pub surely_listens: bool,
}

impl Timeouts {
    pub(super) fn new(&Config { dead_time, rounds_only, .. }: &Config) -> Self {
        let dead_time = nanos(dead_time);
        Self {
            connect: (dead_time / 8).max(25 * MILLISECOND),
            opening: dead_time.clamp(SECOND, 10 * SECOND),
            longest_backoff: (dead_time / 4).clamp(FIRST_BACKOFF, SECOND),
            surely_listens: !rounds_only,
        }
    }

    fn expiry(&self, connection: &Connection) -> Option<Instant> {
        let span = if connection.stage == Stage::Connecting { self.connect } else { self.opening };
        connection.is_opening().then(|| connection.timed_from.plus_nanos(span))
    }
}

impl<const MEMBERS: usize, const CAPACITY: usize> Connector<MEMBERS, CAPACITY> {
    /// Ends the connections that take too long, and the links that the core has given up.
    pub fn handle_timeout<M: AsRef<[u8]> + AsMut<[u8]>, const GROUPS: usize>(
        &mut self,
        core: &mut Core<M, MEMBERS, GROUPS>,
        now: Instant,
    ) {
        for index in 0..self.connections.len() {
            let connection = &self.connections[index];
            let is_over = match (connection.stage, connection.peer) {
                (Stage::Linked, Some(peer)) => !core.linked().contains(peer),
                _ => self.timeouts.expiry(connection).is_some_and(|expiry| expiry <= now),
            };
            if is_over {
                self.handle_end(core, now, ConnectionId(index), End::Broken);
            }
        }
        if Self::MAY_HAVE_SPARE_ROOM {
            let is_suspect = |peer| core.member_state(now, peer) == MemberState::Suspect;
            self.suspects = core.linked().filter(is_suspect);
        }
    }

    /// This member was busy or off its core for `delay`, which counts against no connection.
    /// Otherwise a starved fleet cuts its own handshakes short, and stays starved by making them again.
    pub fn handle_delay(&mut self, delay: Duration) {
        for connection in &mut self.connections {
            connection.timed_from = connection.timed_from + delay;
        }
    }

    /// When the next connection times out or the next dial is due. It may be in the past, and is
    /// the last instant if there is neither.
    pub fn poll_at(&self) -> Instant {
        let mut first = Instant(u64::MAX);
        for peer in self.to_dial().iter() {
            first = first.min(self.backoffs[peer.index()].dial_at);
        }
        let expiries = self.connections.iter().filter_map(|it| self.timeouts.expiry(it));
        expiries.fold(first, Instant::min)
    }
}
