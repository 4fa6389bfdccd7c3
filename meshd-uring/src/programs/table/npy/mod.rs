//! NumPy's `.npy` format.

use std::io::{BufReader, BufWriter, ErrorKind, Read, Write};

use anyhow::{Context, Result, anyhow, bail, ensure};
use half::f16;
use meshd_base::user_text::excerpt;
use npyz::{DType, Deserialize, NpyFile, NpyHeader, Order, TypeChar, WriterBuilder};

use super::{Columns, MAX_VALUES, Table};

pub(crate) const MAGIC: &[u8] = b"\x93NUMPY";
/// The magic, the version and the longest form of the header's length.
const PREFIX_BYTES: usize = 12;
const MAX_HEADER_BYTES: u32 = 1 << 16;

const DAMAGED: &str = "its .npy header is damaged; save it again with numpy.save";

pub(crate) fn read_header(mut from: impl Read) -> Result<NpyHeader> {
    let mut prefix = [0; PREFIX_BYTES];
    ensure!(from.read_exact(&mut prefix).is_ok(), DAMAGED);
    // npyz allocates whatever length a header claims, and after version 1 that can be 4 GiB.
    if let [_, _, _, _, _, _, 2..=255, _, a, b, c, d] = prefix {
        ensure!(u32::from_le_bytes([a, b, c, d]) <= MAX_HEADER_BYTES, DAMAGED);
    }
    NpyHeader::from_reader(prefix.chain(from)).ok().context(DAMAGED)
}

/// Reads the array whose first bytes are `prefix`.
pub(super) fn read(prefix: &[u8], rest: impl Read, chosen: Option<&Columns>) -> Result<Table> {
    // Each element is a read of its own, which only a buffer makes cheap.
    let mut input = BufReader::new(prefix.chain(rest));
    let header = read_header(&mut input)?;
    let (rows, columns) = dimensions(header.shape())?;
    let order = header.order();
    let places = chosen.map(|chosen| chosen.find(columns, &[])).transpose()?;

    let mut values = read_values(NpyFile::with_header(header, &mut input))?;
    ensure!(input.read(&mut [0])? == 0, "more data follows the array; save one array a file");
    if order == Order::Fortran {
        values = (0..values.len()).map(|i| values[i % columns * rows + i / columns]).collect();
    }
    if let Some(places) = &places {
        ensure!(
            rows.saturating_mul(places.len()) <= MAX_VALUES,
            "--columns makes it too large; give each once"
        );
        values = values.chunks(columns).flat_map(|row| places.iter().map(|&at| row[at])).collect();
    }
    let columns = places.as_ref().map_or(columns, Vec::len);
    if let Some(index) = values.iter().position(|value| !value.is_finite()) {
        let place = places.map_or(index % columns, |places| places[index % columns]);
        let (row, column, value) = (index / columns + 1, place + 1, values[index]);
        bail!("row {row}, column {column} (counted from 1) is {value}; replace it or drop the row");
    }
    Ok(Table { rows, columns, values })
}

pub(super) fn write(table: &Table, out: impl Write) -> Result<()> {
    let mut out = BufWriter::new(out);
    let shape = [table.rows as u64, table.columns as u64];
    let options = npyz::WriteOptions::<f64>::new().default_dtype().shape(&shape);
    let mut writer = options.writer(&mut out).begin_nd()?;
    writer.extend(table.values.iter().copied())?;
    writer.finish()?;
    Ok(out.flush()?)
}

fn dimensions(shape: &[u64]) -> Result<(usize, usize)> {
    let (rows, columns) = match *shape {
        [rows] => (rows, 1),
        [rows, columns] => (rows, columns),
        _ => bail!(
            "the array has {} dimensions; reshape it to (rows, columns), or name it: --input NAME=FILE",
            shape.len()
        ),
    };
    ensure!(rows > 0 && columns > 0, "the array is empty ({rows} x {columns}); give it a value");
    ensure!(
        rows.saturating_mul(columns) <= MAX_VALUES as u64,
        "{rows} x {columns} is over the limit of {MAX_VALUES} values; use fewer rows"
    );
    Ok((rows.try_into()?, columns.try_into()?))
}

fn read_values(file: NpyFile<impl Read>) -> Result<Vec<f64>> {
    let DType::Plain(element) = file.dtype() else {
        bail!("the array has named fields; save a plain array of numbers");
    };
    match (element.type_char(), element.num_bytes()) {
        (TypeChar::Bool, Some(1)) => widen::<bool>(file, f64::from),
        (TypeChar::Int, Some(1)) => widen::<i8>(file, f64::from),
        (TypeChar::Int, Some(2)) => widen::<i16>(file, f64::from),
        (TypeChar::Int, Some(4)) => widen::<i32>(file, f64::from),
        (TypeChar::Int, Some(8)) => widen::<i64>(file, |value| value as f64),
        (TypeChar::Uint, Some(1)) => widen::<u8>(file, f64::from),
        (TypeChar::Uint, Some(2)) => widen::<u16>(file, f64::from),
        (TypeChar::Uint, Some(4)) => widen::<u32>(file, f64::from),
        (TypeChar::Uint, Some(8)) => widen::<u64>(file, |value| value as f64),
        (TypeChar::Float, Some(2)) => widen::<f16>(file, f64::from),
        (TypeChar::Float, Some(4)) => widen::<f32>(file, f64::from),
        (TypeChar::Float, Some(8)) => widen::<f64>(file, f64::from),
        _ => bail!(
            "the element type {} is not a real number of up to 64 bits; use astype(float)",
            excerpt(&element.to_string())
        ),
    }
}

fn widen<T: Deserialize>(file: NpyFile<impl Read>, to_f64: impl Fn(T) -> f64) -> Result<Vec<f64>> {
    let promised = file.len();
    // Grown as values arrive: memory follows the file, not what its header claims.
    let mut values = Vec::new();
    for element in file.data::<T>()? {
        let element = element.map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => {
                anyhow!("it ends after {} of {promised} values; copy it again", values.len())
            }
            _ => error.into(),
        })?;
        values.push(to_f64(element));
    }
    Ok(values)
}

#[cfg(test)]
mod tests;
