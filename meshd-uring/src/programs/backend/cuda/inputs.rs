//! An edition's named inputs in a GPU's memory.

use std::ops::Range;

use anyhow::Result;

use super::gpu::Buffer;
use crate::programs::backend::planner::UsedInput;
use crate::programs::backend::{Inputs, Plan};

pub(super) struct DeviceInputs {
    /// In the order in which the plan asked for them.
    buffers: Vec<Buffer>,
    addresses: Buffer,
}

impl DeviceInputs {
    /// With an empty share of those that are shared out.
    pub(super) fn new(plan: &Plan, inputs: Inputs<'_>) -> Result<Self> {
        let copy = |UsedInput { array, is_shared }: &_| {
            Buffer::copy_of(if *is_shared { &[] } else { inputs.bytes_of(array) })
        };
        let buffers = plan.used_inputs.iter().map(copy).collect::<Result<Vec<_>>>()?;
        Ok(Self { addresses: addresses_of(&buffers)?, buffers })
    }

    pub(super) fn place(
        &mut self,
        plan: &Plan,
        inputs: Inputs<'_>,
        share: &dyn Fn(usize) -> Range<usize>,
    ) -> Result<()> {
        let all = self.buffers.iter_mut().zip(&plan.used_inputs);
        for (buffer, UsedInput { array, .. }) in all.filter(|(_, input)| input.is_shared) {
            let (rows, row_bytes) = (share(array.layout.rows()), array.layout.row_bytes());
            // The old share goes first, since the GPU may not hold both.
            *buffer = Buffer::copy_of::<u8>(&[])?;
            *buffer = Buffer::copy_of(
                &inputs.bytes_of(array)[rows.start * row_bytes..rows.end * row_bytes],
            )?;
        }
        self.addresses = addresses_of(&self.buffers)?;
        Ok(())
    }

    /// Of the table that `mesh_data` reads.
    pub(super) fn address(&self) -> usize {
        self.addresses.address()
    }
}

fn addresses_of(buffers: &[Buffer]) -> Result<Buffer> {
    Buffer::copy_of(&buffers.iter().map(Buffer::address).collect::<Vec<_>>())
}
