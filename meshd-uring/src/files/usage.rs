//! What takes the room in a member's state directory, and freeing it. `mesh gc` decides what goes.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use meshd_base::run_dir;
use meshd_client::impl_call;
use serde::{Deserialize, Serialize};

use super::store::{self, Held, Store};
use super::trees::{self, Place};
use super::walk::{remove_tree, size_of_tree};
use super::{aside, hashes, layer, partial};

#[derive(Serialize)]
pub(crate) struct Survey;
impl_call!(Survey as "Files" / "Survey" => Option<Usage>);

#[derive(Serialize, Deserialize)]
pub(crate) enum Usage {
    Hold(Held),
    Place {
        name: String,
        source: String,
        /// The bytes of its idle trees that are as they were sent, and those that are not.
        sent: u64,
        written: u64,
        /// The bytes of the trees in use, if there are any.
        in_use: Option<u64>,
    },
    /// Files that gave way to others.
    Replaced {
        name: String,
        size: u64,
    },
    /// Transfers that broke off, and remembered hashes.
    Leftovers(u64),
    /// Anything else in the state directory.
    Other {
        name: String,
        size: u64,
    },
    /// Holds share contents, so this is no sum of the others.
    Total(u64),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Free {
    /// What is as it was sent, or with `wholly` all of its idle trees.
    Place {
        name: String,
        wholly: bool,
    },
    Replaced(String),
    Leftovers,
}
impl_call!(Free as "Files" / "Free" => ());

fn entries(directory: &Path) -> Vec<(String, PathBuf)> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut entries: Vec<_> =
        entries.map(|it| (it.file_name().to_string_lossy().into(), it.path())).collect();
    entries.sort();
    entries
}

pub(super) fn survey(state_dir: &Path, store: Option<Store>) -> Result<Vec<Usage>> {
    let (mut all, mut partials) = (Vec::new(), 0);
    if let Some(store) = store {
        all.extend(store.holds("")?.into_iter().map(Usage::Hold));
        partials =
            partial::abandoned(&store.large_directory()).map(|(it, _)| size_of_tree(&it)).sum();
    }
    for (name, _) in entries(&state_dir.join(run_dir::COPIES)) {
        all.push(survey_place(&Place::lock(state_dir, &name)?, name)?);
    }
    for (name, path) in entries(&state_dir.join(aside::DIRECTORY)) {
        all.push(Usage::Replaced { name, size: size_of_tree(&path) });
    }
    let store = store::directory(state_dir);
    all.push(Usage::Leftovers(partials + size_of_tree(&store.join(hashes::DIRECTORY))));
    for (name, path) in entries(state_dir) {
        if path != store && ![run_dir::COPIES, aside::DIRECTORY].contains(&&*name) {
            all.push(Usage::Other { name, size: size_of_tree(&path) });
        }
    }
    all.push(Usage::Total(partials + size_of_tree(state_dir)));
    Ok(all)
}

fn survey_place(place: &Place<'_>, name: String) -> Result<Usage> {
    let (mut sent, mut written, mut in_use) = (0, 0, None);
    for root in place.roots()? {
        let size = size_of_tree(&root);
        if Place::is_idle(&root) {
            let writes = place.open(&root).and_then(|mut tree| layer::writes(&mut tree));
            // Ranks may have left more there than can be listed.
            let own = writes.map_or(size, |all| {
                all.iter().filter_map(|it| Some(it.entry.kind.file()?.len)).sum()
            });
            (sent, written) = (sent + size.saturating_sub(own), written + own);
        } else {
            *in_use.get_or_insert(0) += size;
        }
    }
    let source = fs::read_to_string(place.path.join(trees::SOURCE)).unwrap_or_default();
    Ok(Usage::Place { name, source, sent, written, in_use })
}

pub(super) fn free(state_dir: &Path, request: &Free) -> Result<()> {
    let find = |directory: &str, name: &str| {
        let found = entries(&state_dir.join(directory)).into_iter().find(|(it, _)| it == name);
        found.with_context(|| format!("{name:?} has gone meanwhile"))
    };
    match request {
        Free::Place { name, wholly } => {
            find(run_dir::COPIES, name)?;
            Place::lock(state_dir, name)?.strip(*wholly)?;
        }
        Free::Replaced(name) => remove_tree(&find(aside::DIRECTORY, name)?.1),
        Free::Leftovers => {
            remove_tree(&store::directory(state_dir).join(hashes::DIRECTORY));
            if Store::exists(state_dir) {
                partial::remove_abandoned(&Store::open(state_dir)?.large_directory());
            }
        }
    }
    Ok(())
}
