//! When to dial one peer, and at which of its addresses.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::thread::JoinHandle;
use std::time::Duration;

use mesh_core::Instant;
use meshd_base::hosts::{self, DEFAULT_PORT, Host};

/// Short, because a refusal right after a break is how a killed member is found out.
const FIRST_BACKOFF: Duration = Duration::from_micros(250);
const LOOKUP_PERIOD: Duration = Duration::from_secs(2);
/// For a peer that answers but is set up differently, which takes a person to mend.
const AFTER_DISAGREEMENT: Duration = Duration::from_secs(1);

/// How an attempt at one address ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Miss {
    Refused,
    /// This machine has no way there, which says nothing about the peer.
    NoRoute,
    NoAnswer,
    Disagreement,
}

pub(super) struct Dialler {
    /// The fast address, if there is one, and the usual one.
    names: Vec<(String, u16)>,
    addresses: Vec<SocketAddr>,
    /// Name resolution blocks, so it has a thread for as long as it takes.
    lookup: Option<JoinHandle<io::Result<Vec<SocketAddr>>>>,
    look_up_at: Instant,
    /// How far this pass over the addresses has come, and how they answered.
    misses: Vec<Miss>,
    backoff: Duration,
    longest_backoff: Duration,
    pub dial_at: Instant,
}

impl Dialler {
    pub(super) fn new(host: &Host, dead_time: Duration) -> Self {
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
            addresses: literals.unwrap_or_default(),
            names,
            lookup: None,
            misses: Vec::new(),
            backoff: FIRST_BACKOFF,
            longest_backoff: (dead_time / 4).clamp(FIRST_BACKOFF, Duration::from_secs(1)),
            dial_at: Instant::default(),
        }
    }

    /// The address to try now. Without one, the caller reports a miss.
    pub(super) fn address(&mut self, now: Instant) -> io::Result<Option<SocketAddr>> {
        if self.misses.is_empty() {
            self.refresh(now)?;
        }
        Ok(self.addresses.get(self.misses.len()).copied())
    }

    /// Known addresses stay in use while a lookup runs or fails: a name server may be down too.
    fn refresh(&mut self, now: Instant) -> io::Result<()> {
        if let Some(lookup) = self.lookup.take_if(|lookup| lookup.is_finished()) {
            match lookup.join().unwrap_or_else(|_| Err(io::ErrorKind::Other.into())) {
                Ok(addresses) => self.addresses = addresses,
                Err(error) if self.addresses.is_empty() => return Err(error),
                Err(_) => {}
            }
        } else if self.lookup.is_none() && now >= self.look_up_at {
            self.look_up_at = now + LOOKUP_PERIOD;
            let names = self.names.clone();
            self.lookup = std::thread::Builder::new().spawn(move || resolve(&names)).ok();
        }
        Ok(())
    }

    /// Plans the next attempt. Says whether the peer has now refused at every address in reach.
    pub(super) fn missed(&mut self, now: Instant, miss: Miss) -> bool {
        self.misses.push(miss);
        if self.misses.len() < self.addresses.len() {
            self.dial_at = now;
            return false;
        }
        let refused = self.misses.contains(&Miss::Refused)
            && self.misses.iter().all(|miss| matches!(miss, Miss::Refused | Miss::NoRoute));
        // A peer that is not running dials us when it starts, and our dial would only cross its.
        let patience = if refused { 8 * self.longest_backoff } else { self.longest_backoff };
        if refused {
            self.backoff = self.backoff.max(patience / 2);
        }
        let disagrees = self.misses.contains(&Miss::Disagreement);
        self.dial_at =
            now + if disagrees { AFTER_DISAGREEMENT } else { self.backoff.min(patience) };
        self.backoff = (2 * self.backoff).min(patience);
        self.misses.clear();
        refused
    }

    /// A link came up or broke, so past misses no longer count.
    pub(super) fn start_over(&mut self, at: Instant) {
        self.misses.clear();
        (self.backoff, self.dial_at) = (FIRST_BACKOFF, at);
    }

    pub(super) fn shun(&mut self, now: Instant) {
        self.start_over(now + AFTER_DISAGREEMENT);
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
    fn the_fast_address_goes_first_and_only_refusals_all_round_count() {
        let host =
            Host { name: "192.0.2.1".into(), fast: Some("192.0.2.9".into()), ..Host::default() };
        let mut dialler = Dialler::new(&host, Duration::from_secs(1));
        let now = Instant(1);
        for (fast, usual, refused) in [
            (Miss::Refused, Miss::Refused, true),
            (Miss::NoRoute, Miss::Refused, true),
            (Miss::Refused, Miss::NoAnswer, false),
            (Miss::NoRoute, Miss::NoRoute, false),
        ] {
            assert_eq!(dialler.address(now).unwrap(), "192.0.2.9:7701".parse().ok());
            assert!(!dialler.missed(now, fast));
            assert_eq!(dialler.dial_at, now);
            assert_eq!(dialler.address(now).unwrap(), "192.0.2.1:7701".parse().ok());
            assert_eq!(dialler.missed(now, usual), refused);
            assert_eq!(dialler.dial_at - now >= Duration::from_secs(1), refused);
        }
    }
}
