//! Helper processes that others reach by name. The daemon only passes each visitor's socket on.

use std::collections::VecDeque;

use anyhow::{Result, anyhow, ensure};
use meshd_client::control::call::Call;
use meshd_client::control::protocol::Serve;
use meshd_client::control::{Presence, frame};
use meshd_node::ring::Socket;

use super::Daemon;
use super::clients::{Client, Purpose};

const REMEMBERED: usize = 256;

/// The latest names that were given up for good. A member that missed a program's stop learns of
/// it from these.
#[derive(Default)]
pub(super) struct Retired(VecDeque<String>);

impl Retired {
    pub(super) fn add(&mut self, name: String) {
        self.0.truncate(REMEMBERED - 1);
        self.0.push_front(name);
    }
}

fn named(clients: &[Option<Client>]) -> impl Iterator<Item = (&String, &Socket)> {
    clients.iter().flatten().filter_map(|Client { socket, purpose }| match purpose {
        Purpose::Named(name) => Some((name, socket)),
        _ => None,
    })
}

impl Daemon {
    pub(super) fn names(&self) -> Vec<String> {
        named(&self.clients).map(|(name, _)| name.clone()).collect()
    }

    pub(super) fn register(&mut self, socket: &Socket, name: String) -> Result<Purpose> {
        ensure!(named(&self.clients).all(|(taken, _)| *taken != name), "{name} is running here");
        // Not through the ring, which a first visitor could overtake.
        Serve::reply_at_once(self.engine.links.ring.fd(socket), &(), None)?;
        Ok(Purpose::Named(name))
    }

    pub(super) fn introduce(&mut self, visitor: &Socket, name: &String) -> Result<Presence> {
        if self.retired.0.contains(name) {
            return Ok(Presence::Retired);
        }
        let Some((_, helper)) = named(&self.clients).find(|(other, _)| *other == name) else {
            return Ok(Presence::Absent);
        };
        let ring = &mut self.engine.links.ring;
        let visitor = ring.fd(visitor).try_clone_to_owned()?;
        frame::send(ring.fd(helper), &(), Some(&visitor))
            .map_err(|_| anyhow!("{name} takes no visitors; see whether its process is stopped"))?;
        Ok(Presence::Here)
    }
}
