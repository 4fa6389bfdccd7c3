//! Why a job ended, out of all that went wrong with it.

use mesh_core::job::{Exit, JobState};
use meshd_base::remedy;
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use crate::exec::oom;
use crate::process::Stop;
use crate::supervise::line::Loss;

/// As `timeout` has it.
pub(super) const TIMED_OUT: u8 = 124;

/// One failure brings on others, and those may be heard of first. The cause is the first of the
/// kind that comes earliest here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Kind {
    /// The fleet was stopped, or the daemon that the job was started from.
    Halted,
    /// The same would happen again.
    Unstartable,
    /// The record cannot take its start for now, so no rank was started.
    Unstored,
    LostNode,
    /// A signal that no broken connection brings, or what an agent could not do.
    Struck,
    Exited,
    /// An MPI library aborts when it loses a peer.
    Aborted,
    Overdue,
    Interrupted,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Ending {
    pub kind: Kind,
    pub code: u8,
    /// Empty where there is nothing to say.
    pub cause: String,
    /// The rank at fault.
    pub rank: Option<usize>,
}

impl Ending {
    pub(super) fn new(kind: Kind, code: u8, cause: impl ToString) -> Self {
        Self { kind, code, cause: remedy::corrected(&cause.to_string()), rank: None }
    }

    pub(super) fn of_rank(
        rank: usize,
        host: &str,
        exit: Exit,
        lacked_memory: Option<bool>,
    ) -> Self {
        let (kind, what) = match exit {
            _ if lacked_memory == Some(true) => (Kind::Struck, oom::describe(exit).into()),
            Exit::Code(0) => (Kind::Exited, "exited without calling MPI_Finalize".into()),
            Exit::Code(code) => (Kind::Exited, format!("exited with {code}")),
            Exit::Abort(code) => (Kind::Aborted, format!("aborted the job with {code}")),
            Exit::Signal(number) => match Signal::try_from(i32::from(number)) {
                Ok(signal @ (Signal::SIGABRT | Signal::SIGPIPE)) => {
                    (Kind::Exited, format!("died of {signal}"))
                }
                Ok(Signal::SIGKILL) if lacked_memory.is_none() => (
                    Kind::Struck,
                    "was killed by SIGKILL, which the kernel sends when memory runs out".into(),
                ),
                Ok(Signal::SIGKILL) => (Kind::Struck, "was killed by SIGKILL".into()),
                Ok(signal) => (Kind::Struck, format!("died of {signal}")),
                Err(_) => (Kind::Struck, format!("died of signal {number}")),
            },
        };
        let code = if exit == Exit::Code(0) { 1 } else { exit.code() };
        Self { kind, code, cause: format!("rank {rank} on {host} {what}"), rank: Some(rank) }
    }

    /// `lost` names what went with the agent, and `own` the member that the job was started from.
    pub(super) fn of_loss(loss: &Loss, lost: &str, own: usize) -> Self {
        match *loss {
            Loss::Stopped(Stop::Fleet) => Self::new(Kind::Halted, 1, loss),
            Loss::OwnDaemon { was_stopped } => Self::new(
                if was_stopped { Kind::Halted } else { Kind::LostNode },
                1,
                format!("the daemon of member {own}, where the job was started, {loss}"),
            ),
            _ => Self::new(Kind::LostNode, 1, format!("lost {lost}: {loss}")),
        }
    }

    pub(super) fn by_signal(signal: Signal) -> Self {
        let by = if signal == Signal::SIGTERM { "`mesh kill` or SIGTERM" } else { signal.as_str() };
        let code = Exit::Signal((signal as i32).to_le_bytes()[0]).code();
        Self::new(Kind::Interrupted, code, format!("it was stopped by {by}"))
    }

    pub(super) fn may_pass(&self) -> bool {
        !matches!(self.kind, Kind::Halted | Kind::Unstartable | Kind::Overdue | Kind::Interrupted)
    }

    pub(super) fn state(&self) -> JobState {
        if self.kind == Kind::Interrupted { JobState::Killed } else { JobState::Failed }
    }
}

impl From<anyhow::Error> for Ending {
    fn from(error: anyhow::Error) -> Self {
        Self::new(Kind::Unstartable, 1, format!("{error:#}"))
    }
}
