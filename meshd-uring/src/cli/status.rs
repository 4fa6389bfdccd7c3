//! `mesh status`.

use anyhow::Result;
use comfy_table::{Table, presets};
use meshd_base::user_text::printable;
use meshd_client::control::{Daemon, Daemons, RankGroupStatus, RankStatus};
use meshd_client::control::{IoInUse, MemberStatus, PortStatus, Status, TailStatus};
use serde::Serialize;

use crate::helper::usage::Usage;

#[derive(Serialize)]
struct WithUsage<'a> {
    #[serde(flatten)]
    status: &'a Status,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Vec<Option<Usage>>>,
}

pub(super) fn show(daemons: &Daemons, json: bool, has_usage: bool) -> Result<()> {
    // This comes first, since it may take a while.
    let usage = (json && has_usage).then(|| super::usage::of_all(daemons)).transpose()?;
    let status = &daemons.ask(Daemon::status_with_tails)?;
    if json {
        return super::print(&serde_json::to_string_pretty(&WithUsage { status, usage })?);
    }
    print(status)
}

pub(super) fn print(status: &Status) -> Result<()> {
    super::print(&format!("{}\n\n{}", render(status), printable(&io(status))))
}

/// What the daemon runs on, and after the last `; ` how to get the other.
pub(super) fn io(status: &Status) -> String {
    let (name, other) = match (status.io, status.io_uring_refusal.as_deref()) {
        (IoInUse::IoUring, _) => ("io_uring", "; start it with --io epoll for epoll".into()),
        (IoInUse::Epoll, None) => ("epoll", "; start it without --io epoll for io_uring".into()),
        (IoInUse::Epoll, Some(refusal)) => ("epoll", format!(": {refusal}")),
    };
    format!("member {} runs on {name}{other}", status.id)
}

pub(super) fn render(status: &Status) -> String {
    let Status { id, view, .. } = status;
    let up = status.members.iter().filter(|member| member.state == "up").count();
    let mut lines = vec![format!("member {id}, view {view}: {up} of {} up", status.members.len())];
    let head = [
        "id", "state", "host", "address", "backend", "sms", "rtt_us", "wait_us", "rounds/s",
        "round", "device",
    ];
    lines.push(table(head, status.members.iter().map(member_row)));
    if !status.groups.is_empty() {
        let list = |ids: &[usize]| ids.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        let rows = status.groups.iter().map(|group| {
            let owed = format!("round {} by {}", group.round + 1, list(&group.owing));
            let owed = if group.owing.is_empty() { String::new() } else { owed };
            [group.name.clone(), group.round.to_string(), list(&group.participants), owed]
        });
        lines.push(format!("\n{}", table(["group", "round", "participants", "owed"], rows)));
    }
    if let Some(groups @ [_, ..]) = status.ranks.as_deref() {
        lines.push(format!("\n{}", ranks(groups)));
    }
    if !status.ports.is_empty() {
        lines.push(format!("\n{}", ports(&status.ports)));
    }
    if !status.tails.is_empty() {
        lines.push(format!("\n{}", tails(&status.tails)));
        lines.push(format!("this daemon's worst stall: {}", span(status.worst_stall_us)));
    }
    if !status.quorum {
        lines.push(NO_QUORUM.into());
    }
    lines.extend(waiting_for(status));
    lines.extend(status.problems.iter().map(|problem| printable(problem)));
    lines.join("\n")
}

pub(super) const NO_QUORUM: &str = "no quorum: rounds wait until this member is in a view with \
    over half the voters, or half with the lowest id";

pub(super) fn waiting_for(status: &Status) -> Option<String> {
    let member = status.members.get(status.waiting_for?)?;
    Some(printable(&format!("waiting for member {} ({})", member.id, member.address)))
}

fn ranks(groups: &[RankGroupStatus]) -> String {
    let list = |ranks: &[RankStatus]| {
        let name = |&RankStatus { rank, member }: &RankStatus| match member {
            Some(member) => format!("rank {rank} on member {member}"),
            None => format!("rank {rank}, not joined"),
        };
        let more = (ranks.len() > 3).then(|| "and more".into());
        ranks.iter().take(3).map(name).chain(more).collect::<Vec<_>>().join("; ")
    };
    let row = |RankGroupStatus { group, size, present, lost, late }: &RankGroupStatus| {
        [group.clone(), format!("{present} of {size}"), list(late), list(lost)]
    };
    table(["group", "ranks", "late", "lost"], groups.iter().map(row))
}

pub(super) fn ports(ports: &[PortStatus]) -> String {
    let row = |PortStatus { name, direction, connected, shape, counts }: &PortStatus| {
        [
            name.clone(),
            direction.clone(),
            if *connected { "taken" } else { "free" }.into(),
            shape.record_len.to_string(),
            counts.offered.to_string(),
            format!("{}/{}", counts.unread, shape.slots),
            counts.overruns.to_string(),
            counts.voided.to_string(),
        ]
    };
    let head = ["port", "way", "other end", "bytes", "records", "unread", "overruns", "voided"];
    table(head, ports.iter().map(row))
}

fn tails(tails: &[TailStatus]) -> String {
    let row = |tail: &TailStatus| {
        let cause =
            if 2.0 * tail.worst_computing_us >= tail.worst_us { "computing" } else { "in transit" };
        let worst = format!("{} in round {}, {cause}", span(tail.worst_us), tail.worst_round);
        [
            format!("{}{}", tail.group, if tail.ended { " (ended)" } else { "" }),
            tail.member.to_string(),
            tail.rounds.to_string(),
            tail.missed.to_string(),
            span(tail.computing_us),
            span(tail.transit_us),
            span(tail.p99_us),
            span(tail.p9999_us),
            if tail.worst_round == 0 { String::new() } else { worst },
        ]
    };
    let head = [
        "waits in",
        "for",
        "rounds",
        "missed",
        "computing",
        "transit",
        "p99 <=",
        "p99.99 <=",
        "worst",
    ];
    table(head, tails.iter().map(row))
}

pub(super) fn span(micros: f64) -> String {
    match micros {
        ..1e3 => format!("{micros:.1} us"),
        1e3..1e6 => format!("{:.2} ms", micros / 1e3),
        _ => format!("{:.2} s", micros / 1e6),
    }
}

fn member_row(member: &MemberStatus) -> [String; 11] {
    let device = match member.cc {
        0 => member.gpu.clone(),
        cc => format!("{} (sm_{cc})", member.gpu),
    };
    let known = |text: String| if member.backend.is_some() { text } else { String::new() };
    [
        member.id.to_string(),
        member.state.clone(),
        member.host.clone(),
        member.address.clone(),
        member.backend.clone().unwrap_or_default(),
        known(format!("{}/{}", member.sms, member.sms_total)),
        known(format!("{:.1}", member.rtt_us)),
        known(format!("{:.1}", member.wait_us)),
        known(member.rounds.to_string()),
        known(member.round.to_string()),
        device,
    ]
}

pub(super) fn table<const N: usize>(
    head: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(head);
    table.add_rows(rows.map(|row| row.map(|cell| printable(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}
