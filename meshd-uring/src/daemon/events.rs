//! What `mesh events --json` prints.

use std::time::SystemTime;

use mesh_core::Instant;
use mesh_core::status::unpad;
use meshd_node::node::journal::{Cause, Entry, Kind};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Event {
    /// By the wall clock as it reads now.
    pub time: String,
    pub monotonic_ns: u64,
    /// For a member that left: when this one gave it up, by the same clock.
    pub noticed_ns: Option<u64>,
    pub kind: Kind,
    pub member: usize,
    pub cause: Cause,
    pub duration_us: u64,
    pub ongoing: bool,
    pub view: u64,
    pub group: Option<String>,
    pub round: Option<u64>,
}

impl Event {
    pub(crate) fn new(now: Instant, entry: &Entry) -> Self {
        let time = (SystemTime::now() - (now - entry.at)).max(SystemTime::UNIX_EPOCH);
        Self {
            time: humantime::format_rfc3339_millis(time).to_string(),
            monotonic_ns: entry.at.0,
            noticed_ns: entry.noticed.map(|at| at.0),
            kind: entry.kind,
            member: entry.member.index(),
            cause: entry.cause,
            duration_us: entry.ended.unwrap_or(now).0.saturating_sub(entry.began.0) / 1000,
            ongoing: entry.ended.is_none(),
            view: entry.view,
            group: entry.stall.map(|stall| unpad(&stall.name).into()),
            round: entry.stall.map(|stall| stall.round.0),
        }
    }
}
