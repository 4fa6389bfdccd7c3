//! The host's half of putting blocks on chosen SMs. kernels/runtime/gpu.h has the other half.

#![allow(unsafe_code)]

use anyhow::{Context, Result, ensure};
use zerocopy::IntoBytes;

use super::gpu::{Buffer, Code, Gpu, Kernel, argument};
use crate::programs::backend::records::{Chart, NO_SEAT};

const WORD: usize = size_of::<u32>();

/// The hardware's id of each SM, ascending. A [`Placement`] counts SMs in this order.
pub(super) fn census(gpu: &Gpu, code: &Code) -> Result<Vec<u32>> {
    let kernel = code.kernel("mesh_census")?;
    let blocks = gpu.sms * kernel.blocks_per_sm;
    let mut ids = vec![0_u32; blocks as usize];
    let (sm_of_block, arrivals) = (Buffer::zeroed(ids.len() * WORD)?, Buffer::zeroed(WORD)?);
    let addresses = [sm_of_block.address(), arrivals.address()];
    // SAFETY: it takes a word for each block and a counter, and dropping those waits for it.
    unsafe { code.launch(&kernel, blocks, &addresses.each_ref().map(argument)) }?;
    code.synchronize()?;
    sm_of_block.read(0, ids.as_mut_bytes())?;
    ids.sort_unstable();
    ids.dedup();
    ensure!(
        ids.len() == gpu.sms as usize,
        "blocks reached {} of the GPU's {} SMs: stop what else holds it",
        ids.len(),
        gpu.sms
    );
    Ok(ids)
}

pub(super) struct Seating {
    pub chart: Chart,
    /// The blocks to launch: enough to fill the GPU.
    pub blocks: u32,
    counters: Buffer,
    _first_seat: Buffer,
}

impl Seating {
    pub(super) fn new(
        gpu: &Gpu,
        code: &Code,
        kernel: &Kernel,
        sms: &[u32],
        seats_per_sm: u32,
    ) -> Result<Self> {
        ensure!(
            seats_per_sm <= kernel.blocks_per_sm,
            "an SM holds {} blocks of this program, not {seats_per_sm}: lower --blocks-per-sm",
            kernel.blocks_per_sm
        );
        let ids = census(gpu, code)?;
        let sm_ids = ids.last().map_or(0, |last| last + 1);
        let mut first_seat = vec![NO_SEAT; sm_ids as usize];
        let mut seats = 0;
        for &sm in sms {
            let id = ids.get(sm as usize).with_context(|| {
                format!("the GPU has no SM {sm}: keep --sms within 0-{}", gpu.sms - 1)
            })?;
            first_seat[*id as usize] = seats;
            seats += seats_per_sm;
        }

        let blocks = gpu.sms * kernel.blocks_per_sm;
        let first_seat = Buffer::copy_of(&first_seat)?;
        let counters = Buffer::zeroed((3 + sm_ids + blocks) as usize * WORD)?;
        let word = |index: u32| counters.address() + index as usize * WORD;
        let chart = Chart {
            first_seat: first_seat.address(),
            taken: word(0),
            verdict: word(1),
            barrier: word(2),
            claims: word(3),
            seat_of_block: word(3 + sm_ids),
            sm_ids,
            seats_per_sm,
            seats,
        };
        Ok(Self { chart, blocks, counters, _first_seat: first_seat })
    }

    /// Before each launch.
    pub(super) fn reset(&self) -> Result<()> {
        self.counters.zero()
    }
}
