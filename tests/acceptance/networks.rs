//! Networks that are cut, that differ between hosts, or whose names are awkward.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mesh_rack::shell::{self, limited};
use mesh_rack::{Network, Process, Rack, eventually};

use crate::expect::expect_lines;
use crate::harness::isolated;
use crate::jobs::{launch, two_members};

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn a_member_that_is_cut_off_kills_its_ranks_before_it_is_given_up() -> Result<()> {
    isolated(|setup| {
        let rack = two_members(setup)?;
        let mut job = launch(&rack, "--per-node 1 --grace 4s sh -c");
        job.arg("echo $$ > pid$RANK; exec sleep 600").stderr(fs::File::create(rack.path("said"))?);
        let mut job = Process::start(&mut job)?;
        let pid = eventually("its rank", || {
            Ok(fs::read_to_string(rack.path("pid1")).ok().filter(|it| it.ends_with('\n')))
        })?;
        let network = rack.network.as_ref().context("the rack has a network")?;
        network.block(1..2, 0)?;
        let status = eventually("the job's end", || Ok(job.0.try_wait()?))?;
        let (said, lives) =
            (fs::read_to_string(rack.path("said"))?, Path::new("/proc").join(pid.trim()).exists());
        ensure!(
            status.code() == Some(1) && said.contains("silent for 4s") && !lives,
            "{status}, rank alive: {lives}: {said}"
        );
        Ok(())
    })
}

/// Members 0 and 1 share a second network, which member 2 claims and does not reach.
#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn the_fast_network_is_used_only_where_all_members_reach_it() -> Result<()> {
    isolated(|setup| {
        let network = Network::new(3)?;
        let ip = |words: String| shell::run(limited(30, "ip").args(words.split(' ')));
        ip("link add fast0 netns member0 type veth peer fast0 netns member1".into())?;
        for id in 0..2 {
            ip(format!("-n member{id} address add 10.78.0.{}/30 dev fast0", id + 1))?;
            ip(format!("-n member{id} link set fast0 up"))?;
        }
        (0..2).try_for_each(|id| Network::await_link(id, "fast0"))?;
        let hosts =
            [0, 1, 2].map(|id| format!("{} fast=10.78.0.{}", Network::address(id), [1, 2, 9][id]));
        let mut rack = Rack::of(&setup.programs, &hosts, Some(network), "")?;
        (0..3).try_for_each(|id| rack.start(id))?;
        rack.await_view(rack.everyone())?;
        for (members, count, expected) in
            [("1,0", 2, "fast0 =fast0 10.78.0.2"), ("0,1,2", 3, "eth0 =eth0 10.77.0.1")]
        {
            let mut job = launch(&rack, &format!("--per-node 1 --hosts {members} sh -c"));
            job.arg("echo $GLOO_SOCKET_IFNAME $NCCL_SOCKET_IFNAME $MASTER_ADDR");
            expect_lines(&mut job, std::iter::repeat_n(expected.into(), count))?;
        }
        Ok(())
    })
}

/// The network is like those that people have: IPv6 only, a `docker0` with the same address
/// everywhere, each host's own name at 127.0.1.1, and a peer that resolves only later.
#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn members_find_each_other_by_name_and_again_at_a_new_address() -> Result<()> {
    isolated(|setup| {
        let mut rack = Rack::new(&setup.programs, 2, Some(Network::new(2)?), "")?;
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
        let (root, daemon) = (rack.path(""), setup.programs.join("meshd-uring"));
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
        rack.await_view(rack.everyone())?;

        // Member 1 still cannot resolve member 0, so only member 0's new lookup can bring it back.
        rack.daemons[1] = None;
        readdress(1, "fd77::99")?;
        hosts(0, "fd77::99 node1")?;
        rack.daemons[1] = start(1)?;
        rack.await_view(rack.everyone()).map(drop)
    })
}
