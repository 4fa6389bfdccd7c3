//! A coordinator's subscription to the fleet's view.

use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use meshd_client::control::call::{Call, CallError, Cause};
use meshd_client::control::protocol::Subscribe;
use meshd_client::control::{Daemon, Daemons, Status};

/// Between two attempts to subscribe.
const RETRY_PERIOD: Duration = Duration::from_millis(100);

/// A thread keeps it current, and ends within a second of its being dropped.
pub(crate) struct Views(Arc<Mutex<Result<Status>>>);

impl Views {
    /// That thread calls `wake` after each change.
    pub(crate) fn subscribe(daemons: &Daemons, wake: impl Fn() + Send + 'static) -> Result<Self> {
        let mut subscription = Subscription { daemons: daemons.clone(), stream: None };
        let latest = Arc::new(Mutex::new(subscription.renew()));
        let weak = Arc::downgrade(&latest);
        let follow = move || {
            while let (news, Some(latest)) = (subscription.next(), weak.upgrade()) {
                if let Some(status) = news {
                    *latest.lock().expect("nobody panics") = status;
                    wake();
                }
            }
        };
        thread::Builder::new().spawn(follow).context("cannot start a thread; raise `ulimit -u`")?;
        Ok(Self(latest))
    }

    /// The status as of the last change, or why no daemon answers.
    pub(crate) fn latest(&self) -> Result<Status> {
        let latest = self.0.lock().expect("nobody panics");
        latest.as_ref().cloned().map_err(|error| anyhow!("{error:#}"))
    }
}

struct Subscription {
    daemons: Daemons,
    stream: Option<UnixStream>,
}

impl Subscription {
    /// Waits for the daemon's next word, which may be that it has no news.
    fn next(&mut self) -> Option<Result<Status>> {
        match self.stream.as_ref().map(Subscribe::read_reply) {
            Some(Ok(news)) => return news.map(Ok),
            Some(Err(_)) => {}
            None => thread::sleep(RETRY_PERIOD),
        }
        Some(self.renew())
    }

    fn renew(&mut self) -> Result<Status> {
        let subscribe = |daemon: &Daemon| match daemon.hold(&Subscribe) {
            Ok((status, stream)) => {
                Ok((status.context("the daemon gave no status")?, Some(stream)))
            }
            // A daemon of the first release takes no subscriber, and nor does a full one.
            Err(CallError { cause: Cause::Refused(_), .. }) => Ok((daemon.status()?, None)),
            Err(error) => Err(error.into()),
        };
        self.stream = None;
        let (status, stream) = self.daemons.ask(subscribe)?;
        self.stream = stream;
        Ok(status)
    }
}
