//! One member: links, membership and groups behind one set of calls.

mod borrowing;
mod lateness;
mod plain;
mod records;

pub use plain::Trailer;

use crate::event::Events;
use crate::groups::{Copier, Groups, copy_at_once};
use crate::limits::{MAX_FRAME, MAX_GROUPS, MAX_MEMBERS, MIN_FRAME};
use crate::links::Links;
use crate::membership::{Change, Membership};
use crate::wire::{DATA_HEAD_ROOM, Echo, Frame};
use crate::{Capabilities, IS_HOSTED, Transmit, ViewId};
use crate::{Config, Event, GroupId, GroupSpec, Incarnation, Instant, Join, JoinError, Loss};
use crate::{Malformed, MemberId, MemberSet, Notice, Operation, PublishError, Refusal, Round};

/// A member of a roster of up to `MEMBERS`, in up to `GROUPS` groups whose memory is an `M` each.
///
/// A host's loop is:
///
/// 1. Connect to the peers outside [`linked`](Self::linked), exchange [`Join`] frames, and call
///    [`link_up`](Self::link_up). Close the links that drop out of `linked`.
/// 2. Give what arrives to [`handle_frame`](Self::handle_frame).
/// 3. Call [`poll`](Self::poll), after any input and at [`poll_at`](Self::poll_at).
/// 4. Send what [`poll_transmit`](Self::poll_transmit) has for the peers in [`due`](Self::due).
/// 5. Take each group's [`poll_notice`](Self::poll_notice), and [`publish`](Self::publish).
///
/// A call with a [`GroupId`] that has been left panics.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Core<M, const MEMBERS: usize, const GROUPS: usize> {
    links: Links<MEMBERS>,
    membership: Membership<MEMBERS>,
    groups: Groups<M, MEMBERS, GROUPS>,
    events: Events,
    /// Something has changed that membership has yet to consider.
    unsettled: bool,
    poll_at: Instant,
    /// Set once we are leaving: whether the whole fleet should.
    halt: Option<bool>,
    goodbyes_due: MemberSet,
}

impl<M: AsRef<[u8]> + AsMut<[u8]>, const MEMBERS: usize, const GROUPS: usize>
    Core<M, MEMBERS, GROUPS>
{
    /// `incarnation` must be random: it is all the entropy that the core needs.
    ///
    /// # Panics
    ///
    /// If the roster is longer than `MEMBERS`, or the id is not in it, or it announces a capability
    /// that this build leaves out.
    pub fn new(config: Config, incarnation: Incarnation, now: Instant) -> Self {
        const { assert!(MEMBERS <= MAX_MEMBERS && GROUPS <= MAX_GROUPS) };
        assert!(config.id.index() < config.roster_size && config.roster_size <= MEMBERS);
        assert!(IS_HOSTED || !config.capabilities.covers(Capabilities::STEADY_GROUPS));
        Self {
            links: Links::new(config, incarnation, now),
            membership: Membership::new(config.id),
            groups: Groups::new(config.id, now),
            events: Events::default(),
            unsettled: true,
            poll_at: now,
            halt: None,
            goodbyes_due: MemberSet::EMPTY,
        }
    }

    /// What it was started with.
    pub fn config(&self) -> &Config {
        self.links.config()
    }

    /// Our first frame on a connection to `peer`.
    pub fn greeting(&self, peer: MemberId) -> Join {
        let config = *self.config();
        Join::new(config, self.links.peer(config.id).incarnation, peer)
    }

    /// Who sent `join`, if [`link_up`](Self::link_up) would accept it.
    pub fn vet(&self, join: &Join) -> Result<MemberId, Refusal> {
        self.links.vet(join)
    }

    /// Makes the connection on which `join` came the link to its sender, in place of any other.
    pub fn link_up(&mut self, now: Instant, join: &Join) -> Result<MemberId, Refusal> {
        let peer = self.vet(join)?;
        let was_heard = self.links.hears().contains(peer);
        let is_new = self.links.admit(now, join);
        self.membership.link_up(peer, was_heard && !is_new);
        self.groups.link_up(peer, is_new);
        if IS_HOSTED {
            self.groups.know_steady = self.members_with(Capabilities::STEADY_GROUPS);
        }
        if is_new && self.view().is_some_and(|(_, members)| members.contains(peer)) {
            // No verdict may rest on what the old incarnation reported.
            self.groups.call_roll_of_all(&self.membership);
        }
        self.unsettled = true;
        Ok(peer)
    }

    /// The link to `peer` broke. If it is back within the dead time, nothing is lost.
    pub fn link_down(&mut self, peer: MemberId) {
        self.links.disconnect(peer);
    }

    /// Nothing listens at `peer`'s address, so there is no need to wait out the dead time.
    pub fn link_refused(&mut self, now: Instant, peer: MemberId) {
        if !(self.linked() | self.links.gone()).contains(peer) {
            self.links.lose(now, peer, Loss::Refused);
            self.unsettled = true;
        }
    }

    /// The peers with a link.
    pub fn linked(&self) -> MemberSet {
        self.links.connected()
    }

    /// The incarnation of `member` that last had a link.
    pub fn incarnation(&self, member: MemberId) -> Incarnation {
        self.links.peer(member).incarnation
    }

    /// What `member` announced when it last linked, which is nothing if it never has.
    pub fn capabilities(&self, member: MemberId) -> Capabilities {
        self.links.peer(member).capabilities
    }

    /// The members of the roster whose [`capabilities`](Self::capabilities) cover `wanted`. A set
    /// of members may use the feature if this covers the set, and the rest of it must upgrade.
    pub fn members_with(&self, wanted: Capabilities) -> MemberSet {
        self.config().roster().filter(|member| self.capabilities(member).covers(wanted))
    }

    /// Takes one whole frame from the link to `from`.
    pub fn handle_frame(
        &mut self,
        now: Instant,
        from: MemberId,
        frame: &[u8],
    ) -> Result<(), Malformed> {
        self.handle(now, from, Frame::parse(frame, self.config().roster())?)
    }

    /// `None` stands for a kind of frame from a later release.
    fn handle(
        &mut self,
        now: Instant,
        from: MemberId,
        frame: Option<Frame<'_>>,
    ) -> Result<(), Malformed> {
        if !self.linked().contains(from) {
            return Ok(());
        }
        self.groups.now = now;
        self.links.hear(now, from);
        let Some(frame) = frame else { return Ok(()) };
        match frame {
            Frame::Beat(beat) => self.links.handle_beat(from, beat),
            Frame::Echo(Echo { ping, clock }) => {
                self.groups.figures.record_echo(from, now - ping);
                self.groups.figures.clocks.record(now, from, ping, clock);
            }
            Frame::Goodbye { halt } => {
                self.links.lose(now, from, Loss::Goodbye);
                self.unsettled = true;
                if halt {
                    self.events.push(Event::Halt(from));
                }
            }
            Frame::Stance(stance) => {
                self.membership.handle_stance(from, stance);
                self.unsettled = true;
            }
            Frame::View(view, payload) => {
                let news =
                    self.membership.handle_view(view, payload, &self.links, &mut self.events);
                self.apply(news?);
            }
            frame => {
                let seated = self.membership.holds(from, self.incarnation(from));
                self.groups.handle_frame(now, (from, seated), frame, &self.membership)?;
            }
        }
        Ok(())
    }

    fn apply(&mut self, change: Option<Change>) {
        let Some(Change { evicted }) = change else { return };
        if evicted {
            self.groups.ids().for_each(|group| self.groups.evict(group));
        }
        self.groups.call_roll_of_all(&self.membership);
        self.unsettled = true;
    }

    /// When [`poll`](Self::poll) is next needed if nothing arrives.
    pub fn poll_at(&self) -> Instant {
        let is_due = self.unsettled || self.groups.is_busy() || self.groups.has_stall_changed();
        if is_due { Instant::default() } else { self.poll_at }
    }

    /// Acts on the time and on what has arrived. Says whether the status may have changed.
    pub fn poll(&mut self, now: Instant) -> bool {
        self.groups.now = now;
        self.groups.work_on();
        if now < self.poll_at && !self.unsettled && !self.groups.has_stall_changed() {
            return false;
        }
        let heard = self.links.hears();
        self.links.poll(now);
        self.groups.figures.poll(now);
        self.groups.watch_stalls(now, &mut self.events);
        if now >= self.poll_at {
            self.links.set_own_beat(self.groups.figures.total_rounds, self.own_suspect(now));
        }
        self.unsettled |= heard != self.links.hears() || self.membership.poll_at() <= now;
        while core::mem::take(&mut self.unsettled) && self.halt.is_none() {
            let change = self.membership.reconsider(now, &self.links, &mut self.events);
            self.apply(change);
        }
        let answering = self.membership.incumbents(&self.links) & self.links.hears();
        let quorum = answering.contains(self.config().id) && self.config().is_quorum(answering);
        self.groups.set_quorum(quorum, &mut self.events);
        self.poll_at = self.links.poll_at().min(self.groups.figures.poll_at());
        self.poll_at = self.poll_at.min(self.membership.poll_at());
        self.poll_at = self.groups.next_stall(now).map_or(self.poll_at, |at| at.min(self.poll_at));
        true
    }

    /// The peers for which [`poll_transmit`](Self::poll_transmit) may have a frame.
    pub fn due(&self) -> MemberSet {
        let due = self.links.due() | self.membership.due() | self.groups.due();
        self.linked() & if self.halt.is_some() { self.goodbyes_due } else { due }
    }

    /// The most urgent frame for `to`, of at most `room` bytes and no longer than `to` takes. It
    /// counts as sent. There is none for less room than [`MIN_FRAME`].
    pub fn poll_transmit(
        &mut self,
        now: Instant,
        to: MemberId,
        room: usize,
    ) -> Option<Transmit<'_>> {
        Some(self.next_frame(now, to, room, false, copy_at_once)?.encode())
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn next_frame<'a>(
        &'a mut self,
        now: Instant,
        to: MemberId,
        room: usize,
        parts_trail: bool,
        copy: impl Copier<'a>,
    ) -> Option<Frame<'a>> {
        if room < MIN_FRAME || !self.due().contains(to) {
            return None;
        }
        if let Some(halt) = self.halt {
            self.goodbyes_due.take(to);
            return Some(Frame::Goodbye { halt });
        }
        let roster_size = self.config().roster_size;
        let frame_room = room.min(self.links.peer(to).max_frame).clamp(MIN_FRAME, MAX_FRAME);
        let part_room = if parts_trail { room } else { frame_room };
        // Whole cache lines, so that the next piece starts on one too.
        let payload = |room: usize| (room - DATA_HEAD_ROOM) & !63;
        if (self.membership.due() | self.links.due()).contains(to)
            && let Some(frame) = self
                .membership
                .next_frame(to, roster_size)
                .or_else(|| self.links.next_frame(now, to))
        {
            return Some(frame);
        }
        self.groups.next_frame(to, payload(frame_room), payload(part_room), copy)
    }

    /// The next event: losses first, as they cause the rest, and then the oldest.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.links.poll_event().or_else(|| self.events.pop())
    }

    /// Makes a goodbye the last frame on every link. With `halt`, it asks the peers to stop too.
    pub fn say_goodbye(&mut self, halt: bool) {
        (self.halt, self.goodbyes_due) = (Some(halt), self.linked());
    }

    /// The installed view, while it is the latest that this member knows of.
    pub fn view(&self) -> Option<(ViewId, MemberSet)> {
        self.membership.installed().map(|view| (view.id, view.members))
    }

    /// Whether this member is in the latest view and hears a quorum of it.
    pub fn has_quorum(&self) -> bool {
        self.groups.has_quorum()
    }

    /// Joins a group. `memory` is [`GroupSpec::memory_len`] long, and holds anything.
    pub fn join(
        &mut self,
        now: Instant,
        spec: &GroupSpec<'_>,
        memory: M,
    ) -> Result<GroupId, JoinError> {
        let group = self.groups.join(now, self.links.config(), spec, memory)?;
        self.groups.call_roll(&self.membership);
        Ok(group)
    }

    /// Leaves a group at once, as if lost, and returns its memory.
    pub fn leave(&mut self, group: GroupId) -> M {
        let memory = self.groups.leave(group);
        self.groups.call_roll(&self.membership);
        memory
    }

    /// Publishes our part in the next round. A barrier, and a broadcast from another, ignore `part`.
    pub fn publish(
        &mut self,
        now: Instant,
        group: GroupId,
        operation: Operation,
        part: &[u8],
    ) -> Result<(), PublishError> {
        let read =
            |offset: usize, place: &mut [u8]| place.copy_from_slice(&part[offset..][..place.len()]);
        while !self.publish_step(now, group, operation, part.len(), read)? {}
        Ok(())
    }

    /// Publishes a part of `len` bytes a [step](GroupSpec::step_len) at a time, so that the host can
    /// serve its links in between. `read` gets an offset in the part, and the place for the bytes
    /// from there. The host repeats the call until it returns true or fails.
    pub fn publish_step(
        &mut self,
        now: Instant,
        group: GroupId,
        operation: Operation,
        len: usize,
        read: impl FnOnce(usize, &mut [u8]),
    ) -> Result<bool, PublishError> {
        self.groups.publish(now, group, Some(operation), len, read)
    }

    /// Between two rounds: the place of our next part, which holds what was published two rounds
    /// ago. A host that writes the part there gives [`publish_step`](Self::publish_step) a `read`
    /// that does nothing.
    pub fn next_part(&mut self, group: GroupId) -> Option<&mut [u8]> {
        self.groups.next_part(group)
    }

    /// Publishes a last barrier, which makes the round before it stable. Nobody enters the group
    /// meanwhile. [`leave`](Self::leave) follows its completion.
    pub fn close(&mut self, now: Instant, group: GroupId) -> Result<(), PublishError> {
        self.groups.close(now, group)
    }

    /// Whether a part of ours awaits the others'. A host may spin only then, to spare its core.
    pub fn is_in_round(&self) -> bool {
        self.groups.ids().any(|group| self.groups.get(group).has_published())
    }

    /// The next news for the group's participant. What it refers to is there until the next call
    /// that takes `&mut self`.
    pub fn poll_notice(&mut self, group: GroupId) -> Option<Notice> {
        self.groups.take_notice(group)
    }

    /// The notice that [`poll_notice`](Self::poll_notice) would give. Its result stays as it is while
    /// the notice does, so a host may copy a large one a piece at a time.
    pub fn peek_notice(&self, group: GroupId) -> Option<Notice> {
        self.groups.notice(group)
    }

    /// After [`Notice::Completed`]: the result.
    pub fn result(&self, group: GroupId) -> &[u8] {
        self.groups.get(group).result()
    }

    /// The memory that the group was joined with. The host leaves its bytes as they are.
    #[doc(hidden)]
    pub fn memory(&mut self, group: GroupId) -> &mut M {
        self.groups.memory(group)
    }

    /// After [`Notice::Completed`]: the length of `member`'s part in it.
    pub fn part_len(&self, group: GroupId, member: MemberId) -> usize {
        self.groups.get(group).part_len(member)
    }

    /// After [`Notice::Entered`] with a hand-over: the group's state.
    ///
    /// It stays as it is until the next hand-over. So a host may copy a large one a piece at a time, if
    /// it [withdraws](Self::withdraw) a participant that is evicted meanwhile before it transmits again.
    pub fn state(&self, group: GroupId) -> &[u8] {
        self.groups.get(group).state()
    }

    /// If a newcomer waits for our participant's state, the place to copy it to, at once. The host
    /// asks whenever it has polled while a round is in flight, even if the state is empty.
    pub fn state_wanted(&mut self, group: GroupId) -> Option<&mut [u8]> {
        self.groups.offer_state(group, false).map(|(_, place)| place)
    }

    /// As [`state_wanted`](Self::state_wanted), a [step](GroupSpec::step_len) at a time: an offset in the
    /// state, and the place for the bytes from there. The host asks again in its next turn.
    /// Without an operating system, the one step is the whole state.
    pub fn state_step_wanted(&mut self, group: GroupId) -> Option<(usize, &mut [u8])> {
        self.groups.offer_state(group, true)
    }

    /// Whether [`state_wanted`](Self::state_wanted) would give a place, for a host that has to fetch the
    /// state first.
    #[doc(hidden)]
    pub fn wants_state(&self, group: GroupId) -> bool {
        self.groups.get(group).wants_state()
    }

    /// The participants for which `round` is the first since they entered.
    #[doc(hidden)]
    pub fn new_in(&self, group: GroupId, round: Round) -> MemberSet {
        self.groups.get(group).new_in(round)
    }

    /// Whether a newcomer waits for our state, which it gets only once we publish.
    #[doc(hidden)]
    pub fn has_entrant(&self, group: GroupId) -> bool {
        self.groups.get(group).has_entrant()
    }
}
