//! One call in flight: its plan's steps, as fragments on the fifos.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use super::peers::{Head, Key, MAX_PAYLOAD, Miss, Peers};
use super::plan::{Layout, Plan, Step};
use super::protocol::{Blame, Seated};
use super::{Call, Element, Operation, Reduction, Span, digest, reduce};

/// The most fragments and copies of one call in one pass, so that other calls and threads get a turn.
const TURN: usize = 32;

/// A set of ranks that make calls together.
pub(super) struct Team {
    pub generation: u64,
    /// It is even.
    pub context: u64,
    pub ranks: Vec<Seated>,
    pub layout: Layout,
    /// The next collective's number.
    pub sequence: AtomicU64,
    /// After a call that failed half way, the ranks are out of step for good.
    pub failure: OnceLock<Failure>,
}

impl Team {
    pub(super) fn new(generation: u64, context: u64, ranks: Vec<Seated>, me: usize) -> Arc<Self> {
        let layout = Layout::new(me, &ranks.iter().map(|it| it.member).collect::<Vec<_>>());
        let (sequence, failure) = Default::default();
        Arc::new(Self { generation, context: context << 1, ranks, layout, sequence, failure })
    }
}

#[derive(Clone, Debug)]
pub(super) enum Failure {
    Lost(Seated),
    Left(Seated),
    Mismatch(Seated),
    TimedOut(std::time::Duration, Option<Blame>),
    /// By this process.
    Cancelled,
    Evicted,
    NoDaemon,
    Refused(String),
    NameInUse(String),
}

/// Of a message: who sent it, and its length.
pub(super) type Outcome = Result<(usize, usize), Failure>;

/// Calls in one queue run one after another.
pub(super) type Queue = (Key, Lane);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Lane {
    Collective,
    To(usize),
    From(Option<usize>),
}

/// What one pass over the calls has found.
#[derive(Default)]
pub(super) struct Pass {
    pub has_moved: bool,
    /// The queues whose first call is not finished, each with the rank that it waits for.
    pub busy: std::collections::BTreeMap<Queue, Option<u32>>,
    /// The ranks whose next fragment may be holding something up.
    pub in_the_way: Vec<Seated>,
    /// The ranks whose next fragment a call will take.
    pub expected: Vec<u64>,
}

pub(super) struct Transfer {
    pub team: Arc<Team>,
    pub outcome: Arc<OnceLock<Outcome>>,
    pub waits_for: Option<u32>,
    key: Key,
    lane: Lane,
    signature: u64,
    arithmetic: Option<(Reduction, Element)>,
    plan: Plan,
    /// The bytes of the first step that are done.
    done: usize,
    /// Of the inputs that the outputs would write over.
    _copies: Vec<Vec<u8>>,
}

/// Whether a step is finished, or else why it cannot go on.
type Progress = Result<bool, Stop>;

enum Stop {
    Waiting(Option<usize>),
    Failed(Failure),
}

impl Transfer {
    /// # Safety
    /// The call is prepared, and its memory lasts until the transfer is dropped.
    pub(super) unsafe fn new(team: Arc<Team>, call: Call<'_>) -> Self {
        let Call { operation, mut inputs, outputs, .. } = call;
        let me = team.layout.me();
        let (lane, tag) = match operation {
            Operation::Send { to, tag } => (Lane::To(to as usize), tag),
            Operation::Receive { from, tag } => (Lane::From(from.map(|it| it as usize)), tag),
            _ => (Lane::Collective, team.sequence.fetch_add(1, Ordering::Relaxed)),
        };
        // Our own part may be in its own place, where each piece is read before it is written.
        let own = |spans: &[Span]| spans.get(me).or(spans.first()).copied();
        let in_place = own(&inputs).filter(|&input| Some(input) == own(&outputs));
        let mut copies = Vec::new();
        for input in inputs.iter_mut().filter(|input| Some(**input) != in_place) {
            if outputs.iter().any(|output| output.overlaps(*input)) {
                // SAFETY: the caller's promise.
                *input = Span::of(copies.push_mut(unsafe { &*input.bytes() }.to_vec()));
            }
        }
        let (signature, arithmetic) = describe(operation);
        Self {
            outcome: Arc::default(),
            waits_for: None,
            key: Key {
                generation: team.generation,
                context: team.context | u64::from(lane != Lane::Collective),
                tag,
            },
            lane,
            signature,
            arithmetic,
            plan: Plan::new(&team.layout, operation, &inputs, &outputs),
            done: 0,
            _copies: copies,
            team,
        }
    }

    /// Such a call needs our core for the daemon, and is none the slower for a sleep.
    pub(super) fn keeps_daemon_busy(&self) -> bool {
        self.plan.is_long() && self.team.layout.spans_members()
    }

    pub(super) fn queue(&self) -> Queue {
        let tag = if self.lane == Lane::Collective { 0 } else { self.key.tag };
        (Key { tag, ..self.key }, self.lane)
    }

    /// A message of which nothing has moved leaves the others in step.
    pub(super) fn fail(&self, failure: Failure) {
        if self.lane == Lane::Collective || self.done > 0 {
            self.team.failure.get_or_init(|| failure.clone());
        }
        let _ = self.outcome.set(Err(failure));
    }

    /// Takes a bounded number of steps. It is over once it has an outcome.
    pub(super) fn advance(&mut self, peers: &mut Peers, pass: &mut Pass) {
        if let Some(failure) = self.team.failure.get() {
            return self.fail(failure.clone());
        }
        for _ in 0..TURN {
            while self.plan.steps.is_empty() && self.plan.extend(&self.team.layout) {}
            let Some(&step) = self.plan.steps.front() else {
                let source = if let Lane::From(Some(source)) = self.lane { source } else { 0 };
                let _ = self.outcome.set(Ok((source, self.done)));
                return;
            };
            match self.take(step, peers, pass) {
                Ok(is_finished) => {
                    pass.has_moved = true;
                    if is_finished {
                        self.plan.steps.pop_front();
                        self.done = if self.lane == Lane::Collective { 0 } else { self.done };
                    }
                }
                Err(Stop::Waiting(rank)) => {
                    self.waits_for = rank.map(|rank| self.team.ranks[rank].rank);
                    return;
                }
                Err(Stop::Failed(failure)) => return self.fail(failure),
            }
        }
    }

    fn take(&mut self, step: Step, peers: &mut Peers, pass: &mut Pass) -> Progress {
        match step {
            Step::Send { to, bytes, total } => return self.send(to, bytes, total, peers, pass),
            Step::Receive { from, into, total, reduces } => {
                return self.receive(from, into, Some(total), reduces, peers, pass);
            }
            Step::ReceiveMessage(into) => return self.receive_message(into, peers, pass),
            // SAFETY: both are the call's, and as long as each other.
            Step::Copy { from, into } => unsafe {
                std::ptr::copy(from.bytes().cast::<u8>(), into.bytes().cast(), into.len);
            },
            // SAFETY: the first is the plan's scratch, which earlier steps have filled.
            Step::Reduce { from, into } => self.put(unsafe { &*from.bytes() }, into, true),
            Step::Complete(sums) => {
                if let Some((Reduction::Average, element)) = self.arithmetic {
                    let count = self.team.ranks.len().try_into().expect("it is within MAX_RANKS");
                    // SAFETY: it is the call's output.
                    reduce::divide(element, unsafe { &mut *sums.bytes() }, count);
                }
            }
        }
        Ok(true)
    }

    /// `into` is the call's output or the plan's scratch, and is as long as `bytes`.
    fn put(&self, bytes: &[u8], into: Span, reduces: bool) {
        assert_eq!(bytes.len(), into.len);
        // SAFETY: `into` is ours to write, and apart from `bytes`. It has been filled before it is reduced.
        unsafe {
            match self.arithmetic.filter(|_| reduces) {
                Some((reduction, element)) => {
                    reduce::combine(reduction, element, &mut *into.bytes(), bytes)
                }
                None => {
                    std::ptr::copy_nonoverlapping(bytes.as_ptr(), into.bytes().cast(), into.len)
                }
            }
        }
    }

    fn send(
        &mut self,
        to: usize,
        bytes: Span,
        total: usize,
        peers: &mut Peers,
        pass: &mut Pass,
    ) -> Progress {
        let (rank, payload) = (self.team.ranks[to], bytes.part(self.done, MAX_PAYLOAD));
        let head = Head {
            key: self.key,
            signature: self.signature,
            total,
            offset: self.done,
            len: payload.len,
            reserved: 0,
        };
        // SAFETY: it is the call's, or scratch that earlier steps have filled.
        let payload = unsafe { &*payload.bytes() };
        match peers.send(&rank, &head, payload, self.done + head.len == bytes.len) {
            Ok(()) => {
                self.done += head.len;
                return Ok(self.done == bytes.len);
            }
            Err(Miss::Never) => return Err(Stop::Failed(Failure::Left(rank))),
            Err(Miss::NotYet) => {}
            // It may be sending to us before it receives.
            Err(Miss::Behind) => pass.in_the_way.push(rank),
        }
        Err(Stop::Waiting(Some(to)))
    }

    /// Without a `total`, it takes any that fits.
    fn receive(
        &mut self,
        from: usize,
        into: Span,
        total: Option<usize>,
        reduces: bool,
        peers: &mut Peers,
        pass: &mut Pass,
    ) -> Progress {
        let rank = self.team.ranks[from];
        let taken = peers.receive(&rank, (self.key, self.done), |head, payload| {
            let whole = if total.is_some() { into } else { into.part(0, head.total) };
            let place = whole.part(self.done, MAX_PAYLOAD);
            let wanted = (self.signature, total.unwrap_or(whole.len), place.len);
            ((head.signature, head.total, head.len) == wanted).then(|| {
                self.put(payload, place, reduces);
                (place.len, whole.len)
            })
        });
        match taken {
            Ok(Some((len, whole))) => {
                self.done += len;
                return Ok(self.done == whole);
            }
            Ok(None) => {
                let failure = self.team.failure.get_or_init(|| Failure::Mismatch(rank));
                return Err(Stop::Failed(failure.clone()));
            }
            Err(Miss::Never) => return Err(Stop::Failed(Failure::Left(rank))),
            Err(Miss::NotYet) => pass.expected.push(rank.id),
            Err(Miss::Behind) => pass.in_the_way.push(rank),
        }
        Err(Stop::Waiting(Some(from)))
    }

    fn receive_message(&mut self, into: Span, peers: &mut Peers, pass: &mut Pass) -> Progress {
        if let Lane::From(Some(from)) = self.lane {
            // An earlier receive from any rank has the first claim.
            if self.done == 0 && pass.busy.contains_key(&(self.key, Lane::From(None))) {
                return Err(Stop::Waiting(Some(from)));
            }
            return self.receive(from, into, None, false, peers, pass);
        }
        let (mut left, mut others) = (None, self.team.ranks.len() - 1);
        for from in 0..self.team.ranks.len() {
            let lane = Lane::From(Some(from));
            // An earlier receive from that rank has the first claim.
            if pass.busy.contains_key(&(self.key, lane)) {
                continue;
            }
            match self.receive(from, into, None, false, peers, pass) {
                Err(Stop::Waiting(_)) => {}
                Err(Stop::Failed(failure @ Failure::Left(_))) => {
                    (left, others) = (Some(failure), others - 1)
                }
                progress => {
                    self.lane = lane;
                    return progress;
                }
            }
        }
        Err(left.filter(|_| others == 0).map_or(Stop::Waiting(None), Stop::Failed))
    }
}

/// What all ranks' operations must agree on, and its arithmetic.
fn describe(operation: Operation) -> (u64, Option<(Reduction, Element)>) {
    let (kind, arithmetic, root) = match operation {
        Operation::Barrier => (0, None, 0),
        Operation::AllReduce(how, of) => (1, Some((how, of)), 0),
        Operation::Reduce(how, of, root) => (2, Some((how, of)), root),
        Operation::ReduceScatter(how, of) => (3, Some((how, of)), 0),
        Operation::Broadcast(root) => (4, None, root),
        Operation::AllGather => (5, None, 0),
        Operation::Gather(root) => (6, None, root),
        Operation::Scatter(root) => (7, None, root),
        Operation::AllToAll => (8, None, 0),
        Operation::Send { .. } | Operation::Receive { .. } => (9, None, 0),
    };
    let (how, of) = arithmetic.map_or((0, 0), |(how, of)| (how as u64, of as u64));
    (digest([kind, how, of, root.into()]), arithmetic)
}
