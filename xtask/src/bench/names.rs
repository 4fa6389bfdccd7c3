//! A fleet forms by name on a network like those that people have: IPv6 only, a `docker0` with the
//! same address everywhere, each host's own name at 127.0.1.1, and a peer that resolves only later.

use std::fs;

use anyhow::Result;
use mesh_rack::{Network, Process, Rack, eventually};

use super::Bench;
use super::report::Report;
use crate::shell;

pub(super) fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    let mut rack = Rack::new(&bench.programs, 2, Some(Network::new(2)?), "")?;
    let inside = |id: usize, script: &str| {
        let mut command = Network::inside(id, "unshare");
        command.args(["--mount", "--uts", "sh", "-ec", script]);
        command
    };
    let readdress = |id, address: &str| {
        let script =
            format!("ip address flush dev eth0; ip address add {address}/64 dev eth0 nodad");
        shell::run(&mut inside(id, &script))
    };
    let (root, daemon) = (rack.path(""), bench.programs.join("meshd-uring"));
    let hosts = |id: usize, peer: &str| {
        fs::write(root.join(format!("{id}.hosts")), format!("127.0.1.1 node{id}\n{peer}\n"))
    };
    // With no name server, nothing leaves the machine.
    fs::write(root.join("nsswitch.conf"), "hosts: files\n")?;
    let start = |id: usize| {
        let script = format!(
            "hostname node{id}; mount --bind {id}.hosts /etc/hosts; mount --bind nsswitch.conf /etc/nsswitch.conf; \
             exec \"$0\" --members 'node[0-1]' --key key --dir {id} --backend cpu 2>>{id}.log"
        );
        Process::start(inside(id, &script).arg(&daemon).current_dir(&root)).map(Some)
    };
    for id in 0..2 {
        readdress(id, &format!("fd77::{}", id + 1))?;
        shell::run(&mut inside(
            id,
            "ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0",
        ))?;
        hosts(id, "")?;
        rack.daemons[id] = start(id)?;
    }
    eventually("word of the unresolved name", || {
        let status = shell::read(&mut rack.mesh(0, "status")).unwrap_or_default();
        Ok(status.contains("no link with member 1: its name does not resolve").then_some(()))
    })?;
    hosts(0, "fd77::2 node1")?;
    let first = rack.await_view(rack.everyone())?;

    // Member 1 still cannot resolve member 0, so only member 0's new lookup can bring it back.
    rack.daemons[1] = None;
    readdress(1, "fd77::99")?;
    hosts(0, "fd77::99 node1")?;
    rack.daemons[1] = start(1)?;
    let second = rack.await_view(rack.everyone())?;
    report.line(format!("- Found by name in view {first}, and at a new address in view {second}."));
    Ok(())
}
