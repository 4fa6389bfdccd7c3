//! Sets comments and blank lines aside, finds the delimiter, and cuts the rest into rows.

use anyhow::{Result, ensure};
use meshd_base::user_text::numbered_lines;

use super::number::is_spreadsheet_error;
use super::row::Row;

/// How many lines vote on the delimiter.
const SAMPLE_LINES: usize = 200;

pub(super) struct Lines {
    pub delimiter: u8,
    /// Only the lines with content, each ended by LF.
    text: String,
    /// Where each of them is in the file.
    numbers: Vec<usize>,
}

impl Lines {
    pub(super) fn of(file: &str) -> Lines {
        let content = || numbered_lines(file).filter_map(|(n, line)| Some((n, content(line)?)));
        let delimiter = elect_delimiter(content().take(SAMPLE_LINES).map(|(_, line)| line));
        let mut text = String::with_capacity(file.len() + 1);
        let mut numbers = Vec::new();
        for (number, line) in content() {
            if delimiter == b' ' {
                text.extend(line.split_ascii_whitespace().flat_map(|word| [word, " "]));
            } else {
                text.push_str(line);
            }
            text.push('\n');
            numbers.push(number);
        }
        Lines { delimiter, text, numbers }
    }

    pub(super) fn rows(&self) -> Rows<'_> {
        let reader = csv::ReaderBuilder::new()
            .delimiter(self.delimiter)
            .has_headers(false)
            .flexible(true)
            .from_reader(self.text.as_bytes());
        Rows { reader, lines: self }
    }
}

pub(super) struct Rows<'a> {
    reader: csv::Reader<&'a [u8]>,
    lines: &'a Lines,
}

impl Rows<'_> {
    /// Fills `row` with the next row that has a cell in use. False at the end.
    pub(super) fn read(&mut self, row: &mut Row) -> Result<bool> {
        loop {
            let start = usize::try_from(self.reader.position().line())? - 1;
            if !self.reader.read_record(&mut row.record)? {
                return Ok(false);
            }
            row.line = self.lines.numbers[start];
            // A name may wrap inside its quotes, but a stray quote must not swallow rows.
            let swallowed = row.record.as_slice().lines().skip(1).any(starts_like_number);
            ensure!(!swallowed, "line {}: a quote is left open; close or remove it", row.line);
            row.measure();
            if row.width > 0 {
                return Ok(true);
            }
        }
    }
}

/// `line` without its comment, if anything is left.
fn content(line: &str) -> Option<&str> {
    let trimmed = line.trim();
    let is_comment = trimmed.starts_with('#') && !is_spreadsheet_error(trimmed);
    if trimmed.is_empty() || is_comment || trimmed.starts_with("```") {
        return None;
    }
    // In a header, as in "item # ", the sign is part of a name.
    match line.split_once('#') {
        Some((data, comment))
            if starts_like_number(data)
                && data.ends_with([' ', '\t'])
                && !is_spreadsheet_error(&line[line.len() - comment.len() - 1..]) =>
        {
            Some(data)
        }
        _ => Some(line),
    }
}

fn starts_like_number(line: &str) -> bool {
    line.trim_start().trim_start_matches(['-', '+', '.']).starts_with(|c: char| c.is_ascii_digit())
}

/// Titles and names hold any punctuation, so lines of bare numbers outvote all others.
fn elect_delimiter<'a>(sample: impl Iterator<Item = &'a str>) -> u8 {
    let is_bare = |line: &&str| {
        line.contains(|c: char| c.is_ascii_digit())
            && !line.contains(|c: char| c.is_alphabetic() && !matches!(c, 'e' | 'E'))
    };
    let (bare, wordy): (Vec<_>, Vec<_>) = sample.partition(is_bare);
    let voters = if bare.is_empty() { wordy } else { bare };
    let votes: Vec<u8> = voters.into_iter().filter_map(delimiter_in).collect();
    let count = |candidate: &&u8| votes.iter().filter(|vote| vote == candidate).count();
    votes.iter().max_by_key(count).copied().unwrap_or(b',')
}

/// Commas come late because they may be decimal, and spaces last because they may be padding.
fn delimiter_in(line: &str) -> Option<u8> {
    let line = line.trim();
    if line.contains(';') {
        Some(b';')
    } else if line.contains('\t') && !line.contains(",\t") {
        Some(b'\t')
    } else {
        [b',', b' '].into_iter().find(|delimiter| line.as_bytes().contains(delimiter))
    }
}
