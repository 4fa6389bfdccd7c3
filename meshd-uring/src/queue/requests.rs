//! What `mesh queue` asks of a server, and what `--json` prints of the answers.
//!
//! Each answer is a report. A list is a report for each item and then `None`.

use serde::{Deserialize, Serialize};

use super::recipe::Recipe;
use crate::exec::Stream;

#[derive(Serialize, Deserialize)]
pub(crate) enum Ask {
    /// The attributes follow as a block, then blocks of lines, then an empty one. Answered with the
    /// batch once it is on disk.
    Submit(Box<Recipe>),
    AddVersion(NewVersion),
    /// Answered with a list of [`AppView`].
    Apps,
    /// Answered with a list of [`BatchView`].
    Batches {
        only_open: bool,
    },
    /// Answered with a list of [`BatchView`] as it goes on, the last when it has ended.
    Wait(u32),
    /// Answered with a list of [`TaskView`].
    Tasks {
        batch: u32,
        only_failed: bool,
    },
    /// Answered with a list of [`Piece`], each followed by its bytes as a block.
    Output {
        batch: u32,
        task: Option<u64>,
        follows: bool,
    },
    /// These two are answered with how many tasks they concern.
    Cancel(u32),
    Retry(u32),
    Remove(u32),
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

#[derive(Serialize, Deserialize)]
pub(crate) struct AppView {
    pub name: String,
    pub weight: f64,
    pub versions: Vec<VersionView>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct VersionView {
    pub platform: Option<String>,
    pub plan_class: String,
    pub command: Vec<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct BatchView {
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
    /// Why its pending tasks do not run.
    pub why: Option<String>,
    pub submitted: String,
    pub command: Vec<String>,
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
    /// It is never stored: these are the unfinished tasks of a cancelled batch.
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
pub(crate) struct TaskView {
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
