//! A program's input. It travels and is stored as the arrays' bytes, and then the table's values.

#![allow(unsafe_code)]

use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use meshd_base::memory::ReadOnly;
use rustix::mm::{Advice, madvise};
use zerocopy::FromBytes;

use super::arrays::Arrays;
use super::backend::Inputs;
use super::backend::field::SavedField;
use super::protocol::{Options, Shape, write_values};
use super::table::Table;

/// As a command holds it.
#[derive(Default, PartialEq)]
pub(crate) struct Input {
    pub table: Table,
    pub arrays: Arrays,
}

impl Input {
    pub(crate) fn borrowed(&self) -> Inputs<'_> {
        Inputs {
            table: self.table.borrowed(),
            arrays: &self.arrays.list,
            bytes: &self.arrays.bytes,
        }
    }

    /// All that describes the arrays, and nothing else.
    pub(crate) fn options(&self) -> Options {
        Options {
            arrays: self.arrays.list.clone(),
            array_bytes: self.arrays.bytes.len(),
            ..Options::default()
        }
    }

    pub(super) fn write(&self, mut to: impl Write) -> io::Result<()> {
        to.write_all(&self.arrays.bytes)?;
        write_values(to, &self.table)
    }

    /// It drops any saved state that comes with it.
    pub(super) fn read(table: Shape, options: &Options, mut from: impl Read) -> io::Result<Self> {
        let mut bytes = Vec::new();
        if (&mut from).take(options.array_bytes as u64).read_to_end(&mut bytes)?
            < options.array_bytes
        {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        bytes.truncate(options.saved_state.map_or(usize::MAX, |[start, _]| start));
        Ok(Self {
            arrays: Arrays { list: options.arrays.clone(), bytes },
            table: table.read_table(from)?,
        })
    }
}

/// As a runner maps it, from its agent's file in memory.
pub(super) struct MappedInput {
    /// `None` if it is empty.
    memory: Option<ReadOnly>,
    table: Shape,
    options: Options,
}

impl MappedInput {
    /// Nobody writes to `file` any more.
    pub(super) fn new(file: impl AsFd, table: Shape, options: &Options) -> Result<Self> {
        let len = options.array_bytes + table.values()? * size_of::<f64>();
        let memory = (len > 0).then(|| ReadOnly::map(file, len)).transpose();
        let memory = memory.context("cannot map the input; raise `ulimit -v`")?;
        Ok(Self { memory, table, options: options.clone() })
    }

    pub(super) fn inputs(&self) -> Inputs<'_> {
        // SAFETY: the file does not change.
        let all = self.memory.as_ref().map_or(&[][..], |memory| unsafe { &*memory.bytes() });
        let (bytes, values) = all.split_at(self.options.array_bytes);
        let values = if values.is_empty() {
            &[]
        } else {
            <[f64]>::ref_from_bytes(values).expect("arrays end aligned")
        };
        let table = Table { rows: self.table.rows, columns: self.table.columns, values };
        Inputs { table, arrays: &self.options.arrays, bytes }
    }

    pub(super) fn saved_state(&self) -> Option<&[u8]> {
        self.options.saved_state.map(|[start, end]| &self.inputs().bytes[start..end])
    }

    pub(super) fn saved_field(&self) -> Option<SavedField<'_>> {
        let &(_, [start, end]) = self.options.saved_field.as_ref()?;
        Some(SavedField { state: self.saved_state()?, rows: &self.inputs().bytes[start..end] })
    }

    /// Takes the arrays out of this process's memory. What it reads again comes back from the file.
    pub(super) fn forget_pages(&self) {
        if let Some(memory) = &self.memory {
            let start = memory.bytes().cast_mut().cast();
            // SAFETY: in a shared mapping of a file, this advice changes no byte.
            let _ = unsafe { madvise(start, self.options.array_bytes, Advice::LinuxDontNeed) };
        }
    }
}

/// All of a file in memory. It leaves the file's position alone, since others share that.
pub(super) fn send(file: impl AsFd, to: impl AsFd) -> io::Result<()> {
    send_range(&file, 0..rustix::fs::fstat(&file)?.st_size.cast_unsigned(), to)
}

pub(super) fn send_range(
    file: impl AsFd,
    Range { mut start, end }: Range<u64>,
    to: impl AsFd,
) -> io::Result<()> {
    while start < end {
        let len = usize::try_from(end - start).unwrap_or(usize::MAX);
        if rustix::io::retry_on_intr(|| rustix::fs::sendfile(&to, &file, Some(&mut start), len))?
            == 0
        {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(())
}
