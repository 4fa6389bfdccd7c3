//! A rank's calls in flight, and what its daemon's notices do to them. One thread at a time has it.

use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

use mesh_core::Instant;

use super::peers::Peers;
use super::protocol::{Awaited, Blame, Decision, Notice, Request, Seated};
use super::transfer::{Failure, Outcome, Pass, Transfer};

pub(super) struct Engine {
    pub peers: Peers,
    /// This rank's member.
    member: usize,
    /// In the order of their starts.
    transfers: Vec<Transfer>,
    pub decision: Decision,
    /// Of that decision, and those that have come for the next.
    pub ranks: Vec<Seated>,
    next_ranks: Vec<Seated>,
    /// Those of `ranks` whose going fails every call that they are in.
    losses: Vec<Failure>,
    /// Whether a rank that leaves counts as lost.
    pub is_elastic: bool,
    /// Why no call can succeed any more.
    pub end: Option<Failure>,
    /// When a call last made progress.
    pub moved_at: Instant,
    has_told_of_wait: bool,
    pub blame: Option<Blame>,
    /// The ranks all wait, maybe in sends to each other, so we take all that is sent to us.
    is_draining: bool,
}

impl Engine {
    pub(super) fn new(peers: Peers, member: usize, is_elastic: bool) -> Self {
        Self {
            peers,
            member,
            transfers: Vec::new(),
            decision: Decision::default(),
            ranks: Vec::new(),
            next_ranks: Vec::new(),
            losses: Vec::new(),
            is_elastic,
            end: None,
            moved_at: Instant::default(),
            has_told_of_wait: false,
            blame: None,
            is_draining: false,
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.transfers.is_empty()
    }

    pub(super) fn keeps_daemon_busy(&self) -> bool {
        self.transfers.iter().any(Transfer::keeps_daemon_busy)
    }

    pub(super) fn add(&mut self, transfer: Transfer) {
        self.transfers.push(transfer);
        self.fail_the_doomed(self.transfers.len() - 1);
    }

    /// Once it returns, the call's memory is not touched again.
    pub(super) fn cancel(&mut self, outcome: &Arc<OnceLock<Outcome>>, failure: Failure) {
        if let Some(at) = self.transfers.iter().position(|it| Arc::ptr_eq(&it.outcome, outcome)) {
            self.transfers.remove(at).fail(failure);
        }
    }

    pub(super) fn awaited_by(&self, outcome: &Arc<OnceLock<Outcome>>) -> Awaited {
        let transfer = self.transfers.iter().find(|it| Arc::ptr_eq(&it.outcome, outcome));
        transfer.and_then(|it| it.waits_for).map_or(Awaited::Others, Awaited::Rank)
    }

    /// Lets the daemons find out who is late, or with `None` that nobody is.
    pub(super) fn tell_of_wait(&mut self, awaited: Option<Awaited>) {
        if self.has_told_of_wait != awaited.is_some() {
            (self.has_told_of_wait, self.blame) = (awaited.is_some(), None);
            self.peers.ask_daemon(&Request::Wait(awaited));
        }
    }

    /// Does a bounded amount of work for each call, and says whether there was any.
    pub(super) fn advance(&mut self) -> bool {
        let (mut pass, mut later) = (Pass::default(), self.transfers.len());
        self.transfers.retain_mut(|transfer| {
            later -= 1;
            if let Some(&waits_for) = pass.busy.get(&transfer.queue()) {
                transfer.waits_for = waits_for;
                return true;
            }
            transfer.advance(&mut self.peers, &mut pass);
            let is_over = transfer.outcome.get().is_some();
            if !is_over && later > 0 {
                pass.busy.insert(transfer.queue(), transfer.waits_for);
            }
            pass.has_moved |= is_over;
            !is_over
        });
        self.is_draining &= !self.transfers.is_empty();
        pass.has_moved || self.clear_the_way(pass)
    }

    fn clear_the_way(&mut self, Pass { in_the_way, expected, .. }: Pass) -> bool {
        // To take more than that sooner would let a fast sender fill our memory.
        self.is_draining |= self.blame == Some(Blame::Cycle);
        let senders = if self.is_draining { &self.ranks } else { &in_the_way };
        let mut has_moved = false;
        for rank in senders.iter().filter(|rank| !expected.contains(&rank.id)) {
            has_moved |= self.peers.set_aside(rank, self.decision.generation);
        }
        has_moved
    }

    pub(super) fn take_notice(&mut self, notice: Notice, files: &[OwnedFd]) {
        match notice {
            Notice::Outgoing(id) => self.add_fifo(id, true, files),
            Notice::Incoming(id) => self.add_fifo(id, false, files),
            Notice::Ranks(ranks) => self.next_ranks.extend(ranks),
            Notice::Decided(decision) => self.begin_generation(decision),
            Notice::Departed { id, is_lost } => {
                let Some(&rank) = self.ranks.iter().find(|rank| rank.id == id) else { return };
                self.peers.note_left(id);
                if is_lost || self.is_elastic {
                    self.losses.push(if is_lost {
                        Failure::Lost(rank)
                    } else {
                        Failure::Left(rank)
                    });
                    self.fail_the_doomed(0);
                }
            }
            Notice::Blame(blame) => self.blame = Some(blame).filter(|_| self.has_told_of_wait),
            Notice::Evicted => self.finish(Failure::Evicted),
            Notice::Refused(why) => self.finish(Failure::Refused(why)),
            Notice::NameInUse(why) => self.finish(Failure::NameInUse(why)),
        }
    }

    fn add_fifo(&mut self, id: u64, is_outgoing: bool, files: &[OwnedFd]) {
        let is_neighbour = |rank: &Seated| rank.id == id && usize::from(rank.member) == self.member;
        let added = if files.len() > usize::from(self.ranks.iter().any(is_neighbour)) {
            self.peers.add_fifo(id, is_outgoing, files).map_err(|error| {
                format!(
                    "cannot map the memory that leads to another rank: {error}; raise `ulimit -v`"
                )
            })
        } else {
            Err("the memory that leads to another rank did not arrive; raise `ulimit -n`".into())
        };
        if let Err(why) = added {
            self.finish(Failure::Refused(why));
        }
    }

    fn begin_generation(&mut self, decision: Decision) {
        self.decision = decision;
        self.transfers.drain(..).for_each(|transfer| transfer.fail(Failure::Cancelled));
        self.losses.clear();
        if !self.next_ranks.is_empty() {
            self.ranks = std::mem::take(&mut self.next_ranks);
        }
        let ids: std::collections::BTreeSet<_> = self.ranks.iter().map(|rank| rank.id).collect();
        self.peers.begin_generation(decision.generation, |id| ids.contains(&id));
    }

    /// Fails every call, now and later.
    pub(super) fn finish(&mut self, failure: Failure) {
        self.end.get_or_insert(failure);
        self.fail_the_doomed(0);
    }

    /// Among the calls from position `first` on.
    fn fail_the_doomed(&mut self, first: usize) {
        let is_doomed = |transfer: &mut Transfer| {
            let is_its = |loss: &&Failure| matches!(loss, Failure::Lost(rank) | Failure::Left(rank) if transfer.team.ranks.contains(rank));
            let is_stale = transfer.team.generation != self.decision.generation;
            let failure = self.losses.iter().find(is_its).or(self.end.as_ref());
            let failure = failure.or(is_stale.then_some(&Failure::Cancelled));
            failure.inspect(|&failure| transfer.fail(failure.clone())).is_some()
        };
        self.transfers.extract_if(first.., is_doomed).for_each(drop);
    }
}
