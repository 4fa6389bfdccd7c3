//! A coordinator's line to an agent, and what its end says of the agent's processes.
//!
//! A line to a daemon on this machine is a socket that the agent itself holds, so it closes only once
//! the agent has gone. A line through two daemons may close while the agent's processes run on.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::Result;
use mesh_core::{Capabilities, MemberId};
use meshd_base::random;
use meshd_client::control::call::{Call, CallError, Cause};
use meshd_client::control::protocol::{GetLastWord, Open, Token};
use meshd_client::control::{Daemon, Daemons, MemberStatus, Status};
use rustix::event::{PollFd, PollFlags};
use serde::{Deserialize, Serialize};

use super::adoption::Adopt;
use super::agent::Terms;
use super::channel::{self, Channel, End, Gone};
use super::lease::{LEASE, Mandate};
use crate::process::Stop;

/// A stopping daemon's goodbye is ahead of its agents' last words.
const LAST_WORD_WAIT: Duration = Duration::from_millis(100);
/// Between two tries to reach an absent member's agent.
const REDIAL_PERIOD: Duration = Duration::from_millis(50);
/// The members that an agent's last word goes to. The record's voters are nearly always the lowest.
const SUCCESSORS: usize = 8;
/// What a member may take beyond its grace to end its processes.
const MARGIN: Duration = Duration::from_secs(3);

/// All that a successor needs to find an agent. It is stored as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Whereabouts {
    pub member: usize,
    /// The member's entry in the roster, which outlasts a change of its id.
    pub host: String,
    pub name: String,
    pub grace: Duration,
    /// That of its last word. Without one, it cannot be adopted.
    pub token: Option<Token>,
}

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
    /// Where a last word would arrive.
    relay: Option<Relay>,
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
        let name = Some(format!("{work} from {} on {}", own.address, member.address));
        let token = daemons.relays_to(member.member(), own.member()).then(random::bytes);
        let last_word = token.map(|token| (token, addresses(own)));
        let terms = Terms { grace, name, last_word, term: None, successors: Vec::new() };
        Self::start(daemons.nearest(member.member()), member.id, token, terms, start)
    }

    /// The same for a coordinator that may get a successor. The agent is to be given no work until its
    /// whereabouts are stored.
    pub(crate) fn open_under<Start: Call<Kind = std::convert::Infallible>>(
        (daemon, status, mandate): (&Daemon, &Status, &Mandate),
        member: &MemberStatus,
        work: &str,
        grace: Duration,
        start: fn(Terms) -> Start,
    ) -> Result<(Self, Whereabouts)> {
        let (own, is_fleets) = (&status.members[status.id], mandate.lease.is_some());
        let name = format!(
            "{work} from {} on {}",
            if is_fleets { "the record" } else { &own.address },
            member.address
        );
        let may_lead = |it: &&MemberStatus| {
            is_fleets && it.id != own.id && status.is_present(it) && it.has(Capabilities::RECORD)
        };
        let (token, is_adoptable) = (random::bytes(), member.has(Capabilities::ADOPTION));
        let terms = Terms {
            grace,
            name: Some(name.clone()),
            last_word: Some((token, addresses(own))),
            term: Some(mandate.term),
            successors: status
                .members
                .iter()
                .filter(may_lead)
                .take(SUCCESSORS)
                .map(addresses)
                .collect(),
        };
        let mut this =
            Self::start(daemon, member.id, (member.id != own.id).then_some(token), terms, start)?;
        this.channel.set_mandate(mandate);
        let (host, token) = (member.address.clone(), is_adoptable.then_some(token));
        Ok((this, Whereabouts { member: member.id, host, name, grace, token }))
    }

    fn start<Start: Call<Kind = std::convert::Infallible>>(
        daemon: &Daemon,
        member: usize,
        token: Option<Token>,
        terms: Terms,
        start: fn(Terms) -> Start,
    ) -> Result<Self> {
        let (stream, grace) =
            (daemon.open_with(&Open { member, is_patient: true, token })?, terms.grace);
        start(terms).send(&stream)?;
        let relay = token.map(|token| Relay { daemon: daemon.clone(), token });
        Ok(Self { channel: Channel::new(stream, End::Coordinator, grace), relay })
    }

    /// To an agent of an earlier coordinator. While its member is absent, the line is just silent.
    pub(crate) fn adopt(
        daemon: &Daemon,
        mandate: &Mandate,
        member: MemberId,
        agent: &Whereabouts,
    ) -> Option<Self> {
        let relay = Relay { daemon: daemon.clone(), token: agent.token? };
        let request = Adopt { name: agent.name.clone(), term: mandate.term, grace: agent.grace };
        let stream = relay.reach(member, &request).or_else(|| {
            let ((ours, theirs), relay) = (UnixStream::pair().ok()?, relay.clone());
            meshd_base::threads::spawn(move || relay.keep_trying(member, &request, &theirs))
                .ok()?;
            Some(ours)
        })?;
        let mut channel = Channel::new(stream, End::Coordinator, agent.grace);
        channel.set_mandate(mandate);
        channel.allow_for_lease();
        Some(Self { channel, relay: Some(relay) })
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
        (loss, Some(Doubt { relay: Some(relay), until }))
    }
}

fn addresses(member: &MemberStatus) -> Vec<String> {
    [&member.address].into_iter().chain(&member.fast).cloned().collect()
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
    fn reach(&self, member: MemberId, request: &Adopt) -> Option<UnixStream> {
        // The daemon ends a stream only for a word that comes after its start.
        self.last_word().ok()?.is_none().then_some(())?;
        let open = Open { member: member.index(), is_patient: true, token: Some(self.token) };
        self.daemon.open_with(&open).ok().filter(|stream| request.send(stream).is_ok())
    }

    /// Until the agent is reached or has said its last word, or the coordinator has hung up.
    fn keep_trying(&self, member: MemberId, request: &Adopt, coordinator: &UnixStream) {
        while matches!(self.last_word(), Ok(None) | Err(CallError { cause: Cause::TimedOut, .. })) {
            if let Some(agent) = self.reach(member, request) {
                let _ = super::splice(coordinator, &agent);
                return;
            }
            let mut end = [PollFd::new(coordinator, PollFlags::RDHUP)];
            if channel::wait(&mut end, Some(Instant::now() + REDIAL_PERIOD)).is_err()
                || !end[0].revents().is_empty()
            {
                return;
            }
        }
    }

    fn last_word(&self) -> Result<Option<Stop>, CallError> {
        let number = self.daemon.call_within(LAST_WORD_WAIT, &GetLastWord(self.token))?;
        Ok(number.map(|number| Stop::from_number(number).unwrap_or(Stop::Killed)))
    }
}

impl Doubt {
    /// About an earlier coordinator's agent that cannot be adopted.
    pub(crate) fn inherited(grace: Duration) -> Self {
        Self { relay: None, until: Instant::now() + LEASE + grace + MARGIN }
    }

    pub(crate) fn is_over(&self) -> bool {
        let has_word = |relay: &Relay| relay.last_word().is_ok_and(|word| word.is_some());
        Instant::now() >= self.until || self.relay.as_ref().is_some_and(has_word)
    }
}

impl Whereabouts {
    /// Its member's id now. `None` if that has left the roster.
    pub(crate) fn find(&self, roster: &[String]) -> Option<MemberId> {
        find_host(roster, self.member, &self.host)
    }
}

/// The member with the entry `host`, which once had that `id`.
pub(crate) fn find_host(roster: &[String], id: usize, host: &str) -> Option<MemberId> {
    let name =
        |entry: &str| meshd_base::hosts::parse_list(entry).ok().map(|mut it| it.remove(0).name);
    let namesakes: Vec<_> =
        (0..roster.len()).filter(|&at| name(&roster[at]) == name(host)).collect();
    // A fleet on one machine gets other ports at each start.
    let moved = match namesakes[..] {
        [only] => Some(only),
        _ => namesakes.contains(&id).then_some(id),
    };
    MemberId::new(roster.iter().position(|entry| entry == host).or(moved)?)
}
