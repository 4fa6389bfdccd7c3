//! A detached job's output stays on this member. Only what explains a failure goes to the coordinator.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, Instant};

use super::LocalJob;
use super::journal::Reporter;
use crate::exec::{ErrorTail, Stream};
use crate::jobs::protocol::Report;
use crate::jobs::spool::Spool;

/// Between two reports of how much is missing.
const REPORT_PERIOD: Duration = Duration::from_secs(1);

pub(super) struct Spooling {
    spool: Spool,
    tails: BTreeMap<u32, ErrorTail>,
    pub failed: BTreeSet<u32>,
    report_at: Instant,
}

impl Spooling {
    pub(super) fn new(job: &LocalJob<'_>) -> Self {
        let spool = Spool::new(
            Path::new(&job.stock.state_dir),
            &job.namespace.job().to_string(),
            job.stock.member,
        );
        Self { spool, tails: BTreeMap::new(), failed: BTreeSet::new(), report_at: Instant::now() }
    }

    pub(super) fn add(&mut self, rank: u32, stream: Stream, bytes: &[u8], to: &mut Reporter<'_>) {
        self.spool.add(Some(rank), stream, bytes);
        if stream == Stream::Err {
            self.tails.entry(rank).or_default().add(bytes);
        }
        if Instant::now() >= self.report_at
            && let Some(missing) = self.spool.missing()
        {
            self.report_at = Instant::now() + REPORT_PERIOD;
            to.send(Report::Missing(missing));
        }
    }

    /// Once all the output is in.
    pub(super) fn conclude(&self, to: &mut Reporter<'_>) {
        for (&rank, tail) in self.tails.iter().filter(|(rank, _)| self.failed.contains(rank)) {
            to.send_with(Report::ErrorTail(rank), tail.bytes());
        }
        self.spool.missing().into_iter().for_each(|missing| to.send(Report::Missing(missing)));
    }
}
