//! What `mesh events --json` prints.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use mesh_core::Instant;
use mesh_core::status::unpad;
use meshd_client::control::protocol::NoteFailure;
use meshd_node::links::Core;
use meshd_node::node::journal::{Cause, Entry, Kind};
use serde::{Deserialize, Serialize};

const KEPT_FAILURES: usize = 32;
const MAX_DETAIL: usize = 512;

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
    /// For a stall that stands for earlier ones too: how many in all, and the longest of them.
    #[serde(default)]
    pub count: Option<u64>,
    #[serde(default)]
    pub longest_us: Option<u64>,
    /// Why a program failed.
    #[serde(default)]
    pub detail: Option<String>,
}

impl Event {
    pub(crate) fn new(now: Instant, entry: &Entry) -> Self {
        let time = (SystemTime::now() - (now - entry.at)).max(SystemTime::UNIX_EPOCH);
        let (duration, repeats) =
            (entry.ended.unwrap_or(now) - entry.began, entry.stall.filter(|stall| stall.count > 1));
        let micros = |time: Duration| u64::try_from(time.as_micros()).unwrap_or(u64::MAX);
        Self {
            time: humantime::format_rfc3339_millis(time).to_string(),
            monotonic_ns: entry.at.0,
            noticed_ns: entry.noticed.map(|at| at.0),
            kind: entry.kind,
            member: entry.member.index(),
            cause: entry.cause,
            duration_us: micros(duration),
            ongoing: entry.ended.is_none(),
            view: entry.view,
            group: entry.stall.map(|stall| unpad(&stall.name).into()),
            round: entry.stall.map(|stall| stall.round.0),
            count: repeats.map(|stall| stall.count),
            longest_us: repeats.map(|stall| micros(stall.longest.max(duration))),
            detail: None,
        }
    }
}

/// The latest failures of programs on this member.
#[derive(Default)]
pub(super) struct Failures(VecDeque<(Entry, NoteFailure)>);

impl Failures {
    pub(super) fn add(&mut self, now: Instant, core: &Core, mut failure: NoteFailure) {
        failure.cause.truncate(failure.cause.floor_char_boundary(MAX_DETAIL));
        let entry = Entry {
            at: now,
            kind: Kind::Failed,
            member: core.config().id,
            cause: Cause::Program,
            view: core.view().map_or(0, |(view, _)| view.number),
            began: now,
            noticed: None,
            ended: Some(now),
            stall: None,
        };
        if self.0.len() == KEPT_FAILURES {
            self.0.pop_front();
        }
        self.0.push_back((entry, failure));
    }

    pub(super) fn events(&self, now: Instant) -> Vec<Event> {
        let event = |(entry, NoteFailure { group, cause }): &(Entry, NoteFailure)| Event {
            group: Some(group.clone()),
            detail: Some(cause.clone()),
            ..Event::new(now, entry)
        };
        self.0.iter().map(event).collect()
    }
}
