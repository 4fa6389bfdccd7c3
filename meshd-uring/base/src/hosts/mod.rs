//! Host lists and hostfiles, as Slurm, Open MPI and MPICH users write them.

mod address;
mod file;
mod line;
mod ranges;

use std::fmt;
use std::net::Ipv4Addr;

use anyhow::{Result, bail, ensure};

use crate::user_text::excerpt;
pub use address::is_member_id;
use address::{Address, Suffix};

pub use file::{parse as parse_file, read_file};

pub const DEFAULT_PORT: u16 = 7701;

/// The most hosts that a list or a file may expand to.
pub(crate) const MAX_HOSTS: usize = 1 << 16;

const EMPTY: &str = "the host list is empty; write it like gpu[01-04],login";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Host {
    /// A host name or an IP address, without brackets.
    pub name: String,
    pub port: Option<u16>,
    pub slots: Option<u32>,
    /// The host's address on the fast network: `host[:port]`, as in a list.
    pub fast: Option<String>,
    pub role: Role,
    pub setup: Option<String>,
    /// Who `mesh up` logs in as. The members are not told.
    pub user: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Member,
    Witness,
    Nonvoter,
}

impl Host {
    /// As a hostfile has it, but for the user.
    pub fn line(&self) -> String {
        let quoted = |text: &String| text.replace('\\', "\\\\").replace('"', "\\\"");
        let options = [
            self.slots.map(|slots| format!(" slots={slots}")),
            self.fast.as_ref().map(|fast| format!(" fast={fast}")),
            (self.role != Role::Member).then(|| format!(" role={:?}", self.role).to_lowercase()),
            self.setup.as_ref().map(|setup| format!(" setup=\"{}\"", quoted(setup))),
        ];
        self.to_string() + &options.into_iter().flatten().collect::<String>()
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            None => f.write_str(&self.name),
            Some(port) if self.name.contains(':') => write!(f, "[{}]:{port}", self.name),
            Some(port) => write!(f, "{}:{port}", self.name),
        }
    }
}

/// Expands `host[:port],...` into at least one host. Order and repeats are kept, as Slurm does.
pub fn parse_list(list: &str) -> Result<Vec<Host>> {
    let hosts = ranges::expand(list)?.map(|text| {
        let Address { user, name, suffix } = address::parse(&text)?;
        let port = match suffix {
            Suffix::None => None,
            Suffix::Port(port) => Some(port),
            Suffix::Slots(slots) => bail!(
                "{} looks like a slot count; give a port from {} up, or slots={slots} in a hostfile",
                excerpt(&text),
                address::FIRST_PORT
            ),
        };
        Ok(Host { user, name, port, ..Host::default() })
    });
    let hosts = hosts.collect::<Result<Vec<_>>>()?;
    ensure!(!hosts.is_empty(), EMPTY);
    Ok(hosts)
}

/// A list in which `host:4` and repeats give slots, as in a hostfile.
pub fn parse_with_slots(list: &str) -> Result<Vec<Host>> {
    let hosts = ranges::expand(list)?.collect::<Vec<_>>();
    ensure!(!hosts.is_empty(), EMPTY);
    file::parse(&hosts.join("\n")).map_err(|error| anyhow::anyhow!("{}", error.root_cause()))
}

pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// One of the names may lack its domain.
pub fn same_machine(first: &str, second: &str) -> bool {
    let shortens = |long: &str, short: &str| {
        let label = long.split_once('.').filter(|_| long.parse::<Ipv4Addr>().is_err());
        label.is_some_and(|(label, _)| label.eq_ignore_ascii_case(short))
    };
    first.eq_ignore_ascii_case(second) || shortens(first, second) || shortens(second, first)
}

#[cfg(test)]
mod tests;
