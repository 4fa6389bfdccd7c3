//! A program's output, as a command writes it.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use meshd_client::control::Daemons;

use super::arrays::{self, Layout};
use super::backend::field::FieldOutput;
use super::requests::reach_pieces;
use super::table::{self, Table};

pub(crate) enum Output {
    Table(Table),
    Field(Layout, Vec<u8>),
}

impl Output {
    /// A field is gathered from the members that hold it.
    pub(super) fn new(
        table: Table,
        field: Option<FieldOutput>,
        daemons: &Daemons,
        group: &str,
    ) -> Result<Self> {
        let Some(field) = field else { return Ok(Self::Table(table)) };
        let bytes = field.gather(&|member| reach_pieces(daemons.open(member)?, group))?;
        Ok(Self::Field(field.layout, bytes))
    }

    /// As `.npy` if the name ends so, and otherwise as CSV.
    pub(crate) fn write(&self, path: &Path) -> Result<()> {
        match self {
            Self::Table(table) => table.write(path),
            Self::Field(layout, bytes) if arrays::has_ending(path, "npy") => {
                table::write_file(path, |file| arrays::write_npy(layout, bytes, file))
            }
            Self::Field(..) => table::write_file(path, |file| self.write_csv(file)),
        }
    }

    pub(crate) fn write_csv(&self, to: impl Write) -> Result<()> {
        match self {
            Self::Table(table) => table.write_csv(to),
            Self::Field(layout, bytes) => {
                let table = layout
                    .widen(bytes)
                    .with_context(|| format!("CSV cannot hold {}; write .npy", layout.element))?;
                table.write_csv(to)
            }
        }
    }
}
