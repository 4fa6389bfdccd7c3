//! The member as its host sees it: one source of outputs, and one deadline.

mod connections;
mod groups;
mod start;

use mesh_core::connect::Connector;
use mesh_core::{Core, Instant};

use crate::crypto::Secrets;
use crate::pipe::Pipe;
use crate::problems::Problems;
use crate::{Connection, Output};
use groups::Participant;

/// A member of a roster of up to `MEMBERS`, in up to `GROUPS` groups. `M` is the type of the memory
/// that the host gives a group, such as `&mut [u8]`.
///
/// A host's loop is:
///
/// 1. Act on each [`Output`] of [`poll`](Self::poll), and [`publish`](Self::publish) where it is time.
/// 2. For each connection, send what [`transmit`](Self::transmit) has.
/// 3. Wait for input, until [`poll_at`](Self::poll_at) at most.
/// 4. Report it with [`accept`](Self::accept), [`receive`](Self::receive) and [`ended`](Self::ended).
///
/// A call panics if it is given a group that was left, and may for a connection of `MEMBERS` or more.
pub struct Endpoint<M, const MEMBERS: usize, const GROUPS: usize> {
    core: Core<M, MEMBERS, GROUPS>,
    secrets: Secrets,
    connector: Connector<MEMBERS, MEMBERS>,
    /// By connection: one for each peer, and one for a caller.
    pipes: [Pipe; MEMBERS],
    problems: Problems<MEMBERS>,
    participants: [Option<Participant<M>>; GROUPS],
    /// A call since the last poll may have left something to output.
    stirred: bool,
}

impl<M: AsRef<[u8]> + AsMut<[u8]>, const MEMBERS: usize, const GROUPS: usize>
    Endpoint<M, MEMBERS, GROUPS>
{
    /// The view, the members' records and the results of rounds.
    pub fn core(&self) -> &Core<M, MEMBERS, GROUPS> {
        &self.core
    }

    /// Acts on the time and on what has arrived. The host calls it until it gives `None`.
    ///
    /// The result that a notice refers to is there until the next call that takes `&mut self`.
    pub fn poll(&mut self, now: Instant) -> Option<Output> {
        self.core.poll(now);
        self.connector.handle_timeout(&mut self.core, now);
        let output = (self.connector.poll_close().map(|id| Output::Close(Connection(id.0))))
            .or_else(|| self.problems.next_untold())
            .or_else(|| self.core.poll_event().map(Output::Event))
            .or_else(|| self.next_notice())
            .or_else(|| self.next_dial(now));
        self.stirred = output.is_some() || self.release_notices();
        output
    }

    /// When [`poll`](Self::poll) is next needed if nothing arrives. It may be in the past.
    pub fn poll_at(&self) -> Instant {
        if self.stirred {
            return Instant::default();
        }
        self.core.poll_at().min(self.connector.poll_at())
    }

    /// Leaves the fleet at once, where silence would take the dead time. The host then sends what
    /// [`transmit`](Self::transmit) has, closes its connections, and drops the endpoint.
    pub fn say_goodbye(&mut self) {
        self.core.say_goodbye(false);
        self.connector.handle_leaving();
        self.stirred = true;
    }
}
