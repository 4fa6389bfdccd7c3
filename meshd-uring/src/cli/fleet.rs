//! The fleet that a command works on.

use std::path::PathBuf;

use anyhow::Result;
use meshd_base::run_dir;
use meshd_client::control::{Daemon, Daemons, Status};

use super::daemon::usual_state_dir;
use super::local::{self, PrivateFleet};
use super::settings::Settings;
use crate::jobs::coordinator::Caller;

/// Which fleet the user means. A private one starts only once the command reaches for it.
pub(super) struct Target {
    pub dir: PathBuf,
    pub local: Option<usize>,
}

pub(super) struct Fleet {
    pub daemons: Daemons,
    _private: Option<PrivateFleet>,
}

impl Target {
    /// The rank or task of this fleet that has started us.
    pub(super) fn caller(&self) -> Option<Caller> {
        let is_its_fleet =
            self.local.is_none() && run_dir::from_environment()?.starts_with(&self.dir);
        Caller::from_environment().filter(|_| is_its_fleet)
    }

    pub(super) fn reach(&self) -> Result<Fleet> {
        self.reach_with(&Settings::default())
    }

    /// `settings` are for a private fleet's daemons.
    pub(super) fn reach_with(&self, settings: &Settings) -> Result<Fleet> {
        let (private, all) = match self.local {
            Some(count) => {
                PrivateFleet::start(count, settings).map(|(fleet, all)| (Some(fleet), all))?
            }
            None => (None, local::lasting(&self.dir)),
        };
        Ok(Fleet { daemons: Daemons::new(all, private.is_some()), _private: private })
    }
}

impl Fleet {
    /// Where mesh keeps its own files on this machine.
    pub(super) fn own_directories(&self) -> Result<Vec<PathBuf>> {
        let of_daemon =
            |daemon: &Daemon| Ok([daemon.dir.clone(), daemon.stock()?.state_dir.into()]);
        Ok(self.daemons.ask(of_daemon)?.into_iter().chain([usual_state_dir()]).collect())
    }
}

/// A listing of `what` is short of these.
pub(super) fn note_absent(status: &Status, what: &str) {
    let absent: Vec<_> =
        status.members.iter().filter(|it| !status.is_present(it)).map(|it| it.label()).collect();
    if !absent.is_empty() {
        super::note(&format!(
            "mesh: any {what} of absent members are left out: {}",
            absent.join(", ")
        ));
    }
}
