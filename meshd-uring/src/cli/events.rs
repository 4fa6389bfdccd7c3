//! `mesh events`.

use std::time::Duration;

use anyhow::Result;
use meshd_client::control::Daemons;
use meshd_node::node::journal::Kind;

use super::{print, status};
use crate::daemon::events::Event;
use crate::daemon::protocol::{ListEvents, ListFailures};

/// The oldest first.
pub(super) fn fetch(daemons: &Daemons) -> Result<Vec<Event>> {
    let mut events = daemons.call(&ListEvents)?;
    // A daemon of the first release refuses, and has none.
    for failure in daemons.call(&ListFailures).unwrap_or_default() {
        let at = events.partition_point(|event| event.monotonic_ns <= failure.monotonic_ns);
        events.insert(at, failure);
    }
    Ok(events)
}

pub(super) fn show(events: &[Event], json: bool) -> Result<()> {
    if json {
        return print(&serde_json::to_string_pretty(events)?);
    }
    print(&status::table(
        ["time", "view", "member", "event", "cause", "duration"],
        events.iter().map(row),
    ))
}

pub(super) fn row(event: &Event) -> [String; 6] {
    let what = match (event.kind, event.group.as_ref().zip(event.round)) {
        _ if let Some(what) = of_rank(event) => what,
        (Kind::Stall, Some((group, round))) if let Some(count) = event.count => {
            format!("stalled {group} {count} times, last in round {round}")
        }
        (Kind::Stall, Some((group, round))) => format!("stalled {group} in round {round}"),
        (Kind::Stall, None) => "stalled".into(),
        (Kind::Failed, _) => format!("failed {}", event.group.as_deref().unwrap_or_default()),
        (Kind::Joined, _) => "joined".into(),
        (Kind::Left, _) => "left".into(),
        (Kind::Evicted, _) => "was evicted".into(),
        (Kind::NoQuorum, _) => "cost the quorum".into(),
    };
    let duration = match (Duration::from_micros(event.duration_us), event.ongoing) {
        (duration, _) if let Some(longest) = event.longest_us.map(Duration::from_micros) => {
            format!("{duration:.1?}, at most {longest:.1?}")
        }
        (duration, true) => format!("{duration:.1?} so far"),
        (Duration::ZERO, false) => String::new(),
        (duration, false) => format!("{duration:.1?}"),
    };
    let (view, member) = (event.view.to_string(), event.member.to_string());
    let cause = event.detail.as_deref().unwrap_or(event.cause.describe());
    [event.time.clone(), view, member, what, cause.into(), duration]
}

pub(super) fn of_rank(event: &Event) -> Option<String> {
    let (rank, group) = event.rank.zip(event.group.as_ref())?;
    Some(if event.kind == Kind::Stall {
        format!("rank {rank} stalled {group}")
    } else {
        format!("rank {rank} was lost from {group}")
    })
}
