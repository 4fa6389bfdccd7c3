//! A member of a fleet, inside the program that uses it.

mod config;
mod engine;
pub mod journal;
mod pace;
mod status_file;

use std::fmt;
use std::io::{self, Write};
use std::time::Duration;

use mesh_core::{Completion, PublishError, Round, ViewId};
use mesh_core::{Entry, Epoch, GroupId, GroupSpec, MemberId, MemberSet, Notice, Operation};
use meshd_base::memory::Pages;
use meshd_base::{Error, clock};

use crate::links::Core;
use crate::memory::BorrowedPart;
use crate::timeline::trace::Trace;
pub use config::{Config, Transport, check_dead_time};
pub use engine::Engine;
use engine::STATE_STEP;
pub use pace::Poll;

/// A member that runs in its owner's thread, and stays in that thread.
///
/// It works only during calls, so the owner makes one at least every third of the dead time:
/// [`drive`](Self::drive) will do. Dropping it says goodbye to the fleet.
pub struct Node {
    engine: Engine,
    timeout: Option<Duration>,
}

/// A node's place in a group, and its copy of the group's state. Only that node may be given it.
#[must_use = "the group waits for this participant until it leaves"]
pub struct Group {
    id: GroupId,
    /// No mapping is empty, so it may be longer than the state.
    memory: Pages,
    state_len: usize,
    stage: Stage,
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("id", &self.id)
            .field("stage", &self.stage)
            .finish_non_exhaustive()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Outside,
    BetweenRounds(Entry),
    InRound(Entry),
}

impl Group {
    /// What newcomers are handed. It starts as zeros.
    pub fn state(&self) -> &[u8] {
        &self.memory.as_ref()[..self.state_len]
    }

    /// The state must follow from the results alone, and change only between rounds.
    pub fn state_mut(&mut self) -> &mut [u8] {
        &mut self.memory.as_mut()[..self.state_len]
    }
}

/// A completed round. It is stable once the next has completed.
#[non_exhaustive]
pub struct Outcome<'a> {
    /// Its number.
    pub round: Round,
    /// Its epoch.
    pub epoch: Epoch,
    /// Whose parts are in it.
    pub participants: MemberSet,
    /// The result.
    pub bytes: &'a [u8],
    core: &'a Core,
    group: GroupId,
}

impl<'a> Outcome<'a> {
    /// After an all-gather: the part of `member`, if it is in the result.
    pub fn part(&self, member: MemberId) -> Option<&'a [u8]> {
        let len = |member| self.core.part_len(self.group, member);
        let start = self.participants.iter().take_while(|&other| other < member).map(len).sum();
        self.bytes.get(start..start + len(member)).filter(|_| self.participants.contains(member))
    }
}

impl Node {
    /// Starts to listen and dial. It does not wait for the peers.
    pub fn start(config: &Config) -> Result<Self, Error> {
        let engine = config.for_core().and_then(|member| Engine::start(config, member));
        Ok(Self { engine: engine.map_err(Error::setup)?, timeout: None })
    }

    /// This member's id.
    pub fn id(&self) -> MemberId {
        self.engine.links.core.config().id
    }

    /// The view that this member is in, and its members.
    pub fn view(&self) -> Option<(ViewId, MemberSet)> {
        self.engine.links.core.view()
    }

    /// Bounds every later wait for a group. At first there is no bound.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// Keeps the member alive for `span`, or for one turn of its loop if that is zero.
    pub fn drive(&mut self, span: Duration) -> Result<(), Error> {
        self.engine.now = clock::now();
        let until = self.engine.now + span;
        loop {
            self.engine.turn(until, |_, _| ());
            if self.engine.halted {
                return Err(Error::Halted);
            } else if self.engine.now >= until {
                // A beat that fell due in this turn must not wait for the next call.
                self.engine.links.transmit(self.engine.now);
                self.engine.links.ring.enter(Duration::ZERO);
                return Ok(());
            }
        }
    }

    /// Reserves a group's memory and announces this participant. [`enter`](Self::enter) follows.
    pub fn join(&mut self, spec: &GroupSpec<'_>) -> Result<Group, Error> {
        if spec.deadline.is_some() {
            return Err(Error::Setup("a node cannot act while its owner is late; attach to a daemon, or leave the deadline out".into()));
        }
        spec.memory_len(self.engine.links.core.config().roster_size)?;
        let memory =
            Pages::new(spec.state_len).map_err(|error| self.engine.lacks_memory(&error))?;
        Ok(Group {
            id: self.engine.join(spec)?,
            memory,
            state_len: spec.state_len,
            stage: Stage::Outside,
        })
    }

    /// Waits until the participant is in, at first and after [`Error::Evicted`]. If the group is
    /// under way, its state replaces ours. A participant that is in gets its last entry again.
    pub fn enter(&mut self, group: &mut Group) -> Result<Entry, Error> {
        self.engine.now = clock::now();
        if group.stage == Stage::Outside {
            self.engine.links.core.readmit(group.id);
        }
        loop {
            if let Stage::BetweenRounds(entry) | Stage::InRound(entry) = group.stage {
                return Ok(entry);
            }
            match self.await_notice(group)? {
                Notice::Entered(entry) => {
                    if entry.handed_over {
                        self.take_state(group);
                    }
                    group.stage = Stage::BetweenRounds(entry);
                }
                Notice::Refused(members) => return Err(Error::Refused(members)),
                _ => {}
            }
        }
    }

    /// In a group with a period: keeps the member alive until the next round's start. A round waits
    /// for that too, so this is for reading inputs on time. The timeout does not bound it.
    pub fn await_start(&mut self, group: &Group) -> Result<(), Error> {
        let engine = &mut self.engine;
        let start = engine.links.core.round_start(group.id);
        engine.now = clock::now();
        while engine.now < start && !engine.halted {
            engine.turn(engine.pace.wake_for(start), |_, _| ());
        }
        if engine.halted { Err(Error::Halted) } else { Ok(()) }
    }

    /// Publishes `part` and waits for the result.
    pub fn round(
        &mut self,
        group: &mut Group,
        operation: Operation,
        part: &[u8],
    ) -> Result<Outcome<'_>, Error> {
        self.await_start(group)?;
        if self.engine.should_borrow(group.id, operation, part.len()) {
            return self.round_borrowing(group, operation, part);
        }
        self.begin(group, |engine, id| engine.publish_step(id, operation, part.len(), part))?;
        self.finish(group)
    }

    /// As [`round`](Self::round), with no copy: `write` makes the part of `len` bytes where it is
    /// sent from. Two places take turns, and each holds what was last written to it. `round` writes there
    /// too, except in a long all-reduce.
    pub fn round_in_place(
        &mut self,
        group: &mut Group,
        operation: Operation,
        len: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<Outcome<'_>, Error> {
        self.await_start(group)?;
        // With no place, the publication fails or finds a notice waiting.
        if let Some(place) = self.engine.links.reclaim_part(group.id, len) {
            write(place.get_mut(..len).ok_or(PublishError::TooLong)?);
        }
        self.engine.now = clock::now();
        self.begin(group, |engine, id| {
            engine.links.core.publish_step(engine.now, id, operation, len, |_, _| ())
        })?;
        self.finish(group)
    }

    /// Waits on for a round that ended in [`Error::TimedOut`].
    pub fn resume(&mut self, group: &mut Group) -> Result<Outcome<'_>, Error> {
        self.engine.now = clock::now();
        self.finish(group)
    }

    /// Runs a last barrier, which makes the round before it stable. [`leave`](Self::leave) follows.
    ///
    /// It stays, for the dead time at most, until the others are through the barrier too: nodes
    /// that left sooner could take the quorum with them.
    pub fn close(&mut self, group: &mut Group) -> Result<(), Error> {
        let barrier =
            |engine: &mut Engine, id| engine.links.core.close(engine.now, id).map(|()| true);
        self.engine.now = clock::now();
        self.begin(group, barrier)?;
        self.finish(group)?;

        // Whoever completes a second barrier knows that all have completed the first.
        self.begin(group, barrier)?;
        let engine = &mut self.engine;
        let until = engine.now + engine.links.core.config().dead_time;
        while engine.now < until && engine.links.core.has_quorum() && !engine.halted {
            engine.links.transmit(engine.now);
            if engine.links.core.peek_notice(group.id).is_some() && engine.links.is_flushed() {
                break;
            }
            engine.turn(until, |_, _| ());
        }
        Ok(())
    }

    /// Leaves at once. The others go on as if this participant were lost.
    pub fn leave(&mut self, group: Group) {
        self.engine.leave(group.id);
        group.memory.release_aside();
        let _ = self.drive(Duration::ZERO);
    }

    /// Writes this member's latest rounds as a timeline that Perfetto opens.
    pub fn write_trace(&self, to: impl Write) -> io::Result<()> {
        let copies: Vec<_> =
            self.engine.timelines.all().map(|it| it.recorder.copy(self.id())).collect();
        Trace::new(&copies).write(io::BufWriter::new(to), |_| String::new())
    }

    /// The peers whose rounds go through shared memory.
    #[doc(hidden)]
    pub fn sharing(&self) -> MemberSet {
        self.engine.links.sharing()
    }

    /// What the tails and the recorder add to a round, timed by noting the last one again and again.
    /// That spoils them.
    #[doc(hidden)]
    pub fn time_recording(&mut self, group: &Group) -> Duration {
        const REPEATS: u32 = 20_000;
        let reply = mesh_core::mailbox::Reply { round: 1, ..Default::default() };
        let (notice, began) = (reply.notice().expect("it is a result"), clock::now());
        for _ in 0..REPEATS {
            let core = std::hint::black_box(&self.engine.links.core);
            self.engine.timelines.note(began, core, group.id, &notice);
        }
        (clock::now() - began) / REPEATS
    }

    /// No timeout ends it, since half a state is of no use.
    fn take_state(&mut self, group: &mut Group) {
        let id = group.id;
        for (index, place) in group.state_mut().chunks_mut(STATE_STEP).enumerate() {
            if index > 0 {
                self.engine.turn(self.engine.now, |_, _| ());
            }
            place.copy_from_slice(self.engine.state_step(id, index * STATE_STEP));
        }
    }

    #[expect(unsafe_code)]
    fn round_borrowing(
        &mut self,
        group: &mut Group,
        operation: Operation,
        part: &[u8],
    ) -> Result<Outcome<'_>, Error> {
        /// A round may outlast its call, after a timeout or a panic.
        struct Borrowing<'a>(&'a mut Node, GroupId);
        impl Drop for Borrowing<'_> {
            fn drop(&mut self) {
                self.0.engine.links.core.stop_borrowing(self.1);
            }
        }
        let borrowing = Borrowing(self, group.id);
        // SAFETY: the core has let go of it once `borrowing` is dropped.
        let part = unsafe { BorrowedPart::new(part) };
        borrowing.0.begin(group, |engine, id| engine.publish_borrowed(id, operation, part))?;
        let completion = borrowing.0.await_completion(group)?;
        drop(borrowing);
        self.outcome(group, completion)
    }

    fn begin(
        &mut self,
        group: &mut Group,
        publish: impl Fn(&mut Engine, GroupId) -> Result<bool, PublishError>,
    ) -> Result<(), Error> {
        let Stage::BetweenRounds(entry) = group.stage else {
            return Err(PublishError::OutOfTurn.into());
        };
        let engine = &mut self.engine;
        engine.pace.worked(engine.now);
        loop {
            match publish(engine, group.id) {
                Ok(false) => engine.turn(engine.now, |_, _| ()),
                // Out of turn means that a notice has come first, which the wait reports.
                Ok(true) | Err(PublishError::OutOfTurn) => break,
                Err(error) => return Err(error.into()),
            }
        }
        group.stage = Stage::InRound(entry);
        Ok(())
    }

    fn finish(&mut self, group: &mut Group) -> Result<Outcome<'_>, Error> {
        let completion = self.await_completion(group)?;
        self.outcome(group, completion)
    }

    fn await_completion(&mut self, group: &mut Group) -> Result<Completion, Error> {
        let Stage::InRound(entry) = group.stage else { return Err(PublishError::OutOfTurn.into()) };
        let Notice::Completed(completion) = self.await_notice(group)? else {
            group.stage = Stage::Outside;
            return Err(Error::Evicted);
        };
        group.stage = Stage::BetweenRounds(entry);
        Ok(completion)
    }

    fn outcome(&self, group: &Group, completion: Completion) -> Result<Outcome<'_>, Error> {
        let core = &*self.engine.links.core;
        let Completion { round, epoch, participants, error, .. } = completion;
        let bytes = error.map_or_else(|| Ok(core.result(group.id)), Err)?;
        Ok(Outcome { round, epoch, participants, bytes, core, group: group.id })
    }

    fn await_notice(&mut self, group: &Group) -> Result<Notice, Error> {
        let engine = &mut self.engine;
        let deadline = self.timeout.map_or(clock::NEVER, |timeout| engine.now + timeout);
        // One turn comes first, or a member with nobody to wait for would never see to its links.
        let mut until = engine.now;
        loop {
            engine.turn(until, |_, _| ());
            let wanted = engine.links.core.state_step_wanted(group.id);
            let is_giving = wanted.is_some();
            if let Some((at, place)) = wanted {
                place.copy_from_slice(&group.state()[at..][..place.len()]);
            }
            // The owner may not call again for a while, and the peers need our part now.
            let more = engine.links.transmit(engine.now);
            if engine.links.core.peek_notice(group.id).is_some()
                && engine.links.is_flushed()
                && let Some(notice) = engine.take_notice(group.id)
            {
                return Ok(notice);
            } else if engine.halted {
                return Err(Error::Halted);
            } else if engine.now >= deadline {
                return Err(Error::TimedOut);
            }
            until = if more || is_giving { engine.now } else { deadline };
        }
    }
}
