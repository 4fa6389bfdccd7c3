//! The environment of a rank or a task: its variables, and its limits.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::sync::Arc;

use mesh_core::job::{Attribute, Edit};
use meshd_client::control::{Grant, Stock};

use super::limits::Limits;

/// These come from the daemon where the process runs. A `*` stands for any ending.
const OF_THE_MEMBER: &[&str] = &[
    "CUDA_DEVICE_ORDER",
    "CUDA_VISIBLE_DEVICES",
    "HOME",
    "HOSTNAME",
    "LOGNAME",
    "NVIDIA_VISIBLE_DEVICES",
    "USER",
    "XDG_RUNTIME_DIR",
];

/// These describe the caller's login or its own coordinator, and would mislead anywhere else.
const OF_THE_LOGIN: &[&str] = &[
    "DBUS_SESSION_BUS_ADDRESS",
    "DISPLAY",
    "HOST",
    "HYDRA_*",
    "KRB5CCNAME",
    "MESH_GRID_*",
    "MESH_SYNC",
    "OLDPWD",
    "OMPI_COMM_WORLD_*",
    "PMI_*",
    "PMIX_*",
    "SLURM_*",
    "SSH_*",
    "STY",
    "TMUX*",
    "TORCHELASTIC_*",
    "WAYLAND_DISPLAY",
    "XAUTHORITY",
    "XDG_SESSION_*",
];

/// Settings that look like those.
const OF_THE_USER: &[&str] = &["PMIX_MCA_*"];

/// Lists the defaults that a rank or a task was given, so that work which it starts gets its own.
const SUGGESTED: &str = "MESH_SUGGESTED";

fn is_among(name: &OsString, patterns: &[&str]) -> bool {
    patterns.iter().any(|pattern| match pattern.strip_suffix('*') {
        Some(start) => name.as_bytes().starts_with(start.as_bytes()),
        None => name == pattern,
    })
}

/// This process's variables, less those that belong to its machine.
pub(crate) fn portable() -> impl Iterator<Item = (OsString, OsString)> {
    let suggested = std::env::var_os(SUGGESTED).unwrap_or_default().into_vec();
    std::env::vars_os().filter(move |(name, value)| {
        let line = [name.as_bytes(), b"=", value.as_bytes()].concat();
        let is_ours =
            name == SUGGESTED || suggested.split(|&byte| byte == b' ').any(|it| it == line);
        !is_ours
            && (is_among(name, OF_THE_USER)
                || !is_among(name, OF_THE_MEMBER) && !is_among(name, OF_THE_LOGIN))
    })
}

/// From each name to its `NAME=value`.
type Variables = BTreeMap<Vec<u8>, Vec<u8>>;

fn variable(name: &[u8], value: &[u8]) -> (Vec<u8>, Vec<u8>) {
    (name.into(), [name, b"=", value].concat())
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Environment {
    /// What it started with. Each rank and task has a clone, and all of those share this.
    base: Arc<Variables>,
    changes: Variables,
    pub(super) limits: Limits,
}

impl Environment {
    fn new(base: Variables) -> Self {
        Self { base: base.into(), ..Self::default() }
    }

    /// This member's own variables, and what `attributes` have of the caller's.
    pub(crate) fn inherit<'a>(attributes: impl Iterator<Item = Attribute<'a>>) -> Self {
        let own = std::env::vars_os().filter(|(name, _)| is_among(name, OF_THE_MEMBER));
        let mut base: Variables =
            own.map(|(name, value)| variable(name.as_bytes(), value.as_bytes())).collect();
        let mut limits = Limits::default();
        for attribute in attributes {
            match attribute {
                Attribute::Variable(Edit::Inherit, name, value) => {
                    base.extend([variable(name, value)])
                }
                other => limits.note(other),
            }
        }
        Self { limits, ..Self::new(base) }
    }

    pub(crate) fn of_this_process() -> Self {
        let all = std::env::vars_os();
        Self::new(all.map(|(name, value)| variable(name.as_bytes(), value.as_bytes())).collect())
    }

    /// From what `env -0` prints.
    pub(super) fn parse(listing: &[u8]) -> Self {
        let split = |entry: &[u8]| {
            let equals = entry.iter().position(|&byte| byte == b'=')?;
            Some((entry[..equals].into(), entry.into()))
        };
        Self::new(listing.split(|&byte| byte == 0).filter_map(split).collect())
    }

    pub(crate) fn get(&self, name: &str) -> Option<&[u8]> {
        self.get_bytes(name.as_bytes())
    }

    fn get_bytes(&self, name: &[u8]) -> Option<&[u8]> {
        self.changes.get(name).or_else(|| self.base.get(name)).map(|it| &it[name.len() + 1..])
    }

    pub(crate) fn set(&mut self, name: &str, value: impl ToString) {
        self.set_bytes(name, value.to_string().as_bytes());
    }

    pub(crate) fn set_bytes(&mut self, name: &str, value: &[u8]) {
        self.changes.extend([variable(name.as_bytes(), value)]);
    }

    pub(crate) fn set_path(&mut self, name: &str, path: impl AsRef<std::ffi::OsStr>) {
        self.set_bytes(name, path.as_ref().as_bytes());
    }

    pub(crate) fn remove(&mut self, names: &[&str]) {
        for name in names {
            self.changes.remove(name.as_bytes());
            if self.base.contains_key(name.as_bytes()) {
                Arc::make_mut(&mut self.base).remove(name.as_bytes());
            }
        }
    }

    /// Unless the user has set it.
    pub(crate) fn suggest(&mut self, name: &str, value: impl ToString) {
        if self.get(name).is_none() {
            let (value, earlier) = (value.to_string(), self.get(SUGGESTED).unwrap_or_default());
            let listed = [earlier, format!(" {name}={value}").as_bytes()].concat();
            self.set_bytes(SUGGESTED, listed.trim_ascii_start());
            self.set(name, value);
        }
    }

    /// What every rank and task is told of its member.
    pub(crate) fn place(&mut self, daemon_dir: &std::path::Path, stock: &Stock, grant: &Grant) {
        self.set_path("MESH_DIR", daemon_dir);
        self.set("MESH_MEMBER", stock.member);
        // Into a pipe, Python would hold its output back, and lose it if killed.
        self.suggest("PYTHONUNBUFFERED", 1);
        // `torch.compile` would keep its cache in `TMPDIR`, which goes with the work.
        if let Some(state_dir) = stock.state_dir.to_str() {
            self.suggest("TORCHINDUCTOR_CACHE_DIR", format!("{state_dir}/torchinductor"));
        }
        if !stock.gpus.is_empty() {
            let ids: Vec<_> = grant.gpus.iter().map(|gpu| gpu.id.as_str()).collect();
            self.set("CUDA_VISIBLE_DEVICES", ids.join(","));
        }
    }

    /// Makes the edits that the user asked for, which have the last word.
    pub(crate) fn edit<'a>(&mut self, attributes: impl Iterator<Item = Attribute<'a>>) {
        for attribute in attributes {
            if let Attribute::Variable(edit, name, value) = attribute
                && edit != Edit::Inherit
            {
                let new = edit.apply(self.get_bytes(name).unwrap_or_default(), value).concat();
                self.changes.extend([variable(name, &new)]);
            }
        }
    }

    /// So that its clones share the changes so far.
    pub(crate) fn merge_changes(&mut self) {
        Arc::make_mut(&mut self.base).append(&mut self.changes);
    }

    /// Each as `NAME=value`.
    pub(super) fn variables(&self) -> impl Iterator<Item = &[u8]> {
        let unchanged = self.base.iter().filter(|(name, _)| !self.changes.contains_key(*name));
        unchanged.chain(&self.changes).map(|(_, variable)| &variable[..])
    }
}
