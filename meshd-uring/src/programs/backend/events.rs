//! The ring in which a loop leaves its events for the agent. kernels/runtime/recorder.h is its writer.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use anyhow::{Context, Result};
use meshd_base::memory::Shared;

use super::records::{
    RECORDING_EVENTS, RECORDING_LOST, RECORDING_READ, RECORDING_UNIT, RECORDING_WRITTEN,
};

/// Some seconds of a 1 kHz loop with records of 4 KiB, in case the disk stalls.
const USUAL_BYTES: usize = 64 << 20;
/// Its cursors have 32 bits.
const MAX_BYTES: usize = RECORDING_UNIT << 31;
/// What a step with small records writes.
const PREFETCHED: usize = 12 << 10;

pub(crate) struct EventRing {
    pub(super) memory: Shared,
}

impl EventRing {
    /// With room for a few events of `longest` bytes.
    pub(super) fn create(longest: usize) -> Result<(Self, OwnedFd)> {
        let bytes = (4 * longest).clamp(USUAL_BYTES, MAX_BYTES).next_power_of_two();
        let (memory, file) = Shared::create("mesh-recording", RECORDING_EVENTS + bytes).context(
            "cannot make the memory for its recording; raise `ulimit -n` or `ulimit -v`",
        )?;
        // So that no step waits for a fresh page.
        (0..=USUAL_BYTES).step_by(rustix::param::page_size()).for_each(|at| memory.write(at, &[0]));
        Ok((Self { memory }, file))
    }

    pub(crate) fn map(file: &OwnedFd) -> Result<Self> {
        Ok(Self {
            memory: Shared::map_whole(file)
                .context("cannot map its recording; raise `ulimit -v`")?,
        })
    }

    pub(super) fn units(&self) -> usize {
        (self.memory.len() - RECORDING_EVENTS) / RECORDING_UNIT
    }

    pub(super) fn prefetch_room(&self) {
        let written = self.memory.word(RECORDING_WRITTEN).load(Relaxed) as usize % self.units();
        self.memory.prefetch_range(RECORDING_EVENTS + written * RECORDING_UNIT, PREFETCHED);
    }

    pub(crate) fn lost(&self) -> u64 {
        self.memory.long_words(RECORDING_LOST, 1)[0].load(Relaxed)
    }

    /// Gives `take` the whole events that are there, in two pieces, and then frees them.
    #[allow(unsafe_code)]
    pub(crate) fn drain<T>(&self, take: impl FnOnce([&[u8]; 2]) -> T) -> T {
        let (written, read) =
            (self.memory.word(RECORDING_WRITTEN).load(Acquire), self.memory.word(RECORDING_READ));
        let (first, count) =
            (read.load(Relaxed) as usize % self.units(), written.wrapping_sub(read.load(Relaxed)));
        let count = self.units().min(count as usize);
        let before_end = count.min(self.units() - first);
        let piece = |(first, count): (usize, usize)| {
            // SAFETY: the loop leaves these units alone until the cursor has passed them.
            unsafe {
                &*self
                    .memory
                    .region(RECORDING_EVENTS + first * RECORDING_UNIT, count * RECORDING_UNIT)
            }
        };
        let taken = take([(first, before_end), (0, count - before_end)].map(piece));
        read.store(written, Release);
        taken
    }
}
