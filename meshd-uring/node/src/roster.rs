//! The hosts of a fleet. A member's id is its position.

use std::net::{ToSocketAddrs, UdpSocket};
use std::path::Path;
use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use mesh_core::limits::MAX_MEMBERS;
use mesh_core::{MemberId, MemberSet};
use meshd_base::Error;
use meshd_base::hosts::{self, DEFAULT_PORT, Host, Role, hostname, same_machine};

/// The members of a fleet, in the same order on all of them.
///
/// It parses from `host[:port],...` with Slurm's ranges. The default is a fleet of one.
#[derive(Clone, Debug)]
pub struct Roster {
    hosts: Vec<Host>,
}

impl Roster {
    /// Reads a hostfile.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        hosts::read_file(path.as_ref()).and_then(Self::new).map_err(Error::setup)
    }

    #[doc(hidden)]
    pub fn new(mut hosts: Vec<Host>) -> Result<Self> {
        ensure!(
            hosts.len() <= MAX_MEMBERS,
            "the roster has {} hosts, and a fleet has at most {MAX_MEMBERS} (MAX_MEMBERS)",
            hosts.len()
        );
        ensure!(
            hosts.iter().any(|host| host.role != Role::Nonvoter),
            "no host votes; take role=nonvoter off at least one"
        );
        for host in &mut hosts {
            let mut names = [Some(&host.name), host.fast.as_ref()].into_iter().flatten();
            ensure!(
                !names.any(|name| hosts::is_member_id(name)),
                "{host} has a bare number for an address; give a name or an IP address"
            );
            host.port.get_or_insert(DEFAULT_PORT);
        }
        for (index, host) in hosts.iter().enumerate() {
            let same = |other: &Host| {
                other.name.eq_ignore_ascii_case(&host.name) && other.port == host.port
            };
            ensure!(
                !hosts[..index].iter().any(same),
                "{host} is in the roster twice; remove one, or give each its own port"
            );
        }
        Ok(Self { hosts })
    }

    /// All of its members.
    pub fn members(&self) -> MemberSet {
        MemberSet::first(self.hosts.len())
    }

    #[doc(hidden)]
    pub fn host(&self, member: MemberId) -> &Host {
        &self.hosts[member.index()]
    }

    #[doc(hidden)]
    pub fn nonvoters(&self) -> MemberSet {
        self.members().filter(|member| self.host(member).role == Role::Nonvoter)
    }

    /// The member with the id `given`, or else the only one that is this machine.
    pub(crate) fn identify(&self, given: Option<usize>) -> Result<MemberId> {
        let last = self.hosts.len() - 1;
        if let Some(id) = given.or((last == 0).then_some(0)) {
            let member = MemberId::new(id).filter(|_| id <= last);
            let Some(member) = member else {
                bail!("there is no member {id} in the roster; give an --id from 0 to {last}")
            };
            return Ok(member);
        }
        let hostname = hostname();
        let mut here = self.members().filter(|id| same_machine(&self.host(id).name, &hostname));
        if here.len() != 1 {
            here = self.with_a_local_address();
        }
        match (here.lowest(), here.len()) {
            (Some(member), 1) => Ok(member),
            (None, _) => {
                bail!("this machine, {hostname}, is not in the roster; add it, or give --id")
            }
            _ => bail!("members {here} are all on this machine; choose one with --id"),
        }
    }

    /// All lookups run at once, since each may take seconds to fail.
    #[doc(hidden)]
    pub fn with_a_local_address(&self) -> MemberSet {
        let is_local = |host: &Host| {
            let addresses = (host.name.as_str(), 0).to_socket_addrs();
            addresses.is_ok_and(|mut all| all.any(|address| UdpSocket::bind(address).is_ok()))
        };
        let found = meshd_base::threads::each(self.hosts.iter(), is_local);
        self.members().iter().zip(found).filter_map(|(id, found)| found.then_some(id)).collect()
    }
}

impl Default for Roster {
    fn default() -> Self {
        "localhost".parse().expect("a valid list")
    }
}

impl FromStr for Roster {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self, Error> {
        hosts::parse_list(list).and_then(Self::new).map_err(Error::setup)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn identify(list: &str, id: Option<usize>) -> Result<usize, String> {
        let roster: Roster = list.parse().map_err(|error: Error| error.to_string())?;
        roster.identify(id).map(MemberId::index).map_err(|error| error.to_string())
    }

    #[test]
    fn a_member_finds_itself_by_name_or_address() {
        assert_eq!(identify("240.0.0.1,127.0.0.1,240.0.0.2", None), Ok(1));
        assert_eq!(identify(&format!("240.0.0.1,240.0.0.2,{}", hostname()), None), Ok(2));
        assert!(same_machine("GPU01.lab", "gpu01") && !same_machine("gpu01.lab", "gpu01.home"));
    }

    #[test]
    fn a_roster_that_cannot_work_is_refused() {
        for (list, id, cause) in [
            ("240.0.0.[1-2]", None, "not in the roster"),
            ("127.0.0.1:[7701-7702]", None, "members 0,1 are all on this machine"),
            ("a,b", Some(2), "from 0 to 1"),
            ("a,b,A:7701", Some(0), "twice"),
            ("a,4", Some(0), "bare number"),
            ("n[1-65]", Some(0), "MAX_MEMBERS"),
        ] {
            assert!(identify(list, id).unwrap_err().contains(cause), "{list}");
        }
    }
}
