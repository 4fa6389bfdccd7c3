//! The file that `--record` writes. docs/formats.md has the layout.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};

use anyhow::{Context, Result, ensure};
use meshd_client::control::frame;
use meshd_client::port::Spec;
use serde::{Deserialize, Serialize};

use super::backend::Settings;
use super::input::Input;
use super::protocol::Brief;
use super::stored::{DAMAGED, Format, StoredInput, checksum};

const FORMAT: Format = Format {
    magic: b"MESHRCRD",
    version: 1,
    otherwise: "it is no recording; give what --record wrote",
};

/// The input follows it.
#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    /// The id of the program.
    pub group: String,
    pub ports: Vec<Spec>,
    pub input: StoredInput,
}

/// So many bytes follow each.
#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub len: u64,
    pub crc32: u32,
    pub content: Content,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Content {
    /// A package, before any event of that edition.
    Edition { id: u64, settings: Settings },
    /// Whole events, and how many steps were lost since the last such entry.
    Events { lost: u64 },
}

/// The command writes this much, and its member's agents add the entries.
pub(crate) fn begin(brief: &Brief, input: &Input, to: impl Write) -> Result<()> {
    let mut to = BufWriter::new(to);
    FORMAT.write(&mut to)?;
    frame::write(
        &mut to,
        &Header {
            group: brief.group.clone(),
            ports: brief.ports.clone(),
            input: StoredInput::of(input),
        },
    )?;
    input.write(&mut to)?;
    Ok(to.flush()?)
}

pub(super) struct Reader {
    pub file: BufReader<File>,
    pub header: Header,
    /// Where the input starts.
    pub input_at: u64,
    /// Where the next entry starts.
    pub at: u64,
    len: u64,
}

impl Reader {
    pub(super) fn new(file: File) -> Result<Self> {
        let len = file.metadata()?.len();
        let mut file = BufReader::new(file);
        FORMAT.check(&mut file)?;
        let header: Header = frame::read(&mut file).ok().context(DAMAGED)?;
        let input_at = file.stream_position()?;
        let at = input_at.saturating_add(header.input.len()?);
        ensure!(at <= len, DAMAGED);
        Ok(Self { file, header, input_at, at, len })
    }

    /// The next one that is whole, with the file at its bytes. An agent may die as it writes one.
    pub(super) fn next_entry(&mut self) -> Result<Option<Entry>> {
        let here = self.file.stream_position()?;
        self.file.seek_relative(self.at.wrapping_sub(here).cast_signed())?;
        let entry: Entry = match frame::read(&mut self.file) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
            entry => entry.ok().context(DAMAGED)?,
        };
        let end = self.file.stream_position()?.saturating_add(entry.len);
        self.at = if end <= self.len { end } else { return Ok(None) };
        Ok(Some(entry))
    }

    /// Adds the bytes of the entry that was just found.
    pub(super) fn read(&mut self, entry: &Entry, into: &mut Vec<u8>) -> Result<()> {
        let start = into.len();
        (&mut self.file).take(entry.len).read_to_end(into)?;
        ensure!(checksum(&[&into[start..]]) == entry.crc32, DAMAGED);
        Ok(())
    }

    /// After the last entry.
    pub(super) fn is_cut_short(&self) -> bool {
        self.at < self.len
    }
}
