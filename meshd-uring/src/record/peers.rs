//! The streams to other members' servers, and what each has said of itself.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use mesh_core::{MemberId, MemberSet};
use meshd_client::control::Daemon;
use meshd_client::control::call::Call;
use serde::{Deserialize, Serialize};

use super::founding::Founding;
use super::requests::Knock;
use super::seats::VoterId;
use crate::supervise::channel::{Channel, End};

/// Between two dials of a member, doubling.
const PAUSES: std::ops::Range<Duration> = Duration::from_millis(10)..Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    /// It is the first on a link, and comes again whenever it has changed.
    Standing(Box<Standing>),
    /// With Raft's message.
    Raft,
    /// Its receiver has the newest copy, and is to found the record anew from that.
    Recover,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Standing {
    pub id: VoterId,
    pub founding: Option<Founding>,
    pub has_log: bool,
    /// It has none, but knows that others have had one.
    pub has_seen_log: bool,
    /// It has a file that may hold a record.
    pub cannot_read: bool,
    /// The term and the index of its last entry, while it knows no leader.
    pub leaderless_at: Option<(u64, u64)>,
    /// It can reach enough voters for an election.
    pub has_majority: bool,
    pub leads: bool,
    /// The term in which its services are open.
    pub serves_in: Option<u64>,
    /// Somebody there waits for a record.
    pub wants: bool,
    pub is_joining: bool,
    /// Why it cannot write.
    pub trouble: Option<String>,
    /// Why it could not take the last snapshot.
    #[serde(default)]
    pub snapshot_trouble: Option<String>,
}

impl Standing {
    /// Why it cannot keep up with a leader. It may still vote.
    pub(super) fn hindrance(&self) -> Option<&String> {
        self.trouble.as_ref().or(self.snapshot_trouble.as_ref())
    }
}

struct Link {
    member: MemberId,
    channel: Channel,
    /// `None` until it has come.
    standing: Option<Standing>,
}

/// Two members that dial each other at once have two links, and may use either.
pub(super) struct Peers {
    own: MemberId,
    links: Vec<Link>,
    announced: Standing,
    /// When each may be dialled again, and the pause after that.
    redials: BTreeMap<MemberId, (Instant, Duration)>,
}

impl Peers {
    pub(super) fn new(own: MemberId) -> Self {
        Self { own, links: Vec::new(), announced: Standing::default(), redials: BTreeMap::new() }
    }

    pub(super) fn add(&mut self, member: MemberId, stream: UnixStream) {
        let mut channel = Channel::new(stream, End::Coordinator, Duration::ZERO);
        // The daemons' views say who is silent.
        channel.excuse(true);
        channel.send(&Message::Standing(self.announced.clone().into()));
        self.links.push(Link { member, channel, standing: None });
    }

    /// Those of the `members` that have no link. Says when to call again.
    pub(super) fn dial(&mut self, daemon: &Daemon, members: MemberSet) -> Option<Instant> {
        let linked = self.links.iter().map(|link| link.member).collect();
        let (now, mut due_at) = (Instant::now(), None);
        for member in (members.without(self.own) - linked).iter() {
            let (at, pause) = self.redials.entry(member).or_insert((now, PAUSES.start));
            let is_due = now >= *at;
            if is_due {
                (*at, *pause) = (now + *pause, PAUSES.end.min(2 * *pause));
            }
            due_at = due_at.into_iter().chain([*at]).min();
            if is_due
                && let Ok(stream) = daemon.open(member)
                && Knock::Peer(self.own.index()).send(&stream).is_ok()
            {
                self.add(member, stream);
            }
        }
        due_at
    }

    /// So that a member which comes back is dialled at once.
    pub(super) fn forget_failures(&mut self, absent: MemberSet) {
        self.redials.retain(|&member, _| !absent.contains(member));
    }

    /// The latest link of a member is that of its latest server.
    pub(super) fn standing(&self, member: MemberId) -> Option<&Standing> {
        self.links.iter().rev().filter(|it| it.member == member).find_map(|it| it.standing.as_ref())
    }

    pub(super) fn announce(&mut self, standing: Standing) {
        if self.announced != standing {
            let message = Message::Standing(standing.clone().into());
            self.links.iter_mut().for_each(|link| link.channel.send(&message));
            self.announced = standing;
        }
    }

    pub(super) fn send(&mut self, member: MemberId, message: &Message, bytes: &[u8]) {
        let is_it = |link: &&mut Link| link.member == member && link.standing.is_some();
        if let Some(link) = self.links.iter_mut().rfind(is_it) {
            link.channel.send_with(message, bytes);
        }
    }

    pub(super) fn flush(&mut self) {
        self.links.iter_mut().for_each(|link| link.channel.flush());
    }

    pub(super) fn channels(&self) -> impl Iterator<Item = &Channel> {
        self.links.iter().map(|link| &link.channel)
    }

    /// Reads from the links that are `ready`, in the order of [`channels`](Self::channels). Each message
    /// comes with its sender's record, as that was when it was sent.
    pub(super) fn receive(&mut self, ready: &[bool]) -> Vec<Arrival> {
        let (mut arrivals, mut ready) = (Vec::new(), ready.iter());
        self.links.retain_mut(|Link { member, channel, standing }| {
            if ready.next() == Some(&true) {
                channel.receive();
            }
            loop {
                let (message, bytes) = match channel.next() {
                    Ok(Some(heard)) => heard,
                    Ok(None) => return true,
                    Err(_) => return false,
                };
                if let Message::Standing(new) = &message {
                    self.redials.remove(member);
                    *standing = Some(Standing::clone(new));
                }
                let record =
                    standing.as_ref().and_then(|it| Some(it.founding.as_ref()?.id.clone()));
                arrivals.push(Arrival { member: *member, record, message, bytes });
            }
        });
        arrivals
    }
}

pub(super) struct Arrival {
    pub member: MemberId,
    pub record: Option<String>,
    pub message: Message,
    pub bytes: Vec<u8>,
}
