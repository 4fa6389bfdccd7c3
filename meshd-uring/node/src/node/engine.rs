//! The loop that an embedded node and the daemon both turn.

use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::Result;
use mesh_core::{Event, GroupId, GroupSpec, Incarnation, Instant, JoinError, Loss, MemberSet};
use mesh_core::{Notice, Operation, PublishError};
use meshd_base::memory::{Loan, Pages};
use meshd_base::{clock, random, remedy};

use super::journal::Journal;
use super::pace::Pace;
use super::status_file::StatusFile;
use super::{Config, Transport};
use crate::Key;
use crate::links::{Core, Lendable, Links, Tag};
use crate::memory::{BorrowedPart, Memory};
use crate::ring::Done;
use crate::secure::Lane;
use crate::timeline::Timelines;

/// A peer that reads nothing for so long may learn of our leaving only from the closed port.
const GOODBYE_PATIENCE: Duration = Duration::from_millis(200);
/// For a request to stop the fleet. It is the default dead time, after which such a peer is not in the fleet.
const HALT_PATIENCE: Duration = Duration::from_secs(1);
const RESTORE_PERIOD: Duration = Duration::from_secs(1);
/// The most of a state that an entrant copies in one turn.
pub(super) const STATE_STEP: usize = 256 << 10;
/// From this capacity on, peers on this host may read parts in their place.
const LONG_PART: usize = 16 << 10;
/// From this length on, an all-gather's part is best copied as it is sent.
const LONG_SENT_PART: usize = 32 << 10;

pub struct Engine {
    pub links: Links,
    pub status: Option<StatusFile>,
    pub journal: Journal,
    pub pace: Pace,
    pub timelines: Timelines,
    /// The clock, as of the last turn.
    pub now: Instant,
    /// Whether the last turn had input on a round link, or found the core's timers or links changed. After any
    /// other, a group has nothing new but a notice.
    pub has_core_news: bool,
    /// A peer asked the fleet to stop.
    pub halted: bool,
    /// Whether our goodbye asks the fleet to stop.
    pub halt_fleet: bool,
    /// Whether the roster has another member at our address, with which we may share memory.
    has_neighbours: bool,
    restore_at: Instant,
    has_left: bool,
}

impl Engine {
    pub fn start(config: &Config, member: mesh_core::Config) -> Result<Self> {
        let incarnation = Incarnation(u64::from_le_bytes(random::bytes()).max(1));
        let now = clock::now();
        let core = Box::new(Core::new(member, incarnation, now));
        let timelines = Timelines::new();
        let create = |dir| StatusFile::create(dir, now, &core, &timelines);
        let status = config.dir.as_deref().map(create).transpose()?;
        let key = config.key.clone().unwrap_or_else(Key::generate);
        let is_here = |other| config.roster.host(other).name == config.roster.host(member.id).name;
        Ok(Self {
            links: Links::new(core, &config.roster, key, config.plain_rounds, config.io)?,
            status,
            journal: Journal::new(),
            pace: Pace::new(config.poll),
            timelines,
            now: clock::now(),
            has_core_news: true,
            halted: false,
            halt_fleet: false,
            has_neighbours: config.transport == Transport::Auto
                && config.roster.members().without(member.id).iter().any(is_here),
            restore_at: now,
            has_left: false,
        })
    }

    pub fn join(&mut self, spec: &GroupSpec<'_>) -> Result<GroupId, JoinError> {
        // Memory that can be lent has no huge pages, so it must be worth that.
        if self.has_neighbours
            && spec.part_capacity >= LONG_PART
            && let Some((group, ..)) = self.join_readable(spec)?
        {
            return Ok(group);
        }
        let len = spec.memory_len(self.links.core.config().roster_size)?;
        let memory = Pages::new(len).map_err(|error| self.lacks_memory(&error))?;
        // The state comes first. It is touched once, and a huge page's fault can stall the loop.
        self.join_in(spec, memory.prefer_huge_past(spec.state_len))
    }

    /// Joins in memory that other processes can read, if there is such, and returns its descriptor.
    pub fn join_readable(
        &mut self,
        spec: &GroupSpec<'_>,
    ) -> Result<Option<(GroupId, Loan, OwnedFd)>, JoinError> {
        let len = spec.memory_len(self.links.core.config().roster_size)?;
        let Ok((lendable, memory, loan, file)) = Lendable::new(len) else { return Ok(None) };
        let group = self.join_in(spec, memory)?;
        self.links.lend(group, lendable);
        Ok(Some((group, loan, file)))
    }

    /// Moves the group to private memory. Others go on seeing its bytes as they are now.
    pub fn end_loan(&mut self, group: GroupId, loan: Loan) {
        self.links.stop_lending(group);
        loan.end(self.links.core.memory(group).pages());
    }

    fn join_in(&mut self, spec: &GroupSpec<'_>, memory: Pages) -> Result<GroupId, JoinError> {
        let roster = MemberSet::first(self.links.core.config().roster_size);
        let timeline = self.timelines.prepare(spec.name, roster);
        let timeline = timeline.map_err(|error| self.lacks_memory(&error))?;
        // The core's time must not pass ours, or its first round would seem to start in the future.
        self.now = clock::now();
        let group = self.links.core.join(self.now, spec, Memory::Own(memory))?;
        self.timelines.begin(group, timeline);
        Ok(group)
    }

    /// A [`JoinError`] has no room for the system's cause, so that goes among the problems.
    pub(super) fn lacks_memory(&mut self, cause: &std::io::Error) -> JoinError {
        let problem = remedy::corrected(&format!("cannot get memory for a group: {cause}"));
        self.links.problems.report(self.now, None, problem);
        JoinError::Memory
    }

    pub fn leave(&mut self, group: GroupId) {
        self.links.stop_lending(group);
        if let Memory::Own(pages) = self.links.core.leave(group) {
            pages.release_aside();
        }
        self.timelines.end(group);
    }

    /// As [`Core::publish_step`], for a part that `bytes` begin with. Peers may read such a part in its place,
    /// so every part of the group must then come this way.
    #[inline]
    pub fn publish_step(
        &mut self,
        group: GroupId,
        operation: Operation,
        len: usize,
        bytes: &[u8],
    ) -> Result<bool, PublishError> {
        self.links.publish_step(self.now, group, operation, len, bytes)
    }

    /// Whether such a part is better published [borrowed](Self::publish_borrowed).
    pub fn should_borrow(&mut self, group: GroupId, operation: Operation, len: usize) -> bool {
        // An all-gather's part is copied either way.
        let gains = operation != Operation::AllGather
            || len >= LONG_SENT_PART && self.links.prefers_late_copy(len);
        gains && self.links.core.can_borrow(group, operation, len)
    }

    /// As [`publish_step`](Self::publish_step), for a part that the core [can borrow](Core::can_borrow).
    pub fn publish_borrowed(
        &mut self,
        group: GroupId,
        operation: Operation,
        part: BorrowedPart,
    ) -> Result<bool, PublishError> {
        let part = Memory::Borrowed(part);
        // It may yet be copied there.
        self.links.reclaim_part(group, part.as_ref().len());
        self.links.core.publish_borrowed(self.now, group, operation, part)
    }

    pub fn take_notice(&mut self, group: GroupId) -> Option<Notice> {
        let notice = self.links.core.poll_notice(group)?;
        self.timelines.note(self.now, &self.links.core, group, &notice);
        self.pace.expect_part(self.now);
        Some(notice)
    }

    /// After an entry with a hand-over: the state's next piece. The host takes one after each turn.
    pub fn state_step(&mut self, group: GroupId, at: usize) -> &[u8] {
        let core = &mut self.links.core;
        // Another hand-over would write over the rest.
        if core.peek_notice(group) == Some(Notice::Evicted) {
            core.withdraw(group);
        }
        let rest = &core.state(group)[at..];
        &rest[..rest.len().min(STATE_STEP)]
    }

    pub fn update_status(&mut self) {
        if let Some(status) = &mut self.status
            && let Err(error) = status.update(self.now, &self.links.core, &self.timelines)
        {
            self.links.problems.report(self.now, None, format!("cannot write the status: {error}"));
        }
    }

    /// Sends what is due, waits for input until `until` at most, and acts on it and on the time.
    /// `guest` gets the completions of the caller's own sockets.
    pub fn turn(&mut self, until: Instant, mut guest: impl FnMut(usize, Done)) {
        let links = &mut self.links;
        let more = links.transmit(self.now);
        let wake_at = until.min(links.core.poll_at()).min(links.maintain_at);
        let mut patience = Duration::ZERO;
        if !more && self.pace.may_sleep(self.now) && wake_at > self.now {
            let (last, now) = (self.now, clock::now());
            self.timelines.note_stall(now - last, now);
            (self.now, patience) = (now, wake_at - now);
        }
        if !self.pace.defers_receives(self.now) || !patience.is_zero() {
            links.wait(patience);
        } else if links.ring.enter_lazily() {
            self.pace.end_deferral();
        }

        let expected_by = self.now + patience;
        self.now = clock::now();
        self.timelines.note_stall(self.now - expected_by, self.now);
        links.excuse_delay(self.now, patience);
        let (now, completed) = (self.now, links.ring.completed());
        let mut has_round_input = links.poll_shared(now);
        let is_quiet = completed == 0 && !has_round_input;
        let idle = is_quiet && links.core.poll_at() > now && patience.is_zero() && !more;
        for _ in 0..completed {
            let Some((tag, done)) = links.ring.next() else { break };
            match tag {
                Tag::Guest(number) => guest(number, done),
                tag => links.handle(now, tag, done),
            }
            has_round_input |= matches!(tag, Tag::Link(_, Lane::Round));
        }
        let is_in_round = links.core.is_in_round();
        // Heartbeats alone must not keep an idle member spinning.
        if has_round_input && is_in_round {
            self.pace.worked(now);
        }
        self.pace.set_in_round(is_in_round);
        let has_polled = links.core.poll(now);
        self.has_core_news = has_round_input || has_polled;
        if has_polled {
            self.after_poll(now);
        } else if now >= links.maintain_at {
            links.maintain(now);
        } else if idle {
            self.pace.idle(now, links.sharing().len());
        }
    }

    /// No turn may follow. Returns the peers that did not confirm a request to stop the fleet.
    pub fn say_goodbye(&mut self) -> MemberSet {
        if std::mem::replace(&mut self.has_left, true) {
            return MemberSet::EMPTY;
        }
        let patience = if self.halt_fleet { HALT_PATIENCE } else { GOODBYE_PATIENCE };
        let unconfirmed =
            self.links.say_goodbye(self.halt_fleet, patience).filter(|_| self.halt_fleet);
        for member in unconfirmed.iter() {
            tracing::warn!("member {member} did not confirm the stop; if it runs, stop it there");
        }
        unconfirmed
    }

    fn after_poll(&mut self, now: Instant) {
        let links = &mut self.links;
        while let Some(event) = links.core.poll_event() {
            self.journal.record(now, &links.core, event);
            match event {
                Event::Halt(_) => self.halted = true,
                Event::Lost { member, cause: Loss::Goodbye, .. } => links.streams.abandon(member),
                Event::Lost { member, cause: Loss::Refused, .. } => links.streams.doubt(member),
                _ => {}
            }
        }
        self.journal.review(now, &links.core);
        links.streams.expire(now);
        links.maintain(now);
        self.update_status();
        let (Some(status), links) = (&mut self.status, &mut self.links) else { return };
        if now >= self.restore_at {
            self.restore_at = now + RESTORE_PERIOD;
            if let Err(error) = status.restore(now, &links.core, &self.timelines) {
                links.problems.report(now, None, format!("cannot put the status back: {error:#}"));
            }
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // After a panic the core's state is in doubt, and the closed port says enough.
        if !std::thread::panicking() {
            self.say_goodbye();
        }
    }
}
