//! Text that people wrote: splitting it into lines, and quoting it back in messages.

use std::io::Write;

const EXCERPT_CHARS: usize = 40;

/// The lines of `text`, numbered from 1, whether they end in LF, CRLF or CR.
pub fn numbered_lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(text.lines().flat_map(|line| line.split('\r')))
}

/// `text` in quotes, escaped and cut short, so that a message stays one harmless line.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(EXCERPT_CHARS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// `text` with its control characters escaped, so that it cannot drive a terminal or end a line.
pub fn printable(text: &str) -> String {
    let escape = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.into() };
    text.chars().map(escape).collect()
}

/// One line on standard error, with [the true remedy](crate::remedy) if it tells of a limit.
pub fn note(line: &str) {
    let _ = writeln!(std::io::stderr(), "{}", printable(&crate::remedy::corrected(line)));
}

/// Ascending numbers, as the kernel writes lists of cores: `0-7,12`.
pub fn ranges(numbers: &[u32]) -> String {
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

pub fn plural(count: u32, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Now, in RFC 3339.
pub fn timestamp() -> String {
    humantime::format_rfc3339_millis(std::time::SystemTime::now()).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_line_end_counts_once() {
        let lines: Vec<_> = numbered_lines("a\r\nb\rc\n\nd").collect();
        assert_eq!(lines, [(1, "a"), (2, "b"), (3, "c"), (4, ""), (5, "d")]);
    }

    #[test]
    fn runs_of_numbers_are_ranges() {
        assert_eq!(ranges(&[0, 1, 2, 5, 7, 8]), "0-2,5,7-8");
    }

    #[test]
    fn an_excerpt_is_escaped_and_short() {
        assert_eq!(excerpt("a\n\x1b[2J"), r#""a\n\u{1b}[2J""#);
        assert_eq!(excerpt(&"é".repeat(99)), format!("\"{}\"...", "é".repeat(40)));
    }
}
