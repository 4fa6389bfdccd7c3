//! Processes' output, as people see it.

use std::io::{self, Write};

/// Writes the pieces of many processes to one stream, if need be with a tag on each line. A piece
/// of nobody's is a line of our own.
#[derive(Default)]
pub(crate) struct LineWriter {
    /// Whose line has not ended.
    open: Option<u64>,
}

impl LineWriter {
    pub(crate) fn write(
        &mut self,
        author: Option<u64>,
        tags: bool,
        bytes: &[u8],
        mut to: impl Write,
    ) -> io::Result<()> {
        let before = std::mem::replace(&mut self.open, author.filter(|_| !bytes.ends_with(b"\n")));
        if author.is_some() && !tags {
            return to.write_all(bytes);
        }
        let goes_on = before.is_some() && before == author;
        let mut text = if before.is_some() && !goes_on { vec![b'\n'] } else { vec![] };
        let tag = author.map(|author| format!("[{author}] ")).unwrap_or_default();
        for (index, line) in bytes.split_inclusive(|&byte| byte == b'\n').enumerate() {
            text.extend(tag.bytes().filter(|_| index > 0 || !goes_on));
            text.extend(line);
        }
        to.write_all(&text)
    }
}

/// The end of what a process wrote to standard error.
#[derive(Clone, Default)]
pub(crate) struct ErrorTail(Vec<u8>);

impl ErrorTail {
    const BYTES: usize = 2048;
    const LINES: usize = 8;

    pub(crate) fn add(&mut self, bytes: &[u8]) {
        self.0.extend(&bytes[bytes.len().saturating_sub(Self::BYTES)..]);
        self.0.drain(..self.0.len().saturating_sub(Self::BYTES));
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub(crate) fn lines(&self) -> Vec<String> {
        let text = String::from_utf8_lossy(&self.0);
        // A progress bar has written over all but its last state.
        let shown =
            text.lines().filter_map(|line| line.rsplit('\r').find(|it| !it.trim().is_empty()));
        let mut lines: Vec<_> = shown.map(String::from).collect();
        lines.split_off(lines.len().saturating_sub(Self::LINES))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(tags: bool, pieces: &[(Option<u64>, &str)]) -> String {
        let (mut writer, mut text) = (LineWriter::default(), Vec::new());
        for (rank, piece) in pieces {
            writer.write(*rank, tags, piece.as_bytes(), &mut text).unwrap();
        }
        String::from_utf8(text).unwrap()
    }

    #[test]
    fn each_line_has_one_tag_and_our_own_start_a_line() {
        let pieces = [
            (Some(0), "a\n\nb"),
            (Some(0), "c"),
            (Some(1), "d"),
            (None, "note\n"),
            (Some(0), "e\n"),
        ];
        assert_eq!(written(true, &pieces), "[0] a\n[0] \n[0] bc\n[1] d\nnote\n[0] e\n");
        assert_eq!(written(false, &pieces), "a\n\nbcd\nnote\ne\n");
    }
}
