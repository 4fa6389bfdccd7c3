//! What a save and a recording have alike: their first bytes, and the input that they hold.

use std::io::{Read, Write};

use anyhow::{Context, Result, ensure};
use flate2::Crc;
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use super::arrays::{ALIGNMENT, Array, Layout};
use super::input::Input;
use super::protocol::{Options, Shape};

pub(super) const DAMAGED: &str = "it is cut short or damaged; copy it again";

pub(super) struct Format {
    pub magic: &'static [u8; 8],
    pub version: u32,
    /// The refusal of any other kind of file.
    pub otherwise: &'static str,
}

impl Format {
    pub(super) fn write(&self, mut to: impl Write) -> std::io::Result<()> {
        to.write_all(&[&self.magic[..], &self.version.to_le_bytes()].concat())
    }

    pub(super) fn check(&self, mut from: impl Read) -> Result<()> {
        let (mut magic, mut version) = ([0; 8], [0; 4]);
        ensure!(from.read_exact(&mut magic).is_ok() && magic == *self.magic, self.otherwise);
        from.read_exact(&mut version).ok().context(DAMAGED)?;
        ensure!(
            u32::from_le_bytes(version) == self.version,
            "a later mesh wrote it; upgrade this one"
        );
        Ok(())
    }
}

pub(super) fn checksum(pieces: &[&[u8]]) -> u32 {
    let mut sum = Crc::new();
    pieces.iter().for_each(|piece| sum.update(piece));
    sum.sum()
}

/// What stands in a header for the bytes of an [`Input`].
#[derive(Serialize, Deserialize)]
pub(super) struct StoredInput {
    arrays: Vec<Array>,
    array_bytes: usize,
    table: Shape,
    crc32: u32,
}

impl StoredInput {
    pub(super) fn of(input: &Input) -> Self {
        let Options { arrays, array_bytes, .. } = input.options();
        Self {
            arrays,
            array_bytes,
            table: Shape::of(&input.table),
            crc32: checksum(&[&input.arrays.bytes, input.table.values.as_bytes()]),
        }
    }

    pub(super) fn len(&self) -> Result<u64> {
        let table = self.table.values().ok().context(DAMAGED)? * size_of::<f64>();
        Ok(self.array_bytes.saturating_add(table) as u64)
    }

    pub(super) fn read(&self, from: impl Read) -> Result<Input> {
        let fits = |Array { layout, offset, .. }: &Array| {
            Layout::new(layout.element, layout.shape.clone()).is_ok()
                && offset.is_multiple_of(ALIGNMENT)
                && offset.saturating_add(layout.bytes()) <= self.array_bytes
        };
        ensure!(
            self.array_bytes.is_multiple_of(ALIGNMENT) && self.arrays.iter().all(fits),
            DAMAGED
        );
        let options = Options {
            arrays: self.arrays.clone(),
            array_bytes: self.array_bytes,
            ..Options::default()
        };
        let input = Input::read(self.table, &options, from).ok();
        let is_intact =
            |it: &Input| checksum(&[&it.arrays.bytes, it.table.values.as_bytes()]) == self.crc32;
        input.filter(is_intact).context(DAMAGED)
    }
}
