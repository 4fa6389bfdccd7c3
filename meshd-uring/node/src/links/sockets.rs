//! TCP sockets, set up for links.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Result, anyhow};
use meshd_base::hosts::{DEFAULT_PORT, Host};
use meshd_base::predecessor;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

/// Keeps a firewall from forgetting an idle bulk link.
const KEEPALIVE: Duration = Duration::from_secs(20);

/// A socket of the family of `address`, which a listener's connections take after.
pub(super) fn tcp(address: SocketAddr, flags: SocketFlags) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, SocketType::STREAM, flags | SocketFlags::CLOEXEC, None)?;
    // On a dialling socket too: its port may be the one that a member is about to listen on.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, KEEPALIVE)?;
    // Rounds are bursts, which BBR would pace. Every kernel has Reno, and allows it by default.
    let _ = sockopt::set_tcp_congestion(&socket, "reno");
    Ok(socket)
}

/// A socket bound to `port` of `host`, which is this machine.
///
/// A name may resolve differently here and on the peers, so it stands for every address.
pub fn bind(host: &Host, port: u16) -> io::Result<OwnedFd> {
    let bind_to = |ip: IpAddr| {
        let address = SocketAddr::new(ip, port);
        let socket = tcp(address, SocketFlags::NONBLOCK)?;
        if ip.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        net::bind(&socket, &address)?;
        Ok(socket)
    };
    let literal = match host.name.as_str() {
        "localhost" => Some(Ipv4Addr::LOCALHOST.into()),
        name => name.parse().ok(),
    };
    match literal.filter(|_| host.fast.is_none()) {
        Some(ip) => bind_to(ip),
        None => bind_to(Ipv6Addr::UNSPECIFIED.into()).or_else(|error: io::Error| {
            let no_ipv6 = Errno::from_io_error(&error) == Some(Errno::AFNOSUPPORT);
            if no_ipv6 { bind_to(Ipv4Addr::UNSPECIFIED.into()) } else { Err(error) }
        }),
    }
}

pub(super) fn listen(host: &Host) -> Result<OwnedFd> {
    let attempt = || {
        let socket = bind(host, host.port.unwrap_or(DEFAULT_PORT))?;
        net::listen(&socket, 1024)?;
        Ok(socket)
    };
    predecessor::outwait(io::ErrorKind::AddrInUse, attempt).map_err(|error| {
        let remedy = match error.kind() {
            io::ErrorKind::AddrInUse => {
                "stop what uses the port, or give this member another in every roster"
            }
            io::ErrorKind::AddrNotAvailable => "it is not this machine's address, so check --id",
            _ => "check this member's entry in the roster",
        };
        anyhow!("cannot listen on {host}: {error}; {remedy}")
    })
}
