//! Calling the daemon in a directory.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use mesh_core::{MemberId, MemberSet};
use meshd_base::run_dir::{self, CONTROL};
use meshd_base::{Error, predecessor};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SocketAddrUnix, SocketFlags, SocketType};
use rustix::net::{recv, sockopt};

use super::call::{Call, CallError, CallResult, Cause};
use super::protocol::{Attach, Down, GetStatus, GetStock, Open, Serve, Visit};
use super::{Attachment, Presence, Status, Stock, Uninherited, frame};
use crate::mailbox;

/// A daemon replies within a turn of its loop, unless it is stopped.
const TIMEOUT: Duration = Duration::from_secs(5);

/// For a socket on which the daemon has no more to say: whether it has died.
pub fn has_hung_up(socket: &UnixStream) -> bool {
    let peeked = recv(socket, &mut [0; 1], RecvFlags::DONTWAIT | RecvFlags::PEEK);
    !matches!(peeked, Err(Errno::AGAIN | Errno::INTR))
}

#[derive(Clone, Debug)]
pub struct Daemon {
    pub dir: PathBuf,
}

impl Daemon {
    pub fn call<C: Call>(&self, request: &C) -> CallResult<C, C::Reply> {
        self.call_within(TIMEOUT, request)
    }

    pub fn call_within<C: Call>(&self, timeout: Duration, request: &C) -> CallResult<C, C::Reply> {
        request.call(&self.connect(timeout)?).map_err(|error| self.explain(error))
    }

    /// For what is the client's as long as it keeps the connection.
    pub fn hold<C: Call>(&self, request: &C) -> CallResult<C, (C::Reply, UnixStream)> {
        let socket = self.connect(TIMEOUT)?;
        Ok((request.call(&socket).map_err(|error| self.explain(error))?, socket))
    }

    /// The same for a reply that may bring a descriptor. No forked child gets this connection.
    pub fn hold_with_file<C: Call>(
        &self,
        request: &C,
    ) -> CallResult<C, (C::Reply, Option<OwnedFd>, Uninherited)> {
        let socket = Uninherited::new().map_err(no_socket)?;
        self.connect_with(&socket, TIMEOUT)?;
        // A daemon that has hung up may have said why.
        let _ = request.send(&*socket);
        let (reply, file) = C::receive_reply(&socket).map_err(|error| self.explain(error))?;
        Ok((reply, file, socket))
    }

    /// The same where the descriptor is the whole reply.
    pub fn hold_file<C: Call<Reply = ()>>(
        &self,
        request: &C,
    ) -> CallResult<C, (OwnedFd, Uninherited)> {
        let ((), file, socket) = self.hold_with_file(request)?;
        let text = "the daemon's memory did not arrive; raise `ulimit -n`";
        Ok((file.ok_or_else(|| CallError { cause: Cause::Other, text: text.into() })?, socket))
    }

    pub fn status(&self) -> Result<Status> {
        Ok(self.call(&GetStatus)?)
    }

    /// With the tails, which are too many for the daemon to spell out.
    pub fn status_with_tails(&self) -> Result<Status> {
        let (status, block) = (self.status()?, meshd_base::status::Block::open(&self.dir)?.read()?);
        let tails = block.tails.iter().map(Into::into).collect();
        Ok(Status { tails, worst_stall_us: block.worst_stall.as_secs_f64() * 1e6, ..status })
    }

    pub fn stock(&self) -> Result<Stock> {
        Ok(self.call(&GetStock)?)
    }

    /// Whether a process holds the directory, even a paused one.
    pub fn is_alive(&self) -> bool {
        run_dir::is_locked(&self.dir)
    }

    /// As `is_alive`, but false of a daemon that is just ending, which holds its directory a moment
    /// longer than it answers.
    pub fn stays_alive(&self) -> bool {
        let look = || {
            if !self.is_alive() {
                return Ok(false);
            }
            match self.call_within(predecessor::PATIENCE, &GetStatus) {
                Err(CallError { cause: Cause::Absent | Cause::Closed, .. }) => {
                    Err(ErrorKind::WouldBlock.into())
                }
                _ => Ok(true),
            }
        };
        predecessor::outwait(ErrorKind::WouldBlock, look).unwrap_or(true)
    }

    /// Returns once this daemon has ended, with the members that did not confirm the stop to it.
    pub fn down(&self) -> Result<MemberSet> {
        let (((), mut socket), mut last_message) = (self.hold(&Down)?, Vec::new());
        match socket.read_to_end(&mut last_message) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                Err(self.explain(<CallError>::from(error)).into())
            }
            _ if last_message.is_empty() => Ok(MemberSet::EMPTY),
            _ => Ok(MemberSet::from_bits(frame::read(&last_message[..])?)),
        }
    }

    /// A stream to a new helper on `member`.
    pub fn open(&self, member: MemberId) -> Result<UnixStream> {
        self.open_with(&Open { member: member.index(), is_patient: false, token: None })
    }

    pub fn open_with(&self, request: &Open) -> Result<UnixStream> {
        let ((), socket) = self.hold(request)?;
        socket.set_read_timeout(None)?;
        Ok(socket)
    }

    /// Whether it was stopped on purpose. A killed daemon leaves its socket.
    pub fn was_stopped(&self) -> bool {
        !self.dir.join(CONTROL).exists()
    }

    pub fn attach(&self, attachment: Attachment) -> Result<mailbox::Client> {
        let (file, socket) = match self.hold_file(&Attach(attachment)) {
            Err(CallError { cause: Cause::Refused(Some(kind)), .. }) => {
                bail!(Error::Join(kind.into()))
            }
            held => held?,
        };
        Ok(mailbox::Client::new(&file, socket)?)
    }

    /// Takes a name, and yields its visitors until the daemon ends.
    pub fn serve(&self, name: &str) -> Result<impl Iterator<Item = UnixStream> + use<>> {
        let ((), socket) = self.hold(&Serve(name.into()))?;
        socket.set_read_timeout(None)?;
        let arrivals = std::iter::from_fn(move || frame::receive::<()>(&socket).ok());
        Ok(arrivals.filter_map(|((), visitor)| visitor.map(UnixStream::from)))
    }

    /// The socket leads to the helper of that name, if that is here.
    pub fn visit(&self, name: &str) -> Result<(Presence, UnixStream)> {
        let (presence, socket) = self.hold(&Visit(name.into()))?;
        socket.set_read_timeout(None)?;
        Ok((presence, socket))
    }

    /// As the library reports a failed call.
    pub(crate) fn library_error<Kind>(&self, error: CallError<Kind>) -> Error {
        match error.cause {
            Cause::Absent | Cause::Closed => Error::no_daemon_in(&self.dir),
            _ => Error::Setup(error.text),
        }
    }

    /// For a client that makes several requests.
    pub fn connect<Kind>(&self, timeout: Duration) -> Result<UnixStream, CallError<Kind>> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
        let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC, None);
        let socket = UnixStream::from(socket.map_err(|errno| no_socket(errno.into()))?);
        self.connect_with(&socket, timeout).map(|()| socket)
    }

    fn connect_with<Kind>(
        &self,
        socket: &UnixStream,
        timeout: Duration,
    ) -> Result<(), CallError<Kind>> {
        let connect = |dir: File| {
            Ok(net::connect(socket, &SocketAddrUnix::new(run_dir::short_path(&dir, CONTROL))?)?)
        };
        File::open(&self.dir).and_then(connect).map_err(|error| self.explain(error.into()))?;
        let owner = sockopt::socket_peercred(socket).map_err(std::io::Error::from)?.uid;
        if owner != rustix::process::geteuid() {
            let dir = &self.dir;
            let text =
                format!("the daemon in {dir:?} belongs to another user; run mesh as that user");
            return Err(CallError { cause: Cause::Other, text });
        }
        Ok(socket.set_read_timeout(Some(timeout))?)
    }

    /// Names the daemon, and gives the remedy.
    fn explain<Kind>(&self, CallError { cause, text }: CallError<Kind>) -> CallError<Kind> {
        let dir = &self.dir;
        let text = match cause {
            Cause::Refused(_) => text,
            Cause::Absent => format!(
                "no daemon is running in {dir:?}; run this on a member, start a fleet with \
                 `mesh up`, or name its directory with --dir"
            ),
            Cause::Closed => format!("the daemon in {dir:?} is dead; start it again"),
            Cause::TimedOut => {
                format!("the daemon in {dir:?} does not answer; see whether it is stopped")
            }
            Cause::Garbled => format!("cannot use the daemon in {dir:?}: {text}; restart it"),
            Cause::Other => {
                format!("cannot reach the daemon in {dir:?}: {text}; run mesh as its user")
            }
        };
        CallError { cause, text }
    }
}

fn no_socket<Kind>(error: std::io::Error) -> CallError<Kind> {
    let remedy = if error.raw_os_error().is_some() { "; raise `ulimit -n`" } else { "" };
    CallError { cause: Cause::Other, text: format!("cannot open a socket: {error}{remedy}") }
}

#[test]
fn a_daemon_that_holds_its_directory_longer_than_its_socket_does_not_stay_alive() {
    let dir = tempfile::tempdir().unwrap();
    let daemon = Daemon { dir: dir.path().into() };
    let lock = run_dir::RunDir::claim(&daemon.dir).unwrap();
    assert!(daemon.stays_alive(), "it may be about to listen");

    let listener = std::os::unix::net::UnixListener::bind(lock.entry(CONTROL)).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            drop(listener.accept());
            drop((listener, lock));
        });
        assert!(daemon.is_alive() && !daemon.stays_alive());
    });
}
