//! Asking the daemon in a directory.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use mesh_core::MemberId;
use rustix::net::sockopt;
use serde::de::DeserializeOwned;

use super::{Attachment, Event, Presence, Request, Status, message};
use crate::mailbox;
use crate::resident::Placement;
use crate::run_dir::{self, CONTROL};

/// A daemon answers within a turn of its loop, unless it is stopped.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub(crate) struct Daemon {
    pub dir: PathBuf,
}

impl Daemon {
    pub(crate) fn status(&self) -> Result<Status> {
        self.answer(&self.ask(&Request::Status)?)
    }

    pub(crate) fn events(&self) -> Result<Vec<Event>> {
        self.answer(&self.ask(&Request::Events)?)
    }

    /// Whether a process holds the directory, even a paused one.
    pub(crate) fn is_alive(&self) -> bool {
        run_dir::is_locked(&self.dir)
    }

    /// Returns once this daemon has ended.
    pub(crate) fn down(&self) -> Result<()> {
        let mut socket = self.ask(&Request::Down)?;
        self.answer::<()>(&socket)?;
        match socket.read(&mut [0]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(self.explain(&error)),
            _ => Ok(()),
        }
    }

    /// A stream to a new worker on `member`.
    pub(crate) fn open(&self, member: MemberId) -> Result<UnixStream> {
        let socket = self.ask(&Request::Open { member: member.index() })?;
        self.answer::<()>(&socket)?;
        socket.set_read_timeout(None)?;
        Ok(socket)
    }

    /// The lease lasts as long as the socket.
    pub(crate) fn lease(&self, sms: Option<u32>) -> Result<(Placement, UnixStream)> {
        let socket = self.ask(&Request::Lease { sms })?;
        Ok((self.answer(&socket)?, socket))
    }

    pub(crate) fn attach(&self, attachment: Attachment) -> Result<mailbox::Client> {
        let socket = self.ask(&Request::Attach(attachment))?;
        let (answer, file): (Result<(), String>, _) =
            message::receive(&socket).map_err(|error| self.explain(&error))?;
        answer.map_err(anyhow::Error::msg)?;
        let file = file.context("the mailbox did not arrive; raise `ulimit -n`")?;
        Ok(mailbox::Client::new(&file, socket)?)
    }

    /// Takes a name, and yields its visitors until the daemon ends.
    pub(crate) fn serve(&self, name: &str) -> Result<impl Iterator<Item = UnixStream> + use<>> {
        let door = self.ask(&Request::Serve(name.into()))?;
        self.answer::<()>(&door)?;
        door.set_read_timeout(None)?;
        let knocks = std::iter::from_fn(move || message::receive::<()>(&door).ok());
        Ok(knocks.filter_map(|((), visitor)| visitor.map(UnixStream::from)))
    }

    /// The socket leads to the service, if that is here.
    pub(crate) fn visit(&self, name: &str) -> Result<(Presence, UnixStream)> {
        let socket = self.ask(&Request::Visit(name.into()))?;
        let presence = self.answer(&socket)?;
        socket.set_read_timeout(None)?;
        Ok((presence, socket))
    }

    pub(crate) fn services(&self) -> Result<Vec<String>> {
        self.answer(&self.ask(&Request::Services)?)
    }

    pub(crate) fn retire(&self, name: &str) -> Result<()> {
        self.answer(&self.ask(&Request::Retire(name.into()))?)
    }

    fn ask(&self, request: &Request) -> Result<UnixStream> {
        let connect = |dir: File| UnixStream::connect(run_dir::short_path(&dir, CONTROL));
        let socket =
            File::open(&self.dir).and_then(connect).map_err(|error| self.explain(&error))?;
        ensure!(
            sockopt::socket_peercred(&socket)?.uid == rustix::process::geteuid(),
            "the daemon in {:?} belongs to another user; run mesh as that user",
            self.dir
        );
        socket.set_read_timeout(Some(PATIENCE))?;
        message::write(&socket, request).map_err(|error| self.explain(&error))?;
        Ok(socket)
    }

    fn answer<T: DeserializeOwned>(&self, from: impl Read) -> Result<T> {
        let answer: Result<T, String> =
            message::read(from).map_err(|error| self.explain(&error))?;
        answer.map_err(anyhow::Error::msg)
    }

    fn explain(&self, error: &io::Error) -> anyhow::Error {
        let dir = &self.dir;
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => anyhow!(
                "no daemon is running in {dir:?}; start one with `mesh up --local N` or \
                 `meshd-uring`, or name its directory with --dir"
            ),
            ErrorKind::ConnectionRefused
            | ErrorKind::ConnectionReset
            | ErrorKind::BrokenPipe
            | ErrorKind::UnexpectedEof => anyhow!("the daemon in {dir:?} is dead; start it again"),
            ErrorKind::WouldBlock => {
                anyhow!("the daemon in {dir:?} does not answer; see whether it is stopped")
            }
            ErrorKind::InvalidData => {
                anyhow!("the daemon in {dir:?} is of another release ({error}); restart it")
            }
            _ => anyhow!("cannot reach the daemon in {dir:?}: {error}; run mesh as its user"),
        }
    }
}
