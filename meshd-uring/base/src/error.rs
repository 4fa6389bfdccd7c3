//! What the library's calls fail with.

use std::path::Path;

use mesh_core::{JoinError, MemberSet, PublishError, RoundError};

/// Why a call failed. Its text is one line, with the cause and a remedy where there is one.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The roster, the key, the directory or the machine will not do.
    #[error("{0}")]
    Setup(String),
    /// The group was not joined.
    #[error("{}", describe(.0))]
    Join(JoinError),
    /// These members joined the group with another part capacity, state length or period.
    #[error(
        "members {0} joined with another part capacity, state length or period; use the same on all"
    )]
    Refused(MemberSet),
    /// Nothing was published.
    #[error(transparent)]
    Publish(#[from] PublishError),
    /// The round failed for all participants alike, and the next may follow.
    #[error(transparent)]
    Round(#[from] RoundError),
    /// The group may have gone on without this participant, and its last result is void unless it
    /// was stable. It goes on by entering again.
    #[error("this member was evicted from its group; enter the group again")]
    Evicted,
    /// The timeout passed. What was waited for is still under way.
    #[error("the wait timed out; see `mesh status` for who is late")]
    TimedOut,
    /// A member asked the whole fleet to stop.
    #[error("the fleet was stopped by `mesh down`")]
    Halted,
    /// No daemon runs in the directory, or it has died. A participant goes on by joining anew.
    #[error("{0}")]
    NoDaemon(String),
    /// The port's maker is done with it.
    #[error("the port has closed; see whether its program still runs")]
    Closed,
    /// A port's or an attached participant's call came at the wrong time, and did nothing.
    #[error("{0}")]
    Misuse(&'static str),
    /// A call in a group of ranks failed because of another rank.
    #[error(transparent)]
    Rank(#[from] RankError),
}

impl From<JoinError> for Error {
    fn from(error: JoinError) -> Self {
        Self::Join(error)
    }
}

/// The core's words are for a host that gives each group its memory. Here the system has refused some.
fn describe(error: &JoinError) -> String {
    match error {
        JoinError::Memory => "the member cannot get memory for the group; free some, or raise its \
                              `ulimit -v`, `ulimit -d`, `ulimit -f` and `ulimit -n`"
            .into(),
        other => other.to_string(),
    }
}

/// Which ranks made a call fail, and how. Its text also names their hosts.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text}")]
pub struct RankError {
    /// What became of them.
    pub kind: RankErrorKind,
    /// By their ranks in the whole job. It is empty if no rank can be blamed.
    pub ranks: Vec<u32>,
    text: String,
}

/// How a rank makes a call fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RankErrorKind {
    /// It has died or left, or its member has.
    Lost,
    /// It did not do its share within the timeout.
    Late,
    /// It did not join within the timeout.
    Absent,
    /// It made another call, or gave another type or length.
    Mismatch,
}

impl RankError {
    #[doc(hidden)]
    pub fn new(kind: RankErrorKind, ranks: Vec<u32>, text: String) -> Self {
        Self { kind, ranks, text }
    }
}

impl Error {
    #[doc(hidden)]
    pub fn setup(cause: anyhow::Error) -> Self {
        Self::Setup(format!("{cause:#}"))
    }

    #[doc(hidden)]
    pub fn no_daemon_in(dir: &Path) -> Self {
        Self::NoDaemon(format!(
            "no daemon is running in {dir:?}; run this on a member, start a fleet with \
             `mesh up`, or name its directory in MESH_DIR"
        ))
    }
}
