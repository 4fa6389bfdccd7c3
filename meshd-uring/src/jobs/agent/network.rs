//! Which of this machine's addresses and interfaces a job uses.

use std::net::{IpAddr, Ipv4Addr, TcpListener, ToSocketAddrs, UdpSocket};

use anyhow::{Context, Result};
use meshd_base::hosts;
use meshd_client::control::Stock;

/// Nothing is sent to it.
const ANY_PORT: u16 = 9;

fn resolve(host: &str) -> Vec<IpAddr> {
    let hosts = hosts::parse_list(host).unwrap_or_default();
    let addresses =
        hosts.iter().flat_map(|host| (&*host.name, ANY_PORT).to_socket_addrs()).flatten();
    addresses.map(|address| address.ip()).collect()
}

/// The daemons dial the fast address first, so their links show where it works.
pub(super) fn fast_peers(stock: &Stock) -> u64 {
    let own = stock.fast.as_deref().map(resolve).unwrap_or_default();
    let fast = stock.sources.iter().filter(|(_, source)| own.contains(source));
    fast.fold(0, |bits, (peer, _)| bits | 1 << peer)
}

/// The address that we have as `peer` sees it, and its interface. A job of one node has loopback.
pub(super) fn toward(peer: Option<&str>) -> Result<(IpAddr, String)> {
    let Some(peer) = peer else { return Ok((Ipv4Addr::LOCALHOST.into(), "lo".into())) };
    let route = |to: IpAddr| {
        let socket = UdpSocket::bind(if to.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
        socket.connect((to, ANY_PORT)).and_then(|()| socket.local_addr()).ok()
    };
    let own = resolve(peer).into_iter().find_map(route);
    let own = own
        .with_context(|| format!("it has no route to {peer}; give addresses in the roster"))?
        .ip();
    // Listing the interfaces takes about 2% of a launch.
    if own.is_loopback() {
        return Ok((own, "lo".into()));
    }
    let has_it = |interface: &nix::ifaddrs::InterfaceAddress| {
        interface.address.is_some_and(|address| {
            let v4 = address.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
            v4.or(address.as_sockaddr_in6().map(|it| it.ip().into())) == Some(own)
        })
    };
    let interface = nix::ifaddrs::getifaddrs()?.find(has_it);
    Ok((own, interface.map_or("lo".into(), |it| it.interface_name)))
}

/// It is not held, since a program that binds it need not ask to share it.
pub(super) fn free_port(address: IpAddr) -> Result<u16> {
    let listener =
        TcpListener::bind((address, 0)).with_context(|| format!("cannot listen on {address}"))?;
    Ok(listener.local_addr()?.port())
}
