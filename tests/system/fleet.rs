//! Daemons started one by one, as on separate machines.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Command;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::process::{Process, eventually, mesh, meshd, run, signal};

/// A free port, kept from other tests by a socket that is bound and does not listen.
pub struct Port {
    pub address: SocketAddr,
    _socket: OwnedFd,
}

impl Port {
    pub fn reserve() -> Self {
        let (family, kind) = (AddressFamily::INET, SocketType::STREAM);
        let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC, None).unwrap();
        net::sockopt::set_socket_reuseaddr(&socket, true).unwrap();
        net::bind(&socket, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
        Self { address: net::getsockname(&socket).unwrap().try_into().unwrap(), _socket: socket }
    }
}

pub fn roster(ports: &[Port]) -> String {
    ports.iter().map(|port| port.address.to_string()).collect::<Vec<_>>().join(",")
}

/// `cargo xtask epoll` sets it, so that every test also meets the transport between hosts.
pub fn is_tcp_only() -> bool {
    std::env::var_os("MESH_TEST_TCP").is_some()
}

pub struct Fleet {
    daemons: Vec<Option<Process>>,
    pub ports: Vec<Port>,
    pub root: TempDir,
}

impl Fleet {
    /// With no daemon yet.
    pub fn new(size: usize) -> Self {
        let root = tempfile::tempdir().unwrap();
        run(mesh().arg("keygen").arg(root.path().join("key"))).success();
        let ports = (0..size).map(|_| Port::reserve()).collect();
        Self { daemons: (0..size).map(|_| None).collect(), ports, root }
    }

    /// With every member up. Unless `flags` say otherwise, a busy machine evicts nobody.
    pub fn up(size: usize, flags: &[&str]) -> Self {
        let mut fleet = Self::new(size);
        (0..size).for_each(|id| fleet.start(id, flags));
        (0..size).for_each(|id| drop(fleet.await_states(id, &vec!["up"; size])));
        fleet
    }

    pub fn dir(&self, id: usize) -> PathBuf {
        self.root.path().join(id.to_string())
    }

    pub fn state_dir(&self, id: usize) -> PathBuf {
        self.root.path().join(format!("state-{id}"))
    }

    /// The daemon's command. Each of `flags`, written `--flag=value`, replaces the usual one.
    pub fn daemon(&self, id: usize, flags: &[&str]) -> Command {
        let usual = [
            ("--members=", roster(&self.ports)),
            ("--id=", id.to_string()),
            ("--key=", self.root.path().join("key").display().to_string()),
            ("--dir=", self.dir(id).display().to_string()),
            ("--state-dir=", self.state_dir(id).display().to_string()),
            ("--dead-time=", "60s".into()),
            ("--transport=", if is_tcp_only() { "tcp" } else { "auto" }.into()),
        ];
        let kept =
            usual.iter().filter(|(name, _)| !flags.iter().any(|flag| flag.starts_with(name)));
        let mut command = meshd();
        command.args(kept.map(|(name, value)| format!("{name}{value}"))).args(flags);
        command
    }

    pub fn start(&mut self, id: usize, flags: &[&str]) {
        self.start_as(id, &mut self.daemon(id, flags));
    }

    pub fn start_as(&mut self, id: usize, daemon: &mut Command) {
        self.daemons[id] = None;
        self.daemons[id] = Some(Process::start(daemon));
    }

    pub fn process(&mut self, id: usize) -> &mut Process {
        self.daemons[id].as_mut().unwrap()
    }

    pub fn signal(&mut self, id: usize, which: Signal) {
        signal(self.process(id).pid(), which);
    }

    /// `mesh`, talking to that member.
    pub fn mesh(&self, id: usize) -> Command {
        let mut command = mesh();
        command.env("MESH_DIR", self.dir(id));
        command
    }

    #[track_caller]
    pub fn await_status(&self, id: usize, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(&format!("{what} at member {id}"), || {
            let status = run(self.mesh(id).args(["status", "--json", "--no-usage"])).stdout;
            serde_json::from_str(&status).ok().filter(&holds)
        })
    }

    #[track_caller]
    pub fn await_states(&self, id: usize, states: &[&str]) -> Value {
        self.await_status(id, &format!("{states:?}"), |status| {
            let members = status["members"].as_array().unwrap();
            members.iter().map(|member| &member["state"]).eq(states)
        })
    }

    /// Waits until member `id` has completed a few rounds of a group of `size`.
    #[track_caller]
    pub fn await_rounds(&self, id: usize, size: usize) {
        let in_group = |status: &Value| {
            status["groups"][0]["participants"].as_array().is_some_and(|ids| ids.len() == size)
        };
        let round = |status: &Value| status["groups"][0]["round"].as_u64().unwrap_or(0);
        let first = round(&self.await_status(id, "a group", in_group));
        self.await_status(id, "rounds", |status| in_group(status) && round(status) > first + 3);
    }
}
