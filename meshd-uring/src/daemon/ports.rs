//! This member's ports. The daemon names them and hands out their ends, and moves no record.

use std::os::fd::OwnedFd;
use std::rc::Rc;

use anyhow::{Result, bail, ensure};
use meshd_client::control::PortStatus;
use meshd_client::control::call::Call;
use meshd_client::control::protocol::{OpenPort, PortRefusal};
use meshd_client::port::{Ring, check_name};
use meshd_node::ring::Socket;

use super::Daemon;
use super::clients::Purpose;

struct Port {
    name: String,
    ring: Ring,
    file: OwnedFd,
    maker_writes: bool,
}

/// A client's hold on one end. The port closes with its maker's.
pub(super) struct PortEnd {
    port: Rc<Port>,
    is_makers: bool,
}

impl Drop for PortEnd {
    fn drop(&mut self) {
        if self.is_makers {
            self.port.ring.close();
        }
    }
}

impl Daemon {
    fn ports(&self) -> impl Iterator<Item = &Rc<Port>> {
        self.clients.iter().flatten().filter_map(|client| match &client.purpose {
            Purpose::Port(end) if end.is_makers => Some(&end.port),
            _ => None,
        })
    }

    pub(super) fn port_statuses(&self) -> Vec<PortStatus> {
        let status = |port: &Rc<Port>| PortStatus {
            name: port.name.clone(),
            direction: if port.maker_writes { "out" } else { "in" }.into(),
            connected: Rc::strong_count(port) > 1,
            shape: port.ring.shape(),
            counts: port.ring.counts(),
        };
        self.ports().map(status).collect()
    }

    pub(super) fn give_port(
        &mut self,
        socket: &Socket,
        OpenPort { name, writes, shape }: OpenPort,
    ) -> Result<Purpose> {
        check_name(&name)?;
        let existing = self.ports().find(|port| port.name == name);
        let port = match (existing, shape) {
            (Some(_), Some(_)) => bail!("a port is called {name} already; choose another name"),
            (None, None) => {
                // The first release's clients know it by these words.
                let why = format!("no port is called {name}; see `mesh port list`");
                self.write(socket, |to| OpenPort::refuse_as(to, PortRefusal::NoSuchPort, why));
                return Ok(Purpose::Answered);
            }
            (None, Some(shape)) => {
                let (ring, file) = Ring::create(shape)?;
                Rc::new(Port { name, ring, file, maker_writes: writes })
            }
            (Some(port), None) => {
                let (theirs, ours) =
                    if port.maker_writes { ("out", "read") } else { ("in", "write") };
                ensure!(
                    writes != port.maker_writes,
                    "{name} is an {theirs} port; {ours} it instead"
                );
                ensure!(
                    Rc::strong_count(port) == 1,
                    "another process has that end of {name}; end it first"
                );
                Rc::clone(port)
            }
        };
        // If the client has gone, the next receive says so.
        let _ = OpenPort::reply_at_once(self.engine.links.ring.fd(socket), &(), Some(&port.file));
        Ok(Purpose::Port(PortEnd { port, is_makers: shape.is_some() }))
    }
}
