//! How an agent goes over to its coordinator's successor.
//!
//! The agent has a name at its daemon. The successor starts a helper on that member, which visits the
//! name and hands its own stream over.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::Result;
use meshd_client::control::protocol::Serve;
use meshd_client::control::{Daemon, Presence, frame};
use meshd_client::impl_call;
use serde::{Deserialize, Serialize};

use super::channel::{Channel, End};
use super::retry_briefly;
use crate::process::{self, Stop};

/// A visitor says who it is at once.
const VISIT_TIMEOUT: Duration = Duration::from_millis(100);
const RETRY_PERIOD: Duration = Duration::from_millis(5);

/// In place of a reply, the stream becomes that agent's channel. If there is no such agent, a last
/// message on it says so.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Adopt {
    pub name: String,
    pub term: u64,
    pub grace: Duration,
}
impl_call!(Adopt as "Adopt" => ());

fn door_name(name: &str) -> String {
    format!("agent: {name}")
}

/// Where an agent's visitors arrive.
pub(super) struct Door {
    socket: UnixStream,
    term: u64,
}

pub(super) enum Visit {
    Adoption(UnixStream),
    /// Another agent is to have its name.
    Dismissal,
}

impl Door {
    pub(super) fn open(daemon: &Daemon, name: &str, term: u64) -> Result<Self> {
        let ((), socket) = retry_briefly(|| Ok(daemon.hold(&Serve(door_name(name)))?))?;
        Ok(Self { socket, term })
    }

    /// Call it once it is readable.
    pub(super) fn admit(&mut self) -> Option<Visit> {
        let visitor = UnixStream::from(frame::receive::<()>(&self.socket).ok()?.1?);
        visitor.set_read_timeout(Some(VISIT_TIMEOUT)).ok()?;
        let (term, stream) = frame::receive::<u64>(&visitor).ok()?;
        let is_current = term >= self.term;
        frame::send(&visitor, &is_current, None).ok().filter(|()| is_current)?;
        self.term = term;
        Some(stream.map_or(Visit::Dismissal, |stream| Visit::Adoption(stream.into())))
    }
}

impl AsFd for Door {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Gives the agent `stream`, or without one tells it to end. `None` if none answers, and false if it
/// has a later coordinator.
fn visit(daemon: &Daemon, name: &str, term: u64, stream: Option<&UnixStream>) -> Option<bool> {
    let (Presence::Here, agent) = daemon.visit(&door_name(name)).ok()? else { return None };
    frame::send_with_files(&agent, &term, stream.map(AsFd::as_fd).as_slice()).ok()?;
    frame::read(&agent).ok()
}

/// For a new agent whose name is taken. Its coordinator has given the old one up.
pub(super) fn dismiss(daemon: &Daemon, name: &str, term: u64) {
    visit(daemon, name, term, None);
}

/// The helper's side.
pub(crate) fn serve(daemon: &Daemon, stream: &UnixStream, request: &Adopt) -> Result<()> {
    /// As every agent's reports have it.
    #[derive(Serialize)]
    enum Report {
        Failed(&'static str),
    }
    let (Adopt { name, term, grace }, start) = (request, Instant::now());
    while visit(daemon, name, *term, Some(stream)).is_none() && start.elapsed() < *grace {
        if process::take_name(&daemon.dir, name, RETRY_PERIOD)?.is_some() {
            let mut channel = Channel::new(stream.try_clone()?, End::Agent, *grace);
            channel.conclude(&Report::Failed("its agent has ended"), &[Stop::Unattended as u8]);
            break;
        }
    }
    Ok(())
}
