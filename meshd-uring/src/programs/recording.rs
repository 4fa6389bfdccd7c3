//! The file that `--record` writes. docs/formats.md has the layout.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};

use anyhow::{Context, Result, ensure};
use meshd_client::control::frame;
use meshd_client::port::Spec;
use serde::{Deserialize, Serialize};

use super::arrays::Array;
use super::backend::Settings;
use super::input::Input;
use super::protocol::{Brief, Shape};

const MAGIC: &[u8; 8] = b"MESHRCRD";
const FORMAT: u32 = 1;
pub(super) const DAMAGED: &str = "it is damaged; copy it again";

/// The input follows it.
#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    pub ports: Vec<Spec>,
    pub arrays: Vec<Array>,
    pub array_bytes: usize,
    pub table: Shape,
}

/// So many bytes follow each.
#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub len: u64,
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
    let (ports, arrays) = (brief.ports.clone(), input.arrays.list.clone());
    let mut to = BufWriter::new(to);
    to.write_all(&[&MAGIC[..], &FORMAT.to_le_bytes()].concat())?;
    frame::write(
        &mut to,
        &Header { ports, arrays, array_bytes: input.arrays.bytes.len(), table: brief.input },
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
        let (len, mut file, mut magic, mut format) =
            (file.metadata()?.len(), BufReader::new(file), [0; 8], [0; 4]);
        ensure!(
            file.read_exact(&mut magic).is_ok() && magic == *MAGIC,
            "it is no recording; give what --record wrote"
        );
        file.read_exact(&mut format).ok().context(DAMAGED)?;
        ensure!(u32::from_le_bytes(format) == FORMAT, "a later mesh recorded it; upgrade this one");
        let header: Header = frame::read(&mut file).ok().context(DAMAGED)?;
        let input_at = file.stream_position()?;
        let table = (header.table.values().ok().context(DAMAGED)? * size_of::<f64>()) as u64;
        let at = (header.array_bytes as u64).saturating_add(input_at + table);
        ensure!(at <= len, "it is cut short; copy it again");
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

    /// After the last entry.
    pub(super) fn is_cut_short(&self) -> bool {
        self.at < self.len
    }
}
