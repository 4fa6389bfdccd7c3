//! A program in a group. Its every part follows from its state, and its state from every result,
//! so it can work out for itself what each result should be.

use std::time::Duration;

use fastrand::Rng;
use mesh_core::{ElementType, Epoch, GroupId, GroupSpec, Instant, MemberId};
use mesh_core::{MemberSet, Notice, OnLate, Operation, Reduction, Round, RoundError};

use crate::attachment::{Attachment, Outcome};
use crate::ledger::Ledger;
use crate::{Case, Core, GROUPS, PACED, id, skewed};

/// Part capacity and state length. The last two take several frames each.
const SHAPES: [(usize, usize); GROUPS] = [(16, 8), (2400, 8), (64, 3000)];

/// The second shape's rounds take several steps, and most of its all-reduces are scattered.
const STEP_LEN: usize = 1500;

/// The rounds that each group's backlog holds. A participant that hangs soon fills the first two.
const BACKLOGS: [usize; GROUPS] = [2, 6, 32];

/// Of the paced group.
pub const PERIOD: Duration = Duration::from_millis(2);

pub(crate) struct Participant {
    kind: usize,
    group: GroupId,
    state: u64,
    /// The epoch and the last round completed, while it is in.
    pub position: Option<(Epoch, Round)>,
    pub participants: MemberSet,
    /// When it will have computed its next part. Without that, it waits for its host's reply.
    pub ready_at: Option<Duration>,
    pub hung: bool,
    pub closing: bool,
    closed: bool,
    pub attachment: Attachment,
}

impl Participant {
    pub(crate) fn join(
        core: &mut Core,
        now: Instant,
        kind: usize,
        declared: MemberSet,
        on_late: Option<OnLate>,
    ) -> Self {
        let name = format!("group {kind}");
        let mut spec = GroupSpec::new(&name, declared, SHAPES[kind].0).with_state(SHAPES[kind].1);
        spec.step_len = STEP_LEN;
        spec.period = (kind == PACED).then_some(PERIOD);
        let memory = vec![0xa5; spec.memory_len(core.config().roster_size).unwrap()];
        let group = core.join(now, &spec, memory).unwrap();
        Self {
            kind,
            group,
            state: 0,
            position: None,
            participants: MemberSet::EMPTY,
            ready_at: None,
            hung: false,
            closing: false,
            closed: false,
            attachment: Attachment::new(core, group, on_late, BACKLOGS[kind]),
        }
    }

    pub(crate) fn leave(self, core: &mut Core) {
        core.leave(self.group);
    }

    pub(crate) fn is_done(&self) -> bool {
        self.closed && self.ready_at.is_some()
    }

    pub(crate) fn late_at(&self, core: &Core) -> Option<Instant> {
        self.attachment.lateness.poll_at(core)
    }

    /// Does what it can at `time`, which its member's clock reads as `now`.
    pub(crate) fn step(
        &mut self,
        core: &mut Core,
        (time, now): (Duration, Instant),
        think: Duration,
        rng: &mut Rng,
        ledger: &mut Ledger,
    ) {
        self.attachment.keep_missed(core, &mut ledger.coverage);
        self.converse(core, (time, now), think, rng, ledger);
        self.attachment.enforce_deadline(core, now, &mut ledger.coverage);
        // A round that completes as it is skipped leaves a reply to take.
        self.converse(core, (time, now), think, rng, ledger);
    }

    /// Makes its next request if that is ready, and takes the reply if that is there.
    fn converse(
        &mut self,
        core: &mut Core,
        (time, now): (Duration, Instant),
        think: Duration,
        rng: &mut Rng,
        ledger: &mut Ledger,
    ) {
        // While it computes it takes no notices, as a process behind a mailbox would not.
        if self.hung || self.ready_at.is_some_and(|at| at > time) {
            return;
        }
        let has_part = self.ready_at.take().is_some();
        if let Some(missed) = self.attachment.replay() {
            assert!(!missed.completion.participants.contains(core.config().id));
            self.apply(core, &missed, ledger);
            ledger.coverage.count(Case::Replayed);
            // One that is behind need not compute its part.
            let is_behind = self.attachment.lateness.is_behind();
            let pause =
                if is_behind { skewed(rng, think / 4) } else { self.pause(core, now, think, rng) };
            self.ready_at = Some(time + Duration::from_micros(1) + pause);
            return;
        }
        if self.position.is_none() {
            core.readmit(self.group);
        }
        if !self.attachment.lateness.is_skipped() {
            if has_part && !self.publish(core, now, ledger) {
                self.ready_at = Some(time + skewed(rng, think / 4));
                return;
            }
            while let Some(notice) = core.poll_notice(self.group) {
                self.take(core, notice, ledger);
                let pause = Duration::from_micros(1) + self.pause(core, now, think, rng);
                self.ready_at = self.position.map(|_| time + pause);
            }
        }
        // Hosts of both kinds meet in a fleet.
        if core.config().id.index() % 3 == 2 {
            if let Some(place) = core.state_wanted(self.group) {
                place.copy_from_slice(&self.saved_state());
            }
        } else if let Some((at, place)) = core.state_step_wanted(self.group) {
            if at % STEP_LEN.next_multiple_of(64) != 0 {
                ledger.coverage.count(Case::Resumed);
            }
            place.copy_from_slice(&self.saved_state()[at..][..place.len()]);
        }
    }

    /// Until its part of the next round is computed.
    fn pause(&self, core: &Core, now: Instant, think: Duration, rng: &mut Rng) -> Duration {
        (core.round_start(self.group) - now) + skewed(rng, think)
    }

    /// False if there is more of the part to publish.
    fn publish(&mut self, core: &mut Core, now: Instant, ledger: &mut Ledger) -> bool {
        let (operation, part) = self.request(core.config().id, core.config().roster_size);
        // A refusal means that a notice is waiting, and that comes next.
        if self.closing && operation == Operation::Barrier {
            self.closed = core.close(now, self.group).is_ok();
            return true;
        }
        // Hosts of both kinds meet in a fleet, and one that borrows may stop at any time.
        let me = core.config().id.index();
        if me.is_multiple_of(2) && core.can_borrow(self.group, operation, part.len()) {
            ledger.coverage.count(Case::Borrowed);
            let published = core.publish_borrowed(now, self.group, operation, part);
            if self.state.is_multiple_of(4) {
                core.stop_borrowing(self.group);
            }
            return published != Ok(false);
        }
        let read = |at: usize, place: &mut [u8]| place.copy_from_slice(&part[at..][..place.len()]);
        core.publish_step(now, self.group, operation, part.len(), read) != Ok(false)
    }

    fn take(&mut self, core: &Core, notice: Notice, ledger: &mut Ledger) {
        match notice {
            Notice::Entered(entry) => {
                assert_eq!(self.position, None, "entered twice");
                if entry.handed_over {
                    let handed = core.state(self.group);
                    self.state = u64::from_le_bytes(*handed.first_chunk().unwrap());
                    assert!(handed == self.saved_state(), "a torn state");
                }
                self.position = Some((entry.epoch, Round(entry.round.0 - 1)));
            }
            Notice::Completed(completion) => {
                assert!(completion.participants.contains(core.config().id), "its part is missing");
                self.apply(core, &Outcome::read(core, self.group, completion), ledger);
            }
            Notice::Evicted => {
                assert!(self.position.take().is_some(), "evicted twice");
                self.closed = false;
            }
            other => panic!("unexpected {other:?}"),
        }
    }

    fn apply(&mut self, core: &Core, outcome: &Outcome, ledger: &mut Ledger) {
        let completion = outcome.completion;
        let (epoch, last) = self.position.expect("a result outside the group");
        assert_eq!((completion.epoch, completion.round.0), (epoch, last.0 + 1));
        self.check(core.config().roster_size, outcome);
        ledger.stable(epoch, last, self.state);
        self.state = Rng::with_seed(self.state ^ completion.participants.bits()).u64(..);
        self.position = Some((epoch, completion.round));
        self.participants = completion.participants;
    }

    fn saved_state(&self) -> Vec<u8> {
        self.state.to_le_bytes().into_iter().cycle().take(SHAPES[self.kind].1).collect()
    }

    /// What `member` publishes from this state.
    fn request(&self, member: MemberId, roster_size: usize) -> (Operation, Vec<u8>) {
        let capacity = SHAPES[self.kind].0;
        let mut common = Rng::with_seed(self.state);
        let mut own = Rng::with_seed(self.state ^ (member.index() as u64 + 1) << 32);
        let chosen = id(common.usize(..roster_size));
        let (operation, len) = match common.u8(..9) {
            0 | 1 => (Operation::Barrier, 0),
            2 => (Operation::Broadcast(chosen), own.usize(..=capacity)),
            3 if member == chosen => (Operation::AllGather, 0),
            4 if member == chosen && common.clone().bool() => (Operation::Barrier, 0),
            3..6 => {
                let sum = Operation::AllReduce(Reduction::Sum, ElementType::I64);
                (sum, 8 * common.usize(..=capacity / 8))
            }
            // Parts that fill their places are gathered where they lie.
            6 => (Operation::AllGather, capacity),
            _ => (Operation::AllGather, own.usize(..=capacity)),
        };
        let mut part = vec![0; len];
        own.fill(&mut part);
        (operation, part)
    }

    fn check(&self, roster_size: usize, Outcome { completion, result, lengths }: &Outcome) {
        let members = completion.participants;
        let request = |member| self.request(member, roster_size);
        let (operations, parts): (Vec<_>, Vec<_>) = members.iter().map(request).unzip();
        if members.is_empty() {
            return assert_eq!(completion.error, Some(RoundError::Empty));
        } else if operations.iter().any(|&operation| operation != operations[0]) {
            return assert!(matches!(completion.error, Some(RoundError::Mismatch(_))));
        }
        assert_eq!(completion.operation, Some(operations[0]));
        let expected = match operations[0] {
            Operation::Broadcast(root) if members.contains(root) => Ok(request(root).1),
            Operation::Broadcast(_) => Err(RoundError::RootLost),
            Operation::AllReduce(..) => Ok(sum(&parts)),
            _ => {
                assert!(lengths.iter().copied().eq(parts.iter().map(Vec::len)), "wrong lengths");
                Ok(parts.concat())
            }
        };
        let got = completion.error.map_or(Ok(result), Err);
        assert!(
            got == expected.as_ref().map_err(|&error| error),
            "a wrong result in {completion:?}"
        );
    }
}

fn sum(parts: &[Vec<u8>]) -> Vec<u8> {
    let column = |index: usize| {
        let values = parts.iter().map(|part| i64::from_le_bytes(part.as_chunks().0[index]));
        values.fold(0, i64::wrapping_add).to_le_bytes()
    };
    (0..parts[0].len() / 8).flat_map(column).collect()
}
