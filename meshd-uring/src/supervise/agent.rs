//! The life of any agent: it waits until its predecessor has gone, and says why it ends.

use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::time::Duration;

use anyhow::{Context, Result};
use meshd_base::hosts::{self, DEFAULT_PORT};
use meshd_client::control::protocol::Token;
use meshd_client::control::{Daemon, each};
use meshd_node::links::LastWord;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use super::adoption::{self, Door};
use super::channel::{self, Channel, End, readable};
use crate::process::{self, Stop};

const CONNECT_TIMEOUT: Duration = Duration::from_millis(500);

/// What a coordinator starts an agent with.
#[derive(Serialize, Deserialize)]
pub(crate) struct Terms {
    pub grace: Duration,
    /// A member has one agent of this name at a time. So once the next one speaks, the processes of
    /// the last are dead.
    #[serde(default)]
    pub name: Option<String>,
    /// Where its stream passes through daemons: a secret, and the addresses of the coordinator's.
    #[serde(default)]
    pub last_word: Option<(Token, Vec<String>)>,
    /// With this, a coordinator of that term or a later one may adopt the agent.
    #[serde(default)]
    pub term: Option<u64>,
    /// The addresses of each other member where such a one may be. They get the last word too.
    #[serde(default)]
    pub successors: Vec<Vec<String>>,
}

/// Those that end an agent, and SIGCHLD.
pub(crate) struct Signals(SignalFd);

impl Signals {
    fn catch() -> Result<Self> {
        let others = [Signal::SIGINT, Signal::SIGHUP, Signal::SIGQUIT, Signal::SIGCHLD];
        let caught = SigSet::from_iter(Stop::ALL.map(Stop::signal).into_iter().chain(others));
        caught.thread_block()?;
        let signals =
            SignalFd::with_flags(&caught, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        nix::sys::prctl::set_pdeathsig(Stop::DaemonKilled.signal())?;
        Ok(Self(signals))
    }

    /// Takes those that have come. It fails on one that asks us to end.
    pub(crate) fn take(&self) -> Result<(), Stop> {
        while let Ok(Some(caught)) = self.0.read_signal() {
            if caught.ssi_signo != Signal::SIGCHLD as u32 {
                let is_it = |stop: &Stop| stop.signal() as u32 == caught.ssi_signo;
                return Err(Stop::ALL.into_iter().find(is_it).unwrap_or(Stop::Killed));
            }
        }
        Ok(())
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// `work` returns only once all its processes are dead. Its error goes to the coordinator as
/// `failed`, with the number of any [`Stop`].
pub(crate) fn serve<Report: Serialize>(
    daemon: &Daemon,
    stream: UnixStream,
    terms: &Terms,
    failed: fn(String) -> Report,
    work: impl FnOnce(&mut Channel, &Signals) -> Result<()>,
) {
    let held = take_name(daemon, terms).and_then(|name| {
        let door = terms.name.as_ref().zip(terms.term);
        let door = door.map(|(name, term)| Door::open(daemon, name, term)).transpose()?;
        Ok((name, door, Signals::catch()?))
    });
    let mut channel = Channel::new(stream, End::Agent, terms.grace);
    let (_name, door, signals) = match held {
        Ok(held) => held,
        Err(error) => return channel.conclude(&failed(format!("{error:#}")), &[]),
    };
    door.into_iter().for_each(|door| channel.set_door(door));
    let Err(error) = work(&mut channel, &signals) else { return };
    // The daemon's end also fails whatever was asked of it.
    let Some(stop) = error.downcast_ref().copied().or(signals.take().err()) else {
        return channel.conclude(&failed(format!("{error:#}")), &[]);
    };
    if let Some((token, addresses)) = &terms.last_word {
        let members = [addresses].into_iter().chain(&terms.successors);
        each(members, |addresses| send_last_word(LastWord::new(*token, stop as u8), addresses));
    }
    channel.conclude(&failed(stop.to_string()), &[stop as u8]);
}

/// For an agent that has no processes yet. It gives nothing once the agent has been adopted.
pub(crate) fn await_order<Order: DeserializeOwned>(
    channel: &mut Channel,
    signals: &Signals,
) -> Result<Option<(Order, Vec<u8>)>> {
    while !channel.take_adoption() {
        if let Some(order) = channel.next()? {
            return Ok(Some(order));
        }
        channel.flush();
        let mut files = vec![channel.interest(), readable(signals)];
        files.extend(channel.door());
        channel::wait(&mut files, channel.due_at())?;
        let has_visitor = files.get(2).is_some_and(|door| !door.revents().is_empty());
        signals.take()?;
        channel.receive();
        if has_visitor {
            channel.admit();
        }
    }
    Ok(None)
}

fn take_name(daemon: &Daemon, terms: &Terms) -> Result<Option<UnixDatagram>> {
    let Some(name) = &terms.name else { return Ok(None) };
    if let Some(term) = terms.term {
        adoption::dismiss(daemon, name, term);
    }
    let taken = process::take_name(&daemon.dir, name, terms.grace)?;
    taken
        .context("the processes of an earlier attempt do not end; see what they wait for")
        .map(Some)
}

/// If it does not arrive, the coordinator waits for the grace period.
fn send_last_word(word: LastWord, addresses: &[String]) {
    let hosts = addresses.iter().flat_map(|address| hosts::parse_list(address)).flatten();
    let resolve =
        |host: hosts::Host| (host.name, host.port.unwrap_or(DEFAULT_PORT)).to_socket_addrs();
    let connect = |address| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT).ok();
    if let Some(mut daemon) = hosts.flat_map(resolve).flatten().find_map(connect) {
        let _ = std::io::Write::write_all(&mut daemon, word.as_bytes());
    }
}
