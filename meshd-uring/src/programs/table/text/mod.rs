//! Tables saved as text. Where a file has two readings, the answer is a message, not a guess.

mod heading;
mod lines;
mod number;
mod row;
mod selection;

use anyhow::{Result, bail, ensure};

use super::{Columns, MAX_VALUES, Table};
use heading::{Heading, Headings};
use lines::Lines;
use number::Notation;
use row::Row;

pub(super) fn parse(text: &str, columns: Option<&Columns>) -> Result<Table> {
    ensure!(!text.contains('\0'), "it is neither text nor .npy; save it as CSV or with numpy.save");
    let lines = Lines::of(text);
    if let Some(columns) = columns {
        return selection::parse(&lines, columns);
    }
    let mut rows = lines.rows();
    let mut row = Row::default();

    let mut headings = Headings::default();
    loop {
        if !rows.read(&mut row)? {
            return Err(headings.no_data());
        }
        if headings.end_at(&row) {
            break;
        }
        headings.push(row.clone())?;
    }
    let heading = headings.judge(&row, lines.delimiter)?;

    let first = row.clone();
    let labels = usize::from(heading == Heading::WithRowLabels);
    let mut table = Table { columns: first.width - labels, ..<Table>::default() };
    let mut notation = Notation::default();
    loop {
        row.check_width(&first)?;
        ensure!(
            table.values.len() + table.columns <= MAX_VALUES,
            "it is over the limit of {MAX_VALUES} values; use fewer rows"
        );
        if labels > 0 {
            heading::check_row_label(&row)?;
        }
        for cell in row.cells().skip(labels) {
            table.values.push(notation.read(cell)?);
        }
        table.rows += 1;
        if !rows.read(&mut row)? {
            break;
        }
    }
    notation.check_commas(lines.delimiter)?;

    if let Heading::Title { line } = heading
        && lines.delimiter == b','
        && table.columns == 2
        && notation.fractions == 0
        && table.values.chunks(2).all(|pair| pair[1] >= 0.0)
    {
        bail!(
            "line {line} names one column, but line {} has two, or a decimal comma; \
             start a title with #, or write decimals with a point",
            first.line
        );
    }
    if matches!(heading, Heading::None | Heading::Title { .. }) {
        heading::drop_column_numbers(&mut table, &first, notation.fractions)?;
    }
    Ok(table)
}

#[cfg(test)]
mod tests;
