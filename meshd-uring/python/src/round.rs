//! A round's arrays: checked before anything is published, and each copied at most once.

#![allow(unsafe_code)]

use meshd_uring::attached::Participant;
use meshd_uring::attached::foreign::{self, Memory};
use meshd_uring::{Error, Operation};
use pyo3::prelude::*;

use crate::arguments::refuse;
use crate::buffer::Buffer;

/// A longer copy releases the GIL. For a shorter one, getting it back could take far longer.
const BRIEF_COPY: usize = 64 << 10;

pub(crate) struct Round {
    operation: Operation,
    part: Option<Buffer>,
    out: Option<Buffer>,
}

impl Round {
    pub(crate) const BARRIER: Self = Self { operation: Operation::Barrier, part: None, out: None };

    pub(crate) fn new(
        operation: impl FnOnce(&Buffer) -> PyResult<Operation>,
        part: &Bound<'_, PyAny>,
        out: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let part = Buffer::of(part, "part")?;
        let out = out.map(|out| Buffer::writable(out, "out")).transpose()?;
        let operation = operation(&part)?;
        let shape = |buffer: &Buffer| (buffer.bytes().len(), buffer.element());
        let is_unlike = out.as_ref().is_some_and(|out| shape(out) != shape(&part));
        if is_unlike && matches!(operation, Operation::AllReduce(..)) {
            return refuse("out differs from part in type or size; make it like part".into());
        }
        Ok(Self { operation, part: Some(part), out })
    }

    /// Publishes the part, and lets go of it.
    pub(crate) fn start(
        mut self,
        py: Python<'_>,
        participant: &mut Participant,
    ) -> Result<Self, Error> {
        let part = self.part.take();
        let bytes = || part.as_ref().map_or(&[][..] as *const [u8], |part| part.bytes());
        // SAFETY: we hold the buffer.
        copying(py, bytes().len(), || unsafe {
            foreign::start(participant, self.operation, bytes())
        })?;
        Ok(self)
    }

    /// Puts the result, of `len` bytes, into `out`.
    pub(crate) fn deliver(self, py: Python<'_>, memory: &Memory, len: usize) -> PyResult<()> {
        let Some(out) = &self.out else { return Ok(()) };
        let room = out.bytes().len();
        // An all-gather's result shrinks when a participant is lost.
        if len > room || len < room && self.operation != Operation::AllGather {
            return refuse(format!(
                "the round is over, but its result has {len} bytes and out has {room}; \
                 pass an out that fits, or none"
            ));
        }
        if len > 0 && !std::ptr::addr_eq(out.bytes(), memory.result()) {
            // SAFETY: both are that long, we hold the buffer, and this copy allows an overlap.
            copying(py, len, || unsafe {
                out.bytes().cast::<u8>().copy_from(memory.result().cast(), len)
            });
        }
        Ok(())
    }
}

fn copying<T: Send>(py: Python<'_>, len: usize, copy: impl FnOnce() -> T + Send) -> T {
    if len > BRIEF_COPY { py.detach(copy) } else { copy() }
}
