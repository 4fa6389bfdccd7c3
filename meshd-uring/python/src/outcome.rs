//! `meshd.Outcome`. Made in Python, it would be a quarter of a call's cost.

use meshd_client::{MemberId, MemberSet};
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::types::{PySlice, PyTuple};

use crate::ids;

/// A completed round. It is stable once the next has completed.
#[pyclass(frozen, module = "meshd")]
pub(crate) struct Outcome {
    /// Its number.
    #[pyo3(get)]
    pub round: u64,
    /// Its epoch.
    #[pyo3(get)]
    pub epoch: u64,
    /// What was filled of `out`, or else a new array of the part's type.
    #[pyo3(get)]
    pub result: Py<PyAny>,
    pub participants: MemberSet,
    pub lengths: Vec<u32>,
}

#[pymethods]
impl Outcome {
    /// Whose parts are in it, in member order. Ours is not if it was late and skipped.
    #[getter]
    fn participants<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        ids(py, self.participants)
    }

    /// After an all-gather, the bytes in each of those parts. Otherwise it is empty.
    #[getter]
    fn lengths<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.lengths)
    }

    /// After an all-gather: the part of `member`, as a flat view of the result.
    fn part<'py>(&self, py: Python<'py>, member: i64) -> PyResult<Bound<'py, PyAny>> {
        let wanted = member.try_into().ok().and_then(MemberId::new);
        let place = self.participants.iter().position(|id| Some(id) == wanted);
        let place = place.filter(|&place| place < self.lengths.len()).ok_or_else(|| {
            PyKeyError::new_err(format!(
                "round {} gathered no part from member {member}",
                self.round
            ))
        })?;
        let end_of = |parts: usize| {
            self.lengths[..parts].iter().map(|&len| len as usize).sum::<usize>().cast_signed()
        };
        let result = self.result.bind(py);
        let bytes = result.call_method1("reshape", (-1,))?.call_method1("view", ("uint8",))?;
        let part = bytes.get_item(PySlice::new(py, end_of(place), end_of(place + 1), 1))?;
        part.call_method1("view", (result.getattr("dtype")?,))
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let (round, participants, result) =
            (self.round, self.participants(py)?, self.result.bind(py).repr()?);
        Ok(format!("Outcome(round={round}, participants={participants}, result={result})"))
    }
}
