//! The pages of `mesh top`. Each fits 80 columns.

use std::collections::BTreeMap;

use meshd_base::user_text::{plural, printable};
use meshd_client::control::MemberStatus;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders, Paragraph, Tabs, Wrap};
use unicode_truncate::{Alignment, UnicodeTruncateStr};

use super::{Picture, usage, waits};
use crate::cli::{events, status};

/// More members than this are a grid on the first page.
const TABLE_ROWS: usize = 9;
const CELL: usize = 10;
const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum View {
    Overview,
    Members,
    Waits,
    Work,
    Events,
    Usage,
}

impl View {
    pub(super) const ALL: [Self; 6] =
        [Self::Overview, Self::Members, Self::Waits, Self::Work, Self::Events, Self::Usage];
}

pub(super) fn draw(frame: &mut Frame<'_>, picture: &Picture, view: View, scroll: &mut u16) {
    let [head, body, foot] = frame.area().layout(&Layout::vertical([
        Constraint::Length(1),
        Constraint::Fill(1),
        Constraint::Length(1),
    ]));
    frame.render_widget(headline(picture), head);
    let tabs = Tabs::new([
        "1 overview",
        "2 members",
        "3 waits",
        "4 work",
        "5 events",
        "6 usage",
        "q quits",
    ]);
    frame.render_widget(tabs.select(view as usize), foot);
    let width = usize::from(body.width);
    let (title, lines) = match view {
        _ if let Some(trouble) = &picture.trouble => {
            return frame
                .render_widget(Paragraph::new(printable(trouble)).wrap(Wrap { trim: true }), body);
        }
        View::Overview => return overview(frame, body, picture),
        View::Members => (member_head(width), members(picture, width)),
        View::Waits => (
            waits::TITLE.into(),
            waits::matrix(picture, width, usize::from(body.height.saturating_sub(1))),
        ),
        View::Work => ("work".into(), work(picture)),
        View::Events => ("events, the latest first".into(), latest_events(picture)),
        View::Usage => (usage::title(), usage::lines(picture)),
    };
    *scroll = (*scroll).min(height(&lines).saturating_sub(body.height));
    frame.render_widget(panel(title, lines).scroll((*scroll, 0)), body);
}

/// With its title.
fn height(lines: &[Line<'_>]) -> u16 {
    u16::try_from(lines.len() + 1).unwrap_or(u16::MAX)
}

fn panel<'a>(title: String, lines: Vec<Line<'a>>) -> Paragraph<'a> {
    Paragraph::new(lines).block(Block::new().borders(Borders::TOP).title(title.bold()))
}

fn overview(frame: &mut Frame<'_>, area: Rect, picture: &Picture) {
    let width = usize::from(area.width);
    let (title, members) = match picture.status.members.len() {
        ..=TABLE_ROWS => (member_head(width), members(picture, width)),
        _ => ("members".into(), grid(picture, width)),
    };
    let (work, left) = (work(picture), area.height.saturating_sub(height(&members)));
    let heights = [height(&members), height(&work).min(left.saturating_sub(3).max(left / 2))]
        .map(Constraint::Length);
    let [top, middle, bottom] =
        area.layout(&Layout::vertical([heights[0], heights[1], Constraint::Fill(1)]));
    frame.render_widget(panel(title, members), top);
    frame.render_widget(panel("work".into(), work), middle);
    frame.render_widget(panel("events".into(), latest_events(picture)), bottom);
}

fn headline(picture: &Picture) -> Line<'static> {
    let status = &picture.status;
    if picture.trouble.is_some() {
        return format!("member {} does not answer", status.id).red().bold().into();
    }
    let up = status.members.iter().filter(|member| member.state == "up").count();
    let title = format!(
        "member {}, view {}: {up} of {} up  ",
        status.id,
        status.view,
        status.members.len()
    );
    let late = status
        .waiting_for
        .map(|id| printable(&format!("waiting for member {id} ({})", status.members[id].host)));
    Line::from(vec![
        title.bold(),
        if status.quorum { late.unwrap_or_default().yellow() } else { "no quorum".red() },
    ])
}

fn colour(picture: &Picture, member: &MemberStatus) -> Color {
    match member.state.as_str() {
        "up" if picture.status.waiting_for == Some(member.id) => Color::Yellow,
        "up" => Color::Green,
        "absent" => Color::Red,
        _ => Color::Magenta,
    }
}

/// Cut or filled to `width` columns, of which a letter may take two.
pub(super) fn fit(text: &str, width: usize) -> String {
    printable(text).unicode_pad(width, Alignment::Left, true).into()
}

pub(super) fn name(member: &MemberStatus) -> &str {
    if member.host.is_empty() { &member.address } else { &member.host }
}

fn spark_width(width: usize) -> usize {
    width.saturating_sub(56) / 2
}

fn member_head(width: usize) -> String {
    let spark_width = spark_width(width);
    format!(
        "id {:<10} {:<7} {:>5} {:>8} {:>8} {:>8} {:>spark_width$} {:>spark_width$}",
        "host", "state", "slots", "rtt", "wait", "rounds/s", "past rounds", "past wait"
    )
}

fn members(picture: &Picture, width: usize) -> Vec<Line<'static>> {
    let spark_width = spark_width(width);
    let row = |member: &MemberStatus| {
        let overview = picture.overviews.get(&member.id);
        let slots = overview.map(|it| {
            format!("{}/{}{}", it.ranks + it.tasks, it.slots, if it.is_drained { "d" } else { "" })
        });
        let [rtt, wait] = [member.rtt_us, member.wait_us].map(|it| status::span(it.into()));
        Line::from(vec![
            format!("{:>2} {} ", member.id, fit(name(member), 10)).into(),
            format!("{:<7} ", member.state).fg(colour(picture, member)),
            format!("{:>5} {rtt:>8} {wait:>8} {:>8} ", slots.unwrap_or_default(), member.rounds)
                .into(),
            sparkline(picture, member.id, 0, spark_width).cyan(),
            " ".into(),
            sparkline(picture, member.id, 1, spark_width).yellow(),
        ])
    };
    picture.status.members.iter().map(row).collect()
}

/// All members have one scale.
fn sparkline(picture: &Picture, id: usize, figure: usize, width: usize) -> String {
    let recent = |id: usize| {
        picture
            .history
            .get(id)
            .into_iter()
            .flat_map(|past| past.iter().rev().take(width))
            .map(|it| it[figure])
    };
    let most = (0..picture.history.len()).flat_map(recent).max().unwrap_or(0).max(1);
    let bars: Vec<_> = recent(id)
        .map(|value| BARS[usize::try_from((8 * value).div_ceil(most)).unwrap_or(8)])
        .collect();
    format!("{:>width$}", bars.iter().rev().collect::<String>())
}

fn grid(picture: &Picture, width: usize) -> Vec<Line<'static>> {
    let cell = |member: &MemberStatus| -> Span<'static> {
        let state =
            if picture.status.waiting_for == Some(member.id) { "late" } else { &member.state };
        format!("{:>2} {state:<7}", member.id).fg(colour(picture, member))
    };
    picture
        .status
        .members
        .chunks((width / CELL).max(1))
        .map(|row| row.iter().map(cell).collect())
        .collect()
}

fn work(picture: &Picture) -> Vec<Line<'static>> {
    let line = |kind: &'static str, name: &str, rest: String| {
        Line::from(vec![
            format!("{kind:<8}").cyan(),
            format!("{} {}", fit(name, 17), printable(&rest)).into(),
        ])
    };
    let (overviews, mut programs) = (|| picture.overviews.values(), BTreeMap::<_, Vec<_>>::new());
    overviews()
        .flat_map(|it| &it.programs)
        .for_each(|it| programs.entry(&it.group).or_default().push(it));
    let programs = programs.values().map(|all| {
        let lead = all.iter().find(|it| it.takes_part || it.is_done).unwrap_or(&all[0]);
        let count = all.iter().map(|it| u32::from(it.takes_part)).sum();
        let failures: Vec<_> = all.iter().filter_map(|it| it.failure.as_ref()).collect();
        let running = format!("on {}, {:.0} rounds/s", plural(count, "member"), lead.rate);
        let state = match failures.first() {
            _ if lead.is_done => format!("done, round {}", lead.round),
            Some(cause) if count == 0 => format!("failed: {cause}"),
            Some(_) => format!("{running}, failed on {}", failures.len()),
            None => format!("{running}, round {}", lead.round),
        };
        line("program", &lead.name, state)
    });
    let jobs = overviews().flat_map(|it| &it.jobs).map(|job| {
        let state = job.cause.clone().unwrap_or_else(|| {
            let members = plural(job.hostlist.iter().map(|_| 1).sum(), "member");
            let full = job.shrunk_from.map(|full| format!(" of {full}")).unwrap_or_default();
            format!("{}, {}{full} on {members}", job.state, plural(job.size, "rank"))
        });
        line("job", &job.name, format!("{}  {state}", job.id))
    });
    let batches = overviews().flat_map(|it| &it.batches).map(|it| {
        let counts = format!(
            "{} of {} done, {} running, {} failed",
            it.succeeded + it.failed,
            it.tasks,
            it.running,
            it.failed
        );
        line("batch", &format!("{} {}", it.id, it.app), it.why.clone().unwrap_or(counts))
    });
    let late = picture.overviews.iter().flat_map(|(id, overview)| {
        overview.missed.iter().map(move |(group, count)| {
            line("late", group, format!("deadlines missed by member {id}: {count}"))
        })
    });
    let lines: Vec<_> = programs.chain(late).chain(jobs).chain(batches).collect();
    if lines.is_empty() { vec!["no program, job or batch".dim().into()] } else { lines }
}

fn latest_events(picture: &Picture) -> Vec<Line<'static>> {
    let line = |[time, _, member, what, cause, duration]: [String; 6]| {
        let time = format!("{} ", time.get(11..19).unwrap_or_default());
        Line::from(vec![
            time.dim(),
            printable(&format!("member {member} {what}: {cause}  {duration}")).into(),
        ])
    };
    picture.events.iter().rev().map(events::row).map(line).collect()
}
