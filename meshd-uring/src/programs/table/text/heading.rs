//! The rows above the numbers. Each is skipped only if it cannot be a damaged row of data.

use anyhow::{Error, Result, anyhow, bail, ensure};

use super::number::{not_a_number, resembles_value, value};
use super::row::Row;
use crate::programs::table::Table;

pub(super) const MAX_HEADINGS: usize = 100;
/// From this many columns on, a row 0,1,2... is too long to be chance.
const TELLING_COLUMNS: usize = 3;
/// Among integers it takes more.
const TELLING_INTEGER_COLUMNS: usize = 8;

/// What stands directly above the numbers.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Heading {
    None,
    Title {
        line: usize,
    },
    Names,
    /// Names, but none for the first column: pandas and R save row labels so.
    WithRowLabels,
}

#[derive(Default)]
pub(super) struct Headings(Vec<Row>);

impl Headings {
    /// Whether `row` is the first row of numbers.
    pub(super) fn end_at(&self, row: &Row) -> bool {
        let labels = usize::from(self.announce_row_labels(row.width));
        row.cells().skip(labels).all(|cell| value(cell.text).is_some())
    }

    pub(super) fn push(&mut self, row: Row) -> Result<()> {
        self.0.push(row);
        if self.0.len() > MAX_HEADINGS { Err(self.no_data()) } else { Ok(()) }
    }

    /// Why no row was all numbers: most often a column of words.
    pub(super) fn no_data(&self) -> Error {
        let width = self.0.last().map_or(0, |row| row.width);
        let rows = || self.0.iter().filter(|row| row.width == width);
        let culprit = rows().find(|row| count_values(row) > 0).or_else(|| rows().nth(1));
        match culprit.and_then(|row| row.cells().find(|cell| value(cell.text).is_none())) {
            Some(cell) => not_a_number(cell),
            None => anyhow!("it has no rows of numbers; check that it was saved whole"),
        }
    }

    pub(super) fn judge(&self, first: &Row, delimiter: u8) -> Result<Heading> {
        let width = first.width;
        let names = self.0.iter().rposition(|row| row.width == width);
        for (index, row) in self.0.iter().enumerate() {
            let is_data = if Some(index) == names {
                !is_header(row, first)
            } else {
                // Export details such as "Rows,150" start with a word and are mostly words.
                resembles_value(row.cell(0).text) || count_values(row) * 2 > row.width
            };
            if is_data && let Some(cell) = row.cells().find(|cell| value(cell.text).is_none()) {
                bail!("{cell} is not a number; correct it, or start a header or title with #");
            }
        }

        let Some(last) = self.0.last() else { return Ok(Heading::None) };
        if self.announce_row_labels(width) {
            return Ok(Heading::WithRowLabels);
        }
        if names.is_some() {
            return Ok(Heading::Names);
        }
        // Row labels add one cell to a row, and decimal commas up to as many again.
        let could_be_names = match delimiter {
            b' ' => last.width + 1 == width,
            _ => last.width * 2 >= width,
        };
        ensure!(
            last.width == 1 || !could_be_names,
            "line {} names {} columns but line {} has {width}; \
             name every column, or start a title with #",
            last.line,
            last.width,
            first.line
        );
        Ok(Heading::Title { line: last.line })
    }

    /// A row of units may leave its first cell empty too, but then another row names that column.
    fn announce_row_labels(&self, width: usize) -> bool {
        let mut corners = self.0.iter().filter(|row| row.width == width).map(|row| row.cell(0));
        let unnamed = |text| matches!(text, "" | "Unnamed: 0");
        width > 1
            && corners.next().is_some_and(|corner| unnamed(corner.text))
            && corners.all(|corner| unnamed(corner.text))
    }
}

/// A fraction under an empty header cell is more likely data that lacks a name.
pub(super) fn check_row_label(row: &Row) -> Result<()> {
    let label = row.cell(0);
    ensure!(
        value(label.text).is_none_or(|number| number.fract() == 0.0),
        "{label} may be data or a row label; name its column, or save with index=False"
    );
    Ok(())
}

/// Removes pandas' default header, 0,1,2..., when the rows below show that it is not data.
/// `fractions` counts the values of `table` that were not written as integers.
pub(super) fn drop_column_numbers(table: &mut Table, first: &Row, fractions: usize) -> Result<()> {
    let columns = table.columns;
    if table.rows == 1 || !counts_from_zero(first, 0) {
        return Ok(());
    }
    let (numbers, rest) = table.values.split_at(columns);
    let written_differently = fractions == rest.len();
    if columns == 1 && !written_differently {
        return Ok(());
    }
    let out_of_range = || rest.iter().all(|value| *value < numbers[columns - 1]);
    ensure!(
        (columns >= TELLING_COLUMNS && written_differently)
            || (columns >= TELLING_INTEGER_COLUMNS && out_of_range()),
        "line {} counts from 0, so it may be column numbers or data; \
         start it with # if it is a header, or write its 0 as 0.0 if it is data",
        first.line
    );
    table.values.drain(..columns);
    table.rows -= 1;
    Ok(())
}

fn is_header(row: &Row, first: &Row) -> bool {
    let corner = row.cell(0).text;
    if corner.is_empty() && counts_from_zero(row, 1) {
        return row.width > TELLING_COLUMNS || first.cell(0).text == "0";
    }
    // A lone cell has no neighbours to betray a typo, so only a plain name may hold digits.
    let doubtful = row.width == 1
        && corner.contains(char::is_numeric)
        && !corner.chars().all(|c| c.is_alphanumeric() || c == '_');
    // A dash is "no unit" among words, and "no value" among other dashes.
    let has_word = row.cells().any(|cell| cell.text.contains(char::is_alphabetic));
    has_word && count_values(row) == 0 && !doubtful
}

fn count_values(row: &Row) -> usize {
    row.cells().filter(|cell| resembles_value(cell.text)).count()
}

fn counts_from_zero(row: &Row, skip: usize) -> bool {
    row.cells().skip(skip).enumerate().all(|(number, cell)| cell.text == number.to_string())
}
