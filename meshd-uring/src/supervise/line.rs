//! A coordinator's line to an agent, and what its end says of the agent's processes.
//!
//! A line to a daemon on this machine is a socket that the agent itself holds, so it closes only once
//! the agent has gone. A line through two daemons may close while the agent's processes run on.

use std::time::{Duration, Instant};

use anyhow::Result;
use meshd_base::random;
use meshd_client::control::call::{Call, CallError, Cause};
use meshd_client::control::protocol::{GetLastWord, Open, Token};
use meshd_client::control::{Daemon, Daemons, MemberStatus};

use super::agent::Terms;
use super::channel::{Channel, End, Gone};
use crate::process::Stop;

/// A stopping daemon's goodbye is ahead of its agents' last words.
const LAST_WORD_WAIT: Duration = Duration::from_millis(100);

pub(crate) struct Line {
    pub channel: Channel,
    relay: Option<Relay>,
}

/// The daemon here that a line passes through.
#[derive(Clone)]
struct Relay {
    daemon: Daemon,
    token: Token,
}

/// Why an agent is gone.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Loss {
    /// It said so.
    #[error("{0}")]
    Failed(String),
    #[error(transparent)]
    Stopped(Stop),
    #[error(transparent)]
    Gone(Gone),
    /// The agent's member is not at fault.
    #[error("{}", if *.was_stopped { "was stopped, by `mesh down` or a signal" } else { "was killed, or has crashed" })]
    OwnDaemon { was_stopped: bool },
}

/// An agent's processes may be running. None may start in their place until this is over, or the next
/// agent of its name has spoken.
#[derive(Clone)]
pub(crate) struct Doubt {
    relay: Relay,
    until: Instant,
}

impl Line {
    /// From member `own` to an agent on `member`. `work` is the same for each of its successors.
    pub(crate) fn open<Start: Call<Kind = std::convert::Infallible>>(
        daemons: &Daemons,
        [own, member]: [&MemberStatus; 2],
        work: &str,
        grace: Duration,
        start: fn(Terms) -> Start,
    ) -> Result<Self> {
        let daemon = daemons.nearest(member.member());
        let token = daemons.relays_to(member.member(), own.member()).then(random::bytes);
        let stream = daemon.open_with(&Open { member: member.id, is_patient: true, token })?;
        let name = Some(format!("{work} from {} on {}", own.address, member.address));
        let addresses = [&own.address].into_iter().chain(&own.fast).cloned();
        let last_word = token.map(|token| (token, addresses.collect()));
        start(Terms { grace, name, last_word }).send(&stream)?;
        let relay = token.map(|token| Relay { daemon: daemon.clone(), token });
        Ok(Self { channel: Channel::new(stream, End::Coordinator, grace), relay })
    }

    /// For a channel that is over.
    pub(crate) fn explain(self, gone: Gone) -> (Loss, Option<Doubt>) {
        let until = self.channel.given_up_at();
        let relay = match (gone, self.relay) {
            (Gone::Closed, None) => return (Loss::Stopped(Stop::Killed), None),
            (Gone::Closed | Gone::Garbled, Some(relay)) => relay,
            _ => return (Loss::Gone(gone), None),
        };
        let start = Instant::now();
        let loss = loop {
            match relay.last_word() {
                Ok(Some(stop)) => return (Loss::Stopped(stop), None),
                Ok(None) if start.elapsed() < LAST_WORD_WAIT => {
                    std::thread::sleep(Duration::from_millis(1))
                }
                Err(CallError { cause: Cause::Absent | Cause::Closed, .. }) => {
                    break Loss::OwnDaemon { was_stopped: relay.daemon.was_stopped() };
                }
                _ => break Loss::Gone(gone),
            }
        };
        (loss, Some(Doubt { relay, until }))
    }
}

#[cfg(test)]
impl From<Channel> for Line {
    fn from(channel: Channel) -> Self {
        Self { channel, relay: None }
    }
}

impl Loss {
    /// From an agent's last message, with its bytes.
    pub(crate) fn reported(cause: String, bytes: &[u8]) -> Self {
        let stop = bytes.first().copied().and_then(Stop::from_number);
        stop.map_or(Self::Failed(cause), Self::Stopped)
    }
}

impl Relay {
    fn last_word(&self) -> Result<Option<Stop>, CallError> {
        let number = self.daemon.call_within(LAST_WORD_WAIT, &GetLastWord(self.token))?;
        Ok(number.map(|number| Stop::from_number(number).unwrap_or(Stop::Killed)))
    }
}

impl Doubt {
    pub(crate) fn is_over(&self) -> bool {
        Instant::now() >= self.until || self.relay.last_word().is_ok_and(|word| word.is_some())
    }
}
