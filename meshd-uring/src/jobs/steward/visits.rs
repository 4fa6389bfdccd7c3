//! The commands that visit the steward.

use std::os::unix::net::UnixStream;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use mesh_core::job::JobState;
use meshd_client::control::call::Call;
use meshd_client::control::{each, frame};
use nix::sys::signal::Signal;

use super::Steward;
use super::client::{GetDrain, Halt, List, Remove, Request, SendSignal, SetDrain, Show, Submit};
use super::line::Event;
use super::table::Row;
use crate::exec::AttributeList;
use crate::jobs::ENDINGS;
use crate::jobs::coordinator::custody::{Progress, Submission};
use crate::jobs::folder::Folder;
use crate::jobs::record::{AttributeRecord, Record, Summary};

/// Between two looks at a job that is being ended.
const LOOK_PERIOD: Duration = Duration::from_millis(20);
/// How long `mesh down` waits for the jobs' ends to be stored.
const HALT_TIME: Duration = Duration::from_secs(3);

impl Steward {
    pub(crate) fn serve(&self, request: Request, stream: &UnixStream) -> Result<()> {
        match request {
            Request::Wait(waiter) => self.keep_in_line(waiter, stream)?,
            Request::Submit(Submit { member }) => self.submit(member, stream)?,
            Request::List => List::reply(stream, &self.list()?)?,
            Request::Show(Show(job)) => Show::reply(stream, &self.show(&job)?)?,
            Request::Signal(SendSignal { job, number }) => {
                SendSignal::reply(stream, &self.signal(&job, number)?)?
            }
            Request::Remove(Remove(job)) => Remove::reply(stream, &self.table()?.remove(&job)?)?,
            Request::GetDrain(GetDrain(host)) => {
                GetDrain::reply(stream, &self.table()?.drain(&host)?)?
            }
            Request::SetDrain(SetDrain(host, is_drained)) => {
                SetDrain::reply(stream, &self.table()?.set_drain(&host, is_drained)?)?
            }
            Request::Halt => Halt::reply(stream, &self.halt()?)?,
        }
        Ok(())
    }

    fn submit(&self, member: usize, stream: &UnixStream) -> Result<()> {
        let submission: Submission = serde_json::from_slice(&frame::read_block(stream)?)?;
        let spec =
            submission.spec(AttributeList(frame::read_block(stream)?), &self.daemon.status()?);
        let summary = Summary { member, detached: true, in_record: true, ..spec.summary() };
        let attributes = spec.attributes.entries().filter_map(AttributeRecord::of).collect();
        let record =
            Record { summary, attributes, spoolers: Some(Default::default()), ..Record::default() };
        let mut progress = Progress::default();
        progress.deadline = spec.timeout().map(|it| SystemTime::now() + it);
        let (job, ticket) = (record.summary.id.clone(), self.next_ticket());
        self.table()?.add(&Row {
            ticket,
            signal: None,
            record,
            progress,
            submission,
            attributes: spec.attributes,
        })?;
        // It starts even if its `mesh run` has gone.
        let _ = Submit::reply(stream, &());
        self.line.send(Event::Submitted(job, stream.try_clone()?));
        Ok(())
    }

    /// From the job's coordinator, if it has one.
    fn live(&self, job: &str) -> Option<Record> {
        self.table().ok()?.writer().ok()?;
        Folder::led(&self.daemon, job).ask()
    }

    fn explain(&self, summary: &mut Summary) {
        if summary.state == JobState::Waiting.name() && summary.cause.is_none() {
            summary.cause = self.known().whys.get(&summary.id).cloned();
        }
    }

    fn list(&self) -> Result<Vec<Summary>> {
        let mut jobs = self.table()?.summaries(false)?;
        let led = jobs
            .iter_mut()
            .filter(|it| !it.is_over() && Folder::led(&self.daemon, &it.id).exists());
        each(led, |job| self.live(&job.id).into_iter().for_each(|live| *job = live.summary));
        jobs.iter_mut().for_each(|job| self.explain(job));
        Ok(jobs)
    }

    fn show(&self, job: &str) -> Result<Record> {
        let mut record =
            self.live(job).map_or_else(|| self.table()?.row(job).map(|it| it.record), Ok)?;
        self.explain(&mut record.summary);
        Ok(record)
    }

    fn signal(&self, job: &str, number: u8) -> Result<()> {
        let (folder, table) = (Folder::led(&self.daemon, job), self.table()?);
        table.writer()?;
        if !ENDINGS.contains(&Signal::try_from(i32::from(number))?) {
            ensure!(folder.exists(), "job {job} has no ranks now; see `mesh jobs`");
            return folder.signal(number);
        }
        // A full disk must not keep a job from being ended.
        let stored = table.set_signal(job, number);
        self.line.send(Event::Signalled(job.into()));
        let mut is_told = false;
        loop {
            let Some(live) = self.live(job) else {
                if table.row(job)?.record.summary.is_over() {
                    return Ok(());
                }
                ensure!(stored.is_ok(), stored.unwrap_err());
                drop(self.changed.wait_timeout(self.known(), LOOK_PERIOD));
                continue;
            };
            if live.summary.is_over() {
                return Ok(());
            } else if !std::mem::replace(&mut is_told, true) {
                folder.signal(number)?;
            }
            drop(self.changed.wait_timeout(self.known(), LOOK_PERIOD));
        }
    }

    /// Ends the jobs that have begun. Those that wait for their first start stay for the next fleet.
    fn halt(&self) -> Result<()> {
        self.line.send(Event::Halt);
        let jobs = self.list()?.into_iter();
        let has_begun = |it: &Summary| {
            !it.is_over() && (it.state != JobState::Waiting.name() || it.restarts > 0)
        };
        let begun: Vec<_> =
            jobs.filter(has_begun).map(|it| Folder::led(&self.daemon, &it.id)).collect();
        begun.iter().for_each(|folder| _ = folder.signal(0));
        drop(
            self.changed
                .wait_timeout_while(self.known(), HALT_TIME, |_| begun.iter().any(Folder::exists)),
        );
        Ok(())
    }
}
