//! What a node is started with.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use mesh_core::status::{BACKEND_CPU, pad};
use mesh_core::{Capabilities, Quorum};
use meshd_base::hosts;

use super::Poll;
use crate::secure::aegis;
use crate::{Io, Key, Roster};

/// How a member's rounds may travel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// Through shared memory to peers on its own host, and over TCP to the rest.
    #[default]
    Auto,
    /// Over TCP to all.
    Tcp,
}

/// A member's place in its fleet. The default is a fleet of one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The same on all members.
    pub roster: Roster,
    /// This member's position in the roster. Without it, the node finds its machine there.
    pub id: Option<usize>,
    /// The same on all members. A fleet of one needs none.
    pub key: Option<Key>,
    /// Where to keep a status block, as `DIR/status`.
    pub dir: Option<PathBuf>,
    /// How long a peer may be silent before it leaves the view: from 5 ms to an hour.
    pub dead_time: Duration,
    /// The same on all members.
    pub quorum: Quorum,
    /// How to wait.
    pub poll: Poll,
    /// Sends the parts of rounds unprotected, to the peers that set this too.
    pub plain_rounds: bool,
    /// io_uring or epoll. Members may differ in this.
    pub io: Io,
    /// Members may differ in this too.
    pub transport: Transport,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            roster: Roster::default(),
            id: None,
            key: None,
            dir: None,
            dead_time: Duration::from_secs(1),
            quorum: Quorum::Majority,
            poll: Poll::Adaptive,
            plain_rounds: false,
            io: Io::Auto,
            transport: Transport::Auto,
        }
    }
}

impl Config {
    /// Member `id` of `roster`, with the defaults.
    pub fn new(roster: Roster, id: usize, key: Key) -> Self {
        Self { roster, id: Some(id), key: Some(key), ..Self::default() }
    }

    /// With the profile of a member that runs no programs.
    #[doc(hidden)]
    pub fn for_core(&self) -> Result<mesh_core::Config> {
        check_dead_time(self.dead_time)?;
        let members = self.roster.members().len();
        ensure!(
            self.key.is_some() || members == 1,
            "a fleet of {members} needs a key; make one with `mesh keygen FILE`, and give it to all"
        );
        let mut config = mesh_core::Config::new(self.roster.identify(self.id)?, members);
        config.nonvoters = self.roster.nonvoters();
        (config.quorum, config.dead_time) = (self.quorum, self.dead_time);
        config.profile.backend = BACKEND_CPU;
        config.profile.arch = pad(std::env::consts::ARCH);
        config.profile.host = pad(&hosts::hostname());
        config.capabilities = Capabilities::STEADY_GROUPS | aegis::capabilities();
        if self.transport == Transport::Auto {
            config.capabilities = config.capabilities | Capabilities::SHARED_MEMORY;
        }
        Ok(config)
    }
}

pub fn check_dead_time(time: Duration) -> Result<()> {
    let allowed = Duration::from_millis(5)..=Duration::from_secs(3600);
    ensure!(allowed.contains(&time), "a dead time of {time:?} is out of range; choose 5ms to 1h");
    Ok(())
}
