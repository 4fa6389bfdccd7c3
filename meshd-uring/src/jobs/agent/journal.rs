//! What an agent has told its coordinator, as far as a successor has to be told again.

use std::collections::{BTreeMap, HashMap, VecDeque};

use mesh_core::job::Exit;

use super::LocalJob;
use crate::jobs::protocol::{Account, Life, Order, Report};
use crate::supervise::channel::Channel;

/// For a fence that is told again only for the other nodes' sake. Nobody waits for its answer.
const ANSWERED: u64 = u64::MAX - 1;

type Said = (Report, Vec<u8>);

#[derive(Default)]
pub(super) struct Journal {
    /// By rank, its present life and what was said of it.
    ranks: BTreeMap<u32, (Life, Vec<Report>)>,
    unstarted: VecDeque<u32>,
    /// The failed ranks of which it is not yet known whether they start again.
    undecided: VecDeque<u32>,
    /// The fences and fetches that have no answer yet, with their tokens.
    open: Vec<(u64, Said)>,
    /// By their ranks: how many fences there have been, and the last with an answer. The coordinator
    /// may have died before all nodes had that.
    fences: HashMap<Option<Vec<u32>>, (u64, Option<Said>)>,
    /// What is said of the whole node.
    missing: Option<Report>,
    last: Vec<Said>,
    is_stopping: bool,
}

/// The agent's way to its coordinator.
pub(super) struct Reporter<'a> {
    pub channel: &'a mut Channel,
    /// Only an agent that can be adopted has one.
    pub journal: &'a mut Option<Journal>,
}

impl Reporter<'_> {
    pub(super) fn send(&mut self, report: Report) {
        self.send_with(report, &[]);
    }

    pub(super) fn send_with(&mut self, mut report: Report, bytes: &[u8]) {
        if let Some(journal) = self.journal {
            journal.note(&mut report, bytes);
        }
        self.channel.send_with(&report, bytes);
    }
}

impl Journal {
    pub(super) fn new(job: &LocalJob<'_>) -> Self {
        let starts: Vec<_> = match &job.launch.replaces {
            Some((_, restarts)) => restarts.iter().map(|it| (it.rank, it.count)).collect(),
            None => job.namespace.on(job.node).map(|it| (it.name.rank.0, 0)).collect(),
        };
        let mut this = Self::default();
        starts.into_iter().for_each(|(rank, restarts)| this.expect(rank, restarts));
        this
    }

    fn expect(&mut self, rank: u32, restarts: u32) {
        self.ranks.insert(rank, (Life { restarts, ..Life::default() }, Vec::new()));
        self.unstarted.push_back(rank);
    }

    fn note(&mut self, report: &mut Report, bytes: &[u8]) {
        match report {
            Report::Started { pids } => {
                for (&pid, rank) in
                    pids.iter().zip(self.unstarted.drain(..pids.len().min(self.unstarted.len())))
                {
                    self.ranks.entry(rank).or_default().0.pid = Some(pid);
                }
            }
            &mut (Report::Connected(rank)
            | Report::Finalized(rank)
            | Report::Ended { rank, .. }) => {
                if matches!(report, Report::Ended { exit: Exit::Code(1..) | Exit::Signal(_), .. }) {
                    self.undecided.push_back(rank);
                }
                let said = &mut self.ranks.entry(rank).or_default().1;
                // A rank may begin and end PMIx any number of times.
                said.retain(|it| {
                    !matches!(
                        (it, &*report),
                        (Report::Connected(_) | Report::Finalized(_), Report::Connected(_))
                    )
                });
                said.push(report.clone());
            }
            Report::Fence { token, ranks, number, .. } => {
                ranks.iter_mut().for_each(|ranks| ranks.sort_unstable());
                let (token, (count, _)) = (*token, self.fences.entry(ranks.clone()).or_default());
                *count += 1;
                *number = Some(*count);
                self.open.push((token, (report.clone(), bytes.into())));
            }
            &mut Report::Fetch { token, .. } => {
                self.open.push((token, (report.clone(), Vec::new())))
            }
            Report::Missing(_) => self.missing = Some(report.clone()),
            Report::ErrorTail(_) | Report::Done => self.last.push((report.clone(), bytes.into())),
            _ => {}
        }
    }

    pub(super) fn follow(&mut self, order: &Order) {
        match order {
            Order::Restart(restart) => {
                self.undecided.pop_front();
                self.expect(restart.rank, restart.count);
            }
            Order::NoRestart => {
                let rank = self.undecided.pop_front();
                rank.into_iter()
                    .for_each(|rank| self.ranks.entry(rank).or_default().0.is_final = true);
            }
            Order::Freeze | Order::Stop { .. } => self.is_stopping = true,
            Order::Answer { token, .. } => {
                let answered = self.open.extract_if(.., |(its, _)| its == token).next();
                if let Some((_, (Report::Fence { ranks, number, .. }, data))) = answered {
                    let fence = Report::Fence {
                        token: ANSWERED,
                        ranks: ranks.clone(),
                        timeout: None,
                        number,
                    };
                    self.fences.entry(ranks).or_default().1 = Some((fence, data));
                }
            }
            _ => {}
        }
    }

    pub(super) fn retell(&self, channel: &mut Channel) {
        let lives = self.ranks.iter().map(|(&rank, (life, _))| (rank, *life)).collect();
        let unstarted = self.unstarted.iter().copied().collect();
        channel.send(&Report::Adopted(Some(Account {
            lives,
            unstarted,
            is_stopping: self.is_stopping,
        })));
        // The coordinator answers the undecided in the order in which it hears of them.
        let decided = self.ranks.keys().filter(|rank| !self.undecided.contains(rank));
        let of_ranks = decided.chain(&self.undecided).flat_map(|rank| &self.ranks[rank].1);
        of_ranks.chain(&self.missing).for_each(|report| channel.send(report));
        let answered = self.fences.values().filter_map(|(_, last)| last.as_ref());
        for (report, bytes) in
            answered.chain(self.open.iter().map(|(_, said)| said)).chain(&self.last)
        {
            channel.send_with(report, bytes);
        }
    }
}
