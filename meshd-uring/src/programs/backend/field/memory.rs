//! A member's share of a field, twice: as it is, and as the next step makes it.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use meshd_base::memory::Pages;

use super::FieldPlan;
use crate::programs::backend::control::Control;
use crate::programs::backend::cuda;

/// A processor takes a load for dependent on an earlier store at the same place in a page. So the second
/// copy lies half a page out of step with the first.
const PAGE: usize = 4096;

pub(in crate::programs::backend) struct Share {
    pub rows: Range<usize>,
    /// Of the first row of each copy.
    starts: [usize; 2],
    row_bytes: usize,
    place: Place,
}

enum Place {
    Host(Pages),
    Gpu(cuda::DeviceMemory),
}

impl Share {
    /// All zeros.
    pub(in crate::programs::backend) fn new(plan: &FieldPlan, rows: Range<usize>) -> Result<Self> {
        let row_bytes = plan.layout.row_bytes();
        let halo = (plan.halo * row_bytes).next_multiple_of(PAGE) + PAGE;
        let len = halo + (rows.len() * row_bytes).next_multiple_of(PAGE) + halo;
        let pages = Pages::new(2 * len + PAGE).with_context(|| {
            format!("cannot map {} MiB for its field: raise `ulimit -v`, or add members", len >> 19)
        })?;
        Ok(Self {
            rows,
            starts: [halo, len + halo + PAGE / 2],
            row_bytes,
            place: Place::Host(pages.prefer_huge()),
        })
    }

    /// Some of the field's rows, in the share or its halos, as they are after so many steps.
    fn range(&self, steps: u64, rows: Range<usize>) -> Range<usize> {
        let start = self.starts[usize::from(steps % 2 == 1)];
        let at = |row: usize| start + row * self.row_bytes - self.rows.start * self.row_bytes;
        at(rows.start)..at(rows.end)
    }

    /// Before it has gone to a GPU.
    pub(super) fn rows_mut(&mut self, steps: u64, rows: Range<usize>) -> &mut [u8] {
        let range = self.range(steps, rows);
        let Place::Host(pages) = &mut self.place else { unreachable!("it is filled first") };
        &mut pages.as_mut()[range]
    }

    /// In a replay: `len` bytes from `offset` on, which counts from the first row of the halo above.
    pub(in crate::programs::backend) fn bytes_mut(
        &mut self,
        steps: u64,
        halo: usize,
        offset: usize,
        len: usize,
    ) -> Option<&mut [u8]> {
        let Range { start, end } = self.range(steps, self.rows.clone());
        let (Place::Host(pages), halo) = (&mut self.place, halo * self.row_bytes) else {
            return None;
        };
        pages.as_mut()[start - halo..end + halo].get_mut(offset..)?.get_mut(..len)
    }

    pub(super) fn move_to(&mut self, gpu: &cuda::GpuProgram) -> Result<()> {
        if let Place::Host(pages) = &self.place {
            self.place = Place::Gpu(gpu.copy_of(pages.as_ref())?);
        }
        Ok(())
    }

    /// While no loop runs.
    pub(super) fn write(&mut self, steps: u64, mut to: &File) -> Result<()> {
        let range = self.range(steps, self.rows.clone());
        match &mut self.place {
            Place::Host(pages) => Ok(to.write_all(&pages.as_ref()[range])?),
            Place::Gpu(memory) => Ok(to.write_all(&memory.read(range)?)?),
        }
    }

    /// Tells the next loop where it is.
    pub(in crate::programs::backend) fn announce(&self, control: &Control) {
        let base = match &self.place {
            Place::Host(pages) => pages.base().expose_provenance(),
            Place::Gpu(memory) => memory.address(),
        };
        control.even_field.store(base + self.starts[0], Relaxed);
        control.odd_field.store(base + self.starts[1], Relaxed);
    }
}
