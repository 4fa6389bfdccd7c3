//! Asking the daemon in a directory.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use mesh_core::MemberId;
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv, sockopt};
use serde::de::DeserializeOwned;

use super::{Attachment, Demand, Event, Grant, Holder, Presence, Request, Status, Stock, frame};
use crate::mailbox;
use crate::port::Shape;
use crate::run_dir::{self, CONTROL};
use crate::timeline::Label;

/// A daemon answers within a turn of its loop, unless it is stopped.
const PATIENCE: Duration = Duration::from_secs(5);

const NO_FILE: &str = "the daemon's memory did not arrive; raise `ulimit -n`";

/// For a socket on which the daemon has no more to say: whether it has died.
pub(crate) fn has_hung_up(socket: &UnixStream) -> bool {
    let peeked = recv(socket, &mut [0; 1], RecvFlags::DONTWAIT | RecvFlags::PEEK);
    !matches!(peeked, Err(Errno::AGAIN | Errno::INTR))
}

#[derive(Clone, Debug)]
pub(crate) struct Daemon {
    pub dir: PathBuf,
}

impl Daemon {
    pub(crate) fn status(&self) -> Result<Status> {
        self.answer(&self.ask(&Request::Status)?)
    }

    /// With the tails, which are too many for the daemon to spell out.
    pub(crate) fn status_with_tails(&self) -> Result<Status> {
        let (status, block) = (self.status()?, crate::status::Block::open(&self.dir)?.read()?);
        let tails = block.tails.iter().map(Into::into).collect();
        Ok(Status { tails, worst_stall_us: block.worst_stall.as_secs_f64() * 1e6, ..status })
    }

    pub(crate) fn reset_tails(&self) -> Result<()> {
        self.answer(&self.ask(&Request::ResetTails)?)
    }

    /// The first whose number is above `after`.
    pub(crate) fn recorder(&self, after: u64) -> Result<Option<(Label, OwnedFd)>> {
        let (label, file): (Option<Label>, _) =
            self.answer_with_file(&self.ask(&Request::Recorder { after })?)?;
        label.map(|label| Ok((label, file.context(NO_FILE)?))).transpose()
    }

    /// That end is held as long as the socket.
    pub(crate) fn port(
        &self,
        name: &str,
        writes: bool,
        shape: Option<Shape>,
    ) -> Result<(OwnedFd, UnixStream)> {
        let socket = self.ask(&Request::Port { name: name.into(), writes, shape })?;
        Ok((self.answer_with_file::<()>(&socket)?.1.context(NO_FILE)?, socket))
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
        self.open_stream(member, false)
    }

    /// The same for ends that keep time themselves: no silence ends it.
    pub(crate) fn open_patiently(&self, member: MemberId) -> Result<UnixStream> {
        self.open_stream(member, true)
    }

    fn open_stream(&self, member: MemberId, is_patient: bool) -> Result<UnixStream> {
        let socket = self.ask(&Request::Open { member: member.index(), is_patient })?;
        self.answer::<()>(&socket)?;
        socket.set_read_timeout(None)?;
        Ok(socket)
    }

    pub(crate) fn stock(&self) -> Result<Stock> {
        self.stock_within(PATIENCE)
    }

    pub(crate) fn stock_within(&self, patience: Duration) -> Result<Stock> {
        let socket = self.ask(&Request::Stock)?;
        socket.set_read_timeout(Some(patience))?;
        self.answer(&socket)
    }

    /// The grant lasts as long as the socket.
    pub(crate) fn reserve(&self, demand: Demand) -> Result<Option<(Grant, UnixStream)>> {
        let socket = self.ask(&Request::Reserve(demand))?;
        Ok(self.answer::<Option<Grant>>(&socket)?.map(|grant| (grant, socket)))
    }

    /// The claim lasts as long as the socket.
    pub(crate) fn claim(&self, holder: Holder) -> Result<UnixStream> {
        let socket = self.ask(&Request::Claim(holder))?;
        self.answer::<()>(&socket).map(|()| socket)
    }

    /// The lease lasts as long as the socket.
    #[cfg(feature = "commands")]
    pub(crate) fn lease(
        &self,
        sms: Option<u32>,
    ) -> Result<(crate::resident::Placement, UnixStream)> {
        let socket = self.ask(&Request::Lease { sms })?;
        Ok((self.answer(&socket)?, socket))
    }

    pub(crate) fn attach(&self, attachment: Attachment) -> Result<mailbox::Client> {
        let socket = self.ask(&Request::Attach(attachment))?;
        let file = self.answer_with_file::<()>(&socket)?.1.context(NO_FILE)?;
        Ok(mailbox::Client::new(&file, socket)?)
    }

    /// Takes a name, and yields its visitors until the daemon ends.
    pub(crate) fn serve(&self, name: &str) -> Result<impl Iterator<Item = UnixStream> + use<>> {
        let door = self.ask(&Request::Serve(name.into()))?;
        self.answer::<()>(&door)?;
        door.set_read_timeout(None)?;
        let knocks = std::iter::from_fn(move || frame::receive::<()>(&door).ok());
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
        match frame::write(&socket, request) {
            // A daemon that has hung up may have said why.
            Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(self.explain(&error)),
            _ => Ok(socket),
        }
    }

    fn answer<T: DeserializeOwned>(&self, from: impl Read) -> Result<T> {
        let answer: Result<T, String> = frame::read(from).map_err(|error| self.explain(&error))?;
        answer.map_err(anyhow::Error::msg)
    }

    fn answer_with_file<T: DeserializeOwned>(
        &self,
        from: &UnixStream,
    ) -> Result<(T, Option<OwnedFd>)> {
        let (answer, file): (Result<T, String>, _) =
            frame::receive(from).map_err(|error| self.explain(&error))?;
        Ok((answer.map_err(anyhow::Error::msg)?, file))
    }

    fn explain(&self, error: &io::Error) -> anyhow::Error {
        let dir = &self.dir;
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => anyhow!(
                "no daemon is running in {dir:?}; run this on a member, start a fleet with \
                 `mesh up`, or name its directory with --dir"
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
