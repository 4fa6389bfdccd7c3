//! What a program is at present: its code and settings, and the versions that it can return to.

use std::io::{Read, Write};
use std::sync::Arc;

use anyhow::{Context, Result};
use meshd_base::random;
use meshd_client::control::frame;
use serde::{Deserialize, Serialize};

use super::backend::{Package, Room, Settings};

/// How many versions back a rollback can go.
const MAX_EARLIER_VERSIONS: usize = 8;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Recipe {
    /// Random, and new with every change. The group's state says which one is in force.
    pub edition: u64,
    /// Set once a member has planned the first edition.
    pub room: Option<Room>,
    /// The last is the current one.
    versions: Vec<Version>,
    latest_number: u32,
    /// One for each version.
    #[serde(skip)]
    packages: Vec<Arc<Package>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Version {
    pub number: u32,
    pub settings: Settings,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Change {
    Set(Vec<(String, String)>),
    /// The package follows it.
    Upgrade(Vec<(String, String)>),
    Rollback,
}

impl Recipe {
    pub(crate) fn new(package: Package, settings: impl Into<Settings>) -> Self {
        Self {
            edition: Self::fresh_edition(),
            room: None,
            versions: vec![Version { number: 1, settings: settings.into() }],
            latest_number: 1,
            packages: vec![package.into()],
        }
    }

    pub(crate) fn fresh_edition() -> u64 {
        (u64::from_le_bytes(random::bytes()) >> 1).max(1)
    }

    pub(super) fn version(&self) -> &Version {
        self.versions.last().expect("there is a current version")
    }

    pub(super) fn package(&self) -> &Package {
        self.packages.last().expect("there is a current version")
    }

    /// Keeps just the settings that the plan used, so that none comes back in a later version.
    pub(super) fn settle(&mut self, settings: Vec<(String, String)>, room: Room) {
        self.versions.last_mut().expect("there is a current version").settings = settings.into();
        self.room.get_or_insert(room.with_headroom());
    }

    /// Every member gets the same from the same recipe. `rest` is what follows the change.
    pub(super) fn changed(&self, edition: u64, change: Change, rest: impl Read) -> Result<Self> {
        let mut next = Self { edition, ..self.clone() };
        let inherited = self.version().settings.given.clone();
        match change {
            Change::Set(given) => {
                next.versions.pop();
                next.versions
                    .push(Version { settings: Settings { given, inherited }, ..*self.version() });
            }
            Change::Upgrade(given) => {
                next.latest_number += 1;
                next.versions.push(Version {
                    number: next.latest_number,
                    settings: Settings { given, inherited },
                });
                next.packages.push(Package::read(rest)?.into());
                let surplus = next.versions.len().saturating_sub(1 + MAX_EARLIER_VERSIONS);
                next.versions.drain(..surplus);
                next.packages.drain(..surplus);
            }
            Change::Rollback => {
                next.versions.pop().filter(|_| self.versions.len() > 1).with_context(|| {
                    format!(
                        "it has no version before {}; give the code to `upgrade`",
                        self.version().number
                    )
                })?;
                next.packages.pop();
            }
        }
        Ok(next)
    }

    /// This one again, in place of the `failed` one that followed it.
    pub(super) fn reinstated(self, failed: &Self) -> Self {
        Self { latest_number: failed.latest_number, ..self }
    }

    pub(crate) fn write(&self, mut to: impl Write) -> std::io::Result<()> {
        frame::write(&mut to, self)?;
        self.packages.iter().try_for_each(|package| package.write(&mut to))
    }

    pub(super) fn read(mut from: impl Read) -> Result<Self> {
        let recipe: Self = frame::read(&mut from)?;
        let packages = recipe.versions.iter().map(|_| Package::read(&mut from).map(Arc::new));
        Ok(Self { packages: packages.collect::<Result<_>>()?, ..recipe })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rollbacks_walk_back_through_the_last_versions_and_numbers_are_not_reused() {
        let mut code = Vec::new();
        Package::built_in("nbody").write(&mut code).unwrap();
        let change = |recipe: &Recipe, change| recipe.changed(1, change, &code[..]);
        let mut recipe = Recipe::new(Package::built_in("kmeans"), Vec::new());
        for _ in 0..10 {
            recipe = change(&recipe, Change::Upgrade(Vec::new())).unwrap();
        }
        for number in (3..=10).rev() {
            recipe = change(&recipe, Change::Rollback).unwrap();
            assert_eq!(recipe.version().number, number);
        }
        assert!(change(&recipe, Change::Rollback).is_err());
        assert_eq!(change(&recipe, Change::Set(Vec::new())).unwrap().version().number, 3);
        assert_eq!(change(&recipe, Change::Upgrade(Vec::new())).unwrap().version().number, 12);
    }
}
