//! Python's numbers and words as the library's types, or an error that says what is wanted.

use std::time::Duration;

use meshd_client::{ElementType, MemberId, OnLate, Reduction};
use pyo3::PyResult;
use pyo3::exceptions::{PyTypeError, PyValueError};

use crate::buffer::Buffer;

pub(crate) fn refuse<T>(problem: String) -> PyResult<T> {
    Err(PyValueError::new_err(problem))
}

pub(crate) fn member(id: i64) -> PyResult<MemberId> {
    let member = id.try_into().ok().and_then(MemberId::new);
    member.map_or_else(|| refuse(format!("there is no member {id}; ids are 0 to 63")), Ok)
}

pub(crate) fn size(bytes: i64) -> PyResult<usize> {
    bytes.try_into().or_else(|_| refuse(format!("a size cannot be {bytes}; give 0 bytes or more")))
}

pub(crate) fn time(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds)
        .or_else(|_| refuse(format!("a time cannot be {seconds}; give seconds above 0")))
}

pub(crate) fn on_late(name: &str) -> PyResult<OnLate> {
    match name {
        "skip" => Ok(OnLate::Skip),
        "drop" => Ok(OnLate::Drop),
        _ => refuse(format!("on_late cannot be {name:?}; choose skip or drop")),
    }
}

pub(crate) fn reduction(name: &str) -> PyResult<Reduction> {
    match name {
        "sum" => Ok(Reduction::Sum),
        "min" => Ok(Reduction::Min),
        "max" => Ok(Reduction::Max),
        _ => refuse(format!("there is no reduction {name:?}; choose sum, min or max")),
    }
}

/// The one that is named, or else the part's own.
pub(crate) fn element(name: Option<&str>, part: &Buffer) -> PyResult<ElementType> {
    let Some(name) = name else {
        return part.element().ok_or_else(|| {
            PyTypeError::new_err(
                "part's type cannot be reduced; use int32, int64, float16, float32 or float64, or \
                 say with element= what its bytes are",
            )
        });
    };
    match name {
        "i32" => Ok(ElementType::I32),
        "i64" => Ok(ElementType::I64),
        "f16" => Ok(ElementType::F16),
        "bf16" => Ok(ElementType::Bf16),
        "f32" => Ok(ElementType::F32),
        "f64" => Ok(ElementType::F64),
        _ => {
            refuse(format!("there is no element {name:?}; choose i32, i64, f16, bf16, f32 or f64"))
        }
    }
}
