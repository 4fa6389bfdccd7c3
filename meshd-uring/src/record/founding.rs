//! How a record begins, how a member comes to have it, and how it begins again without its majority.
//!
//! A founder seats all the first voters at once, with ids that nobody has for those that are absent.
//! So two records that are founded at the same time cannot both have a majority.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use mesh_core::{Capabilities, MemberId, MemberSet};
use meshd_base::hosts;
use raft::eraftpb::{ConfState, SnapshotMetadata};
use serde::{Deserialize, Serialize};

use super::node::Node;
use super::peers::{Message, Standing};
use super::replica::Replica;
use super::seats::{self, MAX_VOTERS, VoterId};
use super::{TITLE, disk, sqlite};
use crate::process;

/// How long a member that is present may take to say whether it has a record.
pub(super) const ANSWER_TIME: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Founding {
    /// It starts with the time, so a later record has a greater one.
    pub id: String,
    voters: Vec<VoterId>,
    /// The records that this one was recovered from.
    replaces: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Identity {
    pub id: VoterId,
    pub founding: Founding,
    /// A member that does not vote has no log, and must still not help to found another record.
    #[serde(default)]
    pub has_seen_log: bool,
}

impl Founding {
    fn new(voters: &[(MemberId, VoterId)], replaces: Vec<String>) -> Self {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
        let id = format!("{time:012x}{}", hex::encode(meshd_base::random::bytes::<2>()));
        Self { id, voters: seats::with_double(voters).into_iter().collect(), replaces }
    }

    fn descends_from(&self, other: &Self) -> bool {
        self.replaces.contains(&other.id)
    }

    /// Of two records that meet, at most one may give way, or the fleet would be left with neither. So a
    /// recovery decides, and only otherwise whether the other [has the fleet](Node::has_fleet).
    fn gives_way_to(&self, other: &Self, other_has_fleet: bool) -> bool {
        other.descends_from(self)
            || other_has_fleet && other.id != self.id && !self.descends_from(other)
    }

    pub(super) fn start(&self) -> SnapshotMetadata {
        let conf_state = Some(ConfState::from((self.voters.clone(), []))).into();
        SnapshotMetadata { conf_state, index: 1, term: 1, ..SnapshotMetadata::default() }
    }
}

impl Node {
    /// Opens the copy that is on disk, if there is one.
    pub(super) fn load(&mut self) {
        if self.replica.is_none() && super::is_in(&self.shared.state_dir) {
            self.trouble = self.open_replica(None).err().map(|error| format!("{error:#}"));
            self.cannot_read = self.trouble.is_some();
        }
    }

    fn open_replica(&mut self, identity: Option<Identity>) -> Result<()> {
        let state_dir = &self.shared.state_dir;
        self.lock = Some(self.lock.take().map_or_else(|| sqlite::lock_directory(state_dir), Ok)?);
        let file = disk::open(state_dir)?;
        // A file that could not be read a moment ago may have a log.
        if let Some(identity) = identity
            && disk::load(&file)?.is_none_or(|it| it.log.is_blank())
        {
            disk::begin(&file, &identity)?;
        }
        self.replica = Replica::open(file, self.inbox.post())?;
        self.id = self.replica.as_ref().map_or(self.id, |it| it.identity.id);
        Ok(())
    }

    fn adopt(&mut self, founding: Founding) {
        // Its votes are forgotten, so it must not be taken for the one that gave them.
        if self.replica.as_ref().is_some_and(|it| it.raft.raft.term > 1) {
            self.id = seats::new_id(self.member);
        }
        self.close_replica();
        // Only a record that had a log is recovered.
        let has_seen_log = !founding.replaces.is_empty();
        let opened = self.open_replica(Some(Identity { id: self.id, founding, has_seen_log }));
        self.trouble = opened.err().map(|error| format!("{error:#}"));
    }

    fn close_replica(&mut self) {
        if let Some(replica) = self.replica.take() {
            replica.disk.stop();
        }
        // What the old thread has said would pass for the next one's.
        self.drop_disk_events();
    }

    /// Joins the record that the others have, or founds one.
    pub(super) fn find_record(&mut self) {
        if self.trouble.is_some() || self.replica.as_ref().is_some_and(|it| it.disk.pending > 0) {
            return;
        }
        let own = self.standing();
        if own.has_log {
            return self.give_way(&own);
        } else if self.fellows().any(|(_, it)| it.has_log) {
            self.replica.iter_mut().for_each(Replica::note_log_of_others);
        }
        let rank = |it: &Standing| {
            let record = it.founding.as_ref()?;
            let is_current = !self.copies_in_reach().any(|(.., other)| other.descends_from(record));
            Some((is_current, it.leads, it.has_log, record.replaces.len(), record.id.clone()))
        };
        let best = self.in_reach().map(|(_, it)| it).max_by_key(|it| rank(it));
        match best.filter(|it| rank(it) > rank(&own)).and_then(|it| it.founding.clone()) {
            Some(founding) if own.founding.as_ref() != Some(&founding) => self.adopt(founding),
            Some(_) => {}
            None => self.found(&own),
        }
    }

    fn found(&mut self, own: &Standing) {
        let standings = || self.in_reach().chain([(self.member, own)]);
        let is_sound = |(member, it): &(MemberId, &Standing)| {
            self.eligible().contains(*member) && it.trouble.is_none()
        };
        let mut voters: Vec<_> =
            standings().filter(is_sound).map(|(member, it)| (member, it.id)).collect();
        voters.sort();
        // One with no log is founded again if its voters have lost their ids before they stored them.
        let is_stuck =
            self.replica.as_ref().is_none_or(|it| !it.is_majority(voters.iter().map(|it| it.1)));
        let may_found = is_stuck
            && standings().any(|(_, it)| it.wants)
            && voters.first().is_some_and(|(lowest, _)| *lowest == self.member)
            && self.status.quorum
            && self.is_quorum(voters.iter().map(|it| it.0).collect())
            && self.silent().is_empty()
            && !standings().any(|(_, it)| it.has_seen_log || it.cannot_read)
            && !self.has_released_daemon();
        if may_found {
            let absent = self.eligible() - voters.iter().map(|it| it.0).collect();
            voters.extend(absent.iter().map(|member| (member, seats::new_id(member))));
            voters.truncate(MAX_VOTERS);
            self.adopt(Founding::new(&voters, Vec::new()));
        }
    }

    /// A record of its own is set aside for one that was recovered from it, or that the fleet has.
    fn give_way(&mut self, own: &Standing) {
        let Some(ours) = &own.founding else { return };
        let wins = |&(_, other, record): &(_, &Standing, &Founding)| {
            ours.gives_way_to(record, other.leads && self.has_fleet(record))
        };
        let Some((.., winner)) = self.copies_in_reach().find(wins) else { return };
        // The services have the file open. Our successor hears the same before it serves.
        if self.elections.serves_in.is_some() {
            process::vanish();
        }
        let (id, founding) = (seats::new_id(self.member), winner.clone());
        self.close_replica();
        let state_dir = &self.shared.state_dir;
        if let Err(error) = disk::set_aside(state_dir, &ours.id) {
            self.trouble = Some(format!("{error:#}"));
            return;
        }
        // So that we help to found no blank record if the winner's holders are lost now. If it fails,
        // our successor adopts the winner as any newcomer does, and reports a disk's trouble.
        let identity = Identity { id, founding, has_seen_log: true };
        let _ = disk::open(state_dir).and_then(|file| disk::begin(&file, &identity));
        process::vanish()
    }

    /// The others that have more of a record than its name. Only such a one can displace a copy.
    fn copies_in_reach(&self) -> impl Iterator<Item = (MemberId, &Standing, &Founding)> {
        let with_log = self.in_reach().filter(|(_, it)| it.has_log);
        with_log.filter_map(|(member, it)| Some((member, it, it.founding.as_ref()?)))
    }

    /// Whether a quorum holds `record`. A member with no log may still change sides, so those with one
    /// must be a quorum too, or a majority of the voters where not all members vote.
    fn has_fleet(&self, record: &Founding) -> bool {
        let own = self.standing();
        let all = self.in_reach().chain([(self.member, &own)]);
        let holders: Vec<_> = all.filter(|(_, it)| it.founding.as_ref() == Some(record)).collect();
        let with_log: MemberSet = holders.iter().filter(|it| it.1.has_log).map(|it| it.0).collect();
        self.is_quorum(holders.iter().map(|it| it.0).collect())
            && (self.is_quorum(with_log) || with_log.len() > MAX_VOTERS / 2)
    }

    /// A member that leads another record, which may yet displace ours with all that we take meanwhile.
    pub(super) fn rival(&self) -> Option<MemberId> {
        let ours = &self.replica.as_ref()?.identity.founding;
        let mut copies = self.copies_in_reach();
        let (member, ..) =
            copies.find(|(_, it, record)| it.leads && ours.gives_way_to(record, true))?;
        (!self.has_fleet(ours)).then_some(member)
    }

    pub(super) fn has_released_daemon(&self) -> bool {
        self.status.members.iter().any(|it| it.sms > 0 && !it.has(Capabilities::RECORD))
    }

    /// As for a view.
    pub(super) fn is_quorum(&self, members: MemberSet) -> bool {
        let mut config = mesh_core::Config::new(self.member, self.status.members.len());
        config.nonvoters =
            self.status.members.iter().filter(|it| it.is_nonvoter).map(|it| it.member()).collect();
        config.is_quorum(members)
    }

    /// Without their ports, which a fleet on one machine changes at each start.
    pub(super) fn hosts(&self) -> Vec<String> {
        let hosts =
            self.status.members.iter().flat_map(|it| hosts::parse_list(&it.address)).flatten();
        let mut names: Vec<_> = hosts.map(|host| host.name).collect();
        names.sort();
        names
    }

    /// Of the record that the most members in reach have, the member with the newest copy.
    fn newest_copy(&self) -> Option<MemberId> {
        let own = self.standing();
        let all = || {
            self.in_reach()
                .chain([(self.member, &own)])
                .filter(|(_, it)| (it.has_log || it.has_seen_log) && it.trouble.is_none())
        };
        let holders = |one: &Standing| all().filter(|(_, it)| it.founding == one.founding).count();
        let newest = all().max_by_key(|&(member, it)| {
            (
                it.has_log,
                holders(it),
                it.founding.as_ref().map(|it| &it.id),
                it.leaderless_at,
                std::cmp::Reverse(member),
            )
        });
        newest.map(|(member, _)| member)
    }

    /// After a change of the roster that has left too few voters, once all its members are there.
    pub(super) fn reseat_for_new_roster(&mut self) {
        let has_changed = self
            .replica
            .as_ref()
            .is_some_and(|it| !it.roster.is_empty() && it.roster != self.roster);
        let is_whole = self
            .eligible()
            .without(self.member)
            .iter()
            .all(|it| self.standing_of(it).is_some_and(|it| it.hindrance().is_none()));
        if has_changed && is_whole && self.newest_copy() == Some(self.member) {
            self.refound();
        }
    }

    pub(super) fn recover(&mut self) -> Result<usize, String> {
        let newest = self.newest_copy();
        let member = newest
            .ok_or(format!("no member in reach has a copy of {TITLE}; start one that has"))?;
        self.peers.send(member, &Message::Recover, &[]);
        Ok(member.index())
    }

    pub(super) fn refound(&mut self) {
        let may =
            |it: &mut Replica| it.leader().is_none() && (it.has_log() || it.identity.has_seen_log);
        let Some(replica) = self.replica.take_if(may) else { return };
        let Founding { id, replaces, .. } = replica.identity.founding.clone();
        let founding = Founding::new(&[(self.member, self.id)], [replaces, vec![id]].concat());
        replica.refound(Identity { id: self.id, founding, has_seen_log: true });
        process::vanish()
    }
}

#[test]
fn a_recovery_decides_between_two_records_before_the_fleet_does() {
    let record = |id: &str, replaces: &[&str]| Founding {
        id: id.into(),
        voters: Vec::new(),
        replaces: replaces.iter().map(|&it| it.into()).collect(),
    };
    let (old, recovered, foreign) = (record("a", &[]), record("b", &["a"]), record("c", &[]));
    for has_fleet in [false, true] {
        assert!(old.gives_way_to(&recovered, has_fleet));
        assert!(!recovered.gives_way_to(&old, has_fleet));
        assert!(!old.gives_way_to(&old, has_fleet));
        assert_eq!(recovered.gives_way_to(&foreign, has_fleet), has_fleet);
        assert_eq!(recovered.gives_way_to(&record("d", &["a"]), has_fleet), has_fleet);
    }
}
