//! A round's arrays: checked before anything is published, and each copied at most once.

#![allow(unsafe_code)]

use meshd_client::attached::Participant;
use meshd_client::attached::early_copy::{self, EarlyCopy};
use meshd_client::attached::foreign::{self, Memory};
use meshd_client::{Error, Operation};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PySlice, PyTuple};

use crate::arguments::refuse;
use crate::buffer::Buffer;
use crate::error::raise;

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

    pub(crate) fn start(&self, py: Python<'_>, participant: &mut Participant) -> Result<(), Error> {
        let part = || self.part.as_ref().map_or(&[][..] as *const [u8], |part| part.bytes());
        // SAFETY: we hold the buffer.
        copying(py, part().len(), || unsafe { foreign::start(participant, self.operation, part()) })
    }

    /// Starts an all-reduce whose result is copied out as it is made, unless that gains nothing.
    pub(crate) fn start_early_copy(
        &mut self,
        py: Python<'_>,
        participant: &mut Participant,
    ) -> PyResult<Option<EarlyCopy>> {
        let is_long = |part: &&Buffer| part.bytes().len() >= early_copy::LONG;
        let Some(part) = self.part.as_ref().filter(is_long) else { return Ok(None) };
        let out: &Buffer = match &self.out {
            Some(out) if std::ptr::eq(part.bytes(), out.bytes()) => out,
            // After an exception, nothing could put its old bytes back.
            Some(_) => return Ok(None),
            None => self.out.insert(new_array(py, part, part.shape())?),
        };
        let operation = self.operation;
        // SAFETY: we hold the buffers, and the caller keeps us until the round is finished or undone.
        // Python is never given a lent result, only copies of it.
        py.detach(|| unsafe { EarlyCopy::start(participant, operation, part.bytes(), out.bytes()) })
            .map_err(raise)
    }

    /// The array that has its result already.
    pub(crate) fn into_out(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        self.out.expect("an early copy has an array").array(py)
    }

    /// The result, of `len` bytes, in `out` or else in a new array.
    pub(crate) fn deliver<'py>(
        self,
        py: Python<'py>,
        memory: &Memory,
        len: usize,
    ) -> PyResult<Bound<'py, PyAny>> {
        static AT_LEAST_1D: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        // An all-gather's result shrinks when a participant is lost.
        let is_gather = self.operation == Operation::AllGather;
        let out = match (self.out, self.part) {
            (Some(out), _) => out,
            (None, Some(part)) if is_gather || len != part.bytes().len() => {
                new_array(py, &part, &shape_in_rows_of(&part, len)?)?
            }
            (None, Some(part)) => new_array(py, &part, part.shape())?,
            (None, None) => return numpy_empty(py)?.call1((0,)),
        };
        let room = out.bytes().len();
        if len > room || len < room && !is_gather {
            return refuse(format!(
                "the round is over, but its result has {len} bytes and out has {room}; \
                 pass an out that fits, or none"
            ));
        }
        if len > 0 && !std::ptr::addr_eq(out.bytes(), memory.latest_result()) {
            // SAFETY: both are that long, we hold the buffer, and this copy allows an overlap.
            copying(py, len, || unsafe {
                foreign::copy(out.bytes().cast(), memory.latest_result().cast(), len)
            });
        }
        if len == room {
            return out.array(py);
        }
        let rows = shape_in_rows_of(&out, len)?[0];
        let filled = PySlice::new(py, 0, rows.cast_signed(), 1);
        AT_LEAST_1D.import(py, "numpy", "atleast_1d")?.call1((out.array(py)?,))?.get_item(filled)
    }
}

fn numpy_empty(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    static EMPTY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    EMPTY.import(py, "numpy", "empty")
}

/// With the element type of `model`.
fn new_array(py: Python<'_>, model: &Buffer, shape: &[usize]) -> PyResult<Buffer> {
    let element = model.array(py)?.getattr(intern!(py, "dtype"))?;
    Buffer::writable(&numpy_empty(py)?.call1((PyTuple::new(py, shape)?, element))?, "the result")
}

/// The shape of `len` bytes of rows such as those of `model`.
fn shape_in_rows_of(model: &Buffer, len: usize) -> PyResult<Vec<usize>> {
    let row = model.shape().get(1..).unwrap_or_default();
    let row_len = model.item_size() * row.iter().product::<usize>();
    if !len.is_multiple_of(row_len) {
        return refuse(format!(
            "the round is over, but its {len} bytes are not whole rows of {row_len}; \
             use one type and row shape on all participants"
        ));
    }
    Ok([&[len / row_len.max(1)], row].concat())
}

fn copying<T: Send>(py: Python<'_>, len: usize, copy: impl FnOnce() -> T + Send) -> T {
    if len > BRIEF_COPY { py.detach(copy) } else { copy() }
}
