//! Who waits for whom. A column that stands out is a member that holds up the others.

use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};

use super::Picture;

pub(super) const TITLE: &str =
    "rows wait for columns, in us:  . under 10  ░ 100  ▒ 1000  ▓ 10000  █ more";
const LABEL: usize = 6;
/// A cell this wide has its number.
const NUMBER: usize = 7;

fn cell(micros: Option<f32>, width: usize) -> Span<'static> {
    let Some(micros) = micros else { return " ".repeat(width).into() };
    let (shade, colour) = match micros {
        ..10.0 => ('.', Color::DarkGray),
        10.0..100.0 => ('░', Color::Green),
        100.0..1000.0 => ('▒', Color::Yellow),
        1000.0..10_000.0 => ('▓', Color::LightRed),
        _ => ('█', Color::Red),
    };
    if width == NUMBER { format!("{micros:>NUMBER$.0}") } else { shade.to_string().repeat(width) }
        .fg(colour)
}

/// Where there are more members than lines, a line has the longest waits of several.
pub(super) fn matrix(picture: &Picture, width: usize, height: usize) -> Vec<Line<'static>> {
    let count = picture.status.members.len();
    let cell_width = (width.saturating_sub(LABEL) / count).clamp(1, NUMBER);
    let every = if cell_width >= 3 { 1 } else { 4 };
    let number = |id| match cell_width {
        NUMBER => format!("{id:>NUMBER$}"),
        _ => format!("{id:<0$}", every * cell_width),
    };
    let head =
        format!("{:LABEL$}{}", "", (0..count).step_by(every).map(number).collect::<String>());
    let ids: Vec<_> = (0..count).collect();
    let rows = ids.chunks(count.div_ceil(height.saturating_sub(1).max(1))).map(|waiters| {
        let label = match waiters {
            [first, .., last] => format!("{first}-{last}"),
            _ => waiters[0].to_string(),
        };
        let wait = |awaited: usize| {
            let waits = waiters
                .iter()
                .filter_map(|waiter| picture.overviews.get(waiter)?.waits_us.get(awaited).copied());
            cell(waits.reduce(f32::max), cell_width)
        };
        [format!("{label:<LABEL$}").into()].into_iter().chain((0..count).map(wait)).collect()
    });
    [head.into()].into_iter().chain(rows).collect()
}
