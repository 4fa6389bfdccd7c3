//! One group of ranks on this member: the rounds that keep its table, and what its ranks here are told.
//!
//! There is a round only when some daemon has news. Ranks hear of a change once it is stable, so each
//! round with a change is followed by another.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use mesh_core::{
    Completion, GroupId, GroupSpec, Instant, JoinError, MemberId, MemberSet, Operation,
};
use meshd_base::fifo;
use meshd_client::control::{RankGroupStatus, RankStatus};
use meshd_client::ranks::protocol::{Awaited, Notice, Request};
use meshd_node::fifos::Ends;
use meshd_node::node::Engine;
use zerocopy::IntoBytes;

use super::local::{Local, Vote};
use super::table::{Change, Table, Update};
use crate::daemon::events::{Failures, RankEvent};

/// In one part. The rest go in the next.
const MAX_UPDATES: usize = 256;
/// How long the last bytes of a rank that leaves may take to arrive, before it counts as lost.
const LAST_BYTES: Duration = Duration::from_secs(5);
/// How long a rank waits for its predecessor's seat.
const SEAT_WAIT: Duration = Duration::from_secs(10);
/// A shorter wait for a rank is an everyday one.
const STALL: Duration = Duration::from_secs(1);
/// The most lost ranks that the status names.
const NAMED: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Outside,
    BetweenRounds,
    InRound,
}

pub(super) struct Group {
    pub name: String,
    id: GroupId,
    pub table: Table,
    stage: Stage,
    /// Why it is outside. The core says that once, and more ranks may come.
    refusal: Option<Notice>,
    /// Of the last round.
    participants: MemberSet,
    /// What the last round changed.
    unstable: Vec<Change>,
    /// A rank here may have news for the table.
    may_have_updates: bool,
    /// By their ids.
    pub locals: BTreeMap<u64, Local>,
    /// The ids of those that have left and still have their seats, each with the end of its time.
    leavers: BTreeMap<u64, Instant>,
    /// Since when each rank has held others up.
    late: BTreeMap<u32, Instant>,
}

impl Group {
    pub(super) fn join(engine: &mut Engine, name: &str, size: u32) -> Result<Self, JoinError> {
        let (table, me) = (Table::new(size), engine.links.core.config().id);
        let spec =
            GroupSpec::new(name, MemberSet::EMPTY.with(me), MAX_UPDATES * size_of::<Update>());
        Ok(Self {
            name: name.into(),
            id: engine.join(&spec.with_state(table.state_len()))?,
            table,
            stage: Stage::Outside,
            refusal: None,
            participants: MemberSet::EMPTY,
            unstable: Vec::new(),
            may_have_updates: true,
            locals: BTreeMap::new(),
            leavers: BTreeMap::new(),
            late: BTreeMap::new(),
        })
    }

    pub(super) fn add(&mut self, engine: &mut Engine, id: u64, mut local: Local) {
        if let Some(refusal) = &self.refusal {
            local.dismiss(refusal.clone());
        }
        engine.links.fifos.add_rank(id, local.page.clone());
        self.locals.insert(id, local);
        self.may_have_updates = true;
    }

    /// The rank has hung up.
    pub(super) fn remove(&mut self, engine: &mut Engine, id: u64) {
        let Some(local) = self.locals.remove(&id) else { return };
        if local.is_leaving && !local.is_dismissed && self.table.seats[local.rank as usize].id == id
        {
            self.leavers.insert(id, engine.now + LAST_BYTES);
        } else {
            engine.links.fifos.remove_rank(id);
        }
        self.may_have_updates = true;
    }

    pub(super) fn take_request(&mut self, engine: &mut Engine, id: u64, request: Request) {
        let Some(local) = self.locals.get_mut(&id) else { return };
        match request {
            Request::Wake => return,
            Request::Open(to) => return self.open(engine, Ends { from: id, to }),
            Request::Vote { generation, is_done, admits } => {
                local.vote = Some(Vote { generation, is_done, admits })
            }
            Request::Wait(Some(Awaited::Rank(rank))) if rank as usize >= self.table.seats.len() => {
                return;
            }
            Request::Wait(awaited) => {
                local.waits_for = awaited;
                local.tell_blame(None);
            }
            Request::Leave => local.is_leaving = true,
        }
        self.may_have_updates = true;
    }

    /// A fifo to a rank that has gone is not made, since the news of that is on its way.
    fn open(&mut self, engine: &mut Engine, ends: Ends) {
        let seat = self.table.seats.iter().find(|seat| seat.is_taken() && seat.id == ends.to);
        let Some(member) = seat.and_then(|seat| MemberId::new(seat.member.into())) else { return };
        if member != engine.links.core.config().id {
            let file = engine.links.fifos.open(member, ends);
            self.give_fifo(
                ends.from,
                Notice::Outgoing(ends.to),
                file.map(|file| vec![file.into()]),
            );
        } else if self.locals.contains_key(&ends.to) {
            let [from, to] = [ends.from, ends.to].map(|id| self.locals[&id].page_file.clone());
            match fifo::create().map(Arc::new) {
                Ok(file) => {
                    self.give_fifo(
                        ends.to,
                        Notice::Incoming(ends.from),
                        Ok(vec![file.clone(), from]),
                    );
                    self.give_fifo(ends.from, Notice::Outgoing(ends.to), Ok(vec![file, to]));
                }
                Err(error) => self.give_fifo(ends.from, Notice::Outgoing(ends.to), Err(error)),
            }
        }
    }

    pub(super) fn give_fifo(
        &mut self,
        id: u64,
        notice: Notice,
        files: io::Result<Vec<Arc<OwnedFd>>>,
    ) {
        let Some(local) = self.locals.get_mut(&id) else { return };
        match files {
            Ok(files) => local.tell(notice, files),
            Err(error) => {
                local.dismiss(Notice::Refused(format!(
                    "the daemon cannot make the memory that leads to another rank: {error}; raise its `ulimit -n` and `ulimit -v`"
                )));
                self.may_have_updates = true;
            }
        }
    }

    pub(super) fn has_notice(&self, engine: &Engine) -> bool {
        engine.links.core.peek_notice(self.id).is_some()
    }

    /// Does a bounded amount of work, and says whether there was any.
    pub(super) fn serve(&mut self, engine: &mut Engine, failures: &mut Failures) -> bool {
        let notice = engine.take_notice(self.id);
        match notice {
            Some(mesh_core::Notice::Entered(entry)) => {
                if entry.handed_over {
                    self.table.load(engine.links.core.state(self.id));
                }
                (self.stage, self.participants) = (Stage::BetweenRounds, MemberSet::EMPTY);
                self.refusal = None;
            }
            Some(mesh_core::Notice::Completed(completion)) => {
                self.complete(engine, &completion, failures)
            }
            Some(mesh_core::Notice::Refused(members)) => {
                let refusal = Notice::NameInUse(format!(
                    "on members {members}, the group {:?} has another size or kind; give all its ranks the same, or choose another name",
                    self.name
                ));
                self.dismiss_all(engine, &refusal);
                self.refusal = Some(refusal);
            }
            Some(_) => self.dismiss_all(engine, &Notice::Evicted),
            // A rank's short call takes several turns, in which nothing else happens.
            None if !engine.has_core_news && !self.may_have_updates => return false,
            None => {}
        }
        let has_published = self.stage == Stage::BetweenRounds && self.publish(engine);
        if let Some(state) = engine.links.core.state_wanted(self.id) {
            self.table.store(state);
        }
        notice.is_some() || has_published
    }

    fn dismiss_all(&mut self, engine: &mut Engine, notice: &Notice) {
        self.locals.values_mut().for_each(|local| local.dismiss(notice.clone()));
        self.drop_fifos(engine);
        self.stage = Stage::Outside;
        // If the others have finished meanwhile, an old table would show them as lost.
        self.table = Table::new(self.table.seats.len().try_into().expect("it is within MAX_RANKS"));
        self.unstable.clear();
        self.leavers.clear();
        self.late.clear();
    }

    fn drop_fifos(&self, engine: &mut Engine) {
        for &id in self.locals.keys().chain(self.leavers.keys()) {
            engine.links.fifos.remove_rank(id);
        }
    }

    /// Says whether a round was due.
    fn publish(&mut self, engine: &mut Engine) -> bool {
        let updates = if self.may_have_updates { self.updates(engine) } else { Vec::new() };
        let (core, now) = (&mut engine.links.core, engine.now);
        let is_due = !updates.is_empty()
            || !self.unstable.is_empty()
            || core.owed_since(self.id).is_some()
            || core.has_entrant(self.id)
            || core.group_record(now, self.id).participants != self.participants.bits();
        // It fails only if a notice has come first, and the updates are then made again.
        if is_due && core.publish(now, self.id, Operation::AllGather, updates.as_bytes()).is_ok() {
            self.stage = Stage::InRound;
        }
        self.may_have_updates |= is_due;
        is_due
    }

    /// Where the table differs from what we know of our own ranks. So no update can be lost.
    fn updates(&mut self, engine: &mut Engine) -> Vec<Update> {
        let (me, now, mut updates) =
            (engine.links.core.config().id.index(), engine.now, Vec::new());
        self.may_have_updates = !self.leavers.is_empty();
        for (&id, local) in self.locals.iter_mut().filter(|(_, local)| !local.is_dismissed) {
            let (rank, seat) = (local.rank, self.table.seats[local.rank as usize]);
            if !seat.is_taken() {
                updates.push(Update::arrive(rank, id, local.progress));
            } else if seat.id != id && now - local.arrived_at < SEAT_WAIT {
                self.may_have_updates = true;
            } else if seat.id != id {
                local.dismiss(Notice::Refused(format!(
                    "a process on member {} is rank {rank} of the group {:?} already; give each its own rank",
                    seat.member, self.name
                )));
            } else if let Some(Vote { generation, is_done, admits }) = local.vote
                && generation == self.table.generation
                && seat.is_working()
            {
                updates.push(Update::vote(rank, id, is_done, admits));
            } else if seat.waits_for() != local.waits_for {
                updates.push(Update::wait(rank, id, local.waits_for));
            } else if local.waits_for.is_some() {
                local.tell_blame(Some(self.table.blame(rank)));
            }
        }
        for (rank, seat) in
            self.table.by_rank().filter(|(_, it)| it.is_taken() && usize::from(it.member) == me)
        {
            match self.leavers.get(&seat.id) {
                _ if self.locals.get(&seat.id).is_some_and(|local| !local.is_dismissed) => {}
                Some(_) if engine.links.fifos.finish(seat.id) => {
                    updates.push(Update::depart(rank, seat.id, false))
                }
                Some(&until) if now < until => {}
                _ => updates.push(Update::depart(rank, seat.id, true)),
            }
        }
        updates.truncate(MAX_UPDATES);
        updates
    }

    fn complete(&mut self, engine: &mut Engine, completion: &Completion, failures: &mut Failures) {
        let core = &engine.links.core;
        let mut parts = core.result(self.id);
        let part_of =
            |member| parts.split_off(..core.part_len(self.id, member)).unwrap_or_default();
        let changes = self.table.apply(completion.participants, part_of);
        (self.stage, self.participants) = (Stage::BetweenRounds, completion.participants);
        for change in std::mem::replace(&mut self.unstable, changes) {
            self.announce(engine, change, failures);
        }
        let late = self.table.late();
        let caught_up: Vec<_> = self.late.extract_if(.., |rank, _| !late.contains(rank)).collect();
        for stall in
            caught_up.into_iter().filter_map(|(rank, since)| self.stall(engine.now, rank, since))
        {
            failures.add_rank(engine.now, &engine.links.core, stall);
        }
        for rank in late {
            self.late.entry(rank).or_insert(engine.now);
        }
    }

    fn announce(&mut self, engine: &mut Engine, change: Change, failures: &mut Failures) {
        match change {
            Change::Departed { rank, id, member, is_lost } => {
                engine.links.fifos.remove_rank(id);
                self.leavers.remove(&id);
                for local in self.locals.values_mut() {
                    local.tell(Notice::Departed { id, is_lost }, Vec::new());
                }
                if is_lost {
                    let loss =
                        RankEvent { group: self.name.clone(), rank, member, late_since: None };
                    failures.add_rank(engine.now, &engine.links.core, loss);
                }
            }
            Change::Decided(decision, ranks) => {
                let ranks: Arc<[_]> = ranks.into();
                for rank in &*ranks {
                    if let Some(local) = self.locals.get_mut(&rank.id) {
                        local.tell_decision(decision, &ranks);
                    }
                }
            }
        }
    }

    fn stall(&self, now: Instant, rank: u32, since: Instant) -> Option<RankEvent> {
        let seat = &self.table.seats[rank as usize];
        (now - since >= STALL && seat.is_inside()).then(|| RankEvent {
            group: self.name.clone(),
            rank,
            member: seat.member,
            late_since: Some(since),
        })
    }

    /// Those that still go on.
    pub(super) fn stalls(&self, now: Instant) -> impl Iterator<Item = RankEvent> {
        self.late.iter().filter_map(move |(&rank, &since)| self.stall(now, rank, since))
    }

    pub(super) fn status(&self) -> RankGroupStatus {
        let seats = &self.table.seats;
        let describe = |rank: u32| {
            let seat = &seats[rank as usize];
            RankStatus {
                rank,
                member: (seat.is_taken() || seat.is_lost()).then_some(seat.member.into()),
            }
        };
        let lost = self.table.by_rank().filter(|(_, seat)| seat.is_lost());
        RankGroupStatus {
            group: self.name.clone(),
            size: seats.len(),
            present: seats.iter().filter(|seat| seat.is_inside()).count(),
            lost: lost.take(NAMED).map(|(rank, _)| describe(rank)).collect(),
            late: self.late.keys().copied().map(describe).collect(),
        }
    }

    /// Whether it has no rank here, and the other members know how each has gone.
    pub(super) fn is_over(&self, me: MemberId) -> bool {
        let is_ours = |member: u8| usize::from(member) == me.index();
        let is_known = || {
            !self.table.seats.iter().any(|seat| seat.is_taken() && is_ours(seat.member))
                && !self
                    .unstable
                    .iter()
                    .any(|it| matches!(*it, Change::Departed { member, .. } if is_ours(member)))
        };
        self.locals.is_empty() && (self.stage == Stage::Outside || is_known())
    }

    pub(super) fn leave(&self, engine: &mut Engine) {
        self.drop_fifos(engine);
        engine.leave(self.id);
    }
}
