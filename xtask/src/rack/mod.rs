//! Real daemons for the benchmarks and checks, on loopback or each in a network namespace of its own.

mod ledger;
mod network;

use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mesh_core::MemberSet;
use mesh_core::status::{Header, MEMBERS_OFFSET, MemberRecord};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};
use tempfile::TempDir;
use zerocopy::{FromZeros, IntoBytes};

use crate::shell::{self, limited};
pub(crate) use ledger::Ledgers;
pub(crate) use network::Network;

/// Killed when dropped.
pub(crate) struct Process(pub Child);

impl Process {
    pub(crate) fn start(command: &mut Command) -> Result<Self> {
        command
            .stdin(Stdio::null())
            .spawn()
            .map(Self)
            .with_context(|| format!("cannot start {command:?}"))
    }

    /// Returns the moment that it ends. Five minutes are a hang.
    pub(crate) fn finish(&mut self) -> Result<ExitStatus> {
        if let Some(status) = self.0.try_wait()? {
            return Ok(status);
        }
        let end = pidfd_open(Pid::from_child(&self.0), PidfdFlags::empty())?;
        poll(&mut [PollFd::new(&end, PollFlags::IN)], Some(&Timespec { tv_sec: 300, tv_nsec: 0 }))?;
        self.0.try_wait()?.context("a program hangs")
    }

    pub(crate) fn memory(&self, key: &str) -> Result<u64> {
        memory(self.0.id(), key)
    }

    pub(crate) fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.0), signal)?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A figure of `/proc/PID/status`, in KiB.
pub(crate) fn memory(pid: u32, key: &str) -> Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let figure = status.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().nth(1));
    Ok(figure.with_context(|| format!("a process has no {key}"))?.parse()?)
}

/// Polls until `condition` gives something. Not getting there in two minutes is a hang.
pub(crate) fn eventually<T>(
    what: &str,
    mut condition: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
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
pub(crate) fn monotonic_ns() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    (now.tv_sec * 1_000_000_000 + now.tv_nsec).cast_unsigned()
}

/// While the socket is bound the port stays ours, yet a member can listen on it.
pub(crate) fn reserve_port() -> Result<(OwnedFd, SocketAddr)> {
    let socket =
        net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    net::bind(&socket, &SocketAddr::from(([127, 0, 0, 1], 0)))?;
    net::sockopt::set_socket_reuseaddr(&socket, true)?;
    let address = net::getsockname(&socket)?.try_into()?;
    Ok((socket, address))
}

pub(crate) struct Rack {
    pub daemons: Vec<Option<Process>>,
    pub network: Option<Network>,
    programs: PathBuf,
    flags: Vec<String>,
    root: TempDir,
    /// On a disk.
    pub state: TempDir,
}

impl Rack {
    /// With no daemon yet. `programs` is the directory of a build.
    pub(crate) fn new(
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
    pub(crate) fn of(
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
    pub(crate) fn up(
        programs: &Path,
        size: usize,
        network: Option<Network>,
        flags: &str,
    ) -> Result<Self> {
        let mut rack = Self::new(programs, size, network, flags)?;
        (0..size).try_for_each(|id| rack.start(id))?;
        rack.await_view(rack.everyone())?;
        Ok(rack)
    }

    pub(crate) fn everyone(&self) -> MemberSet {
        MemberSet::first(self.daemons.len())
    }

    pub(crate) fn path(&self, name: impl std::fmt::Display) -> PathBuf {
        self.root.path().join(name.to_string())
    }

    pub(crate) fn program(&self, name: &str) -> PathBuf {
        self.programs.join(name)
    }

    /// In place of any daemon that the member has.
    pub(crate) fn start(&mut self, id: usize) -> Result<()> {
        self.start_from(&self.programs.clone(), id)
    }

    /// As [`start`](Self::start), with the daemon of another build.
    pub(crate) fn start_from(&mut self, programs: &Path, id: usize) -> Result<()> {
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

    pub(crate) fn daemon(&self, id: usize) -> Result<&Process> {
        self.daemons[id].as_ref().context("the daemon is not running")
    }

    /// `mesh`, talking to that member.
    pub(crate) fn mesh(&self, id: usize, arguments: &str) -> Command {
        self.mesh_from(&self.programs, id, arguments)
    }

    /// As [`mesh`](Self::mesh), with that of another build.
    pub(crate) fn mesh_from(&self, programs: &Path, id: usize, arguments: &str) -> Command {
        let mut command = limited(300, programs.join("mesh"));
        command.arg("--dir").arg(self.path(id)).args(arguments.split_whitespace());
        command
    }

    pub(crate) fn events(&self, id: usize) -> Result<Vec<serde_json::Value>> {
        Ok(serde_json::from_str(&shell::read(&mut self.mesh(id, "events --json"))?)?)
    }

    /// The header of a member's status block, if a running daemon wrote it.
    pub(crate) fn header(&self, id: usize) -> Option<Header> {
        let mut header = Header::new_zeroed();
        File::open(self.path(id).join("status"))
            .ok()?
            .read_exact_at(header.as_mut_bytes(), 0)
            .ok()?;
        (header.pid == self.daemons[id].as_ref()?.0.id()).then_some(header)
    }

    /// The state of member `of` in the status block of member `at`.
    pub(crate) fn state(&self, at: usize, of: usize) -> Option<u32> {
        let (mut state, offset) = ([0; 4], MEMBERS_OFFSET + of * size_of::<MemberRecord>());
        File::open(self.path(at).join("status"))
            .ok()?
            .read_exact_at(&mut state, offset as u64)
            .ok()?;
        Some(u32::from_le_bytes(state))
    }

    /// Waits until `members` are all in one view of just them, and returns its number.
    pub(crate) fn await_view(&self, members: MemberSet) -> Result<u64> {
        eventually(&format!("a view of {members}"), || {
            let headers = members.iter().map(|member| self.header(member.index()));
            let mut views = headers.map(|header| {
                header.filter(|it| it.view_members == members.bits()).map(|it| it.view)
            });
            Ok(views.next().flatten().filter(|&first| views.all(|view| view == Some(first))))
        })
    }

    /// The end of each daemon's log, to go with a failure.
    pub(crate) fn logs(&self) -> String {
        let tail = |id| {
            let log = std::fs::read_to_string(self.path(format!("{id}.log"))).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            format!("member {id}:\n{}\n", lines[lines.len().saturating_sub(12)..].join("\n"))
        };
        (0..self.daemons.len()).map(tail).collect()
    }
}
