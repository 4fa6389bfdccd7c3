//! What `mesh queue` asks of a server, and what `--json` prints of the replies.

use meshd_client::impl_call;
use serde::{Deserialize, Serialize};

use super::recipe::{Recipe, Synced};
use crate::exec::Stream;
use crate::record::InDoubt;

/// Has a helper pass its stream on to its member's server. The reply says whether there is one.
#[derive(Serialize, Deserialize)]
pub(crate) struct ReachServer {
    /// Whether to make a queue where there is none.
    pub makes: bool,
}
impl_call!(ReachServer as "Queue" => bool);

/// A greeting to the server that has the record's services. One of the requests below follows.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Scope {
    /// The one that starts the ids of the batches that are meant.
    pub member: usize,
    /// A list has every member's batches.
    pub lists_all: bool,
}
impl_call!(Scope as "Queue" => ());

/// The attributes follow as a block, then blocks of lines, then an empty one. The reply comes once
/// the batch is on disk.
#[derive(Serialize, Deserialize)]
pub(crate) struct Submit(pub Box<Recipe>);
impl_call!(Submit as "Submit" => BatchListing, InDoubt);

#[derive(Serialize)]
pub(crate) struct ListApps;
impl_call!(ListApps as "Apps" => Option<AppListing>);

#[derive(Serialize, Deserialize)]
pub(crate) struct ListBatches {
    pub only_open: bool,
}
impl_call!(ListBatches as "Batches" => Option<BatchListing>);

/// A reply comes for each change, and the last once the batch has ended.
#[derive(Serialize, Deserialize)]
pub(crate) struct Wait(pub u32);
impl_call!(Wait as "Wait" => Option<BatchListing>);

#[derive(Serialize, Deserialize)]
pub(crate) struct ListTasks {
    pub batch: u32,
    pub only_failed: bool,
}
impl_call!(ListTasks as "Tasks" => Option<TaskListing>);

/// Each piece is followed by its bytes, as a block.
#[derive(Serialize, Deserialize)]
pub(crate) struct GetOutput {
    pub batch: u32,
    pub task: Option<u64>,
    pub follows: bool,
}
impl_call!(GetOutput as "Output" => Option<Piece>);

/// The reply is how many tasks it concerns.
#[derive(Serialize, Deserialize)]
pub(crate) struct Cancel(pub u32);
impl_call!(Cancel as "Cancel" => u32);

/// The reply is how many tasks it concerns.
#[derive(Serialize, Deserialize)]
pub(crate) struct Retry(pub u32);
impl_call!(Retry as "Retry" => u32);

/// Those tasks of the batch alone. The reply is how many it concerns.
#[derive(Serialize, Deserialize)]
pub(crate) struct CancelTasks(pub u32, pub Vec<u64>);
impl_call!(CancelTasks as "CancelTasks" => u32);

#[derive(Serialize, Deserialize)]
pub(crate) struct RetryTasks(pub u32, pub Vec<u64>);
impl_call!(RetryTasks as "RetryTasks" => u32);

#[derive(Serialize, Deserialize)]
pub(crate) struct GetSynced(pub u32);
impl_call!(GetSynced as "Synced" => Option<Synced>);

/// Gives a batch that has ended another snapshot.
#[derive(Serialize, Deserialize)]
pub(crate) struct Resync(pub u32, pub Box<Synced>);
impl_call!(Resync as "Resync" => (), InDoubt);

/// The reply is followed by a list of lines that say what stays, except from the first release.
#[derive(Serialize, Deserialize)]
pub(crate) struct Remove(pub u32);
impl_call!(Remove as "Remove" => ());

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Submit(Submit),
    AddVersion(NewVersion),
    Apps,
    Batches(ListBatches),
    Wait(Wait),
    Tasks(ListTasks),
    Output(GetOutput),
    Cancel(Cancel),
    Retry(Retry),
    Remove(Remove),
    Synced(GetSynced),
    Resync(Resync),
    CancelTasks(CancelTasks),
    RetryTasks(RetryTasks),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct NewVersion {
    pub app: String,
    pub weight: Option<f64>,
    pub platform: Option<String>,
    pub plan_class: String,
    /// Without one, only the app is added.
    pub command: Vec<Vec<u8>>,
}
impl_call!(NewVersion as "AddVersion" => ());

#[derive(Serialize, Deserialize)]
pub(crate) struct AppListing {
    pub name: String,
    pub weight: f64,
    pub versions: Vec<VersionListing>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct VersionListing {
    pub platform: Option<String>,
    pub plan_class: String,
    pub command: Vec<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct BatchListing {
    pub id: String,
    pub member: usize,
    pub app: String,
    pub state: BatchState,
    pub priority: i32,
    pub tasks: u32,
    pub pending: u32,
    pub running: u32,
    pub succeeded: u32,
    pub failed: u32,
    pub cancelled: u32,
    /// Why its pending tasks do not run, or why none did.
    pub why: Option<String>,
    pub submitted: String,
    pub command: Vec<String>,
    #[serde(default)]
    pub name: Option<String>,
    /// Its `--keep` directories.
    #[serde(default)]
    pub kept: Vec<String>,
    /// The ids of the work that it comes after.
    #[serde(default)]
    pub after: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum BatchState {
    Waiting,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum TaskState {
    #[default]
    Pending = 0,
    Running = 1,
    Succeeded = 2,
    Failed = 3,
    /// It is never stored: these are the unfinished tasks of a cancelled batch, and those that have
    /// failed by being cancelled.
    Cancelled = 4,
}

impl BatchState {
    pub(crate) fn is_over(self) -> bool {
        !matches!(self, Self::Waiting | Self::Running)
    }
}

impl TaskState {
    pub(super) fn is_done(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct TaskListing {
    pub task: u64,
    pub input: String,
    pub state: TaskState,
    pub attempts: u32,
    /// These are of its last attempt.
    pub member: Option<u32>,
    pub exit_code: Option<u8>,
    pub duration_s: Option<f64>,
    pub cause: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Piece {
    pub task: u64,
    pub stream: Stream,
}
