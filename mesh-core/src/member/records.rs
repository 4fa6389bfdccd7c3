//! What a member shows of the fleet: the records of the status block, and whom it waits for.

use super::Core;
use crate::ids::nanos;
use crate::status::{GroupRecord, MemberRecord, MemberState};
use crate::{GroupId, Instant, MemberId, Profile};

/// A member that is later than this on average holds up the rounds. Less is ordinary jitter.
const LATE_US: f32 = 1000.0;

impl<M: AsRef<[u8]> + AsMut<[u8]>, const MEMBERS: usize, const GROUPS: usize>
    Core<M, MEMBERS, GROUPS>
{
    /// How `member` stands, as seen from here.
    pub fn member_state(&self, now: Instant, member: MemberId) -> MemberState {
        if !self.links.hears().contains(member) {
            MemberState::Absent
        } else if !self.membership.holds(member, self.incarnation(member)) {
            MemberState::Linked
        } else if self.links.is_suspect(now, member) {
            MemberState::Suspect
        } else {
            MemberState::Up
        }
    }

    /// Whether `member` has missed a heartbeat, which is sooner than it becomes suspect.
    #[doc(hidden)]
    pub fn has_missed_a_beat(&self, now: Instant, member: MemberId) -> bool {
        self.links.is_overdue(now, member)
    }

    /// The record of a member of the roster, with a sequence counter of zero.
    pub fn member_record(&self, now: Instant, member: MemberId) -> MemberRecord {
        let (peer, figures) = (self.links.peer(member), &self.groups.figures);
        let Profile { cc, sms, sms_total, blocks_per_sm, backend, gpu, arch, host } = peer.profile;
        let last_second = figures.summary(now, member);
        MemberRecord {
            state: self.member_state(now, member) as u32,
            cc,
            sms,
            sms_total,
            blocks_per_sm,
            rtt_us: last_second.rtt_us,
            wait_us: last_second.wait_us,
            rounds: last_second.rounds,
            round: if member == self.config().id {
                figures.total_rounds
            } else {
                peer.beat.rounds.max(figures.shared_rounds[member.index()])
            },
            gpu,
            arch,
            host,
            backend,
            sequence: 0,
        }
    }

    /// The groups that this member is in.
    pub fn groups(&self) -> impl Iterator<Item = GroupId> + use<M, MEMBERS, GROUPS> {
        self.groups.ids()
    }

    /// The record of a group, with a sequence counter of zero.
    pub fn group_record(&self, now: Instant, group: GroupId) -> GroupRecord {
        let group = self.groups.get(group);
        let (debt, position) = (group.debt(), group.known_position());
        GroupRecord {
            name: group.name,
            epoch: position.epoch.0,
            round: position.completed.0,
            participants: group.participants.bits(),
            owing: debt.map_or(0, |debt| debt.members.bits()),
            waited_ns: debt.map_or(0, |debt| nanos(now - debt.since)),
            period_ns: nanos(group.shape.period),
            reserved: [0; 3],
            sequence: 0,
        }
    }

    /// The member that holds up the rounds. One that is itself kept waiting passes the blame on.
    pub fn waiting_for(&self, now: Instant) -> Option<MemberId> {
        let (me, heard) = (self.config().id, self.links.hears());
        let own = self.own_suspect(now);
        let blamed_by = |member: MemberId| match member {
            _ if member == me => own,
            _ if !heard.contains(member) || self.links.is_suspect(now, member) => None,
            _ => self.links.peer(member).beat.waiting_for,
        };
        let first = own.or_else(|| heard.iter().find_map(blamed_by));
        // Members may wait for each other in a ring, so the chase has a bound.
        core::iter::successors(first, |&member| blamed_by(member)).take(MEMBERS).last()
    }

    /// Whom our own groups wait for: who has stalled one, or else who is latest on average.
    pub(super) fn own_suspect(&self, now: Instant) -> Option<MemberId> {
        self.groups.longest_stalled(now).or_else(|| {
            let wait = |member| (member, self.groups.figures.summary(now, member).wait_us);
            let late = self.links.hears().iter().map(wait).filter(|&(_, wait)| wait >= LATE_US);
            late.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(member, _)| member)
        })
    }
}
