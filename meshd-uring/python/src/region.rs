//! A region of the mailbox, offered through the buffer protocol.

#![allow(unsafe_code)]

use std::ffi::c_int;

use meshd_client::attached::foreign::Memory;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

/// Keeps the mailbox mapped for as long as any array is made over it.
#[pyclass(frozen, module = "meshd._native")]
pub(crate) struct Region {
    memory: Memory,
    find: fn(&Memory) -> *mut [u8],
}

impl Region {
    pub(crate) fn view<'py>(
        py: Python<'py>,
        memory: &Memory,
        find: fn(&Memory) -> *mut [u8],
    ) -> PyResult<Bound<'py, PyMemoryView>> {
        PyMemoryView::from(Bound::new(py, Self { memory: memory.clone(), find })?.as_any())
    }
}

#[pymethods]
impl Region {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let bytes = (this.get().find)(&this.get().memory);
        let len = bytes.len().cast_signed();
        // SAFETY: the interpreter gave the view, which takes a reference to us and so to the bytes.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), bytes.cast(), len, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
