//! What has changed in the fleet and why: kept for `mesh events`, and written to the log.

use std::collections::VecDeque;
use std::time::Duration;

use mesh_core::limits::{MAX_GROUP_NAME, MAX_MEMBERS};
use mesh_core::status::{GroupRecord, unpad};
use mesh_core::{Event, GroupId, Instant, Loss, MemberId, MemberSet, Round};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use crate::links::Core;

/// Entries kept. The oldest go first, and stalls before the rest once they are half.
const KEPT: usize = 400;
/// A shorter wait for a member is not listed. The core tells of a stall after as long.
const SHORTEST_STALL: Duration = Duration::from_millis(100);
/// Shorter stalls are everyday ones where members compute between rounds.
const STALL_WORTH_LOGGING: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Joined,
    Left,
    Stall,
    Evicted,
    NoQuorum,
    /// Of a program, which only a daemon has.
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Started,
    Restarted,
    Returned,
    Goodbye,
    Refused,
    Silent,
    /// We hear it, and some other member does not.
    Unreachable,
    Late,
    NotJoined,
    Outvoted,
    Program,
    /// Of a rank, which only a daemon has.
    Died,
}

impl Cause {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Started => "it started",
            Self::Restarted => "it restarted",
            Self::Returned => "it is back in reach",
            Self::Goodbye => "it said goodbye",
            Self::Refused => "its port is closed",
            Self::Silent => "its daemon is silent",
            Self::Unreachable => "another member cannot reach it",
            Self::Late => "its participant is late",
            Self::NotJoined => "its participant has not joined",
            Self::Program => "the program failed",
            Self::Died => "its process or its member ended before it left",
            Self::Outvoted => "the fleet went on without it",
        }
    }
}

#[derive(Clone, Copy)]
pub struct Entry {
    pub at: Instant,
    pub kind: Kind,
    pub member: MemberId,
    pub cause: Cause,
    /// The number of the view that this member had then.
    pub view: u64,
    pub began: Instant,
    /// When we gave the member up, if it left.
    pub noticed: Option<Instant>,
    /// `None` while it lasts.
    pub ended: Option<Instant>,
    pub stall: Option<Stall>,
}

#[derive(Clone, Copy)]
pub struct Stall {
    group: GroupId,
    pub name: [u8; MAX_GROUP_NAME],
    pub round: Round,
    /// How many like it this one stands for, itself included, and the longest of the earlier ones.
    pub count: u64,
    pub longest: Duration,
}

/// What we last knew of a member.
#[derive(Clone, Copy, Default)]
struct Past {
    /// Why we gave it up, and its last frame.
    lost: Option<(Cause, Instant)>,
    lost_at: Option<Instant>,
    /// Its incarnation when it last was in our view, and since when it is not.
    incarnation: u64,
    left_at: Option<Instant>,
}

pub struct Journal {
    entries: VecDeque<Entry>,
    pasts: [Past; MAX_MEMBERS],
    view: u64,
    members: MemberSet,
    last_lost: Option<MemberId>,
}

impl Journal {
    pub(super) fn new() -> Self {
        let (entries, pasts) = (VecDeque::with_capacity(KEPT), [Past::default(); MAX_MEMBERS]);
        Self { entries, pasts, view: 0, members: MemberSet::EMPTY, last_lost: None }
    }

    /// The oldest first, without the waits that may yet end before they are stalls.
    pub fn entries(&self, now: Instant) -> impl Iterator<Item = &Entry> {
        let is_short = move |entry: &Entry| now - entry.began < SHORTEST_STALL;
        self.entries.iter().filter(move |entry| entry.kind != Kind::Stall || !is_short(entry))
    }

    fn push(&mut self, now: Instant, kind: Kind, member: MemberId, cause: Cause) -> &mut Entry {
        if self.entries.len() == KEPT {
            let is_stall = |entry: &Entry| entry.kind == Kind::Stall;
            let crowded = self.entries.iter().filter(|entry| is_stall(entry)).count() >= KEPT / 2;
            self.entries
                .remove(self.entries.iter().position(is_stall).filter(|_| crowded).unwrap_or(0));
        }
        let (view, ended) = (self.view, Some(now));
        self.entries.push_back_mut(Entry {
            at: now,
            kind,
            member,
            cause,
            view,
            began: now,
            noticed: None,
            ended,
            stall: None,
        })
    }

    fn ongoing(&mut self, kind: Kind) -> impl Iterator<Item = &mut Entry> {
        self.entries.iter_mut().filter(move |entry| entry.kind == kind && entry.ended.is_none())
    }

    pub(super) fn record(&mut self, now: Instant, core: &Core, event: Event) {
        let me = core.config().id;
        match event {
            Event::Lost { member, cause, silence } => self.lost(now, core, member, cause, silence),
            Event::View { id, members } => {
                info!("view {}: members {members}", id.number);
                let is_same =
                    |id: MemberId| self.pasts[id.index()].incarnation == core.incarnation(id).0;
                let stayed = (self.members & members).filter(is_same);
                let (left, joined) = (self.members - stayed, members - stayed);
                (self.view, self.members) = (id.number, members);
                left.iter().for_each(|member| self.left(now, member));
                joined.iter().for_each(|member| self.joined(now, core, member));
                // Those that we gave up and that stayed all the same.
                members.iter().for_each(|member| self.pasts[member.index()].lost = None);
                self.ongoing(Kind::Evicted).for_each(|entry| entry.ended = Some(now));
            }
            Event::Evicted => {
                warn!("the fleet went on without this member, which joins again");
                self.push(now, Kind::Evicted, me, Cause::Outvoted).ended = None;
            }
            Event::Quorum(true) => {
                info!("this member has a quorum");
                self.ongoing(Kind::NoQuorum).for_each(|entry| entry.ended = Some(now));
            }
            Event::Quorum(false) if core.view().is_some() => {
                warn!("no quorum: rounds pause until enough members are back");
                let member = self.last_lost.unwrap_or(me);
                let cause =
                    self.pasts[member.index()].lost.map_or(Cause::Silent, |(cause, _)| cause);
                self.push(now, Kind::NoQuorum, member, cause).ended = None;
            }
            Event::Stalled { group, members, round } => {
                self.stalled(now, core, group, members, round)
            }
            Event::Resumed { group, .. } => self.end_stalls(now, |stall, _| stall.group == group),
            Event::Halt(member) => info!("member {member} stops the fleet"),
            _ => {}
        }
    }

    fn lost(&mut self, now: Instant, core: &Core, member: MemberId, loss: Loss, silence: Duration) {
        let cause = match loss {
            Loss::Goodbye => Cause::Goodbye,
            Loss::Refused => Cause::Refused,
            Loss::Restarted => Cause::Restarted,
            _ => Cause::Silent,
        };
        warn!("lost member {member}: {}, {silence:.1?} after its last frame", cause.describe());
        let last_frame = now - silence;
        (self.pasts[member.index()].lost, self.last_lost) =
            (Some((cause, last_frame)), Some(member));
        self.pasts[member.index()].lost_at = Some(now);
        for entry in self.entries.iter_mut().filter(|entry| entry.member == member) {
            // Another member may have noticed first, and so the view may have come before the cause.
            let just_left = entry.cause == Cause::Unreachable
                && last_frame <= entry.at
                && now - entry.at < core.config().dead_time;
            if just_left {
                (entry.cause, entry.began, entry.noticed) = (cause, last_frame, Some(now));
            } else if entry.kind == Kind::Stall && entry.ended.is_none() {
                entry.cause = cause;
            }
        }
    }

    fn left(&mut self, now: Instant, member: MemberId) {
        let past = &mut self.pasts[member.index()];
        let (cause, last_frame) = past.lost.unwrap_or((Cause::Unreachable, now));
        past.left_at = Some(now);
        let noticed = past.lost.and(past.lost_at);
        let entry = self.push(now, Kind::Left, member, cause);
        (entry.began, entry.noticed) = (last_frame, noticed);
    }

    fn joined(&mut self, now: Instant, core: &Core, member: MemberId) {
        let (past, incarnation) = (&mut self.pasts[member.index()], core.incarnation(member).0);
        let cause = match std::mem::replace(&mut past.incarnation, incarnation) {
            0 => Cause::Started,
            before if before == incarnation => Cause::Returned,
            _ => Cause::Restarted,
        };
        let out_since = past.left_at.take().unwrap_or(now);
        self.push(now, Kind::Joined, member, cause).began = out_since;
    }

    fn stalled(
        &mut self,
        now: Instant,
        core: &Core,
        group: GroupId,
        members: MemberSet,
        round: Round,
    ) {
        self.end_stalls(now, |stall, _| stall.group == group);
        let Some(record) =
            core.groups().find(|&id| id == group).map(|id| core.group_record(now, id))
        else {
            return;
        };
        for member in members.iter() {
            self.begin_stall(now, group, &record, round, member).began =
                now - Duration::from_nanos(record.waited_ns);
        }
    }

    fn begin_stall(
        &mut self,
        now: Instant,
        group: GroupId,
        record: &GroupRecord,
        round: Round,
        member: MemberId,
    ) -> &mut Entry {
        let absent_from_group = record.participants >> member.index() & 1 == 0;
        let usual = if absent_from_group { Cause::NotJoined } else { Cause::Late };
        let cause = self.pasts[member.index()].lost.map_or(usual, |(cause, _)| cause);
        let entry = self.push(now, Kind::Stall, member, cause);
        let stall = Stall { group, name: record.name, round, count: 1, longest: Duration::ZERO };
        (entry.stall, entry.ended) = (Some(stall), None);
        entry
    }

    /// A group that has stalled may come to wait for others, such as an entrant after its donor. Each is
    /// charged only from then.
    fn begin_later_stalls(&mut self, now: Instant, core: &Core, group: GroupId) {
        let record = core.group_record(now, group);
        if Duration::from_nanos(record.waited_ns) < SHORTEST_STALL {
            return;
        }
        let is_of_group = |entry: &&mut Entry| entry.stall.is_some_and(|it| it.group == group);
        let known = self.ongoing(Kind::Stall).filter(is_of_group).map(|it| it.member).collect();
        for member in (MemberSet::from_bits(record.owing) - known).iter() {
            self.begin_stall(now, group, &record, Round(record.round + 1), member);
        }
    }

    fn end_stalls(&mut self, now: Instant, is_over: impl Fn(&Stall, MemberId) -> bool) {
        let ends = |entry: &Entry| {
            entry.ended.is_none() && entry.stall.is_some_and(|it| is_over(&it, entry.member))
        };
        while let Some(index) = self.entries.iter().position(ends) {
            self.end_stall(now, index);
        }
    }

    /// It takes the place of an earlier one like it, so that slow steps do not bury the losses.
    fn end_stall(&mut self, now: Instant, index: usize) {
        let likeness = |it: &Entry| (it.stall.map(|it| it.name), it.member, it.cause, it.view);
        let entry = self.entries[index];
        let Some(mut stall) = entry.stall.filter(|_| now - entry.began >= SHORTEST_STALL) else {
            self.entries.remove(index);
            return;
        };
        let is_alike = |it: &Entry| it.ended.is_some() && likeness(it) == likeness(&entry);
        let earlier = self.entries.iter().position(is_alike);
        if let Some(Entry { stall: Some(before), began, ended: Some(ended), .. }) =
            earlier.map(|at| self.entries[at])
        {
            (stall.count, stall.longest) = (before.count + 1, before.longest.max(ended - began));
        }
        self.entries[index] = Entry { ended: Some(now), stall: Some(stall), ..entry };
        if let Some(earlier) = earlier {
            self.entries.remove(earlier);
        }
        let (waited, name) = (now - entry.began, unpad(&stall.name));
        if waited >= STALL_WORTH_LOGGING.max(2 * stall.longest) {
            let (member, cause) = (entry.member, entry.cause.describe());
            info!("group {name:?} waited {waited:.1?} for member {member}: {cause}");
        }
    }

    /// Brings the stalls up to date: a group may be gone or wait for others, and a member may be silent.
    pub(super) fn review(&mut self, now: Instant, core: &Core) {
        self.end_stalls(now, |stall, member| {
            let owing = |group| MemberSet::from_bits(core.group_record(now, group).owing);
            !core.groups().any(|group| group == stall.group && owing(group).contains(member))
        });
        core.groups().for_each(|group| self.begin_later_stalls(now, core, group));
        for entry in self.ongoing(Kind::Stall).filter(|entry| entry.cause == Cause::Late) {
            if core.has_missed_a_beat(now, entry.member) {
                entry.cause = Cause::Silent;
            }
        }
    }
}
