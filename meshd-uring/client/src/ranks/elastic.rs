//! A group of replicas, which goes on without a rank that is lost, and hands its state to a newcomer.
//!
//! Its ranks work in generations. Each is a fixed group, and ends with a vote on whether every rank got its
//! results. If one did not, the next generation does the work again from its input.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use meshd_base::{Error, RankError, RankErrorKind};

use super::connection::Connection;
use super::protocol::{Decision, Request, Seated};
use super::{Call, FixedGroup, Operation, RankSpec, Span};

/// The contexts of a generation's two groups.
const EVERYONE: u64 = 0;
const HAND_OVER: u64 = 1;

/// How long an evicted rank that finds nobody inside waits for the others. They may have finished.
const RESTART_WAIT: Duration = Duration::from_secs(60);

/// Ranks that each hold the same state. When one is lost the others go on, and one that arrives is handed
/// the state. Dropping it leaves the group.
#[must_use = "the group waits for this rank until it is dropped"]
pub struct ElasticGroup {
    connection: Arc<Connection>,
    state: Vec<u8>,
    decision: Decision,
    ranks: Vec<Seated>,
    /// The ranks of the last call.
    took_part: Vec<u32>,
    /// Whether this generation's work has begun.
    has_begun: AtomicBool,
}

impl ElasticGroup {
    /// Waits to be let in. The group starts once all its ranks have joined, with rank 0's `state`. Later
    /// ranks enter between two calls, and get the others'. It is equally long on all.
    pub fn join(spec: &RankSpec, state: Vec<u8>) -> Result<Self, Error> {
        let mut this = Self::join_bare(spec)?;
        this.state = state;
        this.hand_over().map(|()| this)
    }

    /// After [`Error::Evicted`]: waits to be let in again, and takes the others' state.
    pub fn enter(&mut self) -> Result<(), Error> {
        self.enter_bare()?;
        self.hand_over()
    }

    /// What newcomers are handed at the start of the next call. It must follow from the results alone.
    pub fn state(&mut self) -> &mut [u8] {
        &mut self.state
    }

    /// Makes the calls among the ranks that are there, and returns those ranks. The results are then stable,
    /// and the same on all. The calls are all-reduces, all-gathers, broadcasts and barriers. An all-gather's
    /// output has a part for every rank of the group, and those of absent ranks mean nothing.
    ///
    /// After a timeout, or calls that do not agree, the others take this rank for lost.
    pub fn run<'a>(&mut self, calls: impl IntoIterator<Item = Call<'a>>) -> Result<&[u32], Error> {
        let RankSpec { rank, size, .. } = self.connection.spec;
        let (mut calls, mut copies) = (calls.into_iter().collect::<Vec<_>>(), Vec::new());
        for call in &mut calls {
            use Operation::{AllGather, AllReduce, Barrier, Broadcast};
            if !matches!(call.operation, Barrier | AllReduce(..) | Broadcast(_) | AllGather) {
                return Err(Error::Misuse(
                    "an elastic group has no such operation; use a fixed group",
                ));
            }
            call.prepare(rank as usize, size as usize)?;
            if let ([input], [output]) = (&mut call.inputs[..], &call.outputs[..])
                && input.overlaps(*output)
            {
                // SAFETY: the call has borrowed it. The copy lets the call be made again.
                *input = Span::of(copies.push_mut(unsafe { &*input.bytes() }.to_vec()));
            }
        }
        loop {
            self.hand_over()?;
            self.took_part = self.present();
            let among_the_present = calls.iter().map(|call| among(call, &self.took_part));
            let attempts: Vec<_> = among_the_present.collect::<Result<_, _>>()?;
            let group = self.everyone();
            let ran = attempts.into_iter().try_for_each(|call| group.run(call).map(drop));
            if self.vote(self.survive(ran)?, true)? {
                return Ok(&self.took_part);
            }
        }
    }

    /// Leaves, once any rank that has just entered has the state.
    pub fn close(mut self) -> Result<(), Error> {
        self.hand_over()
    }

    #[doc(hidden)]
    pub fn hand_over(&mut self) -> Result<(), Error> {
        while self.has_newcomers() {
            let copied = match self.hand_over_group() {
                Some((group, donor)) => {
                    group.run(Call::broadcast(&mut self.state, donor)).map(drop)
                }
                None => Ok(()),
            };
            self.vote(self.survive(copied)?, true)?;
        }
        Ok(())
    }

    /// Whether the work is done, or an error that doing it again would not mend.
    fn survive(&self, worked: Result<(), Error>) -> Result<bool, Error> {
        match worked {
            Err(Error::Rank(error)) if error.kind == RankErrorKind::Lost => Ok(false),
            worked => worked.map(|()| true).inspect_err(|_| self.leave(false)),
        }
    }
}

/// For a caller that hands its state over itself, and chooses when to vote.
#[doc(hidden)]
impl ElasticGroup {
    pub fn join_bare(spec: &RankSpec) -> Result<Self, Error> {
        let connection = Connection::join(spec, 0, true)?;
        let (state, decision, ranks, took_part, has_begun) = Default::default();
        let mut this = Self { connection, state, decision, ranks, took_part, has_begun };
        this.take_decision();
        Ok(this)
    }

    pub fn enter_bare(&mut self) -> Result<(), Error> {
        let progress = if self.has_state() { self.decision.progress } else { 0 };
        self.connection.leave(true);
        let mut spec = self.connection.spec.clone();
        spec.start_timeout = Some(spec.timeout.map_or(RESTART_WAIT, |it| it.min(RESTART_WAIT)));
        self.connection = Connection::join(&spec, progress, true)?;
        self.take_decision();
        Ok(())
    }

    fn take_decision(&mut self) {
        let engine = self.connection.shared.lock();
        (self.decision, self.has_begun) = (engine.decision, false.into());
        self.ranks.clone_from(&engine.ranks);
    }

    /// The others would take what a first try has sent for the bytes of a second, so that one fails.
    fn begin(&self) {
        if self.has_begun.swap(true, Relaxed) {
            self.leave(false);
        }
    }

    pub fn has_state(&self) -> bool {
        self.ranks.iter().any(|it| it.rank == self.connection.spec.rank && it.has_state)
    }

    /// If so, this generation's work is a hand-over.
    pub fn has_newcomers(&self) -> bool {
        self.ranks.iter().any(|it| !it.has_state)
    }

    pub fn present(&self) -> Vec<u32> {
        self.ranks.iter().map(|it| it.rank).collect()
    }

    /// How many ranks were lost, and are not back.
    pub fn missing(&self) -> u32 {
        self.decision.missing
    }

    pub fn everyone(&self) -> FixedGroup {
        self.begin();
        FixedGroup::of_generation(&self.connection, EVERYONE, |_| true)
            .expect("a decision has its rank")
    }

    /// The newcomers with their donor, and the donor's rank among them, if this rank is one of those.
    pub fn hand_over_group(&self) -> Option<(FixedGroup, u32)> {
        self.begin();
        let donor = self.ranks.iter().find(|it| it.has_state)?.rank;
        let group = FixedGroup::of_generation(&self.connection, HAND_OVER, |it| {
            it.rank == donor || !it.has_state
        })?;
        let position = group.job_ranks().iter().position(|&rank| rank == donor)?;
        Some((group, position.try_into().ok()?))
    }

    /// Ends this generation. Says whether every rank that is left `is_done`, which is then stable.
    pub fn vote(&mut self, is_done: bool, admits: bool) -> Result<bool, Error> {
        self.vote_within(self.connection.spec.timeout, is_done, admits)
    }

    pub fn vote_within(
        &mut self,
        timeout: Option<Duration>,
        is_done: bool,
        admits: bool,
    ) -> Result<bool, Error> {
        let (connection, generation) = (&self.connection, self.decision.generation);
        connection.shared.socket.check()?;
        connection.shared.lock().peers.ask_daemon(&Request::Vote { generation, is_done, admits });
        if let Err(failure) = connection.await_decision(generation, timeout) {
            // The vote stands, so this rank cannot take part again.
            let error = connection.explain(failure);
            connection.leave(false);
            return Err(error);
        }
        self.take_decision();
        Ok(self.decision.is_committed)
    }

    pub fn leave(&self, cleanly: bool) {
        self.connection.leave(cleanly);
    }
}

/// A prepared call of the whole group, for its ranks that are `present`.
fn among<'a>(call: &'a Call<'_>, present: &[u32]) -> Result<Call<'a>, Error> {
    let (mut operation, mut outputs) = (call.operation, call.outputs.clone());
    match &mut operation {
        Operation::AllGather => {
            outputs = present.iter().map(|&rank| outputs[rank as usize]).collect()
        }
        Operation::Broadcast(root) => {
            let position = (0..).zip(present).find(|(_, rank)| *rank == root).ok_or_else(|| {
                let text =
                    format!("rank {root}, the root of the broadcast, was lost; choose another");
                RankError::new(RankErrorKind::Lost, vec![*root], text)
            })?;
            *root = position.0;
        }
        _ => {}
    }
    // SAFETY: it borrows the call that has borrowed the memory.
    Ok(unsafe { Call::from_spans(operation, call.inputs.clone(), outputs) })
}
