//! What counts as a number, and keeping one file to one decimal mark.

use anyhow::{Error, Result, anyhow, bail};

use super::row::Cell;

const MISSING: [&str; 5] = ["na", "n/a", "<na>", "null", "none"];
const SPREADSHEET_ERRORS: [&str; 8] =
    ["#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!"];

/// The value of `text`, which may be NaN or infinite.
pub(super) fn value(text: &str) -> Option<f64> {
    text.parse().ok().or_else(|| text.replace(',', ".").replace('\u{2212}', "-").parse().ok())
}

pub(super) fn is_spreadsheet_error(text: &str) -> bool {
    // A column too narrow for its number is filled with the sign.
    let overflowed = text.starts_with("##")
        && text.trim_start_matches('#').starts_with([',', ';', '\t'])
        && text.contains(|c: char| c.is_ascii_digit());
    overflowed || SPREADSHEET_ERRORS.iter().any(|error| text.starts_with(error))
}

/// Whether `text` is a number, a mistyped one, or what stands in for a missing one.
pub(super) fn resembles_value(text: &str) -> bool {
    let digits = text.chars().filter(|c| c.is_numeric()).count();
    let letters = text.chars().filter(|c| c.is_alphabetic()).count();
    value(text).is_some()
        || (digits >= letters.max(1) && !text.starts_with(char::is_alphabetic))
        || is_spreadsheet_error(text)
        || MISSING.iter().any(|word| text.eq_ignore_ascii_case(word))
}

pub(super) fn not_a_number(cell: Cell) -> Error {
    anyhow!(
        "{cell} is not a finite number; write one like -1234.5, or leave its column out with --columns"
    )
}

/// How the numbers read so far were written.
#[derive(Default)]
pub(super) struct Notation {
    /// How many were not plain integers.
    pub fractions: usize,
    first_point: Option<String>,
    first_comma: Option<String>,
    /// Some comma cannot have been a thousands separator.
    comma_is_decimal: bool,
}

impl Notation {
    pub(super) fn read(&mut self, cell: Cell) -> Result<f64> {
        let value = value(cell.text).filter(|v| v.is_finite()).ok_or_else(|| not_a_number(cell))?;
        match cell.text.bytes().find(|byte| matches!(byte, b'.' | b',' | b'e' | b'E')) {
            None => return Ok(value),
            Some(b'.') => _ = self.first_point.get_or_insert_with(|| cell.to_string()),
            Some(b',') => {
                self.first_comma.get_or_insert_with(|| cell.to_string());
                self.comma_is_decimal |= !could_be_thousands(cell.text);
            }
            Some(_) => {}
        }
        self.fractions += 1;
        Ok(value)
    }

    pub(super) fn check_commas(&self, delimiter: u8) -> Result<()> {
        match (&self.first_comma, &self.first_point) {
            (Some(comma), Some(point)) => bail!(
                "{comma} has a comma, but {point} has a point; \
                 use one decimal mark and no thousands separators"
            ),
            // Semicolons are what spreadsheets use where the comma is decimal.
            (Some(comma), None) if delimiter != b';' && !self.comma_is_decimal => bail!(
                "{comma} may have a decimal comma or a thousands comma; \
                 use a decimal point and no thousands separators"
            ),
            _ => Ok(()),
        }
    }
}

fn could_be_thousands(text: &str) -> bool {
    text.trim_start_matches(['-', '+', '\u{2212}']).split_once(',').is_some_and(|(high, low)| {
        (1..=3).contains(&high.len()) && !high.starts_with('0') && low.len() == 3
    })
}
