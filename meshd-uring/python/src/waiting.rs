//! Waits that release the GIL and answer signals, and what keeps other threads out meanwhile.

use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

use meshd_client::Error;
use pyo3::prelude::*;

use crate::error::MisuseError;

/// How often a wait lets Python's signal handlers run.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

/// Repeats `wait` with short timeouts. The outer error is a signal handler's.
pub(crate) fn in_spells<T: Send>(
    py: Python<'_>,
    timeout: Option<f64>,
    mut wait: impl FnMut(Duration) -> Result<T, Error> + Send,
) -> PyResult<Result<T, Error>> {
    // One that is too long to count never passes.
    let timeout = timeout.map(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)));
    let (mut left, mut began) = (timeout.and_then(Result::ok).unwrap_or(Duration::MAX), None);
    let limit = left;
    loop {
        match py.detach(|| wait(left.min(SIGNAL_CHECK))) {
            Err(Error::TimedOut) if left > SIGNAL_CHECK => py.check_signals()?,
            ended => return Ok(ended),
        }
        // Most waits end in their first spell, and so read no clock here.
        left =
            limit.saturating_sub(SIGNAL_CHECK + began.get_or_insert_with(Instant::now).elapsed());
    }
}

/// What one thread at a time may use, until it is ended.
pub(crate) struct Exclusive<T> {
    inner: Mutex<Option<T>>,
    /// What a later call is told.
    epitaph: &'static str,
}

impl<T: Send> Exclusive<T> {
    pub(crate) fn new(inner: T, epitaph: &'static str) -> Self {
        Self { inner: Mutex::new(Some(inner)), epitaph }
    }

    pub(crate) fn with<R>(&self, call: impl FnOnce(&mut T) -> PyResult<R>) -> PyResult<R> {
        call(self.lock()?.as_mut().ok_or_else(|| MisuseError::new_err(self.epitaph))?)
    }

    pub(crate) fn end(&self, py: Python<'_>) -> PyResult<()> {
        let inner = self.lock()?.take();
        py.detach(|| drop(inner));
        Ok(())
    }

    fn lock(&self) -> PyResult<MutexGuard<'_, Option<T>>> {
        match self.inner.try_lock() {
            Ok(inner) => Ok(inner),
            Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => Err(MisuseError::new_err(
                "another call is using it; use it from one thread at a time",
            )),
        }
    }
}
