//! Namespaces of one's own, in which every port is free and from which nothing is left behind.

use std::process::Command;

use anyhow::Result;

use crate::shell::{self, limited};

/// Runs the program that is added to it in new namespaces. When that ends, so does all it started.
pub fn unshare() -> Command {
    let mut unshare = Command::new("unshare");
    unshare.args(["--net", "--mount", "--pid", "--mount-proc", "--kill-child"]);
    if !rustix::process::geteuid().is_root() {
        unshare.arg("--map-root-user");
    }
    unshare
}

/// Makes them ready for a rack. Call it only in a program that [`unshare`] has started.
pub fn prepare() -> Result<()> {
    // `ip netns` keeps its names in the first.
    for directory in ["/run", "/dev/shm"] {
        shell::run(limited(30, "mount").args(["-t", "tmpfs", "none", directory]))?;
    }
    shell::run(limited(30, "ip").args(["link", "set", "lo", "up"]))?;
    // mesh asks for Reno by itself, so the programs that it is compared with must have it too.
    Ok(std::fs::write("/proc/sys/net/ipv4/tcp_congestion_control", "reno")?)
}
