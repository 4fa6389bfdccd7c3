//! `mesh program list`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use mesh_core::{MemberId, MemberSet};
use meshd_base::user_text::{printable, ranges};
use serde_json::{Value, json};

use super::progress::stuck_for;
use crate::cli::{self, status};
use crate::programs::coordinator::survey::{Program, Programs};
use crate::programs::requests::{Phase, Summary};

pub(super) fn print(programs: &Programs, as_json: bool) -> Result<()> {
    if as_json {
        let programs: Vec<_> = programs.programs.iter().map(json_of).collect();
        return cli::print(&serde_json::to_string_pretty(&programs)?);
    }
    let head =
        ["name", "state", "version", "code", "members", "sms", "round", "rounds/s", "steps", "id"];
    let mut lines = vec![status::table(head, programs.programs.iter().map(row))];
    for (member, summary) in programs.programs.iter().flat_map(|program| &program.agents) {
        let line = |trouble| printable(&format!("{} on member {member}: {trouble}", summary.name));
        lines.extend(trouble(summary).map(line));
    }
    cli::print(&lines.join("\n"))
}

fn state(summary: &Summary) -> &'static str {
    match summary.phase {
        Phase::Starting => "starting",
        Phase::Waiting(_) => "waiting",
        Phase::Running => "running",
        Phase::Done => "done",
        Phase::Unfit => "unfit",
        Phase::Lost(_) | Phase::Failed(_) => "failed",
    }
}

fn trouble(summary: &Summary) -> Option<String> {
    let unrecorded = (summary.unrecorded > 0)
        .then(|| format!("its recording lacks {} steps", summary.unrecorded));
    match &summary.phase {
        Phase::Waiting(cause) | Phase::Lost(cause) | Phase::Failed(cause) => Some(cause.clone()),
        Phase::Starting | Phase::Running => stuck_for(summary.busy).or(unrecorded),
        Phase::Done | Phase::Unfit => unrecorded,
    }
}

fn row(program: &Program) -> [String; 10] {
    let lead = program.lead();
    let alike = || program.agents.iter().filter(|(_, summary)| state(summary) == state(lead));
    let members: MemberSet = alike().map(|&(member, _)| member).collect();
    let distinct: BTreeSet<_> = alike().map(|(_, summary)| &summary.sms).collect();
    let sms = if distinct.len() == 1 {
        ranges(&lead.sms)
    } else {
        alike()
            .map(|(member, summary)| format!("{member}:{}", ranges(&summary.sms)))
            .collect::<Vec<_>>()
            .join(" ")
    };
    [
        lead.name.clone(),
        state(lead).into(),
        lead.version.to_string(),
        lead.source.clone(),
        members.to_string(),
        sms,
        lead.round.to_string(),
        format!("{:.*}", usize::from(lead.rate < 100.0), lead.rate),
        lead.steps.to_string(),
        lead.group.clone(),
    ]
}

fn json_of(program: &Program) -> Value {
    let member = |(id, summary): &(MemberId, Summary)| {
        json!({
            "id": id.index(),
            "state": state(summary),
            "version": summary.version,
            "sms": summary.sms,
            "round": summary.round,
            "problem": trouble(summary),
        })
    };
    let lead = program.lead();
    json!({
        "name": lead.name,
        "id": lead.group,
        "state": state(lead),
        "version": lead.version,
        "code": lead.source,
        "settings": lead.settings.iter().cloned().collect::<BTreeMap<_, _>>(),
        "round": lead.round,
        "rate": lead.rate,
        "steps": lead.steps,
        "copies": lead.copies.count,
        "copying_s": lead.copies.time.as_secs_f64(),
        "members": program.agents.iter().map(member).collect::<Vec<_>>(),
    })
}
