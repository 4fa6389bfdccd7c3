//! What `mesh program save` writes, and `--from` goes on from. docs/formats.md has the layout.

use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use flate2::{CrcReader, CrcWriter};
use meshd_client::control::frame;
use serde::{Deserialize, Serialize};

use super::arrays::Layout;
use super::backend::Package;
use super::backend::saved::Progress;
use super::input::Input;
use super::stored::{DAMAGED, Format, StoredInput};
use super::table;

const FORMAT: Format = Format {
    magic: b"MESHSAVE",
    version: 1,
    otherwise: "it is no saved program; give what `mesh program save` wrote",
};

pub(crate) struct Save {
    pub package: Package,
    pub settings: Vec<(String, String)>,
    pub input: Input,
    /// As it is in a mailbox, with the loop's own record first.
    pub state: Vec<u8>,
    pub field: Option<(Layout, Vec<u8>)>,
}

#[derive(Serialize, Deserialize)]
struct Header {
    settings: Vec<(String, String)>,
    input: StoredInput,
    state_bytes: u64,
    field: Option<Layout>,
}

impl Save {
    pub(crate) fn steps(&self) -> u64 {
        Progress::of(&self.state).steps
    }

    /// A failure leaves an existing file intact.
    pub(crate) fn write(&self, path: &Path) -> Result<()> {
        let header = Header {
            settings: self.settings.clone(),
            input: StoredInput::of(&self.input),
            state_bytes: self.state.len() as u64,
            field: self.field.as_ref().map(|(layout, _)| layout.clone()),
        };
        table::write_file(path, |file| {
            let mut to = CrcWriter::new(BufWriter::new(file));
            FORMAT.write(&mut to)?;
            frame::write(&mut to, &header)?;
            self.package.write(&mut to)?;
            self.input.write(&mut to)?;
            to.write_all(&self.state)?;
            self.field.iter().try_for_each(|(_, bytes)| to.write_all(bytes))?;
            to.write_all(&to.crc().sum().to_le_bytes())?;
            Ok(to.flush()?)
        })
    }

    pub(crate) fn read(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(|error| anyhow!("{error}; check the path"));
        file.and_then(|file| Self::decode(BufReader::new(file)))
            .with_context(|| format!("cannot go on from {path:?}"))
    }

    fn decode(from: impl Read) -> Result<Self> {
        let mut from = CrcReader::new(from);
        FORMAT.check(&mut from)?;
        let mut read_rest = || -> Result<Self> {
            let Header { settings, input, state_bytes, field } = frame::read(&mut from)?;
            let package = Package::read(&mut from)?;
            let input = input.read(&mut from)?;
            let mut read = |len| {
                let mut bytes = Vec::new();
                (&mut from).take(len).read_to_end(&mut bytes).map(|_| bytes)
            };
            let state = read(state_bytes)?;
            let field = field.map(|it| Layout::new(it.element, it.shape)).transpose()?;
            let field =
                field.map(|it| read(it.bytes() as u64).map(|bytes| (it, bytes))).transpose()?;
            let sum = from.crc().sum();
            let mut word = [0; 4];
            from.read_exact(&mut word)?;
            ensure!(u32::from_le_bytes(word) == sum && state.len() >= size_of::<Progress>());
            Ok(Self { package, settings, input, state, field })
        };
        read_rest().ok().context(DAMAGED)
    }
}
