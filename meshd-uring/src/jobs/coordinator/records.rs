//! Keeping the job's record and its folder, so that other commands find it.

use std::io;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytesize::ByteSize;
use mesh_core::Capabilities;

use super::Coordinator;
use super::deployment::Deployment;
use crate::exec::Stream;
use crate::jobs::record::{Record, Summary};
use crate::jobs::spool::Spool;

pub(super) const UPKEEP_PERIOD: Duration = Duration::from_secs(1);

/// The bytes of output that a detached job's logs did not take.
#[derive(Default)]
pub(super) struct Gaps {
    total: u64,
    /// By stream, since it last took any.
    open: [u64; 2],
}

impl Coordinator {
    /// From now on its output stays on the members that it comes from.
    pub(crate) fn spool(&mut self) -> Result<()> {
        let (stock, status) = self.daemons.ask(|daemon| Ok((daemon.stock()?, daemon.status()?)))?;
        let own = &status.members[status.id];
        // A daemon of the first release can show only what is in the job's folder.
        if own.has(Capabilities::ADOPTION) {
            self.console.spool_to(Spool::new(stock.state_dir.as_ref(), &self.summary.id, own.id));
            self.spoolers.get_or_insert_default().insert(own.into());
        }
        Ok(())
    }

    pub(super) fn record(&self) -> Record {
        let summary = Summary { state: self.state.name().into(), ..self.summary.clone() };
        let record = Deployment::record(self.deployment.as_ref(), summary, &self.spec.attributes);
        Record { spoolers: self.spoolers.clone(), ..record }
    }

    pub(super) fn save(&mut self) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        if self.sockets.is_none() {
            self.sockets = Some(folder.listen()?);
        }
        folder.write(&self.record())
    }

    pub(super) fn reserve_room(&self) {
        if let Some(folder) =
            self.folder.as_ref().filter(|_| self.summary.detached && !self.summary.in_record)
        {
            folder.reserve_room(&self.record());
        }
    }

    pub(super) fn show_visitor(&self) {
        if let Some(Ok((visitor, _))) = self.sockets.as_ref().map(|it| it.visitors.accept()) {
            let record = self.record();
            let show = move || serde_json::to_writer(io::BufWriter::new(visitor), &record);
            let _ = meshd_base::threads::spawn(show);
        }
    }

    /// At logout, logind may empty `/dev/shm`. What fails is tried again the next time.
    pub(super) fn keep_up(&mut self) -> Result<()> {
        self.upkeep_at = Instant::now() + UPKEEP_PERIOD;
        let Some(folder) = self.folder.as_ref().filter(|it| it.needs_restoring()) else {
            return Ok(());
        };
        self.sockets = Some(folder.listen()?);
        if self.summary.detached && !self.summary.in_record && !folder.log(Stream::Out).exists() {
            let [output, errors] = folder.open_logs()?;
            rustix::stdio::dup2_stdout(output)?;
            rustix::stdio::dup2_stderr(errors)?;
            if self.spoolers.is_none() {
                self.console.note("mesh: the earlier output was removed with the job's folder");
            }
        }
        self.save()?;
        self.reserve_room();
        Ok(())
    }

    /// A full disk must not end days of work.
    pub(super) fn note_logged(&mut self, stream: Stream, len: usize, outcome: io::Result<()>) {
        let gap = &mut self.gaps.open[stream as usize];
        match outcome {
            Err(error) => {
                *gap += len as u64;
                self.gaps.total += len as u64;
                let total = ByteSize(self.gaps.total);
                self.summary.missing_output =
                    Some(format!("up to {total} of the job's output is missing: {error}"));
            }
            Ok(()) if *gap > 0 => {
                let size = ByteSize(std::mem::take(gap));
                let name = if stream == Stream::Out { "output" } else { "error" };
                self.console
                    .note(&format!("mesh: here up to {size} of standard {name} is missing"));
            }
            Ok(()) => {}
        }
    }
}
