//! What a fleet is started with, and how that differs from what it was started with.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use meshd_base::hosts::Host;
use serde::{Deserialize, Serialize};

/// In the daemon's directory.
const RECORD: &str = "up.json";
/// These two are in its state directory.
pub(super) const KEY: &str = "fleet.key";
pub(super) const HOSTFILE: &str = "hosts";

/// What must be the same on all.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Plan {
    pub hostfile: String,
    pub key: [u8; 32],
    pub flags: Vec<String>,
    pub dir: Option<OsString>,
    pub state_dir: Option<OsString>,
}

/// A plan without its secrets, which `setup=` may have too.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Terms {
    addresses: Vec<String>,
    hostfile_hash: String,
    key_hash: String,
    pub flags: Vec<String>,
}

/// Of the daemon that was last started in a directory. The next release reads it too.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Record {
    pub address: String,
    pub pid: u32,
    pub terms: Terms,
    pub build: String,
    pub state_dir: Option<OsString>,
}

pub(super) fn hash(bytes: &[u8]) -> String {
    hex::encode(&ring::digest::digest(&ring::digest::SHA256, bytes).as_ref()[..8])
}

impl Terms {
    pub(super) fn new(plan: &Plan, hosts: &[Host]) -> Self {
        let state_dir = plan.state_dir.iter().map(|dir| format!("--state-dir={}", dir.display()));
        Self {
            addresses: hosts.iter().map(Host::to_string).collect(),
            hostfile_hash: hash(plan.hostfile.as_bytes()),
            key_hash: hash(&plan.key),
            flags: plan.flags.iter().cloned().chain(state_dir).collect(),
        }
    }

    pub(super) fn changes_from(&self, old: &Self) -> Vec<String> {
        let only_in = |these: &[String], those: &[String], what: &str| -> Vec<String> {
            these.iter().filter(|it| !those.contains(it)).map(|it| format!("{it} {what}")).collect()
        };
        let differences =
            |new, old| [only_in(new, old, "is new"), only_in(old, new, "is left out")].concat();
        let mut changes = differences(&self.addresses, &old.addresses);
        let place = |terms: &Self, host| terms.addresses.iter().position(|it| it == host);
        if self
            .addresses
            .iter()
            .any(|host| place(old, host).is_some_and(|was| Some(was) != place(self, host)))
        {
            changes.push("hosts get other ids, and so do their batches".into());
        } else if changes.is_empty() && self.hostfile_hash != old.hostfile_hash {
            changes.push("a host has other options".into());
        }
        changes.extend((self.key_hash != old.key_hash).then(|| "the key is another".into()));
        changes.extend(differences(&self.flags, &old.flags));
        changes
    }
}

impl Record {
    pub(super) fn read(dir: &Path) -> Self {
        let json = fs::read(dir.join(RECORD)).unwrap_or_default();
        serde_json::from_slice(&json).unwrap_or_default()
    }

    pub(super) fn write(&self, dir: &Path) -> Result<()> {
        Ok(fs::write(dir.join(RECORD), serde_json::to_vec(self)?)?)
    }

    /// The arguments of `mesh up` that repair its fleet.
    pub(super) fn arguments(&self) -> Option<String> {
        let state = PathBuf::from(self.state_dir.as_ref()?);
        let files = format!("--hostfile {:?} --key {:?}", state.join(HOSTFILE), state.join(KEY));
        Some([&[files], &self.terms.flags[..]].concat().join(" "))
    }
}

#[test]
fn each_change_is_named() {
    let terms = |hostfile: &str, key, flags: &[&str]| {
        let flags = flags.iter().map(ToString::to_string).collect();
        let plan = Plan { hostfile: hostfile.into(), key: [key; 32], flags, ..Plan::default() };
        Terms::new(&plan, &meshd_base::hosts::parse_file(hostfile).unwrap())
    };
    let old = terms("a\nb", 0, &["--slots=1"]);
    for (new, changes) in [
        (old.clone(), ""),
        (terms("a\nc", 0, &["--slots=1"]), "c is new, b is left out"),
        (terms("b\na", 0, &["--slots=1"]), "hosts get other ids, and so do their batches"),
        (terms("a\nb slots=2", 0, &["--slots=1"]), "a host has other options"),
        (terms("a\nb", 1, &[]), "the key is another, --slots=1 is left out"),
    ] {
        assert_eq!(new.changes_from(&old).join(", "), changes);
    }
}
