//! The coordinator's end of an agent.

use anyhow::Result;
use mesh_core::MemberId;
use meshd_base::hosts::Host;
use meshd_client::control::MemberStatus;

use crate::jobs::protocol::{Node, OUTPUT_WINDOW, Offer, Order, Report, Reservation};
use crate::supervise::channel::Channel;
use crate::supervise::line::{Doubt, Line, Loss};

pub(super) struct AgentHandle {
    pub member: MemberId,
    pub status: MemberStatus,
    pub label: String,
    /// Its line in the job's own host list.
    pub listed: Option<Host>,
    /// `None` once it is gone.
    pub line: Option<Line>,
    /// Set if it has gone without word that its ranks have.
    pub doubt: Option<Doubt>,
    pub offer: Offer,
    pub reservation: Option<Reservation>,
    /// Written, and not yet acknowledged.
    owed: usize,
}

impl AgentHandle {
    pub(super) fn new(line: Line, status: &MemberStatus, listed: Option<Host>) -> Self {
        Self {
            member: status.member(),
            label: status.label(),
            status: status.clone(),
            listed,
            line: Some(line),
            doubt: None,
            offer: Offer::default(),
            reservation: None,
            owed: 0,
        }
    }

    pub(super) fn node(&self) -> Node {
        Node {
            member: self.member.index(),
            host: self.status.short_address(),
            hostname: self.status.host.clone(),
        }
    }

    pub(super) fn channel(&self) -> Option<&Channel> {
        Some(&self.line.as_ref()?.channel)
    }

    pub(super) fn channel_mut(&mut self) -> Option<&mut Channel> {
        Some(&mut self.line.as_mut()?.channel)
    }

    pub(super) fn send(&mut self, order: &Order, bytes: &[u8]) {
        if let Some(channel) = self.channel_mut() {
            channel.send_with(order, bytes);
        }
    }

    /// It gives a loss once, and nothing after that.
    pub(super) fn next(&mut self) -> Option<Result<(Report, Vec<u8>), Loss>> {
        let loss;
        (loss, self.doubt) = match self.channel_mut()?.next().transpose()? {
            Ok((Report::Failed(cause), bytes)) => (Loss::reported(cause, &bytes), None),
            Ok(report) => return Some(Ok(report)),
            Err(gone) => self.line.take()?.explain(gone),
        };
        self.line = None;
        Some(Err(loss))
    }

    pub(super) fn credit(&mut self, cost: usize) {
        self.owed += cost;
        if self.owed >= OUTPUT_WINDOW / 4 {
            let cost = std::mem::take(&mut self.owed);
            self.send(&Order::Written { cost }, &[]);
        }
    }
}
