//! Launched jobs. A launcher, which is `mesh run` itself, leads a shepherd on each of the job's
//! members, and a shepherd stands over the ranks there.

pub(crate) mod folder;
pub(crate) mod launcher;
mod protocol;
pub(crate) mod record;
pub(crate) mod shepherd;

use mesh_core::job::{Place, Rank};

type Namespace = mesh_core::job::Namespace<Vec<Place>, String>;

/// Such as `rank 3` or `ranks 0-2,7`. They ascend.
pub(crate) fn list_ranks(ranks: impl IntoIterator<Item = Rank>) -> String {
    let ranks: Vec<_> = ranks.into_iter().map(|rank| rank.0).collect();
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, crate::user_text::ranges(&ranks))
}
