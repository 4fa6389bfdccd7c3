//! A row of cells that know where they came from.

use std::fmt;

use anyhow::{Result, ensure};
use meshd_base::user_text::excerpt;

#[derive(Clone, Default)]
pub(super) struct Row {
    pub record: csv::StringRecord,
    pub line: usize,
    /// The cells up to the last one in use: spreadsheets pad rows with delimiters.
    pub width: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Cell<'a> {
    pub text: &'a str,
    line: usize,
    column: usize,
}

impl Row {
    pub(super) fn measure(&mut self) {
        let padding = self.record.iter().rev().take_while(|text| bare(text).is_empty()).count();
        // A lone `""` is not padding: it is how a table of one column saves a missing value.
        self.width = if self.record.len() == 1 { 1 } else { self.record.len() - padding };
    }

    pub(super) fn cells(&self) -> impl Iterator<Item = Cell<'_>> {
        (0..self.width).map(|index| self.cell(index))
    }

    pub(super) fn cell(&self, index: usize) -> Cell<'_> {
        Cell {
            text: bare(self.record.get(index).unwrap_or_default()),
            line: self.line,
            column: index + 1,
        }
    }

    pub(super) fn check_width(&self, first: &Row) -> Result<()> {
        ensure!(
            self.width == first.width,
            "line {}, column {}: the row is {} wide but line {} is {} wide; \
             give every row the same columns, and start a note with #",
            self.line,
            self.width.min(first.width) + 1,
            self.width,
            first.line,
            first.width
        );
        Ok(())
    }
}

impl fmt::Display for Cell<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}, column {}: ", self.line, self.column)?;
        match self.text {
            "" => f.write_str("an empty cell"),
            text => f.write_str(&excerpt(text)),
        }
    }
}

/// After a space, as in `1, "2"`, the CSV reader leaves quotes in place.
fn bare(text: &str) -> &str {
    let text = text.trim();
    text.strip_prefix('"').and_then(|inner| inner.strip_suffix('"')).unwrap_or(text)
}
