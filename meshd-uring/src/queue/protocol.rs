//! What a coordinator and an agent say to each other. Bytes that go with a message are named "with".

use std::ffi::OsString;
use std::time::Duration;

use meshd_client::control::{Demand, Stock};
use meshd_client::impl_call;
use serde::{Deserialize, Serialize};

use crate::after::Prerequisite;
use crate::exec::Stream;
use crate::files::kept::Kept;
use crate::files::manifest::Hash;
use crate::supervise::agent::Terms;

/// Makes a helper an agent. In place of a reply, the stream becomes a channel.
#[derive(Serialize, Deserialize)]
pub(crate) struct StartAgent(pub Terms);
impl_call!(StartAgent as "Foreman" => ());

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// With the batch's attributes. Answered with [`Report::Briefed`].
    Brief { batch: u32, brief: Brief },
    /// With what stands for `{}`. Answered with [`Report::Ended`].
    Run(Run),
    /// Kills its tasks.
    Forget { batch: u32 },
    /// Kills that task.
    Kill { slot: usize },
    /// So many more of the ends that it has reported are on disk.
    Recorded(usize),
    /// Answers [`Report::Adopted`], and is answered with [`Report::Resumed`]. Other tasks are killed.
    Resume(Vec<Resumed>),
}

/// A task that an agent got from an earlier coordinator.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Adoptee {
    /// The agent's own number for it.
    pub ticket: usize,
    /// As users have it, since keys differ between queues.
    pub batch: String,
    pub number: u64,
    pub attempt: u32,
    pub gpus: u32,
    /// How long it has run.
    pub age: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Resumed {
    pub ticket: usize,
    pub slot: usize,
    pub batch: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Brief {
    /// The batch's id, as users have it.
    pub name: String,
    /// That of the app's version. The batch's own words follow it.
    pub command: Vec<Vec<u8>>,
    /// The copy that `--sync` made, where relative directories start.
    pub root: Option<OsString>,
    #[serde(default)]
    pub keeping: Option<Keeping>,
    #[serde(default)]
    pub ranks: Option<Ranks>,
}

/// For a batch with `-n`, whose tasks each launch a job.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Ranks {
    pub count: u32,
    /// The bits of the members that may have them.
    pub on: Option<u64>,
    pub gpus: Option<u32>,
    pub gpu_memory: u64,
    pub grace: Duration,
    pub kept: Kept,
    #[serde(default)]
    pub after: Vec<Prerequisite>,
}

/// For a batch with `--keep`, whose tasks each run in a tree of their own.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Keeping {
    pub kept: Kept,
    pub place: String,
    /// The owner of the snapshot's holds.
    pub owner: String,
    pub snapshot: Hash,
    /// The queue's server's member.
    pub home: usize,
    #[serde(default)]
    pub after: Vec<Prerequisite>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Run {
    pub slot: usize,
    pub batch: u32,
    pub attempt: u32,
    pub point: Vec<(String, String)>,
    pub demand: Demand,
    pub deadline: Option<Duration>,
    /// It is sent ahead, and may wait a moment for another task's slot.
    #[serde(default)]
    pub is_ahead: bool,
    /// What users call it.
    #[serde(default)]
    pub number: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    /// At the start, and whenever it has changed.
    Offer {
        stock: Box<Stock>,
        is_drained: bool,
        /// An agent of the first release would refuse them.
        #[serde(default)]
        takes_runs_ahead: bool,
    },
    /// With why it cannot start the batch's tasks, if so.
    Briefed { batch: u32, obstacle: Option<String> },
    /// With the bytes.
    Output {
        slot: usize,
        stream: Stream,
        /// Where they are all of the stream so far, how many were left out of its middle.
        #[serde(default)]
        cut: usize,
    },
    Ended {
        slot: usize,
        end: End,
        /// How long it waited there for a slot.
        #[serde(default)]
        waited: Duration,
    },
    /// The first that it says to a successor: its tasks, with those whose ends may not be on disk.
    Adopted(Vec<Adoptee>),
    /// No task is left but those that it was told of.
    Resumed,
    /// The last that it says.
    Failed(String),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum End {
    /// There was no room after all.
    Refused,
    Overdue,
    /// The task has several ranks, and a member with some of them was lost.
    Lost,
    Exited {
        code: u8,
        cause: Option<String>,
    },
}
