//! The coordinator's end of an agent.

use std::time::Duration;

use anyhow::Result;
use mesh_core::MemberId;
use meshd_base::hosts::Host;
use meshd_client::control::call::Call;
use meshd_client::control::{Daemons, MemberStatus};

use crate::jobs::protocol::{OUTPUT_WINDOW, Offer, Order, Report, Reservation, StartAgent};
use crate::supervise::channel::{Channel, End};

pub(super) struct AgentHandle {
    pub member: MemberId,
    pub status: MemberStatus,
    pub label: String,
    /// Its line in the job's own host list.
    pub listed: Option<Host>,
    /// `None` once it is gone.
    pub channel: Option<Channel>,
    pub offer: Offer,
    pub reservation: Option<Reservation>,
    /// Written, and not yet acknowledged.
    owed: usize,
}

/// Why an agent is gone.
pub(super) enum Loss {
    Failed(String),
    Gone(crate::supervise::channel::Gone),
}

impl AgentHandle {
    pub(super) fn start(
        daemons: &Daemons,
        status: &MemberStatus,
        listed: Option<Host>,
        grace: Duration,
    ) -> Result<Self> {
        let stream = daemons.open_patiently(status.member())?;
        StartAgent { grace }.send(&stream)?;
        Ok(Self::new(Channel::new(stream, End::Coordinator, grace), status, listed))
    }

    pub(super) fn new(channel: Channel, status: &MemberStatus, listed: Option<Host>) -> Self {
        Self {
            member: status.member(),
            label: status.label(),
            status: status.clone(),
            listed,
            channel: Some(channel),
            offer: Offer::default(),
            reservation: None,
            owed: 0,
        }
    }

    pub(super) fn send(&mut self, order: &Order, bytes: &[u8]) {
        self.channel.iter_mut().for_each(|channel| channel.send_with(order, bytes));
    }

    /// It gives a loss once, and nothing after that.
    pub(super) fn next(&mut self) -> Option<Result<(Report, Vec<u8>), Loss>> {
        let loss = match self.channel.as_mut()?.next().transpose()? {
            Ok((Report::Failed(cause), _)) => Loss::Failed(cause),
            Ok(report) => return Some(Ok(report)),
            Err(gone) => Loss::Gone(gone),
        };
        self.channel = None;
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

impl std::fmt::Display for Loss {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Failed(cause) => cause.fmt(f),
            Self::Gone(gone) => gone.fmt(f),
        }
    }
}
