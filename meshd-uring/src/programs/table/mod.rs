//! Numeric tables: the input and output of resident programs.

mod columns;
pub(super) mod npy;
mod output;
mod text;

use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

pub(crate) use columns::Columns;
use output::Destination;

/// The most values in a table: 8 GiB in memory.
pub(crate) const MAX_VALUES: usize = 1 << 30;

/// Text is held in memory while it is parsed, so it has a bound of its own.
const MAX_TEXT_BYTES: u64 = 4 << 30;

/// `rows * columns` values, row after row. Those of an input are finite.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Table<V = Vec<f64>> {
    pub rows: usize,
    pub columns: usize,
    pub values: V,
}

pub(crate) type TableRef<'a> = Table<&'a [f64]>;

impl Table {
    pub(crate) fn borrowed(&self) -> TableRef<'_> {
        Table { rows: self.rows, columns: self.columns, values: &self.values }
    }

    /// Reads `.npy` or delimited text. The table has at least one value.
    pub(crate) fn read(path: &Path, columns: Option<&Columns>) -> Result<Table> {
        read_file(path, columns).with_context(|| format!("cannot read the table {path:?}"))
    }

    /// Writes `.npy` if the name ends so, otherwise CSV. A failure leaves an existing file intact.
    pub(crate) fn write(&self, path: &Path) -> Result<()> {
        let is_npy = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("npy"));
        let encode =
            |out: &mut dyn Write| if is_npy { npy::write(self, out) } else { self.write_csv(out) };
        write_file(path, encode)
    }

    /// Writes CSV with no header, each number in the fewest digits that read back the same.
    pub(crate) fn write_csv(&self, out: impl Write) -> Result<()> {
        let mut out = BufWriter::new(out);
        for (index, value) in self.values.iter().enumerate() {
            let end = if (index + 1) % self.columns == 0 { '\n' } else { ',' };
            // `Debug` keeps the point, so a row 0.0,1.0 never reads back as column numbers.
            write!(out, "{value:?}{end}")?;
        }
        Ok(out.flush()?)
    }
}

/// A failure leaves an existing file intact.
pub(crate) fn write_file(
    path: &Path,
    encode: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let remedy = |error| anyhow!("{error:#}; make room there, or choose another path");
    Destination::of(path)
        .and_then(|destination| destination.write(encode).map_err(remedy))
        .with_context(|| format!("cannot write {path:?}"))
}

/// Refuses a path that [`Table::write`] would fail on, before a long run rather than after it.
pub(crate) fn check_output(path: &Path) -> Result<()> {
    Destination::of(path).map(drop).with_context(|| format!("cannot write {path:?}"))
}

fn read_file(path: &Path, columns: Option<&Columns>) -> Result<Table> {
    let file = File::open(path).map_err(|error| anyhow!("{error}; check the path"))?;
    decode(&file, file.metadata()?.len(), columns)
}

/// `size` is the file's, or 0 where that is not known.
pub(crate) fn decode(mut file: impl Read, size: u64, columns: Option<&Columns>) -> Result<Table> {
    // A pipe has no telling name and cannot rewind, so the first bytes decide and are kept.
    let mut bytes = Vec::new();
    (&mut file).take(npy::MAGIC.len() as u64).read_to_end(&mut bytes)?;
    if bytes.starts_with(npy::MAGIC) {
        return npy::read(&bytes, BufReader::new(file), columns);
    }

    let too_large = || format!("it is over {} GiB of text; save it as .npy", MAX_TEXT_BYTES >> 30);
    ensure!(size <= MAX_TEXT_BYTES, too_large());
    (&mut file).take(MAX_TEXT_BYTES).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_TEXT_BYTES, too_large());
    text::parse(&encoding_rs::UTF_8.decode(&bytes).0, columns)
}

#[cfg(test)]
mod tests;
