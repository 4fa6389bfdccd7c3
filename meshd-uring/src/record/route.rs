//! Reaching the record's services from any process on a member.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mesh_core::{Capabilities, MemberId};
use meshd_client::control::call::{Call, CallError, Cause};
use meshd_client::control::{Daemon, frame};
use meshd_client::queue::server;

use super::requests::{Knock, Locate, Place};
use super::{PATIENCE, TITLE};
use crate::supervise::retry_briefly;

/// To the server that has the services. A service's greeting is the first thing to send.
pub(crate) struct Connection {
    pub place: Place,
    pub stream: Arc<UnixStream>,
    /// Our own member's server hangs up on it when the leader is lost, which a silent one would not say.
    watch: Option<Arc<UnixStream>>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Some(watch) = &self.watch {
            let _ = watch.shutdown(Shutdown::Both);
        }
    }
}

/// Whether that daemon's member can take part in a record with others.
pub(crate) fn is_possible(daemon: &Daemon) -> Result<bool> {
    let status = daemon.status()?;
    Ok(status.members[status.id].has(Capabilities::RECORD))
}

/// Whether it does, as far as can be said without starting its server.
pub(crate) fn is_known(daemon: &Daemon) -> Result<bool> {
    Ok(is_possible(daemon)? && super::is_in(daemon.stock()?.state_dir.as_ref()))
}

/// A stream of our own to the server on this member.
pub(crate) fn visit(daemon: &Daemon) -> Result<UnixStream> {
    Ok(retry_briefly(|| server::visit(daemon))?.try_clone()?)
}

/// It founds the record if there is none, and waits for an election.
pub(crate) fn connect(daemon: &Daemon) -> Result<Connection> {
    connect_with(daemon, &Locate { whole: true })
}

pub(crate) fn connect_with(daemon: &Daemon, request: &Locate) -> Result<Connection> {
    let start = Instant::now();
    loop {
        let server = Arc::new(visit(daemon)?);
        match request.call(&server) {
            Ok(Place::At(leader)) => match go_to(daemon, leader, server) {
                Err(_) if start.elapsed() < PATIENCE => {}
                connection => return connection,
            },
            Ok(place) => return Ok(Connection { place, stream: server, watch: None }),
            // A server ends when its part changes.
            Err(CallError { cause: Cause::Closed, .. }) if start.elapsed() < PATIENCE => {}
            Err(error) => return Err(error.into()),
        }
        std::thread::sleep(Duration::from_millis(1).max(start.elapsed() / 16));
    }
}

fn go_to(daemon: &Daemon, leader: usize, watch: Arc<UnixStream>) -> Result<Connection> {
    let member = MemberId::new(leader).ok_or(io::Error::from(io::ErrorKind::InvalidData))?;
    let stream = Arc::new(daemon.open(member)?);
    let (watched, ended) = (watch.clone(), Arc::downgrade(&stream));
    let connection = Connection { place: Place::At(leader), stream, watch: Some(watch) };
    meshd_base::threads::spawn(move || {
        let _ = io::Read::read(&mut &*watched, &mut [0]);
        ended.upgrade().map(|stream| stream.shutdown(Shutdown::Both))
    })?;
    ensure!(Knock::Client.call(&connection.stream)?, "{TITLE} keeps changing its leader");
    Ok(connection)
}

/// In a helper of the daemon: hands its stream to the server.
pub(crate) fn pass_on(daemon: &Daemon, knock: Knock, stream: &UnixStream) -> Result<()> {
    #[derive(serde::Serialize)]
    enum Visitor {
        Record(Knock),
    }
    Ok(frame::send(visit(daemon)?, &Visitor::Record(knock), Some(&stream.try_clone()?.into()))?)
}
