//! Whether an address takes a connection from this member, for `mesh doctor`.

use std::io::ErrorKind;
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use meshd_client::impl_call;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(crate) struct Dial(pub String);
impl_call!(Dial as "Dial" => ());

pub(super) fn dial(address: &str) -> Result<()> {
    let resolved = address
        .to_socket_addrs()
        .ok()
        .context("its name does not resolve; put it in /etc/hosts, or its address in the roster")?;
    let mut tries = resolved
        .take(3)
        .map(|address| TcpStream::connect_timeout(&address, Duration::from_secs(2)));
    let first = tries.next().context("its name has no address; put one in the roster")?;
    first.or_else(|error| tries.find_map(Result::ok).ok_or(error)).map(drop).map_err(|error| match error.kind() {
        ErrorKind::ConnectionRefused => anyhow!("nothing listens on {address}; start its daemon, with `mesh up` for one"),
        _ => anyhow!("{address}: {error}; see that the machine is on, and that firewalls let that port through"),
    })
}
