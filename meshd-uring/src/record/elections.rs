//! Who leads, and what a leader does for the record itself.
//!
//! No timer starts an election. A member forgets a leader that its view has lost, and says so. Once a
//! majority has, the one with the longest log stands at once, and the others only if it fails.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use meshd_base::clock;
use raft::eraftpb::{ConfChangeTransition, ConfChangeV2};

use super::disk::Job;
use super::node::Node;
use super::seats::{MAX_VOTERS, Seating, VoterId};
use super::{FILE, TITLE};
use crate::process;

/// Between two of a leader's requests for confirmation.
const BEAT: Duration = Duration::from_millis(500);
/// A server whose daemon is there is given up after this.
const SILENCE: Duration = Duration::from_secs(10);
/// Before a second try at an election, doubling.
const PAUSES: std::ops::Range<Duration> = Duration::from_millis(300)..Duration::from_secs(5);
/// In a fleet of more than five, another member then takes a voter's seat.
const LONG_AWAY: Duration = Duration::from_secs(10);
/// Entries that a newcomer may lack when it begins to vote.
const LAG: u64 = 8;

#[derive(Default)]
pub(super) struct Elections {
    /// From the leader, or as the leader from a majority.
    pub heard_at: Option<Instant>,
    /// When we stand, and the pause after that.
    candidacy: Option<(Instant, Duration)>,
    beat_at: Option<Instant>,
    missing_since: HashMap<VoterId, Instant>,
    /// The term in which we have opened the services.
    pub serves_in: Option<u64>,
    /// A service was told that a change has failed, and it may yet be committed.
    has_misled: bool,
}

impl Node {
    /// Says when it is next needed.
    pub(super) fn keep_leader(&mut self, now: Instant) -> Option<Instant> {
        let replica = self.replica.as_ref()?;
        if replica.leads() {
            return self.lead(now);
        } else if self.elections.serves_in.is_some() {
            process::vanish();
        }
        self.elections.beat_at = None;
        let Some(leader) = replica.leader() else { return self.stand(now) };
        let lost_at = *self.elections.heard_at.get_or_insert(now) + SILENCE;
        if now >= lost_at || !self.fellows().any(|(_, it)| it.id == leader && it.leads) {
            self.replica.as_mut()?.forget_leader();
            return Some(now);
        }
        self.elections.candidacy = None;
        self.note_roster();
        Some(lost_at)
    }

    fn stand(&mut self, now: Instant) -> Option<Instant> {
        self.elections.heard_at = None;
        let (replica, own) = (self.replica.as_ref()?, self.standing());
        let all = self.fellows().chain([(self.member, &own)]);
        let may_vote = all.filter(|(_, it)| it.trouble.is_none() && replica.is_voter(it.id));
        let free: Vec<_> = may_vote
            .filter_map(|(member, it)| Some((it.leaderless_at?, Reverse(member), it.id)))
            .collect();
        if !free.iter().any(|it| it.2 == self.id)
            || !replica.is_majority(free.iter().map(|it| it.2))
        {
            self.elections.candidacy = None;
            return None;
        }
        // A member that has just started has yet to hear whether its record is still the fleet's.
        if now < self.started_at + PAUSES.start && !self.has_all_answers() {
            return Some(self.started_at + PAUSES.start);
        }
        let is_best = free.iter().max().is_some_and(|it| it.2 == self.id);
        let later = |pause: Duration| {
            now + pause.mul_f64(1.0 + f64::from(meshd_base::random::bytes::<1>()[0]) / 256.0)
        };
        let first = (if is_best { now } else { later(PAUSES.start) }, PAUSES.start);
        let (at, pause) = self.elections.candidacy.get_or_insert(first);
        let replica = self.replica.as_mut()?;
        if replica.disk.pending > 0 {
            return None;
        } else if now >= *at {
            let _ = replica.raft.campaign();
            (*at, *pause) = (later(*pause), PAUSES.end.min(2 * *pause));
        }
        Some(*at)
    }

    fn lead(&mut self, now: Instant) -> Option<Instant> {
        self.elections.candidacy = None;
        let (replica, obstacle) = (self.replica.as_ref()?, self.obstacle());
        let silent_for = match replica.confirmed_at {
            Some(at) => clock::now() - at,
            None => now - *self.elections.heard_at.as_ref().unwrap_or(&now),
        };
        let must_go = !replica.is_majority(self.fellows().map(|(_, it)| it.id).chain([self.id]))
            || self.trouble.is_some() && replica.is_majority(self.sound_fellows())
            || self.elections.has_misled && obstacle.is_none()
            || silent_for >= SILENCE && obstacle.is_none();
        if must_go && self.elections.serves_in.is_some() {
            process::vanish();
        }
        let replica = self.replica.as_mut()?;
        if must_go {
            replica.confirmed_at = None;
            replica.forget_leader();
            return Some(now);
        }
        self.elections.heard_at.get_or_insert(now);
        self.elections.has_misled |= obstacle.is_some_and(|why| replica.abandon_proposals(&why));
        let is_established = replica.raft.raft.apply_to_current_term();
        if self.elections.beat_at.is_none_or(|at| now >= at) {
            if is_established {
                replica.ask_for_confirmation()
            } else {
                replica.raft.ping()
            }
            self.elections.beat_at = Some(now + BEAT);
        } else if is_established
            && replica.confirmed_at.is_none()
            && replica.raft.raft.pending_read_count() == 0
        {
            replica.ask_for_confirmation();
        }
        if let Some(at) = replica.confirmed_at {
            self.shared.lease.renew(at);
        }
        if is_established && self.reseat(now) && self.replica.as_ref()?.confirmed_at.is_some() {
            self.elections.serves_in = Some(self.replica.as_ref()?.raft.raft.term);
        }
        self.note_roster();
        self.elections.beat_at
    }

    /// Why a leader can commit nothing, or must not.
    pub(super) fn obstacle(&self) -> Option<String> {
        let replica = self.replica.as_ref()?;
        let sound = self.sound_fellows();
        let of_voters =
            || self.troubles().next().map(|(member, why)| format!("on member {member}, {why}"));
        let contest = |rival| {
            format!(
                "members {} and {rival} lead different records, and no quorum holds either; start the \
                 absent members, or stop one of the two and move its {FILE} away",
                self.member
            )
        };
        self.trouble
            .clone()
            .or_else(|| of_voters().filter(|_| !replica.is_majority(sound.chain([self.id]))))
            .or_else(|| self.rival().map(contest))
    }

    pub(super) fn refusal(&self) -> Option<String> {
        let is_out = self.elections.serves_in.is_none() || self.elections.has_misled;
        self.obstacle().or_else(|| {
            is_out.then(|| format!("this member's {FILE} is not the leader of {TITLE}"))
        })
    }

    /// Says whether enough copies vote, so that what is committed now would outlive this member.
    fn reseat(&mut self, now: Instant) -> bool {
        let own = self.standing();
        let may_vote = |(member, it): &(_, &super::peers::Standing)| {
            *member == self.member
                || self.eligible().contains(*member) && it.founding == own.founding
        };
        let mut present: Vec<_> = self
            .in_reach()
            .chain([(self.member, &own)])
            .filter(may_vote)
            .map(|(member, it)| (member, it.id))
            .collect();
        present.sort();
        let eligible = self.eligible().with(self.member);
        let expected = (eligible & self.reach).with(self.member).len().min(MAX_VOTERS);
        let Some(replica) = &mut self.replica else { return false };
        let (conf, raft) = (replica.conf().clone(), &replica.raft.raft);
        let missing_since = &mut self.elections.missing_since;
        missing_since
            .retain(|id, _| conf.voters.contains(id) && present.iter().all(|it| it.1 != *id));
        for &id in conf.voters.iter().filter(|&&id| present.iter().all(|it| it.1 != id)) {
            missing_since.entry(id).or_insert(now);
        }
        let is_joint = !conf.voters_outgoing.is_empty();
        let seating = Seating {
            conf: &conf,
            eligible,
            present: &present,
            is_long_away: &|id| {
                missing_since.get(&id).is_some_and(|since| now - *since >= LONG_AWAY)
            },
            is_caught_up: &|id| {
                raft.prs()
                    .get(id)
                    .is_some_and(|it| it.matched > 0 && it.matched + LAG >= raft.raft_log.committed)
            },
        };
        let changes = if is_joint { Vec::new() } else { seating.next_change() };
        if !raft.has_pending_conf() && (is_joint || !changes.is_empty()) {
            // With no change in it, it ends the time in which the old voters and the new both count.
            let transition = if changes.len() > 1 {
                ConfChangeTransition::Explicit
            } else {
                ConfChangeTransition::Auto
            };
            let change =
                ConfChangeV2 { transition, changes: changes.into(), ..ConfChangeV2::default() };
            let _ = replica.raft.propose_conf_change(Vec::new(), change);
        }
        conf.voters.len() >= expected || now >= self.started_at + super::founding::ANSWER_TIME
    }

    fn note_roster(&mut self) {
        if let Some(replica) = self.replica.as_mut().filter(|it| it.roster != self.roster) {
            replica.roster = self.roster.clone();
            replica.disk.send(Job::Roster(self.roster.clone()));
        }
    }
}
