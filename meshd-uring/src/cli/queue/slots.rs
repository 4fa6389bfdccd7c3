//! `mesh queue slots`: the segment, read as any taker reads it.

use anyhow::Result;
use mesh_core::MemberSet;
use mesh_core::queue::{Header, Processors, State, Version, Work};
use mesh_core::status::unpad;
use meshd_base::clock;
use meshd_client::control::Daemons;
use meshd_client::queue::segment::{Catalog, Segment};
use meshd_client::queue::server::{self, Greeting};
use serde_json::{Value, json};

use crate::cli::{print, status};

pub(super) fn main(daemons: &Daemons, json: bool) -> Result<()> {
    let (admission, segment, _) = daemons.ask(|daemon| server::enter(daemon, &Greeting::Look))?;
    let content = read(&segment, admission.member);
    if json {
        return print(&serde_json::to_string_pretty(&content)?);
    }
    let processors = cell(&content["work_for"]);
    let tables = [
        format!(
            "ready, version {}, {} bytes, work for: {}",
            content["version"],
            content["bytes"],
            if processors.is_empty() { "none" } else { &processors }
        ),
        table(&content["tables"], ["table", "record_bytes", "capacity"]),
        table(&content["apps"], ["app", "weight"]),
        table(&content["versions"], ["app", "platform", "plan_class"]),
        table(&content["assignments"], ["batch", "members"]),
        table(
            &content["slots"],
            [
                "slot",
                "state",
                "pid",
                "batch",
                "task",
                "app",
                "priority",
                "deadline_s",
                "estimate_s",
                "age_s",
                "reliable",
                "infeasible",
            ],
        ),
    ];
    print(&tables.join("\n\n"))
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(values) => values.iter().map(cell).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

fn table<const N: usize>(rows: &Value, keys: [&str; N]) -> String {
    status::table(
        keys,
        rows.as_array().into_iter().flatten().map(|row| keys.map(|key| cell(&row[key]))),
    )
}

fn read(segment: &Segment, member: usize) -> Value {
    let (mut catalog, header, now) = (Catalog::default(), Header::OURS, clock::now().0);
    segment.refresh(&mut catalog);
    let app = |index: u16| catalog.apps.get(usize::from(index)).map(|app| unpad(&app.name));
    let seconds = |nanos: u64| (nanos > 0).then_some((nanos / 1_000_000) as f64 / 1e3);
    let slots = segment.states().filter(|(_, state)| *state != State::Empty).map(|(slot, state)| {
        let pid = if let State::Reserved { pid, .. } = state { Some(pid) } else { None };
        let work = segment.work(slot);
        json!({
            "slot": slot, "state": if pid.is_some() { "reserved" } else { "present" }, "pid": pid,
            "batch": format!("{member}-{}", work.batch), "task": work.number, "app": app(work.app),
            "priority": work.priority, "deadline_s": seconds(work.deadline_ns),
            "estimate_s": seconds(work.estimate_ns), "age_s": seconds(now.saturating_sub(work.added_ns)),
            "reliable": work.flags & Work::NEEDS_RELIABLE != 0, "infeasible": segment.progress(slot).infeasible,
        })
    });
    let sections = [
        ("platforms", header.platforms),
        ("apps", header.apps),
        ("versions", header.versions),
        ("assignments", header.assignments),
        ("slots", header.slots),
    ];
    let platforms: Vec<_> = catalog.platforms.iter().map(|it| unpad(&it.name)).collect();
    let version = |it: &Version| {
        let platform = platforms.get(usize::from(it.platform)).unwrap_or(&"any");
        json!({"app": app(it.app), "platform": platform, "plan_class": it.plan_class.to_string()})
    };
    let assignments = catalog.assignments.iter().map(|it| {
        let members: Vec<_> = MemberSet::from_bits(it.members).iter().map(u32::from).collect();
        json!({"batch": format!("{member}-{}", it.batch), "members": members})
    });
    let kinds = [("cpu", Processors::CPU), ("cuda", Processors::CUDA)].into_iter();
    json!({
        "ready": true, "version": header.version, "bytes": header.len,
        "work_for": kinds.filter(|(_, kind)| segment.processors().meets(*kind)).map(|it| it.0).collect::<Vec<_>>(),
        "tables": sections.map(|(name, it)| json!({"table": name, "record_bytes": it.record_len, "capacity": it.capacity})),
        "platforms": platforms,
        "apps": catalog.apps.iter().map(|it| json!({"app": unpad(&it.name), "weight": it.weight})).collect::<Vec<_>>(),
        "versions": catalog.versions.iter().map(version).collect::<Vec<_>>(),
        "assignments": assignments.collect::<Vec<_>>(),
        "slots": slots.collect::<Vec<_>>(),
    })
}
