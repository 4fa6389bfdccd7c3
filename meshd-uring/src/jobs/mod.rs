//! Launched jobs. A coordinator leads an agent on each of the job's members, and the agent starts and
//! ends the ranks there. The coordinator is `mesh run` itself, or a process of the [`steward`]'s.

pub(crate) mod agent;
pub(crate) mod coordinator;
pub(crate) mod drain;
pub(crate) mod folder;
pub(crate) mod logs;
pub(crate) mod protocol;
pub(crate) mod record;
pub(crate) mod requests;
mod spool;
pub(crate) mod steward;

use mesh_core::job::{Place, Rank};
use nix::sys::signal::Signal;

type Namespace = mesh_core::job::Namespace<Vec<Place>, String>;

/// Such as `rank 3` or `ranks 0-2,7`. They ascend.
pub(crate) fn list_ranks(ranks: impl IntoIterator<Item = Rank>) -> String {
    let ranks: Vec<_> = ranks.into_iter().map(|rank| rank.0).collect();
    format!(
        "rank{} {}",
        if ranks.len() == 1 { "" } else { "s" },
        meshd_base::user_text::ranges(&ranks)
    )
}

/// These end a job. Any other is only passed on to its ranks.
pub(crate) const ENDINGS: [Signal; 5] =
    [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT, Signal::SIGKILL];

/// Whether it has the shape of a job's id.
pub(crate) fn is_id(word: &str) -> bool {
    word.len() == 8 && word.bytes().all(|it| it.is_ascii_hexdigit())
}

#[test]
fn the_messages_are_as_released() {
    golden::check(
        "jobs.txt",
        &[
            ("order to an agent", golden::message::<protocol::Order>),
            ("report of an agent", golden::message::<protocol::Report>),
            ("survey", golden::message::<requests::JobList>),
            ("record, also stored as record.json", golden::message::<record::Record>),
            ("piece of a log", golden::message::<Option<(crate::exec::Stream, usize)>>),
        ],
    );
}
