//! A program's input as its agent holds it: one file in memory, with the arrays and then the table.

#![allow(unsafe_code)]

use std::os::fd::AsFd;

use anyhow::{Context, Result};
use meshd_base::memory::ReadOnly;
use rustix::mm::{Advice, madvise};
use zerocopy::FromBytes;

use super::backend::Inputs;
use super::protocol::{Options, Shape};
use super::table::Table;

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

    /// Takes the arrays out of this process's memory. What it reads again comes back from the file.
    pub(super) fn forget_pages(&self) {
        if let Some(memory) = &self.memory {
            let start = memory.bytes().cast_mut().cast();
            // SAFETY: in a shared mapping of a file, this advice changes no byte.
            let _ = unsafe { madvise(start, self.options.array_bytes, Advice::LinuxDontNeed) };
        }
    }
}
