//! The coordinators that the steward has started, and what it stores for them.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Context, Result};
use mesh_core::MemberSet;
use meshd_base::threads::Standby;
use meshd_client::control::call::{self, Call};
use meshd_client::control::frame;

use super::Steward;
use super::line::Event;
use super::table::{Row, Table};
use crate::jobs::coordinator::custody::{Charge, Word};
use crate::jobs::folder::Folder;
use crate::process;

impl Steward {
    pub(super) fn table(&self) -> Result<&Table> {
        self.table.as_ref().context("this member has no record with others")
    }

    /// The caller's thread must outlive it.
    pub(super) fn start_coordinator(
        self: &Arc<Self>,
        job: &str,
        turn: Option<MemberSet>,
        starter: Option<UnixStream>,
    ) -> Result<()> {
        let (mandate, thread) = (self.table()?.mandate()?, Standby::new()?);
        let Row { ticket, signal, mut record, progress, submission, attributes } =
            self.table()?.row(job)?;
        let (ours, theirs) = UnixStream::pair().context("raise the daemon's `ulimit -n`")?;
        let mut command = process::command(process::COORDINATOR);
        // The daemon's directory, and the cores of its helpers.
        command
            .args(std::env::args_os().skip(1))
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null());
        let mut child =
            command.spawn().context("cannot start a process; raise the daemon's `ulimit -u`")?;

        record.summary.cause = self.known().whys.get(job).cloned().filter(|_| turn.is_none());
        let charge = Charge {
            term: mandate.term,
            ticket,
            submission,
            record,
            progress,
            signal,
            turn: turn.map(MemberSet::bits),
        };
        let (this, job) = (self.clone(), job.to_owned());
        thread.run(Box::new(move || {
            let brief = || {
                frame::write_block(&ours, &frame::to_json(&charge))?;
                frame::write_block(&ours, &attributes.0)?;
                frame::send(&ours, &(), mandate.lease.as_ref().map(|it| it.file()))?;
                frame::send(&ours, &(), starter.map(OwnedFd::from).as_ref())
            };
            if brief().is_ok() {
                while this.hear(&job, &ours).is_ok() {}
            }
            let _ = child.kill().and_then(|()| child.wait());
            Folder::led(&this.daemon, &job).remove();
            this.known().whys.remove(&job);
            this.changed.notify_all();
            this.line.send(Event::CoordinatorEnded(job));
        }));
        Ok(())
    }

    fn hear(&self, job: &str, coordinator: &UnixStream) -> Result<()> {
        match frame::read(coordinator)? {
            Word::TurnTaken => self.line.send(Event::TurnTaken(job.into())),
            Word::Checkpoint => {
                let record = serde_json::from_slice(&frame::read_block(coordinator)?)?;
                let progress = serde_json::from_slice(&frame::read_block(coordinator)?)?;
                match self.table()?.update(&record, &progress) {
                    Ok(()) => Word::reply(coordinator, &())?,
                    Err(error) => call::refuse(coordinator, error)?,
                }
            }
        }
        Ok(())
    }
}
