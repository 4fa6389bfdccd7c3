//! Real runners on threads, and in place of their daemons a script that the test plays.

use std::collections::BTreeMap;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use mesh_core::mailbox::{ENTER, Reply, ReplyKind, Request};
use mesh_core::{ElementType, MemberId, Operation, Reduction};
use meshd_client::control::{Extensions, Uninherited};
use meshd_client::mailbox::{Client, Server};
use zerocopy::IntoBytes;

use crate::programs::backend::{Outcome, Placement, Plan, run};
use crate::programs::table::Table;

/// Only a failing test waits this long.
const TIMEOUT: Duration = Duration::from_secs(120);
const ROSTER: usize = 64;

/// Where each member runs, by its id.
pub(super) type Places = fn(usize) -> Placement;

struct Member {
    server: Server,
    socket: UnixStream,
    outcome: Receiver<Result<Outcome>>,
    progress: Receiver<u64>,
}

impl Member {
    /// It sleeps as a daemon does, so a request that comes with no nudge fails the test.
    fn request(&self) -> Request {
        self.server.set_asleep(true);
        loop {
            if let Some(request) = self.server.request() {
                self.server.set_asleep(false);
                return request;
            }
            let nudges = (&self.socket).read(&mut [0; 64]).expect("no request came");
            assert!(nudges > 0, "the runner left: {:?}", self.outcome.recv());
        }
    }

    /// It sleeps here too.
    fn fetch_state(&self) {
        let request = self.request();
        self.server.set_asleep(true);
        while self.server.state_lags() {
            self.server.ask_for_state(&request);
            let nudges = (&self.socket).read(&mut [0; 64]).expect("the state did not come");
            assert!(nudges > 0, "the runner left: {:?}", self.outcome.recv());
        }
        self.server.set_asleep(false);
    }

    fn answer(&mut self, kind: ReplyKind, rest: Reply) {
        let sequence = self.request().sequence;
        self.server.reply(&Reply { sequence, kind: kind as u32, ..rest });
    }
}

pub(super) struct Fleet {
    plan: Arc<Plan>,
    input: Arc<Table>,
    places: Places,
    members: BTreeMap<usize, Member>,
    pub rounds: u64,
}

impl Fleet {
    pub(super) fn kmeans(input: &Table, settings: &str, places: Places, ids: &[usize]) -> Self {
        Self::found(super::plan("kmeans", input, settings).unwrap(), input, places, ids)
    }

    pub(super) fn found(plan: Arc<Plan>, input: &Table, places: Places, ids: &[usize]) -> Self {
        let input = input.clone().into();
        let mut fleet = Self { plan, input, places, members: BTreeMap::new(), rounds: 0 };
        ids.iter().for_each(|&id| fleet.start(id));
        ids.iter().for_each(|&id| fleet.enter(id));
        fleet
    }

    pub(super) fn start(&mut self, id: usize) {
        let (plan, input, placement) = (self.plan.clone(), self.input.clone(), (self.places)(id));
        let member = MemberId::new(id).unwrap();
        let (mut server, file) =
            Server::create(member, ROSTER, plan.part_capacity, plan.state_len).unwrap();
        server.agree_to(Extensions { keeps_state: true, ..Extensions::default() });
        let (socket, far_end) = UnixStream::pair().unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        let ((finish, outcome), (report, progress)) = (mpsc::channel(), mpsc::channel());
        thread::spawn(move || {
            let attach = || Ok(Client::new(&file, Uninherited::adopt(far_end)?)?);
            let outcome = run(&placement, &plan, &input, attach, |steps| _ = report.send(steps));
            let _ = finish.send(outcome);
        });
        self.members.insert(id, Member { server, socket, outcome, progress });
    }

    fn participants(&self) -> u64 {
        self.members.keys().map(|id| 1 << id).sum()
    }

    /// Answers a member's open request with no result.
    pub(super) fn tell(&mut self, id: usize, kind: ReplyKind, culprits: u64) {
        let rest = Reply { participants: self.participants(), culprits, ..Reply::default() };
        self.answer(id, kind, rest);
    }

    pub(super) fn answer(&mut self, id: usize, kind: ReplyKind, rest: Reply) {
        self.members.get_mut(&id).unwrap().answer(kind, rest);
    }

    pub(super) fn enter(&mut self, id: usize) {
        assert_eq!(self.members[&id].request().operation, ENTER);
        self.tell(id, ReplyKind::Entered, 0);
    }

    pub(super) fn hand_over(&mut self, donor: usize, newcomer: usize) {
        assert_eq!(self.members[&newcomer].request().operation, ENTER);
        self.members[&newcomer].server.write_state(0, &self.state(donor));
        self.tell(newcomer, ReplyKind::HandedOver, 0);
    }

    pub(super) fn state(&self, id: usize) -> Vec<u8> {
        self.members[&id].fetch_state();
        self.state_in_mailbox(id)
    }

    pub(super) fn state_in_mailbox(&self, id: usize) -> Vec<u8> {
        self.members[&id].request();
        let mut state = vec![0; self.plan.state_len];
        self.members[&id].server.read_state(0, &mut state);
        state
    }

    pub(super) fn next_operation(&self) -> Operation {
        let member = self.members.values().next().unwrap();
        Operation::from_code(member.request().operation).unwrap()
    }

    /// Completes a round among `ids`, whose states must be the same. Others are left waiting.
    pub(super) fn round_among(&mut self, ids: &[usize]) {
        let first = self.members[&ids[0]].request();
        let Some(Operation::AllReduce(reduction, ElementType::I64)) =
            Operation::from_code(first.operation)
        else {
            panic!("{first:?} is no step, vote or comparison");
        };
        let (nothing, fold): (_, fn(i64, i64) -> i64) = match reduction {
            Reduction::Min => (i64::MAX, i64::min),
            Reduction::Max => (i64::MIN, i64::max),
            _ => (0, i64::wrapping_add),
        };
        // One that is alone is left to keep its state.
        let state = (ids.len() > 1).then(|| self.state(ids[0]));
        let mut result = vec![nothing; first.len as usize / 8];
        let mut part = result.clone();
        for id in ids {
            let request = self.members[id].request();
            assert_eq!((request.operation, request.len), (first.operation, first.len));
            assert!(
                state.as_ref().is_none_or(|it| self.state(*id) == *it),
                "{id} has another state"
            );
            self.members[id].server.read_part(0, part.as_mut_bytes());
            result.iter_mut().zip(&part).for_each(|(total, &term)| *total = fold(*total, term));
        }
        self.complete(ids, &result);
    }

    /// Answers the open requests of `ids` with a result.
    pub(super) fn complete(&mut self, ids: &[usize], result: &[i64]) {
        let participants = ids.iter().map(|id| 1 << id).sum();
        for id in ids {
            let member = self.members.get_mut(id).unwrap();
            let (operation, len) = (member.request().operation, size_of_val(result) as u64);
            member.server.write_result(0, result.as_bytes());
            member.answer(
                ReplyKind::Result,
                Reply { participants, len, operation, ..Reply::default() },
            );
        }
        self.rounds += 1;
    }

    pub(super) fn play(&mut self, rounds: usize) {
        let everyone: Vec<_> = self.members.keys().copied().collect();
        (0..rounds).for_each(|_| self.round_among(&everyone));
    }

    pub(super) fn play_to_comparison(&mut self) {
        while self.next_operation() != Operation::AllReduce(Reduction::Min, ElementType::I64) {
            self.play(1);
        }
    }

    /// Plays to the end, and returns the outcome that all share.
    pub(super) fn finish(&mut self) -> Outcome {
        self.play_to_comparison();
        self.play(1);
        let mut outcomes = std::mem::take(&mut self.members)
            .into_values()
            .map(|member| member.outcome.recv_timeout(TIMEOUT).unwrap().unwrap());
        let first = outcomes.next().unwrap();
        outcomes.for_each(|other| assert_same(&other, &first));
        first
    }

    /// Ends a member's daemon, and returns what its runner makes of that.
    pub(super) fn kill(&mut self, id: usize) -> Result<Outcome> {
        let Member { socket, outcome, .. } = self.members.remove(&id).unwrap();
        drop(socket);
        outcome.recv_timeout(TIMEOUT).unwrap()
    }

    /// What a runner returns while its daemon lives on.
    pub(super) fn outcome(&self, id: usize) -> Result<Outcome> {
        self.members[&id].outcome.recv_timeout(TIMEOUT).unwrap()
    }

    pub(super) fn await_progress(&self, id: usize, steps: u64) {
        let reports = &self.members[&id].progress;
        let reported = (0..1000).map(|_| reports.recv_timeout(TIMEOUT).unwrap());
        assert_eq!(reported.into_iter().find(|&reported| reported >= steps), Some(steps));
    }
}

#[track_caller]
pub(super) fn assert_same(outcome: &Outcome, expected: &Outcome) {
    assert_eq!(outcome.steps, expected.steps);
    assert!(super::bits(&outcome.output) == super::bits(&expected.output), "the outputs differ");
}
