//! What `mesh events --json` prints.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use mesh_core::status::unpad;
use mesh_core::{Instant, MemberId};
use meshd_client::control::protocol::NoteFailure;
use meshd_node::links::Core;
use meshd_node::node::journal::{Cause, Entry, Kind};
use serde::{Deserialize, Serialize};

/// Of each kind.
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
    /// The one that was lost or late, in a group of ranks.
    #[serde(default)]
    pub rank: Option<u32>,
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
            rank: None,
        }
    }
}

/// A rank was lost, or has held others up.
pub(super) struct RankEvent {
    pub group: String,
    pub rank: u32,
    pub member: u8,
    pub late_since: Option<Instant>,
}

/// What an entry of the journal has no room for.
#[derive(Clone)]
struct Failure {
    entry: Entry,
    group: String,
    detail: Option<String>,
    rank: Option<u32>,
}

impl Failure {
    fn new(now: Instant, core: &Core, (kind, cause): (Kind, Cause), group: String) -> Self {
        let entry = Entry {
            at: now,
            kind,
            member: core.config().id,
            cause,
            view: core.view().map_or(0, |(view, _)| view.number),
            began: now,
            noticed: None,
            ended: Some(now),
            stall: None,
        };
        Self { entry, group, detail: None, rank: None }
    }

    fn of_rank(now: Instant, core: &Core, event: RankEvent) -> Self {
        let RankEvent { group, rank, member, late_since } = event;
        let what = late_since.map_or((Kind::Left, Cause::Died), |_| (Kind::Stall, Cause::Late));
        let mut this = Self { rank: Some(rank), ..Self::new(now, core, what, group) };
        let began = late_since.unwrap_or(now);
        let member = MemberId::new(member.into()).unwrap_or(this.entry.member);
        this.entry = Entry { at: began, began, member, ..this.entry };
        this
    }
}

/// The latest failures of programs on this member, and of the ranks in its groups.
#[derive(Default)]
pub(super) struct Failures(VecDeque<Failure>);

impl Failures {
    pub(super) fn add(&mut self, now: Instant, core: &Core, failure: NoteFailure) {
        let NoteFailure { group, mut cause } = failure;
        cause.truncate(cause.floor_char_boundary(MAX_DETAIL));
        let failure = Failure::new(now, core, (Kind::Failed, Cause::Program), group);
        self.push(Failure { detail: Some(cause), ..failure });
    }

    pub(super) fn add_rank(&mut self, now: Instant, core: &Core, event: RankEvent) {
        self.push(Failure::of_rank(now, core, event));
    }

    fn push(&mut self, failure: Failure) {
        let is_alike = |other: &Failure| other.entry.kind == failure.entry.kind;
        if self.0.iter().filter(|other| is_alike(other)).count() == KEPT_FAILURES
            && let Some(oldest) = self.0.iter().position(is_alike)
        {
            self.0.remove(oldest);
        }
        self.0.push_back(failure);
    }

    pub(super) fn events(
        &self,
        now: Instant,
        core: &Core,
        stalls: impl Iterator<Item = RankEvent>,
    ) -> Vec<Event> {
        let ongoing = stalls.map(|stall| {
            let failure = Failure::of_rank(now, core, stall);
            Failure { entry: Entry { ended: None, ..failure.entry }, ..failure }
        });
        let event = |Failure { entry, group, detail, rank }| Event {
            group: Some(group),
            detail,
            rank,
            ..Event::new(now, &entry)
        };
        self.0.iter().cloned().chain(ongoing).map(event).collect()
    }
}
