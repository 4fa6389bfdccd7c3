//! One peer's addresses, in the order in which they are dialled.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::thread::JoinHandle;
use std::time::Duration;

use mesh_core::Instant;
use meshd_base::hosts::{self, DEFAULT_PORT, Host};

const LOOKUP_PERIOD: Duration = Duration::from_secs(2);

pub(super) struct Addresses {
    /// The fast address, if there is one, and the usual one.
    names: Vec<(String, u16)>,
    known: Vec<SocketAddr>,
    /// Name resolution blocks, so it has a thread for as long as it takes.
    lookup: Option<JoinHandle<io::Result<Vec<SocketAddr>>>>,
    look_up_at: Instant,
}

impl Addresses {
    pub(super) fn new(host: &Host) -> Self {
        let port = host.port.unwrap_or(DEFAULT_PORT);
        let fast = host.fast.iter().flat_map(|fast| hosts::parse_list(fast).unwrap_or_default());
        let hosts = fast.chain([host.clone()]);
        let names: Vec<_> = hosts.map(|host| (host.name, host.port.unwrap_or(port))).collect();
        let literal =
            |(name, port): &(String, u16)| Some(SocketAddr::new(name.parse().ok()?, *port));
        let literals: Option<Vec<_>> = names.iter().map(literal).collect();
        Self {
            look_up_at: if literals.is_some() {
                meshd_base::clock::NEVER
            } else {
                Instant::default()
            },
            known: literals.unwrap_or_default(),
            names,
            lookup: None,
        }
    }

    /// None until a name has resolved.
    pub(super) fn known(&self) -> &[SocketAddr] {
        &self.known
    }

    /// Known addresses stay in use while a lookup runs or fails: a name server may be down too.
    pub(super) fn refresh(&mut self, now: Instant) -> io::Result<()> {
        if let Some(lookup) = self.lookup.take_if(|lookup| lookup.is_finished()) {
            match lookup.join().unwrap_or_else(|_| Err(io::ErrorKind::Other.into())) {
                Ok(addresses) => self.known = addresses,
                Err(error) if self.known.is_empty() => return Err(error),
                Err(_) => {}
            }
        } else if self.lookup.is_none() && now >= self.look_up_at {
            self.look_up_at = now + LOOKUP_PERIOD;
            let names = self.names.clone();
            self.lookup = std::thread::Builder::new().spawn(move || resolve(&names)).ok();
        }
        Ok(())
    }
}

/// Fails only if no name resolves.
fn resolve(names: &[(String, u16)]) -> io::Result<Vec<SocketAddr>> {
    let (mut addresses, mut failure) = (Vec::new(), None);
    for name in names {
        match name.to_socket_addrs() {
            Ok(found) => addresses.extend(found),
            Err(error) => failure = Some(error),
        }
    }
    failure.filter(|_| addresses.is_empty()).map_or(Ok(addresses), Err)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fast_address_goes_first() {
        let host =
            Host { name: "192.0.2.1".into(), fast: Some("192.0.2.9".into()), ..Host::default() };
        let expected = ["192.0.2.9:7701", "192.0.2.1:7701"].map(|it| it.parse().unwrap());
        assert_eq!(Addresses::new(&host).known(), expected);
    }
}
