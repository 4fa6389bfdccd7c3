//! A participant behind a mailbox: its requests become calls of the core, and notices its replies.

use std::ops::ControlFlow::{self, Break, Continue};
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use mesh_core::limits::MAX_MEMBERS;
use mesh_core::mailbox::{CLOSE, ENTER, Reply, ReplyKind, Request};
use mesh_core::{GroupId, GroupSpec, Instant, MemberSet, Notice, Operation};
use mesh_core::{PublishError, RoundError};

use crate::control::Attachment;
use crate::links::Core;
use crate::mailbox::Server;
use crate::node::Engine;

/// The most of a result that one turn copies.
const STEP: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Publishing,
    Waiting,
    /// This much of the result is in the mailbox.
    Delivering(usize),
}

pub(super) struct Attached {
    pub group: GroupId,
    mailbox: Server,
    /// The request that has yet to be answered.
    open: Option<(Request, Stage)>,
    inside: bool,
}

impl Attached {
    /// Joins the group, and returns the mailbox's descriptor too.
    pub(super) fn new(engine: &mut Engine, asked: &Attachment) -> Result<(Self, OwnedFd)> {
        let Attachment { part_capacity, state_len, .. } = *asked;
        let participants = MemberSet::from_bits(asked.participants);
        let mut spec =
            GroupSpec::new(&asked.group, participants, part_capacity).with_state(state_len);
        spec.declared_in_view = asked.declared_in_view;
        let mesh_core::Config { id, roster_size, .. } = *engine.links.core.config();
        spec.memory_len(roster_size)?;
        let (mailbox, file) = Server::create(id, roster_size, part_capacity, state_len)
            .context("cannot make a mailbox; raise `ulimit -n` or `ulimit -v`")?;
        Ok((Self { group: engine.join(&spec)?, mailbox, open: None, inside: false }, file))
    }

    /// Says whether [`serve`](Self::serve) has work to do at once.
    pub(super) fn set_asleep(&self, asleep: bool) -> bool {
        self.mailbox.set_asleep(asleep);
        self.open
            .map_or_else(|| self.mailbox.request().is_some(), |(_, stage)| stage != Stage::Waiting)
    }

    /// Does a bounded amount of work, and says whether there was any.
    pub(super) fn serve(&mut self, now: Instant, core: &mut Core) -> bool {
        let fresh = || Some((self.mailbox.request()?, Stage::Publishing));
        let Some((request, before)) = self.open.or_else(fresh) else { return false };
        let stage = if before == Stage::Publishing {
            self.publish(now, core, &request)
        } else {
            Some(before)
        };
        let next = match stage {
            None => Break(reply(ReplyKind::Invalid)),
            Some(Stage::Publishing) => Continue(Stage::Publishing),
            Some(Stage::Waiting) => self.collect(core, &request, 0),
            Some(Stage::Delivering(done)) => self.collect(core, &request, done),
        };
        self.open = next.continue_value().map(|stage| (request, stage));
        if let Break(reply) = next {
            self.mailbox.reply(&Reply { sequence: request.sequence, ..reply });
        }
        before != Stage::Waiting || self.open.is_none_or(|(_, stage)| stage != Stage::Waiting)
    }

    /// `None` if the request makes no sense.
    fn publish(&self, now: Instant, core: &mut Core, request: &Request) -> Option<Stage> {
        if !self.inside {
            return (request.operation == ENTER).then_some(Stage::Waiting);
        }
        let published = if request.operation == CLOSE {
            core.close(now, self.group).map(|()| true)
        } else {
            let operation = Operation::from_code(request.operation)?;
            let read = |from, place: &mut [u8]| self.mailbox.read_part(from, place);
            core.publish_step(now, self.group, operation, request.len as usize, read)
        };
        match published {
            Ok(false) => Some(Stage::Publishing),
            // Out of turn means that a notice has come first, and that is the reply.
            Ok(true) | Err(PublishError::OutOfTurn) => Some(Stage::Waiting),
            Err(_) => None,
        }
    }

    /// The notice is taken last, so an eviction meanwhile undoes a result that was half copied.
    fn collect(
        &mut self,
        core: &mut Core,
        request: &Request,
        done: usize,
    ) -> ControlFlow<Reply, Stage> {
        let Some(notice) = core.peek_notice(self.group) else {
            if let Some(place) = core.state_wanted(self.group) {
                self.mailbox.read_state(place);
            }
            return Continue(Stage::Waiting);
        };
        if let Notice::Completed(_) = notice {
            let rest = &core.result(self.group)[done..];
            self.mailbox.write_result(done, &rest[..rest.len().min(STEP)]);
            if rest.len() > STEP {
                return Continue(Stage::Delivering(done + STEP));
            }
        }
        core.poll_notice(self.group);
        Break(self.deliver(core, request, notice))
    }

    fn deliver(&mut self, core: &Core, request: &Request, notice: Notice) -> Reply {
        self.inside = matches!(notice, Notice::Entered(_) | Notice::Completed(_));
        match notice {
            Notice::Entered(entry) => {
                if entry.handed_over {
                    self.mailbox.write_state(core.state(self.group));
                }
                let kind =
                    if entry.handed_over { ReplyKind::HandedOver } else { ReplyKind::Entered };
                let (round, epoch) = (entry.round.0, entry.epoch.0);
                Reply { round, epoch, participants: entry.participants.bits(), ..reply(kind) }
            }
            Notice::Completed(completion) => {
                let outcome = match completion.error {
                    None => self.describe_result(core, request),
                    Some(RoundError::Mismatch(culprits)) => {
                        Reply { culprits: culprits.bits(), ..reply(ReplyKind::Mismatch) }
                    }
                    Some(RoundError::RootLost) => reply(ReplyKind::RootLost),
                    Some(_) => reply(ReplyKind::TooLarge),
                };
                let (round, epoch) = (completion.round.0, completion.epoch.0);
                Reply { round, epoch, participants: completion.participants.bits(), ..outcome }
            }
            Notice::Refused(culprits) => {
                Reply { culprits: culprits.bits(), ..reply(ReplyKind::Refused) }
            }
            _ => reply(ReplyKind::Evicted),
        }
    }

    fn describe_result(&self, core: &Core, request: &Request) -> Reply {
        if request.operation == Operation::AllGather.code() {
            let (mut lengths, roster_size) = ([0; MAX_MEMBERS], core.config().roster_size);
            for member in MemberSet::first(roster_size).iter() {
                let len = core.part_len(self.group, member);
                lengths[member.index()] = u32::try_from(len).expect("a part is within MAX_RESULT");
            }
            self.mailbox.write_lengths(&lengths[..roster_size]);
        }
        Reply { len: core.result(self.group).len() as u64, ..reply(ReplyKind::Result) }
    }
}

fn reply(kind: ReplyKind) -> Reply {
    Reply { kind: kind as u32, ..Reply::default() }
}
