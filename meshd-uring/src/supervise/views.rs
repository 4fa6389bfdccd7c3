//! A coordinator's subscription to the fleet's view.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use meshd_client::control::call::{Call, CallError, Cause};
use meshd_client::control::protocol::Subscribe;
use meshd_client::control::{Daemon, Daemons, Status};

/// Between two attempts to subscribe.
const RETRY_PERIOD: Duration = Duration::from_millis(100);

/// A thread keeps it current until it is dropped.
pub(crate) struct Views(Arc<Mutex<State>>);

struct State {
    status: Result<Status>,
    /// `None` while we have to poll.
    stream: Option<Arc<UnixStream>>,
    is_dropped: bool,
}

impl Views {
    /// That thread calls `wake` after each change.
    pub(crate) fn subscribe(daemons: &Daemons, wake: impl Fn() + Send + 'static) -> Result<Self> {
        let (status, stream) = subscribe(daemons);
        let state = Arc::new(Mutex::new(State { status, stream, is_dropped: false }));
        let (this, daemons) = (Self(state.clone()), daemons.clone());
        meshd_base::threads::spawn(move || follow(&daemons, &state, wake)).map(|_| this)
    }

    /// The status as of the last change, or why no daemon answers.
    pub(crate) fn latest(&self) -> Result<Status> {
        lock(&self.0).status.as_ref().cloned().map_err(|error| anyhow!("{error:#}"))
    }
}

impl Drop for Views {
    fn drop(&mut self) {
        let mut state = lock(&self.0);
        state.is_dropped = true;
        if let Some(stream) = &state.stream {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().expect("nobody panics")
}

fn follow(daemons: &Daemons, state: &Mutex<State>, wake: impl Fn()) {
    loop {
        let stream = lock(state).stream.clone();
        let reply = stream.as_deref().map(Subscribe::read_reply);
        if reply.is_none() {
            thread::sleep(RETRY_PERIOD);
        }
        if lock(state).is_dropped {
            return;
        }
        let (status, stream) = match reply {
            Some(Ok(None)) => continue,
            Some(Ok(Some(status))) => (Ok(status), stream),
            Some(Err(CallError { cause: Cause::TimedOut, .. })) => {
                daemons.pass_over();
                (Err(anyhow!("the daemon does not answer; see whether it is stopped")), None)
            }
            Some(Err(_)) | None => subscribe(daemons),
        };
        let mut state = lock(state);
        (state.status, state.stream) = (status, stream);
        drop(state);
        wake();
    }
}

fn subscribe(daemons: &Daemons) -> (Result<Status>, Option<Arc<UnixStream>>) {
    let subscribe = |daemon: &Daemon| match daemon.hold(&Subscribe) {
        Ok((status, stream)) => Ok((status.context("the daemon gave no status")?, Some(stream))),
        // A daemon of the first release takes no subscriber, and nor does one that has many.
        Err(CallError { cause: Cause::Refused(_), .. }) => Ok((daemon.status()?, None)),
        Err(error) => Err(error.into()),
    };
    match daemons.ask(subscribe) {
        Ok((status, stream)) => (Ok(status), stream.map(Arc::new)),
        Err(error) => (Err(error), None),
    }
}
