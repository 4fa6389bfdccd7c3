//! `--array`, `--grid` and `--each-line`, as people write them.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::queue::recipe::{MAX_TASK_LINE, Run};

/// Lines go to the server in blocks of about this.
const BLOCK: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Array(pub Vec<Run>);

/// As Slurm has it: `1-1000`, `0-99:10`, `1,5,7-9`.
pub(super) fn array(text: &str) -> Result<Array> {
    let run = |text: &str| {
        let (range, step) = text.split_once(':').unwrap_or((text, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let [first, last, step] = [first, last, step].map(|it| it.trim().parse::<u64>().ok());
        let count = last?.checked_sub(first?)?.checked_div(step?)?.checked_add(1)?;
        Some(Run { first: first?, step: step?, count })
    };
    let mut runs = text
        .split(',')
        .map(run)
        .collect::<Option<Vec<_>>>()
        .context("write it like 1-1000, 0-99:10 or 1,5,7-9")?;
    runs.sort_by_key(|run| run.first);
    let is_apart =
        |pair: &[Run]| pair[0].first + (pair[0].count - 1) * pair[0].step < pair[1].first;
    ensure!(
        runs.windows(2).all(is_apart),
        "its ranges overlap; let each end before the next begins"
    );
    Ok(Array(runs))
}

pub(super) fn axis(text: &str) -> Result<(String, Vec<String>)> {
    let (name, values) = text.split_once('=').context("write it like lr=0.1,0.01")?;
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "_-.".contains(letter);
    ensure!(
        !name.is_empty() && name.chars().all(is_plain),
        "a name has letters, digits, _ - and ."
    );
    let (mut rest, mut all) = (Some(values), Vec::new());
    while let Some(text) = rest {
        let value;
        (value, rest) = first_value(text.trim_start());
        all.push(value.context("a value is empty; leave no comma over, or write \"\"")?);
    }
    Ok((name.into(), all))
}

/// With what follows its comma. A comma in quotes or brackets, or after a backslash, is part of it.
fn first_value(text: &str) -> (Option<String>, Option<&str>) {
    if let Some(quote) = text.chars().next().filter(|first| ['"', '\''].contains(first))
        && let Some((value, rest)) = text[1..].split_once(quote)
        && let rest = rest.trim_start()
        && (rest.is_empty() || rest.starts_with(','))
    {
        return (Some(value.into()), rest.strip_prefix(','));
    }
    let (bytes, mut end) = (text.as_bytes(), 0);
    while end < bytes.len() && bytes[end] != b',' {
        end += match bytes[end..] {
            [b'\\', b',', ..] => 2,
            _ => bracketed(&bytes[end..]).unwrap_or(1),
        };
    }
    let value = text[..end].trim_end().replace("\\,", ",");
    (Some(value).filter(|value| !value.is_empty()), text.get(end + 1..))
}

/// The length of what is in brackets at the start of `text`. One that is never closed is plain text.
fn bracketed(text: &[u8]) -> Option<usize> {
    let mut depth = 0;
    for (at, byte) in text.iter().enumerate() {
        depth += i32::from(b"[({".contains(byte)) - i32::from(b"])}".contains(byte));
        if depth <= 0 {
            return Some(at + 1);
        }
    }
    None
}

/// Gives `take` the lines that are not blank, in blocks, each line ended by a newline. Returns how many.
pub(super) fn read_lines(
    from: impl Read,
    mut take: impl FnMut(&[u8]) -> Result<()>,
) -> Result<u64> {
    let mut from = BufReader::with_capacity(
        BLOCK,
        DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(from),
    );
    let (mut block, mut line_start, mut number, mut count, mut after_return) =
        (Vec::new(), 0, 1, 0, false);
    loop {
        let bytes = from.fill_buf()?;
        let (len, is_last) = (bytes.len(), bytes.is_empty());
        for piece in if is_last { b"\n" } else { bytes }
            .split_inclusive(|byte| matches!(byte, b'\n' | b'\r'))
        {
            let (text, end) = match piece {
                [text @ .., end @ (b'\n' | b'\r')] => (text, Some(*end)),
                _ => (piece, None),
            };
            block.extend(text);
            ensure!(
                !text.contains(&0),
                "line {number} has a NUL byte; save the file as UTF-8, with a task on each line"
            );
            ensure!(
                block.len() - line_start <= MAX_TASK_LINE,
                "line {number} is over {MAX_TASK_LINE} bytes (MAX_TASK_LINE); put it in a file, and name that"
            );
            number += u64::from(end.is_some() && !(after_return && piece == b"\n"));
            after_return = end == Some(b'\r');
            if end.is_some() && block[line_start..].trim_ascii().is_empty() {
                block.truncate(line_start);
            } else if end.is_some() {
                block.push(b'\n');
                (line_start, count) = (block.len(), count + 1);
            }
        }
        from.consume(len);
        if line_start >= BLOCK || is_last && line_start > 0 {
            take(&block[..line_start])?;
            block.drain(..std::mem::take(&mut line_start));
        }
        if is_last {
            return Ok(count);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(bytes: &[u8]) -> Result<Vec<u8>> {
        let mut all = Vec::new();
        read_lines(bytes, |block| Ok(std::io::Write::write_all(&mut all, block)?)).map(|_| all)
    }

    #[test]
    fn a_file_gives_the_same_tasks_however_it_was_saved() {
        let utf16: Vec<_> =
            "\u{feff}a b\r\n é \r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in [
            "a b\n é \n".as_bytes(),
            "\u{feff}a b\r\n\r\n \t\r\n é ".as_bytes(),
            "a b\r é \r".as_bytes(),
            &utf16,
        ] {
            assert_eq!(lines(saved).unwrap(), "a b\n é \n".as_bytes());
        }
        assert_eq!(lines(b"caf\xe9").unwrap(), b"caf\xe9\n");
        let many = "a line\n".repeat(BLOCK / 3);
        assert!(lines(many.as_bytes()).unwrap() == many.as_bytes());
    }

    #[test]
    fn a_line_that_no_program_could_get_is_refused_by_its_number() {
        assert!(lines(b"a\r\n\r\nb\0").unwrap_err().to_string().starts_with("line 3 has a NUL"));
        assert!(
            lines(&[b'x'; MAX_TASK_LINE + 1]).unwrap_err().to_string().contains("MAX_TASK_LINE")
        );
    }

    #[test]
    fn a_grid_splits_at_no_comma_in_brackets_or_quotes_or_after_a_backslash() {
        for (text, values) in [
            ("v= 1, é ", &["1", "é"][..]),
            ("v=[32,16],[64,8]", &["[32,16]", "[64,8]"]),
            (r#"v={"a":[1,2]},f(x,y)"#, &[r#"{"a":[1,2]}"#, "f(x,y)"]),
            (r#"v="a, b",'c,d' ,"""#, &["a, b", "c,d", ""]),
            (r"v=a\,b,c\d", &["a,b", r"c\d"]),
            ("v=it's,:(,'tis", &["it's", ":(", "'tis"]),
        ] {
            assert_eq!(axis(text).unwrap().1, values);
        }
        assert!(axis("v=1,").is_err() && axis("v=").is_err());
    }

    #[test]
    fn an_array_is_as_in_slurm() {
        let runs = [Run { first: 0, step: 10, count: 3 }, Run { first: 30, step: 1, count: 1 }];
        assert_eq!(array("30, 0-25:10").unwrap().0, runs);
        for wrong in ["", "5-1", "1-5:0", "1-5,3", "a", "1-5%2", "0-18446744073709551615"] {
            assert!(array(wrong).is_err(), "{wrong}");
        }
    }
}
