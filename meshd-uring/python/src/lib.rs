//! `meshd._native`: what the Python package cannot do in Python. `meshd/_native.pyi` has its types.

mod arguments;
mod buffer;
mod error;
mod outcome;
mod participant;
mod port;
mod queue;
mod ranks;
mod region;
mod round;
mod status;
mod tensor;
mod waiting;

use meshd_client::MemberSet;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

/// The compiled part of meshd, which is no part of its interface.
#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::outcome::Outcome;
    #[pymodule_export]
    use crate::participant::Participant;
    #[pymodule_export]
    use crate::port::Port;
    #[pymodule_export]
    use crate::queue::Worker;
    #[pymodule_export]
    use crate::ranks::{ElasticGroup, FixedGroup, Pending};
    #[pymodule_export]
    use crate::status::read_status;
}

/// The ids in a set, the lowest first.
fn ids(py: Python<'_>, set: MemberSet) -> PyResult<Bound<'_, PyTuple>> {
    PyTuple::new(py, set.iter().map(u32::from).collect::<Vec<_>>())
}
