//! Real daemons for the acceptance tests and for xtask, on loopback or each in a network namespace
//! of its own.

mod ledger;
pub mod namespaces;
mod network;
mod process;
mod queue;
pub mod shell;

use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mesh_core::MemberSet;
use mesh_core::status::{Header, MEMBERS_OFFSET, MemberRecord};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use tempfile::TempDir;
use zerocopy::{FromZeros, IntoBytes};

pub use ledger::Ledgers;
pub use network::Network;
pub use process::{Process, children, memory};
use shell::limited;

/// Polls until `condition` gives something. Not getting there in two minutes is a hang.
pub fn eventually<T>(what: &str, mut condition: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(value) = condition()? {
            return Ok(value);
        }
        ensure!(start.elapsed() < Duration::from_secs(120), "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// `CLOCK_MONOTONIC`, as in the status block, the events and the ledgers.
pub fn monotonic_ns() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    (now.tv_sec * 1_000_000_000 + now.tv_nsec).cast_unsigned()
}

/// While the socket is bound the port stays ours, yet a member can listen on it.
pub fn reserve_port() -> Result<(OwnedFd, SocketAddr)> {
    let socket =
        net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    net::bind(&socket, &SocketAddr::from(([127, 0, 0, 1], 0)))?;
    net::sockopt::set_socket_reuseaddr(&socket, true)?;
    let address = net::getsockname(&socket)?.try_into()?;
    Ok((socket, address))
}

/// A fleet of daemons, which are killed when it is dropped.
pub struct Rack {
    /// By member, while they run.
    pub daemons: Vec<Option<Process>>,
    /// Without one, the members are on loopback.
    pub network: Option<Network>,
    programs: PathBuf,
    flags: Vec<String>,
    root: TempDir,
    /// Holds each member's state directory, on a disk.
    pub state: TempDir,
}

impl Rack {
    /// With no daemon yet. `programs` is the directory of a build.
    pub fn new(
        programs: &Path,
        size: usize,
        network: Option<Network>,
        flags: &str,
    ) -> Result<Self> {
        // The namespace is ours alone, so every port is free.
        let on_loopback = |id| format!("127.0.0.1:{}", 7000 + id);
        let hosts: Vec<_> =
            (0..size).map(if network.is_some() { Network::address } else { on_loopback }).collect();
        Self::of(programs, &hosts, network, flags)
    }

    /// As [`new`](Self::new), from the lines of a hostfile. Its key is at the [path](Self::path) `key`.
    pub fn of(
        programs: &Path,
        hosts: &[String],
        network: Option<Network>,
        flags: &str,
    ) -> Result<Self> {
        let root = tempfile::tempdir_in("/dev/shm")?;
        let (key, hostfile) = (root.path().join("key"), root.path().join("hosts"));
        shell::run(limited(10, programs.join("mesh")).arg("keygen").arg(&key))?;
        std::fs::write(&hostfile, hosts.join("\n"))?;
        let usual =
            [format!("--hostfile={}", hostfile.display()), format!("--key={}", key.display())];
        let flags = usual
            .into_iter()
            .chain(["--backend=cpu"].into_iter().chain(flags.split_whitespace()).map(String::from));
        let daemons = hosts.iter().map(|_| None).collect();
        let (flags, state) = (flags.collect(), tempfile::tempdir_in(programs)?);
        Ok(Self { daemons, network, programs: programs.into(), flags, root, state })
    }

    /// With all in one view.
    pub fn up(programs: &Path, size: usize, network: Option<Network>, flags: &str) -> Result<Self> {
        let mut rack = Self::new(programs, size, network, flags)?;
        (0..size).try_for_each(|id| rack.start(id))?;
        rack.await_view(rack.everyone())?;
        Ok(rack)
    }

    /// The whole roster.
    pub fn everyone(&self) -> MemberSet {
        MemberSet::first(self.daemons.len())
    }

    /// A file in the rack's own directory. A member's id names its run directory.
    pub fn path(&self, name: impl std::fmt::Display) -> PathBuf {
        self.root.path().join(name.to_string())
    }

    /// A program of the build.
    pub fn program(&self, name: &str) -> PathBuf {
        self.programs.join(name)
    }

    /// In place of any daemon that the member has.
    pub fn start(&mut self, id: usize) -> Result<()> {
        self.start_from(&self.programs.clone(), id)
    }

    /// As [`start`](Self::start), with the daemon of another build.
    pub fn start_from(&mut self, programs: &Path, id: usize) -> Result<()> {
        self.daemons[id] = None;
        let program = programs.join("meshd-uring");
        let mut daemon = if self.network.is_some() {
            Network::inside(id, program)
        } else {
            Command::new(program)
        };
        daemon.args(&self.flags).arg(format!("--id={id}")).arg("--dir").arg(self.path(id));
        daemon.arg("--state-dir").arg(self.state.path().join(id.to_string()));
        let log = File::options().create(true).append(true).open(self.path(format!("{id}.log")))?;
        self.daemons[id] = Some(Process::start(daemon.stderr(log))?);
        Ok(())
    }

    /// The running daemon of a member.
    pub fn daemon(&self, id: usize) -> Result<&Process> {
        self.daemons[id].as_ref().context("the daemon is not running")
    }

    /// `mesh`, talking to that member.
    pub fn mesh(&self, id: usize, arguments: &str) -> Command {
        self.mesh_from(&self.programs, id, arguments)
    }

    /// As [`mesh`](Self::mesh), with that of another build.
    pub fn mesh_from(&self, programs: &Path, id: usize, arguments: &str) -> Command {
        let mut command = limited(300, programs.join("mesh"));
        command.arg("--dir").arg(self.path(id)).args(arguments.split_whitespace());
        command
    }

    /// What `mesh events --json` lists at a member.
    pub fn events(&self, id: usize) -> Result<Vec<serde_json::Value>> {
        Ok(serde_json::from_str(&shell::read(&mut self.mesh(id, "events --json"))?)?)
    }

    /// The header of a member's status block, if a running daemon wrote it.
    pub fn header(&self, id: usize) -> Option<Header> {
        let mut header = Header::new_zeroed();
        File::open(self.path(id).join("status"))
            .ok()?
            .read_exact_at(header.as_mut_bytes(), 0)
            .ok()?;
        (header.pid == self.daemons[id].as_ref()?.0.id()).then_some(header)
    }

    /// The state of member `of` in the status block of member `at`.
    pub fn state(&self, at: usize, of: usize) -> Option<u32> {
        let (mut state, offset) = ([0; 4], MEMBERS_OFFSET + of * size_of::<MemberRecord>());
        File::open(self.path(at).join("status"))
            .ok()?
            .read_exact_at(&mut state, offset as u64)
            .ok()?;
        Some(u32::from_le_bytes(state))
    }

    /// Waits until `members` are all in one view of just them, and returns its number.
    pub fn await_view(&self, members: MemberSet) -> Result<u64> {
        eventually(&format!("a view of {members}"), || {
            let headers = members.iter().map(|member| self.header(member.index()));
            let mut views = headers.map(|header| {
                header.filter(|it| it.view_members == members.bits()).map(|it| it.view)
            });
            Ok(views.next().flatten().filter(|&first| views.all(|view| view == Some(first))))
        })
    }

    /// The end of each daemon's log, to go with a failure.
    pub fn logs(&self) -> String {
        let tail = |id| {
            let log = std::fs::read_to_string(self.path(format!("{id}.log"))).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            format!("member {id}:\n{}\n", lines[lines.len().saturating_sub(12)..].join("\n"))
        };
        (0..self.daemons.len()).map(tail).collect()
    }
}
