//! A program's named inputs: arrays of any shape, in their own element type.

mod element;
mod npy;
mod safetensors;

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use meshd_base::user_text::excerpt;
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use super::backend::MAX_DIMENSIONS;
use super::table::{self, Columns, Table};
pub(crate) use element::Element;
pub(super) use npy::write as write_npy;

/// Their list goes to an agent in one message.
const MAX_ARRAYS: usize = 1024;
const MAX_ARRAY_NAME: usize = 128;
/// Of one array.
const MAX_BYTES: usize = 1 << 40;
/// Of each array: enough for any vector instruction.
pub(crate) const ALIGNMENT: usize = 64;

/// The elements are little-endian, and in C order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Layout {
    pub element: Element,
    pub shape: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Array {
    pub name: String,
    pub layout: Layout,
    /// In the bytes of all arrays.
    pub offset: usize,
    /// Arrays from one `--input` have the same.
    pub source: usize,
}

#[derive(Default, PartialEq)]
pub(crate) struct Arrays {
    pub list: Vec<Array>,
    pub bytes: Vec<u8>,
}

impl Layout {
    pub(crate) fn new(element: Element, shape: Vec<usize>) -> Result<Self> {
        ensure!(
            shape.len() <= MAX_DIMENSIONS,
            "it has {} dimensions, and the limit is {MAX_DIMENSIONS} (MAX_DIMENSIONS); reshape it",
            shape.len()
        );
        let bytes = shape.iter().try_fold(element.bytes(), |all, &len| all.checked_mul(len.max(1)));
        ensure!(
            bytes.is_some_and(|bytes| bytes <= MAX_BYTES),
            "its shape {shape:?} is over {} GiB; make it smaller",
            MAX_BYTES >> 30
        );
        Ok(Self { element, shape })
    }

    /// A scalar is one row.
    pub(crate) fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    pub(crate) fn columns(&self) -> usize {
        self.shape.iter().skip(1).product()
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.columns() * self.element.bytes()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.rows() * self.row_bytes()
    }

    /// `None` unless its elements are real numbers.
    pub(crate) fn widen(&self, bytes: &[u8]) -> Option<Table> {
        let values =
            bytes.chunks_exact(self.element.bytes()).map(self.element.widener()?).collect();
        Some(Table { rows: self.rows(), columns: self.columns(), values })
    }
}

/// Whether a file of this name holds arrays that have names of their own.
pub(crate) fn is_bundle(path: &Path) -> bool {
    has_ending(path, "npz") || has_ending(path, "safetensors")
}

pub(super) fn has_ending(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case(wanted))
}

impl Arrays {
    /// Adds a file's array as `name`. Those in a bundle keep their names, behind `name` and a dot if that
    /// is not empty. Returns a line for each that holds no numbers, and is left out.
    pub(crate) fn read(
        &mut self,
        name: &str,
        path: &Path,
        columns: Option<&Columns>,
    ) -> Result<Vec<String>> {
        let source = self.list.last().map_or(0, |last| last.source + 1);
        let mut adder = Adder { arrays: self, source, prefix: name, left_out: Vec::new() };
        adder.read(path, columns).with_context(|| format!("cannot read {path:?}"))?;
        Ok(adder.left_out)
    }

    /// Makes the one array that there is into doubles, if it holds real numbers.
    pub(crate) fn widen(&mut self) {
        if let [Array { layout, .. }] = &mut self.list[..]
            && layout.element != Element::F64
            && let Some(table) = layout.widen(&self.bytes[..layout.bytes()])
        {
            (layout.element, self.bytes) = (Element::F64, table.values.as_bytes().into());
            self.align();
        }
    }

    /// Adds bytes that are no input, and returns their start and their end.
    pub(crate) fn append(&mut self, bytes: &[u8]) -> [usize; 2] {
        let start = self.bytes.len();
        self.bytes.extend(bytes);
        self.align();
        [start, start + bytes.len()]
    }

    fn align(&mut self) {
        self.bytes.resize(self.bytes.len().next_multiple_of(ALIGNMENT), 0);
    }
}

/// Adds the arrays of one file.
struct Adder<'a> {
    arrays: &'a mut Arrays,
    source: usize,
    prefix: &'a str,
    left_out: Vec<String>,
}

impl Adder<'_> {
    fn read(&mut self, path: &Path, columns: Option<&Columns>) -> Result<()> {
        let file = File::open(path).map_err(|error| anyhow!("{error}; check the path"))?;
        if has_ending(path, "npz") {
            return npy::read_bundle(BufReader::new(file), self);
        } else if has_ending(path, "safetensors") {
            return safetensors::read(BufReader::new(file), self);
        }
        let mut start = Vec::new();
        (&file).take(table::npy::MAGIC.len() as u64).read_to_end(&mut start)?;
        let whole = start.chain(&file);
        if start == table::npy::MAGIC && columns.is_none() {
            return npy::read(BufReader::new(whole), "", self);
        }
        let table = table::decode(whole, file.metadata()?.len(), columns)?;
        let layout = Layout::new(Element::F64, vec![table.rows, table.columns])?;
        self.add("", layout, table.values.as_bytes()).map(drop)
    }

    /// Returns the elements, which are read from `from`.
    fn add(&mut self, own_name: &str, layout: Layout, from: impl Read) -> Result<&mut [u8]> {
        let parts = [self.prefix, own_name].into_iter().filter(|part| !part.is_empty());
        let (name, arrays) = (parts.collect::<Vec<_>>().join("."), &mut *self.arrays);
        ensure!(
            name.len() <= MAX_ARRAY_NAME && !name.contains(char::is_control),
            "the name {} is over {MAX_ARRAY_NAME} bytes (MAX_ARRAY_NAME), or is not text; rename it",
            excerpt(&name)
        );
        ensure!(
            arrays.list.iter().all(|array| array.name != name),
            "two inputs are called {name}; give one another with --input NAME=FILE"
        );
        ensure!(
            arrays.list.len() < MAX_ARRAYS,
            "a program has at most {MAX_ARRAYS} inputs (MAX_ARRAYS); stack some"
        );
        // Memory follows the file, not what its header claims.
        let (offset, len) = (arrays.bytes.len(), layout.bytes());
        let found = from.take(len as u64).read_to_end(&mut arrays.bytes)?;
        ensure!(found == len, "it ends after {found} of the {len} bytes of {name}; copy it again");
        arrays.list.push(Array { name, layout, offset, source: self.source });
        arrays.align();
        Ok(&mut arrays.bytes[offset..][..len])
    }
}
