//! What goes on at one member, for `mesh top`, `mesh up` and the metrics.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::Result;
use mesh_core::job::JobState;
use meshd_client::control::call::Call;
use meshd_client::control::{Daemon, TailStatus};
use meshd_client::impl_call;
use serde::{Deserialize, Serialize};

use super::usage::{self, Usage};
use crate::exec;
use crate::jobs::record::Summary;
use crate::jobs::{folder, steward};
use crate::programs::requests::{self, Phase};
use crate::queue::requests::BatchListing;
use crate::queue::server;

pub(crate) const PERIOD: Duration = Duration::from_secs(1);
/// Of jobs, of batches, and of the bytes of a job's name. A message has to hold them.
const MOST: usize = 64;

/// A reply comes every [`PERIOD`].
#[derive(Serialize)]
pub(crate) struct Watch;
impl_call!(Watch as "Watch" => Overview);

#[derive(Serialize, Deserialize)]
pub(crate) struct Overview {
    /// For each member.
    pub waits_us: Vec<f32>,
    pub slots: u32,
    pub ranks: u32,
    pub tasks: u32,
    pub is_drained: bool,
    pub programs: Vec<Program>,
    /// Those that were launched here and have not ended, and likewise those of its queue.
    pub jobs: Vec<Summary>,
    pub batches: Vec<BatchListing>,
    /// Each group in which this member has missed deadlines, and how many.
    #[serde(default)]
    pub missed: Vec<(String, u64)>,
    /// Only in the later replies to [`Watch`], and not from the first release.
    #[serde(default)]
    pub usage: Option<Usage>,
    /// The names of the record's jobs that have ranks here, by this member's copy.
    #[serde(default)]
    pub guests: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Program {
    pub name: String,
    pub group: String,
    /// It has the state, and is in the rounds.
    pub takes_part: bool,
    pub is_done: bool,
    pub round: u64,
    pub rate: f64,
    /// Why it has failed here.
    #[serde(default)]
    pub failure: Option<String>,
}

pub(super) fn keep_sending(daemon: &Daemon, to: &UnixStream) -> Result<()> {
    let mut usage = None;
    loop {
        Watch::reply(to, &Overview { usage, ..Overview::take(daemon)?.abridge() })?;
        std::thread::sleep(PERIOD);
        // The first reply does without, since `mesh up` waits for it and NVML is slow to start.
        usage = usage::fetch(daemon).ok();
    }
}

impl Overview {
    pub(crate) fn take(daemon: &Daemon) -> Result<Self> {
        let (status, stock) = (daemon.status_with_tails()?, daemon.stock()?);
        let is_late =
            |it: &&TailStatus| it.member as usize == status.id && it.missed > 0 && !it.ended;
        let program = |it: requests::Summary| Program {
            takes_part: it.phase == Phase::Running && it.round > 0,
            is_done: it.phase == Phase::Done,
            name: it.name,
            group: it.group,
            round: it.round,
            rate: it.rate,
            failure: match it.phase {
                Phase::Failed(cause) | Phase::Lost(cause) => Some(cause),
                _ => None,
            },
        };
        let own = status.members[status.id].short_address();
        let recorded = steward::client::open_jobs(stock.state_dir.as_ref()).unwrap_or_default();
        let guests = recorded.iter().filter(|job| stock.ranks > 0 && job.hostlist.contains(&own));
        let guests = guests
            .map(|job| job.name[..job.name.floor_char_boundary(MOST)].into())
            .take(MOST)
            .collect();
        // Those in line have no coordinator, so the member that took them tells of them.
        let is_in_line = |job: &Summary| {
            job.in_record && job.restarts == 0 && job.state == JobState::Waiting.name()
        };
        let mut jobs = folder::living(daemon, &stock);
        jobs.retain(|job| !is_in_line(job));
        jobs.extend(recorded.into_iter().filter(|job| is_in_line(job) && job.member == status.id));
        Ok(Self {
            waits_us: status.members.iter().map(|member| member.wait_us).collect(),
            is_drained: exec::drain_mark(&stock).exists(),
            programs: requests::list(daemon)?.into_iter().map(program).collect(),
            jobs,
            batches: server::open_batches(daemon).unwrap_or_default(),
            missed: status
                .tails
                .iter()
                .filter(is_late)
                .map(|it| (it.group.clone(), it.missed))
                .collect(),
            slots: stock.slots,
            ranks: stock.ranks,
            tasks: stock.tasks,
            usage: None,
            guests,
        })
    }

    /// Small enough for a message.
    fn abridge(mut self) -> Self {
        self.jobs.truncate(MOST);
        self.batches.truncate(MOST);
        for job in &mut self.jobs {
            job.command.clear();
            job.name.truncate(job.name.floor_char_boundary(MOST));
        }
        self.batches.iter_mut().for_each(|batch| batch.command.clear());
        self
    }
}
