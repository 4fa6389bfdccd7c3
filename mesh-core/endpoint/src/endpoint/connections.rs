//! The host's connections: their bytes go through a [`Pipe`], and their events to the connector.

use mesh_core::connect::{ConnectionId, End, Stage};
use mesh_core::secure::{Lane, RECORD_OVERHEAD};
use mesh_core::{Instant, Join};

use super::Endpoint;
use crate::pipe::Pipe;
use crate::{Connection, MIN_ROOM, Output, Problem};

impl<M: AsRef<[u8]> + AsMut<[u8]>, const MEMBERS: usize, const GROUPS: usize>
    Endpoint<M, MEMBERS, GROUPS>
{
    /// Takes a connection to this member's address. With `None` there is no room just now: the host
    /// closes it, and the caller tries again.
    ///
    /// A host that cannot listen still links, with every peer that can.
    pub fn accept(&mut self, now: Instant) -> Option<Connection> {
        let ConnectionId(index) = self.connector.handle_caller(now)?;
        self.pipes[index] = Pipe::accepted();
        Some(Connection(index))
    }

    /// Takes the next bytes from a connection, however they are cut.
    pub fn receive(&mut self, now: Instant, Connection(index): Connection, mut bytes: &[u8]) {
        self.stirred = true;
        let id = ConnectionId(index);
        while !bytes.is_empty() && !self.pipes[index].owes_notice() {
            let peer = self.connector.peer(id);
            let Err(problem) = self.receive_one(now, id, &mut bytes) else { continue };
            if let Some(peer) = peer {
                self.problems.report(peer, problem);
            }
            match problem {
                // The connector has acted on it.
                Problem::Refused(_) => {}
                _ if self.pipes[index].owes_notice() => {}
                Problem::Forged => self.end(now, id, End::Broken),
                _ => self.end(now, id, End::Disagreed),
            }
        }
    }

    /// Writes the next bytes for a connection to `out`, and returns how many. They count as sent.
    /// The host calls it until it gives 0, whenever the connection is made and can take that much.
    ///
    /// # Panics
    ///
    /// If `out` is shorter than [`MIN_ROOM`].
    pub fn transmit(&mut self, now: Instant, connection: Connection, out: &mut [u8]) -> usize {
        assert!(out.len() >= MIN_ROOM, "transmit needs MIN_ROOM bytes");
        let (id, pipe) = (ConnectionId(connection.0), &mut self.pipes[connection.0]);
        let stage = self.connector.stage(id);
        if matches!(stage, Stage::Closing | Stage::Closed) {
            return 0;
        }
        let mut len = pipe.transmit_handshake(&mut self.secrets, out);
        if let Some(session) = pipe.session() {
            if let Some(join) = self.connector.poll_join(&self.core, id) {
                len += session.seal(join.frame().head(), &[], &mut out[len..]);
                self.stirred |= join.refusal.is_some();
            }
            while let (Stage::Linked, Some(peer)) = (stage, self.connector.peer(id))
                && let Some(room) = out.len().checked_sub(len + RECORD_OVERHEAD)
                && let Some(frame) = self.core.poll_transmit(now, peer, room)
            {
                len += session.seal(frame.head(), frame.payload(), &mut out[len..]);
            }
        } else if pipe.owes_notice() {
            self.end(now, id, End::Disagreed);
        }
        len
    }

    /// A connection broke, was closed by the other end, or could not be made. [`Output::Close`]
    /// follows. If the link is back within the dead time, nothing is lost.
    pub fn ended(&mut self, now: Instant, Connection(index): Connection) {
        self.end(now, ConnectionId(index), End::Broken);
    }

    /// As [`ended`](Self::ended), for a dial that found the port closed. The peer is then given up
    /// at once, and not at the dead time.
    pub fn refused(&mut self, now: Instant, connection: Connection) {
        self.end(now, ConnectionId(connection.0), End::Refused);
    }

    fn end(&mut self, now: Instant, id: ConnectionId, end: End) {
        self.stirred = true;
        self.connector.handle_end(&mut self.core, now, id, end);
    }

    /// Takes from the front of `bytes` as far as the end of one message or record.
    fn receive_one(
        &mut self,
        now: Instant,
        id: ConnectionId,
        bytes: &mut &[u8],
    ) -> Result<(), Problem> {
        let Self { core, secrets, connector, .. } = self;
        let pipe = &mut self.pipes[id.0];
        match (connector.stage(id), connector.peer(id)) {
            (Stage::Linked, Some(peer)) => {
                let handle = |frame: &[u8]| core.handle_frame(now, peer, frame);
                pipe.receive(secrets, bytes, handle)?.transpose()?;
            }
            (Stage::Handshake | Stage::AwaitingJoin, _) => {
                if let Some(join) = pipe.receive(secrets, bytes, Join::parse)? {
                    let join = &join?;
                    if connector.handle_join(core, now, id, join)?.is_some() {
                        self.problems.clear(join.config.id);
                    }
                } else if pipe.session().is_some() {
                    connector.handle_secured(core, now, id, Lane::Round);
                }
            }
            _ => *bytes = &[],
        }
        Ok(())
    }

    pub(super) fn next_dial(&mut self, now: Instant) -> Option<Output> {
        let dial = self.connector.poll_dial(now)?;
        // The host does not say when a dial is taken, so one timeout covers that and the handshake.
        self.connector.handle_connected(&self.core, now, dial.id);
        self.pipes[dial.id.0] = Pipe::Dialled;
        Some(Output::Dial(Connection(dial.id.0), dial.peer))
    }
}
