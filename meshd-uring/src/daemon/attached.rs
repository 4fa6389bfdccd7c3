//! A participant behind a mailbox: its requests become calls of the core, and notices its replies.
//!
//! [`Lateness`] decides what happens when it misses a deadline.

use std::ops::ControlFlow::{self, Break, Continue};
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result};
use mesh_core::lateness::{self, Lateness};
use mesh_core::limits::MAX_MEMBERS;
use mesh_core::mailbox::{CLOSE, ENTER, Reply, ReplyKind, Request};
use mesh_core::{
    Entry, GroupId, Instant, MemberSet, Notice, OnLate, Operation, PublishError, Round, ViewId,
};
use meshd_base::clock;
use meshd_base::memory::Loan;
use meshd_client::control::{Attachment, Extensions};
use meshd_client::mailbox::{Blocks, STEP, Server};
use meshd_node::links::Core;
use meshd_node::memory::BorrowedPart;
use meshd_node::node::Engine;

use super::backlog::{Backlog, Missed};
use super::replies::{describe, reply};

/// A shorter result is as quickly copied into the mailbox.
const LONG_RESULT: usize = 16 << 10;
/// Of a result, as participants are promised.
const ALIGNMENT: usize = 64;
/// A participant that is woken may take the daemon's core, while peers wait for the last of its bytes.
/// So the reply to a long round lets those go first, for at most so many turns.
const SENDING_TURNS: u8 = 8;
/// Bytes a second. A participant with a deadline copies its state into the mailbox at least so fast.
const SLOWEST_COPY: f64 = 50e6;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// It came before its round's start.
    Early,
    /// This much of the part is published.
    Publishing(usize),
    Waiting,
    /// The round is complete, and its reply has waited for so many turns.
    Sending(u8),
    /// This much of the result is in the mailbox.
    Delivering(usize),
    /// As `Waiting`, until it has put its state in the mailbox for a newcomer. It is dropped if it
    /// has not by this time.
    Asking(Instant),
    /// As `Waiting`, while its state is copied out for a newcomer.
    Giving,
    /// It has entered, and this much of the group's state is in the mailbox.
    Taking(Entry, usize),
}

pub(super) struct Attached {
    pub group: GroupId,
    mailbox: Server,
    /// Of the group's memory to the participant, who reads results there.
    loan: Option<Loan>,
    /// The participant may be reading one now.
    is_result_lent: bool,
    /// The roll call under which the open request was taken up.
    roll_call: (ViewId, u64),
    /// The request that has yet to be answered.
    open: Option<(Request, Stage)>,
    inside: bool,
    /// The start that the last reply named, until it has come.
    start: Option<Instant>,
    lateness: Lateness<Backlog>,
    /// How long it may take to give a state that lags.
    state_timeout: Option<Duration>,
    /// Until it is back: the round whose deadline it missed, and since when it owed that.
    absence: Option<(Round, Instant)>,
}

impl lateness::Backlog for Backlog {
    fn is_empty(&self) -> bool {
        Backlog::is_empty(self)
    }

    fn has_room_for(&self, result: &[u8]) -> bool {
        Backlog::has_room_for(self, result)
    }
}

impl Attached {
    /// Joins the group. It returns the mailbox's descriptor too, and that of any memory that it lends.
    pub(super) fn new(
        engine: &mut Engine,
        asked: &Attachment,
    ) -> Result<(Self, OwnedFd, Option<OwnedFd>)> {
        let spec = asked.spec();
        let mesh_core::Config { id, roster_size, dead_time, .. } = *engine.links.core.config();
        // A spec past the limits gets no mailbox.
        spec.memory_len(roster_size)?;
        let (mut mailbox, file) =
            Server::create(id, roster_size, spec.part_capacity, spec.state_len)
                .context("cannot make a mailbox; raise `ulimit -n` or `ulimit -v`")?;
        let mut agreed = asked.extensions;
        // A part that has begun cannot be skipped, and a skip would write over a lent result.
        agreed.writes_in_steps &= spec.deadline.is_none();
        agreed.borrows &=
            spec.deadline.is_none() && spec.part_capacity * roster_size >= LONG_RESULT;
        let readable = if agreed.borrows { engine.join_readable(&spec)? } else { None };
        let (group, loan, lent) = match readable {
            Some((group, loan, lent)) => (group, Some(loan), Some(lent)),
            None => (engine.join(&spec)?, None, None),
        };
        if asked.timing.skips_overruns {
            engine.links.core.skip_overruns(group);
        }
        mailbox.agree_to(Extensions { borrows: loan.is_some(), ..agreed });
        let lateness =
            Lateness::new(&mut engine.links.core, group, spec.deadline, Backlog::default());
        let copy_time = Duration::from_secs_f64(spec.state_len as f64 / SLOWEST_COPY);
        let this = Self {
            group,
            mailbox,
            loan,
            is_result_lent: false,
            roll_call: engine.links.core.roll_call(),
            open: None,
            inside: false,
            start: None,
            lateness,
            state_timeout: spec.deadline.map(|_| dead_time + copy_time),
            absence: None,
        };
        Ok((this, file, lent))
    }

    pub(super) fn leave(self, engine: &mut Engine) {
        // First, since the last mapping of the memory frees it, which the loop must not wait for.
        drop(self.loan);
        engine.leave(self.group);
        self.mailbox.release_aside();
    }

    /// Says whether [`serve`](Self::serve) has work to do at once.
    pub(super) fn set_asleep(&self, asleep: bool) -> bool {
        self.mailbox.set_asleep(asleep);
        let is_active = |(request, stage)| match stage {
            Stage::Early | Stage::Waiting => false,
            Stage::Publishing(done) => self.mailbox.has_part_step(&request, done),
            Stage::Asking(_) => !self.mailbox.state_lags(),
            _ => true,
        };
        self.open.map_or_else(|| self.mailbox.request().is_some(), is_active)
    }

    /// When [`serve`](Self::serve) has work to do if nothing happens before.
    pub(super) fn due_at(&self, core: &Core) -> Instant {
        [self.start, self.lateness.poll_at(core), self.state_due_at()]
            .into_iter()
            .flatten()
            .min()
            .unwrap_or(clock::NEVER)
    }

    fn state_due_at(&self) -> Option<Instant> {
        let (_, Stage::Asking(due_at)) = self.open? else { return None };
        Some(due_at)
    }

    /// Does a bounded amount of work, and says whether there was any.
    pub(super) fn serve(&mut self, engine: &mut Engine) -> bool {
        if let Some((request, Stage::Taking(entry, done))) = self.open {
            self.take_state(engine, request, entry, done);
            return true;
        }
        self.protect_lent_result(engine);
        let has_started = self.start.take_if(|start| *start <= engine.now).is_some();
        if has_started {
            self.mailbox.mark_started();
        }
        self.keep_missed(engine);
        let answered = self.answer(engine);
        if let Some((request, Stage::Taking(entry, done))) = self.open {
            self.take_state(engine, request, entry, done);
            return true;
        }
        let (core, now) = (&mut engine.links.core, engine.now);
        if self.absence.is_none() && self.lateness.poll_at(core).is_some_and(|at| at <= now) {
            let round = Round(core.group_record(now, self.group).round + 1);
            self.absence = core.owed_since(self.group).map(|since| (round, since));
        }
        let action = self.lateness.handle_timeout(core, now);
        match action {
            Some(OnLate::Skip) => self.keep_missed(engine),
            Some(_) => engine.timelines.note_drop(self.group, engine.links.core.config().id),
            None => {}
        }
        has_started || answered || action.is_some()
    }

    /// Only after an eviction can the group write over a result before its participant's next part.
    /// That takes a roll call, for which our report has yet to leave.
    fn protect_lent_result(&mut self, engine: &mut Engine) {
        if self.is_result_lent
            && engine.links.core.peek_notice(self.group) == Some(Notice::Evicted)
            && let Some(loan) = self.loan.take()
        {
            engine.end_loan(self.group, loan);
        }
    }

    /// Where the result lies in the group's memory, if the participant is to read it there.
    fn place_to_lend(&self, core: &mut Core) -> Option<usize> {
        let (result, len) =
            (core.result(self.group).as_ptr().addr(), core.result(self.group).len());
        let lends = self.loan.is_some() && len >= LONG_RESULT && result.is_multiple_of(ALIGNMENT);
        (lends && self.mailbox.borrows())
            .then(|| result - core.memory(self.group).pages().base().addr())
    }

    fn answer(&mut self, engine: &mut Engine) -> bool {
        let fresh = || Some((self.mailbox.request()?, Stage::Publishing(0)));
        let Some((request, before)) = self.open.or_else(fresh) else { return false };
        self.is_result_lent = false;
        if self.open.is_none() {
            self.roll_call = engine.links.core.roll_call();
        } else if self.mailbox.wants_blocks(&request) {
            self.show_blocks(&engine.links.core, &request);
        }
        if let Some((round, since)) = self.absence.take() {
            let me = engine.links.core.config().id;
            engine.timelines.note_return(self.group, me, round, engine.now - since);
        }
        let is_current = self.lateness.backlog.is_empty();
        let next = if let Some(missed) = self.lateness.backlog.pop() {
            Break(self.replay(&engine.links.core, &request, missed))
        } else {
            let stage = match before {
                Stage::Early => self.publish(engine, &request, 0),
                Stage::Publishing(done) => self.publish(engine, &request, done),
                stage => Some(stage),
            };
            match stage {
                None => Break(reply(ReplyKind::Invalid)),
                Some(Stage::Waiting | Stage::Asking(_) | Stage::Giving)
                    if self.has_bytes_to_send(engine) =>
                {
                    Continue(Stage::Sending(0))
                }
                Some(Stage::Sending(turns @ ..SENDING_TURNS)) if self.has_bytes_to_send(engine) => {
                    Continue(Stage::Sending(turns + 1))
                }
                Some(Stage::Waiting | Stage::Asking(_) | Stage::Giving | Stage::Sending(_)) => {
                    self.collect(engine, &request, 0)
                }
                Some(Stage::Delivering(done)) => self.collect(engine, &request, done),
                Some(stage) => Continue(stage),
            }
        };
        self.open = next.continue_value().map(|stage| (request, stage));
        if let Break(reply) = next {
            self.send(engine, &Reply { sequence: request.sequence, ..reply });
            // Only now, so that the participant does not wait for the round to be recorded.
            if is_current && reply.kind != ReplyKind::Invalid as u32 {
                engine.take_notice(self.group);
            }
        }
        before == Stage::Giving || self.open.is_none_or(|(_, stage)| stage != before)
    }

    /// It comes before any reply. After a roll call the result is made again, so none of them hold.
    fn show_blocks(&mut self, core: &Core, request: &Request) {
        let (at, ranges) = core.partial_result(self.group);
        if core.roll_call() != self.roll_call || self.loan.is_none() {
            self.mailbox.show_blocks(request, at, Blocks::default());
        } else if core.peek_notice(self.group).is_none() {
            self.mailbox.show_blocks(request, at, Blocks::within(ranges, request.len as usize));
        }
    }

    /// Whether a long round is complete here, and not yet sent.
    fn has_bytes_to_send(&self, engine: &mut Engine) -> bool {
        let core = &engine.links.core;
        matches!(core.peek_notice(self.group), Some(Notice::Completed(_)))
            && core.result(self.group).len() >= LONG_RESULT
            && !engine.links.is_flushed()
    }

    fn take_state(&mut self, engine: &mut Engine, request: Request, entry: Entry, done: usize) {
        let piece = engine.state_step(self.group, done);
        self.mailbox.write_state(done, piece);
        let done = done + piece.len();
        if done < engine.links.core.state(self.group).len() {
            self.open = Some((request, Stage::Taking(entry, done)));
        } else {
            (self.open, self.inside) = (None, true);
            self.lateness.excuse_until(engine.now);
            let reply = describe(Notice::Entered(entry), 0);
            self.send(engine, &Reply { sequence: request.sequence, ..reply });
        }
    }

    fn send(&mut self, engine: &Engine, reply: &Reply) {
        let behind = self.lateness.is_behind();
        let start = engine.links.core.round_start(self.group);
        self.start = (self.inside && !behind && start > engine.now).then_some(start);
        let start_ns = self.start.map_or(0, |start| start.0);
        self.mailbox.reply(&Reply { start_ns, behind: behind.into(), ..*reply });
    }

    /// `None` if the request makes no sense.
    fn publish(&self, engine: &mut Engine, request: &Request, done: usize) -> Option<Stage> {
        let (now, core) = (engine.now, &mut engine.links.core);
        if !self.inside {
            return (request.operation == ENTER).then(|| {
                core.readmit(self.group);
                Stage::Waiting
            });
        }
        let operation = operation_of(request)?;
        let published = if self.lateness.is_skipped() {
            Ok(true)
        } else if request.operation == CLOSE {
            core.close(now, self.group).map(|()| true)
        } else if self.start.is_some() {
            return Some(Stage::Early);
        } else if !self.mailbox.has_part_step(request, done) {
            return Some(Stage::Publishing(done));
        } else {
            self.publish_step(engine, operation, request.len as usize)
        };
        match published {
            Ok(false) => Some(Stage::Publishing(done + STEP)),
            // Out of turn means that a notice has come first, and that is the reply.
            Ok(true) | Err(PublishError::OutOfTurn) => Some(Stage::Waiting),
            Err(_) => None,
        }
    }

    #[expect(unsafe_code)]
    fn publish_step(
        &self,
        engine: &mut Engine,
        operation: Operation,
        len: usize,
    ) -> Result<bool, PublishError> {
        if !engine.should_borrow(self.group, operation, len) {
            // SAFETY: the mailbox is mapped. The participant may be writing there, but as with a borrowed
            // part the bytes are only copied, so that changes its own contribution at worst.
            let bytes = unsafe { &*self.mailbox.part_region() };
            return engine.publish_step(self.group, operation, len, bytes);
        }
        let part = self.mailbox.part(len).ok_or(PublishError::TooLong)?;
        // SAFETY: the mailbox is mapped until the group has been left.
        engine.publish_borrowed(self.group, operation, unsafe { BorrowedPart::new(part) })
    }

    /// The notice is only peeked at, so an eviction meanwhile undoes a result that was half copied.
    fn collect(
        &mut self,
        engine: &mut Engine,
        request: &Request,
        done: usize,
    ) -> ControlFlow<Reply, Stage> {
        let core = &mut engine.links.core;
        let Some(notice) = core.peek_notice(self.group).filter(|_| !self.lateness.is_skipped())
        else {
            return Continue(self.give_state(engine, request));
        };
        match notice {
            Notice::Completed(completion) => {
                let lent_at = self.place_to_lend(core);
                self.mailbox.set_lent_at(lent_at);
                // Its blocks may still be read there, even if the result also goes into the mailbox.
                self.is_result_lent = lent_at.is_some() || self.mailbox.has_shown_blocks(request);
                let rest = if lent_at.is_some() { &[] } else { &core.result(self.group)[done..] };
                self.mailbox.write_result(done, &rest[..rest.len().min(STEP)]);
                if rest.len() > STEP {
                    return Continue(Stage::Delivering(done + STEP));
                } else if completion.operation == Some(Operation::AllGather) {
                    self.mailbox.write_lengths(self.lengths(core, &mut [0; MAX_MEMBERS]));
                }
            }
            Notice::Entered(entry) if entry.handed_over => {
                // Unlike a result, a state that was half copied cannot be undone.
                engine.take_notice(self.group);
                return Continue(Stage::Taking(entry, 0));
            }
            _ => {}
        }
        self.inside = matches!(notice, Notice::Entered(_) | Notice::Completed(_));
        Break(describe(notice, core.result(self.group).len()))
    }

    fn give_state(&self, engine: &mut Engine, request: &Request) -> Stage {
        let (core, now) = (&mut engine.links.core, engine.now);
        if core.wants_state(self.group) && self.mailbox.state_lags() {
            let from_now = self.state_timeout.map_or(clock::NEVER, |timeout| now + timeout);
            let due_at = self.state_due_at().unwrap_or(from_now);
            if now >= due_at {
                core.withdraw(self.group);
                engine.timelines.note_drop(self.group, core.config().id);
                // So that the loop comes back for the eviction at once.
                return Stage::Giving;
            }
            self.mailbox.ask_for_state(request);
            return Stage::Asking(due_at);
        }
        let Some((from, place)) = core.state_step_wanted(self.group) else { return Stage::Waiting };
        self.mailbox.read_state(from, place);
        Stage::Giving
    }

    fn lengths<'a>(&self, core: &Core, room: &'a mut [u32; MAX_MEMBERS]) -> &'a [u32] {
        let roster_size = core.config().roster_size;
        for member in MemberSet::first(roster_size).iter() {
            let len = core.part_len(self.group, member);
            room[member.index()] = u32::try_from(len).expect("a part is within MAX_RESULT");
        }
        &room[..roster_size]
    }

    /// Moves the result of a round that was skipped to the backlog, once it is there.
    fn keep_missed(&mut self, engine: &mut Engine) {
        let core = &mut engine.links.core;
        let Some(completion) = self.lateness.poll_missed(core) else { return };
        let result = core.result(self.group).to_vec();
        let lengths = self.lengths(core, &mut [0; MAX_MEMBERS]).into();
        let reply = describe(Notice::Completed(completion), result.len());
        self.lateness.backlog.push(Missed { reply, lengths, result });
        engine.take_notice(self.group);
    }

    fn replay(&self, core: &Core, request: &Request, missed: Missed) -> Reply {
        self.mailbox.write_result(0, &missed.result);
        self.mailbox.write_lengths(&missed.lengths);
        let (asked, reply) = (operation_of(request), missed.reply);
        let is_reduced = matches!(asked, Some(Operation::AllReduce(..)));
        let would_match = asked.map(Operation::code) == Some(reply.operation)
            && (!is_reduced || u64::from(request.len) == reply.len);
        if would_match || reply.kind != ReplyKind::Result as u32 {
            return reply;
        }
        Reply { culprits: MemberSet::EMPTY.with(core.config().id).bits(), ..reply }
    }
}

fn operation_of(request: &Request) -> Option<Operation> {
    match request.operation {
        CLOSE => Some(Operation::Barrier),
        code => Operation::from_code(code),
    }
}
