//! Finding the columns that `--columns` asks for, and leaving the others out of each row.

use anyhow::{Context, Result, bail, ensure};

use super::heading::{MAX_HEADINGS, counts_from_zero};
use super::lines::Lines;
use super::number::value;
use super::row::Row;
use crate::programs::table::Columns;

/// Their places from 0, and the width of the rows that have them.
pub(super) fn find(lines: &Lines, columns: &Columns) -> Result<(Vec<usize>, usize)> {
    let (mut rows, mut row, mut sample) = (lines.rows(), Row::default(), Vec::new());
    while sample.len() <= 2 * MAX_HEADINGS && rows.read(&mut row)? {
        sample.push(row.clone());
    }
    // Titles are few, and the last column may have gaps.
    let count = |width: &usize| sample.iter().filter(|row| row.record.len() == *width).count();
    let cells = sample.iter().map(|row| row.record.len()).max_by_key(count);
    let cells = cells.context("it has no rows of numbers; check that it was saved whole")?;
    // A title has no numbers in it, so any other row of another length is damaged data.
    let is_damaged =
        |row: &&Row| row.record.len() != cells && row.cells().any(|it| value(it.text).is_some());
    if let Some(row) = sample.iter().find(is_damaged) {
        bail!(
            "line {} has {} cells, and most have {cells}; quote a cell that holds the delimiter, and start a title with #",
            row.line,
            row.record.len()
        );
    }
    sample.retain(|row| row.record.len() == cells);
    let width = sample.iter().map(|row| row.width).max().unwrap_or(cells);

    let first = &sample[0];
    let is_numbered = |skip| first.width > skip + 1 && counts_from_zero(first, skip);
    ensure!(
        !(is_numbered(0) || first.cell(0).text.is_empty() && is_numbered(1)),
        "line {} counts from 0, so it may be column numbers or data; \
         start it with # if it is a header, or write its 0 as 0.0 if it is data",
        first.line
    );
    let headers = sample.iter().take(if columns.has_names() { MAX_HEADINGS } else { 1 });
    let found =
        headers.map(|row| columns.find(width, &row.cells().map(|it| it.text).collect::<Vec<_>>()));
    Ok((
        found
            .reduce(|first, next| first.or_else(|error| next.or(Err(error))))
            .expect("it has a row")?,
        cells,
    ))
}
