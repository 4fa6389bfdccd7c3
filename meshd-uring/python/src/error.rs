//! The library's errors as the package's exceptions.

use meshd_client::{Error, JoinError, PublishError, RankErrorKind};
use pyo3::exceptions::PyValueError;
use pyo3::{PyErr, import_exception};

import_exception!(meshd, ClosedError);
import_exception!(meshd, EvictedError);
import_exception!(meshd, MisuseError);
import_exception!(meshd, NoDaemonError);
import_exception!(meshd, RankError);
import_exception!(meshd, RoundError);
import_exception!(meshd, SetupError);
import_exception!(meshd, TimedOutError);

pub(crate) fn raise(error: Error) -> PyErr {
    let text = error.to_string();
    match error {
        Error::Publish(PublishError::OutOfTurn) | Error::Misuse(_) => MisuseError::new_err(text),
        Error::Publish(_)
        | Error::Join(
            JoinError::Name | JoinError::TooLarge | JoinError::Time | JoinError::NotInRoster,
        ) => PyValueError::new_err(text),
        Error::NoDaemon(_) => NoDaemonError::new_err(text),
        Error::Evicted => EvictedError::new_err(text),
        Error::TimedOut => TimedOutError::new_err(text),
        Error::Round(_) => RoundError::new_err(text),
        Error::Closed => ClosedError::new_err(text),
        Error::Rank(error) => {
            let kind = match error.kind {
                RankErrorKind::Lost => "lost",
                RankErrorKind::Late => "late",
                RankErrorKind::Absent => "absent",
                _ => "mismatch",
            };
            RankError::new_err((text, kind, error.ranks))
        }
        _ => SetupError::new_err(text),
    }
}
