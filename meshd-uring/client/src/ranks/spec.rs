//! Which rank of which group a process is.

use std::path::PathBuf;
use std::time::Duration;

use meshd_base::Error;

/// What a rank declares when it joins a group.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RankSpec {
    /// Ranks with the same name are in the same group. It is 1 to 64 bytes.
    pub name: String,
    /// This process's, from 0.
    pub rank: u32,
    /// How many ranks the whole group has. The same for all.
    pub size: u32,
    /// The directory of the daemon on this machine.
    pub dir: PathBuf,
    /// A wait fails once nothing has moved for this long. At first there is no limit.
    pub timeout: Option<Duration>,
    /// In place of `timeout`, while the group has not started.
    #[doc(hidden)]
    pub start_timeout: Option<Duration>,
    /// It is asked now and then during a wait, which ends if it says so.
    #[doc(hidden)]
    pub is_interrupted: fn() -> bool,
}

impl RankSpec {
    /// A rank that `mesh run` has not started, with the daemon in the default directory.
    pub fn new(name: &str, rank: u32, size: u32) -> Self {
        Self {
            name: name.into(),
            rank,
            size,
            dir: meshd_base::default_dir(),
            timeout: None,
            start_timeout: None,
            is_interrupted: || false,
        }
    }

    /// A rank of `mesh run`, in a group of all its job's ranks. Other jobs may use the same name, which
    /// is at most 55 bytes.
    pub fn of_job(name: &str) -> Result<Self, Error> {
        let text = |variable| std::env::var(variable).ok();
        let number = |variable| text(variable)?.parse().ok();
        match (text("MESH_JOB"), number("MESH_RANK"), number("MESH_SIZE")) {
            (Some(job), Some(rank), Some(size)) => Ok(Self::new(&format!("{job}/{name}"), rank, size)),
            _ => Err(Error::Setup(
                "this process is no rank of a job; start it with `mesh run`, or give its rank and size".into(),
            )),
        }
    }
}
