//! A caller's array, held through the buffer protocol.
//!
//! PyO3's own wrapper refuses arrays of no dimensions and those of `ctypes`.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::ptr;

use meshd_client::ElementType;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyMemoryView, PyType};

/// Its bytes are in one piece, and stay where they are while this lives.
pub(crate) struct Buffer {
    object: Py<PyAny>,
    /// Boxed, since an exporter may point it into itself.
    view: Box<ffi::Py_buffer>,
}

// SAFETY: a buffer belongs to no thread, and is released with the interpreter attached.
unsafe impl Send for Buffer {}
// SAFETY: through `&self`, the view is only read.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// `name` is the argument's, for errors.
    pub(crate) fn of(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Self> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: the object is alive, and the view is ours to have filled.
        if unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, ffi::PyBUF_RECORDS_RO) }
            < 0
        {
            let cause = PyErr::fetch(object.py());
            return Err(PyTypeError::new_err(format!(
                "{name} gives no buffer ({}); pass a NumPy array, or a tensor's .numpy()",
                cause.value(object.py())
            )));
        }
        let buffer = Self { object: object.clone().unbind(), view };
        // SAFETY: the view is filled.
        if unsafe { ffi::PyBuffer_IsContiguous(&*buffer.view, b'C' as c_char) } == 0 {
            let problem =
                format!("{name} is not contiguous in C order; use numpy.ascontiguousarray");
            return Err(PyValueError::new_err(problem));
        }
        // Every other piece of a format is a field's name.
        let mut codes = buffer.format().split(|&code| code == b':').step_by(2);
        if codes.any(|codes| codes.contains(&b'O')) {
            let problem = format!("{name} holds Python objects; use an array of numbers");
            return Err(PyTypeError::new_err(problem));
        }
        Ok(buffer)
    }

    pub(crate) fn writable(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Self> {
        Some(Self::of(object, name)?).filter(|buffer| buffer.view.readonly == 0).ok_or_else(|| {
            PyValueError::new_err(format!("{name} is read-only; pass a writable array"))
        })
    }

    pub(crate) fn bytes(&self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.view.buf.cast(), self.view.len.unsigned_abs())
    }

    pub(crate) fn item_size(&self) -> usize {
        self.view.itemsize.unsigned_abs()
    }

    pub(crate) fn shape(&self) -> &[usize] {
        if self.view.shape.is_null() {
            return &[];
        }
        // SAFETY: it has an entry for each dimension, none negative, and lasts as long as the view.
        unsafe {
            std::slice::from_raw_parts(
                self.view.shape.cast(),
                self.view.ndim.unsigned_abs() as usize,
            )
        }
    }

    /// A NumPy array over the same bytes.
    pub(crate) fn array<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        static NDARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        static AS_ARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let object = self.object.bind(py);
        if object.is_instance(NDARRAY.import(py, "numpy", "ndarray")?)? {
            return Ok(object.clone());
        }
        AS_ARRAY.import(py, "numpy", "asarray")?.call1((PyMemoryView::from(object)?,))
    }

    /// What an all-reduce takes its elements for, if it can.
    pub(crate) fn element(&self) -> Option<ElementType> {
        let ([code] | [b'@' | b'=' | b'<', code]) = self.format() else { return None };
        match (code, self.view.itemsize) {
            (b'i' | b'l' | b'q', 4) => Some(ElementType::I32),
            (b'i' | b'l' | b'q', 8) => Some(ElementType::I64),
            (b'e', 2) => Some(ElementType::F16),
            (b'f', 4) => Some(ElementType::F32),
            (b'd', 8) => Some(ElementType::F64),
            _ => None,
        }
    }

    /// As in the `struct` module.
    fn format(&self) -> &[u8] {
        if self.view.format.is_null() {
            return b"B";
        }
        // SAFETY: it is a C string that lasts as long as the view.
        unsafe { CStr::from_ptr(self.view.format) }.to_bytes()
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the view is filled, and is not used again.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.view) });
    }
}
