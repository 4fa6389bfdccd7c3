//! Where a tensor of PyTorch lies, through DLPack's C interface. One call there does the work of seven
//! attributes, which would take a tenth of a short collective's time.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use meshd_client::ranks::Span;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyCapsule;
use pyo3::{ffi, intern};

const MAJOR_VERSION: u32 = 1;
const CPU: i32 = 1;

type Describe = unsafe extern "C" fn(*mut ffi::PyObject, *mut Description) -> c_int;

/// The start of `DLPackExchangeAPI`. Past its version, it is so only in [`MAJOR_VERSION`].
#[repr(C)]
struct Interface {
    major_version: u32,
    minor_version: u32,
    unused: [*const c_void; 4],
    describe: Option<Describe>,
}

/// `DLTensor`. Its arrays are the tensor's own.
#[repr(C)]
struct Description {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    dimensions: i32,
    element_kind: u8,
    element_bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements.
    strides: *const i64,
    byte_offset: usize,
}

/// `None` unless the tensor is contiguous in the host's memory, and is just what its bytes say. The caller rules
/// out subclasses, complex numbers, and elements of less than a byte.
pub(crate) fn plain_span(tensor: &Bound<'_, PyAny>) -> PyResult<Option<Span>> {
    let py = tensor.py();
    let Some(found) = describe(tensor).filter(|found| found.device_type == CPU) else {
        return Ok(None);
    };
    // SAFETY: no Python code has run since it was described.
    let Some(count) = (unsafe { contiguous_count(&found) }) else { return Ok(None) };
    let len = count * usize::from(found.element_bits / 8);
    let span = Span { start: found.data.wrapping_add(found.byte_offset), len };

    // DLPack shows neither a negation that is yet to be applied, nor a storage that was freed, as FSDP does.
    let is_negated = tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?;
    let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
    let stored: usize = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
    let has_bytes = len <= stored && (len == 0 || !found.data.is_null());
    Ok((has_bytes && !is_negated).then_some(span))
}

/// # Safety
/// The tensor has not changed since it was described.
unsafe fn contiguous_count(found: &Description) -> Option<usize> {
    let mut count = 1;
    for at in (0..usize::try_from(found.dimensions).ok()?).rev() {
        // SAFETY: both arrays have an entry for each dimension.
        let (size, stride) = unsafe { (*found.shape.add(at), *found.strides.add(at)) };
        if size != 1 && stride != count {
            return None;
        }
        count *= size;
    }
    count.try_into().ok()
}

/// `None` for a tensor that DLPack has no words for, such as a sparse one.
fn describe(tensor: &Bound<'_, PyAny>) -> Option<Description> {
    static DESCRIBE: PyOnceLock<Option<Describe>> = PyOnceLock::new();
    let py = tensor.py();
    let describe = (*DESCRIBE.get_or_init(py, || find_function(py)))?;
    let mut found = MaybeUninit::uninit();
    // SAFETY: we hold the GIL, and PyTorch checks the object's type. It fills `found`, or sets an exception.
    unsafe {
        if describe(tensor.as_ptr(), found.as_mut_ptr()) == 0 {
            return Some(found.assume_init());
        }
    }
    drop(PyErr::take(py));
    None
}

/// `None` if PyTorch has gone on to another version of the interface.
fn find_function(py: Python<'_>) -> Option<Describe> {
    let class = py.import("torch").and_then(|torch| torch.getattr("Tensor"));
    let capsule = class.and_then(|class| class.getattr("__dlpack_c_exchange_api__")).ok()?;
    let capsule = capsule.cast::<PyCapsule>().ok()?;
    let interface = capsule.pointer_checked(Some(c"dlpack_exchange_api")).ok()?;
    let interface = interface.cast::<Interface>().as_ptr();
    // SAFETY: it lasts as long as the process, and begins with its version.
    unsafe { ((*interface).major_version == MAJOR_VERSION).then(|| (*interface).describe)? }
}
