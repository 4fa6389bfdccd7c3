//! The coordinator's end of an agent.

use std::time::Duration;

use anyhow::Result;
use mesh_core::MemberId;
use meshd_base::hosts::Host;
use meshd_client::control::{Daemons, MemberStatus, Status};

use crate::jobs::protocol::{Node, OUTPUT_WINDOW, Offer, Order, Report, Reservation, StartAgent};
use crate::supervise::channel::Channel;
use crate::supervise::lease::Mandate;
use crate::supervise::line::{Doubt, Line, Loss, Whereabouts};

pub(in crate::jobs) struct AgentHandle {
    pub member: MemberId,
    pub status: MemberStatus,
    pub label: String,
    /// Its line in the job's own host list.
    pub listed: Option<Host>,
    /// `None` once it is gone.
    pub line: Option<Line>,
    /// Set if it has gone without word that its ranks have.
    pub doubt: Option<Doubt>,
    /// In a job of the record's.
    pub whereabouts: Option<Whereabouts>,
    pub offer: Offer,
    pub reservation: Option<Reservation>,
    /// Written, and not yet acknowledged.
    owed: usize,
}

impl AgentHandle {
    /// With a `mandate`, it can be adopted.
    pub(in crate::jobs) fn start(
        (daemons, status, mandate): (&Daemons, &Status, Option<&Mandate>),
        (member, listed): (&MemberStatus, Option<Host>),
        work: &str,
        grace: Duration,
    ) -> Result<Self> {
        let Some(mandate) = mandate else {
            let line =
                Line::open(daemons, [&status.members[status.id], member], work, grace, StartAgent)?;
            return Ok(Self::new(Some(line), member, listed));
        };
        let under = (daemons.nearest(member.member()), status, mandate);
        let (line, whereabouts) = Line::open_under(under, member, work, grace, StartAgent)?;
        Ok(Self { whereabouts: Some(whereabouts), ..Self::new(Some(line), member, listed) })
    }

    pub(in crate::jobs) fn new(
        line: Option<Line>,
        status: &MemberStatus,
        listed: Option<Host>,
    ) -> Self {
        Self {
            member: status.member(),
            label: status.label(),
            status: status.clone(),
            listed,
            line,
            doubt: None,
            whereabouts: None,
            offer: Offer::default(),
            reservation: None,
            owed: 0,
        }
    }

    pub(in crate::jobs) fn node(&self) -> Node {
        Node {
            member: self.member.index(),
            host: self.status.short_address(),
            hostname: self.status.host.clone(),
        }
    }

    pub(in crate::jobs) fn channel(&self) -> Option<&Channel> {
        Some(&self.line.as_ref()?.channel)
    }

    pub(in crate::jobs) fn channel_mut(&mut self) -> Option<&mut Channel> {
        Some(&mut self.line.as_mut()?.channel)
    }

    pub(in crate::jobs) fn send(&mut self, order: &Order, bytes: &[u8]) {
        if let Some(channel) = self.channel_mut() {
            channel.send_with(order, bytes);
        }
    }

    /// It gives a loss once, and nothing after that.
    pub(in crate::jobs) fn next(&mut self) -> Option<Result<(Report, Vec<u8>), Loss>> {
        let loss;
        (loss, self.doubt) = match self.channel_mut()?.next().transpose()? {
            Ok((Report::Failed(cause), bytes)) => (Loss::reported(cause, &bytes), None),
            Ok(report) => return Some(Ok(report)),
            Err(gone) => self.line.take()?.explain(gone),
        };
        self.line = None;
        Some(Err(loss))
    }

    pub(in crate::jobs) fn credit(&mut self, cost: usize) {
        self.owed += cost;
        if self.owed >= OUTPUT_WINDOW / 4 {
            let cost = std::mem::take(&mut self.owed);
            self.send(&Order::Written { cost }, &[]);
        }
    }
}
