//! The coordinator of a job in the fleet's record. The steward starts it, and it ends with the steward.
//!
//! It stores how the job stands before each step that a successor must know of: a launch, a restart and
//! the end. All else a successor learns from the agents that it adopts.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use mesh_core::MemberSet;
use mesh_core::job::{JobId, NodeState};
use meshd_client::control::call::Call;
use meshd_client::control::{Daemons, Grant, Status, frame};
use meshd_client::impl_call;
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use super::ending::Ending;
use super::files::{Files, Stored, lock};
use super::spec::Portable;
use super::{Coordinator, Spec};
use crate::after::Prerequisite;
use crate::exec::AttributeList;
use crate::files::kept::Kept;
use crate::jobs::folder::Folder;
use crate::jobs::protocol::{Launch, Node, Restart};
use crate::jobs::record::Record;
use crate::process;
use crate::supervise::lease::{Lease, Mandate};
use crate::supervise::line::{Doubt, Whereabouts};

/// After the last record was refused.
pub(super) const RETRY_PERIOD: Duration = Duration::from_secs(1);

/// What a user has asked for, but for the attributes. It is stored as JSON, so a new field needs a default.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Submission {
    id: u32,
    pub requirements: Portable,
    pub snapshot: Option<Stored>,
    kept: Kept,
    pub after: Vec<Prerequisite>,
    pub warning: Option<String>,
    kill_after: Duration,
    init_timeout: Duration,
    restart_ranks: u32,
}

/// How a job stands, beyond what its record shows. It is stored likewise.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(in crate::jobs) struct Progress {
    /// All that it comes after has succeeded.
    pub is_unblocked: bool,
    pub has_run: bool,
    pub deadline: Option<SystemTime>,
    /// The agents of earlier attempts that may still have ranks.
    doubts: Vec<Whereabouts>,
    attempt: Option<Placed>,
}

/// An attempt whose agents may have been told to launch.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Placed {
    pub launch: Launch,
    pub nodes: Vec<PlacedNode>,
    pub ending: Option<Ending>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct PlacedNode {
    pub agent: Whereabouts,
    pub host: Node,
    pub grant: Grant,
    pub root: Option<OsString>,
    pub setup: Option<String>,
    /// For an agent in the place of a lost one.
    pub restarts: Option<Vec<Restart>>,
}

/// The steward's first message, as a block. The attributes follow, and then the lease's descriptor and
/// the starter's, each with an empty message.
#[derive(Serialize, Deserialize)]
pub(in crate::jobs) struct Charge {
    pub term: u64,
    pub ticket: u64,
    pub submission: Submission,
    pub record: Record,
    pub progress: Progress,
    /// The one with which a user has ended it.
    pub signal: Option<u8>,
    /// If it is the job's turn, the members that it must leave to earlier jobs.
    pub turn: Option<u64>,
}

/// To the steward.
#[derive(Serialize, Deserialize)]
pub(in crate::jobs) enum Word {
    /// The record and the progress follow as blocks.
    Checkpoint,
    /// It has its slots, or needs none for now. It has no reply.
    TurnTaken,
}
impl_call!(Word => ());

pub(super) struct Custody {
    steward: UnixStream,
    mandate: Mandate,
    /// How the nodes stood at the last checkpoint.
    pub stored_nodes: Vec<NodeState>,
    /// Until it is adopted.
    pub inherited: Option<(Placed, Record)>,
}

impl Submission {
    /// It takes the snapshot. `warn` gets what that leaves out.
    pub(crate) fn new(daemons: &Daemons, spec: &Spec, warn: fn(&str)) -> Result<Self> {
        let take = |selection| Stored::take(daemons, spec, selection, warn).context("--sync");
        Ok(Self {
            id: spec.id.0,
            requirements: Portable::new(&spec.requirements, &daemons.status()?)?,
            snapshot: spec.sync.as_ref().map(take).transpose()?,
            kept: spec.kept.clone(),
            after: spec.after.clone(),
            warning: spec.warning.clone(),
            kill_after: spec.kill_after,
            init_timeout: spec.init_timeout,
            restart_ranks: spec.restart_ranks,
        })
    }

    pub(in crate::jobs) fn spec(&self, attributes: AttributeList, status: &Status) -> Spec {
        Spec {
            id: JobId(self.id),
            attributes,
            requirements: self.requirements.among(status),
            caller: None,
            sync: None,
            kept: self.kept.clone(),
            after: self.after.clone(),
            home: None,
            warning: self.warning.clone(),
            kill_after: self.kill_after,
            init_timeout: self.init_timeout,
            restart_ranks: self.restart_ranks,
        }
    }

    pub(crate) fn release(&self, daemons: &Daemons) {
        self.snapshot.iter().for_each(|it| it.release(daemons));
    }
}

pub(crate) fn main() -> Result<()> {
    let steward = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let daemon = process::become_helper()?;
    let charge: Charge = serde_json::from_slice(&frame::read_block(&steward)?)?;
    let attributes = AttributeList(frame::read_block(&steward)?);
    let [lease, starter] = [frame::receive::<()>(&steward)?.1, frame::receive::<()>(&steward)?.1];
    let mandate = Mandate {
        term: charge.term,
        lease: Some(Lease::map(lease.context("raise `ulimit -n`")?)?),
    };

    let status = daemon.status()?;
    let spec = charge.submission.spec(attributes, &status);
    let (folder, submission) = (Folder::create_led(&daemon, spec.id)?, charge.submission.clone());
    let mut coordinator =
        Coordinator::new(spec, daemon.clone().into(), Some(folder), starter.map(File::from))?;
    let custody = Custody { steward, mandate, stored_nodes: Vec::new(), inherited: None };
    coordinator.take_charge(charge, custody, &status)?;
    coordinator.run()?;
    submission.release(&daemon.into());
    Ok(())
}

impl Coordinator {
    fn take_charge(&mut self, charge: Charge, mut custody: Custody, status: &Status) -> Result<()> {
        let Charge { ticket, submission, record, progress, signal, turn, .. } = charge;
        (self.summary, self.spoolers) = (record.summary.clone(), record.spoolers.clone());
        self.spool()?;
        self.files =
            Files::of(&self.spec, submission.snapshot.is_some(), &self.daemons, self.inbox.post());
        self.files.iter().for_each(|files| {
            lock(files).set_stored(submission.snapshot.clone(), progress.has_run)
        });
        self.has_run = progress.has_run;
        self.place.verdict = progress.is_unblocked.then_some(Ok(()));
        self.deadline = progress
            .deadline
            .map(|at| Instant::now() + at.duration_since(SystemTime::now()).unwrap_or_default());
        (self.place.ticket, self.place.turn) = (Some(ticket), turn.map(MemberSet::from_bits));
        let roster: Vec<_> = status.members.iter().map(|it| it.address.clone()).collect();
        let doubt = |it: &Whereabouts| {
            Some((status.members[it.find(&roster)?.index()].clone(), Doubt::inherited(it.grace)))
        };
        self.doubts = progress.doubts.iter().filter_map(doubt).collect();
        custody.inherited = progress.attempt.map(|placed| (placed, record));
        self.custody = Some(custody);
        signal
            .and_then(|it| Signal::try_from(i32::from(it)).ok())
            .into_iter()
            .for_each(|it| self.pass_on(it));
        // The steward reads this from now on.
        self.save()
    }

    pub(super) fn mandate(&self) -> Option<&Mandate> {
        Some(&self.custody.as_ref()?.mandate)
    }

    pub(super) fn tell_turn_taken(&self) {
        self.custody.iter().for_each(|custody| _ = Word::TurnTaken.send(&custody.steward));
    }

    /// Returns once the record has it.
    pub(super) fn checkpoint(&mut self, attempt: Option<Placed>) -> Result<()> {
        let Some(Custody { steward, .. }) = &self.custody else { return Ok(()) };
        let doubt = |(member, _): &(meshd_client::control::MemberStatus, _)| Whereabouts {
            member: member.id,
            host: member.address.clone(),
            name: String::new(),
            grace: self.spec.grace(),
            token: None,
        };
        let progress = Progress {
            is_unblocked: self.place.verdict == Some(Ok(())),
            has_run: self.has_run,
            deadline: self
                .deadline
                .map(|at| SystemTime::now() + at.saturating_duration_since(Instant::now())),
            doubts: self.doubts.iter().map(doubt).collect(),
            attempt,
        };
        Word::Checkpoint.send(steward)?;
        frame::write_block(steward, &frame::to_json(&self.record()))?;
        frame::write_block(steward, &frame::to_json(&progress))?;
        Ok(Word::read_reply(steward)?)
    }

    /// `starting_with` has the restarts of each node that has taken a lost one's place.
    pub(super) fn placed(
        &self,
        ending: Option<&Ending>,
        starting_with: &BTreeMap<usize, Vec<Restart>>,
    ) -> Option<Placed> {
        let deployment = self.deployment.as_ref()?;
        let nodes = self.agents.iter().enumerate().map(|(node, agent)| {
            Some(PlacedNode {
                agent: agent.whereabouts.clone()?,
                host: deployment.hosts[node].clone(),
                grant: deployment.grants[node].clone(),
                root: self.roots.get(&agent.member).cloned(),
                setup: agent.listed.as_ref().and_then(|host| host.setup.clone()),
                restarts: starting_with.get(&node).cloned(),
            })
        });
        Some(Placed {
            launch: deployment.launch.clone(),
            nodes: nodes.collect::<Option<_>>()?,
            ending: ending.cloned(),
        })
    }

    /// Until then the agents stay, so that a successor would find how the job has ended.
    pub(super) fn store_end(&mut self) -> Result<()> {
        while self.checkpoint(None).is_err() {
            self.starter = None;
            let until = Instant::now() + RETRY_PERIOD;
            while Instant::now() < until {
                self.wait(Some(until), None)?;
                self.keep_beats();
            }
        }
        self.agents.clear();
        Ok(())
    }

    /// For agents that have nothing left to say.
    pub(super) fn keep_beats(&mut self) {
        for agent in &mut self.agents {
            while agent.next().is_some() {}
        }
    }
}
