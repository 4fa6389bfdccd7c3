//! Raft on this member: what it asks for goes to the disk and to the peers, in the order that it needs.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::sync::mpsc::Sender;

use anyhow::Result;
use meshd_base::clock;
use protobuf::Message as _;
use raft::eraftpb::{ConfChangeV2, ConfState, Entry, EntryType, Message, MessageType};
use raft::{GetEntriesContext, RawNode, StateRole, Storage};

use super::InDoubt;
use super::disk::{self, Disk, Done, Job, Stored};
use super::founding::Identity;
use super::log::Log;
use super::node::Event;
use super::seats::{VoterId, double_of};
use super::sqlite::Sqlite;
use crate::supervise::inbox::Post;

/// Of the log in memory: usually, while a voter in reach lags, and when there is no work.
const USUAL_BYTES: usize = 2 << 20;
const MOST_BYTES: usize = 32 << 20;
const IDLE_BYTES: usize = 64 << 10;

pub(super) type Reply = Sender<Result<()>>;

pub(super) struct Replica {
    pub identity: Identity,
    pub raft: RawNode<Log>,
    pub disk: Disk,
    pub roster: Vec<String>,
    /// For the peers.
    pub outbox: Vec<Message>,
    /// Messages that may go once the write with that number is synced.
    unsynced: VecDeque<(u64, Vec<Message>)>,
    /// By index.
    proposals: BTreeMap<u64, Reply>,
    /// The snapshot whose message Raft has just been given.
    incoming: Option<File>,
    /// A majority has said, at this time or later, that we lead.
    pub confirmed_at: Option<mesh_core::Instant>,
}

impl Replica {
    /// `None` if the file has no record yet.
    pub(super) fn open(file: Sqlite, node: Post<Event>) -> Result<Option<Self>> {
        let Some(Stored { identity, log, roster }) = disk::load(&file)? else { return Ok(None) };
        // It gets no ticks: views say when a leader is lost. So it ignores candidates while it has one.
        let config = raft::Config {
            applied: log.applied.index,
            pre_vote: true,
            check_quorum: true,
            max_size_per_msg: 1 << 20,
            max_inflight_msgs: 16,
            max_committed_size_per_ready: 4 << 20,
            ..raft::Config::new(identity.id)
        };
        Ok(Some(Self {
            raft: RawNode::new(&config, log, &slog::Logger::root(slog::Discard, slog::o!()))?,
            disk: Disk::start(file, node)?,
            identity,
            roster,
            outbox: Vec::new(),
            unsynced: VecDeque::new(),
            proposals: BTreeMap::new(),
            incoming: None,
            confirmed_at: None,
        }))
    }

    pub(super) fn leads(&self) -> bool {
        self.raft.raft.state == StateRole::Leader
    }

    pub(super) fn leader(&self) -> Option<VoterId> {
        Some(self.raft.raft.leader_id).filter(|&id| id != raft::INVALID_ID)
    }

    pub(super) fn forget_leader(&mut self) {
        let term = self.raft.raft.term;
        self.raft.raft.become_follower(term, raft::INVALID_ID);
    }

    /// The term and the index of its last entry.
    pub(super) fn last(&self) -> (u64, u64) {
        let log = &self.raft.raft.raft_log;
        (log.last_term(), log.last_index())
    }

    pub(super) fn has_log(&self) -> bool {
        self.last().1 > self.identity.founding.start().index
    }

    pub(super) fn note_log_of_others(&mut self) {
        if !std::mem::replace(&mut self.identity.has_seen_log, true) {
            self.disk.send(Job::Identity(self.identity.clone()));
        }
    }

    pub(super) fn conf(&self) -> &ConfState {
        self.raft.store().applied.get_conf_state()
    }

    pub(super) fn is_voter(&self, id: VoterId) -> bool {
        self.conf().voters.contains(&id) || self.conf().voters_outgoing.contains(&id)
    }

    pub(super) fn is_majority(&self, voters: impl Iterator<Item = VoterId>) -> bool {
        self.raft.raft.prs().has_quorum(&voters.flat_map(|id| [id, double_of(id)]).collect())
    }

    pub(super) fn propose(&mut self, change: Vec<u8>, reply: Reply) {
        match self.raft.propose(Vec::new(), change) {
            Ok(()) => _ = self.proposals.insert(self.last().1, reply),
            Err(error) => _ = reply.send(Err(error.into())),
        }
    }

    /// Says whether there were any. They may yet be committed.
    pub(super) fn abandon_proposals(&mut self, why: &str) -> bool {
        let abandoned = std::mem::take(&mut self.proposals);
        abandoned.values().for_each(|reply| {
            _ = reply.send(Err(anyhow::Error::new(InDoubt).context(why.to_owned())))
        });
        !abandoned.is_empty()
    }

    /// The answers double as heartbeats.
    pub(super) fn ask_for_confirmation(&mut self) {
        self.raft.read_index(clock::now().0.to_le_bytes().into());
    }

    pub(super) fn step(&mut self, message: Message) {
        use MessageType::{MsgAppendResponse, MsgHeartbeatResponse};
        use MessageType::{MsgRequestPreVoteResponse, MsgRequestVoteResponse};
        let is_answer = matches!(
            message.msg_type,
            MsgAppendResponse
                | MsgHeartbeatResponse
                | MsgRequestVoteResponse
                | MsgRequestPreVoteResponse
        );
        let double = double_of(message.from);
        let echo = (is_answer && self.is_voter(double))
            .then(|| Message { from: double, ..message.clone() });
        // It refuses what comes from a voter that it no longer has.
        [message].into_iter().chain(echo).for_each(|message| _ = self.raft.step(message));
    }

    pub(super) fn step_snapshot(&mut self, message: Message, changes: File) {
        self.incoming = Some(changes);
        self.step(message);
        self.advance();
        self.incoming = None;
    }

    /// Takes all that Raft has to give.
    pub(super) fn advance(&mut self) {
        while self.raft.has_ready() {
            let mut ready = self.raft.ready();
            let (number, entries) = (ready.number(), ready.take_entries());
            let mut jobs = Vec::new();
            if !ready.snapshot().is_empty() {
                let metadata = ready.snapshot().get_metadata().clone();
                let changes = self.incoming.take().expect("it came with its changes");
                self.raft.mut_store().reset(metadata.clone());
                jobs.push(Job::Install(metadata, changes));
            }
            self.raft.mut_store().append(&entries);
            if ready.must_sync() {
                jobs.push(Job::Persist(number, self.raft.raft.hard_state(), entries));
                self.unsynced.push_back((number, Vec::new()));
            }
            self.disk.send_together(jobs);
            for state in ready.take_read_states() {
                let asked_at = state.request_ctx.try_into().map(u64::from_le_bytes);
                self.confirmed_at = asked_at.ok().map(mesh_core::Instant);
            }
            let (committed, mut prompt) = (ready.take_committed_entries(), ready.take_messages());
            for message in ready.take_persisted_messages() {
                match self.unsynced.back_mut() {
                    // That one promises nothing of the disk, and a slow disk must not end the lease.
                    Some((_, held)) if message.msg_type != MessageType::MsgHeartbeatResponse => {
                        held.push(message)
                    }
                    _ => prompt.push(message),
                }
            }
            self.raft.advance_append_async(ready);
            if self.unsynced.is_empty() {
                self.raft.on_persist_ready(number);
            }
            self.apply(committed);
            prompt.into_iter().for_each(|message| self.send(message));
        }
    }

    fn apply(&mut self, entries: Vec<Entry>) {
        let Some(last) = entries.last() else { return };
        let mut applied = self.raft.store().applied.clone();
        (applied.index, applied.term) = (last.index, last.term);
        for entry in entries.iter().filter(|it| it.entry_type == EntryType::EntryConfChangeV2) {
            let change = ConfChangeV2::parse_from_bytes(&entry.data).expect("a leader has read it");
            applied.set_conf_state(
                self.raft.apply_conf_change(&change).expect("a leader has checked it"),
            );
        }
        self.raft.mut_store().applied = applied.clone();
        self.disk.send(Job::Apply(entries, applied));
    }

    fn send(&mut self, message: Message) {
        if message.to != double_of(self.identity.id) {
            return self.outbox.push(message);
        }
        let Message { msg_type, term, context, .. } = message;
        let answer = match msg_type {
            MessageType::MsgRequestVote | MessageType::MsgRequestPreVote => {
                raft::vote_resp_msg_type(msg_type)
            }
            MessageType::MsgHeartbeat => MessageType::MsgHeartbeatResponse,
            _ => return,
        };
        self.answer_as_double(Message { msg_type: answer, term, context, ..Message::default() });
    }

    fn answer_as_double(&mut self, message: Message) {
        let id = self.identity.id;
        let _ = self.raft.step(Message { from: double_of(id), to: id, ..message });
    }

    pub(super) fn take_done(&mut self, done: Done) {
        self.disk.pending -= done.jobs;
        if let Some(number) = done.persisted {
            self.raft.on_persist_ready(number);
            while let Some((_, held)) = self.unsynced.pop_front_if(|(its, _)| *its <= number) {
                held.into_iter().for_each(|message| self.send(message));
            }
            if self.leads() {
                let (term, index) = (self.raft.raft.term, self.raft.raft.raft_log.persisted);
                let msg_type = MessageType::MsgAppendResponse;
                self.answer_as_double(Message { msg_type, term, index, ..Message::default() });
            }
        }
        let Some(applied) = done.applied else { return };
        self.raft.advance_apply_to(applied);
        for (index, reply) in self.proposals.extract_if(..=applied, |_, _| true) {
            let _ = reply.send(
                done.refused
                    .get(&index)
                    .cloned()
                    .map_or(Ok(()), |why| Err(anyhow::Error::msg(why))),
            );
        }
    }

    /// It keeps what the voters `in_reach` still need, if that is not too much.
    pub(super) fn compact(&mut self, in_reach: impl Iterator<Item = VoterId>, is_idle: bool) {
        let (raft, leads) = (&self.raft.raft, self.leads());
        let applied = raft.raft_log.applied;
        let matched = in_reach.filter(|_| leads).filter_map(|id| Some(raft.prs().get(id)?.matched));
        let (unneeded, log) = (matched.fold(applied, u64::min), self.raft.mut_store());
        let usual = log.compact(unneeded, if is_idle { IDLE_BYTES } else { USUAL_BYTES });
        if let Some(base) = log.compact(applied, MOST_BYTES).or(usual) {
            self.disk.send(Job::Compact(base));
        }
    }

    /// Makes this copy, with all that its log has, the only voter of another record. The process must
    /// then start again.
    pub(super) fn refound(mut self, identity: Identity) {
        let log = self.raft.store();
        let (first, last) = (log.applied.index + 1, self.last());
        let rest = log.entries(first, last.1 + 1, None, GetEntriesContext::empty(false));
        let mut start = identity.founding.start();
        (start.term, start.index) = last;
        let apply = Job::Apply(rest.expect("they are not yet applied"), start.clone());
        self.disk.send_together(vec![apply, Job::Refound(identity, start)]);
        self.disk.stop();
    }
}
