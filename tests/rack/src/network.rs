//! A network namespace for each member, with nftables to make it fail. Two are joined by a veth
//! pair, and more by a bridge.

use std::ffi::OsStr;
use std::process::Command;

use anyhow::Result;

use crate::shell::{self, limited};

/// The members' namespaces and links, which are deleted when it is dropped.
pub struct Network {
    size: usize,
}

fn ip(arguments: String) -> Result<()> {
    shell::run(limited(30, "ip").args(arguments.split(' ')))
}

impl Network {
    /// Call it only in a network and a mount namespace of your own.
    pub fn new(size: usize) -> Result<Self> {
        let network = Self { size };
        ip("link add switch up type bridge".into())?;
        (0..size).try_for_each(|id| ip(format!("netns add member{id}")))?;
        if size == 2 {
            ip("link add eth0 netns member0 type veth peer eth0 netns member1".into())?;
        }
        for id in 0..size {
            if size != 2 {
                ip(format!(
                    "link add port{id} up master switch type veth peer eth0 netns member{id}"
                ))?;
            }
            ip(format!("-n member{id} address add {}/24 dev eth0", Self::address(id)))?;
            ip(format!("-n member{id} link set eth0 up mtu 1500"))?;
            ip(format!("-n member{id} link set lo up"))?;
            let reno = "echo reno > /proc/sys/net/ipv4/tcp_congestion_control";
            shell::run(Self::inside(id, "sh").args(["-c", reno]))?;
            network.nft(id, "add table ip faults; add chain ip faults in { type filter hook input priority 0; }")?;
        }
        (0..size).try_for_each(|id| Self::await_link(id, "eth0"))?;
        Ok(network)
    }

    /// The kernel takes up to a second to call a link up, and UCX passes over one that is not.
    pub fn await_link(id: usize, link: &str) -> Result<()> {
        let show = || {
            shell::read(limited(30, "ip").args([
                "-n",
                &format!("member{id}"),
                "link",
                "show",
                link,
            ]))
        };
        super::eventually("a link", || Ok(show()?.contains("state UP").then_some(())))
    }

    /// The address of a member's `eth0`.
    pub fn address(id: usize) -> String {
        format!("10.77.0.{}", id + 1)
    }

    /// The process that it starts is the program itself.
    pub fn inside(id: usize, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &format!("member{id}")]).arg(program);
        command
    }

    fn nft(&self, id: usize, script: &str) -> Result<()> {
        shell::run(Self::inside(id, "timeout").args(["30", "nft", script]))
    }

    /// Adds a rule for the packets that arrive at member `to`.
    pub fn add_rule(&self, to: usize, rule: &str) -> Result<()> {
        self.nft(to, &format!("add rule ip faults in {rule}"))
    }

    /// Drops the packets that arrive at member `to` from any of `from`.
    pub fn block(&self, from: impl Iterator<Item = usize>, to: usize) -> Result<()> {
        let sources: Vec<_> = from.map(Self::address).collect();
        if sources.is_empty() {
            return Ok(());
        }
        self.add_rule(to, &format!("ip saddr {{ {} }} drop", sources.join(", ")))
    }

    /// The packets that rules with a counter have matched at that member.
    pub fn counted(&self, id: usize) -> Result<u64> {
        let rules = shell::read(Self::inside(id, "timeout").args(["30", "nft", "list ruleset"]))?;
        let counts = rules.split("counter packets ").skip(1);
        Ok(counts.filter_map(|rest| rest.split(' ').next()?.parse::<u64>().ok()).sum())
    }

    /// Limits what a member sends to `rate`, as `tc` writes it.
    pub fn shape(&self, id: usize, rate: &str) -> Result<()> {
        let arguments =
            format!("30 tc qdisc replace dev eth0 root tbf rate {rate} burst 512kb latency 5ms");
        shell::run(Self::inside(id, "timeout").args(arguments.split(' ')))
    }

    /// Removes every rule.
    pub fn heal(&self) -> Result<()> {
        (0..self.size).try_for_each(|id| self.nft(id, "flush chain ip faults in"))
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for id in 0..self.size {
            if self.size != 2 {
                let _ = ip(format!("link delete port{id}"));
            }
            let _ = ip(format!("netns delete member{id}"));
        }
        let _ = ip("link delete switch".into());
    }
}
